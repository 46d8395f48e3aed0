//! Gives a sink its entries, committing only between source transactions.

mod target;
mod write;

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::known::KnownTables;
use super::plugins::SinkPlugins;
use super::remainder::Remainder;
use super::runner::Context;
use crate::event::{Batch, Entry, Format};
use crate::pipeline::inbox::Message;
use crate::pipeline::ledger::{CopyId, Response, View};
use crate::pipeline::problem::{Cause, Failed, Part, PartKind, Problem};
use crate::pipeline::receipt;
use crate::pipeline::receipt_text::{Contents, Extent, ReceiptText};
use crate::pipeline::spec::{Pipeline, SinkSpec};
use crate::plugin::{Fault, FaultKind};
use crate::store::{Positions, Progress, Store, Stored};

/// A sink that is behind commits about this often: seldom enough that commits take a small part of its time.
const COMMIT_EVERY: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const WRITING_TO_COMMITTING: u32 = 40;

/// After any of these the sink's instance is discarded, and with it whatever was not committed.
pub enum Interruption {
    Fault(Fault),
    Problem(Problem),
    /// What was in the way has been set aside.
    Again,
}

impl From<Fault> for Interruption {
    fn from(fault: Fault) -> Self {
        Interruption::Fault(fault)
    }
}

impl From<anyhow::Error> for Interruption {
    fn from(error: anyhow::Error) -> Self {
        Interruption::Problem(
            error.downcast().map_or_else(|error| Problem::new(Cause::Unavailable, error), |Failed(_, problem)| problem),
        )
    }
}

type Outcome<T = ()> = Result<T, Interruption>;

struct Session {
    keeps_receipts: bool,
    epoch: u32,
    salt: String,
    /// Whether it can say that a table has vanished.
    knows_tables: bool,
}

/// What a sink has been given since its last commit.
#[derive(Default)]
struct Uncommitted {
    progress: Progress,
    /// The last entry that it was given, and whether that had notices.
    written: Option<(Stored, bool)>,
    /// The last entry, whether or not it held anything for this sink.
    passed: Option<Stored>,
    events: u64,
    /// What the outbox keeps meanwhile.
    bytes: u64,
}

pub struct Deliverer {
    pub plugins: SinkPlugins,
    /// The table that the last failure was about, where that is known.
    pub failed_table: Option<String>,
    spec: SinkSpec,
    part: Part,
    receipt_name: String,
    format: Arc<dyn Format>,
    store: Store,
    context: Context,
    session: Option<Session>,
    remainder: Remainder,
    /// Between deliveries, only for a sink that chooses when to commit.
    waiting: Option<Uncommitted>,
    /// After a failure the sink doesn't choose, since only a commit shows that it is mended.
    is_overdue: bool,
    commit_every: Duration,
    outbox_limit: u64,
    tables: KnownTables,
}

fn events_in(entry: &Entry) -> u64 {
    entry.batches.iter().map(|batch| batch.events() as u64).sum()
}

impl Deliverer {
    pub fn new(spec: SinkSpec, pipeline: &Pipeline, plugins: SinkPlugins, store: Store, context: Context) -> Self {
        Deliverer {
            part: PartKind::Sink.named(&spec.plugin.name),
            receipt_name: pipeline.receipt_name(&spec.plugin.name),
            format: Arc::new(pipeline.json.clone()),
            failed_table: None,
            session: None,
            remainder: Remainder::default(),
            waiting: None,
            is_overdue: false,
            commit_every: COMMIT_EVERY[0],
            outbox_limit: pipeline.outbox_limit,
            tables: KnownTables::new(spec.inspect_interval, pipeline.pools.clone()),
            spec,
            plugins,
            store,
            context,
        }
    }

    pub fn is_open(&self) -> bool {
        self.session.is_some()
    }

    pub fn discard(&mut self) {
        (self.session, self.waiting, self.is_overdue) = (None, None, true);
        self.plugins.discard();
    }

    /// Whether it has writes that it has chosen not to commit yet.
    pub fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// The last entry that it has been given.
    pub fn given(&self) -> i64 {
        self.waiting.as_ref().map_or_else(|| self.progress().delivered, |waiting| waiting.progress.delivered)
    }

    pub fn progress(&self) -> Progress {
        self.context.outbox.progress(&self.part.name)
    }

    fn advance(&mut self, progress: Progress) {
        self.remainder.forget_through(progress.delivered);
        self.context.outbox.advance(&self.part.name, progress);
    }

    fn copy_of(&self, batch: &Batch) -> CopyId {
        (self.part.name.clone(), batch.table.name.to_string())
    }

    async fn mark_stale(&mut self, copies: Vec<CopyId>, sequence: i64, reason: &str, response: Response) -> Outcome {
        let message = |reply| Message::Stale { copies, sequence, reason: reason.into(), response, reply };
        Ok(self.context.inbox.ask(message).await?)
    }

    /// Goes on without what the problem stands in the way of, but only if every copy is to be read again.
    async fn give_up(&mut self, sequence: i64, problem: Problem, reason: &str) -> Outcome {
        let view = View::read(&self.store)?;
        if !receipt::is_superseded(&view, &self.part.name, sequence) {
            return Err(Interruption::Problem(problem));
        }
        tracing::warn!("{problem}. It goes on, since a resync will fill it again");
        self.mark_stale(view.ledger.select(|(sink, _), _| *sink == self.part.name), sequence, reason, Response::Policy)
            .await
    }

    pub async fn tick(&mut self) -> Outcome {
        let Some(sink) = self.plugins.instance().await? else { return Ok(()) };
        Ok(sink.tick().await?)
    }

    /// Writes entries and commits once, unless the sink chooses to wait. Otherwise notices get a commit of
    /// their own, since sinks change schemas on them.
    /// `events` gains those that have reached the target for good.
    pub async fn deliver(&mut self, through: i64, events: &mut u64) -> Outcome {
        let (began, supervisor, paces) = (Instant::now(), self.context.supervisor.clone(), self.paces());
        let mut open = self.waiting.take().unwrap_or(Uncommitted { progress: self.progress(), ..Default::default() });
        let (mut at_boundary, mut is_due) = (true, !paces);
        while open.progress.delivered < through {
            let sequence = open.progress.delivered + 1;
            let stored = match self.context.outbox.entry(&self.store, sequence) {
                Ok(stored) => stored,
                Err(_) if at_boundary && open.written.is_some() => return self.commit(open, events).await,
                Err(error) => {
                    let problem = Problem::new(Cause::DamagedEntry, format!("{} failed: {error:#}", self.part));
                    self.give_up(sequence, problem, "an entry of the outbox was damaged").await?;
                    open.progress.delivered = sequence;
                    continue;
                }
            };
            let notices = stored.entry.has_notices();
            if let Some((_, after_notices)) = open.written.as_ref().filter(|_| at_boundary) {
                let wants = if paces { self.wants_commit(&open).await? } else { notices || *after_notices };
                is_due |= wants;
                if wants || began.elapsed() > self.commit_every {
                    break;
                }
            }
            let entry = self.remainder.of(&stored, &self.spec);
            if !entry.batches.is_empty() {
                let _busy = supervisor.busy(&self.part);
                let before = *events;
                match self.write(&stored, entry.clone(), events).await {
                    // What it has put off is committed before it stops, since the remedy may not suit those rows.
                    Err(Interruption::Fault(fault))
                        if paces && open.written.is_some() && fault.kind == FaultKind::Fatal =>
                    {
                        return Err(Interruption::Again);
                    }
                    written => written?,
                }
                open.events += events_in(&entry) - (*events - before);
            }
            (open.progress.delivered, at_boundary) = (sequence, stored.entry.whole);
            open.bytes += stored.entry.size() as u64;
            // A sink from the first release may not expect a commit with no write before it.
            let renews =
                stored.entry.batches.is_empty() && self.keeps_receipts() && self.plugins.plugin.module.inspects();
            if open.written.is_some() || !entry.batches.is_empty() || renews {
                open.written = Some((stored.clone(), notices));
            }
            open.passed = Some(stored);
        }
        let is_last = self.context.outbox.is_last(open.progress.delivered);
        if is_due || is_last || open.written.is_none() || self.wants_commit(&open).await? {
            return self.commit(open, events).await;
        }
        self.waiting = Some(open);
        Ok(())
    }

    fn paces(&self) -> bool {
        self.plugins.plugin.module.paces() && !self.is_overdue
    }

    /// The outbox keeps what is uncommitted, so a sink must not wait while that holds up the source.
    async fn wants_commit(&mut self, open: &Uncommitted) -> Outcome<bool> {
        if open.bytes >= self.outbox_limit / 4 || self.context.outbox.bytes() >= self.outbox_limit {
            return Ok(true);
        }
        let Some(sink) = self.plugins.instance().await? else { return Ok(true) };
        Ok(sink.is_due().await?)
    }

    /// For a sink that is about to close.
    pub async fn commit_waiting(&mut self, events: &mut u64) -> Outcome {
        let Some(open) = self.waiting.take() else { return Ok(()) };
        self.commit(open, events).await
    }

    async fn commit(&mut self, open: Uncommitted, events: &mut u64) -> Outcome {
        let Uncommitted { mut progress, written, passed, events: uncommitted, .. } = open;
        let supervisor = self.context.supervisor.clone();
        if let Some((last, _)) = written {
            let _busy = supervisor.busy(&self.part);
            let receipt = self.keeps_receipts().then(|| self.receipt_for(&last).to_string());
            let began = Instant::now();
            self.plugins.commit(receipt.as_ref().unwrap_or(&last.receipt.to_string())).await?;
            self.commit_every = (began.elapsed() * WRITING_TO_COMMITTING).clamp(COMMIT_EVERY[0], COMMIT_EVERY[1]);
            (progress.receipt, self.is_overdue) = (receipt, false);
        }
        if let Some(position) = passed.as_ref().and_then(|last| last.positions.as_ref()?.of(&self.part.name)) {
            self.context.outbox.reach(&self.part.name, position);
        }
        if let Some((lease, last)) = self.context.lease.as_ref().zip(passed).filter(|_| !self.keeps_receipts()) {
            lease.keep_receipt(&self.part.name, &self.receipt_for(&last));
        }
        self.advance(progress);
        *events += uncommitted;
        Ok(())
    }

    fn receipt_for(&self, Stored { receipt, positions, .. }: &Stored) -> ReceiptText {
        let (epoch, salt) = self.session.as_ref().map(|open| (open.epoch, open.salt.clone())).unwrap_or_default();
        let extent =
            |positions: &Arc<Positions>| positions.of(&self.part.name).map_or(Extent::Nothing, Extent::Through);
        let contents = Contents {
            extent: positions.as_ref().map_or(Extent::Unknown, extent),
            fingerprints: self.context.outbox.fingerprints(&self.part.name, receipt.sequence),
            epoch,
            salt,
        };
        ReceiptText { entry: receipt.clone(), contents }
    }

    fn keeps_receipts(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.keeps_receipts)
    }
}
