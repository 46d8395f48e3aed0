//! One value as Debezium writes it, except that none is ever wrong or dropped.

use super::datum::Datum;
use super::{BinaryMode, DecimalMode, Json, TimeMode};
use crate::event::{Column, DataType, Value};

/// What a temporal value is written as.
#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Millis,
    Micros,
    Nanos,
    Text,
}

impl Json {
    pub(super) fn unit(&self, data_type: DataType) -> Unit {
        match (self.times, data_type) {
            (TimeMode::IsoString, _) => Unit::Text,
            (TimeMode::Connect, _) => Unit::Millis,
            (TimeMode::Microseconds, _) | (TimeMode::AdaptiveTimeMicroseconds, DataType::Time(_)) => Unit::Micros,
            (TimeMode::Nanoseconds, _) => Unit::Nanos,
            (_, DataType::Time(..=3) | DataType::Timestamp(..=3)) => Unit::Millis,
            (_, DataType::Time(..=6) | DataType::Timestamp(..=6)) => Unit::Micros,
            _ => Unit::Nanos,
        }
    }

    #[inline]
    pub(super) fn datum<'a>(&'a self, column: &Column, value: Value<'a>) -> Datum<'a> {
        let data_type = column.data_type;
        match value {
            Value::Int(number) => Datum::Integer(number.into()),
            Value::Text(text) => Datum::Text(text),
            Value::Unavailable if data_type == DataType::Text => Datum::Text(&self.placeholder),
            Value::Unavailable if data_type == DataType::Bytes => self.bytes(self.placeholder.as_bytes()),
            Value::Null | Value::Unavailable => Datum::Null,
            Value::Boolean(bit) => Datum::Boolean(bit),
            Value::Float(number) if column.source_type.as_deref() == Some("real") => Datum::Real(number as f32),
            Value::Float(number) => Datum::Float(number),
            Value::Bytes(bytes) => self.bytes(bytes),
            Value::Decimal { units, scale } => match self.decimals {
                DecimalMode::Precise => Datum::Decimal { units, scale },
                DecimalMode::String => Datum::Spelt(value, ""),
                DecimalMode::Double => Datum::Float(value.to_string().parse().unwrap_or_default()),
            },
            Value::Date(days) if self.times != TimeMode::IsoString => Datum::Integer(days.into()),
            Value::Date(_) => Datum::Spelt(value, "Z"),
            Value::Time(nanos) => {
                self.moment(value, data_type, (nanos / 1_000_000_000) as i64, (nanos % 1_000_000_000) as u32)
            }
            Value::Timestamp { seconds, nanos } => self.moment(value, data_type, seconds, nanos),
            Value::Uuid(_) | Value::TimestampTz { .. } => Datum::Spelt(value, ""),
        }
    }

    fn moment<'a>(&self, value: Value<'a>, data_type: DataType, seconds: i64, nanos: u32) -> Datum<'a> {
        match self.unit(data_type) {
            Unit::Millis => Datum::Integer((seconds * 1000 + i64::from(nanos / 1_000_000)).into()),
            Unit::Micros => Datum::Integer((seconds * 1_000_000 + i64::from(nanos / 1000)).into()),
            // Outside 1677 to 2262 this passes 64 bits. Debezium writes null there.
            Unit::Nanos => Datum::Integer(i128::from(seconds) * 1_000_000_000 + i128::from(nanos)),
            Unit::Text => Datum::Spelt(value, "Z"),
        }
    }

    fn bytes<'a>(&self, bytes: &'a [u8]) -> Datum<'a> {
        if self.binary == BinaryMode::Bytes { Datum::Bytes(bytes) } else { Datum::Encoded(bytes, self.binary) }
    }
}
