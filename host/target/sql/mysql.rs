//! MySQL and MariaDB.

use std::sync::Arc;

use mysql_async::consts::ColumnType;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, DriverError, Error, OptsBuilder, SslOpts, Value};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;

use super::address::{Remote, Tls};
use super::{Failure, Outcome, STATEMENT_BYTES, TextRow, literal};
use crate::event::{self, Batch};

const BINARY_CHARSET: u16 = 63;
const TOO_MANY_PREPARED: u16 = 1461;
const MOST_DEFERRED: usize = 4;
/// Deferred statements that follow each other share a round trip, up to this much.
const SHARED_BYTES: usize = 64 << 10;

pub struct MySql {
    connection: Arc<Mutex<Conn>>,
    largest_statement: usize,
    has_bulk: bool,
    deferred: Option<Deferred>,
}

/// A task that runs statements while the sink makes the next. It ends at the first that fails.
struct Deferred {
    queue: mpsc::Sender<Work>,
    task: JoinSet<Outcome<()>>,
    gathered: String,
}

enum Work {
    Plain(String),
    Bulk(Arc<str>, Vec<Vec<Value>>),
}

impl Work {
    async fn run(self, connection: &mut Conn) -> Outcome<()> {
        match self {
            Work::Plain(statement) => connection.query_drop(statement).await,
            Work::Bulk(statement, rows) => connection.exec_batch(&*statement, rows).await,
        }
        .map_err(failure)
    }
}

impl MySql {
    pub async fn open(remote: &Remote) -> Outcome<Self> {
        let unchecked = remote.tls != Tls::Verified;
        let tls = SslOpts::default()
            .with_danger_accept_invalid_certs(unchecked)
            .with_danger_skip_domain_validation(unchecked)
            .with_root_certs(remote.ca_file.iter().map(|path| path.clone().into()).collect());
        let options = OptsBuilder::default()
            .ip_or_hostname(&remote.host)
            .tcp_port(remote.port)
            .user(Some(&remote.user))
            .pass(Some(&remote.password))
            .db_name(Some(&remote.database))
            .prefer_socket(false)
            .client_found_rows(true)
            .init(vec!["SET NAMES utf8mb4"]);
        let mut connection = match Conn::new(options.clone().ssl_opts((remote.tls != Tls::Off).then_some(tls))).await {
            Err(Error::Driver(DriverError::NoClientSslFlagFromServer)) if remote.tls == Tls::Preferred => {
                Conn::new(options).await
            }
            opened => opened,
        }
        .map_err(failure)?;
        let largest_statement =
            connection.query_first("SELECT @@max_allowed_packet").await.map_err(failure)?.unwrap_or(usize::MAX);
        let has_bulk = has_sound_bulk(connection.server_version());
        Ok(MySql { connection: Arc::new(Mutex::new(connection)), largest_statement, has_bulk, deferred: None })
    }

    pub fn defers(&self) -> bool {
        self.deferred.is_some()
    }

    pub fn begin_deferring(&mut self) {
        self.deferred.get_or_insert_with(|| {
            let ((queue, mut waiting), mut task) = (mpsc::channel::<Work>(MOST_DEFERRED), JoinSet::new());
            let connection = self.connection.clone();
            task.spawn(async move {
                let mut connection = connection.lock().await;
                while let Some(work) = waiting.recv().await {
                    work.run(&mut connection).await?;
                }
                Ok(())
            });
            Deferred { queue, task, gathered: String::new() }
        });
    }

    async fn end_deferring(&mut self) -> Outcome<()> {
        let Some(Deferred { queue, mut task, gathered }) = self.deferred.take() else { return Ok(()) };
        if !gathered.is_empty() {
            // A task that has ended has a failure to tell.
            let _ = queue.send(Work::Plain(gathered)).await;
        }
        drop(queue);
        task.join_next().await.and_then(Result::ok).unwrap_or_else(|| Err(Failure::transient("MySQL: interrupted")))
    }

    pub async fn defer(&mut self, statement: String) -> Outcome<()> {
        self.require_room(&statement)?;
        let most = SHARED_BYTES.min(self.largest_statement / 2);
        if self.deferred.as_ref().is_some_and(|deferred| deferred.gathered.len() + statement.len() > most) {
            self.submit_gathered().await?;
        }
        let Some(Deferred { gathered, .. }) = self.deferred.as_mut().filter(|_| statement.len() <= most) else {
            return self.submit(Work::Plain(statement)).await;
        };
        // The line break ends a comment.
        gathered.push_str(if gathered.is_empty() { "" } else { "\n;" });
        gathered.push_str(statement.trim_end().trim_end_matches(';'));
        Ok(())
    }

    async fn submit_gathered(&mut self) -> Outcome<()> {
        match self.deferred.as_mut().map(|deferred| std::mem::take(&mut deferred.gathered)) {
            Some(gathered) if !gathered.is_empty() => self.submit(Work::Plain(gathered)).await,
            _ => Ok(()),
        }
    }

    async fn submit(&mut self, work: Work) -> Outcome<()> {
        match &self.deferred {
            None => work.run(&mut *self.connection.lock().await).await,
            Some(deferred) if deferred.queue.send(work).await.is_ok() => Ok(()),
            Some(_) => self.end_deferring().await,
        }
    }

    /// The server would hang up, and the sink would try for ever.
    fn require_room(&self, statement: &str) -> Outcome<()> {
        if statement.len() + 16 > self.largest_statement {
            let most = self.largest_statement;
            return Err(Failure::rejected(format!(
                "the row needs {} bytes, and max_allowed_packet is {most}. Raise it",
                statement.len()
            )));
        }
        Ok(())
    }

    pub async fn run(
        &mut self,
        statement: &str,
        each: &mut (dyn FnMut(TextRow) -> Outcome<()> + Send),
    ) -> Outcome<u64> {
        self.end_deferring().await?;
        self.require_room(statement)?;
        let mut connection = self.connection.lock().await;
        let mut result = connection.query_iter(statement).await.map_err(failure)?;
        while let Some(row) = result.next().await.map_err(failure)? {
            let columns = row.columns();
            let text = |(value, column): (Value, &mysql_async::Column)| {
                let Value::Bytes(bytes) = value else { return None };
                let stringy =
                    column.column_type().is_character_type() || column.column_type() == ColumnType::MYSQL_TYPE_BIT;
                Some(if stringy && column.character_set() == BINARY_CHARSET {
                    hex::encode(bytes)
                } else {
                    String::from_utf8_lossy(&bytes).into()
                })
            };
            each(row.unwrap().into_iter().zip(&*columns).map(text).collect())?;
        }
        let matched = result.affected_rows();
        result.drop_result().await.map_err(failure).map(|()| matched)
    }

    /// None where the rows are to go as text.
    pub async fn prepare_bulk(&mut self, pieces: &[String; 2], columns: usize) -> Outcome<Option<Arc<str>>> {
        let statement: Arc<str> = pieces.join(&format!("({})", vec!["?"; columns].join(","))).into();
        if !self.has_bulk || self.defers() {
            return Ok(self.has_bulk.then_some(statement));
        }
        match self.connection.lock().await.prep(&*statement).await {
            Err(Error::Server(refusal)) if refusal.code == TOO_MANY_PREPARED => Ok(None),
            prepared => prepared.map(|_| Some(statement)).map_err(failure),
        }
    }

    pub async fn run_bulk(
        &mut self,
        statement: Arc<str>,
        batch: &Batch,
        columns: &[usize],
        rows: &[u32],
    ) -> Outcome<()> {
        self.submit_gathered().await?;
        // Each call must fit one packet: the driver sends types with the first, where a column may be all NULL.
        let most = STATEMENT_BYTES.min(self.largest_statement / 2);
        let (mut waiting, mut bytes) = (Vec::new(), 0);
        for &row in rows {
            let bind = |&at: &usize| {
                bound(batch.value(row as usize, at))
                    .map_err(|why| Failure::rejected(format!("column {}: {why}", batch.table.columns[at].name)))
            };
            let mut values = Vec::with_capacity(columns.len());
            for at in columns {
                values.push(bind(at)?);
            }
            let size: usize = values.iter().map(|value| value.bin_len() as usize + 1).sum();
            if bytes + size > most && !waiting.is_empty() {
                self.submit(Work::Bulk(statement.clone(), std::mem::take(&mut waiting))).await?;
                bytes = 0;
            }
            waiting.push(values);
            bytes += size;
        }
        self.submit(Work::Bulk(statement, waiting)).await
    }
}

/// Earlier MariaDB lets a trigger's statements consume a bulk's rows (MDEV-24411, MDEV-34958).
/// MySQL, whose numbers are below or far above these, has no bulk protocol.
fn has_sound_bulk(version: (u16, u16, u16)) -> bool {
    matches!(version, (10, 11, 11..) | (11, 4, 5..) | (11, 8.., _) | (12..20, _, _))
}

fn bound(value: event::Value) -> Result<Value, &'static str> {
    Ok(match value {
        event::Value::Unavailable => return Err("its value was not logged"),
        event::Value::Null => Value::NULL,
        event::Value::Boolean(bit) => Value::Int(bit.into()),
        event::Value::Int(number) => Value::Int(number),
        event::Value::Float(number) => Value::Double(number),
        event::Value::Bytes(bytes) => bytes.into(),
        event::Value::Text(text) => text.into(),
        _ => literal::plain(value).into(),
    })
}

fn failure(error: Error) -> Failure {
    let message = format!(
        "MySQL: {}",
        if let Error::Server(server) = &error { server.message.clone() } else { error.to_string() }
    );
    match &error {
        Error::Server(server) => match (server.code, server.state.get(..2).unwrap_or("")) {
            (1118 | 1153 | 1265 | 1364 | 1366 | 3819, _) | (_, "22" | "23") => Failure::rejected(message),
            // Met only while deferring, and the rows can go as text once that has ended.
            (TOO_MANY_PREPARED, _) => Failure::rejected(message),
            // Text that a column's character set has no place for.
            (1267 | 1270 | 1271 | 1300 | 1977 | 3854 | 3988, _) => Failure::rejected(message),
            // A full disk, shutdown, lock timeouts, read-only mode during a failover, and a killed connection.
            (1021 | 1114 | 1205 | 1290 | 1317 | 1412 | 1836 | 1927, _) | (_, "08" | "40" | "70") => {
                Failure::transient(message)
            }
            _ => Failure::fatal(message),
        },
        // Its own message would show the row.
        Error::Driver(DriverError::BulkExecute(_)) => {
            Failure::rejected("MySQL: a row is too large. Raise max_allowed_packet")
        }
        Error::Driver(DriverError::PacketTooLarge) => Failure::rejected(message + ". Raise max_allowed_packet"),
        Error::Driver(DriverError::NoClientSslFlagFromServer) => Failure::fatal(message),
        _ if message.contains("certificate") => Failure::fatal(message + ". Give its authority in sslrootcert"),
        _ => Failure::transient(message),
    }
}
