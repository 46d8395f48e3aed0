//! `verify`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::args::Verify;
use super::run::Stop;
use super::units::{compiled, unit_of, within};
use super::{block_on, control};
use crate::pipeline::{Command, Comparison, Host, Ledger, Pipeline, Repair, RunOptions, Verdict, Verification};
use crate::store::Store;
use crate::text::shell_word;

pub fn verify(mut args: Verify) -> Result<()> {
    let (whole, scratch) = (args.pipeline.origin().load()?, tempfile::tempdir()?);
    remove_at_signal(scratch.path().into());
    let (units, _compiled) = (block_on(args.pipeline.each_of(&whole))?, compiled(&whole));
    if !whole.has_units() || args.pipeline.database.is_some() {
        return units.into_iter().try_for_each(|written| verify_one(&args, written, scratch.path()));
    }
    let (count, mut failures) = (units.len(), Vec::new());
    for written in units {
        args.pipeline.database = Some(written.source.server.database.clone());
        let own = tempfile::tempdir_in(scratch.path())?;
        failures.extend(within(&written, verify_one(&args, written.clone(), own.path())).err());
    }
    let lines: String = failures.iter().map(|error| format!("\n{error:#}")).collect();
    ensure!(failures.is_empty(), "{} of {count} databases could not be shown to be identical{lines}", failures.len());
    Ok(())
}

fn verify_one(args: &Verify, written: Pipeline, scratch: &Path) -> Result<()> {
    let pipeline = written.clone().with_swaps()?;
    if args.repair {
        Store::read(&pipeline.state)?
            .with_context(|| format!("{} has never run, so there is nothing to repair", pipeline.name))?;
    }
    // With overrides or --skip, it compares something else than the pipeline makes.
    let is_as_run = args.skip.is_empty() && args.pipeline.locate().is_ok();
    let ledger = Ledger::load(&Store::read_or_empty(&pipeline.state)?)?;
    let mut verification = Verification::run(&pipeline, scratch, &args.skip, args.repair)?;
    let repairs = if args.repair { verification.repairs()? } else { Vec::new() };
    let queued = !repairs.is_empty() && !deliver(args, written, repairs)?;
    if args.repair && !queued {
        verification.confirm_repairs()?;
    }
    if let Some(verified) = Command::verified(&ledger, &verification.comparisons).filter(|_| is_as_run) {
        control::submit(&args.pipeline, verified)?;
    }
    let whose = unit_of(&pipeline).map(|unit| format!("{}: ", unit.name)).unwrap_or_default();
    verification.comparisons.iter_mut().for_each(|one| one.unit = unit_of(&pipeline).map(|unit| unit.name.clone()));
    args.output.show(&verification.comparisons, |all| all.iter().map(|one| whose.clone() + &plain(one)).collect())?;
    let unequal = verification.comparisons.iter().filter(|comparison| comparison.verdict != Verdict::Equal);
    let mut advice: Vec<String> = Vec::new();
    for line in unequal.map(|comparison| advise(comparison, &pipeline.source.label, args.repair, queued)) {
        advice.extend(Some(line).filter(|line| !advice.contains(line)));
    }
    match verification.comparisons.iter().map(Comparison::differences).sum::<u64>() {
        _ if advice.is_empty() => Ok(()),
        0 => bail!("not every table could be shown to be identical\n{}", advice.join("\n")),
        count => bail!("rows that differ: {count}\n{}", advice.join("\n")),
    }
}

/// The folder holds unmasked rows.
fn remove_at_signal(folder: PathBuf) {
    std::thread::spawn(move || {
        block_on(async {
            Stop::listen()?.signalled().await;
            let _ = std::fs::remove_dir_all(folder);
            std::process::exit(1)
        }) as Result<()>
    });
}

/// Returns false where the repairs must wait for the next run.
fn deliver(args: &Verify, pipeline: Pipeline, repairs: Vec<Repair>) -> Result<bool> {
    repairs
        .into_iter()
        .try_for_each(|repair| control::submit(&args.pipeline, Command::Repair(repair.into())).map(drop))?;
    if pipeline.whole_state().is_locked()? {
        return Ok(true);
    }
    // A sink that is granted nothing writes to standard output, where its reader is not listening now.
    if pipeline.sinks.iter().any(|sink| sink.plugin.grants.name_no_target()) {
        return Ok(false);
    }
    // No host may start on the whole state folder meanwhile.
    let _lock =
        pipeline.unit.as_ref().map(|unit| unit.whole.lock()?.with_context(|| unit.whole.in_use())).transpose()?;
    block_on(async {
        Host::start(pipeline, RunOptions { until_caught_up: true, ..RunOptions::default() }).await?.finish().await
    })?;
    Ok(true)
}

fn advise(comparison: &Comparison, pipeline: &str, repairing: bool, queued: bool) -> String {
    let Comparison { sink, table, sources, looked_up, .. } = comparison;
    let tables = sources.iter().map(|name| shell_word(name)).collect::<Vec<_>>().join(" ");
    let resync = format!("lsnpipe resync {pipeline} {tables} --sink {}", shell_word(sink));
    match comparison.verdict {
        _ if comparison.problem.is_some() => format!("To copy {table} afresh, run: {resync}"),
        Verdict::Unknown => "Some changes have not reached the target. Run the pipeline, and then verify again".into(),
        _ if !repairing => format!("To mend them, run: lsnpipe verify {pipeline} --repair"),
        _ if queued && *looked_up >= comparison.differences() => "They will be mended at the next `lsnpipe run`".into(),
        _ => format!("Looking rows up can't mend all of {table}. Run: {resync}"),
    }
}

fn plain(comparison: &Comparison) -> String {
    let Comparison { sink, table, rows, changed, missing, extra, behind, looked_up, .. } = comparison;
    let verdict = match (&comparison.problem, comparison.verdict) {
        (Some(problem), _) => format!("not compared: {problem}"),
        (_, Verdict::Equal) => format!("{rows} rows, identical"),
        _ => format!("{rows} rows, {changed} changed, {missing} missing, {extra} extra"),
    };
    let skipped = comparison.skipped_columns.join(", ");
    let notes = [
        (*behind > 0).then(|| format!("rows with changes on their way: {behind}")),
        (*looked_up > 0).then(|| format!("rows looked up again: {looked_up}")),
        (!skipped.is_empty()).then(|| format!("skipped, because they may not come out the same twice: {skipped}")),
    ];
    let lines = notes.iter().flatten().chain(&comparison.examples).map(|line| format!("  {line}\n"));
    format!("{sink}: {table}: {verdict}\n") + &lines.collect::<String>()
}
