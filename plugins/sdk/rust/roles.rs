//! The four roles, and the macros that export them.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use crate::bindings::deserializer::exports::lsnpipe::plugin::deserializer;
use crate::bindings::filter::exports::lsnpipe::plugin::filter;
use crate::bindings::sink::exports::lsnpipe::plugin::sink;
use crate::bindings::transform::exports::lsnpipe::plugin::transform;
use crate::{Batch, Delivery, Failure, Result, Row, Rows, Writer};
pub use {filter::Verdict, sink::Resume};

pub trait Filter: Sized + 'static {
    type Config: DeserializeOwned;
    fn new(config: Self::Config) -> Result<Self>;
    /// One verdict a row.
    fn judge(&mut self, batch: &Batch) -> Result<Vec<Verdict>>;
}

pub trait Transform: Sized + 'static {
    type Config: DeserializeOwned;
    fn new(config: Self::Config) -> Result<Self>;
    /// Empty batches announce a table's shape: treat them like any other.
    fn apply(&mut self, batch: Batch) -> Result<Vec<Batch>>;
}

pub trait Deserializer: Sized + 'static {
    type Config: DeserializeOwned;
    fn new(config: Self::Config) -> Result<Self>;
    fn media_type(&self) -> &str;
    fn deserialize(&mut self, batch: &Batch, out: &Writer) -> Result<()>;
}

pub trait Sink: Sized + 'static {
    type Config: DeserializeOwned;
    /// Checks the configuration and touches nothing: the version being replaced may still be writing.
    fn new(config: Self::Config) -> Result<Self>;
    /// Discards anything uncommitted, and says what the target holds.
    fn open(&mut self, _name: &str) -> Result<Resume> {
        Ok(Resume::Untracked)
    }
    fn write(&mut self, delivery: &Delivery) -> Result<()>;
    /// Makes every write durable, atomically with `receipt` where the target can.
    fn commit(&mut self, _receipt: &str) -> Result<()> {
        Ok(())
    }
}

thread_local! {
    static PLUGIN: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

pub(crate) fn start<C: DeserializeOwned, T: 'static>(json: &str, new: fn(C) -> Result<T>) -> Result<()> {
    // `()` as a configuration reads from null, and an absent one arrives as `{}`.
    let config = serde_json::from_str(json).or_else(|error| match json {
        "{}" => serde_json::from_str("null").map_err(|_| error),
        _ => Err(error),
    });
    let config = config.map_err(|error| Failure::fatal(format!("config: {}", explain(json, &error))))?;
    PLUGIN.set(Some(Box::new(new(config)?)));
    Ok(())
}

/// serde quotes a value of the wrong type, which may be a secret, so this names its key instead.
fn explain(json: &str, error: &serde_json::Error) -> String {
    let message = error.to_string();
    let cause = message.rsplit_once(" at line ").map_or(&*message, |(cause, _)| cause);
    let Some((_, wanted)) = cause.rsplit_once(", expected ").filter(|_| cause.starts_with("invalid ")) else {
        return cause.into();
    };
    let read = json.get(..error.column()).filter(|_| error.line() == 1);
    let key = read.and_then(|read| read.rsplit_once("\":")?.0.rsplit('"').next());
    format!("{} must be {wanted}", key.map_or("a value".into(), |key| format!("`{key}`")))
}

pub(crate) fn with<T: 'static, R>(call: impl FnOnce(&mut T) -> R) -> R {
    PLUGIN.with_borrow_mut(|plugin| call(plugin.as_mut().and_then(|p| p.downcast_mut()).expect("init comes first")))
}

pub struct Exported<T>(PhantomData<T>);

impl<T: Filter> filter::Guest for Exported<T> {
    fn init(config: String) -> Result<()> {
        start(&config, T::new)
    }

    fn judge(batch: Batch) -> Result<Vec<Verdict>> {
        with(|plugin: &mut T| plugin.judge(&batch))
    }
}

impl<T: Transform> transform::Guest for Exported<T> {
    fn init(config: String) -> Result<()> {
        start(&config, T::new)
    }

    fn apply(batch: Batch) -> Result<Vec<Batch>> {
        with(|plugin: &mut T| plugin.apply(batch))
    }
}

impl<T: Deserializer> deserializer::Guest for Exported<T> {
    fn init(config: String) -> Result<String> {
        start(&config, T::new)?;
        Ok(with(|plugin: &mut T| plugin.media_type().into()))
    }

    fn deserialize(batch: Batch, out: Writer) -> Result<()> {
        with(|plugin: &mut T| plugin.deserialize(&batch, &out))
    }
}

impl<T: Sink> sink::Guest for Exported<T> {
    fn init(config: String) -> Result<()> {
        start(&config, T::new)
    }

    fn open(name: String) -> Result<Resume> {
        with(|plugin: &mut T| plugin.open(&name))
    }

    fn write(delivery: Delivery) -> Result<()> {
        with(|plugin: &mut T| plugin.write(&delivery))
    }

    fn commit(receipt: String) -> Result<()> {
        with(|plugin: &mut T| plugin.commit(&receipt))
    }

    fn close() {
        PLUGIN.take();
    }
}

/// Holds a row function's configuration, whose type only the function's signature gives.
pub fn configure<C: DeserializeOwned + 'static, R>(json: &str, _: impl Fn(&C, &Row<'_>) -> Result<R>) -> Result<()> {
    start::<C, C>(json, Ok)
}

pub fn judge_rows<C: 'static>(batch: &Batch, keep: impl Fn(&C, &Row<'_>) -> Result<bool>) -> Result<Vec<Verdict>> {
    let rows = Rows::new(batch);
    with(|config: &mut C| {
        let judge = |row: Row<'_>| match (keep(config, &row), rows.met_unavailable.take()) {
            (Err(failure), _) => Err(failure.at(row.index())),
            (_, true) => Ok(Verdict::Unknown),
            (Ok(true), _) => Ok(Verdict::Keep),
            (Ok(false), _) => Ok(Verdict::Drop),
        };
        rows.iter().map(judge).collect()
    })
}

pub fn change_rows<C: 'static>(
    batch: Batch,
    reshape: impl Fn(&C, &Batch) -> Result<()>,
    change: impl Fn(&C, &Row<'_>) -> Result<()>,
) -> Result<Vec<Batch>> {
    with(|config: &mut C| {
        reshape(config, &batch)?;
        let rows = Rows::new(&batch);
        rows.iter().try_for_each(|row| change(config, &row).map_err(|failure| failure.at(row.index())))?;
        rows.save()
    })?;
    Ok(vec![batch])
}

/// Exports a type that implements a role's trait: `export!(sink: MySink);`
///
/// A sink's optional traits follow the type: `export!(sink: MySink, Inspect, Sweep, Idle);`
#[macro_export]
macro_rules! export {
    ($role:ident: $plugin:ty $(, $optional:ident)* $(,)?) => {
        type LsnpipeExport = $crate::roles::Exported<$plugin>;
        $crate::export_guest!($role, LsnpipeExport);
        $($crate::export_guest!($optional, LsnpipeExport);)*
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_guest {
    (filter, $guest:ident) => { $crate::export_guest!(filter, export_filter, $guest, testable); };
    (transform, $guest:ident) => { $crate::export_guest!(transform, export_transform, $guest, testable); };
    (deserializer, $guest:ident) => { $crate::export_guest!(deserializer, export_deserializer, $guest, testable); };
    (sink, $guest:ident) => { $crate::export_guest!(sink, export_sink, $guest, testable); };
    (Inspect, $guest:ident) => { $crate::export_guest!(inspect, export_inspect, $guest); };
    (Sweep, $guest:ident) => { $crate::export_guest!(sweep, export_sweep, $guest); };
    (Idle, $guest:ident) => { $crate::export_guest!(idle, export_idle, $guest); };
    (Pace, $guest:ident) => { $crate::export_guest!(pace, export_pace, $guest); };
    ($role:ident, $export:ident, $guest:ident, testable) => {
        $crate::export_guest!($role, $export, $guest);
        #[cfg(not(target_family = "wasm"))]
        pub const LSNPIPE_PLUGIN: $crate::testing::Plugin = $crate::testing::Plugin::$role::<$guest>();
    };
    ($role:ident, $export:ident, $guest:ident) => {
        #[cfg(target_family = "wasm")]
        $crate::bindings::$role::$export!($guest with_types_in $crate::bindings::$role);
    };
}

/// Exports a `fn(&Config, &Row) -> Result<bool>` as a filter that keeps the rows for which it is true.
#[macro_export]
macro_rules! filter {
    ($keep:path) => {
        struct LsnpipeExport;
        impl $crate::bindings::filter::exports::lsnpipe::plugin::filter::Guest for LsnpipeExport {
            fn init(config: String) -> $crate::Result<()> {
                $crate::roles::configure(&config, $keep)
            }
            fn judge(batch: $crate::Batch) -> $crate::Result<Vec<$crate::Verdict>> {
                $crate::roles::judge_rows(&batch, $keep)
            }
        }
        $crate::export_guest!(filter, LsnpipeExport);
    };
}

/// Exports a `fn(&Config, &Row) -> Result<()>` as a transform. To add or drop columns first, also
/// pass `reshape = ` a `fn(&Config, &Batch) -> Result<()>`.
#[macro_export]
macro_rules! transform {
    ($change:path) => {
        $crate::transform!($change, reshape = |_, _| Ok(()));
    };
    ($change:path, reshape = $reshape:expr) => {
        struct LsnpipeExport;
        impl $crate::bindings::transform::exports::lsnpipe::plugin::transform::Guest for LsnpipeExport {
            fn init(config: String) -> $crate::Result<()> {
                $crate::roles::configure(&config, $change)
            }
            fn apply(batch: $crate::Batch) -> $crate::Result<Vec<$crate::Batch>> {
                $crate::roles::change_rows(batch, $reshape, $change)
            }
        }
        $crate::export_guest!(transform, LsnpipeExport);
    };
}
