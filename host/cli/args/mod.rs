//! The commands and their flags.

mod common;
mod plugin;

use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};
pub use common::{Output, PipelineArgs};
pub use plugin::{Language, Plugin, State, StateOf, Template, Test};

/// SQL Server change data capture through WebAssembly plugins
#[derive(Parser)]
#[command(
    name = "lsnpipe",
    version,
    after_help = "Getting started:
  export MSSQL_PASSWORD=... MSSQL_ADMIN_PASSWORD=...
  lsnpipe init --hostname db --database-name shop --username lsnpipe --admin-user sa --output shop.toml
  lsnpipe setup shop.toml --admin-user sa --apply
  lsnpipe check shop.toml
  lsnpipe run shop.toml"
)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// How much to log; the default is info
    #[arg(long, global = true, value_parser = ["error", "warn", "info", "debug", "trace"], help_heading = "Logging")]
    pub log_level: Option<String>,
    /// Plain lines, or one JSON object a line
    #[arg(long, global = true, default_value = "plain", value_parser = ["plain", "json"], help_heading = "Logging")]
    pub log_format: String,
}

#[derive(Subcommand)]
pub enum Command {
    /// Runs a pipeline: the snapshot, then the stream
    #[command(after_help = "Examples:
  lsnpipe run shop.toml
  lsnpipe run shop.toml --plugin ./redact.wasm --watch
  lsnpipe run job.sql --set source.hostname=db2 --until-caught-up")]
    Run(Run),
    /// Writes a pipeline file from a live database
    #[command(after_help = "Example:
  MSSQL_PASSWORD=... lsnpipe init --hostname db --database-name shop --username lsnpipe --output shop.toml")]
    Init(Init),
    /// Prints the pipeline for a Flink SQL job or a Debezium connector configuration
    #[command(after_help = "Examples:
  lsnpipe import job.sql > shop.toml
  lsnpipe import connector.json --offset offsets.json > shop.toml")]
    Import {
        /// A Flink job (.sql), or a Debezium connector's JSON, properties or Strimzi YAML
        file: PathBuf,
        /// Debezium's stored offset, to carry on from with no new snapshot
        #[arg(long, value_name = "FILE")]
        offset: Option<PathBuf>,
    },
    /// Lists every problem at once, each with its fix
    #[command(after_help = "Example:\n  lsnpipe check shop.toml")]
    Check {
        #[command(flatten)]
        pipeline: PipelineArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Prints, or runs, the T-SQL that enables CDC, the grants and the marker table
    #[command(after_help = "Examples:
  lsnpipe setup shop.toml > for-the-dba.sql
  MSSQL_ADMIN_PASSWORD=... lsnpipe setup shop.toml --admin-user sa --apply")]
    Setup(Setup),
    /// Shows events, touching no state and no sink
    #[command(after_help = "Examples:
  lsnpipe tail shop.toml --limit 10
  lsnpipe tail shop.toml --raw --limit 1000 --record sample.recording")]
    Tail(Tail),
    /// Shows what is wrong, the copies, lag, sinks and plugin versions
    #[command(after_help = "Example:\n  lsnpipe status shop.toml --watch")]
    Status {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Shows it again every second
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Opens the running host's status page, and prints its address, which works once
    #[command(after_help = "Example:\n  lsnpipe open shop.toml")]
    Open {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Only prints the address
        #[arg(long)]
        no_browser: bool,
    },
    /// Applies the file's changes to the running host, as SIGHUP does
    #[command(after_help = "Example:\n  lsnpipe reload shop.toml")]
    Reload {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// Confirms removing a sink that has entries undelivered
        #[arg(long, value_name = "NAME")]
        discard_sink: Vec<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Shows what a start or a reload would do, and changes nothing
    #[command(after_help = "Example:\n  lsnpipe plan shop.toml")]
    Plan {
        #[command(flatten)]
        pipeline: PipelineArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Tries a paused part again
    #[command(after_help = "Example:\n  lsnpipe resume shop.toml warehouse")]
    Resume {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// A database, table, plugin or sink; the default is all of them
        name: Option<String>,
    },
    /// Makes copies right in place, while they are being read
    #[command(after_help = "Examples:
  lsnpipe resync shop.toml --stale
  lsnpipe resync shop.toml dbo.orders --sink warehouse")]
    Resync {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// As the source or the plugins name them; the default is all
        #[arg(value_name = "TABLE")]
        tables: Vec<String>,
        /// Only this sink's copies
        #[arg(long, value_name = "NAME")]
        sink: Option<String>,
        /// Only those that are stale
        #[arg(long)]
        stale: bool,
        /// Declares them complete as they are, and reads nothing
        #[arg(long)]
        accept: bool,
    },
    /// Sends tables' rows again to every sink; `resync` also deletes those that are gone
    #[command(after_help = "Example:\n  lsnpipe resnapshot shop.toml dbo.orders --truncate")]
    Resnapshot {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// As schema.table
        #[arg(value_name = "TABLE", required_unless_present = "all")]
        tables: Vec<String>,
        /// Every table
        #[arg(long, conflicts_with = "tables")]
        all: bool,
        /// Empties the table downstream first
        #[arg(long)]
        truncate: bool,
    },
    /// Compares a SQL sink's tables with the source
    #[command(after_help = "Examples:\n  lsnpipe verify shop.toml\n  lsnpipe verify shop.toml --repair")]
    Verify(Verify),
    /// Copies the state to one file, whether or not a host is running
    #[command(after_help = "Example:\n  lsnpipe backup shop.toml /backups/shop.backup")]
    Backup {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// With many databases, a folder. Like the state folder, it can hold unmasked rows
        file: PathBuf,
    },
    /// Makes a lost or outdated state folder again, from what the targets hold
    #[command(
        after_help = "Examples:\n  lsnpipe recover shop.toml\n  lsnpipe recover shop.toml --from /backups/shop.backup"
    )]
    Recover(Recover),
    /// Writes, builds, tests and swaps plugins
    #[command(
        subcommand,
        after_help = "Example:
  lsnpipe plugin new shout --lang rust
  lsnpipe plugin build shout
  lsnpipe plugin test shout/shout.wasm --input shout/events.jsonl
  lsnpipe plugin swap shop.toml hide-email shout/shout.wasm"
    )]
    Plugin(Plugin),
    /// Lists, replays or drops the events that plugins set aside
    #[command(subcommand, after_help = "Example:\n  lsnpipe dead-letters replay shop.toml 7 8")]
    DeadLetters(DeadLetters),
    /// Prints the pipeline file's JSON Schema, for editors
    #[command(after_help = "Example:
  lsnpipe schema > lsnpipe.schema.json
Then begin the pipeline file with this line:
  #:schema ./lsnpipe.schema.json")]
    Schema,
    /// Prints completions for a shell
    #[command(after_help = "Example:\n  lsnpipe completions bash > /etc/bash_completion.d/lsnpipe")]
    Completions { shell: clap_complete::Shell },
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub pipeline: PipelineArgs,
    /// Adds a plugin: a bundled name, a script or a .wasm file, then =JSON for its configuration
    #[arg(long = "plugin", value_name = "X[=JSON]")]
    pub plugins: Vec<String>,
    /// Reloads whenever the pipeline file or a plugin's file changes
    #[arg(long)]
    pub watch: bool,
    /// Exits once the snapshot is done and all that was committed before the start is delivered
    #[arg(long)]
    pub until_caught_up: bool,
    /// Confirms removing a sink that has entries undelivered
    #[arg(long, value_name = "NAME")]
    pub discard_sink: Vec<String>,
    /// Runs only while this host holds the pipeline's lease, and waits for it otherwise. Give it to every host
    #[arg(long)]
    pub standby: bool,
}

#[derive(Args)]
pub struct Recover {
    #[command(flatten)]
    pub pipeline: PipelineArgs,
    /// A backup, for plugin state, swapped plugins, dead letters and sinks that keep no receipts
    #[arg(long, value_name = "FILE")]
    pub from: Option<PathBuf>,
    /// Goes on though a sink's position is not known, so that it may miss changes
    #[arg(long)]
    pub accept_gap: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Init {
    #[arg(long, visible_alias = "host", default_value = "localhost")]
    pub hostname: String,
    #[arg(long)]
    pub port: Option<u16>,
    /// Its password is read from MSSQL_PASSWORD
    #[arg(long, visible_alias = "user")]
    pub username: String,
    /// Looks at the database as this login, with the password in MSSQL_ADMIN_PASSWORD or the Entra token in MSSQL_ADMIN_TOKEN
    #[arg(long, value_name = "LOGIN")]
    pub admin_user: Option<String>,
    #[arg(long, visible_alias = "database")]
    pub database_name: String,
    /// A table to capture; the default is those with CDC, or else all
    #[arg(long, visible_alias = "table")]
    pub table_name: Vec<String>,
    /// Accepts a self-signed certificate
    #[arg(long)]
    pub trust_server_certificate: bool,
    /// Sets any other key of [source]
    #[arg(long = "set", value_name = "KEY=VALUE")]
    pub overrides: Vec<String>,
    /// The file to write; - is standard output
    #[arg(short, long, default_value = "pipeline.toml")]
    pub output: PathBuf,
}

#[derive(Args)]
pub struct Setup {
    #[command(flatten)]
    pub pipeline: PipelineArgs,
    /// Runs the script
    #[arg(long)]
    pub apply: bool,
    /// Connects as this login, with the password in MSSQL_ADMIN_PASSWORD or the Entra token in MSSQL_ADMIN_TOKEN
    #[arg(long, value_name = "LOGIN")]
    pub admin_user: Option<String>,
    /// The login to grant to; the default is the pipeline's
    #[arg(long, value_name = "LOGIN")]
    pub grant_to: Option<String>,
    /// A role to gate the changes with
    #[arg(long)]
    pub role: Option<String>,
    /// A filegroup for the change tables
    #[arg(long)]
    pub filegroup: Option<String>,
    /// The default is to ask the server
    #[arg(long, value_parser = ["sql-server", "rds", "azure"])]
    pub platform: Option<String>,
}

#[derive(Args)]
pub struct Verify {
    #[command(flatten)]
    pub pipeline: PipelineArgs,
    /// Mends the rows that differ
    #[arg(long)]
    pub repair: bool,
    /// Leaves a column out of the comparison
    #[arg(long, value_name = "COLUMN")]
    pub skip: Vec<String>,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Tail {
    #[command(flatten)]
    pub pipeline: PipelineArgs,
    /// Stops after this many events
    #[arg(long, value_name = "N")]
    pub limit: Option<usize>,
    /// Also saves them, with their exact types, for `plugin test`
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Leaves out the pipeline's plugins, masks included
    #[arg(long)]
    pub raw: bool,
}

#[derive(Subcommand)]
pub enum DeadLetters {
    /// Shows them, oldest first
    List {
        #[command(flatten)]
        pipeline: PipelineArgs,
        #[command(flatten)]
        output: Output,
    },
    /// Sends each one's current row, or its delete, through the pipeline again
    Replay {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// The default is all of them
        ids: Vec<i64>,
    },
    /// Forgets them for good
    Drop {
        #[command(flatten)]
        pipeline: PipelineArgs,
        /// As `list` shows them
        #[arg(required_unless_present = "all")]
        ids: Vec<i64>,
        /// Every one
        #[arg(long, conflicts_with = "ids")]
        all: bool,
    },
}
