//! `resync` and `resnapshot`, which read tables again.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

use super::done::{Done, ask, list};
use crate::event::{TableName, suggestion};
use crate::pipeline::ledger::{CopyId, CopyState, Ledger, Trust, View};
use crate::pipeline::{paused_tables, source_state};
use crate::source::{self, Request, Resnapshot};
use crate::store::Store;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Resync {
    /// As the source or the plugins name them.
    pub tables: Vec<String>,
    pub sink: Option<String>,
    pub only_stale: bool,
    /// Declares the copies right, and reads nothing.
    pub accept: bool,
}

/// The one name that `written` means.
fn resolve<'a>(written: &str, known: &[&'a TableName]) -> Result<Option<&'a TableName>> {
    let answering = |exact| known.iter().copied().filter(|name| name.answers_to(written, exact)).collect::<Vec<_>>();
    match Some(answering(true)).filter(|found| !found.is_empty()).unwrap_or_else(|| answering(false))[..] {
        [] => Ok(None),
        [name] => Ok(Some(name)),
        _ => bail!("{written} could mean several tables. Give its schema"),
    }
}

fn unknown_table(written: &str, known: impl Iterator<Item = String>) -> anyhow::Error {
    anyhow::anyhow!("the pipeline has not read a table {written}.{}", suggestion(written, known))
}

impl Resync {
    pub(super) fn carry_out(&self, store: &Store, ledger: &mut Ledger) -> Result<Done> {
        let (state, view) = (source_state(store)?, View::read(store)?);
        let mut sinks: Vec<_> = store.sinks()?.into_iter().map(|(name, _)| name).collect();
        if let Some(sink) = self.sink.as_ref().filter(|sink| !sinks.contains(sink)) {
            bail!("the pipeline has not run a sink called {sink}.{}", suggestion(sink, &sinks));
        }
        sinks.retain(|name| self.sink.as_ref().is_none_or(|only| only == name));
        let paused = paused_tables(&state);
        let (mut sources, mut copies) = self.choose(&state, ledger)?;
        copies.retain(|(sink, _)| sinks.contains(sink));
        if self.only_stale {
            let reports = view.report("", |_| i64::MAX).into_iter().filter(|report| report.state == CopyState::Stale);
            let stale: BTreeSet<_> = reports.map(|report| (report.sink, report.table)).collect();
            copies.retain(|id| stale.contains(id));
            sources.retain(|name| paused.contains_key(name));
        }
        let last_letter = store.last_dead_letter()?;
        if self.accept {
            if let Some(table) =
                paused.keys().find(|table| copies.iter().any(|id| ledger.copies()[id].sources.contains_key(*table)))
            {
                bail!("{table} is paused, so its copies get no changes. Resync it without --accept");
            }
            copies.iter().for_each(|id| ledger.accept(id, last_letter));
            let message = if copies.is_empty() {
                "there is no such copy to accept".into()
            } else {
                format!("accepted as they are: {}", list(&copies))
            };
            return Ok(Done { message, requests: Vec::new() });
        }
        let (left, copies): (Vec<_>, Vec<_>) = copies.into_iter().partition(|id| ledger.copies()[id].has_left());
        let feeds = ledger.select(|_, copy| self.only_stale && copy.is_feed);
        let open_sinks: Vec<_> = sinks.iter().filter(|sink| !feeds.iter().any(|(feed, _)| feed == *sink)).collect();
        let mut requests = ledger.requests(&copies, &Vec::from_iter(paused.keys()), &open_sinks);
        // A table with no copy yet: it has come back, or the state file is older than the ledger.
        sources.retain(|name| !requests.iter().any(|request| request.tables.contains(name)));
        sources.retain(|name| ledger.fed_by(name, &None).is_empty() || self.sink.is_none());
        let (present, departed): (Vec<_>, Vec<_>) =
            sources.into_iter().partition(|name| state.tables.values().any(|table| table.name.to_string() == *name));
        let unlisted = |tables: &[String]| {
            let keyed =
                |name: &&String| state.tables.values().any(|table| table.has_key && table.name.to_string() == **name);
            let in_one_piece = tables.iter().filter(|name| !keyed(name)).cloned().collect();
            (!tables.is_empty()).then(|| source::Resync {
                tables: tables.into(),
                audience: Some(sinks.clone()),
                in_one_piece,
            })
        };
        requests.extend(unlisted(&present));
        // A running source doesn't read these, and would be done with the request at once.
        unlisted(&departed)
            .into_iter()
            .try_for_each(|resync| store.add_request(&Request::Resync(resync), None).map(drop))?;
        let forgotten: Vec<_> =
            left.into_iter().filter(|id| ledger.copies()[id].trust != Trust::Right && self.tables.is_empty()).collect();
        forgotten.iter().for_each(|id| ledger.accept(id, last_letter));
        let kept = |id: &&CopyId| !ledger.copies()[*id].sweeps;
        let (resent, unmendable): (Vec<_>, Vec<_>) =
            copies.iter().filter(kept).cloned().partition(|id| ledger.copies()[id].can_be_read_again());
        let read: BTreeSet<_> = requests.iter().flat_map(|request| request.tables.iter().cloned()).collect();
        let lines = [
            (!forgotten.is_empty())
                .then(|| format!("no longer listed, since they have left the pipeline: {}", list(&forgotten))),
            (!resent.is_empty())
                .then(|| format!("these sinks can't delete, so they only get every row again: {}", list(&resent))),
            (!unmendable.is_empty())
                .then(|| format!("these have no key and can't delete, so they get nothing: {}", list(&unmendable))),
            (!departed.is_empty())
                .then(|| format!("{} will be read again by the next start or reload that has it", departed.join(", "))),
            Some(if read.is_empty() {
                format!("nothing {}needs reading again", if departed.is_empty() { "" } else { "else " })
            } else {
                format!("{} will be read again", Vec::from_iter(read).join(", "))
            }),
        ];
        ask(
            store,
            lines.into_iter().flatten().collect::<Vec<_>>().join("\n"),
            requests.into_iter().map(|resync| (Request::Resync(resync), None)),
        )
    }

    /// The source tables that are named, and the copies that are named or fed by them.
    fn choose(&self, state: &source::State, ledger: &Ledger) -> Result<(BTreeSet<String>, Vec<CopyId>)> {
        let mut known: Vec<_> = state.tables.values().map(|table| &table.name).collect();
        if self.tables.is_empty() {
            return Ok((known.iter().map(ToString::to_string).collect(), ledger.select(|_, _| true)));
        }
        known.extend(state.stream.iter().flat_map(|stream| &stream.departed));
        let outputs: BTreeMap<_, _> =
            ledger.copies().keys().map(|(_, table)| (table, TableName::parse(table))).collect();
        let (mut sources, mut named) = (BTreeSet::new(), BTreeSet::new());
        for written in &self.tables {
            let (source, output) = (resolve(written, &known)?, resolve(written, &outputs.values().collect::<Vec<_>>()));
            let output = if source.is_some() { output.unwrap_or_default() } else { output? };
            if source.is_none() && output.is_none() {
                return Err(unknown_table(
                    written,
                    known.iter().map(ToString::to_string).chain(outputs.keys().map(|&name| name.clone())),
                ));
            }
            sources.extend(source.map(ToString::to_string));
            named.extend(output.map(ToString::to_string));
        }
        let copies = ledger
            .select(|(_, table), copy| named.contains(table) || copy.sources.keys().any(|name| sources.contains(name)));
        Ok((sources, copies))
    }
}

pub fn resnapshot(store: &Store, tables: &[String], truncate: bool) -> Result<Done> {
    let state = source_state(store)?;
    let present: Vec<_> = state.tables.values().map(|table| &table.name).collect();
    let known: Vec<_> =
        present.iter().copied().chain(state.stream.iter().flat_map(|stream| &stream.departed)).collect();
    let one = |written: &String| {
        resolve(written, &known)?.ok_or_else(|| unknown_table(written, known.iter().map(ToString::to_string)))
    };
    let chosen = if tables.is_empty() { present } else { tables.iter().map(one).collect::<Result<_>>()? };
    for name in chosen.iter().filter(|_| !truncate) {
        let why = match state.tables.values().find(|table| table.name == **name) {
            Some(table) if !table.has_key => "has no key, so reading it again would double its rows",
            Some(table) if table.paused().is_none() => continue,
            Some(_) => "is paused, so reading it again would leave its deleted rows in the targets",
            None => "has left the pipeline, so its rows can only be removed",
        };
        bail!("{name} {why}. Add --truncate, or use `lsnpipe resync`");
    }
    let names: Vec<String> = chosen.iter().map(ToString::to_string).collect();
    require_all_feeders(store, if truncate { &names } else { &[] })?;
    let message =
        format!("{} will be {}read again", names.join(", "), if truncate { "emptied downstream and " } else { "" });
    // One request, so that tables which feed one target are all emptied before any is refilled.
    ask(store, message, [(Request::Resnapshot(Resnapshot { tables: Some(names), truncate, audience: None }), None)])
}

/// A truncate empties a whole target, so it must cover every table that feeds it.
pub fn require_all_feeders(store: &Store, truncated: &[String]) -> Result<()> {
    for (target, sources) in store.fact::<BTreeMap<String, Vec<String>>>("merges")?.unwrap_or_default() {
        if (1..sources.len()).contains(&sources.iter().filter(|source| truncated.contains(source)).count()) {
            bail!(
                "{target} is fed by {}, and a truncate would remove the rows of them all. Name them all to `lsnpipe resnapshot`",
                sources.join(", ")
            );
        }
    }
    Ok(())
}
