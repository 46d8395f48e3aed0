//! Makes a commit of many files and tables atomic.
//!
//! A commit is one numbered object, which holds the receipt and says what is to be published. It is
//! written before readers can see any of that, and whoever opens next publishes what is left. Only one
//! writer can create each number, so an instance that has been replaced can commit nothing more.

use lsnpipe_plugin::{Failure, Result, Resume, objects};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::changelog::Changelog;

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Journal<T> {
    #[serde(skip)]
    folder: String,
    format: u32,
    pub number: u64,
    pub sink: String,
    pub receipt: Option<String>,
    pub changelog: Changelog,
    pub work: T,
}

fn numbers(folder: &str) -> Result<Vec<u64>> {
    Ok(objects::names(folder)?.iter().filter_map(|name| name.strip_suffix(".json")?.parse().ok()).collect())
}

fn path(folder: &str, number: u64) -> String {
    format!("{folder}/{number:020}.json")
}

impl<T: Default + Serialize + DeserializeOwned> Journal<T> {
    /// The last commit. It changes nothing.
    pub fn read(folder: &str, sink: &str) -> Result<Self> {
        let mut missed = None;
        let (path, bytes) = loop {
            let Some(&number) = numbers(folder)?.last() else {
                let (folder, sink, changelog, work) = (folder.into(), sink.into(), Changelog::default(), T::default());
                return Ok(Journal { folder, format: FORMAT, number: 0, sink, receipt: None, changelog, work });
            };
            let path = path(folder, number);
            // A running host removes each commit once it has made the next.
            match objects::get(&path)? {
                Some(bytes) => break (path, bytes),
                None if missed.replace(number) == Some(number) => {
                    return Err(Failure::transient(format!("the store lists {path}, and doesn't have it")));
                }
                None => {}
            }
        };
        let Some(journal) = serde_json::from_slice::<Self>(&bytes).ok().filter(|read| read.format == FORMAT) else {
            let location = objects::location()?;
            return Err(Failure::fatal(format!("{location}/{path} is damaged, or is from a newer lsnpipe")));
        };
        if journal.sink != sink {
            return Err(Failure::fatal(format!(
                "{} is written by the sink {}, not {sink}. Give each sink a folder of its own in allow.objects",
                objects::location()?,
                journal.sink
            )));
        }
        Ok(Journal { folder: folder.into(), ..journal })
    }

    pub fn read_again(&self) -> Result<Self> {
        Journal::read(&self.folder, &self.sink)
    }

    /// Opening writes too, so that a request which an earlier instance left on its way can't land later.
    pub fn write(&mut self) -> Result<()> {
        self.number += 1;
        let bytes = serde_json::to_vec(self).map_err(Failure::fatal)?;
        let is_new = objects::put_new(&path(&self.folder, self.number), &bytes)?;
        // A number is also free once its commit has been removed.
        let numbers = numbers(&self.folder)?;
        match numbers.split_last() {
            Some((&last, older)) if is_new && last == self.number => {
                objects::remove(&Vec::from_iter(older.iter().map(|&number| path(&self.folder, number))))
            }
            _ => Err(overtaken()),
        }
    }

    pub fn resume(&self) -> Resume {
        self.receipt.clone().map_or(Resume::Fresh, Resume::After)
    }
}

/// Transient, since the host learns who it was from the receipt when it opens again.
pub fn overtaken() -> Failure {
    Failure::transient("its target has a commit that it didn't expect")
}
