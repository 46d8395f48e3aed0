//! What the brokers say of a partition, and whether an offset still means what it did.

use std::fmt;
use std::ops::Range;

use anyhow::{Result, bail};

use super::options::Partition;
use crate::event::Lsn;
use crate::json::decode::Received;
use crate::source::{Bookmark, Cursor, StreamState};

/// An error that may pass with nothing changed.
#[derive(Debug)]
pub struct Unreachable(pub String);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

pub enum Polled {
    Message(Received),
    /// With the next offset, where any has been passed. A transaction's marker takes one, and is no message.
    End(Option<i64>),
    Nothing,
}

pub enum Rebalance {
    Given(Vec<Partition>),
    /// The group waits until the sender is dropped.
    Taken(Vec<Partition>, std::sync::mpsc::Sender<()>),
}

#[derive(Clone, PartialEq)]
pub struct Topic {
    /// New whenever it is created. Brokers before 2.8 have none.
    pub id: Option<String>,
    pub partitions: i32,
}

pub struct Log {
    pub partition: Partition,
    pub topic: Topic,
    pub offsets: Range<i64>,
}

impl Log {
    /// With this as the next offset to read.
    pub fn at(&self, offset: i64) -> StreamState {
        StreamState {
            cursor: Cursor::After(Lsn::of_offset(offset)),
            recovery_fork: self.topic.id.clone(),
            is_partition: true,
            ..StreamState::unplaced(&self.partition.to_string())
        }
    }

    /// The offset to go on from.
    pub fn resume(&self, bookmark: &Bookmark, accepts_gap: bool) -> Result<i64> {
        let (Log { partition, topic, offsets }, next) = (self, bookmark.after.offset());
        let gap = match () {
            _ if topic.id.as_ref().is_some_and(|id| bookmark.is_on_another_fork(id)) => format!(
                "the topic {} was deleted and created again, after {partition} had been read to offset {next}",
                partition.topic
            ),
            _ if next > offsets.end => format!(
                "{partition} had been read to offset {next}, and now ends at {}: its topic was created again, or has \
                 lost messages",
                offsets.end
            ),
            _ if next < offsets.start => {
                format!("offsets {next} to {} of {partition} were removed before they were read", offsets.start - 1)
            }
            _ => return Ok(next),
        };
        if !accepts_gap {
            bail!(
                "{gap}, so the targets may lack changes. To go on from its oldest message, run the workers once with \
                 --set accept-gap=true, and then have the topic's writer send its tables again"
            );
        }
        tracing::warn!("{gap}. As accept-gap is set, it goes on from offset {}, and may lack changes", offsets.start);
        Ok(offsets.start)
    }
}
