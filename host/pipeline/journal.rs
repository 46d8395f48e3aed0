//! All that one commit of the state file holds: entries, the checkpoint, the ledger and requests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;

use super::command::{RESYNC_AT_START, require_all_feeders};
use super::ledger::{CopyId, Layout, Ledger, READ_IN_PART, Response, Trust, awaits_resync, resync_command};
use super::outbox::{Appender, Outbox};
use super::plan::{Past, Planned};
use super::positions::Tracker;
use super::spec::{OnStale, exclude};
use super::versions::LoadedPipeline;
use super::worker::SEND_AGAIN;
use super::{paused_tables, source_state};
use crate::event::{Batch, Notice};
use crate::source::{self, Pause, Request, Resync, Window};
use crate::store::{DeadLetter, Store};

pub struct Journal {
    pub store: Store,
    pub appender: Appender,
    pub ledger: Ledger,
    pub source: source::State,
    pub tracker: Tracker,
    /// Empty until the source has announced its tables.
    layout: Layout,
    /// To be passed to the source once they are committed.
    unsent: Vec<(i64, Request)>,
    paused: BTreeMap<String, Pause>,
}

fn with_notice(batches: &[Batch], notice: Notice) -> impl Iterator<Item = (String, &Batch)> {
    batches.iter().filter(move |batch| batch.notice == Some(notice)).map(|batch| (batch.source.name.to_string(), batch))
}

impl Journal {
    pub fn open(store: Store) -> Result<Self> {
        store.ensure_salt().and_then(|()| store.commit())?;
        let (appender, mut ledger, source) = (Appender::open(&store)?, Ledger::load(&store)?, source_state(&store)?);
        appender.outbox.set_proofs(ledger.proofs());
        // Commands change the state while no host runs.
        ledger.review(|_, _| true);
        Ok(Journal {
            tracker: Tracker::open(&store)?,
            paused: paused_tables(&source),
            layout: Layout::default(),
            unsent: Vec::new(),
            store,
            appender,
            ledger,
            source,
        })
    }

    pub fn outbox(&self) -> &Arc<Outbox> {
        &self.appender.outbox
    }

    pub fn paused(&self) -> &BTreeMap<String, Pause> {
        &self.paused
    }

    pub fn past(&self) -> Past<'_> {
        Past { store: &self.store, ledger: self.ledger.clone(), source: &self.source, head: self.appender.head() }
    }

    /// Goes back to the last commit.
    pub fn roll_back(&mut self) -> Result<()> {
        self.store.roll_back()?;
        self.appender.roll_back(&self.store)?;
        (self.ledger, self.source) = (Ledger::load(&self.store)?, source_state(&self.store)?);
        self.tracker.roll_back(&self.store)?;
        self.ledger.review(|_, _| true);
        (self.paused, self.layout, self.unsent) = (paused_tables(&self.source), Layout::default(), Vec::new());
        Ok(())
    }

    /// Returns the requests that the source has yet to hear of. `Appender::publish` lets the sinks go on.
    pub fn commit(&mut self, may_renew_receipts: bool) -> Result<Vec<(i64, Request)>> {
        let has_new_proofs = self.ledger.prove(&self.store, &self.source.tables, self.appender.head())?;
        if has_new_proofs {
            self.tracker.renew();
        }
        let is_between = self.source.stream.as_ref().is_some_and(|stream| stream.cursor.between_transactions());
        if may_renew_receipts && is_between && self.appender.is_whole() && self.tracker.take_renewal() {
            self.appender.append_empty(&self.store)?;
        }
        self.ledger.save(&self.store)?;
        self.appender.commit(&self.store)?;
        if has_new_proofs {
            self.outbox().set_proofs(self.ledger.proofs());
        }
        Ok(std::mem::take(&mut self.unsent))
    }

    /// No receipt may vouch for a copy that lacks an event.
    pub fn add_dead_letter(&mut self, letter: &DeadLetter, sink: Option<&str>, event_id: Option<&str>) -> Result<()> {
        let source = letter.event.source.name.to_string();
        self.ledger.review(|(of, _), copy| {
            copy.proof.is_some() && sink.is_none_or(|only| only == of) && copy.sources.contains_key(&source)
        });
        self.store.add_dead_letter(letter, sink, event_id)
    }

    pub fn has_uncommitted(&self) -> bool {
        self.store.has_uncommitted() || !self.ledger.is_saved()
    }

    pub fn send_later(&mut self, requests: impl IntoIterator<Item = (i64, Request)>) {
        self.unsent.extend(requests);
    }

    /// Enters a plan that has been accepted.
    pub fn announce(&mut self, Planned { ledger, layout, schemas, .. }: Planned, whole: bool) -> Result<()> {
        let mut feeders = BTreeMap::<String, BTreeSet<String>>::new();
        for batch in &schemas {
            feeders.entry(batch.table.name.to_string()).or_default().insert(batch.source.name.to_string());
        }
        feeders.retain(|_, sources| sources.len() > 1);
        self.store.set_fact("merges", &feeders)?;
        self.store.clear_unverified_sinks()?;
        let (pending, resyncs_stale) = (self.store.requests()?, self.store.fact(RESYNC_AT_START)? == Some(true));
        let asked = self.ledger.select(|id, copy| awaits_resync(&pending, id, copy));
        (self.ledger, self.layout) = (ledger, layout);
        // A sink finds a vanished table for itself, when it gets there.
        self.ledger.news.retain(|(_, reason)| reason != super::receipt::VANISHED);
        for (id, _) in self.ledger.news.clone().into_iter().filter(|(id, _)| resyncs_stale || asked.contains(id)) {
            // All that a resync does for a copy that has left is to stop listing it.
            match self.ledger.edit(&id) {
                copy if copy.has_left() => copy.trust = Trust::Right,
                copy => copy.respond(Response::Resync),
            }
        }
        if resyncs_stale {
            self.store.set_fact(RESYNC_AT_START, &false)?;
        }
        // What a recovery has left to do is seen to with the next window, as for any copy that is edited.
        let has_work = self.ledger.select(|_, copy| copy.response().is_some_and(|next| next != Response::Nothing));
        has_work.iter().chain(&self.ledger.sweeps_due()).for_each(|id| _ = self.ledger.edit(id));
        self.appender.positions = self.tracker.now();
        self.appender.append(&self.store, schemas, whole)
    }

    /// Enters a window, given what the plugins made of it.
    pub fn record(&mut self, pipeline: &LoadedPipeline, window: &Window, mut outputs: Vec<Batch>) -> Result<()> {
        window.drift.iter().for_each(|drift| self.ledger.drifted(pipeline, drift));
        let newly_paused = self.pause(window);
        let has_notices = window.batches.iter().any(|batch| batch.notice.is_some());
        if has_notices {
            self.truncate(pipeline, window, &mut outputs)?;
        }
        if has_notices || !newly_paused.is_empty() {
            self.finish_sweeps(pipeline, window.whole)?;
            self.begin(window)?;
        }
        self.tracker.skip(pipeline, &mut outputs);
        self.withhold(pipeline, &mut outputs);
        if let Some(checkpoint) = &window.checkpoint {
            self.tracker.advance(&self.store, pipeline, &mut self.ledger, &checkpoint.stream)?;
        }
        self.appender.positions = self.tracker.now();
        self.appender.append(&self.store, outputs, window.whole)?;
        for (source, batch) in with_notice(&window.batches, Notice::SnapshotEnd) {
            self.ledger.end_snapshot(&source, &batch.audience, self.appender.head());
        }
        if !self.ledger.is_saved() {
            self.finish_sweeps(pipeline, window.whole)?;
        }
        let Some(checkpoint) = &window.checkpoint else { return Ok(()) };
        self.store.set_fact("stream", &checkpoint.stream)?;
        self.ledger.position = checkpoint.stream.position();
        self.source.stream = Some(checkpoint.stream.clone());
        for (id, state) in &checkpoint.tables {
            self.store.set_table(*id, state.as_ref())?;
            if let Some(old) =
                self.source.tables.get(id).filter(|old| state.as_ref().is_none_or(|new| new.layout != old.layout))
            {
                let name = old.name.to_string();
                self.ledger.review(|_, copy| copy.sources.contains_key(&name));
            }
            match state {
                Some(state) => self.source.tables.insert(*id, state.clone()),
                None => self.source.tables.remove(id),
            };
        }
        if !checkpoint.tables.is_empty() && (!self.paused.is_empty() || !newly_paused.is_empty()) {
            self.paused = paused_tables(&self.source);
        }
        window.fulfils.iter().try_for_each(|&request| self.store.fulfil(request))?;
        if !window.fulfils.is_empty() && !self.store.has_requests()? {
            self.ledger.review(|_, copy| copy.proof.is_none());
        }
        // Without a copy to go stale, nothing else would bring the table back.
        for table in newly_paused.into_iter().filter(|_| pipeline.spec.on_stale == OnStale::Resync) {
            if self.ledger.fed_by(&table, &None).iter().all(|id| self.ledger.copies()[id].response().is_none()) {
                let audience = Some(pipeline.spec.sinks.iter().map(|sink| sink.plugin.name.clone()).collect());
                self.request(Resync { tables: vec![table], audience, in_one_piece: Vec::new() })?;
            }
        }
        Ok(())
    }

    /// Returns the tables that this window pauses.
    fn pause(&mut self, window: &Window) -> Vec<String> {
        let tables =
            window.checkpoint.iter().flat_map(|checkpoint| &checkpoint.tables).filter_map(|(_, table)| table.as_ref());
        let mut newly = Vec::new();
        for (name, pause) in tables.filter_map(|table| Some((table.name.to_string(), table.paused()?))) {
            if !self.paused.contains_key(&name) {
                self.ledger.paused(&name, pause);
                newly.push(name);
            }
        }
        newly
    }

    fn truncate(&mut self, pipeline: &LoadedPipeline, window: &Window, outputs: &mut [Batch]) -> Result<()> {
        let sources: Vec<_> = with_notice(&window.batches, Notice::Truncate).map(|(source, _)| source).collect();
        if sources.is_empty() {
            return Ok(());
        }
        require_all_feeders(&self.store, &sources)?;
        sources.iter().for_each(|source| self.ledger.interrupt(source));
        self.finish_sweeps(pipeline, window.whole)?;
        let (sequence, last_letter) = (self.appender.head() + 1, self.store.last_dead_letter()?);
        for batch in outputs.iter_mut().filter(|batch| batch.notice == Some(Notice::Truncate)) {
            let shared = batch
                .table
                .key_positions()
                .into_iter()
                .any(|at| batch.table.columns[at].properties.iter().any(|(name, _)| name == "owner"));
            for sink in pipeline.spec.sinks.iter().filter(|sink| sink.takes(batch)).collect::<Vec<_>>() {
                let id = (sink.plugin.name.clone(), batch.table.name.to_string());
                // A database sink that knows nothing of sweeps knows nothing of whose a row is.
                if shared && sink.plugin.grants.sql.is_some() && !pipeline.plugins[&id.0].plugin.module.sweeps() {
                    exclude(batch, &id.0, &pipeline.spec.sinks);
                    self.ledger.mark_stale(
                        &id,
                        "it was not emptied, since its sink would remove other sources' rows too",
                        Response::Nothing,
                    );
                } else if pipeline.spec.kafka.is_none() {
                    self.ledger.truncate(&id, sequence, last_letter);
                }
            }
        }
        Ok(())
    }

    fn begin(&mut self, window: &Window) -> Result<()> {
        let mut begins: BTreeMap<_, _> = with_notice(&window.batches, Notice::SnapshotBegin).collect();
        if begins.is_empty() {
            return Ok(());
        }
        let all: BTreeSet<_> = begins.keys().cloned().collect();
        for (_, request) in self.store.requests()?.into_iter().filter(|(id, _)| window.fulfils.contains(id)) {
            let Request::Resync(resync) = request else { continue };
            let begun = resync.tables.iter().filter(|name| all.contains(*name)).cloned().collect();
            begins.retain(|name, _| !resync.tables.contains(name));
            let (sequence, last_letter) = (self.appender.head() + 1, self.store.last_dead_letter()?);
            for id in self.ledger.begin_resync(&resync, &begun, sequence, last_letter) {
                self.mark(&id, Notice::SweepBegin)?;
                // Each has an entry of its own, and the resync mends whatever its sink finds before that.
                self.ledger.edit(&id).restarted = self.appender.head();
            }
        }
        let after = window
            .checkpoint
            .iter()
            .flat_map(|checkpoint| &checkpoint.tables)
            .filter_map(|(id, table)| Some((*id, table.as_ref()?)));
        let after: BTreeMap<_, _> = after.collect();
        for (source, batch) in begins {
            let repeats = after.get(&batch.source.object_id).is_some_and(|table| !table.has_sent_nothing());
            self.ledger.begin_snapshot(&source, &batch.audience, repeats);
        }
        Ok(())
    }

    /// A copy that is not announced now has its sweep ended when it next is.
    fn finish_sweeps(&mut self, pipeline: &LoadedPipeline, whole: bool) -> Result<()> {
        for id in self
            .ledger
            .sweeps_due()
            .into_iter()
            .filter(|id| whole && self.layout.0.contains_key(id))
            .collect::<Vec<_>>()
        {
            let mut sources = self.layout.0[&id].schemas.iter().map(|schema| &schema.source.name);
            if let Some(partial) = sources.find(|name| !pipeline.spec.source.reads_whole(name)) {
                let reason = format!("{READ_IN_PART} of {partial}, so its resync deleted none");
                self.ledger.mark_stale(&id, &reason, Response::Nothing);
            }
            self.mark(&id, Notice::SweepFinish)?;
            self.ledger.end_sweep(&id, self.appender.head());
        }
        Ok(())
    }

    fn mark(&mut self, id: &CopyId, notice: Notice) -> Result<()> {
        let schemas = self.layout.0.get(id).map_or(&[][..], |wanted| &wanted.schemas);
        let marked =
            |schema: &Batch| Batch { notice: Some(notice), audience: Some(vec![id.0.clone()]), ..schema.clone() };
        self.appender.append(&self.store, schemas.iter().map(marked).collect(), true)
    }

    fn withhold(&self, pipeline: &LoadedPipeline, outputs: &mut Vec<Batch>) {
        for batch in outputs.iter_mut().filter(|batch| batch.table.key.is_empty()) {
            for sink in &pipeline.spec.sinks {
                if self.ledger.withholds(&sink.plugin.name, batch) {
                    exclude(batch, &sink.plugin.name, &pipeline.spec.sinks);
                }
            }
        }
        outputs.retain(|batch| batch.audience.as_ref().is_none_or(|sinks| !sinks.is_empty()));
    }

    fn request(&mut self, resync: Resync) -> Result<()> {
        let request = Request::Resync(resync);
        self.unsent.push((self.store.add_request(&request, None)?, request));
        Ok(())
    }

    /// Warns of the copies that have gone stale, and asks for the resyncs that need no operator.
    pub fn respond(&mut self, pipeline: &LoadedPipeline) -> Result<()> {
        for (id, reason) in std::mem::take(&mut self.ledger.news) {
            let is_fed = self.ledger.copies().get(&id).is_some_and(|copy| !copy.has_left());
            let remedy = is_fed.then(|| match pipeline.spec.kafka {
                Some(_) => format!(". {SEND_AGAIN}"),
                None => format!(". Run: {}", resync_command(&pipeline.spec.source.label, &id)),
            });
            tracing::warn!("{} in {} is stale: {reason}{}", id.1, id.0, remedy.unwrap_or_default());
        }
        let by_policy = pipeline.spec.on_stale == OnStale::Resync;
        let due = self.ledger.select(|_, copy| {
            let wanted =
                copy.response() == Some(Response::Resync) || by_policy && copy.response() == Some(Response::Policy);
            wanted && (copy.can_be_read_again() || copy.sources.keys().any(|name| self.paused.contains_key(name)))
        });
        due.iter().for_each(|id| self.ledger.edit(id).respond(Response::Nothing));
        if due.is_empty() {
            return Ok(());
        }
        let pending = self.store.requests()?;
        let due: Vec<_> =
            due.into_iter().filter(|id| !awaits_resync(&pending, id, &self.ledger.copies()[id])).collect();
        self.ledger.requests(&due, &[], &[]).into_iter().try_for_each(|resync| self.request(resync))
    }
}
