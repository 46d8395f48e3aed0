//! Between the URLs in a table's metadata and paths inside `allow.objects`.

use lsnpipe_plugin::{Failure, Result, objects};
use wasip2::random::random::get_random_u64;

use crate::metadata::Metadata;

pub struct Store(String);

/// Engines spell the same place in several ways.
fn plain(url: &str) -> String {
    let (scheme, rest) = url.split_once(':').filter(|_| !url.starts_with('/')).unwrap_or(("file", url));
    let scheme = match scheme {
        "s3a" | "s3n" => "s3",
        "abfss" => "abfs",
        other => other,
    };
    format!("{scheme}:{}", rest.trim_matches('/'))
}

impl Store {
    pub fn new() -> Result<Self> {
        objects::location().map(Store)
    }

    pub fn url(&self, path: &str) -> String {
        format!("{}/{path}", self.0)
    }

    pub fn path(&self, url: &str) -> Result<String> {
        let outside = || Failure::fatal(format!("{url} is outside allow.objects. Set that to the catalog's warehouse"));
        plain(url).strip_prefix(&(plain(&self.0) + "/")).map(String::from).ok_or_else(outside)
    }

    pub fn new_path(&self, table: &Metadata, folder: &str, extension: &str) -> Result<String> {
        let folder = self.path(&format!("{}/{folder}", table.location.trim_end_matches('/')))?;
        Ok(format!("{folder}/{:016x}{:016x}.{extension}", get_random_u64(), get_random_u64()))
    }
}
