//! The log, and the capture job that copies it into change tables some time later.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::storage::Column;
use super::{Database, Server, Settings};
use crate::data::{Base, MAX, Moment, Row, SECOND, Type, Value};

/// Where a change table's captured columns begin.
pub const METADATA_COLUMNS: usize = 5;
const DUMMY_AFTER: i64 = 300 * SECOND;
const SESSIONS_KEPT: usize = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Lsn(pub u128);

impl Lsn {
    /// That of a later record among those that were reserved together.
    pub fn after(first: Lsn, records: usize) -> Self {
        Lsn(first.0 + 3 * records as u128)
    }

    pub fn of(value: &Value) -> Self {
        Lsn(value.bytes().iter().fold(0, |number, &byte| number << 8 | u128::from(byte)))
    }
}

impl Lsn {
    /// As the backup and recovery views spell it.
    pub fn decimal(self) -> Value {
        let part = |shift: u32, bits: u32| (self.0 >> shift & ((1 << bits) - 1)) as i128;
        Value::Decimal((part(48, 32) * 10_000_000_000 + part(16, 32)) * 100_000 + part(0, 16))
    }
}

impl From<Lsn> for Value {
    fn from(lsn: Lsn) -> Self {
        lsn.0.to_be_bytes()[6..].into()
    }
}

#[derive(Clone)]
pub struct Change {
    pub table: i64,
    pub columns: Arc<Vec<Column>>,
    /// Its place in the log, which can lie before other transactions' commits.
    pub sequence: Lsn,
    pub old: Option<Row>,
    pub new: Option<Row>,
}

#[derive(Clone)]
enum Logged {
    Changes(Vec<Change>),
    /// The table, the statement, and a column whose type it changed.
    Definition(i64, String, Option<(i64, Type)>),
    Enabling,
}

#[derive(Clone)]
pub struct Instance {
    pub name: String,
    /// The change table's id.
    pub table: i64,
    pub source: i64,
    pub start: Lsn,
    pub created: Moment,
    pub role: Value,
    pub filegroup: Value,
    pub index_name: Value,
    pub index: Vec<Column>,
    pub columns: Vec<Column>,
    pub history: Vec<(Lsn, String, bool, Moment)>,
}

#[derive(Clone)]
pub struct Scan {
    pub id: i64,
    pub time: Moment,
    pub transactions: usize,
    pub empty_scans: i64,
    pub latency: i64,
    pub error: Option<(i64, String)>,
    /// Set while it is under way.
    pub records_so_far: Option<usize>,
}

#[derive(Clone)]
pub struct Cdc {
    /// The id of `cdc.lsn_time_mapping`, once CDC is enabled.
    pub mapping: Option<i64>,
    pub instances: Vec<Instance>,
    pub has_jobs: bool,
    pub running: bool,
    pub most_transactions: usize,
    pub retention_minutes: i64,
    pub scans: VecDeque<Scan>,
    last_lsn: u128,
    log: VecDeque<(Lsn, Moment, Logged)>,
}

impl Default for Cdc {
    fn default() -> Self {
        let (instances, scans, log) = Default::default();
        Cdc {
            mapping: None,
            instances,
            has_jobs: false,
            running: false,
            most_transactions: 500,
            retention_minutes: 4320,
            scans,
            last_lsn: 0x2a << 48 | 0x110 << 16,
            log,
        }
    }
}

impl Cdc {
    pub fn instance(&self, name: &str) -> Option<&Instance> {
        self.instances.iter().find(|instance| instance.name.to_lowercase() == name.to_lowercase())
    }

    pub fn tracks(&self, table: i64) -> bool {
        self.instances.iter().any(|instance| instance.source == table)
    }

    fn add_scan(&mut self, scan: Scan) {
        self.scans.push_back(scan);
        self.scans.drain(..self.scans.len().saturating_sub(SESSIONS_KEPT));
    }

    pub fn lose_jobs(&mut self) {
        (self.has_jobs, self.running) = (false, false);
        self.scans.clear();
    }

    /// LSNs are never consecutive, so adding one to a commit's never gives the next.
    fn allocate(&mut self, records: usize) -> Lsn {
        self.last_lsn += 3 * records as u128;
        Lsn(self.last_lsn)
    }

    fn append(&mut self, time: Moment, logged: Logged) -> Lsn {
        let commit = self.allocate(2);
        self.log.push_back((commit, time, logged));
        commit
    }

    /// Room for a statement's records. Returns the first one's LSN.
    pub fn reserve(&mut self, records: usize) -> Lsn {
        let first = self.allocate(1);
        self.allocate(records);
        first
    }

    pub fn log_changes(&mut self, mut changes: Vec<Change>, time: Moment) {
        let mut last = None;
        changes.retain(|change| {
            last.filter(|&(table, _)| table == change.table)
                .unwrap_or_else(|| *last.insert((change.table, self.tracks(change.table))))
                .1
        });
        if !changes.is_empty() {
            self.append(time, Logged::Changes(changes));
        }
    }

    pub fn log_definition(&mut self, table: i64, text: &str, retyped: Option<(i64, Type)>, time: Moment) {
        if self.tracks(table) && !text.is_empty() {
            self.append(time, Logged::Definition(table, text.into(), retyped));
        }
    }

    /// The new instance starts above everything captured so far.
    pub fn log_enabling(&mut self, time: Moment) -> Lsn {
        self.append(time, Logged::Enabling)
    }
}

impl Server {
    pub fn run_capture_jobs(&self) {
        while !self.stopped.load(Ordering::Relaxed) {
            let settings = self.settings.read().clone();
            let names: Vec<_> = self
                .state
                .read()
                .databases
                .iter()
                .filter(|(_, database)| database.cdc.running && settings.agent_running)
                .map(|(name, _)| name.clone())
                .collect();
            for name in names {
                while self
                    .state
                    .write()
                    .databases
                    .get_mut(&name)
                    .is_some_and(|database| database.cdc.running && database.scan_log(self, &settings))
                {
                }
            }
            std::thread::sleep(settings.capture_interval);
        }
    }
}

impl Database {
    fn mapping_row(&self, pick: impl FnOnce(&super::Table) -> Option<&Row>) -> Option<&Row> {
        pick(self.tables.get(&self.cdc.mapping?)?)
    }

    pub fn newest_captured(&self) -> Option<Lsn> {
        self.mapping_row(|table| table.rows.values().next_back()).map(|row| Lsn::of(&row[0]))
    }

    pub fn commit_time(&self, commit: Lsn) -> Option<Moment> {
        let row = self.mapping_row(|table| table.rows.get(&Value::from(commit).key(table.columns[0].ty)))?;
        if let Value::Moment(time) = row[2] { Some(time) } else { None }
    }

    fn map_time(&mut self, commit: Lsn, time: Moment, real: bool) {
        let id = if real { commit.into() } else { Value::from(&[0][..]) };
        if let Some(table) = self.cdc.mapping.and_then(|id| self.tables.get_mut(&id)) {
            table.insert([commit.into(), time.into(), time.into(), id, commit.into()].into());
        }
    }

    /// Starts a recovery fork at the end of its log.
    pub fn fork(&mut self) {
        let left = std::mem::replace(&mut self.recovery_fork, fastrand::u128(..).to_be_bytes());
        self.forked_from = Some((left, Lsn(self.cdc.last_lsn + 1)));
    }

    /// One scan. Returns whether it stopped at its limit.
    pub fn scan_log(&mut self, server: &Server, settings: &Settings) -> bool {
        let (now, transactions) = (server.getdate(), self.cdc.log.len().min(self.cdc.most_transactions));
        let under_way = self.cdc.scans.pop_back_if(|scan| scan.records_so_far.is_some());
        if settings.capture_error.is_some() || settings.scan_is_long {
            let id = self.cdc.scans.back().map_or(1, |last| last.id + 1);
            let records_so_far =
                settings.scan_is_long.then(|| under_way.and_then(|scan| scan.records_so_far).unwrap_or(0) + 1000);
            let error = settings.capture_error.clone();
            self.cdc.add_scan(Scan {
                id,
                time: now,
                transactions: 0,
                empty_scans: 0,
                latency: 0,
                error,
                records_so_far,
            });
            return false;
        }
        let latency = self.cdc.log.front().map_or(0, |(_, time, _)| (now.ticks - time.ticks).max(0) / SECOND);
        for (commit, time, logged) in self.cdc.log.drain(..transactions).collect::<Vec<_>>() {
            self.map_time(commit, time, !matches!(logged, Logged::Enabling));
            match logged {
                Logged::Changes(changes) => self.capture(commit, &changes, settings),
                Logged::Definition(table, text, retyped) => {
                    self.version = server.next_id();
                    self.follow(commit, now, table, &text, retyped);
                }
                Logged::Enabling => {}
            }
        }
        let newest = self.newest_captured().and_then(|commit| self.commit_time(commit));
        if transactions == 0 && newest.is_none_or(|newest| (now.ticks - newest.ticks).abs() > DUMMY_AFTER) {
            let dummy = self.cdc.allocate(1);
            self.map_time(dummy, now, false);
        }
        match self.cdc.scans.back_mut() {
            Some(last) if transactions == 0 && last.empty_scans > 0 => {
                (last.empty_scans, last.time) = (last.empty_scans + 1, now)
            }
            last => {
                let id = last.map_or(1, |last| last.id + 1);
                let empty_scans = (transactions == 0).into();
                self.cdc.add_scan(Scan {
                    id,
                    time: now,
                    transactions,
                    empty_scans,
                    latency,
                    error: None,
                    records_so_far: None,
                });
            }
        }
        transactions == self.cdc.most_transactions
    }

    fn follow(&mut self, commit: Lsn, now: Moment, source: i64, text: &str, retyped: Option<(i64, Type)>) {
        for instance in
            self.cdc.instances.iter_mut().filter(|instance| instance.source == source && instance.start <= commit)
        {
            instance.history.push((commit, text.into(), retyped.is_some(), now));
            let at = retyped.and_then(|(id, _)| instance.columns.iter().position(|column| column.id == id));
            if let (Some(at), Some((_, ty)), Some(table)) = (at, retyped, self.tables.get_mut(&instance.table)) {
                let column = Column { ty, ..table.columns[METADATA_COLUMNS + at].clone() };
                // Old changes that the new type can't hold stall a real capture job too.
                self.cdc.running &= table.retype(METADATA_COLUMNS + at, column).is_ok();
                instance.columns[at].ty = ty;
                table.touch(now);
            }
        }
    }

    fn capture(&mut self, commit: Lsn, changes: &[Change], settings: &Settings) {
        let start = Value::from(commit);
        for (command, change) in (1..).zip(changes) {
            for instance in
                self.cdc.instances.iter().filter(|instance| instance.source == change.table && instance.start <= commit)
            {
                let Some(table) = self.tables.get_mut(&instance.table) else { continue };
                let cell = |row: &Row, column: &Column| {
                    let at = change
                        .columns
                        .iter()
                        .position(|known| known.id == column.id)
                        .filter(|_| column.computed.is_none());
                    at.map_or(Value::Null, |at| row[at].clone())
                };
                let differs = |column: &Column| {
                    change
                        .old
                        .as_ref()
                        .zip(change.new.as_ref())
                        .is_none_or(|(old, new)| cell(old, column) != cell(new, column))
                };
                let mut mask = vec![0; instance.columns.len().div_ceil(8)];
                let last = mask.len() - 1;
                instance
                    .columns
                    .iter()
                    .enumerate()
                    .filter(|(_, column)| differs(column))
                    .for_each(|(at, _)| mask[last - at / 8] |= 1 << (at % 8));
                let (updated, sequence, mask) = (
                    change.old.is_some() && change.new.is_some(),
                    Value::from(change.sequence),
                    Value::from(&mask[..]),
                );
                for (operation, row) in
                    [(if updated { 3 } else { 1 }, &change.old), (if updated { 4 } else { 2 }, &change.new)]
                {
                    let Some(row) = row.as_ref().filter(|_| mask.bytes().iter().any(|&byte| byte != 0)) else {
                        continue;
                    };
                    let captured = instance.columns.iter().map(|column| match operation {
                        1 | 3 if column.ty.is_legacy() => Value::Null,
                        3 if column.ty.length == MAX && !differs(column) => Value::Null,
                        1 | 3 if column.default.is_some() && !column.nullable && settings.loses_added_defaults => {
                            Value::Null
                        }
                        1 if column.ty.base == Base::Bit && !column.nullable && settings.loses_deleted_bits => {
                            Value::Null
                        }
                        _ => cell(row, column),
                    });
                    let metadata = [start.clone(), Value::Null, sequence.clone(), Value::Int(operation), mask.clone()];
                    let width = table.columns.len();
                    table.insert(
                        metadata.into_iter().chain(captured).chain([Value::Int(command)]).take(width).collect(),
                    );
                }
            }
        }
    }

    pub fn drop_instances(&mut self, chosen: impl Fn(&Instance) -> bool) {
        for instance in self.cdc.instances.extract_if(.., |instance| chosen(instance)).collect::<Vec<_>>() {
            self.remove(instance.table);
        }
    }
}
