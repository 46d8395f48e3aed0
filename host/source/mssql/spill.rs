//! Holds what has been read until its turn comes: in memory while a shared budget lasts, then on disk.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tempfile::{NamedTempFile, TempPath};

use crate::source::link::SPILL_PREFIX;

const DISK_BYTES: usize = 2 << 30;

pub struct Spill {
    folder: PathBuf,
    most_in_memory: usize,
    in_memory: AtomicUsize,
    on_disk: AtomicUsize,
}

impl Spill {
    pub fn new(folder: PathBuf, most_in_memory: usize) -> Arc<Self> {
        Arc::new(Spill { folder, most_in_memory, in_memory: AtomicUsize::new(0), on_disk: AtomicUsize::new(0) })
    }

    pub fn has_room(&self) -> bool {
        self.on_disk.load(Relaxed) < DISK_BYTES
    }
}

/// First in, first out. All are pushed before any is popped.
pub struct Spool<T> {
    spill: Arc<Spill>,
    held: VecDeque<(T, usize)>,
    /// The file is kept closed, since thousands of spools may be waiting.
    file: Option<TempPath>,
    written: usize,
    /// The size of each item in the file that is still to be read, and where the first begins.
    sizes: VecDeque<usize>,
    offset: u64,
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    pub fn new(spill: Arc<Spill>) -> Self {
        Spool { spill, held: VecDeque::new(), file: None, written: 0, sizes: VecDeque::new(), offset: 0 }
    }

    pub fn push(&mut self, item: T, size: usize) -> Result<()> {
        if self.file.is_none() && self.spill.in_memory.load(Relaxed) + size <= self.spill.most_in_memory {
            self.spill.in_memory.fetch_add(size, Relaxed);
            self.held.push_back((item, size));
            return Ok(());
        }
        let (folder, bytes) = (&self.spill.folder, postcard::to_extend(&item, Vec::with_capacity(size + 1024))?);
        let failed = || format!("can't write rows to {}. Free some space there", folder.display());
        let path = match &mut self.file {
            Some(path) => path,
            none => {
                none.insert(NamedTempFile::with_prefix_in(SPILL_PREFIX, folder).with_context(failed)?.into_temp_path())
            }
        };
        File::options().append(true).open(path).and_then(|mut file| file.write_all(&bytes)).with_context(failed)?;
        self.spill.on_disk.fetch_add(bytes.len(), Relaxed);
        self.written += bytes.len();
        self.sizes.push_back(bytes.len());
        Ok(())
    }

    pub fn pop(&mut self) -> Result<Option<T>> {
        if let Some((item, size)) = self.held.pop_front() {
            self.spill.in_memory.fetch_sub(size, Relaxed);
            return Ok(Some(item));
        }
        let Some(size) = self.sizes.pop_front() else { return Ok(None) };
        self.offset += size as u64;
        self.read(self.offset - size as u64, size).map(Some)
    }

    /// Copies of the items, which stay.
    pub fn peek_all(&self) -> impl Iterator<Item = Result<T>>
    where
        T: Clone,
    {
        let places = self
            .sizes
            .iter()
            .scan(self.offset, |next, &size| Some((std::mem::replace(next, *next + size as u64), size)));
        self.held.iter().map(|(item, _)| Ok(item.clone())).chain(places.map(|(offset, size)| self.read(offset, size)))
    }

    fn read(&self, offset: u64, size: usize) -> Result<T> {
        let mut file = self.file.as_ref().and_then(|path| File::open(path).ok()).context("a spill file has gone")?;
        let mut bytes = Vec::with_capacity(size);
        file.seek(SeekFrom::Start(offset))?;
        file.take(size as u64).read_to_end(&mut bytes)?;
        Ok(postcard::from_bytes(&bytes)?)
    }
}

impl<T> Drop for Spool<T> {
    fn drop(&mut self) {
        self.spill.in_memory.fetch_sub(self.held.iter().map(|(_, size)| size).sum(), Relaxed);
        self.spill.on_disk.fetch_sub(self.written, Relaxed);
    }
}
