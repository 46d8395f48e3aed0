//! Pipeline files, and the Flink jobs and Debezium configurations that stand for them.

mod connect;
mod databases;
mod document;
mod import;
mod lake;
mod plugins;
mod schema;
mod section;
mod server;
mod source;
mod worker;

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
pub use document::Document;
pub use import::Draft;
use import::{debezium, flink};
pub use schema::schema;
pub use section::Section;

use crate::pipeline::{Invalid, OnFailure, OnStale, Pipeline};
use crate::store::Folder;
use crate::text::{LARGEST_FILE, read_text};
use crate::variables::Variables;

/// For each plugin of a host that pauses. One that exits has no limit unless it is given one.
const DEAD_LETTER_LIMIT: u64 = 100_000;
const STANDBY_TIMEOUT: Duration = Duration::from_secs(15);

/// A pipeline as the command line gives it.
#[derive(Clone, Default)]
pub struct Origin {
    pub path: PathBuf,
    /// `KEY=VALUE`.
    pub overrides: Vec<String>,
    /// More plugins, after the file's.
    pub plugins: Vec<String>,
}

fn is_flink_job(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("sql"))
}

/// The pipeline file for a Flink job or a Debezium connector, with variables in place of its secrets.
pub fn import(path: &Path, offset: Option<&Path>) -> Result<String> {
    let convert = || {
        let text = read_text(path, LARGEST_FILE)?;
        let pipeline = match is_flink_job(path) {
            true if offset.is_some() => bail!("--offset goes with a Debezium configuration"),
            true => flink::translate(&text, Draft::without_secrets())?,
            false => debezium::translate(&text, offset)?,
        };
        // An option that would be refused at the start is refused now. Variables need not be set yet.
        let settled = regex::Regex::new(r"([^$])\$\{\w+\}")?.replace_all(&pipeline, "${1}1");
        let mut source = Document::parse(&settled, false)?.source;
        databases::of_source(&mut source, None)?;
        source::read(&mut source, Path::new(""), "")?;
        Draft::differences(&pipeline).for_each(|what| tracing::warn!("{what}"));
        Ok(pipeline)
    };
    convert().with_context(|| Invalid(path.display().to_string()))
}

impl Origin {
    /// `warns` tells how a Flink job runs differently here.
    fn document(&self, warns: bool) -> Result<Document> {
        let text = read_text(&self.path, LARGEST_FILE)?;
        let mut document = match is_flink_job(&self.path) {
            true => {
                let pipeline = flink::translate(&text, Draft::with_secrets())?;
                Draft::differences(&pipeline).filter(|_| warns).for_each(|what| tracing::warn!("{what}"));
                Document::parse(&pipeline, false)?
            }
            false
                if self.path.extension().is_some_and(|extension| {
                    ["json", "properties", "yaml", "yml"].iter().any(|known| extension == *known)
                }) =>
            {
                bail!("a Debezium configuration doesn't run as it is. `lsnpipe import` makes a pipeline file of it")
            }
            false => Document::parse(&text, true)?,
        };
        self.overrides.iter().try_for_each(|setting| document.set(setting))?;
        Ok(document)
    }

    fn context(&self) -> Invalid {
        Invalid(self.path.display().to_string())
    }

    pub fn load(&self) -> Result<Pipeline> {
        let load = || {
            let mut pipeline = build(self.document(true)?, &self.path)?;
            plugins::add(&mut pipeline, &self.plugins)?;
            worker::restrict(&mut pipeline).map(|()| pipeline)
        };
        load().with_context(|| self.context())
    }

    /// The name and the state folder alone, which need none of the pipeline's secrets.
    pub fn locate(&self) -> Result<(String, Folder)> {
        self.document(false)
            .and_then(|mut document| identity(document.root.based_at(base_of(&self.path)), &self.path))
            .with_context(|| self.context())
    }
}

fn identity(root: &mut Section, path: &Path) -> Result<(String, Folder)> {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let folder = root.path("state-dir", base_of(path))?.unwrap_or(base_of(path).join(format!("{stem}.state")));
    Ok((root.parsed("name", plugins::name)?.unwrap_or(stem.into()), Folder(folder)))
}

fn base_of(path: &Path) -> &Path {
    path.parent().unwrap_or(Path::new(""))
}

/// Paths in the document are relative to `path`, which need not exist.
pub fn build(document: Document, path: &Path) -> Result<Pipeline> {
    let base = base_of(path);
    let variables = Variables::used_in(&document.fingerprint(), base);
    let rebuild = variables.reads_files().then(|| (document.clone(), path.to_owned()));
    let Document { mut root, mut source, mut plugins, mut sinks } = document;
    [&mut root, &mut source]
        .into_iter()
        .chain(&mut plugins)
        .chain(&mut sinks)
        .for_each(|section| _ = section.based_at(base));
    let sharing = databases::Sharing::read(&mut root)?;
    // A database that joins or leaves changes nothing for the others.
    let databases = databases::of_source(&mut source, sharing.standby_database.as_deref())?;
    let mut digest = DefaultHasher::new();
    (source.fingerprint(), Variables::used_in(&source.fingerprint(), base).values()).hash(&mut digest);
    let (name, state) = identity(&mut root, path)?;
    let address = |text: &str| {
        text.replace("localhost", "127.0.0.1").parse().map_err(|_| "it takes an address such as 127.0.0.1:9464".into())
    };
    let admin_listen = root.parsed("admin.listen", address)?.unwrap_or(([127, 0, 0, 1], 0).into());
    let control_listen = root.parsed("admin.control-listen", address)?;
    let outbox_limit = root.size("outbox.limit")?.unwrap_or(4 << 30);
    let on_failure =
        root.choice("on-failure", &[("exit", OnFailure::Exit), ("pause", OnFailure::Pause)])?.unwrap_or_default();
    let responses = [("warn", OnStale::Warn), ("resync", OnStale::Resync), ("pause", OnStale::Pause)];
    let on_stale = root.choice("on-stale", &responses)?.unwrap_or_default();
    let usual_limit = (on_failure == OnFailure::Pause).then_some(DEAD_LETTER_LIMIT);
    let dead_letter_limit = root.number("dead-letters.limit", 1, 100_000_000)?.or(usual_limit);
    let standby_timeout = root.duration("standby.timeout")?.unwrap_or(STANDBY_TIMEOUT);
    if standby_timeout < Duration::from_secs(1) {
        return Err(root.error("standby.timeout", "it must be at least 1s"));
    }
    root.finish()?;
    let label = path.display().to_string();
    let (kafka, (options, json, remarks)) = match worker::read(&mut source)? {
        Some((kafka, json)) => (Some(kafka.clone()), (worker::without_server(&kafka.group, &label)?, json, Vec::new())),
        None => (None, source::read(&mut source, base, &label)?),
    };
    let (stages, sinks) = plugins::read(plugins, sinks, base, &state)?;
    connect::require_no_leak(&json.connect, &sinks)?;
    let mut pipeline = Pipeline {
        pools: None,
        standby_database: None,
        databases,
        unit: None,
        source: options,
        source_digest: digest.finish(),
        is_embedded: false,
        rebuild: rebuild.map(|(document, path)| Arc::new(move || build(document.clone(), &path)) as _),
        name,
        state,
        admin_listen,
        control_listen,
        outbox_limit,
        dead_letter_limit,
        on_failure,
        on_stale,
        standby_timeout,
        kafka,
        json,
        stages,
        sinks,
        variables,
        remarks,
    };
    sharing.apply(&mut pipeline)?;
    databases::require_fit(&pipeline).map(|()| pipeline)
}
