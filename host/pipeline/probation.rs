//! `--auto-rollback`: a new version that fails on probation is replaced by the one before it.

use std::sync::{Arc, Weak};

use tokio::sync::mpsc;

use super::candidate::Instruction;
use super::host::Host;
use super::now_ms;
use super::problem::{Cause, Part, PartKind, Problem};
use super::versions::LoadedPipeline;
use crate::store::Probation;

#[derive(Clone, PartialEq)]
pub struct OnProbation {
    /// For a deserializer, its sink.
    pub part: Part,
    plugin: String,
    terms: Probation,
}

pub type Failure = (OnProbation, Problem);
pub type Failures = mpsc::UnboundedSender<(Arc<Host>, Failure)>;

impl OnProbation {
    /// The newest first, since a sink and its deserializer share a part.
    pub fn all(pipeline: &LoadedPipeline) -> Vec<Self> {
        let stages =
            pipeline.spec.stages.iter().map(|stage| (PartKind::Plugin.named(&stage.plugin.name), &stage.plugin));
        let sinks = pipeline.spec.sinks.iter().flat_map(|sink| {
            sink.deserializer.iter().chain([&sink.plugin]).map(|spec| (PartKind::Sink.named(&sink.plugin.name), spec))
        });
        let found = stages.chain(sinks).filter_map(|(part, spec)| {
            Some(OnProbation {
                part,
                plugin: spec.name.clone(),
                terms: pipeline.plugins[&spec.name].version.probation?,
            })
        });
        let mut all: Vec<_> = found.collect();
        all.sort_by_key(|one| -one.terms.until);
        all
    }

    pub fn covers(&self, part: &Part, cause: Cause) -> bool {
        use Cause::*;
        let is_its_fault =
            matches!(cause, PluginFailedOnRow | PluginFailed | RowRejected | SinkFailed | TooManyDeadLetters);
        self.part == *part && is_its_fault && now_ms() < self.terms.until
    }
}

/// Runs for as long as the host does. Each failure has left its part paused.
pub async fn attend(host: Weak<Host>, mut failures: mpsc::UnboundedReceiver<Failure>) {
    while let Some(failure) = failures.recv().await
        && let Some(host) = host.upgrade()
    {
        let outcome = host.change(rollback(&failure)).await;
        conclude(&host, failure, outcome.map(drop));
    }
}

/// For a unit, whose versions are not its own to change.
pub async fn pass_on(host: Weak<Host>, mut failures: mpsc::UnboundedReceiver<Failure>, others: Failures) {
    while let Some(failure) = failures.recv().await
        && let Some(host) = host.upgrade()
    {
        let _ = others.send((host, failure));
    }
}

pub fn rollback((failed, _): &Failure) -> Instruction {
    Instruction::Rollback { name: failed.plugin.clone(), with_state: failed.terms.with_state, ends: Some(failed.terms) }
}

/// `outcome` is that of the rollback.
pub fn conclude(host: &Host, (failed, problem): Failure, outcome: anyhow::Result<()>) {
    let name = &failed.plugin;
    match outcome {
        Ok(()) => tracing::warn!("{name} failed within its --auto-rollback time, and was rolled back"),
        // The operator was quicker.
        Err(_) if !OnProbation::all(&host.pipeline()).contains(&failed) => {}
        Err(error) => {
            tracing::error!("{name} could not be rolled back: {error:#}");
            host.supervisor().end_probation(&failed, problem);
        }
    }
}
