//! The modes with one row for each key: mirror and soft-delete.
//!
//! Within one transaction only each key's last change matters, so a table's changes become one bulk
//! delete and one bulk write. Where the database refuses those, they are applied in halves, and
//! at last one by one, which finds the row at fault.

use std::collections::HashSet;

use lsnpipe_plugin::{Failure, Kind, Result};

use crate::config::{DELETED, Mode};
use crate::database::{Database, Dialect, joined, list};
use crate::fit::puts;
use crate::input::{Change, Input, LEAST_IN_BULK, by_input};
use crate::parking::Parking;
use crate::staging;
use crate::stream::Stream;
use crate::target::Target;

#[derive(Clone, Copy, PartialEq)]
enum Method {
    Insert,
    Upsert,
    /// Delete and insert: an upsert could match on another index or on a similar key.
    Replace,
}

type Chosen<'a> = Vec<(&'a Input<'a>, Vec<u32>)>;

/// The rows to write and to remove of tables that needn't be waited for. All their deletes go first, and so share
/// a round trip.
#[derive(Default)]
pub struct Later<'a>(Vec<(Chosen<'a>, Chosen<'a>)>);

impl Later<'_> {
    pub fn run(&mut self, database: &Database) -> Result<()> {
        if self.0.is_empty() {
            return Ok(());
        }
        let tables = std::mem::take(&mut self.0);
        database.defer(|| {
            tables.iter().try_for_each(|(_, removed)| remove(Mode::Mirror, removed))?;
            tables.iter().try_for_each(|(written, removed)| write(Method::Upsert, written, removed))
        })
    }
}

pub fn apply<'a>(changes: &[Change<'a>], parking: &mut Parking, later: &mut Later<'a>) -> Result<()> {
    let Input { database, target, .. } = changes[0].input;
    if changes.iter().any(|change| change.input.target.key.is_empty()) {
        return without_key(changes);
    }
    let changes: Vec<_> = changes.iter().copied().filter(|change| change.kind() != Kind::UpdateBefore).collect();
    if changes.is_empty() {
        return Ok(());
    }
    let reads = changes.iter().all(|change| change.kind() == Kind::Read);
    let in_place = !parking.holds_rows_of(target);
    if reads && in_place && loaded(&by_input(changes.iter().copied()))? {
        return Ok(());
    }
    let (written, removed) = fold(&changes);
    let (written, removed) = (by_input(written), by_input(removed));
    let all =
        |test: &dyn Fn(&Input, &[u32]) -> bool| written.iter().chain(&removed).all(|(input, rows)| test(input, rows));
    let replaces = all(&|input, _| input.target.replaces);
    // PostgreSQL deletes and copies rows in less time than it parses them for an upsert.
    let prefers_copy = reads && replaces && !target.table.triggers && all(&|input, rows| input.can_copy(rows));
    let methods =
        [(Method::Upsert, !prefers_copy && all(&|input, _| input.target.upserts)), (Method::Replace, replaces)];
    // NULL matches nothing in a list of keys, and conflicts with nothing.
    let in_bulk = in_place && all(&|input, rows| input.has_whole_keys(rows));
    let methods: Vec<_> = methods.into_iter().filter(|(_, possible)| in_bulk && *possible).collect();
    for &(method, _) in &methods {
        if method == Method::Upsert && target.flowing.get() && may_defer(database) {
            later.0.push((written, removed));
            return Ok(());
        }
        if database.attempt(|| bulk(method, &written, &removed))?.is_ok() {
            target.flowing.set(method == Method::Upsert && changes.len() >= LEAST_IN_BULK);
            return Ok(());
        }
    }
    if !methods.is_empty() && changes.len() >= 2 * LEAST_IN_BULK {
        // The second half may change the first's keys.
        let apply_now = |half| apply(half, parking, later).and_then(|()| later.run(database));
        return changes.chunks(changes.len().div_ceil(2)).try_for_each(apply_now);
    }
    changes.iter().try_for_each(|change| one(change, parking).map_err(|failure| change.blame(failure)))
}

fn may_defer(database: &Database) -> bool {
    database.dialect == Dialect::MySql && database.streams.allowed
}

/// Says whether the rows of a snapshot could go in with no search for those that they replace.
fn loaded(all: &[(&Input, Vec<u32>)]) -> Result<bool> {
    let Input { database, target, .. } = all[0].0;
    if database.streams.allowed && streamed(all)? {
        return Ok(true);
    }
    // They are probably new, and the table's own key refuses any that isn't.
    if !target.fresh.get() || !all.iter().all(|(input, rows)| input.target.unique_key && input.has_whole_keys(rows)) {
        return Ok(false);
    }
    let write = || bulk(Method::Insert, all, &[]);
    if target.loading.get() && may_defer(database) {
        return database.defer(write).map(|()| true);
    }
    let is_fresh = database.attempt(write)?.is_ok();
    target.fresh.set(is_fresh);
    target.loading.set(is_fresh);
    Ok(is_fresh)
}

/// Says whether the rows of a snapshot could take PostgreSQL's fastest way.
fn streamed(all: &[(&Input, Vec<u32>)]) -> Result<bool> {
    let [(input, rows)] = all else { return Ok(false) };
    let target = input.target;
    if !input.can_copy(rows) || !input.has_whole_keys(rows) {
        return Ok(false);
    }
    match &target.notes {
        Some(notes) if staging::is_worthwhile(input, rows) => staging::stream(input, rows, notes)?,
        None if target.fresh.get() && target.loading.get() => {
            input.stream(Stream::plain(target.name(), &target.names(&target.all())), rows)?
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// Each key's last image, and its delete where that came last. A mirror needs only one of the two.
fn fold<'a>(changes: &[Change<'a>]) -> (Vec<Change<'a>>, Vec<Change<'a>>) {
    let (mut written, mut removed) = (Vec::new(), Vec::new());
    let (mut settled, mut deleted) = (HashSet::with_capacity(changes.len()), HashSet::new());
    let keeps_deleted = changes[0].input.target.mode == Mode::SoftDelete;
    for &change in changes.iter().rev() {
        let identity = change.identity();
        if puts(change.kind()) {
            written.extend(settled.insert(identity).then_some(change));
        } else if !settled.contains(&identity) {
            let first = if keeps_deleted { deleted.insert(identity) } else { settled.insert(identity) };
            removed.extend(first.then_some(change));
        }
    }
    written.reverse();
    (written, removed)
}

fn removal(target: &Target) -> String {
    match target.mode {
        Mode::SoftDelete => {
            format!("UPDATE {} SET {} = TRUE WHERE", target.name(), target.columns[target.added(DELETED)].name)
        }
        _ => format!("DELETE FROM {} WHERE", target.name()),
    }
}

fn bulk(method: Method, written: &[(&Input, Vec<u32>)], removed: &[(&Input, Vec<u32>)]) -> Result<()> {
    // A deleted row may free a unique value.
    remove(Mode::Mirror, removed)?;
    write(method, written, removed)
}

fn remove(mode: Mode, removed: &[(&Input, Vec<u32>)]) -> Result<()> {
    let mut chosen = removed.iter().filter(|(input, _)| input.target.mode == mode);
    chosen.try_for_each(|(input, rows)| input.by_keys(&removal(input.target), rows).map(drop))
}

fn write(method: Method, written: &[(&Input, Vec<u32>)], removed: &[(&Input, Vec<u32>)]) -> Result<()> {
    for (input, rows) in written.iter().filter(|_| method == Method::Replace) {
        input.by_keys(&format!("DELETE FROM {} WHERE", input.target.name()), rows)?;
    }
    for (input, rows) in written {
        if method == Method::Upsert { input.upsert(rows) } else { input.insert(&input.target.all(), rows) }?;
        input.note(rows)?;
    }
    // A row that is only marked as deleted must first be there.
    remove(Mode::SoftDelete, removed)
}

fn one(change: &Change, parking: &mut Parking) -> Result<()> {
    let Input { database, target, .. } = change.input;
    if !puts(change.kind()) {
        return change.remove(|key| {
            parking.remove(change, key)?;
            database.execute(&format!("{} {key}", removal(target))).map(drop)
        });
    }
    parking.making_room(change, |parking| if parking.restore(change)? { Ok(()) } else { put(change) })?;
    change.input.note(&[change.row as u32])
}

fn put(change: &Change) -> Result<()> {
    let Input { database, target, .. } = change.input;
    let (known, key, table) = (change.known(), change.by_key()?, target.name());
    let (fixed, assigned): (Vec<usize>, Vec<usize>) =
        known.iter().filter(|at| !target.key.contains(at)).partition(|&&at| target.columns[at].fixed);
    let assign = |&at: &usize| Ok(format!("{} = {}", target.columns[at].name, change.literal(at)?));
    let matching = format!("{key} AND {}", change.matching(&fixed)?);
    let matched = match list(assigned.iter().map(assign).collect::<Result<Vec<_>>>()?) {
        none if none.is_empty() => database.rows(&format!("SELECT 1 FROM {table} WHERE {matching}"))?.len() as u64,
        values => database.execute(&format!("UPDATE{} {table} SET {values} WHERE {matching}", target.or_abort()))?,
    };
    // Several rows have one key only where the key is new to the table.
    if matched > 1 {
        database.execute(&format!("DELETE FROM {table} WHERE {key}"))?;
    }
    if matched == 1 { Ok(()) } else { change.input.insert(&known, &[change.row as u32]) }
}

/// Rows that are told apart only by their values can be added first and removed after.
fn without_key(changes: &[Change]) -> Result<()> {
    let (added, removed): (Vec<Change>, Vec<Change>) = changes.iter().partition(|change| puts(change.kind()));
    let add_all = || by_input(added).iter().try_for_each(|(input, rows)| input.insert(&input.target.all(), rows));
    let left = if changes[0].input.database.attempt(add_all)?.is_ok() { &removed } else { changes };
    left.iter().try_for_each(|change| by_value(change).map_err(|failure| change.blame(failure)))
}

fn by_value(change: &Change) -> Result<()> {
    let Input { database, target, .. } = change.input;
    let (known, table) = (change.known(), target.name());
    if known.is_empty() {
        return Err(Failure::rejected("none of its values was logged, so it can't be found"));
    }
    if puts(change.kind()) {
        return change.input.insert(&known, &[change.row as u32]);
    }
    let mut conditions = vec![change.matching(&known)?];
    for &at in known.iter().filter(|_| target.table.ours) {
        conditions.extend(target.columns[at].starts_like(database, change.value(at))?);
    }
    // A delete removes one of the identical rows.
    let matching = joined(conditions, "AND");
    let condition = match database.dialect {
        Dialect::MySql => format!("{matching} LIMIT 1"),
        Dialect::Postgres => {
            format!("(tableoid, ctid) = (SELECT tableoid, ctid FROM {table} WHERE {matching} LIMIT 1)")
        }
        Dialect::Sqlite => {
            let unshadowed = ["_rowid_", "rowid", "oid"].into_iter().find(|name| target.table.column(name).is_none());
            let id = unshadowed.ok_or_else(|| {
                Failure::fatal(format!(
                    "{table} has no key, and its columns _rowid_, rowid and oid hide SQLite's own row number. \
                     Rename one with the columns plugin, drop the table, and resync"
                ))
            })?;
            format!("{id} = (SELECT {id} FROM {table} WHERE {matching} LIMIT 1)")
        }
    };
    let found = database.execute(&format!("DELETE FROM {table} WHERE {condition}"))? > 0;
    // A filter that can't judge an old image sends a partial one, which the target need not hold.
    if !found && !target.lacks_changes && (change.kind() == Kind::UpdateBefore || known.len() == target.columns.len()) {
        return Err(Failure::rejected(
            "it has no key, and no row of the target equals its old image. `lsnpipe resync` mends the copy",
        ));
    }
    Ok(())
}
