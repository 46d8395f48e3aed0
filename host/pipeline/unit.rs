//! What sets one unit's pipeline apart from the pipeline file's, and the whole's list of its units.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::problem::Part;
use super::source_state;
use super::spec::{Invalid, Pipeline};
use crate::plugin::Module;
use crate::store::{Folder, Store, UNITS};
use crate::text::label_of_unit;

/// With the longest names of a pipeline and a sink, a receipt's name still fits in 255 bytes.
const LONGEST_KEY: usize = 48;

#[derive(Clone)]
pub struct Unit {
    pub part: Part,
    /// The state folder of the whole pipeline.
    pub whole: Folder,
}

/// Makes the pipeline file's pipeline read one unit's share of the source.
pub type Narrow = Arc<dyn Fn(&mut Pipeline) + Send + Sync>;

/// Names a unit's folder and its receipts, so it must never change. Case makes no difference.
pub fn key_of(name: &str) -> String {
    let name = name.to_lowercase();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
    if (1..=LONGEST_KEY).contains(&name.len()) && name.chars().all(is_plain) {
        return name;
    }
    let start: String = name.chars().map(|c| if is_plain(c) { c } else { '_' }).take(LONGEST_KEY - 17).collect();
    format!("{start}~{:.16}", Module::hash_of(name.as_bytes()))
}

/// The units that the whole's state file lists.
pub fn by_key(store: &Store) -> Result<Option<BTreeMap<String, Part>>> {
    store.fact(UNITS)
}

/// Marks the file as that of a pipeline with units. One database's receipts have another name than a unit's.
pub fn claim(store: &Store, pipeline: &Pipeline) -> Result<()> {
    if let Some(stream) = source_state(store)?.stream {
        bail!(Invalid(format!(
            "{} holds the state of the one database {}. To read many, give the pipeline another `name` and `state-dir`",
            pipeline.state.0.display(),
            stream.database
        )));
    }
    if by_key(store)?.is_none() {
        store.set_fact(UNITS, &BTreeMap::<String, Part>::new())?;
    }
    Ok(())
}

pub fn enter(store: &Store, part: &Part, is_kept: bool) -> Result<()> {
    let (mut units, key) = (by_key(store)?.unwrap_or_default(), key_of(&part.name));
    let old = if is_kept { units.insert(key, part.clone()) } else { units.remove(&key) };
    if old.as_ref() == is_kept.then_some(part) {
        return Ok(());
    }
    store.set_fact(UNITS, &units).and_then(|()| store.commit()).inspect_err(|_| _ = store.roll_back())
}

impl Pipeline {
    /// Whether it stands for many units, and reads nothing itself.
    pub fn has_units(&self) -> bool {
        self.unit.is_none() && (self.databases.is_some() || self.kafka.is_some())
    }

    pub fn for_unit(&self, part: &Part, narrow: &Narrow) -> Pipeline {
        let mut pipeline = self.clone();
        pipeline.unit = Some(Unit { part: part.clone(), whole: self.state.clone() });
        pipeline.state = self.state.of_unit(&key_of(&part.name));
        pipeline.source.label = label_of_unit(&self.source.label, &part.name);
        pipeline.rebuild = self.rebuild.clone().map(|rebuild| {
            let (part, narrow) = (part.clone(), narrow.clone());
            Arc::new(move || Ok(rebuild()?.for_unit(&part, &narrow))) as _
        });
        narrow(&mut pipeline);
        pipeline
    }

    /// Where the plugins' versions are decided.
    pub fn whole_state(&self) -> &Folder {
        self.unit.as_ref().map_or(&self.state, |unit| &unit.whole)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn key_is_a_short_plain_file_name_that_tells_names_apart() {
        assert_eq!(key_of("Tenant_7"), "tenant_7");
        let long = "x".repeat(127);
        let names = ["..", "a/b", "a_b", "a.b", "", "größe", &format!("{long}a"), &format!("{long}b")];
        let keys = std::collections::BTreeSet::from(names.map(key_of));
        assert_eq!(keys.len(), names.len());
        assert!(keys.iter().all(|key| key.len() <= LONGEST_KEY && key.is_ascii() && !key.contains(['.', '/'])));
    }
}
