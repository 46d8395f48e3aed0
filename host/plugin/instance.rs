//! Calls into one instance of a plugin, under its deadline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use wasmtime::Store;
use wasmtime::component::{ComponentNamedList, Lift, Lower, Resource};

use super::bindings::events::{self, Failure};
use super::bindings::{Inspection, Resume, Verdict};
use super::delivery::Delivery;
use super::fault::{Fault, FaultKind, trapped};
use super::folder::Reach;
use super::guest::{Guest, clipped};
use super::role::Role;
use super::spec::Plugin;
use super::state::SharedState;
use crate::event::{Batch, Messages, Traced};

pub struct Instance {
    plugin: Plugin,
    store: Store<Guest>,
    exports: Option<wasmtime::component::Instance>,
    /// For a trial: state is read but never saved.
    rehearses: bool,
    pub media_type: String,
}

type Outcome<T> = Result<T, Fault>;

impl Instance {
    /// Instantiates the plugin and runs its `init`. One that rehearses changes nothing through any grant.
    pub async fn start(plugin: &Plugin, state: SharedState, rehearses: bool) -> Outcome<Self> {
        let reach = match plugin.module.role {
            _ if rehearses && !plugin.grants.in_rehearsals => Reach::Rehearse,
            Role::Sink => Reach::Prepare,
            _ => Reach::Create,
        };
        Instance::start_with(plugin, state, rehearses, reach).await
    }

    async fn start_with(plugin: &Plugin, state: SharedState, rehearses: bool, reach: Reach) -> Outcome<Self> {
        let guest = Guest::new(plugin.terms(), state, reach);
        let guest = guest.map_err(|error| Fault::new(FaultKind::Fatal, format!("{error:#}")))?;
        let pre = &plugin.module.linked.pre;
        let mut store = Store::new(pre.engine(), guest);
        store.limiter(|guest| guest);
        store.set_hostcall_fuel(plugin.limits.output);
        store.epoch_deadline_async_yield_and_update(1);
        let mut instance =
            Instance { plugin: plugin.clone(), store, exports: None, rehearses, media_type: String::new() };
        let made = instance.timed(async |store| pre.instantiate_async(store).await).await;
        instance.exports = Some(made.map_err(|fault| instance.explain(fault))?);
        let config = (plugin
            .module
            .script
            .as_ref()
            .map_or_else(|| plugin.config.clone(), |script| script.launch(&plugin.config)),);
        match plugin.module.role {
            Role::Deserializer => {
                instance.media_type =
                    instance.call("init", 0, config, |_, media_type: String| Ok(clipped(&media_type).into())).await?
            }
            _ => instance.call("init", 0, config, |_, ()| Ok(())).await?,
        }
        Ok(instance)
    }

    /// A guest keeps the folder that it first saw, so a sink that began with a stand-in begins again.
    async fn enter_folder(&mut self) -> Outcome<()> {
        let guest = self.store.data();
        if guest.folder.stands_in() && !guest.rehearses {
            let (plugin, state) = (self.plugin.clone(), guest.state.shared());
            *self = Instance::start_with(&plugin, state, self.rehearses, Reach::Create).await?;
        }
        Ok(())
    }

    async fn timed<T>(&mut self, action: impl AsyncFnOnce(&mut Store<Guest>) -> wasmtime::Result<T>) -> Outcome<T> {
        let limit = self.plugin.time_limit();
        let (began, excused) = (Instant::now(), self.store.data().excused.clone());
        *excused.lock() = Duration::ZERO;
        self.store.set_epoch_deadline(1);
        let mut running = std::pin::pin!(action(&mut self.store));
        loop {
            let left = (limit + *excused.lock()).saturating_sub(began.elapsed());
            if left.is_zero() {
                return Err(Fault::new(
                    FaultKind::TimedOut,
                    format!("a call took more than {limit:?}. If it needs that, raise limits.time"),
                ));
            }
            // What is excused in advance shrinks again once the wait is over.
            if let Ok(result) = tokio::time::timeout(left.min(limit), &mut running).await {
                return result.map_err(|error| trapped(&error));
            }
        }
    }

    /// `finish` takes what it needs from the call's handles before they expire.
    async fn call<P, R, T>(
        &mut self,
        name: &str,
        rows: usize,
        params: P,
        finish: impl FnOnce(&mut Guest, R) -> Result<T, String>,
    ) -> Outcome<T>
    where
        P: ComponentNamedList + Lower + Send + Sync + 'static,
        R: Lift + Send + Sync + 'static,
    {
        let began = Instant::now();
        let result = match self.invoke::<P, (Result<R, Failure>,)>(name, params).await {
            Ok((Ok(value),)) => {
                finish(self.store.data_mut(), value).map_err(|why| Fault::new(FaultKind::Rejected, why))
            }
            Ok((Err(failure),)) => Err(failure.into()),
            Err(fault) => Err(fault),
        };
        let result = result.map_err(|fault| self.explain(fault));
        let guest = self.store.data_mut();
        guest.end_call();
        match result {
            Err(_) => guest.state.discard(),
            // What `init` writes waits for the first call, since a candidate may yet be refused.
            Ok(_) if self.rehearses || name == "init" => {}
            Ok(_) => guest.state.commit(),
        }
        for line in guest.printed.take().lines().chain(guest.denial.take().as_deref()) {
            tracing::info!("{}: {line}", guest.plugin.name);
        }
        let mut meter = guest.plugin.meter.lock();
        meter.calls += 1;
        meter.seconds += began.elapsed().as_secs_f64();
        if result.is_ok() {
            meter.rows += rows as u64
        } else {
            meter.errors += 1
        }
        result
    }

    /// `name` is a function of the plugin's role, or `interface.function`.
    async fn invoke<P, R>(&mut self, name: &str, params: P) -> Outcome<R>
    where
        P: ComponentNamedList + Lower + Send + Sync + 'static,
        R: ComponentNamedList + Lift + Send + Sync + 'static,
    {
        let unfit = || {
            Fault::new(
                FaultKind::Fatal,
                format!("its `{name}` doesn't match the contract. Rebuild it against this lsnpipe's WIT"),
            )
        };
        let (instance, module) = (self.exports.ok_or_else(unfit)?, self.plugin.module.clone());
        let role = module.role.to_string();
        let (interface, name) = name.split_once('.').unwrap_or((&role, name));
        let interface =
            module.export(interface).and_then(|full| instance.get_export_index(&mut self.store, None, full));
        let interface = interface.ok_or_else(unfit)?;
        let index = instance.get_export_index(&mut self.store, Some(&interface), name).ok_or_else(unfit)?;
        let function = instance.get_typed_func::<P, R>(&mut self.store, index).map_err(|_| unfit())?;
        self.timed(async |store| function.call_async(store, params).await).await
    }

    /// Adds what the guest printed, and the grant that it lacked.
    fn explain(&self, mut fault: Fault) -> Fault {
        let guest = self.store.data();
        let (printed, grants) = (guest.printed.take(), &guest.plugin.grants);
        if !printed.is_empty() {
            fault.message = format!("{}\n{printed}", fault.message);
        }
        // Without a grant the guest's own libc refuses, so the host sees only the complaint.
        let mentions = |words: &[&str]| words.iter().any(|word| fault.message.contains(word));
        let hint = guest.denial.take().or_else(|| match () {
            _ if grants.dir.is_none()
                && mentions(&[
                    "No such file",
                    "pre-opened",
                    "FileNotFound",
                    "kind: NotFound",
                    "ENOENT",
                    "not permitted",
                ]) =>
            {
                Some("It has no folder. To give it one, add: allow.dir = \"FOLDER\"".into())
            }
            _ if mentions(&["environment variable not", "NotPresent", "os.environ"]) => {
                Some("It sees only the variables that you name: allow.env = [\"NAME\"]".into())
            }
            _ => None,
        });
        fault.withheld = guest.denial.has_withheld();
        fault.message.extend(hint.map(|hint| format!("\n{hint}")));
        fault
    }

    fn lend(&mut self, batch: &Batch) -> Resource<events::Batch> {
        self.store.data_mut().batches.add(Traced::new(batch.clone()))
    }

    pub async fn judge(&mut self, batch: &Batch) -> Outcome<Vec<Verdict>> {
        let (handle, rows) = (self.lend(batch), batch.len());
        let one_each = |_: &mut Guest, verdicts: Vec<Verdict>| match verdicts.len() {
            count if count != rows => Err(format!("it gave {count} verdicts for {rows} rows")),
            _ if verdicts
                .iter()
                .zip(&batch.kinds)
                .any(|(&verdict, kind)| verdict == Verdict::Unknown && !kind.removes()) =>
            {
                Err("it can't judge a new image, because a value is unavailable".into())
            }
            _ => Ok(verdicts),
        };
        self.call("judge", rows, (handle,), one_each).await
    }

    pub async fn apply(&mut self, batch: &Batch) -> Outcome<Vec<Traced>> {
        let handle = self.lend(batch);
        let collect = |guest: &mut Guest, handles: Vec<Resource<events::Batch>>| {
            let outputs: Option<Vec<Traced>> = handles.iter().map(|handle| guest.batches.remove(handle)).collect();
            let mut outputs = outputs.ok_or("it returned a batch from an earlier call")?;
            outputs.iter_mut().for_each(|output| output.batch.admit_nulls());
            Ok(outputs)
        };
        self.call("apply", batch.len(), (handle,), collect).await
    }

    pub async fn deserialize(&mut self, delivery_id: &str, batch: &Batch) -> Outcome<Messages> {
        let handle = self.lend(batch);
        self.store.data_mut().written = Messages::default();
        let writer: Resource<super::bindings::messages::Writer> =
            self.store.data_mut().writers.add((delivery_id.into(), batch.clone()));
        let collect = |guest: &mut Guest, ()| {
            let mut messages = std::mem::take(&mut guest.written);
            messages.list.sort_by_key(|message| message.row);
            match messages.list.last().filter(|message| message.row as usize >= batch.len().max(1)) {
                Some(message) => Err(format!("it wrote a message for row {} of {}", message.row, batch.len())),
                None => Ok(messages),
            }
        };
        self.call("deserialize", batch.len(), (handle, writer), collect).await
    }

    fn lend_all(&mut self, batches: &[Batch]) -> Vec<Resource<events::Batch>> {
        batches.iter().map(|batch| self.lend(batch)).collect()
    }

    /// None for a sink that can't be inspected.
    pub async fn inspect(&mut self, name: &str, tables: &[Batch]) -> Outcome<Option<Inspection>> {
        let plugin = &self.plugin;
        if plugin.module.export("inspect").is_none() {
            return Ok(None);
        }
        if plugin.grants.dir.as_ref().is_some_and(|dir| dir.is_dir()) {
            self.enter_folder().await?;
        }
        let (handles, guest) = (self.lend_all(tables), self.store.data_mut());
        let marks = (guest.connections.mark(), guest.producers.mark());
        guest.inspects = true;
        let one_each = |_: &mut Guest, found: Inspection| match found.tables.len() {
            count if count == tables.len() => Ok(Some(found)),
            count => Err(format!("it gave {count} plans for {} tables", tables.len())),
        };
        let found = self.call("inspect.inspect", 0, (name.to_owned(), handles), one_each).await;
        let guest = self.store.data_mut();
        guest.inspects = false;
        guest.connections.forget_after(marks.0);
        guest.producers.forget_after(marks.1);
        found
    }

    pub async fn begin_sweep(&mut self, tables: &[Batch]) -> Outcome<()> {
        let handles = self.lend_all(tables);
        self.call("sweep.begin", 0, (handles,), |_, ()| Ok(())).await
    }

    /// Returns why the sink had to keep rows that were not written again.
    pub async fn finish_sweep(&mut self, tables: &[Batch], delete: bool) -> Outcome<Option<String>> {
        let handles = self.lend_all(tables);
        let reason = |_: &mut Guest, kept: Option<String>| Ok(kept.map(|why| clipped(&why).into()));
        self.call("sweep.finish", 0, (handles, delete), reason).await
    }

    pub async fn tick(&mut self) -> Outcome<()> {
        if !self.plugin.module.ticks() {
            return Ok(());
        }
        self.call("idle.tick", 0, (), |_, ()| Ok(())).await
    }

    /// Whether a sink that has written wants to commit now.
    pub async fn is_due(&mut self) -> Outcome<bool> {
        self.call("pace.due", 0, (), |_, due| Ok(due)).await
    }

    pub async fn open(&mut self, name: &str) -> Outcome<Resume> {
        self.enter_folder().await?;
        // Opening discards what is uncommitted, which must not be another host's. Older sinks expect no lock file.
        if self.plugin.module.export("inspect").is_some() {
            let locked = self.store.data_mut().folder.lock(name).await;
            locked.map_err(|error| Fault::new(FaultKind::Fatal, format!("{error:#}")))?;
        }
        self.call("open", 0, (name.to_owned(),), |_, resume| Ok(resume)).await
    }

    pub async fn write(&mut self, delivery: Arc<Delivery>) -> Outcome<()> {
        let rows = delivery.order.len();
        let handle: Resource<super::bindings::messages::Delivery> = self.store.data_mut().deliveries.add(delivery);
        self.call("write", rows, (handle,), |_, ()| Ok(())).await
    }

    pub async fn commit(&mut self, receipt: &str) -> Outcome<()> {
        self.call("commit", 0, (receipt.to_owned(),), |_, ()| Ok(())).await
    }

    pub async fn close(mut self) {
        if let Err(fault) = self.invoke::<(), ()>("close", ()).await {
            tracing::warn!("{}: closing: {fault}", self.plugin.name);
        }
    }
}
