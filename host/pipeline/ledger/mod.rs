//! The state of every copy. There is no other record of "the target may be wrong".
//!
//! The ledger describes the head of the outbox, and commits with it. A sink may be behind, so each
//! copy also holds the entries at which things happened to it.

mod copy;
mod layout;
mod proof;
mod reshape;
mod resync;
mod view;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
pub use copy::{CopyId, CopyState, Phase, Response, TableCopy, Trust};
pub use layout::Layout;
pub use proof::{Described, Fingerprint, Proofs, Vouched};
pub use reshape::{Sources, Step, StepKind};
pub use view::{CopyReport, READ_IN_PART, View, awaits_resync, resync_command};

use crate::store::{Missing, Store};

#[derive(Clone, Default)]
pub struct Ledger {
    copies: BTreeMap<CopyId, TableCopy>,
    unsaved: BTreeSet<CopyId>,
    /// Those whose proofs may be out of date, though they have not been edited.
    unreviewed: BTreeSet<CopyId>,
    /// Copies that have gone stale since this was last taken, and why.
    pub news: Vec<(CopyId, String)>,
    /// The last commit that the source has sent.
    pub position: String,
}

impl Ledger {
    pub fn load(store: &Store) -> Result<Self> {
        let position = super::source_state(store)?.stream.map(|stream| stream.position());
        Ok(Ledger {
            copies: store.copies()?.into_iter().collect(),
            position: position.unwrap_or_default(),
            ..Ledger::default()
        })
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    pub fn save(&mut self, store: &Store) -> Result<()> {
        std::mem::take(&mut self.unsaved).iter().try_for_each(|id| store.set_copy(&id.0, &id.1, self.copies.get(id)))
    }

    pub fn copies(&self) -> &BTreeMap<CopyId, TableCopy> {
        &self.copies
    }

    pub fn select(&self, chosen: impl Fn(&CopyId, &TableCopy) -> bool) -> Vec<CopyId> {
        self.copies.iter().filter(|(id, copy)| chosen(id, copy)).map(|(id, _)| id.clone()).collect()
    }

    pub fn edit(&mut self, id: &CopyId) -> &mut TableCopy {
        self.unsaved.insert(id.clone());
        self.copies.entry(id.clone()).or_default()
    }

    fn remove(&mut self, id: &CopyId) {
        self.unsaved.insert(id.clone());
        self.copies.remove(id);
    }

    pub fn keep_sinks(&mut self, stays: impl Fn(&str) -> bool) {
        self.select(|(sink, _), _| !stays(sink)).iter().for_each(|id| self.remove(id));
    }

    /// A feed is never stale, since nobody takes it for a copy.
    pub fn mark_stale(&mut self, id: &CopyId, reason: &str, response: Response) {
        if self.copies.get(id).is_some_and(|copy| !copy.is_feed || response == Response::Resync) {
            let position = self.position.clone();
            self.edit(id).make_stale(reason, &position, response);
            self.news.push((id.clone(), reason.into()));
        }
    }

    /// Marks the copies whose rows pass a plugin that has been given other state, and returns them.
    pub fn state_replaced(&mut self, plugin: &str, how: &str) -> Vec<CopyId> {
        let name = format!("{}{plugin}", layout::PLUGIN);
        let passing =
            self.select(|_, copy| !copy.is_feed && copy.sources.values().flatten().any(|one| one.name == name));
        passing.iter().for_each(|id| self.mark_stale(id, &format!("the state of {name} was {how}"), Response::Policy));
        passing
    }

    /// The copies that lack a dead letter's event.
    pub fn lacking(&self, letter: &Missing) -> Vec<CopyId> {
        self.select(|id, copy| view::lacks(id, copy, letter))
    }

    /// The operator's word, or `verify`'s, that the copy is right as it stands.
    pub fn accept(&mut self, id: &CopyId, last_letter: i64) {
        let copy = self.edit(id);
        (copy.trust, copy.last_settled_letter) = (Trust::Right, last_letter);
    }
}
