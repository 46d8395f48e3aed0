//! The state folder, which only its owner may enter: spill files and dead letters hold unmasked rows.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::Version;
use crate::source::SPILL_PREFIX;

const STANDBY: &str = "standby-lock";
const LEASE_HOLDER: &str = "lease-holder";

#[derive(Clone, PartialEq)]
pub struct Folder(pub PathBuf);

/// Keeps a second host off the same state for as long as it is held.
pub struct Lock(#[allow(dead_code, reason = "closing the file is what unlocks it")] File);

impl Folder {
    pub fn database(&self) -> PathBuf {
        self.0.join("state.db")
    }

    pub fn spill(&self) -> PathBuf {
        self.0.join("spill")
    }

    /// Copies of the plugins that have run, for rollbacks.
    pub fn modules(&self) -> PathBuf {
        self.0.join("plugins")
    }

    /// Holds a state folder for each unit, where the pipeline has many.
    fn units(&self) -> PathBuf {
        self.0.join("units")
    }

    pub fn of_unit(&self, key: &str) -> Folder {
        Folder(self.units().join(key))
    }

    pub(super) fn is_of_unit(&self) -> bool {
        let whole = self.0.ancestors().nth(2).map(|path| Folder(path.into()));
        whole.is_some_and(|whole| self.0.parent() == Some(&*whole.units()) && whole.database().exists())
    }

    /// The copies that these versions need, by file name.
    pub(super) fn plugin_files(&self, versions: &[(String, Version)]) -> Result<Vec<(String, Vec<u8>)>> {
        let mut files = Vec::new();
        if !self.modules().try_exists()? {
            return Ok(files);
        }
        for file in fs::read_dir(self.modules())? {
            let name = file?.file_name().to_string_lossy().into_owned();
            if versions.iter().any(|(_, version)| name.starts_with(&version.hash)) {
                files.push((name.clone(), fs::read(self.modules().join(name))?));
            }
        }
        Ok(files)
    }

    pub(super) fn save_plugin_file(&self, name: &str, contents: &[u8]) -> Result<()> {
        ensure!(Path::new(name).file_name() == Some(name.as_ref()), "{name:?} is no name for a plugin's file");
        self.save(&self.modules().join(name), contents)
    }

    /// Holds the state file that the last recovery replaced.
    pub(super) fn replaced(&self) -> PathBuf {
        self.0.join("replaced")
    }

    /// What no plugin may be granted.
    pub fn contents(&self) -> Vec<PathBuf> {
        let files = ["state.db-wal", "state.db-shm", "state.db-journal", "lock", STANDBY, LEASE_HOLDER]
            .map(|name| self.0.join(name));
        [self.database(), self.spill(), self.modules(), self.replaced(), self.units()]
            .into_iter()
            .chain(files)
            .collect()
    }

    /// Creates the folder. None where a running host holds it.
    pub fn lock(&self) -> Result<Option<Lock>> {
        let prepare = || {
            fs::create_dir_all(self.modules())?;
            #[cfg(unix)]
            if let Err(error) = fs::set_permissions(&self.0, std::os::unix::fs::PermissionsExt::from_mode(0o700)) {
                tracing::warn!("can't make {} private ({error}), and it can hold unmasked rows", self.0.display());
            }
            let Some(lock) = self.hold("lock")? else { return Ok(None) };
            fs::create_dir_all(self.spill())?;
            for left in fs::read_dir(self.spill())? {
                let left = left?;
                if left.file_name().to_string_lossy().starts_with(SPILL_PREFIX) {
                    fs::remove_file(left.path())?;
                }
            }
            anyhow::Ok(Some(lock))
        };
        prepare().with_context(|| {
            format!("can't use the state folder {}. Set `state-dir` to one that you can write to", self.0.display())
        })
    }

    fn hold(&self, name: &str) -> Result<Option<Lock>> {
        let file = File::options().create(true).append(true).open(self.0.join(name))?;
        // A command that is only looking for a host holds the lock for an instant.
        let patient = |_| {
            std::thread::sleep(std::time::Duration::from_millis(100));
            file.try_lock()
        };
        match file.try_lock().or_else(patient) {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => Ok(locked.map(|()| Some(Lock(file)))?),
        }
    }

    pub fn in_use(&self) -> String {
        format!("another lsnpipe is running on {}. Stop it, or give this one its own `state-dir`", self.0.display())
    }

    /// Marks the folder as a standby's, for as long as the result is held. None where it is one's already.
    pub fn stand_by(&self, _: &Lock) -> Result<Option<Lock>> {
        self.hold(STANDBY)
    }

    pub fn is_standing_by(&self) -> Result<bool> {
        self.is_held(STANDBY)
    }

    /// The name under which a host on this folder last tried for the lease. Empty where none has.
    pub fn lease_holder(&self) -> String {
        fs::read_to_string(self.0.join(LEASE_HOLDER)).unwrap_or_default()
    }

    pub fn set_lease_holder(&self, holder: &str) -> Result<()> {
        self.save(&self.0.join(LEASE_HOLDER), holder.as_bytes())
    }

    pub fn is_locked(&self) -> Result<bool> {
        self.is_held("lock")
    }

    fn is_held(&self, name: &str) -> Result<bool> {
        match File::open(self.0.join(name)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(false),
            file => Ok(file
                .with_context(|| format!("can't read {}. Run this as its owner", self.0.display()))?
                .try_lock_shared()
                .is_err()),
        }
    }

    /// Writes a file that only its owner can read, whole or not at all.
    pub fn save(&self, path: &Path, contents: &[u8]) -> Result<()> {
        let save = || {
            let mut file = tempfile::NamedTempFile::with_prefix_in(SPILL_PREFIX, self.spill())?;
            file.write_all(contents)?;
            file.as_file().sync_all()?;
            anyhow::Ok(file.persist(path).map(drop)?)
        };
        save().with_context(|| format!("can't write {}", path.display()))
    }
}
