//! Starts a pipeline's parts, and brings them to an orderly end.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail};
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, watch};

use super::candidate::Candidate;
use super::command::{Command, Resync};
use super::inbox::{Inbox, Message};
use super::intake::Intake;
use super::journal::Journal;
use super::lease::{self, Lease};
use super::outbox::Outbox;
use super::probation;
use super::problem::{Cause, Part, PartKind};
use super::reader::ReaderSetup;
use super::samples::Samples;
use super::sink::{Consumer, Context, Runner, SinkStatus};
use super::spec::Pipeline;
use super::supervisor::{Ending, State, Supervisor};
use super::versions::LoadedPipeline;
use super::writer::Writer;
use crate::event::suggestion;
use crate::plugin::SharedState;
use crate::source;
use crate::store::{Lock, Store};

/// How long a stop waits for a sink to finish the transaction that it is in.
const GRACE: Duration = Duration::from_secs(25);
/// How long a change waits for a sink that it replaces, which may be in a call that can't be interrupted.
const RETIRING: Duration = Duration::from_secs(3);
pub const NOTHING_TO_RESUME: &str = "there is nothing to resume";

#[derive(Default)]
pub struct RunOptions {
    pub until_caught_up: bool,
    /// Sinks that may be removed though they have entries undelivered.
    pub discard: Vec<String>,
    /// Takes the place of the sink plugin.
    pub consumer: Option<Consumer>,
    /// Where the pipeline has standbys.
    pub lease: Option<Arc<Lease>>,
    /// For a unit: the whole pipeline, whose compiled plugins it runs.
    pub whole: Option<Arc<LoadedPipeline>>,
    /// For a unit: who rolls back a version that fails on probation.
    pub on_probation: Option<probation::Failures>,
    /// It delivers what its outbox holds, and reads nothing.
    pub only_drains: bool,
}

#[derive(Debug)]
pub struct NoSuchPart(String);

impl std::fmt::Display for NoSuchPart {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

pub struct Host {
    context: Context,
    pipeline: Mutex<Arc<LoadedPipeline>>,
    /// Held for the whole of a change. Reports don't wait for it.
    pub(super) parts: tokio::sync::Mutex<Parts>,
    pub(super) samples: Arc<Mutex<Samples>>,
    source: Arc<Mutex<source::Status>>,
    sink_statuses: Mutex<BTreeMap<String, Arc<Mutex<SinkStatus>>>>,
    /// Each sink's thread holds a receiver of this, and the writer's thread one of the other.
    sinks_alive: watch::Sender<()>,
    writer_alive: watch::Sender<()>,
    _lock: Lock,
}

/// What outlasts a change of plugins.
#[derive(Default)]
pub(super) struct Parts {
    pub states: HashMap<String, SharedState>,
    /// Each is closed once its sink's thread has ended.
    sinks: BTreeMap<String, watch::Sender<bool>>,
}

impl Parts {
    pub fn has_no_sinks(&self) -> bool {
        self.sinks.is_empty()
    }

    pub async fn retire(&mut self, chosen: impl Fn(&str) -> bool) {
        let retiring: Vec<_> = self.sinks.iter().filter(|(name, _)| chosen(name)).map(|(_, sink)| sink).collect();
        retiring.iter().for_each(|sink| _ = sink.send_replace(true));
        let _ =
            tokio::time::timeout(RETIRING, futures_util::future::join_all(retiring.iter().map(|sink| sink.closed())))
                .await;
    }
}

impl Host {
    /// Compiles plugins, so call it where blocking is allowed.
    pub async fn start(pipeline: Pipeline, options: RunOptions) -> Result<Arc<Host>> {
        let folder = pipeline.state.clone();
        let lock = folder.lock()?.with_context(|| folder.in_use())?;
        let mut journal = Journal::open(Store::open(&folder, &lock)?)?;
        let buffer_bytes = pipeline.buffer_bytes();
        if let Some(most) = buffer_bytes {
            journal.appender.cache_bytes = journal.appender.cache_bytes.min(most);
            journal.store.limit_cache(most)?;
        }
        let candidate = match &options.whole {
            Some(whole) => Candidate::following(&journal.store, whole, pipeline, None)?,
            None => Candidate::load(&journal.store, pipeline, None)?,
        };
        candidate.admit_sinks(&journal.store, |_| None, &options.discard)?;
        candidate.start_sinks().await?;

        let pipeline = Arc::new(candidate.pipeline.clone());
        let supervisor =
            Arc::new(Supervisor::new(&pipeline.spec.source.label, pipeline.spec.on_failure, options.until_caught_up));
        if let Some(lease) = &options.lease {
            let (lost, supervisor) = (lease.lost(), supervisor.clone());
            tokio::spawn(async move { lost.await.then(|| supervisor.abort(anyhow!(lease::LOST))) });
        }
        let (inbox, messages) = mpsc::unbounded_channel();
        let host = Arc::new(Host {
            context: Context {
                outbox: journal.outbox().clone(),
                supervisor: supervisor.clone(),
                inbox: Inbox(inbox),
                consumer: options.consumer,
                lease: options.lease,
            },
            pipeline: pipeline.clone().into(),
            parts: Parts::default().into(),
            samples: Mutex::new(Samples { most_bytes: buffer_bytes, ..Samples::default() }).into(),
            source: Arc::default(),
            sink_statuses: Mutex::default(),
            sinks_alive: watch::Sender::new(()),
            writer_alive: watch::Sender::new(()),
            _lock: lock,
        });
        let failures = supervisor.failures_on_probation();
        match options.on_probation {
            Some(others) => tokio::spawn(probation::pass_on(Arc::downgrade(&host), failures, others)),
            None => tokio::spawn(probation::attend(Arc::downgrade(&host), failures)),
        };
        if options.only_drains {
            host.drain();
        }
        let setup = ReaderSetup {
            supervisor: supervisor.clone(),
            status: host.source.clone(),
            until_caught_up: options.until_caught_up,
        };
        let writer = Writer::new(Intake::new(journal, pipeline, supervisor, host.samples.clone()), setup, messages);
        host.spawn("writer", host.writer_alive.subscribe(), async move || writer.run().await)?;
        let applied = host.apply(candidate, &host.reader()?, &mut *host.parts.lock().await).await;
        if let Err(error) = applied {
            host.context.supervisor.abort(error);
            host.finish().await?;
        }
        Ok(host)
    }

    /// Plugins compute without yielding, so each user of them gets a thread.
    fn spawn(
        &self,
        name: &str,
        alive: watch::Receiver<()>,
        work: impl AsyncFnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (runtime, supervisor) = (Handle::current(), self.supervisor().clone());
        let span = tracing::Span::current();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let _named = span.enter();
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| runtime.block_on(work())));
            outcome
                .unwrap_or_else(|_| Err(anyhow!("a thread panicked. Nothing is lost; please report this")))
                .unwrap_or_else(|error| supervisor.abort(error));
            drop(alive);
        })?;
        Ok(())
    }

    /// Starts the pipeline's sinks that have no runner, or a retired one.
    pub(super) fn start_sinks(&self, parts: &mut Parts) -> Result<()> {
        let pipeline = self.pipeline();
        parts.sinks.retain(|name, _| pipeline.spec.sink(name).is_some());
        self.sink_statuses.lock().retain(|name, _| pipeline.spec.sink(name).is_some());
        for name in pipeline.spec.sinks.iter().map(|sink| &sink.plugin.name) {
            if parts.sinks.get(name).is_some_and(|retired| !*retired.borrow()) {
                continue;
            }
            let status = self.sink_statuses.lock().entry(name.clone()).or_default().clone();
            let (retire, retired) = watch::channel(false);
            // Two that keep one receipt must never overlap.
            let before =
                parts.sinks.insert(name.clone(), retire).filter(|_| status.lock().guarantee != "at-least-once");
            let runner = Runner::new(name, pipeline.clone(), self.context.clone(), self.reader()?, status)
                .context("the sink has gone")?;
            self.supervisor().resume(|part, _| *part == PartKind::Sink.named(name));
            self.spawn("sink", self.sinks_alive.subscribe(), async move || {
                if let Some(before) = before {
                    before.closed().await;
                }
                runner.run(retired).await;
                Ok(())
            })?;
        }
        Ok(())
    }

    pub(super) fn reader(&self) -> Result<Store> {
        let spec = &self.pipeline().spec;
        let store = Store::read(&spec.state)?.context("the state file has been removed")?;
        spec.buffer_bytes().map_or(Ok(()), |most| store.limit_cache(most / 2)).map(|()| store)
    }

    pub fn pipeline(&self) -> Arc<LoadedPipeline> {
        self.pipeline.lock().clone()
    }

    pub(super) fn publish(&self, pipeline: Arc<LoadedPipeline>) {
        *self.pipeline.lock() = pipeline;
    }

    pub(super) fn supervisor(&self) -> &Arc<Supervisor> {
        &self.context.supervisor
    }

    pub(super) fn outbox(&self) -> &Outbox {
        &self.context.outbox
    }

    pub(super) fn lease(&self) -> Option<&Lease> {
        self.context.lease.as_deref()
    }

    pub(super) fn inbox(&self) -> &Inbox {
        &self.context.inbox
    }

    pub fn source_status(&self) -> source::Status {
        self.source.lock().clone()
    }

    /// The tables whose snapshot is under way.
    pub fn snapshots(&self) -> Vec<source::TableStatus> {
        let status = self.source.lock();
        status.tables.values().filter(|table| table.snapshotting && table.snapshot_started.is_some()).cloned().collect()
    }

    pub(super) fn sink_status(&self, name: &str) -> SinkStatus {
        self.sink_statuses.lock().get(name).map(|status| status.lock().clone()).unwrap_or_default()
    }

    /// A part that was paused for what the command mends goes on by itself.
    pub async fn command(&self, command: Command) -> Result<String> {
        let reads_again = matches!(command, Command::Resync(_) | Command::Resnapshot { .. });
        let given_state = match &command {
            Command::ReplaceState { plugin, .. } => Some(PartKind::Plugin.named(plugin)),
            _ => None,
        };
        let message = self.inbox().ask(|reply| Message::Command(command, reply)).await?;
        self.supervisor().resume(|part, cause| match reads_again {
            true => matches!(part.kind, PartKind::Sink | PartKind::Database),
            false => given_state.as_ref().map_or(cause == Cause::TooManyDeadLetters, |plugin| plugin == part),
        });
        Ok(message)
    }

    /// Tries a paused part again, or all of them. A table comes back by being read again.
    pub async fn resume(&self, name: Option<String>) -> Result<String> {
        let all = self.supervisor().report();
        let tables = self.source_status().tables;
        let is_meant = |part: &Part| {
            let answers = |written: &String| {
                tables
                    .values()
                    .any(|table| table.name.to_string() == part.name && table.name.answers_to(written, false))
            };
            name.as_ref().is_none_or(|name| *name == part.name || part.kind == PartKind::Table && answers(name))
        };
        if let Some(name) = name.as_ref().filter(|_| !all.iter().any(|report| is_meant(&report.part))) {
            let hint = suggestion(name, all.iter().map(|report| &report.part.name));
            bail!(NoSuchPart(format!("the pipeline has no database, table, plugin or sink called {name}.{hint}")));
        }
        let resumed = self.supervisor().resume(|part, _| is_meant(part));
        let mut lines: Vec<_> = resumed.iter().map(|part| format!("trying {part} again")).collect();
        let held = all.iter().filter(|report| {
            report.state == State::Paused && is_meant(&report.part) && !resumed.contains(&report.part)
        });
        let (tables, others): (Vec<_>, Vec<_>) = held.partition(|report| report.part.kind == PartKind::Table);
        if !tables.is_empty() {
            let tables = tables.iter().map(|report| report.part.name.clone()).collect();
            lines.push(self.command(Command::Resync(Resync { tables, ..Resync::default() })).await?);
        }
        if let Some(report) = others.first() {
            let [cause, remedy] = [&report.cause, &report.remedy].map(|text| text.as_deref().unwrap_or(""));
            bail!(
                "{}",
                lines
                    .into_iter()
                    .chain([format!("{} stays paused: {cause}\n{remedy}", report.part)])
                    .collect::<Vec<_>>()
                    .join("\n")
            );
        }
        Ok(if lines.is_empty() { NOTHING_TO_RESUME.into() } else { lines.join("\n") })
    }

    /// It reads no more, and ends once its sinks have all that is in the outbox.
    pub fn drain(&self) {
        let _ = self.inbox().0.send(Message::Drain);
    }

    pub fn stop(&self) {
        self.supervisor().end(Ending::Stopped);
    }

    pub fn reached_its_end(&self) -> bool {
        self.supervisor().ending() == Some(Ending::CaughtUp)
    }

    /// Waits until the pipeline has finished, failed or been stopped, and its state is stored.
    pub async fn finish(&self) -> Result<()> {
        self.supervisor().ended().await;
        if tokio::time::timeout(GRACE, self.sinks_alive.closed()).await.is_err() {
            tracing::warn!(
                "a sink has not finished in {GRACE:?}. What it has not committed is sent again at the next start"
            );
        }
        let _ = self.inbox().0.send(Message::Finish);
        let _ = tokio::time::timeout(GRACE, self.writer_alive.closed()).await;
        self.supervisor().outcome()
    }
}
