//! Takes windows through the plugins into the outbox. It is the only writer of the state file.
//!
//! One commit stores entries together with the checkpoint, the ledger and the plugin state that
//! produced them, so it happens only where the source has given a checkpoint. Every failure has the
//! same cure: go back to the last commit, and start the source again from there when it is time.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::inbox::Message;
use super::intake::{Boundary, Intake};
use super::pools::release_threads_memory;
use super::problem::{Cause, Failed, Part, Problem};
use super::reader::{Read, Reader, ReaderSetup};
use super::supervisor::{Ending, Supervisor};
use crate::source::{Request, Window};

/// How long a sink's progress may go unstored when nothing else needs a commit.
const PROGRESS_DELAY: Duration = Duration::from_millis(250);
/// Space that a busy pipeline would take again at once is not worth giving back.
const SHRINK_DELAY: Duration = Duration::from_secs(5);
/// An interpreter takes megabytes, which hundreds of idle units must not each hold.
const REST_DELAY: Duration = Duration::from_secs(60);
/// A command waits for data that is moving, but only this long for data that is not.
const PATIENCE: Duration = Duration::from_secs(3);

enum Reading {
    /// Until it has its first plugins.
    Unstarted,
    Now(Reader),
    /// Until this part's next turn.
    Halted(Part),
    Finished,
    Stopped,
}

pub struct Writer {
    intake: Intake,
    reading: Reading,
    setup: ReaderSetup,
    supervisor: Arc<Supervisor>,
    inbox: mpsc::UnboundedReceiver<Message>,
    waiting: VecDeque<Message>,
    last_window: Instant,
    tidy_at: Option<Instant>,
    shrink_at: Option<Instant>,
    /// For one of many units.
    rest_at: Option<Instant>,
    only_drains: bool,
}

enum Woken {
    Message(Option<Message>),
    Ending,
    Read(Result<Read>),
    Turn,
    Progress,
    Tidy,
    Shrink,
    Rest,
    Impatient,
}

impl Reading {
    async fn next(&mut self, has_room: bool, supervisor: &Supervisor) -> Woken {
        match self {
            Reading::Now(reader) if has_room => Woken::Read(reader.next().await),
            Reading::Halted(part) => {
                supervisor.turn(part).await;
                Woken::Turn
            }
            _ => std::future::pending().await,
        }
    }
}

impl Writer {
    pub fn new(intake: Intake, setup: ReaderSetup, inbox: mpsc::UnboundedReceiver<Message>) -> Self {
        Writer {
            reading: Reading::Unstarted,
            supervisor: setup.supervisor.clone(),
            waiting: VecDeque::new(),
            last_window: Instant::now(),
            tidy_at: None,
            shrink_at: None,
            rest_at: None,
            only_drains: false,
            intake,
            setup,
            inbox,
        }
    }

    /// After the host begins to end, it goes on serving the sinks, which still have progress to store.
    pub async fn run(mut self) -> Result<()> {
        let outbox = self.intake.outbox().clone();
        while !self.waiting.iter().any(|message| matches!(message, Message::Finish)) {
            let (has_room, at_checkpoint) = (self.intake.has_room(), self.intake.boundary() != Boundary::None);
            let woken = tokio::select! {
                biased;
                message = self.inbox.recv() => Woken::Message(message),
                () = self.supervisor.ended(), if !matches!(self.reading, Reading::Stopped) => Woken::Ending,
                woken = self.reading.next(has_room, &self.supervisor) => woken,
                () = outbox.progressed(), if self.tidy_at.is_none() => Woken::Progress,
                () = sleep_until(self.tidy_at.unwrap_or_else(Instant::now)), if self.tidy_at.is_some() && at_checkpoint => Woken::Tidy,
                () = sleep_until(self.shrink_at.unwrap_or_else(Instant::now)), if self.shrink_at.is_some() && at_checkpoint => Woken::Shrink,
                () = sleep_until(self.rest_at.unwrap_or_else(Instant::now)), if self.rest_at.is_some() && at_checkpoint => Woken::Rest,
                () = sleep_until(self.last_window + PATIENCE), if !self.waiting.is_empty() => Woken::Impatient,
            };
            let outcome = match woken {
                Woken::Message(Some(Message::Drain)) => {
                    self.only_drains = true;
                    if matches!(self.reading, Reading::Unstarted) { Ok(()) } else { self.start() }
                }
                Woken::Message(message) => {
                    self.waiting.push_back(message.unwrap_or(Message::Finish));
                    Ok(())
                }
                Woken::Ending => self.halt(Reading::Stopped),
                Woken::Read(read) => self.handle(read).await,
                Woken::Turn => self.start(),
                Woken::Progress => {
                    let is_urgent = !has_room || matches!(self.reading, Reading::Finished);
                    self.tidy_at = Some(Instant::now() + if is_urgent { Duration::ZERO } else { PROGRESS_DELAY });
                    Ok(())
                }
                Woken::Tidy => self.tidy(),
                Woken::Shrink => {
                    self.shrink_at = None;
                    self.rest_at.inspect(|_| release_threads_memory());
                    self.commit().map(|()| {
                        self.shrink_at = self.intake.give_space_back().then(|| Instant::now() + PROGRESS_DELAY)
                    })
                }
                Woken::Rest => {
                    self.rest_at = None;
                    self.intake.rest();
                    release_threads_memory();
                    Ok(())
                }
                Woken::Impatient => self.restart(),
            };
            if let Err(error) = async {
                outcome.and_then(|()| self.commit_if_due())?;
                self.serve().await
            }
            .await
            {
                self.fail(error)?;
            }
        }
        self.halt(Reading::Stopped).and_then(|()| self.commit())?;
        while self.supervisor.ending() == Some(Ending::CaughtUp) && self.intake.give_space_back() {}
        Ok(())
    }

    fn start(&mut self) -> Result<()> {
        if self.only_drains {
            self.tidy_at = Some(Instant::now());
            self.supervisor.working(&self.intake.pipeline().spec.database());
            return self.halt(Reading::Finished);
        }
        // A plugin that fails again will say so.
        if let Reading::Halted(part) = &self.reading
            && *part != self.intake.pipeline().spec.database()
        {
            self.supervisor.working(part);
        }
        let (state, requests) = self.intake.source()?;
        self.intake.outbox().set_finished(false);
        self.reading = Reading::Now(self.setup.start(&self.intake.pipeline().spec, state, requests));
        Ok(())
    }

    /// Whatever has no checkpoint yet is read again when the source next starts.
    fn halt(&mut self, next: Reading) -> Result<()> {
        if !matches!(self.reading, Reading::Stopped) {
            self.reading = next;
        }
        if self.intake.boundary() != Boundary::None && self.intake.has_uncommitted() {
            // Where this fails, so will the next try, and that is reported.
            let _ = self.commit();
        }
        self.intake.rewind()
    }

    fn restart(&mut self) -> Result<()> {
        self.halt(Reading::Halted(self.intake.pipeline().spec.database()))
    }

    /// It returns an error only where the state file can't even be read.
    fn fail(&mut self, error: anyhow::Error) -> Result<()> {
        let Failed(part, problem) = error.downcast().unwrap_or_else(|error: anyhow::Error| {
            let cause = if error.is::<rusqlite::Error>() { Cause::StateUnwritable } else { Cause::PlanRefused };
            Failed(self.intake.pipeline().spec.database(), Problem::new(cause, error))
        });
        let halted = self.halt(Reading::Halted(part.clone()));
        self.supervisor.failed(&part, problem);
        halted
    }

    async fn handle(&mut self, read: Result<Read>) -> Result<()> {
        match read.inspect_err(|error| {
            self.supervisor.abort(anyhow::anyhow!("the source: {error}. Nothing is lost; please report this"))
        })? {
            Read::Window(window) => self.take(*window).await,
            Read::Failed => self.restart(),
            Read::Finished => {
                self.tidy_at = Some(Instant::now());
                self.halt(Reading::Finished).map(|()| self.intake.renew_receipts())
            }
        }
    }

    async fn take(&mut self, window: Window) -> Result<()> {
        if self.intake.pipeline().spec.unit.is_some() && !window.batches.is_empty() {
            self.rest_at = Some(Instant::now() + REST_DELAY);
        }
        // Sinks must not wait for the end of a long group to get what came before it.
        if window.checkpoint.is_none() && self.intake.boundary() != Boundary::None && self.intake.has_uncommitted() {
            self.commit()?;
        }
        let holds_others = self.intake.boundary() != Boundary::None && self.intake.has_uncommitted();
        let taken = {
            let mut taking = std::pin::pin!(self.intake.take(window));
            let mut look_at = Instant::now() + PATIENCE;
            loop {
                tokio::select! {
                    biased;
                    outcome = &mut taking => break Some(outcome),
                    () = self.supervisor.ended() => break None,
                    () = sleep_until(look_at) => look_at = Instant::now() + PROGRESS_DELAY,
                }
                self.waiting.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
                // A plugin that is merely slow is interrupted only for the operator.
                let retrying = self.supervisor.has_failing_plugin() && (holds_others || !self.waiting.is_empty());
                if retrying || self.waiting.iter().any(Message::is_operators) {
                    break None;
                }
            }
        };
        self.last_window = Instant::now();
        taken.unwrap_or_else(|| self.restart())
    }

    fn commit_if_due(&mut self) -> Result<()> {
        let more_waiting =
            matches!(&self.reading, Reading::Now(reader) if reader.has_more()) && self.intake.can_gather();
        if self.intake.boundary() != Boundary::None && self.intake.has_uncommitted() && !more_waiting {
            self.commit()?;
        }
        Ok(())
    }

    fn commit(&mut self) -> Result<()> {
        self.intake.commit()?.into_iter().for_each(|request| self.pass_on(request));
        Ok(())
    }

    /// Stores the sinks' progress, and sees whether all is done.
    fn tidy(&mut self) -> Result<()> {
        self.tidy_at = None;
        self.commit()?;
        self.shrink_at.get_or_insert(Instant::now() + SHRINK_DELAY);
        self.intake.outbox().set_finished(matches!(self.reading, Reading::Finished));
        if matches!(self.reading, Reading::Finished) && self.intake.outbox().is_delivered() {
            match self.intake.source()?.1.iter().any(|(_, request)| matches!(request, Request::Resync(_))) {
                true if !self.only_drains => return self.restart(),
                _ => self.supervisor.end(Ending::CaughtUp),
            }
        }
        Ok(())
    }

    async fn serve(&mut self) -> Result<()> {
        let is_reading = matches!(self.reading, Reading::Now(_));
        let boundary = if is_reading { self.intake.boundary() } else { Boundary::Transaction };
        let may_serve = |message: &Message| match message {
            Message::Install(..) => boundary == Boundary::Transaction,
            Message::Finish => false,
            _ => boundary != Boundary::None,
        };
        while let Some(message) = self.waiting.iter().position(may_serve).and_then(|at| self.waiting.remove(at)) {
            if self.intake.has_uncommitted() {
                self.commit()?;
            }
            match message {
                Message::Install(_, _) if matches!(self.reading, Reading::Stopped) => {}
                Message::Install(install, reply) => {
                    let is_first = matches!(self.reading, Reading::Unstarted);
                    // A source that starts announces its tables by itself.
                    if install.pipeline.spec.source_digest != self.intake.pipeline().spec.source_digest
                        || !matches!(self.reading, Reading::Now(_))
                    {
                        self.halt(Reading::Halted(install.pipeline.spec.database()))?;
                    }
                    let installed = self.intake.install(*install, matches!(self.reading, Reading::Now(_))).await;
                    let _ = reply.send(match installed {
                        Ok((installed, requests)) => {
                            requests.into_iter().for_each(|request| self.pass_on(request));
                            Ok(installed)
                        }
                        Err(error) if is_first => self.halt(Reading::Stopped).and(Err(error)),
                        Err(error) => self.restart().and(Err(error)),
                    });
                }
                Message::Command(command, reply) => {
                    let outcome = self.intake.carry_out(&command);
                    let _ = reply.send(self.conclude(outcome)?);
                }
                Message::DeadLetter(letter, event_id, reply) => {
                    let outcome = self.intake.add_sinks_dead_letter(&letter, &event_id);
                    let _ = reply.send(self.conclude(outcome)?);
                }
                Message::Stale { copies, sequence, reason, response, reply } => {
                    self.intake.mark_stale(&copies, sequence, &reason, response);
                    let _ = reply.send(self.conclude(Ok(()))?);
                }
                Message::Drain | Message::Finish => {}
            }
        }
        Ok(())
    }

    fn pass_on(&mut self, request: (i64, Request)) {
        match &self.reading {
            Reading::Now(reader) => reader.ask(request),
            Reading::Finished => self.reading = Reading::Halted(self.intake.pipeline().spec.database()),
            Reading::Unstarted | Reading::Halted(_) | Reading::Stopped => {}
        }
    }

    /// Commits what a message wrote, or leaves none of it. The outer error is the writer's own.
    fn conclude<T>(&mut self, outcome: Result<T>) -> Result<Result<T>> {
        let outcome = outcome.and_then(|value| self.commit().map(|()| value));
        if outcome.as_ref().is_err_and(|error| error.is::<rusqlite::Error>()) {
            self.intake.spoil();
            match self.reading {
                Reading::Now(_) => self.restart()?,
                _ => self.intake.rewind()?,
            }
        }
        Ok(outcome)
    }
}
