//! What a worker refuses, since Kafka keeps order only for each key.

use anyhow::{Result, bail};

use super::ledger::{Layout, Ledger};
use super::spec::{Invalid, Pipeline};
use super::versions::LoadedPipeline;
use crate::event::Batch;

/// How a worker's copy is mended.
pub const SEND_AGAIN: &str = "A worker can't resync. Have the topic's writer send the table again";
const ELSEWHERE: &str = "in the pipeline that writes the topics";

impl Pipeline {
    /// For the commands that ask the database itself.
    pub fn require_database_source(&self, command: &str) -> Result<()> {
        match self.kafka {
            Some(_) => bail!(Invalid(format!("{command} needs SQL Server, and this pipeline is a worker on Kafka"))),
            None => Ok(()),
        }
    }
}

/// Other plugins can import state and never use it, so they are stopped at their first write.
pub fn require_no_state(pipeline: &LoadedPipeline) -> Result<()> {
    for name in pipeline.spec.stages.iter().map(|stage| &stage.plugin.name).filter(|_| pipeline.spec.kafka.is_some()) {
        let loaded = &pipeline.plugins[name];
        if loaded.version.bundled.is_some() && loaded.plugin.module.may_keep_state() {
            bail!(Invalid(format!(
                "the plugin {name} keeps state, which would not follow a partition to another worker. Run it {ELSEWHERE}"
            )));
        }
    }
    Ok(())
}

/// The tables that a database would hold wrongly. `before` is the ledger without this layout.
pub fn unfit_tables(pipeline: &LoadedPipeline, layout: &Layout, before: &Ledger) -> Vec<String> {
    let mirrors = |sink: &String| {
        let plugin = &pipeline.plugins[sink].plugin;
        let config: serde_json::Value = serde_json::from_str(&plugin.config).unwrap_or_default();
        plugin.grants.sql.is_some() && config["mode"] != "changelog"
    };
    let mut problems = Vec::new();
    for (id @ (sink, table), wanted) in layout.0.iter().filter(|_| pipeline.spec.kafka.is_some()) {
        let old = before.copies().get(id).map(|copy| &copy.key[..]);
        let why = wanted.schemas.iter().filter(|_| mirrors(sink)).find_map(|schema| unfit(schema, old));
        problems.extend(why.map(|why| {
            format!(
                "the sink {sink} can't mirror {table} in a worker, which has order only for each message key: {why}. \
                 Or leave it out of the sink's `tables`, or set mode = \"changelog\""
            )
        }));
    }
    problems
}

fn unfit(schema: &Batch, old_key: Option<&[String]>) -> Option<String> {
    let (key, own) = (&schema.table.key, &schema.source.key);
    // Rows that have one key then have one message key too.
    let holds_own = own.iter().all(|name| key.contains(name) && !schema.rewritten.contains(name));
    match old_key {
        _ if key.is_empty() || own.is_empty() => Some(format!("it has no key. Give it one {ELSEWHERE}")),
        _ if (schema.key_declared || schema.is_feed && key != own) && !holds_own => Some(format!(
            "a plugin gives it a new key, which lacks its own ({}). Do that {ELSEWHERE}",
            own.join(", ")
        )),
        Some(old) if old != key => Some(format!(
            "its key went from ({}) to ({}). Load it afresh, from a new topic into a new table",
            old.join(", "),
            key.join(", ")
        )),
        _ => None,
    }
}
