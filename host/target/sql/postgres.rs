//! PostgreSQL.

use std::pin::Pin;
use std::sync::OnceLock;

use bytes::Bytes;
use futures_util::{SinkExt, TryStreamExt};
use native_tls::{Certificate, TlsConnector};
use postgres_native_tls::MakeTlsConnector;
use tokio::task::JoinHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::{Client, Config, CopyInSink, Error, SimpleQueryMessage};

use super::address::{Remote, Tls};
use super::{Failure, Outcome, TextRow, literal};
use crate::event::Batch;

/// Small, so that the server stores one piece while the next is being written.
const COPY_BYTES: usize = 64 << 10;

pub struct Postgres {
    client: Client,
    driver: JoinHandle<Result<(), Error>>,
    /// The COPY that is open, and its statement.
    stream: Option<(Pin<Box<CopyInSink<Bytes>>>, String)>,
}

impl Postgres {
    pub async fn open(remote: &Remote) -> Outcome<Self> {
        let mut config = Config::new();
        config
            .host(&remote.host)
            .port(remote.port)
            .user(&remote.user)
            .password(&remote.password)
            .dbname(&remote.database);
        config.application_name("lsnpipe").ssl_mode(match remote.tls {
            Tls::Off => SslMode::Disable,
            Tls::Preferred => SslMode::Prefer,
            Tls::Required | Tls::Verified => SslMode::Require,
        });
        let (client, connection) = config.connect(MakeTlsConnector::new(tls(remote)?)).await.map_err(failure)?;
        Ok(Postgres { client, driver: tokio::spawn(connection), stream: None })
    }

    pub async fn run(
        &mut self,
        statement: &str,
        each: &mut (dyn FnMut(TextRow) -> Outcome<()> + Send),
    ) -> Outcome<u64> {
        self.end_stream().await?;
        let mut messages = std::pin::pin!(self.client.simple_query_raw(statement).await.map_err(failure)?);
        let mut matched = 0;
        while let Some(message) = messages.try_next().await.map_err(failure)? {
            match message {
                SimpleQueryMessage::Row(row) => {
                    each((0..row.len()).map(|at| row.get(at).map(str::to_owned)).collect())?
                }
                SimpleQueryMessage::CommandComplete(count) => matched = count,
                _ => {}
            }
        }
        Ok(matched)
    }

    /// A failure drops the COPY, which has the server undo it all.
    pub async fn stream(&mut self, statement: &str, batch: &Batch, columns: &[usize], rows: &[u32]) -> Outcome<()> {
        let (mut input, statement) = match self.stream.take_if(|(_, open)| open == statement) {
            Some(open) => open,
            None => {
                self.end_stream().await?;
                (Box::pin(self.client.copy_in(statement).await.map_err(failure)?), statement.into())
            }
        };
        let mut text = String::new();
        for (index, &row) in rows.iter().enumerate() {
            for &at in columns {
                literal::write_copied(&mut text, batch.value(row as usize, at))
                    .map_err(|why| Failure::rejected(format!("column {}: {why}", batch.table.columns[at].name)))?;
                text.push('\t');
            }
            text.pop();
            text.push('\n');
            if text.len() > COPY_BYTES || index + 1 == rows.len() {
                input.send(Bytes::copy_from_slice(text.as_bytes())).await.map_err(failure)?;
                text.clear();
                tokio::task::yield_now().await;
            }
        }
        self.stream = Some((input, statement));
        Ok(())
    }

    /// Returns how many rows the open COPY stored.
    pub async fn end_stream(&mut self) -> Outcome<u64> {
        let Some((mut input, _)) = self.stream.take() else { return Ok(0) };
        input.as_mut().finish().await.map_err(failure)
    }
}

impl Drop for Postgres {
    /// A statement that timed out would otherwise keep the connection, and its locks.
    fn drop(&mut self) {
        self.driver.abort();
    }
}

fn failure(error: Error) -> Failure {
    let Some(server) = error.as_db_error() else {
        let message = format!("PostgreSQL: {:#}", anyhow::Error::new(error));
        return if message.contains("certificate") {
            Failure::fatal(message + ". Give its authority in sslrootcert")
        } else {
            Failure::transient(message)
        };
    };
    let message = format!("PostgreSQL: {}", server.message());
    match (server.code().code(), &server.code().code()[..2]) {
        (_, "21" | "22" | "23" | "54") => Failure::rejected(message),
        // Read-only after a failover; then connections, deadlocks, resources, locks and shutdown.
        ("25006", _) | (_, "08" | "40" | "53" | "55" | "57" | "58") => Failure::transient(message),
        _ => Failure::fatal(message),
    }
}

/// Making one parses every authority of the system's, which takes longer than connecting, and a megabyte.
fn tls(remote: &Remote) -> Outcome<TlsConnector> {
    static UNCHECKED: OnceLock<TlsConnector> = OnceLock::new();
    match UNCHECKED.get() {
        _ if remote.tls == Tls::Verified => new_tls(remote),
        Some(made) => Ok(made.clone()),
        None => new_tls(remote).map(|made| UNCHECKED.get_or_init(|| made).clone()),
    }
}

fn new_tls(remote: &Remote) -> Outcome<TlsConnector> {
    let mut builder = TlsConnector::builder();
    // As libpq does under `prefer` and `require`: encryption without identity.
    builder.danger_accept_invalid_certs(remote.tls != Tls::Verified);
    if let Some(path) = remote.ca_file.as_ref().filter(|_| remote.tls == Tls::Verified) {
        let read = || anyhow::Ok(Certificate::stack_from_pem(&std::fs::read(path)?)?);
        let roots = read().map_err(|error| Failure::fatal(format!("can't read {}: {error}", path.display())))?;
        builder.disable_built_in_roots(true);
        roots.into_iter().for_each(|root| _ = builder.add_root_certificate(root));
    }
    builder.build().map_err(|error| Failure::fatal(error.to_string()))
}
