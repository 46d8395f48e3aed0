//! `backup` and `recover`.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::json;

use super::args::{PipelineArgs, Recover};
use super::units::{compiled, unit_of};
use super::{say, table};
use crate::pipeline::{Pipeline, Recovered, Recovery, StoredUnit, key_of, source_state, stored_units};
use crate::store::{BackupFolder, Store};
use crate::text::word;

pub fn backup(pipeline: &PipelineArgs, file: &Path) -> Result<()> {
    let (name, folder) = pipeline.locate()?;
    let store =
        Store::read(&folder)?.with_context(|| format!("{name} has never run, so there is nothing to back up"))?;
    // With one database, this is what refuses another's name.
    pipeline.stored()?;
    if let Some(mut units) = stored_units(&folder)? {
        units.retain(|unit| pipeline.database.as_ref().is_none_or(|only| key_of(only) == key_of(&unit.part.name)));
        let backups = BackupFolder::create(file)?;
        store.back_up(&folder, &backups.whole())?;
        let back_up = |StoredUnit { part, folder }: StoredUnit| {
            let saved = || Store::read_or_empty(&folder)?.back_up(&folder, &backups.of_unit(&key_of(&part.name)));
            saved().err().map(|error| format!("\n{part}: {error:#}"))
        };
        let (count, failures) = (units.len(), units.into_iter().filter_map(back_up).collect::<Vec<_>>());
        ensure!(failures.is_empty(), "{} of {count} could not be backed up{}", failures.len(), failures.concat());
        return say(format!("{name} is backed up in {}, with {count} of its databases", file.display()));
    }
    let position = source_state(&store.back_up(&folder, file)?)?.stream.map(|stream| stream.cursor.sent());
    let position = position.map(|after| format!(", as of commit {after}")).unwrap_or_default();
    say(format!("{name} is backed up in {}{position}", file.display()))
}

pub async fn recover(args: Recover) -> Result<()> {
    let recovery = Recovery { from: args.from.clone(), accepts_gap: args.accept_gap };
    let whole = args.pipeline.origin().load()?;
    let units = args.pipeline.each_of(&whole).await?;
    if whole.has_units() {
        return recover_many(&args, recovery, &whole, units).await;
    }
    let recovered = recovery.run(whole).await?;
    args.output.show(&recovered, |recovered| {
        format!("{}. Go on with: lsnpipe run {}", plain(recovered), args.pipeline.label())
    })
}

async fn recover_many(args: &Recover, recovery: Recovery, whole: &Pipeline, units: Vec<Pipeline>) -> Result<()> {
    let (_compiled, parts) = (compiled(whole), Vec::from_iter(units.iter().filter_map(unit_of).cloned()));
    let (found, notes) = recovery.run_units(whole, units, args.pipeline.database.is_none()).await?;
    let (mut reports, mut text, mut failures) = (Vec::new(), String::new(), Vec::new());
    for (part, found) in parts.iter().zip(found) {
        let Ok(found) = found.map_err(|error| failures.push(format!("\n{part}: {error:#}"))) else { continue };
        text +=
            &format!("{}\n{}\n\n", part.name, found.as_ref().map_or("No target holds anything of it".into(), plain));
        reports.push(json!({"unit": part, "recovered": found}));
    }
    text.extend(notes.iter().map(|note| format!("note: {note}\n")));
    text.extend(failures.is_empty().then(|| format!("Go on with: lsnpipe run {}", args.pipeline.label())));
    args.output.show(&json!({"units": reports, "notes": notes}), |_| text)?;
    ensure!(failures.is_empty(), "{} of {} could not be recovered{}", failures.len(), parts.len(), failures.concat());
    Ok(())
}

pub fn plain(Recovered { after, sinks, copies, notes }: &Recovered) -> String {
    let rows = sinks.iter().map(|sink| {
        let guarantee = if sink.exactly_once { "exactly-once" } else { "at-least-once" };
        let from = sink.known_from.as_ref().map_or("-".into(), word);
        vec![sink.name.clone(), sink.position.clone().unwrap_or("-".into()), from, guarantee.into()]
    });
    let heads = ["SINK", "HOLDS UP TO", "KNOWN FROM", "GUARANTEE"].map(String::from).into();
    let stale = copies.iter().map(|copy| {
        let [reason, remedy] = [&copy.reason, &copy.remedy].map(|text| text.as_deref().unwrap_or(""));
        format!("{} in {} is stale: {reason}\n  {}\n", copy.table, copy.sink, remedy.replace('\n', "\n  "))
    });
    let lines = stale.chain(notes.iter().map(|note| format!("note: {note}\n"))).collect::<String>();
    format!("{}{lines}The stream goes on after commit {after}", table([heads].into_iter().chain(rows)))
}
