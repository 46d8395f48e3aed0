//! Makes a state file from what the targets hold, with the help of an older one where there is any.
//!
//! Each sink gets a position: the last commit that it holds. The stream starts at the oldest, and each
//! sink skips what it has. A copy keeps its state only where a fingerprint vouches for it.

mod copies;
mod holding;
mod partition;
mod rebuild;
mod targets;
mod units;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use self::holding::{Evidence, Holding, Older};
pub use self::partition::{take_partition, unshared};
use self::targets::Reading;
pub use self::units::is_outdated;
use super::candidate::Candidate;
use super::lease::{Lease, Note};
use super::ledger::{CopyReport, CopyState, Ledger, View};
use super::receipt_text::Extent;
use super::spec::{Pipeline, SinkSpec};
use super::versions::LoadedPipeline;
use super::{now_ms, receipt, source_state};
use crate::event::Lsn;
use crate::source::{self, LeaseTable};
use crate::store::{Draft, Lock, Progress, Store};

/// More entries than a host makes in a millisecond, and than it can have made since its last receipt.
const ENTRIES_A_MILLISECOND: i64 = 1 << 10;
const UNSEEN_ENTRIES: i64 = 1 << 20;

pub struct Recovery {
    /// A backup, or a state file that has fallen behind its targets.
    pub from: Option<PathBuf>,
    pub accepts_gap: bool,
}

#[derive(Serialize)]
pub struct Recovered {
    /// The stream goes on after this commit.
    pub after: String,
    pub sinks: Vec<SinkFound>,
    /// Those that are stale.
    pub copies: Vec<CopyReport>,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
pub struct SinkFound {
    pub name: String,
    /// The last commit that it holds, or will have been given by the entries in a backup.
    pub position: Option<String>,
    pub known_from: Option<Evidence>,
    pub exactly_once: bool,
}

impl Recovery {
    pub async fn run(self, pipeline: Pipeline) -> Result<Recovered> {
        let (folder, label) = (pipeline.state.clone(), pipeline.source.label.clone());
        let running = || format!("a host is running on {}. Stop it first", folder.0.display());
        let lock = folder.lock()?.with_context(running)?;
        let row = LeaseTable::peek(&pipeline.source, &pipeline.name).await?;
        let left = row.map(|row| anyhow::Ok((Note::of(&row)?, row.epoch.try_into()?))).transpose()?;
        let recovered = self.rebuild(pipeline, &lock, left.unwrap_or_default(), None).await?;
        recovered.with_context(|| {
            format!(
                "no target holds anything of this pipeline, so there is nothing to recover. Check its `name` and its \
                 sinks' addresses. Or start it afresh: lsnpipe run {label}"
            )
        })
    }

    /// For a standby. None where the pipeline is new.
    pub(super) async fn take_over(pipeline: Pipeline, lock: &Lock, lease: &Lease) -> Result<Option<Recovered>> {
        let left = (lease.note(), lease.epoch().await);
        Recovery { from: None, accepts_gap: false }.rebuild(pipeline, lock, left, Some(lease)).await
    }

    /// None where the pipeline has left no trace. It claims no target until it knows that it can go on.
    /// `note` and `leased` are what the lease's row says, with its epoch.
    async fn rebuild(
        &self,
        pipeline: Pipeline,
        lock: &Lock,
        (note, leased): (Note, u32),
        lease: Option<&Lease>,
    ) -> Result<Option<Recovered>> {
        let own = Some(pipeline.state.database()).filter(|own| own.exists());
        let draft = Draft::new(&pipeline.state, lock, self.from.as_ref().or(own.as_ref()).map(PathBuf::as_path))?;
        let store = &draft.store;
        if lease.is_some() {
            keep_only_noted_swaps(store, &note)?;
        }
        let candidate = Candidate::load(store, pipeline, None)?;
        candidate.start_sinks().await?;
        let pipeline = &candidate.pipeline;
        let readings = targets::read(pipeline, &note).await?;
        adopt_salt(store, &pipeline.spec, &readings)?;
        let (older, mut holdings) = (Older::read(store)?, BTreeMap::new());
        let sinks = || pipeline.spec.sinks.iter().zip(&readings);
        for (sink, reading) in sinks() {
            holdings.extend(Holding::of(sink, reading, &older, store)?.map(|found| (sink.plugin.name.clone(), found)));
        }
        // A sink with no receipts can't say that it is empty, but a lease that nobody has run under can.
        let is_first = lease.is_some() && !note.has_run;
        let is_empty = |(sink, reading): (&SinkSpec, &Reading)| {
            is_first && !reading.is_tracked || holdings.get(&sink.plugin.name).is_none_or(|holding| holding.is_empty)
        };
        let is_new = older.position.is_none() && sinks().all(is_empty);
        if is_new && lease.is_none() {
            return Ok(None);
        }
        ensure!(is_new || !is_first, ran_without_standby(&pipeline.spec.source.label));

        let (last_whole, mut by, mut found) = (older.last_whole, 0, None);
        if !is_new {
            self.require_positions(&holdings)?;
            let mut notes = rebuild::state(&candidate, store, older, &mut holdings).await?;
            notes.extend(forget(&candidate, store, &note)?);
            by = renumber(pipeline, store, &readings)?;
            found = Some(report(pipeline, store, &readings, &holdings, notes).await?);
        }
        let epochs = readings.iter().filter_map(|reading| Some(reading.receipt.as_ref()?.contents.epoch));
        let epoch = epochs.fold(receipt::epoch(store)?.max(leased), u32::max).saturating_add(1);
        store.set_fact("epoch", &epoch)?;
        if let Some(lease) = lease.filter(|_| pipeline.spec.unit.is_none()) {
            lease.begin(epoch).await?;
        }
        for (name, reading) in sinks().map(|(sink, reading)| (&sink.plugin.name, reading)) {
            let receipt = targets::claim(pipeline, name, reading, epoch, None).await?;
            let delivered = holdings.get(name).and_then(|holding| holding.delivered).unwrap_or(last_whole) + by;
            store.set_sink(name, Some(&Progress { delivered, receipt }))?;
        }
        draft.install(&pipeline.spec.state)?;
        Ok(found)
    }

    fn require_positions(&self, holdings: &BTreeMap<String, Holding>) -> Result<()> {
        let unknown = holdings.iter().filter(|(_, holding)| holding.position.is_none() && !holding.is_empty);
        let unknown: Vec<_> = unknown.map(|(name, _)| name.as_str()).collect();
        if self.accepts_gap || unknown.is_empty() {
            return Ok(());
        }
        bail!(
            "nothing says how far these sinks had got, since they keep no receipts, or have one from the first \
             release: {}. Nothing was changed. Give `lsnpipe recover` a backup with --from FILE, or go on with \
             --accept-gap, and they may miss changes",
            unknown.join(", ")
        )
    }
}

/// A swap that this host once had may have been undone on another.
fn keep_only_noted_swaps(store: &Store, note: &Note) -> Result<()> {
    let mut versions = store.versions()?;
    versions.retain(|(plugin, _)| note.swaps.iter().any(|swap| swap.plugin == *plugin));
    store.set_versions(&versions, true)
}

fn ran_without_standby(label: &str) -> String {
    format!(
        "this pipeline has run without --standby, and may be running still. Start its host with --standby too. If \
         that host is gone, run here: lsnpipe recover {label}"
    )
}

/// Returns what the operator should know of the sinks and swaps that are left behind.
fn forget(candidate: &Candidate, store: &Store, note: &Note) -> Result<Vec<String>> {
    let (pipeline, mut notes) = (&candidate.pipeline.spec, Vec::new());
    for (name, _) in store.sinks()?.into_iter().filter(|(name, _)| pipeline.sink(name).is_none()) {
        store.set_sink(&name, None)?;
        notes.push(format!("the sink {name} is not in the pipeline file, and is forgotten"));
    }
    let lacking = candidate.history.lacks(pipeline, &note.swaps)?;
    notes.extend(lacking.iter().map(|name| format!("the last host had swapped {name}, and that swap is lost")));
    Ok(notes)
}

/// Fingerprints can be checked only with the salt that made them, which also tells one pipeline from another.
fn adopt_salt(store: &Store, pipeline: &Pipeline, readings: &[Reading]) -> Result<()> {
    let database = &pipeline.source.server.database;
    if let Some(stream) = source_state(store)?.stream.filter(|it| it.database.to_lowercase() != database.to_lowercase())
    {
        bail!("the state to recover from belongs to the database {}, not {database}", stream.database);
    }
    let mut salts = Vec::new();
    for (sink, reading) in pipeline.sinks.iter().zip(readings) {
        let Some(contents) = reading.receipt.as_ref().map(|receipt| &receipt.contents) else { continue };
        let Extent::Through(position) = contents.extent else { continue };
        let sink = &sink.plugin.name;
        ensure!(position.bookmark.is_in(database), "the sink {sink} holds changes of another database than {database}");
        salts.push(&contents.salt);
    }
    let own = store.salt()?;
    match salts.first() {
        Some(salt) if store.copies::<serde::de::IgnoredAny>()?.is_empty() => store.set_fact("salt", salt),
        Some(_) if !salts.contains(&&own) => bail!(
            "the state to recover from is not the one that wrote the targets' receipts. Recover without it: leave \
             out --from, and move away any {}",
            pipeline.state.database().display()
        ),
        _ => store.ensure_salt(),
    }
}

/// Event ids must sort after any that the lost host gave out, though nobody knows its last.
/// Returns how far the entries have moved.
fn renumber(pipeline: &LoadedPipeline, store: &Store, readings: &[Reading]) -> Result<i64> {
    let old = store.fact::<i64>("head")?.unwrap_or(0);
    let known =
        readings.iter().filter_map(|reading| Some(reading.receipt.as_ref()?.entry.sequence)).fold(old, i64::max);
    let head = known.saturating_add(UNSEEN_ENTRIES).max(now_ms() * ENTRIES_A_MILLISECOND);
    let (mut ledger, by) = (Ledger::load(store)?, head - old);
    store.renumber_outbox(by)?;
    ledger.keep_sinks(|name| pipeline.spec.sink(name).is_some());
    for id in ledger.select(|_, _| true) {
        let copy = ledger.edit(&id);
        let since = copy.proof.as_mut().map(|proof| &mut proof.since);
        [&mut copy.announced, &mut copy.restarted, &mut copy.loaded].into_iter().chain(since).for_each(|at| *at += by);
    }
    ledger.save(store).map(|()| by)
}

async fn report(
    pipeline: &LoadedPipeline,
    store: &Store,
    readings: &[Reading],
    holdings: &BTreeMap<String, Holding>,
    mut notes: Vec<String>,
) -> Result<Recovered> {
    let (state, options) = (source_state(store)?, &pipeline.spec.source);
    let survey = source::survey(options, &state, &store.requests()?).await?;
    notes.extend(survey.paused.iter().map(|(table, pause)| format!("{table}: {}. {}", pause.cause, pause.remedy)));
    notes.extend(survey.problems);
    let mut copies = View::read(store)?.report(&options.label, |_| i64::MAX);
    copies.retain(|copy| copy.state == CopyState::Stale);
    let sinks = pipeline.spec.sinks.iter().zip(readings).map(|(sink, reading)| {
        let holding = holdings.get(&sink.plugin.name);
        SinkFound {
            name: sink.plugin.name.clone(),
            position: holding.and_then(|holding| Some(holding.position?.bookmark.after.to_string())),
            known_from: holding.and_then(|holding| holding.position.map(|_| holding.evidence)),
            exactly_once: reading.is_tracked,
        }
    });
    let after = state.stream.map_or(Lsn::ZERO, |stream| stream.cursor.sent()).to_string();
    Ok(Recovered { after, sinks: sinks.collect(), copies, notes })
}
