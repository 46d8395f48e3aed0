//! Which of a pipeline's databases a command is for.

use anyhow::{Context, Result, anyhow, bail};

use super::args::PipelineArgs;
use crate::admin::Client;
use crate::event::suggestion;
use crate::pipeline::{Invalid, Part, Pipeline, StoredUnit, database_units, key_of, source_state, stored_units};
use crate::plugin::Plugin;
use crate::store::{Folder, Store};

const NAME_ONE: &str = "this is for one database. Name it with --database";

/// What a command finds in the state folder.
pub enum Stored {
    One(Folder),
    Many(Vec<StoredUnit>),
}

impl PipelineArgs {
    /// The pipeline itself where it reads one database, and otherwise one for each that is meant.
    pub async fn each_of(&self, pipeline: &Pipeline) -> Result<Vec<Pipeline>> {
        match pipeline.has_units() {
            true => database_units(pipeline, self.database.as_deref()).await,
            false => pipeline.require_database(self.database.as_deref()).map(|()| vec![pipeline.clone()]),
        }
    }

    pub async fn load_one(&self) -> Result<Pipeline> {
        let pipeline = self.origin().load()?;
        pipeline.require_database_source("this command")?;
        let first = self.each_of(&pipeline).await?.into_iter().next().context(NAME_ONE)?;
        match unit_of(&first).filter(|_| self.database.is_none()) {
            Some(unit) => bail!(Invalid(format!("{NAME_ONE}, such as {}", unit.name))),
            None => Ok(first),
        }
    }

    /// None where no host is running.
    pub fn client(&self) -> Result<Option<Client>> {
        Ok(Client::connect(&self.locate()?.1)?.map(|client| client.of_unit(self.database.as_deref())))
    }

    /// With `--database`, that one alone.
    pub fn stored(&self) -> Result<Stored> {
        let (name, folder) = self.locate()?;
        let Some(wanted) = &self.database else {
            return Ok(stored_units(&folder)?.map_or(Stored::One(folder), Stored::Many));
        };
        let (known, folders): (Vec<_>, Vec<_>) = match stored_units(&folder)? {
            Some(units) => units.into_iter().map(|unit| (unit.part.name, unit.folder)).unzip(),
            None => {
                let stream = source_state(&Store::read_or_empty(&folder)?)?.stream;
                stream.map(|stream| (stream.database, folder)).into_iter().unzip()
            }
        };
        let found = known.iter().zip(folders).find(|(known, _)| key_of(known) == key_of(wanted));
        let never = || anyhow!("{name} has never read a database {wanted}.{}", suggestion(wanted, &known));
        found.map(|(_, folder)| Stored::One(folder)).ok_or_else(never)
    }

    pub fn stored_one(&self) -> Result<Folder> {
        match self.stored()? {
            Stored::One(folder) => Ok(folder),
            Stored::Many(_) => bail!(Invalid(NAME_ONE.into())),
        }
    }
}

pub fn unit_of(pipeline: &Pipeline) -> Option<&Part> {
    pipeline.unit.as_ref().map(|unit| &unit.part)
}

/// Says whose an error is.
pub fn within<T>(pipeline: &Pipeline, outcome: Result<T>) -> Result<T> {
    match unit_of(pipeline) {
        Some(unit) => outcome.with_context(|| unit.to_string()),
        None => outcome,
    }
}

/// While this is held, no unit has to compile the plugins again. One that fails is left for the command to report.
pub fn compiled(whole: &Pipeline) -> Vec<Plugin> {
    let Some(whole) = Some(whole.clone()).filter(Pipeline::has_units).and_then(|whole| whole.with_swaps().ok()) else {
        return Vec::new();
    };
    whole.plugins().filter_map(|(spec, roles)| spec.load(roles).ok()).collect()
}
