//! A batch on its way into a table, and the statements that take rows from it.

use std::cell::OnceCell;
use std::io::Write;

use lsnpipe_plugin::{Batch, Failure, FailureKind, Kind, Origin, Result, Rows, Value};

use crate::database::{Database, Dialect, joined, list};
use crate::stream::Stream;
use crate::target::Target;

/// Longer lists make MariaDB give up on the index.
const KEYS_A_STATEMENT: usize = 900;
/// COPY and a prepared statement take more round trips than a plain INSERT.
pub const LEAST_IN_BULK: usize = 32;

pub struct Input<'a> {
    pub database: &'a Database,
    pub target: &'a Target,
    pub batch: &'a Batch,
    rows: Rows<'a>,
    kinds: Vec<Kind>,
    origins: OnceCell<Vec<Origin>>,
}

#[derive(Clone, Copy)]
pub struct Change<'a> {
    pub input: &'a Input<'a>,
    pub row: usize,
    /// Its index in the delivery's order.
    pub place: usize,
}

/// Each input's rows among these changes.
pub fn by_input<'a>(changes: impl IntoIterator<Item = Change<'a>>) -> Vec<(&'a Input<'a>, Vec<u32>)> {
    let mut groups: Vec<(&Input, Vec<u32>)> = Vec::new();
    for change in changes {
        match groups.iter_mut().find(|(input, _)| std::ptr::eq(*input, change.input)) {
            Some((_, rows)) => rows.push(change.row as u32),
            None => groups.push((change.input, vec![change.row as u32])),
        }
    }
    groups
}

impl<'a> Change<'a> {
    pub fn kind(&self) -> Kind {
        self.input.kinds[self.row]
    }

    pub fn value(&self, column: usize) -> Value<'a> {
        self.input.rows.value(self.row, column)
    }

    /// The columns whose value was logged.
    pub fn known(&self) -> Vec<usize> {
        (0..self.input.target.columns.len()).filter(|&at| self.value(at) != Value::Unavailable).collect()
    }

    /// Bytes that are equal exactly when two keys are.
    pub fn identity(&self) -> Vec<u8> {
        self.input.target.key.iter().fold(Vec::with_capacity(32), |mut bytes, &at| {
            let (start, value) = (bytes.len(), self.value(at));
            let _ = write!(bytes, "{value}");
            bytes.extend((bytes.len() - start).to_le_bytes());
            bytes.push(value.is_present().into());
            bytes
        })
    }

    pub fn literal(&self, column: usize) -> Result<String> {
        self.input.target.columns[column].literal(self.input.database, self.value(column))
    }

    /// The rows that have exactly its values in these columns.
    pub fn matching(&self, columns: &[usize]) -> Result<String> {
        let Input { database, target, .. } = self.input;
        let equals = |&at: &usize| target.columns[at].equals(database, self.value(at));
        Ok(joined(columns.iter().map(equals).collect::<Result<Vec<_>>>()?, "AND"))
    }

    pub fn by_key(&self) -> Result<String> {
        if self.input.target.key.iter().any(|&at| self.value(at) == Value::Unavailable) {
            return Err(Failure::rejected("its key was not logged, so it can't be found"));
        }
        self.matching(&self.input.target.key)
    }

    /// Runs a statement that ends this key's row. A key that the table can't hold, it doesn't hold.
    pub fn remove(&self, statement: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        let Input { database, target, .. } = self.input;
        let logged = target.key.iter().all(|&at| self.value(at) != Value::Unavailable);
        let Err(failure) = database.attempt(|| statement(&self.by_key()?))? else { return Ok(()) };
        let held = database.attempt(|| database.any(target.name(), &self.by_key()?))?;
        if held == Ok(true) || !logged { Err(failure) } else { Ok(()) }
    }

    pub fn blame(&self, failure: Failure) -> Failure {
        if failure.kind != FailureKind::Rejected {
            return failure;
        }
        let target = self.input.target;
        let key = list(target.key.iter().map(|&at| format!("{} = {}", target.columns[at].source.name, self.value(at))));
        let which = if key.is_empty() { "a row".into() } else { format!("the row with {key}") };
        let advice =
            if target.other_key { ". The key has changed, which `lsnpipe resync` brings to the target" } else { "" };
        let message = format!("table {}, {which}: {}{advice}", target.name(), failure.message);
        Failure { message, ..failure }.at(self.place)
    }
}

impl<'a> Input<'a> {
    pub fn new(database: &'a Database, target: &'a Target, batch: &'a Batch) -> Self {
        Input { database, target, batch, rows: Rows::new(batch), kinds: batch.kinds(), origins: OnceCell::new() }
    }

    pub fn load_key(&self) {
        self.target.key.iter().for_each(|&at| self.rows.load(at));
    }

    pub fn origin(&self, row: usize) -> &Origin {
        &self.origins.get_or_init(|| self.batch.origins())[row]
    }

    fn sources(&self, columns: &[usize]) -> Vec<String> {
        columns.iter().map(|&at| self.target.columns[at].source.name.clone()).collect()
    }

    fn execute(&self, pieces: &[String], columns: &[usize], rows: &[u32]) -> Result<u64> {
        self.database.connection()?.execute_rows(pieces, self.batch, &self.sources(columns), rows)
    }

    fn copies(&self, rows: &[u32]) -> bool {
        self.database.dialect == Dialect::Postgres && rows.len() >= LEAST_IN_BULK
    }

    fn copy(&self, table: &str, columns: &[usize], rows: &[u32]) -> Result<()> {
        let statement = Stream::plain(table, &self.target.names(columns)).copy;
        self.database.connection()?.copy_rows(&statement, self.batch, &self.sources(columns), rows).map(drop)
    }

    pub fn stream(&self, stream: Stream, rows: &[u32]) -> Result<()> {
        self.database.stream(stream, self.batch, &self.sources(&self.target.all()), rows)
    }

    pub fn can_copy(&self, rows: &[u32]) -> bool {
        self.copies(rows) && self.target.table.copyable
    }

    pub fn has_whole_keys(&self, rows: &[u32]) -> bool {
        self.target.key.iter().all(|&at| rows.iter().all(|&row| self.rows.value(row as usize, at).is_present()))
    }

    pub fn insert(&self, columns: &[usize], rows: &[u32]) -> Result<()> {
        if self.can_copy(rows) {
            return self.copy(self.target.name(), columns, rows);
        }
        self.insert_values(columns, rows, "")
    }

    pub fn upsert(&self, rows: &[u32]) -> Result<()> {
        self.insert_values(&self.target.all(), rows, &self.on_conflict())
    }

    fn insert_values(&self, columns: &[usize], rows: &[u32], tail: &str) -> Result<()> {
        let head = format!("{} VALUES ", self.target.insert_into(self.database, &self.target.names(columns)));
        // Only in the sink's own types is a bound value known to mean the same as its literal.
        if self.target.table.ours && rows.len() >= LEAST_IN_BULK {
            return self.database.connection()?.insert_rows(&head, tail, self.batch, &self.sources(columns), rows);
        }
        self.execute(&[head, tail.into()], columns, rows).map(drop)
    }

    /// What makes an INSERT an upsert.
    pub fn on_conflict(&self) -> String {
        let (target, all) = (self.target, self.target.all());
        let rest: Vec<_> =
            all.iter().filter(|at| !target.key.contains(at)).map(|&at| &target.columns[at].name).collect();
        let conflict = format!(" ON CONFLICT ({}) DO", target.names(&target.key));
        match self.database.dialect {
            Dialect::MySql => {
                let assigned = if rest.is_empty() { vec![&target.columns[0].name] } else { rest };
                format!(
                    " ON DUPLICATE KEY UPDATE {}",
                    list(assigned.iter().map(|name| format!("{name} = VALUES({name})")))
                )
            }
            _ if rest.is_empty() => format!("{conflict} NOTHING"),
            _ => format!("{conflict} UPDATE SET {}", list(rest.iter().map(|name| format!("{name} = excluded.{name}")))),
        }
    }

    /// Runs a statement, which ends in WHERE, on the rows with these keys. Returns how many it matched.
    pub fn by_keys(&self, head: &str, rows: &[u32]) -> Result<u64> {
        let (target, dialect) = (self.target, self.database.dialect);
        // MariaDB compares rows of several columns without an index, and without converting their character sets.
        let listed = target.key.iter().all(|&at| !target.columns[at].loose)
            && (dialect != Dialect::MySql || target.key.len() == 1);
        let mut matched = 0;
        for rows in rows.chunks(if listed { KEYS_A_STATEMENT } else { 100 }) {
            matched += if listed {
                // One row at a time is SQLite's way, and `IN (VALUES …)` would scan for a key of several columns.
                let (open, close) = if dialect == Dialect::Sqlite { ("= ", "") } else { ("IN (", ")") };
                self.execute(
                    &[format!("{head} ({}) {open}", target.names(&target.key)), close.into()],
                    &target.key,
                    rows,
                )?
            } else {
                let keys = rows.iter().map(|&row| Change { input: self, row: row as usize, place: 0 }.by_key());
                self.database.execute(&format!("{head} {}", joined(keys.collect::<Result<Vec<_>>>()?, "OR")))?
            };
        }
        Ok(matched)
    }

    /// Notes these keys for a resync, if one is under way.
    pub fn note(&self, rows: &[u32]) -> Result<()> {
        let (Some(notes), key) = (&self.target.notes, &self.target.key) else { return Ok(()) };
        if self.copies(rows) {
            return self.copy(notes, key, rows);
        }
        let head = format!("INSERT INTO {notes} ({}) VALUES ", self.target.names(key));
        self.execute(&[head, String::new()], key, rows).map(drop)
    }
}
