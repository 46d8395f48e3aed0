//! SQL Server: the catalog, the snapshot, the stream and the fence between them.
//!
//! The engine asks its questions through `server`. Only `live` and `tsql` hold T-SQL, and only
//! `driver` knows the drivers.

mod bookmark;
mod catalog;
mod changes;
mod clock;
mod databases;
mod driver;
mod engine;
mod faults;
mod fence;
mod field;
mod history;
mod live;
mod lookup;
mod options;
mod page;
mod piece;
mod policy;
mod preflight;
mod remedy;
mod selection;
mod server;
mod setup;
mod shape;
#[cfg(test)]
mod simulation;
mod snapshot;
mod spill;
mod state;
mod status;
mod stream;
mod survey;
mod tables;
#[cfg(test)]
mod tests;
mod tsql;
mod watch;

pub use bookmark::{Bookmark, Located, locate};
pub use clock::named_zone;
pub use databases::Databases;
pub use engine::Engine;
pub use live::{LeaseRow, LeaseTable, Pool, list_databases};
pub use options::{
    DriverChoice, Encryption, Endpoint, Entra, FenceChoice, Identity, Isolation, Login, Options, Platform, Startup,
};
pub use policy::number_of;
pub use preflight::{Finding, Level, check, list_tables};
pub use selection::{Selection, whole_name_pattern};
pub use setup::Setup;
#[cfg(test)]
pub use snapshot::Replay;
pub use state::{Checkpoint, Cursor, Pause, State, StreamState, TableState};
pub use status::{Phase, Status, TableStatus};
pub use survey::{Survey, survey};
