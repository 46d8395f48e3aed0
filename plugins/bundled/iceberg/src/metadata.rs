//! What the sink reads of a table's metadata.

use std::collections::BTreeMap;

use lsnpipe_plugin::{Failure, Result};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::schema::Schema;

pub const MAIN: &str = "main";
/// Holds what a resync of a mirror has written, until it takes the place of `main`.
pub const RESYNC: &str = "lsnpipe_resync";

/// The sink's properties. Unlike a snapshot's summary, they outlive the expiry of snapshots.
pub const SINK: &str = "lsnpipe.sink";
pub const SOURCE: &str = "lsnpipe.table";
pub const MODE: &str = "lsnpipe.mode";
pub const COMMIT: &str = "lsnpipe.commit";
pub const RECEIPT: &str = "lsnpipe.receipt";

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Metadata {
    pub format_version: u8,
    #[serde(default)]
    pub table_uuid: String,
    pub location: String,
    #[serde(default)]
    pub last_sequence_number: i64,
    pub last_updated_ms: i64,
    pub last_column_id: i32,
    #[serde(default)]
    pub current_schema_id: i32,
    #[serde(default)]
    schemas: Vec<Schema>,
    #[serde(default)]
    partition_specs: Vec<Spec>,
    #[serde(default)]
    pub properties: BTreeMap<String, String>,
    current_snapshot_id: Option<i64>,
    #[serde(default)]
    snapshots: Vec<Snapshot>,
    #[serde(default)]
    refs: BTreeMap<String, Ref>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Spec {
    spec_id: i32,
    fields: Vec<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Snapshot {
    pub snapshot_id: i64,
    #[serde(default)]
    pub manifest_list: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Ref {
    snapshot_id: i64,
    #[serde(flatten)]
    retention: Retention,
}

/// Moving a branch would otherwise clear these.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub struct Retention {
    #[serde(skip_serializing_if = "Option::is_none")]
    min_snapshots_to_keep: Option<i32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_snapshot_age_ms: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    max_ref_age_ms: Option<i64>,
}

impl Metadata {
    /// Without its history, which for many tables would be large.
    pub fn trimmed(mut self) -> Self {
        if let Some(snapshot_id) = self.current_snapshot_id.filter(|&id| id != -1) {
            self.refs.entry(MAIN.into()).or_insert(Ref { snapshot_id, retention: Retention::default() });
        }
        self.snapshots.retain(|snapshot| self.refs.values().any(|it| it.snapshot_id == snapshot.snapshot_id));
        self.snapshots.shrink_to_fit();
        self.schemas.retain(|schema| schema.schema_id == self.current_schema_id);
        self
    }

    pub fn schema(&self) -> Result<&Schema> {
        self.schemas.first().ok_or_else(|| Failure::fatal("the catalog gave no current schema for it"))
    }

    /// The spec that the sink writes with. Deletes under it apply to every partition of any other.
    pub fn unpartitioned(&self) -> Result<i32> {
        let spec = self.partition_specs.iter().find(|spec| spec.fields.is_empty()).map(|spec| spec.spec_id);
        spec.ok_or_else(|| {
            Failure::fatal("it was created with partitions. Let the sink create it, and add the partitions afterwards")
        })
    }

    pub fn head(&self, branch: &str) -> Option<&Snapshot> {
        let id = self.refs.get(branch)?.snapshot_id;
        self.snapshots.iter().find(|snapshot| snapshot.snapshot_id == id)
    }

    pub fn retention(&self, branch: &str) -> Retention {
        self.refs.get(branch).map(|it| it.retention).unwrap_or_default()
    }

    /// The number of the journal's commit that it last took.
    pub fn commit(&self) -> Option<u64> {
        self.properties.get(COMMIT)?.parse().ok()
    }
}
