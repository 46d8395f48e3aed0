//! The commands. Events go to standard output; logs and progress go to standard error.

mod args;
mod building;
mod check;
mod control;
mod kit;
mod logs;
mod plan;
mod prepare;
mod progress;
mod recording;
mod recover;
mod run;
mod scaffold;
mod status;
mod tail;
mod testing;
mod units;
mod verify;
mod versions;
mod watch;

use std::io::Write;
use std::process::ExitCode;

use anyhow::Result;
use args::{Cli, Command, DeadLetters, Output, Plugin};
use clap::{CommandFactory, Parser};

use crate::admin::Control;
use crate::config;
use crate::pipeline::{self, AutoRollback, Invalid, runtime};

/// Parses the command line and runs it.
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let json_logs = cli.log_format == "json";
    // These run a pipeline of their own, whose fence and progress are not the user's.
    let looks_only = matches!(cli.command, Command::Tail(_) | Command::Verify(_));
    logs::start(cli.log_level.as_deref().unwrap_or(if looks_only { "warn" } else { "info" }), json_logs);
    let Err(error) = execute(cli.command, json_logs) else { return ExitCode::SUCCESS };
    if json_logs {
        tracing::error!("{error:#}")
    } else {
        _ = writeln!(std::io::stderr(), "error: {error:#}")
    }
    ExitCode::from(if error.is::<Invalid>() { 2 } else { 1 })
}

fn execute(command: Command, json_logs: bool) -> Result<()> {
    match command {
        Command::Run(args) => block_on(run::run(args, !json_logs)),
        Command::Init(args) => block_on(prepare::init(args)),
        Command::Import { file, offset } => say(config::import(&file, offset.as_deref())?.trim_end()),
        Command::Check { pipeline, output } => block_on(check::check(&pipeline, output)),
        Command::Setup(args) => block_on(prepare::setup(args)),
        Command::Tail(args) => tail::tail(args),
        Command::Status { pipeline, watch, output } => status::status(&pipeline, watch, output),
        Command::Open { pipeline, no_browser } => control::open(&pipeline, no_browser),
        Command::Reload { pipeline, discard_sink, output } => {
            control::change(&pipeline, Control::Reload { discard: discard_sink }, output)
        }
        Command::Plan { pipeline, output } => block_on(plan::plan(&pipeline, output)),
        Command::Resume { pipeline, name } => control::resume(&pipeline, name),
        Command::Resync { pipeline, tables, sink, stale, accept } => control::command(
            &pipeline,
            pipeline::Command::Resync(pipeline::Resync { tables, sink, only_stale: stale, accept }),
        ),
        Command::Resnapshot { pipeline, tables, truncate, .. } => {
            control::command(&pipeline, pipeline::Command::Resnapshot { tables, truncate })
        }
        Command::Backup { pipeline, file } => recover::backup(&pipeline, &file),
        Command::Recover(args) => block_on(recover::recover(args)),
        Command::Verify(args) => verify::verify(args),
        Command::Plugin(Plugin::New { name, lang, role }) => scaffold::new(&name, lang, role),
        Command::Plugin(Plugin::Build { dir }) => building::build(&dir),
        Command::Plugin(Plugin::Test(args)) => block_on(testing::test(args)),
        Command::Plugin(Plugin::List { output }) => testing::list(output),
        Command::Plugin(Plugin::Inspect { plugin, output }) => testing::inspect(&plugin, output),
        Command::Plugin(Plugin::Swap { pipeline, name, plugin, config, auto_rollback, with_state, output }) => {
            let config = config.as_deref().map(testing::config).transpose()?;
            let auto_rollback = auto_rollback.map(|within| AutoRollback { within, with_state });
            control::change(
                &pipeline,
                Control::Swap { name, code: testing::code(&plugin)?, config, auto_rollback },
                output,
            )
        }
        Command::Plugin(Plugin::Rollback { pipeline, name, with_state, output }) => {
            control::change(&pipeline, Control::Rollback { name, with_state }, output)
        }
        Command::Plugin(Plugin::History { pipeline, output }) => versions::history(&pipeline, output),
        Command::Plugin(Plugin::State(command)) => versions::state(command),
        Command::Plugin(Plugin::Push { plugin, address, output }) => versions::push(&plugin, &address, output),
        Command::DeadLetters(DeadLetters::List { pipeline, output }) => control::list_letters(&pipeline, output),
        Command::DeadLetters(DeadLetters::Replay { pipeline, ids }) => {
            control::command(&pipeline, pipeline::Command::Replay(ids))
        }
        Command::DeadLetters(DeadLetters::Drop { pipeline, ids, .. }) => {
            control::command(&pipeline, pipeline::Command::Drop(ids))
        }
        Command::Schema => say(format!("{:#}", config::schema()?)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "lsnpipe", &mut script);
            say(String::from_utf8_lossy(&script))
        }
    }
}

fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime()?;
    let outcome = runtime.block_on(work);
    // A compile or a name lookup may still be running, and nothing needs its result.
    runtime.shutdown_background();
    outcome
}

/// `println!` would panic where the reader has gone.
fn say(line: impl std::fmt::Display) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}

impl Output {
    fn show<T: serde::Serialize>(self, report: &T, plain: impl FnOnce(&T) -> String) -> Result<()> {
        if self.json { say(serde_json::to_string(report)?) } else { say(plain(report).trim_end()) }
    }
}

/// Pads each column to its widest cell.
fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    let width = |at: usize| rows.iter().map(|row| console::measure_text_width(&row[at])).max().unwrap_or(0);
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let cell = |(cell, &width): (&String, &usize)| {
        console::pad_str(cell, width + 2, console::Alignment::Left, None).into_owned()
    };
    rows.iter().map(|row| row.iter().zip(&widths).map(cell).collect::<String>().trim_end().to_owned() + "\n").collect()
}
