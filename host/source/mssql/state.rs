//! What the source needs to carry on after a restart. It doesn't grow with the number of chunks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::event::{Audience, Lsn, Table, TableName, Value};

/// One row of a change table. The fields are in the order that sorts them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Position {
    pub commit: Lsn,
    /// None on servers from before command ids, which SQL Server also sorts first.
    pub command: Option<i32>,
    pub sequence: Lsn,
    pub operation: u8,
}

impl Position {
    /// The halves of an update are one change, and so can a delete and an insert be.
    pub fn is_same_change(&self, other: &Position) -> bool {
        (self.commit, self.sequence) == (other.commit, other.sequence)
    }

    /// Sorts as the position does, several times faster.
    pub fn rank(&self) -> (u128, u128) {
        let command = self.command.map_or(0, |command| (i64::from(command) - i64::from(i32::MIN) + 1) as u128);
        (self.commit.number() << 33 | command, self.sequence.number() << 8 | u128::from(self.operation))
    }
}

/// How far the stream has been emitted.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cursor {
    /// Every transaction up to this commit.
    After(Lsn),
    /// Part of a transaction, up to this row.
    Inside(Position),
}

impl Cursor {
    /// The first commit that has not been emitted whole.
    pub fn needs(self) -> Lsn {
        match self {
            Cursor::After(commit) => commit.next(),
            Cursor::Inside(position) => position.commit,
        }
    }

    /// Every transaction up to this commit has been emitted whole.
    pub fn sent(self) -> Lsn {
        self.needs().previous()
    }

    /// A server that lacks this commit is behind the cursor.
    pub fn commit(self) -> Lsn {
        match self {
            Cursor::After(commit) | Cursor::Inside(Position { commit, .. }) => commit,
        }
    }

    pub fn has_passed(self, commit: Lsn) -> bool {
        self.needs() > commit
    }

    pub fn between_transactions(self) -> bool {
        matches!(self, Cursor::After(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct StreamState {
    pub database: String,
    pub cursor: Cursor,
    /// A commit near the cursor and its local time. A restore that reuses LSNs won't reproduce it.
    pub anchor: Option<(Lsn, i64)>,
    pub recovery_fork: Option<String>,
    /// Tables that have left the pipeline. Targets may still hold their rows.
    pub departed: Vec<TableName>,
    /// Commits past the cursor that some target holds already, in order. A window ends at each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub stops: Vec<Lsn>,
    /// Whether it is a Kafka partition's. Then each commit stands for the next offset, and the fork for the topic's id.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_partition: bool,
}

impl StreamState {
    pub fn unplaced(database: &str) -> Self {
        let (cursor, departed, stops) = (Cursor::After(Lsn::ZERO), Vec::new(), Vec::new());
        StreamState {
            database: database.into(),
            cursor,
            anchor: None,
            recovery_fork: None,
            departed,
            stops,
            is_partition: false,
        }
    }

    /// For people to read.
    pub fn position(&self) -> String {
        let sent = self.cursor.sent();
        if self.is_partition { sent.offset().to_string() } else { sent.to_string() }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct InstanceId {
    pub name: String,
    pub object_id: i32,
    pub created: i64,
}

/// One value of a chunk's bound, in a form that the server casts back exactly.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BoundPart {
    Text(String),
    Bytes(Vec<u8>),
}

impl BoundPart {
    pub fn of(value: Value) -> Self {
        match value {
            Value::Bytes(bytes) => BoundPart::Bytes(bytes.into()),
            other => BoundPart::Text(other.to_string()),
        }
    }
}

pub type Bound = Vec<BoundPart>;

/// From `low` up to but not including `high`; None is open.
#[derive(Clone, Copy)]
pub struct Range<'a> {
    pub columns: &'a [ChunkColumn],
    pub low: Option<&'a Bound>,
    pub high: Option<&'a Bound>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChunkColumn {
    pub name: String,
    pub declared: String,
    pub collation: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SnapshotState {
    pub columns: Vec<ChunkColumn>,
    /// Rows below it have been emitted; None before the first chunk.
    pub frontier: Option<Bound>,
    pub audience: Audience,
    /// Whether all its rows are sent at one position, with no change between them.
    #[serde(default)]
    pub in_one_piece: bool,
}

/// How a table looked when it was last read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub columns: Vec<LayoutColumn>,
    pub key: Vec<String>,
    /// The last statement of its DDL history.
    pub last_ddl: Lsn,
    /// Whether another table had the name that its events carry.
    pub displaced: bool,
    #[serde(default)]
    pub partitions: Vec<Partition>,
    /// Its `snapshot-where`.
    #[serde(default)]
    pub filter: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub id: i64,
    pub has_rows: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LayoutColumn {
    /// In the source table.
    pub id: i32,
    #[serde(flatten)]
    pub column: ChunkColumn,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableState {
    pub name: TableName,
    pub has_key: bool,
    pub instance: InstanceId,
    /// Changes before this commit are not needed.
    pub joined: Lsn,
    /// The instance to move to, and the first commit to read from it.
    pub switch: Option<(InstanceId, Lsn)>,
    #[serde(flatten)]
    pub phase: TablePhase,
    /// The first release stored none.
    #[serde(default)]
    pub layout: Option<Layout>,
    /// As a partition's messages last had it. Kafka has no catalog to ask.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shape: Option<Arc<Table>>,
}

/// Neither part holds row data.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub cause: String,
    pub remedy: String,
}

impl TableState {
    pub fn new(name: TableName) -> Self {
        TableState { name, ..TableState::default() }
    }

    pub fn snapshot(&self) -> Option<&SnapshotState> {
        match &self.phase {
            TablePhase::Loading(snapshot) | TablePhase::Rereading(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    pub fn snapshot_mut(&mut self) -> Option<&mut SnapshotState> {
        match &mut self.phase {
            TablePhase::Loading(snapshot) | TablePhase::Rereading(snapshot) => Some(snapshot),
            _ => None,
        }
    }

    pub fn paused(&self) -> Option<&Pause> {
        if let TablePhase::Paused(pause) = &self.phase { Some(pause) } else { None }
    }

    /// Its first snapshot has yet to send a row.
    pub fn has_sent_nothing(&self) -> bool {
        matches!(self.phase, TablePhase::Loading(SnapshotState { frontier: None, .. }))
    }

    pub fn is_read_for(&self, sink: &String) -> bool {
        self.snapshot().is_some_and(|snapshot| snapshot.audience.as_ref().is_none_or(|sinks| sinks.contains(sink)))
    }

    pub fn is_streamed(&self) -> bool {
        self.paused().is_none() && !self.has_sent_nothing()
    }

    /// The rows whose changes the stream sends, where that is not all of them.
    pub fn streamed_range(&self) -> Option<Range<'_>> {
        let TablePhase::Loading(snapshot) = &self.phase else { return None };
        Some(Range { columns: &snapshot.columns, low: None, high: snapshot.frontier.as_ref() })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredPhase", into = "StoredPhase")]
pub enum TablePhase {
    /// Targets hold no row from the frontier up, so the stream leaves those out.
    Loading(SnapshotState),
    #[default]
    Streaming,
    /// Targets may hold any row already, so the stream sends every change, or it would drop deletes.
    Rereading(SnapshotState),
    /// It is neither read nor announced. Only a resync or a truncate brings it back.
    Paused(Pause),
}

/// As the first release spelt it.
#[derive(Serialize, Deserialize)]
struct StoredPhase {
    snapshot: Option<StoredSnapshot>,
    paused: Option<Pause>,
}

#[derive(Serialize, Deserialize)]
struct StoredSnapshot {
    #[serde(flatten)]
    snapshot: SnapshotState,
    filters_stream: bool,
}

impl From<StoredPhase> for TablePhase {
    fn from(stored: StoredPhase) -> Self {
        match (stored.paused, stored.snapshot) {
            (Some(pause), _) => TablePhase::Paused(pause),
            (_, Some(StoredSnapshot { snapshot, filters_stream: true })) => TablePhase::Loading(snapshot),
            (_, Some(StoredSnapshot { snapshot, .. })) => TablePhase::Rereading(snapshot),
            (None, None) => TablePhase::Streaming,
        }
    }
}

impl From<TablePhase> for StoredPhase {
    fn from(phase: TablePhase) -> Self {
        let (snapshot, paused) = match phase {
            TablePhase::Loading(snapshot) => (Some(StoredSnapshot { snapshot, filters_stream: true }), None),
            TablePhase::Rereading(snapshot) => (Some(StoredSnapshot { snapshot, filters_stream: false }), None),
            TablePhase::Paused(pause) => (None, Some(pause)),
            TablePhase::Streaming => (None, None),
        };
        StoredPhase { snapshot, paused }
    }
}

#[derive(Clone, Debug, Default)]
pub struct State {
    pub stream: Option<StreamState>,
    /// By the source table's object id.
    pub tables: BTreeMap<i32, TableState>,
}

/// What has changed in the state. A table that is None has left the pipeline.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    pub stream: StreamState,
    pub tables: Vec<(i32, Option<TableState>)>,
}
