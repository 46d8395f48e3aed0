//! Iceberg tables through a REST catalog, exactly once.
//!
//! A catalog commits one table at a time, so a commit first goes whole into the journal, in the store,
//! and then to each table.

mod avro;
mod change;
mod config;
mod manifest;
mod metadata;
mod mirror;
mod rest;
mod schema;
mod session;
mod standing;
mod store;
mod table;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use change::Step;
use config::{Config, Mode, Wanted};
use lake::files::blame;
use lake::roll::Roll;
use lsnpipe_plugin::parquet::{Field, Line};
use lsnpipe_plugin::{
    Batch, Delivery, Failure, FailureKind, Inspect, Inspection, Notice, Pace, Result, Resume, Sink, Sweep, Table,
    TablePlan,
};
use metadata::Metadata;
use schema::Schema;
use session::{Session, read_journal};
use standing::{Standing, judge, require_claims};
use store::Store;
use table::OpenTable;

struct Iceberg {
    config: Config,
    roll: Roll,
    session: Option<Session>,
    /// The folders of the tables that an inspection has called missing.
    reported: BTreeSet<String>,
}

fn not_open() -> Failure {
    Failure::fatal("the sink is not open")
}

impl Iceberg {
    fn session(&mut self) -> Result<&mut Session> {
        self.session.as_mut().ok_or_else(not_open)
    }

    /// Makes the table fit these rows, and gives `write` their fields.
    fn with_table<T>(
        &mut self,
        table: &Table,
        write: impl FnOnce(&mut OpenTable, &[Field], &Store, &mut Roll) -> Result<T>,
    ) -> Result<T> {
        let written = || {
            let session = self.session.as_mut().ok_or_else(not_open)?;
            let wanted = self.config.wanted(&session.journal.sink, table)?;
            session.admit(&wanted, &mut self.reported)?;
            let open = session.tables.get_mut(&wanted.name.folder()).ok_or_else(not_open)?;
            let fields = open.fit(wanted.fields, &wanted.key)?;
            write(open, &fields, &session.store, &mut self.roll)
        };
        written().map_err(|failure| self.config.name(table).blame(failure))
    }

    fn log(&mut self, batch: &Batch, table: &Table, lines: &[Line]) -> Result<()> {
        self.with_table(table, |open, fields, _, roll| open.log(batch, fields, lines, roll))
    }

    fn mirror(&mut self, batch: &Batch, table: &Table) -> Result<()> {
        self.with_table(table, |open, fields, store, roll| match batch.notice() {
            None => open.mirror(store, batch, fields, roll),
            Some(Notice::Truncate) => open.step(store, Step::Truncate),
            Some(_) => Ok(()),
        })
    }
}

impl Sink for Iceberg {
    type Config = Config;

    fn new(config: Config) -> Result<Self> {
        config.check()?;
        let roll = Roll::new(config.roll_size.map(|size| size.0), config.roll_time);
        Ok(Iceberg { config, roll, session: None, reported: BTreeSet::new() })
    }

    fn open(&mut self, name: &str) -> Result<Resume> {
        Ok(self.session.insert(Session::open(name)?).journal.resume())
    }

    fn write(&mut self, delivery: &Delivery) -> Result<()> {
        let (batches, order) = (delivery.batches(), delivery.order());
        let tables: Vec<_> = batches.iter().map(|batch| batch.table()).collect();
        let lines = match self.config.mode {
            Mode::Changelog => Some(self.session()?.journal.changelog.lines(&batches, &tables, &order)),
            Mode::Mirror => None,
        };
        for (at, (batch, table)) in batches.iter().zip(&tables).enumerate() {
            match (batch.notice(), &lines) {
                (Some(Notice::SnapshotBegin), _) => {}
                (Some(Notice::SnapshotEnd), _) => self.roll.hurry(),
                (_, Some(lines)) => self.log(batch, table, &lines[at]).map_err(|failure| blame(failure, at, &order))?,
                (_, None) => self.mirror(batch, table).map_err(|failure| blame(failure, at, &order))?,
            }
        }
        if self.roll.overflows() {
            let Session { store, tables, .. } = self.session()?;
            tables.values_mut().try_for_each(|open| open.upload(store).map_err(|failure| open.name.blame(failure)))?;
        }
        Ok(())
    }

    fn commit(&mut self, receipt: &str) -> Result<()> {
        let began = Instant::now();
        self.session()?.commit(receipt).map(|()| self.roll.restart(began.elapsed()))
    }
}

fn statements(Wanted { name, fields, key, .. }: &Wanted, table: Option<&Metadata>) -> Result<Vec<String>> {
    let Some(table) = table else {
        return Ok(vec![format!("CREATE TABLE {name} ({})", Schema::new(fields, key).describe())]);
    };
    let fit = table.schema()?.fit(table.last_column_id, fields.clone(), key)?;
    Ok(fit.changes.iter().map(|change| format!("ALTER TABLE {name} {change}")).collect())
}

impl Inspect for Iceberg {
    fn inspect(&mut self, name: &str, tables: &[Batch]) -> Result<Inspection> {
        let (store, mut claimed, mut plans) = (Store::new()?, BTreeMap::new(), Vec::new());
        let journal = match &self.session {
            Some(session) => &session.journal,
            None => &rest::reach().and_then(|()| read_journal(name))?,
        };
        for table in tables.iter().map(|batch| batch.table()) {
            let (target, mut plan) = (self.config.name(&table), TablePlan::unknown());
            let found = target.load().map_err(|failure| target.blame(failure))?;
            let planned = self.config.wanted(name, &table).and_then(|wanted| {
                let first = claimed.entry(target.folder()).or_insert_with(|| wanted.claims.clone());
                require_claims(&wanted, |property| first[property].as_str())?;
                let is_behind = judge(journal, &store, &wanted, found.as_ref())? == Standing::Behind;
                self.reported.extend(is_behind.then(|| target.folder()));
                plan.exists = Some(found.is_some() && !is_behind);
                statements(&wanted, found.as_ref())
            });
            match planned.map_err(|failure| target.blame(failure)) {
                Ok(statements) => plan.statements = statements,
                Err(failure) if failure.kind == FailureKind::Transient => return Err(failure),
                Err(failure) => plan.problem = Some(failure.message),
            }
            plans.push(plan);
        }
        Ok(Inspection { tracked: true, receipt: journal.receipt.clone(), tables: plans })
    }
}

impl Sweep for Iceberg {
    fn begin(&mut self, tables: &[Batch]) -> Result<()> {
        let table = tables[0].table();
        if self.config.mode == Mode::Mirror {
            return self.with_table(&table, |open, _, store, _| open.step(store, Step::BeginResync));
        }
        let line = self.session()?.journal.changelog.begin_resync(lake::label(&table.name), tables);
        self.log(&tables[0], &table, line.as_slice())
    }

    fn finish(&mut self, tables: &[Batch], delete: bool) -> Result<Option<String>> {
        let table = tables[0].table();
        let kept = match self.config.mode {
            Mode::Mirror => self.with_table(&table, |open, _, store, _| match open.is_resyncing {
                true => open.step(store, Step::FinishResync { replace: delete }).map(|()| None),
                false => Ok(Some(format!("its branch {} was removed", metadata::RESYNC))),
            })?,
            Mode::Changelog => {
                match self.session()?.journal.changelog.finish_resync(&lake::label(&table.name), tables, delete) {
                    Ok(line) => self.log(&tables[0], &table, line.as_slice()).map(|()| None)?,
                    Err(kept) => Some(kept),
                }
            }
        };
        self.roll.hurry();
        Ok(kept)
    }
}

impl Pace for Iceberg {
    fn due(&mut self) -> Result<bool> {
        Ok(self.roll.is_due())
    }
}

lsnpipe_plugin::export!(sink: Iceberg, Inspect, Sweep, Pace);
