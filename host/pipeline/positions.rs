//! Where in the source each entry leaves each sink, for its receipt.
//!
//! After a recovery the stream starts at the oldest sink's position, and stops exactly at each of the
//! others'. So a window is either wholly in a target already, or wholly new to it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::time::Instant;

use super::ledger::{Ledger, Response};
use super::spec::exclude;
use super::versions::LoadedPipeline;
use crate::event::{Batch, Notice};
use crate::source::{Bookmark, StreamState};
use crate::store::{Position, Positions, Store};

/// How long the receipt of a sink that gets no events may lag. It must not outlive CDC's retention.
const RENEW_EVERY: Duration = Duration::from_secs(60);
pub const STATE_LOST: &str = "a plugin's state was lost, and could not be rebuilt";
pub const HISTORY_LOST: &str = "it holds changes that the database has lost, in a restore or a failover";

pub struct Tracker {
    now: Arc<Positions>,
    plugin_state: u64,
    /// What the receipts were last renewed with, and when they next may be.
    renewed: Option<Position>,
    renew_at: Instant,
    is_due: bool,
}

impl Tracker {
    pub fn open(store: &Store) -> Result<Self> {
        let mut tracker =
            Tracker { now: Arc::default(), plugin_state: 0, renewed: None, renew_at: Instant::now(), is_due: false };
        tracker.roll_back(store)?;
        tracker.renewed = tracker.now.stream;
        Ok(tracker)
    }

    pub fn roll_back(&mut self, store: &Store) -> Result<()> {
        self.now = store.positions()?.into();
        self.plugin_state = store.plugin_state_digest()?;
        Ok(())
    }

    pub fn now(&self) -> Arc<Positions> {
        self.now.clone()
    }

    pub fn set_plugin_state(&mut self, store: &Store, digest: u64) -> Result<()> {
        if std::mem::replace(&mut self.plugin_state, digest) == digest {
            return Ok(());
        }
        Arc::make_mut(&mut self.now).stream.iter_mut().for_each(|position| position.plugin_state = digest);
        store.set_plugin_state_digest(digest)
    }

    /// Keeps a window's rows from the sinks that hold them already.
    pub fn skip(&self, pipeline: &LoadedPipeline, outputs: &mut [Batch]) {
        // A partition's truncate has a place in its stream, as its rows do.
        let is_held =
            |batch: &Batch| batch.notice.is_none_or(|it| it == Notice::Truncate && pipeline.spec.kafka.is_some());
        for sink in self.now.ahead.keys() {
            let rows = outputs.iter_mut().filter(|batch| is_held(batch));
            rows.for_each(|batch| exclude(batch, sink, &pipeline.spec.sinks));
        }
    }

    /// A sink that the stream has reached is held to the plugin state that its rows were made with.
    pub fn advance(
        &mut self,
        store: &Store,
        pipeline: &LoadedPipeline,
        ledger: &mut Ledger,
        stream: &StreamState,
    ) -> Result<()> {
        let here = Position { bookmark: Bookmark::of(stream), plugin_state: self.plugin_state };
        let now = Arc::make_mut(&mut self.now);
        now.stream = Some(here);
        let reached: Vec<_> =
            now.ahead.extract_if(.., |_, held| !stream.stops.contains(&held.bookmark.after)).collect();
        for (sink, held) in &reached {
            let (copies, reason) = match () {
                _ if held.bookmark.after != here.bookmark.after => (ledger.select(|id, _| id.0 == *sink), HISTORY_LOST),
                _ if held.plugin_state != here.plugin_state => (ledger.made_with_state(pipeline, sink), STATE_LOST),
                _ => continue,
            };
            copies.iter().for_each(|id| ledger.mark_stale(id, reason, Response::Policy));
        }
        if reached.is_empty() { Ok(()) } else { store.set_sinks_ahead(&now.ahead) }
    }

    /// Has every receipt renewed at the next chance.
    pub fn renew(&mut self) {
        self.is_due = true;
    }

    /// The same, if the stream has moved since they last were.
    pub fn renew_if_moved(&mut self) {
        self.renew_at = Instant::now();
    }

    /// Says whether to renew them now.
    pub fn take_renewal(&mut self) -> bool {
        let is_due = self.is_due || self.renew_at <= Instant::now() && self.renewed != self.now.stream;
        if is_due {
            (self.renewed, self.renew_at, self.is_due) = (self.now.stream, Instant::now() + RENEW_EVERY, false);
        }
        is_due
    }
}
