//! `status`.

use std::time::Duration;

use anyhow::{Context, Result};
use bytesize::ByteSize;
use console::{Term, style};
use indicatif::{HumanCount, HumanDuration};

use super::args::{Output, PipelineArgs};
use super::table;
use super::units::Stored;
use crate::pipeline::{CopyReport, CopyState, Health, PartKind, Report, State, StoredUnit};
use crate::store::{Folder, Store};
use crate::text::label_of_unit;

const MOST_TABLES: usize = 30;

pub fn status(pipeline: &PipelineArgs, watch: bool, output: Output) -> Result<()> {
    loop {
        let report = pipeline.client()?.map_or_else(|| stopped(pipeline), |client| client.report())?;
        if watch && !output.json && Term::stdout().is_term() {
            Term::stdout().clear_screen()?;
        }
        output.show(&report, plain)?;
        if !watch {
            return Ok(());
        }
        std::thread::sleep(Duration::from_secs(1));
    }
}

fn stopped(pipeline: &PipelineArgs) -> Result<Report> {
    let (name, label) = (pipeline.locate()?.0, pipeline.label());
    let read = |folder: &Folder, unit: Option<&str>| {
        let never = || format!("{name} has never run. Start it with: lsnpipe run {label}");
        let label = unit.map_or(label.clone(), |unit| label_of_unit(&label, unit));
        Report::stopped(name.clone(), &label, &Store::read(folder)?.with_context(never)?)
    };
    let of_unit =
        |unit: StoredUnit| Ok(Report { unit: Some(unit.part.clone()), ..read(&unit.folder, Some(&unit.part.name))? });
    match pipeline.stored()? {
        Stored::One(folder) => read(&folder, pipeline.database.as_deref()),
        Stored::Many(units) => {
            let units = units.into_iter().map(of_unit).collect::<Result<_>>()?;
            Ok(Report::of_units(name.clone(), units, Health::NotRunning))
        }
    }
}

fn word(value: &impl serde::Serialize) -> String {
    crate::text::word(value).replace('-', " ")
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("  {line}\n")).collect()
}

fn more(count: usize) -> Option<String> {
    count.checked_sub(MOST_TABLES + 1).map(|more| format!("and {} more; --json has them all\n", more + 1))
}

/// Each with the words that say which unit's it is.
fn copies_in(report: &Report) -> impl Iterator<Item = (String, &CopyReport)> {
    let of_units = report.units.iter().flatten().flat_map(|unit| {
        unit.copies.iter().map(|copy| (unit.unit.iter().map(|part| format!(" of {}", part.name)).collect(), copy))
    });
    report.copies.iter().map(|copy| (String::new(), copy)).chain(of_units)
}

/// Those that need attention come first.
fn units(units: &[Report]) -> String {
    let mut sorted: Vec<_> = units.iter().collect();
    sorted.sort_by_key(|unit| (unit.health.is_good(), unit.health == Health::Idle));
    let rows = sorted.iter().take(MOST_TABLES).map(|unit| {
        let stale = unit.copies.iter().filter(|copy| copy.state == CopyState::Stale).count();
        let freshness = unit.sinks.iter().filter_map(|sink| sink.freshness_seconds).reduce(f64::max);
        [
            unit.unit.iter().map(|part| part.name.clone()).collect(),
            word(&unit.health),
            word(&unit.source.phase),
            unit.source.tables.len().to_string(),
            time(freshness.map(|seconds| (seconds * 1000.0) as i64)),
            stale.to_string(),
            unit.dead_letters.to_string(),
        ]
    });
    let kind = units.iter().find_map(|unit| Some(word(&unit.unit.as_ref()?.kind))).unwrap_or("database".into());
    let headings = [&*kind.to_uppercase(), "HEALTH", "PHASE", "TABLES", "FRESHNESS", "STALE COPIES", "DEAD LETTERS"];
    headed(headings, rows) + &more(units.len()).unwrap_or_default()
}

/// Each part that is not running, and each copy that is not complete, with why and what to do.
fn troubles(report: &Report) -> String {
    let failing: Vec<_> = report.parts.iter().filter(|report| report.state != State::Running).collect();
    let shown = if report.units.is_some() { MOST_TABLES } else { usize::MAX };
    let parts = failing.iter().take(shown).map(|report| {
        let unit = report.unit.as_ref().filter(|unit| **unit != report.part.name).map(|unit| format!(" of {unit}"));
        let heading = style(format!("{}{} is {}", report.part, unit.unwrap_or_default(), word(&report.state))).red();
        format!(
            "\n{heading}\n{}",
            [&report.cause, &report.remedy].into_iter().flatten().map(|text| indented(text)).collect::<String>()
        )
    });
    let parts = parts.chain(more(failing.len()).filter(|_| failing.len() > shown));
    let mut copies: Vec<_> =
        copies_in(report).filter(|(_, copy)| !matches!(copy.state, CopyState::Complete | CopyState::Feed)).collect();
    // A worker's are all so, and nothing can be done about it.
    copies.retain(|(_, copy)| copy.state != CopyState::Unverified || copy.remedy.is_some());
    copies.sort_by_key(|(_, copy)| copy.state != CopyState::Stale);
    let lines = copies.iter().take(MOST_TABLES).map(|(whose, copy)| {
        let since = copy
            .position
            .as_ref()
            .filter(|_| copy.state == CopyState::Stale)
            .map(|position| format!(" since commit {position}"));
        let heading = style(format!(
            "{}{whose} in {} is {}{}",
            copy.table,
            copy.sink,
            word(&copy.state),
            since.unwrap_or_default()
        ))
        .yellow();
        format!(
            "{heading}\n{}",
            [&copy.reason, &copy.remedy].into_iter().flatten().map(|text| indented(text)).collect::<String>()
        )
    });
    parts.chain((!copies.is_empty()).then(|| "\n".into())).chain(lines).chain(more(copies.len())).collect()
}

fn time(millis: Option<i64>) -> String {
    match millis {
        None => "unknown".into(),
        Some(millis @ ..60_000) => format!("{:.1} s", millis as f64 / 1000.0),
        Some(millis) => HumanDuration(Duration::from_millis(millis as u64)).to_string(),
    }
}

fn headed<const N: usize>(headings: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    "\n".to_owned()
        + &table([headings.map(|heading| style(heading).bold().to_string())].into_iter().chain(rows).map(Vec::from))
}

fn plain(report: &Report) -> String {
    let (source, count) = (&report.source, |number: u64| HumanCount(number).to_string());
    let this_run = |number: u64| if report.health == Health::NotRunning { "-".into() } else { count(number) };
    let health = style(word(&report.health));
    let mut facts = vec![
        ("pipeline", report.name.clone()),
        ("health", if report.health.is_good() { health.green() } else { health.red() }.to_string()),
    ];
    facts.extend(
        report.problem.clone().filter(|_| report.health == Health::CaptureStopped).map(|problem| ("problem", problem)),
    );
    facts.extend(report.unit.as_ref().map(|unit| ("database", unit.name.clone())));
    facts.push(match &report.units {
        Some(units) => ("databases", count(units.len() as u64)),
        None => ("cursor", source.cursor.clone()),
    });
    let mut outbox = ByteSize(report.outbox_bytes).to_string();
    if report.health != Health::NotRunning {
        facts.push(("phase", word(&source.phase)));
        facts.extend((!source.driver.is_empty()).then(|| ("driver", source.driver.clone())));
        let guarantee = || ("guarantee", format!("{}, with the fence {}", source.guarantee, source.fence));
        facts.extend(report.units.is_none().then(guarantee));
        facts.push((
            "lag",
            format!("capture {}, lsnpipe {}", time(source.capture_lag_ms), time(Some(source.read_lag_ms))),
        ));
        facts.push(("retention left", time(source.retention_left_ms)));
        outbox += &format!(" of {}", ByteSize(report.outbox_limit_bytes));
    }
    let states = [CopyState::Complete, CopyState::Loading, CopyState::Stale, CopyState::Unverified, CopyState::Feed];
    let counts = states.map(|state| (copies_in(report).filter(|(_, copy)| copy.state == state).count(), word(&state)));
    let copies: Vec<_> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, state)| format!("{count} {state}")).collect();
    facts.extend((!copies.is_empty()).then(|| ("copies", copies.join(", "))));
    facts.extend([("outbox", outbox), ("dead letters", count(report.dead_letters))]);
    let mut text = table(facts.into_iter().map(|(name, value)| vec![style(name).bold().to_string(), value]));
    text += &troubles(report);
    let mut tables: Vec<_> = source.tables.values().collect();
    tables.sort_by_key(|table| (!table.snapshotting, std::cmp::Reverse(table.changes), table.name.to_string()));
    let rows = tables.iter().take(MOST_TABLES).map(|table| {
        let state = match (table.snapshotting, table.snapshot_started) {
            _ if report
                .parts
                .iter()
                .any(|of| of.state == State::Paused && of.part == PartKind::Table.named(&table.name.to_string())) =>
            {
                "paused".into()
            }
            (false, _) => "stream".into(),
            (true, None) => "snapshot to come".into(),
            (true, Some(_)) => {
                format!("snapshot {}%", (table.rows_snapshotted * 100 / table.rows_estimated.max(1)).min(99))
            }
        };
        [table.name.to_string(), state, this_run(table.rows_snapshotted), this_run(table.changes)]
    });
    text +=
        &report.units.as_deref().map_or_else(|| headed(["TABLE", "STATE", "SNAPSHOT ROWS", "CHANGES"], rows), units);
    text.extend(more(tables.len()));
    let rows = report.sinks.iter().map(|sink| {
        [
            sink.name.clone(),
            sink.status.guarantee.clone(),
            this_run(sink.status.events),
            count(sink.behind as u64),
            time(sink.freshness_seconds.map(|seconds| (seconds * 1000.0) as i64)),
            this_run(sink.status.errors),
        ]
    });
    text += &headed(["SINK", "DELIVERY", "EVENTS", "ENTRIES BEHIND", "FRESHNESS", "ERRORS"], rows);
    let rows = report.plugins.iter().map(|plugin| {
        let code = plugin.code.rsplit('/').next().unwrap_or("").into();
        [
            plugin.name.clone(),
            word(&plugin.role),
            code,
            format!("{:.12}", plugin.hash),
            this_run(plugin.meter.rows),
            this_run(plugin.meter.errors),
        ]
    });
    text + &headed(["PLUGIN", "ROLE", "USE", "VERSION", "ROWS", "ERRORS"], rows)
}
