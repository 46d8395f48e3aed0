//! The parts of a message, with its cells left as JSON.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::shape::Schema;
use crate::event::{Edge, Lsn, Origin, TableName};
use crate::json::envelope::snapshot_word;

pub type Image<'a> = HashMap<String, &'a RawValue>;

/// A key or a value, with or without Connect's schema.
pub struct Wrapped<'a> {
    pub schema: Option<&'a str>,
    pub payload: &'a str,
}

impl<'a> Wrapped<'a> {
    /// The parser's own message can quote a row, so it is left out.
    pub fn parse(bytes: &'a [u8], side: &str) -> Result<Self> {
        let text = std::str::from_utf8(bytes).ok();
        let fields = text.and_then(|text| serde_json::from_str::<Image>(text).ok());
        let hint = if bytes.first() == Some(&0) { ". It looks like Avro, which workers don't read" } else { "" };
        let (text, fields) = text.zip(fields).ok_or_else(|| anyhow!("its {side} is not a JSON object{hint}"))?;
        Ok(match (fields.get("schema").map(|json| json.get()), fields.get("payload")) {
            (Some(schema), Some(payload)) if fields.len() == 2 && schema.starts_with('{') => {
                Wrapped { schema: Some(schema), payload: payload.get() }
            }
            _ => Wrapped { schema: None, payload: text },
        })
    }

    pub fn schema_name(&self) -> Option<String> {
        serde_json::from_str::<Schema>(self.schema?).ok()?.name
    }

    /// Debezium's heartbeats, schema changes, transaction markers and PostgreSQL's logical messages.
    pub fn is_about_no_row(&self) -> bool {
        let ends = [".Heartbeat", ".SchemaChangeValue", ".TransactionMetadataValue", ".MessageValue"];
        let name = self.schema_name().filter(|name| name.starts_with("io.debezium.connector."));
        name.is_some_and(|name| ends.iter().any(|end| name.ends_with(end)))
    }

    /// Of a key, in order, less the one that Debezium's router adds.
    pub fn columns(&self) -> Result<Vec<String>> {
        let fields: serde_json::Map<_, _> = serde_json::from_str(self.payload).ok().context("its key has no fields")?;
        Ok(fields.into_iter().map(|(name, _)| name).filter(|name| !name.starts_with("__dbz__")).collect())
    }
}

#[derive(Deserialize)]
pub struct Envelope<'a> {
    #[serde(borrow)]
    pub before: Option<Image<'a>>,
    #[serde(borrow)]
    pub after: Option<Image<'a>>,
    source: Value,
    pub op: String,
}

impl Envelope<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.source[name].as_str()
    }

    pub fn connector(&self) -> &str {
        self.text("connector").unwrap_or("")
    }

    /// Debezium's versions end in a word, such as `Final`.
    pub fn is_lsnpipes(&self) -> bool {
        let is_bare = |version: &str| version.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        self.connector() == "sqlserver" && self.text("version").is_some_and(is_bare)
    }

    /// Where a database has no schemas, its own name stands for one.
    pub fn table(&self) -> Result<TableName> {
        let first = |names: &[&str]| names.iter().find_map(|name| self.text(name).filter(|text| !text.is_empty()));
        Ok(TableName {
            database: first(&["db", "keyspace"]).unwrap_or("").into(),
            schema: first(&["schema", "db", "keyspace"]).unwrap_or("").into(),
            name: first(&["table"]).context("its `source` names no table")?.into(),
        })
    }

    /// `usual` stands in for what the message doesn't say.
    pub fn origin(&self, usual: Origin) -> Origin {
        let lsn = |name: &str| self.text(name)?.parse::<Lsn>().ok();
        let edges = [Edge::First, Edge::FirstOfTable, Edge::LastOfTable, Edge::Last];
        let (commit, change) = match lsn("commit_lsn") {
            Some(commit) => (commit, lsn("change_lsn").unwrap_or(Lsn::ZERO)),
            None => (usual.commit, if self.op == "r" { Lsn::ZERO } else { usual.change }),
        };
        let in_calendar = |time: &i64| jiff::Timestamp::from_millisecond(*time).is_ok() && *time >= 0;
        let is_meant = |&edge: &Edge| self.text("snapshot") == Some(snapshot_word(edge, true));
        Origin {
            time: self.source["ts_ms"].as_i64().filter(in_calendar).unwrap_or(usual.time),
            serial: self.source["event_serial_no"].as_u64().and_then(|serial| serial.try_into().ok()).unwrap_or(0),
            edge: edges.into_iter().find(is_meant).unwrap_or_default(),
            place: 0,
            commit,
            change,
        }
    }
}
