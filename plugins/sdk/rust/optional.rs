//! What a sink may do beyond [`Sink`]. Name each after the type: `export!(sink: MySink, Inspect, Idle);`

use crate::bindings::idle::exports::lsnpipe::plugin::idle;
use crate::bindings::inspect::exports::lsnpipe::plugin::inspect;
use crate::bindings::pace::exports::lsnpipe::plugin::pace;
use crate::bindings::sweep::exports::lsnpipe::plugin::sweep;
use crate::roles::{Exported, with};
use crate::{Batch, Result, Sink};
pub use inspect::{Inspection, TablePlan};

pub trait Inspect: Sink {
    /// Changes nothing: it comes before `open`, while another host may have the sink open. Return one
    /// plan for each table. Connections and producers made here expire when it returns.
    fn inspect(&mut self, name: &str, tables: &[Batch]) -> Result<Inspection>;
}

/// `tables` has one empty batch for each source table that feeds one target table. The next commit
/// makes either call durable.
pub trait Sweep: Sink {
    /// From now on, note each key written to that table. A second call starts afresh.
    fn begin(&mut self, tables: &[Batch]) -> Result<()>;
    /// With `delete`, removes own rows that were not noted. Returns why any had to be kept.
    fn finish(&mut self, tables: &[Batch], delete: bool) -> Result<Option<String>>;
}

pub trait Idle: Sink {
    /// Called about once a second, between commits, when there is nothing to write.
    fn tick(&mut self) -> Result<()>;
}

pub trait Pace: Sink {
    /// Whether to commit now. Asked between source transactions, and about once a second, while there
    /// are writes to commit. The host may also commit unasked.
    fn due(&mut self) -> Result<bool>;
}

impl TablePlan {
    /// For a target that has no tables to speak of.
    pub fn unknown() -> Self {
        TablePlan { exists: None, statements: Vec::new(), problem: None }
    }
}

impl<T: Inspect> inspect::Guest for Exported<T> {
    fn inspect(name: String, tables: Vec<Batch>) -> Result<Inspection> {
        with(|plugin: &mut T| plugin.inspect(&name, &tables))
    }
}

impl<T: Sweep> sweep::Guest for Exported<T> {
    fn begin(tables: Vec<Batch>) -> Result<()> {
        with(|plugin: &mut T| Sweep::begin(plugin, &tables))
    }

    fn finish(tables: Vec<Batch>, delete: bool) -> Result<Option<String>> {
        with(|plugin: &mut T| Sweep::finish(plugin, &tables, delete))
    }
}

impl<T: Idle> idle::Guest for Exported<T> {
    fn tick() -> Result<()> {
        with(|plugin: &mut T| plugin.tick())
    }
}

impl<T: Pace> pace::Guest for Exported<T> {
    fn due() -> Result<bool> {
        with(|plugin: &mut T| plugin.due())
    }
}
