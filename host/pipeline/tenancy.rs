//! Keeps two databases or tables from writing the same row of one table, where each would overwrite the other in silence.

use std::collections::HashSet;

use super::ledger::Layout;
use super::versions::LoadedPipeline;
use crate::event::{Batch, Table};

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

/// Only a warning, since merged tables often have keys that can't meet, and released pipelines count on that.
pub fn warn_of_merges(pipeline: &LoadedPipeline, layout: &Layout) {
    let owners = |Batch { table, .. }: &Batch| -> Vec<_> {
        table.key_positions().into_iter().filter_map(|at| table.columns[at].owner().map(str::to_owned)).collect()
    };
    for ((sink, table), wanted) in &layout.0 {
        let loaded = &pipeline.plugins[sink];
        let config: serde_json::Value = serde_json::from_str(&loaded.plugin.config).unwrap_or_default();
        let keeps_a_row_a_key = match loaded.version.bundled.as_deref() {
            Some("sql") => config["mode"] != "changelog",
            Some("iceberg") => config["mode"] == "mirror",
            _ => false,
        };
        let is_keyed = wanted.schemas.iter().all(|batch| !batch.table.key.is_empty());
        let may_meet = wanted.schemas.iter().map(owners).collect::<HashSet<_>>().len() < wanted.sources.len();
        let is_vouched_for = pipeline.spec.sink(sink).is_some_and(|sink| sink.has_unique_keys);
        if keeps_a_row_a_key && is_keyed && may_meet && !is_vouched_for {
            tracing::warn!(
                "{table} in {sink} merges {} tables, and its key doesn't tell them apart. If two ever hold one key, \
                 even while a row is moved between them, one's change overwrites or deletes the other's row. Add \
                 table_name with the metadata plugin before they are merged, and put it in the key. If they never do, \
                 set the sink's unique-keys = true",
                wanted.sources.len()
            );
        }
    }
}
