//! A resync: note what is written, then remove the rest.
//!
//! Whether one is under way is a fact in the registry, so it changes only with a commit. Changes of
//! schema, which MySQL commits at once, come before the transaction or after it, and can all be repeated.

use std::rc::Rc;

use lsnpipe_plugin::{Batch, Failure, Result};

use crate::catalog::describe;
use crate::config::{Location, Mode};
use crate::database::{Database, Dialect, joined, list};
use crate::ddl::{Definition, Keys};
use crate::registry::Sweep;
use crate::session::Session;
use crate::tables::Route;
use crate::target::Target;
use crate::{clock, plan, retire, work};

fn prepare(session: &mut Session, batches: &[Batch]) -> Result<Vec<Rc<Route>>> {
    let Session { database, config, registry, tables, .. } = session;
    // The second time, each sees what the others added.
    let first = tables.prepare(database, config, registry, batches)?;
    first.iter().for_each(|route| tables.forget(&route.id));
    let routes = tables.prepare(database, config, registry, batches)?;
    match routes.first() {
        Some(first) if routes.iter().all(|route| route.id == first.id) => Ok(routes),
        _ => Err(Failure::fatal("a sweep takes the source tables of one target table")),
    }
}

pub fn begin(session: &mut Session, batches: &[Batch]) -> Result<Location> {
    if let Some(why) = &session.registry.unusable {
        return Err(Failure::fatal(format!(
            "the sink must be allowed to create tables of its own to mend a copy: {why}"
        )));
    }
    let routes = prepare(session, batches)?;
    let Session { database, config, registry, tables, .. } = session;
    let Route { layout, id, table: target, .. } = &*routes[0];
    let other_key = config.create_tables && plan::has_other_key(database.dialect, layout, &target.table);
    let (logs, keyless) = (target.mode == Mode::Changelog, target.key.is_empty());
    let (shadow, location) = (!logs && (keyless || other_key), work::location(&registry.name, id));
    let mut statements = vec![format!("DROP TABLE IF EXISTS {}", database.qualify(&location))];
    if logs && other_key {
        statements.extend(rekeyed(database, &routes[0]).alter(database, &target.table)?);
    }
    if !(logs && keyless) {
        statements.extend(work::definition(database, layout, target, shadow).create(database, &location, false));
    }
    database.define(&statements)?;
    let mut sweep = if shadow { Sweep::Shadow } else { Sweep::Notes };
    if logs && keyless {
        database.begin()?;
        routes.iter().try_for_each(|route| retire::log_truncate(database, &route.table, &route.marks()))?;
        sweep = Sweep::Finished { kept: None, key: Vec::new(), tidy: true };
    }
    registry.change(id, |facts| {
        facts.sweep = Some(sweep);
        routes.iter().for_each(|route| facts.sources.entry(route.source.clone()).or_default().marks = route.marks());
    });
    tables.forget(id);
    Ok(layout.location.clone())
}

pub fn finish(session: &mut Session, batches: &[Batch], delete: bool) -> Result<Option<String>> {
    let routes = prepare(session, batches)?;
    let (id, mut key) = (&routes[0].id, Vec::new());
    let kept = match (&session.registry.facts(id).sweep, &routes[0].table.notes) {
        (Some(Sweep::Finished { kept, .. }), _) => return Ok(kept.clone()),
        (Some(Sweep::Notes), Some(_)) if !delete => None,
        (Some(Sweep::Notes), Some(notes)) => remove_unnoted(session, &routes, notes)?,
        (Some(Sweep::Shadow), _) if !delete => Some(
            "it has no key, or a new one, so only a whole reading can replace its rows, and it is as it was when that began".into(),
        ),
        (Some(Sweep::Shadow), _) => replace_rows(session, &routes, &mut key)?,
        _ => Some("the target has no record that the resync began".into()),
    };
    let whole = delete && kept.is_none();
    let written =
        |name: &String| routes.iter().any(|route| route.table.columns.iter().any(|column| column.field.name == *name));
    session.registry.change(id, |facts| {
        facts.lacks_changes = facts.sweep == Some(Sweep::Shadow) && !whole;
        facts.sweep = Some(Sweep::Finished { kept: kept.clone(), key, tidy: false });
        let fed =
            facts.sources.iter_mut().filter(|(name, _)| whole && routes.iter().any(|route| route.source == **name));
        fed.for_each(|(_, source)| source.columns.retain(|name, _| written(name)));
    });
    session.tables.forget(id);
    Ok(kept)
}

fn remove_unnoted(session: &Session, routes: &[Rc<Route>], notes: &str) -> Result<Option<String>> {
    let (database, target) = (&session.database, &routes[0].table);
    if database.dialect == Dialect::Postgres {
        database.execute(&format!("ANALYZE {notes}"))?;
    }
    database.begin()?;
    let scope = session.scope(routes)?;
    let rows = format!("{} AND {}", scope.rows, work::unnoted(database, target, notes, target.name())?);
    if scope.doubt.is_some() {
        let any = database.any(target.name(), &format!("{rows} AND {}", retire::live(database, target)))?;
        return Ok(scope.doubt.filter(|_| any));
    }
    retire::rows(database, target, &rows)?;
    // A fresh copy would have nothing in a column that no longer arrives.
    let sources = &session.registry.facts(&routes[0].id).sources;
    let once_written = |name: &String| {
        routes.iter().any(|route| sources.get(&route.source).is_some_and(|source| source.columns.contains_key(name)))
    };
    let written =
        |name: &String| routes.iter().any(|route| route.table.columns.iter().any(|column| column.field.name == *name));
    let left = target
        .table
        .columns
        .iter()
        .filter(|column| once_written(&column.name) && !written(&column.name) && !column.required);
    let left: Vec<_> = left.map(|column| database.quote(&column.name)).collect();
    if !left.is_empty() && matches!(target.mode, Mode::Mirror | Mode::SoftDelete) && target.table.ours {
        let emptied = list(left.iter().map(|name| format!("{name} = NULL")));
        let filled = joined(left.iter().map(|name| format!("{name} IS NOT NULL")), "OR");
        let rows = format!("{} AND {}", scope.rows, retire::live(database, target));
        database.execute(&format!("UPDATE {} SET {emptied} WHERE {rows} AND {filled}", target.name()))?;
    }
    Ok(None)
}

/// The table keyed as the source now is.
fn rekeyed(database: &Database, route: &Route) -> Definition {
    let keys = plan::keys(&route.layout, route.table.mode, |at| route.table.columns[at].field.name.clone());
    Definition { keys, ..Definition::of(&route.table.table) }.within_limits(database.dialect)
}

/// Moves the shadow's rows into the table itself, which so keeps its grants, views, triggers and indexes.
fn replace_rows(session: &Session, routes: &[Rc<Route>], key: &mut Vec<String>) -> Result<Option<String>> {
    let (database, route, target) = (&session.database, &routes[0], &routes[0].table);
    let Some(shadow) = routes.iter().rev().find_map(|route| route.shadow.as_ref()) else {
        return Ok(Some("its work table was dropped during the resync".into()));
    };
    let scope = session.scope(routes)?;
    if scope.doubt.is_some() && database.any(target.name(), &scope.rows)? {
        return Ok(scope.doubt);
    }
    // The old rows may not fit the new key, nor the new rows the old, so it is unique only afterwards.
    let mut definition = rekeyed(database, route);
    if target.table.ours && session.config.create_tables {
        *key = std::mem::take(&mut definition.keys.primary);
        if plan::has_other_key(database.dialect, &route.layout, &target.table) {
            definition.keys.lookup.extend(key.iter().cloned());
            database.define(&definition.alter(database, &target.table)?)?;
        }
    }
    database.begin()?;
    let now = retire::rows(database, target, &scope.rows)?;
    if target.mode == Mode::SoftDelete {
        let same = target.same_key(database.dialect, target.name(), "shadow", false);
        database.execute(&format!(
            "DELETE FROM {} WHERE EXISTS (SELECT 1 FROM {} shadow WHERE {same})",
            target.name(),
            shadow.name()
        ))?;
    }
    copy_rows(database, target, shadow, now).map(|()| None)
}

fn copy_rows(database: &Database, target: &Target, shadow: &Target, now: i64) -> Result<()> {
    let columns = shadow.table.columns.iter().filter(|column| target.table.column(&column.name).is_some());
    let columns = list(columns.map(|column| database.quote(&column.name)));
    let stamps = match target.mode {
        Mode::SoftDelete => ", FALSE".into(),
        Mode::History => format!(", {}, NULL, TRUE", database.literal(clock::value(Some(now)))?),
        _ => String::new(),
    };
    let added: String = target.columns[target.sourced..].iter().map(|column| format!(", {}", column.name)).collect();
    let head = target.insert_into(database, &format!("{columns}{added}"));
    database.execute(&format!("{head} SELECT {columns}{stamps} FROM {}", shadow.name())).map(drop)
}

/// Drops the work tables of finished resyncs, and makes their new keys primary. Runs between transactions.
pub fn tidy(session: &mut Session) -> Result<()> {
    let Session { database, config, registry, tables, .. } = session;
    for (id, kept, key) in registry.untidy() {
        // Only a table in a schema has the dot, unless it is in the table's own name.
        let split = id.split_once('.').filter(|_| config.schema.is_some() && database.dialect != Dialect::Sqlite);
        let location = Location {
            schema: split.map(|(schema, _)| schema.into()),
            table: split.map_or(&*id, |(_, table)| table).into(),
        };
        let table = if key.is_empty() { None } else { describe(database, &location)? };
        if let Some(table) = table.filter(|table| Keys::of(table) == Keys { lookup: key.clone(), ..Keys::default() }) {
            let columns = Vec::from_iter(key.iter().map(|name| database.quote(name)));
            let null = joined(columns.iter().map(|name| format!("{name} IS NULL")), "OR");
            // Others' rows, or those of an earlier key that a mode keeps, may stand in the way for good.
            if !database
                .any(&table.name, &format!("1 = 1 GROUP BY {} HAVING COUNT(*) > 1 OR {null}", list(&columns)))?
            {
                let keyed = Definition { keys: Keys { primary: key, ..Keys::default() }, ..Definition::of(&table) };
                database.define(&keyed.alter(database, &table)?)?;
            }
        }
        database
            .define(&[format!("DROP TABLE IF EXISTS {}", database.qualify(&work::location(&registry.name, &id)))])?;
        registry.change(&id, |facts| facts.sweep = Some(Sweep::Finished { kept, key: Vec::new(), tidy: true }));
        tables.forget(&id);
    }
    Ok(())
}
