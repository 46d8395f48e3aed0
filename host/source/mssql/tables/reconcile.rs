//! Brings the state into line with the catalog, the selection and the requests.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::time::Instant;

use super::admit::{Reading, Situation, Stage};
use super::decide::Decisions;
use super::examine::examine;
use super::set::Tables;
use crate::event::{Batch, Lsn, Notice};
use crate::source::mssql::catalog::Catalog;
use crate::source::mssql::faults::Part;
use crate::source::mssql::history::Place;
use crate::source::mssql::policy::{Policy, ServerError};
use crate::source::mssql::server::{InstanceChange, Server};
use crate::source::mssql::shape::Shape;
use crate::source::mssql::state::TableState;
use crate::source::mssql::status::TableStatus;

/// A check costs the server a little for each table, so an idle pipeline with many checks less often.
const IDLE_CHECK: Duration = Duration::from_secs(1);
const IDLE_CHECK_A_TABLE: Duration = Duration::from_millis(20);
/// For what the catalog's version doesn't show: grants, masks, and which partitions have rows.
const REFRESH: Duration = Duration::from_secs(300);

impl Tables {
    /// Takes up a new connection's catalog and place in the log.
    pub async fn resume<S: Server>(&mut self, server: &mut S, catalog: Catalog, place: Place) -> Result<()> {
        (self.catalog, self.checked, self.refresh_at) = (catalog, Instant::now(), Instant::now() + REFRESH);
        self.reconcile_at(server, place).await
    }

    pub async fn reconcile<S: Server>(&mut self, server: &mut S) -> Result<()> {
        self.reconcile_at(server, self.here()).await
    }

    /// Says whether what was just read can be trusted, and follows the catalog where it can't.
    /// Cleanup moves the low mark before it deletes, so this comes after reading.
    pub async fn confirm_reads<S: Server>(&mut self, server: &mut S) -> Result<bool> {
        let version = server.catalog_version().await?;
        if !version.same_catalog(&self.catalog.version) {
            return self.refresh(server).await.map(|()| false);
        }
        (self.catalog.version, self.checked) = (version, Instant::now());
        let cleaned = self.read().any(|(state, _)| self.catalog.version.cleaned_past(state, self.cursor()).is_some());
        if cleaned { self.reconcile(server).await.map(|()| false) } else { Ok(true) }
    }

    /// Looks at the catalog if nothing else has for a while, which is at least `least`.
    pub async fn keep_up<S: Server>(&mut self, server: &mut S, least: Duration) -> Result<()> {
        if self.refresh_at <= Instant::now() {
            self.refresh(server).await?;
        } else if self.checked.elapsed()
            > IDLE_CHECK.max(least).max(IDLE_CHECK_A_TABLE * self.catalog.version.instances.len() as u32)
        {
            self.confirm_reads(server).await?;
        }
        Ok(())
    }

    /// The capture instances to add and drop. It waits until the state that needs none of the dropped
    /// is stored.
    pub async fn take_instance_changes(&mut self) -> Result<Vec<InstanceChange>> {
        if self.instance_changes.iter().any(|change| matches!(change, InstanceChange::Drop { .. })) {
            self.out.wait_until_stored().await?;
        }
        Ok(std::mem::take(&mut self.instance_changes))
    }

    pub fn refresh_in(&mut self, delay: Duration) {
        self.refresh_at = self.refresh_at.min(Instant::now() + delay);
    }

    pub async fn refresh<S: Server>(&mut self, server: &mut S) -> Result<()> {
        let catalog = server.catalog().await?;
        self.resume(server, catalog, self.here()).await
    }

    fn here(&self) -> Place {
        Place { stream: self.out.stream.clone(), restored: None }
    }

    /// Changes nothing where there is a problem.
    async fn reconcile_at<S: Server>(&mut self, server: &mut S, Place { stream, restored }: Place) -> Result<()> {
        let mut situation = Situation {
            options: &self.options,
            catalog: &self.catalog,
            stream: &stream,
            tables: self.out.tables(),
            requests: &self.requests,
            stage: self.stage,
            refused: self.faults.given_up.clone(),
            restored,
        };
        let decisions = examine(server, &mut situation).await?;
        if !decisions.problems.is_empty() {
            bail!("{}", decisions.problems.join("\n"));
        }
        self.faults.given_up.clear();
        let reshaped = self.pause(&decisions).await?;
        self.out.stream = stream;
        self.apply(decisions, reshaped).await?;
        let unstarted = |(state, _): &(&TableState, _)| {
            state.is_streamed() && state.joined != Lsn::ZERO && self.catalog.version.start(&state.instance).is_none()
        };
        let Some((_, shape)) = self.read().find(unstarted) else { return Ok(()) };
        Err(ServerError::raised(Policy::Reload, "its capture instance has no start LSN"))
            .context(Part::Changes.of(shape))
    }

    /// Pauses go first and alone, so that the pipeline can stop on one before anything else has changed.
    async fn pause(&mut self, decisions: &Decisions) -> Result<bool> {
        let mut any_was_read = false;
        for (&id, state) in &decisions.paused {
            let replaced = |other: &&i32| self.state(**other).is_some_and(|other| other.name == state.name);
            if let Some(&replaced) = decisions.gone.iter().find(replaced) {
                self.out.set_table(replaced, None);
            }
            any_was_read |= self.shapes.remove(&id).is_some();
            self.set_state(id, state.clone(), false);
        }
        if self.out.has_news() {
            self.out.send_with_checkpoint(Vec::new()).await?;
        }
        Ok(any_was_read)
    }

    async fn apply(&mut self, mut decisions: Decisions, mut reshaped: bool) -> Result<()> {
        reshaped |= self.stage != Stage::Running || !decisions.gone.is_empty();
        for &id in &decisions.gone {
            if let Some(name) = self.state(id).map(|state| state.name.clone()) {
                tracing::warn!("{name} has left the pipeline");
                self.out.stream.departed.push(name);
            }
            self.out.set_table(id, None);
            self.shapes.remove(&id);
            self.status.lock().tables.remove(&id);
        }
        self.out.stream.departed.retain(|name| !decisions.has_table(name));
        let (mut truncates, mut begins) = (Vec::new(), Vec::new());
        for (id, Reading { state, shape, begins: beginning, truncates: truncating, .. }) in decisions.read {
            let (old, before) = (self.shape(id), self.state(id));
            log_change(old, &shape, before, &state);
            reshaped |= old.is_none_or(|old| (&old.table, &old.source) != (&shape.table, &shape.source));
            truncates.extend(truncating.then(|| shape.notice(Notice::Truncate)));
            if let Some(snapshot) = state.snapshot().filter(|_| beginning) {
                begins.push(Batch { audience: snapshot.audience.clone(), ..shape.notice(Notice::SnapshotBegin) });
            }
            // Chunks that were read before a change of layout may hold rows that it rewrote.
            if beginning || old != Some(&shape) || before.is_none_or(|before| before.layout != state.layout) {
                self.shapes.insert(id, shape);
            }
            self.set_state(id, state, beginning);
        }
        let warnings = BTreeSet::from_iter(std::mem::take(&mut decisions.warnings));
        warnings.difference(&self.warned).for_each(|warning| tracing::warn!("{warning}"));
        self.requests.retain(|(id, _)| !decisions.served.contains(id));
        self.out.fulfilled.extend(decisions.served);
        self.out.drift.extend(decisions.drift);
        (self.stage, self.warned, self.instance_changes) = (Stage::Running, warnings, decisions.instance_changes);
        if reshaped {
            self.out.announce(self.shapes.values().map(|shape| shape.notice(Notice::Schema)).collect()).await?;
        }
        if reshaped || self.out.has_news() {
            self.out.send_part(truncates).await?;
            self.out.send_with_checkpoint(begins).await?;
        }
        Ok(())
    }

    fn set_state(&mut self, id: i32, state: TableState, snapshot_begins: bool) {
        let mut status = self.status.lock();
        let status = status.tables.entry(id).or_default();
        if snapshot_begins {
            *status = TableStatus { changes: status.changes, ..TableStatus::default() };
        }
        (status.name, status.snapshotting, status.streaming) =
            (state.name.clone(), state.snapshot().is_some(), state.is_streamed());
        self.out.set_table(id, Some(state));
    }
}

fn log_change(old: Option<&Arc<Shape>>, new: &Shape, before: Option<&TableState>, state: &TableState) {
    let (name, instance) = (&new.table.name, &new.instance);
    if old.is_none() {
        let what = if state.snapshot().is_some() { "snapshot, then changes" } else { "changes" };
        tracing::info!("{name}: {what} from the capture instance {instance}");
    }
    if let Some(before) = before.filter(|before| before.is_streamed() && before.instance.name != *instance) {
        tracing::info!("{name}: reading the capture instance {instance}; {} can be dropped", before.instance.name);
    }
    if new.source.current_name != *name && old.is_none_or(|old| old.source != new.source) {
        tracing::warn!("{name} is now called {}. Its events keep the old name", new.source.current_name);
    }
}
