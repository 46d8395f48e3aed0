//! An open sink: one connection, and one transaction for each commit.

use std::collections::HashSet;
use std::rc::Rc;

use lsnpipe_plugin::{Delivery, Failure, FailureKind, Kind, Level, Notice, Result, log};

use crate::config::{Config, Mode};
use crate::database::{Database, Dialect, again, joined};
use crate::parking::Parking;
use crate::registry::{ITSELF, Registry};
use crate::scope::{self, Scope};
use crate::tables::{Route, Tables};
use crate::target::Target;
use crate::{apply, catalog, retire, sharing, work};

/// Stands among the refused events once a deferred constraint has failed a commit, which names no row.
const CHECK_AT_ONCE: &str = "check at once";
/// Stands among them once a stream has failed, so that each batch is tried by itself.
const BATCH_BY_BATCH: &str = "batch by batch";

pub struct Session {
    pub database: Database,
    pub config: Config,
    pub registry: Registry,
    pub tables: Tables,
    parking: Parking,
    /// The target tables that it has written rows to.
    written: HashSet<String>,
}

impl Session {
    /// `inspected` are the tables that the host was last told exist.
    pub fn open(config: &Config, name: &str, inspected: HashSet<String>) -> Result<Self> {
        let mut database = Database::connect()?;
        database.take_over(name)?;
        let registry = Registry::open(&database, name)?;
        let mut seen = catalog::tables(&database, config.schema.is_some())?;
        seen.extend(inspected);
        let mut parking = Parking::default();
        parking.refused = registry.unusable.is_none().then(|| registry.facts(ITSELF).refused.clone());
        database.streams.allowed = parking.refused.as_ref().is_some_and(|refused| !refused.contains(BATCH_BY_BATCH));
        Ok(Session {
            database,
            config: config.clone(),
            registry,
            tables: Tables::new(seen),
            parking,
            written: HashSet::new(),
        })
    }

    /// Runs a step that may end a stream, and sees that one which failed is not tried again.
    pub fn step(&mut self, step: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        let done = step(self);
        if self.database.streams.one_was_refused() {
            self.database.roll_back()?;
            self.registry.remember(&self.database, [BATCH_BY_BATCH.into()].into())?;
        }
        done
    }

    pub fn write(&mut self, delivery: &Delivery) -> Result<()> {
        let Session { database, config, registry, tables, parking, written } = self;
        let (batches, order) = (delivery.batches(), delivery.order());
        let notices = |notice: Notice| batches.iter().any(|batch| batch.notice() == Some(notice));
        if notices(Notice::Schema) {
            tables.forget_all();
            registry.change(ITSELF, |_| {});
        }
        if order.is_empty() && !notices(Notice::Truncate) {
            let routes = tables.prepare(database, config, registry, &batches)?;
            let mut all = routes.iter().zip(&batches);
            return all
                .try_for_each(|(route, batch)| sharing::refuse_namesake(database, config, registry, route, batch));
        }
        let routes = tables.lock(database, config, registry, &batches)?;
        // Again, since another sink may have claimed the table at the same moment as this one.
        for (route, batch) in routes.iter().zip(&batches).filter(|(route, _)| written.insert(route.id.clone())) {
            sharing::refuse_namesake(database, config, registry, route, batch)?;
        }
        if registry.facts(ITSELF).refused.contains(CHECK_AT_ONCE) {
            database.execute("SET CONSTRAINTS ALL IMMEDIATE")?;
        }
        for (_, route) in batches
            .iter()
            .zip(&routes)
            .filter(|(batch, route)| route.table.key.is_empty() && batch.kinds().contains(&Kind::Read))
        {
            sharing::refuse_doubling(database, registry, route)?;
        }
        let targets: Vec<_> =
            routes.iter().map(|route| route.shadow.as_ref().unwrap_or(&route.table).clone()).collect();
        parking.delivery = (delivery.id(), order.iter().map(|place| place.number).collect());
        for (_, route) in batches.iter().zip(&routes).filter(|(batch, _)| batch.notice() == Some(Notice::Truncate)) {
            self.truncate(route)?;
            if route.table.lacks_changes {
                self.registry.change(&route.id, |facts| facts.lacks_changes = false);
                self.tables.forget(&route.id);
            }
        }
        apply::delivery(&self.database, &self.config, &mut self.parking, &batches, &targets, &order)
    }

    pub fn scope(&self, routes: &[Rc<Route>]) -> Result<Scope> {
        scope_of(&self.database, &self.registry, routes)
    }

    fn truncate(&self, route: &Rc<Route>) -> Result<()> {
        let (database, target) = (&self.database, &route.table);
        if target.mode == Mode::Changelog && target.key.is_empty() {
            return retire::log_truncate(database, target, &route.marks());
        }
        let Scope { rows, doubt } = self.scope(std::slice::from_ref(route))?;
        let live = format!("{rows} AND {}", retire::live(database, target));
        match doubt {
            Some(doubt) if database.any(target.name(), &live)? => {
                // With no key, the rows that follow would be added to those that stay.
                let skippable = !target.key.is_empty();
                if skippable && self.config.skip_shared_truncates {
                    log(Level::Warn, &format!("a truncate was skipped, because {doubt}"));
                    return Ok(());
                }
                let or_skip = "Or keep the rows, and go on, with skip-shared-truncates = true in the sink's config";
                let way_out =
                    if skippable { or_skip } else { "Or empty the table, and reload every pipeline that writes it" };
                return Err(Failure::fatal(format!("a truncate was refused, because {doubt}\n{way_out}")));
            }
            _ => _ = retire::rows(database, target, &rows)?,
        }
        route.shadow.iter().try_for_each(|shadow| retire::rows(database, shadow, &rows).map(drop))
    }

    /// `lost` are the tables that the host knows another sink has made anew.
    pub fn commit(&mut self, receipt: &str, lost: &HashSet<String>) -> Result<()> {
        let Session { database, registry, tables, parking, .. } = self;
        let target_of = |name: &str| {
            let mut all = tables.all().flat_map(|route| route.shadow.iter().chain([&route.table]));
            all.find(|target| target.name() == name).cloned()
        };
        // A row that a resync has yet to reach, and that holds a value which another now has, is out of date.
        let stale = |target: &Target, moved: &str| {
            let Some(notes) = target.notes.as_ref().filter(|_| target.mode == Mode::Mirror) else { return Ok(None) };
            let routes: Vec<_> = tables.all().filter(|route| route.table.name() == target.name()).cloned().collect();
            let (scope, unnoted) =
                (scope_of(database, registry, &routes)?, work::unnoted(database, target, notes, moved)?);
            // The resync may yet bring the row again, but not what the user has added to it.
            let bare = joined(target.extra_columns(database).iter().map(|name| format!("{name} IS NULL")), "AND");
            Ok(scope.doubt.is_none().then(|| format!("{} AND {unnoted} AND {bare}", scope.rows)))
        };
        let causes = parking.settle(database, target_of, stale)?;
        if !causes.is_empty() {
            database.roll_back()?;
            registry.remember(database, causes)?;
            return Err(again("a unique index has no room for a row"));
        }
        sharing::settle_losses(database, registry, tables, lost)?;
        let may_defer = database.dialect == Dialect::Postgres
            && registry.unusable.is_none()
            && !registry.facts(ITSELF).refused.contains(CHECK_AT_ONCE);
        if !registry.facts(ITSELF).refused.is_empty() {
            registry.change(ITSELF, |facts| facts.refused.clear());
        }
        tables.end_transaction();
        match registry.commit(database, receipt) {
            Err(failure) if failure.kind == FailureKind::Rejected && may_defer => {
                database.roll_back()?;
                registry.remember(database, [CHECK_AT_ONCE.into()].into())?;
                Err(again("a deferred constraint refused the commit"))
            }
            done => done,
        }
    }
}

fn scope_of(database: &Database, registry: &Registry, routes: &[Rc<Route>]) -> Result<Scope> {
    let marks = |route: &Rc<Route>| {
        let source = registry.facts(&route.id).sources.get(&route.source);
        source.map(|source| source.marks.clone()).unwrap_or_default()
    };
    let marks: Vec<_> = routes.iter().map(marks).collect();
    scope::of(database, registry, &Vec::from_iter(routes.iter().map(|route| &*route.table).zip(&marks)))
}
