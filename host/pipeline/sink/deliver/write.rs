//! Writes one entry to a sink, and sets aside what it fails on where that loses nothing.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Deliverer, Interruption, Outcome};
use crate::event::{Batch, Entry, Kind, Notice};
use crate::pipeline::inbox::Message;
use crate::pipeline::ledger::{Response, View};
use crate::pipeline::now_ms;
use crate::pipeline::spec::OnError;
use crate::plugin::{Delivery, Fault, FaultKind};
use crate::store::{DeadLetter, Progress, Receipt, Stored};

impl Deliverer {
    pub(super) async fn write(&mut self, stored: &Stored, entry: Arc<Entry>, confirmed_events: &mut u64) -> Outcome {
        let sequence = stored.receipt.sequence;
        if let Some(lease) = self.context.lease.as_ref().filter(|_| !self.keeps_receipts()) {
            self.require_lease()?;
            if entry.batches.iter().any(|batch| batch.notice == Some(Notice::Truncate)) {
                lease.withdraw_fingerprints(&self.part.name).await?;
            }
        }
        self.look_for_new_tables(&entry).await?;
        if let Some(notice @ (Notice::SweepBegin | Notice::SweepFinish)) = entry.batches[0].notice {
            return self.sweep(notice, sequence, &entry.batches).await;
        }
        let order = crate::event::Place::order(&entry.batches);
        let mut delivery = Delivery::new(stored.receipt.to_string(), entry.clone(), order, self.format.clone());
        delivery.follows_rejection = self.remainder.has_dead_letter(sequence);
        let (delivery, outcome) = self.plugins.write(delivery).await;
        let count = delivery.confirmed.load(Ordering::Relaxed).min(delivery.order.len());
        if count > 0 && !self.keeps_receipts() {
            let confirmed = &delivery.order[..count];
            *confirmed_events += confirmed
                .iter()
                .filter(|place| entry.batches[place.batch as usize].kinds[place.row as usize] != Kind::UpdateBefore)
                .count() as u64;
            self.remainder.confirm(sequence, &entry, confirmed);
            // Within a large transaction, this is all that keeps a restart from sending it all again.
            if count == delivery.order.len() && outcome.is_ok() && self.progress().delivered + 1 == sequence {
                self.advance(Progress { delivered: sequence, receipt: None });
            }
        }
        match outcome {
            Ok(()) => Ok(()),
            Err(fault) => Err(self.get_past(fault, &stored.receipt, &delivery).await.unwrap_or_else(|other| other)),
        }
    }

    async fn sweep(&mut self, notice: Notice, sequence: i64, tables: &[Batch]) -> Outcome {
        let (id, view) = (self.copy_of(&tables[0]), View::read(&self.store)?);
        let (may_delete, sweeps) = (view.may_sweep(&id, sequence), self.plugins.plugin.module.sweeps());
        self.failed_table = Some(id.1.clone());
        let kept = match self.plugins.instance().await?.filter(|_| sweeps) {
            None => Some("its sink was replaced by one that can't delete".into()),
            Some(sink) if notice == Notice::SweepBegin => sink.begin_sweep(tables).await.map(|()| None)?,
            Some(sink) => sink.finish_sweep(tables, may_delete).await?,
        };
        let has_dead_letters = view.ledger.copies().get(&id).is_some_and(|copy| view.has_dead_letters(&id, copy));
        let kept = kept.filter(|_| may_delete || !sweeps).or_else(|| {
            (notice == Notice::SweepFinish && has_dead_letters).then(|| "some of its rows became dead letters".into())
        });
        match kept {
            Some(why) => {
                self.mark_stale(vec![id], sequence, &format!("its resync deleted nothing: {why}"), Response::Nothing)
                    .await
            }
            None => Ok(()),
        }
    }

    /// Sets aside what the sink failed on, where that loses nothing, or else explains the failure.
    async fn get_past(&mut self, mut fault: Fault, receipt: &Receipt, delivery: &Delivery) -> Outcome<Interruption> {
        let (batches, sequence) = (&delivery.entry.batches, receipt.sequence);
        let place = fault.row.and_then(|row| delivery.order.get(row)).filter(|_| fault.kind == FaultKind::Rejected);
        let suspects = place.map_or(&batches[..], |place| &batches[place.batch as usize..][..1]);
        self.failed_table = suspects
            .iter()
            .map(|batch| &batch.table.name)
            .find(|name| suspects.len() == 1 || fault.message.contains(&name.name))
            .map(ToString::to_string);
        if matches!(fault.kind, FaultKind::Rejected | FaultKind::Fatal) && self.plugins.plugin.module.sweeps() {
            let view = View::read(&self.store)?;
            let copies: Vec<_> = suspects
                .iter()
                .filter(|batch| batch.notice != Some(Notice::Truncate))
                .map(|batch| self.copy_of(batch))
                .filter(|id| view.supersedes(id, sequence))
                .collect();
            if !copies.is_empty() {
                tracing::warn!(
                    "{} failed: {fault}. It goes on without the tables that have left it or are being read again",
                    self.part
                );
                self.mark_stale(
                    copies.clone(),
                    sequence,
                    "its sink skipped changes that it could not apply",
                    Response::Policy,
                )
                .await?;
                self.remainder.skip_tables(sequence, copies.into_iter().map(|(_, table)| table));
                return Ok(Interruption::Again);
            }
        }
        let (Some(place), [batch]) = (place, suspects) else { return Ok(Fault { row: None, ..fault }.into()) };
        let (key, event) = (batch.describe_key(place.row as usize), batch.select(batch.event_at(place.row as usize)));
        if !fault.message.contains(&key) {
            fault.message = format!("{}, the row with {key}: {fault}", batch.table.name);
        }
        if self.spec.on_error == OnError::Stop {
            return Ok(fault.into());
        }
        let (plugin, source_key) = (self.part.name.clone(), &event.source.key);
        let intact =
            source_key.iter().all(|name| event.table.position(name).is_ok() && !event.rewritten.contains(name));
        let key = (intact && !source_key.is_empty())
            .then(|| Batch { audience: Some(vec![plugin.clone()]), ..event.select(0..1) });
        let id = format!("{plugin} {receipt}-{:08x}", event.origins[0].place);
        let letter = DeadLetter { plugin, error: fault.message.clone(), time: now_ms(), event: event.clone(), key };
        self.context.inbox.ask(|reply| Message::DeadLetter(letter.into(), id, reply)).await?;
        tracing::warn!("{}: an event is now a dead letter: {fault}", self.part.name);
        self.remainder.set_aside(sequence, &event);
        Ok(Interruption::Again)
    }
}
