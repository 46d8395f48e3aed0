//! What one sink does to a table that another has written, which the other's ledger can't see.

use std::collections::{BTreeSet, HashSet};

use lsnpipe_plugin::{Batch, Failure, FailureKind, Level, Result, log};

use crate::catalog::{Existing, describe};
use crate::config::{Config, Location, Mode};
use crate::database::{Database, again};
use crate::layout::Layout;
use crate::registry::{self, Registry};
use crate::scope;
use crate::tables::{Route, Tables, vanished};

/// Starts the target of a row in the registry which tells its sink that this table, or a column of it, was made anew.
const LOST: &str = "lost\t";

pub fn id_of(location: &Location) -> String {
    location.to_string().to_lowercase()
}

/// Before a table is created: other sinks that wrote it will find it there, and must hear that their rows are not.
pub fn tell_of_loss(database: &Database, registry: &Registry, location: &Location) -> Result<()> {
    if registry.unusable.is_some() {
        return Ok(());
    }
    let mut others = unaware(database, location)?;
    others.remove(&registry.name);
    // One of them may have created it for the first time since it was last looked for.
    if others.is_empty() || describe(database, location)?.is_some() {
        return Ok(());
    }
    tell(database, others, location)
}

fn note_of(database: &Database, location: &Location) -> Result<String> {
    database.text(&format!("{LOST}{}", id_of(location)))
}

/// The sinks that have written this table, and have no note of its loss waiting.
fn unaware(database: &Database, location: &Location) -> Result<BTreeSet<String>> {
    let query = format!(
        "SELECT name FROM lsnpipe_tables WHERE LOWER(target) = LOWER({}) AND facts <> '{{}}' \
         AND name NOT IN (SELECT name FROM lsnpipe_tables WHERE target = {})",
        database.text(&location.to_string())?,
        note_of(database, location)?
    );
    Ok(database.rows(&query)?.into_iter().flatten().collect())
}

fn tell(database: &Database, sinks: BTreeSet<String>, location: &Location) -> Result<()> {
    let note = note_of(database, location)?;
    sinks.iter().try_for_each(|name| {
        match database.execute(&format!("INSERT INTO lsnpipe_tables VALUES ({}, {note}, '{{}}')", database.text(name)?))
        {
            Err(failure) if failure.kind == FailureKind::Rejected => {
                Err(again("another writer found the table gone too"))
            }
            done => done.map(drop),
        }
    })
}

fn missing_columns<'a>(layout: &'a Layout, table: &Existing) -> Vec<&'a String> {
    layout.columns.iter().map(|column| &column.name).filter(|name| table.column(name).is_none()).collect()
}

/// Whether a column that this sink has written, and still writes, has been dropped.
pub fn has_lost_column(database: &Database, name: &str, layout: &Layout, table: &Existing) -> Result<bool> {
    let missing = missing_columns(layout, table);
    if missing.is_empty() {
        return Ok(false);
    }
    let facts = registry::peek_facts(database, name, &table.location.to_string())?;
    Ok(missing.iter().any(|column| facts.has_written(column)))
}

/// Before a column that some sink has written, and that has been dropped, is added again with nothing in it. The loss
/// is stored first and by itself, so that no commit can pass before the hosts have heard of it.
pub fn tell_of_lost_column(database: &Database, registry: &Registry, layout: &Layout, table: &Existing) -> Result<()> {
    let missing = missing_columns(layout, table);
    if missing.is_empty() {
        return Ok(());
    }
    let (id, location) = (table.location.to_string(), &table.location);
    let mut writers = registry.facts_of_others(database, &id)?;
    writers.insert(registry.name.clone(), registry.facts(&id).clone());
    let Some(column) = missing.iter().find(|name| writers.values().any(|facts| facts.has_written(name))) else {
        return Ok(());
    };
    let lost = format!("{} has lost its column {column}", table.name);
    if registry.unusable.is_some() {
        log(Level::Warn, &format!("{lost}, which is added again, empty"));
        return Ok(());
    }
    let mut untold = BTreeSet::new();
    for (name, facts) in writers {
        if missing.iter().any(|name| facts.has_written(name)) && !noted(database, &name)?.contains(&id_of(location)) {
            untold.insert(name);
        }
    }
    if untold.is_empty() {
        return Ok(());
    }
    database.roll_back()?;
    // One of them may have added it for the first time since the table was described.
    if describe(database, location)?.is_some_and(|now| missing.iter().any(|name| now.column(name).is_some())) {
        return Err(again("another writer changed a table at the same moment"));
    }
    tell(database, untold, location).and(Err(again(&lost)))
}

fn noted(database: &Database, name: &str) -> Result<HashSet<String>> {
    let (name, notes) = (database.text(name)?, database.text(&format!("{LOST}%"))?);
    let rows =
        database.rows(&format!("SELECT target FROM lsnpipe_tables WHERE name = {name} AND target LIKE {notes}"))?;
    Ok(rows.concat().iter().filter_map(|target| Some(target.strip_prefix(LOST)?.into())).collect())
}

/// The tables that another sink has made anew since this one wrote them.
pub fn losses(database: &Database, name: &str) -> Result<HashSet<String>> {
    if registry::is_readable(database)? { noted(database, name) } else { Ok(HashSet::new()) }
}

/// Before a commit: forgets the losses that the host has been told of, and fails on one that it hasn't.
pub fn settle_losses(database: &Database, registry: &Registry, tables: &Tables, told: &HashSet<String>) -> Result<()> {
    if registry.unusable.is_some() {
        return Ok(());
    }
    for id in noted(database, &registry.name)? {
        if told.contains(&id) {
            let (name, note) = (database.text(&registry.name)?, database.text(&format!("{LOST}{id}"))?);
            database.execute(&format!("DELETE FROM lsnpipe_tables WHERE name = {name} AND target = {note}"))?;
        } else if let Some(route) = tables.all().find(|route| id_of(&route.layout.location) == id) {
            return Err(vanished(&route.layout.location));
        }
    }
    Ok(())
}

/// Before a snapshot's rows are added to a table with no key, which may hold them from a sink that was since renamed.
pub fn refuse_doubling(database: &Database, registry: &Registry, route: &Route) -> Result<()> {
    let target = &route.table;
    if !target.key.is_empty() || target.mode == Mode::Changelog || route.shadow.is_some() {
        return Ok(());
    }
    let pipeline = |sink: &str| sink.split('.').next().map(str::to_owned);
    for writer in registry.other_writers(database, &route.id)? {
        if pipeline(&writer.name) != pipeline(&registry.name) || !writer.sources.contains(&route.source) {
            continue;
        }
        let (table, disclaimer) = (target.name(), registry.disclaimer(database, &writer, &route.id)?);
        if database.any(table, "1 = 1")? {
            return Err(Failure::fatal(format!(
                "{table} has no key, and holds what the sink {} copied from {}, so this load would double its rows. \
                 Empty it, or remove those rows and run: {disclaimer}",
                writer.name, route.source
            )));
        }
        database.execute(&disclaimer)?;
    }
    Ok(())
}

/// `{database}` promises each database its own tables, but `acme-eu` and `acme_eu` can be spelt alike.
pub fn refuse_namesake(
    database: &Database,
    config: &Config,
    registry: &Registry,
    route: &Route,
    batch: &Batch,
) -> Result<()> {
    if !config.schema.as_ref().is_some_and(|schema| schema.contains("{database}")) {
        return Ok(());
    }
    let own = batch.source_table().database.to_lowercase();
    // A plugin that gives databases one name means them to share.
    if batch.table().name.database.to_lowercase() != own {
        return Ok(());
    }
    for writer in registry.other_writers(database, &route.id)? {
        let is_marked_apart = writer.marks.iter().flatten().all(|theirs| scope::are_apart(&route.marks(), theirs));
        let foreign = writer.sources.iter().find(|source| !source.to_lowercase().starts_with(&format!("{own}.")));
        if let Some(theirs) = foreign.filter(|_| !is_marked_apart) {
            return Err(Failure::fatal(format!(
                "{} and {theirs} would both go to {}, and overwrite each other. Rename one's database or table with the \
                 route plugin. If {theirs} has no rows there, run: {}",
                route.source,
                route.table.name(),
                registry.disclaimer(database, &writer, &route.id)?
            )));
        }
    }
    Ok(())
}
