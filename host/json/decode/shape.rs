//! A table, from lsnpipe's header or from Kafka Connect's schema.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;

use crate::event::{Batch, Column, DataType, DecimalType, SourceTable, Table, TableName};
use crate::json::headers::{self, ColumnHeader, Encoding, TableHeader};

pub struct Shape {
    /// With no rows.
    pub empty: Batch,
    pub encodings: Vec<Encoding>,
    /// As JSON: what Connect's converter writes in place of NULL.
    pub defaults: Vec<Option<String>>,
}

#[derive(Deserialize)]
pub struct Schema {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    optional: bool,
    pub name: Option<String>,
    #[serde(default)]
    field: String,
    #[serde(default)]
    fields: Vec<Schema>,
    #[serde(default)]
    parameters: BTreeMap<String, String>,
    default: Option<serde_json::Value>,
}

/// A table that came from Kafka, with no rows. It has the same id in every partition.
pub fn empty_batch(table: Table) -> Batch {
    let TableName { database, schema, name } = &table.name;
    let object_id = crc32fast::hash(format!("{database}\0{schema}\0{name}").as_bytes()) as i32;
    let (name, key) = (table.name.clone(), table.key.clone());
    Batch::new(table.into(), Arc::new(SourceTable { object_id, current_name: name.clone(), name, key }))
}

impl Shape {
    fn new(table: Table, encodings: Vec<Encoding>, defaults: Vec<Option<String>>) -> Result<Self> {
        let names: HashSet<_> = table.columns.iter().map(|column| &column.name).collect();
        ensure!(!names.is_empty(), "{} has no columns", table.name);
        ensure!(names.len() == table.columns.len(), "{} has two columns of one name", table.name);
        if let Some(name) = table.key.iter().find(|name| !names.contains(name)) {
            bail!("its key has {name}, which is no column of {}", table.name);
        }
        Ok(Shape { empty: empty_batch(table), encodings, defaults })
    }

    pub fn of_header(header: &[u8]) -> Result<Self> {
        let TableHeader { version, database, schema, table, key, columns } = serde_json::from_slice(header)
            .with_context(|| format!("its {} header is damaged, or is from a newer lsnpipe", headers::TABLE))?;
        ensure!(version == headers::VERSION, "it is from a newer lsnpipe. Upgrade the workers");
        let (encodings, defaults) = (columns.iter().map(|one| one.encoding).collect(), vec![None; columns.len()]);
        let column = |ColumnHeader { name, data_type, nullable, declared, properties, .. }| {
            let data_type = named_type(&data_type).ok_or_else(|| anyhow!("the type of {name} is unknown"))?;
            Ok(Column { name, data_type, nullable, source_type: declared, properties })
        };
        let columns = columns.into_iter().map(column).collect::<Result<_>>()?;
        Shape::new(Table { name: TableName { database, schema, name: table }, columns, key }, encodings, defaults)
    }

    pub fn of_schema(envelope: &str, name: TableName, key: Vec<String>, connector: &str) -> Result<Self> {
        let envelope: Schema = serde_json::from_str(envelope).context("its schema is not Kafka Connect's")?;
        let row = envelope.fields.iter().find(|field| ["after", "before"].contains(&&*field.field));
        let fields = &row.filter(|row| row.kind == "struct").context("its schema describes no row")?.fields;
        let (columns, encodings) = fields.iter().map(|field| field.column(connector)).collect::<Result<_>>()?;
        let defaults = fields.iter().map(|field| field.default.as_ref().map(ToString::to_string)).collect();
        Shape::new(Table { name, columns, key }, encodings, defaults)
    }
}

/// From the form that it is displayed in.
fn named_type(text: &str) -> Option<DataType> {
    use DataType::*;
    let sizes = text.split(['(', ',', ')']).skip(1).map(|size| size.parse().unwrap_or(0));
    let mut sizes = sizes.chain(std::iter::repeat(0));
    let (first, scale) = (sizes.next()?, sizes.next()?);
    let sized = [Decimal(DecimalType { precision: first, scale }), Time(first), Timestamp(first), TimestampTz(first)];
    let mut all = [Boolean, Int64, Float64, Text, Bytes, Uuid, Date].into_iter().chain(sized);
    all.find(|known| known.to_string() == text)?.validate().ok()
}

impl Schema {
    fn column(&self, connector: &str) -> Result<(Column, Encoding)> {
        use DataType::*;
        let finest = match connector {
            "postgresql" | "mysql" | "mariadb" => 6,
            "sqlserver" => 7,
            _ => 9,
        };
        let name = self.name.as_deref().unwrap_or("");
        let families = ["io.debezium.time.", "io.debezium.data.", "org.apache.kafka.connect.data."];
        let logical = families.iter().find_map(|family| name.strip_prefix(family)).unwrap_or("");
        let (data_type, encoding) = match (logical, &*self.kind) {
            ("Decimal", "bytes") => self.decimal()?,
            ("VariableScaleDecimal", "struct") => (Text, Encoding::ScaleAndUnits),
            ("Date", "int32") => (Date, Encoding::Days),
            ("Time", "int32") => (Time(3), Encoding::Millis),
            ("MicroTime", "int64") => (Time(6), Encoding::Micros),
            ("NanoTime", "int64") => (Time(finest), Encoding::Nanos),
            ("Timestamp", "int64") => (Timestamp(3), Encoding::Millis),
            ("MicroTimestamp", "int64") => (Timestamp(6), Encoding::Micros),
            ("NanoTimestamp", "int64") => (Timestamp(finest), Encoding::Nanos),
            ("IsoDate", "string") => (Date, Encoding::Plain),
            ("IsoTime", "string") => (Time(finest), Encoding::Plain),
            ("IsoTimestamp", "string") => (Timestamp(finest), Encoding::Plain),
            ("ZonedTimestamp", "string") => (TimestampTz(finest), Encoding::Plain),
            ("Uuid", "string") => (Uuid, Encoding::Plain),
            (_, "boolean") => (Boolean, Encoding::Plain),
            (_, "int8" | "int16" | "int32" | "int64") => (Int64, Encoding::Plain),
            (_, "float") => (Float64, Encoding::Real),
            (_, "double") => (Float64, Encoding::Plain),
            (_, "string") => (Text, Encoding::Plain),
            (_, "bytes") => (Bytes, Encoding::Base64),
            (_, "struct" | "array" | "map") => (Text, Encoding::Json),
            _ => bail!("the type of {} is none of Kafka Connect's", self.field),
        };
        // Sinks size their columns by SQL Server's names.
        let declared = match (data_type, &*self.kind) {
            (Int64, "int8" | "int16") => Some("smallint".into()),
            (Int64, "int32") => Some("int".into()),
            (Float64, "float") => Some("real".into()),
            _ => None,
        };
        Ok((Column { nullable: self.optional, source_type: declared, ..Column::new(&self.field, data_type) }, encoding))
    }

    /// One that 38 digits may not hold is text.
    fn decimal(&self) -> Result<(DataType, Encoding)> {
        let number = |name: &str| self.parameters.get(name).and_then(|text| text.parse::<i32>().ok());
        let scale = number("scale").with_context(|| format!("the decimal {} has no scale", self.field))?;
        let digits = number("connect.decimal.precision").unwrap_or(38).saturating_sub(scale.min(0)).max(scale);
        let data_type = match digits {
            1..=38 => DataType::Decimal(DecimalType { precision: digits as u8, scale: scale.max(0) as u8 }),
            _ => DataType::Text,
        };
        Ok((data_type, Encoding::Units(scale)))
    }
}
