//! Takes up the stream again from places that were noted outside the state, which has been lost.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::catalog::Catalog;
use super::history;
use super::live::Live;
use super::options::{Options, Startup};
use super::server::{Purpose, Replica, Server};
use super::state::{Cursor, StreamState, TablePhase, TableState};
use super::tables::{Situation, Stage, examine};
use crate::event::{Batch, Lsn, Notice};

/// A place between transactions, with enough to tell whether a database still has that history.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bookmark {
    pub after: Lsn,
    anchor: Option<(Lsn, i64)>,
    /// Checksums of the recovery fork's id and the database's name, since a receipt has little room.
    fork: Option<u32>,
    database: u32,
}

fn checksum(name: &str) -> u32 {
    crc32fast::hash(name.to_lowercase().as_bytes())
}

impl Bookmark {
    pub fn of(stream: &StreamState) -> Self {
        Bookmark {
            after: stream.cursor.sent(),
            anchor: stream.anchor,
            fork: stream.recovery_fork.as_deref().map(checksum),
            database: checksum(&stream.database),
        }
    }

    pub fn is_in(&self, database: &str) -> bool {
        self.database == checksum(database)
    }

    pub fn is_on_another_fork(&self, id: &str) -> bool {
        self.fork.is_some_and(|own| own != checksum(id))
    }

    fn stream(&self, database: &str, replica: &Replica) -> StreamState {
        let parent = replica.fork.as_ref().and_then(|fork| Some(&fork.parent.as_ref()?.0));
        let known = || replica.fork.iter().map(|fork| &fork.id).chain(parent);
        let name = |sum| known().find(|id| checksum(id) == sum).cloned().unwrap_or_else(|| format!("{sum:08x}"));
        StreamState {
            cursor: Cursor::After(self.after),
            anchor: self.anchor,
            recovery_fork: self.fork.map(name),
            ..StreamState::unplaced(database)
        }
    }
}

impl TableState {
    /// Equal for two states exactly when nothing can have changed the table's rows unseen between them.
    pub fn description(&self, object_id: i32) -> Option<String> {
        let layout = self.layout.as_ref().filter(|_| self.paused().is_none())?;
        let partitions: Vec<_> = layout.partitions.iter().map(|partition| partition.id).collect();
        let (columns, key, filter) = (&layout.columns, &layout.key, &layout.filter);
        Some(
            serde_json::json!([object_id, columns, key, layout.last_ddl, layout.displaced, partitions, filter])
                .to_string(),
        )
    }
}

/// What the database has to say of some bookmarks.
pub struct Located {
    /// At the oldest of them, with a stop at each of the others. With none, at the newest commit.
    pub stream: StreamState,
    /// Those from a history that the database no longer has. They count for nothing else here.
    pub lost: Vec<Bookmark>,
    /// The selected tables that can be read, as they stand at the cursor.
    pub tables: BTreeMap<i32, TableState>,
    pub schemas: Vec<Batch>,
    /// Those that can't.
    pub paused: BTreeMap<i32, TableState>,
    /// What is wrong with the selection itself.
    pub problems: Vec<String>,
    furthest: Option<Lsn>,
    catalog: Catalog,
}

/// Writes nothing.
pub async fn locate(options: &Options, bookmarks: &[Bookmark]) -> Result<Located> {
    Located::on(&mut Live::connect(&(), options, Purpose::Stream).await?, options, bookmarks).await
}

impl Located {
    pub(super) async fn on<S: Server>(server: &mut S, options: &Options, bookmarks: &[Bookmark]) -> Result<Self> {
        let (catalog, replica, database) = (server.catalog().await?, server.replica().await?, &options.server.database);
        let newest = server.log_end(Lsn::ZERO, 1).await?.newest_lsn();
        let (mut kept, mut lost) = (Vec::new(), Vec::new());
        for bookmark in bookmarks {
            let stream = bookmark.stream(database, &replica);
            match history::diverged(server, &stream, &replica, newest).await? {
                true => lost.push(*bookmark),
                false => kept.push(stream),
            }
        }
        kept.sort_by_key(|stream| stream.cursor.sent());
        kept.dedup_by_key(|stream| stream.cursor.sent());
        let at_newest = || StreamState { cursor: Cursor::After(newest), ..StreamState::unplaced(database) };
        let stream = StreamState {
            stops: kept.iter().skip(1).map(|stream| stream.cursor.sent()).collect(),
            recovery_fork: replica.fork.map(|fork| fork.id),
            ..kept.first().cloned().unwrap_or_else(at_newest)
        };
        let mut situation = Situation {
            options: &Options { startup: Startup::Latest, ..options.clone() },
            catalog: &catalog,
            stream: &stream,
            tables: &BTreeMap::new(),
            requests: &[],
            stage: Stage::First,
            restored: None,
            refused: BTreeMap::new(),
        };
        let decisions = examine(server, &mut situation).await?;
        // A first start refuses a table that can't be read, where a running host would pause it.
        let (mut paused, mut problems) = Default::default();
        if !decisions.problems.is_empty() {
            situation.stage = Stage::Running;
            let running = examine(server, &mut situation).await?;
            (paused, problems) = (running.paused, running.problems);
        }
        Ok(Located {
            schemas: decisions.read.values().map(|reading| reading.shape.notice(Notice::Schema)).collect(),
            tables: decisions.read.into_iter().map(|(id, reading)| (id, reading.state)).collect(),
            paused,
            problems,
            furthest: kept.last().map(|stream| stream.cursor.sent()),
            stream,
            lost,
            catalog,
        })
    }

    /// The oldest commit that the table's changes are complete from. None where its capture instance is gone.
    pub fn start_of(&self, id: i32, table: &TableState) -> Option<Lsn> {
        self.catalog.tables.get(&id)?.instance(&table.instance)?;
        self.catalog.version.start(&table.instance)
    }

    /// The table as it is to go on: with all its changes, since nobody knows how far a snapshot had got.
    ///
    /// Where cleanup has passed only the older bookmarks, it joins at what is left. Where it has passed
    /// them all, the engine finds the gap and pauses it.
    pub fn resumed(&self, id: i32, table: &TableState) -> TableState {
        let start = self.start_of(id, table).filter(|_| table.paused().is_none());
        let joined = start.map(|start| self.furthest.map_or(start, |furthest| start.min(furthest.next())));
        let phase = table.paused().cloned().map_or(TablePhase::Streaming, TablePhase::Paused);
        TableState { joined: joined.unwrap_or(table.joined), phase, ..table.clone() }
    }
}
