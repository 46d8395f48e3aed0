//! What `run` has started: one host, or a set of them.

use std::sync::Arc;

use anyhow::{Context, Result, bail};

use super::set::{Units, blocking};
use super::{databases, partitions};
use crate::pipeline::candidate::Instruction;
use crate::pipeline::change::{REFUSED, Swapped};
use crate::pipeline::command::Command;
use crate::pipeline::host::{Host, NOTHING_TO_RESUME, NoSuchPart, RunOptions};
use crate::pipeline::problem::{Part, PartKind};
use crate::pipeline::report::Report;
use crate::pipeline::spec::{Invalid, Pipeline};
use crate::pipeline::unit::key_of;
use crate::pipeline::versions::LoadedPipeline;
use crate::pipeline::worker;

/// Each `unit` names one of them. None is all.
#[derive(Clone)]
pub enum Running {
    One(Arc<Host>),
    Many(Arc<Units>),
}

impl Running {
    /// Compiles plugins, so call it where blocking is allowed.
    pub async fn start(pipeline: Pipeline, options: RunOptions) -> Result<Self> {
        if !pipeline.has_units() {
            return Host::start(pipeline, options).await.map(Running::One);
        }
        let until_caught_up = options.until_caught_up;
        let units = Units::start(pipeline, options).await?;
        if units.pipeline().spec.kafka.is_some() {
            partitions::follow(units.clone(), until_caught_up);
        } else if let Err(error) = databases::follow(&units, until_caught_up).await {
            units.supervisor.abort(error);
            units.finish().await?;
        }
        Ok(Running::Many(units))
    }

    pub fn pipeline(&self) -> Arc<LoadedPipeline> {
        match self {
            Running::One(host) => host.pipeline(),
            Running::Many(units) => units.pipeline(),
        }
    }

    /// Those that are running.
    pub fn hosts(&self) -> Vec<Arc<Host>> {
        match self {
            Running::One(host) => vec![host.clone()],
            Running::Many(units) => units.seats().iter().filter_map(|seat| seat.host()).collect(),
        }
    }

    pub fn host(&self, unit: Option<&str>) -> Result<Arc<Host>> {
        match (self, unit) {
            (Running::One(host), _) => host.pipeline().spec.require_database(unit).map(|()| host.clone()),
            (Running::Many(units), Some(name)) => {
                let seat = units.seat(name)?;
                seat.host().with_context(|| format!("{} is not running. `lsnpipe status` says why", seat.part))
            }
            (Running::Many(_), None) => bail!(Invalid("this is for one database. Name it with --database".into())),
        }
    }

    /// It reads every unit's state file, so call it where blocking is allowed.
    pub fn report(&self, unit: Option<&str>) -> Result<Report> {
        match (self, unit) {
            (Running::One(_), _) => self.host(unit)?.report(),
            (Running::Many(units), Some(name)) => units.report_of(name),
            (Running::Many(units), None) => Ok(units.report()),
        }
    }

    pub async fn change(&self, instruction: Instruction) -> Result<Swapped> {
        let units = match self {
            Running::One(host) => return host.change(instruction).await,
            Running::Many(units) => units,
        };
        if let Instruction::Reload { pipeline, .. } = &instruction {
            let (new, old) = (pipeline.clone(), units.pipeline());
            let fits = async move || match (&new.kafka, &old.spec.kafka) {
                (None, None) => databases::require_new_ones_fit(&new, &old.spec).await,
                _ => worker::admit_reload(&new, &old.spec).await,
            };
            blocking(fits).await?.context(REFUSED)?;
        }
        units.change(instruction).await
    }

    pub async fn command(&self, unit: Option<&str>, command: Command) -> Result<String> {
        if self.pipeline().spec.kafka.is_some() {
            command.require_no_worker()?;
        }
        let left = if let Running::Many(units) = self { partitions::left(units) } else { Vec::new() };
        if let Some(named) = left.iter().find(|left| unit.is_some_and(|name| key_of(name) == key_of(&left.part.name))) {
            return partitions::command_left(named, &command);
        }
        let (Running::Many(units), None, true) = (self, unit, command.suits_every_unit()) else {
            return self.host(unit)?.command(command).await;
        };
        let one = async |name: String| {
            let outcome = async { self.host(Some(&name))?.command(command.clone()).await }.await;
            (name, outcome)
        };
        let seats = units.seats().into_iter().filter(|seat| !seat.is_leaving());
        let mut answers = futures_util::future::join_all(seats.map(|seat| one(seat.part.name.clone()))).await;
        answers.extend(left.iter().map(|unit| (unit.part.name.clone(), partitions::command_left(unit, &command))));
        Command::gather(answers)
    }

    pub async fn resume(&self, unit: Option<&str>, name: Option<String>) -> Result<String> {
        let Running::Many(units) = self else { return self.host(unit)?.resume(name).await };
        let seats = unit.map_or_else(|| Ok(units.seats()), |unit| units.seat(unit).map(|seat| vec![seat]))?;
        let (mut outcomes, mut unknown, mut is_known) = (Vec::new(), None, name.is_none());
        let is_meant = |part: &Part| unit.is_none() && name.as_ref().is_none_or(|name| *name == part.name);
        for server in units.supervisor.resume(|part, _| part.kind == PartKind::Server && is_meant(part)) {
            outcomes.push((server.name.clone(), Ok(format!("trying {server} again"))));
        }
        for seat in seats {
            let is_whole = name.as_ref().is_none_or(|name| key_of(name) == key_of(&seat.part.name));
            is_known |= is_whole;
            let outcome = match seat.host() {
                Some(host) => host.resume(name.clone().filter(|_| !is_whole)).await,
                None if is_whole && !units.supervisor.resume(|part, _| *part == seat.part).is_empty() => {
                    Ok(format!("trying {} again", seat.part))
                }
                None => continue,
            };
            match outcome {
                Err(error) if error.is::<NoSuchPart>() => unknown = Some(error),
                Ok(said) if said == NOTHING_TO_RESUME => is_known = true,
                outcome => outcomes.push((seat.part.name.clone(), outcome)),
            }
        }
        match unknown.filter(|_| !is_known) {
            _ if !outcomes.is_empty() => Command::gather(outcomes),
            Some(error) => Err(error),
            None => Ok(NOTHING_TO_RESUME.into()),
        }
    }

    pub fn stop(&self) {
        match self {
            Running::One(host) => host.stop(),
            Running::Many(units) => units.stop(),
        }
    }

    pub async fn finish(&self) -> Result<()> {
        match self {
            Running::One(host) => host.finish().await,
            Running::Many(units) => units.finish().await,
        }
    }
}
