//! A connection as the rest of the source sees it: the same limits and errors through either driver.

use std::sync::Once;
use std::time::Duration;

use anyhow::{Result, anyhow};
use tokio::time::timeout;

use super::contract::{Driver, Failure, Target};
use super::entra;
#[cfg(feature = "mssql-tds")]
use super::microsoft::Microsoft;
use super::route::{Route, routes};
use super::row::Row;
use super::silence::unless_silent;
use super::tiberius::{Tiberius, Tls, port_of};
use crate::source::mssql::options::Endpoint;
use crate::source::mssql::policy::{self, Policy, ServerError};
use crate::source::mssql::tsql::Statement;

enum Client {
    #[cfg(feature = "mssql-tds")]
    Microsoft(Box<Microsoft>),
    Tiberius(Box<Tiberius>),
}

pub struct Connection {
    client: Client,
    read_timeout: Duration,
    /// Set while an answer is unread. The next statement would take it for its own.
    unfinished: bool,
}

impl Connection {
    pub async fn open(server: &Endpoint) -> Result<Self> {
        let token = entra::token(&server.login, server.connect_timeout).await?;
        let connecting = Box::pin(async {
            let target = Target { server, port: port_of(server).await?, token };
            let mut failure = Failure::Network("no driver was tried".into());
            for route in routes(server)? {
                if route == Route::Tiberius(Tls::None) {
                    let Failure::Handshake(why) = &failure else { break };
                    static WARNED: Once = Once::new();
                    WARNED.call_once(|| tracing::warn!("TLS failed ({why}), so the login is not encrypted either"));
                }
                match Client::connect(route, &target).await {
                    Err(next @ (Failure::Certificate(_) | Failure::Handshake(_) | Failure::Protocol(_))) => {
                        failure = next
                    }
                    outcome => return outcome,
                }
            }
            Err(failure)
        });
        let late = |_| Err(Failure::Network(format!("no answer in {:?}", server.connect_timeout)));
        let client = timeout(server.connect_timeout, connecting).await.unwrap_or_else(late);
        let client = client.map_err(|failure| refused(server, failure))?;
        Ok(Connection { client, read_timeout: server.read_timeout, unfinished: false })
    }

    /// As the `driver` key spells it.
    pub fn driver(&self) -> &'static str {
        match self.client {
            #[cfg(feature = "mssql-tds")]
            Client::Microsoft(_) => "mssql-tds",
            Client::Tiberius(_) => "tiberius",
        }
    }

    /// Calls `each` with the result set's index and the row. Server errors come only after the last
    /// row, so trust nothing until this returns. After any error but the server's, the connection is lost.
    pub async fn each(&mut self, statement: &Statement, each: impl FnMut(usize, &Row) -> Result<()>) -> Result<()> {
        if std::mem::replace(&mut self.unfinished, true) {
            return Err(lost(Failure::Network("an earlier answer was left unread".into())));
        }
        let limit = self.read_timeout;
        let outcome = unless_silent(limit, Box::pin(self.client.run(statement, each))).await;
        self.unfinished = !matches!(outcome, Some(Ok(()) | Err(Failure::Server { .. })));
        let silent = || ServerError::raised(Policy::Retry, format!("SQL Server sent nothing for {limit:?}"));
        outcome.ok_or_else(silent)?.map_err(lost)
    }

    /// For a statement whose rows are not wanted.
    pub async fn run(&mut self, statement: &Statement) -> Result<()> {
        self.each(statement, |_, _| Ok(())).await
    }
}

impl Client {
    async fn connect(route: Route, target: &Target<'_>) -> Result<Self, Failure> {
        Ok(match route {
            #[cfg(feature = "mssql-tds")]
            Route::Microsoft => Client::Microsoft(Microsoft::connect(target, ()).await?.into()),
            Route::Tiberius(tls) => Client::Tiberius(Tiberius::connect(target, tls).await?.into()),
        })
    }

    async fn run(&mut self, statement: &Statement, each: impl FnMut(usize, &Row) -> Result<()>) -> Result<(), Failure> {
        match self {
            #[cfg(feature = "mssql-tds")]
            Client::Microsoft(driver) => driver.run(statement, each).await,
            Client::Tiberius(driver) => driver.run(statement, each).await,
        }
    }
}

/// A failure to connect.
fn refused(server: &Endpoint, failure: Failure) -> anyhow::Error {
    let address = match (server.port, &server.instance) {
        (None, Some(instance)) => format!("{}\\{instance}", server.hostname),
        (port, _) => format!("{}:{}", server.hostname, port.unwrap_or(1433)),
    };
    match failure {
        Failure::Certificate(why) => anyhow!(
            "the certificate of {address} was refused ({why}). Give its authority in `ca-file`, or accept any \
             certificate with --set source.trust-server-certificate=true"
        ),
        Failure::Handshake(why) => {
            let fix = match server.checks_certificate() {
                true => {
                    "SQL Server 2016 signs its own certificate with SHA-1: give it another, or set trust-server-certificate = true"
                }
                false => {
                    "If that persists, the server may offer no modern TLS 1.2 cipher: update it, or set encrypt = false"
                }
            };
            ServerError::raised(Policy::Retry, format!("TLS with {address} failed: {why}. {fix}"))
        }
        Failure::Network(why) | Failure::Protocol(why) => {
            let fix = "Check `hostname` and `port`, and that the server is running and accepts TCP connections";
            ServerError::raised(Policy::Retry, format!("can't reach SQL Server at {address}: {why}. {fix}"))
        }
        failure => lost(failure),
    }
}

/// A failure of a statement.
fn lost(failure: Failure) -> anyhow::Error {
    match failure {
        Failure::Server { number, severity, message } => {
            let (policy, advice) = policy::for_error(number, severity, &message);
            let message = format!("{message} (SQL Server error {number}) {advice}");
            ServerError { policy, number: Some(number), message: message.trim_end().into() }.into()
        }
        Failure::Certificate(why) | Failure::Handshake(why) | Failure::Network(why) | Failure::Protocol(why) => {
            ServerError::raised(Policy::Retry, format!("the connection to SQL Server was lost: {why}"))
        }
        Failure::Other(error) => error,
    }
}
