//! Which databases a pipeline's names and patterns mean.

use regex::Regex;

#[derive(Clone, Default)]
pub struct Databases {
    pub names: Vec<String>,
    pub patterns: Vec<Regex>,
    pub excluded: Vec<Regex>,
}

impl Databases {
    pub fn includes(&self, database: &str) -> bool {
        let matches = |patterns: &[Regex]| patterns.iter().any(|pattern| pattern.is_match(database));
        self.names.iter().any(|name| name.to_lowercase() == database.to_lowercase())
            || matches(&self.patterns) && !matches(&self.excluded)
    }
}
