//! Reads a row's columns in order, each as the type that it must have.

use anyhow::Result;

use super::line::Line;
use crate::event::{Lsn, Value};
use crate::source::mssql::driver::Row;
use crate::source::mssql::policy::{Policy, ServerError};
use crate::source::mssql::tsql::Statement;

pub struct Columns<'a> {
    row: &'a Row,
    at: usize,
}

impl<'a> Columns<'a> {
    #[inline]
    pub fn starting_at(row: &'a Row, at: usize) -> Self {
        Columns { row, at }
    }

    /// The next column. Taking one of another type for NULL would leave the host waiting in silence.
    #[inline]
    pub fn get<T: Decode>(&mut self, name: &str) -> Result<T> {
        let value = self.row.value(self.at);
        self.at += 1;
        T::decode(value).ok_or_else(|| unexpected(name, value, T::KIND))
    }
}

#[cold]
fn unexpected(name: &str, value: Value, kind: &str) -> anyhow::Error {
    let found = if value.is_present() { "a value of another type" } else { "NULL" };
    let fix = "Please report this, with the server's version";
    ServerError::raised(Policy::Fatal, format!("SQL Server gave {found} for {name}, which should be {kind}. {fix}"))
}

pub fn each<T>(rows: &[Row], read: impl Fn(&mut Columns) -> Result<T>) -> Result<Vec<T>> {
    rows.iter().map(|row| read(&mut Columns::starting_at(row, 0))).collect()
}

pub async fn all<T>(
    connection: &mut Line,
    statement: Statement,
    read: impl Fn(&mut Columns) -> Result<T>,
) -> Result<Vec<T>> {
    each(&connection.rows(&statement).await?, read)
}

pub async fn one<T>(
    connection: &mut Line,
    statement: Statement,
    read: impl Fn(&mut Columns) -> Result<T>,
) -> Result<Option<T>> {
    Ok(all(connection, statement, read).await?.pop())
}

pub trait Decode: Sized {
    const KIND: &str;

    fn decode(value: Value) -> Option<Self>;
}

impl<T: Decode> Decode for Option<T> {
    const KIND: &str = T::KIND;

    #[inline]
    fn decode(value: Value) -> Option<Self> {
        if value.is_present() { T::decode(value).map(Some) } else { Some(None) }
    }
}

macro_rules! whole_numbers {
    ($($number:ty),*) => {$(
        impl Decode for $number {
            const KIND: &str = "a whole number";

            #[inline]
            fn decode(value: Value) -> Option<Self> {
                match value {
                    Value::Int(number) => number.try_into().ok(),
                    Value::Decimal { units, scale: 0 } => units.try_into().ok(),
                    _ => None,
                }
            }
        }
    )*};
}
whole_numbers!(u8, i32, i64, u64, usize, i128);

impl Decode for bool {
    const KIND: &str = "a bit";

    #[inline]
    fn decode(value: Value) -> Option<Self> {
        if let Value::Boolean(bit) = value { Some(bit) } else { i64::decode(value).map(|number| number != 0) }
    }
}

impl Decode for String {
    const KIND: &str = "text";

    fn decode(value: Value) -> Option<Self> {
        matches!(value, Value::Text(_) | Value::Uuid(_)).then(|| value.to_string())
    }
}

impl Decode for Lsn {
    const KIND: &str = "binary(10)";

    #[inline]
    fn decode(value: Value) -> Option<Self> {
        if let Value::Bytes(bytes) = value { bytes.try_into().ok().map(Lsn) } else { None }
    }
}

/// Milliseconds since 1970 on the server's own clock.
#[derive(Clone, Copy, Default)]
pub struct Millis(pub i64);

impl Decode for Millis {
    const KIND: &str = "a datetime";

    #[inline]
    fn decode(value: Value) -> Option<Self> {
        let Value::Timestamp { seconds, nanos } = value else { return None };
        Some(Millis(seconds * 1000 + i64::from(nanos / 1_000_000)))
    }
}

impl Columns<'_> {
    /// The next column, with NULL as the type's empty value.
    #[inline]
    pub fn or_default<T: Decode + Default>(&mut self, name: &str) -> Result<T> {
        self.get::<Option<T>>(name).map(Option::unwrap_or_default)
    }

    pub fn time(&mut self, name: &str) -> Result<Option<i64>> {
        Ok(self.get::<Option<Millis>>(name)?.map(|time| time.0))
    }

    /// Ten zero bytes are how the server says that it doesn't know.
    pub fn lsn(&mut self, name: &str) -> Result<Option<Lsn>> {
        Ok(self.get::<Option<Lsn>>(name)?.filter(|&lsn| lsn != Lsn::ZERO))
    }
}
