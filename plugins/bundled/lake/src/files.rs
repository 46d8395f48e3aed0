//! Files that the host is filling.

use lsnpipe_plugin::parquet::{self, Field, File, Line};
use lsnpipe_plugin::{Batch, Failure, Place, Result};

use crate::roll::Roll;

pub struct OpenFile {
    pub file: File,
    pub fields: Vec<Field>,
    pub lines: u32,
    size: u64,
}

impl OpenFile {
    pub fn new(fields: &[Field]) -> Result<Self> {
        Ok(OpenFile { file: parquet::create(fields)?, fields: fields.into(), lines: 0, size: 0 })
    }

    /// Where the file with these fields is, which a change of schema therefore adds.
    pub fn among(files: &mut Vec<OpenFile>, fields: &[Field]) -> Result<usize> {
        if let Some(at) = files.iter().position(|file| file.fields == fields) {
            return Ok(at);
        }
        files.push(OpenFile::new(fields)?);
        Ok(files.len() - 1)
    }

    /// A failure's row is the batch's.
    pub fn append(&mut self, batch: &Batch, lines: &[Line], roll: &mut Roll) -> Result<()> {
        let in_batch = |failure: Failure| Failure { row: failure.row.map(|at| lines[at as usize].row), ..failure };
        let size = self.file.append(batch, lines).map_err(in_batch)?;
        roll.hold(size.saturating_sub(self.size));
        (self.size, self.lines) = (size, self.lines + lines.len() as u32);
        Ok(())
    }
}

/// Turns a failure's row in a batch into its place in the delivery.
pub fn blame(failure: Failure, batch: usize, order: &[Place]) -> Failure {
    let place = order.iter().position(|place| place.batch as usize == batch && Some(place.row) == failure.row);
    Failure { row: place.map(|at| at as u32), ..failure }
}
