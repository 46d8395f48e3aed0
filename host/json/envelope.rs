//! Each event as `{"before":…,"after":…,"source":…,"op":…}`.

use super::Json;
use super::connect::Side;
use super::datum::{integer, text};
use crate::event::{
    Batch, Converted, Edge, Entry, Format, Kind, Lsn, Messages, Notice, Origin, Place, Style, TableName, Unconvertible,
};

/// The parts of a batch's messages that are the same in each.
struct Writer<'a> {
    json: &'a Json,
    batch: &'a Batch,
    /// Each column's `"name":`.
    labels: Vec<Vec<u8>>,
    opening: Vec<u8>,
    source_opening: String,
    database: String,
    table: String,
    closing: String,
    /// The last origin's `source` up to its LSNs, which a snapshot's rows and a transaction's share.
    source: (Option<(i64, Edge, bool)>, Vec<u8>),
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
                    writer.object(out, Some(row), key.iter().copied());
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
        let label = |name: &str| {
            let mut label = Vec::new();
            text(&mut label, name.as_bytes());
            label.push(b':');
            label
        };
        let schema =
            json.value_schemas.then(|| format!("{{\"schema\":{},\"payload\":", json.plain_schema(batch, Side::Value)));
        Writer {
            json,
            batch,
            labels: batch.table.columns.iter().map(|column| label(&column.name)).collect(),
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
            source: (None, Vec::new()),
        }
    }

    #[inline]
    fn object(&self, out: &mut Vec<u8>, row: Option<usize>, columns: impl Iterator<Item = usize>) {
        let Some(row) = row else { return out.extend_from_slice(b"null") };
        let mut separator = b'{';
        for at in columns {
            out.push(std::mem::replace(&mut separator, b','));
            out.extend_from_slice(&self.labels[at]);
            self.json.write_cell(out, &self.batch.table.columns[at], &self.batch.columns[at], row);
        }
        out.push(b'}');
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
        self.object(out, before, 0..self.labels.len());
        out.extend_from_slice(b",\"after\":");
        self.object(out, after, 0..self.labels.len());
        self.describe_source(origin, op == b'r');
        out.extend_from_slice(&self.source.1);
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

    fn describe_source(&mut self, origin: &Origin, read: bool) {
        let (known, out) = &mut self.source;
        if known.replace((origin.time, origin.edge, read)) == *known {
            return;
        }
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
