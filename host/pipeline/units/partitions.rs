//! A unit for each partition that the consumer group gives this worker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::{LocalBoxFuture, join_all};
use tokio::sync::{mpsc, oneshot};

use super::member::{Leaving, Member};
use super::set::{Units, blocking};
use super::stored::{StoredUnit, stored_units};
use crate::pipeline::command::Command;
use crate::pipeline::host::Host;
use crate::pipeline::problem::{Cause, Part, PartKind, Problem};
use crate::pipeline::recovery::take_partition;
use crate::pipeline::spec::Pipeline;
use crate::pipeline::supervisor::Ending;
use crate::pipeline::unit::key_of;
use crate::pipeline::worker;
use crate::source::kafka::{self, Partition, Rebalance, Unreachable};
use crate::store::Store;

const COMMIT_EVERY: Duration = Duration::from_secs(1);
/// For a last commit, and for leaving the group. Without either, the next worker only starts later or further back.
const PATIENCE: Duration = Duration::from_secs(5);

impl Member for Partition {
    fn part(&self) -> Part {
        PartKind::Database.named(&self.to_string())
    }

    fn narrow(&self, pipeline: &mut Pipeline) {
        pipeline.source.server.database = self.to_string();
        if let Some(own) = &mut pipeline.kafka {
            (own.topics, own.patterns, own.partition) = (vec![self.topic.clone()], Vec::new(), Some(self.clone()));
        }
    }

    fn prepare<'a>(&'a self, own: &'a Pipeline) -> LocalBoxFuture<'a, Result<(), Problem>> {
        Box::pin(async { take_partition(&own.with_fresh_secrets()).await })
    }

    fn moves_alone(&self) -> bool {
        true
    }
}

/// Fails while the brokers can't be asked.
fn brokers() -> Part {
    PartKind::Server.named("Kafka")
}

/// Joins the group in the background, and stays in it until the set ends.
pub fn follow(units: Arc<Units>, until_caught_up: bool) {
    units.supervisor.enlist(PartKind::Server, [brokers().name].into_iter());
    left(&units).iter().for_each(|unit| tidy(&units, &unit.part));
    let attending = units.attendants.subscribe();
    tokio::spawn(async move {
        tokio::select! {
            () = admit(&units, until_caught_up) => {}
            () = units.supervisor.ended() => {}
        }
        while units.supervisor.ending().is_none() {
            Session::run(&units).await.unwrap_or_else(|error| units.supervisor.abort(error));
        }
        drop(attending);
    });
}

/// A worker that would be refused each partition must not take any from the others.
async fn admit(units: &Units, until_caught_up: bool) {
    let examine = async || {
        let pipeline = units.pipeline().spec.with_fresh_secrets();
        let sampled = blocking(async move || worker::examine(&pipeline).await).await??;
        ensure!(!sampled.topics.is_empty() || !until_caught_up, "none of its topics exists");
        sampled.survey.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        sampled.refusal()
    };
    while let Err(error) = examine().await {
        let may_pass = error.is::<Unreachable>() && !units.supervisor.exits();
        let cause = if may_pass { Cause::SourceUnreachable } else { Cause::SourceRefused };
        units.supervisor.failed(&brokers(), Problem::new(cause, error));
        units.supervisor.turn(&brokers()).await;
    }
    units.supervisor.working(&brokers());
}

/// Discards the outbox of a partition that is not being read. Its dead letters stay, until they are dropped.
fn tidy(units: &Units, part: &Part) {
    let folder = units.pipeline().spec.state.of_unit(&key_of(&part.name));
    let discard = || {
        let letters = Store::read_or_empty(&folder)?.count_dead_letters()?;
        if letters == 0 {
            return units.discard_state(part);
        }
        tracing::warn!("this worker keeps {letters} dead letters of {}, whoever reads it now", part.name);
        let Some(lock) = folder.lock()? else { return Ok(()) };
        let store = Store::open(&folder, &lock)?;
        store.forget_progress().and_then(|()| store.commit())
    };
    // Only space is at stake, since a takeover discards it too.
    discard().unwrap_or_else(|error| tracing::warn!("{error:#}"));
}

/// The partitions that have left dead letters here.
pub fn left(units: &Units) -> Vec<StoredUnit> {
    let whole = &units.pipeline().spec;
    let stored = whole.kafka.as_ref().and_then(|_| stored_units(&whole.state).ok()?).unwrap_or_default();
    stored.into_iter().filter(|unit| units.seat(&unit.part.name).is_err()).collect()
}

pub fn command_left(unit: &StoredUnit, command: &Command) -> Result<String> {
    let lock = unit.folder.lock()?.context("the partition has just come back. Try again")?;
    command.carry_out_stopped(&Store::open(&unit.folder, &lock)?)
}

/// One stay in the group. It ends with the set, or when the pipeline has other brokers or topics.
struct Session<'a> {
    units: &'a Arc<Units>,
    member: kafka::Member,
    /// With the offset that was last committed for each.
    held: BTreeMap<Partition, Option<i64>>,
}

impl Session<'_> {
    async fn run(units: &Arc<Units>) -> Result<()> {
        let options = || units.pipeline().spec.with_fresh_secrets().kafka.context("its source is not Kafka");
        let (joined, (tell, mut rebalances), (done, gone)) =
            (options()?, mpsc::unbounded_channel(), oneshot::channel());
        let mut session = Session { units, member: kafka::Member::new(&joined, tell)?, held: BTreeMap::new() };
        let (member, own, told) = (session.member.clone(), joined.clone(), units.clone());
        std::thread::Builder::new().name("group".into()).spawn(move || {
            let outcome = member.attend(&own, |trouble| match trouble {
                Some(why) => told.supervisor.failed(&brokers(), Problem::new(Cause::SourceUnreachable, why)),
                None => told.supervisor.working(&brokers()),
            });
            outcome.unwrap_or_else(|error| told.supervisor.abort(error));
            member.close();
            let _ = done.send(());
        })?;
        let (mut ticks, mut reloads) = (tokio::time::interval(COMMIT_EVERY), units.whole.subscribe());
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let serve = async {
            loop {
                tokio::select! {
                    biased;
                    () = units.supervisor.ended() => break,
                    Some(rebalance) = rebalances.recv() => match rebalance {
                        Rebalance::Given(partitions) => session.take(partitions)?,
                        Rebalance::Taken(partitions, _waiting) => session.give_up(partitions).await,
                    },
                    () = units.all_done() => units.supervisor.end(Ending::CaughtUp),
                    _ = reloads.changed() => if !options()?.joins_as(&joined) { break },
                    _ = ticks.tick() => {
                        // A secret file may have been renewed.
                        if units.supervisor.is_failing(&brokers()) && !options()?.joins_as(&joined) {
                            break;
                        }
                        let hosts = session.hosts(session.held.keys());
                        session.commit(hosts).await
                    }
                }
            }
            anyhow::Ok(())
        };
        let served = serve.await;
        let all = session.held.keys().cloned().collect();
        session.give_up(all).await;
        session.member.leave();
        drop((session, rebalances));
        let _ = tokio::time::timeout(PATIENCE, gone).await;
        served
    }

    fn take(&mut self, partitions: Vec<Partition>) -> Result<()> {
        for partition in partitions {
            if self.held.insert(partition.clone(), None).is_none() && !self.units.add(Arc::new(partition.clone())) {
                return Err(anyhow!(
                    "{} differs from another topic only by case. Give it a group of its own",
                    partition.topic
                ));
            }
        }
        Ok(())
    }

    fn hosts<'a>(&self, partitions: impl Iterator<Item = &'a Partition>) -> Vec<(Partition, Arc<Host>)> {
        let host = |partition: &Partition| self.units.seat(&partition.to_string()).ok()?.host();
        partitions.filter_map(|partition| Some((partition.clone(), host(partition)?))).collect()
    }

    async fn give_up(&mut self, partitions: Vec<Partition>) {
        let (hosts, units) = (self.hosts(partitions.iter()), self.units);
        let remove = |partition: &Partition| units.remove(&partition.to_string(), Leaving::Stopped);
        // A set that is ending stops its units by itself, and keeps their state for `status`.
        let are_removed = tokio::select! {
            biased;
            () = units.stopped() => false,
            _ = async { join_all(partitions.iter().map(remove)).await }, if units.supervisor.ending().is_none() => true,
        };
        self.commit(hosts).await;
        for partition in partitions {
            if self.held.remove(&partition).is_some() && are_removed {
                tracing::info!("no longer reading {partition}");
                tidy(units, &partition.part());
            }
        }
    }

    /// Only what every sink has been delivered.
    async fn commit(&mut self, hosts: Vec<(Partition, Arc<Host>)>) {
        let delivered = |(partition, host): (_, Arc<Host>)| Some((partition, host.outbox().delivered()?.offset()));
        let mut offsets: Vec<_> = hosts.into_iter().filter_map(delivered).collect();
        offsets.retain(|(partition, offset)| self.held.get(partition) != Some(&Some(*offset)));
        if offsets.is_empty() {
            return;
        }
        let member = self.member.clone();
        let commit = tokio::task::spawn_blocking(move || member.commit(&offsets).map(|()| offsets));
        match tokio::time::timeout(PATIENCE, commit).await {
            Ok(Ok(Ok(offsets))) => self.held.extend(offsets.into_iter().map(|(partition, at)| (partition, Some(at)))),
            // As in each rebalance. The next try may do.
            Ok(Ok(Err(error))) => tracing::debug!("the group's offsets were not committed: {error:#}"),
            _ => tracing::warn!("Kafka has not taken the group's offsets in {PATIENCE:?}"),
        }
    }
}
