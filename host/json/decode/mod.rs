//! Reads a topic's messages back into rows: lsnpipe's by their type headers, and Debezium's by their schemas.

mod cell;
mod envelope;
mod rows;
mod shape;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use envelope::{Envelope, Wrapped};
use rows::{Gaps, Rows};
use shape::Shape;
pub use shape::empty_batch;

use super::headers::{self, UnavailableHeader};
use crate::event::{Batch, Kind, Lsn, Notice, Origin, TableName};

/// How many messages can come between a delete and its tombstone.
pub const TOMBSTONE_REACH: usize = 64;
const MOST_SHAPES: usize = 1000;

#[derive(Clone, Default)]
pub struct Received {
    pub offset: i64,
    /// UTC milliseconds.
    pub time: i64,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Vec<u8>)>,
}

impl Received {
    fn header(&self, name: &str) -> Option<&[u8]> {
        self.headers.iter().rfind(|(own, _)| own == name).map(|(_, value)| &value[..])
    }
}

/// Marks a message whose writer sent no types.
#[derive(Debug)]
pub struct Untyped;

impl std::fmt::Display for Untyped {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(
            "it doesn't say its columns' types. If lsnpipe writes the topic, set type-headers = true in that \
             pipeline's [source], and give its kafka sink no deserializer. If Debezium does, set \
             value.converter.schemas.enable=true",
        )
    }
}

/// Marks a tombstone or a truncate that can be read only after some row of its table.
#[derive(Debug)]
pub struct UnknownTable;

impl std::fmt::Display for UnknownTable {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("it is a tombstone or a truncate, and no row near it tells its table and key")
    }
}

/// For the messages of one partition, in order.
pub struct Decoder {
    placeholder: String,
    /// By all that each was made from.
    shapes: HashMap<Vec<u8>, Arc<Shape>>,
    /// Debezium's tables as they last were, each with the name of its key's schema.
    latest: HashMap<TableName, (Arc<Shape>, Option<String>)>,
    /// The keys whose tombstones would only repeat a delete.
    deleted: VecDeque<Vec<u8>>,
}

impl Decoder {
    pub fn new(placeholder: &str) -> Self {
        Decoder {
            placeholder: placeholder.into(),
            shapes: HashMap::new(),
            latest: HashMap::new(),
            deleted: VecDeque::new(),
        }
    }

    /// Learns the tables that only this other has seen.
    pub fn learn_from(&mut self, other: Decoder) {
        other.latest.into_iter().for_each(|(name, known)| _ = self.latest.entry(name).or_insert(known));
    }

    /// One event, or a truncate notice. None where the message changes no row. Errors quote no value.
    pub fn decode(&mut self, message: &Received) -> Result<Option<Batch>> {
        let at = self.deleted.iter().position(|key| Some(key) == message.key.as_ref());
        let follows_delete = at.and_then(|at| self.deleted.remove(at)).is_some();
        let place = Lsn::of_offset(message.offset + 1);
        let origin = Origin { commit: place, change: place, time: message.time, ..Origin::default() };
        let batch = match (&message.value, &message.key) {
            (Some(value), _) => self.event(message, value, origin)?,
            // Compaction removes the delete, and leaves only this.
            (None, Some(key)) if !follows_delete => return self.tombstone(message, key, origin).map(Some),
            (None, _) => None,
        };
        if batch.as_ref().is_some_and(|batch| batch.kinds == [Kind::Delete]) {
            self.deleted.extend(message.key.clone());
            self.deleted.drain(..self.deleted.len().saturating_sub(TOMBSTONE_REACH));
        }
        Ok(batch)
    }

    fn shape(&mut self, from: &[u8], make: impl FnOnce() -> Result<Shape>) -> Result<Arc<Shape>> {
        if let Some(shape) = self.shapes.get(from) {
            return Ok(shape.clone());
        }
        if self.shapes.len() >= MOST_SHAPES {
            self.shapes.clear();
        }
        Ok(self.shapes.entry(from.into()).or_insert(make()?.into()).clone())
    }

    fn event(&mut self, message: &Received, value: &[u8], usual: Origin) -> Result<Option<Batch>> {
        let value = Wrapped::parse(value, "value")?;
        let envelope = match serde_json::from_str::<Envelope>(value.payload) {
            Ok(envelope) if envelope.op != "m" => envelope,
            _ if value.is_about_no_row() => return Ok(None),
            _ => bail!("it is not Debezium's envelope of a table's row, with `op`, `source`, `before` and `after`"),
        };
        let listed = message.header(headers::UNAVAILABLE).map(serde_json::from_slice::<UnavailableHeader>).transpose();
        let listed = listed.with_context(|| format!("its {} header is damaged", headers::UNAVAILABLE))?;
        let listed = listed.unwrap_or_default();
        let (shape, gaps) = match (message.header(headers::TABLE), value.schema) {
            (Some(header), _) => (self.shape(header, || Shape::of_header(header))?, Gaps::Listed(&listed)),
            (None, Some(schema)) if !envelope.is_lsnpipes() => {
                (self.debeziums(message, schema, &envelope)?, Gaps::Placeholder(&self.placeholder))
            }
            (None, _) => bail!(Untyped),
        };
        Ok(Some(match &*envelope.op {
            "t" => Batch { notice: Some(Notice::Truncate), ..shape.empty.clone() },
            _ => Rows::new(&shape, envelope.origin(usual)).event(&envelope, gaps)?,
        }))
    }

    fn debeziums(&mut self, message: &Received, schema: &str, envelope: &Envelope) -> Result<Arc<Shape>> {
        let name = envelope.table()?;
        if envelope.op == "t" {
            return Ok(self.latest.get(&name).context(UnknownTable)?.0.clone());
        }
        let key = message.key.as_deref().map(|key| Wrapped::parse(key, "key")).transpose()?;
        let columns = key.as_ref().map(Wrapped::columns).transpose()?.unwrap_or_default();
        let from = format!("{schema}{name:?}{columns:?}");
        let shape =
            self.shape(from.as_bytes(), || Shape::of_schema(schema, name.clone(), columns, envelope.connector()))?;
        if self.latest.get(&name).is_none_or(|(known, _)| !Arc::ptr_eq(known, &shape)) {
            self.latest.insert(name, (shape.clone(), key.and_then(|key| key.schema_name())));
        }
        Ok(shape)
    }

    fn tombstone(&mut self, message: &Received, key: &[u8], origin: Origin) -> Result<Batch> {
        let key = Wrapped::parse(key, "key")?;
        let (columns, schema_name) = (key.columns()?, key.schema_name());
        let shape = match message.header(headers::TABLE) {
            Some(header) => self.shape(header, || Shape::of_header(header))?,
            None => {
                let fits = |(shape, name): &&(Arc<Shape>, _)| *name == schema_name && shape.empty.table.key == columns;
                let [(only, _)] = self.latest.values().filter(fits).collect::<Vec<_>>()[..] else {
                    bail!(UnknownTable)
                };
                only.clone()
            }
        };
        Rows::new(&shape, origin).tombstone(&serde_json::from_str(key.payload)?)
    }
}
