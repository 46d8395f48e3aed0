//! A unit for each database that the pipeline file lists, or that its pattern finds on the server.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::future::LocalBoxFuture;

use super::member::{Leaving, Member};
use super::set::Units;
use super::stored::{StoredUnit, stored_units};
use crate::event::suggestion;
use crate::pipeline::change::{Tables, patiently, preview, survey};
use crate::pipeline::problem::{Cause, Part, PartKind, Problem};
use crate::pipeline::source_state;
use crate::pipeline::spec::Pipeline;
use crate::pipeline::supervisor::Ending;
use crate::pipeline::unit::key_of;
use crate::plugin::Code;
use crate::source::{self, LeaseTable};
use crate::store::Store;

/// The server's databases are listed once in this many idle polls.
const POLLS_A_LISTING: u32 = 5;

struct Database {
    name: String,
    /// Whether, before its first start, it waits until it can be read.
    waits: bool,
}

impl Member for Database {
    fn part(&self) -> Part {
        PartKind::Database.named(&self.name)
    }

    fn narrow(&self, pipeline: &mut Pipeline) {
        pipeline.source.server.database.clone_from(&self.name);
        pipeline.stages.retain(|stage| stage.databases.as_ref().is_none_or(|chosen| chosen.includes(&self.name)));
        for sink in &mut pipeline.sinks {
            // These list their folder, which others' files must not fill, nor vanish from meanwhile.
            if matches!(&sink.plugin.code, Code::Bundled(name) if name == "file" || name == "parquet") {
                sink.plugin.grants.dir.iter_mut().for_each(|dir| dir.push(key_of(&self.name)));
                sink.plugin.grants.objects.iter_mut().for_each(|store| store.enter(&key_of(&self.name)));
            }
            sink.has_plugins = pipeline.stages.iter().any(|stage| stage.sink.as_ref() == Some(&sink.plugin.name));
        }
    }

    fn stays(&self, whole: &Pipeline) -> bool {
        whole.databases.as_ref().is_some_and(|chosen| chosen.includes(&self.name))
    }

    /// A database matches a pattern from the moment that it is created, before it has tables, CDC or grants.
    fn prepare<'a>(&'a self, own: &'a Pipeline) -> LocalBoxFuture<'a, Result<(), Problem>> {
        let is_ready = async move {
            // Its start says what is wrong with a state file.
            let Ok(store) = Store::read_or_empty(&own.state) else { return Ok(()) };
            if source_state(&store)?.stream.is_some() {
                return Ok(());
            }
            let survey = survey(&own.with_fresh_secrets(), &store).await?;
            let paused = survey.paused.iter().map(|(table, pause)| format!("{table}: {}", pause.cause));
            let problems: Vec<_> = survey.problems.iter().cloned().chain(paused).collect();
            ensure!(problems.is_empty(), "{}", problems.join("\n"));
            Ok(())
        };
        Box::pin(async move {
            let outcome: Result<()> = if self.waits { is_ready.await } else { Ok(()) };
            outcome.map_err(|error| Problem::new(Cause::NotReady, error))
        })
    }
}

fn member(name: &str, waits: bool) -> Arc<dyn Member> {
    Arc::new(Database { name: name.into(), waits })
}

fn listed(whole: &Pipeline) -> &[String] {
    whole.databases.as_ref().map_or(&[], |chosen| &chosen.names)
}

fn has_pattern(whole: &Pipeline) -> bool {
    whole.databases.as_ref().is_some_and(|chosen| !chosen.patterns.is_empty())
}

/// It asks the server only where there is a pattern.
async fn names(whole: &Pipeline) -> Result<Vec<String>> {
    let mut names = BTreeMap::new();
    if let Some(chosen) = whole.databases.as_ref().filter(|_| has_pattern(whole)) {
        let options = whole.with_fresh_secrets().source;
        for name in patiently(&options, source::list_databases(&options)).await? {
            if let Some(twin) = chosen.includes(&name).then(|| names.insert(key_of(&name), name.clone())).flatten() {
                bail!("the databases {twin} and {name} differ only in case. Give one a pipeline of its own");
            }
        }
    }
    listed(whole).iter().for_each(|name| _ = names.entry(key_of(name)).or_insert(name.clone()));
    Ok(names.into_values().collect())
}

const NO_MATCH: &str = "no database matches database-pattern, or the login may not see it (VIEW ANY DATABASE)";

/// The pipeline of each of its databases, or of the one that is named.
pub async fn database_units(whole: &Pipeline, only: Option<&str>) -> Result<Vec<Pipeline>> {
    whole.require_database_source("this command")?;
    let mut names = names(whole).await?;
    ensure!(!names.is_empty(), NO_MATCH);
    if let Some(only) = only {
        let hint = suggestion(only, &names);
        names.retain(|name| key_of(name) == key_of(only));
        ensure!(!names.is_empty(), "the pipeline has no database {only}.{hint}");
    }
    Ok(names.iter().map(|name| whole.for_member(&member(name, false))).collect())
}

/// A reload that lists a database which could not run is refused.
pub async fn require_new_ones_fit(new: &Pipeline, old: &Pipeline) -> Result<()> {
    let new = Pipeline { name: old.name.clone(), state: old.state.clone(), ..new.clone() };
    for name in listed(&new).iter().filter(|name| old.databases.as_ref().is_some_and(|known| !known.includes(name))) {
        let plan = preview(new.for_member(&member(name, false)), Tables::Ask).await;
        plan.and_then(|plan| plan.refusal()).with_context(|| format!("the database {name}"))?;
    }
    Ok(())
}

struct Follower {
    units: Arc<Units>,
    /// Fails while the databases can't be listed.
    server: Part,
    until_caught_up: bool,
    has_listed: bool,
}

/// Adds the first units, and from then on follows the pipeline file and the server.
pub async fn follow(units: &Arc<Units>, until_caught_up: bool) -> Result<()> {
    let (whole, mut reloads) = (units.pipeline(), units.whole.subscribe());
    let server = PartKind::Server.named(&whole.spec.source.server.hostname);
    units.supervisor.enlist(PartKind::Server, [server.name.clone()].into_iter());
    let mut follower = Follower { units: units.clone(), server, until_caught_up, has_listed: false };
    follower.look().await;
    for unit in stored_units(&whole.spec.state)?.unwrap_or_default() {
        // One that can't be read says so when it is next wanted.
        if units.seat(&unit.part.name).is_err() && follower.has_rows_to_deliver(&unit).unwrap_or(false) {
            units.add_to_drain(member(&unit.part.name, false));
        }
    }
    let units = units.clone();
    tokio::spawn(async move {
        loop {
            let (whole, supervisor) = (units.pipeline(), &units.supervisor);
            let usual = whole.spec.source.idle_poll_interval * POLLS_A_LISTING;
            let next_look = async {
                tokio::time::sleep(if supervisor.is_failing(&follower.server) { Duration::ZERO } else { usual }).await;
                supervisor.turn(&follower.server).await
            };
            tokio::select! {
                () = supervisor.ended() => break,
                () = units.all_done(), if follower.has_listed => break supervisor.end(Ending::CaughtUp),
                _ = reloads.changed() => {}
                () = next_look, if has_pattern(&whole.spec) && !(until_caught_up && follower.has_listed) => {}
            }
            follower.look().await;
        }
    });
    Ok(())
}

fn cause(may_pass: bool) -> Cause {
    if may_pass { Cause::SourceUnreachable } else { Cause::SourceRefused }
}

impl Follower {
    async fn look(&mut self) {
        let (whole, supervisor) = (self.units.pipeline(), self.units.supervisor.clone());
        let (wanted, problem) = match names(&whole.spec).await {
            Ok(names) if names.is_empty() => (names, Some(Problem::new(cause(!self.until_caught_up), NO_MATCH))),
            Ok(names) => (names, None),
            // Those that it has are kept, so that at least their sinks go on.
            Err(error) => {
                let may_pass = self.has_listed || LeaseTable::may_pass(&error) && !supervisor.exits();
                (self.known(&whole.spec), Some(Problem::new(cause(may_pass), error)))
            }
        };
        self.has_listed |= problem.as_ref().is_none_or(|problem| problem.detail == NO_MATCH);
        match problem {
            Some(problem) => supervisor.failed(&self.server, problem),
            None => supervisor.working(&self.server),
        }
        self.reconcile(&whole.spec, wanted).await;
    }

    fn known(&self, whole: &Pipeline) -> Vec<String> {
        let seated = self.units.seats().into_iter().filter(|seat| !seat.is_leaving() && seat.member.stays(whole));
        seated.map(|seat| seat.part.name.clone()).chain(listed(whole).iter().cloned()).collect()
    }

    async fn reconcile(&self, whole: &Pipeline, wanted: Vec<String>) {
        let (units, mut missing) = (&self.units, BTreeMap::from_iter(wanted.into_iter().map(|it| (key_of(&it), it))));
        for seat in units.seats() {
            let key = key_of(&seat.part.name);
            match (seat.is_leaving(), missing.contains_key(&key)) {
                (true, true) => units.remove(&seat.part.name, Leaving::Stopped).await,
                (true, false) => {}
                (false, true) => _ = missing.remove(&key),
                (false, false) => {
                    tracing::warn!("{} has left the pipeline. Its copies and its state stay as they are", seat.part);
                    drop(units.remove(&seat.part.name, Leaving::Drained));
                }
            }
        }
        let is_listed = |name: &String| listed(whole).iter().any(|listed| key_of(listed) == key_of(name));
        units.add_all(missing.values().map(|name| member(name, !self.until_caught_up && !is_listed(name))).collect());
    }

    fn has_rows_to_deliver(&self, unit: &StoredUnit) -> Result<bool> {
        let store = Store::read_or_empty(&unit.folder)?;
        let delivered = store.sinks()?.iter().map(|(_, progress)| progress.delivered).min().unwrap_or(0);
        let has_rows = store.outbox_index()?.iter().any(|entry| entry.whole && entry.sequence > delivered);
        Ok(has_rows && !self.units.is_outdated(&store)?)
    }
}
