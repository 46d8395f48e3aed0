//! Connections that the host lends to sinks. They hold the credentials, and know nothing of WebAssembly.

pub mod console;
mod failure;
pub mod http;
#[cfg_attr(not(feature = "kafka"), path = "no_kafka.rs")]
pub mod kafka;
pub mod lake;
mod record;
pub mod registry;
pub mod sql;

pub(crate) use console::before_main;
pub use failure::{Failure, FailureKind};
pub use record::{Record, TopicSettings};
