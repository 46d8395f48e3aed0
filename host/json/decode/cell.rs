//! One JSON value as a cell. It is exact, or refused.

use std::borrow::Cow;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};
use serde::Deserialize;

use crate::event::{DataType, Packed, Value};
use crate::json::headers::Encoding;

/// More than PostgreSQL's numeric has, on either side of the point.
const MOST_DIGITS: usize = 150_000;

pub fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str::<String>(json).ok().map(Cow::Owned) } else { Some(inner.into()) }
}

pub fn bytes(json: &str, encoding: Encoding) -> Option<Vec<u8>> {
    let text = string(json)?;
    match encoding {
        Encoding::Hex => hex::decode(&*text).ok(),
        Encoding::Base64Url => BASE64_URL_SAFE.decode(&*text).ok(),
        _ => BASE64_STANDARD.decode(&*text).ok(),
    }
}

/// `json` is not null. None where it is no value of this type.
pub fn push(packed: &mut Packed, data_type: DataType, encoding: Encoding, json: &str) -> Option<()> {
    let mut put = |value: Value| packed.push(data_type, value).then_some(());
    let moment = |nanos_each: i128| {
        let nanos = json.parse::<i128>().ok()?.checked_mul(nanos_each)?;
        Some(match data_type {
            DataType::Time(_) => Value::Time(nanos.try_into().ok()?),
            _ => Value::Timestamp {
                seconds: nanos.div_euclid(1_000_000_000).try_into().ok()?,
                nanos: nanos.rem_euclid(1_000_000_000) as u32,
            },
        })
    };
    match (encoding, data_type) {
        (Encoding::Plain, DataType::Boolean) => put(Value::Boolean(json.parse().ok()?)),
        (Encoding::Plain, DataType::Int64) => put(Value::Int(json.parse().ok()?)),
        (Encoding::Plain, DataType::Float64) => put(Value::Float(json.parse().ok()?)),
        (Encoding::Plain, _) => put(Value::parse(data_type, &string(json)?)?),
        (Encoding::Real, _) => put(Value::Float(json.parse::<f32>().ok()?.into())),
        (Encoding::Base64 | Encoding::Base64Url | Encoding::Hex, _) => put(Value::Bytes(&bytes(json, encoding)?)),
        (Encoding::Units(scale), _) if json.starts_with('"') => {
            put(Value::Text(&from_units(&bytes(json, encoding)?, scale)?))
        }
        (Encoding::Units(_), _) => put(Value::Text(&from_number(json)?)),
        (Encoding::ScaleAndUnits, _) => {
            #[derive(Deserialize)]
            struct Scaled {
                scale: i32,
                value: String,
            }
            let Scaled { scale, value } = serde_json::from_str(json).ok()?;
            put(Value::Text(&from_units(&BASE64_STANDARD.decode(value).ok()?, scale)?))
        }
        (Encoding::Days, _) => put(Value::Date(json.parse().ok()?)),
        (Encoding::Millis, _) => put(moment(1_000_000)?),
        (Encoding::Micros, _) => put(moment(1000)?),
        (Encoding::Nanos, _) => put(moment(1)?),
        (Encoding::Json, _) => put(Value::Text(json)),
    }
}

/// From big-endian two's complement of any length.
fn from_units(bytes: &[u8], scale: i32) -> Option<String> {
    const BASE: u64 = 10u64.pow(16);
    let is_negative = bytes.first().filter(|_| bytes.len() < MOST_DIGITS / 2)? & 0x80 != 0;
    let mut limbs = vec![0];
    for (at, &byte) in bytes.iter().enumerate() {
        let mut carry = u64::from(if is_negative { !byte } else { byte });
        carry += u64::from(is_negative && at + 1 == bytes.len());
        for limb in &mut limbs {
            let sum = *limb * 256 + carry;
            (*limb, carry) = (sum % BASE, sum / BASE);
        }
        limbs.extend((carry > 0).then_some(carry));
    }
    spell(is_negative, &limbs.iter().rev().map(|limb| format!("{limb:016}")).collect::<String>(), scale.into())
}

/// Java writes a small decimal as `1E-8`.
fn from_number(json: &str) -> Option<String> {
    let (mantissa, exponent) = json.split_once(['e', 'E']).unwrap_or((json, "0"));
    let size = mantissa.trim_start_matches('-');
    let (whole, fraction) = size.split_once('.').unwrap_or((size, ""));
    let digits = Some(format!("{whole}{fraction}")).filter(|all| all.bytes().all(|byte| byte.is_ascii_digit()))?;
    spell(size != mantissa, &digits, fraction.len() as i64 - i64::from(exponent.parse::<i32>().ok()?))
}

fn spell(is_negative: bool, digits: &str, scale: i64) -> Option<String> {
    let shift = usize::try_from(scale.abs()).ok().filter(|&shift| shift < MOST_DIGITS)?;
    let (sign, zeros) = (if is_negative { "-" } else { "" }, "0".repeat(shift));
    let padded = if scale < 0 { format!("{digits}{zeros}") } else { format!("{zeros}{digits}") };
    let (whole, fraction) = padded.split_at(padded.len() - if scale < 0 { 0 } else { shift });
    let whole = Some(whole.trim_start_matches('0')).filter(|whole| !whole.is_empty()).unwrap_or("0");
    Some(if fraction.is_empty() { format!("{sign}{whole}") } else { format!("{sign}{whole}.{fraction}") })
}
