//! `[[plugin]]` and `[[sink]]`.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use toml::Value;

use super::section::{LONGEST_PREFIX, Section, scalar};
use crate::pipeline::{OnError, Pipeline, PluginSpec, SinkSpec, StageSpec, Start};
use crate::plugin::{Code, Grants, Limits, Private, Role};
use crate::store::Folder;
use crate::target::http::Authorities;
use crate::target::sql::Address;
use crate::text::shell_word;

pub const POLICIES: [(&str, OnError); 2] = [("stop", OnError::Stop), ("dead-letter", OnError::DeadLetter)];

/// What paths are relative to, and what they must not lead to.
struct Places<'a> {
    file: &'a Path,
    private: Private,
    state: &'a Folder,
}

pub fn name(text: &str) -> Result<String, String> {
    let fits = (1..=100).contains(&text.len()) && !text.contains(char::is_control);
    if fits { Ok(text.into()) } else { Err("a name has 1 to 100 bytes, and no control characters".into()) }
}

pub fn read(
    plugins: Vec<Section>,
    sinks: Vec<Section>,
    base: &Path,
    state: &Folder,
) -> Result<(Vec<StageSpec>, Vec<SinkSpec>)> {
    let private = Private { folder: Some(state.0.clone()), contents: state.contents() };
    let base = &Places { file: base, private, state };
    let mut stages = plugins.into_iter().map(|section| stage(section, base, None)).collect::<Result<Vec<_>>>()?;
    let mut read_sink = |mut section: Section| {
        let own = std::mem::take(&mut section.plugins);
        let sink = SinkSpec { has_plugins: !own.is_empty(), ..sink(section, base)? };
        own.into_iter()
            .try_for_each(|section| stage(section, base, Some(&sink.plugin.name)).map(|own| stages.push(own)))?;
        Ok(sink)
    };
    let mut sinks = sinks.into_iter().map(&mut read_sink).collect::<Result<Vec<_>>>()?;
    if sinks.is_empty() {
        sinks.push(SinkSpec {
            start: Some(Start::Now),
            ..SinkSpec::new(PluginSpec::new(Code::Bundled("print".into()), "{}"))
        });
    }
    let deserializers = sinks.iter().filter_map(|sink| sink.deserializer.as_ref());
    require_distinct(
        stages.iter().map(|stage| &stage.plugin).chain(sinks.iter().map(|sink| &sink.plugin)).chain(deserializers),
    )?;
    Ok((stages, sinks))
}

fn require_distinct<'a>(mut plugins: impl Iterator<Item = &'a PluginSpec>) -> Result<()> {
    let mut seen = HashSet::new();
    match plugins.find(|plugin| !seen.insert(&plugin.name)) {
        Some(twin) => {
            bail!("two plugins are called {}. Give one of them a `name`, or a `deserializer.name`", twin.name)
        }
        None => Ok(()),
    }
}

/// Adds what `--plugin X` or `--plugin X=JSON` gives, each where its role belongs.
pub fn add(pipeline: &mut Pipeline, written: &[String]) -> Result<()> {
    for written in written {
        let (code, config) =
            written.split_once("={").map_or((&**written, "{}".into()), |(code, rest)| (code, format!("{{{rest}")));
        let mut code = Code::named(code, Path::new("")).map_err(|why| anyhow!("--plugin: {why}"))?;
        if let Code::Remote(remote) = &mut code {
            remote.kept_in = Some(pipeline.state.modules());
        }
        let spec = PluginSpec::new(code.clone(), &config);
        match spec.code.load()?.role {
            Role::Filter | Role::Transform => pipeline.stages.push(StageSpec::new(spec)),
            Role::Deserializer => match &mut pipeline.sinks[..] {
                [only] => only.deserializer = Some(spec),
                _ => bail!(
                    "--plugin {code}: the pipeline has several sinks. Set `deserializer` in the one that needs it"
                ),
            },
            Role::Sink => pipeline.sinks.push(SinkSpec::new(spec)),
        }
    }
    require_distinct(pipeline.plugins().map(|(spec, _)| spec))
}

/// `sink` is the one that it is for.
fn stage(mut section: Section, base: &Places, sink: Option<&String>) -> Result<StageSpec> {
    let is_named = section.written("name").is_some();
    let mut plugin = plugin(&mut section, "", base, false)?;
    if let Some((plugin, sink)) = plugin.as_mut().zip(sink).filter(|_| !is_named) {
        plugin.name = format!("{sink}.{}", plugin.name);
    }
    let (tables, patterns, routed_to) =
        (section.list("tables")?, section.patterns("table-pattern")?, section.list("routed-to")?);
    let (ordered, on_error) =
        (section.flag("ordered")?.unwrap_or(false), section.choice("on-error", &POLICIES)?.unwrap_or_default());
    let databases = super::databases::of_plugin(&mut section)?;
    let instances = section.number("instances", 1, 64)?.unwrap_or(1);
    if instances > 1 && ordered {
        return Err(section.error("instances", "an `ordered` plugin sees every row in turn, so it can have only one"));
    }
    if let Some(plugin) = plugin.as_mut().filter(|_| instances > 1) {
        plugin.limits.state = 0;
    }
    section.finish()?;
    Ok(StageSpec {
        may_get_partial_rows: false,
        plugin: plugin.ok_or_else(|| section.missing("use"))?,
        databases,
        tables,
        patterns,
        routed_to,
        sink: sink.cloned(),
        ordered,
        instances,
        on_error,
    })
}

fn sink(mut section: Section, base: &Places) -> Result<SinkSpec> {
    if let Some(bare) = section.text("deserializer")? {
        section.set("deserializer.use", bare);
    }
    let has_deserializer = section.unread_keys().any(|key| key.starts_with("deserializer."));
    let (sink, deserializer) =
        (plugin(&mut section, "", base, true)?, plugin(&mut section, "deserializer.", base, false)?);
    let (tables, on_error) = (section.list("tables")?, section.choice("on-error", &POLICIES)?.unwrap_or_default());
    let start = section.choice("start", &[("now", Start::Now), ("snapshot", Start::Snapshot)])?;
    let has_unique_keys = section.flag("unique-keys")?.unwrap_or(false);
    let inspect_interval = section.duration("inspect-interval")?;
    section.finish()?;
    if has_deserializer && deserializer.is_none() {
        return Err(section.missing("deserializer.use"));
    }
    Ok(SinkSpec {
        plugin: sink.ok_or_else(|| section.missing("use"))?,
        deserializer,
        tables,
        on_error,
        start,
        has_plugins: false,
        has_unique_keys,
        inspect_interval,
    })
}

fn plugin(section: &mut Section, prefix: &str, places: &Places, is_sink: bool) -> Result<Option<PluginSpec>> {
    let Places { file: base, private, state } = places;
    let key = |name: &str| format!("{prefix}{name}");
    let (mut code, given_name) =
        (section.parsed(&key("use"), |text| Code::named(text, base))?, section.parsed(&key("name"), name)?);
    let written_config = Some(section.written(&key("config")).map_or("{}".into(), |table| to_json(table).to_string()));
    let config = match section.value(&key("config"))? {
        Some(table @ Value::Table(_)) => to_json(table).to_string(),
        Some(_) => return Err(section.error(&key("config"), "it takes a table, such as { columns = [\"email\"] }")),
        None => "{}".into(),
    };
    let usual = Limits::default();
    let mut size = |name: &str, usual: usize| anyhow::Ok(section.size(&key(name))?.map_or(usual, |size| size as usize));
    let (memory, output, state_size) = (
        size("limits.memory", usual.memory)?,
        size("limits.output", usual.output)?,
        size("limits.state", usual.state)?,
    );
    if output > 2 << 30 {
        return Err(section.error(&key("limits.output"), "it can be at most 2GiB"));
    }
    let limits = Limits { memory, output, state: state_size, time: section.duration(&key("limits.time"))? };
    let dir = section.path(&key("allow.dir"), base)?.or(section.path(&key("allow.dir.path"), base)?);
    let read_only = section.flag(&key("allow.dir.read-only"))?;
    if read_only.is_some() && dir.is_none() {
        return Err(section.missing(&key("allow.dir.path")));
    }
    let authorities = section.path(&key("ca-file"), base)?.map(|path| Authorities::read(&path)).transpose();
    let mut grants = Grants {
        dir,
        dir_is_read_only: read_only.unwrap_or(false),
        private: private.clone(),
        authorities: authorities.map_err(|why| section.error(&key("ca-file"), why))?.unwrap_or_default(),
        http: section.list(&key("allow.http"))?.unwrap_or_default(),
        env: section.list(&key("allow.env"))?.unwrap_or_default(),
        ..Grants::default()
    };
    if grants.http.iter().any(|host| host.contains(['/', '*', '@'])) {
        return Err(section.error(&key("allow.http"), "it takes HOST or HOST:PORT, with no scheme, path or wildcard"));
    }
    match (&mut code, section.text(&key("sha256"))?) {
        (Some(Code::Remote(remote)), pin) => {
            pin.map(|pin| remote.pin(&pin)).transpose().map_err(|why| section.error(&key("sha256"), why))?;
            if !remote.is_pinned() {
                let inspect = format!("lsnpipe plugin inspect {}", shell_word(&remote.to_string()));
                return Err(section.error(&key("use"), format!("it needs a `sha256`, which this shows: {inspect}")));
            }
            (remote.authorities, remote.kept_in) = (grants.authorities.clone(), Some(state.modules()));
        }
        (Some(_), Some(_)) => return Err(section.error(&key("sha256"), "it is for a plugin at https:// or oci://")),
        _ => {}
    }
    if is_sink {
        grants.sql = section.parsed("allow.sql", |url| Address::parse(url, base))?;
        grants.kafka = section.value("allow.kafka")?.map(kafka);
        grants.schema_registry = super::connect::registry(section, base, grants.kafka.is_some())?;
        grants.objects = super::lake::objects(section, base, private)?;
        grants.catalog = super::lake::catalog(section)?;
    }
    if let Some(dir) = &grants.dir {
        private.admit(dir).map_err(|why| section.error(&key("allow.dir"), why))?;
    }
    if let Some(Address::Sqlite(file)) = &grants.sql {
        private.admit(file).map_err(|why| section.error("allow.sql", why))?;
    }
    Ok(code.map(|code| PluginSpec {
        name: given_name.unwrap_or(code.stem()),
        code,
        config,
        written_config,
        limits,
        grants,
    }))
}

/// The brokers alone, or a table of librdkafka's properties.
pub fn kafka(value: Value) -> BTreeMap<String, String> {
    let (mut properties, mut work) = (BTreeMap::new(), vec![(None::<String>, value)]);
    while let Some((path, value)) = work.pop() {
        match value {
            Value::Table(table) if path.as_ref().is_none_or(|path| path.len() <= LONGEST_PREFIX) => {
                work.extend(table.into_iter().map(|(key, value)| {
                    (Some(path.as_ref().map_or(key.clone(), |path| format!("{path}.{key}"))), value)
                }))
            }
            Value::Array(items) => {
                work.push((path, items.into_iter().map(scalar).collect::<Vec<_>>().join(",").into()))
            }
            // The last is met first, and `--set` puts its value last.
            one => _ = properties.entry(path.unwrap_or("bootstrap.servers".into())).or_insert(scalar(one)),
        }
    }
    properties
}

fn to_json(value: Value) -> serde_json::Value {
    match value {
        Value::Table(table) => table.into_iter().map(|(key, value)| (key, to_json(value))).collect(),
        Value::Array(items) => items.into_iter().map(to_json).collect(),
        Value::Datetime(time) => time.to_string().into(),
        plain => serde_json::json!(plain),
    }
}
