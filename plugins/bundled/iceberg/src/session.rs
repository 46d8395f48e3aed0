//! An open sink: its journal, and the tables that it has written since its last commit.

use std::collections::{BTreeMap, BTreeSet};

use lake::journal::overtaken;
use lsnpipe_plugin::{Failure, Result};

use crate::config::Wanted;
use crate::metadata::{COMMIT, Metadata, RECEIPT};
use crate::schema::Schema;
use crate::standing::{Journal, Standing, judge, require_claims};
use crate::store::Store;
use crate::table::OpenTable;

pub struct Session {
    pub journal: Journal,
    pub store: Store,
    /// By their names' folders.
    pub tables: BTreeMap<String, OpenTable>,
}

pub fn read_journal(sink: &str) -> Result<Journal> {
    Journal::read(&format!("_lsnpipe/{}", lake::escape(sink).replace("%2E", ".")), sink)
}

impl Session {
    /// Finishes the last commit. A table that can't take its share shows as behind at the next try.
    pub fn open(sink: &str) -> Result<Self> {
        let (mut journal, store) = (read_journal(sink)?, Store::new()?);
        let mut outcome = Ok(());
        for change in std::mem::take(&mut journal.work.changes).into_values() {
            let published = change.publish(&store, journal.number, true).map_err(|failure| change.name.blame(failure));
            outcome = if published? { outcome } else { Err(change.name.blame(lost())) };
        }
        journal.write()?;
        outcome.map(|()| Session { journal, store, tables: BTreeMap::new() })
    }

    /// Loads or creates the table. `reported` are those that the host knows to be behind.
    pub fn admit(&mut self, wanted: &Wanted, reported: &mut BTreeSet<String>) -> Result<()> {
        let folder = wanted.name.folder();
        if let Some(open) = self.tables.get(&folder) {
            return require_claims(wanted, |property| open.claims[property].as_str());
        }
        let (found, is_reported) = (wanted.name.load()?, reported.remove(&folder));
        match judge(&self.journal, &self.store, wanted, found.as_ref())? {
            Standing::Current => {}
            Standing::Overtaken => return Err(overtaken()),
            Standing::Behind if !is_reported => return Err(lost()),
            Standing::Behind => {
                self.journal.work.commits.remove(&folder);
                self.journal
                    .work
                    .commits
                    .extend(found.as_ref().and_then(Metadata::commit).map(|it| (folder.clone(), it)));
            }
        }
        let metadata = match found {
            Some(metadata) => metadata,
            None => {
                let schema = Schema::new(&wanted.fields, &wanted.key);
                let made = wanted.name.create(&self.store.url(&folder), &schema, wanted.claims.clone())?;
                // The catalog may have ignored the format or the location.
                judge(&self.journal, &self.store, wanted, Some(&made))?;
                made
            }
        };
        self.tables.insert(folder, OpenTable::new(wanted.name.clone(), wanted.claims.clone(), metadata));
        Ok(())
    }

    pub fn commit(&mut self, receipt: &str) -> Result<()> {
        let Session { journal, store, tables } = self;
        let number = journal.number + 1;
        for (folder, table) in std::mem::take(tables) {
            let Some(mut change) = table.into_change(store)? else { continue };
            (change.properties[COMMIT], change.properties[RECEIPT]) = (number.to_string().into(), receipt.into());
            journal.work.commits.insert(folder.clone(), number);
            journal.work.changes.insert(folder, change);
        }
        journal.receipt = Some(receipt.into());
        journal.write()?;
        std::mem::take(&mut journal.work.changes).into_values().try_for_each(|change| {
            let published =
                change.publish(store, number, false).and_then(|has_it| has_it.then_some(()).ok_or_else(lost));
            published.map_err(|failure| change.name.blame(failure))
        })
    }
}

/// Transient, since the host inspects the tables when it opens again, and calls the copy stale.
fn lost() -> Failure {
    Failure::transient("it has been dropped or replaced")
}
