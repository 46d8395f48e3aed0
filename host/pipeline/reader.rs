//! Runs the source under the supervisor.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tracing::Instrument;

use super::problem::{Cause, Problem};
use super::spec::Pipeline;
use super::supervisor::Supervisor;
use crate::source::{Engine, Link, Phase, Request, Source, State, Status, Window, kafka};

/// How soon a source that has connected again is seen to be running.
const RECOVERY_CHECK: Duration = Duration::from_millis(50);

pub enum Read {
    Window(Box<Window>),
    /// There is nothing more to read.
    Finished,
    /// It has been reported. The source is to start again at the database's next turn.
    Failed,
}

/// Dropping it stops the source.
pub struct Reader {
    windows: mpsc::Receiver<Window>,
    requests: mpsc::UnboundedSender<(i64, Request)>,
    task: JoinHandle<Read>,
}

/// What every start of the source shares.
#[derive(Clone)]
pub struct ReaderSetup {
    pub supervisor: Arc<Supervisor>,
    pub status: Arc<Mutex<Status>>,
    pub until_caught_up: bool,
}

impl ReaderSetup {
    /// It reads any secret files anew.
    pub fn start(&self, pipeline: &Pipeline, state: State, pending: Vec<(i64, Request)>) -> Reader {
        let pipeline = pipeline.with_fresh_secrets().within_its_share();
        let ((windows, received), (requests, asked)) = (mpsc::channel(2), mpsc::unbounded_channel());
        pending.into_iter().for_each(|request| _ = requests.send(request));
        let link = Link {
            windows: windows.clone(),
            requests: asked,
            status: self.status.clone(),
            spill_folder: pipeline.state.spill(),
            until_caught_up: self.until_caught_up,
        };
        let has_connected = {
            let mut status = self.status.lock();
            status.phase = Phase::Starting;
            !status.fence.is_empty()
        };
        let task = match pipeline.kafka.clone() {
            Some(options) => self.spawn(kafka::Engine::new(options, state, link), pipeline, windows),
            None => {
                let retries = has_connected || !self.supervisor.exits();
                self.spawn(Engine::new(pipeline.source.clone(), state, link, retries), pipeline, windows)
            }
        };
        Reader { windows: received, requests, task }
    }

    fn spawn(&self, source: impl Source, pipeline: Pipeline, windows: mpsc::Sender<Window>) -> JoinHandle<Read> {
        tokio::spawn(self.clone().supervise(source, pipeline, windows).in_current_span())
    }

    async fn supervise(self, mut source: impl Source, pipeline: Pipeline, windows: mpsc::Sender<Window>) -> Read {
        let (supervisor, part) = (&self.supervisor, pipeline.database());
        let recovered = async || {
            while supervisor.is_failing(&part) {
                tokio::time::sleep(RECOVERY_CHECK).await;
                if matches!(self.status.lock().phase, Phase::Snapshot | Phase::Stream) {
                    supervisor.working(&part);
                }
            }
            std::future::pending().await
        };
        let rotated = || pipeline.with_fresh_secrets().source_digest != pipeline.source_digest;
        loop {
            let error = tokio::select! {
                outcome = source.read() => match outcome {
                    Ok(()) => break supervisor.working(&part),
                    Err(_) if windows.is_closed() => return Read::Failed,
                    Err(error) => error,
                },
                () = recovered() => continue,
            };
            let retries = source.may_pass(&error) || rotated();
            supervisor.failed(
                &part,
                Problem::new(if retries { Cause::SourceUnreachable } else { Cause::SourceRefused }, &error),
            );
            if retries {
                supervisor.turn(&part).await;
            }
            if !retries || rotated() {
                return Read::Failed;
            }
        }
        Read::Finished
    }
}

impl Reader {
    pub async fn next(&mut self) -> anyhow::Result<Read> {
        match self.windows.recv().await {
            Some(window) => Ok(Read::Window(window.into())),
            None => Ok((&mut self.task).await?),
        }
    }

    pub fn has_more(&self) -> bool {
        !self.windows.is_empty()
    }

    pub fn ask(&self, request: (i64, Request)) {
        let _ = self.requests.send(request);
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.task.abort();
    }
}
