//! In a resync most rows are already right. PostgreSQL compares them in a temporary table and writes
//! only the others, which is faster than replacing them and leaves nothing to vacuum or replicate.

use lsnpipe_plugin::Result;

use crate::database::{Dialect, digest, list};
use crate::input::Input;
use crate::stream::Stream;

/// Fewer are not worth the statements.
const LEAST_TO_STAGE: usize = 200;

pub fn is_worthwhile(input: &Input, rows: &[u32]) -> bool {
    let Input { database, target, .. } = input;
    database.makes_temporary_tables && target.upserts && rows.len() >= LEAST_TO_STAGE
}

/// Writes the rows that differ, and notes the keys of all.
pub fn stream(input: &Input, rows: &[u32], notes: &str) -> Result<()> {
    let Input { database, target, .. } = input;
    let (table, columns, key) = (target.name(), target.names(&target.all()), target.names(&target.key));
    let types = list(target.columns.iter().map(|column| &column.field.declared));
    let staged = format!("pg_temp.lsnpipe_read_{:016x}", digest(&format!("{table} {columns} {types}")));
    // It lasts for a transaction, not a session, which a pooler may lend to others.
    let before = format!(
        "SET LOCAL jit = off; \
         CREATE TEMP TABLE IF NOT EXISTS {staged} ON COMMIT DROP AS SELECT {columns} FROM {table} WITH NO DATA"
    );
    // The stored bytes are compared: `=` takes 1.0 for 1.00, and some types have none.
    let image =
        |of: &str| format!("ROW({})", list(target.columns.iter().map(|column| format!("{of}.{}", column.name))));
    let same_key = target.same_key(Dialect::Postgres, "held", "fresh", false);
    // OFFSET keeps it to one lookup for each row, where a join might scan the table for each stream.
    let after = format!(
        "{} SELECT * FROM {staged} fresh WHERE NOT EXISTS \
         (SELECT FROM {table} held WHERE {same_key} AND record_image_eq({}, {}) OFFSET 0){}; \
         INSERT INTO {notes} ({key}) SELECT {key} FROM {staged}; TRUNCATE {staged}",
        target.insert_into(database, &columns),
        image("held"),
        image("fresh"),
        input.on_conflict()
    );
    input.stream(Stream { before: Some(before), after: Some(after), ..Stream::plain(&staged, &columns) }, rows)
}
