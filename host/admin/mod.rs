//! The HTTP endpoint of a running host, its status page, and the client that commands reach it with.

mod access;
mod assets;
mod client;
pub mod letters;
mod listen;
mod metrics;
mod overview;
mod readings;
mod server;
mod standby;

pub use client::Client;
use serde::{Deserialize, Serialize};
pub use server::serve;
pub use standby::StandbyServer;

use crate::pipeline::{AutoRollback, Command};
use crate::plugin::Code;

/// In the state folder.
const ADDRESS_FILE: &str = "admin-address";
const TOKEN_FILE: &str = "admin-token";

pub const FOR_ALL: &str = "this is for every database at once. Leave out --database";

/// The body of `POST /control`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Control {
    Reload {
        discard: Vec<String>,
    },
    Swap {
        name: String,
        code: Code,
        config: Option<String>,
        auto_rollback: Option<AutoRollback>,
    },
    Rollback {
        name: String,
        #[serde(default)]
        with_state: bool,
    },
    Resume {
        name: Option<String>,
    },
    Command(Command),
}
