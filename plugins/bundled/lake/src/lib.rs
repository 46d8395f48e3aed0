//! What the `parquet` and `iceberg` sinks share.

pub mod changelog;
pub mod fields;
pub mod files;
pub mod journal;
pub mod roll;

use lsnpipe_plugin::TableName;

/// One name of a path, or a part of one between dots. No two names give the same.
pub fn escape(name: &str) -> String {
    let escaped = |letter: char| match letter {
        _ if letter.is_alphanumeric() || "-_".contains(letter) => letter.to_string(),
        _ => letter.to_string().bytes().map(|byte| format!("%{byte:02X}")).collect(),
    };
    name.chars().map(escaped).collect()
}

/// `dbo.orders`, fit for a path.
pub fn label(table: &TableName) -> String {
    format!("{}.{}", escape(&table.schema), escape(&table.name))
}
