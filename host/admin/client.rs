//! Reaches the host that is running on a state folder.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use http::StatusCode;
use serde::de::DeserializeOwned;
use ureq::Agent;

use super::{ADDRESS_FILE, Control, TOKEN_FILE};
use crate::pipeline::{Invalid, Report};
use crate::store::Folder;

pub struct Client {
    agent: Agent,
    address: String,
    authorization: String,
    /// Names the one unit that requests are for.
    query: String,
}

impl Client {
    /// None where no host is running.
    pub fn connect(folder: &Folder) -> Result<Option<Self>> {
        if !folder.is_locked()? {
            return Ok(None);
        }
        let read = |name| std::fs::read_to_string(folder.0.join(name)).context("the host is still starting. Try again");
        // A proxy must never see the token.
        let config = Agent::config_builder()
            .proxy(None)
            .http_status_as_error(false)
            .timeout_connect(Some(Duration::from_secs(10)));
        Ok(Some(Client {
            agent: config.build().into(),
            query: String::new(),
            address: read(ADDRESS_FILE)?,
            authorization: format!("Bearer {}", read(TOKEN_FILE)?),
        }))
    }

    pub fn of_unit(self, unit: Option<&str>) -> Self {
        let encoded = |unit: &str| url::form_urlencoded::byte_serialize(unit.as_bytes()).collect::<String>();
        Client { query: unit.map(|unit| format!("?database={}", encoded(unit))).unwrap_or_default(), ..self }
    }

    pub fn report(&self) -> Result<Report> {
        self.answer(
            self.agent
                .get(format!("http://{}/status{}", self.address, self.query))
                .header("authorization", &self.authorization)
                .call(),
        )
    }

    pub fn control<T: DeserializeOwned>(&self, control: &Control) -> Result<T> {
        self.answer(
            self.agent
                .post(format!("http://{}/control{}", self.address, self.query))
                .header("authorization", &self.authorization)
                .send_json(control),
        )
    }

    /// The status page's address, with a ticket that works once.
    pub fn page(&self) -> Result<String> {
        let request = self.agent.post(format!("http://{}/page/ticket", self.address));
        let ticket: String = self.answer(request.header("authorization", &self.authorization).send_empty())?;
        Ok(format!("http://{}/#ticket={ticket}", self.address))
    }

    fn answer<T: DeserializeOwned>(&self, response: Result<http::Response<ureq::Body>, ureq::Error>) -> Result<T> {
        let mut response = response
            .with_context(|| format!("the host did not answer at {}. It may be starting or stopping", self.address))?;
        match response.status() {
            StatusCode::OK => Ok(response.body_mut().with_config().limit(u64::MAX).read_json()?),
            StatusCode::BAD_REQUEST => bail!(Invalid(response.body_mut().read_to_string()?)),
            _ => bail!("{}", response.body_mut().read_to_string()?.trim()),
        }
    }
}
