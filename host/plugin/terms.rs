//! What a plugin may use and reach.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::private::Private;
use super::role::Role;
use crate::target::http::Authorities;
use crate::target::lake;
use crate::target::sql::Address;

#[derive(Clone, Copy, PartialEq)]
pub struct Limits {
    pub memory: usize,
    /// For one call. None is the role's default.
    pub time: Option<Duration>,
    /// What one call may make the host hold.
    pub output: usize,
    pub state: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Limits { memory: 256 << 20, time: None, output: 256 << 20, state: 64 << 20 }
    }
}

/// It holds secrets, so it is not `Debug`.
#[derive(Clone, Default, PartialEq)]
pub struct Grants {
    pub dir: Option<PathBuf>,
    pub dir_is_read_only: bool,
    /// What neither `dir` nor `sql` may reach.
    pub private: Private,
    /// `host` or `host:port`.
    pub http: Vec<String>,
    pub authorities: Authorities,
    pub env: Vec<String>,
    pub sql: Option<Address>,
    /// librdkafka properties.
    pub kafka: Option<BTreeMap<String, String>>,
    pub schema_registry: Option<crate::target::registry::Address>,
    pub objects: Option<lake::StoreAddress>,
    pub catalog: Option<lake::CatalogAddress>,
    /// Even a rehearsal acts through them, as when they were given to `plugin test`.
    pub in_rehearsals: bool,
}

impl Grants {
    pub fn name_no_target(&self) -> bool {
        self.dir.is_none()
            && self.http.is_empty()
            && self.sql.is_none()
            && self.kafka.is_none()
            && self.objects.is_none()
    }
}

/// What a plugin has done, across its instances and versions.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Meter {
    pub calls: u64,
    pub rows: u64,
    pub seconds: f64,
    pub errors: u64,
    pub counters: BTreeMap<String, u64>,
}

/// What the sandbox knows of the plugin inside it.
pub struct Terms {
    pub name: String,
    pub role: Role,
    pub limits: Limits,
    pub grants: Grants,
    pub meter: Arc<Mutex<Meter>>,
}
