//! Runs a changing set of units. Its own supervisor has a part for each, which fails when the unit can't run at all.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::{RwLock, Semaphore, mpsc, watch};
use tracing::Instrument;

use super::member::{Leaving, Member};
use crate::event::suggestion;
use crate::pipeline::candidate::Candidate;
use crate::pipeline::host::{Host, RunOptions};
use crate::pipeline::lease::{self, Lease};
use crate::pipeline::probation::Failures;
use crate::pipeline::problem::{Cause, Part, Problem};
use crate::pipeline::recovery::{self, Recovered, Recovery};
use crate::pipeline::spec::Pipeline;
use crate::pipeline::supervisor::{Ending, Supervisor};
use crate::pipeline::unit::{self, key_of};
use crate::pipeline::versions::LoadedPipeline;
use crate::store::{Lock, Store};

/// How many units are started, or tried with a change, at once.
pub const AT_ONCE: usize = 8;

pub struct Units {
    /// The pipeline file's pipeline, with the plugins that every unit runs.
    pub(super) whole: watch::Sender<Arc<LoadedPipeline>>,
    pub(super) store: Mutex<Store>,
    pub(super) supervisor: Arc<Supervisor>,
    /// A change has it alone, so no unit starts with the plugins that it replaces.
    pub(super) changing: RwLock<()>,
    pub(super) lease: Option<Arc<Lease>>,
    /// Whoever adds units holds a receiver for as long as it has anything to finish.
    pub(super) attendants: watch::Sender<()>,
    /// By key.
    seats: watch::Sender<BTreeMap<String, Arc<Seat>>>,
    starts: Semaphore,
    until_caught_up: bool,
    discard: Vec<String>,
    on_probation: Failures,
    _lock: Lock,
}

pub struct Seat {
    pub member: Arc<dyn Member>,
    pub part: Part,
    host: Mutex<Option<Arc<Host>>>,
    leaving: watch::Sender<Option<Leaving>>,
    /// It has read all that it was asked to, or has left.
    is_done: watch::Sender<bool>,
}

impl Seat {
    /// None while it is not running.
    pub fn host(&self) -> Option<Arc<Host>> {
        self.host.lock().clone()
    }

    pub fn is_leaving(&self) -> bool {
        self.leaving.borrow().is_some()
    }

    async fn told(&self, wanted: impl Fn(Leaving) -> bool) {
        let _ = self.leaving.subscribe().wait_for(|leaving| leaving.is_some_and(&wanted)).await;
    }
}

/// Plugins and the state file block, so this has a thread.
pub async fn blocking<T: Send + 'static>(work: impl AsyncFnOnce() -> T + Send + 'static) -> Result<T> {
    let (runtime, span) = (tokio::runtime::Handle::current(), tracing::Span::current());
    Ok(tokio::task::spawn_blocking(move || span.in_scope(|| runtime.block_on(work()))).await?)
}

/// Puts the unit's name in each line that is logged for it.
pub fn span_of(part: &Part) -> tracing::Span {
    tracing::error_span!(parent: None, "unit", name = part.name)
}

impl Units {
    /// It has no units until they are added. Compiles plugins, so call it where blocking is allowed.
    pub async fn start(pipeline: Pipeline, options: RunOptions) -> Result<Arc<Units>> {
        // Each unit keeps several files open, and the usual soft limit is 1024.
        let files = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: files.maximum.or(Some(10_240)), ..files });
        let folder = pipeline.state.clone();
        let lock = folder.lock()?.with_context(|| folder.in_use())?;
        let store = Store::open(&folder, &lock)?;
        unit::claim(&store, &pipeline)?;
        let candidate = Candidate::load(&store, pipeline, None)?;
        candidate.start_sinks().await?;
        candidate.start_stages(&store).await?;
        let Candidate { pipeline: whole, history, .. } = candidate;
        if let Some(lease) = &options.lease {
            lease.expect(whole.swaps()).await?;
        }
        history.commit(&store, &folder)?;
        let spec = &whole.spec;
        let supervisor = Arc::new(Supervisor::new(&spec.source.label, spec.on_failure, options.until_caught_up));
        if let Some(lease) = &options.lease {
            lease.follow(spec, whole.swaps()).await;
            let (lost, supervisor) = (lease.lost(), supervisor.clone());
            tokio::spawn(async move { lost.await.then(|| supervisor.abort(anyhow!(lease::LOST))) });
        }
        let (on_probation, failures) = mpsc::unbounded_channel();
        let units = Arc::new(Units {
            whole: watch::Sender::new(whole.into()),
            store: store.into(),
            changing: RwLock::default(),
            lease: options.lease,
            attendants: watch::Sender::new(()),
            seats: watch::Sender::default(),
            starts: Semaphore::new(AT_ONCE),
            until_caught_up: options.until_caught_up,
            discard: options.discard,
            _lock: lock,
            supervisor,
            on_probation,
        });
        tokio::spawn(super::change::roll_back_failures(Arc::downgrade(&units), failures));
        Ok(units)
    }

    pub fn pipeline(&self) -> Arc<LoadedPipeline> {
        self.whole.borrow().clone()
    }

    pub fn seats(&self) -> Vec<Arc<Seat>> {
        self.seats.borrow().values().cloned().collect()
    }

    pub fn seat(&self, name: &str) -> Result<Arc<Seat>> {
        let seats = self.seats.borrow();
        seats.get(&key_of(name)).cloned().with_context(|| {
            let hint = suggestion(name, seats.values().map(|seat| &seat.part.name));
            format!("the pipeline is not reading {name}.{hint}")
        })
    }

    /// Starts it in the background. False where one of its name is there, though it may be leaving.
    pub fn add(self: &Arc<Self>, member: Arc<dyn Member>) -> bool {
        self.share_among(self.seats.borrow().len() + 1);
        self.seat_as(member, None)
    }

    /// Each gets its share of memory by the number that there will be.
    pub fn add_all(self: &Arc<Self>, members: Vec<Arc<dyn Member>>) {
        self.share_among(self.seats.borrow().len() + members.len());
        members.into_iter().for_each(|member| _ = self.seat_as(member, None));
    }

    fn share_among(&self, count: usize) {
        self.pipeline().spec.pools.iter().for_each(|pools| pools.set_units(count));
    }

    /// Whether a standby must recover this unit's state before it can run.
    pub fn is_outdated(&self, unit: &Store) -> Result<bool> {
        Ok(self.lease.is_some() && recovery::is_outdated(unit, &self.store.lock())?)
    }

    /// For one that has left with entries still in its outbox: it delivers those, and reads nothing.
    pub fn add_to_drain(self: &Arc<Self>, member: Arc<dyn Member>) -> bool {
        self.seat_as(member, Some(Leaving::Drained))
    }

    fn seat_as(self: &Arc<Self>, member: Arc<dyn Member>, leaving: Option<Leaving>) -> bool {
        let (part, leaving, is_done) = (member.part(), watch::Sender::new(leaving), watch::Sender::new(false));
        let seat = Arc::new(Seat { member, host: Mutex::default(), part, leaving, is_done });
        self.seats.send_if_modified(|seats| {
            let std::collections::btree_map::Entry::Vacant(free) = seats.entry(key_of(&seat.part.name)) else {
                return false;
            };
            free.insert(seat.clone());
            self.supervisor.enlist(seat.part.kind, seats.values().map(|seat| seat.part.name.clone()));
            tokio::spawn(self.clone().attend(seat.clone()).instrument(span_of(&seat.part)));
            true
        })
    }

    /// It begins to leave at once. The result resolves once it has gone, and need not be awaited.
    pub fn remove(&self, name: &str, how: Leaving) -> impl Future<Output = ()> + use<> {
        let (seat, mut seats) = (self.seat(name).ok(), self.seats.subscribe());
        seat.iter().for_each(|seat| _ = seat.leaving.send_replace(Some(how)));
        async move {
            let is_it = |other: &Arc<Seat>| seat.as_ref().is_some_and(|seat| Arc::ptr_eq(seat, other));
            let _ = seats.wait_for(|seats| !seats.values().any(is_it)).await;
        }
    }

    async fn attend(self: Arc<Self>, seat: Arc<Seat>) {
        loop {
            tokio::select! {
                biased;
                () = self.supervisor.ended() => break,
                () = seat.told(|how| how != Leaving::Drained) => break,
                () = seat.told(|_| true), if self.supervisor.is_failing(&seat.part) => break,
                () = self.supervisor.turn(&seat.part) => {}
            }
            match self.run(&seat).await {
                Ok(()) => break,
                Err(error) => self.fail(&seat.part, error),
            }
        }
        seat.is_done.send_replace(true);
        tokio::select! {
            biased;
            () = seat.told(|_| true) => {}
            () = self.supervisor.ended() => return,
        }
        *seat.host.lock() = None;
        self.seats.send_modify(|seats| {
            seats.remove(&key_of(&seat.part.name));
            self.supervisor.enlist(seat.part.kind, seats.values().map(|seat| seat.part.name.clone()));
        });
    }

    fn fail(&self, part: &Part, error: anyhow::Error) {
        match error.downcast::<Unprepared>() {
            Ok(Unprepared(problem)) => self.supervisor.failed(part, problem),
            Err(error) if self.supervisor.exits() || self.supervisor.ending().is_some() => {
                self.supervisor.abort(error.context(part.to_string()))
            }
            Err(error) => self.supervisor.failed(part, Problem::new(Cause::UnitFailed, error)),
        }
    }

    pub(super) fn discard_state(&self, part: &Part) -> Result<()> {
        let folder = self.pipeline().spec.state.of_unit(&key_of(&part.name)).0;
        // A report that is opening its state file would add files while they are being deleted.
        let aside = folder.with_extension("discarded");
        let delete = || {
            aside.exists().then(|| std::fs::remove_dir_all(&aside)).transpose()?;
            std::fs::rename(&folder, &aside).and_then(|()| std::fs::remove_dir_all(&aside))
        };
        if folder.try_exists()? {
            delete().with_context(|| format!("can't delete {}", folder.display()))?;
        }
        unit::enter(&self.store.lock(), part, false)
    }

    async fn run(self: &Arc<Self>, seat: &Arc<Seat>) -> Result<()> {
        let (units, own) = (self.clone(), seat.clone());
        let permit = tokio::select! {
            permit = self.starts.acquire() => permit?,
            () = self.supervisor.ended() => return Ok(()),
        };
        let Some(host) = blocking(async move || units.start_host(&own).await).await?? else { return Ok(()) };
        drop(permit);
        self.supervisor.working(&seat.part);
        let mut is_draining = false;
        loop {
            tokio::select! {
                () = host.supervisor().ended() => break,
                () = self.supervisor.ended() => break,
                () = seat.told(|how| how != Leaving::Drained) => break,
                () = seat.told(|_| true), if !is_draining => {
                    is_draining = true;
                    host.drain();
                }
            }
        }
        host.stop();
        let outcome = host.finish().await.inspect_err(|_| *seat.host.lock() = None);
        match outcome {
            Err(_) if host.supervisor().is_taken_over() && seat.member.moves_alone() => {
                Err(anyhow!(Unprepared(Problem::new(Cause::Unavailable, "another worker has taken it over"))))
            }
            // Whoever has taken over one unit is about to take the others.
            Err(error) if host.supervisor().is_taken_over() && !seat.is_leaving() => {
                self.supervisor.abort(error.context(seat.part.to_string()));
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// None where the set has ended first.
    async fn start_host(&self, seat: &Seat) -> Result<Option<Arc<Host>>> {
        unit::enter(&self.store.lock(), &seat.part, true)?;
        if !seat.is_leaving() {
            let own = self.pipeline().spec.for_member(&seat.member);
            tokio::select! {
                prepared = seat.member.prepare(&own) => prepared.map_err(|problem| anyhow!(Unprepared(problem)))?,
                () = self.supervisor.ended() => return Ok(None),
            }
            self.take_over(own).await.map_err(|error| anyhow!(Unprepared(Problem::new(Cause::Unavailable, error))))?;
        }
        let _unchanged = self.changing.read().await;
        let whole = self.pipeline();
        let options = RunOptions {
            until_caught_up: self.until_caught_up,
            discard: self.discard.clone(),
            lease: self.lease.clone(),
            only_drains: seat.is_leaving(),
            whole: Some(whole.clone()),
            on_probation: Some(self.on_probation.clone()),
            ..RunOptions::default()
        };
        let host = Host::start(whole.spec.for_member(&seat.member), options).await?;
        *seat.host.lock() = Some(host.clone());
        Ok(Some(host))
    }

    async fn take_over(&self, own: Pipeline) -> Result<()> {
        let Some(lease) = &self.lease else { return Ok(()) };
        if !self.is_outdated(&Store::read_or_empty(&own.state)?)? {
            return Ok(());
        }
        // A host that was frozen must not claim what its successor has.
        ensure!(lease.is_fresh(), "it waits until this host has renewed its lease");
        let recovered = Recovery::take_over_unit(own, lease).await.context("it could not be taken over")?;
        if let Some(Recovered { after, copies, notes, .. }) = recovered {
            tracing::info!("taken over, after commit {after}");
            let stale = copies.iter().map(|copy| format!("{} in {} is stale", copy.table, copy.sink));
            stale.chain(notes).for_each(|line| tracing::warn!("{line}"));
        }
        Ok(())
    }

    /// Resolves once there are units, and each has read all that it was asked to.
    pub async fn all_done(&self) {
        let mut changes = self.seats.subscribe();
        loop {
            let seats: Vec<_> = changes.borrow_and_update().values().cloned().collect();
            for seat in &seats {
                let _ = seat.is_done.subscribe().wait_for(|&is_done| is_done).await;
            }
            if seats.iter().any(|seat| !seat.is_leaving()) && !changes.has_changed().unwrap_or(false) {
                return;
            }
            let _ = changes.changed().await;
        }
    }

    pub fn stop(&self) {
        self.supervisor.end(Ending::Stopped);
    }

    /// Waits until the set has finished, failed or been stopped, and each unit's state is stored.
    pub async fn finish(&self) -> Result<()> {
        self.stopped().await;
        self.attendants.closed().await;
        self.supervisor.outcome()
    }

    pub(super) async fn stopped(&self) {
        self.supervisor.ended().await;
        for seat in self.seats() {
            let _ = seat.is_done.subscribe().wait_for(|&is_done| is_done).await;
        }
    }
}

#[derive(Debug)]
struct Unprepared(Problem);

impl std::fmt::Display for Unprepared {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
