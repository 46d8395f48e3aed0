//! The row by which the hosts of one pipeline agree on which of them runs it.

use anyhow::{Context, Result};

use super::decode::{self, Columns};
use super::line::Line;
use crate::source::mssql::catalog::LEASE;
use crate::source::mssql::driver::Connection;
use crate::source::mssql::options::{Endpoint, Options};
use crate::source::mssql::policy::{Policy, may_be_typo, number_of, optional, policy_of};
use crate::source::mssql::tsql::{self, Param, Statement};

/// A duplicate key and an object that exists: another host was first.
const LOST_A_RACE: [u32; 2] = [2627, 2714];

#[derive(Clone, PartialEq)]
pub struct LeaseRow {
    /// Empty while no host has it.
    pub holder: String,
    pub epoch: i64,
    /// Rises with each write, so that no clocks need agree.
    pub beat: i64,
    pub note: String,
}

/// Every statement commits by itself, so a host that freezes holds no lock.
pub struct LeaseTable {
    connection: Line,
    pipeline: String,
    label: String,
}

impl LeaseTable {
    pub async fn connect(options: &Options, pipeline: &str) -> Result<Self> {
        let connection = Connection::open(&Endpoint { read_only: false, ..options.server.clone() }).await?;
        Ok(LeaseTable { connection: Line::Own(connection), pipeline: pipeline.into(), label: options.label.clone() })
    }

    /// Whether trying again may get past this error, where no connection has worked yet.
    pub fn may_pass(error: &anyhow::Error) -> bool {
        policy_of(error) == Policy::Retry && !may_be_typo(error)
    }

    /// None where no host has ever stood by, or the login may not look.
    pub async fn peek(options: &Options, pipeline: &str) -> Result<Option<LeaseRow>> {
        let mut table = LeaseTable::connect(options, pipeline).await?;
        Ok(optional(table.read().await)?.flatten())
    }

    async fn read(&mut self) -> Result<Option<LeaseRow>> {
        let text = format!(
            "IF OBJECT_ID(N'dbo.{LEASE}') IS NOT NULL SELECT holder, epoch, beat, note FROM dbo.{LEASE} WHERE pipeline = @P1"
        );
        let row = |row: &mut Columns| {
            let (holder, epoch, beat) = (row.get("holder")?, row.get("epoch")?, row.get("beat")?);
            Ok(LeaseRow { holder, epoch, beat, note: row.get("note")? })
        };
        decode::one(&mut self.connection, Statement::new(text, [Param::Text(self.pipeline.clone())]), row).await
    }

    /// Makes the row where there is none, and the table if the login may.
    pub async fn read_or_create(&mut self) -> Result<LeaseRow> {
        if let Some(row) = self.read().await? {
            return Ok(row);
        }
        let insert =
            format!("INSERT INTO dbo.{LEASE} (pipeline, holder, epoch, beat, note) VALUES (@P1, N'', 0, 0, N'')");
        let insert = Statement::new(insert, [Param::Text(self.pipeline.clone())]);
        let advice = format!("a standby needs the table dbo.{LEASE}. Run: lsnpipe setup {} --apply", self.label);
        for statement in [Statement::new(tsql::create_lease(), []), insert] {
            match self.connection.rows(&statement).await {
                Err(error) if number_of(&error).is_some_and(|number| LOST_A_RACE.contains(&number)) => {}
                outcome => _ = outcome.with_context(|| advice.clone())?,
            }
        }
        self.read().await?.context(advice)
    }

    /// Says whether `holder` still had it, with nothing later than `row` written.
    pub async fn write(&mut self, holder: &str, row: &LeaseRow) -> Result<bool> {
        let text = format!(
            "UPDATE dbo.{LEASE} SET holder = @P3, epoch = @P4, beat = @P5, note = @P6 \
             WHERE pipeline = @P1 AND holder = @P2 AND beat < @P5; SELECT @@ROWCOUNT"
        );
        let [pipeline, old, new, note] =
            [&self.pipeline, holder, &row.holder, &row.note].map(|text| Param::Text(text.into()));
        let statement = Statement::new(text, [pipeline, old, new, Param::Int(row.epoch), Param::Int(row.beat), note]);
        Ok(decode::one(&mut self.connection, statement, |row| row.get::<i64>("@@ROWCOUNT")).await? == Some(1))
    }
}
