//! The source's state, which moves only together with the events that it accounts for.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use anyhow::{Result, anyhow};
use tokio::sync::{mpsc, oneshot};

use crate::event::Batch;
use crate::source::link::{Drift, Window};
use crate::source::mssql::policy::{Policy, ServerError};
use crate::source::mssql::state::{Checkpoint, StreamState, TableState};

pub struct Emitter {
    pub stream: StreamState,
    tables: BTreeMap<i32, TableState>,
    changed: BTreeSet<i32>,
    pub fulfilled: Vec<i64>,
    pub drift: Vec<Drift>,
    unsent_end: Option<Arc<()>>,
    last_end: Weak<()>,
    windows: mpsc::Sender<Window>,
}

impl Emitter {
    pub fn new(stream: StreamState, tables: BTreeMap<i32, TableState>, windows: mpsc::Sender<Window>) -> Self {
        Emitter {
            stream,
            tables,
            changed: BTreeSet::new(),
            fulfilled: Vec::new(),
            drift: Vec::new(),
            unsent_end: None,
            last_end: Weak::new(),
            windows,
        }
    }

    pub fn tables(&self) -> &BTreeMap<i32, TableState> {
        &self.tables
    }

    pub fn set_table(&mut self, id: i32, state: Option<TableState>) {
        if self.tables.get(&id) != state.as_ref() {
            self.changed.insert(id);
            let reading = |table: Option<&TableState>| table.is_some_and(|table| table.snapshot().is_some());
            if reading(self.tables.get(&id)) && !reading(state.as_ref()) {
                self.last_end = Arc::downgrade(self.unsent_end.get_or_insert_default());
            }
            match state {
                Some(state) => self.tables.insert(id, state),
                None => self.tables.remove(&id),
            };
        }
    }

    /// Whether the rows of every finished snapshot have passed the plugins and reached the outbox.
    pub fn snapshots_stored(&self) -> bool {
        self.last_end.strong_count() == 0
    }

    pub fn has_news(&self) -> bool {
        !self.changed.is_empty() || !self.fulfilled.is_empty() || !self.drift.is_empty()
    }

    /// Sends batches that the state doesn't account for yet.
    pub async fn send_part(&mut self, batches: Vec<Batch>) -> Result<()> {
        if batches.is_empty() {
            return Ok(());
        }
        self.send(Window { batches, whole: self.stream.cursor.between_transactions(), ..Window::default() }).await
    }

    pub async fn announce(&mut self, batches: Vec<Batch>) -> Result<()> {
        let whole = self.stream.cursor.between_transactions();
        self.send(Window { batches, announces: true, whole, ..Window::default() }).await
    }

    pub async fn send_with_checkpoint(&mut self, batches: Vec<Batch>) -> Result<()> {
        let window = self.checkpoint(batches);
        self.send(window).await
    }

    /// Returns once a restart could not go back to an earlier state.
    pub async fn wait_until_stored(&mut self) -> Result<()> {
        let (stored, confirmation) = oneshot::channel();
        let window = Window { stored: Some(stored), ..self.checkpoint(Vec::new()) };
        self.send(window).await?;
        confirmation
            .await
            .map_err(|_| ServerError::raised(Policy::Retry, "the pipeline did not store the source's state"))
    }

    fn checkpoint(&mut self, batches: Vec<Batch>) -> Window {
        let tables =
            std::mem::take(&mut self.changed).into_iter().map(|id| (id, self.tables.get(&id).cloned())).collect();
        Window {
            batches,
            checkpoint: Some(Checkpoint { stream: self.stream.clone(), tables }),
            whole: self.stream.cursor.between_transactions(),
            announces: false,
            unreadable: Vec::new(),
            fulfils: std::mem::take(&mut self.fulfilled),
            drift: std::mem::take(&mut self.drift),
            snapshot_end: self.unsent_end.take(),
            stored: None,
        }
    }

    async fn send(&mut self, window: Window) -> Result<()> {
        self.windows.send(window).await.map_err(|_| anyhow!("the pipeline has stopped"))
    }
}
