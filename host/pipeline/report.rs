//! What a pipeline says of itself, for `status`, `/metrics` and `/health`.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::host::Host;
use super::ledger::{CopyReport, View};
use super::problem::{Part, PartKind};
use super::sink::SinkStatus;
use super::supervisor::{PartReport, State};
use super::{now_ms, source_state, worker};
use crate::plugin::{Meter, Role};
use crate::source::{self, Phase, TableStatus};
use crate::store::{Store, Version};

#[derive(Serialize, Deserialize)]
pub struct Report {
    pub name: String,
    /// Where it is the report of one unit of many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<Part>,
    pub health: Health,
    /// What is wrong, where something is. It holds no row data.
    pub problem: Option<String>,
    pub parts: Vec<PartReport>,
    pub copies: Vec<CopyReport>,
    pub source: source::Status,
    pub outbox_bytes: u64,
    pub outbox_limit_bytes: u64,
    pub dead_letters: u64,
    pub plugins: Vec<PluginReport>,
    pub sinks: Vec<SinkReport>,
    /// Where it sums up many.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub units: Option<Vec<Report>>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Starting,
    Flowing,
    Idle,
    Paused,
    CaptureStopped,
    SinkBlocked,
    PluginBlocked,
    Disconnected,
    NotRunning,
}

impl Health {
    pub fn is_good(self) -> bool {
        matches!(self, Health::Starting | Health::Flowing | Health::Idle)
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PluginReport {
    pub name: String,
    pub role: Option<Role>,
    #[serde(rename = "use")]
    pub code: String,
    pub hash: String,
    /// The last commit before this version took over.
    pub after: String,
    #[serde(flatten)]
    pub meter: Meter,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SinkReport {
    pub name: String,
    /// Outbox entries that it has yet to commit.
    pub behind: i64,
    /// How old, at the source, the oldest change that it lacks can be.
    pub freshness_seconds: Option<f64>,
    /// Why it is not running.
    pub error: Option<String>,
    /// When the step that it is in began, in UTC milliseconds.
    pub busy_since: Option<i64>,
    #[serde(flatten)]
    pub status: SinkStatus,
}

impl PluginReport {
    fn new(name: &str, version: &Version) -> Self {
        let file = || version.file.as_ref().map(|file| file.display().to_string());
        let (code, hash, after) =
            (version.bundled.clone().or_else(file).unwrap_or_default(), version.hash.clone(), version.after.clone());
        PluginReport { name: name.into(), role: None, meter: Meter::default(), code, hash, after }
    }
}

/// The worst of the parts' problems.
pub fn trouble(parts: &[PartReport]) -> Option<(Health, String)> {
    let worst = [State::Paused, State::Retrying]
        .into_iter()
        .find_map(|state| parts.iter().find(|report| report.state == state))?;
    let (part, why) = (&worst.part, worst.summary.as_deref().unwrap_or(""));
    Some(match (worst.state, part.kind) {
        (State::Paused, _) => (Health::Paused, format!("{part} is paused: {why}")),
        (_, PartKind::Sink) => (Health::SinkBlocked, format!("{part} is blocked: {why}")),
        (_, PartKind::Plugin) => (Health::PluginBlocked, format!("{part} is blocked: {why}")),
        _ => (Health::Disconnected, why.into()),
    })
}

impl Host {
    pub fn report(&self) -> Result<Report> {
        let (pipeline, parts, store) = (self.pipeline(), self.supervisor().report(), self.reader()?);
        let (mut source, ready, progress) = (self.source_status(), self.outbox().ready(), self.outbox().sinks());
        // A source that waits for the outbox or the server measures nothing, and falls behind all the while.
        let usual = pipeline.spec.source.idle_poll_interval + Duration::from_secs(1);
        let unmeasured = source.measured.map_or(0, |at| at.elapsed().saturating_sub(usual).as_millis() as i64);
        source.read_lag_ms += unmeasured;
        source.retention_left_ms.iter_mut().for_each(|left| *left -= unmeasured);
        let of = |kind: PartKind, name: &str| parts.iter().find(|report| report.part == kind.named(name));
        source.error =
            of(PartKind::Database, &pipeline.spec.source.server.database).and_then(|report| report.cause.clone());
        let source_lag = source.measured.map(|_| source.read_lag_ms + source.capture_lag_ms.unwrap_or(0));
        let mut sinks = Vec::new();
        for (name, delivered) in progress.iter().map(|(name, progress)| (name, progress.delivered)) {
            let waiting = store.entry_time(delivered + 1)?.map(|time| (now_ms() - time).max(0));
            let part = of(PartKind::Sink, name);
            sinks.push(SinkReport {
                name: name.clone(),
                behind: (ready - delivered).max(0),
                freshness_seconds: waiting.max(source_lag).map(|millis| millis as f64 / 1000.0),
                error: part.and_then(|report| report.cause.clone()),
                busy_since: part.and_then(|report| report.busy_since),
                status: self.sink_status(name),
            });
        }
        let is_flowing = source.phase == Phase::Snapshot
            || source.read_lag_ms > 0
            || sinks.iter().any(|sink| sink.behind > 0)
            || source.last_change.is_some_and(|time| now_ms() - time < 10_000);
        let (health, problem) =
            match trouble(&parts).or_else(|| Some((Health::CaptureStopped, source.capture_stopped.clone()?))) {
                Some((health, problem)) => (health, Some(problem)),
                None if source.phase == Phase::Starting => (Health::Starting, None),
                None => (if is_flowing { Health::Flowing } else { Health::Idle }, None),
            };
        let newest: BTreeMap<_, _> = store.versions()?.into_iter().rev().collect();
        let plugins =
            pipeline.spec.plugins().map(|(spec, _)| &pipeline.plugins[&spec.name]).map(|loaded| PluginReport {
                role: Some(loaded.plugin.module.role),
                hash: loaded.plugin.module.hash.clone(),
                meter: loaded.plugin.meter.lock().clone(),
                ..PluginReport::new(&loaded.plugin.name, newest.get(&loaded.plugin.name).unwrap_or(&loaded.version))
            });
        let delivered = |sink: &str| progress.get(sink).map_or(0, |progress| progress.delivered);
        let mut copies = View::read(&store)?.report(&pipeline.spec.source.label, delivered);
        for copy in &mut copies {
            pipeline.spec.kafka.iter().for_each(|_| worker::describe(copy));
            if let Some(sink) = of(PartKind::Sink, &copy.sink).filter(|sink| sink.disowns_target) {
                copy.doubt_target(sink.remedy.clone());
            }
        }
        Ok(Report {
            name: pipeline.spec.name.clone(),
            unit: pipeline.spec.unit.as_ref().map(|unit| unit.part.clone()),
            units: None,
            plugins: plugins.collect(),
            copies,
            dead_letters: store.count_dead_letters()?,
            outbox_bytes: self.outbox().bytes(),
            outbox_limit_bytes: pipeline.spec.outbox_limit,
            health,
            problem,
            parts,
            source,
            sinks,
        })
    }
}

impl Report {
    pub fn empty(name: String, health: Health) -> Self {
        let (unit, units, problem, parts, copies, source, plugins, sinks) = Default::default();
        let (outbox_bytes, outbox_limit_bytes, dead_letters) = (0, 0, 0);
        Report {
            name,
            unit,
            health,
            problem,
            parts,
            copies,
            source,
            outbox_bytes,
            outbox_limit_bytes,
            dead_letters,
            plugins,
            sinks,
            units,
        }
    }

    /// What the state file alone can tell. `label` is how commands name the pipeline.
    pub fn stopped(name: String, label: &str, store: &Store) -> Result<Self> {
        let (state, index, progress) =
            (source_state(store)?, store.outbox_index()?, BTreeMap::from_iter(store.sinks()?));
        let paused =
            state.tables.values().filter_map(|table| Some(PartReport::of_paused_table(&table.name, table.paused()?)));
        let parts = paused.collect();
        let tables = state.tables.into_iter().map(|(id, table)| {
            let (snapshotting, streaming) = (table.snapshot().is_some(), table.is_streamed());
            (id, TableStatus { name: table.name, snapshotting, streaming, ..TableStatus::default() })
        });
        let view = View::read(store)?;
        let mut copies = view.report(label, |sink| progress.get(sink).map_or(0, |progress| progress.delivered));
        copies
            .iter_mut()
            .filter(|_| state.stream.as_ref().is_some_and(|it| it.is_partition))
            .for_each(worker::describe);
        let newest: BTreeMap<_, _> = store.versions()?.into_iter().rev().collect();
        let sink = |(name, progress): (&String, &crate::store::Progress)| SinkReport {
            name: name.clone(),
            behind: index.iter().filter(|entry| entry.sequence > progress.delivered).count() as i64,
            freshness_seconds: None,
            error: None,
            busy_since: None,
            status: SinkStatus::default(),
        };
        Ok(Report {
            unit: None,
            units: None,
            health: Health::NotRunning,
            problem: None,
            copies,
            source: source::Status {
                phase: Phase::Stopped,
                cursor: view.ledger.position,
                tables: tables.collect(),
                ..source::Status::default()
            },
            outbox_bytes: index.iter().map(|entry| entry.size).sum(),
            outbox_limit_bytes: 0,
            dead_letters: store.count_dead_letters()?,
            plugins: newest.iter().map(|(name, version)| PluginReport::new(name, version)).collect(),
            sinks: progress.iter().map(sink).collect(),
            name,
            parts,
        })
    }
}
