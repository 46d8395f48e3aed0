//! Recovery of a pipeline with many units. Each is recovered by itself, and the whole has only its plugins' versions.
//!
//! One lease serves them all. A standby that takes it raises the whole's epoch, and each unit that has not run
//! under that epoch is recovered before it starts, so one that can't be holds up no other.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::{Recovered, Recovery, targets};
use crate::pipeline::candidate::Candidate;
use crate::pipeline::lease::{Lease, Note};
use crate::pipeline::receipt;
use crate::pipeline::spec::Pipeline;
use crate::pipeline::unit::{self, key_of};
use crate::source::LeaseTable;
use crate::store::{BackupFolder, Draft, Lock, Store};

/// In a unit's state file: the whole's epoch when it was last recovered.
const RECOVERED_IN: &str = "recovered-in";

/// Whether another host may have run this unit since this state did.
pub fn is_outdated(unit: &Store, whole: &Store) -> Result<bool> {
    Ok(unit.fact(RECOVERED_IN)?.unwrap_or(0) != receipt::epoch(whole)?)
}

impl Recovery {
    /// `units` are those to recover, and `is_all` says that they are all of them. Returns what was found of each,
    /// which is None where it has left no trace, and what the operator should know of the whole.
    pub async fn run_units(
        self,
        whole: &Pipeline,
        units: Vec<Pipeline>,
        is_all: bool,
    ) -> Result<(Vec<Result<Option<Recovered>>>, Vec<String>)> {
        let running = || format!("a host is running on {}. Stop it first", whole.state.0.display());
        let lock = whole.state.lock()?.with_context(running)?;
        let backups = self.from.as_deref().map(BackupFolder::open).transpose()?;
        let row = match whole.standby_database {
            Some(_) => LeaseTable::peek(&whole.source, &whole.name).await?,
            None => None,
        };
        let (note, leased) = row.map(|row| anyhow::Ok((Note::of(&row)?, row.epoch))).transpose()?.unwrap_or_default();
        let from = backups.as_ref().map(BackupFolder::whole).filter(|_| is_all || !whole.state.database().exists());
        let draft = draft_of(whole, &lock, from.as_deref())?;
        let Candidate { history, .. } = Candidate::load(&draft.store, whole.clone(), None)?;
        let lacking = history.lacks(whole, &note.swaps)?;
        if is_all && whole.standby_database.is_some() {
            draft.store.set_fact("epoch", &(i64::from(receipt::epoch(&draft.store)?).max(leased) + 1))?;
        }
        for unit in units.iter().filter_map(|unit| unit.unit.as_ref()) {
            unit::enter(&draft.store, &unit.part, true)?;
        }
        history.commit(&draft.store, &whole.state)?;
        draft.install(&whole.state)?;
        let mut found = Vec::new();
        for pipeline in units {
            let name = pipeline.unit.as_ref().map_or("", |unit| &unit.part.name);
            let from = backups.as_ref().map(|backups| backups.of_unit(&key_of(name))).filter(|file| file.exists());
            found.push(Recovery { from, accepts_gap: self.accepts_gap }.run_unit(pipeline, None).await);
        }
        Ok((
            found,
            lacking.iter().map(|name| format!("the last host had swapped {name}, and that swap is lost")).collect(),
        ))
    }

    /// For a standby, before the unit starts.
    pub(in crate::pipeline) async fn take_over_unit(pipeline: Pipeline, lease: &Lease) -> Result<Option<Recovered>> {
        Recovery { from: None, accepts_gap: false }.run_unit(pipeline, Some(lease)).await
    }

    async fn run_unit(&self, pipeline: Pipeline, lease: Option<&Lease>) -> Result<Option<Recovered>> {
        let (folder, epoch) = (pipeline.state.clone(), receipt::epoch(&Store::read_or_empty(pipeline.whole_state())?)?);
        let lock = folder.lock()?.with_context(|| folder.in_use())?;
        let left = (Note { has_run: true, ..Note::default() }, epoch.saturating_sub(1));
        let found = self.rebuild(pipeline, &lock, left, lease).await?;
        if folder.database().exists() {
            let store = Store::open(&folder, &lock)?;
            store.set_fact(RECOVERED_IN, &epoch).and_then(|()| store.commit())?;
        }
        Ok(found)
    }

    /// For a standby that has taken the lease. `units` are needed only where no host has run under that yet.
    pub(in crate::pipeline) async fn take_over_whole(
        whole: &Pipeline,
        units: impl Future<Output = Result<Vec<Pipeline>>>,
        lock: &Lock,
        lease: &Lease,
    ) -> Result<()> {
        let (draft, note) = (draft_of(whole, lock, None)?, lease.note());
        if !note.has_run {
            require_no_receipts(units.await?).await?;
        }
        super::keep_only_noted_swaps(&draft.store, &note)?;
        let epoch = receipt::epoch(&draft.store)?.max(lease.epoch().await).saturating_add(1);
        draft.store.set_fact("epoch", &epoch)?;
        lease.begin(epoch).await?;
        draft.install(&whole.state)
    }
}

fn draft_of(whole: &Pipeline, lock: &Lock, backup: Option<&Path>) -> Result<Draft> {
    let own = Some(whole.state.database()).filter(|own| own.exists());
    let draft = Draft::new(&whole.state, lock, backup.or(own.as_deref()))?;
    unit::claim(&draft.store, whole).map(|()| draft)
}

async fn require_no_receipts(units: Vec<Pipeline>) -> Result<()> {
    // The one before keeps the plugins compiled.
    let mut loaded = None;
    for unit in units {
        let candidate = Candidate::load(&Store::read_or_empty(&unit.state)?, unit, None)?;
        let pipeline = &loaded.insert(candidate).pipeline;
        if targets::read(pipeline, &Note::default()).await?.iter().any(|reading| reading.entry().is_some()) {
            bail!(super::ran_without_standby(crate::text::label_of_whole(&pipeline.spec.source.label)));
        }
    }
    Ok(())
}
