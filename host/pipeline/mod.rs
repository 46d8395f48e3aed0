//! Runs the source, the plugins, the outbox and the sinks together, under a supervisor.
//!
//! The source is a task. One thread, the writer, runs the filters and transforms and is the only one to
//! write the state file. Each sink has a thread. `host` starts and stops them, and `change` replaces
//! their plugins with candidates that were prepared away from all of them.

mod candidate;
mod chain;
mod change;
mod command;
mod embedded;
#[cfg(test)]
mod fixtures;
mod host;
mod inbox;
mod intake;
mod journal;
mod key_guard;
mod key_owners;
mod lease;
mod ledger;
mod outbox;
mod plan;
mod pools;
mod positions;
mod probation;
mod problem;
mod reader;
mod receipt;
mod receipt_text;
mod recovery;
mod report;
mod samples;
mod sink;
mod spec;
mod stage;
mod standby;
mod supervisor;
mod tenancy;
mod unit;
mod units;
mod verify;
mod versions;
mod worker;
mod writer;

use std::collections::BTreeMap;

use crate::source::{self, Pause};
use crate::store::Store;
pub use candidate::{AutoRollback, Instruction};
pub use chain::Chain;
pub use change::{Swapped, Tables, change_stopped, preview};
pub use command::{Command, Resync, StateEntry};
pub use embedded::Embedded;
pub use host::{Host, RunOptions};
pub use ledger::{CopyReport, CopyState, Ledger, StepKind};
pub use plan::Plan;
pub use pools::Pools;
pub use problem::{Part, PartKind};
pub use recovery::{Recovered, Recovery};
pub use report::{Health, Report, SinkReport};
pub use sink::render;
pub use spec::{Invalid, OnError, OnFailure, OnStale, Pipeline, PluginSpec, SinkSpec, StageSpec, Start};
pub use stage::Mode;
pub use standby::{Obstacle, Standby, Takeover};
pub use supervisor::State;
pub use unit::key_of;
pub use units::{Running, StoredUnit, database_units, stored_units};
pub use verify::{Comparison, Repair, Verdict, Verification};
pub use worker::check_worker;

fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}

pub fn source_state(store: &Store) -> anyhow::Result<source::State> {
    Ok(source::State { stream: store.fact("stream")?, tables: store.tables()?.into_iter().collect() })
}

fn paused_tables(source: &source::State) -> BTreeMap<String, Pause> {
    source.tables.values().filter_map(|table| Some((table.name.to_string(), table.paused().cloned()?))).collect()
}

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // object_store links a second TLS provider, and rustls would not pick. The choice of a program that embeds this stands.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    tokio::runtime::Builder::new_multi_thread().enable_all().build()
}
