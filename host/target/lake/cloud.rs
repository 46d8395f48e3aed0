//! A bucket of S3, Azure or GCS.

use std::time::Duration;

use bytes::Bytes;
use object_store::aws::AmazonS3Builder;
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, Error, ObjectStore, ObjectStoreExt, PutMode, RetryConfig};

use super::address::{Bucket, Cloud};
use crate::target::Failure;
use crate::target::http::Authorities;

/// A throttled request is tried again at once. Anything longer is the supervisor's, which shows it.
const RETRIES: usize = 3;
const LONGEST_REQUEST: Duration = Duration::from_secs(120);

/// The settings, from the pipeline file or the environment, that together make a login.
const S3_LOGINS: [&str; 1] = ["access_key_id secret_access_key"];
const AZURE_LOGINS: [&str; 3] = ["account_key", "sas_token", "tenant_id client_id client_secret"];
const GCS_LOGINS: [&str; 3] = ["service_account", "service_account_key", "application_credentials"];

pub struct CloudStore {
    store: Box<dyn ObjectStore>,
    bucket: Bucket,
}

impl CloudStore {
    pub fn new(bucket: &Bucket, authorities: &Authorities) -> Result<Self, Failure> {
        let refused = |error: Error| Failure::fatal(format!("allow.objects: {}", describe(bucket, &error)));
        // The clouds' own addresses are https, so only an `endpoint` can ask for less.
        let mut client = ClientOptions::new().with_allow_http(true).with_timeout(LONGEST_REQUEST);
        for der in authorities.der() {
            client = client.with_root_certificate(Certificate::from_der(der).map_err(refused)?);
        }
        let retry =
            RetryConfig { max_retries: RETRIES, retry_timeout: Duration::from_secs(15), ..RetryConfig::default() };
        macro_rules! build {
            ($builder:ty, $endpoint:literal, $logins:expr) => {{
                let mut builder =
                    <$builder>::from_env().with_url(&bucket.url).with_client_options(client).with_retry(retry);
                for (name, value) in &bucket.options {
                    let unknown = |_| Failure::fatal(format!("allow.objects.{name}: this store has no such setting"));
                    let key = if name == "endpoint" { $endpoint.into() } else { name.replace('-', "_") };
                    builder = builder.with_config(key.parse().map_err(unknown)?, value);
                }
                let is_set = |key: &str| key.parse().is_ok_and(|key| builder.get_config_value(&key).is_some());
                // With none of these it would ask the metadata service, and on most machines wait in vain.
                if !bucket.uses_managed_identity && !$logins.iter().any(|keys| keys.split(' ').all(is_set)) {
                    return Err(Failure::fatal(format!(
                        "allow.objects has no credentials for {}. Give them beside its url, or set \
                         allow.objects.managed-identity = true for this machine's own",
                        bucket.url
                    )));
                }
                Box::new(builder.build().map_err(refused)?)
            }};
        }
        // Its signers panic on what can't be put in a URL or a header.
        let is_unfit = |(name, value): &(&String, &String)| match &***name {
            name if name.ends_with("endpoint") => {
                !(value.starts_with("http") && url::Url::parse(value).is_ok() && value.parse::<http::Uri>().is_ok())
            }
            name => !name.contains("service") && value.contains(char::is_control),
        };
        if let Some((name, _)) = bucket.options.iter().find(is_unfit) {
            return Err(Failure::fatal(format!(
                "allow.objects.{name} is misspelt. An endpoint is like https://HOST:PORT, and no setting has a line break"
            )));
        }
        let store: Box<dyn ObjectStore> = match bucket.cloud {
            Cloud::S3 => build!(AmazonS3Builder, "endpoint", S3_LOGINS),
            Cloud::Azure => build!(MicrosoftAzureBuilder, "endpoint", AZURE_LOGINS),
            Cloud::Gcs => build!(GoogleCloudStorageBuilder, "base_url", GCS_LOGINS),
        };
        Ok(CloudStore { store, bucket: bucket.clone() })
    }

    pub fn location(&self) -> String {
        format!("{}/{}", self.bucket.url, self.bucket.prefix).trim_end_matches('/').into()
    }

    fn path(&self, key: &str) -> Result<Path, Failure> {
        Path::parse(format!("{}/{key}", self.bucket.prefix))
            .map_err(|error| Failure::fatal(format!("allow.objects: {error}")))
    }

    fn failure(&self, error: Error) -> Failure {
        let said = describe(&self.bucket, &error);
        // Most of its errors give the status only in words.
        let status = said.split_once("status code: ").and_then(|(_, rest)| rest.get(..3)?.parse::<u16>().ok());
        let fatal = |advice: &str| Failure::fatal(format!("{}: {said}. {advice}", self.location()));
        match (status, &error) {
            (Some(401 | 403), _) | (_, Error::PermissionDenied { .. } | Error::Unauthenticated { .. }) => {
                fatal("Check the credentials of allow.objects, and what they may do")
            }
            _ if said.contains("invalid peer certificate") => fatal("Give its authority in the sink's ca-file"),
            _ if said.contains("incorrectly configured region") => fatal("Set allow.objects.region"),
            _ if ["RequestTimeout", "ExpiredToken", "NoSuchKey"].iter().any(|code| said.contains(code)) => {
                Failure::transient(format!("{}: {said}", self.location()))
            }
            (Some(400 | 404 | 405 | 501), _) => fatal("Check allow.objects, and that its bucket exists"),
            _ => Failure::transient(format!("{}: {said}", self.location())),
        }
    }

    pub async fn get(&self, key: &str) -> Result<Option<Vec<u8>>, Failure> {
        let path = self.path(key)?;
        match async { self.store.get(&path).await?.bytes().await }.await {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(Error::NotFound { .. }) => Ok(None),
            Err(error) => Err(self.failure(error)),
        }
    }

    pub async fn names(&self, key: &str) -> Result<Vec<String>, Failure> {
        let listed =
            self.store.list_with_delimiter(Some(&self.path(key)?)).await.map_err(|error| self.failure(error))?;
        Ok(listed.objects.iter().filter_map(|object| object.location.filename().map(String::from)).collect())
    }

    pub async fn put(&self, key: &str, bytes: Bytes, replace: bool) -> Result<bool, Failure> {
        let mode = if replace { PutMode::Overwrite } else { PutMode::Create };
        match self.store.put_opts(&self.path(key)?, bytes.into(), mode.into()).await {
            Ok(_) => Ok(true),
            Err(Error::AlreadyExists { .. } | Error::Precondition { .. }) if !replace => Ok(false),
            Err(error) => Err(self.failure(error)),
        }
    }

    pub async fn rename(&self, from: &str, to: &str) -> Result<(), Failure> {
        self.store.rename(&self.path(from)?, &self.path(to)?).await.map_err(|error| self.failure(error))
    }

    pub async fn remove(&self, key: &str) -> Result<(), Failure> {
        match self.store.delete(&self.path(key)?).await {
            Ok(()) | Err(Error::NotFound { .. }) => Ok(()),
            Err(error) => Err(self.failure(error)),
        }
    }
}

/// A store's answer may quote the signed request, so only its code and message are kept.
fn describe(bucket: &Bucket, error: &Error) -> String {
    let whole = error.to_string();
    let element = |name: &str| whole.split_once(&format!("<{name}>"))?.1.split_once('<')?.0.lines().next();
    let mut said = whole.split('<').next().unwrap_or("").trim_end_matches([' ', ':', '\n', '\u{feff}']).to_owned();
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let root = causes.last().map(ToString::to_string).filter(|root| !whole.contains(root) && !root.contains('<'));
    for part in [element("Code"), element("Message"), root.as_deref()].into_iter().flatten() {
        said = format!("{said}: {part}");
    }
    let is_secret = |name: &str| ["secret", "key", "token", "sas"].iter().any(|word| name.contains(word));
    let secrets = bucket.options.iter().filter(|(name, value)| is_secret(name) && value.len() >= 8);
    let said = secrets.fold(said, |said, (_, secret)| said.replace(secret, "***"));
    // A query may be a signature.
    let words: Vec<_> = said.split(' ').map(|word| word.split('?').next().unwrap_or("")).collect();
    format!("{:.800}", words.join(" ").trim_end_matches('.'))
}
