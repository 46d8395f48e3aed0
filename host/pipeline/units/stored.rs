//! Which units a state folder holds.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use crate::pipeline::problem::Part;
use crate::pipeline::source_state;
use crate::pipeline::spec::{Invalid, Pipeline};
use crate::pipeline::unit::key_of;
use crate::store::{Folder, Store, UNITS};

#[derive(Clone)]
pub struct StoredUnit {
    pub part: Part,
    pub folder: Folder,
}

fn by_key(store: &Store) -> Result<Option<BTreeMap<String, Part>>> {
    store.fact(UNITS)
}

/// Those that have run. None where the pipeline has no units, or has never run.
pub fn stored_units(whole: &Folder) -> Result<Option<Vec<StoredUnit>>> {
    let Some(units) = by_key(&Store::read_or_empty(whole)?)? else { return Ok(None) };
    let units = units.into_iter().map(|(key, part)| StoredUnit { part, folder: whole.of_unit(&key) });
    Ok(Some(units.filter(|unit| unit.folder.database().exists()).collect()))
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
