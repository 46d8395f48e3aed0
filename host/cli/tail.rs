//! `tail`.

use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};

use super::args::Tail;
use super::recording::Recorder;
use super::run::Stop;
use crate::event::{Entry, Kind, Place};
use crate::pipeline::{Embedded, Pipeline, PluginSpec, Running, SinkSpec};
use crate::plugin::{Code, Delivery};
use crate::source::FenceChoice;
use crate::store::{Folder, Store};

/// A state folder that holds only a copy of the plugins' state.
fn copy_state(pipeline: &Pipeline) -> Result<tempfile::TempDir> {
    let (real, scratch) = (Store::read_or_empty(&pipeline.state)?, tempfile::tempdir()?);
    let folder = Folder(scratch.path().into());
    let lock = folder.lock()?.context("the temporary folder is in use")?;
    let copy = Store::open(&folder, &lock)?;
    for name in pipeline.stages.iter().map(|stage| &stage.plugin.name) {
        real.plugin_state(name)?.iter().try_for_each(|(key, value)| copy.set_plugin_state(name, key, Some(value)))?;
    }
    copy.commit().map(|()| scratch)
}

/// The pipeline on another state folder, with none of its sinks, and no marker written to the database.
fn look_only(mut pipeline: Pipeline, state: &Path) -> Result<Embedded> {
    pipeline.sinks = vec![SinkSpec::new(PluginSpec {
        name: "lsnpipe-tail".into(),
        ..PluginSpec::new(Code::Bundled("print".into()), "{}")
    })];
    pipeline.source.fence = FenceChoice::None;
    pipeline.outbox_limit = 64 << 20;
    let feed = Embedded::start(pipeline, Some(state.into()), false)?;
    feed.attend(async |host| {
        if let Ok(stop) = Stop::listen() {
            stop.attend(Running::One(host)).await;
        }
    });
    Ok(feed)
}

pub fn tail(args: Tail) -> Result<()> {
    let mut pipeline = super::block_on(args.pipeline.load_one())?.with_swaps()?;
    pipeline.stages.retain(|_| !args.raw);
    let mut recorder = args.record.as_deref().map(Recorder::create).transpose()?;
    let state = copy_state(&pipeline)?;
    let (mut feed, mut left) = (look_only(pipeline, state.path())?, args.limit.unwrap_or(usize::MAX));
    while left > 0
        && let Some(delivery) = feed.next()?
    {
        let batches = &delivery.entry.batches;
        let mut ends = delivery
            .order
            .iter()
            .filter(|place| batches[place.batch as usize].kinds[place.row as usize] != Kind::UpdateBefore);
        let last = ends.by_ref().take(left).inspect(|_| left -= 1).last().map_or(0, |place| place.number);
        let batches: Vec<_> = batches
            .iter()
            .map(|batch| batch.select((0..batch.len()).filter(|&row| batch.origins[row].place <= last)))
            .collect();
        recorder.iter_mut().try_for_each(|recorder| recorder.add(&batches))?;
        let (order, entry) = (Place::order(&batches), Entry { batches, ..*delivery.entry }.into());
        let shown = Delivery::new(String::new(), entry, order, delivery.format.clone());
        match std::io::stdout().write_all(&shown.joined(None, b"\n")) {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            written => written?,
        }
    }
    Ok(())
}
