//! Judges a target's rows against every version that the fresh run has held.

use anyhow::Result;
use serde::Serialize;

use super::copy::{Copy, Row};
use super::record::{Event, Fact, Record, SourceKey};
use crate::event::Kind;

const MOST_EXAMPLES: usize = 10;
/// Past this many wrong rows, reading the table again is quicker than looking each one up.
const MOST_LOOKUPS: usize = 10_000;

#[derive(Clone, Copy, PartialEq, Default, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Equal,
    Differs,
    /// It could not be compared, or differs only in rows with changes on their way.
    #[default]
    Unknown,
}

#[derive(Serialize, Default)]
pub struct Comparison {
    /// Where the pipeline has many units: whose it is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub sink: String,
    /// With `table`, the name that the plugins gave it.
    pub schema: String,
    pub table: String,
    /// The source tables that feed it.
    pub sources: Vec<String>,
    pub verdict: Verdict,
    pub rows: u64,
    pub changed: u64,
    pub missing: u64,
    pub extra: u64,
    /// Rows that differ, and have a change that has not reached the sink.
    pub behind: u64,
    /// Rows that a repair has asked for again.
    pub looked_up: u64,
    pub skipped_columns: Vec<String>,
    pub examples: Vec<String>,
    /// Why it could not be compared.
    pub problem: Option<String>,
}

/// A key whose row is wrong in the target.
pub struct Wrong {
    /// The key's cells, in their places in a row.
    pub key: Row,
    /// None where the fresh run never held the key.
    pub source_key: Option<SourceKey>,
}

/// All that is known of one key. Without a key, that is a set of identical rows.
#[derive(Default)]
struct History {
    /// The target's rows, each with how often it is there and whether some version agrees with it.
    found: Vec<(Row, u64, bool)>,
    latest: Option<Event>,
    /// How many rows the fresh run holds, and the fewest and most that it has held since reading them.
    now: u64,
    fewest: u64,
    most: u64,
    undelivered: bool,
}

struct Judge<'a> {
    copy: &'a Copy,
    compared: Vec<usize>,
    identity: Vec<usize>,
}

impl Judge<'_> {
    fn difference(&self, version: &Event, found: &Row) -> Option<usize> {
        let differs =
            |&at: &usize| !self.copy.agrees(at, &version.cells[at], &found[at]) && !version.unavailable.contains(&at);
        self.compared.iter().copied().find(differs)
    }

    fn add(&self, history: &mut History, fact: Fact) {
        match fact {
            Fact::Undelivered => history.undelivered = true,
            Fact::Event(event) => self.apply(history, event),
            Fact::Found(row) => {
                let same = |other: &&mut (Row, u64, bool)| self.compared.iter().all(|&at| other.0[at] == row[at]);
                match history.found.iter_mut().find(same) {
                    Some((_, count, _)) => *count += 1,
                    None => history.found.push((row, 1, false)),
                }
            }
        }
    }

    fn apply(&self, history: &mut History, mut event: Event) {
        let keyed = !self.copy.table.key.is_empty();
        if event.kind.removes() {
            history.now -= u64::from(history.now > 0 && !(keyed && event.kind == Kind::UpdateBefore));
            history.fewest = history.fewest.min(history.now);
            return;
        }
        if let Some(latest) = history.latest.as_ref().filter(|_| keyed && event.kind == Kind::UpdateAfter) {
            event.unavailable.iter().for_each(|&at| event.cells[at] = latest.cells[at].clone());
            event.unavailable.retain(|at| latest.unavailable.contains(at));
        }
        if !keyed || history.now == 0 {
            history.now += 1;
            // A row that the snapshot read was there all along.
            history.fewest += u64::from(event.kind == Kind::Read);
        }
        history.most = history.most.max(history.now);
        for (row, _, agreed) in &mut history.found {
            *agreed = *agreed || self.difference(&event, row).is_none();
        }
        history.latest = Some(event);
    }

    fn describe(&self, row: &Row) -> String {
        let cell = |&at: &usize| format!("{} = {}", self.copy.table.columns[at].name, shown(&row[at]));
        self.identity.iter().map(cell).collect::<Vec<_>>().join(", ")
    }

    fn conclude(&self, history: History, result: &mut Comparison, wrong: &mut Vec<Wrong>) {
        let History { found, latest, now, fewest, most, undelivered } = history;
        result.rows += now;
        let count = |all: bool| found.iter().filter(|found| all || !found.2).map(|found| found.1).sum::<u64>();
        let (missing, extra) = (fewest.saturating_sub(count(true)), count(true).saturating_sub(most));
        let changed = count(false).saturating_sub(extra);
        let odd = found.iter().min_by_key(|(.., agreed)| *agreed).map(|(row, ..)| row);
        let Some(row) = odd.or(latest.as_ref().map(|latest| &latest.cells)) else { return };
        if missing + extra + changed == 0 || undelivered || self.copy.loading {
            result.behind += missing + extra + changed;
            return;
        }
        result.missing += missing;
        result.extra += extra;
        result.changed += changed;
        if result.examples.len() < MOST_EXAMPLES {
            let cell = latest.as_ref().and_then(|latest| Some((self.difference(latest, row)?, &latest.cells)));
            result.examples.push(match cell.filter(|_| changed > 0) {
                Some((at, wanted)) => format!(
                    "changed: {}: {} is {}, and the source has {}",
                    self.describe(row),
                    self.copy.table.columns[at].name,
                    shown(&row[at]),
                    shown(&wanted[at])
                ),
                None => format!("{}: {}", if missing > 0 { "missing" } else { "extra" }, self.describe(row)),
            });
        }
        if wrong.len() < MOST_LOOKUPS && !self.copy.table.key.is_empty() {
            let key = (0..row.len()).map(|at| row[at].clone().filter(|_| self.identity.contains(&at))).collect();
            wrong.push(Wrong { key, source_key: latest.as_ref().and_then(|latest| latest.source_key.clone()) });
        }
    }
}

fn shown(cell: &Option<String>) -> String {
    format!("{:.60}", cell.as_deref().unwrap_or("NULL"))
}

impl Comparison {
    pub(super) fn of(copy: &Copy) -> Self {
        Comparison {
            sink: copy.sink.plugin.name.clone(),
            schema: copy.table.name.schema.clone(),
            table: copy.table.name.name.clone(),
            sources: copy.sources.values().map(|source| source.name.to_string()).collect(),
            ..Comparison::default()
        }
    }

    pub fn differences(&self) -> u64 {
        self.changed + self.missing + self.extra
    }

    pub(super) fn judge(&mut self, record: &Record, at: usize) -> Result<Vec<Wrong>> {
        let copy = &record.copies[at];
        *self = Comparison {
            looked_up: self.looked_up,
            problem: copy.problem().or(self.problem.take()),
            skipped_columns: copy.skipped.iter().cloned().collect(),
            ..Comparison::of(copy)
        };
        let (mut history, mut wrong) = (History::default(), Vec::new());
        if self.problem.is_some() {
            return Ok(wrong);
        }
        let judge = Judge { copy, compared: copy.compared(), identity: copy.identity() };
        record.facts(at, |new_key, fact| {
            if new_key {
                judge.conclude(std::mem::take(&mut history), self, &mut wrong);
            }
            judge.add(&mut history, fact);
        })?;
        judge.conclude(history, self, &mut wrong);
        self.verdict = match (self.differences(), self.behind) {
            (0, 0) => Verdict::Equal,
            (0, _) => Verdict::Unknown,
            _ => Verdict::Differs,
        };
        Ok(wrong)
    }
}
