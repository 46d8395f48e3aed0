//! Keeps copies of tables in MySQL, MariaDB, PostgreSQL or SQLite.
//!
//! Each commit is one target transaction that also moves the receipt.

mod apply;
mod capacity;
mod catalog;
mod changelog;
mod clock;
mod config;
mod database;
mod ddl;
mod fit;
mod history;
mod innodb;
mod input;
mod inspect;
mod layout;
mod mapping;
mod mirror;
mod parking;
mod plan;
mod registry;
mod retire;
mod scope;
mod session;
mod sharing;
mod staging;
mod stream;
mod sweep;
mod tables;
mod target;
mod work;

use std::collections::HashSet;

use config::Config;
use database::Database;
use lsnpipe_plugin::{Batch, Delivery, Failure, Inspect, Inspection, Result, Resume, Sink, Sweep};
use session::Session;

struct Sql {
    config: Config,
    /// The tables that the last inspection found.
    inspected: HashSet<String>,
    /// Those whose loss has been answered since the last commit: by an inspection that called them missing, or a resync.
    lost: HashSet<String>,
    session: Option<Session>,
}

impl Sql {
    fn session(&mut self) -> Result<&mut Session> {
        self.session.as_mut().ok_or_else(|| Failure::fatal("the sink is not open"))
    }
}

impl Sink for Sql {
    type Config = Config;

    fn new(config: Config) -> Result<Self> {
        let schema = config.locate("d", "s", "t", true).schema;
        if schema.is_some_and(|schema| schema.is_empty() || schema.contains(['{', '}'])) {
            return Err(Failure::fatal("`schema` takes a name, which may contain {database} and {schema}"));
        }
        Ok(Sql { config, inspected: HashSet::new(), lost: HashSet::new(), session: None })
    }

    fn open(&mut self, name: &str) -> Result<Resume> {
        self.session = None;
        let session = self.session.insert(Session::open(&self.config, name, std::mem::take(&mut self.inspected))?);
        sweep::tidy(session)?;
        let receipt = &session.registry.receipt;
        Ok(if receipt.is_empty() { Resume::Fresh } else { Resume::After(receipt.clone()) })
    }

    fn write(&mut self, delivery: &Delivery) -> Result<()> {
        self.session()?.step(|session| session.write(delivery))
    }

    fn commit(&mut self, receipt: &str) -> Result<()> {
        let lost = std::mem::take(&mut self.lost);
        let session = self.session()?;
        session.step(|session| session.commit(receipt, &lost))?;
        sweep::tidy(session)
    }
}

impl Inspect for Sql {
    fn inspect(&mut self, name: &str, tables: &[Batch]) -> Result<Inspection> {
        // Logging in costs a server more than the questions do.
        let database = match &self.session {
            Some(session) if session.database.sees_as_others_do() => &session.database,
            _ => &Database::connect()?,
        };
        let (inspection, seen) = inspect::inspect(database, &self.config, name, tables, &mut self.lost)?;
        self.inspected = seen;
        Ok(inspection)
    }
}

impl Sweep for Sql {
    fn begin(&mut self, tables: &[Batch]) -> Result<()> {
        let location = sweep::begin(self.session()?, tables)?;
        // It is read again from here, so the host need not hear of an earlier loss.
        self.lost.insert(sharing::id_of(&location));
        Ok(())
    }

    fn finish(&mut self, tables: &[Batch], delete: bool) -> Result<Option<String>> {
        sweep::finish(self.session()?, tables, delete)
    }
}

lsnpipe_plugin::export!(sink: Sql, Inspect, Sweep);
