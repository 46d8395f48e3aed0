//! `run`, with its signals and its wait as a standby.

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::args::Run;
use super::progress;
use super::watch::Watch;
use crate::admin::{self, StandbyServer};
use crate::config::Origin;
use crate::pipeline::{Instruction, Pipeline, RunOptions, Running, Standby, Takeover};

pub async fn run(args: Run, may_draw: bool) -> Result<()> {
    args.pipeline.require_whole()?;
    let origin = Origin { plugins: args.plugins, ..args.pipeline.origin() };
    let (mut pipeline, hangups, mut stop) = (origin.load()?, signal(SignalKind::hangup())?, Stop::listen()?);
    let mut lease = None;
    if args.standby {
        let takeover = tokio::select! {
            takeover = stand_by(pipeline, &origin) => takeover?,
            () = stop.signalled() => return Ok(()),
        };
        (pipeline, lease) = (takeover.pipeline, Some(takeover.lease));
    }
    let options = RunOptions {
        until_caught_up: args.until_caught_up,
        discard: args.discard_sink,
        lease: lease.clone(),
        ..RunOptions::default()
    };
    let outcome = host(pipeline, options, origin, (hangups, stop), args.watch, may_draw).await;
    if let Some(lease) = lease {
        lease.release().await;
    }
    outcome
}

async fn stand_by(pipeline: Pipeline, origin: &Origin) -> Result<Takeover> {
    let (address, name) = (pipeline.admin_listen, pipeline.name.clone());
    let standby = Standby::new(pipeline, || origin.load()).await?;
    let server = StandbyServer::start(address, &name, standby.obstacle()).await?;
    let takeover = standby.take_over().await?;
    server.stop().await;
    match &takeover.recovered {
        Some(recovered) => tracing::warn!("this host has taken over\n{}", super::recover::plain(recovered)),
        None => tracing::info!("this host holds the lease"),
    }
    Ok(takeover)
}

async fn host(
    pipeline: Pipeline,
    options: RunOptions,
    origin: Origin,
    (mut hangups, stop): (Signal, Stop),
    watches: bool,
    may_draw: bool,
) -> Result<()> {
    let watch = watches.then(|| Watch::new(&origin, &pipeline));
    let host = Running::start(pipeline, options).await?;
    tokio::spawn(stop.attend(host.clone()));
    tokio::spawn(progress::show(host.clone(), may_draw));
    if let Some(watch) = watch {
        tokio::spawn(watch.follow(host.clone(), origin.clone()));
    }
    let served = admin::serve(host.clone(), origin.clone()).await.inspect_err(|_| host.stop());
    let reloading = host.clone();
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            reload(&reloading, &origin).await;
        }
    });
    let finished = host.finish().await;
    let _ = super::logs::BARS.clear();
    served.and(finished)
}

pub struct Stop(Signal, Signal);

impl Stop {
    /// From here on, SIGINT and SIGTERM wait for `attend`.
    pub fn listen() -> Result<Self> {
        Ok(Stop(signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?))
    }

    pub async fn signalled(&mut self) {
        tokio::select! { _ = self.0.recv() => {}, _ = self.1.recv() => {} }
    }

    /// The first signal stops cleanly. A second stops at once, as a crash would.
    pub async fn attend(mut self, host: Running) {
        self.signalled().await;
        tracing::info!("stopping");
        host.stop();
        self.signalled().await;
        std::process::exit(1);
    }
}

pub async fn reload(host: &Running, origin: &Origin) {
    let changed =
        async { host.change(Instruction::Reload { pipeline: origin.load()?.into(), discard: Vec::new() }).await };
    match changed.await {
        Ok(swapped) => swapped.note.into_iter().for_each(|note| tracing::warn!("{note}")),
        Err(error) => tracing::error!("not reloaded: {error:#}"),
    }
}
