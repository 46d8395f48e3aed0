//! The catalog's requests.

use std::fmt;

use lsnpipe_plugin::catalog::{self, Answer};
use lsnpipe_plugin::{Failure, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::metadata::Metadata;
use crate::schema::Schema;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Name {
    pub namespace: Vec<String>,
    pub table: String,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.namespace.join("."), self.table)
    }
}

pub enum Updated {
    Yes(Metadata),
    /// It may be another's commit that was in the way.
    No(Failure),
}

fn refusal(answer: &Answer) -> Failure {
    let said: Value = serde_json::from_str(&answer.json).unwrap_or_default();
    let message = said["error"]["message"].as_str().unwrap_or("no reason");
    Failure::fatal(format!("the catalog answered {}: {message:.600}", answer.status))
}

fn metadata(answer: &Answer) -> Result<Metadata> {
    #[derive(Deserialize)]
    struct Loaded {
        metadata: Metadata,
    }
    if answer.status != 200 {
        return Err(refusal(answer));
    }
    let loaded = serde_json::from_str::<Loaded>(&answer.json);
    Ok(loaded.map_err(|error| Failure::fatal(format!("the catalog's answer is no table: {error}")))?.metadata.trimmed())
}

fn namespace_path(levels: &[String]) -> Vec<String> {
    vec!["namespaces".into(), levels.join("\x1f")]
}

/// Finds a wrong address or wrong credentials.
pub fn reach() -> Result<()> {
    catalog::request(&namespace_path(&["lsnpipe".into()]), None).map(drop)
}

impl Name {
    /// Its folder in the store. No two names give the same.
    pub fn folder(&self) -> String {
        Vec::from_iter(self.namespace.iter().chain([&self.table]).map(|name| lake::escape(name))).join("/")
    }

    pub fn blame(&self, failure: Failure) -> Failure {
        Failure { message: format!("the table {self}: {}", failure.message), ..failure }
    }

    fn path(&self) -> Vec<String> {
        [namespace_path(&self.namespace), vec!["tables".into(), self.table.clone()]].concat()
    }

    pub fn load(&self) -> Result<Option<Metadata>> {
        let answer = catalog::request(&self.path(), None)?;
        (answer.status != 404).then(|| metadata(&answer)).transpose()
    }

    pub fn create(&self, location: &str, schema: &Schema, mut properties: Value) -> Result<Metadata> {
        for levels in (1..=self.namespace.len()).map(|depth| &self.namespace[..depth]) {
            if catalog::request(&namespace_path(levels), None)?.status == 404 {
                let wanted = json!({"namespace": levels, "properties": {}}).to_string();
                let answer = catalog::request(&["namespaces".into()], Some(&wanted))?;
                if !matches!(answer.status, 200 | 409) {
                    return Err(refusal(&answer));
                }
            }
        }
        properties["format-version"] = "2".into();
        let wanted = json!({"name": self.table, "location": location, "schema": schema, "properties": properties});
        match catalog::request(&self.path()[..3], Some(&wanted.to_string()))? {
            Answer { status: 409, .. } => Err(Failure::transient("somebody else has just created it")),
            answer => metadata(&answer),
        }
    }

    pub fn update(&self, table: &Metadata, mut requirements: Vec<Value>, updates: Vec<Value>) -> Result<Updated> {
        requirements.push(json!({"type": "assert-table-uuid", "uuid": table.table_uuid}));
        let identifier = json!({"namespace": self.namespace, "name": self.table});
        let wanted = json!({"identifier": identifier, "requirements": requirements, "updates": updates});
        let answer = catalog::request(&self.path(), Some(&wanted.to_string()))?;
        Ok(match answer.status {
            404 | 409 => Updated::No(Failure::transient(refusal(&answer).message)),
            // A sequence number that another branch has taken is called a bad request.
            400 => Updated::No(refusal(&answer)),
            _ => Updated::Yes(metadata(&answer)?),
        })
    }
}
