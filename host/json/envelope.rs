//! Each event as `{"before":…,"after":…,"source":…,"op":…}`.

use super::Json;
use super::connect::Side;
use super::datum::integer;
use super::object::Objects;
use crate::event::{
    Batch, Converted, Edge, Entry, Format, Kind, Lsn, Messages, Notice, Origin, Place, Style, TableName, Unconvertible,
};

/// The parts of a batch's messages that are the same in each.
struct Writer<'a> {
    batch: &'a Batch,
    objects: Objects<'a>,
    opening: Vec<u8>,
    source_opening: String,
    database: String,
    table: String,
    closing: String,
    /// All that followed the last event's rows, which those of a snapshot share.
    tail: Vec<u8>,
    last: Option<(Origin, u8)>,
    /// Where the tail's LSNs begin. A transaction's events share what is before.
    lsns_at: usize,
}

fn string(value: &str) -> String {
    serde_json::Value::from(value).to_string()
}

impl Format for Json {
    fn messages(&self, batch: &Batch, made: i64) -> Messages {
        if !self.connect.is_plain() {
            return self.connect_messages(batch, made, None).expect("JSON can spell every value").messages;
        }
        let (mut writer, mut out) = (Writer::new(self, batch, made), Messages::default());
        let key = batch.table.key_positions();
        let key_opening =
            self.key_schemas.then(|| format!("{{\"schema\":{},\"payload\":", self.plain_schema(batch, Side::Key)));
        if batch.notice == Some(Notice::Truncate) && self.truncates {
            let value = out.write(|out| {
                writer.envelope(out, None, None, b't', &Origin { time: made / 1_000_000, ..Origin::default() })
            });

            out.push(0, None, Some(value), None);
        }
        out.list.reserve(batch.len());
        for (row, &kind) in batch.kinds.iter().enumerate().filter(|(_, kind)| **kind != Kind::UpdateBefore) {
            let key = (!key.is_empty()).then(|| {
                out.write(|out| {
                    out.extend(key_opening.iter().flat_map(|opening| opening.bytes()));
                    writer.objects.write_columns(out, row, &key);
                    out.extend(key_opening.as_ref().map(|_| b'}'));
                })
            });
            let value = out.write(|out| writer.event(out, row));

            if out.list.is_empty() {
                out.buffer.reserve((value.len().min(4096) + 32) * batch.len());
            }
            out.push(row, key.clone(), Some(value), None);
            if kind == Kind::Delete && self.tombstones {
                out.push(row, key, None, None);
            }
        }
        out
    }

    fn joined(&self, entry: &Entry, order: &[Place], terminator: &[u8]) -> Vec<u8> {
        if !self.connect.is_plain() {
            let all: Vec<_> = entry.batches.iter().map(|batch| self.messages(batch, entry.made)).collect();
            let values = order.iter().flat_map(|place| {
                let messages = &all[place.batch as usize];
                let rest = &messages.list[messages.list.partition_point(|message| message.row < place.row)..];
                let own = rest.iter().take_while(|message| message.row == place.row);
                own.filter_map(|message| messages.bytes(&message.value))
            });
            return values.flat_map(|value| [value, terminator]).collect::<Vec<_>>().concat();
        }
        let mut writers: Vec<_> = entry.batches.iter().map(|batch| Writer::new(self, batch, entry.made)).collect();
        let mut out = Vec::with_capacity(entry.size() + order.len() * 600);
        for place in order {
            let (writer, row) = (&mut writers[place.batch as usize], place.row as usize);
            if writer.batch.kinds[row] != Kind::UpdateBefore {
                writer.event(&mut out, row);
                out.extend_from_slice(terminator);
            }
        }
        out
    }

    fn topic(&self, table: &TableName) -> String {
        self.routed_topic(table)
    }

    fn convert(&self, batch: &Batch, made: i64, style: Style) -> Result<Converted, Unconvertible> {
        if !self.writes_plain_json(style) {
            if self.type_headers {
                let why = "type-headers is for JSON, and with a schema registry this sink writes Avro".into();
                return Err(Unconvertible { row: None, why });
            }
            return self.connect_messages(batch, made, Some(style));
        }
        let mut messages = self.messages(batch, made);
        if style.debezium_keys && !batch.is_empty() {
            let (keys, start) = (self.keys(batch, style)?.messages, messages.buffer.len());
            messages.buffer.extend_from_slice(&keys.buffer);
            for message in &mut messages.list {
                message.key =
                    keys.list[message.row as usize].key.as_ref().map(|key| start + key.start..start + key.end);
            }
        }
        if self.type_headers {
            self.add_type_headers(batch, &mut messages);
        }
        Ok(Converted { messages, ..Converted::default() })
    }

    fn keys(&self, batch: &Batch, style: Style) -> Result<Converted, Unconvertible> {
        self.connect_keys(batch, style)
    }
}

/// Debezium's `source.snapshot`.
pub fn snapshot_word(edge: Edge, read: bool) -> &'static str {
    match edge {
        _ if !read => "false",
        Edge::None => "true",
        Edge::First => "first",
        Edge::FirstOfTable => "first_in_data_collection",
        Edge::LastOfTable => "last_in_data_collection",
        Edge::Last => "last",
    }
}

impl<'a> Writer<'a> {
    fn new(json: &'a Json, batch: &'a Batch, made: i64) -> Self {
        let name = &batch.table.name;
        let schema =
            json.value_schemas.then(|| format!("{{\"schema\":{},\"payload\":", json.plain_schema(batch, Side::Value)));
        Writer {
            batch,
            objects: Objects::new(json, batch),
            closing: format!(
                "\",\"ts_ms\":{},\"ts_us\":{},\"ts_ns\":{made}}}{}",
                made / 1_000_000,
                made / 1000,
                if schema.is_some() { "}" } else { "" }
            ),
            opening: (schema.unwrap_or_default() + "{\"before\":").into(),
            source_opening: format!(
                ",\"source\":{{\"version\":\"{}\",\"connector\":\"sqlserver\",\"name\":{},\"ts_ms\":",
                env!("CARGO_PKG_VERSION"),
                string(&json.prefix)
            ),
            database: format!("\",\"db\":{},\"sequence\":null,\"ts_us\":", string(&name.database)),
            table: format!(",\"schema\":{},\"table\":{},\"change_lsn\":", string(&name.schema), string(&name.name)),
            tail: Vec::new(),
            last: None,
            lsns_at: 0,
        }
    }

    /// The event that ends at this row.
    fn event(&mut self, out: &mut Vec<u8>, row: usize) {
        let (before, after, op) = match self.batch.kinds[row] {
            Kind::Read => (None, Some(row), b'r'),
            Kind::Insert => (None, Some(row), b'c'),
            Kind::UpdateBefore | Kind::UpdateAfter => (Some(row - 1), Some(row), b'u'),
            Kind::Delete => (Some(row), None, b'd'),
        };
        self.envelope(out, before, after, op, &self.batch.origins[row]);
    }

    fn envelope(&mut self, out: &mut Vec<u8>, before: Option<usize>, after: Option<usize>, op: u8, origin: &Origin) {
        out.extend_from_slice(&self.opening);
        self.objects.write_row(out, before);
        out.extend_from_slice(b",\"after\":");
        self.objects.write_row(out, after);
        let now = (Origin { place: 0, ..*origin }, op);
        let shared = |(origin, op): (Origin, u8)| (origin.time, origin.edge, op == b'r');
        let last = self.last.replace(now);
        if last.map(shared) != Some(shared(now)) {
            self.begin_tail(origin, op == b'r');
        }
        if last != Some(now) {
            self.end_tail(origin, op);
        }
        out.extend_from_slice(&self.tail);
    }

    fn end_tail(&mut self, origin: &Origin, op: u8) {
        let out = &mut self.tail;
        out.truncate(self.lsns_at);
        lsn(out, origin.change);
        out.extend_from_slice(b",\"commit_lsn\":");
        lsn(out, origin.commit);
        out.extend_from_slice(b",\"event_serial_no\":");
        if origin.serial == 0 {
            out.extend_from_slice(b"null")
        } else {
            integer(out, origin.serial)
        }
        out.extend_from_slice(b"},\"transaction\":null,\"op\":\"");
        out.push(op);
        out.extend_from_slice(self.closing.as_bytes());
    }

    fn begin_tail(&mut self, origin: &Origin, read: bool) {
        let out = &mut self.tail;
        out.clear();
        out.extend_from_slice(self.source_opening.as_bytes());
        integer(out, origin.time);
        out.extend_from_slice(b",\"snapshot\":\"");
        out.extend_from_slice(snapshot_word(origin.edge, read).as_bytes());
        out.extend_from_slice(self.database.as_bytes());
        integer(out, origin.time.saturating_mul(1000));
        out.extend_from_slice(b",\"ts_ns\":");
        integer(out, origin.time.saturating_mul(1_000_000));
        out.extend_from_slice(self.table.as_bytes());
        self.lsns_at = out.len();
    }
}

#[inline]
fn lsn(out: &mut Vec<u8>, lsn: Lsn) {
    if lsn == Lsn::ZERO {
        return out.extend_from_slice(b"null");
    }
    out.push(b'"');
    out.extend_from_slice(&lsn.text());
    out.push(b'"');
}
