//! One filter or transform, and its error policy. An event never gets past a call that failed.

use std::sync::Arc;

use anyhow::Result;

use super::problem::{Cause, Failed, Part, PartKind, Problem};
use super::spec::{OnError, StageSpec};
use super::supervisor::Supervisor;
use crate::backoff::backoff;
use crate::event::{Batch, Notice, Traced, Value, repair};
use crate::plugin::{Fault, FaultKind, Instance, NO_STATE, Plugin, Role, SharedState, Verdict};

/// Where a failure would end the host. One that pauses tries for ever.
const TRANSIENT_TRIES: u32 = 10;

#[derive(Clone)]
pub enum Mode {
    Supervised(Arc<Supervisor>),
    /// As in a host, with nobody to report to.
    Alone,
    /// With no side effects, and stopping at any failure.
    Trial,
}

pub struct Stage {
    pub spec: StageSpec,
    pub plugin: Plugin,
    pub state: SharedState,
    /// None after a trap, until the next call.
    pub instance: Option<Instance>,
    /// The rest of its `instances`, where they have been needed.
    pub spares: Vec<Instance>,
    mode: Mode,
    part: Part,
}

/// An event that was set aside, and why.
pub struct Rejected {
    pub plugin: String,
    /// The one sink that the plugin is for.
    pub sink: Option<String>,
    pub event: Batch,
    pub error: String,
}

/// Marks a trial that failed for want of something that trials are not given.
#[derive(Debug)]
pub struct Withheld;

impl std::fmt::Display for Withheld {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a trial sends no requests and writes no files")
    }
}

impl Stage {
    pub fn new(spec: StageSpec, plugin: Plugin, state: SharedState, mode: Mode) -> Self {
        Stage {
            part: PartKind::Plugin.named(&plugin.name),
            spec,
            plugin,
            state,
            instance: None,
            spares: Vec::new(),
            mode,
        }
    }

    /// A stage for another thread, with one of this one's instances if any is left.
    pub fn twin(&mut self) -> Stage {
        let twin = Stage::new(self.spec.clone(), self.plugin.clone(), self.state.clone(), self.mode.clone());
        Stage { instance: self.spares.pop().or_else(|| self.instance.take()), ..twin }
    }

    /// One call, whose failure is left for `run` to meet again.
    pub async fn try_once(&mut self, batch: &Batch) -> Option<Vec<Batch>> {
        let traced = self.call(batch).await.ok()?;
        Some(repair(batch, traced).into_iter().map(|traced| traced.batch).collect())
    }

    async fn instantiate(&mut self) -> Result<Instance, Fault> {
        match self.instance.take().or_else(|| self.spares.pop()) {
            Some(instance) => Ok(instance),
            None => Instance::start(&self.plugin, self.state.clone(), matches!(self.mode, Mode::Trial))
                .await
                .map_err(|fault| Fault { kind: FaultKind::Fatal, ..fault }),
        }
    }

    pub async fn start(&mut self) -> Result<(), Fault> {
        self.instantiate().await.map(|instance| self.instance = Some(instance))
    }

    /// Under `dead-letter`, halves the batch until the failing event stands alone.
    pub async fn run(&mut self, batch: Batch, outputs: &mut Vec<Batch>, rejected: &mut Vec<Rejected>) -> Result<()> {
        let (mut work, mut may_retry_trap) = (vec![batch], !matches!(self.mode, Mode::Trial));
        while let Some(batch) = work.pop() {
            let fault = match self.persist(&batch, std::mem::take(&mut may_retry_trap)).await {
                Ok(traced) => {
                    outputs.extend(repair(&batch, traced).into_iter().map(|traced| traced.batch));
                    continue;
                }
                Err(fault) => fault,
            };
            let about_a_row = matches!(fault.kind, FaultKind::Rejected | FaultKind::Trapped | FaultKind::TimedOut)
                && !batch.is_empty()
                && !fault.message.contains(NO_STATE);
            if !about_a_row || self.spec.on_error == OnError::Stop || fault.withheld {
                return Err(self.explain(&batch, &fault, about_a_row));
            }
            let suspect = batch.event_at(fault.row.filter(|&row| row < batch.len()).unwrap_or(batch.len() / 2));
            if suspect.len() == batch.len() {
                let (plugin, sink) = (self.plugin.name.clone(), self.spec.sink.clone());
                rejected.push(Rejected { plugin, sink, event: batch, error: fault.message });
                continue;
            }
            let parts = [suspect.end..batch.len(), suspect.clone(), 0..suspect.start];
            work.extend(parts.into_iter().filter(|rows| !rows.is_empty()).map(|rows| batch.select(rows)));
        }
        Ok(())
    }

    fn explain(&self, batch: &Batch, fault: &Fault, about_a_row: bool) -> anyhow::Error {
        let place = match (fault.row.filter(|&row| row < batch.len()), batch.origins.first()) {
            (Some(row), _) if !batch.table.key.is_empty() => {
                format!(" ({}, commit {})", batch.describe_key(row), batch.origins[row].commit)
            }
            (_, Some(first)) => format!(" (from commit {})", first.commit),
            (_, None) => String::new(),
        };
        let unscoped = !about_a_row && self.spec.tables.is_none() && fault.message.contains("has no column");
        let hint = if unscoped { "\nTo keep a plugin to some tables, give it `tables`" } else { "" };
        let cause = if about_a_row { Cause::PluginFailedOnRow } else { Cause::PluginFailed };
        let detail = format!("{} failed on {}{place}: {fault}{hint}", self.part, batch.source.name);
        let error = anyhow::Error::new(Failed(self.part.clone(), Problem::new(cause, detail)));
        if fault.withheld { error.context(Withheld) } else { error }
    }

    /// Tries again where that may help: after a transient failure, and once in a new instance after a trap.
    async fn persist(&mut self, batch: &Batch, mut may_retry_trap: bool) -> Result<Vec<Traced>, Fault> {
        let supervisor = if let Mode::Supervised(supervisor) = &self.mode { Some(supervisor.clone()) } else { None };
        let mut tries = 0;
        loop {
            let busy = supervisor.as_ref().map(|supervisor| supervisor.busy(&self.part));
            let outcome = self.call(batch).await;
            drop(busy);
            tries += 1;
            let fault = match outcome {
                Err(fault) if fault.kind == FaultKind::Trapped && std::mem::take(&mut may_retry_trap) => continue,
                Err(fault) if fault.kind == FaultKind::Transient && !fault.withheld => fault,
                settled => {
                    supervisor.iter().for_each(|supervisor| supervisor.working(&self.part));
                    return settled;
                }
            };
            match &supervisor {
                Some(supervisor) if tries < TRANSIENT_TRIES || !supervisor.exits() => {
                    let problem = Problem::new(Cause::Unavailable, format!("{} failed: {fault}", self.part));
                    supervisor.failed(&self.part, Problem { retry_after: fault.retry_after, ..problem });
                    supervisor.turn(&self.part).await;
                }
                None if tries < TRANSIENT_TRIES && matches!(self.mode, Mode::Alone) => {
                    tokio::time::sleep(fault.retry_after.unwrap_or_else(|| backoff(tries))).await
                }
                _ => return Err(fault),
            }
        }
    }

    /// The instance is held outside the stage, so that a call which is dropped half way takes it along.
    async fn call(&mut self, batch: &Batch) -> Result<Vec<Traced>, Fault> {
        if self.spec.may_get_partial_rows {
            require_whole_rows(batch)?;
        }
        let mut instance = self.instantiate().await?;
        let outcome = match (self.plugin.module.role, batch.notice) {
            (Role::Transform, _) => instance.apply(batch).await,
            (_, None) => instance.judge(batch).await.map(|verdicts| vec![filter(batch, &verdicts)]),
            // Showing a filter the shape finds a misspelt column before the first row does.
            (_, Some(Notice::Schema)) => {
                instance.judge(&Batch { notice: None, ..batch.clone() }).await.map(|_| vec![filter(batch, &[])])
            }
            (_, Some(_)) => Ok(vec![filter(batch, &[])]),
        };
        if !outcome.as_ref().is_err_and(|fault| matches!(fault.kind, FaultKind::Trapped | FaultKind::TimedOut)) {
            self.instance = Some(instance);
        }
        outcome
    }
}

/// A filter would turn such an update into an insert, and what is computed from the value would stay as it was.
fn require_whole_rows(batch: &Batch) -> Result<(), Fault> {
    for (at, column) in batch.table.columns.iter().enumerate().filter(|(at, _)| !batch.columns[*at].states.is_empty()) {
        let is_lacking = |&row: &usize| !batch.kinds[row].removes() && batch.value(row, at) == Value::Unavailable;
        if let Some(row) = (0..batch.len()).find(is_lacking) {
            let message = format!(
                "the update doesn't hold its new row's {}, and plugins need whole rows. Have the source log it \
                 (in PostgreSQL, with REPLICA IDENTITY FULL), or leave the table out of the plugin's `tables`",
                column.name
            );
            return Err(Fault { row: Some(row), ..Fault::new(FaultKind::Rejected, message) });
        }
    }
    Ok(())
}

fn filter(batch: &Batch, verdicts: &[Verdict]) -> Traced {
    let mut traced = Traced::new(batch.clone());
    if verdicts.iter().all(|&verdict| verdict == Verdict::Keep) {
        return traced;
    }
    if verdicts.contains(&Verdict::Unknown) {
        traced.batch.delete_by_key(|row| verdicts[row] == Verdict::Unknown);
    }
    traced.select((0..batch.len()).filter(|&row| verdicts[row] != Verdict::Drop))
}
