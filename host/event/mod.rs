//! Tables, batches, values and positions. No I/O.

mod batch;
mod entry;
mod lsn;
mod message;
#[allow(dead_code, reason = "the SDK, which shares this file, uses the rest")]
#[path = "../../plugins/sdk/rust/packed.rs"]
mod packed;
#[cfg(test)]
mod properties;
mod repair;
mod table;
mod validate;
#[path = "../../plugins/sdk/rust/value.rs"]
mod value;

pub use batch::{Audience, Batch, Edge, Kind, Notice, Origin, Packed};
pub use entry::{Entry, Place};
pub use lsn::Lsn;
pub use message::{Converted, Extras, Format, Message, Messages, Style, Unconvertible};
#[cfg(feature = "lake")]
pub(crate) use packed::PRESENT;
pub use repair::{Traced, repair};
pub use table::{Column, DataType, DecimalType, SourceTable, Table, TableName, split_outside_brackets, suggestion};
pub use value::Value;
pub(crate) use value::uuid_text;
