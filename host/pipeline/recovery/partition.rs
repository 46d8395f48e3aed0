//! Takes over a Kafka partition: makes its state from the targets' receipts, and shuts its last worker out of them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};

use super::renumber;
use super::targets::{self, Reading};
use crate::pipeline::candidate::Candidate;
use crate::pipeline::lease::{self, Note};
use crate::pipeline::problem::{Cause, Problem};
use crate::pipeline::receipt_text::Extent;
use crate::pipeline::spec::{Pipeline, SinkSpec, Start};
use crate::plugin::{Fault, FaultKind, Plugin};
use crate::source::kafka::{Client, Log, Unreachable};
use crate::source::{Bookmark, StreamState};
use crate::store::{Position, Progress, Store};

/// It blocks. Where it fails, it can be run again.
pub async fn take_partition(pipeline: &Pipeline) -> Result<(), Problem> {
    take(pipeline).await.map_err(|error| {
        let cause = match error.downcast_ref::<Fault>() {
            Some(Fault { kind: FaultKind::Transient | FaultKind::TimedOut, .. }) => Cause::Unavailable,
            Some(_) => Cause::SinkFailed,
            None if error.is::<Unreachable>() => Cause::SourceUnreachable,
            None => Cause::SourceRefused,
        };
        Problem::new(cause, error)
    })
}

/// Why a sink that keeps receipts can't be a worker's, if it can't.
pub fn unshared(sink: &Plugin) -> Option<String> {
    lease::refusal(sink).map(|_| {
        format!(
            "the sink {} can't run in a worker, since its receipts would not follow a partition to another worker, or \
             shut the last one out",
            sink.name
        )
    })
}

async fn take(pipeline: &Pipeline) -> Result<()> {
    let options = pipeline.kafka.as_ref().context("its source is not Kafka")?;
    let (partition, folder) = (options.partition.as_ref().context("it has no partition")?, &pipeline.state);
    let lock = folder.lock()?.ok_or_else(|| Fault::new(FaultKind::Transient, "it has not yet stopped"))?;
    let store = Store::open(folder, &lock)?;
    let pipeline = &Candidate::load(&store, pipeline.clone(), None)?.pipeline;
    // Its last worker may still be moving these, and none of them can then be past one that is read later.
    let client = Client::new(options)?;
    let committed = client.committed(partition)?;
    let readings = targets::read(pipeline, &Note::default()).await?;
    let log = client.log(partition)?;

    let (sinks, mut offsets) = (|| pipeline.spec.sinks.iter().zip(&readings), BTreeMap::new());
    for (sink, reading) in sinks() {
        let name = &sink.plugin.name;
        if let Some(why) = unshared(&pipeline.plugins[name].plugin).filter(|_| reading.is_tracked) {
            bail!(why);
        }
        let next = match held(sink, reading, committed, &log)? {
            Some(bookmark) => log.resume(&bookmark, options.accepts_gap)?,
            None => from_oldest(name, &log),
        };
        offsets.insert(name.clone(), next);
    }
    let position = |offset: i64| Position { bookmark: Bookmark::of(&log.at(offset)), plugin_state: 0 };
    let start = offsets.values().copied().min().unwrap_or(log.offsets.start);
    let ahead = offsets.iter().filter(|(_, next)| **next > start).map(|(name, &next)| (name.clone(), position(next)));
    let ahead: BTreeMap<_, _> = ahead.collect();
    let stops = std::collections::BTreeSet::from_iter(ahead.values().map(|position| position.bookmark.after));
    store.forget_progress()?;
    store.set_fact("stream", &StreamState { stops: stops.into_iter().collect(), ..log.at(start) })?;
    store.set_sinks_ahead(&ahead)?;
    renumber(pipeline, &store, &readings)?;

    let epochs = readings.iter().filter_map(|reading| Some(reading.receipt.as_ref()?.contents.epoch));
    let (epoch, delivered) = (epochs.max().unwrap_or(0).saturating_add(1), store.fact("head")?.unwrap_or(0));
    store.set_fact("epoch", &epoch)?;
    for (name, reading) in sinks().map(|(sink, reading)| (&sink.plugin.name, reading)) {
        let receipt = targets::claim(pipeline, name, reading, epoch, Some(position(offsets[name]))).await?;
        store.set_sink(name, Some(&Progress { delivered, receipt }))?;
    }
    store.commit()?;
    tracing::info!("reading {partition} from offset {start}");
    Ok(())
}

/// None where the sink is to have all that the partition holds.
fn held(sink: &SinkSpec, reading: &Reading, committed: Option<i64>, log: &Log) -> Result<Option<Bookmark>> {
    let (name, partition) = (&sink.plugin.name, &log.partition);
    if reading.has_overrun {
        tracing::warn!("the sink {name} holds some messages of {partition} past its receipt, and will get them again");
    }
    let groups = committed.map(|offset| Bookmark::of(&log.at(offset)));
    Ok(match (reading.receipt.as_ref().map(|receipt| receipt.contents.extent), sink.start) {
        (Some(Extent::Through(position)), _) if position.bookmark.is_in(&partition.to_string()) => {
            Some(position.bookmark)
        }
        (Some(_), _) => bail!("the sink {name} has a receipt that is not of {partition}. Give the sink a new `name`"),
        (None, _) if !reading.is_tracked => groups,
        (None, Some(Start::Now)) => groups,
        (None, None) if committed.is_some_and(|offset| offset > 0) => bail!(
            "the target of the sink {name} has no receipt for {partition}, though the group has read it: the sink is \
             new, or its target has lost its rows. Give it start = \"snapshot\" for all that the topic holds, or \
             start = \"now\" to go on from the group's offset"
        ),
        (None, _) => None,
    })
}

fn from_oldest(sink: &str, Log { partition, offsets, .. }: &Log) -> i64 {
    if offsets.start > 0 {
        tracing::warn!("{partition} begins at offset {}, so the sink {sink} lacks what was before", offsets.start);
    }
    offsets.start
}
