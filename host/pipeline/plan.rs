//! What a pipeline would do to its targets. A start, a reload, a swap, `plan` and `check` all ask here.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::OptionFuture;
use serde::{Deserialize, Serialize};

use super::chain::Chain;
use super::ledger::{Layout, Ledger, Sources, Step, StepKind, View};
use super::problem::Part;
use super::receipt::{self, Verdict};
use super::recovery::unshared;
use super::sink::inspect_apart;
use super::spec::SinkSpec;
use super::versions::LoadedPipeline;
use super::{tenancy, worker};
use crate::event::Batch;
use crate::plugin::Fault;
use crate::source::State;
use crate::store::{Progress, Store};

#[derive(Default, Serialize, Deserialize)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// Any of these refuses it.
    pub problems: Vec<String>,
}

pub struct Planned {
    pub plan: Plan,
    /// As it would be afterwards.
    pub ledger: Ledger,
    pub layout: Layout,
    /// The tables as they leave the plugins.
    pub schemas: Vec<Batch>,
    /// Sinks that were asked, and failed to say what their target holds.
    pub unanswered: BTreeMap<String, Fault>,
}

/// What is stored of the pipeline's past.
pub struct Past<'a> {
    pub store: &'a Store,
    pub ledger: Ledger,
    pub source: &'a State,
    /// The last entry of the outbox.
    pub head: i64,
}

impl Plan {
    pub fn of_units(plans: impl IntoIterator<Item = (Part, Plan)>) -> Plan {
        let mut all = Plan::default();
        for (unit, Plan { steps, problems }) in plans {
            all.steps.extend(steps.into_iter().map(|step| Step { unit: Some(unit.name.clone()), ..step }));
            all.problems.extend(problems.into_iter().map(|problem| format!("{unit}: {problem}")));
        }
        all
    }

    pub fn makes_stale(&self) -> bool {
        self.steps.iter().any(|step| step.kind == StepKind::Stale)
    }

    pub fn refusal(&self) -> Result<()> {
        if self.problems.is_empty() { Ok(()) } else { anyhow::bail!("{}", self.problems.join("\n")) }
    }
}

/// `schemas` are the source's. `patience` says how long to wait for a sink's target, given whether
/// its tables change shape; None leaves it unasked.
pub async fn plan(
    pipeline: &LoadedPipeline,
    chain: &mut Chain,
    schemas: &[Batch],
    Past { store, mut ledger, source, head }: Past<'_>,
    patience: impl Fn(&SinkSpec, bool) -> Option<Duration>,
) -> Result<Planned> {
    let announced = |name| schemas.iter().any(|schema| schema.source.name == name);
    let paused = source.tables.values().filter(|table| table.paused().is_some()).map(|table| table.name.clone());
    let paused: Vec<_> = paused.filter(|name| !announced(name.clone())).collect();
    chain.sees_only_some = pipeline.spec.kafka.is_some();
    let outputs = chain.announce(schemas, &paused, &pipeline.spec.sinks).await?;
    let layout = Layout::new(pipeline, &outputs, &store.salt()?);
    let problems = [tenancy::problems(pipeline, &layout), worker::unfit_tables(pipeline, &layout, &ledger)].concat();
    tenancy::warn_of_merges(pipeline, &layout);
    let steps = ledger.reshape(
        pipeline,
        &layout,
        &Sources::new(source, &paused, pipeline),
        &store.unverified_sinks()?,
        head + 1,
    );
    let reshaped = |sink: &SinkSpec| {
        steps.iter().any(|step| {
            step.sink.as_ref() == Some(&sink.plugin.name) && matches!(step.kind, StepKind::Join | StepKind::Columns)
        })
    };
    let asked: Vec<_> =
        pipeline.spec.sinks.iter().filter_map(|sink| Some((sink, patience(sink, reshaped(sink))?))).collect();
    let schemas = outputs.into_iter().map(|output| output.batch).collect();
    let mut planned = Planned { plan: Plan { steps, problems }, ledger, layout, schemas, unanswered: BTreeMap::new() };
    ask_targets(pipeline, store, &asked, &mut planned).await?;
    Ok(planned)
}

impl Planned {
    /// For when the source's tables are not known.
    pub fn blind(ledger: Ledger) -> Self {
        Planned {
            plan: Plan::default(),
            ledger,
            layout: Layout::default(),
            schemas: Vec::new(),
            unanswered: BTreeMap::new(),
        }
    }

    /// The plan for people to read, with the copies that go stale.
    pub fn finish(mut self) -> Plan {
        let mut stale = BTreeMap::<_, Vec<String>>::new();
        self.ledger.news.drain(..).for_each(|(id, reason)| stale.entry(id).or_default().push(reason));
        for (id, reasons) in stale {
            let copy = self.ledger.copies().get(&id);
            let limit = copy
                .filter(|copy| !copy.sweeps && !copy.has_left())
                .map_or("", |_| ". This sink can't delete, so a resync only sends rows again");
            self.plan.steps.push(Step::of_copy(StepKind::Stale, &id, reasons.join("; ") + limit));
        }
        self.plan.steps.sort_by_key(|step| step.kind);
        self.plan.steps.dedup();
        self.plan
    }
}

/// Nothing is written to any of them.
pub async fn ask_targets(
    pipeline: &LoadedPipeline,
    store: &Store,
    sinks: &[(&SinkSpec, Duration)],
    planned: &mut Planned,
) -> Result<()> {
    let before: BTreeMap<String, Progress> = store.sinks()?.into_iter().collect();
    let ask = async |(sink, patience): &(&SinkSpec, Duration)| {
        let (name, tables) = (&sink.plugin.name, planned.layout.schemas_of(&sink.plugin.name));
        let _turn = OptionFuture::from(pipeline.spec.pools.as_ref().map(|pools| pools.asking.acquire())).await;
        let answer = inspect_apart(
            pipeline.plugins[name].plugin.clone(),
            pipeline.spec.receipt_name(name),
            tables.clone(),
            *patience,
        )
        .await;
        (name.clone(), tables, answer)
    };
    for (sink, tables, answer) in futures_util::future::join_all(sinks.iter().map(ask)).await {
        let inspection = match answer {
            Ok(Some(inspection)) => inspection,
            Ok(None) => continue,
            Err(fault) => {
                planned.unanswered.insert(sink, fault);
                continue;
            }
        };
        if inspection.tracked && pipeline.spec.kafka.is_some() {
            planned.plan.problems.extend(unshared(&pipeline.plugins[&sink].plugin));
        }
        let known = before.get(&sink).cloned().unwrap_or_default();
        let verdict = receipt::judge_later(store, &sink, &known, inspection.receipt.as_deref())?;
        let refilled = verdict == Verdict::Lost && receipt::is_superseded(&View::read(store)?, &sink, known.delivered);
        if let Some(problem) = verdict.problem(&sink).filter(|_| inspection.tracked && !refilled) {
            let part = super::problem::PartKind::Sink.named(&sink);
            planned
                .plan
                .problems
                .push(format!("{problem}\n{}", problem.remedy(&pipeline.spec.source.label, &part, true)));
        }
        for (schema, table) in tables.iter().zip(inspection.tables) {
            let id = (sink.clone(), schema.table.name.to_string());
            if table.exists == Some(false)
                && planned.ledger.copies().get(&id).is_some_and(|copy| receipt::was_created(copy, &known))
            {
                planned.ledger.news.push((id.clone(), receipt::VANISHED.into()));
            }
            planned
                .plan
                .steps
                .extend(table.statements.into_iter().map(|statement| Step::of_copy(StepKind::Ddl, &id, statement)));
            planned.plan.problems.extend(table.problem.map(|problem| format!("the sink {sink}: {problem}")));
        }
    }
    planned.plan.problems.dedup();
    Ok(())
}
