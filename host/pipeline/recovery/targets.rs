//! Reads each target's receipt, and then claims it.

use anyhow::{Context, Result, bail};

use crate::pipeline::candidate::PATIENCE;
use crate::pipeline::lease::Note;
use crate::pipeline::receipt_text::{Contents, Extent, ReceiptText, as_given};
use crate::pipeline::sink::{SinkPlugins, apart, inspect_apart, try_opening};
use crate::pipeline::versions::LoadedPipeline;
use crate::plugin::{Fault, FaultKind, Resume};
use crate::store::{Position, Receipt};

#[derive(Clone, PartialEq)]
pub struct Reading {
    pub is_tracked: bool,
    /// From the lease, for a sink that keeps none.
    pub receipt: Option<ReceiptText>,
    /// Whether the target holds part of a transaction past its receipt.
    pub has_overrun: bool,
}

impl Reading {
    fn of(resume: &Resume) -> Result<Self> {
        let (given, has_overrun) = if let Resume::After(returned) = resume { as_given(returned) } else { ("", false) };
        let parse = || ReceiptText::parse(given).context("its receipt is damaged, or is from a newer lsnpipe");
        let receipt = (!given.is_empty()).then(parse).transpose()?;
        Ok(Reading { is_tracked: *resume != Resume::Untracked, receipt, has_overrun })
    }

    /// None where it has committed none, though it may have been claimed.
    pub fn entry(&self) -> Option<&Receipt> {
        self.receipt.as_ref().map(|receipt| &receipt.entry).filter(|entry| entry.sequence > 0)
    }
}

/// In the order of the pipeline's sinks. Only one that can't tell otherwise is opened.
pub async fn read(pipeline: &LoadedPipeline, note: &Note) -> Result<Vec<Reading>> {
    let read = async |sink: &String| {
        let (plugin, name) = (&pipeline.plugins[sink].plugin, pipeline.spec.receipt_name(sink));
        let resume = match inspect_apart(plugin.clone(), name.clone(), Vec::new(), PATIENCE).await? {
            Some(inspection) if inspection.tracked => inspection.receipt.map_or(Resume::Fresh, Resume::After),
            _ => try_opening(plugin.clone(), name, PATIENCE).await?,
        };
        let mut reading = Reading::of(&resume)?;
        if !reading.is_tracked {
            // The sink may have been sent more since, so only a position is of any use.
            let kept = note.receipts.get(sink).and_then(|text| ReceiptText::parse(text));
            reading.receipt = kept.filter(|receipt| matches!(receipt.contents.extent, Extent::Through(_)));
        }
        anyhow::Ok(reading)
    };
    let explained = async |sink| read(sink).await.with_context(|| format!("the sink {sink} could not be asked"));
    futures_util::future::try_join_all(pipeline.spec.sinks.iter().map(|sink| explained(&sink.plugin.name))).await
}

/// Writes this epoch into the receipt, after which no earlier host can commit there. Returns the new receipt.
///
/// All else in it stays, unless it is given a `position`, so a recovery that is cut short can be made again.
pub async fn claim(
    pipeline: &LoadedPipeline,
    sink: &str,
    reading: &Reading,
    epoch: u32,
    position: Option<Position>,
) -> Result<Option<String>> {
    if !reading.is_tracked {
        return Ok(None);
    }
    let mut claimed = reading.receipt.clone().unwrap_or_else(|| ReceiptText {
        entry: Receipt { sequence: 0, run: "0".repeat(16) },
        contents: Contents { extent: Extent::Nothing, ..Contents::default() },
    });
    claimed.contents.epoch = epoch;
    claimed.contents.extent = position.map_or(claimed.contents.extent, Extent::Through);
    let (plugin, name) = (pipeline.plugins[sink].plugin.clone(), pipeline.spec.receipt_name(sink));
    let (expected, text) = (reading.clone(), claimed.to_string());
    let work = async move || {
        let mut sink = SinkPlugins::new(plugin, None, None);
        let is_as_read = Reading::of(&sink.open(&name).await?).is_ok_and(|now| now == expected);
        if is_as_read {
            sink.commit(&text).await?;
        }
        sink.close().await;
        Ok(is_as_read)
    };
    if !apart(PATIENCE, work).await.with_context(|| format!("the sink {sink} could not be claimed"))? {
        let remedy = if position.is_some() { "" } else { ". Stop it first" };
        bail!(Fault::new(FaultKind::Transient, format!("another host is still writing to the sink {sink}{remedy}")));
    }
    Ok(Some(claimed.to_string()))
}
