//! Gathers one partition's events into windows. No I/O.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::options::Partition;
use crate::event::{Batch, Column, DataType, Kind, Lsn, Notice, Origin, Table, TableName, Value};
use crate::json::decode::{Received, empty_batch};
use crate::source::{Checkpoint, Cursor, State, StreamState, TableState, Window};

/// A slow plugin has a whole window to get through before any of it is delivered.
const MOST_ROWS: u32 = 1000;
const MOST_BYTES: usize = 512 << 10;

pub struct Windows {
    /// As the last window that is ready leaves it.
    pub stream: StreamState,
    /// The offset after the messages that have been taken.
    next: i64,
    tables: BTreeMap<i32, Arc<Table>>,
    open: Window,
    rows: u32,
    bytes: usize,
    ready: Vec<Window>,
}

impl Windows {
    pub fn new(stream: StreamState, state: &State) -> Self {
        let shapes = state.tables.iter().filter_map(|(&id, table)| Some((id, table.shape.clone()?)));
        let (next, tables) = (stream.cursor.sent().offset(), shapes.collect());
        Windows { stream, next, tables, open: Window::default(), rows: 0, bytes: 0, ready: Vec::new() }
    }

    pub fn next(&self) -> i64 {
        self.next
    }

    pub fn tables(&self) -> &BTreeMap<i32, Arc<Table>> {
        &self.tables
    }

    pub fn take_ready(&mut self) -> Vec<Window> {
        std::mem::take(&mut self.ready)
    }

    /// Starts again from another place, where no sink is known to be ahead.
    pub fn jump(&mut self, stream: StreamState) {
        (self.next, self.stream) = (stream.cursor.sent().offset(), stream);
        self.close(Vec::new());
    }

    /// There is no message from `next` up to this offset. A window ends at each sink's own.
    pub fn reach(&mut self, offset: i64) {
        while let Some(stop) = self.stream.stops.first().map(|stop| stop.offset()).filter(|&stop| stop <= offset) {
            self.next = self.next.max(stop);
            self.stream.stops.remove(0);
            self.close(Vec::new());
        }
        self.next = self.next.max(offset);
    }

    /// Takes what the message at this offset holds.
    pub fn add(&mut self, offset: i64, event: Option<Batch>) {
        self.reach(offset);
        let Some(mut event) = event else { return self.reach(offset + 1) };
        if self.tables.get(&event.source.object_id) != Some(&event.table) {
            self.announce([event.table.clone()]);
        }
        let is_notice = event.notice.is_some();
        if is_notice {
            self.flush();
        }
        (self.rows..).zip(&mut event.origins).for_each(|(place, origin)| origin.place = place);
        (self.rows, self.bytes) = (self.rows + event.len() as u32, self.bytes + event.size());
        match self.open.batches.iter_mut().find(|batch| batch.source.object_id == event.source.object_id) {
            Some(batch) => batch.append_run(&event, 0..event.len()),
            None => self.open.batches.push(event),
        }
        self.pass(offset, is_notice);
    }

    pub fn set_aside(&mut self, partition: &Partition, message: &Received, why: String) {
        self.reach(message.offset);
        let letter = as_row(partition, message);
        self.bytes += letter.size();
        self.open.unreadable.push((letter, why));
        self.pass(message.offset, false);
    }

    fn pass(&mut self, offset: i64, ends_window: bool) {
        self.reach(offset + 1);
        if ends_window || self.rows >= MOST_ROWS || self.bytes >= MOST_BYTES {
            self.flush();
        }
    }

    /// Announces every known table, with these in their new shapes.
    pub fn announce(&mut self, changed: impl IntoIterator<Item = Arc<Table>>) {
        self.flush();
        let mut states = Vec::new();
        for table in changed {
            let (id, has_key) = (empty_batch((*table).clone()).source.object_id, !table.key.is_empty());
            let state = TableState { has_key, shape: Some(table.clone()), ..TableState::new(table.name.clone()) };
            states.push((id, Some(state)));
            self.tables.insert(id, table);
        }
        let notice = |table: &Arc<Table>| Batch { notice: Some(Notice::Schema), ..empty_batch((**table).clone()) };
        let batches: Vec<_> = self.tables.values().map(notice).collect();
        if !batches.is_empty() {
            self.ready.push(Window { batches, whole: true, announces: true, ..Window::default() });
        }
        self.close(states);
    }

    /// Ends the open window, if the offset has moved.
    pub fn flush(&mut self) {
        if self.next != self.stream.cursor.sent().offset() {
            self.close(Vec::new());
        }
    }

    /// Ends the open window, even if it is empty.
    pub fn close(&mut self, tables: Vec<(i32, Option<TableState>)>) {
        self.stream.cursor = Cursor::After(Lsn::of_offset(self.next));
        let checkpoint = Some(Checkpoint { stream: self.stream.clone(), tables });
        self.ready.push(Window { checkpoint, whole: true, ..std::mem::take(&mut self.open) });
        (self.rows, self.bytes) = (0, 0);
    }
}

/// A message as it came, in a table named after its topic.
fn as_row(partition: &Partition, message: &Received) -> Batch {
    fn cell(bytes: &Option<Vec<u8>>) -> (DataType, Value<'_>) {
        let Some(bytes) = bytes else { return (DataType::Bytes, Value::Null) };
        std::str::from_utf8(bytes)
            .map_or((DataType::Bytes, Value::Bytes(bytes)), |text| (DataType::Text, Value::Text(text)))
    }
    let headers = message.headers.iter().map(|(name, value)| (name, String::from_utf8_lossy(value)));
    let headers = serde_json::json!(Vec::from_iter(headers)).to_string();
    let cells = [
        ("partition", (DataType::Int64, Value::Int(partition.number.into()))),
        ("offset", (DataType::Int64, Value::Int(message.offset))),
        ("key", cell(&message.key)),
        ("value", cell(&message.value)),
        ("headers", (DataType::Text, Value::Text(&headers))),
    ];
    let mut batch = empty_batch(Table {
        name: TableName { database: String::new(), schema: "kafka".into(), name: partition.topic.clone() },
        columns: cells.iter().map(|(name, (data_type, _))| Column::new(name, *data_type)).collect(),
        key: vec!["partition".into(), "offset".into()],
    });
    for (packed, (_, (data_type, value))) in batch.columns.iter_mut().zip(cells) {
        assert!(Arc::make_mut(packed).push(data_type, value), "each has its value's own type");
    }
    batch.kinds.push(Kind::Insert);
    batch.origins.push(Origin { time: message.time, ..Origin::default() });
    batch
}
