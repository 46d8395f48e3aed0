//! The lease that a host holds while it runs a pipeline which has standbys.
//!
//! It only picks who tries. What shuts a host out of a target is the epoch in its receipt.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

use super::receipt_text::ReceiptText;
use super::spec::Pipeline;
use super::versions::Swap;
use crate::plugin::Plugin;
use crate::source::{LeaseRow, LeaseTable};

const BEATS_A_TIMEOUT: u32 = 5;
/// For one question to the server. A silent connection must be given up well within the timeout.
const LEAST_PATIENCE: Duration = Duration::from_secs(5);
pub const LOST: &str = "another host has taken over this pipeline's lease";

/// What the next host needs that no target can tell it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Note {
    /// Whether any host has run the pipeline under this lease.
    pub has_run: bool,
    /// The holder's `standby.timeout`, which its heartbeat is paced by.
    pub timeout: Duration,
    /// For the sinks that keep none of their own.
    pub receipts: BTreeMap<String, String>,
    pub swaps: Vec<Swap>,
}

impl Note {
    pub fn of(row: &LeaseRow) -> Result<Self> {
        let text = if row.note.is_empty() { "{}" } else { &row.note };
        serde_json::from_str(text).context("this pipeline's row of dbo.lsnpipe_lease is damaged. Delete it")
    }
}

/// Why a sink that keeps receipts can't have a standby, if it can't. Only SQL and Kafka commit on a condition.
pub fn refusal(sink: &Plugin) -> Option<String> {
    (sink.grants.sql.is_none() && sink.grants.kafka.is_none()).then(|| {
        format!(
            "the sink {} can't have a standby, since nothing would keep two hosts from writing to its target at \
             once. Give it a pipeline of its own, or run without --standby",
            sink.name
        )
    })
}

/// The lease's one row has no room for the positions of every unit.
pub fn untracked_in_unit(sink: &str) -> String {
    format!(
        "with many databases, a standby needs sinks that keep receipts in SQL or Kafka, and the sink {sink} doesn't. \
         Give it a pipeline of its own, or run without --standby"
    )
}

/// The lease's table, connected again whenever a question fails or goes unanswered.
#[derive(Default)]
pub struct Line(Option<LeaseTable>);

#[derive(Debug)]
pub struct Silence(Duration);

impl std::fmt::Display for Silence {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "SQL Server did not answer in {:?}", self.0)
    }
}

impl Line {
    pub async fn read(&mut self, pipeline: &Pipeline) -> Result<LeaseRow> {
        let mut table = self.take(pipeline).await?;
        let row = patiently(pipeline, table.read_or_create()).await?;
        self.0 = Some(table);
        Ok(row)
    }

    async fn write(&mut self, pipeline: &Pipeline, holder: &str, row: &LeaseRow) -> Result<bool> {
        let mut table = self.take(pipeline).await?;
        let was_held = patiently(pipeline, table.write(holder, row)).await?;
        self.0 = Some(table);
        Ok(was_held)
    }

    async fn take(&mut self, pipeline: &Pipeline) -> Result<LeaseTable> {
        match self.0.take() {
            Some(table) => Ok(table),
            None => {
                let options = pipeline.with_fresh_secrets().source;
                patiently(pipeline, LeaseTable::connect(&options, &pipeline.name)).await
            }
        }
    }
}

async fn patiently<T>(pipeline: &Pipeline, question: impl Future<Output = Result<T>>) -> Result<T> {
    let patience = LEAST_PATIENCE.max(pipeline.standby_timeout / 3);
    tokio::time::timeout(patience, question).await.map_err(|_| anyhow!(Silence(patience)))?
}

pub struct Lease {
    holder: String,
    timeout: Duration,
    pipeline: Mutex<Arc<Pipeline>>,
    note: Mutex<Note>,
    /// The row as it was last written. Writes go one at a time, each with the note as it then is.
    written: tokio::sync::Mutex<(Line, LeaseRow)>,
    /// When the last write that succeeded was sent.
    renewed: Mutex<Instant>,
    is_lost: watch::Sender<bool>,
}

impl Lease {
    /// None where the row is no longer as it was seen. The heartbeat goes on for as long as the lease is kept.
    pub async fn take(
        pipeline: &Pipeline,
        line: &mut Line,
        seen: &LeaseRow,
        holder: &str,
    ) -> Result<Option<Arc<Self>>> {
        let (note, began) = (Note { timeout: pipeline.standby_timeout, ..Note::of(seen)? }, Instant::now());
        let row = LeaseRow { holder: holder.into(), beat: seen.beat + 1, note: serde_json::to_string(&note)?, ..*seen };
        if !line.write(pipeline, &seen.holder, &row).await? {
            return Ok(None);
        }
        let lease = Arc::new(Lease {
            holder: holder.into(),
            timeout: pipeline.standby_timeout,
            pipeline: Arc::new(pipeline.clone()).into(),
            note: note.into(),
            written: (std::mem::take(line), row).into(),
            renewed: began.into(),
            is_lost: watch::Sender::new(false),
        });
        tokio::spawn(beat(Arc::downgrade(&lease), lease.timeout / BEATS_A_TIMEOUT));
        Ok(Some(lease))
    }

    async fn write(&self, change: impl FnOnce(&mut LeaseRow)) -> Result<()> {
        let (line, row) = &mut *self.written.lock().await;
        let (pipeline, began) = (self.pipeline.lock().clone(), Instant::now());
        (row.beat, row.note) = (row.beat + 1, serde_json::to_string(&*self.note.lock())?);
        change(row);
        if !line.write(&pipeline, &self.holder, row).await.context("can't renew the lease")? {
            self.is_lost.send_replace(true);
            bail!(LOST);
        }
        *self.renewed.lock() = began;
        Ok(())
    }

    pub fn note(&self) -> Note {
        self.note.lock().clone()
    }

    pub async fn epoch(&self) -> u32 {
        self.written.lock().await.1.epoch.try_into().unwrap_or(0)
    }

    /// From here on, a state file with an earlier epoch is out of date.
    pub async fn begin(&self, epoch: u32) -> Result<()> {
        self.note.lock().has_run = true;
        self.write(|row| row.epoch = epoch.into()).await
    }

    /// While this holds, no standby has yet taken this host for dead.
    pub fn is_fresh(&self) -> bool {
        !*self.is_lost.borrow() && self.renewed.lock().elapsed() < self.timeout
    }

    /// Resolves to whether it was lost, and not merely dropped.
    pub fn lost(&self) -> impl Future<Output = bool> + use<> {
        let mut is_lost = self.is_lost.subscribe();
        async move { is_lost.wait_for(|&is_lost| is_lost).await.is_ok() }
    }

    /// It goes with the next heartbeat.
    pub fn keep_receipt(&self, sink: &str, receipt: &ReceiptText) {
        self.note.lock().receipts.insert(sink.into(), receipt.to_string());
    }

    /// Before a sink is told to empty a table: its last receipt must no longer vouch for any copy.
    pub async fn withdraw_fingerprints(&self, sink: &str) -> Result<()> {
        let kept = self.note.lock().receipts.get(sink).and_then(|text| ReceiptText::parse(text));
        let Some(mut receipt) = kept else { return Ok(()) };
        receipt.contents.fingerprints.clear();
        self.keep_receipt(sink, &receipt);
        self.write(|_| {}).await
    }

    /// Before swaps take effect: a standby must know of each that may have.
    pub async fn expect(&self, swaps: Vec<Swap>) -> Result<()> {
        let known = self.note().swaps;
        let new: Vec<_> = swaps.into_iter().filter(|swap| !known.contains(swap)).collect();
        if new.is_empty() {
            return Ok(());
        }
        self.note.lock().swaps.extend(new);
        self.write(|_| {}).await.context("a standby could not be told of the swap")
    }

    /// After a change, or its refusal: this is the pipeline that runs.
    pub async fn follow(&self, pipeline: &Pipeline, swaps: Vec<Swap>) {
        *self.pipeline.lock() = pipeline.clone().into();
        self.note.lock().receipts.retain(|sink, _| pipeline.sink(sink).is_some());
        let old = std::mem::replace(&mut self.note.lock().swaps, swaps.clone());
        if old != swaps {
            // Otherwise it goes with the next heartbeat.
            let _ = self.write(|_| {}).await;
        }
    }

    /// Lets a standby take over at once. Where this fails, one does after the timeout.
    pub async fn release(&self) {
        if !self.is_lost.send_replace(true) {
            let _ = self.write(|row| row.holder.clear()).await;
        }
    }
}

async fn beat(lease: Weak<Lease>, every: Duration) {
    loop {
        tokio::time::sleep(every).await;
        let Some(lease) = lease.upgrade().filter(|lease| !*lease.is_lost.borrow()) else { return };
        if let Some(error) = lease.write(|_| {}).await.err().filter(|_| !*lease.is_lost.borrow()) {
            tracing::warn!("{error:#}");
        }
    }
}
