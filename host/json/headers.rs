//! The Kafka headers that give a worker what JSON leaves out: each column's type, and which values were not logged.

use serde::{Deserialize, Serialize};

use super::connect::Converter;
use super::value::Unit;
use super::{BinaryMode, DecimalMode, Json, TimeMode};
use crate::event::{Batch, Column, DataType, Kind, Messages, Value};

pub const TABLE: &str = "lsnpipe.table";
pub const UNAVAILABLE: &str = "lsnpipe.unavailable";
pub const VERSION: u32 = 1;

/// How a column's values are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Encoding {
    /// A JSON value of the same kind, or the value's text.
    #[default]
    Plain,
    /// With only the digits that tell one 32-bit float from another.
    Real,
    Base64,
    Base64Url,
    Hex,
    /// A decimal's units at this scale, in base64. Or the decimal as a number.
    Units(i32),
    /// A struct of a scale and units.
    ScaleAndUnits,
    Days,
    Millis,
    Micros,
    Nanos,
    /// Any JSON, kept as its text.
    Json,
}

/// Topics keep it for years, so a later release may only add what an earlier one can ignore.
#[derive(Serialize, Deserialize)]
pub struct TableHeader {
    pub version: u32,
    pub database: String,
    pub schema: String,
    pub table: String,
    pub key: Vec<String>,
    pub columns: Vec<ColumnHeader>,
}

#[derive(Serialize, Deserialize)]
pub struct ColumnHeader {
    pub name: String,
    #[serde(rename = "type")]
    pub data_type: String,
    pub nullable: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub declared: Option<String>,
    #[serde(default, rename = "as", skip_serializing_if = "is_plain")]
    pub encoding: Encoding,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub properties: Vec<(String, String)>,
}

fn is_plain(encoding: &Encoding) -> bool {
    *encoding == Encoding::Plain
}

/// The columns of each image whose values were not logged.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct UnavailableHeader {
    pub before: Vec<String>,
    pub after: Vec<String>,
}

impl Json {
    /// The option with which a worker would not get every value back, if any is set.
    pub fn obstacle_to_type_headers(&self) -> Option<&'static str> {
        let is_json = |converter: Option<Converter>| converter.is_none_or(|chosen| chosen == Converter::Json);
        let keeps_digits = matches!(self.times, TimeMode::Adaptive | TimeMode::IsoString | TimeMode::Nanoseconds);
        Some(match () {
            _ if self.decimals == DecimalMode::Double => "debezium.decimal.handling.mode rounds decimals",
            _ if !keeps_digits => "debezium.time.precision.mode cuts fractions of a second",
            _ if !is_json(self.connect.key) || !is_json(self.connect.value) => "the keys or values are not JSON",
            _ if !self.connect.is_plain() => "Kafka Connect's transforms and options reshape the messages",
            _ => return None,
        })
    }

    fn encoding(&self, column: &Column) -> Encoding {
        match column.data_type {
            DataType::Float64 if column.source_type.as_deref() == Some("real") => Encoding::Real,
            DataType::Decimal(decimal) if self.decimals == DecimalMode::Precise => {
                Encoding::Units(decimal.scale.into())
            }
            DataType::Bytes => match self.binary {
                BinaryMode::Bytes | BinaryMode::Base64 => Encoding::Base64,
                BinaryMode::Base64UrlSafe => Encoding::Base64Url,
                BinaryMode::Hex => Encoding::Hex,
            },
            DataType::Date if self.times != TimeMode::IsoString => Encoding::Days,
            DataType::Time(_) | DataType::Timestamp(_) => match self.unit(column.data_type) {
                Unit::Millis => Encoding::Millis,
                Unit::Micros => Encoding::Micros,
                Unit::Nanos => Encoding::Nanos,
                Unit::Text => Encoding::Plain,
            },
            _ => Encoding::Plain,
        }
    }

    pub(super) fn add_type_headers(&self, batch: &Batch, messages: &mut Messages) {
        let (table, name) = (&batch.table, batch.table.name.clone());
        let describe = |column: &Column| ColumnHeader {
            name: column.name.clone(),
            data_type: column.data_type.to_string(),
            nullable: column.nullable,
            declared: column.source_type.clone(),
            encoding: self.encoding(column),
            properties: column.properties.clone(),
        };
        let header = to_json(&TableHeader {
            version: VERSION,
            database: name.database,
            schema: name.schema,
            table: name.name,
            key: table.key.clone(),
            columns: table.columns.iter().map(describe).collect(),
        });
        let lacking = |row: usize| -> Vec<String> {
            let absent = (0..table.columns.len()).filter(|&at| batch.columns[at].state(row) != 0);
            let unavailable = absent.filter(|&at| batch.value(row, at) == Value::Unavailable);
            unavailable.map(|at| table.columns[at].name.clone()).collect()
        };
        for message in &mut messages.list {
            let (headers, row) = (&mut message.extras.get_or_insert_default().headers, message.row as usize);
            headers.push((TABLE.into(), header.clone()));
            let (before, after) = match batch.kinds.get(row).filter(|_| message.value.is_some()) {
                None => continue,
                Some(Kind::Delete) => (lacking(row), Vec::new()),
                Some(Kind::UpdateAfter) => (lacking(row - 1), lacking(row)),
                Some(_) => (Vec::new(), lacking(row)),
            };
            if !before.is_empty() || !after.is_empty() {
                headers.push((UNAVAILABLE.into(), to_json(&UnavailableHeader { before, after })));
            }
        }
    }
}

fn to_json(header: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(header).expect("a header is only text and lists")
}
