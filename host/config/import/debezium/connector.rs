//! The settings that have yet to be translated, and the problems so far.

use toml::Value;

use super::file::Settings;
use crate::config::import::{Draft, Problems};

pub struct Connector {
    settings: Settings,
    pub problems: Problems,
    pub name: Option<String>,
    /// Whether it is for Debezium 1.x.
    pub is_old: bool,
    pub prefix: Option<String>,
    pub database: String,
}

impl Connector {
    pub fn new(mut settings: Settings) -> Self {
        // Empty, a prefix means none, and a host name is not checked. Any other is as good as unset.
        settings.retain(|key, value| !value.is_empty() || key.ends_with("s.prefix") || key.ends_with(".algorithm"));
        // Connect trims every value.
        settings.iter_mut().for_each(|(_, value)| *value = value.trim().into());
        let name = settings.remove("name");
        let get = |key: &str| settings.get(key).cloned();
        Connector {
            is_old: get("topic.prefix").is_none() && get("database.server.name").is_some(),
            prefix: get("topic.prefix").or(get("database.server.name")),
            database: get("database.names").or(get("database.dbname")).unwrap_or_default(),
            problems: Problems::default(),
            name,
            settings,
        }
    }

    pub fn databases(&self) -> Vec<String> {
        self.database.split(',').map(str::trim).filter(|name| !name.is_empty()).map(Into::into).collect()
    }

    pub fn has(&self, key: &str) -> bool {
        self.settings.contains_key(key)
    }

    pub fn take(&mut self, key: &str) -> Option<String> {
        self.settings.remove(key)
    }

    /// The first of these that is set. All are taken.
    pub fn take_any(&mut self, keys: &[&str]) -> Option<String> {
        keys.iter().fold(None, |found, key| found.or(self.take(key)))
    }

    pub fn take_flag(&mut self, key: &str) -> Option<bool> {
        self.take(key).map(|value| value.trim().eq_ignore_ascii_case("true"))
    }

    /// Those that begin so, without that beginning.
    pub fn take_all(&mut self, prefix: &str) -> Settings {
        let taken = self.settings.extract_if(prefix.to_owned()..format!("{prefix}{}", char::MAX), |_, _| true);
        taken.map(|(key, value)| (key[prefix.len()..].into(), value)).collect()
    }

    pub fn refuse(&mut self, problem: impl Into<String>) {
        self.problems.add(problem);
    }

    /// Writes a key of `[source]`, and notes why the pipeline would refuse it.
    pub fn pass(&mut self, draft: &mut Draft, key: &str, value: impl Into<Value>) {
        let value = value.into();
        self.try_out(key, value.clone());
        draft.set(key, value);
    }

    pub fn try_out(&mut self, key: &str, value: Value) {
        self.problems.try_source(vec![(key.into(), value)], |line| line.trim_start_matches("debezium."));
    }
}
