//! The report in Prometheus's text format.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use prometheus::proto::MetricFamily;
use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};

use crate::pipeline::{CopyState, Health, Part, Report, State};
use crate::source::TableStatus;
use crate::text::word;

/// With the label that names its unit, where it has one.
struct Metrics(Registry, Option<String>);

type OfTable = fn(&TableStatus) -> f64;
type Sample<'a> = (Vec<&'a str>, f64);

impl Metrics {
    fn new(pipeline: &str, unit: Option<&Part>) -> Result<Self> {
        let mut labels = HashMap::from([("pipeline".into(), pipeline.into())]);
        labels.extend(unit.map(|unit| (word(&unit.kind), unit.name.clone())));
        Ok(Metrics(Registry::new_custom(Some("lsnpipe".into()), Some(labels))?, unit.map(|unit| word(&unit.kind))))
    }

    /// A name that ends in `_total` is a counter.
    fn add<'a>(
        &self,
        name: &str,
        help: &str,
        labels: &[&str],
        samples: impl IntoIterator<Item = Sample<'a>>,
    ) -> Result<()> {
        // A table's first label is its database, which a database's unit has given already.
        let given = usize::from(labels.first().is_some_and(|first| self.1.as_deref() == Some(first)));
        let samples = samples.into_iter().map(|(mut values, value)| (values.split_off(given), value));
        let (options, labels) = (Opts::new(name, help), &labels[given..]);
        if name.ends_with("_total") {
            let family = CounterVec::new(options, labels)?;
            samples.for_each(|(values, count)| family.with_label_values(&values).inc_by(count));
            return Ok(self.0.register(Box::new(family))?);
        }
        let family = GaugeVec::new(options, labels)?;
        samples.for_each(|(values, level)| family.with_label_values(&values).set(level));
        Ok(self.0.register(Box::new(family))?)
    }

    fn one(&self, name: &str, help: &str, value: Option<f64>) -> Result<()> {
        self.add(name, help, &[], value.map(|value| (Vec::new(), value)))
    }
}

fn seconds(millis: i64) -> f64 {
    millis as f64 / 1000.0
}

/// The first nine are Flink CDC's gauges.
const TABLES: [(&str, &str, OfTable); 11] = [
    ("is_snapshotting", "Whether the table is being snapshotted", |table| table.snapshotting.into()),
    ("is_stream_reading", "Whether the table's changes are being read", |table| table.streaming.into()),
    ("num_tables_snapshotted", "1 once the table needs no more snapshot", |table| (!table.snapshotting).into()),
    ("num_tables_remaining", "1 while the table awaits its snapshot's end", |table| table.snapshotting.into()),
    ("num_snapshot_splits_processed", "Chunks begun", |table| table.chunks_read as f64),
    ("num_snapshot_splits_remaining", "Chunks not yet begun, estimated", |table| {
        table.chunks_estimated.saturating_sub(table.chunks_read) as f64
    }),
    ("num_snapshot_splits_finished", "Chunks emitted", |table| table.chunks_emitted as f64),
    ("snapshot_start_time_seconds", "When the snapshot began, or 0", |table| {
        seconds(table.snapshot_started.unwrap_or(0))
    }),
    ("snapshot_end_time_seconds", "When the snapshot ended, or 0", |table| seconds(table.snapshot_ended.unwrap_or(0))),
    ("snapshot_rows_total", "Rows read by the snapshot", |table| table.rows_snapshotted as f64),
    ("changes_total", "Changes read from the log", |table| table.changes as f64),
];

fn add_states(metrics: &Metrics, report: &Report) -> Result<()> {
    let words: Vec<_> = report.parts.iter().map(|report| (word(&report.part.kind), word(&report.state))).collect();
    let parts = || report.parts.iter().zip(&words);
    let states = parts().map(|(report, (kind, state))| (vec![&**kind, &report.part.name, state], 1.0));
    metrics.add("part_state", "1 for the state that each part is in", &["kind", "name", "state"], states)?;
    let problems = parts().filter_map(|(report, (kind, _))| {
        Some((
            vec![&**kind, &report.part.name, report.summary.as_deref()?, report.remedy.as_deref().unwrap_or("")],
            1.0,
        ))
    });
    metrics.add(
        "part_problem",
        "1 for each part that is retrying or paused",
        &["kind", "name", "cause", "remedy"],
        problems,
    )?;
    let paused = report.parts.iter().filter(|report| report.state == State::Paused).count();
    metrics.one("paused_parts", "Parts that wait for an operator", Some(paused as f64))?;
    let stale = report.copies.iter().filter(|copy| copy.state == CopyState::Stale).count();
    metrics.one("stale_copies", "Copies that may be wrong", Some(stale as f64))?;
    let words: Vec<_> = report.copies.iter().map(|copy| word(&copy.state)).collect();
    let copies = report
        .copies
        .iter()
        .zip(&words)
        .map(|(copy, state)| (vec![&*copy.sink, &copy.table, state, copy.reason.as_deref().unwrap_or("")], 1.0));
    metrics.add("copy_state", "1 for the state that each copy is in", &["sink", "table", "state", "reason"], copies)
}

pub fn encode_standby(pipeline: &str, is_ready: bool) -> Result<String> {
    let metrics = Metrics::new(pipeline, None)?;
    metrics.one("standby", "1 while this host waits for the lease", Some(1.0))?;
    metrics.one("healthy", "Whether /health passes", Some(is_ready.into()))?;
    Ok(TextEncoder::new().encode_to_string(&metrics.0.gather())?)
}

/// Of many units, each series is one unit's, so that summing counts nothing twice.
pub fn encode(report: &Report) -> Result<String> {
    let Some(units) = &report.units else { return Ok(TextEncoder::new().encode_to_string(&gather(report)?)?) };
    let whole = Metrics::new(&report.name, None)?;
    whole.one("units", "How many databases the host has", Some(units.len() as f64))?;
    whole.one("all_healthy", "Whether /health passes", Some(report.health.is_good().into()))?;
    let mut families = BTreeMap::<String, MetricFamily>::new();
    for mut family in units.iter().map(gather).collect::<Result<Vec<_>>>()?.concat().into_iter().chain(whole.0.gather())
    {
        match families.get_mut(family.name()) {
            Some(all) => all.mut_metric().extend(family.take_metric()),
            None => _ = families.insert(family.name().into(), family),
        }
    }
    Ok(TextEncoder::new().encode_to_string(&Vec::from_iter(families.into_values()))?)
}

fn gather(report: &Report) -> Result<Vec<MetricFamily>> {
    let metrics = Metrics::new(&report.name, report.unit.as_ref())?;
    let (source, plugins, sinks) = (&report.source, &report.plugins, &report.sinks);
    for (name, help, value) in TABLES {
        let samples = source
            .tables
            .values()
            .map(|table| (vec![&*table.name.database, &table.name.schema, &table.name.name], value(table)));
        metrics.add(name, help, &["database", "schema", "table"], samples)?;
    }
    metrics.one("healthy", "Whether /health passes", Some(report.health.is_good().into()))?;
    metrics.one(
        "capture_stopped",
        "Whether the CDC capture job has stopped",
        Some(source.capture_stopped.is_some().into()),
    )?;
    metrics.one(
        "source_connected",
        "Whether SQL Server is connected",
        Some((source.error.is_none() && report.health != Health::Starting).into()),
    )?;
    metrics.one(
        "capture_lag_seconds",
        "How far the capture job is behind the database",
        source.capture_lag_ms.map(seconds),
    )?;
    metrics.one("read_lag_seconds", "How far lsnpipe is behind the capture job", Some(seconds(source.read_lag_ms)))?;
    metrics.one(
        "retention_left_seconds",
        "How long until cleanup would reach the cursor",
        source.retention_left_ms.map(seconds),
    )?;
    metrics.one(
        "outbox_bytes",
        "Size of the entries that some sink has yet to commit",
        Some(report.outbox_bytes as f64),
    )?;
    metrics.one(
        "outbox_limit_bytes",
        "Outbox size at which the source waits",
        Some(report.outbox_limit_bytes as f64),
    )?;
    metrics.one("dead_letters", "Dead letters held", Some(report.dead_letters as f64))?;
    let by_plugin = |name: &str, help: &str, value: fn(&crate::plugin::Meter) -> f64| {
        metrics.add(name, help, &["plugin"], plugins.iter().map(|plugin| (vec![&*plugin.name], value(&plugin.meter))))
    };
    by_plugin("plugin_calls_total", "Calls into the plugin", |meter| meter.calls as f64)?;
    by_plugin("plugin_rows_total", "Rows given to the plugin", |meter| meter.rows as f64)?;
    by_plugin("plugin_seconds_total", "Time spent in the plugin", |meter| meter.seconds)?;
    by_plugin("plugin_errors_total", "Calls that failed", |meter| meter.errors as f64)?;
    let counters = plugins.iter().flat_map(|plugin| {
        plugin.meter.counters.iter().map(|(name, &count)| (vec![&*plugin.name, name], count as f64))
    });
    metrics.add("plugin_reported_total", "What the plugin itself counts", &["plugin", "metric"], counters)?;
    let by_sink = |name: &str, help: &str, value: fn(&crate::pipeline::SinkReport) -> f64| {
        metrics.add(name, help, &["sink"], sinks.iter().map(|sink| (vec![&*sink.name], value(sink))))
    };
    by_sink("sink_events_total", "Events committed", |sink| sink.status.events as f64)?;
    by_sink("sink_errors_total", "Failed attempts", |sink| sink.status.errors as f64)?;
    by_sink("sink_behind_entries", "Outbox entries yet to be committed", |sink| sink.behind as f64)?;
    by_sink("sink_failing", "Whether the sink is retrying or paused", |sink| sink.error.is_some().into())?;
    let ages = sinks.iter().filter_map(|sink| Some((vec![&*sink.name], sink.freshness_seconds?)));
    metrics.add(
        "sink_freshness_seconds",
        "How old, at the source, the oldest change that the sink lacks can be",
        &["sink"],
        ages,
    )?;
    add_states(&metrics, report)?;
    Ok(metrics.0.gather())
}
