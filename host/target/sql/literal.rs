//! Values as SQL text that means the same whatever the session's quoting rules.

use std::fmt::Write;

use super::Dialect;
use crate::event::Value;

/// The text that stands for a value in a text column.
pub fn plain(value: Value) -> String {
    let mut text = String::with_capacity(40);
    write_plain(&mut text, value);
    text
}

fn write_plain(out: &mut String, value: Value) {
    let start = out.len();
    let _ = write!(out, "{value}");
    if matches!(value, Value::Timestamp { .. } | Value::TimestampTz { .. })
        && let Some(at) = out[start..].find('T')
    {
        out.replace_range(start + at..=start + at, " ");
    }
}

/// PostgreSQL gets every value in quotes, which takes on the type of its column.
pub fn write(out: &mut String, dialect: Dialect, value: Value) -> Result<(), &'static str> {
    let quote = if dialect == Dialect::Postgres { "'" } else { "" };
    let _ = match (value, dialect) {
        (Value::Unavailable, _) => return Err("its value was not logged"),
        (Value::Null, _) => out.write_str("NULL"),
        (Value::Boolean(bit), _) => write!(out, "{quote}{}{quote}", u8::from(bit)),
        (Value::Int(number), _) => write!(out, "{quote}{number}{quote}"),
        (Value::Float(number), _) if number.is_finite() => write!(out, "{quote}{number:e}{quote}"),
        (Value::Float(_), _) => return Err("it is not a finite number"),
        (Value::Decimal { .. }, Dialect::MySql) => write!(out, "{value}"),
        (Value::Bytes(bytes), Dialect::Postgres) => write!(out, "E'\\\\x{}'", hex::encode(bytes)),
        (Value::Bytes(bytes), _) => write!(out, "X'{}'", hex::encode(bytes)),
        (Value::Text(text), _) if !text.contains(['\\', '\'', '\0']) => write!(out, "'{text}'"),
        (Value::Text(text), Dialect::Postgres) if text.contains('\0') => {
            return Err("PostgreSQL text can't hold a NUL character");
        }
        (Value::Text(text), Dialect::Postgres) => write!(out, "E'{}'", text.replace('\\', "\\\\").replace('\'', "''")),
        (Value::Text(text), Dialect::MySql) => write!(out, "_utf8mb4 X'{}'", hex::encode(text)),
        (Value::Text(text), Dialect::Sqlite) => write!(out, "CAST(X'{}' AS TEXT)", hex::encode(text)),
        _ => write!(out, "'{}'", plain(value)),
    };
    Ok(())
}

/// A cell in the text format of PostgreSQL's COPY.
#[cfg(feature = "postgres")]
pub fn write_copied(out: &mut String, value: Value) -> Result<(), &'static str> {
    match value {
        Value::Unavailable => return Err("its value was not logged"),
        Value::Null => out.push_str("\\N"),
        Value::Boolean(bit) => out.push(if bit { '1' } else { '0' }),
        Value::Int(number) => out.push_str(itoa::Buffer::new().format(number)),
        Value::Float(number) => _ = write!(out, "{number:e}"),
        Value::Bytes(bytes) => out.extend(["\\\\x", &hex::encode(bytes)]),
        Value::Text(text) if !text.bytes().any(|byte| byte < b' ' || byte == b'\\') => out.push_str(text),
        Value::Text(text) if text.contains('\0') => return Err("PostgreSQL text can't hold a NUL character"),
        Value::Text(text) => text.chars().for_each(|letter| match letter {
            '\\' => out.push_str("\\\\"),
            '\t' => out.push_str("\\t"),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            _ => out.push(letter),
        }),
        _ => write_plain(out, value),
    }
    Ok(())
}
