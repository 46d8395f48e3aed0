//! What a worker refuses, since Kafka keeps order only for each key.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result, bail};

use super::chain::Chain;
use super::ledger::{CopyReport, CopyState, Layout, Ledger};
use super::spec::{Invalid, Pipeline, SinkSpec};
use super::stage::{Mode, Withheld};
use super::versions::LoadedPipeline;
use crate::event::{Batch, Format};
use crate::plugin::{Code, topic_for};
use crate::source::kafka::{self, Sampled, Unreachable};
use crate::source::{Finding, Level, Survey};

/// How a worker's copy is mended.
pub const SEND_AGAIN: &str = "A worker can't resync. Have the topic's writer send the table again";
const ELSEWHERE: &str = "in the pipeline that writes the topics";

impl Pipeline {
    /// For the commands that ask the database itself.
    pub fn require_database_source(&self, command: &str) -> Result<()> {
        match self.kafka {
            Some(_) => bail!(Invalid(format!("{command} needs SQL Server, and this pipeline is a worker on Kafka"))),
            None => Ok(()),
        }
    }
}

/// Looks at the topics, and tries the plugins on their tables. It blocks.
pub async fn examine(pipeline: &Pipeline) -> Result<Sampled> {
    let mut sampled = kafka::survey(pipeline.kafka.as_ref().context("its source is not Kafka")?)?;
    // No one partition can tell that a table's name is misspelt, which would let its rows past a mask.
    let pipeline = &pipeline.clone().with_swaps()?;
    let announce = async |sees_only_some: bool| {
        let mut chain = Chain::detached(&pipeline.stages, Mode::Trial)?.started().await?;
        chain.sees_only_some = sees_only_some;
        chain.announce(&sampled.survey.schemas, &[], &pipeline.sinks).await
    };
    let (named, outputs) = (announce(false).await, announce(true).await.unwrap_or_default());
    let schemas = || outputs.iter().map(|output| &output.batch);
    let problems = |sink| collision(sink, schemas()).or_else(|| circle(pipeline, sink, schemas()));
    sampled.survey.problems.extend(pipeline.sinks.iter().filter_map(problems));
    match named.err().filter(|error| !error.is::<Withheld>()) {
        Some(error) if sampled.has_all_tables => sampled.survey.problems.push(format!("{error:#}")),
        Some(error) => sampled.survey.warnings.push(format!("going by the topics' newest messages, {error:#}")),
        None => {}
    }
    Ok(sampled)
}

/// A table that the `kafka` sink would write to a topic that the worker reads, and so for ever.
fn circle<'a>(pipeline: &Pipeline, sink: &SinkSpec, schemas: impl Iterator<Item = &'a Batch>) -> Option<String> {
    let (source, target) = (pipeline.kafka.as_ref()?, sink.plugin.grants.kafka.as_ref()?);
    let brokers = |properties: &BTreeMap<String, String>| {
        let lists = ["bootstrap.servers", "metadata.broker.list"].into_iter().filter_map(|name| properties.get(name));
        BTreeSet::from_iter(lists.flat_map(|list| list.split(',')).map(|broker| broker.trim().to_lowercase()))
    };
    if sink.plugin.code != Code::Bundled("kafka".into()) || brokers(&source.properties).is_disjoint(&brokers(target)) {
        return None;
    }
    let config: serde_json::Value = serde_json::from_str(&sink.plugin.config).ok()?;
    let topic = |Batch { table, .. }: &Batch| {
        topic_for(config["topic"].as_str(), &table.name, pipeline.json.topic(&table.name))
    };
    let mut topics = schemas.filter(|batch| sink.takes(batch)).map(topic);
    let read = topics.find(|topic| source.choose(vec![topic.clone()]).contains(topic))?;
    Some(format!(
        "the sink {} would write to the topic {read}, which this worker reads, so each event would go round for ever. \
         Give it a config.topic that `topics` and `topic-pattern` leave out",
        sink.plugin.name
    ))
}

/// Two databases' or schemas' tables that the `sql` sink would put in one.
fn collision<'a>(sink: &SinkSpec, schemas: impl Iterator<Item = &'a Batch>) -> Option<String> {
    if sink.has_unique_keys || sink.plugin.code != Code::Bundled("sql".into()) {
        return None;
    }
    let (config, mut taken) = (serde_json::from_str::<serde_json::Value>(&sink.plugin.config).ok()?, HashMap::new());
    for Batch { table, .. } in schemas.filter(|batch| sink.takes(batch)) {
        let owners: Vec<_> = table.identity().into_iter().filter_map(|at| table.columns[at].owner()).collect();
        let place = (table.name.fill(config["schema"].as_str().unwrap_or(""), &[]), table.name.name.to_lowercase());
        let (own, other) = (&table.name, *taken.entry((place, owners)).or_insert(&table.name));
        if other != own {
            return Some(format!(
                "the sink {} would put {other} of {} and {own} of {} in one table, where rows with the same key \
                 overwrite each other. Put {{database}} or {{schema}} in its config.schema, or add database_name with \
                 the metadata plugin and put it in the key. If they can have no key in common, set unique-keys = true",
                sink.plugin.name, other.database, own.database
            ));
        }
    }
    None
}

pub async fn admit_reload(new: &Pipeline, old: &Pipeline) -> Result<()> {
    let group = |pipeline: &Pipeline| pipeline.kafka.as_ref().map(|kafka| kafka.group.clone());
    if group(new) != group(old) {
        bail!(Invalid("`connector` and `group` change only with a restart".into()));
    }
    match examine(new).await {
        // Brokers that are down anyway are no reason to refuse.
        Err(error) if error.is::<Unreachable>() && new.source_digest == old.source_digest => Ok(()),
        examined => examined?.refusal(),
    }
}

/// For `check`: what the source has to say, and its tables where it could be asked.
pub async fn check_worker(pipeline: &Pipeline) -> (Vec<Finding>, Option<Survey>) {
    let finding = |level: Level| move |message: String| Finding { level, message };
    let Sampled { mut survey, topics, .. } = match examine(pipeline).await {
        Ok(sampled) => sampled,
        Err(error) => return (vec![finding(Level::Error)(format!("{error:#}"))], None),
    };
    let summary = format!(
        "Kafka answers. Topics: {}; partitions: {}; tables in their newest messages: {}",
        topics.len(),
        topics.values().sum::<i32>(),
        survey.schemas.len()
    );
    let mut findings = vec![finding(Level::Ok)(summary)];
    findings.extend(survey.warnings.drain(..).map(finding(Level::Warning)));
    findings.extend(survey.problems.drain(..).map(finding(Level::Error)));
    (findings, Some(survey))
}

/// Its ledger knows one partition, and only since this worker was given it.
pub fn describe(copy: &mut CopyReport) {
    match copy.state {
        CopyState::Unverified => {
            (copy.reason, copy.remedy) = (Some("a worker sees only a part of it".into()), None);
        }
        CopyState::Stale => (copy.position, copy.remedy) = (None, Some(SEND_AGAIN.into())),
        _ => {}
    }
}

/// Other plugins can import state and never use it, so they are stopped at their first write.
pub fn require_no_state(pipeline: &LoadedPipeline) -> Result<()> {
    for name in pipeline.spec.stages.iter().map(|stage| &stage.plugin.name).filter(|_| pipeline.spec.kafka.is_some()) {
        let loaded = &pipeline.plugins[name];
        if loaded.version.bundled.is_some() && loaded.plugin.module.may_keep_state() {
            bail!(Invalid(format!(
                "the plugin {name} keeps state, which would not follow a partition to another worker. Run it {ELSEWHERE}"
            )));
        }
    }
    Ok(())
}

/// The tables that a database would hold wrongly. `before` is the ledger without this layout.
pub fn unfit_tables(pipeline: &LoadedPipeline, layout: &Layout, before: &Ledger) -> Vec<String> {
    let mirrors = |sink: &String| {
        let plugin = &pipeline.plugins[sink].plugin;
        let config: serde_json::Value = serde_json::from_str(&plugin.config).unwrap_or_default();
        plugin.grants.sql.is_some() && config["mode"] != "changelog"
    };
    let sinks = pipeline.spec.sinks.iter().filter(|_| pipeline.spec.kafka.is_some());
    let misplaces = |sink: &SinkSpec| {
        let schemas = layout.schemas_of(&sink.plugin.name);
        collision(sink, schemas.iter()).or_else(|| circle(&pipeline.spec, sink, schemas.iter()))
    };
    let mut problems: Vec<_> = sinks.filter_map(misplaces).collect();
    for (id @ (sink, table), wanted) in layout.0.iter().filter(|_| pipeline.spec.kafka.is_some()) {
        let old = before.copies().get(id).map(|copy| &copy.key[..]);
        let why = wanted.schemas.iter().filter(|_| mirrors(sink)).find_map(|schema| unfit(schema, old));
        problems.extend(why.map(|why| {
            format!(
                "the sink {sink} can't mirror {table} in a worker, which has order only for each message key: {why}. \
                 Or leave it out of the sink's `tables`, or set mode = \"changelog\""
            )
        }));
    }
    problems
}

fn unfit(schema: &Batch, old_key: Option<&[String]>) -> Option<String> {
    let (key, own) = (&schema.table.key, &schema.source.key);
    // Rows that have one key then have one message key too.
    let holds_own = own.iter().all(|name| key.contains(name) && !schema.rewritten.contains(name));
    match old_key {
        _ if key.is_empty() || own.is_empty() => Some(format!("it has no key. Give it one {ELSEWHERE}")),
        _ if (schema.key_declared || schema.is_feed && key != own) && !holds_own => {
            Some(format!("a plugin gives it a new key, which lacks its own ({}). Do that {ELSEWHERE}", own.join(", ")))
        }
        Some(old) if old != key => Some(format!(
            "its key went from ({}) to ({}). Load it afresh, from a new topic into a new table",
            old.join(", "),
            key.join(", ")
        )),
        _ => None,
    }
}
