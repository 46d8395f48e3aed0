//! What a candidate is tried on.

use std::collections::VecDeque;

use crate::event::Batch;

const MOST_BYTES: usize = 2 << 20;
const TABLES_A_WINDOW: usize = 16;

#[derive(Default, Clone)]
pub struct Samples {
    /// The source's tables, as last announced.
    pub schemas: Vec<Batch>,
    /// The latest rows of a few of them, before any plugin.
    pub recent: VecDeque<Batch>,
    /// Where it must be smaller than usual.
    pub most_bytes: Option<usize>,
}

impl Samples {
    /// Rows stay for as long as their table keeps its shape.
    pub fn announce(&mut self, schemas: Vec<Batch>) {
        self.recent.retain(|batch| schemas.iter().any(|schema| schema.table == batch.table));
        self.schemas = schemas;
    }

    pub fn keep(&mut self, batches: &[Batch]) {
        let most = self.most_bytes.unwrap_or(MOST_BYTES).min(MOST_BYTES);
        for batch in batches.iter().filter(|batch| !batch.is_empty()).take(TABLES_A_WINDOW) {
            self.recent.retain(|old| old.source.object_id != batch.source.object_id);
            let rows = self.most_bytes.map_or(usize::MAX, |_| batch.len() * (most / 4) / batch.size().max(1));
            let kept = if rows < batch.len() { batch.select(0..batch.event_at(rows).end) } else { batch.clone() };
            self.recent.push_front(Batch { audience: None, ..kept });
        }
        let mut size = 0;
        self.recent.retain(|batch| {
            size += batch.size();
            size <= most
        });
    }
}
