//! What the units of one process share: turns at each target, and memory.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio::time::Instant;

use super::spec::Pipeline;
use crate::plugin::Grants;
use crate::target::sql::Address;

/// How many plans and closed sinks may be asking their targets at once, each with a connection of its own.
const ASKING: usize = 4;
const SHORTEST_TURN: Duration = Duration::from_secs(1);
const SMALLEST_PAGE: usize = 32 << 10;

pub struct Pools {
    /// How many units may have one sink open.
    open: usize,
    memory: usize,
    units: AtomicUsize,
    /// By sink, and by how many may have a turn.
    turns: Mutex<HashMap<(String, usize), Arc<Turns>>>,
    pub asking: Semaphore,
}

/// Turns at one sink's target, first come first served.
pub struct Turns {
    free: Arc<Semaphore>,
    waiting: AtomicUsize,
    asked: Notify,
}

pub struct Turn {
    turns: Arc<Turns>,
    /// When it began, and then until when it may be kept with a backlog.
    time: Instant,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Pools {
    pub fn new(open: usize, memory: usize) -> Arc<Self> {
        let (units, turns) = Default::default();
        Arc::new(Pools { open, memory, units, turns, asking: Semaphore::new(ASKING) })
    }

    pub fn sizes(&self) -> (usize, usize) {
        (self.open, self.memory)
    }

    pub fn set_units(&self, count: usize) {
        self.units.store(count, Ordering::Relaxed);
    }

    pub fn units(&self) -> usize {
        self.units.load(Ordering::Relaxed).max(1)
    }

    /// None for a sink that only writes files, each unit its own.
    pub fn turns(&self, sink: &str, grants: &Grants) -> Option<Arc<Turns>> {
        let most = match &grants.sql {
            // SQLite has one writer, and lines on standard output must not be mixed.
            Some(Address::Sqlite(_)) => 1,
            None if grants.name_no_target() => 1,
            None if grants.kafka.is_none() && grants.http.is_empty() => return None,
            _ => self.open,
        };
        let new = || Arc::new(Turns { free: Semaphore::new(most).into(), waiting: 0.into(), asked: Notify::new() });
        Some(self.turns.lock().entry((sink.into(), most)).or_insert_with(new).clone())
    }
}

struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}

impl Turns {
    pub async fn take(self: &Arc<Self>) -> Turn {
        let mut permit = self.free.clone().try_acquire_owned().ok();
        if permit.is_none() {
            self.waiting.fetch_add(1, Ordering::SeqCst);
            let _waiting = Waiting(&self.waiting);
            // Only the one that has been idle longest need give way.
            self.asked.notify_one();
            permit = self.free.clone().acquire_owned().await.ok();
        }
        Turn { turns: self.clone(), time: Instant::now(), _permit: permit }
    }
}

impl Turn {
    /// The sink has opened. At least as long again goes to delivering, or a slow target would get little done.
    pub fn opened(&mut self) {
        self.time = Instant::now() + self.time.elapsed().max(SHORTEST_TURN);
    }

    pub fn is_over(&self) -> bool {
        self.is_wanted() && self.time <= Instant::now()
    }

    fn is_wanted(&self) -> bool {
        self.turns.waiting.load(Ordering::SeqCst) > 0
    }

    pub async fn wanted(&self) {
        while !self.is_wanted() {
            self.turns.asked.notified().await;
        }
    }
}

/// The allocator keeps freed memory for each thread, and one that then sleeps would never give it back.
pub fn release_threads_memory() {
    // SAFETY: it touches only memory that has been freed, and does nothing for a thread that has allocated none.
    unsafe { libmimalloc_sys::mi_collect(true) }
}

impl Pipeline {
    /// The size of each of a unit's buffers, of which it has about eight. None where it has the process to itself.
    ///
    /// The shares are equal, so no unit ever waits for memory that another holds.
    pub fn buffer_bytes(&self) -> Option<usize> {
        let pools = self.pools.as_ref()?;
        Some((pools.memory / pools.units() / 8).max(SMALLEST_PAGE))
    }

    /// With the source's buffers no larger than that.
    pub fn within_its_share(mut self) -> Self {
        let most = self.buffer_bytes().unwrap_or(usize::MAX);
        (self.source.page_bytes, self.source.spill_bytes) =
            (self.source.page_bytes.min(most), self.source.spill_bytes.min(most));
        self
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn turn_goes_to_whoever_has_waited_longest_and_is_not_wanted_by_one_who_gave_up() {
        let turns = Pools::new(8, 0).turns("print", &Grants::default()).unwrap();
        let held = turns.take().await;
        assert!(turns.take().now_or_never().is_none() && held.wanted().now_or_never().is_none());
        let (mut first, mut second) = (Box::pin(turns.take()), Box::pin(turns.take()));
        assert!((&mut first).now_or_never().is_none() && (&mut second).now_or_never().is_none());
        held.wanted().await;
        drop(held);
        assert!(turns.take().now_or_never().is_none() && (&mut second).now_or_never().is_none());
        assert!(first.await.is_wanted());
        assert!(!second.await.is_wanted());
    }
}
