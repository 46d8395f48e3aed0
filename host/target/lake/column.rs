//! One column of a Parquet file, while it grows.

use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_array::builder::{
    BinaryBuilder, BooleanBuilder, Decimal128Builder, FixedSizeBinaryBuilder, Float32Builder, Float64Builder,
    Int32Builder, Int64Builder,
};
use arrow_array::types::{Date32Type, Time64MicrosecondType, TimestampMicrosecondType};

use crate::event::{DecimalType, Value};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FieldType {
    Boolean,
    Int32,
    Int64,
    Float32,
    Float64,
    Decimal(DecimalType),
    Text,
    Bytes,
    Uuid,
    Date,
    Time,
    Timestamp,
    TimestampTz,
}

pub struct Column {
    field_type: FieldType,
    values: Values,
}

enum Values {
    Boolean(BooleanBuilder),
    Int32(Int32Builder),
    Int64(Int64Builder),
    Float32(Float32Builder),
    Float64(Float64Builder),
    Decimal(Decimal128Builder),
    /// Also text, which the file's schema marks as such.
    Bytes(BinaryBuilder),
    Uuid(FixedSizeBinaryBuilder),
}

fn micros(seconds: i64, nanos: u32) -> i64 {
    seconds * 1_000_000 + i64::from(nanos / 1000)
}

/// The same number in another type, unless that would round or overflow it.
fn rescaled(units: i128, scale: u8, to: DecimalType) -> Option<i128> {
    let units = if scale == to.scale {
        units
    } else {
        units.checked_mul(10i128.checked_pow(to.scale.checked_sub(scale)?.into())?)?
    };
    (units.unsigned_abs() < 10u128.pow(to.precision.into())).then_some(units)
}

impl Column {
    /// It reserves nothing, since a thousand tables may each have a file with one row.
    pub fn new(field_type: FieldType) -> Self {
        use FieldType as Type;
        let values = match field_type {
            Type::Boolean => Values::Boolean(BooleanBuilder::with_capacity(0)),
            Type::Int32 | Type::Date => Values::Int32(Int32Builder::with_capacity(0)),
            Type::Int64 | Type::Time | Type::Timestamp | Type::TimestampTz => {
                Values::Int64(Int64Builder::with_capacity(0))
            }
            Type::Float32 => Values::Float32(Float32Builder::with_capacity(0)),
            Type::Float64 => Values::Float64(Float64Builder::with_capacity(0)),
            Type::Decimal(_) => Values::Decimal(Decimal128Builder::with_capacity(0)),
            Type::Text | Type::Bytes => Values::Bytes(BinaryBuilder::with_capacity(0, 0)),
            Type::Uuid => Values::Uuid(FixedSizeBinaryBuilder::with_capacity(0, 16)),
        };
        Column { field_type, values }
    }

    /// False where the type can't hold the value.
    #[inline]
    #[must_use]
    pub fn push(&mut self, value: Value<'_>) -> bool {
        use FieldType as Type;
        match (&mut self.values, self.field_type, value) {
            (_, _, Value::Null | Value::Unavailable) => self.push_null(),
            (Values::Bytes(to), Type::Text, Value::Text(text)) => to.append_value(text),
            (_, Type::Text, Value::Bytes(_)) => return false,
            (Values::Bytes(to), Type::Text, _) => to.append_value(value.to_string()),
            (Values::Bytes(to), _, Value::Bytes(bytes)) => to.append_value(bytes),
            (Values::Uuid(to), _, Value::Uuid(bytes)) => return to.append_value(bytes).is_ok(),
            (Values::Boolean(to), _, Value::Boolean(bit)) => to.append_value(bit),
            (Values::Int32(to), Type::Int32, Value::Int(n)) => return n.try_into().map(|n| to.append_value(n)).is_ok(),
            (Values::Int32(to), Type::Date, Value::Date(days)) => to.append_value(days),
            (Values::Int64(to), Type::Int64, Value::Int(n)) => to.append_value(n),
            (Values::Int64(to), Type::Time, Value::Time(nanos)) => to.append_value((nanos / 1000) as i64),
            (Values::Int64(to), Type::Timestamp, Value::Timestamp { seconds, nanos })
            | (Values::Int64(to), Type::TimestampTz, Value::TimestampTz { seconds, nanos, .. }) => {
                to.append_value(micros(seconds, nanos))
            }
            (Values::Float32(to), _, Value::Float(x)) if f64::from(x as f32) == x => to.append_value(x as f32),
            (Values::Float64(to), _, Value::Float(x)) => to.append_value(x),
            (Values::Decimal(to), Type::Decimal(wanted), Value::Decimal { units, scale }) => {
                return rescaled(units, scale, wanted).map(|units| to.append_value(units)).is_some();
            }
            _ => return false,
        }
        true
    }

    #[inline]
    #[must_use]
    pub fn push_utf8(&mut self, text: &[u8]) -> bool {
        let Values::Bytes(to) = &mut self.values else { return false };
        to.append_value(text);
        true
    }

    fn push_null(&mut self) {
        match &mut self.values {
            Values::Boolean(to) => to.append_null(),
            Values::Int32(to) => to.append_null(),
            Values::Int64(to) => to.append_null(),
            Values::Float32(to) => to.append_null(),
            Values::Float64(to) => to.append_null(),
            Values::Decimal(to) => to.append_null(),
            Values::Bytes(to) => to.append_null(),
            Values::Uuid(to) => to.append_null(),
        }
    }

    /// In bytes, when it has this many rows.
    pub fn size(&self, rows: usize) -> usize {
        size_of::<Self>()
            + match &self.values {
                Values::Boolean(_) => rows.div_ceil(4),
                Values::Int32(_) | Values::Float32(_) => rows * 4,
                Values::Int64(_) | Values::Float64(_) => rows * 8,
                Values::Decimal(_) | Values::Uuid(_) => rows * 16,
                Values::Bytes(bytes) => rows * 4 + bytes.values_slice().len(),
            }
    }

    pub fn finish(mut self) -> ArrayRef {
        use FieldType as Type;
        match (&mut self.values, self.field_type) {
            (Values::Boolean(values), _) => Arc::new(values.finish()),
            (Values::Int32(values), Type::Date) => Arc::new(values.finish().reinterpret_cast::<Date32Type>()),
            (Values::Int32(values), _) => Arc::new(values.finish()),
            (Values::Int64(values), Type::Time) => {
                Arc::new(values.finish().reinterpret_cast::<Time64MicrosecondType>())
            }
            (Values::Int64(values), zoned @ (Type::Timestamp | Type::TimestampTz)) => {
                let zone = (zoned == Type::TimestampTz).then_some("+00:00");
                Arc::new(values.finish().reinterpret_cast::<TimestampMicrosecondType>().with_timezone_opt(zone))
            }
            (Values::Int64(values), _) => Arc::new(values.finish()),
            (Values::Float32(values), _) => Arc::new(values.finish()),
            (Values::Float64(values), _) => Arc::new(values.finish()),
            (Values::Decimal(values), Type::Decimal(DecimalType { precision, scale })) => {
                Arc::new(values.finish().with_data_type(arrow_schema::DataType::Decimal128(precision, scale as i8)))
            }
            (Values::Decimal(values), _) => Arc::new(values.finish()),
            (Values::Bytes(values), _) => Arc::new(values.finish()),
            (Values::Uuid(values), _) => Arc::new(values.finish()),
        }
    }
}
