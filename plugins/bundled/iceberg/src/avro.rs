//! As much of Avro's container files as manifests need. Fields go by Iceberg's ids, since writers differ in their names.

use std::collections::BTreeMap;

use lsnpipe_plugin::{Failure, Result};
use serde_json::Value as Schema;

const MAGIC: &[u8] = b"Obj\x01";
const LARGEST_BLOCK: usize = 64 << 20;

pub type Record = BTreeMap<i64, Datum>;

#[derive(Clone, PartialEq)]
pub enum Datum {
    Null,
    /// Also a boolean.
    Number(i64),
    /// Also a string.
    Bytes(Vec<u8>),
    List(Vec<Datum>),
    Record(Record),
}

impl From<&str> for Datum {
    fn from(text: &str) -> Self {
        Datum::Bytes(text.into())
    }
}

fn put_number(out: &mut Vec<u8>, number: i64) {
    let mut zigzag = ((number << 1) ^ (number >> 63)) as u64;
    while zigzag > 127 {
        out.push(zigzag as u8 | 128);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put_number(out, bytes.len() as i64);
    out.extend(bytes);
}

fn kind(schema: &Schema) -> &str {
    schema.as_str().or(schema["type"].as_str()).unwrap_or("")
}

/// None where it doesn't fit the schema, whose unions must be of null and one type.
fn encode(out: &mut Vec<u8>, schema: &Schema, datum: &Datum) -> Option<()> {
    match (kind(schema), datum) {
        (_, Datum::Null) if schema.is_array() => out.push(0),
        _ if schema.is_array() => {
            put_number(out, 1);
            encode(out, &schema[1], datum)?;
        }
        ("int" | "long", &Datum::Number(number)) => put_number(out, number),
        ("boolean", &Datum::Number(bit)) => out.push(bit as u8),
        ("string" | "bytes", Datum::Bytes(bytes)) => put_bytes(out, bytes),
        ("array", Datum::List(items)) => {
            if !items.is_empty() {
                put_number(out, items.len() as i64);
            }
            items.iter().try_for_each(|item| encode(out, &schema["items"], item))?;
            out.push(0);
        }
        ("record", Datum::Record(record)) => encode_record(out, schema, record)?,
        _ => return None,
    }
    Some(())
}

fn encode_record(out: &mut Vec<u8>, schema: &Schema, record: &Record) -> Option<()> {
    schema["fields"].as_array()?.iter().try_for_each(|field| {
        encode(out, &field["type"], record.get(&field["field-id"].as_i64()?).unwrap_or(&Datum::Null))
    })
}

pub fn write(schema: &Schema, metadata: &[(&str, String)], records: &[Record]) -> Result<Vec<u8>> {
    let (mut out, mut block) = (MAGIC.to_vec(), Vec::new());
    let own = [("avro.schema", schema.to_string()), ("avro.codec", "deflate".into())];
    put_number(&mut out, (own.len() + metadata.len()) as i64);
    for (key, value) in own.iter().chain(metadata) {
        put_bytes(&mut out, key.as_bytes());
        put_bytes(&mut out, value.as_bytes());
    }
    out.push(0);
    let sync = wasip2::random::random::get_random_bytes(16);
    out.extend(&sync);
    let encoded = records.iter().try_for_each(|record| encode_record(&mut block, schema, record));
    encoded.ok_or_else(|| Failure::fatal("a manifest lacks a field that format 2 requires"))?;
    if !records.is_empty() {
        put_number(&mut out, records.len() as i64);
        put_bytes(&mut out, &miniz_oxide::deflate::compress_to_vec(&block, 1));
        out.extend(sync);
    }
    Ok(out)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    fn number(&mut self) -> Option<i64> {
        let mut zigzag = 0u64;
        for shift in (0..64).step_by(7) {
            let byte = self.take(1)?[0];
            zigzag |= u64::from(byte & 127) << shift;
            if byte < 128 {
                return Some((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64));
            }
        }
        None
    }

    fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = self.number()?;
        self.take(length.try_into().ok()?)
    }

    /// The items of an array or a map.
    fn items<T>(&mut self, mut item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let mut items = Vec::new();
        loop {
            let count = match self.number()? {
                0 => return Some(items),
                count @ 1.. => count.unsigned_abs(),
                // The block's size follows a negative count.
                count => self.number().map(|_| count.unsigned_abs())?,
            };
            for _ in 0..count {
                items.push(item(self)?);
            }
        }
    }

    fn datum(&mut self, schema: &Schema) -> Option<Datum> {
        if let Some(branches) = schema.as_array() {
            let branch = usize::try_from(self.number()?).ok()?;
            return self.datum(branches.get(branch)?);
        }
        Some(match kind(schema) {
            "null" => Datum::Null,
            "int" | "long" => Datum::Number(self.number()?),
            "boolean" => Datum::Number(self.take(1)?[0].into()),
            "string" | "bytes" => Datum::Bytes(self.bytes()?.into()),
            "array" => Datum::List(self.items(|reader| reader.datum(&schema["items"]))?),
            "record" => Datum::Record(self.record(schema)?),
            _ => return None,
        })
    }

    fn record(&mut self, schema: &Schema) -> Option<Record> {
        let fields = schema["fields"].as_array()?.iter();
        fields.map(|field| Some((field["field-id"].as_i64()?, self.datum(&field["type"])?))).collect()
    }
}

/// None for a file that is damaged, or has a codec other than deflate.
pub fn read(file: &[u8]) -> Option<Vec<Record>> {
    let mut reader = Reader(file.strip_prefix(MAGIC)?);
    let metadata = BTreeMap::from_iter(reader.items(|reader| Some((reader.bytes()?, reader.bytes()?)))?);
    let schema: Schema = serde_json::from_slice(metadata.get(&b"avro.schema"[..])?).ok()?;
    let (sync, mut records) = (reader.take(16)?, Vec::new());
    while !reader.0.is_empty() {
        let (count, stored) = (reader.number()?, reader.bytes()?);
        let block = match metadata.get(&b"avro.codec"[..]).copied() {
            None | Some(b"null") => stored.to_vec(),
            Some(b"deflate") => miniz_oxide::inflate::decompress_to_vec_with_limit(stored, LARGEST_BLOCK).ok()?,
            Some(_) => return None,
        };
        let mut block = Reader(&block);
        for _ in 0..count {
            records.push(block.record(&schema)?);
        }
        reader.take(16).filter(|&end| end == sync && block.0.is_empty())?;
    }
    Some(records)
}
