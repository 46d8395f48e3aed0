//! A few connections for many databases. One is lent for a single statement, first come first served, so a
//! database that is busy, or that waits for its sinks, keeps none from the others.
//!
//! The engine counts on a connection ending whenever its database is restored or fails over. So a `Share` that is
//! lent another connection than it last had first proves that the database is as it left it, or else is lost too.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::decode::Columns;
use crate::source::mssql::driver::{Connection, Row};
use crate::source::mssql::options::Endpoint;
use crate::source::mssql::policy::{Policy, ServerError, number_of, optional};
use crate::source::mssql::server::Commit;
use crate::source::mssql::tsql::{self, Statement};

/// Azure SQL Database has no USE.
const CANNOT_SWITCH: u32 = 40508;
const NEW_SESSION: &str =
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET DEADLOCK_PRIORITY NORMAL; SET LOCK_TIMEOUT -1";
/// The server, when it started, when the database was made, and whether it is a secondary.
const IDENTITY: &str = "SELECT CAST(SERVERPROPERTY('ServerName') AS nvarchar(128)), \
    (SELECT create_date FROM sys.databases WHERE name = N'tempdb'), d.create_date, \
    CAST(DATABASEPROPERTYEX(d.name, 'Updateability') AS nvarchar(20))";
const FORK: &str = ", (SELECT recovery_fork_guid FROM sys.database_recovery_status WHERE database_id = d.database_id)";

pub struct Pool {
    size: usize,
    lent: Semaphore,
    /// A chunk can take long, so half are kept for the streams.
    lent_to_snapshots: Semaphore,
    /// Longest unused first.
    idle: Mutex<VecDeque<Idle>>,
    last_share: AtomicU64,
    cannot_switch: AtomicBool,
}

struct Idle {
    connection: Connection,
    /// The share that used it last.
    share: u64,
    login: Arc<str>,
}

/// Stands for one connection of the engine's.
pub struct Share {
    pool: Arc<Pool>,
    number: u64,
    endpoint: Endpoint,
    login: Arc<str>,
    is_for_snapshot: bool,
    pub driver: &'static str,
    /// The statements that set up its session.
    pub settings: String,
    /// The newest captured commit that it has seen.
    pub newest: Option<Commit>,
    /// What `IDENTITY` first said, and whether that has the recovery fork.
    identity: Option<(Vec<String>, bool)>,
}

impl Pool {
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Pool {
            size,
            lent: Semaphore::new(size),
            lent_to_snapshots: Semaphore::new(size.div_ceil(2)),
            idle: Mutex::default(),
            last_share: AtomicU64::new(0),
            cannot_switch: AtomicBool::new(false),
        })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// The share's own, or else another's where there is no room for a new one. The caller holds a permit.
    fn take(&self, share: u64) -> Option<Idle> {
        let mut idle = self.idle.lock();
        let is_full = idle.len() > self.lent.available_permits();
        let at = idle.iter().position(|idle| idle.share == share).or(is_full.then_some(0))?;
        idle.remove(at)
    }
}

impl Share {
    pub async fn open(pool: &Arc<Pool>, endpoint: Endpoint, is_for_snapshot: bool) -> Result<Self> {
        let mut share = Share {
            pool: pool.clone(),
            number: pool.last_share.fetch_add(1, Ordering::Relaxed),
            login: endpoint.describe_login().into(),
            driver: "",
            settings: String::new(),
            newest: None,
            identity: None,
            endpoint,
            is_for_snapshot,
        };
        let _lent = pool.lent.acquire().await?;
        let connection = share.borrow().await?;
        share.driver = connection.driver();
        share.give_back(connection);
        Ok(share)
    }

    pub async fn each(&mut self, statement: &Statement, each: impl FnMut(usize, &Row) -> Result<()>) -> Result<()> {
        let pool = self.pool.clone();
        let _half = if self.is_for_snapshot { Some(pool.lent_to_snapshots.acquire().await?) } else { None };
        let _lent = pool.lent.acquire().await?;
        let mut connection = self.borrow().await?;
        let outcome = connection.each(statement, each).await;
        // An error can leave a transaction open, which nobody else may inherit.
        if outcome.is_ok() {
            self.give_back(connection);
        }
        outcome
    }

    fn give_back(&self, connection: Connection) {
        self.pool.idle.lock().push_back(Idle { connection, share: self.number, login: self.login.clone() });
    }

    async fn borrow(&mut self) -> Result<Connection> {
        let switched = match self.pool.take(self.number) {
            Some(own) if own.share == self.number => return Ok(own.connection),
            Some(other) => self.switch(other).await,
            None => None,
        };
        let mut connection = match switched {
            Some(connection) => connection,
            None => {
                let mut connection = Connection::open(&self.endpoint).await?;
                if !self.settings.is_empty() {
                    connection.run(&Statement::new(&self.settings, [])).await?;
                }
                connection
            }
        };
        self.prove(&mut connection).await.map(|()| connection)
    }

    /// None where it must log in instead, which also gives the usual error for a database that is not there.
    async fn switch(&self, Idle { mut connection, login, .. }: Idle) -> Option<Connection> {
        // A read-only login is routed by the database that it names.
        if login != self.login || self.endpoint.read_only || self.pool.cannot_switch.load(Ordering::Relaxed) {
            return None;
        }
        let text = format!("{} {NEW_SESSION}; {}", tsql::use_database(&self.endpoint.database), self.settings);
        let switched = connection.run(&Statement::new(text, [])).await;
        if switched.as_ref().is_err_and(|error| number_of(error) == Some(CANNOT_SWITCH)) {
            self.pool.cannot_switch.store(true, Ordering::Relaxed);
        }
        switched.ok().map(|()| connection)
    }

    async fn prove(&mut self, connection: &mut Connection) -> Result<()> {
        let Some((known, has_fork)) = &self.identity else {
            self.identity = Some(match optional(identify(connection, true, None).await)? {
                Some((identity, _)) => (identity, true),
                None => (identify(connection, false, None).await?.0, false),
            });
            return Ok(());
        };
        let found = optional(identify(connection, *has_fork, self.newest).await)?;
        if found.is_some_and(|(identity, time)| identity == *known && time == self.newest.map(|commit| commit.time)) {
            return Ok(());
        }
        let why = "the connection to SQL Server was lost: the database was restored, restarted or moved";
        Err(ServerError::raised(Policy::Retry, why))
    }
}

/// Also returns the time that the database has for that commit.
async fn identify(
    connection: &mut Connection,
    with_fork: bool,
    commit: Option<Commit>,
) -> Result<(Vec<String>, Option<i64>)> {
    let (fork, cells) = if with_fork { (FORK, 5) } else { ("", 4) };
    let time = commit.map_or("", |_| ", (SELECT tran_end_time FROM cdc.lsn_time_mapping WHERE start_lsn = @P1)");
    let text = format!("{IDENTITY}{fork}{time} FROM sys.databases AS d WHERE d.name = DB_NAME()");
    let statement = Statement { text, params: commit.iter().map(|commit| commit.lsn.into()).collect() };
    let mut found = (Vec::new(), None);
    let read = |_, row: &Row| {
        found.0 = (0..cells).map(|at| row.value(at).to_string()).collect();
        if commit.is_some() {
            found.1 = Columns::starting_at(row, cells).time("lsn_time_mapping.tran_end_time")?;
        }
        Ok(())
    };
    connection.each(&statement, read).await.map(|()| found)
}

impl Drop for Share {
    /// A connection that stayed in its database would keep that from being dropped.
    fn drop(&mut self) {
        self.pool.idle.lock().retain(|idle| idle.share != self.number);
    }
}
