//! Writes that go on from one batch to the next, so that the database never waits for the sink: an open COPY in
//! PostgreSQL, and deferred statements in MySQL.
//!
//! No savepoint guards them and a failure names no row. The transaction is then delivered again, batch by batch.

use std::cell::{Cell, RefCell};

use lsnpipe_plugin::sql::Connection;
use lsnpipe_plugin::{Batch, FailureKind, Result};

use crate::database::again;

/// So that the statement after it ends well within a call's time limit.
const MOST_ROWS_HELD: usize = 30_000;

pub struct Stream {
    pub before: Option<String>,
    pub copy: String,
    pub after: Option<String>,
}

impl Stream {
    /// Both are quoted.
    pub fn plain(table: &str, columns: &str) -> Self {
        Stream { before: None, copy: format!("COPY {table} ({columns}) FROM STDIN"), after: None }
    }
}

#[derive(Default)]
pub struct Streams {
    pub allowed: bool,
    refused: Cell<bool>,
    /// With how many rows it has had.
    open: RefCell<Option<(Stream, usize)>>,
    has_deferred: Cell<bool>,
    is_deferring: Cell<bool>,
}

impl Streams {
    pub fn one_was_refused(&self) -> bool {
        self.refused.get()
    }

    pub fn send(
        &self,
        connection: &Connection,
        stream: Stream,
        batch: &Batch,
        columns: &[String],
        rows: &[u32],
    ) -> Result<()> {
        let goes_on = |(open, count): &mut (Stream, usize)| {
            (&open.copy, &open.after) == (&stream.copy, &stream.after)
                && (open.after.is_none() || *count < MOST_ROWS_HELD)
        };
        let sent = self.open.borrow_mut().take_if(goes_on).map(|(_, count)| count);
        if sent.is_none() {
            self.end(connection)?;
            stream.before.iter().try_for_each(|before| self.checked(connection.execute(before)))?;
        }
        self.checked(connection.stream_rows(&stream.copy, batch, columns, rows))?;
        self.open.replace(Some((stream, sent.unwrap_or(0) + rows.len())));
        Ok(())
    }

    /// `write` must not depend on how many rows its statements match.
    pub fn defer(&self, connection: &Connection, write: impl FnOnce() -> Result<()>) -> Result<()> {
        connection.defer_rows();
        self.has_deferred.set(true);
        self.is_deferring.set(true);
        let written = write();
        self.is_deferring.set(false);
        // Whatever is still queued must not fail the rollback.
        self.checked(written).or_else(|failure| self.end(connection).and(Err(failure)))
    }

    /// Comes before any other statement, so that the stream's failure is not taken for that one's.
    pub fn end(&self, connection: &Connection) -> Result<()> {
        if !self.is_deferring.get() && self.has_deferred.take() {
            return self.checked(connection.execute("DO 0"));
        }
        let Some((stream, _)) = self.open.take() else { return Ok(()) };
        self.checked(connection.execute(stream.after.as_deref().unwrap_or("SELECT 1")))
    }

    fn checked<T>(&self, outcome: Result<T>) -> Result<()> {
        match outcome {
            Err(failure) if failure.kind == FailureKind::Rejected => {
                self.refused.set(true);
                Err(again("a row of a bulk write was refused"))
            }
            outcome => outcome.map(drop),
        }
    }
}
