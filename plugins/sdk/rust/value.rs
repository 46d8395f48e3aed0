//! One cell and its text form. The host compiles this file too, so the two sides can't disagree.

use std::fmt;

use jiff::SignedDuration;
use jiff::civil::Date;

use super::DataType;

const DAY: i64 = 86_400;
const SECOND: u64 = 1_000_000_000;
const EPOCH: Date = Date::constant(1970, 1, 1);

/// One cell. Text and bytes are borrowed from the column that holds them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value<'a> {
    Null,
    /// The server did not log this value. It is not NULL.
    Unavailable,
    Boolean(bool),
    Int(i64),
    Float(f64),
    /// `units` divided by ten to the power of `scale`.
    Decimal {
        units: i128,
        scale: u8,
    },
    Text(&'a str),
    Bytes(&'a [u8]),
    Uuid([u8; 16]),
    /// Days since 1970.
    Date(i32),
    /// Nanoseconds since midnight.
    Time(u64),
    Timestamp {
        seconds: i64,
        nanos: u32,
    },
    /// `seconds` is in UTC.
    TimestampTz {
        seconds: i64,
        nanos: u32,
        offset_minutes: i16,
    },
}

impl<'a> Value<'a> {
    /// Reads the form that `Display` writes. A space may stand for the `T` of a timestamp, and a
    /// bare date is its midnight. Bytes have no text form.
    pub fn parse(data_type: DataType, text: &'a str) -> Option<Self> {
        Some(match data_type {
            DataType::Text => Value::Text(text),
            DataType::Bytes => return None,
            DataType::Boolean => match text {
                "true" | "1" => Value::Boolean(true),
                "false" | "0" => Value::Boolean(false),
                _ => return None,
            },
            DataType::Int64 => Value::Int(text.parse().ok()?),
            DataType::Float64 => Value::Float(text.parse().ok()?),
            DataType::Decimal(_) => {
                let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
                if !fraction.bytes().all(|b| b.is_ascii_digit()) || fraction.len() > 38 {
                    return None;
                }
                Value::Decimal { units: format!("{whole}{fraction}").parse().ok()?, scale: fraction.len() as u8 }
            }
            DataType::Uuid => {
                let digits = text.replace('-', "");
                let hex = digits.len() == 32 && digits.bytes().all(|b| b.is_ascii_hexdigit());
                Value::Uuid(u128::from_str_radix(&digits, 16).ok().filter(|_| hex)?.to_be_bytes())
            }
            DataType::Date => Value::Date(parse_date(text.trim_end_matches('Z'))?),
            DataType::Time(_) => Value::Time(parse_time(text.trim_end_matches('Z'))?),
            DataType::Timestamp(_) => {
                let (seconds, nanos) = parse_timestamp(text.trim_end_matches('Z'))?;
                Value::Timestamp { seconds, nanos }
            }
            DataType::TimestampTz(_) => {
                let (local, offset_minutes) = match text.rfind(['+', '-']).filter(|&at| at > 10) {
                    Some(at) => (text[..at].trim_end(), parse_offset(&text[at..])?),
                    None => (text.trim_end_matches('Z'), 0),
                };
                let (seconds, nanos) = parse_timestamp(local)?;
                Value::TimestampTz { seconds: seconds - i64::from(offset_minutes) * 60, nanos, offset_minutes }
            }
        })
    }

    /// False for NULL and for an unavailable value.
    pub fn is_present(&self) -> bool {
        !matches!(self, Value::Null | Value::Unavailable)
    }
}

fn parse_date(text: &str) -> Option<i32> {
    let mut parts = text.split('-');
    let (year, month, day) = (parts.next()?, parts.next()?, parts.next()?);
    if parts.next().is_some() || year.len() != 4 {
        return None;
    }
    let date = Date::new(year.parse().ok()?, month.parse().ok()?, day.parse().ok()?).ok()?;
    Some((date.duration_since(EPOCH).as_secs() / DAY) as i32)
}

fn parse_time(text: &str) -> Option<u64> {
    let (clock, fraction) = text.split_once('.').unwrap_or((text, ""));
    let mut parts = clock.split(':').map(str::parse::<u64>);
    let (hour, minute) = (parts.next()?.ok()?, parts.next()?.ok()?);
    let second = parts.next().unwrap_or(Ok(0)).ok()?;
    if parts.next().is_some() || hour > 23 || minute > 59 || second > 59 || fraction.len() > 9 {
        return None;
    }
    Some(((hour * 60 + minute) * 60 + second) * SECOND + format!("{fraction:0<9}").parse::<u64>().ok()?)
}

fn parse_timestamp(text: &str) -> Option<(i64, u32)> {
    let (date, clock) = text.split_once(['T', ' ']).unwrap_or((text, "00:00"));
    let nanos = parse_time(clock)?;
    Some((i64::from(parse_date(date)?) * DAY + (nanos / SECOND) as i64, (nanos % SECOND) as u32))
}

fn parse_offset(text: &str) -> Option<i16> {
    let (hours, minutes) = text[1..].split_once(':').unwrap_or((&text[1..], "0"));
    let minutes = i16::from(hours.parse::<u8>().ok()?) * 60 + i16::from(minutes.parse::<u8>().ok()?);
    Some(if text.starts_with('-') { -minutes } else { minutes })
}

#[inline]
pub(crate) fn uuid_text(bytes: [u8; 16]) -> [u8; 36] {
    const HEX: &[u8; 16] = b"0123456789ABCDEF";
    let mut text = [b'-'; 36];
    for (at, byte) in [0, 2, 4, 6, 9, 11, 14, 16, 19, 21, 24, 26, 28, 30, 32, 34].into_iter().zip(bytes) {
        (text[at], text[at + 1]) = (HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]);
    }
    text
}

/// Builds short text without the cost of `write!`, which would dominate JSON output.
struct Ascii {
    bytes: [u8; 48],
    len: usize,
}

impl Ascii {
    fn push(&mut self, byte: u8) -> &mut Self {
        self.bytes[self.len] = byte;
        self.len += 1;
        self
    }

    fn digits(&mut self, mut number: u64, width: usize) -> &mut Self {
        for slot in self.bytes[self.len..self.len + width].iter_mut().rev() {
            *slot = b'0' + (number % 10) as u8;
            number /= 10;
        }
        self.len += width;
        self
    }

    fn date(&mut self, days: i64) -> &mut Self {
        let Ok(date) = EPOCH.checked_add(SignedDuration::from_secs(days.saturating_mul(DAY))) else {
            return self.push(b'?');
        };
        self.digits(date.year() as u64, 4)
            .push(b'-')
            .digits(date.month() as u64, 2)
            .push(b'-')
            .digits(date.day() as u64, 2)
    }

    fn time(&mut self, seconds: u64, nanos: u64) -> &mut Self {
        self.digits(seconds / 3600, 2).push(b':').digits(seconds / 60 % 60, 2).push(b':').digits(seconds % 60, 2);
        if !nanos.is_multiple_of(SECOND) {
            self.push(b'.').digits(nanos, 9);
            while self.bytes[self.len - 1] == b'0' {
                self.len -= 1;
            }
        }
        self
    }

    fn timestamp(&mut self, seconds: i64, nanos: u32) -> &mut Self {
        self.date(seconds.div_euclid(DAY)).push(b'T').time(seconds.rem_euclid(DAY) as u64, nanos.into())
    }
}

/// ISO 8601 for temporal values, every digit of a decimal's scale, and hex for bytes.
impl fmt::Display for Value<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = Ascii { bytes: [0; 48], len: 0 };
        match *self {
            Value::Null => return f.write_str("NULL"),
            Value::Unavailable => return f.write_str("(unavailable)"),
            Value::Boolean(value) => return value.fmt(f),
            Value::Int(value) => return value.fmt(f),
            Value::Float(value) => return write!(f, "{value:?}"),
            Value::Text(text) => return f.write_str(text),
            Value::Bytes(bytes) => return bytes.iter().try_for_each(|byte| write!(f, "{byte:02x}")),
            Value::Decimal { units, scale: 0 } => return units.fmt(f),
            Value::Decimal { units, scale: scale @ ..=19 } if units.unsigned_abs() <= u64::MAX.into() => {
                let (size, one, scale) = (units.unsigned_abs() as u64, 10u64.pow(scale.into()), usize::from(scale));
                if units < 0 {
                    out.push(b'-');
                }
                let whole = (size / one).checked_ilog10().unwrap_or(0) as usize + 1;
                out.digits(size / one, whole).push(b'.').digits(size % one, scale);
            }
            Value::Decimal { units, scale } => {
                let one = 10u128.checked_pow(scale.into()).unwrap_or(u128::MAX);
                let (sign, size) = (if units < 0 { "-" } else { "" }, units.unsigned_abs());
                return write!(f, "{sign}{}.{:02$}", size / one, size % one, usize::from(scale));
            }
            Value::Uuid(bytes) => return f.write_str(std::str::from_utf8(&uuid_text(bytes)).map_err(|_| fmt::Error)?),
            Value::Date(days) => _ = out.date(days.into()),
            Value::Time(nanos) => _ = out.time(nanos / SECOND, nanos % SECOND),
            Value::Timestamp { seconds, nanos } => _ = out.timestamp(seconds, nanos),
            Value::TimestampTz { seconds, nanos, offset_minutes: 0 } => _ = out.timestamp(seconds, nanos).push(b'Z'),
            Value::TimestampTz { seconds, nanos, offset_minutes } => {
                let minutes = u64::from(offset_minutes.unsigned_abs());
                out.timestamp(seconds.saturating_add(i64::from(offset_minutes) * 60), nanos)
                    .push(if offset_minutes < 0 { b'-' } else { b'+' })
                    .digits(minutes / 60, 2)
                    .push(b':')
                    .digits(minutes % 60, 2);
            }
        }
        f.write_str(std::str::from_utf8(&out.bytes[..out.len]).map_err(|_| fmt::Error)?)
    }
}

impl fmt::Display for DataType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            DataType::Boolean => f.write_str("boolean"),
            DataType::Int64 => f.write_str("int64"),
            DataType::Float64 => f.write_str("float64"),
            DataType::Decimal(decimal) => write!(f, "decimal({},{})", decimal.precision, decimal.scale),
            DataType::Text => f.write_str("text"),
            DataType::Bytes => f.write_str("bytes"),
            DataType::Uuid => f.write_str("uuid"),
            DataType::Date => f.write_str("date"),
            DataType::Time(digits) => write!(f, "time({digits})"),
            DataType::Timestamp(digits) => write!(f, "timestamp({digits})"),
            DataType::TimestampTz(digits) => write!(f, "timestamp-tz({digits})"),
        }
    }
}
