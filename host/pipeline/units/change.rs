//! A reload, a swap or a rollback of every unit, or of none.
//!
//! It is tried on all before it is applied to any. The set's own state file commits last, and a unit follows that
//! at each start, so a crash half way undoes it too.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tracing::Instrument;

use super::set::{AT_ONCE, Seat, Units, blocking, span_of};
use crate::pipeline::candidate::{Candidate, Instruction};
use crate::pipeline::change::{REFUSED, SWAP_IN_FORCE, Swapped, changes, keep_fixed};
use crate::pipeline::host::Host;
use crate::pipeline::plan::Plan;
use crate::pipeline::probation::{self, Failure};
use crate::pipeline::problem::Part;
use crate::pipeline::versions::{LoadedPipeline, WITH_STATE};
use crate::store::Store;

const FIXED: &str =
    "changes to name, state-dir, admin, pool, standby.database and the JSON's options take effect at the next start";

type Running = (Arc<Seat>, Arc<Host>);

/// Each outcome, in order, with its unit named in any error.
async fn on_each<I: Send + 'static, T: Send + 'static, F: AsyncFnOnce(Running, I) -> Result<T> + Send + 'static>(
    units: Vec<(Running, I)>,
    work: impl Fn() -> F,
) -> Vec<(Running, Result<T>)> {
    let one = |(unit, input): (Running, I)| {
        let (work, own, span) = (work(), unit.clone(), span_of(&unit.0.part));
        async move {
            let outcome = blocking(async move || work(own, input).await).instrument(span).await;
            let outcome = outcome.and_then(|outcome| outcome).with_context(|| unit.0.part.to_string());
            (unit, outcome)
        }
    };
    stream::iter(units).map(one).buffered(AT_ONCE).collect().await
}

/// One that has ended meanwhile follows the set at its next start, whatever became of the change.
fn has_ended((_, host): &Running) -> bool {
    host.supervisor().ending().is_some()
}

impl Units {
    /// Returns once the change has taken effect in every unit, or with why it was refused.
    pub async fn change(self: &Arc<Self>, instruction: Instruction) -> Result<Swapped> {
        let units = self.clone();
        blocking(async move || units.change_here(instruction).await).await?.context(REFUSED)
    }

    async fn change_here(&self, instruction: Instruction) -> Result<Swapped> {
        let _alone = self.changing.write().await;
        let (old, mut notes, mut discard) = (self.pipeline(), Vec::new(), Vec::new());
        let store = Store::read(&old.spec.state)?.context("the state file has been removed")?;
        let mut candidate = match &instruction {
            Instruction::Reload { pipeline, discard: named } => {
                let mut pipeline = (**pipeline).clone();
                notes.extend(keep_fixed(&mut pipeline, &old.spec, true)?.then_some(FIXED));
                discard.clone_from(named);
                Candidate::load(&store, pipeline, Some(old.clone()))?
            }
            _ => Candidate::unchanged(&store, old.clone())?,
        };
        candidate.replace(&store, &instruction)?;
        candidate.start_sinks().await?;
        let (new, is_reload) = (Arc::new(candidate.pipeline), matches!(instruction, Instruction::Reload { .. }));
        let seats = self.seats().into_iter().filter(|seat| !seat.is_leaving() && seat.member.stays(&new.spec));
        let running = seats.filter_map(|seat| Some(((seat.clone(), seat.host()?), ()))).collect();
        let (prepared, plan) = prepare(running, &new, &discard).await?;

        if let Some(lease) = &self.lease {
            lease.expect(new.swaps()).await?;
            notes.extend((!new.swaps().is_empty()).then_some(SWAP_IN_FORCE));
        }
        let (applied, outcome) = apply(prepared, is_reload).await;
        let outcome =
            outcome.and_then(|pause| candidate.history.commit(&self.store.lock(), &new.spec.state).map(|()| pause));
        match &outcome {
            Ok(_) => self.publish(new.clone(), is_reload),
            Err(_) => undo(applied, &old, &new, &instruction).await,
        }
        if let Some(lease) = &self.lease {
            let running = self.pipeline();
            lease.follow(&running.spec, running.swaps()).await;
        }
        let (pause_ms, changes) = (outcome?, changes(&old, &new));
        changes.iter().for_each(|change| tracing::info!("{change}"));
        let note = (!notes.is_empty()).then(|| notes.join("\n"));
        Ok(Swapped { after: String::new(), changes, pause_ms, note, plan })
    }

    fn publish(&self, whole: Arc<LoadedPipeline>, is_reload: bool) {
        self.supervisor.set_on_failure(whole.spec.on_failure);
        self.whole.send_replace(whole);
        self.supervisor.resume(|_, _| is_reload);
    }
}

async fn prepare(
    units: Vec<(Running, ())>,
    whole: &Arc<LoadedPipeline>,
    discard: &[String],
) -> Result<(Vec<(Running, (Candidate, bool))>, Plan)> {
    let work = || {
        let (whole, discard) = (whole.clone(), discard.to_vec());
        async move |(seat, host): Running, ()| {
            host.prepare_following(&whole, whole.spec.for_member(&seat.member), &discard).await
        }
    };
    let (mut prepared, mut plans) = (Vec::new(), Vec::<(Part, Plan)>::new());
    for (unit, outcome) in on_each(units, work).await.into_iter().filter(|(unit, _)| !has_ended(unit)) {
        let (candidate, plan) = outcome?;
        prepared.push((unit.clone(), (candidate, plan.makes_stale())));
        plans.push((unit.0.part.clone(), plan));
    }
    Ok((prepared, Plan::of_units(plans)))
}

/// Returns the units that it took effect in, and the longest pause or the first error.
async fn apply(units: Vec<(Running, (Candidate, bool))>, is_reload: bool) -> (Vec<(Running, ())>, Result<f64>) {
    let work = || {
        async move |(_, host): Running, (candidate, makes_stale)| {
            host.apply_following(candidate, is_reload, makes_stale).await
        }
    };
    let (mut applied, mut outcome) = (Vec::new(), Ok(0.0));
    for (unit, own) in on_each(units, work).await.into_iter().filter(|(unit, _)| !has_ended(unit)) {
        applied.extend(own.is_ok().then_some((unit, ())));
        outcome = outcome.and_then(|longest| own.map(|pause| f64::max(longest, pause.as_secs_f64() * 1000.0)));
    }
    (applied, outcome)
}

/// A unit that can't go back is stopped, since it must not run what the others don't.
async fn undo(units: Vec<(Running, ())>, old: &LoadedPipeline, new: &LoadedPipeline, undone: &Instruction) {
    let mut old = old.clone();
    if let Instruction::Rollback { name, with_state: true, .. } = undone {
        old.plugins.get_mut(name).into_iter().for_each(|loaded| loaded.version.by = format!("undoing{WITH_STATE}"));
    }
    let (old, added) = (Arc::new(old), Vec::from_iter(new.spec.sinks.iter().map(|sink| sink.plugin.name.clone())));
    let work = || {
        let (old, added) = (old.clone(), added.clone());
        async move |(seat, host): Running, ()| {
            let (candidate, _) = host.prepare_following(&old, old.spec.for_member(&seat.member), &added).await?;
            host.apply_following(candidate, false, false).await
        }
    };
    for ((_, host), outcome) in on_each(units, work).await {
        if let Err(error) = outcome {
            host.supervisor().abort(error.context("it could not go back after a change that another unit refused"));
        }
    }
}

/// A version that fails on probation in one unit is rolled back in all.
pub async fn roll_back_failures(units: Weak<Units>, mut failures: mpsc::UnboundedReceiver<(Arc<Host>, Failure)>) {
    while let Some((host, failure)) = failures.recv().await
        && let Some(units) = units.upgrade()
    {
        let outcome = units.change(probation::rollback(&failure)).await;
        probation::conclude(&host, failure, outcome.map(drop));
    }
}
