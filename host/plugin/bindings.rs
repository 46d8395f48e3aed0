//! The WIT's types, and their conversion to and from the host's own.

use crate::event::{self, DataType, DecimalType, Value};
use crate::target;

wasmtime::component::bindgen!({
    path: "wit",
    world: "lsnpipe:host/imports",
    inline: "package lsnpipe:host;
        world imports {
            import lsnpipe:plugin/host@1.1.0;
            import lsnpipe:plugin/state@1.1.0;
            import lsnpipe:plugin/http-client@1.1.0;
            import lsnpipe:plugin/console@1.1.0;
            import lsnpipe:plugin/sql@1.1.0;
            import lsnpipe:plugin/kafka@1.1.0;
            import lsnpipe:plugin/parquet@1.1.0;
            import lsnpipe:plugin/objects@1.1.0;
            import lsnpipe:plugin/catalog@1.1.0;
        }",
    imports: {
        "lsnpipe:plugin/sql": async | trappable,
        "lsnpipe:plugin/http-client": async | trappable,
        "lsnpipe:plugin/objects": async | trappable,
        "lsnpipe:plugin/catalog": async | trappable,
        default: trappable,
    },
});

#[path = "../../plugins/sdk/rust/plain.rs"]
mod plain;

pub use self::lsnpipe::plugin::{
    catalog, console, events, host, http_client, kafka, messages, objects, parquet, sql, state,
};
use wasmtime::component::{ComponentType, Lift};

#[derive(Clone, Copy, PartialEq, ComponentType, Lift)]
#[component(enum)]
#[repr(u8)]
#[allow(dead_code, reason = "only guests construct these")]
pub enum Verdict {
    #[component(name = "keep")]
    Keep,
    #[component(name = "drop")]
    Drop,
    #[component(name = "unknown")]
    Unknown,
}

#[derive(Clone, PartialEq, ComponentType, Lift)]
#[component(variant)]
pub enum Resume {
    #[component(name = "untracked")]
    Untracked,
    #[component(name = "fresh")]
    Fresh,
    #[component(name = "after")]
    After(String),
}

/// What a sink's target holds, and what writing would change in it.
#[derive(Clone, PartialEq, Debug, ComponentType, Lift)]
#[component(record)]
pub struct Inspection {
    pub tracked: bool,
    pub receipt: Option<String>,
    pub tables: Vec<TablePlan>,
}

#[derive(Clone, PartialEq, Debug, ComponentType, Lift)]
#[component(record)]
pub struct TablePlan {
    /// None where the sink can't tell.
    pub exists: Option<bool>,
    pub statements: Vec<String>,
    pub problem: Option<String>,
}

impl events::Failure {
    pub fn new(kind: events::FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), row: None, retry_after_ms: None }
    }

    pub fn fatal(message: impl Into<String>) -> Self {
        Self::new(events::FailureKind::Fatal, message)
    }

    pub fn rejected(message: impl Into<String>) -> Self {
        Self::new(events::FailureKind::Rejected, message)
    }
}

impl From<target::Failure> for events::Failure {
    fn from(failure: target::Failure) -> Self {
        let kind = match failure.kind {
            target::FailureKind::Transient => events::FailureKind::Transient,
            target::FailureKind::Rejected => events::FailureKind::Rejected,
            target::FailureKind::Fatal => events::FailureKind::Fatal,
        };
        Self { row: failure.row, ..Self::new(kind, failure.message) }
    }
}

macro_rules! data_type_conversion {
    ($from:ty => $to:ty, $($decimal:ident)::+) => {
        impl From<$from> for $to {
            fn from(data_type: $from) -> Self {
                type Other = $from;
                match data_type {
                    Other::Boolean => Self::Boolean,
                    Other::Int64 => Self::Int64,
                    Other::Float64 => Self::Float64,
                    Other::Decimal(d) => Self::Decimal($($decimal)::+ { precision: d.precision, scale: d.scale }),
                    Other::Text => Self::Text,
                    Other::Bytes => Self::Bytes,
                    Other::Uuid => Self::Uuid,
                    Other::Date => Self::Date,
                    Other::Time(digits) => Self::Time(digits),
                    Other::Timestamp(digits) => Self::Timestamp(digits),
                    Other::TimestampTz(digits) => Self::TimestampTz(digits),
                }
            }
        }
    };
}
data_type_conversion!(DataType => events::DataType, events::DecimalType);
data_type_conversion!(events::DataType => DataType, DecimalType);

pub fn properties(pairs: &[(String, String)]) -> Vec<events::Property> {
    pairs.iter().cloned().map(|(name, value)| events::Property { name, value }).collect()
}

pub fn pairs(properties: Vec<events::Property>) -> Vec<(String, String)> {
    properties.into_iter().map(|property| (property.name, property.value)).collect()
}

impl From<&event::TableName> for events::TableName {
    fn from(name: &event::TableName) -> Self {
        Self { database: name.database.clone(), schema: name.schema.clone(), name: name.name.clone() }
    }
}

impl From<&event::Table> for events::Table {
    fn from(table: &event::Table) -> Self {
        let column = |column: &event::Column| events::Column {
            name: column.name.clone(),
            data_type: column.data_type.into(),
            nullable: column.nullable,
            source_type: column.source_type.clone(),
            properties: properties(&column.properties),
        };
        Self {
            name: (&table.name).into(),
            columns: table.columns.iter().map(column).collect(),
            key: table.key.clone(),
            properties: Vec::new(),
        }
    }
}

impl events::Value {
    /// None for a decimal or a uuid that is misspelt.
    pub fn read(&self) -> Option<Value<'_>> {
        Some(match self {
            Self::Null => Value::Null,
            Self::Unavailable => Value::Unavailable,
            Self::Boolean(bit) => Value::Boolean(*bit),
            Self::Int64(number) => Value::Int(*number),
            Self::Float64(number) => Value::Float(*number),
            Self::Decimal(text) => Value::parse(DataType::Decimal(DecimalType { precision: 38, scale: 0 }), text)?,
            Self::Text(text) => Value::Text(text),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::Uuid(text) => Value::parse(DataType::Uuid, text)?,
            Self::Date(days) => Value::Date(*days),
            Self::Time(nanos) => Value::Time(*nanos),
            Self::Timestamp(at) => Value::Timestamp { seconds: at.seconds, nanos: at.nanos },
            Self::TimestampTz(at) => {
                Value::TimestampTz { seconds: at.utc.seconds, nanos: at.utc.nanos, offset_minutes: at.offset_minutes }
            }
        })
    }
}
