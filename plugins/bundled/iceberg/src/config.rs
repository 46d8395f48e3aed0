//! The sink's settings, and what they make of a source table.

use std::time::Duration;

use bytesize::ByteSize;
use lake::fields::{self, Times};
use lsnpipe_plugin::parquet::{Field, FieldType};
use lsnpipe_plugin::{Failure, Result, Table};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::metadata::{MODE, SINK, SOURCE};
use crate::rest::Name;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Mode {
    #[default]
    Mirror,
    Changelog,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "kebab-case")]
pub struct Config {
    #[serde(default)]
    pub mode: Mode,
    namespace: Option<String>,
    #[serde(default)]
    times: Times,
    pub roll_size: Option<ByteSize>,
    #[serde(default, with = "humantime_serde")]
    pub roll_time: Option<Duration>,
}

/// What a source table needs of the target.
pub struct Wanted {
    pub name: Name,
    pub fields: Vec<Field>,
    /// Empty for a changelog.
    pub key: Vec<String>,
    /// The properties that keep others' rows out of the table.
    pub claims: Value,
}

impl Config {
    pub fn check(&self) -> Result<()> {
        match self.levels("d", "s").iter().any(|level| level.is_empty() || level.contains(['{', '}'])) {
            true => {
                Err(Failure::fatal("`namespace` takes names between dots, which may contain {database} and {schema}"))
            }
            false => Ok(()),
        }
    }

    fn levels(&self, database: &str, schema: &str) -> Vec<String> {
        let fill = |level: &str| {
            Vec::from_iter(level.split("{database}").map(|part| part.replace("{schema}", schema))).join(database)
        };
        self.namespace.as_deref().unwrap_or("{schema}").split('.').map(fill).collect()
    }

    pub fn name(&self, table: &Table) -> Name {
        Name { namespace: self.levels(&table.name.database, &table.name.schema), table: table.name.name.clone() }
    }

    pub fn wanted(&self, sink: &str, table: &Table) -> Result<Wanted> {
        let (fields, key) = match self.mode {
            Mode::Changelog => (fields::of_changelog(table, self.times)?, Vec::new()),
            Mode::Mirror => (fields::of_rows(table, self.times), table.key.clone()),
        };
        let is_float = |field: &Field| matches!(field.field_type, FieldType::Float32 | FieldType::Float64);
        let has_float_key = fields.iter().any(|field| key.contains(&field.name) && is_float(field));
        if self.mode == Mode::Mirror && (key.is_empty() || has_float_key) {
            return Err(Failure::fatal(
                "a mirror needs a key, with no float in it. Give it one with the columns plugin, or send it to a \
                 sink with mode = \"changelog\"",
            ));
        }
        let claims = json!({SINK: sink, SOURCE: lake::label(&table.name), MODE: self.mode});
        Ok(Wanted { name: self.name(table), fields, key, claims })
    }
}
