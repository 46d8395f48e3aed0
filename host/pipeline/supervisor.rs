//! Keeps the state of every part: running, retrying or paused. Logs and reports keep none of their own.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, watch};

use super::now_ms;
use super::probation::{Failure, OnProbation};
use super::problem::{Cause, Part, PartKind, Problem};
use super::spec::OnFailure;
use crate::backoff::backoff;
use crate::event::TableName;
use crate::source::Pause;

/// How long a part may spend in one step before it is reported.
const STUCK_AFTER_MS: i64 = 15_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Running,
    Retrying,
    Paused,
}

/// Times are UTC milliseconds.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartReport {
    #[serde(flatten)]
    pub part: Part,
    /// In the report of many units: whose it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub state: State,
    pub cause: Option<String>,
    /// The cause with no row data in it.
    pub summary: Option<String>,
    pub remedy: Option<String>,
    pub since: Option<i64>,
    pub next_try: Option<i64>,
    #[serde(skip)]
    pub busy_since: Option<i64>,
    /// Whether it is a sink whose target lacks the receipt that it was given.
    #[serde(skip)]
    pub disowns_target: bool,
}

impl PartReport {
    /// For when no host is running.
    pub fn of_paused_table(table: &TableName, pause: &Pause) -> Self {
        let (part, cause) = (PartKind::Table.named(&table.to_string()), Some(format!("{table}: {}", pause.cause)));
        PartReport {
            part,
            unit: None,
            state: State::Paused,
            summary: cause.clone(),
            cause,
            remedy: Some(pause.remedy.clone()),
            since: None,
            next_try: None,
            busy_since: None,
            disowns_target: false,
        }
    }

    /// For a part that can't say how it is.
    pub fn of_problem(part: &Part, problem: &Problem) -> Self {
        PartReport {
            part: part.clone(),
            unit: None,
            state: State::Paused,
            cause: Some(problem.detail.clone()),
            summary: Some(problem.summary()),
            remedy: None,
            since: None,
            next_try: None,
            busy_since: None,
            disowns_target: false,
        }
    }
}

struct Failing {
    problem: Problem,
    since: i64,
    count: u32,
    /// None while it is paused.
    next_try: Option<tokio::time::Instant>,
}

#[derive(Default)]
struct Entry {
    failing: Option<Failing>,
    /// A pause that lasts as long as a fact in the state file does, so that trying again can't end it.
    held: Option<(Problem, i64)>,
    busy_since: Option<i64>,
}

impl Entry {
    /// None while it is paused.
    fn wait(&self) -> Option<Duration> {
        let next_try = self
            .failing
            .as_ref()
            .map_or(Some(Duration::ZERO), |failing| Some(failing.next_try? - tokio::time::Instant::now()));
        next_try.filter(|_| self.held.is_none())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    /// All that was asked for has been delivered.
    CaughtUp,
    Stopped,
}

pub struct Supervisor {
    /// How commands name the pipeline.
    label: String,
    on_failure: Mutex<OnFailure>,
    until_caught_up: bool,
    parts: watch::Sender<BTreeMap<Part, Entry>>,
    ending: watch::Sender<Option<Ending>>,
    failure: Mutex<Option<anyhow::Error>>,
    is_taken_over: Mutex<bool>,
    on_probation: Mutex<Vec<OnProbation>>,
    rollbacks: Mutex<Option<mpsc::UnboundedSender<Failure>>>,
}

pub struct Busy<'a>(&'a Supervisor, Part);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.set_busy(&self.1, None);
    }
}

impl Supervisor {
    pub fn new(label: &str, on_failure: OnFailure, until_caught_up: bool) -> Self {
        Supervisor {
            label: label.into(),
            on_failure: on_failure.into(),
            until_caught_up,
            parts: watch::Sender::default(),
            ending: watch::Sender::default(),
            failure: Mutex::default(),
            is_taken_over: Mutex::default(),
            on_probation: Mutex::default(),
            rollbacks: Mutex::default(),
        }
    }

    /// Whether a failure that is not retried ends the host.
    pub fn exits(&self) -> bool {
        self.until_caught_up || *self.on_failure.lock() == OnFailure::Exit
    }

    pub fn set_on_failure(&self, on_failure: OnFailure) {
        *self.on_failure.lock() = on_failure;
    }

    pub fn set_probation(&self, plugins: Vec<OnProbation>) {
        *self.on_probation.lock() = plugins;
    }

    /// From now on a plugin that fails on probation is paused, whatever `on-failure` says, and reported here.
    pub fn failures_on_probation(&self) -> mpsc::UnboundedReceiver<Failure> {
        let (sender, failures) = mpsc::unbounded_channel();
        *self.rollbacks.lock() = Some(sender);
        failures
    }

    /// It could not be rolled back, so its failure is `on-failure`'s after all.
    pub fn end_probation(&self, failed: &OnProbation, problem: Problem) {
        self.on_probation.lock().retain(|other| other != failed);
        self.failed(&failed.part, problem);
    }

    /// Makes these the parts of their kind.
    pub fn enlist(&self, kind: PartKind, names: impl Iterator<Item = String>) {
        self.parts.send_modify(|parts| {
            let mut old: BTreeMap<_, _> = parts.extract_if(.., |part, _| part.kind == kind).collect();
            parts.extend(
                names.map(|name| Part { kind, name }).map(|part| (part.clone(), old.remove(&part).unwrap_or_default())),
            );
        });
    }

    /// `change` says whether anybody who waits should look again.
    fn update(&self, part: &Part, change: impl FnOnce(&mut Entry) -> bool) {
        self.parts.send_if_modified(|parts| parts.get_mut(part).is_some_and(change));
    }

    /// Notes that a step is under way, for as long as the result is held.
    pub fn busy(&self, part: &Part) -> Busy<'_> {
        self.set_busy(part, Some(now_ms()));
        Busy(self, part.clone())
    }

    fn set_busy(&self, part: &Part, since: Option<i64>) {
        self.update(part, |entry| {
            entry.busy_since = since;
            false
        });
    }

    pub fn working(&self, part: &Part) {
        self.update(part, |entry| {
            entry.failing.take().inspect(|_| tracing::info!("{part} is running again")).is_some()
        });
    }

    /// Retries the part, pauses it, or ends the host. The part should then await its `turn`.
    pub fn failed(&self, part: &Part, problem: Problem) {
        let on_probation = self.on_probation.lock().iter().find(|one| one.covers(part, problem.cause)).cloned();
        let rollback = self.rollbacks.lock().clone().zip(on_probation.map(|one| (one, problem.clone())));
        if problem.cause == Cause::TakenOver || !problem.retries() && self.exits() && rollback.is_none() {
            return self.exit(part, &problem);
        }
        self.update(part, |entry| {
            let (since, count) = entry.failing.as_ref().map_or((now_ms(), 1), |old| (old.since, old.count + 1));
            // A target that says "at once" for ever must not be hammered.
            let pause = problem
                .retries()
                .then(|| problem.retry_after.filter(|pause| !pause.is_zero()).unwrap_or_else(|| backoff(count)));
            match pause {
                Some(pause) => tracing::warn!("{problem}. Trying again in {:.1} s", pause.as_secs_f32()),
                None => self.log_pause(part, &problem),
            }
            let next_try = pause.map(|pause| tokio::time::Instant::now() + pause);
            (entry.failing, entry.busy_since) = (Some(Failing { problem, since, count, next_try }), None);
            true
        });
        if let Some((rollbacks, failure)) = rollback {
            let _ = rollbacks.send(failure);
        }
    }

    /// Keeps a part paused for as long as it is given a problem.
    pub fn hold(&self, part: &Part, problem: Option<Problem>) {
        if let Some(problem) = problem.as_ref().filter(|_| self.until_caught_up) {
            return self.exit(part, problem);
        }
        self.update(part, |entry| {
            if entry.held.as_ref().map(|(held, _)| held) == problem.as_ref() {
                return false;
            }
            problem.iter().for_each(|problem| self.log_pause(part, problem));
            entry.held = problem.map(|problem| (problem, now_ms()));
            true
        });
    }

    fn log_pause(&self, part: &Part, problem: &Problem) {
        tracing::error!("{part} is paused: {problem}\n{}", problem.remedy(&self.label, part, false));
    }

    fn exit(&self, part: &Part, problem: &Problem) {
        *self.is_taken_over.lock() |= problem.cause == Cause::TakenOver;
        let hint = (!self.until_caught_up && problem.cause != Cause::TakenOver)
            .then(|| format!("With on-failure = \"pause\", only {part} would have stopped"));
        let lines = [Some(problem.to_string()), Some(problem.remedy(&self.label, part, true)), hint];
        self.abort(anyhow::anyhow!(
            lines.into_iter().flatten().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
        ));
    }

    /// Lets failing parts try again at once, and returns them.
    pub fn resume(&self, chosen: impl Fn(&Part, Cause) -> bool) -> Vec<Part> {
        let mut resumed = Vec::new();
        self.parts.send_modify(|parts| {
            for (part, entry) in parts {
                if let Some(failing) = entry.failing.as_mut().filter(|failing| chosen(part, failing.problem.cause)) {
                    (failing.next_try, failing.count) = (Some(tokio::time::Instant::now()), 0);
                    resumed.push(part.clone());
                }
            }
        });
        resumed
    }

    pub fn may_go(&self, part: &Part) -> bool {
        self.ending().is_none()
            && self.parts.borrow().get(part).is_none_or(|entry| entry.wait() == Some(Duration::ZERO))
    }

    pub fn is_failing(&self, part: &Part) -> bool {
        self.parts.borrow().get(part).is_some_and(|entry| entry.failing.is_some())
    }

    pub fn has_failing_plugin(&self) -> bool {
        self.parts.borrow().iter().any(|(part, entry)| part.kind == PartKind::Plugin && entry.failing.is_some())
    }

    /// Waits until the part may try. That never comes once the host is ending.
    pub async fn turn(&self, part: &Part) {
        let mut parts = self.parts.subscribe();
        while !self.may_go(part) {
            let wait = parts.borrow_and_update().get(part).map_or(Some(Duration::ZERO), Entry::wait);
            let _ = tokio::time::timeout(
                wait.filter(|_| self.ending().is_none()).unwrap_or(Duration::MAX),
                parts.changed(),
            )
            .await;
        }
    }

    pub fn end(&self, ending: Ending) {
        self.ending.send_if_modified(|current| current.is_none() && current.replace(ending).is_none());
    }

    /// Ends the host with the first error that it is given, whatever `on-failure` says.
    pub fn abort(&self, error: anyhow::Error) {
        self.failure.lock().get_or_insert(error);
        self.end(Ending::Stopped);
    }

    pub fn is_taken_over(&self) -> bool {
        *self.is_taken_over.lock()
    }

    pub fn ending(&self) -> Option<Ending> {
        *self.ending.borrow()
    }

    pub async fn ended(&self) {
        let _ = self.ending.subscribe().wait_for(Option::is_some).await;
    }

    pub fn outcome(&self) -> anyhow::Result<()> {
        self.failure.lock().take().map_or(Ok(()), Err)
    }

    pub fn report(&self) -> Vec<PartReport> {
        let describe = |(part, entry): (&Part, &Entry)| {
            let stuck = entry.busy_since.filter(|since| now_ms() - since > STUCK_AFTER_MS).map(|since| {
                (
                    Problem::new(
                        Cause::NoAnswer,
                        format!("{part} has not answered for {} s", (now_ms() - since) / 1000),
                    ),
                    since,
                )
            });
            let failing = entry.failing.as_ref().map(|failing| (failing.problem.clone(), failing.since));
            let (problem, since) = entry.held.clone().or(failing).or(stuck).unzip();
            let state = match (entry.wait(), &problem) {
                (None, _) => State::Paused,
                (_, Some(_)) => State::Retrying,
                (_, None) => State::Running,
            };
            PartReport {
                part: part.clone(),
                unit: None,
                summary: problem.as_ref().map(Problem::summary),
                remedy: problem
                    .as_ref()
                    .map(|problem| problem.remedy(&self.label, part, false))
                    .filter(|remedy| !remedy.is_empty()),
                disowns_target: problem
                    .as_ref()
                    .is_some_and(|problem| matches!(problem.cause, Cause::LostReceipt | Cause::ForeignReceipt)),
                cause: problem.map(|problem| problem.detail),
                next_try: entry.failing.as_ref().and(entry.wait()).map(|wait| now_ms() + wait.as_millis() as i64),
                busy_since: entry.busy_since,
                state,
                since,
            }
        };
        self.parts.borrow().iter().map(describe).collect()
    }
}
