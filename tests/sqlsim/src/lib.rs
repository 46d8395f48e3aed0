//! A stand-in for SQL Server: its wire protocol, enough T-SQL, and change data capture.
//!
//! It exists to disagree with the host, so it shares no code with it, never looks at a statement's
//! text except to parse it, and refuses what it doesn't understand. Tests drive it with T-SQL; only
//! faults go through [`Sim`].

mod data;
mod engine;
mod query;
mod syntax;
mod tds;

use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

pub use data::SqlError;
use engine::{Collected, Server, Session};
pub use engine::{Event, Settings, TlsSupport};

pub const PASSWORD: &str = "Password!";

/// A running server. Dropping it stops it.
pub struct Sim {
    server: Arc<Server>,
    port: u16,
    certificate: String,
}

impl Sim {
    /// Listens on loopback; port 0 takes a free one.
    pub fn start(port: u16, settings: Settings) -> anyhow::Result<Sim> {
        let listener = TcpListener::bind(("127.0.0.1", port))?;
        let (port, server, tls) = (listener.local_addr()?.port(), Server::new(settings), Arc::new(tds::Tls::new()?));
        let (accepting, capturing, certificate) = (server.clone(), server.clone(), tls.pem.clone());
        std::thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !accepting.stopped.load(Ordering::Relaxed)) {
                let (server, tls) = (accepting.clone(), tls.clone());
                std::thread::spawn(move || tds::serve(socket, &server, &tls));
            }
        });
        std::thread::spawn(move || capturing.run_capture_jobs());
        Ok(Sim { server, port, certificate })
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    /// Its self-signed certificate, for `localhost`, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A connection as `sa` that skips the network.
    pub fn client(&self) -> Client {
        self.client_as("sa")
    }

    pub fn client_as(&self, login: &str) -> Client {
        Client(Session::new(self.server.clone(), login, false))
    }

    pub fn configure(&self, change: impl FnOnce(&mut Settings)) {
        change(&mut self.server.settings.write());
    }

    /// Runs `hook` on the connection's own thread at each event. An error goes to the client.
    pub fn on(&self, hook: impl Fn(Event) -> Result<(), SqlError> + Send + Sync + 'static) {
        *self.server.hook.write() = Some(Arc::new(hook));
    }

    pub fn cut_connections(&self) {
        self.server.cut_connections();
    }

    /// The open connections stay open and never answer again.
    pub fn freeze_connections(&self) {
        self.server.sockets.lock().values().for_each(|link| link.frozen.store(true, Ordering::Relaxed));
    }

    /// As when an availability group fails over: the data stays, and the jobs and scan history don't.
    pub fn fail_over(&self) {
        self.server.state.write().databases.values_mut().for_each(|database| database.cdc.lose_jobs());
        self.cut_connections();
    }

    /// Connections with read-only intent that are made from now on reach a secondary that stays as the
    /// databases now are. Those that are open stay on one that keeps up. It needs `availability_group`.
    pub fn hold_secondary(&self) {
        let mut state = self.server.state.write();
        state.held = state.databases.clone();
    }

    /// Lets that secondary catch up.
    pub fn release_secondary(&self) {
        self.server.state.write().held.clear();
    }

    /// How many clients are connected.
    pub fn connections(&self) -> usize {
        self.server.sockets.lock().len()
    }

    /// How many sessions are waiting for a lock.
    pub fn blocked_sessions(&self) -> usize {
        self.server.locks.lock().waiting()
    }

    /// How many rows of the tables with this name the queries of clients on the network have looked at.
    pub fn rows_examined(&self, table: &str) -> u64 {
        let state = self.server.state.read();
        let tables = state.databases.values().flat_map(|database| database.tables.values());
        tables.filter(|known| known.name == table).map(|table| table.examined.load(Ordering::Relaxed)).sum()
    }

    /// How many logins have crossed the network with no TLS around them.
    pub fn unencrypted_logins(&self) -> usize {
        self.server.unencrypted_logins.load(Ordering::Relaxed)
    }

    /// A forced failover that happens to lose nothing. It still starts a new recovery fork.
    pub fn force_fail_over(&self) {
        self.server.state.write().databases.values_mut().for_each(engine::Database::fork);
        self.fail_over();
    }

    pub fn advance_clock(&self, by: Duration) {
        self.configure(|settings| {
            settings.clock_shift += jiff::SignedDuration::try_from(by).expect("a shift of under an aeon")
        });
    }
}

impl Drop for Sim {
    fn drop(&mut self) {
        self.server.stopped.store(true, Ordering::Relaxed);
        self.cut_connections();
        let _ = TcpStream::connect(("127.0.0.1", self.port)).and_then(|wake| wake.shutdown(Shutdown::Both));
    }
}

pub struct Client(Session);

impl Client {
    /// Runs a script, with `GO` lines, and returns its last result's cells as text.
    pub fn run(&mut self, script: &str) -> Result<Vec<Vec<Option<String>>>, SqlError> {
        let (mut output, mut batch) = (Collected::default(), String::new());
        for line in script.lines().chain(["GO"]) {
            let bare = line.split("--").next().unwrap_or("").trim().trim_end_matches(';');
            if bare.eq_ignore_ascii_case("go") {
                self.0.run_batch(&std::mem::take(&mut batch), Vec::new(), &mut output)?;
            } else {
                batch.extend([line, "\n"]);
            }
        }
        Ok(output.into_text())
    }
}
