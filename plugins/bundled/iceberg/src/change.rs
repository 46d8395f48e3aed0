//! One table's share of a commit. The journal holds it, so that it can be finished after a crash.
//!
//! It reaches the table in one request, together with the commit's number, which is how it is known
//! not to be needed again. It replaces no file, so after a compaction it is simply laid on the new head.

use std::time::{SystemTime, UNIX_EPOCH};

use lsnpipe_plugin::{Result, objects};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use wasip2::random::random::get_random_u64;

use crate::avro::Record;
use crate::manifest::{self, FILE_COUNTS, Manifest, ROW_COUNTS, total};
use crate::metadata::{MAIN, Metadata, RESYNC};
use crate::rest::{Name, Updated};
use crate::store::Store;

/// After these the supervisor's backoff takes over.
const ATTEMPTS: usize = 5;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// A snapshot, whose deletes apply to the rows of those before it. The resync's branch has copies of the
    /// files, since a compaction of `main` leads to the removal of its own.
    Add {
        main: Vec<Manifest>,
        resync: Vec<Manifest>,
    },
    Truncate,
    BeginResync,
    FinishResync {
        replace: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Change {
    pub name: Name,
    pub uuid: String,
    /// The commit that the table had.
    pub after: Option<u64>,
    pub steps: Vec<Step>,
    pub properties: Value,
}

#[derive(Default)]
struct Branch {
    head: Option<i64>,
    list: Vec<Record>,
}

/// The snapshots of one request.
struct Snapshots<'a> {
    store: &'a Store,
    table: &'a Metadata,
    updates: Vec<Value>,
}

impl Snapshots<'_> {
    fn branch(&self, name: &str) -> Result<Option<Branch>> {
        let Some(head) = self.table.head(name) else { return Ok(None) };
        Ok(Some(Branch { head: Some(head.snapshot_id), list: manifest::read_list(self.store, head)? }))
    }

    fn add(&mut self, branch: &mut Branch, operation: &str, added: &[Manifest]) -> Result<()> {
        let (id, parent) = ((get_random_u64() >> 1) as i64, branch.head);
        let sequence = self.table.last_sequence_number + 1 + self.updates.len() as i64;
        branch.list.splice(..0, added.iter().map(|manifest| manifest.listed(self.store, id, sequence)));
        let ids = [
            ("snapshot-id", id.to_string()),
            ("parent-snapshot-id", json!(parent).to_string()),
            ("sequence-number", sequence.to_string()),
        ];
        let mut summary = json!({"operation": operation});
        for (deletes, fields, name) in
            [(false, FILE_COUNTS, "data-files"), (false, ROW_COUNTS, "records"), (true, FILE_COUNTS, "delete-files")]
        {
            summary[format!("added-{name}")] = total(&branch.list[..added.len()], deletes, fields).to_string().into();
            summary[format!("total-{name}")] = total(&branch.list, deletes, fields).to_string().into();
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        let mut snapshot = json!({
            "snapshot-id": id,
            "sequence-number": sequence,
            // A catalog refuses a snapshot that is much older than the last.
            "timestamp-ms": now.max(self.table.last_updated_ms),
            "manifest-list": manifest::write_list(self.store, self.table, &ids, &branch.list)?,
            "schema-id": self.table.current_schema_id,
            "summary": summary,
        });
        if let Some(parent) = parent {
            snapshot["parent-snapshot-id"] = parent.into();
        }
        self.updates.push(json!({"action": "add-snapshot", "snapshot": snapshot}));
        branch.head = Some(id);
        Ok(())
    }

    fn add_files(&mut self, branch: &mut Branch, added: &[Manifest]) -> Result<()> {
        let has = |deletes: bool| added.iter().any(|manifest| manifest.deletes == deletes);
        match (has(false), has(true)) {
            (false, false) => Ok(()),
            (true, false) => self.add(branch, "append", added),
            (false, true) => self.add(branch, "delete", added),
            (true, true) => self.add(branch, "overwrite", added),
        }
    }

    /// None where the resync's branch has been removed.
    fn build(mut self, steps: &[Step]) -> Result<Option<Vec<Value>>> {
        let (mut main, mut resync) = (self.branch(MAIN)?.unwrap_or_default(), self.branch(RESYNC)?);
        for step in steps {
            match step {
                Step::Add { main: added, resync: copies } => {
                    self.add_files(&mut main, added)?;
                    resync.iter_mut().try_for_each(|branch| self.add_files(branch, copies))?;
                }
                Step::Truncate => {
                    for branch in resync.iter_mut().chain([&mut main]) {
                        branch.list.clear();
                        self.add(branch, "delete", &[])?;
                    }
                }
                Step::BeginResync => self.add(resync.insert(Branch::default()), "append", &[])?,
                Step::FinishResync { replace: false } => resync = None,
                Step::FinishResync { replace: true } => {
                    let Some(branch) = resync.take() else { return Ok(None) };
                    main = branch;
                    self.add(&mut main, "overwrite", &[])?;
                }
            }
        }
        for (name, head) in [(MAIN, main.head), (RESYNC, resync.and_then(|branch| branch.head))] {
            match head {
                _ if head == self.table.head(name).map(|old| old.snapshot_id) => {}
                None => self.updates.push(json!({"action": "remove-snapshot-ref", "ref-name": name})),
                Some(id) => {
                    let mut update = json!(self.table.retention(name));
                    (update["action"], update["type"]) = ("set-snapshot-ref".into(), "branch".into());
                    (update["ref-name"], update["snapshot-id"]) = (name.into(), id.into());
                    self.updates.push(update);
                }
            }
        }
        Ok(Some(self.updates))
    }
}

impl Change {
    pub fn follows(&self, table: &Metadata) -> bool {
        table.table_uuid == self.uuid && table.commit() == self.after
    }

    /// Files that no snapshot has are removed as orphans after some days.
    pub fn is_intact(&self) -> Result<bool> {
        for step in &self.steps {
            let Step::Add { main, resync } = step else { continue };
            for manifest in main.iter().chain(resync) {
                if objects::get(&manifest.path)?.is_none() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Whether the table now has this commit. If not, it never can, and stays behind the journal to show that.
    pub fn publish(&self, store: &Store, commit: u64, is_late: bool) -> Result<bool> {
        let (mut attempts, mut refused) = (0, None);
        loop {
            let Some(table) = self.name.load()? else { return Ok(false) };
            if !self.follows(&table) {
                return Ok(table.commit() >= Some(commit));
            }
            if is_late && !self.is_intact()? {
                return Ok(false);
            }
            if let Some((sequence, failure)) = refused
                && (sequence == table.last_sequence_number || attempts == ATTEMPTS)
            {
                return Err(failure);
            }
            let snapshots = Snapshots { store, table: &table, updates: Vec::new() };
            let Some(mut updates) = snapshots.build(&self.steps)? else { return Ok(false) };
            updates.push(json!({"action": "set-properties", "updates": self.properties}));
            let unmoved = |name| {
                let head = table.head(name).map(|head| head.snapshot_id);
                json!({"type": "assert-ref-snapshot-id", "ref": name, "snapshot-id": head})
            };
            match self.name.update(&table, vec![unmoved(MAIN), unmoved(RESYNC)], updates)? {
                Updated::Yes(_) => return Ok(true),
                Updated::No(failure) => {
                    (attempts, refused) = (attempts + 1, Some((table.last_sequence_number, failure)))
                }
            }
        }
    }
}
