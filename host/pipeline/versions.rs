//! Which version of a plugin runs. The newest instruction wins: a swap holds across restarts until
//! that plugin's entry in the pipeline file, or its own file, changes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::candidate::AutoRollback;
use super::ledger::Ledger;
use super::now_ms;
use super::spec::{Invalid, Pipeline, PluginSpec};
use crate::plugin::{Code, Module, Plugin, Role};
use crate::store::{Folder, Probation, Store, Version};

const VERSIONS_KEPT: usize = 20;
/// Ends the `by` of a version that got its state back.
pub const WITH_STATE: &str = " with state";

#[derive(Clone)]
pub struct Loaded {
    pub plugin: Plugin,
    pub version: Version,
}

/// A pipeline with its plugins compiled, swaps included.
#[derive(Clone)]
pub struct LoadedPipeline {
    pub spec: Pipeline,
    pub plugins: BTreeMap<String, Loaded>,
}

/// A plugin that runs in another version than the pipeline file gives it. It holds no configuration.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Swap {
    pub plugin: String,
    instruction: String,
    version: String,
}

impl Swap {
    fn of(plugin: &str, version: &Version) -> Self {
        let code = version.bundled.as_ref().unwrap_or(&version.hash);
        Swap {
            plugin: plugin.into(),
            instruction: version.instruction.clone(),
            version: Module::hash_of(format!("{code}\0{}", version.config).as_bytes()),
        }
    }
}

impl LoadedPipeline {
    pub fn swaps(&self) -> Vec<Swap> {
        let swap = |(spec, _): (&PluginSpec, _)| {
            let version = &self.plugins[&spec.name].version;
            let content = match (&spec.code, &version.bundled) {
                (Code::Bundled(written), Some(running)) => (written == running).then_some(""),
                (Code::File(_) | Code::Remote(_), None) => Some(&*version.hash),
                _ => None,
            };
            let as_written = content.map(|content| instruction_of(spec, &version.config, content));
            (as_written.as_ref() != Some(&version.instruction)).then(|| Swap::of(&spec.name, version))
        };
        self.spec.plugins().filter_map(swap).collect()
    }

    /// Whether a column could bear on what a plugin gives. A bundled one reads only those that it is told to.
    pub fn may_read(&self, plugin: &str, column: &str) -> bool {
        let column = column.to_lowercase();
        let plain = column.chars().all(|c| c.is_alphanumeric() || c == '_');
        self.plugins.get(plugin).is_some_and(|loaded| {
            loaded.version.bundled.is_none() || !plain || loaded.plugin.config.to_lowercase().contains(&column)
        })
    }

    /// With its secret files read again. One that can't be read now keeps its value.
    pub fn fresh_plugin(&self, name: &str) -> Plugin {
        let Loaded { mut plugin, version } = self.plugins[name].clone();
        if self.spec.variables.reads_files() || version.config.contains("${file:") {
            plugin.config = self.spec.variables.fill_json(&version.config).unwrap_or(plugin.config);
            let fresh = self.spec.with_fresh_secrets();
            fresh
                .plugins()
                .filter(|(spec, _)| spec.name == name)
                .for_each(|(spec, _)| plugin.grants = spec.grants.clone());
        }
        plugin
    }
}

/// The versions of one pipeline's plugins, and what is yet to be stored of them.
pub struct History {
    /// Newest first.
    versions: Vec<(String, Version)>,
    /// How many of those are new.
    added: usize,
    /// Whether stored versions must be overwritten, because they held secrets.
    upgraded: bool,
    /// By hash: files to keep for rollbacks, and the hashes that were kept before.
    files: BTreeMap<String, Vec<u8>>,
    kept_before: BTreeSet<String>,
    /// A plugin that is to get back the state that its newest version found, and the commit at which that was.
    restores: Option<(String, String)>,
}

/// A bundled plugin follows the host's upgrades, so its bytes are no part of the instruction.
fn instruction(spec: &PluginSpec, config: &str, bytes: &[u8]) -> String {
    let content = if matches!(spec.code, Code::Bundled(_)) { String::new() } else { Module::hash_of(bytes) };
    instruction_of(spec, config, &content)
}

fn instruction_of(spec: &PluginSpec, config: &str, content: &str) -> String {
    Module::hash_of(format!("{}\0{config}\0{content}", spec.code.stem()).as_bytes())
}

fn copy_of(folder: &Folder, hash: &str) -> PathBuf {
    folder.modules().join(format!("{hash}.wasm"))
}

impl Pipeline {
    /// With the plugins that a host would run, for commands that leave its state alone.
    pub fn with_swaps(mut self) -> Result<Self> {
        let history = History::read(&Store::read_or_empty(self.whole_state())?, &self)?;
        let swapped = |spec: &PluginSpec| {
            // Loading it reports a file that can't be read.
            let bytes = spec.code.read().ok()?;
            let version = history.in_force(&self, spec, &bytes)?;
            Some((
                spec.name.clone(),
                (code_of(self.whole_state(), version, spec, &bytes), self.fill(&spec.name, &version.config)),
            ))
        };
        let mut swaps: BTreeMap<_, _> = self.plugins().filter_map(|(spec, _)| swapped(spec)).collect();
        let stages = self.stages.iter_mut().map(|stage| &mut stage.plugin);
        for spec in
            stages.chain(self.sinks.iter_mut().flat_map(|sink| sink.deserializer.iter_mut().chain([&mut sink.plugin])))
        {
            if let Some((code, config)) = swaps.remove(&spec.name) {
                (spec.code, spec.config, spec.written_config) = (code, config?, None);
            }
        }
        Ok(self)
    }

    fn written_config(&self, spec: &PluginSpec) -> String {
        spec.written_config.clone().unwrap_or_else(|| self.variables.conceal_json(&spec.config))
    }

    fn fill(&self, plugin: &str, config: &str) -> Result<String> {
        self.variables
            .fill_json(config)
            .map_err(|why| anyhow!(Invalid(format!("the configuration of {plugin}: {why}"))))
    }
}

/// `written` is the plugin that the pipeline file names, which is usually the one wanted.
fn code_of(folder: &Folder, version: &Version, spec: &PluginSpec, written: &[u8]) -> Code {
    match &version.bundled {
        Some(name) => Code::Bundled(name.clone()),
        None if Module::hash_of(written) == version.hash => spec.code.clone(),
        None => Code::File(copy_of(folder, &version.hash)),
    }
}

impl History {
    /// A plugin that has left the pipeline leaves its history too, or its return would revive a swap.
    pub fn read(store: &Store, pipeline: &Pipeline) -> Result<Self> {
        let stored = store.versions()?;
        let kept_before = stored
            .iter()
            .filter(|(_, version)| version.file.is_some())
            .map(|(_, version)| version.hash.clone())
            .collect();
        let upgraded = stored.iter().any(|(_, version)| !version.has_variables);
        let current = |(name, mut version): (String, Version)| {
            let (spec, _) = pipeline.plugins().find(|(spec, _)| spec.name == name)?;
            if !std::mem::replace(&mut version.has_variables, true) {
                let (bytes, written) = (spec.code.read().unwrap_or_default(), pipeline.written_config(spec));
                let holds = version.instruction == instruction(spec, &spec.config, &bytes);
                version.instruction = if holds { instruction(spec, &written, &bytes) } else { String::new() };
                version.config = if version.config == spec.config {
                    written
                } else {
                    pipeline.variables.conceal_json(&version.config)
                };
            }
            Some((name, version))
        };
        Ok(History {
            versions: stored.into_iter().filter_map(current).collect(),
            added: 0,
            files: BTreeMap::new(),
            upgraded,
            kept_before,
            restores: None,
        })
    }

    fn of<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Version> {
        self.versions.iter().filter(move |(plugin, _)| plugin == name).map(|(_, version)| version)
    }

    fn in_force<'a>(&'a self, pipeline: &Pipeline, spec: &'a PluginSpec, written: &[u8]) -> Option<&'a Version> {
        self.of(&spec.name)
            .next()
            .filter(|newest| newest.instruction == instruction(spec, &pipeline.written_config(spec), written))
    }

    /// The plugins for which another host's swap would hold with this pipeline file, and is not in force here.
    pub fn lacks(&self, pipeline: &Pipeline, swaps: &[Swap]) -> Result<Vec<String>> {
        let mut lacking = Vec::new();
        for (spec, _) in pipeline.plugins().filter(|(spec, _)| swaps.iter().any(|swap| swap.plugin == spec.name)) {
            let written = spec.code.read()?;
            let own = self.in_force(pipeline, spec, &written).map(|version| Swap::of(&spec.name, version));
            let instruction = instruction(spec, &pipeline.written_config(spec), &written);
            let holds = |swap: &&Swap| swap.plugin == spec.name && swap.instruction == instruction;
            if swaps.iter().filter(holds).any(|swap| own.as_ref() != Some(swap)) {
                lacking.push(spec.name.clone());
            }
        }
        Ok(lacking)
    }

    /// Compiles every plugin in the version that is in force.
    pub fn load(&mut self, pipeline: Pipeline) -> Result<LoadedPipeline> {
        let mut current = |spec: &PluginSpec, roles: &[Role]| {
            let bytes = spec.code.read()?;
            match self.in_force(&pipeline, spec, &bytes).cloned() {
                Some(newest) => restore(&pipeline, spec, roles, newest, &bytes),
                None => self
                    .adopt(&pipeline, spec, roles, (&spec.code, bytes.clone()), pipeline.written_config(spec), &bytes)
                    .inspect(|loaded| self.add(loaded)),
            }
        };
        let plugins = pipeline
            .plugins()
            .map(|(spec, roles)| Ok((spec.name.clone(), current(spec, roles)?)))
            .collect::<Result<_>>()?;
        Ok(LoadedPipeline { spec: pipeline, plugins })
    }

    /// For a unit: takes the versions that the whole pipeline has. It keeps no file of its own.
    pub fn follow(&mut self, whole: &LoadedPipeline, pipeline: Pipeline) -> Result<LoadedPipeline> {
        let identity = |it: &Version| {
            let code = it.bundled.clone().unwrap_or_else(|| it.hash.clone());
            (code, it.config.clone(), it.instruction.clone(), it.by.clone(), it.probation)
        };
        let mut plugins = BTreeMap::new();
        for (spec, roles) in pipeline.plugins() {
            let Loaded { plugin, version } = &whole.plugins[&spec.name];
            let plugin = spec.with(plugin.module.clone(), &plugin.config, roles)?;
            let loaded = Loaded { plugin, version: version.clone() };
            let newest = self.of(&spec.name).next().cloned();
            if newest.as_ref().is_none_or(|newest| identity(newest) != identity(version)) {
                if let Some(newest) = newest.filter(|_| version.by.ends_with(WITH_STATE)) {
                    self.restores = Some((spec.name.clone(), newest.after));
                }
                self.add(&loaded);
            }
            plugins.insert(spec.name.clone(), loaded);
        }
        self.kept_before.clear();
        Ok(LoadedPipeline { spec: pipeline, plugins })
    }

    /// The plugin that is to get back the state that its newest version found.
    pub fn restored_plugin(&self) -> Option<&String> {
        self.restores.as_ref().map(|(plugin, _)| plugin)
    }

    /// For the state file that units follow, which holds nothing else of a change.
    pub fn commit(self, store: &Store, folder: &Folder) -> Result<()> {
        let stored = self.store(store, folder, "").and_then(|unused| store.commit().map(|()| unused));
        stored.inspect_err(|_| _ = store.roll_back())?.iter().for_each(|file| _ = std::fs::remove_file(file));
        Ok(())
    }

    /// With no `config`, it keeps the one that it has.
    pub fn swap(
        &mut self,
        pipeline: &Pipeline,
        spec: &PluginSpec,
        roles: &[Role],
        code: &Code,
        config: Option<&str>,
        auto_rollback: Option<AutoRollback>,
    ) -> Result<Loaded> {
        let written = spec.code.read().unwrap_or_default();
        let kept =
            || self.of(&spec.name).next().map_or_else(|| pipeline.written_config(spec), |newest| newest.config.clone());
        let config = config.map_or_else(kept, |config| pipeline.variables.conceal_json(config));
        let mut code = code.clone();
        if let Code::Remote(remote) = &mut code {
            remote.authorities = spec.grants.authorities.clone();
        }
        let mut loaded = self.adopt(pipeline, spec, roles, (&code, code.read()?), config, &written)?;
        loaded.version.by = "swap".into();
        loaded.version.probation = auto_rollback.map(|AutoRollback { within, with_state }| Probation {
            until: now_ms().saturating_add(within.as_millis().try_into().unwrap_or(i64::MAX)),
            with_state,
        });
        self.add(&loaded);
        Ok(loaded)
    }

    pub fn roll_back(
        &mut self,
        pipeline: &Pipeline,
        spec: &PluginSpec,
        roles: &[Role],
        with_state: bool,
        is_automatic: bool,
    ) -> Result<Loaded> {
        let all: Vec<_> = self.of(&spec.name).collect();
        // A swap that was made twice is undone at once. State and probation belong to the last one alone.
        let differs = |it: &&&Version| (&it.hash, &it.config) != (&all[0].hash, &all[0].config);
        let older = all.iter().find(differs).filter(|_| !with_state && !is_automatic).or(all.get(1));
        let older = *older.with_context(|| format!("{} has no earlier version", spec.name))?;
        let written = spec.code.read().unwrap_or_default();
        let by = if is_automatic { "automatic rollback" } else { "rollback" };
        let version = Version {
            instruction: instruction(spec, &pipeline.written_config(spec), &written),
            by: if with_state { format!("{by}{WITH_STATE}") } else { by.into() },
            probation: None,
            ..older.clone()
        };
        if with_state {
            ensure!(
                self.added == 0,
                "the pipeline file has changed since it last ran. Run it first, or leave out --with-state"
            );
            let found = self.of(&spec.name).next().filter(|newest| newest.found_state);
            let lost =
                || format!("the state that this version of {} found was not kept. Leave out --with-state", spec.name);
            self.restores = Some((spec.name.clone(), found.with_context(lost)?.after.clone()));
        }
        restore(pipeline, spec, roles, version, &written).inspect(|loaded| self.add(loaded))
    }

    fn adopt(
        &mut self,
        pipeline: &Pipeline,
        spec: &PluginSpec,
        roles: &[Role],
        (code, bytes): (&Code, Vec<u8>),
        config: String,
        written: &[u8],
    ) -> Result<Loaded> {
        let plugin =
            spec.with(Module::compile(&bytes, &code.to_string())?, &pipeline.fill(&spec.name, &config)?, roles)?;
        let (bundled, file) = match code {
            Code::Bundled(name) => (Some(name.clone()), None),
            Code::File(path) => (None, Some(path.clone())),
            Code::Remote(remote) => (None, Some(remote.to_string().into())),
        };
        let (hash, instruction) =
            (plugin.module.hash.clone(), instruction(spec, &pipeline.written_config(spec), written));
        self.files.extend(file.is_some().then(|| (hash.clone(), bytes)));
        let version = Version {
            bundled,
            file,
            hash,
            config,
            has_variables: true,
            instruction,
            after: String::new(),
            time: 0,
            by: "the pipeline file".into(),
            found_state: false,
            probation: None,
        };
        Ok(Loaded { plugin, version })
    }

    fn add(&mut self, loaded: &Loaded) {
        self.versions.insert(0, (loaded.plugin.name.clone(), loaded.version.clone()));
        self.added += 1;
    }

    /// Marks what a rollback of state leaves stale. The plan sees to a change of code.
    pub fn mark_stale(&self, ledger: &mut Ledger) {
        if let Some((plugin, commit)) = &self.restores {
            ledger.state_replaced(plugin, &format!("put back to commit {commit}"));
        }
    }

    /// `after` is the last commit before the new versions take over. Returns the files to delete after the commit.
    pub fn store(mut self, store: &Store, folder: &Folder, after: &str) -> Result<Vec<PathBuf>> {
        for (path, bytes) in
            self.files.iter().map(|(hash, bytes)| (copy_of(folder, hash), bytes)).filter(|(path, _)| !path.exists())
        {
            folder.save(&path, bytes)?;
        }
        let stored = store.versions()?;
        for (name, version) in &mut self.versions[..self.added] {
            (version.after, version.time) = (after.into(), now_ms());
            version.found_state = stored.iter().any(|(other, _)| other == name);
        }
        let changed = self.versions[..self.added].iter().filter(|(_, version)| version.found_state);
        for name in BTreeSet::from_iter(changed.map(|(name, _)| name)) {
            match self.restores.as_ref().is_some_and(|(plugin, _)| plugin == name) {
                true => store.restore_found_state(name)?,
                false => store.keep_found_state(name)?,
            }
        }
        let mut left = stored.iter().filter(|(name, _)| self.of(name).next().is_none());
        left.try_for_each(|(name, _)| store.forget_found_state(name))?;
        let mut counts = BTreeMap::<String, usize>::new();
        self.versions.retain(|(name, _)| {
            *counts.entry(name.clone()).and_modify(|count| *count += 1).or_default() < VERSIONS_KEPT
        });
        if self.versions != stored {
            store.set_versions(&self.versions, self.upgraded)?;
        }
        let unused =
            self.kept_before.iter().filter(|hash| self.versions.iter().all(|(_, version)| version.hash != **hash));
        Ok(unused.map(|hash| copy_of(folder, hash)).collect())
    }
}

fn restore(pipeline: &Pipeline, spec: &PluginSpec, roles: &[Role], version: Version, written: &[u8]) -> Result<Loaded> {
    let module: Arc<Module> = match code_of(pipeline.whole_state(), &version, spec, written) {
        // The file may have changed since it was hashed.
        code if code == spec.code => Module::compile(written, &code.to_string())?,
        code => code.load()?,
    };
    Ok(Loaded { plugin: spec.with(module, &pipeline.fill(&spec.name, &version.config)?, roles)?, version })
}
