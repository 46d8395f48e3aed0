//! What passes between a source and the pipeline.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use super::mssql::{Checkpoint, Status};
use crate::event::{Audience, Batch, TableName};

/// Begins the name of each spill file, so that those which a crash leaves can be told from anybody else's.
pub const SPILL_PREFIX: &str = ".lsnpipe-";

pub trait Source: Send + 'static {
    /// Sends windows until there is nothing more to do. Dropping it is a clean stop.
    /// After an error it can be called again, and carries on from the last window that it sent.
    fn read(&mut self) -> impl Future<Output = Result<()>> + Send;

    /// Whether reading again may get past this error with nothing changed.
    fn may_pass(&self, error: &anyhow::Error) -> bool;
}

pub struct Link {
    pub windows: mpsc::Sender<Window>,
    pub requests: mpsc::UnboundedReceiver<(i64, Request)>,
    pub status: Arc<Mutex<Status>>,
    pub spill_folder: PathBuf,
    pub until_caught_up: bool,
}

/// Either notices or rows, with what to store once they are safe.
#[derive(Default)]
pub struct Window {
    pub batches: Vec<Batch>,
    /// None means that these must be stored in one commit with the windows that follow.
    pub checkpoint: Option<Checkpoint>,
    /// Whether it ends between source transactions.
    pub whole: bool,
    /// Whether the batches are the schema notices of every selected table that is not paused.
    pub announces: bool,
    /// The ids of the requests that this fulfils.
    pub fulfils: Vec<i64>,
    /// Messages that could not be read, each as one row, and why. They become dead letters.
    pub unreadable: Vec<(Batch, String)>,
    /// It travels with the checkpoint that moves past its cause, so it is reported exactly once.
    pub drift: Vec<Drift>,
    /// Where it ends a table's snapshot: to be held until it is stored.
    pub snapshot_end: Option<Arc<()>>,
    /// To be told once its checkpoint is committed, and dropped if it never is.
    pub stored: Option<oneshot::Sender<()>>,
}

/// A table has changed in a way that its events don't show, so its copies may be wrong.
#[derive(Clone, Debug)]
pub struct Drift {
    pub table: TableName,
    pub reason: String,
    /// The columns that may be wrong. Empty means whole rows.
    pub columns: Vec<String>,
    /// Whether the source counts on a resync, whatever `on-stale` says.
    pub needs_resync: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Resnapshot(Resnapshot),
    Resync(Resync),
    /// Emit the current row for this one's key, or its delete.
    Lookup(Box<Batch>),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Resnapshot {
    /// None is every table.
    pub tables: Option<Vec<String>>,
    pub truncate: bool,
    pub audience: Audience,
}

/// Reads tables again while all their changes go on flowing to every sink.
///
/// It waits for any snapshot of these tables to end. The window that fulfils it holds their
/// `SnapshotBegin` notices. A table that is paused, or has a gap, rejoins the stream at the cursor.
#[derive(Clone, Serialize, Deserialize)]
pub struct Resync {
    pub tables: Vec<String>,
    /// Who gets the rows that are read, and the notices.
    pub audience: Audience,
    /// Those to read as they stand at one position, with no change between their first row and
    /// their `SnapshotEnd`. A copy with no key can't tell a repeated row from a second one.
    pub in_one_piece: Vec<String>,
}
