//! What an operator can ask of the state, whether or not a host is running on it.

mod dead_letters;
mod done;
mod plugin_state;
mod resync;

use std::path::PathBuf;

use anyhow::Result;
use done::{Done, ask};
pub use plugin_state::StateEntry;
pub use resync::{Resync, require_all_feeders};
use serde::{Deserialize, Serialize};

use super::ledger::{CopyId, Ledger, Response, TableCopy, Trust};
use super::verify::{Comparison, Repair, Verdict};
use super::{paused_tables, source_state};
use crate::event::TableName;
use crate::store::Store;

/// A fact that `resync --stale` sets with no host running, since it can't know what an edited file will make stale.
pub const RESYNC_AT_START: &str = "resync-stale-at-start";

/// An empty list means all.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Command {
    Resync(Resync),
    Resnapshot {
        tables: Vec<String>,
        truncate: bool,
    },
    Replay(Vec<i64>),
    Drop(Vec<i64>),
    Repair(Box<Repair>),
    /// With the entries of a file, or with none.
    ReplaceState {
        plugin: String,
        file: Option<PathBuf>,
    },
    /// What `verify` found: whether each copy equals a fresh run's, as the ledger stood when it began.
    Verified(Vec<(CopyId, bool, Trust)>),
}

impl Command {
    /// False where it names what only one unit has.
    pub fn suits_every_unit(&self) -> bool {
        match self {
            Command::Resync(_) | Command::Resnapshot { .. } | Command::ReplaceState { file: None, .. } => true,
            Command::Replay(ids) | Command::Drop(ids) => ids.is_empty(),
            Command::ReplaceState { .. } | Command::Repair(_) | Command::Verified(_) => false,
        }
    }

    /// What each unit answered, under its name. It is an error if any answer is, though the others stand.
    pub fn gather(answers: Vec<(String, Result<String>)>) -> Result<String> {
        let failed = answers.iter().filter(|(_, answer)| answer.is_err()).count();
        let lines = answers.iter().flat_map(|(unit, answer)| {
            let text = answer.as_ref().map_or_else(|error| format!("failed: {error:#}"), Clone::clone);
            text.lines().map(|line| format!("{unit}: {line}")).collect::<Vec<_>>()
        });
        let text = lines.collect::<Vec<_>>().join("\n");
        anyhow::ensure!(failed == 0, "it failed in {failed} of {}\n{text}", answers.len());
        Ok(text)
    }

    /// None where the ledger, as it was before the comparisons, already says what they do.
    pub fn verified(ledger: &Ledger, comparisons: &[Comparison]) -> Option<Self> {
        let news = |comparison: &Comparison| {
            let table =
                TableName { schema: comparison.schema.clone(), name: comparison.table.clone(), ..TableName::default() };
            let (id, copy) = ledger.copies().get_key_value(&(comparison.sink.clone(), table.to_string()))?;
            let is_news = match comparison.verdict {
                Verdict::Equal => copy.trust != Trust::Right && comparison.skipped_columns.is_empty(),
                Verdict::Differs => copy.response().is_none(),
                Verdict::Unknown => false,
            };
            is_news.then(|| (id.clone(), comparison.verdict == Verdict::Equal, copy.trust.clone()))
        };
        Some(comparisons.iter().filter_map(news).collect::<Vec<_>>())
            .filter(|all| !all.is_empty())
            .map(Command::Verified)
    }

    /// With no host running. Returns what to tell the operator.
    pub fn carry_out_stopped(&self, store: &Store) -> Result<String> {
        let mut ledger = Ledger::load(store)?;
        let Done { message, requests } = self.carry_out(store, &mut ledger)?;
        let rest = match self {
            Command::Resync(Resync { only_stale: true, accept: false, sink: None, tables }) if tables.is_empty() => {
                store.set_fact(RESYNC_AT_START, &true)?;
                "\nThe next `lsnpipe run` also reads whatever it finds stale"
            }
            _ if requests.is_empty() => "",
            _ => ", at the next `lsnpipe run`",
        };
        ledger.save(store)?;
        store.commit().map(|()| message + rest)
    }

    /// A worker can't ask the database for a row, and its plugins have no state.
    pub fn require_no_worker(&self) -> Result<()> {
        let (name, instead) = match self {
            Command::Drop(_) => return Ok(()),
            Command::ReplaceState { .. } => anyhow::bail!("a worker's plugins keep no state"),
            Command::Replay(_) => ("dead-letters replay", ", and then drop the dead letters"),
            Command::Resnapshot { .. } => ("resnapshot", ""),
            Command::Resync(_) | Command::Repair(_) | Command::Verified(_) => ("resync", ""),
        };
        anyhow::bail!("a worker on Kafka can't do `{name}`. Have the topic's writer send the table again{instead}")
    }

    /// It checks all before it writes any.
    pub fn carry_out(&self, store: &Store, ledger: &mut Ledger) -> Result<Done> {
        if source_state(store)?.stream.is_some_and(|stream| stream.is_partition) {
            self.require_no_worker()?;
        }
        match self {
            Command::Resync(resync) => resync.carry_out(store, ledger),
            Command::Resnapshot { tables, truncate } => resync::resnapshot(store, tables, *truncate),
            Command::Replay(ids) => dead_letters::replay(store, ledger, ids),
            Command::Drop(ids) => dead_letters::drop(store, ledger, ids),
            Command::ReplaceState { plugin, file } => plugin_state::replace(store, ledger, plugin, file.as_deref()),
            Command::Repair(repair) => ask(
                store,
                "the rows will be looked up again".into(),
                repair.lookups()?.into_iter().map(|lookup| (lookup, None)),
            ),
            Command::Verified(copies) => {
                let paused = paused_tables(&source_state(store)?);
                let is_at_rest = |copy: &TableCopy| {
                    copy.loading.is_empty()
                        && !copy.has_left()
                        && !copy.sources.keys().any(|name| paused.contains_key(name))
                };
                for (id, is_equal, trust) in copies {
                    match ledger.copies().get(id).filter(|copy| copy.trust == *trust && is_at_rest(copy)) {
                        Some(_) if *is_equal => ledger.edit(id).trust = Trust::Right,
                        Some(_) => ledger.mark_stale(id, "verify found rows that differ", Response::Nothing),
                        None => {}
                    }
                }
                Ok(Done::default())
            }
        }
    }
}
