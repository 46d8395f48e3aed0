//! The outbox in memory: what its writer keeps, and what that shares with the sinks.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use super::ledger::{Fingerprint, Proofs};
use crate::event::{Batch, Entry, Lsn};
use crate::store::{Indexed, Position, Positions, Progress, Receipt, Store, Stored};

const CACHE_BYTES: usize = 5 << 20;
/// Windows that are already waiting share a commit, up to this much.
const COMMIT_BYTES: u64 = 4 << 20;

#[derive(Default)]
pub struct Outbox {
    /// The last durable entry that ends between transactions. Sinks go no further.
    ready: watch::Sender<i64>,
    sinks: Mutex<BTreeMap<String, Progress>>,
    /// Where in the source that leaves those that have been given an entry since the start.
    reached: Mutex<BTreeMap<String, Position>>,
    /// `ready`, and where in the source the commit that made it so ended.
    published: Mutex<(i64, Arc<Positions>)>,
    /// Whether the source has finished, so that sinks have nothing to wait for.
    is_finished: AtomicBool,
    /// Sinks that have their target open. Opening may finish a commit that was cut short.
    opened: Mutex<BTreeSet<String>>,
    /// Tells the writer that a sink has moved on.
    progressed: Notify,
    bytes: Mutex<u64>,
    /// The newest entries, so that a sink which keeps up never reads the file.
    cache: Mutex<Cache>,
    /// By sink, as the ledger was last committed.
    proofs: Mutex<BTreeMap<String, Proofs>>,
}

#[derive(Default)]
struct Cache {
    entries: VecDeque<Stored>,
    bytes: usize,
}

impl Cache {
    fn drop_while(&mut self, unwanted: impl Fn(&Stored, usize) -> bool) {
        while let Some(old) = self.entries.pop_front_if(|old| unwanted(old, self.bytes)) {
            self.bytes -= old.entry.size();
        }
    }
}

impl Outbox {
    pub fn ready(&self) -> i64 {
        *self.ready.borrow()
    }

    pub fn watch(&self) -> watch::Receiver<i64> {
        self.ready.subscribe()
    }

    pub fn bytes(&self) -> u64 {
        *self.bytes.lock()
    }

    pub fn entry(&self, store: &Store, sequence: i64) -> Result<Stored> {
        let recall = || {
            let entries = &self.cache.lock().entries;
            entries.get(usize::try_from(sequence - entries.front()?.receipt.sequence).ok()?).cloned()
        };
        recall().map_or_else(|| store.entry(sequence), Ok)
    }

    pub fn sinks(&self) -> BTreeMap<String, Progress> {
        self.sinks.lock().clone()
    }

    pub fn progress(&self, sink: &str) -> Progress {
        self.sinks.lock().get(sink).cloned().unwrap_or_default()
    }

    /// It never goes back, whatever a sink that has been replaced may still say.
    pub fn advance(&self, sink: &str, progress: Progress) {
        let mut sinks = self.sinks.lock();
        if let Some(old) = sinks.get_mut(sink).filter(|old| old.delivered <= progress.delivered) {
            *old = progress;
        }
        let through = sinks.values().map(|progress| progress.delivered).min().unwrap_or(0);
        self.cache.lock().drop_while(|old, _| old.receipt.sequence <= through);
        self.progressed.notify_one();
    }

    pub fn reach(&self, sink: &str, position: Position) {
        self.reached.lock().insert(sink.into(), position);
    }

    /// How far in the source every sink has got. It can be past any entry, since a window may leave none.
    pub fn delivered(&self) -> Option<Lsn> {
        let (head, positions) = self.published.lock().clone();
        let of = |(sink, progress): (String, Progress)| match progress.delivered >= head {
            true => positions.of(&sink),
            false => self.reached.lock().get(&sink).copied(),
        };
        self.sinks().into_iter().map(|sink| Some(of(sink)?.bookmark.after)).min()?
    }

    /// What this sink's receipt for this entry may vouch for.
    pub fn fingerprints(&self, sink: &str, sequence: i64) -> Vec<Fingerprint> {
        self.proofs.lock().get(sink).map(|proofs| proofs.for_receipt(sequence)).unwrap_or_default()
    }

    pub fn set_proofs(&self, proofs: BTreeMap<String, Proofs>) {
        *self.proofs.lock() = proofs;
    }

    pub fn has_opened(&self, sink: &str) {
        self.opened.lock().insert(sink.into());
        self.progressed.notify_one();
    }

    pub fn has_closed(&self, sink: &str) {
        self.opened.lock().remove(sink);
    }

    pub fn set_finished(&self, is_finished: bool) {
        self.ready.send_if_modified(|_| self.is_finished.swap(is_finished, Ordering::Relaxed) != is_finished);
    }

    /// Whether no entry is expected after this one.
    pub fn is_last(&self, sequence: i64) -> bool {
        sequence >= self.ready() && self.is_finished.load(Ordering::Relaxed)
    }

    pub async fn progressed(&self) {
        self.progressed.notified().await
    }

    pub fn is_delivered(&self) -> bool {
        let opened = self.opened.lock();
        self.sinks.lock().iter().all(|(name, progress)| opened.contains(name) && progress.delivered >= self.ready())
    }
}

pub struct Appender {
    pub outbox: Arc<Outbox>,
    /// Where the next entries leave the sinks.
    pub positions: Arc<Positions>,
    /// Tells this host's entries from any others with the same sequence.
    run: String,
    /// Every entry in the file, committed or not.
    index: VecDeque<Indexed>,
    head: i64,
    last_whole: i64,
    uncommitted_bytes: u64,
    stored_sinks: BTreeMap<String, Progress>,
    buffer: Vec<u8>,
    pub cache_bytes: usize,
}

impl Appender {
    pub fn open(store: &Store) -> Result<Self> {
        let mut appender = Appender {
            outbox: Arc::default(),
            positions: Arc::default(),
            run: format!("{:016x}", getrandom::u64()?),
            index: VecDeque::new(),
            head: 0,
            last_whole: 0,
            uncommitted_bytes: 0,
            stored_sinks: store.sinks()?.into_iter().collect(),
            buffer: Vec::new(),
            cache_bytes: CACHE_BYTES,
        };
        appender.roll_back(store)?;
        appender.publish();
        Ok(appender)
    }

    /// Forgets what the store has rolled back. No sink has seen any of it.
    pub fn roll_back(&mut self, store: &Store) -> Result<()> {
        (self.index, self.head, self.uncommitted_bytes) =
            (store.outbox_index()?.into(), store.fact("head")?.unwrap_or(0), 0);
        self.positions = store.positions()?.into();
        let first_open = self.index.iter().rev().take_while(|entry| !entry.whole).last();
        self.last_whole = first_open.map_or(self.head, |entry| entry.sequence - 1);
        *self.outbox.bytes.lock() = self.index.iter().map(|entry| entry.size).sum();
        *self.outbox.cache.lock() = Cache::default();
        let mut sinks = self.outbox.sinks.lock();
        *sinks = self
            .stored_sinks
            .iter()
            .map(|(name, stored)| (name.clone(), sinks.get(name).unwrap_or(stored).clone()))
            .collect();
        Ok(())
    }

    pub fn head(&self) -> i64 {
        self.head
    }

    /// Whether the last entry ends between transactions.
    pub fn is_whole(&self) -> bool {
        self.last_whole == self.head
    }

    pub fn has_room_in_commit(&self) -> bool {
        self.uncommitted_bytes < COMMIT_BYTES
    }

    /// A sink that is new starts after the last whole transaction.
    pub fn set_sinks<'a>(&mut self, names: impl Iterator<Item = &'a String>) {
        let (mut sinks, start) = (self.outbox.sinks.lock(), Progress { delivered: self.last_whole, receipt: None });
        *sinks = names.map(|name| (name.clone(), sinks.get(name).unwrap_or(&start).clone())).collect();
    }

    pub fn append(&mut self, store: &Store, mut batches: Vec<Batch>, whole: bool) -> Result<()> {
        batches.retain(|batch| !batch.is_empty() || batch.notice.is_some());
        // An empty entry is still needed to end a transaction whose last rows were filtered out.
        if batches.is_empty() && (!whole || self.is_whole()) {
            return Ok(());
        }
        self.push(store, batches, whole)
    }

    /// An entry with nothing in it has each sink commit, and so renew its receipt.
    pub fn append_empty(&mut self, store: &Store) -> Result<()> {
        self.push(store, Vec::new(), true)
    }

    fn push(&mut self, store: &Store, batches: Vec<Batch>, whole: bool) -> Result<()> {
        self.head += 1;
        let entry = Entry::new(batches, whole, jiff::Timestamp::now().as_nanosecond() as i64);
        let receipt = Receipt { sequence: self.head, run: self.run.clone() };
        let stored = Stored { receipt, entry: entry.into(), positions: Some(self.positions.clone()) };
        let size = store.append(&stored, &mut self.buffer)?;
        self.buffer.shrink_to(self.cache_bytes.min(COMMIT_BYTES as usize));
        self.index.push_back(Indexed { sequence: self.head, size, whole });
        self.uncommitted_bytes += size;
        *self.outbox.bytes.lock() += size;
        let mut cache = self.outbox.cache.lock();
        cache.bytes += stored.entry.size();
        cache.entries.push_back(stored);
        cache.drop_while(|_, bytes| bytes > self.cache_bytes);
        if whole {
            self.last_whole = self.head;
        }
        Ok(())
    }

    /// Commits the store, with the sinks' progress, and without the entries that they all have.
    pub fn commit(&mut self, store: &Store) -> Result<()> {
        let sinks = self.outbox.sinks();
        for name in
            sinks.keys().chain(self.stored_sinks.keys()).filter(|&name| sinks.get(name) != self.stored_sinks.get(name))
        {
            store.set_sink(name, sinks.get(name))?;
        }
        let through = sinks.values().map(|progress| progress.delivered).min().unwrap_or(0);
        if self.index.front().is_some_and(|oldest| oldest.sequence <= through) {
            store.trim(through)?;
        }
        if std::mem::take(&mut self.uncommitted_bytes) > 0 {
            store.set_fact("head", &self.head)?;
        }
        store.commit()?;
        self.stored_sinks = sinks;
        while let Some(old) = self.index.pop_front_if(|entry| entry.sequence <= through) {
            *self.outbox.bytes.lock() -= old.size;
        }
        Ok(())
    }

    /// Lets the sinks have what is committed.
    pub fn publish(&self) {
        *self.outbox.published.lock() = (self.last_whole, self.positions.clone());
        self.outbox.ready.send_if_modified(|ready| std::mem::replace(ready, self.last_whole) != self.last_whole);
    }
}
