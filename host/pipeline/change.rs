//! Applies a reload, a swap or a rollback: all of it, or none.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::candidate::{Candidate, Instruction, PATIENCE};
use super::host::{Host, Parts};
use super::inbox::{Install, Installed, Message};
use super::ledger::{Ledger, Step, StepKind};
use super::plan::{Plan, Planned};
use super::problem::PartKind;
use super::receipt;
use super::samples::Samples;
use super::sink::try_opening;
use super::source_state;
use super::spec::{Invalid, Pipeline};
use super::stage::Mode;
use super::versions::LoadedPipeline;
use crate::plugin::{Fault, FaultKind, Resume};
use crate::source::{self, Survey};
use crate::store::Store;

/// A full outbox or a server that is down holds the announcement back, and must not hold up the command.
const ANNOUNCEMENT_PATIENCE: Duration = Duration::from_secs(10);
pub const REFUSED: &str = "the change was refused, and the old version runs on";
const FIXED: &str =
    "changes to name, state-dir, admin, database-name and the JSON's options take effect at the next start";
pub const SWAP_IN_FORCE: &str =
    "no standby takes over while a swap is in force. Write it into the pipeline file on every host";

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub name: String,
    /// Module hashes; None for a plugin that was added or removed.
    pub from: Option<String>,
    pub to: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Swapped {
    pub changes: Vec<Change>,
    /// The last commit that the old filters and transforms handled. Empty for many units, which each have their own.
    pub after: String,
    pub pause_ms: f64,
    pub note: Option<String>,
    pub plan: Plan,
}

pub async fn survey(pipeline: &Pipeline, store: &Store) -> Result<Survey> {
    if let Some(options) = pipeline.kafka.clone() {
        return Ok(tokio::task::spawn_blocking(move || source::kafka::survey(&options)).await??.survey);
    }
    let (state, requests) = (source_state(store)?, store.requests()?);
    patiently(&pipeline.source, source::survey(&pipeline.source, &state, &requests)).await
}

pub async fn patiently<T>(source: &source::Options, question: impl Future<Output = Result<T>>) -> Result<T> {
    // Through a pool, each statement may first wait behind those of every other database.
    let patience = if source.pool.is_some() { PATIENCE * 15 } else { PATIENCE };
    tokio::time::timeout(patience, question)
        .await
        .with_context(|| format!("SQL Server did not answer in {patience:?}"))?
}

/// What a preview is to know of the source.
pub enum Tables {
    Ask,
    Known(Box<Survey>),
    Unknown,
}

/// What starting this pipeline, or reloading it, would do. It writes nothing, and needs no host.
pub async fn preview(pipeline: Pipeline, tables: Tables) -> Result<Plan> {
    let store = Store::read_or_empty(&pipeline.state)?;
    let survey = match tables {
        Tables::Ask => Some(survey(&pipeline, &store).await?),
        Tables::Known(survey) => Some(*survey),
        Tables::Unknown => None,
    };
    let candidate = Candidate::load(&store, pipeline, None)?;
    candidate.start_sinks().await?;
    let tried = candidate.try_out(&store, &mut HashMap::new(), Samples::default(), survey).await;
    let mut planned = tried.or_else(|error| {
        let mut refused = Planned::blind(Ledger::load(&store)?);
        refused.plan.problems.push(format!("{error:#}").replacen("its trial failed: ", "", 1));
        anyhow::Ok(refused)
    })?;
    planned.plan.problems.extend(candidate.admit_sinks(&store, |_| None, &[]).err().map(|error| error.to_string()));
    planned
        .plan
        .problems
        .extend(planned.unanswered.iter().map(|(sink, fault)| unanswered(&candidate.pipeline, sink, fault)));
    let mut plan = planned.finish();
    plan.steps.retain(|step| !step.detail.starts_with("the trial of"));
    Ok(plan)
}

/// A swap or a rollback with no host running. It takes effect at the next start.
pub async fn change_stopped(pipeline: Pipeline, store: &Store, instruction: Instruction) -> Result<Swapped> {
    let surveyed = if pipeline.has_units() { None } else { survey(&pipeline, store).await.ok() };
    let surveyed = surveyed.filter(|survey| survey.problems.is_empty() && survey.paused.is_empty());
    let stored = Candidate::load(store, pipeline, None)?;
    let old = Arc::new(stored.pipeline.clone());
    let mut candidate = stored.in_place_of(old.clone());
    candidate.replace(store, &instruction)?;
    candidate.start_sinks().await?;
    let planned = candidate.try_out(store, &mut HashMap::new(), Samples::default(), surveyed).await?;
    planned.plan.refusal()?;
    let after = planned.ledger.position.clone();
    let mut ledger = Ledger::load(store)?;
    candidate.history.mark_stale(&mut ledger);
    ledger.save(store)?;
    let unused = candidate.history.store(store, &old.spec.state, &after)?;
    store.commit()?;
    unused.iter().for_each(|file| _ = std::fs::remove_file(file));
    let note = Some("it takes effect at the next `lsnpipe run`".into());
    Ok(Swapped { changes: changes(&old, &candidate.pipeline), pause_ms: 0.0, plan: planned.finish(), after, note })
}

fn unanswered(pipeline: &LoadedPipeline, sink: &str, fault: &Fault) -> String {
    let grants = &pipeline.plugins[sink].plugin.grants;
    let key = grants.sql.as_ref().map(|_| "allow.sql").or(grants.kafka.as_ref().map(|_| "allow.kafka"));
    format!("the sink {sink} could not connect: {fault}{}", key.map(|key| format!(". Check {key}")).unwrap_or_default())
}

pub fn changes(old: &LoadedPipeline, new: &LoadedPipeline) -> Vec<Change> {
    let names = new.plugins.keys().chain(old.plugins.keys().filter(|name| !new.plugins.contains_key(*name)));
    let change = |name: &String| {
        let [from, to] = [old, new].map(|pipeline| pipeline.plugins.get(name).map(|loaded| &loaded.plugin));
        let [from_hash, to_hash] = [from, to].map(|plugin| plugin.map(|plugin| plugin.module.hash.clone()));
        from.zip(to).is_none_or(|(from, to)| !from.same_as(to)).then(|| Change {
            name: name.clone(),
            from: from_hash,
            to: to_hash,
        })
    };
    names.filter_map(change).collect()
}

/// The new file, with the settings that only a restart can change as they were. Says whether any differed.
pub fn keep_fixed(new: &mut Pipeline, old: &Pipeline, has_read: bool) -> Result<bool> {
    if new.has_units() != old.has_units() {
        bail!(Invalid("a pipeline can't change between one database and many. Start another for those".into()));
    }
    let moves = has_read && new.source.server.database != old.source.server.database;
    if moves {
        (new.source, new.source_digest, new.rebuild) = (old.source.clone(), old.source_digest, old.rebuild.clone());
    }
    let sizes = |pipeline: &Pipeline| {
        (pipeline.source.pool.as_ref().map(|pool| pool.size()), pipeline.pools.as_ref().map(|pools| pools.sizes()))
    };
    let resized = sizes(new) != sizes(old);
    (new.source.pool, new.pools) = (old.source.pool.clone(), old.pools.clone());
    let fixed = |pipeline: &Pipeline| {
        (
            pipeline.name.clone(),
            pipeline.state.clone(),
            pipeline.admin_listen,
            pipeline.control_listen,
            pipeline.json.clone(),
        )
    };
    let differed = fixed(new) != fixed(old);
    (new.name, new.state, new.admin_listen, new.control_listen, new.json) = fixed(old);
    Ok(differed || moves || resized)
}

impl Host {
    /// Returns once the change has taken effect, or with why it was refused.
    pub async fn change(self: &Arc<Self>, instruction: Instruction) -> Result<Swapped> {
        let (host, runtime) = (self.clone(), tokio::runtime::Handle::current());
        let outcome = tokio::task::spawn_blocking(move || runtime.block_on(host.change_here(instruction))).await?;
        outcome.context(REFUSED)
    }

    async fn change_here(&self, instruction: Instruction) -> Result<Swapped> {
        let mut parts = self.parts.lock().await;
        let (store, old, mut note) = (self.reader()?, self.pipeline(), None::<String>);
        let mut candidate = match &instruction {
            Instruction::Reload { pipeline, discard } => {
                let mut pipeline = (**pipeline).clone();
                note =
                    keep_fixed(&mut pipeline, &old.spec, source_state(&store)?.stream.is_some())?.then(|| FIXED.into());
                let candidate = Candidate::load(&store, pipeline, Some(old.clone()))?;
                self.admit_sinks(&candidate, &store, discard)?;
                candidate
            }
            _ => Candidate::unchanged(&store, old.clone())?,
        };
        candidate.replace(&store, &instruction)?;
        let plan = self.prepare(&candidate, &store, &mut parts).await?;
        let changes = changes(&old, &candidate.pipeline);
        if self.lease().is_some() && !candidate.pipeline.swaps().is_empty() {
            note = Some(note.map_or(SWAP_IN_FORCE.into(), |other| format!("{other}\n{SWAP_IN_FORCE}")));
        }
        let Installed { after, pause, unannounced, retired } = self.apply(candidate, &store, &mut parts).await?;
        drop(retired);
        changes.iter().for_each(|change| tracing::info!("{change} after commit {after}"));
        self.go_on(matches!(instruction, Instruction::Reload { .. }), unannounced.filter(|_| plan.makes_stale())).await;
        Ok(Swapped { pause_ms: pause.as_secs_f64() * 1000.0, changes, after, note, plan })
    }

    /// For a unit, whose set keeps any other change away until it has applied this or dropped it.
    pub(super) async fn prepare_following(
        &self,
        whole: &LoadedPipeline,
        pipeline: Pipeline,
        discard: &[String],
    ) -> Result<(Candidate, Plan)> {
        let store = self.reader()?;
        let candidate = Candidate::following(&store, whole, pipeline, Some(self.pipeline()))?;
        self.admit_sinks(&candidate, &store, discard)?;
        let plan = self.prepare(&candidate, &store, &mut *self.parts.lock().await).await?;
        Ok((candidate, plan))
    }

    /// Returns how long the data was held up.
    pub(super) async fn apply_following(
        &self,
        candidate: Candidate,
        is_reload: bool,
        makes_stale: bool,
    ) -> Result<Duration> {
        let installed = self.apply(candidate, &self.reader()?, &mut *self.parts.lock().await).await?;
        self.go_on(is_reload, installed.unannounced.filter(|_| makes_stale)).await;
        Ok(installed.pause)
    }

    fn admit_sinks(&self, candidate: &Candidate, store: &Store, discard: &[String]) -> Result<()> {
        candidate.admit_sinks(store, |sink| self.outbox().sinks().get(sink).map(|progress| progress.delivered), discard)
    }

    async fn go_on(&self, is_reload: bool, unannounced: Option<i64>) {
        // A reload is also how an operator says that something outside the file has been mended.
        self.supervisor().resume(|part, _| is_reload || part.kind != PartKind::Sink);
        // The ledger follows that announcement, and the next command may be `resync --stale`.
        if let Some(head) = unannounced {
            let mut ready = self.outbox().watch();
            let _ = tokio::time::timeout(ANNOUNCEMENT_PATIENCE, ready.wait_for(|&ready| ready > head)).await;
        }
    }

    async fn prepare(&self, candidate: &Candidate, store: &Store, parts: &mut Parts) -> Result<Plan> {
        let (new, old) = (&candidate.pipeline.spec, self.pipeline());
        candidate.start_sinks().await?;
        // A worker has looked at its topics once, for all its partitions.
        let surveyed = match new.source_digest == old.spec.source_digest || new.kafka.is_some() {
            true => None,
            // A server that is down anyway is no reason to refuse.
            false => survey(new, store).await.map(Some).or_else(|error| {
                if self.supervisor().is_failing(&old.spec.database()) { Ok(None) } else { Err(error) }
            })?,
        };
        let samples = self.samples.lock().clone();
        let mut planned = candidate.try_out(store, &mut parts.states, samples, surveyed).await?;
        planned.plan.refusal()?;
        for (name, fault) in std::mem::take(&mut planned.unanswered) {
            let is_down_anyway =
                fault.kind == FaultKind::Transient && self.supervisor().is_failing(&PartKind::Sink.named(&name));
            if new.sink(&name).is_some_and(|sink| candidate.changes_sink(sink)) && !is_down_anyway {
                bail!(unanswered(&candidate.pipeline, &name, &fault));
            }
            planned.plan.steps.push(Step {
                sink: Some(name),
                ..Step::general(StepKind::Note, format!("its target could not be asked: {fault}"))
            });
        }
        Ok(planned.finish())
    }

    /// Also starts a host's first pipeline.
    pub(super) async fn apply(&self, candidate: Candidate, store: &Store, parts: &mut Parts) -> Result<Installed> {
        let mut stages = candidate.stages(store, &mut parts.states, &Mode::Supervised(self.supervisor().clone()))?;
        for stage in stages.iter_mut().filter(|stage| candidate.changes_plugin(&stage.plugin.name)) {
            stage.start().await.with_context(|| Invalid(format!("the plugin {} did not start", stage.plugin.name)))?;
        }
        let changed = candidate.pipeline.spec.sinks.iter().filter(|sink| candidate.changes_sink(sink));
        let changed: Vec<_> = changed.map(|sink| sink.plugin.name.clone()).collect();
        let (pipeline, is_start) = (Arc::new(candidate.pipeline), parts.has_no_sinks());
        parts.retire(|name| changed.iter().any(|changed| changed == name) || pipeline.spec.sink(name).is_none()).await;
        // A unit's set speaks for it.
        let lease = self.lease().filter(|_| pipeline.spec.unit.is_none());
        let install = Install { pipeline: pipeline.clone(), stages, history: candidate.history };
        let installed = async {
            for name in changed.iter().filter(|_| !is_start) {
                self.prove(&pipeline, name, store).await?;
            }
            if let Some(lease) = lease {
                lease.expect(pipeline.swaps()).await?;
            }
            self.inbox().ask(|reply| Message::Install(install.into(), reply)).await
        };
        let installed = installed.await.inspect(|_| self.publish(pipeline));
        parts.states.extend(candidate.restored.filter(|_| installed.is_ok()));
        if installed.is_ok() || !is_start {
            self.start_sinks(parts)?;
        }
        if let Some(lease) = lease {
            let running = self.pipeline();
            lease.follow(&running.spec, running.swaps()).await;
        }
        installed
    }

    /// A sink that can't be inspected shows only by opening that it can take over.
    async fn prove(&self, pipeline: &LoadedPipeline, name: &str, store: &Store) -> Result<()> {
        let plugin = &pipeline.plugins[name].plugin;
        if plugin.module.inspects() {
            return Ok(());
        }
        let held = match try_opening(plugin.clone(), pipeline.spec.receipt_name(name), PATIENCE).await {
            Err(fault)
                if fault.kind == FaultKind::Transient && self.supervisor().is_failing(&PartKind::Sink.named(name)) =>
            {
                return Ok(());
            }
            Err(fault) => bail!("the sink {name} could not open: {fault}"),
            Ok(Resume::Untracked) => return Ok(()),
            Ok(Resume::Fresh) => None,
            Ok(Resume::After(receipt)) => Some(receipt),
        };
        receipt::judge(store, &self.outbox().progress(name), held.as_deref())?
            .problem(name)
            .map_or(Ok(()), |problem| bail!("{problem}"))
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.from, &self.to) {
            (Some(from), Some(to)) if from == to => write!(f, "{}: reconfigured ({to:.12})", self.name),
            (Some(from), Some(to)) => write!(f, "{}: swapped {from:.12} for {to:.12}", self.name),
            (None, to) => write!(f, "{}: added ({:.12})", self.name, to.as_deref().unwrap_or("")),
            (Some(from), None) => write!(f, "{}: removed ({from:.12})", self.name),
        }
    }
}
