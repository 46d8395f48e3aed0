//! The filters and transforms, in order: first the pipeline's, then each sink's own on a branch of their output.

mod instances;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};

use super::key_guard::KeyGuard;
use super::spec::{Invalid, OnError, SinkSpec, StageSpec, exclude, matches};
use super::stage::{Mode, Rejected, Stage, Withheld};
use crate::event::{Batch, Place, TableName, suggestion};
use crate::plugin::SharedState;
use crate::store::Store;

#[derive(Default)]
pub struct Chain {
    stages: Vec<Stage>,
    /// One for each branch, by its sink.
    guards: BTreeMap<Option<String>, KeyGuard>,
    spill_folder: Option<PathBuf>,
    /// Whether the pipeline has tables that are not announced here, so that no name can be called misspelt.
    pub sees_only_some: bool,
}

/// A table as it leaves the plugins, and those that it passed through.
#[derive(Clone)]
pub struct Announced {
    pub batch: Batch,
    pub passed: Vec<String>,
}

impl Chain {
    pub fn new(stages: Vec<Stage>, spill_folder: Option<PathBuf>) -> Self {
        Chain { stages, spill_folder, ..Chain::default() }
    }

    /// The plugins as written, with empty state that is never stored.
    pub fn detached(specs: &[StageSpec], mode: Mode) -> Result<Self> {
        let stage = |spec: &StageSpec| {
            Ok(Stage::new(spec.clone(), spec.plugin.load(StageSpec::ROLES)?, SharedState::default(), mode.clone()))
        };
        Ok(Chain::new(specs.iter().map(stage).collect::<Result<_>>()?, None))
    }

    /// Before it has started, gives each plugin this state in place of none.
    pub fn with_state(mut self, state: &SharedState) -> Self {
        self.stages.iter_mut().for_each(|stage| stage.state = state.clone());
        self
    }

    pub async fn started(mut self) -> Result<Self> {
        for stage in &mut self.stages {
            let outcome = stage.start().await.map_err(|fault| {
                if fault.withheld { anyhow::Error::new(fault).context(Withheld) } else { fault.into() }
            });
            outcome.with_context(|| Invalid(format!("the plugin {} did not start", stage.plugin.name)))?;
        }
        Ok(self)
    }

    /// Returns the old stages. A new one with no instance takes over that of an old one which is the same.
    pub fn replace(&mut self, stages: Vec<Stage>) -> Vec<Stage> {
        let mut retired = std::mem::replace(&mut self.stages, stages);
        for stage in self.stages.iter_mut().filter(|stage| stage.instance.is_none()) {
            let same = retired
                .iter_mut()
                .find(|old| old.plugin.name == stage.plugin.name && old.plugin.same_as(&stage.plugin));
            stage.instance = same.and_then(|old| old.instance.take());
        }
        retired
    }

    pub fn save_state(&self, store: &Store) -> Result<()> {
        for stage in &self.stages {
            for (key, value) in stage.state.take_changes() {
                store.set_plugin_state(&stage.plugin.name, &key, value.as_deref())?;
            }
        }
        Ok(())
    }

    /// Zero where no plugin has any state.
    pub fn state_digest(&self) -> u64 {
        self.stages.iter().map(|stage| stage.state.digest(&stage.plugin.name)).fold(0, u64::wrapping_add)
    }

    /// Frees its plugins' memory. Each starts again at its next call.
    pub fn rest(&mut self) {
        self.stages.iter_mut().for_each(|stage| (stage.instance, stage.spares) = (None, Vec::new()));
    }

    /// Makes it as a restarted host would find it.
    pub fn reset(&mut self, store: &Store) -> Result<()> {
        self.guards.clear();
        self.reload_state(store, |_| true)
    }

    /// These plugins start again, from the state that is stored.
    pub fn reload_state(&mut self, store: &Store, chosen: impl Fn(&str) -> bool) -> Result<()> {
        for stage in self.stages.iter_mut().filter(|stage| chosen(&stage.plugin.name)) {
            stage.state.restore(store.plugin_state(&stage.plugin.name)?);
            (stage.instance, stage.spares) = (None, Vec::new());
        }
        Ok(())
    }

    /// The plugins that have been given only empty batches.
    pub fn given_no_rows(&self) -> Vec<String> {
        self.stages
            .iter()
            .filter(|stage| stage.plugin.meter.lock().rows == 0)
            .map(|stage| stage.plugin.name.clone())
            .collect()
    }

    pub fn end_transaction(&mut self) {
        self.guards.values_mut().for_each(KeyGuard::end_transaction);
    }

    /// Whether it holds something that a restart inside this transaction would lose.
    pub fn is_guarding(&self) -> bool {
        self.guards.values().any(KeyGuard::is_watching)
    }

    /// What the branches are to be given, by sink. `common` is left for the sinks that have none.
    fn fork<T: Clone>(
        &self,
        common: &mut Vec<T>,
        sinks: &[SinkSpec],
        batch_of: fn(&mut T) -> &mut Batch,
    ) -> Vec<(Option<String>, Vec<T>)> {
        let mut branches = Vec::new();
        for sink in sinks.iter().filter(|sink| sink.has_plugins) {
            let mut own = Vec::new();
            for item in common.iter_mut() {
                if sink.wants(batch_of(item)) {
                    own.push(item.clone());
                }
                exclude(batch_of(item), &sink.plugin.name, sinks);
            }
            own.iter_mut().for_each(|item| batch_of(item).audience = Some(vec![sink.plugin.name.clone()]));
            branches.push((Some(sink.plugin.name.clone()), own));
        }
        if !branches.is_empty() {
            // What a sink's own plugins hide must not reach the outbox on its account.
            common.retain_mut(|item| sinks.iter().any(|sink| sink.wants(batch_of(item))));
        }
        branches
    }

    pub async fn run(
        &mut self,
        window: &[Batch],
        sinks: &[SinkSpec],
        rejected: &mut Vec<Rejected>,
    ) -> Result<Vec<Batch>> {
        let mut common = self.run_branch(&None, window.to_vec(), rejected).await?;
        let (branches, mut outputs) = (self.fork(&mut common, sinks, |batch| batch), Vec::new());
        self.guard(None, window, common, &mut outputs)?;
        for (sink, inputs) in branches {
            let own = self.run_branch(&sink, inputs, rejected).await?;
            self.guard(sink, window, own, &mut outputs)?;
        }
        Ok(outputs)
    }

    fn guard(
        &mut self,
        sink: Option<String>,
        window: &[Batch],
        batches: Vec<Batch>,
        outputs: &mut Vec<Batch>,
    ) -> Result<()> {
        let guard = self
            .guards
            .entry(sink)
            .or_insert_with(|| self.spill_folder.clone().map(KeyGuard::spilling_to).unwrap_or_default());
        batches.into_iter().try_for_each(|batch| guard.apply(window, batch).map(|batch| outputs.push(batch)))
    }

    async fn run_branch(
        &mut self,
        sink: &Option<String>,
        mut batches: Vec<Batch>,
        rejected: &mut Vec<Rejected>,
    ) -> Result<Vec<Batch>> {
        for stage in self.stages.iter_mut().filter(|stage| stage.spec.sink == *sink) {
            let (mut inputs, mut passed): (Vec<_>, Vec<_>) =
                batches.into_iter().partition(|batch| stage.spec.applies_to(batch));
            if stage.spec.ordered && inputs.iter().any(|batch| !batch.is_empty()) {
                let cut =
                    |run: &[Place]| inputs[run[0].batch as usize].select(run.iter().map(|place| place.row as usize));
                inputs = Place::order(&inputs).chunk_by(|a, b| a.batch == b.batch).map(cut).collect();
            }
            let (mut outputs, given) = (Vec::new(), inputs.len());
            let is_shared = stage.spec.instances > 1 && given > 0 && inputs.iter().all(|batch| !batch.is_empty());
            let was_cut = is_shared || stage.spec.ordered || stage.spec.on_error == OnError::DeadLetter;
            if is_shared {
                instances::run(stage, inputs, &mut outputs, rejected).await?;
            } else {
                for batch in inputs {
                    stage.run(batch, &mut outputs, rejected).await?;
                }
            }
            passed.extend(if was_cut && given > 0 { regroup(outputs) } else { outputs });
            batches = passed;
        }
        Ok(batches)
    }

    /// Passes every table's schema through, and checks that each table which the pipeline names exists.
    /// A misspelt name would let rows slip past a mask. A paused table has no schema, and could have any name.
    pub async fn announce(
        &mut self,
        schemas: &[Batch],
        paused: &[TableName],
        sinks: &[SinkSpec],
    ) -> Result<Vec<Announced>> {
        self.stages
            .iter()
            .filter(|_| !self.sees_only_some)
            .try_for_each(|stage| require_sources(&stage.spec, schemas, paused))?;
        let all = schemas.iter().map(|batch| Announced { batch: batch.clone(), passed: Vec::new() }).collect();
        let mut outputs = self.announce_branch(&None, all, paused).await?;
        for sink in sinks.iter().filter(|_| paused.is_empty() && !self.sees_only_some) {
            require_named(&sink.plugin.name, &sink.tables, &outputs)?;
        }
        for (sink, inputs) in self.fork(&mut outputs, sinks, |announced| &mut announced.batch) {
            outputs.extend(self.announce_branch(&sink, inputs, paused).await?);
        }
        Ok(outputs)
    }

    async fn announce_branch(
        &mut self,
        sink: &Option<String>,
        mut tables: Vec<Announced>,
        paused: &[TableName],
    ) -> Result<Vec<Announced>> {
        for stage in self.stages.iter_mut().filter(|stage| stage.spec.sink == *sink) {
            if paused.is_empty() && !self.sees_only_some {
                require_named(&stage.plugin.name, &stage.spec.routed_to, &tables)?;
            }
            for Announced { batch, mut passed } in std::mem::take(&mut tables) {
                let mut outputs = Vec::new();
                if stage.spec.applies_to(&batch) {
                    stage.run(batch, &mut outputs, &mut Vec::new()).await?;
                    passed.push(stage.plugin.name.clone());
                } else {
                    outputs.push(batch);
                }
                tables.extend(outputs.into_iter().map(|batch| Announced { batch, passed: passed.clone() }));
            }
        }
        Ok(tables)
    }
}

fn require_sources(spec: &StageSpec, schemas: &[Batch], paused: &[TableName]) -> Result<()> {
    let (name, all) = (&spec.plugin.name, || {
        schemas.iter().flat_map(|schema| [&schema.source.name, &schema.source.current_name]).chain(paused)
    });
    if let Some(table) = spec.tables.iter().flatten().find(|table| !all().any(|known| known.answers_to(table, false))) {
        bail!(
            "the plugin {name} is for {table}, which the source doesn't read.{}",
            suggestion(table, all().map(TableName::to_string))
        );
    }
    if spec.patterns.iter().any(|pattern| !all().any(|known| matches(pattern, known))) {
        bail!("the plugin {name} has a `table-pattern` that matches no table of the source");
    }
    Ok(())
}

fn require_named(plugin: &str, names: &Option<Vec<String>>, tables: &[Announced]) -> Result<()> {
    let all = || tables.iter().map(|announced| &announced.batch.table.name);
    match names.iter().flatten().find(|name| !all().any(|known| known.answers_to(name, false))) {
        Some(name) => bail!(
            "{plugin} is for {name}, and no table reaches it under that name.{}",
            suggestion(name, all().map(TableName::to_string))
        ),
        None => Ok(()),
    }
}

/// Joins the pieces of each table again, so that later plugins and sinks get large batches.
fn regroup(pieces: Vec<Batch>) -> Vec<Batch> {
    let mut tables: Vec<Batch> = Vec::new();
    for piece in pieces {
        let same = |table: &&mut Batch| {
            (table.source.object_id, &table.table, &table.audience)
                == (piece.source.object_id, &piece.table, &piece.audience)
        };
        match tables.iter_mut().find(same).filter(|_| !piece.is_empty()) {
            Some(table) => table.append(&piece, 0..piece.len()),
            None => tables.push(piece),
        }
    }
    tables
}
