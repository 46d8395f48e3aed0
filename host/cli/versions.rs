//! `plugin history`, `plugin state` and `plugin push`.

use std::io::Write;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use super::args::{Output, PipelineArgs, State, StateOf};
use super::{control, table, testing};
use crate::pipeline::{Command, Invalid, StateEntry};
use crate::plugin::{Module, Remote, Script};
use crate::store::{Folder, Store, Version};

fn stored(pipeline: &PipelineArgs, folder: Folder) -> Result<Store> {
    let name = pipeline.locate()?.0;
    Store::read(&folder)?
        .with_context(|| format!("{name} has never run. Start it with: lsnpipe run {}", pipeline.label()))
}

fn time(milliseconds: i64) -> Option<String> {
    jiff::Timestamp::from_second(milliseconds / 1000).ok().map(|time| time.to_string())
}

pub fn history(pipeline: &PipelineArgs, output: Output) -> Result<()> {
    let describe = |(name, version): (String, Version)| {
        json!({
            "plugin": name,
            "time": time(version.time),
            "after": version.after,
            "sha256": version.hash,
            "use": version.bundled.or(version.file.map(|file| file.display().to_string())),
            "by": version.by,
            "auto_rollback_until": version.probation.and_then(|probation| time(probation.until)),
        })
    };
    let folder = if pipeline.database.is_some() { pipeline.stored_one()? } else { pipeline.locate()?.1 };
    let versions: Vec<_> = stored(pipeline, folder)?.versions()?.into_iter().map(describe).collect();
    output.show(&versions, |versions| {
        let row = |version: &Value| {
            let text = |field: &str| version[field].as_str().filter(|text| !text.is_empty()).unwrap_or("-").to_owned();
            let until =
                version["auto_rollback_until"].as_str().map(|time| format!(", with auto-rollback until {time}"));
            let (hash, by) = (format!("{:.12}", text("sha256")), text("by") + &until.unwrap_or_default());
            vec![text("plugin"), text("time"), text("after"), hash, text("use"), by]
        };
        let heading = ["PLUGIN", "SINCE", "AFTER COMMIT", "SHA256", "USE", "BY"].map(Into::into).into();
        table([heading].into_iter().chain(versions.iter().map(row)))
    })
}

pub fn state(command: State) -> Result<()> {
    let entries = |of: &StateOf| StateEntry::all(&stored(&of.pipeline, of.pipeline.stored_one()?)?, &of.name);
    let replace = |of: StateOf, file| control::command(&of.pipeline, Command::ReplaceState { plugin: of.name, file });
    match command {
        State::List { of, output } => output.show(&entries(&of)?, |entries| {
            let cut = |text: String| console::truncate_str(&text, 80, "…").into_owned();
            let rows = entries.iter().map(|entry| vec![cut(entry.key.to_string()), cut(entry.value.to_string())]);
            match entries.is_empty() {
                true => format!("{} has no state", of.name),
                false => table([vec!["KEY".into(), "VALUE".into()]].into_iter().chain(rows)),
            }
        }),
        State::Export(of) => {
            let mut out = std::io::BufWriter::new(std::io::stdout().lock());
            entries(&of)?.iter().try_for_each(|entry| writeln!(out, "{}", json!(entry)))?;
            Ok(out.flush()?)
        }
        State::Import { of, file } => {
            // The host reads it, and would have its own idea of a pipe or of /dev/stdin.
            let path = file.canonicalize().ok().filter(|path| path.is_file());
            replace(of, Some(path.ok_or_else(|| anyhow!(Invalid(format!("{} is not a file", file.display()))))?))
        }
        State::Clear(of) => replace(of, None),
    }
}

pub fn push(plugin: &str, address: &str, output: Output) -> Result<()> {
    let remote = Remote::parse(address).map_err(|why| anyhow!(Invalid(why)))?;
    let mut bytes = testing::code(plugin)?.read()?;
    if let Some((script, None)) = Script::unpack(&bytes)? {
        bytes = script.seal()?;
    }
    let module = Module::compile(&bytes, plugin)?;
    remote.push(&bytes, &module)?;
    output.show(&json!({"use": remote.to_string(), "sha256": module.hash}), |_| {
        format!("use = \"{remote}\"\nsha256 = \"{}\"", module.hash)
    })
}
