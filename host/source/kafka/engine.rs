//! Reads one partition from its stored offset, on a thread of its own.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};

use super::client::Client;
use super::log::{Log, Polled, Unreachable};
use super::options::{Options, Partition};
use super::survey::newest;
use super::windows::Windows;
use crate::event::{Batch, Notice};
use crate::json::decode::{Decoder, Received, TOMBSTONE_REACH, UnknownTable};
use crate::source::{Bookmark, Link, Phase, Source, State};

const POLL: Duration = Duration::from_millis(100);
/// How often it asks whether the topic is still the one that it began with.
const LOOK_EVERY: Duration = Duration::from_secs(3);
/// By then the receipts of quiet sinks are due. One that stayed behind would take retention for a gap.
const RENEW_AFTER: Duration = Duration::from_secs(65);

/// None while its thread has it.
pub struct Engine(Option<Reading>);

struct Reading {
    options: Options,
    partition: Partition,
    link: Link,
    windows: Windows,
    /// Whether its last try failed.
    has_failed: bool,
    renew_at: Option<Instant>,
}

impl Engine {
    /// The state is what a takeover of the partition has left.
    pub fn new(options: Options, state: State, link: Link) -> Self {
        let reading = options.partition.clone().zip(state.stream.clone()).map(|(partition, stream)| {
            let windows = Windows::new(stream, &state);
            Reading { options, partition, link, windows, has_failed: false, renew_at: None }
        });
        Engine(reading)
    }
}

impl Source for Engine {
    async fn read(&mut self) -> Result<()> {
        let mut reading = self.0.take().context("a Kafka source is read only by `lsnpipe run`")?;
        let (done, outcome) = tokio::sync::oneshot::channel();
        let span = tracing::Span::current();
        std::thread::Builder::new().name("partition".into()).spawn(move || {
            let outcome = span.in_scope(|| reading.run());
            reading.has_failed = outcome.is_err();
            // The status is its successor's once nobody takes its windows.
            if reading.has_failed && !reading.link.windows.is_closed() {
                reading.link.status.lock().phase = Phase::Reconnecting;
            }
            let _ = done.send((reading, outcome));
        })?;
        let (reading, outcome) = outcome.await.context("a thread panicked. Nothing is lost; please report this")?;
        self.0 = Some(reading);
        outcome
    }

    fn may_pass(&self, error: &anyhow::Error) -> bool {
        error.is::<Unreachable>()
    }
}

impl Reading {
    fn run(&mut self) -> Result<()> {
        let client = if self.has_failed { Client::connect(&self.options)? } else { Client::new(&self.options)? };
        let log = client.log(&self.partition)?;
        let outcome = self.follow(&client, log);
        // What came before a message that stops it is sound.
        self.windows.flush();
        self.send().and(outcome)
    }

    fn follow(&mut self, client: &Client, mut log: Log) -> Result<()> {
        let start = log.resume(&Bookmark::of(&self.windows.stream), self.options.accepts_gap)?;
        let is_other_topic = self.windows.stream.recovery_fork.iter().zip(&log.topic.id).any(|(old, new)| old != new);
        if is_other_topic || start < self.windows.next() {
            self.windows.jump(log.at(start));
        }
        self.windows.reach(start);
        // The messages just before tell the tables' shapes, and which tombstones follow a delete.
        client.read_from(&self.partition, log.offsets.start.max(start - TOMBSTONE_REACH as i64))?;
        let (mut decoder, mut earlier) = (Decoder::new(&self.options.placeholder), Some(BTreeMap::new()));
        let (mut looked, mut patience) = (Instant::now(), POLL);
        while !self.link.windows.is_closed() {
            let polled = client.poll(patience)?;
            patience = if let Polled::Message(_) = polled { Duration::ZERO } else { POLL };
            match (&polled, &mut earlier) {
                (Polled::Message(message), Some(tables)) if message.offset < start => {
                    let event = decoder.decode(message).ok().flatten();
                    tables.extend(event.map(|event| (event.source.object_id, event.table)));
                    continue;
                }
                (Polled::Message(_) | Polled::End(_), Some(tables)) => {
                    tables.retain(|id, _| !self.windows.tables().contains_key(id));
                    self.windows.announce(earlier.take().into_iter().flat_map(BTreeMap::into_values));
                    self.link.status.lock().phase = Phase::Stream;
                }
                _ => {}
            }
            match polled {
                Polled::Message(message) => self.take(&mut decoder, &message, &log)?,
                Polled::End(next) => {
                    self.windows.reach(next.unwrap_or(start));
                    self.link.status.lock().read_lag_ms = 0;
                    if self.link.until_caught_up {
                        break;
                    }
                    self.windows.flush();
                }
                Polled::Nothing if self.renew_at.take_if(|at| *at <= Instant::now()).is_some() => {
                    self.windows.close(Vec::new());
                    self.send().map(|()| self.renew_at = None)?;
                }
                Polled::Nothing => self.windows.flush(),
            }
            self.send()?;
            if looked.elapsed() > LOOK_EVERY {
                let now = client.topic(&self.partition.topic)?.filter(|now| now.id == log.topic.id);
                let gone = || anyhow!(Unreachable(format!("the topic {} has been deleted", self.partition.topic)));
                (log.topic, looked) = (now.ok_or_else(gone)?, Instant::now());
            }
            self.link.status.lock().measured = Some(Instant::now());
        }
        Ok(())
    }

    fn take(&mut self, decoder: &mut Decoder, message: &Received, log: &Log) -> Result<()> {
        let mut decoded = decoder.decode(message);
        if decoded.as_ref().is_err_and(|error| error.is::<UnknownTable>()) {
            let (client, mut other) = (Client::new(&self.options)?, Decoder::new(&self.options.placeholder));
            let samples = newest(&client, &self.partition.topic, log.topic.partitions)?;
            samples.iter().flatten().for_each(|sample| _ = other.decode(sample));
            decoder.learn_from(other);
            decoded = decoder.decode(message);
        }
        match decoded.and_then(|event| self.admit(event, log)) {
            Ok(event) => {
                self.count(event.as_ref(), message);
                self.windows.add(message.offset, event);
            }
            Err(why) => {
                let why =
                    format!("the message at offset {} of {} can't be used: {why:#}", message.offset, self.partition);
                if self.options.stops_at_unreadable {
                    bail!("{why}\nTo set such messages aside, put on-error = \"dead-letter\" in [source]");
                }
                self.windows.set_aside(&self.partition, message, why);
            }
        }
        Ok(())
    }

    /// A truncate is in one partition, and nothing says which of the others' messages came before it.
    fn admit(&self, event: Option<Batch>, log: &Log) -> Result<Option<Batch>> {
        match event {
            Some(Batch { notice: Some(Notice::Truncate), .. }) if self.options.skips_truncates => Ok(None),
            Some(Batch { notice: Some(Notice::Truncate), table, .. }) if log.topic.partitions > 1 => bail!(
                "it is a truncate of {}, which needs more than order by key, and the topic has several partitions. To \
                 pass over truncates and keep the rows, set debezium.skipped.operations = \"t\"",
                table.name
            ),
            event => Ok(event),
        }
    }

    fn count(&self, event: Option<&Batch>, message: &Received) {
        let (mut status, now) = (self.link.status.lock(), jiff::Timestamp::now().as_millisecond());
        (status.last_change, status.read_lag_ms) = (Some(now), now.saturating_sub(message.time).max(0));
        if let Some(event) = event {
            let table = status.tables.entry(event.source.object_id).or_default();
            table.name.clone_from(&event.table.name);
            (table.streaming, table.changes) = (true, table.changes + event.events() as u64);
        }
    }

    fn send(&mut self) -> Result<()> {
        for window in self.windows.take_ready() {
            let cursor = window.checkpoint.as_ref().map(|checkpoint| checkpoint.stream.position());
            self.link.windows.blocking_send(window).map_err(|_| anyhow!("the pipeline has stopped reading"))?;
            cursor.into_iter().for_each(|cursor| self.link.status.lock().cursor = cursor);
            self.renew_at = Some(Instant::now() + RENEW_AFTER);
        }
        Ok(())
    }
}
