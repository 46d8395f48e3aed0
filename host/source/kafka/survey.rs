//! What the topics hold, going by their newest messages. It joins no group and commits nothing.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};

use super::client::Client;
use super::log::{Polled, Unreachable};
use super::options::{Options, Partition};
use crate::event::{Batch, Notice};
use crate::json::decode::{Decoder, Received, UnknownTable, Untyped};
use crate::source::Survey;

/// Of each partition that is looked at.
const MESSAGES: i64 = 100;
/// Of each topic, counting only those with messages.
const PARTITIONS: usize = 2;
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Sampled {
    pub survey: Survey,
    /// Those that exist, and how many partitions each has.
    pub topics: BTreeMap<String, i32>,
    /// Whether the topics are listed, and each showed its one table.
    pub has_all_tables: bool,
}

/// Each of a few partitions' last messages. It leaves the client reading one of them.
pub fn newest(client: &Client, topic: &str, partitions: i32) -> Result<Vec<Vec<Received>>> {
    let mut all = Vec::new();
    for number in 0..partitions {
        let partition = Partition { topic: topic.into(), number };
        let (offsets, mut messages, began) = (client.log(&partition)?.offsets, Vec::new(), Instant::now());
        if offsets.is_empty() {
            continue;
        }
        client.read_from(&partition, offsets.start.max(offsets.end - MESSAGES))?;
        loop {
            match client.poll(Duration::from_millis(100))? {
                Polled::Message(message) if message.offset < offsets.end => messages.push(message),
                Polled::Nothing if began.elapsed() < PATIENCE => {}
                Polled::Nothing => return Err(anyhow!(Unreachable(format!("Kafka sent nothing of {partition}")))),
                Polled::Message(_) | Polled::End(_) => break,
            }
        }
        all.push(messages);
        if all.len() == PARTITIONS {
            break;
        }
    }
    Ok(all)
}

/// It blocks, and fails only where the brokers could not be asked.
pub fn survey(options: &Options) -> Result<Sampled> {
    // A question waits behind any fetch that is waiting for messages.
    let mut brisk = options.clone();
    brisk.properties.insert("fetch.wait.max.ms".into(), "10".into());
    let client = Client::connect(&brisk)?;
    let mut sampled = Sampled { has_all_tables: options.patterns.is_empty(), ..Sampled::default() };
    let chosen = options.choose(client.topics()?);
    if chosen.is_empty() {
        sampled.survey.warnings.push("no topic matches `topic-pattern` yet".into());
    }
    for name in chosen {
        let Some(topic) = client.topic(&name)? else {
            sampled.survey.warnings.push(format!("there is no topic {name} yet"));
            sampled.has_all_tables = false;
            continue;
        };
        let tables = sampled.enter(&name, newest(&client, &name, topic.partitions)?, options);
        sampled.has_all_tables &= tables == 1;
        sampled.topics.insert(name, topic.partitions);
    }
    Ok(sampled)
}

impl Sampled {
    pub fn refusal(&self) -> Result<()> {
        if self.survey.problems.is_empty() { Ok(()) } else { Err(anyhow!(self.survey.problems.join("\n"))) }
    }

    /// Returns how many tables the messages showed.
    fn enter(&mut self, topic: &str, partitions: Vec<Vec<Received>>, options: &Options) -> usize {
        let (mut tables, mut unreadable) = (BTreeMap::<i32, Batch>::new(), Vec::new());
        for messages in partitions {
            let mut decoder = Decoder::new(&options.placeholder);
            for message in messages {
                match decoder.decode(&message) {
                    Ok(Some(event)) if event.notice.is_none() => match tables.get_mut(&event.source.object_id) {
                        Some(rows) if rows.table == event.table => rows.append(&event, 0..event.len()),
                        _ => _ = tables.insert(event.source.object_id, event),
                    },
                    Err(error) if !error.is::<UnknownTable>() => unreadable.push(error),
                    _ => {}
                }
            }
        }
        let (survey, count) = (&mut self.survey, tables.len());
        match unreadable.iter().find(|error| error.is::<Untyped>()).or(unreadable.last()) {
            Some(why) if tables.is_empty() && (why.is::<Untyped>() || options.stops_at_unreadable) => {
                survey.problems.push(format!("the topic {topic} can't be read. Of one of its newest messages: {why:#}"))
            }
            Some(why) => survey.warnings.push(format!("the topic {topic} has a message that can't be read: {why:#}")),
            None => {}
        }
        for mut rows in tables.into_values() {
            (0..).zip(&mut rows.origins).for_each(|(place, origin)| origin.place = place);
            if survey.schemas.iter().all(|known| known.source.object_id != rows.source.object_id) {
                survey.schemas.push(Batch { notice: Some(Notice::Schema), ..rows.select(0..0) });
                survey.rows.push(rows);
            }
        }
        count
    }
}
