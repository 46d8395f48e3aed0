//! A value in Kafka Connect's terms, and its spellings as text.

use std::io::Write;

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE};

use super::BinaryMode;
use crate::event::{Lsn, Value};

#[derive(Clone)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    Integer(i128),
    Float(f64),
    Real(f32),
    Text(&'a str),
    /// Text: the value's own, which needs no escapes, and a suffix.
    Spelt(Value<'a>, &'static str),
    /// Text that stands for bytes.
    Encoded(&'a [u8], BinaryMode),
    Lsn(Lsn),
    Bytes(&'a [u8]),
    Decimal {
        units: i128,
        scale: u8,
    },
    Struct(Vec<(&'a str, Datum<'a>)>),
}

#[derive(Clone, Copy, Default)]
pub struct Spelling {
    /// With the escapes of the library that Connect uses.
    pub as_jackson: bool,
    /// Decimals as numbers.
    pub numeric: bool,
}

impl Spelling {
    /// Jackson escapes what is outside the Basic Multilingual Plane, and writes hex in upper case.
    pub fn respell(self, json: String) -> String {
        if !self.as_jackson || json.bytes().all(|byte| byte != b'\\' && byte < 0xf0) {
            return json;
        }
        let (mut chars, mut out) = (json.chars(), String::new());
        while let Some(c) = chars.next() {
            if c.len_utf16() == 2 {
                out.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04X}")));
                continue;
            }
            let escape = if c == '\\' { chars.next() } else { None };
            out.extend([c].into_iter().chain(escape));
            out.extend(
                chars.by_ref().take(if escape == Some('u') { 4 } else { 0 }).map(|digit| digit.to_ascii_uppercase()),
            );
        }
        out
    }

    fn text(self, out: &mut Vec<u8>, value: &str) {
        match self.as_jackson && value.bytes().any(|byte| !(0x20..0xf0).contains(&byte)) {
            true => out.extend(self.respell(serde_json::Value::from(value).to_string()).bytes()),
            false => text(out, value.as_bytes()),
        }
    }
}

impl Datum<'_> {
    #[inline]
    pub fn write(&self, out: &mut Vec<u8>, spelling: Spelling) {
        match self {
            Datum::Text(value) => spelling.text(out, value),
            Datum::Struct(fields) => write_object(out, fields, spelling),
            Datum::Decimal { units, .. } if !spelling.numeric => {
                quoted(out, |out| base64(out, &BASE64_STANDARD, shortest(&units.to_be_bytes())))
            }
            Datum::Spelt(..) | Datum::Encoded(..) | Datum::Lsn(_) | Datum::Bytes(_) => {
                quoted(out, |out| self.write_as_java(out))
            }
            _ => self.write_as_java(out),
        }
    }

    /// As Java's `toString` would, but that bytes are base64.
    pub fn write_as_java(&self, out: &mut Vec<u8>) {
        match *self {
            Datum::Null => out.extend_from_slice(b"null"),
            Datum::Boolean(bit) => out.extend_from_slice(if bit { b"true" } else { b"false" }),
            Datum::Integer(number) => match i64::try_from(number) {
                Ok(small) => integer(out, small),
                Err(_) => integer(out, number),
            },
            Datum::Float(number) => float(out, number, number),
            Datum::Real(number) => float(out, number, number.into()),
            Datum::Text(text) => out.extend_from_slice(text.as_bytes()),
            Datum::Spelt(value, suffix) => _ = write!(out, "{value}{suffix}"),
            Datum::Encoded(bytes, BinaryMode::Hex) => out.extend_from_slice(hex::encode(bytes).as_bytes()),
            Datum::Encoded(bytes, BinaryMode::Base64UrlSafe) => base64(out, &BASE64_URL_SAFE, bytes),
            Datum::Encoded(bytes, _) | Datum::Bytes(bytes) => base64(out, &BASE64_STANDARD, bytes),
            Datum::Lsn(lsn) => out.extend_from_slice(&lsn.text()),
            Datum::Decimal { units, scale } => _ = write!(out, "{}", Value::Decimal { units, scale }),
            Datum::Struct(ref fields) => {
                out.extend_from_slice(b"Struct{");
                for (at, (name, datum)) in fields.iter().filter(|field| !matches!(field.1, Datum::Null)).enumerate() {
                    let _ = write!(out, "{}{name}=", if at > 0 { "," } else { "" });
                    datum.write_as_java(out);
                }
                out.push(b'}');
            }
        }
    }
}

fn write_object(out: &mut Vec<u8>, fields: &[(&str, Datum)], spelling: Spelling) {
    out.push(b'{');
    for (at, (name, datum)) in fields.iter().enumerate() {
        out.extend((at > 0).then_some(b','));
        spelling.text(out, name);
        out.push(b':');
        datum.write(out, spelling);
    }
    out.push(b'}');
}

/// Java writes the shortest two's complement form.
pub fn shortest(bytes: &[u8; 16]) -> &[u8] {
    let units = i128::from_be_bytes(*bytes);
    &bytes[(if units < 0 { units.leading_ones() } else { units.leading_zeros() } as usize - 1) / 8..]
}

#[inline]
pub fn integer(out: &mut Vec<u8>, number: impl itoa::Integer) {
    out.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
}

fn quoted(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    out.push(b'"');
    write(out);
    out.push(b'"');
}

fn base64(out: &mut Vec<u8>, engine: &impl Engine, bytes: &[u8]) {
    let start = out.len();
    out.resize(start + bytes.len().div_ceil(3) * 4, 0);
    engine.encode_slice(bytes, &mut out[start..]).expect("the buffer was sized for it");
}

/// Java's notation: plain from 0.001 to 9999999, and otherwise like `1.0E7`.
fn float<F: ryu::Float + std::fmt::UpperExp>(out: &mut Vec<u8>, number: F, size: f64) {
    if size == 0.0 || (0.001..1e7).contains(&size.abs()) {
        return out.extend_from_slice(ryu::Buffer::new().format_finite(number).as_bytes());
    }
    let text = format!("{number:E}");
    out.extend_from_slice(if text.contains('.') { text } else { text.replace('E', ".0E") }.as_bytes());
}

#[inline]
pub fn needs_escapes(utf8: &[u8]) -> bool {
    utf8.iter().fold(false, |any, &byte| any | (byte < 0x20) | (byte == b'"') | (byte == b'\\'))
}

#[inline]
pub fn text(out: &mut Vec<u8>, utf8: &[u8]) {
    if needs_escapes(utf8) {
        return serde_json::to_writer(out, &String::from_utf8_lossy(utf8)).expect("a Vec takes any write");
    }
    out.reserve(utf8.len() + 2);
    out.push(b'"');
    out.extend_from_slice(utf8);
    out.push(b'"');
}
