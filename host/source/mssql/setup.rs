//! The script that prepares a database for a pipeline.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::catalog::MARKER;
use super::driver::Connection;
use super::live::{AZURE_SQL_DATABASE, Live};
use super::options::{Endpoint, Options, Platform};
use super::policy::{Policy, number_of, policy_of};
use super::tsql::{self, Statement};
use crate::backoff::backoff;
use crate::event::TableName;

const AZURE_MANAGED_INSTANCE: i64 = 8;
/// About two minutes, for an Agent that is starting.
const MOST_TRIES: u32 = 20;

#[derive(Default)]
pub struct Setup {
    /// None asks the server.
    pub platform: Option<Platform>,
    /// The login that gets the grants.
    pub user: Option<String>,
    pub role: Option<String>,
    pub filegroup: Option<String>,
}

impl Setup {
    /// The script's batches, each with what it is for. `server` is the one that will run them.
    ///
    /// Each statement that a later one builds on is a batch of its own: a procedure's error doesn't end a batch.
    pub async fn script(&self, server: &Endpoint, options: &Options) -> Result<Vec<(&'static str, String)>> {
        if [&self.user, &self.role].into_iter().flatten().any(|name| name.eq_ignore_ascii_case("cdc")) {
            bail!(
                "SQL Server keeps the name cdc for a user of its own. Give the login or role another, such as lsnpipe"
            );
        }
        let mut live = Live::open(server, &options.label).await?;
        let edition = live.edition().await?;
        let managed = edition.engine == AZURE_MANAGED_INSTANCE;
        let platform = match self.platform {
            Some(given) => given,
            None if edition.engine == AZURE_SQL_DATABASE => Platform::Azure,
            None if edition.is_rds => Platform::Rds,
            None => Platform::SqlServer,
        };
        let catalog = live.names().await?;
        let selected = options.selection.resolve(&catalog, &BTreeMap::new());
        if !selected.problems.is_empty() {
            bail!("{}\nTo look as an administrator, add --admin-user", selected.problems.join("\n"));
        }
        if platform == Platform::Azure && self.filegroup.is_some() {
            bail!("Azure SQL Database has no filegroups: leave out --filegroup");
        }
        // An administrator sees policies that the pipeline's login may not.
        for table in selected.tables.iter().map(|id| &catalog.tables[id]) {
            for warning in table.policy_warning().into_iter().chain(table.code_page_warnings(|_| true)) {
                tracing::warn!("{warning}");
            }
        }
        let tables: Vec<&TableName> = selected.tables.iter().map(|id| &catalog.tables[id].name).collect();
        let (database, role, filegroup) = (&server.database, self.role.as_deref(), self.filegroup.as_deref());
        let marker = TableName { database: database.clone(), schema: "dbo".into(), name: MARKER.into() };
        let mut script = Vec::new();
        script.extend((platform != Platform::Azure).then(|| ("The database", tsql::use_database(database))));
        script.push(("Enable CDC on the database", tsql::enable_database(database, platform)));
        if let Some(filegroup) = filegroup {
            script.push(("A filegroup for the change tables", tsql::add_filegroup(database, filegroup)));
            script.push(("Its file", tsql::add_file(database, filegroup, managed)));
        }
        script.push(("The marker table, which makes the snapshot exactly-once", tsql::create_marker()));
        script.push(("The lease table, which only `run --standby` writes to", tsql::create_lease()));
        let enable = tables.iter().copied().chain([&marker]).map(|name| tsql::enable_table(name, role, filegroup));
        let purpose = "Enable CDC on the tables that lack it. The server's `max text repl size` then limits the values written to them";
        script.extend(enable.map(|batch| (purpose, batch)));
        if let Some(user) = &self.user {
            let in_entra = options.server.login.is_entra() && server.login.is_entra();
            script.push(("The pipeline's user", tsql::create_user(user, in_entra)));
            script.push(("The least that it needs", tsql::grants(user, tables.into_iter(), role)));
            if options.follows_schema {
                script.push(("What it takes to add and drop capture instances", tsql::make_owner(user)));
            }
            if platform == Platform::SqlServer {
                script.push(("Optional: lets it see the retention period", tsql::grant_jobs(user)));
            }
        }
        Ok(script)
    }

    pub async fn apply(server: &Endpoint, script: &[(&str, String)]) -> Result<()> {
        let mut connection = Connection::open(&Endpoint { read_only: false, ..server.clone() }).await?;
        for (purpose, batch) in script {
            let mut failures = 0;
            while let Err(error) = connection.run(&Statement::new(batch, [])).await {
                failures += 1;
                if failures == MOST_TRIES || number_of(&error).is_none() || policy_of(&error) != Policy::Retry {
                    return Err(error.context(format!("this step failed, and may need --admin-user: {purpose}")));
                }
                tracing::warn!("{error:#} Trying again");
                tokio::time::sleep(backoff(failures)).await;
            }
        }
        Ok(())
    }
}
