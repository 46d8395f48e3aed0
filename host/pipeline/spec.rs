//! A pipeline as its file describes it.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};

use super::pools::Pools;
use super::problem::{Part, PartKind};
use super::unit::{Unit, key_of};
use crate::event::{Batch, TableName};
use crate::json::Json;
use crate::plugin::{Code, Grants, Limits, Module, Plugin, Role};
use crate::source;
use crate::store::Folder;
use crate::variables::Variables;

/// Marks an error as the user's to mend in a file or a flag.
#[derive(Debug)]
pub struct Invalid(pub String);

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone)]
pub struct Pipeline {
    pub name: String,
    pub state: Folder,
    pub admin_listen: SocketAddr,
    /// Where the routes that need the token are, if not at `admin_listen`.
    pub control_listen: Option<SocketAddr>,
    pub outbox_limit: u64,
    /// For each plugin.
    pub dead_letter_limit: Option<u64>,
    pub on_failure: OnFailure,
    pub on_stale: OnStale,
    /// How long a standby waits for a heartbeat.
    pub standby_timeout: Duration,
    pub source: source::Options,
    /// Where it reads many.
    pub databases: Option<source::Databases>,
    /// Where it is one of many that the pipeline file stands for.
    pub unit: Option<Unit>,
    /// What its units share, where it has many.
    pub pools: Option<Arc<Pools>>,
    /// Which of many holds the lease.
    pub standby_database: Option<String>,
    /// A hash of `[source]` with its variables filled in.
    pub source_digest: u64,
    /// Where it is a worker. Of `source`, only the label and the database's name then mean anything.
    pub kafka: Option<source::kafka::Options>,
    pub json: Json,
    /// The pipeline's, then each sink's own.
    pub stages: Vec<StageSpec>,
    pub sinks: Vec<SinkSpec>,
    /// Whether its one sink is this process.
    pub is_embedded: bool,
    pub variables: Variables,
    /// Builds it again from the same text. None where it has no secret files to read.
    pub rebuild: Option<Arc<dyn Fn() -> Result<Pipeline> + Send + Sync>>,
    /// What `check` says about options that are accepted but have nothing to do here.
    pub remarks: Vec<String>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnFailure {
    #[default]
    Exit,
    Pause,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnStale {
    #[default]
    Warn,
    Resync,
    Pause,
}

#[derive(Clone)]
pub struct PluginSpec {
    pub name: String,
    pub code: Code,
    /// JSON.
    pub config: String,
    /// The same as the file has it, with its variables not filled in.
    pub written_config: Option<String>,
    pub limits: Limits,
    pub grants: Grants,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum OnError {
    #[default]
    Stop,
    DeadLetter,
}

/// A filter or a transform.
#[derive(Clone)]
pub struct StageSpec {
    pub plugin: PluginSpec,
    /// None is all.
    pub databases: Option<source::Databases>,
    /// Source tables; None is all.
    pub tables: Option<Vec<String>>,
    /// Over the source's `schema.table`, beside `tables`.
    pub patterns: Vec<regex::Regex>,
    /// Names that earlier plugins have given; None is all.
    pub routed_to: Option<Vec<String>>,
    /// The one sink that it is for.
    pub sink: Option<String>,
    pub ordered: bool,
    /// Whether the source can leave a value out of a new row, which plugins don't expect.
    pub may_get_partial_rows: bool,
    pub instances: usize,
    pub on_error: OnError,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Start {
    Now,
    Snapshot,
}

#[derive(Clone)]
pub struct SinkSpec {
    pub plugin: PluginSpec,
    pub deserializer: Option<PluginSpec>,
    /// As the plugins have named them; None is all.
    pub tables: Option<Vec<String>>,
    pub on_error: OnError,
    pub start: Option<Start>,
    /// Whether some stages are for it alone.
    pub has_plugins: bool,
    /// The user's word that no two databases give it the same key in one table.
    pub has_unique_keys: bool,
    /// How often each of its tables is looked for in the target.
    pub inspect_interval: Option<Duration>,
}

impl PluginSpec {
    pub fn new(code: Code, config: &str) -> Self {
        PluginSpec {
            name: code.stem(),
            code,
            config: config.into(),
            written_config: None,
            limits: Limits::default(),
            grants: Grants::default(),
        }
    }

    /// The plugin as written, whatever a swap may have put in its place.
    pub fn load(&self, roles: &[Role]) -> Result<Plugin> {
        self.with(self.code.load()?, &self.config, roles)
    }

    pub(super) fn with(&self, module: Arc<Module>, config: &str, roles: &[Role]) -> Result<Plugin> {
        if !roles.contains(&module.role) {
            let place = match module.role {
                Role::Filter | Role::Transform => "under [[plugin]]",
                Role::Deserializer => "in a sink's `deserializer`",
                Role::Sink => "under [[sink]]",
            };
            let wanted = roles.iter().map(Role::to_string).collect::<Vec<_>>().join(" or ");
            bail!("{} must be a {wanted}, and this plugin is a {}, which goes {place}", self.name, module.role);
        }
        let (name, grants) = (self.name.clone(), self.grants.clone());
        Ok(Plugin { name, module, config: config.into(), limits: self.limits, grants, meter: Arc::default() })
    }
}

impl StageSpec {
    pub const ROLES: &[Role] = &[Role::Filter, Role::Transform];

    pub fn new(plugin: PluginSpec) -> Self {
        StageSpec {
            may_get_partial_rows: false,
            plugin,
            databases: None,
            tables: None,
            patterns: Vec::new(),
            routed_to: None,
            sink: None,
            ordered: false,
            instances: 1,
            on_error: OnError::Stop,
        }
    }

    pub fn applies_to(&self, batch: &Batch) -> bool {
        let StageSpec { tables, patterns, routed_to, .. } = self;
        let named = tables.iter().flatten().any(|table| batch.source.answers_to(table));
        let matched = patterns
            .iter()
            .any(|pattern| matches(pattern, &batch.source.name) || matches(pattern, &batch.source.current_name));
        (named || matched || tables.is_none() && patterns.is_empty())
            && self.databases.as_ref().is_none_or(|chosen| chosen.includes(&batch.source.name.database))
            && routed_to.as_ref().is_none_or(|names| names.iter().any(|name| batch.table.name.answers_to(name, false)))
    }
}

pub fn matches(pattern: &regex::Regex, table: &TableName) -> bool {
    pattern.is_match(&format!("{}.{}", table.schema, table.name))
}

/// Takes one of these sinks out of the batch's audience.
pub fn exclude(batch: &mut Batch, sink: &str, sinks: &[SinkSpec]) {
    let audience = batch.audience.get_or_insert_with(|| sinks.iter().map(|sink| sink.plugin.name.clone()).collect());
    audience.retain(|name| name != sink);
}

impl SinkSpec {
    pub fn new(plugin: PluginSpec) -> Self {
        SinkSpec {
            plugin,
            deserializer: None,
            tables: None,
            on_error: OnError::Stop,
            start: None,
            has_plugins: false,
            has_unique_keys: false,
            inspect_interval: None,
        }
    }

    /// Whether a batch in the outbox is for it. Its own plugins may have renamed the table.
    pub fn takes(&self, batch: &Batch) -> bool {
        self.has_plugins && batch.audience.as_deref() == Some(std::slice::from_ref(&self.plugin.name))
            || self.wants(batch)
    }

    /// Whether a batch from the pipeline's plugins is for it.
    pub fn wants(&self, batch: &Batch) -> bool {
        batch.audience.as_ref().is_none_or(|sinks| sinks.contains(&self.plugin.name))
            && self
                .tables
                .as_ref()
                .is_none_or(|tables| tables.iter().any(|table| batch.table.name.answers_to(table, false)))
    }
}

impl Pipeline {
    pub fn database(&self) -> Part {
        PartKind::Database.named(&self.source.server.database)
    }

    pub fn sink(&self, name: &str) -> Option<&SinkSpec> {
        self.sinks.iter().find(|sink| sink.plugin.name == name)
    }

    /// What a sink's target knows it by.
    pub fn receipt_name(&self, sink: &str) -> String {
        // Workers whose files have different names must still meet at one receipt.
        let owner = self.kafka.as_ref().map_or(&self.name, |kafka| &kafka.group);
        match &self.unit {
            Some(unit) => format!("{owner}.{}.{sink}", key_of(&unit.part.name)),
            None => format!("{}.{sink}", self.name),
        }
    }

    /// For `--database`, where it reads one.
    pub fn require_database(&self, named: Option<&str>) -> Result<()> {
        let own = &self.source.server.database;
        match named.filter(|named| key_of(named) != key_of(own)) {
            Some(named) => bail!(Invalid(format!("the pipeline reads the database {own}, not {named}"))),
            None => Ok(()),
        }
    }

    /// With the connections' secret files read again. If one can't be read now, the old values stand.
    pub fn with_fresh_secrets(&self) -> Pipeline {
        let mut pipeline = self.clone();
        match self.rebuild.as_ref().map(|rebuild| rebuild()) {
            None => {}
            Some(Err(error)) => tracing::warn!("{error:#}"),
            Some(Ok(fresh)) => {
                for sink in &mut pipeline.sinks {
                    fresh
                        .sink(&sink.plugin.name)
                        .iter()
                        .for_each(|fresh| sink.plugin.grants = fresh.plugin.grants.clone());
                }
                (pipeline.source.server, pipeline.source_digest) = (fresh.source.server, fresh.source_digest);
                pipeline.kafka = fresh.kafka;
            }
        }
        pipeline
    }

    /// Every plugin, with the roles that its place allows.
    pub fn plugins(&self) -> impl Iterator<Item = (&PluginSpec, &'static [Role])> {
        let stages = self.stages.iter().map(|stage| (&stage.plugin, StageSpec::ROLES));
        let deserializers =
            self.sinks.iter().filter_map(|sink| Some((sink.deserializer.as_ref()?, &[Role::Deserializer][..])));
        stages.chain(deserializers).chain(self.sinks.iter().map(|sink| (&sink.plugin, &[Role::Sink][..])))
    }
}
