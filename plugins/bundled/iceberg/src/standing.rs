//! Whether a table is the sink's own, and holds what the journal says was committed to it.

use std::collections::BTreeMap;

use lsnpipe_plugin::{Failure, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::change::Change;
use crate::config::Wanted;
use crate::metadata::{MAIN, Metadata};
use crate::store::Store;

pub type Journal = lake::journal::Journal<Tables>;

/// Each by its name's folder.
#[derive(Default, Serialize, Deserialize)]
pub struct Tables {
    /// The last commit that changed each.
    pub commits: BTreeMap<String, u64>,
    /// Those of this commit.
    pub changes: BTreeMap<String, Change>,
}

#[derive(PartialEq)]
pub enum Standing {
    Current,
    /// It lacks something that was committed: it was dropped, or the catalog was restored.
    Behind,
    /// Another host has committed since the journal was read.
    Overtaken,
}

/// `has` gives the table's properties.
pub fn require_claims<'a>(wanted: &Wanted, has: impl Fn(&str) -> Option<&'a str>) -> Result<()> {
    for (property, ours) in wanted.claims.as_object().into_iter().flatten() {
        if let Some(theirs) = has(property).filter(|theirs| ours != theirs) {
            return Err(Failure::fatal(format!(
                "its {property} is {}, not {ours}. Set another `namespace`, which may contain {{database}} and {{schema}}",
                Value::from(theirs)
            )));
        }
    }
    Ok(())
}

/// The journal must have been read before the table. It fails for a table that the sink can't write.
pub fn judge(journal: &Journal, store: &Store, wanted: &Wanted, table: Option<&Metadata>) -> Result<Standing> {
    let folder = wanted.name.folder();
    let committed = journal.work.commits.get(&folder).copied();
    let Some(table) = table else {
        return Ok(if committed.is_some() { Standing::Behind } else { Standing::Current });
    };
    if table.format_version != 2 {
        return Err(Failure::fatal(format!("it has format {}, and the sink writes format 2", table.format_version)));
    }
    require_claims(wanted, |property| table.properties.get(property).map(String::as_str))?;
    table.unpartitioned()?;
    store.new_path(table, "data", "parquet")?;
    let is_ahead = table.commit() > committed;
    if is_ahead && journal.read_again()?.work.commits.get(&folder).copied() >= table.commit() {
        return Ok(Standing::Overtaken);
    }
    if is_ahead || table.commit().is_none() && table.head(MAIN).is_some() {
        return Err(Failure::fatal(format!(
            "it holds rows that {} has no record of, so events could be repeated. Drop the table, or set another `namespace`",
            store.url("_lsnpipe")
        )));
    }
    let pending = journal.work.changes.get(&folder).filter(|change| change.follows(table));
    let is_current = table.commit() == committed || pending.map_or(Ok(false), Change::is_intact)?;
    Ok(if is_current { Standing::Current } else { Standing::Behind })
}
