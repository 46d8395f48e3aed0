//! Write lsnpipe plugins in Rust.
//!
//! ```ignore
//! use lsnpipe_plugin::{Result, Row};
//!
//! #[derive(serde::Deserialize)]
//! struct Config { column: String }
//!
//! fn shout(config: &Config, row: &Row) -> Result<()> {
//!     let Some(text) = row.get::<&str>(&config.column)? else { return Ok(()) };
//!     row.set(&config.column, text.to_uppercase())
//! }
//! lsnpipe_plugin::transform!(shout);
//! ```
//!
//! [`on_change!`] takes a function over a whole event, with both images of an update.
//! [`to_message!`] and [`on_event!`] make a deserializer and a sink of one. `testing` runs any of them under
//! `cargo test`.
//!
//! A plugin that works on whole batches implements one of [`Filter`],
//! [`Transform`], [`Deserializer`] or [`Sink`], and names its type in [`export!`].

mod change;
mod convert;
mod delivery;
mod emit;
#[doc(hidden)]
pub mod event;
mod failure;
mod http;
mod optional;
mod packed;
mod plain;
#[doc(hidden)]
pub mod roles;
mod rows;
#[cfg(not(target_family = "wasm"))]
pub mod testing;
mod value;

#[doc(hidden)]
pub mod bindings;

#[cfg(target_family = "wasm")]
use bindings::lsnpipe::plugin as wit;
pub use change::{Change, Op};
#[doc(hidden)]
pub use change::{configure_changes, visit_changes};
pub use convert::{FromValue, ToValue};
pub use delivery::{Framing, Part};
pub use emit::{Cells, OtherTable};
pub use event::Event;
pub use optional::{Idle, Inspect, Inspection, Pace, Sweep, TablePlan};
pub use roles::{Deserializer, Filter, Resume, Sink, Transform, Verdict};
pub use rows::{Row, Rows};
#[cfg(not(target_family = "wasm"))]
use testing::imports as wit;
pub use value::Value;
use wit::events::{self, Packed};
pub use wit::events::{
    Batch, Column, DataType, DecimalType, Failure, FailureKind, Instant, Kind, Notice, Origin, Property, Table,
    TableName,
};
pub use wit::host::{Level, count, log};
pub use wit::messages::{Delivery, Header, Message, Place, Writer};
pub use wit::{catalog, console, http_client, kafka, objects, parquet, sql, state};

pub type Result<T, E = Failure> = std::result::Result<T, E>;
