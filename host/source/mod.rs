//! Where changes come from. A source turns a database or a partition into windows, and says what to store with each.

pub mod kafka;
mod link;
mod mssql;

pub use link::{Drift, Link, Request, Resnapshot, Resync, SPILL_PREFIX, Source, Window};
pub use mssql::*;
