//! Each part's count and lag, now and over the last hour, for the status page's charts.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::Duration;

use serde::Serialize;

use crate::pipeline::{PartKind, Report};

pub const EVERY: Duration = Duration::from_secs(10);
const KEPT: usize = (3600 / EVERY.as_secs()) as usize + 1;

#[derive(Serialize)]
pub struct Reading {
    kind: PartKind,
    name: String,
    /// Since the host started. A database's falls when one of its snapshots begins again.
    events: u64,
    lag_ms: Option<i64>,
}

pub fn take(report: &Report) -> Vec<Reading> {
    let (source, mut read) = (&report.source, HashMap::<_, u64>::new());
    for table in source.tables.values() {
        *read.entry(table.name.database.to_lowercase()).or_default() += table.rows_snapshotted + table.changes;
    }
    let parts = report.parts.iter().filter(|report| report.unit.is_none()).map(|report| &report.part);
    let databases = parts.filter(|part| part.kind == PartKind::Database).map(|part| {
        let lag = source.measured.map(|_| source.read_lag_ms + source.capture_lag_ms.unwrap_or(0));
        (PartKind::Database, &part.name, read.get(&part.name.to_lowercase()).copied().unwrap_or(0), lag)
    });
    let plugins = report.plugins.iter().map(|plugin| (PartKind::Plugin, &plugin.name, plugin.meter.rows, None));
    let sinks = report.sinks.iter().map(|sink| {
        let lag = sink.freshness_seconds.map(|seconds| (seconds * 1000.0) as i64);
        (PartKind::Sink, &sink.name, sink.status.events, lag)
    });
    let reading = |(kind, name, events, lag_ms)| Reading { kind, name: String::clone(name), events, lag_ms };
    let of_units = report.units.iter().flatten().flat_map(take).filter(|reading| reading.kind == PartKind::Database);
    of_units.chain(databases.chain(plugins).chain(sinks).map(reading)).collect()
}

/// Oldest first. Every series ends at the last of `times`, and that of a newer part is shorter.
#[derive(Default, Serialize)]
pub struct Hour {
    /// UTC milliseconds.
    times: VecDeque<i64>,
    parts: BTreeMap<PartKind, BTreeMap<String, Series>>,
}

#[derive(Default, Serialize)]
struct Series {
    events: VecDeque<u64>,
    lag_ms: VecDeque<Option<i64>>,
}

fn push<T>(values: &mut VecDeque<T>, value: T) {
    if values.len() == KEPT {
        values.pop_front();
    }
    values.push_back(value);
}

impl Hour {
    /// Forgets the parts that have no reading.
    pub fn add(&mut self, time: i64, readings: Vec<Reading>) {
        push(&mut self.times, time);
        let mut old = std::mem::take(&mut self.parts);
        for Reading { kind, name, events, lag_ms } in readings {
            let mut series = old.get_mut(&kind).and_then(|named| named.remove(&name)).unwrap_or_default();
            push(&mut series.events, events);
            push(&mut series.lag_ms, lag_ms);
            self.parts.entry(kind).or_default().insert(name, series);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hour_keeps_the_newest_readings_of_the_parts_that_remain() {
        let (mut hour, last) = (Hour::default(), KEPT as u64 + 9);
        for events in 0..=last {
            let names = ["stays", if events < last { "leaves" } else { "joins" }];
            let reading = |name: &str| Reading { kind: PartKind::Sink, name: name.into(), events, lag_ms: None };
            hour.add(events as i64, names.map(reading).into());
        }
        let sinks = hour.parts[&PartKind::Sink].iter().map(|(name, series)| (&**name, series.events[0]));
        assert_eq!(Vec::from_iter(sinks), [("joins", last), ("stays", 10)]);
        assert_eq!((hour.times[0], hour.times.len()), (10, KEPT));
    }
}
