//! Typed reading of one section's keys. Errors name the key and its line, and never quote a value.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Sender;
use std::time::Duration;

use anyhow::{Error, Result, anyhow, bail};
use regex::Regex;
use toml::{Table, Value};

use crate::event::{split_outside_brackets, suggestion};
use crate::variables;

const TOP_LEVEL: [&str; 11] = [
    "state-dir",
    "on-failure",
    "on-stale",
    "admin.listen",
    "admin.control-listen",
    "outbox.limit",
    "dead-letters.limit",
    "pool.source",
    "pool.sink",
    "pool.memory",
    "standby.database",
];

/// Debezium's options whose mere removal would change what is sent.
const REPLACED: [(&str, &str); 8] = [
    ("debezium.column.mask", "the mask plugin"),
    ("debezium.column.truncate", "the mask plugin"),
    ("debezium.message.key.columns", "debezium.key.columns, or the columns plugin's `key`,"),
    ("debezium.table.whitelist", "table.include.list"),
    ("debezium.table.blacklist", "table.exclude.list"),
    ("debezium.column.blacklist", "column.exclude.list"),
    ("debezium.database.ssl.trust", "`ca-file`"),
    ("debezium.snapshot.select.statement.overrides", "`snapshot-where`"),
];

/// A table's name is repeated for each key in it, so a long one would multiply the file's size.
pub const LONGEST_PREFIX: usize = 200;

/// What a key takes. A key is asked for in several of these ways at once, of which the last here says most.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Shape {
    Any,
    Text,
    List,
    Number,
    Choice(Vec<String>),
}

#[derive(Clone, Default)]
pub struct Section {
    /// Is told of each key that is asked for, to make the schema.
    pub listener: Option<Sender<(String, Shape)>>,
    /// A sink's own.
    pub plugins: Vec<Section>,
    /// What a secret file's path is relative to.
    base: PathBuf,
    title: String,
    unread: BTreeMap<String, Value>,
    lines: BTreeMap<String, usize>,
    known: Vec<String>,
}

impl Section {
    pub fn new(title: &str) -> Self {
        Section { title: title.into(), ..Section::default() }
    }

    pub fn based_at(&mut self, base: &Path) -> &mut Self {
        self.base = base.into();
        self.plugins.iter_mut().for_each(|own| _ = own.based_at(base));
        self
    }

    /// With its variables not filled in.
    pub fn written(&self, key: &str) -> Option<Value> {
        self.unread.get(key).cloned()
    }

    pub fn add(&mut self, key: &str, value: Value, line: Option<usize>) -> Result<()> {
        self.lines.extend(line.map(|line| (key.into(), line)));
        self.unread.insert(key.into(), value).map_or(Ok(()), |_| Err(self.error(key, "it is given twice")))
    }

    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.lines.remove(key);
        self.unread.insert(key.into(), value.into());
    }

    pub fn set_within(&mut self, outer: &str, inner: &str, value: Value) {
        let mut table = self.unread.remove(outer).and_then(|old| old.try_into::<Table>().ok()).unwrap_or_default();
        table.insert(inner.into(), value);
        self.set(outer, table);
    }

    pub fn is_called(&self, name: &str) -> bool {
        let given = self.unread.get("name").or(self.unread.get("use")).and_then(Value::as_str);
        given.is_some_and(|given| given == name || Path::new(given).file_stem().is_some_and(|stem| stem == name))
    }

    pub fn fingerprint(&self) -> String {
        format!("{:?}", self.unread) + &self.plugins.iter().map(Section::fingerprint).collect::<String>()
    }

    pub fn unread_keys(&self) -> impl Iterator<Item = &String> {
        self.unread.keys()
    }

    pub fn error(&self, key: &str, why: impl std::fmt::Display) -> Error {
        let line = self.lines.get(key).map(|line| format!("line {line}: ")).unwrap_or_default();
        anyhow!("{line}{key}: {why}")
    }

    pub fn missing(&self, key: &str) -> Error {
        anyhow!("{} needs `{key}`", self.title)
    }

    fn tell(&self, key: &str, shape: Shape) {
        self.listener.iter().for_each(|listener| _ = listener.send((key.into(), shape.clone())));
    }

    pub fn value(&mut self, key: &str) -> Result<Option<Value>> {
        self.tell(key, Shape::Any);
        self.known.push(key.into());
        let mut value = self.unread.remove(key);
        value
            .iter_mut()
            .try_for_each(|value| expand(value, &self.base, key == "allow.sql"))
            .map_err(|why| self.error(key, why))?;
        Ok(value)
    }

    /// Flink quotes every value, so numbers and booleans are read from text too.
    pub fn text(&mut self, key: &str) -> Result<Option<String>> {
        self.tell(key, Shape::Text);
        match self.value(key)? {
            Some(Value::Array(_) | Value::Table(_)) => Err(self.error(key, "it takes one value")),
            value => Ok(value.map(scalar)),
        }
    }

    pub fn parsed<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        self.text(key)?.map(|text| parse(text.trim()).map_err(|why| self.error(key, why))).transpose()
    }

    pub fn number<T: std::str::FromStr + PartialOrd + std::fmt::Display>(
        &mut self,
        key: &str,
        least: T,
        most: T,
    ) -> Result<Option<T>> {
        self.tell(key, Shape::Number);
        self.parsed(key, |text| {
            text.parse()
                .ok()
                .filter(|n| *n >= least && *n <= most)
                .ok_or(format!("it takes a number from {least} to {most}"))
        })
    }

    pub fn choice<T: Clone>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<Option<T>> {
        self.tell(key, Shape::Choice(choices.iter().map(|(name, _)| (*name).into()).collect()));
        self.parsed(key, |text| {
            let names = || choices.iter().map(|(name, _)| *name);
            let found =
                choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text)).map(|(_, value)| value.clone());
            found.ok_or_else(|| {
                format!("it takes {}.{}", names().collect::<Vec<_>>().join(", "), suggestion(text, names()))
            })
        })
    }

    pub fn flag(&mut self, key: &str) -> Result<Option<bool>> {
        self.choice(key, &[("true", true), ("false", false)])
    }

    pub fn path(&mut self, key: &str, base: &Path) -> Result<Option<PathBuf>> {
        self.parsed(
            key,
            |text| if text.starts_with('~') { Err("write ${HOME} for ~".into()) } else { Ok(base.join(text)) },
        )
    }

    /// In Flink's and Debezium's keys a bare number is milliseconds.
    pub fn duration(&mut self, key: &str) -> Result<Option<Duration>> {
        self.parsed(key, |text| {
            let written = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
            let duration = text
                .parse()
                .ok()
                .filter(|_| key.ends_with(".ms") || key == "connect.timeout")
                .map(Duration::from_millis)
                .or_else(written);
            duration
                .filter(|time| !time.is_zero() && time.as_secs() <= 7 * 86_400)
                .ok_or("it takes a time such as \"500ms\" or \"30s\", up to a week".into())
        })
    }

    pub fn size(&mut self, key: &str) -> Result<Option<u64>> {
        self.parsed(key, |text| {
            text.parse::<bytesize::ByteSize>()
                .ok()
                .map(|size| size.0)
                .filter(|&size| size >= 1000)
                .ok_or("it takes a size such as \"256MiB\", of at least 1KB".into())
        })
    }

    /// A list, or one string with commas.
    pub fn list(&mut self, key: &str) -> Result<Option<Vec<String>>> {
        self.tell(key, Shape::List);
        let items: Vec<String> = match self.value(key)? {
            None => return Ok(None),
            Some(Value::Array(items)) => items.into_iter().map(|item| scalar(item).trim().into()).collect(),
            Some(one) => split_outside_brackets(&scalar(one), ',')
                .into_iter()
                .filter(|item| !item.is_empty())
                .map(Into::into)
                .collect(),
        };
        if items.is_empty() {
            Err(self.error(key, "it is empty. Give at least one, or leave it out"))
        } else {
            Ok(Some(items))
        }
    }

    pub fn patterns(&mut self, key: &str) -> Result<Vec<Regex>> {
        let compile = |pattern: String| {
            crate::source::whole_name_pattern(&pattern)
                .map_err(|error| format!("{pattern} is not a regular expression: {error}"))
        };
        let patterns = self.list(key)?.unwrap_or_default().into_iter().map(compile).collect::<Result<_, _>>();
        patterns.map_err(|why| self.error(key, why))
    }

    /// Refuses whatever nobody asked for.
    pub fn finish(&self) -> Result<()> {
        let refusal = |key: &String| {
            let why = match suggestion(key, &self.known) {
                _ if let Some((_, instead)) = REPLACED.iter().find(|(start, _)| key.starts_with(start)) => {
                    format!("use {instead} in its place")
                }
                _ if self.title != "the top level" && TOP_LEVEL.contains(&&**key) => {
                    "it goes above the first heading".into()
                }
                _ if key == "sinks" || key == "plugins" => {
                    format!("write [[{}]] above each one", &key[..key.len() - 1])
                }
                hint if key.starts_with("debezium.") => {
                    format!("lsnpipe doesn't support this Debezium option. Remove it.{hint}")
                }
                hint => format!("{} has no such key.{hint}", self.title),
            };
            self.error(key, why).to_string()
        };
        if self.unread.is_empty() {
            Ok(())
        } else {
            bail!("{}", self.unread.keys().take(20).map(refusal).collect::<Vec<_>>().join("\n"))
        }
    }
}

pub fn scalar(value: Value) -> String {
    if let Value::String(text) = value { text } else { value.to_string() }
}

/// A misspelt variable must not become the secret itself.
fn expand(value: &mut Value, base: &Path, in_url: bool) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter_mut().try_for_each(|value| expand(value, base, in_url)),
        Value::Table(table) => table.iter_mut().try_for_each(|(_, value)| expand(value, base, in_url)),
        Value::String(text)
            if text.strip_prefix('$').is_some_and(|name| std::env::vars_os().any(|(known, _)| known == name)) =>
        {
            Err(variables::misspelt())
        }
        Value::String(text) => {
            // A password is taken as it is, and a whole URL as a URL.
            let escape =
                |value: String| if in_url && !value.contains("://") { value.replace('%', "%25") } else { value };
            variables::fill(text, base, escape).map(|filled| *text = filled)
        }
        _ => Ok(()),
    }
}
