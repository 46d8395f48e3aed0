//! Lets a transaction pass through states that a unique index of the user's would refuse.
//!
//! `SET place = place + 1` gives a row the value that the next one still has. The row in the way is
//! moved to a temporary table, and comes back with its own change or at the commit. If it then can't,
//! the conflict was real: the events that caused it are remembered, and rejected when they come again.

use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;

use lsnpipe_plugin::{Failure, FailureKind, Result, Value};

use crate::catalog::own_table;
use crate::config::Mode;
use crate::database::{Database, Dialect, digest, joined, list};
use crate::ddl::{Definition, Field, Keys};
use crate::fit::puts;
use crate::input::{Change, Input};
use crate::target::Target;

const CAUSE: &str = "lsnpipe_cause";

#[derive(Default)]
pub struct Parking {
    /// By the table that the rows came from.
    lots: HashMap<String, Lot>,
    /// The events that may move no row. None where they could not be remembered, so none may.
    pub refused: Option<BTreeSet<String>>,
    /// The id of the delivery in hand, and each place's number.
    pub delivery: (String, Vec<u32>),
}

struct Lot {
    name: String,
    /// Quoted.
    columns: Vec<String>,
    rows: u64,
}

impl Parking {
    pub fn holds_rows_of(&self, target: &Target) -> bool {
        self.lot(target).is_some()
    }

    fn lot(&self, target: &Target) -> Option<&Lot> {
        self.lots.get(target.name()).filter(|lot| lot.rows > 0)
    }

    /// Runs `write`, and where a unique index refuses it, again with the rows in its way moved.
    pub fn making_room(&mut self, change: &Change, write: impl Fn(&Self) -> Result<()>) -> Result<()> {
        let Input { database, target, .. } = change.input;
        let event = format!("{}-{:08x}", self.delivery.0, self.delivery.1[change.place]);
        let claims = match self.refused.as_ref().is_some_and(|refused| !refused.contains(&event)) {
            true if !target.other_key => claims(change)?,
            _ => Vec::new(),
        };
        if claims.is_empty() {
            return write(self).and_then(|()| self.recount(change));
        }
        let Err(failure) = database.attempt(|| write(self))? else { return self.recount(change) };
        let key = change.by_key()?;
        let in_the_way = format!("{} AND {key} IS NOT TRUE", joined(claims.clone(), "OR"));
        if database.attempt(|| database.any(target.name(), &in_the_way))? != Ok(true) {
            return Err(failure);
        }
        if !self.lots.contains_key(target.name()) {
            // A user who may create no temporary table is told of the conflict.
            let refused = |other: Failure| if other.kind == FailureKind::Transient { other } else { failure };
            self.lots.insert(target.name().into(), Lot::create(database, target).map_err(refused)?);
        }
        let (lot, table) = (&self.lots[target.name()], target.name());
        // A moved row that only takes back the values it had is not to blame. The event that moved it is.
        let moved_by =
            database.scalar(&format!("SELECT {CAUSE} FROM {} WHERE {key} AND {}", lot.name, joined(claims, "AND")))?;
        let (columns, event) = (list(&lot.columns), database.text(&moved_by.unwrap_or(event))?);
        database.execute(&format!(
            "INSERT INTO {} ({columns}, {CAUSE}) SELECT {columns}, {event} FROM {table} WHERE {in_the_way}",
            lot.name
        ))?;
        database.execute(&format!("DELETE FROM {table} WHERE {in_the_way}"))?;
        self.lots.entry(table.into()).and_modify(|lot| lot.rows += 1);
        write(self).and_then(|()| self.recount(change))
    }

    fn recount(&mut self, change: &Change) -> Result<()> {
        let Input { database, target, .. } = change.input;
        if let Some(lot) = self.lots.get_mut(target.name()).filter(|lot| lot.rows > 0) {
            lot.rows = database.any(&lot.name, "1 = 1")?.into();
        }
        Ok(())
    }

    /// Brings this change's row back with its new values, if it was moved.
    pub fn restore(&self, change: &Change) -> Result<bool> {
        let Input { database, target, .. } = change.input;
        let Some(lot) = self.lot(target) else { return Ok(false) };
        let value = |name: &String| match target.columns.iter().position(|column| column.name == *name) {
            Some(at) if puts(change.kind()) && change.value(at) != Value::Unavailable => change.literal(at),
            _ => Ok(name.clone()),
        };
        let (values, key) = (list(lot.columns.iter().map(value).collect::<Result<Vec<_>>>()?), change.by_key()?);
        let head = target.insert_into(database, &list(&lot.columns));
        Ok(database.execute(&format!("{head} SELECT {values} FROM {} WHERE {key}", lot.name))? > 0
            && database.execute(&format!("DELETE FROM {} WHERE {key}", lot.name))? > 0)
    }

    /// Applies a delete to a row that was moved.
    pub fn remove(&self, change: &Change, key: &str) -> Result<()> {
        let Input { database, target, .. } = change.input;
        match (self.lot(target), target.mode) {
            (None, _) => Ok(()),
            (Some(lot), Mode::Mirror) => database.execute(&format!("DELETE FROM {} WHERE {key}", lot.name)).map(drop),
            _ => self.restore(change).map(drop),
        }
    }

    /// Puts every row back before a commit. Returns the events that left some with no room.
    /// `stale` gives, for a table under resync, the condition on rows that it would delete anyway.
    pub fn settle(
        &mut self,
        database: &Database,
        target_of: impl Fn(&str) -> Option<Rc<Target>>,
        stale: impl Fn(&Target, &str) -> Result<Option<String>>,
    ) -> Result<BTreeSet<String>> {
        let mut causes = BTreeSet::new();
        for (table, lot) in self.lots.drain() {
            let (name, columns) = (&lot.name, list(&lot.columns));
            let Some(target) = target_of(&table) else {
                return Err(crate::database::again("a table changed while some of its rows were moved"));
            };
            let head = target.insert_into(database, &columns);
            let put_back = |rows: &str| database.execute(&format!("{head} SELECT {columns} FROM {name} WHERE {rows}"));
            if database.attempt(|| put_back("1 = 1"))?.is_err() {
                if let Some(stale) = stale(&target, name)? {
                    database.execute(&format!("DELETE FROM {name} WHERE {stale}"))?;
                }
                for cause in database.rows(&format!("SELECT DISTINCT {CAUSE} FROM {name}"))?.concat() {
                    if database.attempt(|| put_back(&format!("{CAUSE} = {}", database.text(&cause)?)))?.is_err() {
                        causes.insert(cause);
                    }
                }
            }
            let temporary = if database.dialect == Dialect::MySql { "TEMPORARY " } else { "" };
            database.execute(&format!("DROP {temporary}TABLE {name}"))?;
        }
        Ok(causes)
    }
}

/// For each unique index, the rows that it would take for this one.
fn claims(change: &Change) -> Result<Vec<String>> {
    let Input { database, target, .. } = change.input;
    let position = |name: &String| target.columns.iter().position(|column| column.field.name == *name);
    let mut conflicts = Vec::new();
    for index in target.table.indexes.iter().filter(|index| index.unique) {
        let Some(columns) = index.columns.iter().map(position).collect::<Option<Vec<_>>>() else { continue };
        let is_the_key = target.key.iter().all(|at| columns.contains(at) && !target.columns[*at].loose);
        if !is_the_key && columns.iter().all(|&at| change.value(at).is_present()) {
            let alike = columns.iter().map(|&at| target.columns[at].resembles(database, change.value(at)));
            conflicts.push(joined(alike.collect::<Result<Vec<_>>>()?, "AND"));
        }
    }
    Ok(conflicts)
}

impl Lot {
    /// Creating a temporary table doesn't commit, even in MySQL.
    fn create(database: &Database, target: &Target) -> Result<Self> {
        let location = own_table(&format!("lsnpipe_moved_{:016x}", digest(target.name())));
        let mut fields: Vec<Field> =
            target.table.columns.iter().filter(|column| !column.generated).map(Field::from).collect();
        let columns = fields.iter().map(|field| database.quote(&field.name)).collect();
        fields.push(Field { name: CAUSE.into(), declared: "text".into(), collation: None });
        let definition = Definition { fields, keys: Keys { lookup: target.key_names(), ..Keys::default() } };
        for statement in definition.within_limits(database.dialect).create(database, &location, true) {
            database.execute(&statement)?;
        }
        Ok(Lot { name: database.qualify(&location), columns, rows: 0 })
    }
}
