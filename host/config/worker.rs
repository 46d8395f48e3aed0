//! `[source]` with `connector = "kafka"`, and what else a worker's file may not have.

use std::path::Path;

use anyhow::{Result, bail};

use super::plugins::{self, POLICIES};
use super::section::Section;
use crate::json::Json;
use crate::json::connect::topic_name;
use crate::pipeline::{OnError, OnStale, Pipeline};
use crate::source::{self, kafka};

pub const CONNECTORS: [(&str, bool); 2] = [("sqlserver-cdc", false), ("kafka", true)];

/// None for any other connector.
pub fn read(section: &mut Section) -> Result<Option<(kafka::Options, Json)>> {
    if section.choice("connector", &CONNECTORS)? != Some(true) {
        return Ok(None);
    }
    let properties = section.value("brokers")?.map(plugins::kafka);
    let mut fixed = kafka::Options::FIXED.iter().map(|(name, _)| *name).chain(["group.id"]);
    if let Some(name) = fixed.find(|name| properties.as_ref().is_some_and(|given| given.contains_key(*name))) {
        return Err(section.error("brokers", format!("lsnpipe sets {name} itself. Remove it")));
    }
    let (topics, patterns) = (section.list("topics")?.unwrap_or_default(), section.patterns("topic-pattern")?);
    if topics.iter().any(|topic| topic_name(topic) != *topic || !(1..250).contains(&topic.len())) {
        let why = "a topic has 1 to 249 of a-z, A-Z, 0-9, '.', '_' and '-'. A regular expression goes in topic-pattern";
        return Err(section.error("topics", why));
    }
    let skips_truncates = section.choice("debezium.skipped.operations", &[("t", true), ("none", false)])?;
    let (group, json) = (section.parsed("group", plugins::name)?, super::source::json(section, true)?);
    let (on_error, accepts_gap) = (section.choice("on-error", &POLICIES)?, section.flag("accept-gap")?);
    section.finish()?;
    if topics.is_empty() && patterns.is_empty() {
        return Err(section.missing("topics"));
    }
    let names_brokers = |given: &std::collections::BTreeMap<String, String>| {
        ["bootstrap.servers", "metadata.broker.list"]
            .iter()
            .any(|name| given.get(*name).is_some_and(|it| !it.is_empty()))
    };
    let missing = if properties.is_some() { "brokers.bootstrap.servers" } else { "brokers" };
    let options = kafka::Options {
        properties: properties.filter(names_brokers).ok_or_else(|| section.missing(missing))?,
        group: group.ok_or_else(|| section.missing("group"))?,
        accepts_gap: accepts_gap.unwrap_or(false),
        skips_truncates: skips_truncates.unwrap_or(false),
        stops_at_unreadable: on_error != Some(OnError::DeadLetter),
        placeholder: json.placeholder.clone(),
        partition: None,
        topics,
        patterns,
    };
    Ok(Some((options, json)))
}

/// What a worker has for SQL Server's options. They name no server, and take no snapshot.
pub fn without_server(group: &str, label: &str) -> Result<source::Options> {
    let mut section = Section::new("[source]");
    let blank = ["hostname", "username", "password"].map(|key| (key, ""));
    let others = [("database-name", "-"), ("table-pattern", ".*"), ("scan.startup.mode", "latest-offset")];
    blank.into_iter().chain(others).for_each(|(key, value)| section.set(key, value));
    let (mut options, ..) = super::source::read(&mut section, Path::new(""), label)?;
    options.server.database = group.into();
    Ok(options)
}

/// Refuses what needs more than order by key, and leaves its plugins no room for state.
pub fn restrict(pipeline: &mut Pipeline) -> Result<()> {
    if pipeline.kafka.is_none() {
        return Ok(());
    }
    if pipeline.on_stale != OnStale::Warn {
        bail!("on-stale: a worker can't resync, so it can only warn. Remove it");
    }
    for stage in &mut pipeline.stages {
        if stage.ordered {
            bail!(
                "the plugin {} is `ordered`, and a worker has order only for each key. Run it in the pipeline that \
                 writes the topics",
                stage.plugin.name
            );
        }
        (stage.plugin.limits.state, stage.may_get_partial_rows) = (0, true);
    }
    Ok(())
}
