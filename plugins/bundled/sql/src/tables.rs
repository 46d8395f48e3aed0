//! The tables that an open sink writes: found, created or extended, and watched for changes by others.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use lsnpipe_plugin::{Batch, DataType, Failure, FailureKind, Level, Result, Table, TableName, log};

use crate::capacity::Capacity;
use crate::catalog::{self, Existing, describe};
use crate::config::{Config, Location, Mode};
use crate::database::{Database, Dialect, again};
use crate::layout::{self, Layout};
use crate::registry::{Marks, Registry, Source, Sweep};
use crate::target::Target;
use crate::{fit, mapping, plan, sharing, work};

/// Where one source table's rows go.
pub struct Route {
    pub layout: Layout,
    /// The target table and the source table, as the registry knows them.
    pub id: String,
    pub source: String,
    pub table: Rc<Target>,
    /// During a resync that loads one, what takes the rows in the table's place.
    pub shadow: Option<Rc<Target>>,
    fingerprint: String,
}

/// Which output table each target table is taken by.
#[derive(Default)]
pub struct Claims(HashMap<String, TableName>);

pub struct Tables {
    /// By table id and source table.
    routes: HashMap<(u64, String), Rc<Route>>,
    claims: Claims,
    /// The tables known to have been there, which are not to be created again unannounced.
    seen: HashSet<String>,
    /// The routes whose table has been looked at in this transaction.
    checked: HashSet<(u64, String)>,
}

impl Claims {
    pub fn claim(&mut self, dialect: Dialect, config: &Config, table: &Table) -> Result<()> {
        let (location, name) = (layout::locate(dialect, config, table), &table.name);
        let owner = self.0.entry(location.to_string().to_lowercase()).or_insert_with(|| name.clone());
        if (&owner.schema, &owner.name) == (&name.schema, &name.name) {
            return Ok(());
        }
        let or_schemas = if owner.schema == name.schema { "" } else { ", or set the sink's schema = \"{schema}\"" };
        Err(Failure::fatal(format!(
            "{}.{} and {}.{} would both be written to the table {location}. Rename one with the route plugin{or_schemas}",
            owner.schema, owner.name, name.schema, name.name
        )))
    }
}

impl Route {
    /// Its marks in this batch, by the target's names.
    pub fn marks(&self) -> Marks {
        let named = |(name, value): (&str, &str)| Some((self.table.table.column(name)?.name.clone(), value.into()));
        self.layout.marks().filter_map(named).collect()
    }
}

fn key_of(batch: &Batch) -> (u64, String) {
    let TableName { database, schema, name } = batch.source_table();
    (batch.table_id(), format!("{database}.{schema}.{name}"))
}

pub fn vanished(location: &Location) -> Failure {
    Failure::transient(format!("the table {location} has vanished from the target"))
}

impl Tables {
    pub fn new(seen: HashSet<String>) -> Self {
        Tables { routes: HashMap::new(), claims: Claims::default(), seen, checked: HashSet::new() }
    }

    /// For when the tables are announced anew: one may have left, and another taken its name.
    pub fn forget_all(&mut self) {
        (self.routes, self.claims, self.checked) = Default::default();
    }

    pub fn forget(&mut self, id: &str) {
        self.routes.retain(|_, route| route.id != id);
    }

    pub fn end_transaction(&mut self) {
        self.checked.clear();
    }

    pub fn all(&self) -> impl Iterator<Item = &Rc<Route>> {
        self.routes.values()
    }

    /// Prepares each batch's table, and opens no transaction.
    pub fn prepare(
        &mut self,
        database: &Database,
        config: &Config,
        registry: &mut Registry,
        batches: &[Batch],
    ) -> Result<Vec<Rc<Route>>> {
        let keys: Vec<_> = batches.iter().map(key_of).collect();
        let new = batches.iter().zip(&keys).filter(|(_, key)| !self.routes.contains_key(key));
        let new: Vec<_> = new.map(|(batch, key)| (batch.table(), key)).collect();
        new.iter().try_for_each(|(table, _)| self.claims.claim(database.dialect, config, table))?;
        for (table, key) in new {
            let route = self.route(database, config, registry, &table, &key.1)?;
            self.checked.clear();
            self.routes.insert(key.clone(), route.into());
        }
        // A route that finds a resync's work table gone makes the others forget it too.
        match keys.iter().map(|key| self.routes.get(key).cloned()).collect() {
            Some(routes) => Ok(routes),
            None => self.prepare(database, config, registry, batches),
        }
    }

    /// As `prepare`, and begins the transaction, with each table as it will stay until the commit.
    pub fn lock(
        &mut self,
        database: &Database,
        config: &Config,
        registry: &mut Registry,
        batches: &[Batch],
    ) -> Result<Vec<Rc<Route>>> {
        for _ in 0..4 {
            let routes = self.prepare(database, config, registry, batches)?;
            database.begin()?;
            let mut changed = false;
            for (key, route) in batches.iter().map(key_of).zip(&routes) {
                if self.checked.insert(key.clone())
                    && fingerprint(database, &route.table.table, true)? != route.fingerprint
                {
                    changed = true;
                    self.routes.remove(&key);
                }
            }
            if !changed {
                return Ok(routes);
            }
        }
        Err(again("a table keeps changing"))
    }

    fn route(
        &mut self,
        database: &Database,
        config: &Config,
        registry: &mut Registry,
        table: &Table,
        source: &str,
    ) -> Result<Route> {
        let layout = Layout::new(database.dialect, config, table)?;
        let early = catalog::early_fingerprint(database, &layout.location)?;
        let (location, before) = (&layout.location, describe(database, &layout.location)?);
        let lower = Location { table: location.table.to_lowercase(), ..location.clone() };
        if before.is_none() && [location, &lower].iter().any(|location| self.seen.contains(&location.to_string())) {
            return Err(vanished(location));
        }
        if let Some(before) = &before {
            sharing::tell_of_lost_column(database, registry, &layout, before)?;
        }
        let replan = || plan::statements(database, config, &layout, describe(database, location)?.as_ref());
        let statements = plan::statements(database, config, &layout, before.as_ref())?;
        if before.is_none() {
            sharing::tell_of_loss(database, registry, location)?;
        }
        database.define_racing(&statements, replan)?;
        // Taken before the description that it vouches for.
        let (mut print, existing) = match (early.filter(|print| !print.is_empty()), &before) {
            (Some(print), Some(before)) if statements.is_empty() => (print, before.clone()),
            _ => {
                let created = if before.is_none() { describe(database, location)? } else { None };
                let found = before.as_ref().or(created.as_ref()).ok_or_else(|| vanished(location))?;
                (fingerprint(database, found, false)?, describe(database, location)?.ok_or_else(|| vanished(location))?)
            }
        };
        let id = existing.location.to_string();
        self.seen.insert(id.clone());
        catalog::suspend_foreign_keys(database, &existing)?;
        let other_key = plan::has_other_key(database.dialect, &layout, &existing);
        let mut target = Target::new(database, &layout, layout.mode, existing)?;
        (target.other_key, target.lacks_changes) = (other_key, registry.facts(&id).lacks_changes);
        if !other_key && !registry.facts(&id).sources.contains_key(source) {
            warn_of_scans(&target);
            warn_of_unchecked_types(database.dialect, &target);
        }

        let mut shadow = None;
        if let Some(sweep @ (Sweep::Notes | Sweep::Shadow)) = &registry.facts(&id).sweep {
            let (is_shadow, place) = (*sweep == Sweep::Shadow, work::location(&registry.name, &id));
            match work::align(database, &place, &work::definition(database, &layout, &target, is_shadow), is_shadow)? {
                Some(work) if is_shadow => shadow = Some(shadow_of(database, &layout, &target, work)?),
                Some(work) => (target.notes, target.fresh) = (Some(work.name), false.into()),
                None => {
                    let kept = Some("its key changed, or its work table was dropped, during the resync".into());
                    registry.change(&id, |facts| {
                        facts.sweep = Some(Sweep::Finished { kept, key: Vec::new(), tidy: false })
                    });
                    self.forget(&id);
                }
            }
            // SQLite has one number for the whole schema, which the work table may have moved.
            if database.dialect == Dialect::Sqlite {
                print = fingerprint(database, &target.table, false)?;
            }
        }
        let route = Route {
            layout,
            id,
            source: source.into(),
            table: target.into(),
            shadow: shadow.map(Rc::new),
            fingerprint: print,
        };
        register(database, config, registry, &route, before.as_ref())?;
        Ok(route)
    }
}

fn fingerprint(database: &Database, table: &Existing, lock: bool) -> Result<String> {
    match catalog::fingerprint(database, table, lock) {
        Err(failure) if failure.kind == FailureKind::Fatal => {
            database.roll_back()?;
            Err(if describe(database, &table.location)?.is_none() { vanished(&table.location) } else { failure })
        }
        other => other,
    }
}

/// Its rows must later fit the table, so they are held to the table's rules.
fn shadow_of(database: &Database, layout: &Layout, table: &Target, work: Existing) -> Result<Target> {
    let mut shadow = Target::new(database, layout, Mode::Mirror, work)?;
    for (column, real) in shadow.columns.iter_mut().zip(&table.columns) {
        column.required |= real.required && !table.table.ours;
    }
    Ok(shadow)
}

fn warn_of_scans(target: &Target) {
    let key = target.key_names();
    let indexed = target.table.indexes.iter().any(|index| key.contains(&index.columns[0]));
    if !key.is_empty() && !indexed && target.mode != Mode::Changelog {
        let (table, columns) = (target.name(), target.names(&target.key));
        log(
            Level::Warn,
            &format!("{table} has no index on ({columns}), so every change reads the whole table. Add one"),
        );
    }
}

fn warn_of_unchecked_types(dialect: Dialect, target: &Target) {
    for column in target.columns.iter().filter(|column| fit::is_unchecked(dialect, column)) {
        let (table, name, declared) = (target.name(), &column.name, &column.field.declared);
        log(
            Level::Warn,
            &format!("{name} of {table} is {declared}, so the database may round or reword its values unseen"),
        );
    }
}

/// Records the route, and mends the text of columns whose type has changed since it was last recorded.
fn register(
    database: &Database,
    config: &Config,
    registry: &mut Registry,
    route: &Route,
    before: Option<&Existing>,
) -> Result<()> {
    let target = &route.table;
    let known = registry.facts(&route.id).sources.get(&route.source).filter(|_| before.is_some()).cloned();
    let (mut source, marks) =
        (known.unwrap_or_else(|| Source { marks: route.marks(), ..Source::default() }), route.marks());
    source.marks.retain(|name, value| marks.get(name) == Some(value));
    for column in &target.columns[..target.sourced] {
        let (name, data_type) = (&column.field.name, column.source.data_type);
        let (old_type, old) =
            (source.columns.insert(name.clone(), data_type.to_string()), before.and_then(|table| table.column(name)));
        let retyped = old.is_some_and(|old| {
            old.declared != column.field.declared || old_type.as_ref().is_some_and(|old| *old != data_type.to_string())
        });
        let spelt = matches!(column.capacity, Capacity::Text { .. }) && data_type != DataType::Text;
        if retyped && spelt && target.table.ours && config.create_tables {
            let notes = target.notes.as_deref().filter(|_| target.key_names().contains(name));
            let tables = [Some(target.name()), notes, route.shadow.as_ref().map(|shadow| shadow.name())];
            for table in tables.into_iter().flatten() {
                let statements = mapping::respell(database.dialect, table, &column.name, data_type);
                statements.iter().try_for_each(|statement| database.execute(statement).map(drop))?;
            }
        }
    }
    registry.change(&route.id, |facts| {
        facts.sources.insert(route.source.clone(), source);
        facts.added = config.mode.columns().iter().map(|&name| name.into()).collect();
    });
    Ok(())
}
