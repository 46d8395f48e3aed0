//! Commands that change a pipeline, through its host where one is running.

use std::process::Stdio;

use anyhow::{Context, Result, anyhow};
use serde_json::Value;

use super::args::{Output, PipelineArgs};
use super::units::Stored;
use super::{block_on, plan, say, table};
use crate::admin::{Client, Control, letters};
use crate::pipeline::{Command, Instruction, Swapped, change_stopped};
use crate::store::{Folder, Lock, Store};

pub fn change(pipeline: &PipelineArgs, control: Control, output: Output) -> Result<()> {
    pipeline.require_whole()?;
    let (name, folder) = pipeline.locate()?;
    let swapped: Swapped = match (Client::connect(&folder)?, control) {
        (Some(client), control) => client.control(&control)?,
        (None, Control::Swap { name, code, config, auto_rollback: None }) => {
            swap_stopped(pipeline, Instruction::Swap { name, code, config, auto_rollback: None })?
        }
        (None, Control::Rollback { name, with_state }) => {
            swap_stopped(pipeline, Instruction::Rollback { name, with_state, ends: None })?
        }
        (None, Control::Swap { .. }) => {
            return Err(not_running(&name, pipeline).context("--auto-rollback needs a host"));
        }
        (None, _) => return Err(not_running(&name, pipeline)),
    };
    let is_many = matches!(pipeline.stored()?, Stored::Many(_));
    output.show(&swapped, |swapped| {
        let after = if is_many { String::new() } else { format!(" after commit {}", swapped.after) };
        let changes = swapped.changes.iter().map(|change| format!("{change}{after}\n"));
        let nothing = swapped.changes.is_empty().then(|| "no plugin's code or configuration changed\n".into());
        changes.chain(nothing).chain([plan::plain(&swapped.plan)]).chain(swapped.note.clone()).collect()
    })
}

fn not_running(name: &str, pipeline: &PipelineArgs) -> anyhow::Error {
    anyhow!("{name} is not running. Start it with: lsnpipe run {}", pipeline.label())
}

/// The state file of a pipeline that has no host, and the lock that keeps it so.
fn open_stopped(pipeline: &PipelineArgs) -> Result<(Store, Lock)> {
    let (name, folder) = pipeline.locate()?;
    Store::read(&folder)?.with_context(|| format!("{name} has never run, so there is nothing to change"))?;
    let lock = folder.lock()?.context("the host has just started. Try again")?;
    Ok((Store::open(&folder, &lock)?, lock))
}

fn swap_stopped(pipeline: &PipelineArgs, instruction: Instruction) -> Result<Swapped> {
    let ((store, _lock), loaded) = (open_stopped(pipeline)?, pipeline.origin().load()?);
    block_on(change_stopped(loaded, &store, instruction)).context("the change was refused")
}

pub fn resume(pipeline: &PipelineArgs, part: Option<String>) -> Result<()> {
    let (name, _) = pipeline.locate()?;
    let client = pipeline.client()?.ok_or_else(|| not_running(&name, pipeline))?;
    say(client.control::<String>(&Control::Resume { name: part })?)
}

pub fn open(pipeline: &PipelineArgs, no_browser: bool) -> Result<()> {
    let (name, folder) = pipeline.locate()?;
    let client = Client::connect(&folder)?.ok_or_else(|| not_running(&name, pipeline))?;
    say(client.page()?)?;
    if no_browser {
        return Ok(());
    }
    // Any user can read a program's arguments, so the browser finds its ticket in a private file.
    let door = std::path::absolute(folder.0.join("open.html"))?;
    folder.save(&door, format!("<meta http-equiv=\"refresh\" content=\"0;url={}\">\n", client.page()?).as_bytes())?;
    let opener = if cfg!(target_os = "macos") { "open" } else { "xdg-open" };
    let mut command = std::process::Command::new(opener);
    // It may last as long as the browser does, so it is not waited for.
    if let Err(error) = command.arg(door).stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null()).spawn() {
        tracing::info!("can't run {opener}: {error}. Paste the address into a browser");
    }
    Ok(())
}

pub fn command(pipeline: &PipelineArgs, command: Command) -> Result<()> {
    say(submit(pipeline, command)?)
}

/// Returns what to tell the operator.
pub fn submit(pipeline: &PipelineArgs, command: Command) -> Result<String> {
    if let Some(client) = pipeline.client()? {
        return client.control(&Control::Command(command));
    }
    let ((whole, _lock), (_, root)) = (open_stopped(pipeline)?, pipeline.locate()?);
    let in_unit = |folder: &Folder| {
        let lock = folder.lock()?.with_context(|| folder.in_use())?;
        command.carry_out_stopped(&Store::open(folder, &lock)?)
    };
    match pipeline.stored()? {
        Stored::Many(units) if command.suits_every_unit() => {
            Command::gather(units.into_iter().map(|unit| (unit.part.name, in_unit(&unit.folder))).collect())
        }
        Stored::One(folder) if folder == root => command.carry_out_stopped(&whole),
        _ => in_unit(&pipeline.stored_one()?),
    }
}

pub fn list_letters(pipeline: &PipelineArgs, output: Output) -> Result<()> {
    let mut columns = vec!["id", "time", "plugin", "table", "key", "replaying", "error"];
    let folders = match pipeline.stored()? {
        Stored::One(folder) => vec![(None, folder)],
        Stored::Many(units) => {
            columns.insert(0, "database");
            units.into_iter().map(|unit| (Some(unit.part.name), unit.folder)).collect()
        }
    };
    let mut letters = Vec::new();
    for (unit, folder) in folders {
        for (id, letter, replaying) in Store::read_or_empty(&folder)?.dead_letters()? {
            let mut whole = letters::whole(id, &letter, replaying)?;
            unit.iter().for_each(|unit| whole["database"] = unit.clone().into());
            letters.push(whole);
        }
    }
    output.show(&letters, |letters| {
        let cell = |value: &Value| {
            value.as_str().map_or(value.to_string(), |text| text.split_whitespace().collect::<Vec<_>>().join(" "))
        };
        let rows = letters.iter().map(|letter| columns.iter().map(|name| cell(&letter[name])).collect());
        if letters.is_empty() {
            "no dead letters".into()
        } else {
            table([columns.iter().map(|name| name.to_uppercase()).collect()].into_iter().chain(rows))
        }
    })
}
