//! The reports of many units as one.

use std::collections::BTreeMap;

use anyhow::Result;

use super::set::{Seat, Units};
use super::stored::StoredUnit;
use crate::pipeline::problem::{Cause, Part, PartKind, Problem};
use crate::pipeline::report::{Health, PluginReport, Report, SinkReport, trouble};
use crate::pipeline::supervisor::{PartReport, State};
use crate::source::{Phase, Status};
use crate::store::Store;

impl Units {
    pub fn report(&self) -> Report {
        let own = self.own_parts();
        let units = self.seats().iter().map(|seat| self.report_with(seat, &own)).collect();
        let mut all = Report::of_units(self.pipeline().spec.name.clone(), units, Health::Idle);
        let servers = own.into_values().filter(|it| it.part.kind == PartKind::Server && it.state != State::Running);
        let servers: Vec<_> = servers.collect();
        if let Some((health, problem)) = trouble(&servers).filter(|_| all.health.is_good()) {
            (all.health, all.problem) = (health, Some(problem));
        }
        all.parts.splice(..0, servers);
        let letters = |unit: &StoredUnit| Store::read(&unit.folder).ok()??.count_dead_letters().ok();
        all.dead_letters += super::partitions::left(self).iter().filter_map(letters).sum::<u64>();
        all
    }

    pub fn report_of(&self, name: &str) -> Result<Report> {
        Ok(self.report_with(&*self.seat(name)?, &self.own_parts()))
    }

    fn own_parts(&self) -> BTreeMap<Part, PartReport> {
        self.supervisor.report().into_iter().map(|report| (report.part.clone(), report)).collect()
    }

    /// One whose state file can't be read must not hide the others.
    fn report_with(&self, seat: &Seat, own: &BTreeMap<Part, PartReport>) -> Report {
        let part = match seat.host().map(|host| host.report()) {
            Some(Ok(report)) => return report,
            Some(Err(error)) => Some(PartReport::of_problem(&seat.part, &Problem::new(Cause::UnitFailed, error))),
            None => own.get(&seat.part).cloned(),
        };
        let parts = Vec::from_iter(part);
        let (health, problem) = trouble(&parts).map_or((Health::Starting, None), |(health, why)| (health, Some(why)));
        let name = self.pipeline().spec.name.clone();
        let source = Status { error: parts.first().and_then(|part| part.cause.clone()), ..Status::default() };
        Report { unit: Some(seat.part.clone()), problem, parts, source, ..Report::empty(name, health) }
    }
}

/// Worst first.
const HEALTHS: [Health; 9] = {
    use Health::*;
    [Paused, CaptureStopped, SinkBlocked, PluginBlocked, Disconnected, Starting, Flowing, Idle, NotRunning]
};

impl Report {
    /// Counts are summed, and lags are the worst. Tables and copies are only in each unit's own report.
    /// `when_none` is the health of a set with no units.
    pub fn of_units(name: String, units: Vec<Report>, when_none: Health) -> Report {
        let worst = HEALTHS.iter().find_map(|health| units.iter().find(|unit| unit.health == *health));
        let mut all = Report::empty(name, worst.map_or(when_none, |unit| unit.health));
        let ill = units.iter().filter(|unit| unit.problem.is_some()).count();
        all.problem = worst.and_then(|unit| {
            let others = if ill > 1 { format!(" (and {} more)", ill - 1) } else { String::new() };
            Some(format!("{}{others}: {}", unit.unit.as_ref()?.name, unit.problem.as_ref()?))
        });
        let phases = [Phase::Reconnecting, Phase::Starting, Phase::Snapshot, Phase::Stream];
        let phase = phases.into_iter().find(|phase| units.iter().any(|unit| unit.source.phase == *phase));
        all.source.phase = phase.unwrap_or(if when_none.is_good() { Phase::Stream } else { Phase::Stopped });
        units.iter().for_each(|unit| all.take_in(unit));
        Report { units: Some(units), ..all }
    }

    fn take_in(&mut self, unit: &Report) {
        let name = unit.unit.as_ref().map(|part| part.name.clone());
        let failing = unit.parts.iter().filter(|report| report.state != State::Running);
        self.parts.extend(failing.map(|report| PartReport { unit: name.clone(), ..report.clone() }));
        let (all, own) = (&mut self.source, &unit.source);
        all.read_lag_ms = all.read_lag_ms.max(own.read_lag_ms);
        all.capture_lag_ms = all.capture_lag_ms.max(own.capture_lag_ms);
        all.last_change = all.last_change.max(own.last_change);
        all.retention_left_ms = all.retention_left_ms.into_iter().chain(own.retention_left_ms).min();
        self.outbox_bytes += unit.outbox_bytes;
        self.outbox_limit_bytes += unit.outbox_limit_bytes;
        self.dead_letters += unit.dead_letters;
        for plugin in &unit.plugins {
            match self.plugins.iter_mut().find(|other| other.name == plugin.name) {
                Some(sum) => add_plugin(sum, plugin),
                None => self.plugins.push(PluginReport { after: String::new(), ..plugin.clone() }),
            }
        }
        for sink in &unit.sinks {
            match self.sinks.iter_mut().find(|other| other.name == sink.name) {
                Some(sum) => add_sink(sum, sink),
                None => self.sinks.push(sink.clone()),
            }
        }
    }
}

fn add_plugin(PluginReport { meter: sum, .. }: &mut PluginReport, PluginReport { meter, .. }: &PluginReport) {
    sum.calls += meter.calls;
    sum.rows += meter.rows;
    sum.seconds += meter.seconds;
    sum.errors += meter.errors;
    meter.counters.iter().for_each(|(name, count)| *sum.counters.entry(name.clone()).or_default() += count);
}

fn add_sink(sum: &mut SinkReport, sink: &SinkReport) {
    sum.behind += sink.behind;
    sum.freshness_seconds = sum.freshness_seconds.into_iter().chain(sink.freshness_seconds).reduce(f64::max);
    sum.error = sum.error.take().or_else(|| sink.error.clone());
    sum.busy_since = sum.busy_since.into_iter().chain(sink.busy_since).min();
    sum.status.events += sink.status.events;
    sum.status.errors += sink.status.errors;
    if sum.status.guarantee.is_empty() {
        sum.status.guarantee.clone_from(&sink.status.guarantee);
    }
}
