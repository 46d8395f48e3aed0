//! A pipeline whose one sink is this process.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Context;
use tokio::runtime::Runtime;
use tokio::sync::{mpsc, oneshot};

use super::host::{Host, RunOptions};
use super::runtime;
use super::sink::Handoff;
use super::spec::{OnFailure, OnStale, Pipeline};
use crate::plugin::{Delivery, Fault};
use crate::store::Folder;

pub struct Embedded {
    host: Arc<Host>,
    deliveries: mpsc::Receiver<Handoff>,
    unconfirmed: Option<oneshot::Sender<Result<(), Fault>>>,
    finishing: Option<tokio::task::JoinHandle<anyhow::Result<()>>>,
    runtime: Runtime,
    _scratch: Option<tempfile::TempDir>,
}

impl Embedded {
    pub fn start(mut pipeline: Pipeline, state_dir: Option<PathBuf>, until_caught_up: bool) -> anyhow::Result<Self> {
        anyhow::ensure!(!pipeline.has_units(), "this reads one database, and the pipeline has many");
        // Its plugins are already as the whole pipeline has them, and its state is apart.
        (pipeline.unit, pipeline.databases, pipeline.pools, pipeline.source.pool) = (None, None, None, None);
        // The pipeline's own host may still need a capture instance that this one doesn't.
        pipeline.source.follows_schema = false;
        let scratch = state_dir.is_none().then(tempfile::tempdir).transpose()?;
        pipeline.state =
            Folder(state_dir.or(scratch.as_ref().map(|scratch| scratch.path().into())).unwrap_or_default());
        (pipeline.is_embedded, pipeline.on_failure, pipeline.on_stale) = (true, OnFailure::Exit, OnStale::Warn);
        pipeline.stages.retain(|stage| stage.sink.is_none());
        let (runtime, (consumer, deliveries)) = (runtime()?, mpsc::channel(1));
        let host = runtime.block_on(Host::start(
            pipeline,
            RunOptions { until_caught_up, consumer: Some(consumer), ..RunOptions::default() },
        ))?;
        let finishing = host.clone();
        let finishing = Some(runtime.spawn(async move { finishing.finish().await }));
        Ok(Embedded { host, deliveries, unconfirmed: None, finishing, runtime, _scratch: scratch })
    }

    /// Runs something beside the pipeline.
    pub fn attend<F: Future<Output = ()> + Send + 'static>(&self, task: impl FnOnce(Arc<Host>) -> F) {
        self.runtime.spawn(task(self.host.clone()));
    }

    /// Asking for another confirms the one before.
    pub fn next(&mut self) -> anyhow::Result<Option<Arc<Delivery>>> {
        self.confirm();
        let Some(finishing) = &mut self.finishing else { return Ok(None) };
        let next = self.runtime.block_on(async {
            tokio::select! {
                Some(handoff) = self.deliveries.recv() => Ok(handoff),
                ended = finishing => Err(ended),
            }
        });
        match next {
            Ok(Handoff { delivery, done }) => {
                self.unconfirmed = Some(done);
                Ok(Some(delivery))
            }
            Err(ended) => {
                self.finishing = None;
                ended.context("the pipeline panicked")?.map(|()| None)
            }
        }
    }

    /// False where it was stopped first.
    pub fn reached_its_end(&self) -> bool {
        self.host.reached_its_end()
    }

    fn confirm(&mut self) {
        self.unconfirmed.take().map(|done| done.send(Ok(())));
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.host.stop();
        self.unconfirmed = None;
        self.deliveries.close();
        while self.deliveries.try_recv().is_ok() {}
        self.finishing.take().map(|finishing| self.runtime.block_on(finishing));
    }
}
