//! A unit for each database that the pipeline file lists.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::member::{Leaving, Member};
use super::set::Units;
use super::stored::stored_units;
use crate::pipeline::change::{Tables, preview};
use crate::pipeline::problem::{Part, PartKind};
use crate::pipeline::spec::Pipeline;
use crate::pipeline::supervisor::Ending;
use crate::pipeline::unit::key_of;
use crate::store::Store;

struct Database(String);

impl Member for Database {
    fn part(&self) -> Part {
        PartKind::Database.named(&self.0)
    }

    fn narrow(&self, pipeline: &mut Pipeline) {
        pipeline.source.server.database.clone_from(&self.0);
        pipeline.stages.retain(|stage| stage.databases.as_ref().is_none_or(|chosen| chosen.includes(&self.0)));
        for sink in &mut pipeline.sinks {
            sink.has_plugins = pipeline.stages.iter().any(|stage| stage.sink.as_ref() == Some(&sink.plugin.name));
        }
    }

    fn stays(&self, whole: &Pipeline) -> bool {
        whole.databases.as_ref().is_some_and(|chosen| chosen.includes(&self.0))
    }
}

fn member(name: &str) -> Arc<dyn Member> {
    Arc::new(Database(name.into()))
}

fn listed(whole: &Pipeline) -> &[String] {
    whole.databases.as_ref().map_or(&[], |chosen| &chosen.names)
}

/// The pipeline of each of its databases, or of the one that is named.
pub async fn database_units(whole: &Pipeline, only: Option<&str>) -> Result<Vec<Pipeline>> {
    whole.require_database_source("this command")?;
    let mut names = listed(whole).to_vec();
    if let Some(only) = only {
        let hint = crate::event::suggestion(only, &names);
        names.retain(|name| key_of(name) == key_of(only));
        anyhow::ensure!(!names.is_empty(), "the pipeline has no database {only}.{hint}");
    }
    Ok(names.iter().map(|name| whole.for_member(&member(name))).collect())
}

/// A reload that lists a database which could not run is refused.
pub async fn require_new_ones_fit(new: &Pipeline, old: &Pipeline) -> Result<()> {
    for name in listed(new).iter().filter(|name| old.databases.as_ref().is_some_and(|known| !known.includes(name))) {
        let own =
            Pipeline { name: old.name.clone(), state: old.state.clone(), ..new.clone() }.for_member(&member(name));
        let plan = preview(own, Tables::Ask).await;
        plan.and_then(|plan| plan.refusal()).with_context(|| format!("the database {name}"))?;
    }
    Ok(())
}

/// Adds the first units, and from then on follows the pipeline file.
pub async fn follow(units: &Arc<Units>) -> Result<()> {
    let mut reloads = units.whole.subscribe();
    let whole = units.pipeline();
    reconcile(units, listed(&whole.spec));
    for unit in stored_units(&whole.spec.state)?.unwrap_or_default() {
        // One that can't be read says so when it is next wanted.
        if units.seat(&unit.part.name).is_err() && is_undelivered(&unit.folder).unwrap_or(false) {
            units.add_to_drain(member(&unit.part.name));
        }
    }
    let units = units.clone();
    tokio::spawn(async move {
        loop {
            tokio::select! {
                () = units.supervisor.ended() => break,
                () = units.all_done() => break units.supervisor.end(Ending::CaughtUp),
                _ = reloads.changed() => {}
            }
            for returning in reconcile(&units, listed(&units.pipeline().spec)) {
                units.remove(&returning, Leaving::Stopped).await;
                units.add(member(&returning));
            }
        }
    });
    Ok(())
}

/// Returns those that are wanted again while they are still leaving.
fn reconcile(units: &Arc<Units>, wanted: &[String]) -> Vec<String> {
    let keys: BTreeSet<_> = wanted.iter().map(|name| key_of(name)).collect();
    for seat in units.seats().iter().filter(|seat| !seat.is_leaving() && !keys.contains(&key_of(&seat.part.name))) {
        tracing::warn!("{} has left the pipeline. Its copies stay as they are, and so does its state", seat.part);
        drop(units.remove(&seat.part.name, Leaving::Drained));
    }
    let is_returning =
        |name: &&String| !units.add(member(name)) && units.seat(name).is_ok_and(|seat| seat.is_leaving());
    wanted.iter().filter(is_returning).cloned().collect()
}

fn is_undelivered(folder: &crate::store::Folder) -> Result<bool> {
    let store = Store::read_or_empty(folder)?;
    let delivered = store.sinks()?.iter().map(|(_, progress)| progress.delivered).min().unwrap_or(0);
    Ok(store.outbox_index()?.iter().any(|entry| entry.whole && entry.sequence > delivered))
}
