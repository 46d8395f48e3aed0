//! `plan`.

use anyhow::{Result, bail};

use super::args::{Output, PipelineArgs};
use super::table;
use super::units::{compiled, unit_of};
use crate::pipeline::{Plan, StepKind, Tables, preview};
use crate::text::word;

pub async fn plan(args: &PipelineArgs, output: Output) -> Result<()> {
    let whole = args.origin().load()?;
    let plan = if whole.has_units() && whole.kafka.is_none() {
        let (_compiled, mut plans) = (compiled(&whole), Vec::new());
        for pipeline in args.each_of(&whole).await? {
            let unit = unit_of(&pipeline).cloned();
            let refused = |error: anyhow::Error| Plan { steps: Vec::new(), problems: vec![format!("{error:#}")] };
            plans.extend(unit.zip(Some(preview(pipeline, Tables::Ask).await.unwrap_or_else(refused))));
        }
        Plan::of_units(plans)
    } else {
        whole.require_database(args.database.as_deref())?;
        preview(whole, Tables::Ask).await?
    };
    output.show(&plan, |plan| {
        Some(plain(plan)).filter(|text| !text.is_empty()).unwrap_or("nothing would change".into())
    })?;
    require_no_problems(plan.problems.len())
}

pub fn require_no_problems(count: usize) -> Result<()> {
    match count {
        0 => Ok(()),
        1 => bail!("1 problem would stop this pipeline"),
        count => bail!("{count} problems would stop this pipeline"),
    }
}

pub fn plain(plan: &Plan) -> String {
    let steps = plan.steps.iter().map(|step| {
        let subject = [&step.table, &step.sink].into_iter().flatten().cloned().collect::<Vec<_>>().join(" in ");
        let kind = if step.kind == StepKind::Ddl { "DDL".into() } else { word(&step.kind) };
        let subjects = step.unit.iter().chain(Some(&subject).filter(|subject| !subject.is_empty()));
        vec![kind, subjects.chain([&step.detail]).cloned().collect::<Vec<_>>().join(": ")]
    });
    table(steps.chain(plan.problems.iter().map(|problem| vec!["problem".into(), problem.clone()])))
}
