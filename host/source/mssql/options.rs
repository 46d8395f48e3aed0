//! What a pipeline says about its source.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::tz::TimeZone;
use regex::Regex;
use secrecy::SecretString;

use super::live::Pool;
use super::selection::Selection;
use crate::event::{Kind, Lsn, TableName};

#[derive(Clone)]
pub struct Endpoint {
    pub hostname: String,
    /// None is 1433, or what SQL Browser says of a named instance.
    pub port: Option<u16>,
    pub instance: Option<String>,
    pub database: String,
    pub login: Login,
    pub driver: DriverChoice,
    pub encryption: Encryption,
    pub trust_certificate: bool,
    pub ca_file: Option<PathBuf>,
    pub name_in_certificate: Option<String>,
    pub read_only: bool,
    pub multi_subnet: bool,
    /// Whether a Windows login is bound to its TLS session.
    pub extended_protection: bool,
    pub connect_timeout: Duration,
    pub read_timeout: Duration,
}

impl Endpoint {
    pub fn checks_certificate(&self) -> bool {
        !self.trust_certificate && self.encryption != Encryption::Off
    }

    /// Equal where a connection that was made for one would do for the other, but for its database. It has no secret.
    pub(super) fn describe_login(&self) -> String {
        let Endpoint { hostname, port, instance, login, read_only, read_timeout, .. } = self;
        let entra = if let Login::Entra(entra) = login { entra.client.as_ref() } else { None };
        let who = (std::mem::discriminant(login), login.username(), entra);
        let tls = (self.encryption as u8, self.trust_certificate, &self.ca_file, &self.name_in_certificate);
        format!("{:?}", (hostname, port, instance, who, tls, self.driver as u8, read_only, read_timeout))
    }
}

#[derive(Clone)]
pub enum Login {
    Sql {
        username: String,
        password: SecretString,
    },
    Windows {
        username: String,
        #[cfg_attr(not(feature = "ntlm"), allow(dead_code))]
        password: SecretString,
    },
    Token(SecretString),
    /// Read at each connection, so that something else can renew it.
    TokenFile(PathBuf),
    /// With the ticket cache or keytab that the environment names.
    Kerberos {
        #[cfg_attr(not(feature = "mssql-tds"), expect(dead_code))]
        service: Option<String>,
    },
    Entra(Arc<Entra>),
}

/// How to get tokens from Microsoft Entra.
pub struct Entra {
    pub identity: Identity,
    pub client: Option<String>,
    /// None is Azure's public cloud.
    pub endpoint: Option<url::Url>,
    pub resource: String,
    /// The last one, which all connections share, and when to renew it.
    pub token: tokio::sync::Mutex<Option<(SecretString, Instant)>>,
}

pub enum Identity {
    Managed,
    Secret { tenant: String, secret: SecretString },
    Federated { tenant: String, token_file: PathBuf },
}

#[derive(Clone, Copy, PartialEq)]
pub enum DriverChoice {
    Auto,
    MssqlTds,
    Tiberius,
}

impl Login {
    pub fn is_entra(&self) -> bool {
        matches!(self, Login::Token(_) | Login::TokenFile(_) | Login::Entra(_))
    }

    pub fn username(&self) -> Option<&str> {
        match self {
            Login::Sql { username, .. } | Login::Windows { username, .. } => Some(username),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Encryption {
    Off,
    On,
    Strict,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Startup {
    Initial,
    /// Stop when the snapshot is done.
    Snapshot,
    Latest,
    /// With the oldest change that each table still has.
    Earliest,
    /// UTC milliseconds.
    Timestamp(i64),
    /// Start with the transaction after this commit.
    After(Lsn),
    /// Start where Debezium stopped: after the `serial`th row of this change in this commit.
    Within {
        commit: Lsn,
        change: Lsn,
        serial: usize,
    },
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum FenceChoice {
    Auto,
    Marker,
    Scan,
    None,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Platform {
    SqlServer,
    Rds,
    Azure,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Isolation {
    ReadCommitted,
    RepeatableRead,
    Snapshot,
}

#[derive(Clone)]
pub struct Options {
    pub server: Endpoint,
    /// Where it is one of many databases that share connections.
    pub pool: Option<Arc<Pool>>,
    pub selection: Selection,
    pub startup: Startup,
    pub snapshot_new_tables: bool,
    pub time_zone: Option<TimeZone>,
    pub chunk_rows: usize,
    /// By table; None stands for every table.
    pub chunk_columns: Vec<(Option<String>, String)>,
    pub even_distribution: std::ops::RangeInclusive<f64>,
    pub parallelism: usize,
    pub rows_a_second: Option<usize>,
    /// Tables to read whole, in this order, before any other.
    pub snapshot_first: Vec<String>,
    /// A table, and the T-SQL condition that its snapshot's rows must meet.
    pub snapshot_filters: Vec<(String, String)>,
    /// Whether to add and drop capture instances as columns are added. Only a host on the pipeline's
    /// own state may, since no other knows which instances are still needed.
    pub follows_schema: bool,
    /// The most to ask of a change table at once. Windows and pieces are sized by it.
    pub page_bytes: usize,
    /// How much of the pages, and of the chunks, may wait in memory before they go to disk.
    pub spill_bytes: usize,
    pub isolation: Isolation,
    pub fence: FenceChoice,
    pub fence_timeout: Duration,
    pub poll_interval: Duration,
    /// What that grows to while nothing changes.
    pub idle_poll_interval: Duration,
    pub stall_timeout: Duration,
    pub connect_retries: u32,
    /// Capture instances to use where a table has two.
    pub instances: Vec<String>,
    /// Patterns over `schema.table.column`.
    pub included_columns: Vec<Regex>,
    pub excluded_columns: Vec<Regex>,
    pub skipped: Vec<Kind>,
    /// What to call the pipeline file in the commands that errors suggest.
    pub label: String,
}

impl Options {
    /// Whether a table that joins now is read whole.
    pub fn snapshots_on_joining(&self, has_started: bool) -> bool {
        if has_started {
            self.snapshot_new_tables
        } else {
            matches!(self.startup, Startup::Initial | Startup::Snapshot)
        }
    }

    /// Whether a snapshot of this table has every row.
    pub fn reads_whole(&self, table: &TableName) -> bool {
        self.snapshot_filter(table).is_none()
    }

    pub(super) fn snapshot_filter(&self, table: &TableName) -> Option<&String> {
        self.snapshot_filters.iter().find(|(name, _)| table.answers_to(name, false)).map(|(_, filter)| filter)
    }

    pub(super) fn reads_column(&self, table: &TableName, column: &str) -> bool {
        let matches = |pattern: &Regex| pattern.is_match(&format!("{}.{}.{column}", table.schema, table.name));
        (self.included_columns.is_empty() || self.included_columns.iter().any(matches))
            && !self.excluded_columns.iter().any(matches)
    }
}
