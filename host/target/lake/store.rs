//! A folder or a bucket, behind the same few operations.

use bytes::Bytes;

use super::StoreAddress;
use super::cloud::CloudStore;
use super::folder::Folder;
use crate::target::Failure;
use crate::target::http::Authorities;

pub enum Store {
    Folder(Folder),
    Cloud(CloudStore),
}

/// A path that can't lead out of the store.
pub struct Key(String);

impl Key {
    pub fn new(path: String) -> Result<Self, Failure> {
        match path.split('/').any(|name| matches!(name, "" | "." | "..") || name.contains(char::is_control)) {
            true => Err(Failure::fatal(format!("{path:.300?} is not a path inside allow.objects"))),
            false => Ok(Key(path)),
        }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

macro_rules! either {
    ($store:ident.$operation:ident($($argument:expr),*)) => {
        match $store {
            Store::Folder(folder) => folder.$operation($($argument),*),
            Store::Cloud(cloud) => cloud.$operation($($argument),*).await,
        }
    };
}

impl Store {
    /// Touches nothing yet.
    pub fn new(address: &StoreAddress, authorities: &Authorities) -> Result<Self, Failure> {
        Ok(match address {
            StoreAddress::Folder(path) => Store::Folder(Folder(path.clone())),
            StoreAddress::Bucket(bucket) => Store::Cloud(CloudStore::new(bucket, authorities)?),
        })
    }

    pub fn location(&self) -> String {
        match self {
            Store::Folder(folder) => format!("file://{}", folder.0.display()),
            Store::Cloud(cloud) => cloud.location(),
        }
    }

    pub async fn get(&self, key: &Key) -> Result<Option<Vec<u8>>, Failure> {
        either!(self.get(&key.0))
    }

    pub async fn names(&self, folder: &Key) -> Result<Vec<String>, Failure> {
        let mut names = either!(self.names(&folder.0))?;
        names.sort();
        Ok(names)
    }

    /// False if the key is taken, and may not be replaced.
    pub async fn put(&self, key: &Key, bytes: Bytes, replace: bool) -> Result<bool, Failure> {
        either!(self.put(&key.0, bytes, replace))
    }

    pub async fn rename(&self, from: &Key, to: &Key) -> Result<(), Failure> {
        either!(self.rename(&from.0, &to.0))
    }

    pub async fn remove(&self, key: &Key) -> Result<(), Failure> {
        either!(self.remove(&key.0))
    }
}

#[cfg(test)]
mod tests {
    use super::Key;

    #[test]
    fn a_key_stays_inside_the_store() {
        for path in ["", "/etc/passwd", "../a", "a/../../b", "a//b", "a/.", "a\0"] {
            assert!(Key::new(path.into()).is_err(), "{path}");
        }
        assert!(Key::new("a/..b/c=d é.parquet".into()).is_ok());
    }
}
