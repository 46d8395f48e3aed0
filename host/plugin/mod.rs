//! wasmtime: loading components, their limits, the four roles and what they may reach.

mod batches;
mod bindings;
mod bundled;
mod code;
mod compile;
mod delivery;
mod denial;
mod fault;
mod files;
mod folder;
mod guest;
mod handles;
mod http;
mod http_client;
mod imports;
mod instance;
mod kafka;
#[cfg_attr(not(feature = "lake"), path = "no_lake.rs")]
mod lake;
mod linked;
mod messages;
mod module;
mod output;
mod private;
mod records;
mod remote;
mod role;
mod script;
mod spec;
mod sql;
mod state;
mod terms;
#[cfg(test)]
mod tests;

pub use bindings::{Inspection, Resume, Verdict};
pub use bundled::BUNDLED;
pub use code::Code;
pub use delivery::{Delivery, Rendering};
pub use fault::{Fault, FaultKind};
pub use instance::Instance;
pub use module::Module;
pub use private::Private;
pub use records::topic_for;
pub use remote::Remote;
pub use role::Role;
pub use script::{Language, Script, python, tools};
pub use spec::Plugin;
pub use state::{NO_STATE, SharedState};
pub use terms::{Grants, Limits, Meter};
