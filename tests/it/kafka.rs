//! The kafka sink, on librdkafka's mock cluster or on the brokers that `LSNPIPE_TEST_KAFKA` names.

use std::collections::HashSet;
use std::time::Duration;

use rdkafka::admin::{AdminClient, AdminOptions, NewTopic, TopicReplication};
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer};
use rdkafka::error::KafkaError;
use rdkafka::message::OwnedMessage;
use rdkafka::mocking::MockCluster;
use rdkafka::producer::DefaultProducerContext;
use rdkafka::{ClientConfig, Message, Offset, TopicPartitionList};

use crate::support::*;

pub struct Kafka {
    pub brokers: String,
    /// Keeps this test's topics from any other's.
    pub prefix: String,
    mock: Option<MockCluster<'static, DefaultProducerContext>>,
}

impl Kafka {
    pub fn start() -> Kafka {
        let real = std::env::var("LSNPIPE_TEST_KAFKA").ok();
        let (mock, prefix) = (real.is_none().then(|| MockCluster::new(1).unwrap()), format!("t{}", fastrand::u32(..)));
        // The mock has no CreateTopics.
        mock.iter().for_each(|mock| mock.create_topic(&format!("{prefix}-receipts"), 1, 1).unwrap());
        Kafka { brokers: real.unwrap_or_else(|| mock.as_ref().unwrap().bootstrap_servers()), prefix, mock }
    }

    pub fn sink(&self) -> String {
        let Kafka { brokers, prefix, .. } = self;
        format!(
            "debezium.topic.prefix = '{prefix}'\n[[sink]]\nname = '{prefix}'\nuse = 'kafka'\nallow.kafka = {{ bootstrap.servers = '{brokers}', compression.type = 'gzip' }}\nconfig.receipt-topic = '{prefix}-receipts'\n"
        )
    }

    fn admin(&self) -> (AdminClient<DefaultClientContext>, AdminOptions) {
        let options = AdminOptions::new().operation_timeout(Some(Duration::from_secs(30)));
        (ClientConfig::new().set("bootstrap.servers", &self.brokers).create().unwrap(), options)
    }

    pub fn create(&self, topic: &str, partitions: i32) {
        if let Some(mock) = &self.mock {
            return mock.create_topic(topic, partitions, 1).unwrap();
        }
        let ((admin, options), wanted) = (self.admin(), NewTopic::new(topic, partitions, TopicReplication::Fixed(1)));
        futures_executor::block_on(admin.create_topics([&wanted], &options)).unwrap().remove(0).unwrap();
    }

    /// The mock can't, so another takes its place, at another address.
    pub fn delete(&mut self, topic: &str) {
        if self.mock.is_some() {
            return *self = Kafka { prefix: self.prefix.clone(), ..Kafka::start() };
        }
        let (admin, options) = self.admin();
        futures_executor::block_on(admin.delete_topics(&[topic], &options)).unwrap().remove(0).unwrap();
    }

    /// Removes the first partition's messages before this offset, which is its end, as retention would.
    pub fn expire(&self, topic: &str, end: i64) {
        // The mock keeps 5 MB, and a worker passes over a heartbeat.
        if self.mock.is_some() {
            let schema = json!({"type": "struct", "name": "io.debezium.connector.common.Heartbeat"});
            let beat = json!({"schema": schema, "payload": {"padding": "x".repeat(900_000)}}).to_string();
            let writer = Debezium::new(&self.brokers, topic);
            return (0..7).for_each(|_| writer.raw(0, None, Some(beat.clone())));
        }
        let ((admin, options), mut list) = (self.admin(), TopicPartitionList::new());
        list.add_partition_offset(topic, 0, Offset::Offset(end)).unwrap();
        futures_executor::block_on(admin.delete_records(&list, &options)).unwrap();
    }

    /// Each message's partition, key and value, in partition order.
    pub fn read(&self, topic: &str) -> Vec<(i32, Value, Value)> {
        let parse = |bytes: Option<&[u8]>| bytes.map_or(Value::Null, |bytes| serde_json::from_slice(bytes).unwrap());
        let messages = self.raw(&format!("{}.{topic}", self.prefix));
        messages.iter().map(|message| (message.partition(), parse(message.key()), parse(message.payload()))).collect()
    }

    /// Each message's key and value as text.
    pub fn texts(&self, topic: &str) -> Vec<[String; 2]> {
        let text = |bytes: Option<&[u8]>| String::from_utf8_lossy(bytes.unwrap_or(b"none")).into_owned();
        let messages = self.raw(&format!("{}.{topic}", self.prefix));
        messages.iter().map(|message| [text(message.key()), text(message.payload())]).collect()
    }

    /// What is committed, in partition order.
    pub fn raw(&self, topic: &str) -> Vec<OwnedMessage> {
        let settings = [
            ("bootstrap.servers", &*self.brokers),
            ("group.id", "test"),
            ("enable.partition.eof", "true"),
            ("fetch.wait.max.ms", "20"),
        ];
        let reader: BaseConsumer =
            ClientConfig::from_iter(settings.map(|(key, value)| (key.into(), value.into()))).create().unwrap();
        let (patience, mut all) = (Duration::from_secs(60), TopicPartitionList::new());
        for partition in reader.fetch_metadata(Some(topic), patience).unwrap().topics()[0].partitions() {
            all.add_partition_offset(topic, partition.id(), Offset::Beginning).unwrap();
        }
        reader.assign(&all).unwrap();
        let (mut messages, mut open) = (Vec::new(), HashSet::<_>::from_iter(0..all.count() as i32));
        while !open.is_empty() {
            match reader.poll(patience).unwrap() {
                Err(KafkaError::PartitionEOF(partition)) => _ = open.remove(&partition),
                message => messages.push(message.unwrap().detach()),
            }
        }
        messages.sort_by_key(Message::partition);
        messages
    }
}

#[test]
fn topics_keys_and_tombstones_are_debeziums_and_a_restart_repeats_nothing() {
    let (db, kafka) = (items(9), Kafka::start());
    let job = Job::new(&db, "item", &kafka.sink());
    job.catch_up();
    db.run("UPDATE item SET qty = 0 WHERE id = 1; DELETE item WHERE id = 1");
    job.catch_up();
    let messages = kafka.read(&format!("{}.dbo.item", db.name));
    let first: Vec<_> = messages.iter().filter(|(_, key, _)| *key == json!({"id": 1})).collect();
    assert_eq!(first.iter().map(|(.., value)| value["op"].clone()).collect::<Value>(), json!(["r", "u", "d", null]));
    assert_eq!((messages.len(), first.iter().all(|(partition, ..)| *partition == first[0].0)), (12, true));
    std::fs::remove_dir_all(job.path("p.state")).unwrap();
    job.attempt(&[]).fails(1, &["a receipt that the state file doesn't know"]);
}

#[test]
fn oversized_row_is_named_and_never_passed_over_in_silence() {
    let (db, kafka) =
        (Db::new("CREATE TABLE scan (id int PRIMARY KEY, content varchar(max))", &["scan"]), Kafka::start());
    let job = Job::new(&db, "scan", &kafka.sink());
    job.catch_up();
    db.run("INSERT scan VALUES (1, REPLICATE(CAST('x' AS varchar(max)), 2000000)); INSERT scan VALUES (2, 'small')");
    job.attempt(&[])
        .fails(1, &["id = 1", "a message of 2000", "message.max.bytes (1000000", "columns plugin", "dead-letter"]);
    job.attempt(&["sink.0.on-error=dead-letter"]).ok();
    assert_eq!(
        kafka.read(&format!("{}.dbo.scan", db.name)).iter().map(|(_, key, _)| key).collect::<Vec<_>>(),
        [&json!({"id": 2})]
    );
    job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["id = 1", "message.max.bytes"]);
}

#[test]
fn message_with_no_key_gets_its_rows_and_goes_to_the_templates_topic() {
    let (db, kafka) = (items(1), Kafka::start());
    let rest = format!("deserializer = 'csv'\nconfig.topic = '{}.{{table}}-of-{{schema}}'", kafka.prefix);
    let job = Job::new(&db, "item", &(kafka.sink() + &rest));
    job.catch_up();
    db.run("UPDATE item SET qty = 5");
    job.catch_up();
    let lines = ["read,1,\"n1\",1", "update-before,1,\"n1\",1", "update-after,1,\"n1\",5"];
    assert_eq!(kafka.texts("item-of-dbo"), lines.map(|line| [r#"{"id":1}"#, line]));
    job.attempt(&["sink.0.config.topic=x.{tabel}"]).fails(2, &["{table}"]);
}

#[test]
fn debezium_keys_have_its_escapes_and_its_schema_name_and_other_keys_stay_as_released() {
    let schema = "CREATE TABLE [Tag List] (id nvarchar(9) PRIMARY KEY); INSERT [Tag List] VALUES (N'é😀\u{1f}')";
    let db = Db::new(schema, &["Tag List"]);
    for (keys, name, id) in
        [("config.keys = 'debezium'", "Tag_List", r"é\uD83D\uDE00\u001F"), ("", "Tag List", r"é😀\u001f")]
    {
        let kafka = Kafka::start();
        Job::new(&db, "[Tag List]", &format!("debezium.converter.schemas.enable = true\n{}{keys}", kafka.sink()))
            .catch_up();
        let fields = r#"[{"type":"string","optional":false,"field":"id"}]"#;
        let name = format!("{}.{}.dbo.{name}.Key", kafka.prefix, db.name);
        assert_eq!(
            kafka.texts(&format!("{}.dbo.Tag_List", db.name))[0][0],
            format!(
                r#"{{"schema":{{"type":"struct","fields":{fields},"optional":false,"name":"{name}"}},"payload":{{"id":"{id}"}}}}"#
            )
        );
    }
}

#[test]
fn without_transactions_it_says_at_least_once_and_keeps_no_receipt() {
    let (db, kafka) = (items(2), Kafka::start());
    let job = Job::new(&db, "item", &(kafka.sink() + "config.transactions = false"));
    let host = job.streaming();
    assert_eq!(host.status().unwrap()["sinks"][0]["guarantee"], "at-least-once");
    assert_eq!(kafka.read(&format!("{}.dbo.item", db.name)).len(), 2);
    assert_eq!(kafka.raw(&format!("{}-receipts", kafka.prefix)).len(), 0);
}

#[test]
fn heartbeats_are_debeziums() {
    let (db, kafka) = (items(1), Kafka::start());
    let beats = format!("config.heartbeat = {{ interval = '1h', name = 'srv', topic = '{}.beat' }}", kafka.prefix);
    Job::new(&db, "item", &(kafka.sink() + &beats)).catch_up();
    let [(_, key, value)] = &kafka.read("beat")[..] else { panic!("there should be one in an hour") };
    assert_eq!((key, value["ts_ms"].as_i64() > Some(1_700_000_000_000)), (&json!({"serverName": "srv"}), true));
}

#[test]
fn avro_with_no_registry_is_a_whole_container_in_each_message() {
    let (db, kafka) = (items(2), Kafka::start());
    Job::new(&db, "item", &(kafka.sink() + "deserializer = 'avro'")).catch_up();
    let messages = kafka.texts(&format!("{}.dbo.item", db.name));
    assert_eq!(
        messages.iter().filter(|[_, value]| value.starts_with("Obj\x01") && value.contains("avro.schema")).count(),
        2
    );
}

#[test]
fn fixed_schema_id_is_refused_once_the_table_no_longer_fits_it() {
    let db = Db::new("CREATE TABLE pay (id int PRIMARY KEY, fee decimal(9,2)); INSERT pay VALUES (1, 12.5)", &["pay"]);
    let kafka = Kafka::start();
    let job = Job::new(&db, "pay", &(kafka.sink() + "deserializer = { use = 'avro', config.schema-id = 7 }"));
    job.catch_up();
    db.run("ALTER TABLE pay ALTER COLUMN fee decimal(12,4)\nGO\nINSERT pay VALUES (2, 12.5)");
    job.attempt(&[]).fails(1, &["schema id 7 has been used for other columns", r#""scale":4"#]);
    job.rewrite(&(kafka.sink() + "deserializer = { use = 'avro', config.schema-id = 8 }"));
    job.catch_up();
    let mut ids: Vec<_> = kafka
        .raw(&format!("{}.{}.dbo.pay", kafka.prefix, db.name))
        .iter()
        .map(|message| message.payload().unwrap()[4])
        .collect();
    ids.sort();
    assert_eq!(ids, [7, 8]);
}

#[test]
fn second_host_is_refused_before_it_fences_the_first() {
    let (db, kafka) = (items(1), Kafka::start());
    let first = Job::new(&db, "item", &kafka.sink());
    let host = first.streaming();
    Job::new(&db, "item", &kafka.sink()).attempt(&[]).fails(1, &["receipt"]);
    db.run("INSERT item (id) VALUES (2)");
    let status = host.until("the insert", |status| status["sinks"][0]["events"] == 2);
    assert_eq!(status["sinks"][0]["errors"], 0);
}
