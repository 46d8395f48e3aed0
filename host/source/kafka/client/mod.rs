//! A consumer that is in no group: it asks the brokers about topics, and reads one partition.

mod member;
mod topic_id;

use std::time::Duration;

use anyhow::{Result, anyhow};
pub use member::Member;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::{KafkaError, RDKafkaErrorCode};
use rdkafka::message::{BorrowedMessage, Headers};
use rdkafka::{ClientConfig, ClientContext, Message, Offset, TopicPartitionList};

use super::log::{Log, Polled, Topic, Unreachable};
use super::options::{Options, Partition};
use crate::json::decode::Received;
use crate::target::{self, FailureKind};

const PATIENCE: Duration = Duration::from_secs(10);

/// Unless the pipeline says otherwise. Each partition has a client, so what they fetch ahead adds up.
const USUAL: [(&str, &str); 6] = [
    ("client.id", "lsnpipe"),
    ("fetch.wait.max.ms", "250"),
    ("fetch.queue.backoff.ms", "20"),
    ("queued.max.messages.kbytes", "4096"),
    ("session.timeout.ms", "20000"),
    ("topic.metadata.refresh.interval.ms", "10000"),
];

struct Quiet;

impl ClientContext for Quiet {
    fn log(&self, _: RDKafkaLogLevel, _: &str, line: &str) {
        tracing::debug!("librdkafka: {line}");
    }

    fn error(&self, _: KafkaError, reason: &str) {
        tracing::debug!("librdkafka: {reason}");
    }
}

impl ConsumerContext for Quiet {}

fn config(options: &Options) -> ClientConfig {
    let owned = |(name, value): (&str, &str)| (name.to_owned(), value.to_owned());
    let fixed = Options::FIXED.into_iter().chain([("group.id", &*options.group)]).map(owned);
    USUAL.map(owned).into_iter().chain(options.properties.clone()).chain(fixed).collect()
}

fn failure(error: KafkaError) -> anyhow::Error {
    use RDKafkaErrorCode::*;
    match (&error, error.rdkafka_error_code()) {
        // Its own text would quote the value, which may be a password.
        (KafkaError::ClientConfig(_, _, key, _), _) => {
            anyhow!("brokers: librdkafka doesn't accept {key}, or its value")
        }
        (KafkaError::ClientCreation(why), _) => anyhow!("brokers: {why}"),
        (KafkaError::MessageConsumptionFatal(_), _)
        | (_, Some(TopicAuthorizationFailed | GroupAuthorizationFailed | InvalidGroupId | InvalidTopic))
        | (_, Some(InvalidSessionTimeout | InconsistentGroupProtocol | BadCompression | NotImplemented)) => {
            anyhow!("Kafka: {error}. Check `brokers`, `group`, and the login's rights to the group and its topics")
        }
        _ => anyhow!(Unreachable(format!("Kafka: {error}"))),
    }
}

fn only(partition: &Partition, offset: Offset) -> Result<TopicPartitionList> {
    let mut list = TopicPartitionList::new();
    list.add_partition_offset(&partition.topic, partition.number, offset)?;
    Ok(list)
}

fn first_offset(list: TopicPartitionList) -> Option<i64> {
    if let Offset::Offset(offset) = list.elements().first()?.offset() { Some(offset) } else { None }
}

fn topics(consumer: &BaseConsumer<impl ConsumerContext>) -> Result<Vec<String>> {
    let metadata = consumer.fetch_metadata(None, PATIENCE).map_err(failure)?;
    Ok(metadata.topics().iter().map(|topic| topic.name().into()).collect())
}

fn received(message: &BorrowedMessage) -> Received {
    let headers = message.headers().into_iter().flat_map(|headers| headers.iter());
    Received {
        offset: message.offset(),
        time: message.timestamp().to_millis().unwrap_or(0).max(0),
        key: message.key().map(Vec::from),
        value: message.payload().map(Vec::from),
        headers: headers.map(|header| (header.key.into(), header.value.unwrap_or_default().into())).collect(),
    }
}

/// Every call blocks.
pub struct Client(BaseConsumer<Quiet>);

impl Client {
    pub fn new(options: &Options) -> Result<Self> {
        config(options).create_with_context(Quiet).map(Client).map_err(failure)
    }

    /// As `new`, but it names a wrong password or certificate, for which a question would only time out.
    pub fn connect(options: &Options) -> Result<Self> {
        let client = Client::new(options)?;
        target::kafka::reach(&options.properties).map_err(|failure| {
            let message = failure.message.replace("allow.kafka", "`brokers`");
            if failure.kind == FailureKind::Transient { anyhow!(Unreachable(message)) } else { anyhow!(message) }
        })?;
        Ok(client)
    }

    pub fn topics(&self) -> Result<Vec<String>> {
        topics(&self.0)
    }

    /// None where there is no such topic.
    pub fn topic(&self, name: &str) -> Result<Option<Topic>> {
        let metadata = self.0.fetch_metadata(Some(name), PATIENCE).map_err(failure)?;
        let Some(topic) = metadata.topics().first() else { return Ok(None) };
        match topic.error().map(RDKafkaErrorCode::from) {
            Some(RDKafkaErrorCode::UnknownTopicOrPartition) => return Ok(None),
            Some(code) => return Err(failure(KafkaError::MetadataFetch(code))),
            None => {}
        }
        let leader = topic.partitions().iter().map(|partition| partition.leader()).max().unwrap_or(-1);
        let id = topic_id::ask(self.0.client(), name, leader, PATIENCE);
        let id = id.map_err(|code| failure(KafkaError::MetadataFetch(code)))?;
        Ok(Some(Topic { id, partitions: topic.partitions().len() as i32 }))
    }

    pub fn log(&self, partition: &Partition) -> Result<Log> {
        let topic = self.topic(&partition.topic)?.filter(|topic| partition.number < topic.partitions);
        let topic = topic.ok_or_else(|| anyhow!(Unreachable(format!("Kafka no longer has {partition}"))))?;
        let (low, high) = self.0.fetch_watermarks(&partition.topic, partition.number, PATIENCE).map_err(failure)?;
        Ok(Log { partition: partition.clone(), topic, offsets: low..high })
    }

    /// The group's.
    pub fn committed(&self, partition: &Partition) -> Result<Option<i64>> {
        let list = self.0.committed_offsets(only(partition, Offset::Invalid)?, PATIENCE).map_err(failure)?;
        list.elements().iter().try_for_each(|element| element.error()).map_err(failure)?;
        Ok(first_offset(list))
    }

    pub fn read_from(&self, partition: &Partition, offset: i64) -> Result<()> {
        self.0.assign(&only(partition, Offset::Offset(offset))?).map_err(failure)
    }

    pub fn poll(&self, patience: Duration) -> Result<Polled> {
        use RDKafkaErrorCode::{AllBrokersDown, BrokerTransportFailure, Resolve};
        match self.0.poll(patience) {
            Some(Ok(message)) => Ok(Polled::Message(received(&message))),
            Some(Err(KafkaError::PartitionEOF(_))) => {
                Ok(Polled::End(first_offset(self.0.position().map_err(failure)?)))
            }
            // It connects again by itself, and the next question finds out if it can't.
            None | Some(Err(KafkaError::MessageConsumption(AllBrokersDown | BrokerTransportFailure | Resolve))) => {
                Ok(Polled::Nothing)
            }
            Some(Err(error)) => Err(failure(error)),
        }
    }
}
