//! `check`: the source, the plugins and the sinks, with nothing written anywhere.

use anyhow::Result;
use console::style;

use super::args::{Output, PipelineArgs};
use super::plan::require_no_problems;
use super::units::compiled;
use crate::pipeline::{Pipeline, StageSpec, StepKind, Tables, check_worker, preview, source_state};
use crate::plugin::{Instance, Role, SharedState};
use crate::source::{self, Finding, Level};
use crate::store::Store;

/// What is well in every database is said once.
async fn of_many(args: &PipelineArgs, whole: &Pipeline) -> Result<Vec<Finding>> {
    let (_compiled, units) = (compiled(whole), args.each_of(whole).await?);
    let (count, mut found) = (units.len(), Vec::<(Finding, Vec<String>)>::new());
    for pipeline in units {
        let name = pipeline.source.server.database.clone();
        let failed = |error: anyhow::Error| vec![Finding { level: Level::Error, message: format!("{error:#}") }];
        for finding in of_one(pipeline).await.unwrap_or_else(failed) {
            match found.iter_mut().find(|(same, _)| (same.level, &same.message) == (finding.level, &finding.message)) {
                Some((_, names)) => names.push(name.clone()),
                None => found.push((finding, vec![name.clone()])),
            }
        }
    }
    let named = |(finding, names): (Finding, Vec<String>)| {
        let whose = if names.len() == count && count > 1 { format!("all {count} databases") } else { names.join(", ") };
        Finding { message: format!("{whose}: {}", finding.message), ..finding }
    };
    Ok(found.into_iter().map(named).collect())
}

async fn of_one(mut pipeline: Pipeline) -> Result<Vec<Finding>> {
    let store = Store::read_or_empty(&pipeline.state)?;
    let (mut findings, survey) = match pipeline.kafka {
        Some(_) => check_worker(&pipeline).await,
        None => source::check(&pipeline.source, &source_state(&store)?, &store.requests()?).await,
    };
    // A table that is missing above would be reported again by each plugin that names it.
    let mut survey = survey.filter(|_| findings.iter().all(|finding| finding.level != Level::Error));
    let mut note = |level, message| findings.push(Finding { level, message });
    pipeline.remarks.iter().for_each(|remark| note(Level::Ok, remark.clone()));
    let mut sinks_start = true;
    for (spec, roles) in pipeline.clone().with_swaps()?.plugins() {
        let started = async { anyhow::Ok(Instance::start(&spec.load(roles)?, SharedState::default(), true).await) };
        let what = if roles == [Role::Sink] { "sink" } else { "plugin" };
        match started.await.and_then(|started| {
            started.map(drop).or_else(|fault| if fault.withheld { Ok(()) } else { Err(fault.into()) })
        }) {
            Ok(()) => note(Level::Ok, format!("the {what} {} starts", spec.name)),
            Err(error) => {
                // The targets can be asked without the filters and transforms.
                (sinks_start, survey) = (sinks_start && roles == StageSpec::ROLES, None);
                pipeline.stages.clear();
                note(Level::Error, format!("the {what} {} did not start: {error:#}", spec.name));
            }
        }
    }
    if sinks_start {
        let knows_tables = survey.is_some();
        let plan = preview(pipeline, survey.map_or(Tables::Unknown, |survey| Tables::Known(survey.into()))).await?;
        for step in plan.steps.iter().filter(|step| step.kind == StepKind::Stale) {
            let [table, sink] = [&step.table, &step.sink].map(|name| name.as_deref().unwrap_or(""));
            note(Level::Warning, format!("{table} in {sink} would go stale: {}", step.detail));
        }
        if knows_tables && plan.problems.is_empty() {
            note(Level::Ok, "the plugins and sinks fit the tables, and their targets answer".into());
        }
        plan.problems.into_iter().for_each(|problem| note(Level::Error, problem));
    }
    Ok(findings)
}

pub async fn check(args: &PipelineArgs, output: Output) -> Result<()> {
    let whole = args.origin().load()?;
    let findings = if whole.has_units() && whole.kafka.is_none() {
        of_many(args, &whole).await?
    } else {
        whole.require_database(args.database.as_deref())?;
        of_one(whole).await?
    };
    output.show(&findings, |findings| {
        let label = |level| match level {
            Level::Ok => style("ok     ").green(),
            Level::Warning => style("warning").yellow(),
            Level::Error => style("error  ").red(),
        };
        findings
            .iter()
            .map(|finding| format!("{} {}\n", label(finding.level), finding.message.replace('\n', "\n        ")))
            .collect()
    })?;
    require_no_problems(findings.iter().filter(|finding| finding.level == Level::Error).count())
}
