//! Gives a sink its entries, committing only between source transactions.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::known::KnownTables;
use super::plugins::SinkPlugins;
use super::remainder::Remainder;
use super::runner::Context;
use crate::event::{Batch, Entry, Format, Kind, Notice};
use crate::pipeline::inbox::Message;
use crate::pipeline::ledger::{CopyId, Response, View};
use crate::pipeline::problem::{Cause, Failed, Part, PartKind, Problem};
use crate::pipeline::receipt::{self, Verdict};
use crate::pipeline::receipt_text::{Contents, Extent, ReceiptText, as_given};
use crate::pipeline::spec::{OnError, Pipeline, SinkSpec};
use crate::pipeline::{lease, now_ms};
use crate::plugin::{Delivery, Fault, FaultKind, Resume};
use crate::store::{DeadLetter, Positions, Progress, Receipt, Store, Stored};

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

    /// Says whether the target keeps receipts. Opening discards what is uncommitted, so a sink that
    /// can be inspected first proves that the target is this host's.
    pub async fn open(&mut self) -> Outcome<bool> {
        let supervisor = self.context.supervisor.clone();
        let _busy = supervisor.busy(&self.part);
        self.require_lease()?;
        let tables = self.tables.all();
        let inspection = self.plugins.inspect(&self.receipt_name, &tables).await?;
        if let Some(inspection) = inspection.as_ref().filter(|inspection| inspection.tracked) {
            self.agree(inspection.receipt.as_deref()).await?;
            self.note_vanished(&tables, inspection.tables.iter().map(|table| table.exists).collect()).await?;
        }
        let resume = self.plugins.open(&self.receipt_name).await?;
        match &resume {
            Resume::Untracked => {}
            Resume::Fresh => self.agree(None).await?,
            Resume::After(receipt) => self.agree(Some(receipt)).await?,
        }
        let keeps_receipts = resume != Resume::Untracked;
        if let Some(why) =
            lease::refusal(&self.plugins.plugin).filter(|_| keeps_receipts && self.context.lease.is_some())
        {
            return Err(Interruption::Problem(Problem::new(Cause::SinkFailed, why)));
        }
        self.session = Some(Session {
            knows_tables: inspection.is_some() && self.plugins.plugin.module.sweeps(),
            epoch: receipt::epoch(&self.store)?,
            salt: self.store.salt()?,
            keeps_receipts,
        });
        Ok(keeps_receipts)
    }

    /// A host that was frozen must not fence its successor by opening, nor send what no epoch would stop.
    fn require_lease(&self) -> Outcome {
        if self.context.lease.as_ref().is_none_or(|lease| lease.is_fresh()) {
            return Ok(());
        }
        let detail = format!("{} waits until this host has renewed its lease", self.part);
        Err(Interruption::Problem(Problem::new(Cause::Unavailable, detail)))
    }

    async fn agree(&mut self, held: Option<&str>) -> Outcome {
        let known = self.progress();
        let verdict = receipt::judge(&self.store, &known, held)?;
        match (verdict.problem(&self.part.name), verdict) {
            (Some(problem), Verdict::Lost) => {
                self.give_up(known.delivered, problem, "its target lost what had been committed to it").await?;
                self.advance(Progress { receipt: None, ..known });
            }
            (Some(problem), _) => return Err(Interruption::Problem(problem)),
            (None, Verdict::Ahead(delivered)) => {
                self.advance(Progress { delivered, receipt: held.map(|returned| as_given(returned).0.into()) })
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The ledger must know before the sink makes the table again.
    async fn note_vanished(&mut self, tables: &[Batch], exist: Vec<Option<bool>>) -> Outcome {
        if !exist.contains(&Some(false)) {
            return Ok(());
        }
        let (view, progress) = (View::read(&self.store)?, self.progress());
        let is_news = |table: &Batch| {
            view.ledger.copies().get(&self.copy_of(table)).is_some_and(|copy| {
                copy.sources.contains_key(&table.source.name.to_string())
                    && receipt::was_created(copy, &progress)
                    && !copy.is_stale_because(receipt::VANISHED)
            })
        };
        let missing = tables.iter().zip(exist).filter(|(table, exists)| *exists == Some(false) && is_news(table));
        let mut missing: Vec<_> = missing.map(|(table, _)| self.copy_of(table)).collect();
        missing.dedup();
        if missing.is_empty() {
            Ok(())
        } else {
            // The loss came before the next entry, so a resync that begins with that one mends it.
            self.mark_stale(missing, progress.delivered, receipt::VANISHED, Response::Policy).await
        }
    }

    async fn look_for_new_tables(&mut self, entry: &Entry) -> Outcome {
        if !self.session.as_ref().is_some_and(|session| session.knows_tables) {
            return Ok(());
        }
        let new = self.tables.new_among(&entry.batches);
        self.look_for(&new).await?;
        self.tables.add(new);
        Ok(())
    }

    async fn look_for(&mut self, tables: &[Batch]) -> Outcome {
        if !tables.is_empty()
            && let Some(inspection) = self.plugins.inspect(&self.receipt_name, tables).await?
        {
            self.note_vanished(tables, inspection.tables.iter().map(|table| table.exists).collect()).await?;
        }
        Ok(())
    }

    /// None while it has writes that are not committed.
    pub fn next_look(&self) -> Option<tokio::time::Instant> {
        self.tables.next_look().filter(|_| !self.is_waiting())
    }

    pub async fn look_again(&mut self) -> Outcome {
        let (supervisor, tables) = (self.context.supervisor.clone(), self.tables.take_turn());
        let _busy = supervisor.busy(&self.part);
        let outcome = self.look_for(&tables).await;
        self.tables.rest();
        outcome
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

    async fn write(&mut self, stored: &Stored, entry: Arc<Entry>, confirmed_events: &mut u64) -> Outcome {
        let sequence = stored.receipt.sequence;
        if let Some(lease) = self.context.lease.as_ref().filter(|_| !self.keeps_receipts()) {
            self.require_lease()?;
            if entry.batches.iter().any(|batch| batch.notice == Some(Notice::Truncate)) {
                lease.withdraw_fingerprints(&self.part.name).await?;
            }
        }
        self.look_for_new_tables(&entry).await?;
        if let Some(notice @ (Notice::SweepBegin | Notice::SweepFinish)) = entry.batches[0].notice {
            return self.sweep(notice, sequence, &entry.batches).await;
        }
        let order = crate::event::Place::order(&entry.batches);
        let mut delivery = Delivery::new(stored.receipt.to_string(), entry.clone(), order, self.format.clone());
        delivery.follows_rejection = self.remainder.has_dead_letter(sequence);
        let (delivery, outcome) = self.plugins.write(delivery).await;
        let count = delivery.confirmed.load(Ordering::Relaxed).min(delivery.order.len());
        if count > 0 && !self.keeps_receipts() {
            let confirmed = &delivery.order[..count];
            *confirmed_events += confirmed
                .iter()
                .filter(|place| entry.batches[place.batch as usize].kinds[place.row as usize] != Kind::UpdateBefore)
                .count() as u64;
            self.remainder.confirm(sequence, &entry, confirmed);
            // Within a large transaction, this is all that keeps a restart from sending it all again.
            if count == delivery.order.len() && outcome.is_ok() && self.progress().delivered + 1 == sequence {
                self.advance(Progress { delivered: sequence, receipt: None });
            }
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(fault) => Err(self.get_past(fault, &stored.receipt, &delivery).await.unwrap_or_else(|other| other)),
        }
    }

    async fn sweep(&mut self, notice: Notice, sequence: i64, tables: &[Batch]) -> Outcome {
        let (id, view) = (self.copy_of(&tables[0]), View::read(&self.store)?);
        let (may_delete, sweeps) = (view.may_sweep(&id, sequence), self.plugins.plugin.module.sweeps());
        self.failed_table = Some(id.1.clone());
        let kept = match self.plugins.instance().await?.filter(|_| sweeps) {
            None => Some("its sink was replaced by one that can't delete".into()),
            Some(sink) if notice == Notice::SweepBegin => sink.begin_sweep(tables).await.map(|()| None)?,
            Some(sink) => sink.finish_sweep(tables, may_delete).await?,
        };
        let has_dead_letters = view.ledger.copies().get(&id).is_some_and(|copy| view.has_dead_letters(&id, copy));
        let kept = kept.filter(|_| may_delete || !sweeps).or_else(|| {
            (notice == Notice::SweepFinish && has_dead_letters).then(|| "some of its rows became dead letters".into())
        });
        match kept {
            Some(why) => {
                self.mark_stale(vec![id], sequence, &format!("its resync deleted nothing: {why}"), Response::Nothing)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Sets aside what the sink failed on, where that loses nothing, or else explains the failure.
    async fn get_past(&mut self, mut fault: Fault, receipt: &Receipt, delivery: &Delivery) -> Outcome<Interruption> {
        let (batches, sequence) = (&delivery.entry.batches, receipt.sequence);
        let place = fault.row.and_then(|row| delivery.order.get(row)).filter(|_| fault.kind == FaultKind::Rejected);
        let suspects = place.map_or(&batches[..], |place| &batches[place.batch as usize..][..1]);
        self.failed_table = suspects
            .iter()
            .map(|batch| &batch.table.name)
            .find(|name| suspects.len() == 1 || fault.message.contains(&name.name))
            .map(ToString::to_string);
        if matches!(fault.kind, FaultKind::Rejected | FaultKind::Fatal) && self.plugins.plugin.module.sweeps() {
            let view = View::read(&self.store)?;
            let copies: Vec<_> = suspects
                .iter()
                .filter(|batch| batch.notice != Some(Notice::Truncate))
                .map(|batch| self.copy_of(batch))
                .filter(|id| view.supersedes(id, sequence))
                .collect();
            if !copies.is_empty() {
                tracing::warn!(
                    "{} failed: {fault}. It goes on without the tables that have left it or are being read again",
                    self.part
                );
                self.mark_stale(
                    copies.clone(),
                    sequence,
                    "its sink skipped changes that it could not apply",
                    Response::Policy,
                )
                .await?;
                self.remainder.skip_tables(sequence, copies.into_iter().map(|(_, table)| table));
                return Ok(Interruption::Again);
            }
        }
        let (Some(place), [batch]) = (place, suspects) else { return Ok(Fault { row: None, ..fault }.into()) };
        let (key, event) = (batch.describe_key(place.row as usize), batch.select(batch.event_at(place.row as usize)));
        if !fault.message.contains(&key) {
            fault.message = format!("{}, the row with {key}: {fault}", batch.table.name);
        }
        if self.spec.on_error == OnError::Stop {
            return Ok(fault.into());
        }
        let (plugin, source_key) = (self.part.name.clone(), &event.source.key);
        let intact =
            source_key.iter().all(|name| event.table.position(name).is_ok() && !event.rewritten.contains(name));
        let key = (intact && !source_key.is_empty())
            .then(|| Batch { audience: Some(vec![plugin.clone()]), ..event.select(0..1) });
        let id = format!("{plugin} {receipt}-{:08x}", event.origins[0].place);
        let letter = DeadLetter { plugin, error: fault.message.clone(), time: now_ms(), event: event.clone(), key };
        self.context.inbox.ask(|reply| Message::DeadLetter(letter.into(), id, reply)).await?;
        tracing::warn!("{}: an event is now a dead letter: {fault}", self.part.name);
        self.remainder.set_aside(sequence, &event);
        Ok(Interruption::Again)
    }
}
