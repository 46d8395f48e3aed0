//! An event's images as rows. A value that the source did not log becomes unavailable, and never NULL.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::cell;
use super::envelope::{Envelope, Image};
use super::shape::Shape;
use crate::event::{Batch, DataType, Kind, Origin, Value};
use crate::json::headers::{Encoding, UnavailableHeader};

/// How a message says that a value was not logged.
#[derive(Clone, Copy)]
pub enum Gaps<'a> {
    Listed(&'a UnavailableHeader),
    /// Debezium's way.
    Placeholder(&'a str),
}

pub struct Rows<'a> {
    shape: &'a Shape,
    origin: Origin,
    batch: Batch,
}

impl<'a> Rows<'a> {
    pub fn new(shape: &'a Shape, origin: Origin) -> Self {
        Rows { batch: shape.empty.clone(), shape, origin }
    }

    /// A delete of which only the key is known.
    pub fn tombstone(mut self, key: &Image) -> Result<Batch> {
        self.push_key(Kind::Delete, key).map(|()| self.batch)
    }

    pub fn event(mut self, envelope: &Envelope, gaps: Gaps) -> Result<Batch> {
        // PostgreSQL logs only the key of an old row, unless its replica identity is full.
        let may_be_key = envelope.connector() == "postgresql";
        match (&*envelope.op, &envelope.before, &envelope.after) {
            ("r", _, Some(after)) => self.push_image(Kind::Read, after, gaps)?,
            ("c", _, Some(after)) => self.push_image(Kind::Insert, after, gaps)?,
            ("d", Some(before), _) if may_be_key && self.is_blank(before) => self.push_key(Kind::Delete, before)?,
            ("d", Some(before), _) => self.push_image(Kind::Delete, before, gaps)?,
            ("u", before, Some(after)) => {
                match before {
                    Some(before) if !(may_be_key && self.is_blank(before)) => {
                        self.push_image(Kind::UpdateBefore, before, gaps)?
                    }
                    _ => self.push_key(Kind::UpdateBefore, before.as_ref().unwrap_or(after))?,
                }
                self.push_image(Kind::UpdateAfter, after, gaps)?;
                self.batch.split_key_changes();
            }
            _ => bail!("an event has \"op\": \"r\", \"c\" or \"u\" with \"after\", or \"d\" with \"before\""),
        }
        if let Gaps::Placeholder(_) = gaps {
            self.require_whole_new_row()?;
        }
        Ok(self.batch)
    }

    /// A row that is new under its key has no stored value to keep.
    fn require_whole_new_row(&self) -> Result<()> {
        let (batch, row) = (&self.batch, self.batch.len() - 1);
        let lacking = (0..batch.columns.len()).find(|&at| batch.value(row, at) == Value::Unavailable);
        match lacking.filter(|_| batch.kinds[row] == Kind::Insert) {
            Some(at) => bail!(
                "it is a new row of {} without its value of {}. In PostgreSQL, give the table REPLICA IDENTITY FULL",
                batch.table.name,
                batch.table.columns[at].name
            ),
            None => Ok(()),
        }
    }

    /// Whether all but its key is what Debezium writes for a missing value: null, the default, or its type's zero.
    fn is_blank(&self, image: &Image) -> bool {
        const FILLERS: [&str; 13] = [
            "null",
            "0",
            "0.0",
            "false",
            "\"\"",
            "\"AA==\"",
            "[]",
            "{}",
            "\"{}\"",
            "\"00000000-0000-0000-0000-000000000000\"",
            "\"1970-01-01T00:00:00.000000Z\"",
            "\"1970-01-01T00:00:00Z\"",
            "{\"scale\":0,\"value\":\"AA==\"}",
        ];
        let table = &self.batch.table;
        let others = table.columns.iter().zip(&self.shape.defaults).filter(|(one, _)| !table.key.contains(&one.name));
        let mut cells = others.filter_map(|(column, default)| Some((image.get(&column.name)?.get(), column, default)));
        !table.key.is_empty()
            && cells.all(|(json, column, default)| {
                json == "null" || default.as_deref() == Some(json) || !column.nullable && FILLERS.contains(&json)
            })
    }

    fn push_key(&mut self, kind: Kind, image: &Image) -> Result<()> {
        let table = self.batch.table.clone();
        if let Some(name) = table.key.iter().find(|name| !image.contains_key(*name)) {
            bail!("its key lacks {name}");
        }
        self.push(kind, image, |at, _| !table.key.contains(&table.columns[at].name))
    }

    fn push_image(&mut self, kind: Kind, image: &Image, gaps: Gaps) -> Result<()> {
        let (table, shape) = (self.batch.table.clone(), self.shape);
        self.push(kind, image, |at, json| {
            let column = &table.columns[at];
            match gaps {
                Gaps::Listed(lists) => if kind.removes() { &lists.before } else { &lists.after }.contains(&column.name),
                Gaps::Placeholder(_) if table.key.contains(&column.name) => false,
                Gaps::Placeholder(_) if json == "null" => kind.removes() && !column.nullable,
                Gaps::Placeholder(text) => is_placeholder(json, column.data_type, shape.encodings[at], text),
            }
        })
    }

    fn push(&mut self, kind: Kind, image: &Image, is_unavailable: impl Fn(usize, &str) -> bool) -> Result<()> {
        let Batch { table, columns, kinds, origins, .. } = &mut self.batch;
        for (at, (column, packed)) in table.columns.iter().zip(columns).enumerate() {
            let (packed, data_type) = (Arc::make_mut(packed), column.data_type);
            let fits = match image.get(&column.name).map(|json| json.get()) {
                json if is_unavailable(at, json.unwrap_or("null")) => packed.push(data_type, Value::Unavailable),
                None => bail!("its row of {} lacks {}", table.name, column.name),
                Some("null") => column.nullable && packed.push(data_type, Value::Null),
                Some(json) => cell::push(packed, data_type, self.shape.encodings[at], json).is_some(),
            };
            if !fits {
                let required = if column.nullable { "" } else { " not null" };
                bail!("{} of {} is {data_type}{required}, which can't hold its value", column.name, table.name);
            }
        }
        kinds.push(kind);
        origins.push(self.origin);
        Ok(())
    }
}

/// Debezium spells it in the column's own type.
fn is_placeholder(json: &str, data_type: DataType, encoding: Encoding, placeholder: &str) -> bool {
    /// What it makes of the usual placeholder for an array of UUIDs.
    const UUIDS: &str = "[\"b68a35a7-17ad-35b3-af2a-ae46edb4545a\"]";
    if json.len() > 5 * placeholder.len() + UUIDS.len() {
        return false;
    }
    let as_map = || serde_json::json!({placeholder: placeholder}).to_string();
    match (data_type, encoding) {
        (DataType::Bytes, _) => cell::bytes(json, encoding).is_some_and(|bytes| bytes == placeholder.as_bytes()),
        (DataType::Text, Encoding::Plain) => {
            cell::string(json).is_some_and(|text| text == placeholder || text.starts_with('{') && text == as_map())
        }
        (_, Encoding::Json) => {
            let arrays = [serde_json::json!([placeholder]), serde_json::json!(placeholder.as_bytes())];
            json == UUIDS || json == as_map() || arrays.iter().any(|array| *array.to_string() == *json)
        }
        _ => false,
    }
}
