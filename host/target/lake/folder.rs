//! A folder as an object store. object_store's own doesn't sync, so a power cut could lose what was committed.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;

use crate::target::Failure;

pub struct Folder(pub PathBuf);

fn parent(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

fn make(folder: &Path) -> io::Result<()> {
    if folder.is_dir() {
        return Ok(());
    }
    make(parent(folder))?;
    fs::create_dir_all(folder).and_then(|()| sync(parent(folder)))
}

fn if_found<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    outcome.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

impl Folder {
    fn at<T>(&self, key: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> Result<T, Failure> {
        let path = self.0.join(key);
        action(&path).map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied
            | ErrorKind::ReadOnlyFilesystem
            | ErrorKind::NotADirectory
            | ErrorKind::AlreadyExists
            | ErrorKind::InvalidFilename => Failure::fatal(format!("{}: {error}. Check allow.objects", path.display())),
            _ => Failure::transient(format!("{}: {error}", path.display())),
        })
    }

    pub fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Failure> {
        self.at(key, |path| if_found(fs::read(path)))
    }

    pub fn names(&self, key: &str) -> Result<Vec<String>, Failure> {
        self.at(key, |path| {
            let mut names = Vec::new();
            for entry in if_found(fs::read_dir(path))?.into_iter().flatten() {
                let entry = entry?;
                if !entry.file_type()?.is_dir() {
                    names.extend(entry.file_name().into_string());
                }
            }
            Ok(names)
        })
    }

    pub fn put(&self, key: &str, bytes: Bytes, replace: bool) -> Result<bool, Failure> {
        self.at(key, |path| {
            make(parent(path))?;
            let mut draft =
                tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(parent(path))?;
            draft.write_all(&bytes).and_then(|()| draft.as_file().sync_data())?;
            match if replace { draft.persist(path) } else { draft.persist_noclobber(path) } {
                Ok(_) => sync(parent(path)).map(|()| true),
                Err(taken) if taken.error.kind() == ErrorKind::AlreadyExists => Ok(false),
                Err(failed) => Err(failed.error),
            }
        })
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<(), Failure> {
        self.at(to, |path| {
            make(parent(path))?;
            fs::rename(self.0.join(from), path).and_then(|()| sync(parent(path)))
        })
    }

    pub fn remove(&self, key: &str) -> Result<(), Failure> {
        self.at(key, |path| if_found(fs::remove_file(path))?.map_or(Ok(()), |()| sync(parent(path))))
    }
}
