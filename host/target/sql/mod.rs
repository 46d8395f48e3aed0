//! MySQL, PostgreSQL and SQLite behind one connection type.

mod address;
pub mod literal;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
mod sqlite;

use std::time::Duration;

pub use address::{Address, Dialect};

use super::Failure;
use crate::event::Batch;

const STATEMENT_BYTES: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

type Outcome<T> = Result<T, Failure>;
pub type TextRow = Vec<Option<String>>;

pub enum Connection {
    #[cfg(feature = "mysql")]
    MySql(mysql::MySql),
    #[cfg(feature = "postgres")]
    Postgres(postgres::Postgres),
    Sqlite(sqlite::Sqlite),
}

impl Connection {
    pub async fn open(address: &Address) -> Outcome<Self> {
        let opening = async {
            Ok(match address {
                #[cfg(feature = "mysql")]
                Address::MySql(remote) => Connection::MySql(mysql::MySql::open(remote).await?),
                #[cfg(feature = "postgres")]
                Address::Postgres(remote) => Connection::Postgres(postgres::Postgres::open(remote).await?),
                #[cfg(not(feature = "mysql"))]
                Address::MySql(_) => return Err(Failure::not_built("mysql")),
                #[cfg(not(feature = "postgres"))]
                Address::Postgres(_) => return Err(Failure::not_built("postgres")),
                Address::Sqlite(path) => Connection::Sqlite(sqlite::Sqlite::open(path)?),
            })
        };
        let silent = |_| Failure::transient(format!("the database did not answer in {CONNECT_TIMEOUT:?}"));
        tokio::time::timeout(CONNECT_TIMEOUT, opening).await.map_err(silent)?
    }

    /// Like `open`, but it creates and changes no SQLite file.
    pub async fn open_to_read(address: &Address) -> Outcome<Self> {
        match address {
            Address::Sqlite(path) => Ok(Connection::Sqlite(sqlite::Sqlite::open_to_read(path)?)),
            _ => Connection::open(address).await,
        }
    }

    pub fn dialect(&self) -> Dialect {
        match self {
            #[cfg(feature = "mysql")]
            Connection::MySql(_) => Dialect::MySql,
            #[cfg(feature = "postgres")]
            Connection::Postgres(_) => Dialect::Postgres,
            Connection::Sqlite(_) => Dialect::Sqlite,
        }
    }

    pub async fn scan(
        &mut self,
        query: &str,
        each: &mut (dyn FnMut(TextRow) -> anyhow::Result<()> + Send),
    ) -> anyhow::Result<()> {
        let mut each = |row| each(row).map_err(|error| Failure::fatal(format!("{error:#}")));
        self.run(query, &mut each).await.map(drop).map_err(|failure| anyhow::anyhow!(failure.message))
    }

    /// Passes each row to `each` as text, with bytes in hex, and returns how many rows were matched.
    pub async fn run(
        &mut self,
        statement: &str,
        each: &mut (dyn FnMut(TextRow) -> Outcome<()> + Send),
    ) -> Outcome<u64> {
        match self {
            #[cfg(feature = "mysql")]
            Connection::MySql(connection) => connection.run(statement, each).await,
            #[cfg(feature = "postgres")]
            Connection::Postgres(connection) => connection.run(statement, each).await,
            Connection::Sqlite(connection) => connection.run(statement, each),
        }
    }

    pub async fn execute_rows(
        &mut self,
        pieces: &[String],
        batch: &Batch,
        columns: &[String],
        rows: &[u32],
    ) -> Outcome<u64> {
        let columns = positions(batch, columns, rows)?;
        if pieces.len() > 8 {
            return Err(Failure::fatal("execute-rows takes at most 8 pieces"));
        }
        #[allow(irrefutable_let_patterns, reason = "SQLite may be the only driver built")]
        if let Connection::Sqlite(connection) = self {
            return connection.execute_rows(pieces, batch, &columns, rows);
        }
        let (mut list, mut matched) = (String::new(), 0);
        for (index, &row) in rows.iter().enumerate() {
            list.push_str(if list.is_empty() { "(" } else { ",(" });
            for &at in &columns {
                literal::write(&mut list, self.dialect(), batch.value(row as usize, at))
                    .map_err(|why| Failure::rejected(format!("column {}: {why}", batch.table.columns[at].name)))?;
                list.push(',');
            }
            list.pop();
            list.push(')');
            if list.len() > STATEMENT_BYTES || index + 1 == rows.len() {
                matched += match self {
                    #[cfg(feature = "mysql")]
                    Connection::MySql(connection) if connection.defers() => {
                        connection.defer(pieces.join(&list)).await.map(|()| 0)?
                    }
                    _ => self.run(&pieces.join(&list), &mut |_| Ok(())).await?,
                };
                list.clear();
            }
        }
        Ok(matched)
    }

    /// Until the next `run`, statements with rows are only queued, where the database gains by that.
    pub fn defer_rows(&mut self) {
        #[cfg(feature = "mysql")]
        if let Connection::MySql(connection) = self {
            connection.begin_deferring();
        }
    }

    /// `pieces` are what comes before the list of an INSERT's rows, and after.
    pub async fn insert_rows(
        &mut self,
        pieces: [String; 2],
        batch: &Batch,
        columns: &[String],
        rows: &[u32],
    ) -> Outcome<()> {
        #[cfg(feature = "mysql")]
        if let Connection::MySql(connection) = self
            && let Some(statement) = connection.prepare_bulk(&pieces, columns.len()).await?
        {
            return connection.run_bulk(statement, batch, &positions(batch, columns, rows)?, rows).await;
        }
        self.execute_rows(&pieces, batch, columns, rows).await.map(drop)
    }

    pub async fn copy_rows(
        &mut self,
        statement: &str,
        batch: &Batch,
        columns: &[String],
        rows: &[u32],
    ) -> Outcome<u64> {
        self.end_stream().await?;
        self.stream_rows(statement, batch, columns, rows).await?;
        self.end_stream().await
    }

    /// Leaves the COPY open, so that the server stores these rows while the next are being fetched.
    pub async fn stream_rows(
        &mut self,
        statement: &str,
        batch: &Batch,
        columns: &[String],
        rows: &[u32],
    ) -> Outcome<()> {
        match (self, positions(batch, columns, rows)?) {
            #[cfg(feature = "postgres")]
            (Connection::Postgres(connection), columns) => connection.stream(statement, batch, &columns, rows).await,
            _ => Err(Failure::fatal(format!("only PostgreSQL can run {statement}"))),
        }
    }

    async fn end_stream(&mut self) -> Outcome<u64> {
        match self {
            #[cfg(feature = "postgres")]
            Connection::Postgres(connection) => connection.end_stream().await,
            _ => Ok(0),
        }
    }
}

fn positions(batch: &Batch, columns: &[String], rows: &[u32]) -> Outcome<Vec<usize>> {
    if rows.iter().any(|&row| row as usize >= batch.len()) || !(1..=batch.columns.len()).contains(&columns.len()) {
        return Err(Failure::fatal("it named a row that the batch lacks, or no columns, or too many"));
    }
    columns.iter().map(|name| batch.table.position(name)).collect::<Result<_, _>>().map_err(Failure::fatal)
}
