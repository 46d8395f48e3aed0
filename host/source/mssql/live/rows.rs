//! Reading rows from tables and change tables, with the statements of `tsql`.

use std::time::Duration;

use anyhow::Result;

use super::decode::{self, Columns, Millis};
use super::server::Live;
use crate::event::Value;
use crate::source::mssql::driver::Row;
use crate::source::mssql::server::{AskRows, Cells, Change, Query, Rows, Trial};
use crate::source::mssql::shape::Shape;
use crate::source::mssql::state::{Bound, BoundPart, Position, Range};
use crate::source::mssql::tsql::{self, Param, Statement, quote, table};

/// How many columns `tsql::changes` selects between the fields and the update mask.
const BEFORE_MASK: usize = 6;

impl Cells for Row {
    #[inline]
    fn cell(&self, at: usize) -> Value<'_> {
        self.value(at)
    }

    fn update_mask(&self, shape: &Shape) -> Value<'_> {
        self.value(shape.fields.len() + BEFORE_MASK)
    }
}

impl AskRows for Live {
    type Row = Row;

    async fn changes(
        &mut self,
        Query { shape, after, to, range, only_in_range }: Query<'_>,
        most: usize,
        mut each: impl FnMut(&Row, Change) -> Result<()> + Send,
    ) -> Result<()> {
        let decode = |_, row: &Row| {
            let mut columns = Columns::starting_at(row, shape.fields.len());
            let change = Change {
                position: Position {
                    commit: columns.get("__$start_lsn")?,
                    command: columns.get("__$command_id")?,
                    sequence: columns.get("__$seqval")?,
                    operation: columns.get("__$operation")?,
                },
                time: columns.or_default::<Millis>("lsn_time_mapping.tran_end_time")?.0,
                in_range: range.is_none() || columns.get("the range's flag")?,
            };
            each(row, change)
        };
        self.connection.each(&tsql::changes(shape, after, to, most, range, only_in_range), decode).await
    }

    async fn rows(
        &mut self,
        shape: &Shape,
        which: Rows<'_>,
        mut each: impl FnMut(&Row) -> Result<()> + Send,
    ) -> Result<()> {
        let statement = match which {
            Rows::Chunk(range) => tsql::chunk(shape, range),
            Rows::Key(columns, key) => tsql::by_key(shape, columns, key),
        };
        self.connection.each(&statement, |_, row| each(row)).await
    }

    async fn estimate_rows(&mut self, shape: &Shape) -> Result<u64> {
        let text = "SELECT SUM(rows) FROM sys.partitions WHERE object_id = @P1 AND index_id IN (0, 1)";
        let statement = Statement::new(text, [Param::Int(shape.source.object_id.into())]);
        Ok(decode::one(&mut self.connection, statement, |row| row.or_default("partitions.rows")).await?.unwrap_or(0))
    }

    async fn ends(&mut self, shape: &Shape, column: &str) -> Result<Option<(i128, i128)>> {
        // The column may have been given another type since the catalog was read.
        let row = self.connection.row(&tsql::least_and_greatest(shape, column)).await?;
        let number = |at| Columns::starting_at(row.as_ref()?, at).get::<i128>(column).ok();
        Ok(number(0).zip(number(1)))
    }

    async fn next_bound(&mut self, shape: &Shape, from: Range<'_>, rows: usize) -> Result<Option<Bound>> {
        let row = self.connection.row(&tsql::next_bound(shape, from.columns, from.low, rows)).await?;
        Ok(row.map(|row| (0..from.columns.len()).map(|at| BoundPart::of(row.value(at))).collect()))
    }

    async fn has_value(&mut self, shape: &Shape, column: &str) -> Result<bool> {
        let text =
            format!("SELECT TOP (1) 1 FROM {} WHERE {} IS NOT NULL", table(&shape.source.current_name), quote(column));
        Ok(self.connection.row(&Statement::new(text, [])).await?.is_some())
    }

    async fn try_reading(&mut self, shape: &Shape, trial: Trial) -> Result<()> {
        let mut statement = tsql::try_reading(shape, trial != Trial::Changes);
        if trial == Trial::Filter {
            statement.text += &format!(" WHERE 1 = 1{}", tsql::and_filter(shape));
        }
        self.connection.rows(&statement).await.map(drop)
    }

    async fn limit_lock_wait(&mut self, limit: Option<Duration>) -> Result<()> {
        if self.lock_wait != limit {
            let millis = limit.map_or(-1, |limit| limit.as_millis() as i64);
            let change = format!("SET LOCK_TIMEOUT {millis}");
            self.connection.set(&change, format!("{}{change}", self.isolation)).await?;
            self.lock_wait = limit;
        }
        Ok(())
    }
}
