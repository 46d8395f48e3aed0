//! A pipeline file as sections of dotted keys, whether they were written bare, quoted or nested.

use anyhow::{Context, Result, anyhow, bail};
use toml::de::{DeTable, DeValue};
use toml::{Table, Value};

use super::section::{LONGEST_PREFIX, Section};

/// Their contents are somebody else's keys, so they stay whole.
const OPAQUE: [&str; 5] = ["config", "deserializer.config", "allow.kafka", "source.brokers", "brokers"];

#[derive(Clone)]
pub struct Document {
    pub root: Section,
    pub source: Section,
    pub plugins: Vec<Section>,
    pub sinks: Vec<Section>,
}

impl Default for Document {
    fn default() -> Self {
        Document {
            root: Section::new("the top level"),
            source: Section::new("[source]"),
            plugins: Vec::new(),
            sinks: Vec::new(),
        }
    }
}

/// Takes a dotted key, its value, that value's spans and its line.
type Put<'a> = dyn FnMut(String, &Value, &DeValue, Option<usize>) -> Result<()> + 'a;

/// Where each line ends. None where line numbers are not shown.
struct Lines(Option<Vec<usize>>);

impl Lines {
    fn at(&self, offset: usize) -> Option<usize> {
        self.0.as_ref().map(|ends| ends.partition_point(|&end| end < offset) + 1)
    }

    fn flatten(&self, prefix: &str, table: &Table, spans: &DeTable, put: &mut Put) -> Result<()> {
        for (spanned_key, spanned) in spans {
            let (key, value) = (format!("{prefix}{}", spanned_key.get_ref()), &table[&**spanned_key.get_ref()]);
            match (value, spanned.get_ref()) {
                (Value::Table(_), _) if key.len() > LONGEST_PREFIX => {
                    let line = self.at(spanned_key.span().start).unwrap_or(1);
                    bail!("line {line}: a table's name has at most {LONGEST_PREFIX} bytes")
                }
                (Value::Table(inner), DeValue::Table(spans)) if !OPAQUE.contains(&&*key) && !inner.is_empty() => {
                    self.flatten(&format!("{key}."), inner, spans, put)?
                }
                (_, spans) => put(key, value, spans, self.at(spanned_key.span().start))?,
            }
        }
        Ok(())
    }

    fn sections(&self, title: &str, value: &Value, spans: &DeValue, line: Option<usize>) -> Result<Vec<Section>> {
        let misplaced = || anyhow!("line {}: write each under {title}", line.unwrap_or(1));
        let (Value::Array(tables), DeValue::Array(spans)) = (value, spans) else { return Err(misplaced()) };
        let mut sections = Vec::new();
        for (table, spanned) in tables.iter().zip(spans.iter()) {
            let (Value::Table(table), DeValue::Table(spans)) = (table, spanned.get_ref()) else {
                return Err(misplaced());
            };
            let at = self.at(spanned.span().start);
            let mut section = Section::new(&at.map_or(title.into(), |line| format!("the {title} at line {line}")));
            self.flatten("", table, spans, &mut |key, value, spans, line| match (title, &*key) {
                ("[[sink]]", "plugins") => {
                    self.sections("[[sink.plugins]]", value, spans, line).map(|own| section.plugins = own)
                }
                _ => section.add(&key, value.clone(), line),
            })?;
            sections.push(section);
        }
        Ok(sections)
    }
}

impl Document {
    /// Line numbers mean nothing to the user where the text was generated.
    pub fn parse(text: &str, show_lines: bool) -> Result<Self> {
        let lines = Lines(show_lines.then(|| text.match_indices('\n').map(|(at, _)| at).collect()));
        // The parser's own report quotes the line, which may hold a password.
        let explain = |error: toml::de::Error| {
            let line = error
                .span()
                .and_then(|span| lines.at(span.start))
                .map(|line| format!("line {line}: "))
                .unwrap_or_default();
            anyhow!(
                "{line}this is not TOML: {}. Text goes in straight quotes, and 'single quotes' keep backslashes",
                error.message().trim()
            )
        };
        let (table, spans) = (text.parse::<Table>().map_err(explain)?, DeTable::parse(text).map_err(explain)?);
        let mut document = Document::default();
        lines.flatten("", &table, spans.get_ref(), &mut |key, value, spans, line| {
            let (list, title) = match key.split_once('.') {
                Some(("source", key)) => return document.source.add(key, value.clone(), line),
                Some((name @ ("plugin" | "sink"), _)) => {
                    bail!("line {}: write [[{name}]], with double brackets", line.unwrap_or(1))
                }
                None if key == "source" && value.is_table() => return Ok(()),
                None if key == "plugin" => (&mut document.plugins, "[[plugin]]"),
                None if key == "sink" => (&mut document.sinks, "[[sink]]"),
                _ => return document.root.add(&key, value.clone(), line),
            };
            lines.sections(title, value, spans, line).map(|sections| list.extend(sections))
        })?;
        Ok(document)
    }

    pub fn fingerprint(&self) -> String {
        [&self.root, &self.source]
            .into_iter()
            .chain(&self.plugins)
            .chain(&self.sinks)
            .map(Section::fingerprint)
            .collect()
    }

    /// Applies `--set`. A plugin or a sink is named, or numbered from 0; `source.` may be left out.
    pub fn set(&mut self, setting: &str) -> Result<()> {
        let (key, text) = setting.split_once('=').context("--set takes KEY=VALUE")?;
        let key = key.trim();
        let (section, key) = match key.split_once('.') {
            Some((kind @ ("plugin" | "sink"), rest)) => {
                let (which, key) =
                    rest.split_once('.').with_context(|| format!("--set takes {kind}.NAME.KEY=VALUE"))?;
                let list = if kind == "plugin" { &mut self.plugins } else { &mut self.sinks };
                let found = list
                    .iter_mut()
                    .enumerate()
                    .find(|(at, section)| at.to_string() == which || section.is_called(which));
                (
                    found
                        .with_context(|| format!("--set names the {kind} {which}, which the pipeline doesn't have"))?
                        .1,
                    key,
                )
            }
            Some(("source", key)) => (&mut self.source, key),
            Some(("admin" | "outbox" | "dead-letters" | "pool" | "standby", _)) => (&mut self.root, key),
            None if matches!(key, "name" | "state-dir" | "on-failure" | "on-stale") => (&mut self.root, key),
            _ => (&mut self.source, key),
        };
        let nested = OPAQUE.iter().find_map(|outer| Some((*outer, key.strip_prefix(outer)?.strip_prefix('.')?)));
        let typed = text
            .parse::<Value>()
            .ok()
            .filter(|value| nested.is_some() || !key.contains("password") && (value.is_array() || value.is_table()));
        let value = typed.unwrap_or_else(|| text.replace("${", "$${").into());
        match nested {
            Some((outer, inner)) => section.set_within(outer, inner, value),
            None => section.set(key, value),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errors_name_the_line_of_any_key_in_a_long_file() {
        let text: String = (1..=5000).map(|line| format!("k{line} = 1\n")).collect();
        let root = Document::parse(&text, true).unwrap().root;
        for line in [1, 2, 5000] {
            assert_eq!(root.error(&format!("k{line}"), "why").to_string(), format!("line {line}: k{line}: why"));
        }
    }

    #[test]
    fn heading_that_would_multiply_the_file_is_refused() {
        let error = Document::parse(&format!("a = 1\n[{}]\nb = 1", "x".repeat(201)), true).err().unwrap();
        assert_eq!(error.to_string(), "line 2: a table's name has at most 200 bytes");
    }
}
