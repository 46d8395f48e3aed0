//! Which units a state folder holds.

use anyhow::Result;

use crate::pipeline::problem::Part;
use crate::pipeline::unit::by_key;
use crate::store::{Folder, Store};

#[derive(Clone)]
pub struct StoredUnit {
    pub part: Part,
    pub folder: Folder,
}

/// Those that have run. None where the pipeline has no units, or has never run.
pub fn stored_units(whole: &Folder) -> Result<Option<Vec<StoredUnit>>> {
    let Some(units) = by_key(&Store::read_or_empty(whole)?)? else { return Ok(None) };
    let units = units.into_iter().map(|(key, part)| StoredUnit { part, folder: whole.of_unit(&key) });
    Ok(Some(units.filter(|unit| unit.folder.database().exists()).collect()))
}
