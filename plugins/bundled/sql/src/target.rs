//! A table in the target, matched column by column to the batches that go to it.

use std::cell::Cell;

use lsnpipe_plugin::{Column, DataType, Failure, Result, Value};

use crate::capacity::Capacity;
use crate::catalog::{Existing, Index};
use crate::config::{self, Mode};
use crate::database::{Database, Dialect, joined, list};
use crate::ddl::{Definition, Field, Keys, VALUE_PREFIX};
use crate::layout::Layout;
use crate::mapping;

pub struct Target {
    pub table: Existing,
    pub mode: Mode,
    /// The source's in the batch's order, then those of the mode that the sink writes.
    pub columns: Vec<TargetColumn>,
    /// How many are the source's.
    pub sourced: usize,
    pub key: Vec<usize>,
    /// Whether the database itself refuses a second row with one key.
    pub unique_key: bool,
    /// Whether an upsert can match only the row with exactly this key.
    pub upserts: bool,
    /// Whether a row can be deleted and inserted again, having no columns of the user's own.
    pub replaces: bool,
    /// Whether the rows of a snapshot have so far all been new to it.
    pub fresh: Cell<bool>,
    /// Whether it has taken some as new, so that the rest probably are.
    pub loading: Cell<bool>,
    /// Whether it has taken a large upsert, so that it will probably take the next.
    pub flowing: Cell<bool>,
    /// As in its `Facts`.
    pub lacks_changes: bool,
    /// The table in which a resync notes the keys that are written. Quoted.
    pub notes: Option<String>,
    /// Whether the sink created it with another key than the source's present one.
    pub other_key: bool,
}

#[derive(Clone)]
pub struct TargetColumn {
    pub source: Column,
    pub field: Field,
    /// Quoted.
    pub name: String,
    pub capacity: Capacity,
    /// Whether no value of the source's needs checking or converting.
    pub holds_all: bool,
    pub required: bool,
    pub fixed: bool,
    /// Whether its own comparison takes different strings for one.
    pub loose: bool,
    charset: Option<String>,
}

impl Target {
    /// With `mode` mirror, it leaves out the columns of the layout's mode.
    pub fn new(database: &Database, layout: &Layout, mode: Mode, table: Existing) -> Result<Self> {
        let written = layout.sourced + mode.columns().iter().filter(|&&name| name != config::SEQUENCE).count();
        let mut columns = Vec::new();
        for wanted in &layout.columns[..written] {
            let found = table.column(&wanted.name);
            let found = found.ok_or_else(|| Failure::transient(format!("{} has lost a column", table.name)))?;
            let capacity = Capacity::of(database.dialect, &found.declared);
            let drops_offset =
                matches!((wanted.source.data_type, capacity), (DataType::TimestampTz(_), Capacity::Timestamp { .. }));
            columns.push(TargetColumn {
                source: wanted.source.clone(),
                field: found.into(),
                name: database.quote(&found.name),
                capacity,
                holds_all: capacity.covers(mapping::range(&wanted.source)) && !drops_offset
                    || capacity == Capacity::Other,
                required: found.required,
                fixed: found.fixed,
                loose: found.loose && wanted.source.data_type == DataType::Text,
                charset: found.collation.as_ref().filter(|_| found.loose).map(|(charset, _)| charset.clone()),
            });
        }
        let key = layout.key.clone();
        let is_key = |index: &&Index| {
            index.plain
                && index.columns.len() == key.len()
                && key.iter().all(|&at| index.columns.contains(&columns[at].field.name))
        };
        let unique: Vec<_> = table.indexes.iter().filter(|index| index.unique).collect();
        let unique_key = unique.iter().any(is_key);
        // MySQL's upsert matches on any unique index, and PostgreSQL's refuses one that can be deferred.
        let rival = |index: &&Index| match database.dialect {
            Dialect::MySql => !is_key(index),
            _ => !index.plain && key.iter().all(|&at| index.columns.contains(&columns[at].field.name)),
        };
        let upserts = unique_key
            && !unique.iter().any(rival)
            && columns
                .iter()
                .enumerate()
                .all(|(at, column)| if key.contains(&at) { !column.loose } else { !column.fixed });
        let replaces = table.columns.iter().filter(|column| !column.generated).count() == columns.len();
        Ok(Target {
            table,
            mode,
            columns,
            sourced: layout.sourced,
            key,
            unique_key,
            upserts,
            replaces,
            fresh: Cell::new(true),
            loading: Cell::new(false),
            flowing: Cell::new(false),
            lacks_changes: false,
            notes: None,
            other_key: false,
        })
    }

    /// Quoted.
    pub fn name(&self) -> &str {
        &self.table.name
    }

    pub fn names(&self, columns: &[usize]) -> String {
        list(columns.iter().map(|&at| &self.columns[at].name))
    }

    pub fn all(&self) -> Vec<usize> {
        (0..self.columns.len()).collect()
    }

    /// Those that the sink doesn't write. Quoted.
    pub fn extra_columns(&self, database: &Database) -> Vec<String> {
        let stored = self.table.columns.iter().filter(|column| !column.generated);
        let extra = stored.filter(|column| self.columns.iter().all(|written| written.field.name != column.name));
        extra.map(|column| database.quote(&column.name)).collect()
    }

    /// Follows INSERT or UPDATE, so that a table's own ON CONFLICT clause loses no row.
    pub fn or_abort(&self) -> &'static str {
        if self.table.settles_conflicts { " OR ABORT" } else { "" }
    }

    /// Where one of the mode's columns is.
    pub fn added(&self, name: &str) -> usize {
        self.sourced + self.mode.columns().iter().position(|added| *added == name).unwrap_or(0)
    }

    /// A table for some of these columns, in their very types.
    pub fn definition(&self, columns: &[usize], keys: Keys) -> Definition {
        Definition { fields: columns.iter().map(|&at| self.columns[at].field.clone()).collect(), keys }
    }

    pub fn key_names(&self) -> Vec<String> {
        self.key.iter().map(|&at| self.columns[at].field.name.clone()).collect()
    }

    /// The start of an INSERT. In PostgreSQL it also gives an identity column the source's value.
    pub fn insert_into(&self, database: &Database, columns: &str) -> String {
        let overriding = if database.dialect == Dialect::Postgres { " OVERRIDING SYSTEM VALUE" } else { "" };
        format!("INSERT{} INTO {} ({columns}){overriding}", self.or_abort(), self.name())
    }

    /// The rows of `other` that have exactly the key of a row of `table`.
    pub fn same_key(&self, dialect: Dialect, table: &str, other: &str, with_nulls: bool) -> String {
        let equal = |&at: &usize| {
            let column = &self.columns[at];
            let (theirs, ours) = (format!("{other}.{}", column.name), format!("{table}.{}", column.name));
            let equal = match column.loose {
                // The plain comparison is for MySQL's index.
                true if dialect == Dialect::MySql => {
                    format!(
                        "{theirs} = {ours} AND {} = {}",
                        column.exact(dialect, &theirs),
                        column.exact(dialect, &ours)
                    )
                }
                true => format!("{} = {}", column.exact(dialect, &theirs), column.exact(dialect, &ours)),
                false => format!("{theirs} = {ours}"),
            };
            if with_nulls { format!("({equal} OR {theirs} IS NULL AND {ours} IS NULL)") } else { equal }
        };
        joined(self.key.iter().map(equal), "AND")
    }
}

impl TargetColumn {
    pub fn literal(&self, database: &Database, value: Value) -> Result<String> {
        let named =
            |failure: Failure| Failure { message: format!("column {}: {}", self.name, failure.message), ..failure };
        database.literal(value).map_err(named)
    }

    /// An expression for the exact text of `name`, which stands for this column.
    pub fn exact(&self, dialect: Dialect, name: &str) -> String {
        let declared = self.source.source_type.as_deref().unwrap_or("").trim_start_matches('n');
        let width = declared.strip_prefix("char(").and_then(|rest| rest.trim_end_matches(')').parse::<u32>().ok());
        let padded = |text: String| width.map_or(text.clone(), |width| format!("RPAD({text}, {width}, ' ')"));
        match dialect {
            Dialect::MySql => format!("CAST({} AS BINARY)", padded(format!("CONVERT({name} USING utf8mb4)"))),
            Dialect::Postgres => format!("{} COLLATE \"C\"", padded(format!("{name}::text"))),
            Dialect::Sqlite => format!("{name} COLLATE BINARY"),
        }
    }

    /// Matches as the column's own comparison does, which is what its indexes serve.
    pub fn resembles(&self, database: &Database, value: Value) -> Result<String> {
        let (name, literal) = (&self.name, self.literal(database, value)?);
        Ok(match (&self.charset, &self.field.collation) {
            (Some(charset), Some(collation)) if self.loose => {
                format!("{name} = CONVERT({literal} USING {charset}) COLLATE {collation}")
            }
            _ if database.dialect == Dialect::Postgres && ["json", "xml"].contains(&&*self.field.declared) => {
                format!("{name}::text = {literal}")
            }
            _ if database.dialect == Dialect::MySql && self.field.declared == "json" => {
                format!("{name} = CAST({literal} AS JSON)")
            }
            _ => format!("{name} = {literal}"),
        })
    }

    pub fn equals(&self, database: &Database, value: Value) -> Result<String> {
        if value == Value::Null {
            return Ok(format!("{} IS NULL", self.name));
        }
        let near = self.resembles(database, value)?;
        Ok(match self.loose {
            true => {
                format!("{near} AND {} = {}", self.exact(database.dialect, &self.name), self.literal(database, value)?)
            }
            false => near,
        })
    }

    /// What lets PostgreSQL use the index of a table that has no key, which holds only the start of a string.
    pub fn starts_like(&self, database: &Database, value: Value) -> Result<Option<String>> {
        let declared = &*self.field.declared;
        if database.dialect != Dialect::Postgres || !["text", "bytea"].contains(&declared) {
            return Ok(None);
        }
        let start = |of: &str| format!("substr({of}, 1, {VALUE_PREFIX})");
        Ok(Some(match value {
            Value::Null => format!("{} IS NULL", start(&self.name)),
            _ => {
                format!("{} = {}", start(&self.name), start(&format!("{}::{declared}", self.literal(database, value)?)))
            }
        }))
    }
}
