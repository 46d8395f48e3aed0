//! A plugin's key-value state. A call's writes count only if the call succeeds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use sha2::{Digest, Sha256};
use wasmtime::{Result, bail};

/// What each entry costs beyond its bytes.
const OVERHEAD: usize = 64;

pub const NO_STATE: &str = "it keeps state, so it needs instances = 1, and can't run in a worker on Kafka";

/// None removes the key.
pub type StateChanges = Vec<(Vec<u8>, Option<Vec<u8>>)>;

/// Shared by a plugin's instances and versions.
#[derive(Clone, Default)]
pub struct SharedState(Arc<Mutex<Saved>>);

#[derive(Default)]
struct Saved {
    values: HashMap<Vec<u8>, Vec<u8>>,
    size: usize,
    /// The sum of its entries' digests, which is kept up as they change.
    digest: u64,
    unstored: HashSet<Vec<u8>>,
}

fn cost(key: &[u8], value: Option<&Vec<u8>>) -> usize {
    value.map_or(0, |value| key.len() + value.len() + OVERHEAD)
}

fn digest(key: &[u8], value: Option<&Vec<u8>>) -> u64 {
    let Some(value) = value else { return 0 };
    let hash =
        Sha256::new().chain_update((key.len() as u64).to_le_bytes()).chain_update(key).chain_update(value).finalize();
    u64::from_le_bytes(std::array::from_fn(|at| hash[at]))
}

impl SharedState {
    pub fn new(values: HashMap<Vec<u8>, Vec<u8>>) -> Self {
        let state = SharedState::default();
        state.restore(values);
        state
    }

    pub fn restore(&self, values: HashMap<Vec<u8>, Vec<u8>>) {
        let size = values.iter().map(|(key, value)| cost(key, Some(value))).sum();
        let digest = values.iter().map(|(key, value)| digest(key, Some(value))).fold(0, u64::wrapping_add);
        *self.0.lock() = Saved { values, size, digest, unstored: HashSet::new() };
    }

    /// Zero while it is empty. `owner` keeps two plugins' states from standing in for each other.
    pub fn digest(&self, owner: &str) -> u64 {
        let sum = self.0.lock().digest;
        digest(owner.as_bytes(), (sum != 0).then(|| sum.to_le_bytes().into()).as_ref())
    }

    /// What has changed since this was last called.
    pub fn take_changes(&self) -> StateChanges {
        let mut saved = self.0.lock();
        let keys = std::mem::take(&mut saved.unstored);
        keys.into_iter().map(|key| (key.clone(), saved.values.get(&key).cloned())).collect()
    }
}

#[derive(Default)]
pub struct Draft {
    shared: SharedState,
    writes: HashMap<Vec<u8>, Option<Vec<u8>>>,
    growth: isize,
}

impl Draft {
    pub fn new(shared: SharedState) -> Self {
        Draft { shared, ..Draft::default() }
    }

    pub fn shared(&self) -> SharedState {
        self.shared.clone()
    }

    pub fn get(&self, key: &[u8]) -> Option<Vec<u8>> {
        self.writes.get(key).cloned().unwrap_or_else(|| self.shared.0.lock().values.get(key).cloned())
    }

    pub fn commit(&mut self) {
        let mut saved = self.shared.0.lock();
        for (key, value) in self.writes.drain() {
            saved.size += cost(&key, value.as_ref());
            saved.digest = saved.digest.wrapping_add(digest(&key, value.as_ref()));
            let old = match value {
                Some(value) => saved.values.insert(key.clone(), value),
                None => saved.values.remove(&key),
            };
            saved.size -= cost(&key, old.as_ref());
            saved.digest = saved.digest.wrapping_sub(digest(&key, old.as_ref()));
            saved.unstored.insert(key);
        }
        self.growth = 0;
    }

    pub fn discard(&mut self) {
        self.writes.clear();
        self.growth = 0;
    }

    /// What the host must hold to remember that a key was written.
    pub fn cost_of_noting(&self, key: &[u8]) -> usize {
        if self.writes.contains_key(key) { 0 } else { key.len() + OVERHEAD }
    }

    pub fn write(&mut self, key: Vec<u8>, value: Option<Vec<u8>>, limit: usize) -> Result<()> {
        let change = cost(&key, value.as_ref()) as isize - cost(&key, self.get(&key).as_ref()) as isize;
        self.growth += change;
        if limit == 0 && value.is_some() {
            bail!(NO_STATE);
        }
        if change > 0 && self.shared.0.lock().size.saturating_add_signed(self.growth) > limit {
            bail!("its state is over {}. Raise limits.state", bytesize::ByteSize(limit as u64));
        }
        self.writes.insert(key, value);
        Ok(())
    }
}
