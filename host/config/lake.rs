//! A sink's `allow.objects` and `allow.catalog`. Each is an address, or a table with one under `url`.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;

use super::section::Section;
use crate::plugin::Private;
use crate::target::lake::{Bucket, CatalogAddress, CatalogLogin, StoreAddress};

const OBJECTS: &str = "allow.objects";
const CATALOG: &str = "allow.catalog";

fn address<T>(section: &mut Section, grant: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>> {
    let url = format!("{grant}.url");
    let address = section.parsed(grant, &parse)?.or(section.parsed(&url, &parse)?);
    match address {
        Some(_) if cfg!(not(feature = "lake")) => {
            Err(section
                .error(grant, "this lsnpipe was built without the `lake` feature. Install it with its default ones"))
        }
        None if section.unread_keys().any(|key| key.starts_with(&format!("{grant}."))) => Err(section.missing(&url)),
        address => Ok(address),
    }
}

pub fn objects(section: &mut Section, base: &Path, private: &Private) -> Result<Option<StoreAddress>> {
    let mut address = address(section, OBJECTS, |text| StoreAddress::parse(text, base))?;
    let mut options = BTreeMap::new();
    for name in Bucket::OPTIONS {
        options.extend(section.text(&format!("{OBJECTS}.{name}"))?.map(|value| (name.to_owned(), value)));
    }
    let uses_managed_identity = section.flag(&format!("{OBJECTS}.managed-identity"))?.unwrap_or(false);
    match &mut address {
        Some(StoreAddress::Folder(_)) if uses_managed_identity || !options.is_empty() => {
            return Err(section.error(OBJECTS, "a folder takes no settings. For a bucket, write s3://, az:// or gs://"));
        }
        Some(StoreAddress::Folder(folder)) => private.admit(folder).map_err(|why| section.error(OBJECTS, why))?,
        Some(StoreAddress::Bucket(bucket)) => {
            (bucket.options, bucket.uses_managed_identity) = (options, uses_managed_identity)
        }
        None => {}
    }
    Ok(address)
}

fn web_address(text: &str) -> Result<String, String> {
    let fits = |url: &url::Url| {
        matches!(url.scheme(), "http" | "https")
            && url.query().is_none()
            && url.username().is_empty()
            && url.password().is_none()
    };
    let url = url::Url::parse(text).ok().filter(fits);
    Ok(url
        .ok_or("it takes an address such as https://catalog:8181, with no login or query")?
        .as_str()
        .trim_end_matches('/')
        .into())
}

pub fn catalog(section: &mut Section) -> Result<Option<CatalogAddress>> {
    let url = address(section, CATALOG, web_address)?;
    let token_url = section.parsed(&format!("{CATALOG}.token-url"), web_address)?;
    let mut text = |name: &str| section.text(&format!("{CATALOG}.{name}"));
    let (warehouse, scope) = (text("warehouse")?, text("scope")?);
    let given = (text("token")?, text("client-id")?, text("client-secret")?);
    let Some(url) = url else { return Ok(None) };
    let login = match given {
        (None, None, None) => CatalogLogin::None,
        (Some(token), None, None) => CatalogLogin::Token(token),
        (None, Some(id), Some(secret)) => CatalogLogin::Client {
            id,
            secret,
            scope: scope.unwrap_or("catalog".into()),
            token_url: token_url.unwrap_or(format!("{url}/v1/oauth/tokens")),
        },
        _ => return Err(section.error(CATALOG, "give it a token, or a client-id and a client-secret")),
    };
    Ok(Some(CatalogAddress { url, warehouse, login }))
}
