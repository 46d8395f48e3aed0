//! Keeps two databases from writing the same row of one table, where each would overwrite the other in silence.

use super::ledger::Layout;
use super::versions::LoadedPipeline;
use crate::event::Table;

/// For the plan of one database of many. Only `sql` and `iceberg` are known to put equal names in one table.
pub fn problems(pipeline: &LoadedPipeline, layout: &Layout) -> Vec<String> {
    let (spec, mut problems) = (&pipeline.spec, Vec::new());
    let database = spec.source.server.database.to_lowercase();
    if spec.databases.is_none() {
        return problems;
    }
    for sink in &spec.sinks {
        let (name, loaded) = (&sink.plugin.name, &pipeline.plugins[&sink.plugin.name]);
        let config: serde_json::Value = serde_json::from_str(&loaded.plugin.config).unwrap_or_default();
        let bundled = loaded.version.bundled.as_deref();
        let names_database = |key: &str| config[key].as_str().is_some_and(|template| template.contains("{database}"));
        if bundled == Some("iceberg") && !names_database("namespace") {
            problems.push(format!(
                "the sink {name} would give every database the same tables, and a table has one writer. \
                 Give it config.namespace = \"{{database}}\""
            ));
        }
        if bundled != Some("sql") || sink.has_unique_keys || names_database("schema") {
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
