//! Keeps two databases from writing the same row of one table, where each would overwrite the other in silence.

use super::ledger::Layout;
use super::versions::LoadedPipeline;
use crate::event::Table;

/// For the plan of one database of many. Only the `sql` sink is known to put equal names in one table.
pub fn problems(pipeline: &LoadedPipeline, layout: &Layout) -> Vec<String> {
    let (spec, mut problems) = (&pipeline.spec, Vec::new());
    let database = spec.source.server.database.to_lowercase();
    for sink in spec.sinks.iter().filter(|sink| spec.databases.is_some() && !sink.has_unique_keys) {
        let (name, loaded) = (&sink.plugin.name, &pipeline.plugins[&sink.plugin.name]);
        let config: serde_json::Value = serde_json::from_str(&loaded.plugin.config).unwrap_or_default();
        let schema = config["schema"].as_str().unwrap_or("");
        if loaded.version.bundled.as_deref() != Some("sql") || schema.contains("{database}") {
            continue;
        }
        let is_owned = |table: &Table| {
            let mut owners = table.identity().into_iter().filter_map(|at| table.columns[at].owner());
            owners.any(|owner| owner.to_lowercase() == database)
        };
        if let Some(shared) = layout.schemas_of(name).iter().find(|batch| !is_owned(&batch.table)) {
            problems.push(format!(
                "the sink {name} would put every database's {} in one table, where rows with the same key overwrite \
                 each other. Give it config.schema = \"{{database}}\", or add database_name with the metadata plugin \
                 and put it in the key. If no two databases can have the same key there, set unique-keys = true",
                shared.table.name
            ));
        }
    }
    problems
}
