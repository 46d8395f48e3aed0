//! The server's databases.

use anyhow::Result;

use super::decode;
use super::server::Live;
use crate::source::mssql::options::{Endpoint, Options};
use crate::source::mssql::server::Purpose;
use crate::source::mssql::tsql::Statement;

/// Those that users have made, whatever their state, less any database snapshots.
pub async fn list_databases(options: &Options) -> Result<Vec<String>> {
    // On Azure SQL Database, only master lists the others.
    let master = Endpoint { database: "master".into(), read_only: false, ..options.server.clone() };
    let mut live = Live::reach(master, options, Purpose::Stream).await?;
    let text = "SELECT name FROM sys.databases WHERE database_id > 4 AND source_database_id IS NULL ORDER BY name";
    decode::all(&mut live.connection, Statement::new(text, []), |row| row.get("databases.name")).await
}
