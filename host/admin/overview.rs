//! What the status page reads.

use anyhow::{Context, Result};
use serde::Serialize;
use serde_json::{Value, json};

use super::letters;
use super::readings::{self, Reading};
use crate::pipeline::{Pipeline, Report};
use crate::store::Store;
use crate::text::label_of_unit;

const MOST_LETTERS: usize = 50;

#[derive(Serialize)]
pub struct Overview {
    /// The host's clock in UTC milliseconds, since the browser's may differ.
    now: i64,
    /// How commands name the pipeline.
    label: String,
    status: Report,
    readings: Vec<Reading>,
    /// Each plugin that serves one sink, with that sink.
    attached: Vec<(String, String)>,
    /// Newest first, and with no `config`, which could hold a secret.
    versions: Vec<Value>,
}

fn store(pipeline: &Pipeline) -> Result<Store> {
    Store::read(&pipeline.state)?.context("the state file has been removed")
}

/// `status` is the whole pipeline's, or one unit's.
pub fn overview(pipeline: &Pipeline, status: Report) -> Result<Overview> {
    let label = &pipeline.source.label;
    let stages = pipeline.stages.iter().filter_map(|stage| Some((&stage.plugin, stage.sink.as_ref()?)));
    let deserializers = pipeline.sinks.iter().filter_map(|sink| Some((sink.deserializer.as_ref()?, &sink.plugin.name)));
    let versions = store(pipeline)?.versions()?.into_iter().map(|(plugin, version)| {
        let code = version.bundled.or(version.file.map(|file| file.display().to_string()));
        json!({"plugin": plugin, "use": code, "hash": version.hash, "after": version.after, "time": version.time})
    });
    Ok(Overview {
        now: jiff::Timestamp::now().as_millisecond(),
        label: status.unit.as_ref().map_or(label.clone(), |unit| label_of_unit(label, &unit.name)),
        readings: readings::take(&status),
        attached: stages.chain(deserializers).map(|(plugin, sink)| (plugin.name.clone(), sink.clone())).collect(),
        versions: versions.collect(),
        status,
    })
}

pub fn newest_letters(pipeline: &Pipeline) -> Result<Vec<Value>> {
    let newest = store(pipeline)?.dead_letters_back_from(i64::MAX, MOST_LETTERS)?;
    newest.iter().map(|(id, letter, replaying)| letters::heading(*id, letter, *replaying)).collect()
}

pub fn letter(pipeline: &Pipeline, id: i64) -> Result<Value> {
    let found = store(pipeline)?.dead_letters_back_from(id, 1)?.pop().filter(|(found, ..)| *found == id);
    let (_, letter, replaying) = found.with_context(|| format!("the dead letter {id} has been replayed or dropped"))?;
    let mut whole = letters::whole(id, &letter, replaying)?;
    // As text, because JavaScript would round a bigint.
    whole["event"] = format!("{:#}", whole["event"]).into();
    Ok(whole)
}
