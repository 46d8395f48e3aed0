//! The state file's layout. A change to it, or to what its blobs hold, is a new migration.

use anyhow::{Result, bail};
use rusqlite::Connection;

/// "lsnp", so that another program's database is never taken for ours.
const APPLICATION_ID: i64 = 0x6c73_6e70;

/// Entries are large, and large pages write them in fewer calls.
pub const PAGE_BYTES: i64 = 32768;
/// For one unit of many, since what SQLite keeps in memory and in its log grows with the page.
pub const SMALL_PAGE_BYTES: i64 = 4096;

/// Each takes the file from one version to the next. They only add tables, which a reader can do in memory.
const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE tables (object_id INTEGER PRIMARY KEY, state TEXT NOT NULL);
    CREATE TABLE requests (id INTEGER PRIMARY KEY AUTOINCREMENT, request TEXT NOT NULL, letter INTEGER UNIQUE);
    CREATE TABLE outbox (sequence INTEGER PRIMARY KEY, run TEXT NOT NULL, whole INTEGER NOT NULL, entry BLOB NOT NULL);
    CREATE TABLE sinks (name TEXT PRIMARY KEY, delivered INTEGER NOT NULL, receipt TEXT) WITHOUT ROWID;
    CREATE TABLE plugin_state (plugin TEXT, key BLOB, value BLOB NOT NULL, PRIMARY KEY (plugin, key));
    CREATE TABLE plugin_versions (id INTEGER PRIMARY KEY, plugin TEXT NOT NULL, version TEXT NOT NULL);
    CREATE TABLE dead_letters (id INTEGER PRIMARY KEY AUTOINCREMENT, event_id TEXT UNIQUE, letter BLOB NOT NULL);
",
    "
    CREATE TABLE copies (sink TEXT, name TEXT, copy TEXT NOT NULL, PRIMARY KEY (sink, name)) WITHOUT ROWID;
    CREATE TABLE entry_facts (sequence INTEGER PRIMARY KEY, checksum INTEGER NOT NULL, time INTEGER NOT NULL, positions BLOB);
    CREATE TABLE dead_letter_owners (id INTEGER PRIMARY KEY, plugin TEXT NOT NULL, source TEXT NOT NULL, sink TEXT);
    CREATE TABLE unverified_sinks AS SELECT name FROM sinks WHERE EXISTS (SELECT 1 FROM facts WHERE name = 'head');
",
];

/// Reads before it writes, so that a file which is refused stays untouched.
pub fn prepare(db: &Connection, page_bytes: i64) -> Result<()> {
    let number = |query: &str| db.query_row(query, [], |row| row.get::<_, i64>(0));
    let version = number("PRAGMA user_version")? as usize;
    if number("PRAGMA application_id")? != APPLICATION_ID && number("SELECT count(*) FROM sqlite_schema")? > 0 {
        bail!("it is not lsnpipe's. Give the pipeline another `state-dir`");
    }
    if version > MIGRATIONS.len() {
        bail!(
            "it has format {version}, from a newer lsnpipe; this one reads up to {}. Upgrade lsnpipe",
            MIGRATIONS.len()
        );
    }
    if db.is_readonly(rusqlite::MAIN_DB)? {
        for migration in &MIGRATIONS[version..] {
            db.execute_batch(&migration.replace("CREATE TABLE", "CREATE TEMP TABLE"))?;
        }
        return Ok(());
    }
    db.execute_batch(&format!(
        "PRAGMA page_size = {page_bytes}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL;
         PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 67108864; PRAGMA secure_delete = FAST"
    ))?;
    // The default was counted in pages before their size was set, which makes it 16 MB.
    db.execute_batch("PRAGMA cache_size = -2000")?;
    for (done, migration) in MIGRATIONS.iter().enumerate().skip(version) {
        db.execute_batch(&format!(
            "BEGIN; {migration} PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {}; COMMIT",
            done + 1
        ))?;
    }
    Ok(())
}
