//! Brings the ledger into line with a layout, and says what that means for each copy. No I/O.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Ledger;
use super::copy::{CopyId, Influence, Phase, Response, TableCopy, Trust};
use super::layout::{Layout, PLUGIN, Wanted};
use crate::event::TableName;
use crate::pipeline::spec::{StageSpec, Start};
use crate::pipeline::versions::LoadedPipeline;
use crate::source::{Drift, State, TableState};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepKind {
    Join,
    Leave,
    Pause,
    Plugin,
    Columns,
    Ddl,
    Stale,
    Note,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    pub kind: StepKind,
    /// In the plan of many units: whose it is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<String>,
    pub sink: Option<String>,
    pub table: Option<String>,
    pub detail: String,
}

impl Step {
    pub fn of_copy(kind: StepKind, (sink, table): &CopyId, detail: impl Into<String>) -> Self {
        Step { kind, unit: None, sink: Some(sink.clone()), table: Some(table.clone()), detail: detail.into() }
    }

    pub fn general(kind: StepKind, detail: impl Into<String>) -> Self {
        Step { kind, unit: None, sink: None, table: None, detail: detail.into() }
    }
}

/// Where the source's tables stand, by name.
pub struct Sources<'a> {
    tables: std::collections::BTreeMap<String, &'a TableState>,
    /// Those that are paused, and not coming back with this announcement.
    absent: BTreeSet<String>,
    has_started: bool,
    /// Whether a table that joins now is read whole.
    reads_new_tables: bool,
}

impl<'a> Sources<'a> {
    pub fn new(state: &'a State, absent: &[TableName], pipeline: &LoadedPipeline) -> Self {
        let has_started = state.stream.is_some();
        let tables = state.tables.values().map(|table| (table.name.to_string(), table)).collect();
        Sources {
            absent: absent.iter().map(ToString::to_string).collect(),
            tables,
            has_started,
            reads_new_tables: pipeline.spec.source.snapshots_on_joining(has_started),
        }
    }

    fn is_paused(&self, table: &str) -> bool {
        self.absent.contains(table)
    }

    /// None of its rows has been sent, and all will be. Until then nothing can make a copy of it wrong.
    fn is_unread(&self, table: &str) -> bool {
        self.tables.get(table).map_or(self.reads_new_tables, |table| table.has_sent_nothing())
    }

    fn is_read_for(&self, table: &str, sink: &String) -> bool {
        self.is_unread(table) || self.tables.get(table).is_some_and(|table| table.is_read_for(sink))
    }
}

/// What has changed between two lists of influences, where anything has.
fn difference(old: &[Influence], new: &[Influence]) -> Vec<String> {
    let digests = |list: &[Influence]| list.iter().map(|one| one.digest.clone()).collect::<Vec<_>>();
    if digests(old) == digests(new) {
        return Vec::new();
    }
    let find = |list: &[Influence], name: &str| list.iter().find(|one| one.name == name).map(|one| one.digest.clone());
    let kept_or_added = new.iter().filter_map(|one| match find(old, &one.name) {
        None => Some(format!("{} was added", one.name)),
        Some(digest) => (digest != one.digest).then(|| format!("{} changed", one.name)),
    });
    let removed =
        old.iter().filter(|one| find(new, &one.name).is_none()).map(|one| format!("{} was removed", one.name));
    let all: Vec<_> = kept_or_added.chain(removed).collect();
    if all.is_empty() { vec!["its plugins were reordered".into()] } else { all }
}

fn describe(wanted: &Wanted) -> (Vec<(String, String)>, Vec<String>) {
    let mut seen = BTreeSet::new();
    let all = wanted.schemas.iter().flat_map(|batch| &batch.table.columns).filter(|column| seen.insert(&column.name));
    let kind = |column: &crate::event::Column| {
        column.source_type.clone().unwrap_or_else(|| format!("{:?}", column.data_type).to_lowercase())
    };
    let keyless = wanted.schemas.iter().any(|batch| batch.table.key.is_empty());
    let key = wanted.schemas.first().filter(|_| !keyless).map(|batch| batch.table.key.clone());
    (all.map(|column| (column.name.clone(), kind(column))).collect(), key.unwrap_or_default())
}

/// Each change, and whether stored rows can be wrong for it. The source says when a new column or type matters.
fn column_changes(copy: &TableCopy, columns: &[(String, String)], key: &[String]) -> Vec<(String, bool)> {
    let find = |list: &[(String, String)], name: &str| {
        list.iter().find(|(other, _)| other == name).map(|(_, kind)| kind.clone())
    };
    let kept_or_added = columns.iter().filter_map(|(name, kind)| match find(&copy.columns, name) {
        None => Some((format!("the column {name} was added"), false)),
        Some(old) => (old != *kind).then(|| (format!("the column {name} went from {old} to {kind}"), false)),
    });
    let removed = copy.columns.iter().filter(|(name, _)| find(columns, name).is_none());
    let rekeyed = (copy.key != key)
        .then(|| (format!("its key went from ({}) to ({})", copy.key.join(", "), key.join(", ")), true));
    kept_or_added
        .chain(removed.map(|(name, _)| (format!("the column {name} was removed"), true)))
        .chain(rekeyed)
        .collect()
}

impl Ledger {
    /// `unverified` are sinks from before the ledger, and `sequence` is the entry that will announce the layout.
    pub fn reshape(
        &mut self,
        pipeline: &LoadedPipeline,
        layout: &Layout,
        sources: &Sources,
        unverified: &[String],
        sequence: i64,
    ) -> Vec<Step> {
        let known_sinks: BTreeSet<_> = self.copies.keys().map(|(sink, _)| sink.clone()).collect();
        let mut steps = Vec::new();
        for id in self.select(|id, _| !layout.0.contains_key(id)) {
            match pipeline.spec.sink(&id.0) {
                Some(_) => self.leave(&id, sources, &mut steps),
                None => self.remove(&id),
            }
        }
        for (id, wanted) in &layout.0 {
            let (columns, key) = describe(wanted);
            let is_feed =
                !pipeline.spec.source.skipped.is_empty() || wanted.schemas.iter().any(|schema| schema.is_feed);
            let sweeps = pipeline.plugins[&id.0].plugin.module.sweeps() && !is_feed;
            let mut all = wanted.sources.clone();
            let old = self.copies.get(id).cloned();
            let reasons = old.as_ref().map(|old| compare(id, old, wanted, (&columns, &key), sources, &mut steps));
            all.extend(
                old.iter()
                    .flat_map(|old| old.sources.clone())
                    .filter(|(name, _)| !wanted.sources.contains_key(name) && sources.is_paused(name)),
            );
            let mut copy = TableCopy { sources: all, columns, key, is_feed, sweeps, ..old.clone().unwrap_or_default() };
            copy.former_sources.extend(old.iter().flat_map(|old| old.sources.clone()));
            copy.former_sources.retain(|name, _| !copy.sources.contains_key(name));
            copy.loading.retain(|name| wanted.sources.contains_key(name));
            let joining =
                wanted.sources.keys().filter(|name| old.as_ref().is_none_or(|old| !old.sources.contains_key(*name)));
            copy.loading.extend(joining.filter(|name| sources.is_read_for(name, &id.0)).cloned());
            if old.as_ref().is_none_or(TableCopy::has_left) {
                copy.announced = sequence;
            }
            if old.as_ref() != Some(&copy) {
                *self.edit(id) = copy;
            }
            match reasons {
                Some(reasons) => reasons.iter().for_each(|reason| self.mark_stale(id, reason, Response::Policy)),
                // One partition is only a part of the copy, and its past went with its last worker.
                None if pipeline.spec.kafka.is_some() => {
                    self.edit(id).trust = Trust::Unverified;
                    steps.push(Step::of_copy(StepKind::Join, id, "the messages of its topic"))
                }
                None if wanted.sources.keys().all(|name| sources.is_unread(name)) => {
                    steps.push(Step::of_copy(StepKind::Join, id, "a snapshot, then changes"))
                }
                None if unverified.contains(&id.0) => {
                    let copy = self.edit(id);
                    (copy.trust, copy.announced) = (Trust::Unverified, 0);
                }
                None => {
                    let is_new = !known_sinks.contains(&id.0);
                    let start = pipeline.spec.sink(&id.0).and_then(|sink| sink.start);
                    steps.push(self.join_late(id, is_new, sources.has_started && start == Some(Start::Snapshot)));
                }
            }
        }
        steps
    }

    /// Marks the copies that can show the drift: a column that plugins drop unread harms none.
    pub fn drifted(&mut self, pipeline: &LoadedPipeline, drift: &Drift) {
        let source = drift.table.to_string();
        for id in self.fed_by(&source, &None) {
            let copy = &self.copies[&id];
            let plugins = || copy.sources[&source].iter().filter_map(|influence| influence.name.strip_prefix(PLUGIN));
            let shows = |column: &String| {
                copy.columns.iter().any(|(name, _)| name == column)
                    || plugins().any(|name| pipeline.may_read(name, column))
            };
            if drift.columns.is_empty() || drift.columns.iter().any(shows) {
                self.mark_stale(
                    &id,
                    &drift.reason,
                    if drift.needs_resync { Response::Resync } else { Response::Policy },
                );
            }
        }
    }

    /// The copies in this sink that have passed a plugin which may keep state.
    pub fn made_with_state(&self, pipeline: &LoadedPipeline, sink: &str) -> Vec<CopyId> {
        let keeps_state = |influence: &Influence| {
            let is_it = |stage: &&StageSpec| influence.name.strip_prefix(PLUGIN) == Some(&stage.plugin.name);
            let stage = pipeline.spec.stages.iter().find(is_it);
            stage.is_some_and(|stage| pipeline.plugins[&stage.plugin.name].plugin.module.may_keep_state())
        };
        self.select(|(of, _), copy| of == sink && copy.sources.values().flatten().any(keeps_state))
    }

    /// A copy of a table whose snapshot has gone by, or was never wanted.
    fn join_late(&mut self, id: &CopyId, sink_is_new: bool, wants_snapshot: bool) -> Step {
        let position = self.position.clone();
        if sink_is_new && wants_snapshot {
            let copy = self.edit(id);
            copy.phase = Phase::Empty;
            copy.make_stale("it has yet to be loaded", &position, Response::Resync);
            return Step::of_copy(StepKind::Join, id, "a snapshot for this sink alone, then changes");
        }
        match sink_is_new {
            true => self.edit(id).make_stale("it began with no snapshot", &position, Response::Nothing),
            false => self.mark_stale(id, "it joined this sink after its rows were read", Response::Policy),
        }
        Step::of_copy(StepKind::Join, id, "changes only")
    }

    fn leave(&mut self, id: &CopyId, sources: &Sources, steps: &mut Vec<Step>) {
        let copy = &self.copies[id];
        // A paused table is not announced, but has not left.
        if copy.has_left() || copy.sources.keys().any(|name| sources.is_paused(name)) {
            return;
        }
        steps.push(Step::of_copy(StepKind::Leave, id, "what the target holds of it stays, and gets no more changes"));
        if copy.sources.keys().all(|name| sources.tables.contains_key(name) && sources.is_unread(name))
            && copy.trust == Trust::Right
        {
            return self.remove(id);
        }
        self.mark_stale(id, "it has left the pipeline, and gets no more changes", Response::Nothing);
        let copy = self.edit(id);
        copy.respond(Response::Nothing);
        (copy.sources, copy.loading, copy.unwanted) = Default::default();
    }
}

/// The reasons for which a copy goes stale in becoming what is wanted.
fn compare(
    id: &CopyId,
    old: &TableCopy,
    wanted: &Wanted,
    (columns, key): (&[(String, String)], &[String]),
    sources: &Sources,
    steps: &mut Vec<Step>,
) -> Vec<String> {
    if old.has_left() {
        steps.push(Step::of_copy(StepKind::Join, id, "it comes back"));
        return vec!["it has come back, without the changes that it missed".into()];
    }
    let mut reasons = Vec::new();
    for (name, influences) in &wanted.sources {
        let changes = match old.sources.get(name) {
            Some(before) => {
                difference(before, influences).into_iter().map(|change| (StepKind::Plugin, change)).collect()
            }
            None => vec![(StepKind::Join, format!("{name} now feeds it"))],
        };
        for (kind, change) in changes {
            reasons.extend((!sources.is_unread(name)).then(|| change.clone()));
            steps.push(Step::of_copy(kind, id, change));
        }
    }
    for name in old.sources.keys().filter(|name| !wanted.sources.contains_key(*name) && !sources.is_paused(name)) {
        reasons.push(format!("{name} no longer feeds it"));
        steps.push(Step::of_copy(StepKind::Leave, id, format!("{name} no longer feeds it")));
    }
    let holds_rows = old.sources.keys().any(|name| !sources.is_unread(name));
    for (change, matters) in column_changes(old, columns, key) {
        reasons.extend((matters && holds_rows).then(|| change.clone()));
        steps.push(Step::of_copy(StepKind::Columns, id, change));
    }
    reasons
}
