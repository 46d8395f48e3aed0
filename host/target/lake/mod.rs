//! What lake sinks are lent: an object store, Parquet files and an Iceberg catalog.

mod address;
#[cfg(feature = "lake")]
pub mod catalog;
#[cfg(feature = "lake")]
mod cloud;
#[cfg(feature = "lake")]
pub mod column;
#[cfg(feature = "lake")]
mod folder;
#[cfg(feature = "lake")]
pub mod parquet;
#[cfg(feature = "lake")]
pub mod store;

pub use address::{Bucket, CatalogAddress, CatalogLogin, Cloud, StoreAddress};
