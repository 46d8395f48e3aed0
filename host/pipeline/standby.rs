//! Waits for the lease, and then makes the state folder fit to start from.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::watch;
use tokio::time::Instant;

use super::candidate::{Candidate, PATIENCE};
use super::lease::{self, Lease, Line, Note, Silence};
use super::receipt;
use super::recovery::{Recovered, Recovery};
use super::sink::inspect_apart;
use super::source_state;
use super::spec::{Invalid, Pipeline};
use super::unit::by_key;
use super::units::database_units;
use super::versions::History;
use crate::backoff::backoff;
use crate::source::{LeaseRow, LeaseTable};
use crate::store::{Lock, Store};

const LOOKS_A_TIMEOUT: u32 = 15;

/// What keeps a standby from taking over.
#[derive(Clone, PartialEq)]
pub struct Obstacle {
    /// With nothing in it that a plugin or a target has said.
    pub summary: &'static str,
    detail: String,
}

const UNREACHABLE: &str = "it can't read the lease";
const UNREADY: &str = "it lacks a swapped plugin, or can't read its pipeline file";
const FAILED: &str = "its last try at taking over failed";

pub struct Standby<Load> {
    /// Reads the pipeline file again, which may have changed while this host waited.
    load: Load,
    pipeline: Pipeline,
    holder: String,
    line: Line,
    /// The row as it last changed, and since when it has been seen so without a break.
    seen: Option<(LeaseRow, Instant)>,
    obstacle: watch::Sender<Option<Obstacle>>,
    _mark: Lock,
}

pub struct Takeover {
    pub pipeline: Pipeline,
    pub lease: Arc<Lease>,
    /// None where this host's own state was the newest, or the pipeline is new.
    pub recovered: Option<Recovered>,
}

impl<Load: Fn() -> Result<Pipeline>> Standby<Load> {
    /// Finds now, and not when it is needed, what would keep this pipeline from running here.
    pub async fn new(pipeline: Pipeline, load: Load) -> Result<Self> {
        pipeline.require_database_source("--standby")?;
        require_fit_for_many(&pipeline)?;
        let folder = &pipeline.state;
        let mark = folder.lock()?.and_then(|lock| folder.stand_by(&lock).transpose()).transpose()?;
        let mark = mark.with_context(|| folder.in_use())?;
        let candidate = Candidate::load(&Store::read_or_empty(folder)?, pipeline.clone(), None)?;
        candidate.start_sinks().await?;
        for name in pipeline.sinks.iter().map(|sink| &sink.plugin.name) {
            let plugin = &candidate.pipeline.plugins[name].plugin;
            let Some(refusal) = lease::refusal(plugin) else { continue };
            // One that can't say is refused when it opens.
            let inspection = inspect_apart(plugin.clone(), pipeline.receipt_name(name), Vec::new(), PATIENCE).await;
            if inspection.ok().flatten().is_some_and(|inspection| inspection.tracked) {
                bail!(Invalid(refusal));
            }
        }
        let (holder, obstacle) = (format!("{:016x}", getrandom::u64()?), watch::Sender::default());
        Ok(Standby { load, pipeline, holder, line: Line::default(), seen: None, obstacle, _mark: mark })
    }

    pub fn obstacle(&self) -> watch::Receiver<Option<Obstacle>> {
        self.obstacle.subscribe()
    }

    pub async fn take_over(mut self) -> Result<Takeover> {
        let (mut failures, mut has_read, mut has_waited) = (0, false, false);
        loop {
            let mut pause = self.pipeline.standby_timeout / LOOKS_A_TIMEOUT;
            match self.look().await {
                Err(error) if LeaseTable::may_pass(&error) || error.is::<Silence>() || has_read => {
                    failures += 1;
                    pause = backoff(failures);
                    self.report(Some((UNREACHABLE, error)));
                }
                Err(error) => return Err(error),
                Ok((row, is_free)) => {
                    has_read = true;
                    if !is_free && !std::mem::replace(&mut has_waited, true) {
                        tracing::info!("standing by: another host holds the lease");
                    }
                    match self.require_readiness(&row, is_free) {
                        Err(error) => self.report(Some((UNREADY, error))),
                        Ok(()) if !is_free => {
                            failures = 0;
                            self.report(None);
                        }
                        Ok(()) => match self.try_taking(&row).await {
                            Ok(Some(takeover)) => return Ok(takeover),
                            Ok(None) => {}
                            Err(error) => {
                                failures += 1;
                                pause += backoff(failures);
                                self.report(Some((FAILED, error)));
                            }
                        },
                    }
                }
            }
            tokio::time::sleep(pause).await;
        }
    }

    /// Returns the row, and whether it may be taken.
    async fn look(&mut self) -> Result<(LeaseRow, bool)> {
        // After an outage of the server, the holder gets a whole timeout to come back.
        let before = self.seen.take();
        let row = self.line.read(&self.pipeline).await?;
        let since = before.filter(|(seen, _)| *seen == row).map_or_else(Instant::now, |(_, since)| since);
        self.seen = Some((row.clone(), since));
        let timeout: Duration = Note::of(&row)?.timeout.max(self.pipeline.standby_timeout);
        // No host runs on this folder, so the one that last took the lease from here is dead.
        let is_free = row.holder.is_empty() || row.holder == self.pipeline.state.lease_holder();
        Ok((row, is_free || since.elapsed() >= timeout))
    }

    /// To go on with the file's version of a swapped plugin could send rows that the swap was to hide.
    fn require_readiness(&mut self, row: &LeaseRow, is_free: bool) -> Result<()> {
        let swaps = Note::of(row)?.swaps;
        if is_free || !swaps.is_empty() {
            let fresh = (self.load)()?;
            let Pipeline { name, state, admin_listen, control_listen, .. } = self.pipeline.clone();
            require_fit_for_many(&fresh)?;
            self.pipeline = Pipeline { name, state, admin_listen, control_listen, ..fresh };
        }
        if swaps.is_empty() {
            return Ok(());
        }
        let store = Store::read_or_empty(&self.pipeline.state)?;
        let lacking = History::read(&store, &self.pipeline)?.lacks(&self.pipeline, &swaps)?;
        if lacking.is_empty() || is_newest(&store, row)? {
            return Ok(());
        }
        bail!(
            "another host has swapped {}, and this one would run the pipeline file's version. Write the swap into \
             the file on every host, or roll it back. If that host is gone and the file's version will do, run here: \
             lsnpipe recover {}",
            lacking.join(", "),
            self.pipeline.source.label
        )
    }

    /// None where another host was quicker.
    async fn try_taking(&mut self, row: &LeaseRow) -> Result<Option<Takeover>> {
        let (pipeline, folder) = (self.pipeline.clone(), &self.pipeline.state);
        let lock = folder.lock()?.with_context(|| folder.in_use())?;
        folder.set_lease_holder(&self.holder)?;
        let Some(lease) = Lease::take(&pipeline, &mut self.line, row, &self.holder).await? else { return Ok(None) };
        let prepare = async {
            let store = Store::read_or_empty(folder)?;
            if is_newest(&store, row)? {
                return lease.begin(receipt::epoch(&store)?).await.map(|()| None);
            }
            drop(store);
            if pipeline.has_units() {
                let units = database_units(&pipeline, None);
                return Recovery::take_over_whole(&pipeline, units, &lock, &lease).await.map(|()| None);
            }
            Recovery::take_over(pipeline.clone(), &lock, &lease).await
        };
        match prepare.await {
            Ok(recovered) => Ok(Some(Takeover { pipeline, lease, recovered })),
            Err(error) => {
                lease.release().await;
                Err(error)
            }
        }
    }

    fn report(&self, found: Option<(&'static str, anyhow::Error)>) {
        let obstacle = found.map(|(summary, error)| Obstacle { summary, detail: format!("{error:#}") });
        if self.obstacle.send_replace(obstacle.clone()) != obstacle {
            match obstacle {
                Some(Obstacle { detail, .. }) => tracing::error!("this standby can't take over: {detail}"),
                None => tracing::info!("this standby is ready again"),
            }
        }
    }
}

fn require_fit_for_many(pipeline: &Pipeline) -> Result<()> {
    if !pipeline.has_units() {
        return Ok(());
    }
    if pipeline.standby_database.is_none() {
        bail!(Invalid("with many databases, --standby needs standby.database: the one that holds the lease".into()));
    }
    let mut sinks = pipeline.sinks.iter().map(|sink| &sink.plugin);
    let unfenced = sinks.find(|sink| sink.grants.sql.is_none() && sink.grants.kafka.is_none());
    unfenced.map_or(Ok(()), |sink| bail!(Invalid(lease::untracked_in_unit(&sink.name))))
}

/// Whether this state has run, and no other host has taken over since.
fn is_newest(store: &Store, row: &LeaseRow) -> Result<bool> {
    let epoch = i64::from(receipt::epoch(store)?);
    Ok(epoch >= row.epoch && (epoch > 0 || source_state(store)?.stream.is_some() || by_key(store)?.is_some()))
}
