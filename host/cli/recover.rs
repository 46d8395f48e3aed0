//! `backup` and `recover`.

use std::path::Path;

use anyhow::{Context, Result};

use super::args::{PipelineArgs, Recover};
use super::{say, table};
use crate::pipeline::{Recovered, Recovery, source_state};
use crate::store::Store;
use crate::text::word;

pub fn backup(pipeline: &PipelineArgs, file: &Path) -> Result<()> {
    let (name, folder) = (pipeline.locate()?.0, pipeline.stored_one()?);
    let store =
        Store::read(&folder)?.with_context(|| format!("{name} has never run, so there is nothing to back up"))?;
    let position = source_state(&store.back_up(&folder, file)?)?.stream.map(|stream| stream.cursor.sent());
    let position = position.map(|after| format!(", as of commit {after}")).unwrap_or_default();
    say(format!("{name} is backed up in {}{position}", file.display()))
}

pub async fn recover(args: Recover) -> Result<()> {
    let recovery = Recovery { from: args.from, accepts_gap: args.accept_gap };
    let recovered = recovery.run(args.pipeline.load_one().await?).await?;
    args.output.show(&recovered, |recovered| {
        format!("{}. Go on with: lsnpipe run {}", plain(recovered), args.pipeline.label())
    })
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
