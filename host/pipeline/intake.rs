//! What the writer does with a window or a message: the plugins first, then the journal.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::chain::Chain;
use super::command::Command;
use super::inbox::{Install, Installed};
use super::journal::Journal;
use super::ledger::{CopyId, Response, View};
use super::now_ms;
use super::outbox::Outbox;
use super::plan::plan;
use super::probation::OnProbation;
use super::problem::{Cause, Failed, PartKind, Problem};
use super::samples::Samples;
use super::spec::OnStale;
use super::stage::Rejected;
use super::supervisor::Supervisor;
use super::versions::LoadedPipeline;
use crate::event::Batch;
use crate::plugin::FaultKind;
use crate::source::{self, Request, Window};
use crate::store::DeadLetter;

/// How long a start waits to hear whether a target can take its tables. After that the sink finds out by trying.
const TARGET_PATIENCE: Duration = Duration::from_secs(5);

/// Stands for the plugin in the dead letter of a message that could not be read.
const SOURCE: &str = "[source]";

/// Where the windows taken so far end.
#[derive(Clone, Copy, PartialEq)]
pub enum Boundary {
    /// Short of a checkpoint, so nothing may be committed.
    None,
    /// At a checkpoint inside a source transaction.
    Checkpoint,
    /// At a checkpoint between transactions, where plugins can be swapped.
    Transaction,
}

pub struct Intake {
    journal: Journal,
    chain: Chain,
    pipeline: Arc<LoadedPipeline>,
    supervisor: Arc<Supervisor>,
    samples: Arc<Mutex<Samples>>,
    boundary: Boundary,
    /// Tells the source, by being dropped, that a snapshot's last rows are stored.
    snapshot_end: Option<Arc<()>>,
    /// Where the source waits to hear of the next commit.
    stored: Option<oneshot::Sender<()>>,
    /// Whether the supervisor has yet to hear of a change in the ledger or the tables.
    has_news: bool,
}

impl Intake {
    /// It has no plugins until the first `install`.
    pub fn new(
        journal: Journal,
        pipeline: Arc<LoadedPipeline>,
        supervisor: Arc<Supervisor>,
        samples: Arc<Mutex<Samples>>,
    ) -> Self {
        Intake {
            journal,
            chain: Chain::new(Vec::new(), Some(pipeline.spec.state.spill())),
            pipeline,
            supervisor,
            samples,
            boundary: Boundary::Transaction,
            snapshot_end: None,
            stored: None,
            has_news: true,
        }
    }

    pub fn pipeline(&self) -> &LoadedPipeline {
        &self.pipeline
    }

    pub fn outbox(&self) -> &Arc<Outbox> {
        self.journal.outbox()
    }

    pub fn boundary(&self) -> Boundary {
        self.boundary
    }

    /// What a source starts from.
    pub fn source(&self) -> Result<(source::State, Vec<(i64, Request)>)> {
        Ok((self.journal.source.clone(), self.journal.store.requests()?))
    }

    pub fn has_uncommitted(&self) -> bool {
        self.journal.has_uncommitted()
    }

    /// A transaction is taken whole, or sinks could never commit it and make room.
    pub fn has_room(&self) -> bool {
        self.boundary != Boundary::Transaction || self.outbox().bytes() < self.pipeline.spec.outbox_limit
    }

    /// Whether another window may share this commit.
    pub fn can_gather(&self) -> bool {
        self.journal.appender.has_room_in_commit() && self.outbox().bytes() < self.pipeline.spec.outbox_limit
    }

    /// What is uncommitted must not be committed.
    pub fn spoil(&mut self) {
        self.boundary = Boundary::None;
    }

    /// Goes back to the last commit.
    pub fn rewind(&mut self) -> Result<()> {
        self.journal.roll_back()?;
        self.stored = None;
        self.chain.reset(&self.journal.store)?;
        let is_whole = self.journal.source.stream.as_ref().is_none_or(|stream| stream.cursor.between_transactions());
        (self.boundary, self.snapshot_end) =
            (if is_whole { Boundary::Transaction } else { Boundary::Checkpoint }, None);
        Ok(())
    }

    /// It stores nothing until the plugins are done, so it can be dropped half way, and the windows before it committed.
    pub async fn take(&mut self, mut window: Window) -> Result<()> {
        if window.announces {
            self.samples.lock().announce(std::mem::take(&mut window.batches));
            return self.announce(window.whole, true).await;
        }
        let mut rejected = Vec::new();
        let outputs = self.chain.run(&window.batches, &self.pipeline.spec.sinks, &mut rejected).await?;
        rejected
            .chunk_by(|a, b| a.plugin == b.plugin)
            .try_for_each(|all| self.require_room_for_dead_letter(&all[0].plugin))?;
        if !window.unreadable.is_empty() {
            self.require_room_for_dead_letter(SOURCE)?;
        }
        self.boundary = Boundary::None;
        std::mem::take(&mut window.unreadable).into_iter().try_for_each(|message| self.set_message_aside(message))?;
        if rejected.is_empty() {
            self.samples.lock().keep(&window.batches);
        }
        rejected.into_iter().try_for_each(|rejected| self.set_aside(rejected, &window.batches))?;
        self.save_plugin_state()?;
        self.journal.record(&self.pipeline, &window, outputs)?;
        if window.whole {
            self.chain.end_transaction();
        }
        let Some(checkpoint) = window.checkpoint else { return Ok(()) };
        self.has_news |= !window.fulfils.is_empty()
            || checkpoint.tables.iter().any(|(_, table)| table.as_ref().is_none_or(|table| table.paused().is_some()));
        self.respond()?;
        self.require_no_paused_table()?;
        self.stored = window.stored;
        self.snapshot_end = window.snapshot_end.or(self.snapshot_end.take());
        if !self.chain.is_guarding() {
            self.boundary = if window.whole { Boundary::Transaction } else { Boundary::Checkpoint };
        }
        Ok(())
    }

    /// `asks_targets` is for a start, which leaves nothing behind when a target can't take its tables.
    /// Once a host that pauses has run, that is left to the one sink.
    async fn announce(&mut self, whole: bool, asks_targets: bool) -> Result<()> {
        let (schemas, exits) = (self.samples.lock().schemas.clone(), self.supervisor.exits());
        // A worker announces its tables as it meets them, long after its start.
        let has_targets = !self.pipeline.spec.is_embedded && self.pipeline.spec.kafka.is_none();
        let asks = asks_targets && (exits || self.journal.appender.head() == 0) && has_targets;
        let patience = |_: &_, reshaped: bool| (asks && reshaped).then_some(TARGET_PATIENCE);
        let planned = plan(&self.pipeline, &mut self.chain, &schemas, self.journal.past(), patience).await?;
        planned.plan.refusal()?;
        if let Some((sink, fault)) =
            planned.unanswered.iter().find(|(_, fault)| exits && fault.kind == FaultKind::Fatal)
        {
            bail!(Failed(
                PartKind::Sink.named(sink),
                Problem::new(Cause::SinkFailed, format!("the sink {sink} failed: {fault}"))
            ));
        }
        (self.boundary, self.has_news) = (Boundary::None, true);
        self.save_plugin_state()?;
        self.journal.announce(planned, whole)
    }

    fn save_plugin_state(&mut self) -> Result<()> {
        self.chain.save_state(&self.journal.store)?;
        self.journal.tracker.set_plugin_state(&self.journal.store, self.chain.state_digest())
    }

    /// Before the host ends: has the next commit bring the receipts of quiet sinks up to the cursor.
    pub fn renew_receipts(&mut self) {
        self.journal.tracker.renew_if_moved();
    }

    fn respond(&mut self) -> Result<()> {
        if !self.journal.ledger.is_saved() {
            self.has_news |= self.pipeline.spec.on_stale == OnStale::Pause;
            self.journal.respond(&self.pipeline)?;
        }
        Ok(())
    }

    /// The paused tables that no resync is about to bring back.
    fn paused_tables(&self) -> Result<Vec<Failed>> {
        if self.journal.paused().is_empty() {
            return Ok(Vec::new());
        }
        let requests: Vec<(i64, Request)> = self.journal.store.requests()?;
        let lasting = self
            .journal
            .paused()
            .iter()
            .filter(|(name, _)| !requests.iter().any(|(_, request)| request.replaces(name, None)));
        let failed = |(name, pause): (&String, &source::Pause)| {
            let problem = Problem::new(Cause::TableUnreadable, format!("{name}: {}", pause.cause));
            Failed(PartKind::Table.named(name), Problem { advice: Some(pause.remedy.clone()), ..problem })
        };
        Ok(lasting.map(failed).collect())
    }

    fn require_no_paused_table(&self) -> Result<()> {
        let mut all = if self.supervisor.exits() { self.paused_tables()? } else { Vec::new() };
        let Some(Failed(part, mut last)) = all.pop() else { return Ok(()) };
        let others = all.iter().map(|Failed(_, other)| format!("{other}\n{}\n", other.advice.as_deref().unwrap_or("")));
        last.detail = others.collect::<String>() + &last.detail;
        bail!(Failed(part, last))
    }

    fn require_room_for_dead_letter(&self, plugin: &str) -> Result<()> {
        let Some(limit) = self.pipeline.spec.dead_letter_limit else { return Ok(()) };
        // The limit can be passed by one group of windows, or a group with more than the limit could never be stored.
        if self.boundary == Boundary::None || self.journal.store.dead_letters_of(plugin)? < limit {
            return Ok(());
        }
        let part = match self.pipeline.spec.sink(plugin) {
            Some(_) => PartKind::Sink.named(plugin),
            None if self.pipeline.plugins.contains_key(plugin) => PartKind::Plugin.named(plugin),
            None => self.pipeline.spec.database(),
        };
        let detail = format!("{plugin} has reached dead-letters.limit, which is {limit}");
        bail!(Failed(part, Problem::new(Cause::TooManyDeadLetters, detail)))
    }

    fn set_aside(&mut self, Rejected { plugin, sink, event, error }: Rejected, window: &[Batch]) -> Result<()> {
        tracing::warn!("{plugin}: an event of {} is now a dead letter: {error}", event.source.name);
        let source =
            window.iter().find(|batch| batch.source.object_id == event.source.object_id && !batch.table.key.is_empty());
        let key = source.map(|batch| {
            let row = batch.row_at(event.origins[0].place);
            let mut key = batch.select(row..row + 1);
            key.reduce_to_key(|_| true);
            Batch { audience: sink.clone().map(|sink| vec![sink]).or(key.audience.take()), ..key }
        });
        // A row that is read again for one sink is missing from that one alone.
        let only = event.audience.as_deref().filter(|sinks| sinks.len() == 1).map(|sinks| sinks[0].clone());
        self.journal.add_dead_letter(&DeadLetter { plugin, error, time: now_ms(), event, key }, only.as_deref(), None)
    }

    /// A partition that comes back may be read again, so the letter has the message's own id.
    fn set_message_aside(&mut self, (event, error): (Batch, String)) -> Result<()> {
        tracing::warn!("{error}. It is now a dead letter");
        let id = format!("{SOURCE} {} at {}", event.describe_key(0), event.origins[0].time);
        let letter = DeadLetter { plugin: SOURCE.into(), error, time: now_ms(), event, key: None };
        self.journal.add_dead_letter(&letter, None, Some(&id))
    }

    pub fn add_sinks_dead_letter(&mut self, letter: &DeadLetter, event_id: &str) -> Result<()> {
        if !self.journal.store.has_dead_letter(event_id)? {
            self.require_room_for_dead_letter(&letter.plugin)?;
        }
        self.journal.add_dead_letter(letter, Some(&letter.plugin), Some(event_id))
    }

    /// What a sink finds at an entry is no news for a copy that has been read again since.
    pub fn mark_stale(&mut self, copies: &[CopyId], sequence: i64, reason: &str, response: Response) {
        for id in copies {
            if self.journal.ledger.copies().get(id).is_some_and(|copy| copy.restarted <= sequence && !copy.has_left()) {
                self.journal.ledger.mark_stale(id, reason, response);
            }
        }
    }

    pub fn carry_out(&mut self, command: &Command) -> Result<String> {
        let done = command.carry_out(&self.journal.store, &mut self.journal.ledger)?;
        self.journal.ledger.review(|_, _| true);
        if let Command::ReplaceState { plugin, .. } = command {
            self.chain.reload_state(&self.journal.store, |name| name == plugin)?;
            self.save_plugin_state()?;
        }
        self.journal.send_later(done.requests);
        self.has_news = true;
        Ok(done.message)
    }

    /// Returns the requests that the source has yet to hear of.
    pub fn commit(&mut self) -> Result<Vec<(i64, Request)>> {
        let sinks_go_on = self.supervisor.ending().is_none();
        let committed = self.respond().and_then(|()| self.journal.commit(sinks_go_on));
        let requests = committed.inspect_err(|_| self.boundary = Boundary::None)?;
        self.snapshot_end = None;
        self.stored.take().map(|stored| stored.send(()));
        if std::mem::take(&mut self.has_news) || !requests.is_empty() {
            self.tell_supervisor()?;
        }
        self.journal.appender.publish();
        Ok(requests)
    }

    fn tell_supervisor(&self) -> Result<()> {
        let tables: Vec<_> = self.journal.source.tables.values().map(|table| table.name.to_string()).collect();
        self.supervisor.enlist(PartKind::Table, tables.iter().cloned());
        let mut paused = if self.supervisor.exits() { Vec::new() } else { self.paused_tables()? };
        for part in tables.iter().map(|name| PartKind::Table.named(name)) {
            let problem = paused.extract_if(.., |Failed(of, _)| *of == part).next().map(|Failed(_, problem)| problem);
            self.supervisor.hold(&part, problem);
        }
        let view =
            (self.pipeline.spec.on_stale == OnStale::Pause).then(|| View::read(&self.journal.store)).transpose()?;
        for sink in self.pipeline.spec.sinks.iter().map(|sink| &sink.plugin.name) {
            let stale = view.as_ref().and_then(|view| view.first_unanswered(sink));
            let problem = stale
                .map(|(table, reason)| Problem::new(Cause::StaleCopy, format!("{table} in {sink} is stale: {reason}")));
            self.supervisor.hold(&PartKind::Sink.named(sink), problem);
        }
        Ok(())
    }

    pub fn rest(&mut self) {
        self.chain.rest();
    }

    /// Says whether there is more to give. It waits for the sinks, since a backlog will need the room again.
    pub fn give_space_back(&self) -> bool {
        let outcome = if self.outbox().bytes() < 4 << 20 { self.journal.store.give_space_back() } else { Ok(false) };
        outcome.inspect_err(|error| tracing::warn!("can't shrink the state file: {error:#}")).unwrap_or(false)
    }

    /// All of it takes effect, or after a `rewind` none. `announces` is false where the source is about to.
    pub async fn install(
        &mut self,
        Install { pipeline, stages, history }: Install,
        announces: bool,
    ) -> Result<(Installed, Vec<(i64, Request)>)> {
        let (began, after, boundary) = (Instant::now(), self.journal.ledger.position.clone(), self.boundary);
        let retired = self.chain.replace(stages);
        let old = std::mem::replace(&mut self.pipeline, pipeline);
        let apply = async || {
            self.enlist();
            history.mark_stale(&mut self.journal.ledger);
            let unused = history.store(&self.journal.store, &self.pipeline.spec.state, &after)?;
            self.journal.appender.set_sinks(self.pipeline.spec.sinks.iter().map(|sink| &sink.plugin.name));
            self.journal.ledger.keep_sinks(|name| self.pipeline.spec.sink(name).is_some());
            if announces && !self.samples.lock().schemas.is_empty() {
                self.announce(self.journal.appender.is_whole(), false).await?;
                self.journal.respond(&self.pipeline)?;
            }
            (self.boundary, self.has_news) = (boundary, true);
            self.commit().inspect(|_| unused.iter().for_each(|file| _ = std::fs::remove_file(file)))
        };
        match apply().await {
            Ok(requests) => {
                let unannounced = (!announces).then(|| self.journal.appender.head());
                Ok((Installed { after, pause: began.elapsed(), unannounced, retired }, requests))
            }
            Err(error) => {
                self.chain.replace(retired);
                (self.pipeline, self.boundary) = (old, Boundary::None);
                self.enlist();
                Err(error)
            }
        }
    }

    fn enlist(&self) {
        let spec = &self.pipeline.spec;
        self.supervisor.set_on_failure(spec.on_failure);
        self.supervisor.set_probation(OnProbation::all(&self.pipeline));
        self.supervisor.enlist(PartKind::Database, [spec.database().name].into_iter());
        self.supervisor.enlist(PartKind::Plugin, spec.stages.iter().map(|stage| stage.plugin.name.clone()));
        self.supervisor.enlist(PartKind::Sink, spec.sinks.iter().map(|sink| sink.plugin.name.clone()));
    }
}
