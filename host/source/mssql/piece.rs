//! Rows read from a table, by column.

use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::field::store;
use super::server::Cells;
use super::shape::Shape;
use crate::event::{Batch, Kind, Origin, Packed};

const LARGEST_GUESS: usize = 256 << 10;

#[derive(Clone, Serialize, Deserialize)]
pub struct Piece {
    pub rows: usize,
    columns: Vec<Packed>,
}

impl Piece {
    pub fn size(&self) -> usize {
        self.columns.iter().map(Packed::size).sum()
    }

    pub fn into_batch(self, shape: &Shape) -> Batch {
        let (kinds, origins) = (vec![Kind::Read; self.rows], vec![Origin::default(); self.rows]);
        Batch { kinds, origins, columns: self.columns.into_iter().map(Arc::new).collect(), ..shape.batch() }
    }
}

pub struct PieceBuilder<'a> {
    shape: &'a Shape,
    piece: Piece,
    scratch: Vec<u8>,
}

impl<'a> PieceBuilder<'a> {
    pub fn new(shape: &'a Shape) -> Self {
        let piece = Piece { rows: 0, columns: shape.fields.iter().map(|_| Packed::empty()).collect() };
        PieceBuilder { shape, piece, scratch: Vec::new() }
    }

    /// Returns the bytes gathered so far.
    pub fn push(&mut self, row: &impl Cells) -> Result<usize> {
        self.piece.rows += 1;
        let mut size = self.piece.rows * size_of::<Origin>();
        for (at, ((packed, field), column)) in
            self.piece.columns.iter_mut().zip(&self.shape.fields).zip(&self.shape.table.columns).enumerate()
        {
            store(packed, column, field.in_key, row.cell(at), &mut self.scratch)?;
            size += packed.data.len();
        }
        Ok(size)
    }

    pub fn take(&mut self) -> Piece {
        // The next is likely to be as large, and growing would copy it and leave up to half of it unused.
        let room = |length: usize| length + length / 16;
        let like = |last: &Packed| Packed {
            states: Vec::new(),
            ends: Vec::with_capacity(room(last.ends.len())),
            data: Vec::with_capacity(room(last.data.len()).min(LARGEST_GUESS)),
        };
        let next = Piece { rows: 0, columns: self.piece.columns.iter().map(like).collect() };
        std::mem::replace(&mut self.piece, next)
    }
}
