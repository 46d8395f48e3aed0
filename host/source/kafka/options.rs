//! What a worker's pipeline says about its source.

use std::collections::BTreeMap;
use std::fmt;

use regex::Regex;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Partition {
    pub topic: String,
    pub number: i32,
}

/// As Kafka's own tools write it.
impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic, self.number)
    }
}

#[derive(Clone)]
pub struct Options {
    /// librdkafka's.
    pub properties: BTreeMap<String, String>,
    pub group: String,
    pub topics: Vec<String>,
    pub patterns: Vec<Regex>,
    /// Whether to go on from the oldest message where those before it are gone.
    pub accepts_gap: bool,
    pub skips_truncates: bool,
    pub stops_at_unreadable: bool,
    /// What stands for a value that Debezium's source didn't log.
    pub placeholder: String,
    /// The one that this host reads. None in the pipeline as its file has it.
    pub partition: Option<Partition>,
}

impl Options {
    /// The properties that no message may be lost to, and their values.
    pub const FIXED: [(&str, &str); 8] = [
        ("enable.auto.commit", "false"),
        ("enable.auto.offset.store", "false"),
        ("enable.partition.eof", "true"),
        ("auto.offset.reset", "error"),
        ("isolation.level", "read_committed"),
        ("allow.auto.create.topics", "false"),
        ("group.protocol", "classic"),
        ("partition.assignment.strategy", "cooperative-sticky"),
    ];

    /// Whether a member of the group would be the same under both.
    pub fn joins_as(&self, other: &Options) -> bool {
        let patterns = |options: &Options| Vec::from_iter(options.patterns.iter().map(Regex::to_string));
        (&self.properties, &self.topics, patterns(self)) == (&other.properties, &other.topics, patterns(other))
    }

    /// Those that are listed, and those of the cluster's that match. Kafka's own begin with two underscores.
    pub fn choose(&self, existing: Vec<String>) -> Vec<String> {
        let matches = |topic: &String| !topic.starts_with("__") && self.patterns.iter().any(|one| one.is_match(topic));
        let mut chosen: Vec<_> = existing.into_iter().filter(matches).chain(self.topics.clone()).collect();
        chosen.sort();
        chosen.dedup();
        chosen
    }
}
