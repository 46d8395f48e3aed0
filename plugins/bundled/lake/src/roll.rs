//! When to commit: by the size of what is held, for all tables together, and by its age.

use std::time::{Duration, Instant};

const USUAL_SIZE: u64 = 64 << 20;
const USUAL_TIME: Duration = Duration::from_secs(300);
/// Small tables that end one after another still share a commit.
const SOON: Duration = Duration::from_secs(5);

pub struct Roll {
    size: u64,
    time: Duration,
    held: u64,
    /// Of the first change since the last commit.
    began: Option<Instant>,
    /// How long that may wait.
    patience: Duration,
}

impl Roll {
    pub fn new(size: Option<u64>, time: Option<Duration>) -> Self {
        let time = time.unwrap_or(USUAL_TIME);
        Roll { size: size.unwrap_or(USUAL_SIZE), time, held: 0, began: None, patience: time }
    }

    pub fn hold(&mut self, bytes: u64) {
        self.held += bytes;
        self.began.get_or_insert_with(Instant::now);
    }

    /// For the end of a load, which somebody is waiting for.
    pub fn hurry(&mut self) {
        self.patience = self.began.map_or(self.patience, |began| self.patience.min(began.elapsed() + SOON));
    }

    /// Whether to upload now, even inside a transaction. The commit then comes at its end.
    pub fn overflows(&mut self) -> bool {
        let is_full = self.held > 0 && self.held >= self.size;
        if is_full {
            (self.held, self.patience) = (0, Duration::ZERO);
        }
        is_full
    }

    /// A commit with no change makes no file, so it needn't wait.
    pub fn is_due(&self) -> bool {
        self.began.is_none_or(|began| began.elapsed() >= self.patience)
    }

    /// A target that is slow gets fewer commits, or the sink would spend its time on them and never catch up.
    pub fn restart(&mut self, commit_took: Duration) {
        (self.held, self.began, self.patience) = (0, None, self.time.max(commit_took * 2));
    }
}
