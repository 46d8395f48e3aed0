//! What the set must know of a unit that it is told to run.

use futures_util::future::LocalBoxFuture;

use crate::pipeline::problem::{Part, Problem};
use crate::pipeline::spec::Pipeline;

pub trait Member: Send + Sync + 'static {
    /// Its name is unique in the set, whatever its case.
    fn part(&self) -> Part;

    /// Makes the pipeline read this unit's share of the source. Its state folder and receipts are seen to.
    fn narrow(&self, pipeline: &mut Pipeline);

    /// Whether it stays under a reloaded pipeline file. One that doesn't is spared the reload.
    fn stays(&self, _whole: &Pipeline) -> bool {
        true
    }

    /// Whether another host can take it over and leave the rest. It is then started again, unless it has left.
    fn moves_alone(&self) -> bool {
        false
    }

    /// Runs before each start, where blocking is allowed. A problem is retried, or is `on-failure`'s.
    fn prepare<'a>(&'a self, _own: &'a Pipeline) -> LocalBoxFuture<'a, Result<(), Problem>> {
        Box::pin(async { Ok(()) })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Leaving {
    /// It reads no more, and stops once its sinks have all that is in its outbox. Its state stays.
    Drained,
    /// It stops now. Its state stays.
    Stopped,
}

impl Pipeline {
    pub fn for_member(&self, member: &std::sync::Arc<dyn Member>) -> Pipeline {
        let (part, member) = (member.part(), member.clone());
        self.for_unit(&part, &(std::sync::Arc::new(move |pipeline: &mut Pipeline| member.narrow(pipeline)) as _))
    }
}
