//! Where statements go: to a connection of its own, or to one from a pool.

use anyhow::Result;

use super::pool::Share;
use crate::source::mssql::driver::{Connection, Row};
use crate::source::mssql::tsql::Statement;

pub enum Line {
    Own(Connection),
    Shared(Box<Share>),
}

impl Line {
    pub fn driver(&self) -> &'static str {
        match self {
            Line::Own(connection) => connection.driver(),
            Line::Shared(share) => share.driver,
        }
    }

    /// As `Connection::each`.
    pub async fn each(&mut self, statement: &Statement, each: impl FnMut(usize, &Row) -> Result<()>) -> Result<()> {
        match self {
            Line::Own(connection) => connection.each(statement, each).await,
            Line::Shared(share) => Box::pin(share.each(statement, each)).await,
        }
    }

    /// Changes the session. `all` would bring a new session to the same state.
    pub async fn set(&mut self, change: &str, all: String) -> Result<()> {
        self.rows(&Statement::new(change, [])).await?;
        if let Line::Shared(share) = self {
            share.settings = all;
        }
        Ok(())
    }

    pub async fn rows(&mut self, statement: &Statement) -> Result<Vec<Row>> {
        let [rows] = self.sets(statement).await?;
        Ok(rows)
    }

    pub async fn row(&mut self, statement: &Statement) -> Result<Option<Row>> {
        Ok(self.rows(statement).await?.pop())
    }

    /// The last set also takes the rows of any after it.
    pub async fn sets<const N: usize>(&mut self, statement: &Statement) -> Result<[Vec<Row>; N]> {
        let mut sets = std::array::from_fn(|_| Vec::new());
        self.each(statement, |set, row| {
            sets[set.min(N - 1)].push(row.clone());
            Ok(())
        })
        .await?;
        Ok(sets)
    }
}
