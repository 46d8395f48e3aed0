//! Questions about commits and their times, the marker and the capture job.
//!
//! They read CDC's tables, since its `fn_cdc` functions are recompiled and contend for locks.

use std::fmt::Write;

use anyhow::Result;

use super::decode::{self, Columns};
use super::line::Line;
use super::server::Live;
use crate::event::{Lsn, Value};
use crate::source::mssql::catalog::MARKER;
use crate::source::mssql::policy::optional;
use crate::source::mssql::server::{AskLog, CaptureFault, ChangeTable, Commit, LogEnd, Scan, Search};
use crate::source::mssql::state::Position;
use crate::source::mssql::tsql::{Param, Statement, change_table};

/// More branches than this in one statement can exhaust the optimiser.
const TABLES_A_PROBE: usize = 200;
const COMMITS: &str = "cdc.lsn_time_mapping";

impl AskLog for Live {
    /// While nothing is captured, this is one seek.
    async fn log_end(&mut self, from: Lsn, transactions: usize) -> Result<LogEnd> {
        let text = format!("SELECT (SELECT MAX(start_lsn) FROM {COMMITS}), DATEPART(TZOFFSET, SYSDATETIMEOFFSET())");
        let read = |row: &mut Columns| Ok((row.lsn("lsn_time_mapping.start_lsn")?, row.get("TZOFFSET")?));
        let (newest, offset_minutes) =
            decode::one(&mut self.connection, Statement::new(text, []), read).await?.unwrap_or_default();
        let Some(newest) = newest else { return Ok(LogEnd { newest: None, window_end: None, offset_minutes }) };
        if newest < from && self.newest.is_some_and(|known| known.lsn == newest) {
            return Ok(LogEnd { newest: self.newest, window_end: None, offset_minutes });
        }
        let time = |lsn: &str| format!("(SELECT tran_end_time FROM {COMMITS} WHERE start_lsn = {lsn})");
        let text = format!(
            "DECLARE @end binary(10) = (SELECT MAX(start_lsn) FROM (SELECT TOP (@P3) start_lsn FROM {COMMITS} \
             WHERE start_lsn >= @P1 AND start_lsn <= @P2 ORDER BY start_lsn) AS w); SELECT @end, {}, {}",
            time("@end"),
            time("@P2")
        );
        let statement = Statement::new(text, [from.into(), newest.into(), Param::Int(transactions as i64)]);
        let read = |row: &mut Columns| Ok((commit(row)?, row.time("lsn_time_mapping.tran_end_time")?));
        let (window_end, time) = decode::one(&mut self.connection, statement, read).await?.unwrap_or_default();
        self.newest = Some(Commit { lsn: newest, time: time.unwrap_or(0) });
        if let Line::Shared(share) = &mut self.connection {
            share.newest = self.newest.filter(|_| time.is_some()).or(share.newest);
        }
        Ok(LogEnd { newest: self.newest, window_end, offset_minutes })
    }

    async fn first_commit(&mut self, search: Search) -> Result<Option<Commit>> {
        let first = |condition: &str| {
            format!("SELECT TOP (1) start_lsn, tran_end_time FROM {COMMITS} WHERE {condition} ORDER BY start_lsn")
        };
        let between = |low: &str, high: &str| {
            format!("tran_end_time >= CAST({low} AS datetime) AND tran_end_time < CAST({high} AS datetime)")
        };
        let statement = match search {
            Search::From(lsn) => Statement::new(first("start_lsn >= @P1"), [lsn.into()]),
            Search::FromTime { time, not_before } => Statement::new(
                first("tran_end_time >= CAST(@P1 AS datetime) AND start_lsn >= @P2"),
                [local_time(time), not_before.into()],
            ),
            // Those in the hour's early half that follow one in its late half. The gap between the
            // halves allows for commits whose times are slightly out of order.
            Search::Repeated { start, end } => {
                let late = format!("SELECT MIN(start_lsn) FROM {COMMITS} WHERE {}", between("@P3", "@P4"));
                let middle = start.midpoint(end);
                let text = first(&format!("{} AND start_lsn > ({late})", between("@P1", "@P2")));
                Statement::new(text, [start, middle - 60_000, middle, end].map(local_time))
            }
        };
        Ok(decode::one(&mut self.connection, statement, commit).await?.flatten())
    }

    async fn positions(&mut self, table: ChangeTable<'_>, commit: Lsn, sequence: Lsn) -> Result<Vec<Position>> {
        let command = if table.has_command_id { "__$command_id" } else { "CAST(NULL AS int)" };
        let text = format!(
            "SELECT {command}, __$operation FROM {} WHERE __$start_lsn = @P1 AND __$seqval = @P2 ORDER BY 1, 2",
            change_table(table.instance)
        );
        let position = |row: &mut Columns| {
            Ok(Position { commit, sequence, command: row.get("__$command_id")?, operation: row.get("__$operation")? })
        };
        decode::all(&mut self.connection, Statement::new(text, [commit.into(), sequence.into()]), position).await
    }

    async fn changed(&mut self, instances: &[&str], from: Lsn, to: Lsn) -> Result<Vec<usize>> {
        let mut text = String::new();
        for (at, instance) in instances.iter().enumerate() {
            let joint = match at {
                0 => "",
                _ if at % TABLES_A_PROBE == 0 => "; ",
                _ => " UNION ALL ",
            };
            let changes = format!("SELECT 1 FROM {} WHERE __$start_lsn BETWEEN @P1 AND @P2", change_table(instance));
            write!(text, "{joint}SELECT {at} WHERE EXISTS ({changes})")?;
        }
        decode::all(&mut self.connection, Statement::new(text, [from.into(), to.into()]), |row| row.get("an index"))
            .await
    }

    /// The row is deleted at once: only its passage through the log matters.
    async fn write_marker(&mut self, run: &str, number: u64) -> Result<()> {
        let text = format!(
            "INSERT INTO dbo.{MARKER} (run, number) VALUES (@P1, @P2); DELETE FROM dbo.{MARKER} WHERE run = @P1"
        );
        self.connection
            .rows(&Statement::new(text, [Param::Text(run.into()), Param::Int(number as i64)]))
            .await
            .map(drop)
    }

    async fn markers(&mut self, instance: &str, run: &str, from: Lsn) -> Result<Vec<(u64, Lsn)>> {
        let text = format!(
            "SELECT number, __$start_lsn FROM {} WHERE __$start_lsn >= @P1 AND __$operation = 2 AND run = @P2 \
             ORDER BY __$start_lsn",
            change_table(instance)
        );
        let marker = |row: &mut Columns| Ok((row.get("lsnpipe_marker.number")?, row.get("__$start_lsn")?));
        decode::all(&mut self.connection, Statement::new(text, [from.into(), Param::Text(run.into())]), marker).await
    }

    async fn scans(&mut self) -> Result<Vec<Scan>> {
        let statement = Statement::new(
            "SELECT session_id, scan_phase, error_count, tran_count, empty_scan_count, latency, log_record_count, \
             end_time FROM sys.dm_cdc_log_scan_sessions WHERE session_id > 0 ORDER BY session_id",
            [],
        );
        let scan = |row: &mut Columns| {
            Ok(Scan {
                session: row.get("dm_cdc_log_scan_sessions.session_id")?,
                phase: row.or_default("scan_phase")?,
                failed: row.or_default("error_count")?,
                transactions: row.or_default("tran_count")?,
                empty_scans: row.or_default("empty_scan_count")?,
                latency_seconds: row.or_default("latency")?,
                log_records: row.or_default("log_record_count")?,
                ended: row.time("end_time")?,
            })
        };
        decode::all(&mut self.connection, statement, scan).await
    }

    /// A failed scan logs its cause, and then an error or two that only point back to it.
    async fn capture_fault(&mut self) -> Result<CaptureFault> {
        let text = "SELECT TOP (3) error_number, error_message FROM sys.dm_cdc_errors ORDER BY entry_time DESC";
        let error = |row: &mut Columns| Ok((row.or_default("error_number")?, row.or_default("error_message")?));
        let mut errors =
            optional(decode::all(&mut self.connection, Statement::new(text, []), error).await)?.unwrap_or_default();
        errors.reverse();
        errors.dedup();
        Ok(CaptureFault { agent_stopped: self.agent_is_running().await? == Some(false), errors })
    }
}

fn commit(row: &mut Columns) -> Result<Option<Commit>> {
    let (lsn, time) = (row.lsn("lsn_time_mapping.start_lsn")?, row.time("lsn_time_mapping.tran_end_time")?);
    Ok(lsn.zip(time).map(|(lsn, time)| Commit { lsn, time }))
}

fn local_time(millis: i64) -> Param {
    let time = Value::Timestamp { seconds: millis.div_euclid(1000), nanos: millis.rem_euclid(1000) as u32 * 1_000_000 };
    Param::Text(time.to_string())
}
