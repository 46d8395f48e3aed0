//! Decides what each copy is. A fingerprint can match the older state's account of it, or today's.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use super::holding::{Holding, Older};
use crate::pipeline::ledger::{CopyId, Described, Ledger, Phase, Response, TableCopy, Trust, Vouched, awaits_resync};
use crate::source::{Located, TableState};
use crate::store::Store;

pub struct Account {
    pub ledger: Ledger,
    pub tables: BTreeMap<i32, TableState>,
    pub notes: Vec<String>,
}

fn vouched(
    ledger: &Ledger,
    tables: &BTreeMap<i32, TableState>,
    holdings: &BTreeMap<String, Holding>,
    salt: &str,
) -> BTreeMap<CopyId, Vouched> {
    let tables = Described::new(tables);
    let all = holdings.iter().flat_map(|(sink, holding)| ledger.vouched_by(&holding.fingerprints, sink, &tables, salt));
    all.map(|(id, (vouched, _))| (id, vouched)).collect()
}

/// A feed is never stale, so it gets a note.
pub fn doubt(ledger: &mut Ledger, id: &CopyId, reason: &str) -> Option<String> {
    ledger.mark_stale(id, reason, Response::Policy);
    ledger.copies()[id].is_feed.then(|| format!("the feed {} in {} may be wrong: {reason}", id.1, id.0))
}

/// For a backup that is taken up as it stands.
pub fn doubt_changed(older: &mut Older, holdings: &BTreeMap<String, Holding>, salt: &str) -> Vec<String> {
    let vouched = vouched(&older.ledger, &older.source.tables, holdings, salt);
    let is_changed = |(sink, _): &CopyId| holdings.get(sink).is_some_and(|holding| !holding.is_unchanged);
    let doubted = older.ledger.select(|id, copy| is_changed(id) && !copy.has_left() && !vouched.contains_key(id));
    doubted.iter().filter_map(|id| doubt(&mut older.ledger, id, holdings[&id.0].doubt)).collect()
}

impl Account {
    pub fn settle(
        store: &Store,
        older: &Older,
        now: &Ledger,
        located: &Located,
        holdings: &BTreeMap<String, Holding>,
    ) -> Result<Self> {
        let (salt, requests, last_letter) = (store.salt()?, store.requests()?, store.last_dead_letter()?);
        let accounts = [(&older.ledger, &older.source.tables), (now, &located.tables)];
        let [then, today] = accounts.map(|(ledger, tables)| vouched(ledger, tables, holdings, &salt));
        let only_today = today.keys().filter(|id| !then.contains_key(*id));
        let tables = choose_tables(older, located, only_today.flat_map(|id| now.copies()[id].sources.keys()).collect());
        let (chosen, described) = (Described::new(&tables), accounts.map(|(_, tables)| Described::new(tables)));

        let (mut ledger, mut notes) = (older.ledger.clone(), Vec::new());
        ledger.keep_sinks(|sink| holdings.contains_key(sink));
        ledger.position = located.stream.cursor.sent().to_string();
        let is_read = |copy: &TableCopy| !copy.has_left() && copy.sources.keys().all(|it| chosen.table(it).is_some());
        let ids = accounts.iter().flat_map(|(ledger, _)| ledger.select(|_, copy| is_read(copy)));
        for id in ids.filter(|id| holdings.contains_key(&id.0)).collect::<BTreeSet<_>>() {
            let (holding, old) = (&holdings[&id.0], older.ledger.copies().get(&id));
            let new = now.copies().get(&id).filter(|copy| is_read(copy));
            let proved = [(old, &then), (new, &today)].into_iter().zip(&described).find_map(|((copy, all), tables)| {
                copy.zip(all.get(&id)).filter(|(copy, _)| tables.sources_of(copy) == chosen.sources_of(copy))
            });
            let Some(form) = proved.map(|(copy, _)| copy).or(new).or(old) else { continue };
            let was = old.map(|old| old.trust.clone()).unwrap_or_default();
            let copy = ledger.edit(&id);
            // A sink that is yet to be given the backup's entries must go on vouching for it as it commits them.
            let proof = proved.and(form.proof);
            *copy = TableCopy { trust: was, phase: Phase::Following, proof, ..form.clone() };
            (copy.loading, copy.unwanted) = Default::default();
            if let Some((_, &vouched)) = proved {
                copy.last_settled_letter = last_letter;
                restore(copy, vouched, &located.stream.cursor.sent().to_string());
            } else {
                copy.phase = if copy.sweeps { Phase::Abandoned } else { Phase::Following };
                let was_loading = |old: &TableCopy| !old.loading.is_empty() || awaits_resync(&requests, &id, old);
                let loads_again = copy.sweeps && old.is_some_and(was_loading);
                notes.extend(doubt(&mut ledger, &id, holding.doubt));
                if loads_again {
                    ledger.edit(&id).respond(Response::Resync);
                }
            }
            for (table, state) in form.sources.keys().filter_map(|name| chosen.table(name)) {
                let held = holding.position.map(|position| position.bookmark.after);
                let gap = held.zip(located.start_of(table, state)).filter(|(held, start)| held.next() < *start);
                let reason =
                    |(held, start)| format!("CDC no longer has the changes of {} from {held} to {start}", state.name);
                notes.extend(gap.and_then(|gap| doubt(&mut ledger, &id, &reason(gap))));
            }
        }
        Ok(Account { ledger, tables, notes })
    }
}

/// The older state knows more of a table, unless its capture instance is gone, or a receipt knows it as it is today.
fn choose_tables(older: &Older, located: &Located, proved_today: BTreeSet<&String>) -> BTreeMap<i32, TableState> {
    let mut tables = older.source.tables.clone();
    for (&id, today) in &located.tables {
        let old = tables.iter().find(|&(&other, old)| other == id || old.name == today.name);
        let stays = |(&other, old): (&i32, &TableState)| {
            other == id && located.start_of(id, old).is_some() && !proved_today.contains(&today.name.to_string())
        };
        if !old.is_some_and(stays) {
            tables.retain(|_, old| old.name != today.name);
            tables.insert(id, today.clone());
        }
    }
    for (&id, paused) in &located.paused {
        if tables.iter().all(|(&other, old)| other != id && old.name != paused.name) {
            tables.insert(id, paused.clone());
        }
    }
    tables.iter().map(|(&id, table)| (id, located.resumed(id, table))).collect()
}

fn restore(copy: &mut TableCopy, vouched: Vouched, position: &str) {
    match vouched {
        Vouched::Complete => copy.trust = Trust::Right,
        Vouched::Unverified => copy.trust = Trust::Unverified,
        Vouched::Stale if copy.response().is_some() => copy.respond(Response::Nothing),
        Vouched::Stale => copy.make_stale("it was stale before the state was lost", position, Response::Nothing),
    }
}
