//! An Iceberg catalog, through its REST API.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, header};
use http_body_util::{BodyExt, Full, Limited};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use super::{CatalogAddress, CatalogLogin};
use crate::target::Failure;
use crate::target::http::{Authorities, Client, Error};

const PATIENCE: Duration = Duration::from_secs(60);
const LARGEST_ANSWER: usize = 64 << 20;
const IN_URL: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const JSON: &str = "application/json";

pub struct Catalog {
    address: CatalogAddress,
    client: Client<Full<Bytes>>,
    token: Option<String>,
    /// What every path begins with.
    base: String,
}

fn escaped(text: &str) -> String {
    utf8_percent_encode(text, IN_URL).to_string()
}

impl Catalog {
    pub async fn connect(address: &CatalogAddress, authorities: &Authorities) -> Result<Self, Failure> {
        let (client, base) = (Client::new(authorities), format!("{}/v1", address.url));
        let mut catalog = Catalog { address: address.clone(), client, token: None, base };
        catalog.log_in().await?;
        let query = address.warehouse.as_ref().map(|name| format!("?warehouse={}", escaped(name))).unwrap_or_default();
        let (status, config) = catalog.ask(&format!("{}/config{query}", catalog.base), None).await?;
        if status != 200 || !config.is_object() {
            let said = catalog.answered(status, &config);
            return Err(Failure::fatal(format!(
                "{said}. Check allow.catalog: its address, which ends before /v1, and its warehouse"
            )));
        }
        if let Some(prefix) = config["overrides"]["prefix"].as_str().or(config["defaults"]["prefix"].as_str()) {
            // Some catalogs send it escaped, and some don't.
            const IN_PREFIX: &AsciiSet = &IN_URL.remove(b'/').remove(b'%').remove(b':');
            catalog.base =
                format!("{}/{}", catalog.base, utf8_percent_encode(prefix, IN_PREFIX)).trim_end_matches('/').into();
        }
        Ok(catalog)
    }

    async fn log_in(&mut self) -> Result<(), Failure> {
        self.token = None;
        self.token = match &self.address.login {
            CatalogLogin::None => None,
            CatalogLogin::Token(token) => Some(token.clone()),
            CatalogLogin::Client { id, secret, scope, token_url } => {
                let [id, secret, scope] = [id, secret, scope].map(|text| escaped(text));
                let form = format!("grant_type=client_credentials&client_id={id}&client_secret={secret}&scope={scope}");
                let (status, answer) = self.send(token_url, Some(("application/x-www-form-urlencoded", form))).await?;
                let refused = || {
                    Failure::fatal(format!(
                        "{token_url} answered {status}, with no token. Check the client-id, client-secret and scope of allow.catalog"
                    ))
                };
                Some(answer["access_token"].as_str().ok_or_else(refused)?.into())
            }
        };
        Ok(())
    }

    /// A GET, or a POST of this JSON.
    pub async fn request(&mut self, path: &[String], json: Option<String>) -> Result<(u16, String), Failure> {
        if path.iter().any(|part| matches!(&**part, "" | "." | ".."))
            || path.first().is_none_or(|first| first == "oauth")
        {
            return Err(Failure::fatal(format!("{:.300} is not a path inside allow.catalog", path.join("/"))));
        }
        let url = path.iter().fold(self.base.clone(), |url, part| format!("{url}/{}", escaped(part)));
        let (status, mut answer) = self.ask(&url, json).await?;
        if let Some(answer) = answer.as_object_mut() {
            // A catalog may lend the store's credentials with a table.
            answer.retain(|key, _| !matches!(&**key, "config" | "storage-credentials" | "defaults" | "overrides"));
        }
        Ok((status, answer.to_string()))
    }

    async fn ask(&mut self, url: &str, json: Option<String>) -> Result<(u16, Value), Failure> {
        let body = json.map(|json| (JSON, json));
        let mut answer = self.send(url, body.clone()).await?;
        if matches!((answer.0, &self.address.login), (401 | 419, CatalogLogin::Client { .. })) {
            self.log_in().await?;
            answer = self.send(url, body).await?;
        }
        match answer {
            (status @ (401 | 403 | 419), said) => Err(Failure::fatal(
                self.answered(status, &said) + ". Check the credentials of allow.catalog, and what they may do",
            )),
            answer => Ok(answer),
        }
    }

    fn answered(&self, status: u16, answer: &Value) -> String {
        let mut said = answer["error"]["message"].as_str().map(|said| format!(": {said}")).unwrap_or_default();
        if let Some(token) = self.token.as_ref().filter(|token| !token.is_empty()) {
            said = said.replace(token, "***");
        }
        format!("the catalog at {} answered {status}{said:.600}", self.address.url)
    }

    async fn send(&self, url: &str, body: Option<(&str, String)>) -> Result<(u16, Value), Failure> {
        let mut request = Request::builder().uri(url).header(header::ACCEPT, JSON);
        if let Some((media_type, _)) = &body {
            request = request.method("POST").header(header::CONTENT_TYPE, *media_type);
        }
        if let Some(token) = &self.token {
            request = request.header(header::AUTHORIZATION, format!("Bearer {token}"));
        }
        let request = request.body(Full::new(Bytes::from(body.map(|(_, body)| body).unwrap_or_default())));
        let request =
            request.map_err(|_| Failure::fatal("allow.catalog: its token has a character that HTTP can't carry"))?;
        let about = |why: &dyn std::fmt::Display| format!("the catalog at {}: {why}", self.address.url);
        let answer = self.client.send(request, PATIENCE, PATIENCE).await.map_err(|error| match error {
            Error::Tls(why) => Failure::fatal(about(&why) + ". Give its authority in the sink's ca-file"),
            Error::Connect(why) => Failure::transient(about(&why)),
            Error::Exchange(why) => Failure::transient(about(&why)),
            Error::ConnectTimeout | Error::AnswerTimeout => Failure::transient(about(&"it did not answer")),
        })?;
        let (status, body) = (answer.status().as_u16(), Limited::new(answer.into_body(), LARGEST_ANSWER));
        let Ok(Ok(body)) = tokio::time::timeout(PATIENCE, body.collect()).await else {
            return Err(Failure::transient(about(
                &"its answer broke off, or is over 64 MiB. If so, expire the table's snapshots",
            )));
        };
        let answer = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        match status {
            408 | 429 | 500.. => Err(Failure::transient(self.answered(status, &answer))),
            _ => Ok((status, answer)),
        }
    }
}
