//! What a pipeline has stored, and copies that object to any event that doesn't follow from those before it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use tokio::sync::{Notify, mpsc};

use super::database::{Database, MARKER_TABLE, Table};
use crate::event::{Batch, Kind, Lsn, Notice, Value};
use crate::source::link::{Request, Resnapshot, Resync, Window};
use crate::source::mssql::bookmark::Bookmark;
use crate::source::mssql::state::{State, TablePhase};

type Image = BTreeMap<String, Option<i64>>;

#[derive(Default)]
pub struct Stored {
    pub state: State,
    pub crash: Arc<Notify>,
    /// Whether the next crash takes the state with it.
    pub is_lost: bool,
    /// Whether that host is only frozen, and wakes after a standby has taken its place.
    pub is_frozen: bool,
    /// Where the stream stood at an earlier crash.
    pub backup: Option<Bookmark>,
    /// After a recovery: the commit that the copies hold, while the stream is behind it.
    pub held: Option<Lsn>,
    /// The first.
    pub objection: Option<String>,
    harmless: bool,
    requests: Vec<(i64, Request)>,
    last_request: i64,
    ask: Option<mpsc::UnboundedSender<(i64, Request)>>,
    copies: BTreeMap<String, Copy>,
    last_commit: Lsn,
    digest: DefaultHasher,
    events: u64,
}

#[derive(Default)]
struct Copy {
    columns: Vec<(String, Option<String>)>,
    rows: BTreeMap<Vec<Option<i64>>, Image>,
    trust: Trust,
}

#[derive(Debug, Default, PartialEq)]
enum Trust {
    #[default]
    Exact,
    Stale,
    /// With the keys that have been written since the resync began.
    Resyncing(BTreeSet<Vec<Option<i64>>>),
}

impl Stored {
    pub fn new(harmless: bool) -> Self {
        Stored { harmless, ..Stored::default() }
    }

    pub fn start(&mut self) -> (State, mpsc::UnboundedReceiver<(i64, Request)>) {
        let (ask, requests) = mpsc::unbounded_channel();
        self.requests.iter().for_each(|request| ask.send(request.clone()).unwrap());
        self.ask = Some(ask);
        (self.state.clone(), requests)
    }

    pub fn object(&mut self, objection: String) {
        self.objection.get_or_insert(objection);
    }

    pub fn resync(&mut self, table: &str) {
        let resync =
            Resync { tables: vec![format!("dbo.{table}")], audience: None, in_one_piece: vec!["dbo.heap".into()] };
        self.request(Request::Resync(resync));
    }

    pub fn truncate(&mut self, table: &str) {
        let tables = Some(vec![format!("dbo.{table}")]);
        self.request(Request::Resnapshot(Resnapshot { tables, truncate: true, audience: None }));
    }

    pub fn resync_stale(&mut self) {
        let stale = self.copies.iter().filter(|(_, copy)| copy.trust == Trust::Stale && self.requests.is_empty());
        stale.map(|(name, _)| name.clone()).collect::<Vec<_>>().iter().for_each(|name| self.resync(name));
    }

    fn request(&mut self, request: Request) {
        self.last_request += 1;
        self.ask.iter().for_each(|ask| _ = ask.send((self.last_request, request.clone())));
        self.requests.push((self.last_request, request));
    }

    /// What was being read is lost with the state, and so are the requests.
    pub fn lose_work_in_hand(&mut self) {
        self.requests.clear();
        for table in self.state.tables.values().filter(|table| table.phase != TablePhase::Streaming) {
            self.copies.entry(table.name.name.clone()).or_default().trust = Trust::Stale;
        }
    }

    pub fn store(&mut self, mut window: Window) {
        window.batches.retain(|batch| self.held.is_none() || batch.notice.is_some());
        for drift in &window.drift {
            self.distrust(&drift.table.name, &drift.reason);
        }
        let fulfilled: Vec<_> = self.requests.extract_if(.., |(id, _)| window.fulfils.contains(id)).collect();
        for batch in &window.batches {
            let name = batch.table.name.to_string();
            let resyncs =
                fulfilled.iter().any(|(_, it)| matches!(it, Request::Resync(it) if it.tables.contains(&name)));
            let copy = self.copies.entry(batch.table.name.name.clone()).or_default();
            copy.notice(batch, resyncs);
            (0..batch.len())
                .for_each(|row| format!("{:?}", (batch.kinds[row], image(batch, row))).hash(&mut self.digest));
            self.events += batch.events() as u64;
            if let Err(objection) = (0..batch.len()).try_for_each(|row| copy.apply(batch, row)) {
                self.object(format!("the copy of {name} {objection}"));
            }
        }
        self.check_order(&window);
        let Some(checkpoint) = window.checkpoint else { return };
        let passed = self.held.take_if(|held| !checkpoint.stream.stops.contains(held));
        if passed.is_some_and(|held| held != checkpoint.stream.cursor.sent()) {
            let names: Vec<_> = self.copies.keys().cloned().collect();
            names.iter().for_each(|name| self.distrust(name, "the stream did not stop where the copies are"));
        }
        self.state.stream = Some(checkpoint.stream);
        for (id, table) in checkpoint.tables {
            let table = table.expect("no table leaves");
            table.paused().inspect(|pause| self.distrust(&table.name.name, &pause.cause));
            self.state.tables.insert(id, table);
        }
        window.stored.map(|stored| stored.send(()));
    }

    pub fn distrust(&mut self, table: &str, why: &str) {
        self.copies.entry(table.into()).or_default().trust = Trust::Stale;
        if self.harmless {
            self.object(format!("a false alarm for {table}: {why}"));
        }
    }

    /// Only a loss of data takes the log back.
    fn check_order(&mut self, window: &Window) {
        let mut origins: Vec<_> = window.batches.iter().flat_map(|batch| &batch.origins).collect();
        origins.sort_by_key(|origin| origin.place);
        for origin in origins {
            if origin.commit < std::mem::replace(&mut self.last_commit, origin.commit) && self.harmless {
                self.object(format!("{} came after a later commit", origin.commit));
            }
        }
    }

    pub fn has_caught_up(&self, database: &Database) -> bool {
        let follows = |(id, table): (&i32, &Table)| {
            let columns = table.columns.iter().map(|column| (column.name.clone(), Some(column.declared())));
            let exact = |copy: &Copy| copy.trust == Trust::Exact && columns.eq(copy.columns.iter().cloned());
            self.copies.get(table.name).is_some_and(exact) && self.state.tables[id].phase == TablePhase::Streaming
        };
        let current = self.state.stream.as_ref().is_some_and(|stream| {
            stream.cursor.has_passed(database.last_write) && stream.recovery_fork.as_ref() == Some(&database.fork.id)
        });
        current
            && self.held.is_none()
            && self.requests.is_empty()
            && database.tables.iter().filter(|(id, _)| **id != MARKER_TABLE).all(follows)
    }

    pub fn describe(&self) -> String {
        let copies: Vec<_> = self.copies.iter().map(|(name, copy)| (name, &copy.trust, &copy.columns)).collect();
        format!("{copies:?}, held at {:?}, with {} requests, in {:?}", self.held, self.requests.len(), self.state)
    }

    /// Returns a digest of the events, and their count.
    pub fn compare(&self, database: &Database) -> Result<(u64, u64), String> {
        for (name, copy) in &self.copies {
            let table = database.tables.values().find(|table| table.name == name).unwrap();
            let columns = || table.columns.iter();
            let source: Vec<Vec<_>> =
                table.rows.values().map(|row| columns().map(|c| row.get(&c.id).copied()).collect()).collect();
            let mut held: Vec<Vec<_>> = copy
                .rows
                .values()
                .map(|row| columns().map(|c| row.get(&c.name).copied().flatten()).collect())
                .collect();
            held.sort();
            if held != source {
                return Err(format!("the copy of {name} ends as {held:?}, and the source as {source:?}"));
            }
        }
        Ok((self.digest.finish(), self.events))
    }
}

impl Copy {
    fn notice(&mut self, batch: &Batch, resyncs: bool) {
        match (batch.notice, &self.trust) {
            (Some(Notice::Schema), _) => {
                self.columns = batch.table.columns.iter().map(|it| (it.name.clone(), it.source_type.clone())).collect();
            }
            (Some(Notice::Truncate), _) => (self.rows, self.trust) = Default::default(),
            (Some(Notice::SnapshotBegin), _) if resyncs => self.trust = Trust::Resyncing(BTreeSet::new()),
            (Some(Notice::SnapshotEnd), Trust::Resyncing(written)) => {
                self.rows.retain(|key, _| written.contains(key));
                self.trust = Trust::Exact;
            }
            _ => {}
        }
    }

    fn apply(&mut self, batch: &Batch, row: usize) -> Result<(), String> {
        let (kind, image, keyless) = (batch.kinds[row], image(batch, row), batch.table.key.is_empty());
        let key: Vec<_> =
            if keyless { vec![image["id"]] } else { batch.table.key.iter().map(|name| image[name]).collect() };
        match &mut self.trust {
            Trust::Resyncing(_) if keyless && kind != Kind::Read => return Ok(()),
            Trust::Resyncing(written) => _ = written.insert(key.clone()),
            _ => {}
        }
        let held = if kind.removes() { self.rows.remove(&key) } else { self.rows.insert(key, image.clone()) };
        // A row that was sent before a column was captured says nothing of it.
        let same = |held: &Image| image.iter().all(|(name, value)| held.get(name).is_none_or(|held| held == value));
        match self.trust != Trust::Exact
            || if kind.removes() { held.as_ref().is_some_and(same) } else { held.is_none() }
        {
            true => Ok(()),
            false => Err(format!("holds {held:?}, and is sent {kind:?} {image:?} at {}", batch.origins[row].commit)),
        }
    }
}

fn image(batch: &Batch, row: usize) -> Image {
    let number = |at| if let Value::Int(number) = batch.value(row, at) { Some(number) } else { None };
    batch.table.columns.iter().enumerate().map(|(at, column)| (column.name.clone(), number(at))).collect()
}
