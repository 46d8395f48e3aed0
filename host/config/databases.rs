//! The keys that choose databases: the pipeline's, and those that a plugin is for.

use std::collections::HashSet;

use anyhow::{Result, bail};

use super::section::Section;
use crate::event::suggestion;
use crate::pipeline::Pipeline;
use crate::source::{Databases, Startup};

const NAME: &str = "database-name";

/// None for a pipeline with one name. Otherwise the section is left with the database that lists the others.
pub fn of_source(section: &mut Section) -> Result<Option<Databases>> {
    let is_list = section.written(NAME).is_some_and(|written| written.is_array());
    let names = if is_list { section.list(NAME)?.unwrap_or_default() } else { return Ok(None) };
    let mut seen = HashSet::new();
    if names.iter().any(|name| name.is_empty() || !seen.insert(name.to_lowercase())) {
        return Err(section.error(NAME, "a name is empty, or is given twice"));
    }
    section.set(NAME, "master");
    Ok(Some(Databases { names, ..Databases::default() }))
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
