//! Many units in one process. A unit is a whole `Host`, with its own state file and its own receipts.
//!
//! `set` runs whatever it is told to add, and knows nothing of where units come from: `databases` and
//! `partitions` tell it. The state folder's own state file holds the plugins' versions, which every unit follows.

mod change;
mod databases;
mod member;
mod partitions;
mod report;
mod running;
mod set;
mod stored;

pub use databases::database_units;
pub use running::Running;
pub use stored::{StoredUnit, stored_units};
