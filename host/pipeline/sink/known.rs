//! The tables that a sink has been given, and when each is looked for in the target again.
//!
//! A write finds a table gone. One that gets no writes would be called complete for ever.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::event::{Batch, Notice};
use crate::pipeline::pools::Pools;

/// Deliveries wait meanwhile, so only this many are looked for at a time.
const AT_ONCE: usize = 10;
/// A round takes longer with many tables, so that the load on the target stays the same.
const SHORTEST_ROUND: Duration = Duration::from_secs(60);
const ROUND_A_TABLE: Duration = Duration::from_millis(300);
/// Leaves time for deliveries, however short a round is asked for.
const SHORTEST_REST: Duration = Duration::from_millis(50);

pub struct KnownTables {
    /// By table and source table, since merged ones may bring different columns.
    schemas: BTreeMap<(String, String), Batch>,
    round: Option<Duration>,
    pools: Option<Arc<Pools>>,
    /// How many this round has covered, and when it covered the last.
    covered: usize,
    looked_at: Instant,
}

fn key_of(batch: &Batch) -> (String, String) {
    (batch.table.name.to_string(), batch.source.name.to_string())
}

impl KnownTables {
    pub fn new(round: Option<Duration>, pools: Option<Arc<Pools>>) -> Self {
        KnownTables { schemas: BTreeMap::new(), round, pools, covered: 0, looked_at: Instant::now() }
    }

    pub fn all(&self) -> Vec<Batch> {
        self.schemas.values().cloned().collect()
    }

    /// The schemas of those that it doesn't know, or that are announced anew.
    pub fn new_among(&self, batches: &[Batch]) -> Vec<Batch> {
        let is_new =
            |batch: &&Batch| batch.notice == Some(Notice::Schema) || !self.schemas.contains_key(&key_of(batch));
        batches
            .iter()
            .filter(is_new)
            .map(|batch| Batch { notice: Some(Notice::Schema), ..batch.select(0..0) })
            .collect()
    }

    pub fn add(&mut self, schemas: Vec<Batch>) {
        self.schemas.extend(schemas.into_iter().map(|schema| (key_of(&schema), schema)));
    }

    pub fn next_look(&self) -> Option<Instant> {
        let (tables, units) = (self.schemas.len(), self.pools.as_ref().map_or(1, |pools| pools.units()));
        let round = self.round.unwrap_or(SHORTEST_ROUND.max(ROUND_A_TABLE * (tables * units) as u32));
        Some(self.looked_at + SHORTEST_REST.max(round.checked_div(tables.div_ceil(AT_ONCE) as u32)?))
    }

    /// Those whose turn it is.
    pub fn take_turn(&mut self) -> Vec<Batch> {
        let first = if self.covered < self.schemas.len() { self.covered } else { 0 };
        self.covered = first + AT_ONCE;
        self.schemas.values().skip(first).take(AT_ONCE).cloned().collect()
    }

    pub fn rest(&mut self) {
        self.looked_at = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pipeline::fixtures::rows;

    fn known(tables: usize, round: Option<Duration>, units: usize) -> KnownTables {
        let pools = Pools::new(1, 0);
        pools.set_units(units);
        let mut known = KnownTables::new(round, Some(pools));
        known.add((0..tables).map(|at| rows(&format!("t{at}"), &[])).collect());
        known
    }

    #[test]
    fn round_covers_each_table_once_and_begins_again() {
        let mut known = known(25, None, 1);
        let names = |schemas: Vec<Batch>| Vec::from_iter(schemas.iter().map(|schema| schema.table.name.to_string()));
        for _ in 0..2 {
            assert_eq!(names([(); 3].map(|()| known.take_turn()).concat()), names(known.all()));
        }
    }

    #[test]
    fn rest_between_looks_keeps_the_load_level_unless_the_round_is_given() {
        let rest = |known: KnownTables| known.next_look().map(|at| (at - known.looked_at).as_millis());
        let (hour, instant) = (Some(Duration::from_secs(3600)), Some(Duration::from_millis(1)));
        let cases = [(0, None, 1), (5, None, 1), (1000, None, 1), (10, None, 200), (20, hour, 200), (20, instant, 1)];
        assert_eq!(
            cases.map(|(tables, round, units)| rest(known(tables, round, units))),
            [None, Some(60_000), Some(3000), Some(600_000), Some(1_800_000), Some(50)]
        );
    }
}
