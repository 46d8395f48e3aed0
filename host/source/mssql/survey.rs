//! What a start would find. The engine acts on the same answers.

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use super::clock::Clock;
use super::fence::Fence;
use super::history;
use super::live::Live;
use super::options::{FenceChoice, Options};
use super::policy::{Policy, policy_of};
use super::server::{About, AskCatalog, Connector, InstanceChange, Purpose};
use super::state::{Pause, State, TableState};
use super::tables::{Decisions, Situation, Stage, examine, foresee};
use crate::event::{Batch, Notice, TableName};
use crate::source::link::{Drift, Request};

#[derive(Default)]
pub struct Survey {
    /// The schema notices that a start would announce.
    pub schemas: Vec<Batch>,
    /// Some of their rows, where the source can show any without sending them.
    pub rows: Vec<Batch>,
    /// What would stop it.
    pub problems: Vec<String>,
    /// Those that are paused already, too.
    pub paused: Vec<(TableName, Pause)>,
    pub drift: Vec<Drift>,
    /// The tables' state once it has started.
    pub tables: BTreeMap<i32, TableState>,
    pub warnings: Vec<String>,
    /// What it would change in the database itself.
    pub effects: Vec<String>,
    pub(super) with_large_values: Vec<TableName>,
    /// None where it didn't get that far.
    pub(super) fence: Option<FenceChoice>,
}

/// Writes nothing. It fails only where the server could not be asked.
pub async fn survey(options: &Options, state: &State, requests: &[(i64, Request)]) -> Result<Survey> {
    let connector = Connector::<Live> { address: (), options: options.clone().into() };
    let (mut server, mut survey) = (connector.connect(Purpose::Stream).await?, Survey::default());
    let outcome = survey.fill(&connector, &mut server, state, requests).await;
    survey.note(outcome)?;
    Ok(survey)
}

pub(super) fn require_rights(options: &Options, about: &About) -> Result<()> {
    if options.follows_schema && !about.may_change_instances {
        bail!(
            "schema-changes = \"auto\" needs the login to be in db_owner. Run: lsnpipe setup {} --apply",
            options.label
        );
    }
    Ok(())
}

impl Survey {
    fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(error) if policy_of(&error) == Policy::Retry => Err(error),
            outcome => Ok(outcome.map_err(|error| self.problems.push(format!("{error:#}"))).ok()),
        }
    }

    async fn fill(
        &mut self,
        connector: &Connector<Live>,
        server: &mut Live,
        state: &State,
        requests: &[(i64, Request)],
    ) -> Result<()> {
        let options = &*connector.options;
        let Some(catalog) = self.note(server.catalog().await)? else {
            self.problems.extend(options.selection.resolve(&server.names().await?, &state.tables).problems);
            return Ok(());
        };
        let (about, replica) = (server.about().await?, server.replica().await?);
        self.note(require_rights(options, &about))?;
        let fence = Fence::choose(connector, (&about, &replica), &catalog, options.fence, false).await;
        self.fence = self.note(fence)?.map(|fence| fence.choice());
        let mut clock = Clock::new(options, &about);
        let place = history::place(server, options, (&catalog, &replica), &mut clock, state.stream.as_ref()).await?;
        let mut situation = Situation {
            options,
            catalog: &catalog,
            stream: &place.stream,
            tables: &state.tables,
            requests,
            stage: if state.stream.is_some() { Stage::Resuming } else { Stage::First },
            restored: place.restored,
            refused: BTreeMap::new(),
        };
        let Decisions { read, paused, drift, problems, warnings, instance_changes, .. } =
            examine(server, &mut situation).await?;
        self.problems.extend(problems);
        (self.drift, self.warnings) = (drift, warnings);
        self.effects.extend(options.follows_schema.then(|| HANDED_OVER.into()));
        self.effects.extend(instance_changes.iter().map(|change| match change {
            InstanceChange::Add { table, .. } => {
                format!("{table}: a capture instance will be added for its new columns")
            }
            InstanceChange::Drop { table, instance, .. } => {
                format!("{table}: the capture instance {instance} will be dropped")
            }
        }));
        self.paused = paused.values().filter_map(|state| Some((state.name.clone(), state.paused()?.clone()))).collect();
        self.tables = paused;
        for (id, reading) in read {
            self.drift.extend(foresee(server, &situation, id, &reading.state).await?);
            self.schemas.push(reading.shape.notice(Notice::Schema));
            self.with_large_values.extend(reading.shape.has_large_values().then(|| reading.state.name.clone()));
            self.tables.insert(id, reading.state);
        }
        Ok(())
    }
}

const HANDED_OVER: &str = "under schema-changes = \"auto\", lsnpipe adds and drops these tables' capture instances, \
    even one that another reader uses. To keep a table's as they are, name one in `capture-instance`";
