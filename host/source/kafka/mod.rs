//! Kafka: the partitions that a consumer group gives a worker, each read as a source of its own.
//!
//! Only `client` knows librdkafka.

#[cfg_attr(not(feature = "kafka"), path = "no_client.rs")]
mod client;
mod engine;
#[cfg_attr(not(feature = "kafka"), allow(dead_code, reason = "only a client makes these"))]
mod log;
mod options;
mod survey;
mod windows;

pub use client::{Client, Member};
pub use engine::Engine;
pub use log::{Log, Rebalance, Unreachable};
pub use options::{Options, Partition};
pub use survey::{Sampled, survey};
