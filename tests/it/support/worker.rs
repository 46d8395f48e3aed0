//! A worker's pipeline file, and messages for it as Debezium writes them.

use std::time::Duration;

use rdkafka::ClientConfig;
use rdkafka::producer::{BaseProducer, BaseRecord, Producer};

use super::{Host, Job, Value, json};

impl Job {
    /// Reads every topic that begins with the group's name and a dot. `rest` continues `[source]`.
    pub fn worker(brokers: &str, group: &str, rest: &str) -> Job {
        // The shortest session that a broker allows.
        let quick = "session.timeout.ms = 6000, heartbeat.interval.ms = 500";
        let mut job = Job::offline();
        job.source = format!(
            "[source]\nconnector = 'kafka'\nbrokers = {{ bootstrap.servers = '{brokers}', {quick} }}\n\
             group = '{group}'\ntopic-pattern = '{group}\\..*'\n"
        );
        job.rewrite(rest);
        job
    }

    /// A host with this state folder.
    pub fn start_in(&self, folder: &str) -> Host {
        self.spawn(&["run", "p.toml", "--set", &format!("state-dir={folder}")])
    }
}

impl Host {
    /// Waits until it is reading this many partitions.
    #[track_caller]
    pub fn reads(&self, count: usize) -> Value {
        self.until(&format!("{count} partitions"), |status| {
            let units = status["units"].as_array().unwrap();
            units.len() == count && units.iter().all(|unit| unit["source"]["phase"] == "stream")
        })
    }
}

/// Writes one topic as Debezium's connector for PostgreSQL would, for the table `item`.
pub struct Debezium {
    pub producer: BaseProducer,
    pub topic: String,
    pub database: &'static str,
    /// Each column's Connect type and name. The first is the key.
    pub columns: Vec<(&'static str, &'static str)>,
}

impl Debezium {
    pub fn new(brokers: &str, topic: &str) -> Debezium {
        let producer = ClientConfig::new().set("bootstrap.servers", brokers).set("linger.ms", "0").create().unwrap();
        Debezium { producer, topic: topic.into(), database: "shop", columns: vec![("int32", "id"), ("string", "name")] }
    }

    pub fn raw(&self, partition: i32, key: Option<String>, value: Option<String>) {
        let record = BaseRecord { key: key.as_ref(), payload: value.as_ref(), ..BaseRecord::to(&self.topic) };
        self.producer.send(record.partition(partition)).unwrap();
        self.producer.flush(Duration::from_secs(60)).unwrap();
    }

    fn fields(&self) -> Vec<Value> {
        let field = |(at, (kind, name))| json!({"type": kind, "field": name, "optional": at > 0});
        self.columns.iter().copied().enumerate().map(field).collect()
    }

    fn key(&self, row: &Value) -> Option<String> {
        let (name, schema) = (self.columns[0].1, json!({"type": "struct", "name": "k", "fields": self.fields()[..1]}));
        row.is_object().then(|| json!({"schema": schema, "payload": {name: row[name]}}).to_string())
    }

    /// `row` is the new image, or a delete's old one. An update has no old one.
    pub fn send(&self, partition: i32, op: &str, row: Value) {
        let source = json!({"version": "3.6.3.Final", "connector": "postgresql", "db": self.database, "schema": "public", "table": "item"});
        let schema =
            json!({"type": "struct", "fields": [{"type": "struct", "field": "after", "fields": self.fields()}]});
        let payload = json!({if op == "d" { "before" } else { "after" }: row, "source": source, "op": op});
        self.raw(partition, self.key(&row), Some(json!({"schema": schema, "payload": payload}).to_string()));
    }

    pub fn insert(&self, partition: i32, id: i32) {
        self.send(partition, "c", json!({"id": id, "name": format!("n{id}")}));
    }

    pub fn tombstone(&self, partition: i32, id: i32) {
        self.raw(partition, self.key(&json!({"id": id})), None);
    }
}
