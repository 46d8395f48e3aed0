//! Manifests and manifest lists of format 2, with the field ids of the table specification.
//!
//! A manifest leaves its entries' snapshot and sequence number to be inherited from the list, so a commit
//! that is tried again writes only a new list.

use lsnpipe_plugin::objects::Uploaded;
use lsnpipe_plugin::parquet::Field;
use lsnpipe_plugin::{Failure, Result, objects};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::avro::{self, Datum, Record};
use crate::metadata::{Metadata, Snapshot};
use crate::store::Store;

const ADDED: i64 = 1;
const EQUALITY_DELETES: i64 = 2;
const CONTENT: i64 = 517;
/// Those added, and those that were there.
pub const FILE_COUNTS: [i64; 2] = [504, 505];
pub const ROW_COUNTS: [i64; 2] = [512, 513];

/// One that is written, and in no snapshot yet.
#[derive(Clone, Serialize, Deserialize)]
pub struct Manifest {
    /// Inside the store.
    pub path: String,
    length: u64,
    spec: i32,
    pub deletes: bool,
    pub files: u64,
    pub rows: u64,
}

pub struct Entry<'a> {
    pub path: &'a str,
    pub fields: &'a [Field],
    pub uploaded: &'a Uploaded,
}

fn field(id: i64, name: &str, of: Value) -> Value {
    json!({"name": name, "type": of, "field-id": id})
}

fn optional(id: i64, name: &str, of: Value) -> Value {
    json!({"name": name, "type": ["null", of], "default": null, "field-id": id})
}

fn record(name: &str, fields: Vec<Value>) -> Value {
    json!({"type": "record", "name": name, "fields": fields})
}

/// From column ids. The key's id is `key`, and the value's the next.
fn map(key: i64, values: &str) -> Value {
    let pair = vec![field(key, "key", json!("int")), field(key + 1, "value", json!(values))];
    json!({"type": "array", "logicalType": "map", "items": record(&format!("k{key}_v{}", key + 1), pair)})
}

fn entry_schema() -> Value {
    let file = vec![
        field(134, "content", json!("int")),
        field(100, "file_path", json!("string")),
        field(101, "file_format", json!("string")),
        field(102, "partition", record("r102", Vec::new())),
        field(103, "record_count", json!("long")),
        field(104, "file_size_in_bytes", json!("long")),
        optional(109, "value_counts", map(119, "long")),
        optional(110, "null_value_counts", map(121, "long")),
        optional(125, "lower_bounds", map(126, "bytes")),
        optional(128, "upper_bounds", map(129, "bytes")),
        optional(135, "equality_ids", json!({"type": "array", "items": "int", "element-id": 136})),
    ];
    let entry = vec![
        field(0, "status", json!("int")),
        optional(1, "snapshot_id", json!("long")),
        optional(3, "sequence_number", json!("long")),
        optional(4, "file_sequence_number", json!("long")),
        field(2, "data_file", record("r2", file)),
    ];
    record("manifest_entry", entry)
}

fn list_schema() -> Value {
    let summary = vec![
        field(509, "contains_null", json!("boolean")),
        optional(518, "contains_nan", json!("boolean")),
        optional(510, "lower_bound", json!("bytes")),
        optional(511, "upper_bound", json!("bytes")),
    ];
    let manifest = vec![
        field(500, "manifest_path", json!("string")),
        field(501, "manifest_length", json!("long")),
        field(502, "partition_spec_id", json!("int")),
        field(CONTENT, "content", json!("int")),
        field(515, "sequence_number", json!("long")),
        field(516, "min_sequence_number", json!("long")),
        field(503, "added_snapshot_id", json!("long")),
        field(504, "added_files_count", json!("int")),
        field(505, "existing_files_count", json!("int")),
        field(506, "deleted_files_count", json!("int")),
        field(512, "added_rows_count", json!("long")),
        field(513, "existing_rows_count", json!("long")),
        field(514, "deleted_rows_count", json!("long")),
        optional(507, "partitions", json!({"type": "array", "items": record("r508", summary), "element-id": 508})),
        optional(519, "key_metadata", json!("bytes")),
    ];
    record("manifest_file", manifest)
}

impl Entry<'_> {
    fn record(&self, store: &Store, deletes: bool) -> Record {
        let Uploaded { size, rows, fields: summaries } = self.uploaded;
        let ids = || self.fields.iter().map(|field| Datum::Number(field.id.unwrap_or_default().into()));
        let map = |key: i64, value: &dyn Fn(&objects::FieldSummary) -> Option<Datum>| {
            let pair = |(id, summary)| Some(Datum::Record([(key, id), (key + 1, value(summary)?)].into()));
            Datum::List(ids().zip(summaries).filter_map(pair).collect())
        };
        let file = [
            (134, Datum::Number(if deletes { EQUALITY_DELETES } else { 0 })),
            (100, store.url(self.path).as_str().into()),
            (101, "PARQUET".into()),
            (102, Datum::Record(Record::new())),
            (103, Datum::Number(*rows as i64)),
            (104, Datum::Number(*size as i64)),
            (109, map(119, &|_| Some(Datum::Number(*rows as i64)))),
            (110, map(121, &|summary| Some(Datum::Number(summary.nulls as i64)))),
            (125, map(126, &|summary| Some(Datum::Bytes(summary.bounds.clone()?.0)))),
            (128, map(129, &|summary| Some(Datum::Bytes(summary.bounds.clone()?.1)))),
            (135, if deletes { Datum::List(ids().collect()) } else { Datum::Null }),
        ];
        [(0, Datum::Number(ADDED)), (2, Datum::Record(file.into()))].into()
    }
}

impl Manifest {
    pub fn write(store: &Store, table: &Metadata, entries: &[Entry], deletes: bool) -> Result<Manifest> {
        let (schema, spec) = (table.schema()?, table.unpartitioned()?);
        let metadata = [
            ("schema", json!(schema).to_string()),
            ("schema-id", schema.schema_id.to_string()),
            ("partition-spec", "[]".into()),
            ("partition-spec-id", spec.to_string()),
            ("format-version", "2".into()),
            ("content", if deletes { "deletes" } else { "data" }.into()),
        ];
        let records = Vec::from_iter(entries.iter().map(|entry| entry.record(store, deletes)));
        let (path, bytes) =
            (store.new_path(table, "metadata", "avro")?, avro::write(&entry_schema(), &metadata, &records)?);
        objects::put(&path, &bytes)?;
        let rows = entries.iter().map(|entry| entry.uploaded.rows).sum();
        Ok(Manifest { path, length: bytes.len() as u64, spec, deletes, files: entries.len() as u64, rows })
    }

    /// As the list of the snapshot that adds it has it.
    pub fn listed(&self, store: &Store, snapshot: i64, sequence: i64) -> Record {
        let numbers = [
            (501, self.length as i64),
            (502, self.spec.into()),
            (CONTENT, self.deletes.into()),
            (515, sequence),
            (516, sequence),
            (503, snapshot),
            (504, self.files as i64),
            (505, 0),
            (506, 0),
            (512, self.rows as i64),
            (513, 0),
            (514, 0),
        ];
        let others = [(500, store.url(&self.path).as_str().into()), (507, Datum::List(Vec::new()))];
        numbers.into_iter().map(|(id, number)| (id, Datum::Number(number))).chain(others).collect()
    }
}

/// Adds up these fields over a list's manifests of data, or of deletes.
pub fn total(list: &[Record], deletes: bool, fields: [i64; 2]) -> i64 {
    let chosen = list.iter().filter(|manifest| manifest.get(&CONTENT) == Some(&Datum::Number(deletes.into())));
    let counts = chosen.flat_map(|manifest| fields.map(|id| manifest.get(&id)));
    counts.map(|count| if let Some(Datum::Number(count)) = count { *count } else { 0 }).sum()
}

pub fn read_list(store: &Store, snapshot: &Snapshot) -> Result<Vec<Record>> {
    let url = &snapshot.manifest_list;
    // Its snapshot may just have been replaced and expired.
    let file = objects::get(&store.path(url)?)?.ok_or_else(|| Failure::transient(format!("{url} is missing")))?;
    avro::read(&file).ok_or_else(|| {
        Failure::fatal(format!("{url} is damaged, or is compressed with something other than Avro's deflate"))
    })
}

/// Returns its URL.
pub fn write_list(store: &Store, table: &Metadata, ids: &[(&str, String)], list: &[Record]) -> Result<String> {
    let (path, metadata) = (store.new_path(table, "metadata", "list.avro")?, [("format-version", "2".into())]);
    objects::put(&path, &avro::write(&list_schema(), &[ids, &metadata].concat(), list)?)?;
    Ok(store.url(&path))
}
