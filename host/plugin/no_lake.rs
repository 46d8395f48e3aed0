//! Stands in for `lake` in a build without that feature.

use wasmtime::Result;
use wasmtime::component::Resource;

use super::bindings::events::{Batch, Failure};
use super::bindings::{catalog, objects, parquet};
use super::guest::Guest;
use crate::target;

type Refused<T> = Result<Result<T, Failure>>;
type File = Resource<parquet::File>;

#[derive(Default)]
pub struct Lake;

impl Lake {
    fn refuse<T>(&self) -> Refused<T> {
        Ok(Err(target::Failure::not_built("lake").into()))
    }
}

impl parquet::Host for Guest {
    fn create(&mut self, _: Vec<parquet::Field>) -> Refused<File> {
        self.lake.refuse()
    }
}

impl parquet::HostFile for Guest {
    fn append(&mut self, _: File, _: Resource<Batch>, _: Vec<parquet::Line>) -> Refused<u64> {
        self.lake.refuse()
    }

    fn omit(&mut self, _: File, _: Vec<u32>) -> Result<()> {
        Ok(())
    }

    fn drop(&mut self, _: File) -> Result<()> {
        Ok(())
    }
}

macro_rules! refused {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        $(async fn $name(&mut self, $(_: $parameter),*) -> Refused<$result> {
            self.lake.refuse()
        })*
    };
}

impl objects::Host for Guest {
    refused! {
        location() -> String;
        get(String) -> Option<Vec<u8>>;
        names(String) -> Vec<String>;
        put(String, Vec<u8>) -> ();
        put_new(String, Vec<u8>) -> bool;
        upload(Vec<(File, Vec<String>)>) -> Vec<objects::Uploaded>;
        rename(Vec<(String, String)>) -> ();
        remove(Vec<String>) -> ();
    }
}

impl catalog::Host for Guest {
    refused! {
        request(Vec<String>, Option<String>) -> catalog::Answer;
    }
}
