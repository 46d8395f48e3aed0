//! A line for each event, numbered in commit order across tables.
//!
//! A `truncate` line voids the lines numbered below it. A resync takes a number for one when it begins,
//! and writes it only when it has ended, so the rows that it didn't write again go all at once.

use std::collections::BTreeMap;
use std::time::{SystemTime, UNIX_EPOCH};

use lsnpipe_plugin::parquet::{Line, Op};
use lsnpipe_plugin::{Batch, Kind, Notice, Place, Table};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Changelog {
    next: i64,
    /// The numbers that resyncs have taken, by table.
    resyncs: BTreeMap<String, i64>,
}

impl Default for Changelog {
    /// Starting from the clock puts a new changelog after whatever an earlier one left.
    fn default() -> Self {
        let next = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as i64);
        Changelog { next, resyncs: BTreeMap::new() }
    }
}

fn truncate(sequence: i64) -> Line {
    Line { row: 0, op: Op::Truncate, sequence }
}

fn has_no_key(feeders: &[Batch]) -> bool {
    feeders.iter().any(|batch| batch.table().key.is_empty())
}

impl Changelog {
    fn number(&mut self) -> i64 {
        self.next += 1;
        self.next - 1
    }

    /// The lines of each batch. With no key, only its old image says which row an update changed.
    pub fn lines(&mut self, batches: &[Batch], tables: &[Table], order: &[Place]) -> Vec<Vec<Line>> {
        let kinds: Vec<_> = batches.iter().map(|batch| batch.kinds()).collect();
        let mut lines: Vec<_> = kinds.iter().map(|kinds| Vec::with_capacity(kinds.len())).collect();
        for (batch, lines) in batches.iter().zip(&mut lines) {
            lines.extend((batch.notice() == Some(Notice::Truncate)).then(|| truncate(self.number())));
        }
        for &Place { batch, row, .. } in order {
            let at = batch as usize;
            let op = match (kinds[at][row as usize], tables[at].key.is_empty()) {
                (Kind::UpdateBefore, false) => continue,
                (Kind::UpdateAfter, false) => Op::Update,
                (Kind::UpdateBefore | Kind::Delete, _) => Op::Delete,
                (Kind::UpdateAfter | Kind::Insert, _) => Op::Insert,
                (Kind::Read, _) => Op::Read,
            };
            lines[at].push(Line { row, op, sequence: self.number() });
        }
        lines
    }

    /// Rows with no key would count twice until the end, so their truncate is returned now.
    pub fn begin_resync(&mut self, table: String, feeders: &[Batch]) -> Option<Line> {
        let number = self.number();
        if has_no_key(feeders) {
            self.resyncs.remove(&table);
            return Some(truncate(number));
        }
        self.resyncs.insert(table, number);
        None
    }

    /// The line to write, or why the old rows must stay.
    pub fn finish_resync(&mut self, table: &str, feeders: &[Batch], delete: bool) -> Result<Option<Line>, String> {
        match self.resyncs.remove(table) {
            Some(number) => Ok(delete.then(|| truncate(number))),
            None if has_no_key(feeders) => Ok(None),
            None => Err("the target has no record that the resync began".into()),
        }
    }
}
