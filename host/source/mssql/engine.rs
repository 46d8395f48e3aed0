//! The source's main loop, and reconnection.
//!
//! All that a lost connection invalidates lives in a `Session`. A new session starts from the
//! tables' state exactly as a restarted host would.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::changes::ChangeReader;
use super::clock::Clock;
use super::fence::{Fence, Ticket};
use super::live::Live;
use super::options::{FenceChoice, Options, Startup};
use super::policy::{Policy, ServerError, may_be_typo, policy_of};
use super::server::{Connector, InstanceChange, Purpose, Replica, Server};
use super::snapshot::{ChunkSender, Planner, Readers};
use super::spill::Spill;
use super::state::State;
use super::status::Phase;
use super::stream::Stream;
use super::survey::require_rights;
use super::tables::Tables;
use super::watch::Watch;
use super::{history, lookup};
use crate::backoff::backoff;
use crate::source::link::{Link, Source};

const TRANSACTIONS_A_WINDOW: usize = 10_000;
/// A database that is polled less often has its catalog checked less often too.
const POLLS_A_CHECK: u32 = 5;
const MOST_RELOADS: u32 = 6;
/// Adding a capture instance waits for the table's open transactions, and the stream waits with it.
const INSTANCE_LOCK_WAIT: Duration = Duration::from_secs(5);
const INSTANCE_RETRY: Duration = Duration::from_secs(30);

/// What outlives a connection.
pub struct Engine<S: Server = Live> {
    connector: Arc<Connector<S>>,
    link: Link,
    tables: Tables,
    fence: FenceChoice,
    connected: bool,
    failures: u32,
}

struct Session<S: Server> {
    server: S,
    stream: Stream,
    planner: Planner<S>,
    sender: ChunkSender,
    fence: Fence<S>,
    watch: Watch,
    /// Under `until_caught_up`: the fence to stop at.
    finish_line: Option<Ticket>,
    instances_at: Instant,
    /// When it last had anything to do.
    active_at: Instant,
}

impl Engine {
    /// `connected` says that these options have reached the server before, so a failure to is no typing mistake.
    pub fn new(options: Options, state: State, link: Link, connected: bool) -> Self {
        Engine::at((), options, state, link, connected)
    }
}

impl<S: Server> Source for Engine<S> {
    async fn read(&mut self) -> Result<()> {
        while let Err(error) = self.run().await {
            let Some(failures) = self.tables.count_failure(&error) else {
                self.failures += 1;
                self.link.status.lock().phase = Phase::Reconnecting;
                return Err(error);
            };
            tracing::warn!("{error:#}");
            tokio::time::sleep(backoff(failures)).await;
        }
        Ok(())
    }

    fn may_pass(&self, error: &anyhow::Error) -> bool {
        match policy_of(error) {
            Policy::Retry => {
                self.connected || self.failures <= self.connector.options.connect_retries && !may_be_typo(error)
            }
            Policy::Reload => self.failures <= MOST_RELOADS,
            Policy::Fatal => false,
        }
    }
}

impl<S: Server> Engine<S> {
    pub(super) fn at(address: S::Address, options: Options, state: State, link: Link, connected: bool) -> Self {
        let options = Arc::new(options);
        let tables = Tables::new(options.clone(), state, link.windows.clone(), link.status.clone());
        Engine {
            fence: options.fence,
            connector: Connector { address, options }.into(),
            link,
            tables,
            connected,
            failures: 0,
        }
    }

    async fn run(&mut self) -> Result<()> {
        let mut session = self.connect().await?;
        loop {
            let (busy, passed) = self.step(&mut session).await?;
            self.failures = 0;
            let snapshotted = !self.tables.has_snapshots();
            let streaming = snapshotted && self.tables.snapshots_stored();
            self.link.status.lock().phase = if streaming { Phase::Stream } else { Phase::Snapshot };
            let finished = self.connector.options.startup == Startup::Snapshot
                || session.finish_line.is_some_and(|ticket| ticket <= passed);
            if finished && snapshotted && !self.tables.has_requests() && self.tables.cursor().between_transactions() {
                return Ok(());
            }
            if !busy {
                self.wait(&mut session, passed).await?;
            }
        }
    }

    async fn connect(&mut self) -> Result<Session<S>> {
        let options = self.connector.options.clone();
        let mut server = self.connector.connect(Purpose::Stream).await?;
        self.take_requests();
        let (catalog, about, replica) = (server.catalog().await?, server.about().await?, server.replica().await?);
        self.link.status.lock().driver = about.driver.into();
        require_rights(&options, &about)?;
        let mut clock = Clock::new(&options, &about);
        let place =
            history::place(&mut server, &options, (&catalog, &replica), &mut clock, self.tables.placed()).await?;
        self.refuse_older_replica(&place, &replica)?;
        // The status outlives this engine, so it also knows of the fence that an earlier one had.
        let had_fence = !["", FenceChoice::None.name()].contains(&&*self.link.status.lock().fence);
        let mut fence = Fence::choose(&self.connector, (&about, &replica), &catalog, self.fence, had_fence).await?;
        let watch = Watch::new(&options, &about, &replica, self.link.status.clone());
        self.tables.resume(&mut server, catalog, place).await?;
        self.announce(fence.choice(), clock.agrees_with_server(server.now()));
        let spill = || Spill::new(self.link.spill_folder.clone(), options.spill_bytes);
        let (pages, chunks) = (spill(), spill());
        Ok(Session {
            stream: Stream::new(options.clone(), ChangeReader::new(pages.clone()), clock),
            sender: ChunkSender::new(ChangeReader::new(pages), options.page_bytes),
            planner: Planner::new(options, Readers::new(self.connector.clone(), &replica, chunks)),
            finish_line: self.link.until_caught_up.then(|| fence.want()),
            instances_at: Instant::now(),
            active_at: Instant::now(),
            server,
            fence,
            watch,
        })
    }

    /// Before any row is sent, no copy would go stale to say that the stream has gone back. So only a failover or
    /// a new start takes it to a replica with another history that is behind.
    fn refuse_older_replica(&self, place: &history::Place, replica: &Replica) -> Result<()> {
        let Some(reached) = place.restored.filter(|&reached| place.stream.cursor.sent() < reached) else {
            return Ok(());
        };
        let parent = replica.fork.as_ref().and_then(|fork| Some(&fork.parent.as_ref()?.0));
        let is_unsent =
            self.tables.read().next().is_some() && self.tables.read().all(|(state, _)| state.has_sent_nothing());
        if is_unsent && self.connector.options.server.read_only && parent != self.tables.stream().recovery_fork.as_ref()
        {
            let message = format!("this read-only replica has another history, and has not yet reached {reached}");
            return Err(ServerError::raised(Policy::Retry, message));
        }
        Ok(())
    }

    fn announce(&mut self, fence: FenceChoice, zone_agrees: bool) {
        // Once chosen, a fence that stops working is an error and not a reason to choose again.
        if fence != FenceChoice::None {
            self.fence = fence;
        }
        self.connected = true;
        if self.link.status.lock().fence != fence.name() {
            tracing::info!("snapshot fence: {}. Guarantee: {}", fence.name(), fence.guarantee());
            if !zone_agrees {
                tracing::warn!("server-time-zone is not the zone of the server's clock, so commit times will be off");
            }
        }
        let mut status = self.link.status.lock();
        (status.fence, status.guarantee, status.error) = (fence.name().into(), fence.guarantee().into(), None);
    }

    /// Returns whether there is more to do at once, and the newest fence that the cursor has passed.
    async fn step(&mut self, session: &mut Session<S>) -> Result<(bool, Ticket)> {
        let idleness = self.poll_interval(session).saturating_sub(self.connector.options.poll_interval);
        let Session { server, stream, planner, sender, fence, watch, active_at, finish_line, .. } = session;
        fence.begin(server, self.tables.cursor(), planner.is_reading()).await?;
        let log = server.log_end(self.tables.cursor().needs(), TRANSACTIONS_A_WINDOW).await?;
        stream.clock.offset_minutes = log.offset_minutes;
        watch.observe(server, &log).await?;
        fence.poll(server, log.newest_lsn(), watch.worked()).await?;
        if let Some(end) = log.window_end {
            stream.advance(server, &mut self.tables, end).await?;
        }
        if log.window_end.is_some()
            || finish_line.is_some()
            || self.tables.has_snapshots()
            || self.tables.has_requests()
        {
            *active_at = Instant::now();
        }
        self.tables.keep_up(server, idleness * POLLS_A_CHECK).await?;
        watch.measure_lag(&log, self.tables.stream());
        let cursor = self.tables.cursor();
        let mut busy = log.window_end.is_some_and(|end| end.lsn < log.newest_lsn() || !cursor.has_passed(end.lsn));
        let passed = fence.passed(cursor);
        // Rows that are read now would be older than what a target ahead of the cursor holds.
        if cursor.between_transactions() && self.tables.stream().stops.is_empty() {
            self.take_requests();
            if self.tables.has_due_request() {
                self.tables.refresh(server).await?;
            }
            lookup::serve(server, &mut self.tables).await?;
            busy |= planner.advance(&self.tables, fence, log.newest_lsn(), server.now())?;
            busy |= sender.send_ready(server, &mut self.tables, planner, passed).await?;
            self.change_instances(session).await?;
        }
        Ok((busy, passed))
    }

    /// A failure here loses nothing that a resync can't bring, so the stream goes on.
    async fn change_instances(&mut self, session: &mut Session<S>) -> Result<()> {
        if session.instances_at > Instant::now() {
            return Ok(());
        }
        for change in self.tables.take_instance_changes().await? {
            let attempt = async {
                let mut primary = self.connector.connect(Purpose::Write).await?;
                primary.limit_lock_wait(Some(INSTANCE_LOCK_WAIT)).await?;
                primary.change_instances(&change).await
            };
            let (table, what) = match &change {
                InstanceChange::Add { table, .. } => (table, "adding a capture instance for its new columns".into()),
                InstanceChange::Drop { table, instance, .. } => {
                    (table, format!("dropping the capture instance {instance}"))
                }
            };
            tracing::info!("{table}: {what}");
            let delay = attempt.await.map_or_else(
                |error| {
                    tracing::warn!("{table}: {what} failed, and will be tried again: {error:#}");
                    INSTANCE_RETRY
                },
                |()| {
                    session.finish_line = session.finish_line.map(|_| session.fence.want());
                    Duration::ZERO
                },
            );
            session.instances_at = session.instances_at.max(Instant::now() + delay);
            self.tables.refresh_in(delay);
        }
        Ok(())
    }

    /// A tenth of the time that it has been idle, within the options' limits.
    fn poll_interval(&self, session: &Session<S>) -> Duration {
        let options = &self.connector.options;
        (session.active_at.elapsed() / 10).min(options.idle_poll_interval).max(options.poll_interval)
    }

    async fn wait(&mut self, session: &mut Session<S>, passed: Ticket) -> Result<()> {
        let turn = Some(session.sender.next_turn()).filter(|_| !session.planner.ready(passed).is_empty());
        let poll = Instant::now() + self.poll_interval(session);
        let until = [turn, session.planner.wakes_at()].into_iter().flatten().fold(poll, Instant::min);
        tokio::select! {
            biased;
            finished = session.planner.next_finished(&mut session.fence) => finished?,
            Some(request) = self.link.requests.recv() => self.tables.add_request(request),
            () = tokio::time::sleep_until(until) => {}
        }
        Ok(())
    }

    /// A request often follows a repair on the server, so it is served only from a catalog read after this.
    fn take_requests(&mut self) {
        while let Ok(request) = self.link.requests.try_recv() {
            self.tables.add_request(request);
        }
    }
}
