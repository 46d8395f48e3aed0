//! Mends rows by having the source look their keys up again. What it finds goes through the plugins
//! and the outbox in its place in the stream, so it can't overwrite a newer change.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::compare::Wrong;
use super::copy::{Copy, Row};
use super::fresh::{Fresh, Plugins};
use super::record::{SourceKey, event};
use crate::event::{Batch, DataType, Kind, Origin, SourceTable, Table, Value};
use crate::source::Request;

/// So that one fits in a request to the host.
const KEYS_A_REPAIR: usize = 200;

/// Keys of one source table, to send again to one sink.
#[derive(Clone, Serialize, Deserialize)]
pub struct Repair {
    sink: String,
    source: SourceTable,
    /// Only the key's columns.
    table: Table,
    pub(super) keys: Vec<Vec<String>>,
}

impl Repair {
    pub fn lookups(&self) -> Result<Vec<Request>> {
        let shape = Batch::new(self.table.clone().into(), self.source.clone().into());
        let lookup = |key: &Vec<String>| {
            let batch = key_only(&shape, key, &self.sink);
            Ok(Request::Lookup(batch.with_context(|| format!("a key does not fit {}", self.source.name))?.into()))
        };
        self.keys.iter().map(lookup).collect()
    }
}

/// What the source sends for a key that it no longer has.
fn key_only(shape: &Batch, key: &[String], sink: &str) -> Option<Batch> {
    let positions = Some(shape.table.key_positions()).filter(|own| !own.is_empty() && own.len() == key.len())?;
    let mut batch = Batch {
        kinds: vec![Kind::Delete],
        origins: vec![Origin::default()],
        audience: Some(vec![sink.into()]),
        ..shape.clone()
    };
    for (at, (packed, column)) in batch.columns.iter_mut().zip(&shape.table.columns).enumerate() {
        let bytes;
        let value = match positions.iter().position(|&own| own == at).map(|part| &key[part]) {
            None => Value::Unavailable,
            Some(text) if column.data_type == DataType::Bytes => {
                bytes = hex::decode(text).ok()?;
                Value::Bytes(&bytes)
            }
            Some(text) => Value::Text(text),
        };
        Arc::make_mut(packed).push(column.data_type, value).then_some(())?;
    }
    Some(batch)
}

/// The lookups that are safe to ask for, and that reach these rows.
pub fn plan(fresh: &mut Fresh, at: usize, wrong: &[Wrong]) -> Result<Vec<Repair>> {
    let (copy, shapes) = (&fresh.record.copies[at], &fresh.sources);
    let mut keys = BTreeMap::<i32, BTreeSet<Vec<String>>>::new();
    for row in wrong {
        let mut deleted = |(id, key): &SourceKey| rehearse(&mut fresh.trial, copy, shapes.get(id)?, key);
        let found = match &row.source_key {
            Some(known) => deleted(known).map(|_| known.clone()),
            // A pipeline that skips operations is meant to keep rows that the source has not.
            None if !fresh.pipeline.source.skipped.is_empty() => None,
            None => {
                let wanted = copy.key_of(&copy.identity(), &row.key);
                let guesses =
                    copy.sources.iter().filter_map(|(&id, source)| Some((id, guess(copy, source, &row.key)?)));
                let mut reaching = guesses.filter(|guess| deleted(guess).is_some_and(|keys| keys.contains(&wanted)));
                // Where two tables could hold the key, one's delete could remove a row that the other has just put.
                reaching.next().filter(|_| reaching.next().is_none())
            }
        };
        found.into_iter().for_each(|(id, key)| _ = keys.entry(id).or_default().insert(key));
    }
    let mut repairs = Vec::new();
    for (id, keys) in keys {
        let Batch { table, source, .. } = shapes.get(&id).context("a table was never announced")?;
        let columns = table.key_positions().into_iter().map(|at| table.columns[at].clone()).collect();
        let table = Table { columns, ..(**table).clone() };
        repairs.extend(Vec::from_iter(keys).chunks(KEYS_A_REPAIR).map(|keys| Repair {
            sink: copy.sink.plugin.name.clone(),
            source: (**source).clone(),
            table: table.clone(),
            keys: keys.into(),
        }));
    }
    Ok(repairs)
}

/// The source key of a row that only the target has: its columns by name, or else in their order.
fn guess(copy: &Copy, source: &SourceTable, row: &Row) -> Option<Vec<String>> {
    let by_name: Option<Vec<usize>> = source.key.iter().map(|name| copy.table.position(name).ok()).collect();
    let owners = copy.owner_columns();
    let in_order = || copy.table.key_positions().into_iter().filter(|at| !owners.contains(at)).collect();
    by_name.unwrap_or_else(in_order).into_iter().map(|at| row[at].clone()).collect()
}

/// The copy's keys that a delete of this source key removes.
/// None where the sink would get a row that it can't find, and would stop at.
fn rehearse(plugins: &mut Plugins, copy: &Copy, shape: &Batch, key: &[String]) -> Option<Vec<Row>> {
    let outputs = plugins.run(&[key_only(shape, key, &copy.sink.plugin.name)?], true).ok()?;
    let mut removed = Vec::new();
    for batch in outputs.iter().filter(|batch| copy.sink.takes(batch)) {
        let key = Some(batch.table.key_positions()).filter(|key| !key.is_empty())?;
        for event in (0..batch.len()).map(|row| event(batch, row, None)) {
            key.iter().all(|&at| event.cells[at].is_some()).then_some(())?;
            if copy.takes(batch) && copy.fits(batch) {
                removed.push(copy.key_of(&key, &event.cells));
            }
        }
    }
    Some(removed)
}
