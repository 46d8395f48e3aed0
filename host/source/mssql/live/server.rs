//! A connection, and the little that it remembers.

use std::time::Duration;

use anyhow::Result;

use super::line::Line;
use super::pool::Share;
use crate::source::mssql::driver::Connection;
use crate::source::mssql::options::{Endpoint, Options};
use crate::source::mssql::server::{Commit, Purpose, Server};
use crate::source::mssql::tsql;

pub struct Live {
    pub(super) connection: Line,
    /// For errors: the database, and the pipeline file that would set it up.
    pub(super) database: String,
    pub(super) label: String,
    pub(super) newest: Option<Commit>,
    pub(super) lock_wait: Option<Duration>,
    /// The statements that set it, or none.
    pub(super) isolation: String,
}

impl Live {
    pub async fn open(endpoint: &Endpoint, label: &str) -> Result<Self> {
        Ok(Live::on(Line::Own(Connection::open(endpoint).await?), &endpoint.database, label))
    }

    /// Through the options' pool, where they have one.
    pub(super) async fn reach(endpoint: Endpoint, options: &Options, purpose: Purpose) -> Result<Self> {
        let Some(pool) = &options.pool else { return Live::open(&endpoint, &options.label).await };
        let database = endpoint.database.clone();
        let share = Box::pin(Share::open(pool, endpoint, purpose == Purpose::Snapshot)).await?;
        Ok(Live::on(Line::Shared(share.into()), &database, &options.label))
    }

    fn on(connection: Line, database: &str, label: &str) -> Self {
        let (database, label) = (database.into(), label.into());
        Live { connection, database, label, newest: None, lock_wait: None, isolation: String::new() }
    }
}

impl Server for Live {
    type Address = ();

    async fn connect((): &(), options: &Options, purpose: Purpose) -> Result<Self> {
        let read_only = options.server.read_only && purpose != Purpose::Write;
        let mut live = Live::reach(Endpoint { read_only, ..options.server.clone() }, options, purpose).await?;
        if purpose == Purpose::Snapshot {
            live.isolation = tsql::isolation(options.isolation).text + "; ";
            live.connection.set(&tsql::isolation(options.isolation).text, live.isolation.clone()).await?;
        }
        Ok(live)
    }

    fn now(&self) -> i64 {
        jiff::Timestamp::now().as_millisecond()
    }
}
