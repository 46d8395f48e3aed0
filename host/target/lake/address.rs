//! Where a store or a catalog is, and how to log in. These hold secrets, so they are not `Debug`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, PartialEq)]
pub enum StoreAddress {
    Folder(PathBuf),
    Bucket(Bucket),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cloud {
    S3,
    Azure,
    Gcs,
}

#[derive(Clone, PartialEq)]
pub struct Bucket {
    pub cloud: Cloud,
    /// `s3://lake`.
    pub url: String,
    /// With no `/` at either end.
    pub prefix: String,
    /// By the names that the pipeline file gives them.
    pub options: BTreeMap<String, String>,
    /// Whether it may ask the cloud's metadata service who this machine is.
    pub uses_managed_identity: bool,
}

impl Bucket {
    /// Each store takes some of these.
    pub const OPTIONS: [&str; 12] = [
        "endpoint",
        "region",
        "access-key-id",
        "secret-access-key",
        "session-token",
        "account-name",
        "account-key",
        "sas-token",
        "tenant-id",
        "client-id",
        "client-secret",
        "service-account-key",
    ];
}

impl StoreAddress {
    pub fn enter(&mut self, folder: &str) {
        match self {
            StoreAddress::Folder(path) => path.push(folder),
            StoreAddress::Bucket(Bucket { prefix, .. }) if prefix.is_empty() => *prefix = folder.into(),
            StoreAddress::Bucket(Bucket { prefix, .. }) => *prefix = format!("{prefix}/{folder}"),
        }
    }

    /// A URL, or a folder relative to `base`.
    pub fn parse(text: &str, base: &Path) -> Result<Self, String> {
        let (scheme, rest) = text.split_once("://").unwrap_or(("file", text));
        let cloud = match &*scheme.to_lowercase() {
            "file" => {
                let folder = std::path::absolute(base.join(rest)).ok().filter(|_| !rest.is_empty());
                let folder = folder.ok_or("it takes a folder, or an address such as s3://lake/shop")?;
                return Ok(StoreAddress::Folder(folder.components().collect()));
            }
            "s3" | "s3a" => Cloud::S3,
            "az" | "abfs" | "abfss" => Cloud::Azure,
            "gs" => Cloud::Gcs,
            _ => {
                return Err("it takes a folder, or an address that begins with s3://, az://, abfss:// or gs://. \
                            For a server of your own, write { url = \"s3://BUCKET\", endpoint = \"https://HOST\" }"
                    .into());
            }
        };
        let (bucket, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if bucket.is_empty() || bucket.contains(':') || rest.contains(['?', '#']) {
            return Err(format!(
                "it takes {scheme}://BUCKET/FOLDER. Credentials and a server go beside it: {{ url = \"…\", endpoint = \"…\" }}"
            ));
        }
        let (url, prefix) = (format!("{}://{bucket}", scheme.to_lowercase()), prefix.trim_matches('/').into());
        Ok(StoreAddress::Bucket(Bucket { cloud, url, prefix, options: BTreeMap::new(), uses_managed_identity: false }))
    }
}

#[derive(Clone, PartialEq)]
pub struct CatalogAddress {
    /// With no `/` at the end.
    pub url: String,
    pub warehouse: Option<String>,
    pub login: CatalogLogin,
}

#[derive(Clone, PartialEq)]
pub enum CatalogLogin {
    None,
    Token(String),
    /// OAuth 2's client credentials.
    Client {
        id: String,
        secret: String,
        scope: String,
        token_url: String,
    },
}
