//! What all sessions share.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicUsize, Ordering};
use std::time::Duration;

use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp};
use parking_lot::{Condvar, Mutex, RwLock};
use windows_timezones::WindowsTimezone;

use super::locks::Locks;
use super::{Database, Table};
use crate::data::{Base, Moment, Result, SqlError};

/// How the server behaves, where real ones differ from each other or from one day to the next.
#[derive(Clone)]
pub struct Settings {
    pub capture_interval: Duration,
    pub zone: TimeZone,
    pub clock_shift: SignedDuration,
    /// Whether CURRENT_TIMEZONE_ID exists, as it does from 2022.
    pub names_its_zone: bool,
    /// Whether new change tables have `__$command_id`.
    pub has_command_ids: bool,
    /// Whether every update is logged as a delete and an insert.
    pub defers_updates: bool,
    /// Whether a delete's NOT NULL bit columns are captured as NULL.
    pub loses_deleted_bits: bool,
    /// Whether old images have NULL in NOT NULL columns with a default, as rows older than the column do.
    pub loses_added_defaults: bool,
    /// The error that ends every scan of the log.
    pub capture_error: Option<(i64, String)>,
    /// Whether a scan reads on and on, as through a huge transaction.
    pub scan_is_long: bool,
    /// How many rows a scan reads before others can commit.
    pub slice_rows: usize,
    /// Whether rows come out of key order where a query has no ORDER BY.
    pub scrambles: bool,
    /// In a group, a connection with read-only intent reaches a secondary.
    pub availability_group: bool,
    /// Whether every new connection reaches a secondary, as while the listener still names the former primary.
    pub is_demoted: bool,
    pub agent_running: bool,
    /// 3 is Enterprise, 5 Azure SQL Database, and 8 an Azure managed instance.
    pub edition: i64,
    /// What @@SERVERNAME says. The server's real name is `sqlsim`.
    pub remembered_name: String,
    /// Sends every login on to this port.
    pub redirect: Option<u16>,
    /// The host that a redirect names, which can be `host\instance`.
    pub redirect_host: String,
    pub tls: TlsSupport,
    pub forces_encryption: bool,
    /// Whether a Windows login must be bound to its TLS session.
    pub extended_protection: bool,
    /// Errors that the next calls to enable CDC run into, one each, and report inside their own.
    pub cdc_failures: Vec<SqlError>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TlsSupport {
    Modern,
    /// As with the certificate that SQL Server 2016 makes for itself: Windows hangs up on a client
    /// that doesn't list SHA-1 among its signature algorithms.
    Sha1,
    /// It offers TLS, and has no version or cipher that a client accepts.
    Obsolete,
    Absent,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            capture_interval: Duration::from_secs(5),
            zone: TimeZone::system(),
            clock_shift: SignedDuration::ZERO,
            names_its_zone: true,
            has_command_ids: true,
            defers_updates: false,
            loses_deleted_bits: false,
            loses_added_defaults: false,
            capture_error: None,
            scan_is_long: false,
            slice_rows: 256,
            scrambles: true,
            availability_group: false,
            is_demoted: false,
            agent_running: true,
            edition: 3,
            remembered_name: "sqlsim".into(),
            redirect: None,
            redirect_host: "127.0.0.1".into(),
            tls: TlsSupport::Modern,
            forces_encryption: false,
            extended_protection: false,
            cdc_failures: Vec::new(),
        }
    }
}

impl Settings {
    /// A Windows zone whose rules are this one's.
    pub fn windows_zone(&self) -> Option<&'static str> {
        let offsets = |zone: &TimeZone| {
            (0..73)
                .map(|step| zone.to_offset(Timestamp::now() + SignedDuration::from_hours(step * 120)))
                .collect::<Vec<_>>()
        };
        let mut zones = [WindowsTimezone::Utc].into_iter().chain(<WindowsTimezone as strum::IntoEnumIterator>::iter());
        zones
            .find(|zone| TimeZone::get(zone.tzdb_id()).is_ok_and(|zone| offsets(&zone) == offsets(&self.zone)))
            .map(|zone| zone.name())
    }
}

/// Something that a client's connection has come to.
pub enum Event<'a> {
    /// It has sent this T-SQL, in one round trip.
    Request(&'a str),
    /// It is about to read a slice of the table with this name.
    Reading(&'a str),
}

pub struct Link {
    pub socket: TcpStream,
    pub frozen: Arc<AtomicBool>,
}

#[derive(Default)]
pub struct State {
    /// By name in lower case.
    pub databases: BTreeMap<String, Database>,
    /// A login with no password is known to Windows or Entra.
    pub logins: HashMap<String, Option<String>>,
    pub disabled_logins: HashSet<String>,
    pub backups: HashMap<String, Database>,
    /// The databases on a secondary that has fallen behind. Empty while there is none.
    pub held: BTreeMap<String, Database>,
}

impl State {
    pub fn database(&self, name: &str, behind: bool) -> Option<&Database> {
        self.held.get(name).filter(|_| behind).or_else(|| self.databases.get(name))
    }

    pub fn database_mut(&mut self, name: &str, behind: bool) -> Option<&mut Database> {
        self.held.get_mut(name).filter(|_| behind).or_else(|| self.databases.get_mut(name))
    }
}

type Views = HashMap<[String; 3], (i64, Arc<Table>)>;
type Hook = Arc<dyn Fn(Event) -> Result<()> + Send + Sync>;

#[derive(Default)]
pub struct Server {
    pub state: RwLock<State>,
    pub settings: RwLock<Settings>,
    pub hook: RwLock<Option<Hook>>,
    pub sockets: Mutex<HashMap<i64, Link>>,
    pub stopped: AtomicBool,
    /// Taken after `state`, never before it.
    pub locks: Mutex<Locks>,
    pub lock_released: Condvar,
    pub unencrypted_logins: AtomicUsize,
    /// Catalog views by database, login and name, with the catalog version that each shows.
    pub views: Mutex<Views>,
    last_id: AtomicI64,
}

impl Server {
    pub fn new(settings: Settings) -> Arc<Self> {
        let server = Server { settings: settings.into(), last_id: 1000.into(), ..Server::default() };
        let mut state = server.state.write();
        state.logins.insert("sa".into(), Some(crate::PASSWORD.into()));
        state.databases.extend(
            (1..)
                .zip(["master", "tempdb", "model", "msdb"])
                .map(|(id, name)| (name.into(), Database::new(id, name, server.getdate()))),
        );
        drop(state);
        Arc::new(server)
    }

    /// For objects, sessions and catalog versions alike.
    pub fn next_id(&self) -> i64 {
        self.last_id.fetch_add(1, Ordering::Relaxed)
    }

    pub fn now(&self) -> Moment {
        let settings = self.settings.read();
        Moment::zoned(Timestamp::now() + settings.clock_shift, &settings.zone)
    }

    pub fn getdate(&self) -> Moment {
        self.now().fit(Base::DateTime.into()).expect("the clock is within datetime's range")
    }

    pub fn raise(&self, event: Event) -> Result<()> {
        let hook = self.hook.read().clone();
        hook.map_or(Ok(()), |hook| hook(event))
    }

    pub fn cut_connections(&self) {
        self.sockets.lock().drain().for_each(|(_, link)| _ = link.socket.shutdown(Shutdown::Both));
    }
}
