//! The sandbox around one instance: its limits, its grants and the handles that it holds.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Context;
use bytesize::ByteSize;
use parking_lot::Mutex;
use wasmtime::component::ResourceTable;
use wasmtime::{ResourceLimiter, Result, bail};
use wasmtime_wasi::p2::pipe::ClosedOutputStream;
use wasmtime_wasi::{WasiCtx, WasiCtxView, WasiView};
use wasmtime_wasi_http::{WasiHttpCtx, WasiHttpCtxView, WasiHttpView};

use super::bindings::events::Failure;
use super::delivery::Delivery;
use super::denial::Denial;
use super::folder::{Folder, Reach};
use super::handles::Handles;
use super::http::HttpGate;
use super::lake::Lake;
use super::output::Printed;
use super::records::Cluster;
use super::role::Role;
use super::state::{Draft, SharedState};
use super::terms::Terms;
use crate::event::{Batch, Messages, Traced};
use crate::target::{console, sql};

/// Of core instances, of tables and of memories, each of which costs the host something when empty.
const MOST_PARTS: usize = 1000;
const MOST_WASI_HANDLES: usize = 10_000;
const LONGEST_TEXT: usize = 4096;

pub struct Guest {
    pub plugin: Terms,
    pub batches: Handles<Traced>,
    pub deliveries: Handles<Arc<Delivery>>,
    /// Each with its delivery's id and its batch.
    pub writers: Handles<(String, Batch)>,
    pub written: Messages,
    pub connections: Handles<sql::Connection>,
    pub producers: Handles<Cluster>,
    pub lake: Lake,
    pub state: Draft,
    pub printed: Printed,
    pub denial: Denial,
    pub folder: Folder,
    /// It may change nothing through any grant.
    pub rehearses: bool,
    /// It is in a call to `inspect`.
    pub inspects: bool,
    /// Time spent waiting on the host, which the deadline forgives.
    pub excused: Arc<Mutex<Duration>>,
    charged: usize,
    pub log_lines: usize,
    memory: usize,
    wasi: WasiCtx,
    http: WasiHttpCtx,
    pub gate: HttpGate,
    table: ResourceTable,
}

impl Guest {
    pub fn new(plugin: Terms, state: SharedState, reach: Reach) -> anyhow::Result<Self> {
        let rehearses = reach == Reach::Rehearse;
        let (printed, denial) = (Printed::default(), Denial::default());
        let mut wasi = WasiCtx::builder();
        wasi.stderr(printed.clone()).allow_blocking_current_thread(true);
        // Only a sink's output may mix with the events.
        match plugin.role == Role::Sink && !rehearses {
            true if console::is_closed() => wasi.stdout(ClosedOutputStream),
            true => wasi.inherit_stdout(),
            false => wasi.stdout(printed.clone()),
        };
        for name in &plugin.grants.env {
            wasi.env(name, std::env::var(name).with_context(|| format!("allow.env names {name}, which is not set"))?);
        }
        let folder =
            plugin.grants.dir.as_ref().map(|dir| Folder::mount(dir, &plugin.grants, reach, &mut wasi)).transpose()?;
        let sockets = denial.clone();
        wasi.socket_addr_check(move |_, _| {
            sockets.note("Plugins can't open sockets. Use wasi:http, and name the host in allow.http".into());
            Box::pin(async { false })
        });
        let mut table = ResourceTable::new();
        table.set_max_capacity(MOST_WASI_HANDLES);
        Ok(Guest {
            batches: Handles::default(),
            deliveries: Handles::default(),
            writers: Handles::default(),
            written: Messages::default(),
            connections: Handles::default(),
            producers: Handles::default(),
            lake: Lake::default(),
            state: Draft::new(state),
            gate: HttpGate::new(&plugin.grants, rehearses, denial.clone()),
            plugin,
            folder: folder.unwrap_or_default(),
            rehearses,
            inspects: false,
            printed,
            denial,
            excused: Arc::default(),
            charged: 0,
            log_lines: 0,
            memory: 0,
            wasi: wasi.build(),
            http: WasiHttpCtx::new(),
            table,
        })
    }

    /// Counts bytes that the guest makes the host hold in this call.
    pub fn charge(&mut self, bytes: usize) -> Result<()> {
        self.charged = self.charged.saturating_add(bytes);
        if self.charged > self.plugin.limits.output {
            bail!(
                "one call made more than {} of output. Raise limits.output",
                ByteSize(self.plugin.limits.output as u64)
            );
        }
        Ok(())
    }

    pub fn end_call(&mut self) {
        self.batches.clear();
        self.deliveries.clear();
        self.writers.clear();
        (self.charged, self.log_lines) = (0, 0);
    }

    /// The failure for an action that has a grant, if this is a rehearsal.
    pub fn withheld(&self, action: &str) -> Option<Failure> {
        self.rehearses.then(|| {
            self.denial.withhold(action);
            Failure::fatal("the request was withheld")
        })
    }

    /// Runs something that blocks under a deadline of its own.
    pub fn excusing<T>(excused: &Mutex<Duration>, wait: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = wait();
        *excused.lock() += began.elapsed();
        result
    }
}

pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(LONGEST_TEXT)]
}

impl Guest {
    /// Growth past a memory's or a table's own maximum just fails, as WebAssembly says.
    fn grow(&mut self, current: usize, desired: usize, maximum: Option<usize>, unit: usize) -> Result<bool> {
        if maximum.is_some_and(|maximum| desired > maximum) {
            return Ok(false);
        }
        self.memory = self.memory.saturating_add((desired - current).saturating_mul(unit));
        if self.memory > self.plugin.limits.memory {
            bail!("it needs more than {} of memory. Raise limits.memory", ByteSize(self.plugin.limits.memory as u64));
        }
        Ok(true)
    }
}

impl ResourceLimiter for Guest {
    fn memory_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, 1)
    }

    fn table_growing(&mut self, current: usize, desired: usize, maximum: Option<usize>) -> Result<bool> {
        self.grow(current, desired, maximum, size_of::<usize>())
    }

    fn instances(&self) -> usize {
        MOST_PARTS
    }

    fn tables(&self) -> usize {
        MOST_PARTS
    }

    fn memories(&self) -> usize {
        MOST_PARTS
    }
}

impl WasiView for Guest {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

impl WasiHttpView for Guest {
    fn http(&mut self) -> WasiHttpCtxView<'_> {
        WasiHttpCtxView { hooks: &mut self.gate, table: &mut self.table, ctx: &mut self.http }
    }
}

#[cfg(test)]
mod tests {
    use super::super::terms::Limits;
    use super::*;

    #[test]
    fn tables_and_memories_share_one_limit() {
        let limits = Limits { memory: 10 << 20, ..Limits::default() };
        let terms =
            Terms { name: "p".into(), role: Role::Filter, limits, grants: Default::default(), meter: Arc::default() };
        let mut guest = Guest::new(terms, SharedState::default(), Reach::Create).unwrap();
        assert!(!guest.memory_growing(0, 1 << 30, Some(1 << 20)).unwrap());
        assert!(guest.memory_growing(0, 4 << 20, None).unwrap());
        assert!(guest.table_growing(0, 500_000, None).unwrap());
        assert!(guest.table_growing(0, 500_000, None).unwrap_err().to_string().contains("limits.memory"));
    }
}
