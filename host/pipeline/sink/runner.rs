//! One sink's life: open, deliver, and after a failure start again when the supervisor says so.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::OptionFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use super::deliver::{Deliverer, Interruption};
use super::plugins::{Consumer, SinkPlugins};
use crate::pipeline::inbox::Inbox;
use crate::pipeline::lease::{Lease, untracked_in_unit};
use crate::pipeline::ledger::resync_command;
use crate::pipeline::outbox::Outbox;
use crate::pipeline::pools::{Turn, release_threads_memory};
use crate::pipeline::problem::{Cause, Part, PartKind, Problem};
use crate::pipeline::supervisor::Supervisor;
use crate::pipeline::versions::LoadedPipeline;
use crate::plugin::{Fault, FaultKind, Plugin};
use crate::store::Store;

const TICK: Duration = Duration::from_secs(1);
const LONGEST_CALL: Duration = Duration::from_secs(4 * 3600);
const MOST_TRAPS: u32 = 3;
/// How long a sink that is being replaced may take to commit. What it hasn't, the next one is given.
const RETIRING_GRACE: Duration = Duration::from_secs(2);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct SinkStatus {
    pub guarantee: String,
    pub events: u64,
    pub errors: u64,
}

/// What all of a host's sinks share.
#[derive(Clone)]
pub struct Context {
    pub outbox: Arc<Outbox>,
    pub supervisor: Arc<Supervisor>,
    pub inbox: Inbox,
    pub consumer: Option<Consumer>,
    pub lease: Option<Arc<Lease>>,
}

pub struct Runner {
    deliverer: Deliverer,
    pipeline: Arc<LoadedPipeline>,
    context: Context,
    part: Part,
    status: Arc<Mutex<SinkStatus>>,
    /// Since it last got anywhere.
    traps: u32,
    /// In place of the default limit, after timeouts.
    time_limit: Option<Duration>,
    /// Where units take turns at its target: the one that it holds while it is open.
    turn: Option<Turn>,
    /// It has closed for another unit's sake, and need not open until it has entries.
    gave_way: bool,
}

async fn wanted(turn: &Option<Turn>) {
    match turn {
        Some(turn) => turn.wanted().await,
        None => std::future::pending().await,
    }
}

impl Runner {
    pub fn new(
        name: &str,
        pipeline: Arc<LoadedPipeline>,
        context: Context,
        store: Store,
        status: Arc<Mutex<SinkStatus>>,
    ) -> Option<Self> {
        let spec = pipeline.spec.sink(name)?;
        let plugin = |name: &String| pipeline.plugins[name].plugin.clone();
        let plugins = SinkPlugins::new(
            plugin(&spec.plugin.name),
            spec.deserializer.as_ref().map(|spec| plugin(&spec.name)),
            context.consumer.clone(),
        );
        let deliverer = Deliverer::new(spec.clone(), &pipeline.spec, plugins, store, context.clone());
        Some(Runner {
            part: PartKind::Sink.named(name),
            traps: 0,
            time_limit: None,
            turn: None,
            gave_way: false,
            deliverer,
            pipeline,
            context,
            status,
        })
    }

    /// Runs until the host ends or `retired` is true.
    pub async fn run(mut self, mut retired: watch::Receiver<bool>) {
        let (supervisor, mut ready) = (self.context.supervisor.clone(), self.context.outbox.watch());
        loop {
            tokio::select! {
                biased;
                _ = retired.wait_for(|&retired| retired) => break,
                () = supervisor.ended() => break,
                () = supervisor.turn(&self.part) => {}
                () = wanted(&self.turn) => {
                    self.give_way().await;
                    continue;
                }
            }
            let (through, is_open) = (*ready.borrow_and_update(), self.deliverer.is_open());
            let is_waiting = self.deliverer.is_waiting();
            let must_commit = is_waiting && self.context.outbox.is_last(through);
            let is_idle = (is_open || self.gave_way) && self.deliverer.given() >= through && !must_commit;
            if is_idle {
                supervisor.working(&self.part);
                tokio::select! {
                    _ = retired.changed() => continue,
                    () = supervisor.ended() => continue,
                    _ = ready.changed() => continue,
                    () = wanted(&self.turn) => {
                        self.give_way().await;
                        continue;
                    }
                    () = tokio::time::sleep(TICK), if is_waiting || is_open && self.deliverer.plugins.plugin.module.ticks() => {}
                    Some(()) = OptionFuture::from(self.deliverer.next_look().map(sleep_until)) => {}
                }
            }
            let retiring = async {
                let _ = retired.wait_for(|&retired| retired).await;
                tokio::time::sleep(if is_open { RETIRING_GRACE } else { Duration::ZERO }).await;
            };
            let outcome = tokio::select! {
                outcome = self.step(through, is_idle && !is_waiting) => outcome,
                () = retiring => return,
                () = supervisor.ended(), if !is_open => return,
            };
            // Whoever takes over meets the same failure, if it is one.
            if let Err(interruption) = outcome {
                self.deliverer.discard();
                self.turn = None;
                if !*retired.borrow() {
                    self.context.outbox.has_closed(&self.part.name);
                    self.recover(interruption);
                }
            }
            if is_open && self.turn.as_ref().is_some_and(Turn::is_over) {
                self.give_way().await;
            }
        }
        let is_retired = *retired.borrow();
        self.close(is_retired).await;
    }

    async fn close(&mut self, is_retired: bool) {
        let mut events = 0;
        let outcome = tokio::select! {
            outcome = self.deliverer.commit_waiting(&mut events) => outcome,
            () = tokio::time::sleep(RETIRING_GRACE), if is_retired => return,
        };
        self.status.lock().events += events;
        if outcome.is_err() {
            return tracing::warn!("{} could not commit as it closed. It gets those events again", self.part);
        }
        self.deliverer.plugins.close().await;
    }

    async fn give_way(&mut self) {
        self.close(false).await;
        self.deliverer.discard();
        (self.turn, self.gave_way) = (None, true);
        release_threads_memory();
    }

    fn fresh_plugin(&self) -> Plugin {
        let mut plugin = self.pipeline.fresh_plugin(&self.part.name);
        plugin.limits.time = plugin.limits.time.or(self.time_limit);
        plugin
    }

    async fn step(&mut self, through: i64, is_idle: bool) -> Result<(), Interruption> {
        if self.deliverer.next_look().is_some_and(|at| at <= Instant::now()) {
            match self.deliverer.is_open() {
                true => return self.deliverer.look_again().await,
                false if is_idle => return self.look_while_closed().await,
                false => {}
            }
        }
        if is_idle {
            return self.deliverer.tick().await;
        }
        if !self.deliverer.is_open() {
            let (spec, grants) = (&self.pipeline.spec, &self.deliverer.plugins.plugin.grants);
            if let Some(turns) = spec.pools.as_ref().and_then(|pools| pools.turns(&self.part.name, grants)) {
                self.turn = Some(turns.take().await);
            }
            (self.deliverer.plugins.plugin, self.gave_way) = (self.fresh_plugin(), false);
            let tracked = self.deliverer.open().await?;
            if !tracked && spec.unit.is_some() && self.context.lease.is_some() {
                return Err(Interruption::Problem(Problem::new(Cause::SinkFailed, untracked_in_unit(&self.part.name))));
            }
            self.status.lock().guarantee = if tracked { "exactly-once" } else { "at-least-once" }.into();
            self.turn.iter_mut().for_each(Turn::opened);
            self.context.outbox.has_opened(&self.part.name);
            return Ok(());
        }
        let mut events = 0;
        let outcome = self.deliverer.deliver(through, &mut events).await;
        self.status.lock().events += events;
        if outcome.is_ok() || events > 0 {
            self.context.supervisor.working(&self.part);
            self.traps = 0;
        }
        if self.deliverer.progress().delivered >= through && self.time_limit.take().is_some() {
            self.deliverer.plugins.plugin = self.fresh_plugin();
        }
        outcome
    }

    /// Takes no turn, since opening costs the target more than looking does.
    async fn look_while_closed(&mut self) -> Result<(), Interruption> {
        let pools = self.pipeline.spec.pools.clone();
        let _asking = OptionFuture::from(pools.as_ref().map(|pools| pools.asking.acquire())).await;
        self.deliverer.plugins.plugin = self.fresh_plugin();
        let outcome = self.deliverer.look_again().await;
        self.deliverer.discard();
        release_threads_memory();
        // After a failure, only opening shows that it is mended.
        self.gave_way = outcome.is_ok();
        outcome
    }

    fn recover(&mut self, interruption: Interruption) {
        self.status.lock().errors += 1;
        let problem = match interruption {
            Interruption::Again => return,
            Interruption::Problem(problem) => problem,
            Interruption::Fault(fault) => self.classify(fault),
        };
        let supervisor = &self.context.supervisor;
        if !problem.retries() || supervisor.ending().is_none() {
            supervisor.failed(&self.part, problem);
        }
    }

    fn classify(&mut self, fault: Fault) -> Problem {
        let plugin = &self.deliverer.plugins.plugin;
        let has_new_secret = !self.fresh_plugin().same_as(plugin);
        self.traps += u32::from(fault.kind == FaultKind::Trapped);
        let cause = match fault.kind {
            FaultKind::TimedOut => {
                // Emptying or altering a large table may need longer than the default, and would never get it.
                self.time_limit = Some(LONGEST_CALL.min(plugin.time_limit() * 2));
                Cause::NoAnswer
            }
            FaultKind::Transient => Cause::Unavailable,
            FaultKind::Trapped if self.traps < MOST_TRAPS => Cause::Unavailable,
            _ if has_new_secret => Cause::Unavailable,
            FaultKind::Rejected if fault.row.is_some() => Cause::RowRejected,
            _ => Cause::SinkFailed,
        };
        let resync = |table: &String| {
            format!(
                "Run: {}",
                resync_command(&self.pipeline.spec.source.label, &(self.part.name.clone(), table.clone()))
            )
        };
        let advice =
            self.deliverer.failed_table.take().filter(|_| fault.message.contains("resync")).as_ref().map(resync);
        Problem {
            advice,
            retry_after: fault.retry_after,
            ..Problem::new(cause, format!("{} failed: {fault}", self.part))
        }
    }
}
