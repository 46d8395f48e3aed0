//! The keys that choose databases: the pipeline's, and those that a plugin is for.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};

use super::section::Section;
use crate::event::suggestion;
use crate::pipeline::{Pipeline, Pools};
use crate::source::{Databases, Pool, Startup};

const NAME: &str = "database-name";
const EXCLUDED: &str = "database-exclude-pattern";
const IDLE: &str = "idle-poll-interval";

/// None for a pipeline with one name. Otherwise the section is left with the database of the whole, which
/// only a lease is kept in.
pub fn of_source(section: &mut Section, lease_database: Option<&str>) -> Result<Option<Databases>> {
    let is_list = section.written(NAME).is_some_and(|written| written.is_array());
    let (patterns, excluded) = (section.patterns("database-pattern")?, section.patterns(EXCLUDED)?);
    if patterns.is_empty() && !excluded.is_empty() {
        return Err(section.error(EXCLUDED, "it goes with database-pattern"));
    }
    let names = match is_list {
        true => section.list(NAME)?.unwrap_or_default(),
        false if patterns.is_empty() => return Ok(None),
        false => Vec::from_iter(section.text(NAME)?),
    };
    let mut seen = HashSet::new();
    if names.iter().any(|name| name.is_empty() || !seen.insert(name.to_lowercase())) {
        return Err(section.error(NAME, "a name is empty, or is given twice"));
    }
    section.set(NAME, lease_database.unwrap_or("master"));
    if section.written(IDLE).is_none() {
        section.set(IDLE, "2s");
    }
    Ok(Some(Databases { names, patterns, excluded }))
}

/// The top level's keys for many databases.
pub struct Sharing {
    pub standby_database: Option<String>,
    source: Option<usize>,
    sink: Option<usize>,
    memory: Option<u64>,
}

impl Sharing {
    pub fn read(root: &mut Section) -> Result<Self> {
        Ok(Sharing {
            standby_database: root.text("standby.database")?,
            source: root.number("pool.source", 2, 10_000)?,
            sink: root.number("pool.sink", 1, 10_000)?,
            memory: root.size("pool.memory")?,
        })
    }

    pub fn apply(self, pipeline: &mut Pipeline) -> Result<()> {
        let Sharing { standby_database, source, sink, memory } = self;
        if pipeline.databases.is_none() {
            let is_given = standby_database.is_some() || source.is_some() || sink.is_some() || memory.is_some();
            ensure!(!is_given, "`pool` and standby.database are for a list in database-name, or a database-pattern");
            return Ok(());
        }
        pipeline.source.pool = Some(Pool::new(source.unwrap_or(16)));
        pipeline.pools = Some(Pools::new(sink.unwrap_or(16), memory.unwrap_or(256 << 20) as usize));
        pipeline.standby_database = standby_database;
        Ok(())
    }
}

/// None is all.
pub fn of_plugin(section: &mut Section) -> Result<Option<Databases>> {
    let (names, patterns) = (section.list("databases")?.unwrap_or_default(), section.patterns("database-pattern")?);
    Ok((!names.is_empty() || !patterns.is_empty()).then_some(Databases { names, patterns, excluded: Vec::new() }))
}

/// A misspelt database would leave its rows unmasked.
pub fn require_fit(pipeline: &Pipeline) -> Result<()> {
    let one = Databases { names: vec![pipeline.source.server.database.clone()], ..Databases::default() };
    let read = pipeline.databases.as_ref().unwrap_or(&one);
    if pipeline.kafka.is_some() && pipeline.stages.iter().any(|stage| stage.databases.is_some()) {
        bail!("a worker has no list of databases to choose from. Give the plugin `tables`, as DATABASE.SCHEMA.TABLE");
    }
    for (stage, chosen) in pipeline.stages.iter().filter_map(|stage| Some((stage, stage.databases.as_ref()?))) {
        let plugin = &stage.plugin.name;
        if let Some(name) = chosen.names.iter().find(|name| !read.includes(name)) {
            let hint = suggestion(name, &read.names);
            bail!("the plugin {plugin} is for the database {name}, which the pipeline doesn't read.{hint}");
        }
        if read.patterns.is_empty() && !read.names.iter().any(|name| chosen.includes(name)) {
            bail!("the database-pattern of the plugin {plugin} matches no database that the pipeline reads");
        }
    }
    if pipeline.databases.is_some() && matches!(pipeline.source.startup, Startup::After(_) | Startup::Within { .. }) {
        bail!(
            "scan.startup.mode = \"specific-offset\" names a place in one database's log. With many, use \"timestamp\""
        );
    }
    Ok(())
}
