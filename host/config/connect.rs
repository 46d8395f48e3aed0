//! The keys that stand for Kafka Connect's transforms and converters.

use std::path::Path;

use anyhow::{Result, anyhow, bail};
use toml::Value;

use super::Section;
use crate::event::TableName;
use crate::json::connect::{Action, Connect, Converter, Deletes, KeyColumns, Meta, Rewrite, Side, Transform, Unwrap};
use crate::pipeline::SinkSpec;
use crate::target::http::Authorities;
use crate::target::registry;

const KEY: &str = "debezium.transforms";

type Reader = fn(&mut Section) -> Result<Action>;

pub const TRANSFORMS: [(&str, Reader); 9] = [
    ("ExtractNewRecordState", unwrap),
    ("ByLogicalTableRouter", merge),
    ("RegexRouter", |section| Ok(Action::Route(required(section, "regex", "replacement")?))),
    ("ReplaceField$Key", |section| replace(section, Side::Key)),
    ("ReplaceField$Value", |section| replace(section, Side::Value)),
    ("MaskField$Key", |section| mask(section, Side::Key)),
    ("MaskField$Value", |section| mask(section, Side::Value)),
    ("ExtractField$Key", |section| Ok(Action::ExtractKey(section.text("field")?.ok_or(section.missing("field"))?))),
    ("ValueToKey", value_to_key),
];

pub fn read(section: &mut Section) -> Result<Connect> {
    let converters = [("json", Converter::Json), ("avro", Converter::Avro), ("string", Converter::Text)];
    let mut numeric = |side: &str| {
        let formats = [("BASE64", false), ("NUMERIC", true)];
        anyhow::Ok(section.choice(&format!("debezium.{side}.converter.decimal.format"), &formats)?.unwrap_or(false))
    };
    let (numeric_keys, numeric_values) = (numeric("key")?, numeric("value")?);
    let template = |text: &str| match TableName::default().fill(text, &[("prefix", "")]).contains(['{', '}']) {
        true => Err("it can have {prefix}, {database}, {schema} and {table}".into()),
        false => Ok(text.into()),
    };
    let transforms = match section.value(KEY)? {
        None => Vec::new(),
        Some(Value::Array(all)) => all,
        Some(_) => return Err(section.error(KEY, "it takes a list of tables, which `lsnpipe import` writes")),
    };
    let (transforms, problems): (Vec<_>, Vec<_>) = transforms.into_iter().map(transform).partition(Result::is_ok);
    if !problems.is_empty() {
        let problems = problems.into_iter().filter_map(Result::err);
        let problems = problems.map(|error| section.error(KEY, error.to_string().replace('\n', " ")).to_string());
        bail!("{}", problems.collect::<Vec<_>>().join("\n"));
    }
    let transforms: Vec<_> = transforms.into_iter().flatten().collect();
    let by_row = |transform: &Transform| matches!(transform.action, Action::Unwrap(Unwrap { route_by: Some(_), .. }));
    if transforms.iter().skip_while(|transform| !by_row(transform)).skip(1).any(Transform::reads_topic) {
        return Err(section.error(KEY, "no router or predicate can follow route.by.field"));
    }
    Ok(Connect {
        key_columns: section.parsed("debezium.key.columns", KeyColumns::parse)?.unwrap_or_default(),
        topic: section.parsed("debezium.topic.template", template)?,
        key: section.choice("debezium.key.format", &converters)?,
        value: section.choice("debezium.value.format", &converters[..2])?,
        avro_schema_names: adjusts(section, "debezium.schema.name.adjustment.mode")?,
        avro_field_names: adjusts(section, "debezium.field.name.adjustment.mode")?,
        skips_unchanged: section.flag("debezium.skip.messages.without.change")?.unwrap_or(false),
        transforms,
        numeric_keys,
        numeric_values,
    })
}

/// A sink's `allow.schema-registry`: an address, or a table with one.
pub fn registry(section: &mut Section, base: &Path, has_kafka: bool) -> Result<Option<registry::Address>> {
    const GRANT: &str = "allow.schema-registry";
    let key = |name: &str| format!("{GRANT}.{name}");
    let bare = section.parsed(GRANT, registry::Address::parse)?;
    let Some(mut address) = bare.or(section.parsed(&key("url"), registry::Address::parse)?) else { return Ok(None) };
    match (section.text(&key("username"))?, section.text(&key("password"))?, section.text(&key("token"))?) {
        _ if !has_kafka => return Err(section.error(GRANT, "it goes with allow.kafka")),
        (Some(username), Some(password), None) => address.log_in(&username, &password),
        (None, None, Some(token)) => address.present(&token),
        (None, None, None) => {}
        _ => return Err(section.error(GRANT, "give it a username and a password, or a token")),
    }
    address.authorities =
        section.parsed(&key("ca-file"), |path| Authorities::read(&base.join(path)))?.unwrap_or_default();
    address.registers = section.flag(&key("register"))? != Some(false);
    Ok(Some(address))
}

/// Transforms shape only Debezium's messages, and must not seem to hide a column from a sink that reads rows.
pub fn require_no_leak(connect: &Connect, sinks: &[SinkSpec]) -> Result<()> {
    let reads_rows = |sink: &&SinkSpec| {
        sink.deserializer.is_some() || sink.plugin.grants.sql.is_some() || sink.plugin.grants.objects.is_some()
    };
    match sinks.iter().find(reads_rows).filter(|_| connect.transforms.iter().any(Transform::hides)) {
        Some(sink) => bail!(
            "{KEY} masks or drops fields only in Debezium's messages, and the sink {} would get them. \
             Use the mask or columns plugin in its place",
            sink.plugin.name
        ),
        None => Ok(()),
    }
}

fn adjusts(section: &mut Section, key: &str) -> Result<bool> {
    Ok(section.choice(key, &[("none", false), ("avro", true)])?.unwrap_or(false))
}

fn transform(table: Value) -> Result<Transform> {
    let Some(kind) = table.get("type").and_then(Value::as_str).map(str::to_owned) else {
        bail!("each is a table with a `type`");
    };
    let (mut section, mut work) = (Section::new("it"), vec![(String::new(), table)]);
    while let Some((path, value)) = work.pop() {
        match value {
            Value::Table(table) => work.extend(table.into_iter().map(|(key, value)| (format!("{path}.{key}"), value))),
            // Variables have been filled in once already.
            Value::String(text) => section.set(&path[1..], text.replace("${", "$${")),
            other => section.set(&path[1..], other),
        }
    }
    let mut read = || {
        let action = section.choice("type", &TRANSFORMS)?.ok_or(section.missing("type"))?(&mut section);
        let (topics, negate) = (section.parsed("topics", Rewrite::whole)?, section.flag("negate")?);
        let action = action.and_then(|action| section.finish().map(|()| action))?;
        anyhow::Ok(Transform { action, only: topics.map(|topics| (topics, negate != Some(true))) })
    };
    read().map_err(|error| anyhow!("{kind}: {error:#}"))
}

fn rewrite(section: &mut Section, pattern: &str, replacement: &str) -> Result<Option<Rewrite>> {
    match (section.text(pattern)?, section.text(replacement)?) {
        (Some(text), Some(with)) => Rewrite::new(&text, &with).map(Some).map_err(|why| section.error(pattern, why)),
        (Some(_), None) => Err(section.missing(replacement)),
        (None, _) => Ok(None),
    }
}

fn required(section: &mut Section, pattern: &str, replacement: &str) -> Result<Rewrite> {
    rewrite(section, pattern, replacement)?.ok_or(section.missing(pattern))
}

fn merge(section: &mut Section) -> Result<Action> {
    let name = section.text("key.field.name")?.unwrap_or("__dbz__physicalTableIdentifier".into());
    let field = (name, rewrite(section, "key.field.regex", "key.field.replacement")?);
    section.text("logical.table.cache.size")?;
    Ok(Action::Merge {
        topic: required(section, "topic.regex", "topic.replacement")?,
        field: (section.flag("key.enforce.uniqueness")? != Some(false)).then_some(field),
        avro_names: adjusts(section, "schema.name.adjustment.mode")?,
    })
}

fn unwrap(section: &mut Section) -> Result<Action> {
    let modes = [
        ("drop", (Deletes::Drop, false)),
        ("tombstone", (Deletes::Tombstone, false)),
        ("delete-to-tombstone", (Deletes::Tombstone, false)),
        ("rewrite", (Deletes::Rewrite, false)),
        ("rewrite-with-tombstone", (Deletes::Rewrite, true)),
    ];
    let older = [("drop", Deletes::Drop), ("none", Deletes::Tombstone), ("rewrite", Deletes::Rewrite)];
    let older = match (section.choice("delete.handling.mode", &older)?, section.flag("drop.tombstones")?) {
        (None, None) => None,
        (deletes, drops) => Some((deletes.unwrap_or(Deletes::Drop), drops == Some(false))),
    };
    let (deletes, keeps_tombstones) =
        section.choice("delete.tombstone.handling.mode", &modes)?.or(older).unwrap_or(modes[1].1);
    // The last two go with a header that no transform here writes.
    for key in ["replace.null.with.default", "drop.fields.from.key", "drop.fields.keep.schema.compatible"] {
        section.flag(key)?;
    }
    let route_by = section.text("route.by.field")?;
    let (fields, headers) = (added(section, "add.fields")?, added(section, "add.headers")?);
    Ok(Action::Unwrap(Unwrap { deletes, keeps_tombstones, fields, headers, route_by }))
}

/// Each is `FIELD` or `FIELD:NAME`.
fn added(section: &mut Section, key: &str) -> Result<Vec<(String, Meta)>> {
    let prefix = section.text(&format!("{key}.prefix"))?.unwrap_or("__".into());
    let named = |written: String| {
        let (field, name) = written.split_once(':').unwrap_or((&written, &written));
        let meta = Meta::named(field).ok_or(format!("SQL Server's events have no {field}"))?;
        Ok((format!("{prefix}{}", if name == field { name.replace('.', "_") } else { name.into() }), meta))
    };
    let all = section.list(key)?.unwrap_or_default().into_iter().map(named).collect::<Result<_, String>>();
    all.map_err(|why| section.error(key, why))
}

fn replace(section: &mut Section, side: Side) -> Result<Action> {
    let mut list = |key, older| anyhow::Ok(section.list(key)?.or(section.list(older)?).unwrap_or_default());
    let (include, exclude) = (list("include", "whitelist")?, list("exclude", "blacklist")?);
    let pair = |pair: &String| pair.split_once(':').map(|(from, to)| (from.into(), to.into()));
    let renames = section.list("renames")?.unwrap_or_default().iter().map(pair).collect::<Option<_>>();
    section.flag("replace.null.with.default")?;
    Ok(Action::Replace {
        side,
        include,
        exclude,
        renames: renames.ok_or(section.error("renames", "it takes OLD:NEW"))?,
    })
}

fn value_to_key(section: &mut Section) -> Result<Action> {
    section.flag("replace.null.with.default")?;
    Ok(Action::ValueToKey(section.list("fields")?.ok_or(section.missing("fields"))?))
}

fn mask(section: &mut Section, side: Side) -> Result<Action> {
    section.flag("replace.null.with.default")?;
    let (fields, replacement) = (section.list("fields")?, section.text("replacement")?);
    Ok(Action::Mask { side, fields: fields.ok_or(section.missing("fields"))?, replacement })
}
