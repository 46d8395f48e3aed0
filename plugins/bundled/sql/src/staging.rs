//! In a resync most rows are already right. PostgreSQL compares them in a temporary table and writes
//! only the others, which is faster than replacing them and leaves nothing to vacuum or replicate.

use lsnpipe_plugin::Result;

use crate::database::{Dialect, digest, list};
use crate::input::Input;

/// Fewer are not worth the statements.
const LEAST_TO_STAGE: usize = 200;

pub fn is_worthwhile(input: &Input, rows: &[u32]) -> bool {
    let Input { database, target, .. } = input;
    database.makes_temporary_tables
        && target.notes.is_some()
        && target.upserts
        && rows.len() >= LEAST_TO_STAGE
        && input.can_copy(rows)
}

pub fn upsert_differing(input: &Input, rows: &[u32]) -> Result<()> {
    let Input { database, target, .. } = input;
    let (table, columns) = (target.name(), target.names(&target.all()));
    let types = list(target.columns.iter().map(|column| &column.field.declared));
    let staged = format!("pg_temp.lsnpipe_read_{:016x}", digest(&format!("{table} {columns} {types}")));
    // It lasts for a transaction, not a session, which a pooler may lend to others.
    database.execute(&format!(
        "CREATE TEMP TABLE IF NOT EXISTS {staged} ON COMMIT DROP AS SELECT {columns} FROM {table} WITH NO DATA; TRUNCATE {staged}"
    ))?;
    input.copy(&staged, &target.all(), rows)?;
    // The stored bytes are compared: `=` takes 1.0 for 1.00, and some types have none.
    let image =
        |of: &str| format!("ROW({})", list(target.columns.iter().map(|column| format!("{of}.{}", column.name))));
    let same_key = target.same_key(Dialect::Postgres, "held", "fresh", false);
    // OFFSET keeps it to one lookup for each row, where a join might scan the table for each batch.
    let statement = format!(
        "{} SELECT * FROM {staged} fresh WHERE NOT EXISTS \
         (SELECT FROM {table} held WHERE {same_key} AND record_image_eq({}, {}) OFFSET 0){}",
        target.insert_into(database, &columns),
        image("held"),
        image("fresh"),
        input.on_conflict()
    );
    database.execute(&statement).map(drop)
}
