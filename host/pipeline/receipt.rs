//! Whether what a target holds agrees with what the state file says was committed to it.

use anyhow::Result;

use super::ledger::{TableCopy, View};
use super::problem::{Cause, Problem};
use super::receipt_text::{ReceiptText, as_given};
use crate::store::{Progress, Receipt, Store};

pub const VANISHED: &str = "its table, or a column of it, has vanished from the target";

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Agrees,
    /// The target committed up to this entry, and the host stopped before it could note that.
    Ahead(i64),
    Lost,
    Foreign,
    /// A later host has written its epoch there.
    TakenOver,
}

impl Verdict {
    pub fn problem(&self, sink: &str) -> Option<Problem> {
        let (cause, what) = match self {
            Verdict::Agrees | Verdict::Ahead(_) => return None,
            Verdict::Lost => (Cause::LostReceipt, "its target has no receipt, though events were committed there"),
            Verdict::Foreign => (
                Cause::ForeignReceipt,
                "its target holds a receipt that the state file doesn't know: another host writes there, or one of the two is new or was restored",
            ),
            Verdict::TakenOver => {
                (Cause::TakenOver, "another host has taken over its target, or the state folder is an old copy")
            }
        };
        Some(Problem::new(cause, format!("the sink {sink} failed: {what}, so events could be lost or repeated")))
    }
}

pub fn judge(store: &Store, known: &Progress, held: Option<&str>) -> Result<Verdict> {
    let held = held.map(|returned| as_given(returned).0).filter(|given| !given.is_empty());
    Ok(match held.map(ReceiptText::parse) {
        _ if held == known.receipt.as_deref() => Verdict::Agrees,
        None => Verdict::Lost,
        Some(Some(held)) if held.contents.epoch > epoch(store)? => Verdict::TakenOver,
        Some(Some(ReceiptText { entry, .. })) if entry.sequence > known.delivered && store.knows(&entry)? => {
            Verdict::Ahead(entry.sequence)
        }
        Some(_) => Verdict::Foreign,
    })
}

pub fn epoch(store: &Store) -> Result<u32> {
    Ok(store.fact("epoch")?.unwrap_or(0))
}

/// As `judge`, while the sink may be running. `known` was read before the target, and its entries may since have gone.
pub fn judge_later(store: &Store, sink: &str, known: &Progress, held: Option<&str>) -> Result<Verdict> {
    let verdict = judge(store, known, held)?;
    let now = store.sinks()?.into_iter().find(|(name, _)| name == sink).map_or(0, |(_, progress)| progress.delivered);
    let passed = held.and_then(Receipt::parse).is_some_and(|held| (known.delivered + 1..=now).contains(&held.sequence));
    Ok(if passed && verdict != Verdict::TakenOver { Verdict::Agrees } else { verdict })
}

/// Whether every copy in this sink is to be read again after this entry.
pub fn is_superseded(view: &View, sink: &str, sequence: i64) -> bool {
    let copies = view.ledger.select(|(of, _), _| of == sink);
    !copies.is_empty() && copies.iter().all(|id| view.supersedes(id, sequence))
}

/// Whether the sink has committed the entry that made this copy's table.
pub fn was_created(copy: &TableCopy, progress: &Progress) -> bool {
    progress.receipt.is_some() && copy.announced <= progress.delivered
}
