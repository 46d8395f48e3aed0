//! The pipeline file's JSON Schema. Its keys and their values are whatever the reader asks for, so they can't drift.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};
use serde_json::{Map, Value, json};

use super::section::Shape;
use super::{Document, build};
use crate::plugin::BUNDLED;

const SAMPLE: &str = "
    plugin = [{ use = 'mask' }]
    sink = [{ use = 'kafka', allow = { kafka = 'x', schema-registry = 'https://x' } }]
    source = { hostname = 'x', database-name = 'x', table-name = 'x' }";

/// Some keys are read only beside others. Each of these, as `--set`, leads the reader to more.
const VARIANTS: [&[&str]; 3] =
    [&["authentication=managed-identity"], &["authentication=kerberos", "database-name=['x']"], &["connector=kafka"]];

type Keys = BTreeMap<String, Shape>;

/// Those of the top level, `[source]`, `[[plugin]]` and `[[sink]]`.
fn keys() -> Result<[Keys; 4]> {
    let channels = [(); 4].map(|()| channel());
    for settings in VARIANTS {
        let mut document = Document::parse(SAMPLE, false)?;
        settings.iter().try_for_each(|setting| document.set(setting))?;
        let sections = [&mut document.root, &mut document.source, &mut document.plugins[0], &mut document.sinks[0]];
        sections.into_iter().zip(&channels).for_each(|(section, (tell, _))| section.listener = Some(tell.clone()));
        // A build that lacks a driver refuses the sample, but only once it has asked for the keys.
        let _ = build(document, Path::new("sample.toml"));
    }
    Ok(channels.map(|(_, told)| {
        let mut all: Vec<_> = told.try_iter().collect();
        all.sort();
        all.into_iter().collect()
    }))
}

fn leaf(key: &str, shape: &Shape) -> Value {
    let text = |pattern: &str| json!({"type": "string", "pattern": format!(r"{pattern}\$\{{")});
    match shape {
        _ if key == "use" || key.ends_with(".use") => {
            json!({"type": "string", "examples": Vec::from_iter(BUNDLED.iter().map(|bundled| bundled.name))})
        }
        Shape::Any => json!({}),
        Shape::Text => json!({"type": ["string", "number", "boolean"]}),
        Shape::List => json!({"type": ["array", "string"]}),
        Shape::Number => json!({"anyOf": [{"type": "number"}, text(r"^[-+.\d]+$|")]}),
        Shape::Choice(names) => {
            let typed = names.iter().map(|name| name.parse::<bool>().map_or(json!(name), Value::from));
            // Quoted flags are accepted, and not offered.
            let quoted = if names.iter().any(|name| name == "true") { "^(true|false)$|" } else { "" };
            json!({"anyOf": [{"enum": Vec::from_iter(typed)}, text(quoted)]})
        }
    }
}

/// The table of the keys that begin with `prefix`.
fn table(keys: &Keys, prefix: &str, describe: &dyn Fn(&str) -> Option<Value>) -> Value {
    let mut properties = Map::new();
    for name in keys.keys().filter_map(|key| key.strip_prefix(prefix)?.split('.').next()) {
        let (key, within) = (format!("{prefix}{name}"), format!("{prefix}{name}."));
        properties.entry(name).or_insert_with(|| {
            let inner = keys.keys().any(|key| key.starts_with(&within)).then(|| table(keys, &within, describe));
            let mut schema = match (keys.get(&key).map(|shape| leaf(&key, shape)), inner) {
                (Some(leaf), Some(inner)) => json!({"anyOf": [leaf, inner]}),
                (leaf, inner) => leaf.or(inner).unwrap_or_default(),
            };
            describe(&key).into_iter().for_each(|text| schema["description"] = text);
            schema
        });
    }
    // A key with dots can also be written in quotes, and is then left to `lsnpipe check`.
    json!({"type": "object", "properties": properties, "patternProperties": {r"\.": {}}, "additionalProperties": false})
}

pub fn schema() -> Result<Value> {
    let texts: Value = toml::from_str(include_str!("keys.toml")).context("the keys' descriptions are not TOML")?;
    let section = |keys: &Keys, heading: &str| {
        let text = |key: &str| texts[heading].get(key).cloned();
        let describe = |key: &str| {
            let family = || text(&format!("{}.*", key.rsplit_once('.')?.0));
            text(key).or_else(|| text(key.strip_prefix("deserializer.")?)).or_else(family)
        };
        table(keys, "", &describe)
    };
    let [top, source, plugin, sink] = keys()?;
    let (mut schema, mut plugin, mut sink) =
        (section(&top, "top"), section(&plugin, "plugin"), section(&sink, "plugin"));
    (plugin["required"], sink["required"]) = (json!(["use"]), json!(["use"]));
    let plugins = |text: &str| json!({"type": "array", "items": {"$ref": "#/definitions/plugin"}, "description": text});
    sink["properties"]["plugins"] = plugins("Filters and transforms for this sink alone.");
    schema["properties"]["source"] = section(&source, "source");
    schema["properties"]["plugin"] = plugins("Filters and transforms, which run in order.");
    schema["properties"]["sink"] = json!({"type": "array", "items": sink, "description": "Where events go."});
    schema["definitions"] = json!({"plugin": plugin});
    schema["title"] = "An lsnpipe pipeline".into();
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    Ok(schema)
}
