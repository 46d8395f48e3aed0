//! The Parquet field that each column gets.

use lsnpipe_plugin::parquet::{Content, Field, FieldType};
use lsnpipe_plugin::{Column, DataType, Failure, Result, Table};
use serde::Deserialize;

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Times {
    /// In microseconds, and with no offset.
    #[default]
    Native,
    /// As text, where native would lose a digit or an offset.
    Exact,
}

fn field_type(column: &Column, in_key: bool, times: Times) -> FieldType {
    let (source, is_exact) = (column.source_type.as_deref().unwrap_or(""), times == Times::Exact);
    match column.data_type {
        // Cutting a key would merge rows.
        DataType::Time(7..) | DataType::Timestamp(7..) | DataType::TimestampTz(7..) if in_key || is_exact => {
            FieldType::Text
        }
        DataType::TimestampTz(_) if is_exact => FieldType::Text,
        DataType::Time(_) => FieldType::Time,
        DataType::Timestamp(_) => FieldType::Timestamp,
        DataType::TimestampTz(_) => FieldType::TimestampTz,
        DataType::Date => FieldType::Date,
        DataType::Boolean => FieldType::Boolean,
        DataType::Int64 if matches!(source, "tinyint" | "smallint" | "int") => FieldType::Int32,
        DataType::Int64 => FieldType::Int64,
        DataType::Float64 if source == "real" => FieldType::Float32,
        DataType::Float64 => FieldType::Float64,
        DataType::Decimal(decimal) => FieldType::Decimal(decimal),
        DataType::Text => FieldType::Text,
        DataType::Bytes => FieldType::Bytes,
        DataType::Uuid => FieldType::Uuid,
    }
}

/// Only the key is required.
pub fn of_rows(table: &Table, times: Times) -> Vec<Field> {
    let field = |column: &Column| {
        let in_key = table.key.contains(&column.name);
        Field {
            name: column.name.clone(),
            id: None,
            field_type: field_type(column, in_key, times),
            required: in_key && !column.nullable,
            content: Content::Column(column.name.clone()),
        }
    };
    table.columns.iter().map(field).collect()
}

/// None of the table's own is required, since a truncate has no values.
pub fn of_changelog(table: &Table, times: Times) -> Result<Vec<Field>> {
    let mut fields = of_rows(table, times);
    fields.iter_mut().for_each(|field| field.required = false);
    for (name, field_type, required, content) in [
        ("_op", FieldType::Text, true, Content::Op),
        ("_lsn", FieldType::Text, false, Content::Lsn),
        ("_commit_time", FieldType::TimestampTz, false, Content::CommitTime),
        ("_seq", FieldType::Int64, true, Content::Sequence),
    ] {
        require_unused(table, name)?;
        fields.push(Field { name: name.into(), id: None, field_type, required, content });
    }
    Ok(fields)
}

/// For a name that the sink adds.
pub fn require_unused(table: &Table, name: &str) -> Result<()> {
    if table.columns.iter().any(|column| column.name.eq_ignore_ascii_case(name)) {
        return Err(Failure::fatal(format!(
            "{}.{} has a column {name}, and a changelog adds its own. Rename it with the columns plugin",
            table.name.schema, table.name.name
        )));
    }
    Ok(())
}
