//! A worker's place in its consumer group. It is given partitions and commits their offsets, and reads none.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{self, BaseConsumer, CommitMode, Consumer, ConsumerContext};
use rdkafka::error::KafkaError;
use rdkafka::{ClientContext, Offset, TopicPartitionList};
use tokio::sync::mpsc::UnboundedSender;

use super::{Quiet, config, failure, topics};
use crate::source::kafka::log::{Rebalance, Unreachable};
use crate::source::kafka::options::{Options, Partition};

const LOOK_FOR_TOPICS_EVERY: Duration = Duration::from_secs(5);

struct Listener(UnboundedSender<Rebalance>);

impl ClientContext for Listener {
    fn log(&self, level: RDKafkaLogLevel, facility: &str, line: &str) {
        Quiet.log(level, facility, line);
    }

    fn error(&self, error: KafkaError, reason: &str) {
        Quiet.error(error, reason);
    }
}

fn partitions(list: &TopicPartitionList) -> Vec<Partition> {
    list.elements().iter().map(|one| Partition { topic: one.topic().into(), number: one.partition() }).collect()
}

impl ConsumerContext for Listener {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, rebalance: &consumer::Rebalance<'_>) {
        if let consumer::Rebalance::Revoke(list) = rebalance {
            let (held, released) = std::sync::mpsc::channel();
            drop(self.0.send(Rebalance::Taken(partitions(list), held)));
            let _ = released.recv();
        }
    }

    fn post_rebalance(&self, consumer: &BaseConsumer<Self>, rebalance: &consumer::Rebalance<'_>) {
        if let consumer::Rebalance::Assign(list) = rebalance {
            let _ = consumer.pause(list);
            let _ = self.0.send(Rebalance::Given(partitions(list)));
        }
    }
}

/// Every call blocks.
#[derive(Clone)]
pub struct Member {
    consumer: Arc<BaseConsumer<Listener>>,
    is_leaving: Arc<AtomicBool>,
}

impl Member {
    pub fn new(options: &Options, rebalances: UnboundedSender<Rebalance>) -> Result<Self> {
        let mut config = config(options);
        let consumer = config.set("auto.offset.reset", "latest").create_with_context(Listener(rebalances));
        Ok(Member { consumer: Arc::new(consumer.map_err(failure)?), is_leaving: Arc::default() })
    }

    /// Keeps it in the group until `leave`, or until the brokers refuse it. `trouble` hears of each look at them.
    pub fn attend(&self, options: &Options, trouble: impl Fn(Option<String>)) -> Result<()> {
        let (mut subscribed, mut look_at) = (Vec::new(), Instant::now());
        while !self.is_leaving.load(Ordering::Relaxed) {
            if look_at <= Instant::now() {
                let existing = topics(&self.consumer);
                trouble(existing.as_ref().err().map(ToString::to_string));
                let chosen = existing.map_or(subscribed.clone(), |existing| options.choose(existing));
                if chosen != subscribed && !chosen.is_empty() {
                    self.consumer.subscribe(&Vec::from_iter(chosen.iter().map(String::as_str))).map_err(failure)?;
                    subscribed = chosen;
                }
                look_at = Instant::now() + LOOK_FOR_TOPICS_EVERY;
            }
            if let Some(Err(error)) = self.consumer.poll(Duration::from_millis(100)) {
                Some(failure(error)).filter(|error| !error.is::<Unreachable>()).map_or(Ok(()), Err)?;
            }
        }
        Ok(())
    }

    /// Makes `attend` return.
    pub fn leave(&self) {
        self.is_leaving.store(true, Ordering::Relaxed);
    }

    /// Leaves the group, so that the others need not wait for its session to end.
    pub fn close(self) {
        if self.consumer.close_queue().is_ok() {
            while !self.consumer.closed() {
                self.consumer.poll(Duration::from_millis(20));
            }
        }
    }

    /// The brokers refuse it from a member that has been put out of the group.
    pub fn commit(&self, offsets: &[(Partition, i64)]) -> Result<()> {
        let mut list = TopicPartitionList::new();
        for (Partition { topic, number }, offset) in offsets {
            list.add_partition_offset(topic, *number, Offset::Offset(*offset))?;
        }
        self.consumer.commit(&list, CommitMode::Sync).map_err(failure)
    }
}
