//! A backup is the state file as of one commit, with the plugins' files in a table of its own.

use std::fs;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use rusqlite::OpenFlags;
use tempfile::{NamedTempFile, TempPath};

use super::{Folder, Lock, Store};
use crate::source::SPILL_PREFIX;

/// A state file that is being made, and takes effect whole or not at all.
pub struct Draft {
    pub store: Store,
    path: TempPath,
}

/// The backup of a pipeline with many units: one for the whole, and one for each. They need not be of one moment.
pub struct BackupFolder(PathBuf);

impl BackupFolder {
    pub fn create(path: &Path) -> Result<Self> {
        let folder = BackupFolder(path.into());
        let is_other = path.exists() && !folder.whole().exists() && !path.read_dir().is_ok_and(|it| it.count() == 0);
        ensure!(!is_other, "{} exists, and is not a backup of many databases. Name a new folder", path.display());
        let made = fs::DirBuilder::new().recursive(true).mode(0o700).create(path);
        made.with_context(|| format!("can't create {}", path.display())).map(|()| folder)
    }

    pub fn open(path: &Path) -> Result<Self> {
        let folder = BackupFolder(path.into());
        ensure!(folder.whole().exists(), "{} is not the folder of a backup of many databases", path.display());
        Ok(folder)
    }

    pub fn whole(&self) -> PathBuf {
        self.0.join("pipeline")
    }

    pub fn of_unit(&self, key: &str) -> PathBuf {
        self.0.join(format!("{key}.backup"))
    }
}

impl Store {
    /// It reads one commit, and holds up no writer.
    fn copy_to(&self, path: &Path) -> Result<Store> {
        self.db.execute("VACUUM INTO ?", [path.to_str().context("its path is not UTF-8")?])?;
        Store::connect(path, OpenFlags::default())
    }

    fn is_backup(&self) -> Result<bool> {
        Ok(self.number("SELECT count(*) FROM sqlite_schema WHERE name = 'plugin_files'", [])? > 0)
    }

    /// Leaves it as one file, on the disk.
    fn seal(self, path: &Path) -> Result<()> {
        self.commit()?;
        self.db.pragma_update(None, "journal_mode", "DELETE")?;
        self.db.close().map_err(|(_, error)| error)?;
        Ok(fs::File::open(path)?.sync_all()?)
    }

    /// Replaces `file` only when all is written, and only if it is an earlier backup. Returns the copy, to read.
    pub fn back_up(&self, folder: &Folder, file: &Path) -> Result<Store> {
        let read = |file| Store::connect(file, OpenFlags::SQLITE_OPEN_READ_ONLY);
        if file.metadata().is_ok_and(|old| !old.is_file() || old.len() > 0)
            && !read(file).and_then(|old| old.is_backup()).unwrap_or(false)
        {
            bail!("{} exists, and is not a backup. Name another file", file.display());
        }
        let write = || {
            let beside = Path::new(".").join(file.parent().unwrap_or(file));
            let path = NamedTempFile::with_prefix_in(SPILL_PREFIX, &beside)?.into_temp_path();
            let copy = self.copy_to(&path)?;
            // A backup that was put in the state file's place has one already.
            copy.write("DROP TABLE IF EXISTS plugin_files", [])?;
            copy.write("CREATE TABLE plugin_files (name TEXT PRIMARY KEY, content BLOB NOT NULL)", [])?;
            for (name, content) in folder.plugin_files(&copy.versions()?)? {
                copy.write("INSERT INTO plugin_files VALUES (?, ?)", (name, content))?;
            }
            copy.seal(&path)?;
            path.persist(file)?;
            anyhow::Ok(fs::File::open(beside)?.sync_all()?)
        };
        write().with_context(|| format!("can't write {}", file.display()))?;
        read(file)
    }
}

impl Draft {
    /// `from` is a backup or a state file. A backup's plugins go straight into the folder.
    pub fn new(folder: &Folder, _: &Lock, from: Option<&Path>) -> Result<Self> {
        let path = NamedTempFile::with_prefix_in(SPILL_PREFIX, folder.spill())?.into_temp_path();
        let Some(from) = from else { return Ok(Draft { store: Store::create(&path, folder)?, path }) };
        let copy = || {
            ensure!(from.metadata()?.len() > 0, "it is empty");
            let store = Store::connect(from, OpenFlags::SQLITE_OPEN_READ_ONLY)?.copy_to(&path)?;
            if store.is_backup()? {
                store.list("SELECT name, content FROM plugin_files", [], |row| {
                    folder.save_plugin_file(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_blob()?)
                })?;
                store.write("DROP TABLE plugin_files", [])?;
            }
            anyhow::Ok(store)
        };
        let way_out = if from == folder.database() { "Move it away" } else { "Name another, or leave out --from" };
        let store = copy().map_err(|why| anyhow!("can't recover from {}: {why:#}. {way_out}", from.display()))?;
        Ok(Draft { store, path })
    }

    /// The state file that it replaces is kept, since it may hold dead letters.
    pub fn install(self, folder: &Folder) -> Result<()> {
        self.store.seal(&self.path)?;
        let names = ["state.db", "state.db-wal", "state.db-shm"];
        if folder.database().exists() {
            let earlier = names.map(|name| folder.replaced().join(name));
            earlier.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)?;
        }
        for name in names.into_iter().filter(|name| folder.0.join(name).exists()) {
            fs::create_dir_all(folder.replaced())?;
            fs::rename(folder.0.join(name), folder.replaced().join(name))?;
        }
        self.path.persist(folder.database())?;
        Ok(fs::File::open(&folder.0)?.sync_all()?)
    }
}
