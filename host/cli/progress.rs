//! Snapshot progress: bars on a terminal, and a log line now and then elsewhere.

use std::collections::{BTreeMap, HashMap};
use std::io::IsTerminal;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};

use super::logs::BARS;
use crate::pipeline::Running;
use crate::source::TableStatus;

const MOST_BARS: usize = 8;
const TEMPLATE: &str = "{prefix:22} {wide_bar:.cyan/blue} {percent:>3}% {rate:>16} {left:>9}";

pub async fn show(host: Running, may_draw: bool) {
    let draws = may_draw && std::io::stderr().is_terminal();
    let mut bars = HashMap::new();
    loop {
        tokio::time::sleep(Duration::from_millis(if draws { 200 } else { 10_000 })).await;
        let mut tables = BTreeMap::new();
        for host in host.hosts() {
            let unit = host.pipeline().spec.unit.as_ref().map(|unit| format!("{}.", unit.part.name));
            let named = |table: TableStatus| (format!("{}{}", unit.as_deref().unwrap_or(""), table.name), table);
            tables.extend(host.snapshots().into_iter().map(named));
        }
        bars.retain(|id, _| tables.contains_key(id));
        for (id, table) in tables.into_iter().take(MOST_BARS) {
            let total = table.rows_estimated.max(table.rows_snapshotted);
            if draws {
                let bar = bars.entry(id.clone()).or_insert_with(|| BARS.add(bar(id)));
                bar.set_length(total);
                bar.set_position(table.rows_snapshotted);
            } else {
                tracing::info!("{id}: snapshot at {} of about {total} rows", table.rows_snapshotted);
            }
        }
    }
}

/// Rows arrive in bursts, a fence at a time, so the rate is the mean since the start.
fn bar(table: String) -> ProgressBar {
    let rate = |state: &ProgressState| state.pos() as f64 / state.elapsed().as_secs_f64().max(0.001);
    let style =
        ProgressStyle::with_template(TEMPLATE).unwrap_or(ProgressStyle::default_bar()).progress_chars("█▉▊▋▌▍▎▏·");
    let style = style.with_key("rate", move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = write!(out, "{} rows/s", indicatif::HumanCount(rate(state) as u64));
    });
    let style = style.with_key("left", move |state: &ProgressState, out: &mut dyn std::fmt::Write| {
        let _ = match Duration::try_from_secs_f64((state.len().unwrap_or(0) - state.pos()) as f64 / rate(state)) {
            Ok(left) => write!(out, "{:#} left", indicatif::HumanDuration(left)),
            Err(_) => write!(out, "reading"),
        };
    });
    ProgressBar::no_length()
        .with_style(style)
        .with_prefix(console::truncate_str(&table, 22, "…").into_owned())
        .with_finish(ProgressFinish::AndClear)
}
