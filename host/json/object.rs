//! A batch's rows as JSON objects. Most of a pipeline's CPU can go here, so each column is looked at once.

use std::sync::Arc;

use super::Json;
use super::datum::{Spelling, integer, needs_escapes, text};
use crate::event::{Batch, Column, DataType, Packed, Value, uuid_text};

/// Up to this many bytes are copied as one block, which costs less than a call to `memcpy`.
const BLOCK: usize = 32;

pub struct Objects<'a> {
    json: &'a Json,
    fields: Vec<Field<'a>>,
}

struct Field<'a> {
    /// `,"name":`, and a block of padding.
    label: Vec<u8>,
    column: &'a Column,
    packed: &'a Packed,
    /// Whether it is text of which no row needs an escape.
    is_plain_text: bool,
}

/// Appends the first `length` bytes.
#[inline(always)]
fn put(out: &mut Vec<u8>, bytes: &[u8], length: usize) {
    match bytes.first_chunk::<BLOCK>().filter(|_| length <= BLOCK) {
        Some(block) => {
            let end = out.len() + length;
            out.extend_from_slice(block);
            out.truncate(end);
        }
        None => out.extend_from_slice(&bytes[..length]),
    }
}

impl<'a> Objects<'a> {
    pub fn new(json: &'a Json, batch: &'a Batch) -> Self {
        let field = |(column, packed): (&'a Column, &'a Arc<Packed>)| {
            let mut label = vec![b','];
            text(&mut label, column.name.as_bytes());
            label.push(b':');
            label.extend([0; BLOCK]);
            let is_plain_text = column.data_type == DataType::Text && !needs_escapes(&packed.data);
            Field { label, column, packed, is_plain_text }
        };
        Objects { json, fields: batch.table.columns.iter().zip(&batch.columns).map(field).collect() }
    }

    /// None is `null`.
    #[inline]
    pub fn write_row(&self, out: &mut Vec<u8>, row: Option<usize>) {
        match row {
            Some(row) => self.write(out, row, self.fields.iter()),
            None => out.extend_from_slice(b"null"),
        }
    }

    pub fn write_columns(&self, out: &mut Vec<u8>, row: usize, columns: &[usize]) {
        self.write(out, row, columns.iter().map(|&at| &self.fields[at]));
    }

    fn write<'f>(&'f self, out: &mut Vec<u8>, row: usize, fields: impl Iterator<Item = &'f Field<'f>>) {
        let start = out.len();
        for field in fields {
            put(out, &field.label, field.label.len() - BLOCK);
            self.write_cell(out, field, row);
        }
        match out.get_mut(start) {
            Some(comma) => *comma = b'{',
            None => out.push(b'{'),
        }
        out.push(b'}');
    }

    #[inline(always)]
    fn write_cell(&self, out: &mut Vec<u8>, &Field { column, packed, is_plain_text, .. }: &Field, row: usize) {
        match (packed.state(row), column.data_type) {
            (0, DataType::Text) if is_plain_text => {
                let span = packed.span(row);
                out.push(b'"');
                put(out, &packed.data[span.start..], span.len());
                out.push(b'"');
            }
            (0, DataType::Text) => text(out, packed.bytes(DataType::Text, row)),
            (0, DataType::Int64) => integer(out, i64::from_le_bytes(packed.data.as_chunks().0[row])),
            (0, DataType::Uuid) => {
                out.push(b'"');
                out.extend_from_slice(&uuid_text(packed.data.as_chunks().0[row]));
                out.push(b'"');
            }
            (_, data_type) => match packed.get(data_type, row) {
                Value::Null => out.extend_from_slice(b"null"),
                Value::Boolean(true) => out.extend_from_slice(b"true"),
                Value::Boolean(false) => out.extend_from_slice(b"false"),
                value => self.json.datum(column, value).write(out, Spelling::default()),
            },
        }
    }
}
