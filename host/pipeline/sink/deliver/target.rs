//! Checks that a sink's target holds what this host committed to it: its receipt, and its tables.

use super::{Deliverer, Interruption, Outcome, Session};
use crate::event::{Batch, Entry};
use crate::pipeline::lease;
use crate::pipeline::ledger::{Response, View};
use crate::pipeline::problem::{Cause, Problem};
use crate::pipeline::receipt::{self, Verdict};
use crate::pipeline::receipt_text::as_given;
use crate::plugin::Resume;
use crate::store::Progress;

impl Deliverer {
    /// Says whether the target keeps receipts. Opening discards what is uncommitted, so a sink that
    /// can be inspected first proves that the target is this host's.
    pub async fn open(&mut self) -> Outcome<bool> {
        let supervisor = self.context.supervisor.clone();
        let _busy = supervisor.busy(&self.part);
        self.require_lease()?;
        let tables = self.tables.all();
        let inspection = self.plugins.inspect(&self.receipt_name, &tables).await?;
        if let Some(inspection) = inspection.as_ref().filter(|inspection| inspection.tracked) {
            self.agree(inspection.receipt.as_deref()).await?;
            self.note_vanished(&tables, inspection.tables.iter().map(|table| table.exists).collect()).await?;
        }
        let resume = self.plugins.open(&self.receipt_name).await?;
        match &resume {
            Resume::Untracked => {}
            Resume::Fresh => self.agree(None).await?,
            Resume::After(receipt) => self.agree(Some(receipt)).await?,
        }
        let keeps_receipts = resume != Resume::Untracked;
        if let Some(why) =
            lease::refusal(&self.plugins.plugin).filter(|_| keeps_receipts && self.context.lease.is_some())
        {
            return Err(Interruption::Problem(Problem::new(Cause::SinkFailed, why)));
        }
        self.session = Some(Session {
            knows_tables: inspection.is_some() && self.plugins.plugin.module.sweeps(),
            epoch: receipt::epoch(&self.store)?,
            salt: self.store.salt()?,
            keeps_receipts,
        });
        Ok(keeps_receipts)
    }

    /// A host that was frozen must not fence its successor by opening, nor send what no epoch would stop.
    pub(super) fn require_lease(&self) -> Outcome {
        if self.context.lease.as_ref().is_none_or(|lease| lease.is_fresh()) {
            return Ok(());
        }
        let detail = format!("{} waits until this host has renewed its lease", self.part);
        Err(Interruption::Problem(Problem::new(Cause::Unavailable, detail)))
    }

    async fn agree(&mut self, held: Option<&str>) -> Outcome {
        let known = self.progress();
        let verdict = receipt::judge(&self.store, &known, held)?;
        match (verdict.problem(&self.part.name), verdict) {
            (Some(problem), Verdict::Lost) => {
                self.give_up(known.delivered, problem, "its target lost what had been committed to it").await?;
                self.advance(Progress { receipt: None, ..known });
            }
            (Some(problem), _) => return Err(Interruption::Problem(problem)),
            (None, Verdict::Ahead(delivered)) => {
                self.advance(Progress { delivered, receipt: held.map(|returned| as_given(returned).0.into()) })
            }
            (None, _) => {}
        }
        Ok(())
    }

    /// The ledger must know before the sink makes the table again.
    async fn note_vanished(&mut self, tables: &[Batch], exist: Vec<Option<bool>>) -> Outcome {
        if !exist.contains(&Some(false)) {
            return Ok(());
        }
        let (view, progress) = (View::read(&self.store)?, self.progress());
        let is_news = |table: &Batch| {
            view.ledger.copies().get(&self.copy_of(table)).is_some_and(|copy| {
                copy.sources.contains_key(&table.source.name.to_string())
                    && receipt::was_created(copy, &progress)
                    && !copy.is_stale_because(receipt::VANISHED)
            })
        };
        let missing = tables.iter().zip(exist).filter(|(table, exists)| *exists == Some(false) && is_news(table));
        let mut missing: Vec<_> = missing.map(|(table, _)| self.copy_of(table)).collect();
        missing.dedup();
        if missing.is_empty() {
            Ok(())
        } else {
            // The loss came before the next entry, so a resync that begins with that one mends it.
            self.mark_stale(missing, progress.delivered, receipt::VANISHED, Response::Policy).await
        }
    }

    pub(super) async fn look_for_new_tables(&mut self, entry: &Entry) -> Outcome {
        if !self.session.as_ref().is_some_and(|session| session.knows_tables) {
            return Ok(());
        }
        let new = self.tables.new_among(&entry.batches);
        self.look_for(&new).await?;
        self.tables.add(new);
        Ok(())
    }

    async fn look_for(&mut self, tables: &[Batch]) -> Outcome {
        if !tables.is_empty()
            && let Some(inspection) = self.plugins.inspect(&self.receipt_name, tables).await?
        {
            self.note_vanished(tables, inspection.tables.iter().map(|table| table.exists).collect()).await?;
        }
        Ok(())
    }

    /// None while it has writes that are not committed.
    pub fn next_look(&self) -> Option<tokio::time::Instant> {
        self.tables.next_look().filter(|_| !self.is_waiting())
    }

    pub async fn look_again(&mut self) -> Outcome {
        let (supervisor, tables) = (self.context.supervisor.clone(), self.tables.take_turn());
        let _busy = supervisor.busy(&self.part);
        let outcome = self.look_for(&tables).await;
        self.tables.rest();
        outcome
    }
}
