//! The rows of one snapshot of a mirror.
//!
//! An equality delete applies only to earlier snapshots. So each key that changes is deleted once, and
//! of its rows in this snapshot all but the last are left out.

use std::collections::HashMap;
use std::io::Write;

use lake::files::OpenFile;
use lake::roll::Roll;
use lsnpipe_plugin::parquet::{Field, FieldType, Line, Op};
use lsnpipe_plugin::{Batch, DataType, Failure, Kind, Result, Rows, Value};

/// What the map and the allocator add to a key.
const KEY_OVERHEAD: usize = 64;

/// Keys can be compared only while these stay the same.
#[derive(PartialEq)]
pub struct Key {
    pub fields: Vec<Field>,
    types: Vec<DataType>,
}

impl Key {
    /// `fields` has one for each column.
    pub fn of(rows: &Rows, fields: &[Field]) -> Result<Self> {
        let positions = rows.table().key.iter().map(|name| rows.position(name)).collect::<Result<Vec<_>>>()?;
        Ok(Key {
            fields: positions.iter().map(|&at| fields[at].clone()).collect(),
            types: positions.iter().map(|&at| rows.table().columns[at].data_type).collect(),
        })
    }
}

pub struct Mirror {
    pub key: Key,
    /// None while the table has no rows to delete.
    pub deletes: Option<OpenFile>,
    /// The file and the line of each key's row, unless that has been deleted.
    lines: HashMap<Vec<u8>, Option<(u32, u32)>>,
}

/// Equal for values that the table stores as equal.
fn spell(out: &mut Vec<u8>, value: Value, field: &Field) -> Result<()> {
    let start = out.len();
    match value {
        Value::Unavailable => return Err(Failure::rejected(format!("its key column {} is unavailable", field.name))),
        Value::Null => {}
        Value::Int(number) => out.extend(number.to_le_bytes()),
        Value::Text(text) => out.extend(text.as_bytes()),
        Value::Bytes(bytes) => out.extend(bytes),
        Value::TimestampTz { seconds, nanos, .. } if field.field_type != FieldType::Text => {
            write!(out, "{seconds}.{nanos}")?
        }
        other => write!(out, "{other}")?,
    }
    let length = if value.is_present() { (out.len() - start) as u32 } else { u32::MAX };
    out.extend(length.to_le_bytes());
    Ok(())
}

impl Mirror {
    pub fn new(key: Key, has_rows: bool) -> Result<Self> {
        Ok(Mirror { deletes: has_rows.then(|| OpenFile::new(&key.fields)).transpose()?, key, lines: HashMap::new() })
    }

    /// Puts rows in `files[at]`. Every row is an upsert, since a resync or a replay may repeat its key.
    pub fn write(
        &mut self,
        batch: &Batch,
        rows: &Rows,
        files: &mut [OpenFile],
        at: usize,
        roll: &mut Roll,
    ) -> Result<()> {
        let columns = self.key.fields.iter().map(|field| Ok((rows.position(&field.name)?, field)));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        let (mut puts, mut deletes, mut omitted) = (Vec::new(), Vec::new(), vec![Vec::new(); files.len()]);
        let mut key_bytes = 0;
        for (row, kind) in batch.kinds().into_iter().enumerate() {
            let (mut key, line) = (Vec::new(), |op| Line { row: row as u32, op, sequence: 0 });
            for &(column, field) in &columns {
                spell(&mut key, rows.value(row, column), field).map_err(|failure| failure.at(row))?;
            }
            let is_put = !matches!(kind, Kind::UpdateBefore | Kind::Delete);
            let (place, size) = (is_put.then_some((at as u32, files[at].lines + puts.len() as u32)), key.capacity());
            match self.lines.insert(key, place) {
                Some(Some((file, line))) => omitted[file as usize].push(line),
                Some(None) => {}
                None => {
                    deletes.push(line(Op::Delete));
                    key_bytes += size + KEY_OVERHEAD;
                }
            }
            puts.extend(is_put.then(|| line(Op::Insert)));
        }
        roll.hold(key_bytes as u64);
        files[at].append(batch, &puts, roll)?;
        files
            .iter()
            .zip(omitted)
            .filter(|(_, lines)| !lines.is_empty())
            .for_each(|(open, lines)| open.file.omit(&lines));
        self.deletes.iter_mut().try_for_each(|file| file.append(batch, &deletes, roll))
    }
}
