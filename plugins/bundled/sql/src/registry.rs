//! The sink's own tables: `lsnpipe_receipts`, and `lsnpipe_tables`, which says who writes which table.

use std::collections::{BTreeMap, BTreeSet};

use lsnpipe_plugin::{Failure, FailureKind, Result};
use serde::{Deserialize, Serialize};

use crate::catalog::has_own_table;
use crate::database::{Database, Dialect};

const RECEIPTS: (&str, &str) = ("lsnpipe_receipts", "name varchar(255) PRIMARY KEY, receipt varchar(255) NOT NULL");
pub const TABLES: (&str, &str) = (
    "lsnpipe_tables",
    "name varchar(255) NOT NULL, target varchar(255) NOT NULL, facts text NOT NULL, PRIMARY KEY (name, target)",
);
/// The target of a sink's row about itself. That it has one says that it lists all its tables.
pub const ITSELF: &str = "";

/// Columns, and the value that each has in every row of one source table.
pub type Marks = BTreeMap<String, String>;

/// Stored as JSON, which later releases must go on reading.
#[derive(Serialize, Deserialize, Default, Clone, PartialEq)]
#[serde(default)]
pub struct Facts {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub sources: BTreeMap<String, Source>,
    /// The columns that its mode adds.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub added: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sweep: Option<Sweep>,
    /// A resync took changes into a work table that was then dropped. The host calls the copy stale, and an old
    /// image that it lacks need not stop the other tables.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_changes: bool,
    /// The events that a unique index has no room for.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub refused: BTreeSet<String>,
}

impl Facts {
    pub fn has_written(&self, column: &str) -> bool {
        let mut written = self.sources.values().flat_map(|source| source.columns.keys()).chain(&self.added);
        written.any(|name| name.to_lowercase() == column.to_lowercase())
    }
}

#[derive(Serialize, Deserialize, Default, Clone, PartialEq)]
#[serde(default)]
pub struct Source {
    /// Those that every batch has had since the table was last read whole.
    pub marks: Marks,
    /// Each column that it has written, with its last type.
    pub columns: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize, Clone, PartialEq)]
#[serde(rename_all = "kebab-case")]
pub enum Sweep {
    /// Rows go to the table, and their keys to the work table.
    Notes,
    /// Rows go to the work table alone.
    Shadow,
    /// With its answer, since the call can be repeated. `key` is what the table is still to be keyed by.
    Finished { kept: Option<String>, key: Vec<String>, tidy: bool },
}

/// Another sink that writes, or may write, a table.
pub struct Writer {
    pub name: String,
    /// None where it has not said which tables it writes.
    pub marks: Option<Vec<Marks>>,
    pub sources: Vec<String>,
}

pub struct Registry {
    pub name: String,
    /// As a literal.
    quoted: String,
    pub receipt: String,
    /// Why there is no `lsnpipe_tables`. A user who may create no table still gets a copy.
    pub unusable: Option<String>,
    facts: BTreeMap<String, Facts>,
    unsaved: BTreeSet<String>,
}

fn creation(database: &Database, (name, columns): (&str, &str)) -> Result<Vec<String>> {
    let (columns, options) = match database.dialect {
        Dialect::MySql => {
            (columns.replace(" text ", " longtext "), " ENGINE=InnoDB CHARSET=utf8mb4 COLLATE=utf8mb4_bin")
        }
        _ => (columns.into(), ""),
    };
    let missing = !has_own_table(database, name)?;
    Ok(Vec::from_iter(missing.then(|| format!("CREATE TABLE {name} ({columns}){options}"))))
}

fn create(database: &Database, table: (&str, &str)) -> Result<()> {
    database.define_racing(&creation(database, table)?, || creation(database, table))
}

/// Reads a sink's receipt, and changes nothing.
pub fn peek(database: &Database, name: &str) -> Result<Option<String>> {
    if !has_own_table(database, RECEIPTS.0)? {
        return Ok(None);
    }
    let receipt =
        database.scalar(&format!("SELECT receipt FROM lsnpipe_receipts WHERE name = {}", database.text(name)?))?;
    Ok(receipt.filter(|receipt| !receipt.is_empty()))
}

/// Reads what a sink has stored about a table, and changes nothing.
pub fn peek_facts(database: &Database, name: &str, target: &str) -> Result<Facts> {
    if !is_readable(database)? {
        return Ok(Facts::default());
    }
    let (name, target) = (database.text(name)?, database.text(target)?);
    let facts =
        database.scalar(&format!("SELECT facts FROM lsnpipe_tables WHERE name = {name} AND target = {target}"))?;
    facts.map_or(Ok(Facts::default()), |facts| parse(&facts))
}

pub fn is_readable(database: &Database) -> Result<bool> {
    Ok(has_own_table(database, TABLES.0)? && database.permits("SELECT 1 FROM lsnpipe_tables WHERE 1 = 0")?)
}

impl Registry {
    pub fn open(database: &Database, name: &str) -> Result<Self> {
        let quoted = database.text(name)?;
        create(database, RECEIPTS)?;
        // The update waits out a commit that an earlier connection still has in flight.
        if database.execute(&format!("UPDATE lsnpipe_receipts SET receipt = receipt WHERE name = {quoted}"))? == 0 {
            database.execute(&format!("INSERT INTO lsnpipe_receipts (name, receipt) VALUES ({quoted}, '')"))?;
        }
        let receipt = database.scalar(&format!("SELECT receipt FROM lsnpipe_receipts WHERE name = {quoted}"))?;
        let stored = create(database, TABLES).and_then(|()| {
            database.execute("UPDATE lsnpipe_tables SET facts = facts WHERE 1 = 0")?;
            database.rows(&format!("SELECT target, facts FROM lsnpipe_tables WHERE name = {quoted}"))
        });
        let (stored, unusable) = match stored {
            Err(failure) if failure.kind == FailureKind::Transient => return Err(failure),
            Err(failure) => (Vec::new(), Some(failure.message)),
            Ok(stored) => (stored, None),
        };
        let mut registry = Registry {
            name: name.into(),
            quoted,
            receipt: receipt.clone().unwrap_or_default(),
            unusable,
            facts: stored.iter().map(|row| Ok((row[0].clone(), parse(&row[1])?))).collect::<Result<_>>()?,
            unsaved: BTreeSet::new(),
        };
        // A sink that starts afresh takes over no resync from an earlier one of its name.
        for row in stored.iter().filter(|_| receipt.as_deref() == Some("")) {
            let abandoned = Sweep::Finished { kept: Some("it was abandoned".into()), key: Vec::new(), tidy: false };
            registry.change(&row[0], |facts| {
                (facts.sweep, facts.sources) = (facts.sweep.take().and(Some(abandoned)), BTreeMap::new());
                (facts.added, facts.lacks_changes) = (Vec::new(), false);
            });
        }
        Ok(registry)
    }

    /// The finished resyncs that have left something to do: each one's target, answer and key.
    pub fn untidy(&self) -> Vec<(String, Option<String>, Vec<String>)> {
        let untidy = |(target, facts): (&String, &Facts)| match &facts.sweep {
            Some(Sweep::Finished { kept, key, tidy: false }) => Some((target.clone(), kept.clone(), key.clone())),
            _ => None,
        };
        self.facts.iter().filter_map(untidy).collect()
    }

    pub fn facts(&self, target: &str) -> &Facts {
        static NONE: Facts = Facts {
            sources: BTreeMap::new(),
            added: Vec::new(),
            sweep: None,
            lacks_changes: false,
            refused: BTreeSet::new(),
        };
        self.facts.get(target).unwrap_or(&NONE)
    }

    /// It is stored by the next `save`.
    pub fn change(&mut self, target: &str, change: impl FnOnce(&mut Facts)) {
        let old = self.facts.get(target).cloned();
        let facts = self.facts.entry(target.into()).or_default();
        change(facts);
        if old.as_ref() != Some(facts) {
            self.unsaved.insert(target.into());
        }
    }

    /// Stores one target's facts, and nothing else that has changed.
    pub fn save(&mut self, database: &Database, target: &str) -> Result<()> {
        if self.unsaved.remove(target) && self.unusable.is_none() {
            let facts = database.text(&serde_json::to_string(self.facts(target)).map_err(Failure::fatal)?)?;
            let (name, target) = (&self.quoted, database.text(target)?);
            let update = format!("UPDATE lsnpipe_tables SET facts = {facts} WHERE name = {name} AND target = {target}");
            if database.execute(&update)? == 0 {
                database.execute(&format!(
                    "INSERT INTO lsnpipe_tables (name, target, facts) VALUES ({name}, {target}, {facts})"
                ))?;
            }
        }
        Ok(())
    }

    /// Stores these at once, outside any transaction, for when they are delivered again.
    pub fn remember(&mut self, database: &Database, refused: BTreeSet<String>) -> Result<()> {
        self.change(ITSELF, |facts| facts.refused.extend(refused));
        self.save(database, ITSELF)
    }

    /// Commits the transaction, with the receipt and the facts.
    pub fn commit(&mut self, database: &Database, receipt: &str) -> Result<()> {
        database.begin()?;
        self.unsaved.clone().iter().try_for_each(|target| self.save(database, target))?;
        let (name, new, old) = (&self.quoted, database.text(receipt)?, database.text(&self.receipt)?);
        if database
            .execute(&format!("UPDATE lsnpipe_receipts SET receipt = {new} WHERE name = {name} AND receipt = {old}"))?
            != 1
        {
            return Err(Failure::transient("another writer has moved this sink's receipt"));
        }
        database.commit()?;
        self.receipt = receipt.into();
        Ok(())
    }

    /// What each other sink has stored about this table.
    pub fn facts_of_others(&self, database: &Database, target: &str) -> Result<BTreeMap<String, Facts>> {
        if self.unusable.is_some() {
            return Ok(BTreeMap::new());
        }
        let (name, target) = (&self.quoted, database.text(target)?);
        let query = format!("SELECT name, facts FROM lsnpipe_tables WHERE name <> {name} AND target = {target}");
        database.rows(&query)?.iter().map(|row| Ok((row[0].clone(), parse(&row[1])?))).collect()
    }

    /// The other sinks that have committed to this database, less those known not to write this table.
    pub fn other_writers(&self, database: &Database, target: &str) -> Result<Vec<Writer>> {
        let facts_of = |target: &str| -> Result<String> {
            let query = format!(
                "(SELECT facts FROM lsnpipe_tables t WHERE t.name = r.name AND target = {})",
                database.text(target)?
            );
            Ok(if self.unusable.is_some() { "NULL".into() } else { query })
        };
        let query = format!(
            "SELECT name, {}, {} FROM lsnpipe_receipts r WHERE name <> {} AND receipt <> '' ORDER BY 1",
            facts_of(target)?,
            facts_of(ITSELF)?,
            self.quoted
        );
        let mut writers = Vec::new();
        for row in database.rows(&query)? {
            let sources = match (&*row[1], &*row[2]) {
                ("", "") => None,
                ("", _) => continue,
                (facts, _) => Some(parse(facts)?.sources),
            };
            writers.extend(sources.as_ref().is_none_or(|sources| !sources.is_empty()).then(|| Writer {
                name: row[0].clone(),
                sources: sources.iter().flat_map(|sources| sources.keys().cloned()).collect(),
                marks: sources.map(|sources| sources.into_values().map(|source| source.marks).collect()),
            }));
        }
        Ok(writers)
    }

    /// What to run where that sink doesn't write the table after all.
    pub fn disclaimer(&self, database: &Database, writer: &Writer, target: &str) -> Result<String> {
        let (name, target) = (database.text(&writer.name)?, database.text(target)?);
        let insert = format!("INSERT INTO lsnpipe_tables VALUES ({name}, {target}, '{{}}')");
        Ok(match writer.marks {
            Some(_) => format!("UPDATE lsnpipe_tables SET facts = '{{}}' WHERE name = {name} AND target = {target}"),
            None => creation(database, TABLES)?.into_iter().map(|create| create + "; ").collect::<String>() + &insert,
        })
    }
}

fn parse(json: &str) -> Result<Facts> {
    serde_json::from_str(json)
        .map_err(|error| Failure::fatal(format!("a row of lsnpipe_tables can't be read: {error}")))
}
