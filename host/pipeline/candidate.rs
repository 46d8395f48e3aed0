//! Prepares a change of plugins or of the pipeline file, away from the data path and with no side effects.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use serde::{Deserialize, Serialize};

use super::chain::Chain;
use super::ledger::{Ledger, Step, StepKind};
use super::plan::{Past, Planned, ask_targets, plan};
use super::samples::Samples;
use super::sink::{SinkPlugins, render};
use super::source_state;
use super::spec::{Invalid, OnError, OnFailure, OnStale, Pipeline, SinkSpec, StageSpec, Start};
use super::stage::{Mode, Stage, Withheld};
use super::versions::{History, LoadedPipeline};
use crate::event::{Batch, Entry, Place, suggestion};
use crate::plugin::{Code, Plugin, SharedState};
use crate::source::{State, Survey};
use crate::store::{Probation, Store, UNITS};

/// For a sink that is new or changed, which must answer, and for any other, which only informs the plan.
pub const PATIENCE: Duration = Duration::from_secs(20);
const BRIEF_PATIENCE: Duration = Duration::from_secs(2);

pub enum Instruction {
    Reload {
        pipeline: Box<Pipeline>,
        discard: Vec<String>,
    },
    Swap {
        name: String,
        code: Code,
        config: Option<String>,
        auto_rollback: Option<AutoRollback>,
    },
    /// `ends` is the probation that the running version has failed.
    Rollback {
        name: String,
        with_state: bool,
        ends: Option<Probation>,
    },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct AutoRollback {
    pub within: Duration,
    pub with_state: bool,
}

/// A pipeline that is compiled, and not yet in use.
pub struct Candidate {
    pub pipeline: LoadedPipeline,
    pub history: History,
    /// What it is to replace, where that is running.
    old: Option<Arc<LoadedPipeline>>,
    /// A plugin that is to have other state than the running one's.
    pub restored: Option<(String, SharedState)>,
}

fn unmetered(plugin: &Plugin) -> Plugin {
    Plugin { meter: Arc::default(), ..plugin.clone() }
}

impl Candidate {
    pub fn load(store: &Store, pipeline: Pipeline, old: Option<Arc<LoadedPipeline>>) -> Result<Self> {
        if pipeline.unit.is_some() {
            let whole = Store::read_or_empty(pipeline.whole_state())?;
            let whole = History::read(&whole, &pipeline)?.load(pipeline.clone())?;
            return Candidate::following(store, &whole, pipeline, old);
        }
        if !pipeline.has_units() && store.fact::<serde::de::IgnoredAny>(UNITS)?.is_some() {
            bail!(Invalid(format!(
                "{} holds the state of many databases. Write database-name as a list, even of one",
                pipeline.state.0.display()
            )));
        }
        let mut history = History::read(store, &pipeline)?;
        Ok(Candidate::new(history.load(pipeline)?, history, old))
    }

    /// For a unit, with the plugins that the whole pipeline has.
    pub fn following(
        store: &Store,
        whole: &LoadedPipeline,
        pipeline: Pipeline,
        old: Option<Arc<LoadedPipeline>>,
    ) -> Result<Self> {
        let mut history = History::read(store, &pipeline)?;
        let mut candidate = Candidate::new(history.follow(whole, pipeline)?, history, old);
        if let Some(name) = candidate.history.restored_plugin() {
            candidate.restored = Some((name.clone(), SharedState::new(store.found_state(name)?)));
        }
        Ok(candidate)
    }

    fn new(mut pipeline: LoadedPipeline, history: History, old: Option<Arc<LoadedPipeline>>) -> Self {
        for (name, loaded) in &mut pipeline.plugins {
            old.iter()
                .filter_map(|old| old.plugins.get(name))
                .for_each(|old| loaded.plugin.meter = old.plugin.meter.clone());
        }
        Candidate { pipeline, history, old, restored: None }
    }

    /// The running pipeline as it is, whatever has become of its files.
    pub fn unchanged(store: &Store, old: Arc<LoadedPipeline>) -> Result<Self> {
        Ok(Candidate {
            history: History::read(store, &old.spec)?,
            pipeline: (*old).clone(),
            old: Some(old),
            restored: None,
        })
    }

    pub fn in_place_of(self, old: Arc<LoadedPipeline>) -> Self {
        Candidate { old: Some(old), ..self }
    }

    /// Applies a swap or a rollback.
    pub fn replace(&mut self, store: &Store, instruction: &Instruction) -> Result<()> {
        let (Instruction::Swap { name, .. } | Instruction::Rollback { name, .. }) = instruction else { return Ok(()) };
        let LoadedPipeline { spec: pipeline, plugins } = &mut self.pipeline;
        let found = pipeline.plugins().find(|(spec, _)| spec.name == *name);
        let (spec, roles) = found
            .ok_or_else(|| anyhow!("the pipeline has no plugin called {name}.{}", suggestion(name, plugins.keys())))?;
        let mut new = match instruction {
            Instruction::Swap { auto_rollback: Some(AutoRollback { with_state: true, .. }), .. }
            | Instruction::Rollback { with_state: true, .. }
                if roles != StageSpec::ROLES =>
            {
                bail!("{name} is a {}, which has no state. Leave out --with-state", roles[0])
            }
            Instruction::Swap { code, config, auto_rollback, .. } => {
                self.history.swap(pipeline, spec, roles, code, config.as_deref(), *auto_rollback)?
            }
            Instruction::Rollback { ends: Some(ends), .. } if plugins[name].version.probation != Some(*ends) => {
                bail!("{name} has been changed since it failed")
            }
            Instruction::Rollback { with_state, ends, .. } => {
                if *with_state {
                    self.restored = Some((name.clone(), SharedState::new(store.found_state(name)?)));
                }
                self.history.roll_back(pipeline, spec, roles, *with_state, ends.is_some())?
            }
            Instruction::Reload { .. } => return Ok(()),
        };
        new.plugin.meter = plugins[name].plugin.meter.clone();
        plugins.insert(name.clone(), new);
        Ok(())
    }

    pub fn changes_plugin(&self, name: &str) -> bool {
        let old = self.old.as_ref().and_then(|old| old.plugins.get(name));
        self.restored_state(name).is_some()
            || old.is_none_or(|old| !old.plugin.same_as(&self.pipeline.plugins[name].plugin))
    }

    fn restored_state(&self, name: &str) -> Option<&SharedState> {
        self.restored.as_ref().filter(|(plugin, _)| plugin == name).map(|(_, state)| state)
    }

    /// Whether the sink needs a new runner.
    pub fn changes_sink(&self, sink: &SinkSpec) -> bool {
        let settings = |sink: &SinkSpec| {
            (
                sink.tables.clone(),
                sink.on_error,
                sink.has_plugins,
                sink.inspect_interval,
                sink.deserializer.as_ref().map(|spec| spec.name.clone()),
            )
        };
        let written = |pipeline: &LoadedPipeline| pipeline.plugins[&sink.plugin.name].version.config.clone();
        let old = self.old.as_ref().and_then(|old| Some((old, old.spec.sink(&sink.plugin.name)?)));
        sink.deserializer.iter().chain([&sink.plugin]).any(|spec| self.changes_plugin(&spec.name))
            || old.is_none_or(|(pipeline, old)| {
                settings(old) != settings(sink)
                    || written(pipeline) != written(&self.pipeline)
                    || pipeline.spec.variables != self.pipeline.spec.variables
            })
    }

    /// A new sink must say where it starts, and one that still has entries goes only when named.
    pub fn admit_sinks(
        &self,
        store: &Store,
        delivered: impl Fn(&str) -> Option<i64>,
        discard: &[String],
    ) -> Result<()> {
        let (known, sinks) = (store.sinks()?, &self.pipeline.spec.sinks);
        let has_sent = has_sent_rows(&source_state(store)?);
        let is_new = |sink: &&SinkSpec| known.iter().all(|(name, _)| *name != sink.plugin.name);
        if let Some(sink) = sinks.iter().filter(is_new).find(|sink| has_sent && sink.start.is_none()) {
            bail!(
                "the sink {} is new to this pipeline. Give it start = \"snapshot\" for all rows, or start = \"now\" for changes only",
                sink.plugin.name
            );
        }
        let is_partition = self.pipeline.spec.kafka.as_ref().is_some_and(|kafka| kafka.partition.is_some());
        if let Some(sink) = sinks.iter().filter(is_new).find(|sink| is_partition && sink.start == Some(Start::Snapshot))
        {
            bail!("a worker goes back for the new sink {} only when it is restarted", sink.plugin.name);
        }
        for (name, progress) in
            known.iter().filter(|(name, _)| self.pipeline.spec.sink(name).is_none() && !discard.contains(name))
        {
            let undelivered = store.entries_with_batches(delivered(name).unwrap_or(progress.delivered))?;
            if undelivered > 0 && has_sent {
                let word = crate::text::shell_word(name);
                bail!(
                    "the sink {name} was removed with {undelivered} outbox entries undelivered. Put it back, or confirm with --discard-sink {word}"
                );
            }
        }
        Ok(())
    }

    /// Runs the `init` of each sink and deserializer that is new or changed.
    pub async fn start_sinks(&self) -> Result<()> {
        super::worker::require_no_state(&self.pipeline)?;
        let plugin = |name: &String| unmetered(&self.pipeline.plugins[name].plugin);
        for sink in self.pipeline.spec.sinks.iter().filter(|sink| self.changes_sink(sink)) {
            let deserializer = sink.deserializer.as_ref().map(|spec| plugin(&spec.name));
            let consumer = self.pipeline.spec.is_embedded.then(|| tokio::sync::mpsc::channel(1).0);
            let started = SinkPlugins::new(plugin(&sink.plugin.name), deserializer, consumer).start().await;
            started.map_err(|fault| anyhow!(Invalid(fault.to_string())))?;
        }
        Ok(())
    }

    /// Runs the `init` of each filter and transform, with no side effects.
    pub async fn start_stages(&self, store: &Store) -> Result<()> {
        for mut stage in self.stages(store, &mut HashMap::new(), &Mode::Trial)? {
            let started = stage.start().await.or_else(|fault| if fault.withheld { Ok(()) } else { Err(fault) });
            started.with_context(|| Invalid(format!("the plugin {} did not start", stage.plugin.name)))?;
        }
        Ok(())
    }

    pub fn stages(&self, store: &Store, states: &mut HashMap<String, SharedState>, mode: &Mode) -> Result<Vec<Stage>> {
        let mut stage = |spec: &StageSpec| {
            let (name, mut spec) = (&spec.plugin.name, spec.clone());
            if !states.contains_key(name) {
                states.insert(name.clone(), SharedState::new(store.plugin_state(name)?));
            }
            let mut plugin = self.pipeline.plugins[name].plugin.clone();
            if matches!(mode, Mode::Trial) {
                plugin = unmetered(&plugin);
                // The samples got past the old version, so a new one that sets any aside is worth refusing.
                spec.on_error =
                    if self.old.is_some() && self.changes_plugin(name) { OnError::Stop } else { spec.on_error };
            }
            Ok(Stage::new(spec, plugin, self.restored_state(name).unwrap_or(&states[name]).clone(), mode.clone()))
        };
        self.pipeline.spec.stages.iter().map(&mut stage).collect()
    }

    /// Plans it, and tries it on recent rows. `survey` takes the place of the samples' tables.
    pub async fn try_out(
        &self,
        store: &Store,
        states: &mut HashMap<String, SharedState>,
        mut samples: Samples,
        survey: Option<Survey>,
    ) -> Result<Planned> {
        let (mut ledger, mut source) = (Ledger::load(store)?, source_state(store)?);
        self.history.mark_stale(&mut ledger);
        let (mut steps, mut problems, knows_tables) =
            (Vec::new(), Vec::new(), survey.is_some() || !samples.schemas.is_empty());
        if let Some(survey) = survey {
            self.foresee(&survey, &mut ledger, &mut source, &mut steps, &mut problems);
            samples.announce(survey.schemas);
            samples.keep(&survey.rows);
        }
        let chain = Chain::new(self.stages(store, states, &Mode::Trial)?, None);
        let past = Past { store, ledger: ledger.clone(), source: &source, head: store.fact("head")?.unwrap_or(0) };
        let tried = async {
            let mut chain = chain.started().await?;
            if !knows_tables || !problems.is_empty() {
                return Ok(None);
            }
            let patience = |sink: &SinkSpec, reshaped: bool| {
                if self.changes_sink(sink) { Some(PATIENCE) } else { reshaped.then_some(BRIEF_PATIENCE) }
            };
            let mut planned =
                plan(&self.pipeline, &mut chain, &samples.schemas, past, patience).await.context("its trial failed")?;
            let rows = self.try_rows(&mut chain, &samples, &planned.schemas).await;
            planned.plan.steps.extend(note(rows, "its trial on recent rows was cut short")?);
            Ok(Some(planned))
        };
        let mut planned = match tried.await {
            Ok(Some(planned)) => planned,
            untried => {
                let why = untried.map(|_| Some("the source's tables are not known, so the trial saw no rows".into()));
                steps.extend(note(why, "it could not be tried")?);
                let (mut planned, sinks) = (Planned::blind(ledger), self.pipeline.spec.sinks.iter());
                let changed: Vec<_> =
                    sinks.filter(|sink| self.changes_sink(sink)).map(|sink| (sink, PATIENCE)).collect();
                ask_targets(&self.pipeline, store, &changed, &mut planned).await?;
                planned
            }
        };
        planned.plan.steps.extend(steps);
        planned.plan.problems.extend(problems);
        Ok(planned)
    }

    /// Enters what a start of the source would report.
    fn foresee(
        &self,
        survey: &Survey,
        ledger: &mut Ledger,
        source: &mut State,
        steps: &mut Vec<Step>,
        problems: &mut Vec<String>,
    ) {
        let spec = &self.pipeline.spec;
        problems.extend(survey.problems.iter().cloned());
        steps.extend(survey.effects.iter().map(|effect| Step::general(StepKind::Note, effect)));
        survey.drift.iter().for_each(|drift| ledger.drifted(&self.pipeline, drift));
        for (table, pause) in &survey.paused {
            ledger.paused(&table.to_string(), pause);
            let detail = format!("{}. {}", pause.cause, pause.remedy);
            match spec.on_failure == OnFailure::Exit && spec.on_stale != OnStale::Resync {
                true => problems.push(format!("{table}: {detail}")),
                false => steps.push(Step { table: Some(table.to_string()), ..Step::general(StepKind::Pause, detail) }),
            }
        }
        source.tables.retain(|id, table| table.paused().is_none() || survey.tables.contains_key(id));
        source.tables.extend(
            survey.tables.iter().filter(|(_, table)| table.paused().is_some()).map(|(id, table)| (*id, table.clone())),
        );
    }

    /// Returns what to say of a trial that saw no rows.
    async fn try_rows(&self, chain: &mut Chain, samples: &Samples, schemas: &[Batch]) -> Result<Option<String>> {
        let spec = &self.pipeline.spec;
        let deserializers = spec.sinks.iter().filter_map(|sink| Some((sink, &sink.deserializer.as_ref()?.name)));
        let changed: Vec<_> = spec
            .stages
            .iter()
            .map(|stage| &stage.plugin.name)
            .chain(deserializers.clone().map(|(_, name)| name))
            .filter(|name| self.changes_plugin(name))
            .collect();
        if changed.is_empty() {
            return Ok(None);
        }
        let mut tried = schemas.to_vec();
        for batch in &samples.recent {
            tried.extend(
                chain
                    .run(std::slice::from_ref(batch), &spec.sinks, &mut Vec::new())
                    .await
                    .context("its trial on recent rows failed")?,
            );
        }
        let mut untried = chain.given_no_rows();
        for (sink, name) in deserializers.filter(|(_, name)| changed.contains(name)) {
            let entry = Entry {
                batches: tried.iter().filter(|batch| sink.takes(batch)).cloned().collect(),
                ..Entry::default()
            };
            let (plugin, order) = (unmetered(&self.pipeline.plugins[name].plugin), Place::order(&entry.batches));
            let rendered = render(&mut None, &plugin, "trial", &entry, &order, true).await;
            rendered
                .map_err(|fault| if fault.withheld { anyhow!(fault).context(Withheld) } else { fault.into() })
                .context("its trial failed")?;
            untried.extend(order.is_empty().then(|| name.clone()));
        }
        untried.retain(|name| changed.contains(&name));
        Ok((!untried.is_empty())
            .then(|| format!("the trial of {} saw no rows, only the tables' shapes", untried.join(", "))))
    }
}

fn has_sent_rows(source: &State) -> bool {
    source.stream.is_some()
        && (source.tables.is_empty() || source.tables.values().any(|table| !table.has_sent_nothing()))
}

/// A trial that needed what trials are not given proves nothing either way, so it becomes a note.
fn note(trial: Result<Option<String>>, what: &str) -> Result<Option<Step>> {
    let note = trial
        .or_else(|error| if error.is::<Withheld>() { Ok(Some(format!("{what}: {Withheld}"))) } else { Err(error) })?;
    Ok(note.map(|note| Step::general(StepKind::Note, note)))
}
