//! The connection and its transaction.

use std::cell::Cell;

use lsnpipe_plugin::sql::{self, Connection};
use lsnpipe_plugin::{Batch, Failure, FailureKind, Result, Value};

use crate::config::Location;
use crate::stream::{Stream, Streams};

#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    MySql,
    Postgres,
    Sqlite,
}

pub struct Database {
    connection: Connection,
    pub streams: Streams,
    pub dialect: Dialect,
    pub mariadb: bool,
    /// Whether InnoDB will create a table whose largest possible row would not fit in a page.
    pub lenient_rows: bool,
    /// Asked of PostgreSQL alone.
    pub makes_temporary_tables: bool,
    begin: String,
    in_transaction: Cell<bool>,
    savepoints: Cell<u32>,
}

/// What `Database::attempt` gives where the database refused a value or a constraint.
pub type Attempt<T> = std::result::Result<T, Failure>;

/// FNV-1a. It names things in the target, so it must never change.
pub fn digest(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

/// Asks the host to deliver the uncommitted events again at once.
pub fn again(why: &str) -> Failure {
    Failure { retry_after_ms: Some(0), ..Failure::transient(why) }
}

/// Joins conditions. SQLite limits the depth of an expression, so long lists are grouped.
pub fn joined(conditions: impl IntoIterator<Item = String>, operator: &str) -> String {
    let (conditions, operator) = (Vec::from_iter(conditions), format!(" {operator} "));
    let groups: Vec<_> = conditions.chunks(100).map(|group| format!("({})", group.join(&operator))).collect();
    match &groups[..] {
        [] => if operator == " AND " { "1 = 1" } else { "1 = 0" }.into(),
        [only] => only.clone(),
        _ => format!("({})", groups.join(&operator)),
    }
}

pub fn list<T: AsRef<str>>(items: impl IntoIterator<Item = T>) -> String {
    items.into_iter().map(|item| item.as_ref().to_owned()).collect::<Vec<_>>().join(", ")
}

impl Database {
    /// Foreign keys are not checked: a snapshot brings children before their parents, and a
    /// cascade would repeat deletes that the source sends itself.
    pub fn connect() -> Result<Self> {
        let connection = sql::connect()?;
        let (dialect, settings) = match &*connection.dialect() {
            "mysql" => (
                Dialect::MySql,
                "SET sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO,NO_ENGINE_SUBSTITUTION', \
                 time_zone = '+00:00', foreign_key_checks = 0, autocommit = 1",
            ),
            "postgres" => (Dialect::Postgres, "SET TIME ZONE 'UTC'; SET DateStyle = ISO; SET extra_float_digits = 3"),
            // The second lets a rebuilt table take the old one's name while views refer to it.
            _ => (Dialect::Sqlite, "PRAGMA foreign_keys = OFF; PRAGMA legacy_alter_table = ON"),
        };
        connection.execute(settings)?;
        let mut database = Database {
            connection,
            streams: Streams::default(),
            dialect,
            mariadb: false,
            lenient_rows: false,
            makes_temporary_tables: false,
            begin: if dialect == Dialect::Sqlite { "BEGIN IMMEDIATE" } else { "BEGIN" }.into(),
            in_transaction: Cell::new(false),
            savepoints: Cell::new(0),
        };
        if dialect == Dialect::MySql {
            database.mariadb = database.scalar("SELECT VERSION()")?.is_some_and(|version| version.contains("MariaDB"));
            database.lenient_rows = database.permits("SET innodb_strict_mode = OFF")?;
        }
        if dialect == Dialect::Postgres {
            let may = database.scalar("SELECT has_database_privilege(current_database(), 'TEMP')::int")?;
            database.makes_temporary_tables = may.as_deref() == Some("1");
        }
        Ok(database)
    }

    /// Ends this sink's earlier session. One whose connection went silent would keep its locks for hours.
    pub fn take_over(&mut self, sink: &str) -> Result<()> {
        match self.dialect {
            Dialect::MySql => {
                let whole = format!("{} {sink}", self.scalar("SELECT DATABASE()")?.unwrap_or_default());
                let lock = format!("'lsnpipe {:016x}'", digest(&whole));
                // Galera has no named locks.
                let Ok(holder) = self.scalar(&format!("SELECT IS_USED_LOCK({lock})")) else { return Ok(()) };
                if let Some(holder) = holder.and_then(|id| id.parse::<u64>().ok()) {
                    self.permits(&format!("KILL {holder}"))?;
                }
                self.permits(&format!("SELECT GET_LOCK({lock}, 30)"))?;
            }
            Dialect::Postgres => {
                let whole = format!("{} {sink}", self.scalar("SELECT current_schema()")?.unwrap_or_default());
                let (high, low) = (digest(&whole) >> 33, digest(&whole) as u32 >> 1);
                self.permits(&format!(
                    "SELECT pg_terminate_backend(pid) FROM pg_locks WHERE locktype = 'advisory' AND classid = {high} \
                     AND objid = {low} AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
                ))?;
                // Held for a transaction, not a session, which a pooler may lend to others.
                self.begin = format!("BEGIN; SELECT pg_advisory_xact_lock_shared({high}, {low})");
            }
            Dialect::Sqlite => {}
        }
        Ok(())
    }

    /// Not within a transaction, nor in SQLite, whose file may have been deleted or replaced under it.
    pub fn sees_as_others_do(&self) -> bool {
        self.dialect != Dialect::Sqlite && !self.in_transaction.get()
    }

    /// A MySQL collation that tells apart every two strings.
    pub fn exact_collation(&self) -> &'static str {
        if self.mariadb { "utf8mb4_nopad_bin" } else { "utf8mb4_0900_bin" }
    }

    pub fn connection(&self) -> Result<&Connection> {
        self.streams.end(&self.connection).map(|()| &self.connection)
    }

    pub fn stream(&self, stream: Stream, batch: &Batch, columns: &[String], rows: &[u32]) -> Result<()> {
        self.streams.send(&self.connection, stream, batch, columns, rows)
    }

    pub fn defer(&self, write: impl FnOnce() -> Result<()>) -> Result<()> {
        self.streams.defer(&self.connection, write)
    }

    pub fn execute(&self, statement: &str) -> Result<u64> {
        self.connection()?.execute(statement)
    }

    /// Runs a statement that the user may have no right to. Not for use in a transaction.
    pub fn permits(&self, statement: &str) -> Result<bool> {
        match self.execute(statement) {
            Err(failure) if failure.kind == FailureKind::Transient => Err(failure),
            done => Ok(done.is_ok()),
        }
    }

    /// NULL reads as empty text.
    pub fn rows(&self, query: &str) -> Result<Vec<Vec<String>>> {
        let rows = self.connection()?.query(query)?.into_iter();
        Ok(rows.map(|row| row.into_iter().map(Option::unwrap_or_default).collect()).collect())
    }

    pub fn scalar(&self, query: &str) -> Result<Option<String>> {
        Ok(self.connection()?.query(query)?.pop().and_then(|mut row| row.pop()).flatten())
    }

    pub fn any(&self, table: &str, condition: &str) -> Result<bool> {
        Ok(self.scalar(&format!("SELECT 1 FROM {table} WHERE {condition} LIMIT 1"))?.is_some())
    }

    pub fn literal(&self, value: Value) -> Result<String> {
        match value {
            Value::Int(number) if self.dialect != Dialect::Postgres => Ok(number.to_string()),
            _ => self.connection.literal(&value.into()),
        }
    }

    pub fn text(&self, text: &str) -> Result<String> {
        self.literal(Value::Text(text))
    }

    pub fn quote(&self, name: &str) -> String {
        let mark = if self.dialect == Dialect::MySql { "`" } else { "\"" };
        format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)))
    }

    pub fn qualify(&self, location: &Location) -> String {
        location.schema.iter().map(|schema| self.quote(schema) + ".").collect::<String>() + &self.quote(&location.table)
    }

    pub fn begin(&self) -> Result<()> {
        if !self.in_transaction.replace(true) {
            self.execute(&self.begin)?;
        }
        Ok(())
    }

    pub fn commit(&self) -> Result<()> {
        self.in_transaction.set(false);
        self.execute("COMMIT").map(drop)
    }

    /// Whoever calls this must then fail, so that the writes are delivered again.
    pub fn roll_back(&self) -> Result<()> {
        if self.in_transaction.replace(false) {
            self.execute("ROLLBACK")?;
        }
        Ok(())
    }

    /// Undoes `action` where it is rejected, and leaves the transaction usable.
    pub fn attempt<T>(&self, action: impl FnOnce() -> Result<T>) -> Result<Attempt<T>> {
        let depth = self.savepoints.replace(self.savepoints.get() + 1);
        self.execute(&format!("SAVEPOINT lsnpipe{depth}"))?;
        let done = action();
        self.savepoints.set(depth);
        match &done {
            Err(failure) if failure.kind != FailureKind::Rejected => return Err(failure.clone()),
            Err(_) => _ = self.execute(&format!("ROLLBACK TO SAVEPOINT lsnpipe{depth}"))?,
            Ok(_) => {}
        }
        // MySQL needs no round trip for it: the next savepoint of this name replaces it.
        if self.dialect != Dialect::MySql {
            self.execute(&format!("RELEASE SAVEPOINT lsnpipe{depth}"))?;
        }
        Ok(done)
    }

    /// Changes the schema: whole or not at all, except in MySQL. MySQL also commits first, so there
    /// writes in progress are undone and asked for again.
    pub fn define(&self, statements: &[String]) -> Result<()> {
        match (self.dialect, self.in_transaction.get()) {
            _ if statements.is_empty() => Ok(()),
            (Dialect::MySql, interrupts) => {
                self.roll_back()?;
                statements.iter().try_for_each(|statement| self.execute(statement).map(drop))?;
                if interrupts { Err(again("a table was created or altered")) } else { Ok(()) }
            }
            (_, true) => self.execute(&statements.join("; ")).map(drop),
            (_, false) => {
                self.begin()?;
                match self.execute(&statements.join("; ")) {
                    Ok(_) => self.commit(),
                    Err(failure) => self.roll_back().map_or(Err(failure.clone()), |()| Err(failure)),
                }
            }
        }
    }

    /// Runs what `plan` gives. Where that fails because another writer did it first, asks to be tried again.
    pub fn define_racing(&self, statements: &[String], plan: impl Fn() -> Result<Vec<String>>) -> Result<()> {
        let failure = match self.define(statements) {
            Err(failure) if failure.kind != FailureKind::Transient => failure,
            done => return done,
        };
        self.roll_back()?;
        if plan()? != statements {
            return Err(again("another writer changed a table at the same moment"));
        }
        Err(Failure::fatal(format!("{}, in: {:.300}", failure.message, statements.join("; "))))
    }
}
