//! Entries that some sink has yet to commit, and how far each sink has got.

use std::fmt;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use rusqlite::OptionalExtension;

use super::{Positions, Store};
use crate::event::Entry;

/// Names an entry. The run tells it from one with the same sequence in a new or restored state file.
#[derive(Clone, PartialEq)]
pub struct Receipt {
    pub sequence: i64,
    pub run: String,
}

impl fmt::Display for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}-{}", self.sequence, self.run)
    }
}

impl Receipt {
    pub fn parse(text: &str) -> Option<Self> {
        let (sequence, run) = text.split_once('-')?;
        Some(Receipt { sequence: i64::from_str_radix(sequence, 16).ok()?, run: run.into() })
    }
}

#[derive(Clone)]
pub struct Stored {
    pub receipt: Receipt,
    pub entry: Arc<Entry>,
    /// Where it leaves the sinks. Entries from format 1 don't say.
    pub positions: Option<Arc<Positions>>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Progress {
    /// The last entry that the sink has committed or had no use for.
    pub delivered: i64,
    /// What its target holds, where it keeps receipts.
    pub receipt: Option<String>,
}

/// What is known of an entry without reading it.
#[derive(Clone, Copy)]
pub struct Indexed {
    pub sequence: i64,
    pub size: u64,
    /// Whether it ends between source transactions.
    pub whole: bool,
}

fn checksum(entry: &[u8], positions: Option<&[u8]>) -> u32 {
    crc32fast::hash(entry) ^ positions.map_or(0, crc32fast::hash)
}

impl Store {
    /// Returns the bytes that it takes.
    pub fn append(&self, stored: &Stored, buffer: &mut Vec<u8>) -> Result<u64> {
        buffer.clear();
        *buffer = postcard::to_extend(&*stored.entry, std::mem::take(buffer))?;
        let (Receipt { sequence, run }, entry) = (&stored.receipt, &stored.entry);
        self.write("INSERT INTO outbox VALUES (?, ?, ?, ?)", (sequence, run, entry.whole, &*buffer))?;
        let oldest = entry.batches.iter().filter_map(|batch| Some(batch.origins.first()?.time)).min();
        let positions = stored.positions.as_ref().map(postcard::to_stdvec).transpose()?;
        let checksum = checksum(buffer, positions.as_deref());
        let facts = (sequence, checksum, oldest.unwrap_or(entry.made / 1_000_000), positions);
        self.write("INSERT INTO entry_facts VALUES (?, ?, ?, ?)", facts)?;
        Ok(buffer.len() as u64)
    }

    /// Entries from format 1 have no checksum.
    pub fn entry(&self, sequence: i64) -> Result<Stored> {
        let read = |row: &rusqlite::Row| {
            let (bytes, positions) = (row.get_ref(1)?.as_blob()?, row.get_ref(3)?.as_blob_or_null()?);
            let is_sound = row.get::<_, Option<u32>>(2)?.is_none_or(|sum| sum == checksum(bytes, positions));
            ensure!(is_sound, "it is damaged: its checksum is wrong");
            let positions = positions.map(postcard::from_bytes).transpose()?;
            let entry: Entry = postcard::from_bytes(bytes)?;
            Ok(Stored { receipt: Receipt { sequence, run: row.get(0)? }, entry: entry.into(), positions })
        };
        let query = "SELECT run, entry, checksum, positions FROM outbox LEFT JOIN entry_facts USING (sequence) WHERE sequence = ?";
        self.list(query, [sequence], read)
            .and_then(|mut found| found.pop().context("it is missing"))
            .with_context(|| format!("can't read entry {sequence} of the outbox"))
    }

    /// When its oldest change was committed at the source, in UTC milliseconds.
    pub fn entry_time(&self, sequence: i64) -> Result<Option<i64>> {
        Ok(self.list("SELECT time FROM entry_facts WHERE sequence = ?", [sequence], |row| Ok(row.get(0)?))?.pop())
    }

    pub fn knows(&self, receipt: &Receipt) -> Result<bool> {
        let found = self.db.query_row(
            "SELECT 1 FROM outbox WHERE sequence = ? AND run = ?",
            (receipt.sequence, &receipt.run),
            |_| Ok(()),
        );
        Ok(found.optional()?.is_some())
    }

    pub fn outbox_index(&self) -> Result<Vec<Indexed>> {
        let read = |row: &rusqlite::Row| {
            Ok(Indexed { sequence: row.get(0)?, size: row.get::<_, i64>(1)? as u64, whole: row.get(2)? })
        };
        self.list("SELECT sequence, length(entry), whole FROM outbox ORDER BY sequence", [], read)
    }

    /// How many entries after this one do more than renew receipts.
    pub fn entries_with_batches(&self, after: i64) -> Result<i64> {
        let empty = postcard::to_stdvec(&Entry { made: i64::MAX, ..Entry::default() })?.len() as i64;
        self.number("SELECT count(*) FROM outbox WHERE sequence > ? AND length(entry) > ?", [after, empty])
    }

    pub fn trim(&self, through: i64) -> Result<()> {
        self.write("DELETE FROM entry_facts WHERE sequence <= ?", [through])?;
        self.write("DELETE FROM outbox WHERE sequence <= ?", [through]).map(drop)
    }

    /// Removes the entries after this one.
    pub fn cut_outbox(&self, last: i64) -> Result<()> {
        self.write("DELETE FROM entry_facts WHERE sequence > ?", [last])?;
        self.write("DELETE FROM outbox WHERE sequence > ?", [last])?;
        self.set_fact("head", &last)
    }

    /// Leaves only what a worker can't get from Kafka and its targets: dead letters, and the plugins' versions.
    pub fn forget_progress(&self) -> Result<()> {
        for table in ["outbox", "entry_facts", "sinks", "tables", "copies", "requests"] {
            self.write(&format!("DELETE FROM {table}"), [])?;
        }
        self.write("DELETE FROM facts WHERE name IN ('sinks-ahead', 'merges')", []).map(drop)
    }

    /// `by` must be more than the outbox has entries.
    pub fn renumber_outbox(&self, by: i64) -> Result<()> {
        self.write("UPDATE entry_facts SET sequence = sequence + ?", [by])?;
        self.write("UPDATE outbox SET sequence = sequence + ?", [by])?;
        self.set_fact("head", &(self.fact::<i64>("head")?.unwrap_or(0) + by))
    }

    pub fn sinks(&self) -> Result<Vec<(String, Progress)>> {
        self.list("SELECT name, delivered, receipt FROM sinks", [], |row| {
            Ok((row.get(0)?, Progress { delivered: row.get(1)?, receipt: row.get(2)? }))
        })
    }

    pub fn set_sink(&self, name: &str, progress: Option<&Progress>) -> Result<()> {
        match progress {
            Some(progress) => {
                self.write("REPLACE INTO sinks VALUES (?, ?, ?)", (name, progress.delivered, &progress.receipt))
            }
            None => self.write("DELETE FROM sinks WHERE name = ?", [name]),
        }
        .map(drop)
    }
}
