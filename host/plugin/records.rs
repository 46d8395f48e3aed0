//! A delivery as Kafka's records: each with its topic, its key, and its schemas' ids.

use super::delivery::{Delivery, Rendering};
use crate::event::{Batch, Converted, Messages, Style, TableName, Unconvertible};
use crate::json::connect::topic_name;
use crate::target::kafka::Producer;
use crate::target::registry::{Address, Ids};
use crate::target::{Failure, Record};

/// What ends each block of an Avro container file.
const SYNC_BYTES: usize = 16;

/// What a sink's handle on a producer stands for.
pub struct Cluster {
    pub producer: Producer,
    pub ids: Ids,
}

pub struct Routing<'a> {
    /// None leaves the topic to the deserializer.
    pub topic: Option<&'a str>,
    pub debezium_keys: bool,
    pub registry: Option<&'a Address>,
}

/// What a batch's messages share.
#[derive(Default)]
struct Shared {
    /// One for each row, where the messages' own won't always do.
    keys: Option<Messages>,
    replaces_keys: bool,
    key_schema: Option<String>,
    value_schema: Option<String>,
    /// The last message's own topic, and what followed from it: its topic, and what goes before its key and value.
    last: Option<(Option<String>, String, [Vec<u8>; 2])>,
}

impl Routing<'_> {
    pub fn records(&self, delivery: &Delivery, ids: &mut Ids) -> Result<Vec<Record>, Failure> {
        let (entry, container) = (&delivery.entry, delivery.media_type() == "application/avro");
        let (mut shared, mut converted) = (Vec::new(), Vec::new());
        for (at, batch) in entry.batches.iter().enumerate() {
            let (own, messages) =
                self.prepare(delivery, at, batch, container).map_err(|Unconvertible { row, why }| {
                    let place = |row| {
                        delivery.order.iter().position(|place| (place.batch as usize, place.row as usize) == (at, row))
                    };
                    match row.and_then(place) {
                        Some(index) => Failure { row: Some(index as u32), ..Failure::rejected(why) },
                        None => Failure::fatal(why),
                    }
                })?;
            shared.push(own);
            converted.extend(messages);
        }
        let own = delivery.rendering.is_none().then(|| {
            let mut own = Delivery::new(String::new(), entry.clone(), delivery.order.clone(), delivery.format.clone());
            own.rendering = Some(Rendering { media_type: String::new(), batches: converted });
            own
        });
        let mut records = Vec::with_capacity(delivery.order.len());
        own.as_ref().unwrap_or(delivery).each_message(None, |index, batch, messages, message| {
            let shared = &mut shared[entry.batches.element_offset(batch).unwrap_or(0)];
            let extras = message.extras.as_deref();
            let hint = extras.and_then(|extras| extras.properties.iter().find(|(name, _)| name == "topic"));
            let hint = hint.map(|(_, topic)| topic);
            let mut record = || {
                if shared.last.as_ref().is_none_or(|(last, ..)| last.as_ref() != hint) {
                    let topic = self
                        .topic_of(batch, hint.cloned().unwrap_or_else(|| delivery.format.topic(&batch.table.name)))?;
                    let key = self.framing(ids, &topic, "key", &shared.key_schema)?;
                    let value = self.framing(ids, &topic, "value", &shared.value_schema)?;
                    shared.last = Some((hint.cloned(), topic, [key, value]));
                }
                let (_, topic, [before_key, before_value]) = shared.last.as_ref().expect("it was just set");
                let of_row =
                    shared.keys.as_ref().and_then(|keys| keys.bytes(&keys.list.get(message.row as usize)?.key));
                let key = messages.bytes(&message.key).filter(|_| !shared.replaces_keys).or(of_row);
                let value = messages.bytes(&message.value).map(|value| match (container, &shared.value_schema) {
                    (true, Some(_)) => Ok([before_value, only_record(value).ok_or_else(not_a_block)?].concat()),
                    // Without its file's header, a block can't be read.
                    (true, None) => Ok([&messages.preamble, value].concat()),
                    (false, _) => Ok([before_value, value].concat()),
                });
                Ok(Record {
                    row: index as u32,
                    topic: topic.clone(),
                    key: key.map(|key| [before_key, key].concat()),
                    value: value.transpose()?,
                    headers: extras.map(|extras| extras.headers.clone()).unwrap_or_default(),
                })
            };
            // Nothing is tried after a failure, which may have taken long to come.
            if records.last().is_none_or(Result::is_ok) {
                records.push(record());
            }
        });
        records.into_iter().collect()
    }

    /// Also returns the messages, where no deserializer has made them.
    fn prepare(
        &self,
        delivery: &Delivery,
        at: usize,
        batch: &Batch,
        container: bool,
    ) -> Result<(Shared, Option<Messages>), Unconvertible> {
        let style = Style { debezium_keys: self.debezium_keys, registry: self.registry.is_some() };
        let Some(rendering) = &delivery.rendering else {
            let Converted { messages, key_schema, value_schema } =
                delivery.format.convert(batch, delivery.entry.made, style)?;
            return Ok((Shared { key_schema, value_schema, ..Shared::default() }, Some(messages)));
        };
        let (messages, registers) = (&rendering.batches[at], container && style.registry);
        let replaces_keys = self.debezium_keys || registers;
        if !replaces_keys && messages.list.iter().all(|message| message.key.is_some()) {
            return Ok((Shared::default(), None));
        }
        let keys = delivery.format.keys(batch, Style { registry: registers, ..style })?;
        let unreadable = || Unconvertible { row: None, why: not_a_block().message };
        let value_schema =
            (registers && !messages.list.is_empty()).then(|| header_schema(&messages.preamble).ok_or_else(unreadable));
        let shared = Shared {
            replaces_keys: replaces_keys || keys.key_schema.is_some(),
            keys: Some(keys.messages),
            key_schema: keys.key_schema,
            value_schema: value_schema.transpose()?,
            last: None,
        };
        Ok((shared, None))
    }

    fn topic_of(&self, batch: &Batch, usual: String) -> Result<String, Failure> {
        let topic = topic_for(self.topic, &batch.table.name, usual);
        match topic_name(&topic) == topic && (1..250).contains(&topic.len()) {
            true => Ok(topic),
            false => Err(Failure::fatal(format!(
                "{} would go to the topic {topic:?}, and a topic has 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'",
                batch.table.name
            ))),
        }
    }

    /// Confluent's: a zero, and the id that the registry has for this very schema.
    fn framing(&self, ids: &mut Ids, topic: &str, side: &str, schema: &Option<String>) -> Result<Vec<u8>, Failure> {
        let Some(schema) = schema else { return Ok(Vec::new()) };
        let registry = self.registry.ok_or_else(|| {
            Failure::fatal(format!(
                "debezium.{side}.format is avro. Add to the [[sink]]: allow.schema-registry = \"URL\""
            ))
        })?;
        let id = ids.of(registry, format!("{topic}-{side}"), schema.clone())?;
        Ok([&[0][..], &id.to_be_bytes()].concat())
    }
}

fn not_a_block() -> Failure {
    Failure::fatal(
        "for a schema registry, the deserializer must write an uncompressed Avro container, one record to a block",
    )
}

/// Takes one of Avro's numbers, which here are never negative.
fn take_count(bytes: &mut &[u8]) -> Option<usize> {
    let digits = bytes.split_off(..=bytes.iter().take(9).position(|byte| byte & 0x80 == 0)?)?;
    let zigzag = digits.iter().rev().fold(0u64, |number, byte| number << 7 | u64::from(byte & 0x7f));
    usize::try_from(zigzag >> 1).ok().filter(|_| zigzag & 1 == 0)
}

fn take_bytes<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take_count(bytes)?;
    bytes.split_off(..length)
}

fn only_record(mut block: &[u8]) -> Option<&[u8]> {
    take_count(&mut block).filter(|&count| count == 1)?;
    take_bytes(&mut block).filter(|_| block.len() == SYNC_BYTES)
}

fn header_schema(header: &[u8]) -> Option<String> {
    let (mut rest, mut schema) = (header.strip_prefix(b"Obj\x01")?, None);
    for _ in 0..take_count(&mut rest)? {
        match (take_bytes(&mut rest)?, take_bytes(&mut rest)?) {
            (b"avro.schema", text) => schema = String::from_utf8(text.into()).ok(),
            (b"avro.codec", codec) if codec != b"null" => return None,
            _ => {}
        }
    }
    schema
}

/// `setting` is the sink's `topic`, and `usual` the deserializer's.
pub fn topic_for(setting: Option<&str>, table: &TableName, usual: String) -> String {
    match setting {
        Some(template) if template.contains('{') => topic_name(&table.fill(template, &[("topic", &usual)])),
        Some(fixed) => fixed.into(),
        None => usual,
    }
}
