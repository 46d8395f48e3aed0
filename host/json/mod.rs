//! The default deserializer, which writes Debezium's envelope, and reading that back.

pub mod connect;
mod datum;
pub mod decode;
mod envelope;
mod headers;
mod object;
mod read;
mod value;

pub use read::read_events;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum DecimalMode {
    #[default]
    Precise,
    String,
    Double,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum TimeMode {
    #[default]
    Adaptive,
    AdaptiveTimeMicroseconds,
    Connect,
    IsoString,
    Microseconds,
    Nanoseconds,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum BinaryMode {
    #[default]
    Bytes,
    Base64,
    Base64UrlSafe,
    Hex,
}

#[derive(Clone, PartialEq)]
pub struct Json {
    /// Debezium's `topic.prefix`.
    pub prefix: String,
    pub decimals: DecimalMode,
    pub times: TimeMode,
    pub binary: BinaryMode,
    pub key_schemas: bool,
    pub value_schemas: bool,
    pub tombstones: bool,
    pub truncates: bool,
    /// What stands for a value that the server didn't log.
    pub placeholder: String,
    /// Whether Kafka messages say what a worker needs to read them back.
    pub type_headers: bool,
    pub connect: connect::Connect,
}

impl Default for Json {
    fn default() -> Self {
        Json {
            prefix: "lsnpipe".into(),
            decimals: DecimalMode::default(),
            times: TimeMode::default(),
            binary: BinaryMode::default(),
            key_schemas: false,
            value_schemas: false,
            tombstones: true,
            truncates: true,
            placeholder: "__debezium_unavailable_value".into(),
            type_headers: false,
            connect: connect::Connect::default(),
        }
    }
}

impl Json {
    /// The modes that a person can read.
    pub fn readable() -> Self {
        Json { decimals: DecimalMode::String, times: TimeMode::IsoString, ..Json::default() }
    }
}
