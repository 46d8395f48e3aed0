//! The copies that a pipeline makes of the source's tables as they are now.

use std::collections::BTreeMap;

use super::copy::{CopyId, Influence};
use crate::event::Batch;
use crate::pipeline::chain::Announced;
use crate::pipeline::versions::{Loaded, LoadedPipeline};
use crate::plugin::Module;

/// Begins the name of an influence that is a plugin.
pub const PLUGIN: &str = "the plugin ";

#[derive(Clone, Default)]
pub struct Wanted {
    /// One for each source table that feeds it.
    pub schemas: Vec<Batch>,
    pub sources: BTreeMap<String, Vec<Influence>>,
}

#[derive(Clone, Default)]
pub struct Layout(pub BTreeMap<CopyId, Wanted>);

impl Layout {
    pub fn new(pipeline: &LoadedPipeline, announced: &[Announced], salt: &str) -> Self {
        let influence = |name: &str, what: String| Influence {
            name: name.into(),
            digest: Module::hash_of(format!("{salt}\0{what}").as_bytes())[..32].into(),
        };
        let of_plugin = |(name, loaded): (&String, &Loaded)| {
            // A bundled plugin does the same in every release.
            let code = loaded.version.bundled.as_ref().unwrap_or(&loaded.plugin.module.hash);
            let mut config: serde_json::Value = serde_json::from_str(&loaded.plugin.config).unwrap_or_default();
            config.sort_all_objects();
            let variables: Vec<_> = loaded.plugin.grants.env.iter().map(|name| std::env::var(name).ok()).collect();
            (
                name.clone(),
                influence(&format!("{PLUGIN}{name}"), serde_json::json!([code, config, variables]).to_string()),
            )
        };
        let plugins: BTreeMap<_, _> = pipeline.plugins.iter().map(of_plugin).collect();
        let skipped = &pipeline.spec.source.skipped;
        let skips =
            (!skipped.is_empty()).then(|| influence("skipped.operations", serde_json::json!(skipped).to_string()));
        let mut layout = Layout::default();
        for sink in &pipeline.spec.sinks {
            // These say where a database keeps a value, and how much of it.
            let config: serde_json::Value = serde_json::from_str(&sink.plugin.config).unwrap_or_default();
            let setting = |key: &str| {
                let value = config.get(key).filter(|_| sink.plugin.grants.sql.is_some())?.to_string();
                let is_default = ["false", "\"source\"", "\"exact\""].contains(&&*value);
                (!is_default).then(|| influence(&format!("the sink's {key}"), value))
            };
            let mut settings: Vec<_> =
                ["schema", "names", "times", "cut-fractions"].into_iter().filter_map(setting).collect();
            settings.extend(["namespace", "times"].into_iter().filter_map(|key| {
                let is_default = |value: &&serde_json::Value| *value == "native" || *value == "{schema}";
                let value =
                    config.get(key).filter(|value| sink.plugin.grants.objects.is_some() && !is_default(value))?;
                Some(influence(&format!("the sink's {key}"), value.to_string()))
            }));
            for Announced { batch, passed } in announced.iter().filter(|announced| sink.takes(&announced.batch)) {
                let wanted = layout.0.entry((sink.plugin.name.clone(), batch.table.name.to_string())).or_default();
                let names = passed.iter().chain(sink.deserializer.as_ref().map(|spec| &spec.name));
                let influences = skips.iter().chain(&settings).chain(names.map(|name| &plugins[name])).cloned();
                wanted.sources.entry(batch.source.name.to_string()).or_default().extend(influences);
                wanted.schemas.push(batch.clone());
            }
        }
        layout
    }

    pub fn schemas_of(&self, sink: &str) -> Vec<Batch> {
        self.0.iter().filter(|((of, _), _)| of == sink).flat_map(|(_, wanted)| wanted.schemas.clone()).collect()
    }
}
