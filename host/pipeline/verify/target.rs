//! Reads a copy's rows from its target.

use std::collections::BTreeSet;

use anyhow::{Result, anyhow};

use super::cells;
use super::copy::{Copy, Row};
use super::record::Record;
use super::sink_config::{CURRENT, DELETED, Mode, OP, SEQUENCE};
use crate::event::{DataType, TableName, Value};
use crate::pipeline::SinkSpec;
use crate::target::Failure;
use crate::target::sql::{Connection, Dialect, literal};

/// None for a sink with no database.
pub async fn connect(sink: &SinkSpec) -> Result<Option<Connection>> {
    let Some(address) = &sink.plugin.grants.sql else { return Ok(None) };
    let refused = |failure: Failure| anyhow!("the sink {}: {}", sink.plugin.name, failure.message);
    Connection::open(address).await.map(Some).map_err(refused)
}

/// Records this pipeline's rows of the table, in one statement so that they are of one moment.
/// Returns why they could not be read.
pub async fn read(record: &mut Record, at: usize) -> Result<Option<String>> {
    let copy = record.copies[at].clone();
    let Some(mut connection) = connect(&copy.sink).await?.filter(|_| copy.problem().is_none()) else { return Ok(None) };
    let (query, dialect) = (select(&mut connection, &copy).await?, connection.dialect());
    let owners = copy.owner_columns();
    let mut each = |row: Row| {
        let cells = row.into_iter().zip(&copy.table.columns);
        let row: Row = cells.map(|(cell, column)| cell.map(|cell| cells::from_target(column, cell, dialect))).collect();
        // The target's collation may have matched another's name.
        let owner: Option<Vec<_>> = owners.iter().map(|&at| row[at].clone()).collect();
        if owner.is_some_and(|owner| copy.owners.contains(&owner)) { record.add_found(at, &row) } else { Ok(()) }
    };
    Ok(connection.scan(&query, &mut each).await.err().map(|error| format!("{error:#}")))
}

/// As in the sql sink, a name that isn't there in its own case is looked for in lower case.
async fn select(connection: &mut Connection, copy: &Copy) -> Result<String> {
    let (table, dialect) = (&copy.table, connection.dialect());
    let mark = if dialect == Dialect::Postgres { "\"" } else { "`" };
    let quote = |name: &str| format!("{mark}{}{mark}", name.replace(mark, &mark.repeat(2)));
    let mut spelt = async |name: &str, query: &dyn Fn(&str) -> String| {
        let found = connection.scan(&query(&quote(name)), &mut |_| Ok(())).await.is_ok();
        if found { quote(name) } else { quote(&name.to_lowercase()) }
    };
    let TableName { database, schema, name } = &table.name;
    let location = copy.config.locate(database, schema, name, dialect != Dialect::Sqlite);
    let schema: String = location.schema.iter().map(|schema| quote(schema) + ".").collect();
    let from = schema.clone() + &spelt(&location.table, &|name| format!("SELECT 1 FROM {schema}{name} LIMIT 0")).await;
    let (mut names, mut list) = (Vec::new(), Vec::new());
    for column in &table.columns {
        let name = spelt(&copy.config.name(&column.name), &|name| format!("SELECT {name} FROM {from} LIMIT 0")).await;
        // MySQL shows a FLOAT to only six digits.
        let widen = dialect == Dialect::MySql && column.data_type == DataType::Float64;
        list.push(if widen { format!("{name} + 0e0") } else { name.clone() });
        names.push(name);
    }
    for read in list.iter_mut().filter(|_| dialect == Dialect::Postgres) {
        // As text, a char(n) is without the blanks that PostgreSQL pads it with.
        let (query, mut is_padded) = (format!("SELECT pg_typeof((SELECT {read} FROM {from} LIMIT 0))"), false);
        let mut note = |row: Row| {
            is_padded = row[0].as_deref() == Some("character");
            Ok(())
        };
        if connection.scan(&query, &mut note).await.is_ok() && is_padded {
            *read += "::text";
        }
    }
    let mut own = String::from("1 = 1");
    for (part, at) in copy.owner_columns().into_iter().enumerate() {
        own += &format!(" AND {} IN (", names[at]);
        for value in copy.owners.iter().map(|owner| &owner[part]).collect::<BTreeSet<_>>() {
            literal::write(&mut own, dialect, Value::Text(value)).map_err(|why| anyhow!(why))?;
            own.push(',');
        }
        own.replace_range(own.len() - 1.., ")");
    }
    let session = match dialect {
        Dialect::MySql => "SET time_zone = '+00:00'",
        Dialect::Postgres => {
            "SET TIME ZONE 'UTC'; SET DateStyle = ISO; SET bytea_output = hex; SET extra_float_digits = 3"
        }
        Dialect::Sqlite => "",
    };
    connection.scan(session, &mut |_| Ok(())).await?;
    let identity: Vec<&str> = copy.identity().into_iter().map(|at| &*names[at]).collect();
    Ok(format!("SELECT {} FROM {}", list.join(", "), present_rows(copy, &from, &own, &identity)))
}

/// What follows FROM, for the rows that stand for the source's present ones.
fn present_rows(copy: &Copy, table: &str, own: &str, identity: &[&str]) -> String {
    let same_row = format!("PARTITION BY {}", identity.join(", "));
    match copy.config.mode {
        Mode::Mirror => format!("{table} WHERE {own}"),
        Mode::SoftDelete => format!("{table} WHERE {own} AND {DELETED} IS NOT TRUE"),
        Mode::History => format!("{table} WHERE {own} AND {CURRENT} IS TRUE"),
        // With no key, a row is there as often as it was added and not deleted since the last truncate.
        Mode::Changelog if copy.table.key.is_empty() => format!(
            "(SELECT t.*, SUM(CASE WHEN {OP} = 'delete' THEN -1 ELSE 1 END) OVER ({same_row}) AS lsnpipe_count, \
             ROW_NUMBER() OVER ({same_row} ORDER BY {OP} = 'delete', {SEQUENCE} DESC) AS lsnpipe_rank FROM {table} t \
             WHERE {own} AND {SEQUENCE} > (SELECT COALESCE(MAX({SEQUENCE}), 0) FROM {table} WHERE {own} AND {OP} = 'truncate')) \
             events WHERE lsnpipe_rank <= lsnpipe_count"
        ),
        Mode::Changelog => format!(
            "{table} WHERE {OP} IN ('read', 'insert', 'update') AND {SEQUENCE} IN \
             (SELECT MAX({SEQUENCE}) FROM {table} WHERE {own} AND {} IS NOT NULL GROUP BY {})",
            identity.join(" IS NOT NULL AND "),
            identity.join(", ")
        ),
    }
}
