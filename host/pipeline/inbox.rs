//! What others ask of the writer, since nobody else may write the state file.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{mpsc, oneshot};

use super::command::Command;
use super::ledger::{CopyId, Response};
use super::stage::Stage;
use super::versions::{History, LoadedPipeline};
use crate::store::DeadLetter;

pub type Reply<T> = oneshot::Sender<Result<T>>;

pub enum Message {
    Install(Box<Install>, Reply<Installed>),
    Command(Command, Reply<String>),
    /// From a sink, with the event's id.
    DeadLetter(Box<DeadLetter>, String, Reply<()>),
    /// From a sink that has found these copies wrong at this entry.
    Stale {
        copies: Vec<CopyId>,
        sequence: i64,
        reason: String,
        response: Response,
        reply: Reply<()>,
    },
    /// Read no more, and end once the outbox is delivered.
    Drain,
    Finish,
}

impl Message {
    pub fn is_operators(&self) -> bool {
        matches!(self, Message::Install(..) | Message::Command(..))
    }
}

pub struct Install {
    pub pipeline: Arc<LoadedPipeline>,
    /// A stage with no instance takes over the running one of its name.
    pub stages: Vec<Stage>,
    pub history: History,
}

pub struct Installed {
    /// The last commit that the old plugins handled.
    pub after: String,
    pub pause: Duration,
    /// The last entry of the outbox, where the source has yet to announce its tables after it.
    pub unannounced: Option<i64>,
    /// To be freed away from the data path.
    pub retired: Vec<Stage>,
}

#[derive(Clone)]
pub struct Inbox(pub mpsc::UnboundedSender<Message>);

impl Inbox {
    /// Returns once the outcome is committed.
    pub async fn ask<T>(&self, message: impl FnOnce(Reply<T>) -> Message) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        let _ = self.0.send(message(reply));
        outcome.await.context("the pipeline is stopping")?
    }
}
