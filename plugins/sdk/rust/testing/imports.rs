//! The contract's imports off WebAssembly: its own types, with a host in memory in place of its calls.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::bindings::lsnpipe::plugin as real;
use crate::{Failure, Result};
pub use real::{catalog, kafka, objects, parquet, sql};

type Fetch = Box<dyn FnMut(&http_client::Request) -> http_client::Response>;

#[derive(Default)]
pub(super) struct Host {
    pub state: BTreeMap<Vec<u8>, Vec<u8>>,
    pub fetch: Option<Fetch>,
    pub messages: Vec<messages::Message>,
    pub printed: Vec<u8>,
}

thread_local! {
    pub(super) static HOST: RefCell<Host> = RefCell::default();
}

/// Lets a plugin that hands a resource to `sql` or `kafka` compile, so that the rest of it can be tested.
macro_rules! stands_in {
    ($($own:ty => $real:ty),*) => {$(
        impl std::ops::Deref for $own {
            type Target = $real;

            fn deref(&self) -> &$real {
                panic!("this needs the real host: use `lsnpipe plugin test`")
            }
        }

        impl $own {
            /// # Safety
            /// The generated exports name it, and never run off WebAssembly.
            #[doc(hidden)]
            pub unsafe fn from_handle(_: u32) -> Self {
                unreachable!()
            }
        }
    )*};
}
stands_in!(
    events::Batch => real::events::Batch,
    messages::Writer => real::messages::Writer,
    messages::Delivery => real::messages::Delivery
);

pub mod events {
    pub use super::real::events::*;
    pub use crate::testing::batch::Batch;
}

pub mod messages {
    pub use super::real::messages::*;
    use super::{HOST, Result};
    pub use crate::Batch;

    #[derive(Debug)]
    pub struct Writer {
        pub(crate) number: usize,
    }

    impl Writer {
        pub fn push(&self, message: &Message) {
            HOST.with_borrow_mut(|host| host.messages.push(message.clone()));
        }

        pub fn set_preamble(&self, _: &[u8]) {}

        pub fn event_id(&self, row: u32) -> Option<String> {
            Some(format!("test-{}-{row:08x}", self.number))
        }
    }

    /// Of one event, whose message is its JSON as `play` returns it.
    #[derive(Debug)]
    pub struct Delivery {
        pub(crate) number: usize,
        pub(crate) batch: Batch,
    }

    impl Delivery {
        pub fn id(&self) -> String {
            format!("test-{}", self.number)
        }

        pub fn batches(&self) -> Vec<Batch> {
            vec![self.batch.copy()]
        }

        pub fn order(&self) -> Vec<Place> {
            (0..self.batch.row_count()).map(|row| Place { batch: 0, row, number: row }).collect()
        }

        pub fn media_type(&self) -> String {
            "application/json".into()
        }

        pub fn messages(&self) -> Result<Vec<Message>> {
            let (events, last) = (crate::testing::samples::events(&self.batch), self.batch.row_count() as usize - 1);
            Ok(events.iter().map(|event| Message::new(last, None, event.to_string().into())).collect())
        }

        pub fn joined(&self, _: Option<u32>, terminator: &[u8]) -> Result<Vec<u8>> {
            let values = self.messages()?.into_iter().filter_map(|message| message.value);
            Ok(values.flat_map(|value| [&value, terminator].concat()).collect())
        }

        pub fn preamble(&self, _: u32) -> Result<Vec<u8>> {
            Ok(Vec::new())
        }

        pub fn confirm(&self, _: u32) {}

        pub fn follows_rejection(&self) -> bool {
            false
        }
    }
}

pub mod host {
    pub use super::real::host::*;

    pub fn log(level: Level, message: &str) {
        eprintln!("{level:?}: {message}");
    }

    pub fn count(_: &str, _: u64) {}
}

pub mod state {
    use super::HOST;

    pub fn get(key: &[u8]) -> Option<Vec<u8>> {
        HOST.with_borrow(|host| host.state.get(key).cloned())
    }

    pub fn set(key: &[u8], value: &[u8]) {
        HOST.with_borrow_mut(|host| host.state.insert(key.into(), value.into()));
    }

    pub fn remove(key: &[u8]) {
        HOST.with_borrow_mut(|host| host.state.remove(key));
    }
}

pub mod http_client {
    pub use super::real::http_client::*;
    use super::{HOST, Result};

    pub fn send(request: &Request) -> Result<Response> {
        let answer = HOST.with_borrow_mut(|host| host.fetch.as_mut().map(|fetch| fetch(request)));
        answer.ok_or_else(|| super::Failure::fatal("the request was denied. Give the test a `fetch` that answers it"))
    }
}

pub mod console {
    pub use super::real::console::*;
    use super::{HOST, Result};

    pub fn write(bytes: &[u8]) -> Result<()> {
        HOST.with_borrow_mut(|host| host.printed.extend(bytes));
        Ok(())
    }
}
