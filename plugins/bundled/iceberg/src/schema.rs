//! Fits a table's schema to the rows that are coming. No I/O.

use std::collections::{HashMap, HashSet};

use lsnpipe_plugin::parquet::{Field, FieldType};
use lsnpipe_plugin::{DecimalType, Failure, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename = "struct", rename_all = "kebab-case")]
pub struct Schema {
    #[serde(default)]
    pub schema_id: i32,
    #[serde(default)]
    identifier_field_ids: Vec<i32>,
    fields: Vec<Column>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Column {
    id: i32,
    name: String,
    required: bool,
    #[serde(rename = "type")]
    of: Value,
    /// Such as its comment.
    #[serde(flatten)]
    rest: Map<String, Value>,
}

const NAMES: [(FieldType, &str); 12] = [
    (FieldType::Boolean, "boolean"),
    (FieldType::Int32, "int"),
    (FieldType::Int64, "long"),
    (FieldType::Float32, "float"),
    (FieldType::Float64, "double"),
    (FieldType::Text, "string"),
    (FieldType::Bytes, "binary"),
    (FieldType::Uuid, "uuid"),
    (FieldType::Date, "date"),
    (FieldType::Time, "time"),
    (FieldType::Timestamp, "timestamp"),
    (FieldType::TimestampTz, "timestamptz"),
];

fn spell(of: FieldType) -> String {
    match of {
        FieldType::Decimal(DecimalType { precision, scale }) => format!("decimal({precision}, {scale})"),
        _ => NAMES.iter().filter(|(known, _)| *known == of).map(|(_, name)| *name).collect(),
    }
}

fn parse(text: &str) -> Option<FieldType> {
    let Some(digits) = text.strip_prefix("decimal(") else {
        return NAMES.iter().find(|(_, name)| *name == text).map(|(of, _)| *of);
    };
    let (precision, scale) = digits.strip_suffix(')')?.split_once(',')?;
    Some(FieldType::Decimal(DecimalType {
        precision: precision.trim().parse().ok()?,
        scale: scale.trim().parse().ok()?,
    }))
}

/// The type, if Iceberg lets a column change to it, that holds both what it has and what it needs to.
fn widened(has: FieldType, needs: FieldType) -> Option<FieldType> {
    use FieldType::*;
    match (has, needs) {
        _ if has == needs => Some(has),
        (Int32, Int64) | (Int64, Int32) => Some(Int64),
        (Float32, Float64) | (Float64, Float32) => Some(Float64),
        (Decimal(has), Decimal(needs)) if has.scale >= needs.scale => {
            let precision = has.precision.max(needs.precision - needs.scale + has.scale);
            (precision <= 38).then_some(Decimal(DecimalType { precision, ..has }))
        }
        (Text, _) if needs != Bytes => Some(Text),
        _ => None,
    }
}

pub struct Fit {
    /// Those that were wanted, with the table's ids and types.
    pub fields: Vec<Field>,
    pub schema: Schema,
    pub last_id: i32,
    /// For people to read. With none, the schema is as it was.
    pub changes: Vec<String>,
}

impl Schema {
    /// For a new table, whose required columns identify a row if they are the whole key.
    pub fn new(wanted: &[Field], key: &[String]) -> Self {
        let column = |(id, field): (i32, &Field)| Column { required: field.required, ..Column::new(id, field) };
        let fields: Vec<_> = (1..).zip(wanted).map(column).collect();
        let required = |name: &String| fields.iter().find(|it| it.name == *name && it.required).map(|it| it.id);
        let identifier_field_ids = key.iter().map(required).collect::<Option<_>>().unwrap_or_default();
        Schema { schema_id: 0, identifier_field_ids, fields }
    }

    pub fn describe(&self) -> String {
        let column = |column: &Column| {
            format!("{} {}{}", column.name, column.type_name(), if column.required { " NOT NULL" } else { "" })
        };
        Vec::from_iter(self.fields.iter().map(column)).join(", ")
    }

    pub fn fit(&self, mut last_id: i32, mut wanted: Vec<Field>, key: &[String]) -> Result<Fit> {
        let (mut schema, mut changes, mut filled, mut key_ids) = (self.clone(), Vec::new(), HashSet::new(), Vec::new());
        let exact: HashMap<_, _> = self.fields.iter().enumerate().map(|(at, column)| (&column.name, at)).collect();
        let names: HashSet<_> = wanted.iter().map(|field| field.name.clone()).collect();
        let mut spare: HashMap<_, _> = exact
            .iter()
            .filter(|(name, _)| !names.contains(**name))
            .map(|(name, &at)| (name.to_lowercase(), at))
            .collect();
        for field in &mut wanted {
            let found = exact.get(&field.name).copied().or_else(|| spare.remove(&field.name.to_lowercase()));
            let at = found.unwrap_or_else(|| {
                last_id += 1;
                changes.push(format!("ADD COLUMN {} {}", field.name, spell(field.field_type)));
                schema.fields.push(Column::new(last_id, field));
                schema.fields.len() - 1
            });
            let column = &mut schema.fields[at];
            field.field_type = column.widen(field.field_type, &mut changes)?;
            filled.extend(field.required.then_some(column.id));
            key_ids.extend(key.contains(&field.name).then_some(column.id));
            (field.id, field.required) = (Some(column.id), field.required && column.required);
        }
        for column in schema.fields.iter_mut().filter(|column| column.required && !filled.contains(&column.id)) {
            changes.push(format!("ALTER COLUMN {} DROP NOT NULL", column.name));
            column.required = false;
        }
        let identifiers = &mut schema.identifier_field_ids;
        let is_key = identifiers.len() == key_ids.len() && key_ids.iter().all(|id| identifiers.contains(id));
        let still_identify = is_key && identifiers.iter().all(|id| filled.contains(id));
        if !identifiers.is_empty() && !still_identify {
            changes.push("DROP IDENTIFIER FIELDS".into());
            identifiers.clear();
        }
        Ok(Fit { fields: wanted, schema, last_id, changes })
    }
}

impl Column {
    fn new(id: i32, field: &Field) -> Self {
        Column { id, name: field.name.clone(), required: false, of: spell(field.field_type).into(), rest: Map::new() }
    }

    fn type_name(&self) -> &str {
        self.of.as_str().unwrap_or("a nested type")
    }

    fn widen(&mut self, needs: FieldType, changes: &mut Vec<String>) -> Result<FieldType> {
        let has = parse(self.type_name());
        let Some(both) = has.and_then(|has| widened(has, needs)) else {
            return Err(Failure::fatal(format!(
                "its column {} is {}, which Iceberg can't change to hold {}. Rename or drop that column in the \
                 table, and resync",
                self.name,
                self.type_name(),
                spell(needs)
            )));
        };
        if has != Some(both) {
            changes.push(format!("ALTER COLUMN {} TYPE {}", self.name, spell(both)));
            self.of = spell(both).into();
        }
        Ok(both)
    }
}
