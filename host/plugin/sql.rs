//! The `sql` import, which lends a sink its database.

use wasmtime::Result;
use wasmtime::component::Resource;

use super::bindings::events::{self, Failure};
use super::bindings::sql;
use super::guest::Guest;
use crate::target;
use crate::target::sql::{Connection, TextRow, literal};

#[cfg(test)]
mod tests;

const MOST_CONNECTIONS: usize = 4;

type Outcome<T> = Result<T, Failure>;
type Handle = Resource<sql::Connection>;

impl sql::Host for Guest {
    async fn connect(&mut self) -> Result<Outcome<Handle>> {
        let Some(address) = self.plugin.grants.sql.clone() else {
            return Ok(Err(Failure::fatal(
                "it needs a database. Add to its [[sink]]: allow.sql = \"mysql://USER:PASSWORD@HOST/DATABASE\"",
            )));
        };
        if self.connections.len() >= MOST_CONNECTIONS {
            return Ok(Err(Failure::fatal(format!("a sink may hold {MOST_CONNECTIONS} connections"))));
        }
        if let target::sql::Address::Sqlite(path) = &address
            && let Err(why) = self.plugin.grants.private.admit(path)
        {
            return Ok(Err(Failure::fatal(format!("allow.sql: {why}"))));
        }
        if let Some(failure) = self.withheld("connect to its database") {
            return Ok(Err(failure));
        }
        let opened =
            if self.inspects { Connection::open_to_read(&address).await } else { Connection::open(&address).await };
        Ok(opened.map(|connection| self.connections.add(connection)).map_err(Into::into))
    }
}

impl sql::HostConnection for Guest {
    async fn dialect(&mut self, handle: Handle) -> Result<String> {
        Ok(["mysql", "postgres", "sqlite"][self.connections.get(&handle)?.dialect() as usize].into())
    }

    async fn literal(&mut self, handle: Handle, value: events::Value) -> Result<Outcome<String>> {
        let (mut text, dialect) = (String::new(), self.connections.get(&handle)?.dialect());
        let written = value.read().ok_or("it is misspelt").and_then(|value| literal::write(&mut text, dialect, value));
        Ok(written.map(|()| text).map_err(Failure::rejected))
    }

    async fn execute(&mut self, handle: Handle, statement: String) -> Result<Outcome<u64>> {
        Ok(self.connections.get(&handle)?.run(&statement, &mut |_| Ok(())).await.map_err(Into::into))
    }

    async fn query(&mut self, handle: Handle, statement: String) -> Result<Outcome<Vec<TextRow>>> {
        let (mut rows, mut room) = (Vec::new(), self.plugin.limits.memory);
        let mut keep = |row: TextRow| {
            let size = row.iter().map(|cell| 24 + cell.as_ref().map_or(0, String::len)).sum();
            room = room
                .checked_sub(size)
                .ok_or_else(|| target::Failure::fatal("a query's result is over limits.memory"))?;
            rows.push(row);
            Ok(())
        };
        Ok(self.connections.get(&handle)?.run(&statement, &mut keep).await.map(|_| rows).map_err(Into::into))
    }

    async fn execute_rows(
        &mut self,
        handle: Handle,
        pieces: Vec<String>,
        batch: Resource<events::Batch>,
        columns: Vec<String>,
        rows: Vec<u32>,
    ) -> Result<Outcome<u64>> {
        let batch = &self.batches.get(&batch)?.batch;
        Ok(self.connections.get(&handle)?.execute_rows(&pieces, batch, &columns, &rows).await.map_err(Into::into))
    }

    async fn insert_rows(
        &mut self,
        handle: Handle,
        head: String,
        tail: String,
        batch: Resource<events::Batch>,
        columns: Vec<String>,
        rows: Vec<u32>,
    ) -> Result<Outcome<()>> {
        let batch = &self.batches.get(&batch)?.batch;
        Ok(self.connections.get(&handle)?.insert_rows([head, tail], batch, &columns, &rows).await.map_err(Into::into))
    }

    async fn copy_rows(
        &mut self,
        handle: Handle,
        statement: String,
        batch: Resource<events::Batch>,
        columns: Vec<String>,
        rows: Vec<u32>,
    ) -> Result<Outcome<u64>> {
        let (batch, connection) = (&self.batches.get(&batch)?.batch, self.connections.get(&handle)?);
        Ok(connection.copy_rows(&statement, batch, &columns, &rows).await.map_err(Into::into))
    }

    async fn stream_rows(
        &mut self,
        handle: Handle,
        statement: String,
        batch: Resource<events::Batch>,
        columns: Vec<String>,
        rows: Vec<u32>,
    ) -> Result<Outcome<()>> {
        let (batch, connection) = (&self.batches.get(&batch)?.batch, self.connections.get(&handle)?);
        Ok(connection.stream_rows(&statement, batch, &columns, &rows).await.map_err(Into::into))
    }

    async fn defer_rows(&mut self, handle: Handle) -> Result<()> {
        self.connections.get(&handle).map(Connection::defer_rows)
    }

    async fn drop(&mut self, handle: Handle) -> Result<()> {
        self.connections.remove(&handle);
        Ok(())
    }
}
