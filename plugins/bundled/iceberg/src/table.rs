//! One table, from its first write to the next commit.

use lake::files::OpenFile;
use lake::roll::Roll;
use lsnpipe_plugin::parquet::{Field, Line};
use lsnpipe_plugin::{Batch, Result, Rows, objects};
use serde_json::{Value, json};

use crate::change::{Change, Step};
use crate::manifest::{Entry, Manifest};
use crate::metadata::{MAIN, Metadata, RESYNC};
use crate::mirror::{Key, Mirror};
use crate::rest::{Name, Updated};
use crate::store::Store;

pub struct OpenTable {
    pub name: Name,
    /// The properties that say whose it is.
    pub claims: Value,
    metadata: Metadata,
    steps: Vec<Step>,
    pub is_resyncing: bool,
    files: Vec<OpenFile>,
    mirror: Option<Mirror>,
}

impl OpenTable {
    pub fn new(name: Name, claims: Value, metadata: Metadata) -> Self {
        let is_resyncing = metadata.head(RESYNC).is_some();
        OpenTable { name, claims, metadata, steps: Vec::new(), is_resyncing, files: Vec::new(), mirror: None }
    }

    /// Alters the table at once where it must. That only ever adds and widens, so it can be repeated.
    pub fn fit(&mut self, wanted: Vec<Field>, key: &[String]) -> Result<Vec<Field>> {
        let table = &self.metadata;
        let mut fit = table.schema()?.fit(table.last_column_id, wanted, key)?;
        if !fit.changes.is_empty() {
            fit.schema.schema_id += 1;
            let requirements = vec![
                json!({"type": "assert-current-schema-id", "current-schema-id": table.current_schema_id}),
                json!({"type": "assert-last-assigned-field-id", "last-assigned-field-id": table.last_column_id}),
            ];
            let updates = vec![
                json!({"action": "add-schema", "schema": fit.schema, "last-column-id": fit.last_id}),
                json!({"action": "set-current-schema", "schema-id": -1}),
            ];
            self.metadata = match self.name.update(table, requirements, updates)? {
                Updated::Yes(metadata) => metadata,
                Updated::No(failure) => return Err(failure),
            };
        }
        Ok(fit.fields)
    }

    pub fn log(&mut self, batch: &Batch, fields: &[Field], lines: &[Line], roll: &mut Roll) -> Result<()> {
        if lines.is_empty() {
            return Ok(());
        }
        let at = OpenFile::among(&mut self.files, fields)?;
        self.files[at].append(batch, lines, roll)
    }

    pub fn mirror(&mut self, store: &Store, batch: &Batch, fields: &[Field], roll: &mut Roll) -> Result<()> {
        let rows = Rows::new(batch);
        let key = Key::of(&rows, fields)?;
        if self.mirror.as_ref().is_some_and(|mirror| mirror.key != key) {
            self.upload(store)?;
        }
        let mirror = match self.mirror.take() {
            Some(mirror) => mirror,
            None => Mirror::new(key, self.metadata.head(MAIN).is_some() || !self.steps.is_empty())?,
        };
        let at = OpenFile::among(&mut self.files, fields)?;
        self.mirror.insert(mirror).write(batch, &rows, &mut self.files, at, roll)
    }

    /// Takes a step that is about all the rows before it.
    pub fn step(&mut self, store: &Store, step: Step) -> Result<()> {
        self.upload(store)?;
        match step {
            Step::BeginResync => self.is_resyncing = true,
            Step::FinishResync { .. } => self.is_resyncing = false,
            Step::Add { .. } | Step::Truncate => {}
        }
        self.steps.push(step);
        Ok(())
    }

    /// Writes the files that are held, and their manifests. No reader sees them before the commit.
    pub fn upload(&mut self, store: &Store) -> Result<()> {
        let deletes = Vec::from_iter(self.mirror.take().and_then(|mirror| mirror.deletes));
        let mut branches = vec![Vec::new(); 1 + usize::from(self.is_resyncing)];
        for (files, deletes) in [(std::mem::take(&mut self.files), false), (deletes, true)] {
            let (mut uploads, mut described) = (Vec::new(), Vec::new());
            for OpenFile { file, fields, .. } in files.into_iter().filter(|open| open.lines > 0) {
                let paths = branches.iter().map(|_| store.new_path(&self.metadata, "data", "parquet"));
                let paths = paths.collect::<Result<Vec<_>>>()?;
                uploads.push((file, paths.clone()));
                described.push((fields, paths));
            }
            let mut uploaded = Vec::from_iter(described.into_iter().zip(objects::upload(uploads)?));
            for ((_, paths), _) in uploaded.extract_if(.., |(_, uploaded)| uploaded.rows == 0) {
                objects::remove(&paths)?;
            }
            for (at, manifests) in branches.iter_mut().enumerate().filter(|_| !uploaded.is_empty()) {
                let entries =
                    uploaded.iter().map(|((fields, paths), uploaded)| Entry { path: &paths[at], fields, uploaded });
                manifests.push(Manifest::write(store, &self.metadata, &Vec::from_iter(entries), deletes)?);
            }
        }
        let main = branches.remove(0);
        if !main.is_empty() {
            self.steps.push(Step::Add { main, resync: branches.pop().unwrap_or_default() });
        }
        Ok(())
    }

    /// None where nothing was written to it.
    pub fn into_change(mut self, store: &Store) -> Result<Option<Change>> {
        self.upload(store).map_err(|failure| self.name.blame(failure))?;
        let OpenTable { name, claims, metadata, steps, .. } = self;
        let after = metadata.commit();
        Ok((!steps.is_empty()).then_some(Change { name, uuid: metadata.table_uuid, after, steps, properties: claims }))
    }
}
