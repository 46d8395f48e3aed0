//! What each database says of its tables.

use std::collections::HashSet;

use lsnpipe_plugin::{Failure, Result};

use crate::config::Location;
use crate::database::{Database, Dialect, list};

/// Marks the tables that this sink created, whose types and keys it may change.
pub const OURS: &str = "Created by lsnpipe";

#[derive(Clone)]
pub struct Existing {
    pub location: Location,
    /// Quoted.
    pub name: String,
    pub columns: Vec<ExistingColumn>,
    pub indexes: Vec<Index>,
    pub ours: bool,
    /// Whether SQLite's statement for it has an ON CONFLICT clause.
    pub settles_conflicts: bool,
    /// The rest are PostgreSQL's. This says that it is a table, and not a view or a foreign table.
    pub lockable: bool,
    /// Whether COPY does what INSERT would: it has no rules and no row security.
    pub copyable: bool,
    pub triggers: bool,
    pub foreign_keys: bool,
}

#[derive(Clone)]
pub struct ExistingColumn {
    pub name: String,
    /// For a domain, its base type.
    pub declared: String,
    /// Where it can take two different strings for the same one.
    pub loose: bool,
    /// MySQL's character set and collation.
    pub collation: Option<(String, String)>,
    pub required: bool,
    pub generated: bool,
    /// An identity that can be given a value, but never a new one.
    pub fixed: bool,
    /// PostgreSQL won't change the type of a column that a view reads.
    pub viewed: bool,
    /// Whether the server numbers it or gives it a default.
    pub automatic: bool,
}

#[derive(Clone)]
pub struct Index {
    pub name: String,
    /// Empty text stands for an expression.
    pub columns: Vec<String>,
    pub unique: bool,
    pub primary: bool,
    /// On whole columns of every row, and checked at once.
    pub plain: bool,
}

impl Existing {
    pub fn column(&self, name: &str) -> Option<&ExistingColumn> {
        let columns = || self.columns.iter();
        columns()
            .find(|column| column.name == name)
            .or_else(|| columns().find(|column| column.name.to_lowercase() == name.to_lowercase()))
    }
}

/// A name that isn't there in its own case is looked for in lower case.
pub fn describe(database: &Database, location: &Location) -> Result<Option<Existing>> {
    let lower = Location { table: location.table.to_lowercase(), ..location.clone() };
    match describe_exactly(database, location)? {
        None if lower != *location => describe_exactly(database, &lower),
        found => Ok(found),
    }
}

/// MySQL describes a table that the user may not touch as it does one that isn't there.
pub fn is_hidden(database: &Database, location: &Location) -> bool {
    let read = || database.execute(&format!("SELECT 1 FROM {} LIMIT 0", database.qualify(location)));
    database.dialect == Dialect::MySql && read().is_err_and(|failure| failure.message.contains("command denied"))
}

pub fn own_table(name: &str) -> Location {
    Location { schema: None, table: name.into() }
}

/// Costs PostgreSQL a tenth of what `describe` does.
pub fn has_own_table(database: &Database, name: &str) -> Result<bool> {
    Ok(match database.dialect {
        Dialect::Postgres => database.scalar(&format!("SELECT to_regclass({})", database.text(name)?))?.is_some(),
        _ => describe(database, &own_table(name))?.is_some(),
    })
}

fn describe_exactly(database: &Database, location: &Location) -> Result<Option<Existing>> {
    let name = database.qualify(location);
    let [columns, indexes, table] = match database.dialect {
        Dialect::MySql => mysql_queries(database, location)?,
        Dialect::Postgres => postgres_queries(&format!("to_regclass({})", database.text(&name)?)),
        Dialect::Sqlite => sqlite_queries(&database.text(&location.table)?),
    };
    let column = |row: Vec<String>| ExistingColumn {
        name: row[0].clone(),
        declared: if database.dialect == Dialect::Sqlite { row[1].to_lowercase() } else { row[1].clone() },
        loose: row[2] == "1",
        collation: (!row[3].is_empty()).then(|| (row[3].clone(), row[4].clone())),
        required: row[5] == "1",
        generated: row[6] == "1",
        fixed: row[7] == "1",
        viewed: row[8] == "1",
        automatic: row[9] == "1",
    };
    let columns: Vec<_> = database.rows(&columns)?.into_iter().map(column).collect();
    let Some(table) = (if columns.is_empty() { None } else { database.rows(&table)?.pop() }) else { return Ok(None) };
    if database.dialect == Dialect::MySql && table[1] == "1" {
        return Err(Failure::fatal(format!("{name} has no transactions. Run: ALTER TABLE {name} ENGINE=InnoDB")));
    }
    let index = |parts: &[Vec<String>]| Index {
        name: parts[0][0].clone(),
        columns: parts.iter().map(|part| part[1].clone()).collect(),
        unique: parts[0][2] == "1",
        primary: parts[0][3] == "1",
        plain: parts.iter().all(|part| part[4] == "1" && !part[1].is_empty()),
    };
    let indexes: Vec<_> = database.rows(&indexes)?.chunk_by(|a, b| a[0] == b[0]).map(index).collect();
    let flag = |at: usize| database.dialect == Dialect::Postgres && table[at] == "1";
    let mut existing = Existing {
        location: location.clone(),
        name,
        columns,
        indexes,
        ours: table[0] == OURS,
        settles_conflicts: database.dialect == Dialect::Sqlite && table[0].to_lowercase().contains("conflict"),
        lockable: flag(1),
        copyable: flag(2),
        triggers: flag(3),
        foreign_keys: flag(4),
    };
    existing.ours |= database.dialect == Dialect::Sqlite && is_as_created(&existing, &table[0]);
    Ok(Some(existing))
}

/// SQLite has no comments, but keeps a table's statement. One that says only what the sink would can be rebuilt.
fn is_as_created(table: &Existing, statement: &str) -> bool {
    let primary = table.indexes.iter().filter(|index| index.primary);
    let lines = table.columns.iter().map(|column| format!("{} {}", column.name, column.declared));
    let lines = lines.chain(primary.map(|index| format!("PRIMARY KEY ({})", list(&index.columns))));
    let bare = |text: &str| text.replace('"', "").to_lowercase();
    statement.contains("\" (\"")
        && table.columns.iter().all(|column| ["integer", "real", "text", "blob"].contains(&&*column.declared))
        && bare(statement) == bare(&format!("CREATE TABLE {} ({})", table.location.table, list(lines)))
}

fn mysql_queries(database: &Database, location: &Location) -> Result<[String; 3]> {
    let schema = location.schema.as_ref().map_or(Ok("DATABASE()".into()), |schema| database.text(schema))?;
    let here = format!("WHERE table_schema = {schema} AND table_name = {}", database.text(&location.table)?);
    Ok([
        format!(
            "SELECT column_name, column_type, collation_name <> '{}' OR data_type = 'char', character_set_name, \
             collation_name, is_nullable = 'NO', extra LIKE '%VIRTUAL%' OR extra LIKE '%STORED%', 0, 0, \
             extra LIKE '%auto_increment%' \
             FROM information_schema.columns {here} ORDER BY ordinal_position",
            database.exact_collation()
        ),
        format!(
            "SELECT index_name, column_name, non_unique = 0, index_name = 'PRIMARY', sub_part IS NULL \
             FROM information_schema.statistics {here} ORDER BY 1, seq_in_index"
        ),
        format!(
            "SELECT table_comment, engine IN ('MyISAM', 'MEMORY', 'Aria', 'CSV') FROM information_schema.tables {here}"
        ),
    ])
}

fn postgres_queries(id: &str) -> [String; 3] {
    [
        format!(
            "WITH RECURSIVE types AS (SELECT attnum, atttypid AS base, atttypmod AS modifier FROM pg_attribute \
             WHERE attrelid = {id} AND attnum > 0 AND NOT attisdropped UNION ALL \
             SELECT attnum, typbasetype, typtypmod FROM types JOIN pg_type ON oid = base WHERE typtype = 'd') \
             SELECT attname, format_type(base, modifier), \
             (typname IN ('citext', 'bpchar') OR NOT coalesce(collisdeterministic, true))::int, '', '', attnotnull::int, \
             (attgenerated <> '')::int, (attidentity = 'a')::int, EXISTS (SELECT FROM pg_depend \
             WHERE classid = 'pg_rewrite'::regclass AND refclassid = 'pg_class'::regclass AND refobjid = attrelid \
             AND refobjsubid = attnum)::int, (attidentity <> '' OR atthasdef)::int \
             FROM types JOIN pg_attribute USING (attnum) JOIN pg_type t ON t.oid = base AND typtype <> 'd' \
             LEFT JOIN pg_collation c ON c.oid = attcollation WHERE attrelid = {id} ORDER BY attnum"
        ),
        format!(
            "SELECT relname, attname, indisunique::int, indisprimary::int, \
             (indpred IS NULL AND indimmediate AND indisvalid)::int \
             FROM pg_index JOIN pg_class c ON c.oid = indexrelid \
             CROSS JOIN unnest(indkey::int2[]) WITH ORDINALITY part (number, place) \
             LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = number \
             WHERE indrelid = {id} AND place <= indnkeyatts ORDER BY 1, place"
        ),
        format!(
            "SELECT obj_description(c.oid, 'pg_class'), (relkind IN ('r', 'p'))::int, \
             (relkind IN ('r', 'p') AND NOT relrowsecurity AND NOT relhasrules)::int, relhastriggers::int, \
             EXISTS (SELECT FROM pg_constraint WHERE contype = 'f' AND c.oid IN (conrelid, confrelid))::int \
             FROM pg_class c WHERE c.oid = {id}"
        ),
    ]
}

fn sqlite_queries(table: &str) -> [String; 3] {
    let indexed = format!("pragma_index_list({table}) i, pragma_index_xinfo(i.name) x WHERE x.key");
    [
        format!(
            "SELECT name, type, name IN (SELECT x.name FROM {indexed} AND x.coll <> 'BINARY'), '', '', \
             \"notnull\" OR pk > 0 AND lower(type) = 'integer', hidden > 1, 0, 0, 0 FROM pragma_table_xinfo({table})"
        ),
        format!(
            "SELECT '', name, 1, 1, 1, pk FROM pragma_table_info({table}) WHERE pk > 0 UNION ALL \
             SELECT i.name, x.name, i.\"unique\", 0, NOT i.partial, x.seqno FROM {indexed} AND i.origin <> 'pk' \
             ORDER BY 1, 6"
        ),
        format!("SELECT sql FROM sqlite_master WHERE name = {table} COLLATE NOCASE AND type IN ('table', 'view')"),
    ]
}

/// Text that changes when the table's definition does. In a transaction, it then can't until the commit.
pub fn fingerprint(database: &Database, table: &Existing, lock: bool) -> Result<String> {
    let name = &table.name;
    Ok(match database.dialect {
        Dialect::MySql => {
            database.execute(&format!("SELECT 1 FROM {name} LIMIT 0"))?;
            let shown = database.rows(&format!("SHOW CREATE TABLE {name}"))?.concat().concat();
            // The options that follow the columns include the next automatic number.
            shown.rsplit_once("\n)").map_or(&*shown, |(columns, _)| columns).into()
        }
        Dialect::Postgres => {
            let lock = if lock && table.lockable {
                format!("LOCK TABLE {name} IN ROW EXCLUSIVE MODE; ")
            } else {
                String::new()
            };
            postgres_fingerprint(database, name, &lock)?
        }
        Dialect::Sqlite => database.scalar("PRAGMA schema_version")?.unwrap_or_default(),
    })
}

/// The same of a table that need not exist, where the database can give that.
pub fn early_fingerprint(database: &Database, location: &Location) -> Result<Option<String>> {
    let take = || postgres_fingerprint(database, &database.qualify(location), "");
    (database.dialect == Dialect::Postgres).then(take).transpose()
}

fn postgres_fingerprint(database: &Database, name: &str, lock: &str) -> Result<String> {
    let versions = |catalog: &str, column: &str| {
        format!("ARRAY(SELECT xmin::text FROM {catalog} WHERE {column} = c.oid ORDER BY 1)")
    };
    let query = format!(
        "{lock}SELECT c.oid, relrowsecurity, relhasrules, {}, {}, {} FROM pg_class c WHERE c.oid = to_regclass({})",
        versions("pg_attribute", "attrelid"),
        versions("pg_index", "indrelid"),
        versions("pg_trigger", "tgrelid"),
        database.text(name)?
    );
    Ok(database.rows(&query)?.concat().join(" "))
}

/// Every table that the sink could be writing, as its `Location` prints.
pub fn tables(database: &Database, in_schemas: bool) -> Result<HashSet<String>> {
    let query = match (database.dialect, in_schemas) {
        (Dialect::MySql, true) => "SELECT table_schema, table_name FROM information_schema.tables",
        (Dialect::MySql, false) => "SELECT table_name FROM information_schema.tables WHERE table_schema = DATABASE()",
        (Dialect::Postgres, true) => {
            "SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace WHERE relkind IN ('r', 'p', 'v', 'f')"
        }
        (Dialect::Postgres, false) => {
            "SELECT relname FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'f') AND pg_table_is_visible(oid)"
        }
        (Dialect::Sqlite, _) => "SELECT lower(name) FROM sqlite_master WHERE type IN ('table', 'view')",
    };
    Ok(database.rows(query)?.into_iter().map(|row| row.join(".")).collect())
}

pub fn has_schema(database: &Database, schema: &str) -> Result<bool> {
    let (table, column) = match database.dialect {
        Dialect::Postgres => ("pg_namespace", "nspname"),
        _ => ("information_schema.schemata", "schema_name"),
    };
    database.any(table, &format!("{column} = {}", database.text(schema)?))
}

/// PostgreSQL skips foreign keys only in a mode that needs a privilege, so it is asked for only where needed.
pub fn suspend_foreign_keys(database: &Database, table: &Existing) -> Result<()> {
    if table.foreign_keys {
        let user = database.quote(&database.scalar("SELECT current_user")?.unwrap_or_default());
        database.execute("SET session_replication_role = replica").map_err(|failure| Failure {
            message: format!(
                "{} has foreign keys, which a snapshot can't satisfy row by row ({}). Drop them, or run: \
                 GRANT SET ON PARAMETER session_replication_role TO {user}",
                table.name, failure.message
            ),
            ..failure
        })?;
    }
    Ok(())
}
