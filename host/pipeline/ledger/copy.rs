//! What the ledger holds of one table in one target.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// The sink, and the table as the plugins name it.
pub type CopyId = (String, String);

/// A plugin or a setting that gave rows their form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Influence {
    pub name: String,
    /// Salted, since secrets go into it.
    pub digest: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum CopyState {
    Complete,
    Loading,
    Stale,
    Unverified,
    Feed,
}

/// What is still to be done about a stale copy.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Response {
    /// What `on-stale` says.
    Policy,
    Resync,
    /// It has been tried, or the user asked for just this.
    Nothing,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Trust {
    #[default]
    Right,
    Unverified,
    Stale {
        reason: String,
        /// The last commit at which it was right.
        position: String,
        response: Response,
    },
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Phase {
    #[default]
    Following,
    /// It belongs to a new sink, whose first load has yet to begin.
    Empty,
    /// That load, which has nothing to delete.
    Filling,
    /// The sink is noting the keys that it is given.
    Sweeping,
    /// It may be, for a resync that was lost with the state. That is to be ended with nothing deleted.
    Abandoned,
}

/// What receipts say of a copy that is at rest, from the entry `since` on.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Proof {
    pub digest: u64,
    pub since: i64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TableCopy {
    /// For each source table that feeds it, what its rows pass through. Empty once it has left the pipeline.
    pub sources: BTreeMap<String, Vec<Influence>>,
    /// Those that fed it once. One that comes back paused is not announced, and is taken to feed it again.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub former_sources: BTreeMap<String, Vec<Influence>>,
    /// Names and types.
    pub columns: Vec<(String, String)>,
    pub key: Vec<String>,
    pub is_feed: bool,
    /// Whether its sink can delete the rows that a resync doesn't bring.
    pub sweeps: bool,
    pub trust: Trust,
    pub phase: Phase,
    /// Source tables that are being read for it.
    pub loading: BTreeSet<String>,
    /// Source tables that are being read for other copies, and whose rows it would double.
    pub unwanted: BTreeSet<String>,
    /// The outbox entries that first announced it, that began its last resync, and that ended its last load.
    pub announced: i64,
    pub restarted: i64,
    pub loaded: i64,
    /// Dead letters up to this one have been made good, or accepted.
    pub last_settled_letter: i64,
    pub proof: Option<Proof>,
}

impl TableCopy {
    pub fn has_left(&self) -> bool {
        self.sources.is_empty()
    }

    /// Reading a table again doubles a copy that has no key, unless the sink replaces its rows.
    pub fn can_be_read_again(&self) -> bool {
        !self.key.is_empty() || self.sweeps || self.phase == Phase::Empty
    }

    pub fn is_stale_because(&self, why: &str) -> bool {
        matches!(&self.trust, Trust::Stale { reason, .. } if reason.contains(why))
    }

    pub fn response(&self) -> Option<Response> {
        if let Trust::Stale { response, .. } = self.trust { Some(response) } else { None }
    }

    pub fn respond(&mut self, next: Response) {
        if let Trust::Stale { response, .. } = &mut self.trust {
            *response = next;
        }
    }

    /// The first position stands, and reasons gather up to a readable length.
    pub fn make_stale(&mut self, why: &str, at: &str, next: Response) {
        match &mut self.trust {
            Trust::Stale { reason, response, .. } => {
                if !reason.contains(why) && reason.len() < 1000 {
                    *reason = format!("{reason}; {why}");
                }
                if *response != Response::Resync {
                    *response = next;
                }
            }
            trust => *trust = Trust::Stale { reason: why.into(), position: at.into(), response: next },
        }
    }
}
