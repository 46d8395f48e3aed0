//! Gives the state file's free space back, and leaves nothing of what must not be found in it.

use anyhow::Result;

use super::Store;
use super::schema::PAGE_BYTES;

/// Kept for the next entries.
const SPARE_PAGES: i64 = (4 << 20) / PAGE_BYTES;
/// One step holds up the data for this much I/O at most.
const STEP_PAGES: i64 = (32 << 20) / PAGE_BYTES;
/// Rewriting a file needs as much room again.
const LARGEST_REWRITE_PAGES: i64 = (256 << 20) / PAGE_BYTES;

impl Store {
    /// As `write`, but what it removes is overwritten, and leaves the log at the commit.
    pub(super) fn erase(&self, statement: &str, params: impl rusqlite::Params) -> Result<()> {
        self.erased.set(true);
        self.db.pragma_update(None, "secure_delete", "ON")?;
        let written = self.write(statement, params);
        self.db.pragma_update(None, "secure_delete", "FAST")?;
        written.map(drop)
    }

    /// Free pages can hold older copies of what was erased, such as the entry that a dead letter came in.
    pub(super) fn finish_erasing(&self) -> Result<()> {
        if self.erased.take() {
            self.release(i64::MAX)?;
            self.empty_log()?;
        }
        Ok(())
    }

    /// Keeps less of the file in memory than SQLite's usual 2 MB.
    pub fn limit_cache(&self, bytes: usize) -> Result<()> {
        Ok(self.db.pragma_update(None, "cache_size", -((bytes >> 10).clamp(1, 2000) as i64))?)
    }

    /// Takes one step, between commits. Says whether there is more to give.
    pub fn give_space_back(&self) -> Result<bool> {
        let free = self.number("PRAGMA freelist_count", [])?;
        if free <= 2 * SPARE_PAGES || !self.release(STEP_PAGES.min(free - SPARE_PAGES))? {
            return Ok(false);
        }
        self.empty_log().map(|()| free - STEP_PAGES > 2 * SPARE_PAGES)
    }

    /// A file of format 1 must be rewritten once before it can shrink. That waits until little is in it.
    fn release(&self, pages: i64) -> Result<bool> {
        if self.number("PRAGMA auto_vacuum", [])? == 0 {
            let used = self.number("PRAGMA page_count", [])? - self.number("PRAGMA freelist_count", [])?;
            if used > LARGEST_REWRITE_PAGES {
                return Ok(false);
            }
            self.db.execute_batch("PRAGMA auto_vacuum = INCREMENTAL; VACUUM")?;
        }
        self.db.pragma(None, "incremental_vacuum", pages.min(i32::MAX.into()), |_| Ok(()))?;
        Ok(true)
    }

    fn empty_log(&self) -> Result<()> {
        Ok(self.db.pragma(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()))?)
    }
}
