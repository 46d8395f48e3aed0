//! A place in SQL Server's log.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A log sequence number. Its bytes compare in log order.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Lsn(#[serde(with = "serde_bytes")] pub [u8; 10]);

impl Lsn {
    pub const ZERO: Lsn = Lsn([0; 10]);

    pub fn number(self) -> u128 {
        let mut bytes = [0; 16];
        bytes[6..].copy_from_slice(&self.0);
        u128::from_be_bytes(bytes)
    }

    /// A worker's positions are Kafka's offsets, which are never negative.
    pub fn of_offset(offset: i64) -> Lsn {
        let bytes = i128::from(offset.max(0)).to_be_bytes();
        Lsn(std::array::from_fn(|at| bytes[at + 6]))
    }

    pub fn offset(self) -> i64 {
        self.number().try_into().unwrap_or(i64::MAX)
    }

    fn map(self, change: fn(u128) -> u128) -> Lsn {
        let bytes = change(self.number()).min((1 << 80) - 1).to_be_bytes();
        Lsn(std::array::from_fn(|at| bytes[at + 6]))
    }

    pub fn next(self) -> Lsn {
        self.map(|number| number + 1)
    }

    pub fn previous(self) -> Lsn {
        self.map(|number| number.saturating_sub(1))
    }

    /// As Debezium writes it: `0000002a:00000110:0004`.
    pub fn text(self) -> [u8; 22] {
        let mut text = [b':'; 22];
        for (at, byte) in self.0.into_iter().enumerate() {
            let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
            text[at * 2 + at / 4..][..2].copy_from_slice(&[digit(byte >> 4), digit(byte & 15)]);
        }
        text
    }
}

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.text()))
    }
}

impl fmt::Debug for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Lsn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut bytes = [0; 10];
        hex::decode_to_slice(text.trim_start_matches("0x").replace(':', ""), &mut bytes)
            .map_err(|_| "an LSN is 20 hex digits, such as 0000002a:00000110:0004".to_owned())?;
        Ok(Lsn(bytes))
    }
}
