//! The state folder and its SQLite file: checkpoint, outbox, ledger, plugin state, dead letters and history.

mod backup;
mod copies;
mod dead_letters;
mod folder;
mod outbox;
mod plugins;
mod positions;
mod schema;
mod space;

use std::cell::Cell;
use std::path::Path;

use anyhow::{Context, Result};
pub use backup::{BackupFolder, Draft};
pub use dead_letters::{DeadLetter, Missing};
pub use folder::{Folder, Lock};
pub use outbox::{Indexed, Progress, Receipt, Stored};
pub use plugins::{Probation, Version};
pub use positions::{Position, Positions};
use rusqlite::{Connection, OpenFlags, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The fact that only the state file of a pipeline with many units has.
pub const UNITS: &str = "units";

/// Writes gather in one transaction until `commit`.
pub struct Store {
    db: Connection,
    /// Whether this transaction removed something that must not stay on the disk.
    erased: Cell<bool>,
}

impl Store {
    /// The lock shows that no other host is writing.
    pub fn open(folder: &Folder, _: &Lock) -> Result<Self> {
        Store::create(&folder.database(), folder)
    }

    /// None where the pipeline has never run.
    pub fn read(folder: &Folder) -> Result<Option<Self>> {
        let path = folder.database();
        path.exists().then(|| Store::connect(&path, OpenFlags::SQLITE_OPEN_READ_ONLY)).transpose()
    }

    pub fn read_or_empty(folder: &Folder) -> Result<Self> {
        Store::read(folder)?.map_or_else(|| Store::connect(Path::new(":memory:"), OpenFlags::default()), Ok)
    }

    /// Opens a file that is this folder's state file, or is to become that.
    fn create(path: &Path, folder: &Folder) -> Result<Self> {
        let page_bytes = if folder.is_of_unit() { schema::SMALL_PAGE_BYTES } else { schema::PAGE_BYTES };
        Store::connect_with(path, OpenFlags::default(), page_bytes)
    }

    fn connect(path: &Path, flags: OpenFlags) -> Result<Self> {
        Store::connect_with(path, flags, schema::PAGE_BYTES)
    }

    /// `page_bytes` is for a new file.
    fn connect_with(path: &Path, flags: OpenFlags, page_bytes: i64) -> Result<Self> {
        let open = || {
            let db = Connection::open_with_flags(path, flags)?;
            schema::prepare(&db, page_bytes)?;
            anyhow::Ok(Store { db, erased: Cell::new(false) })
        };
        open().with_context(|| format!("can't open the state file {}", path.display()))
    }

    fn write(&self, statement: &str, params: impl rusqlite::Params) -> Result<usize> {
        if self.db.is_autocommit() {
            self.db.execute_batch("BEGIN IMMEDIATE").context(UNWRITABLE)?;
        }
        self.db.prepare_cached(statement)?.execute(params).context(UNWRITABLE)
    }

    fn list<T>(
        &self,
        query: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&rusqlite::Row) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.db.prepare_cached(query)?.query_and_then(params, read)?.collect()
    }

    fn number(&self, query: &str, params: impl rusqlite::Params) -> Result<i64> {
        Ok(self.db.prepare_cached(query)?.query_row(params, |row| row.get(0))?)
    }

    pub fn has_uncommitted(&self) -> bool {
        !self.db.is_autocommit()
    }

    pub fn commit(&self) -> Result<()> {
        if self.has_uncommitted() {
            self.db.execute_batch("COMMIT").context(UNWRITABLE)?;
        }
        // The commit stands, whatever becomes of this.
        self.finish_erasing().unwrap_or_else(|error| tracing::warn!("can't tidy the state file: {error:#}"));
        Ok(())
    }

    pub fn roll_back(&self) -> Result<()> {
        if self.has_uncommitted() { Ok(self.db.execute_batch("ROLLBACK")?) } else { Ok(()) }
    }

    pub fn fact<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let json: Option<String> =
            self.db.query_row("SELECT value FROM facts WHERE name = ?", [name], |row| row.get(0)).optional()?;
        Ok(json.map(|json| serde_json::from_str(&json)).transpose()?)
    }

    pub fn set_fact(&self, name: &str, value: &impl Serialize) -> Result<()> {
        self.write("REPLACE INTO facts VALUES (?, ?)", (name, serde_json::to_string(value)?)).map(drop)
    }

    /// For the ledger's digests. Empty until the first start.
    pub fn salt(&self) -> Result<String> {
        Ok(self.fact("salt")?.unwrap_or_default())
    }

    /// Gives the file a salt, unless it has one.
    pub fn ensure_salt(&self) -> Result<()> {
        if self.salt()?.is_empty() { self.set_fact("salt", &format!("{:016x}", getrandom::u64()?)) } else { Ok(()) }
    }

    pub fn tables<T: DeserializeOwned>(&self) -> Result<Vec<(i32, T)>> {
        self.list("SELECT object_id, state FROM tables", [], numbered_json)
    }

    pub fn set_table(&self, object_id: i32, state: Option<&impl Serialize>) -> Result<()> {
        match state {
            Some(state) => self.write("REPLACE INTO tables VALUES (?, ?)", (object_id, serde_json::to_string(state)?)),
            None => self.write("DELETE FROM tables WHERE object_id = ?", [object_id]),
        }
        .map(drop)
    }

    pub fn requests<T: DeserializeOwned>(&self) -> Result<Vec<(i64, T)>> {
        self.list("SELECT id, request FROM requests ORDER BY id", [], numbered_json)
    }

    /// `letter` is a dead letter that goes when the request is fulfilled.
    pub fn add_request(&self, request: &impl Serialize, letter: Option<i64>) -> Result<i64> {
        self.write("INSERT INTO requests (request, letter) VALUES (?, ?)", (serde_json::to_string(request)?, letter))?;
        Ok(self.db.last_insert_rowid())
    }

    pub fn has_requests(&self) -> Result<bool> {
        Ok(self.number("SELECT EXISTS (SELECT 1 FROM requests)", [])? > 0)
    }

    pub fn fulfil(&self, request: i64) -> Result<()> {
        let replayed = "SELECT letter FROM requests WHERE id = ? AND letter IS NOT NULL";
        for letter in self.list(replayed, [request], |row| Ok(row.get(0)?))? {
            self.drop_dead_letter(letter)?;
        }
        self.write("DELETE FROM requests WHERE id = ?", [request]).map(drop)
    }
}

const UNWRITABLE: &str = "can't write the state file";

fn numbered_json<N: rusqlite::types::FromSql, T: DeserializeOwned>(row: &rusqlite::Row) -> Result<(N, T)> {
    Ok((row.get(0)?, serde_json::from_str(row.get_ref(1)?.as_str()?)?))
}
