//! A real server: each question as T-SQL, with the decoding of its answer beside it.

mod catalog;
mod databases;
mod decode;
mod instances;
mod lease;
mod line;
mod log;
mod pool;
mod rows;
mod server;
mod settings;

pub use databases::list_databases;
pub use lease::{LeaseRow, LeaseTable};
pub use pool::Pool;
pub use server::Live;
pub use settings::AZURE_SQL_DATABASE;
