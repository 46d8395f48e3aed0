//! The `parquet`, `objects` and `catalog` imports.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use wasmtime::component::Resource;
use wasmtime::{Result, bail};

use super::bindings::events::{self, Failure};
use super::bindings::{catalog, objects, parquet};
use super::guest::Guest;
use super::handles::Handles;
use crate::event::DecimalType;
use crate::target;
use crate::target::lake::StoreAddress;
use crate::target::lake::catalog::Catalog;
use crate::target::lake::column::FieldType;
use crate::target::lake::parquet::{Content, Field, File, Line};
use crate::target::lake::store::{Key, Store};

const REQUESTS_AT_ONCE: usize = 16;
/// Longer than any wait that the store's and the catalog's own limits allow.
const UNTIMED: Duration = Duration::from_secs(86_400);

type Outcome<T> = Result<T, Failure>;

#[derive(Default)]
pub struct Lake {
    store: Option<Arc<Store>>,
    catalog: Option<Catalog>,
    files: Handles<File>,
    /// The size of all the files.
    held: usize,
}

async fn untimed<T>(
    excused: Arc<Mutex<Duration>>,
    wait: impl Future<Output = Result<T, target::Failure>>,
) -> Outcome<T> {
    let (began, before) = (Instant::now(), std::mem::replace(&mut *excused.lock(), UNTIMED));
    let outcome = wait.await;
    *excused.lock() = before + began.elapsed();
    Ok(outcome?)
}

async fn all<T>(requests: Vec<impl Future<Output = Result<T, target::Failure>>>) -> Result<Vec<T>, target::Failure> {
    stream::iter(requests).buffered(REQUESTS_AT_ONCE).try_collect().await
}

impl Guest {
    fn may_use(&self, what: &str, changes: bool) -> Outcome<()> {
        match self.withheld(&format!("use its {what}")) {
            Some(failure) => Err(failure),
            None if changes && self.inspects => Err(Failure::fatal(format!("`inspect` may not change the {what}"))),
            None => Ok(()),
        }
    }

    fn store(&mut self, changes: bool) -> Outcome<Arc<Store>> {
        let grants = &self.plugin.grants;
        let address = grants.objects.as_ref().ok_or_else(|| {
            Failure::fatal("it needs a place for its files. Add to its [[sink]]: allow.objects = \"s3://BUCKET/FOLDER\", or a folder")
        })?;
        self.may_use("store", changes)?;
        let store = match self.lake.store.take() {
            Some(store) => store,
            None => Store::new(address, &grants.authorities)?.into(),
        };
        Ok(self.lake.store.insert(store).clone())
    }

    fn key(&self, path: String) -> Outcome<Key> {
        let key = Key::new(path)?;
        if let Some(StoreAddress::Folder(folder)) = &self.plugin.grants.objects {
            self.plugin.grants.private.admit(&folder.join(key.as_str())).map_err(Failure::fatal)?;
        }
        Ok(key)
    }

    fn keys(&self, paths: Vec<String>) -> Outcome<Vec<Key>> {
        paths.into_iter().map(|path| self.key(path)).collect()
    }

    /// Counts a file's change of size.
    fn hold(&mut self, before: usize, after: usize) -> Result<()> {
        self.lake.held = self.lake.held + after - before;
        if self.lake.held > self.plugin.limits.memory {
            let limit = ByteSize(self.plugin.limits.memory as u64);
            bail!("its Parquet files take more than {limit}. Raise limits.memory, or lower its roll-size");
        }
        Ok(())
    }

    fn take_file(&mut self, handle: &Resource<parquet::File>) -> Option<File> {
        self.lake.files.remove(handle).inspect(|file| self.lake.held -= file.size())
    }

    async fn put_object(&mut self, path: String, bytes: Vec<u8>, replace: bool) -> Outcome<bool> {
        let (store, key) = (self.store(true)?, self.key(path)?);
        untimed(self.excused.clone(), store.put(&key, bytes.into(), replace)).await
    }
}

impl From<parquet::Field> for Field {
    fn from(field: parquet::Field) -> Self {
        use parquet::FieldType as Type;
        let field_type = match field.field_type {
            Type::Boolean => FieldType::Boolean,
            Type::Int32 => FieldType::Int32,
            Type::Int64 => FieldType::Int64,
            Type::Float32 => FieldType::Float32,
            Type::Float64 => FieldType::Float64,
            Type::Decimal(decimal) => {
                FieldType::Decimal(DecimalType { precision: decimal.precision, scale: decimal.scale })
            }
            Type::Text => FieldType::Text,
            Type::Bytes => FieldType::Bytes,
            Type::Uuid => FieldType::Uuid,
            Type::Date => FieldType::Date,
            Type::Time => FieldType::Time,
            Type::Timestamp => FieldType::Timestamp,
            Type::TimestampTz => FieldType::TimestampTz,
        };
        let content = match field.content {
            parquet::Content::Column(name) => Content::Column(name),
            parquet::Content::Op => Content::Op,
            parquet::Content::Lsn => Content::Lsn,
            parquet::Content::CommitTime => Content::CommitTime,
            parquet::Content::Sequence => Content::Sequence,
        };
        Field { name: field.name, id: field.id, field_type, required: field.required, content }
    }
}

impl parquet::Host for Guest {
    fn create(&mut self, fields: Vec<parquet::Field>) -> Result<Outcome<Resource<parquet::File>>> {
        let file = match File::new(fields.into_iter().map(Into::into).collect()) {
            Ok(file) => file,
            Err(failure) => return Ok(Err(failure.into())),
        };
        self.hold(0, file.size())?;
        Ok(Ok(self.lake.files.add(file)))
    }
}

impl parquet::HostFile for Guest {
    fn append(
        &mut self,
        handle: Resource<parquet::File>,
        batch: Resource<events::Batch>,
        lines: Vec<parquet::Line>,
    ) -> Result<Outcome<u64>> {
        let line = |line: parquet::Line| Line {
            row: (line.op != parquet::Op::Truncate).then_some(line.row as usize),
            op: ["read", "insert", "update", "delete", "truncate"][line.op as usize],
            sequence: line.sequence,
        };
        let (file, lines) = (self.lake.files.get(&handle)?, Vec::from_iter(lines.into_iter().map(line)));
        let before = file.size();
        let appended = file.append(&self.batches.get(&batch)?.batch, &lines);
        let after = file.size();
        self.hold(before, after)?;
        Ok(appended.map(|()| after as u64).map_err(Into::into))
    }

    fn omit(&mut self, handle: Resource<parquet::File>, lines: Vec<u32>) -> Result<()> {
        let file = self.lake.files.get(&handle)?;
        let before = file.size();
        file.omit(lines);
        let after = file.size();
        self.hold(before, after)
    }

    fn drop(&mut self, handle: Resource<parquet::File>) -> Result<()> {
        self.take_file(&handle);
        Ok(())
    }
}

impl objects::Host for Guest {
    async fn location(&mut self) -> Result<Outcome<String>> {
        Ok(self.store(false).map(|store| store.location()))
    }

    async fn get(&mut self, path: String) -> Result<Outcome<Option<Vec<u8>>>> {
        Ok(async {
            let (store, key) = (self.store(false)?, self.key(path)?);
            untimed(self.excused.clone(), store.get(&key)).await
        }
        .await)
    }

    async fn names(&mut self, folder: String) -> Result<Outcome<Vec<String>>> {
        Ok(async {
            let (store, key) = (self.store(false)?, self.key(folder)?);
            untimed(self.excused.clone(), store.names(&key)).await
        }
        .await)
    }

    async fn put(&mut self, path: String, bytes: Vec<u8>) -> Result<Outcome<()>> {
        Ok(self.put_object(path, bytes, true).await.map(drop))
    }

    async fn put_new(&mut self, path: String, bytes: Vec<u8>) -> Result<Outcome<bool>> {
        Ok(self.put_object(path, bytes, false).await)
    }

    async fn upload(
        &mut self,
        files: Vec<(Resource<parquet::File>, Vec<String>)>,
    ) -> Result<Outcome<Vec<objects::Uploaded>>> {
        Ok(async {
            let (store, mut uploads) = (self.store(true)?, Vec::new());
            for (handle, paths) in files {
                let file = self.take_file(&handle).ok_or_else(|| Failure::fatal("a file can be uploaded only once"))?;
                uploads.push(upload(&store, file, self.keys(paths)?));
            }
            untimed(self.excused.clone(), all(uploads)).await
        }
        .await)
    }

    async fn rename(&mut self, paths: Vec<(String, String)>) -> Result<Outcome<()>> {
        Ok(async {
            let (from, to) = paths.into_iter().unzip();
            let (store, from, to) = (self.store(true)?, self.keys(from)?, self.keys(to)?);
            let renames = Vec::from_iter(from.iter().zip(&to).map(|(from, to)| store.rename(from, to)));
            untimed(self.excused.clone(), all(renames)).await.map(drop)
        }
        .await)
    }

    async fn remove(&mut self, paths: Vec<String>) -> Result<Outcome<()>> {
        Ok(async {
            let (store, keys) = (self.store(true)?, self.keys(paths)?);
            let removals = Vec::from_iter(keys.iter().map(|key| store.remove(key)));
            untimed(self.excused.clone(), all(removals)).await.map(drop)
        }
        .await)
    }
}

async fn upload(store: &Store, file: File, keys: Vec<Key>) -> Result<objects::Uploaded, target::Failure> {
    let encoded = file.encode()?;
    for key in &keys {
        store.put(key, encoded.bytes.clone(), true).await?;
    }
    let fields = encoded.summaries.into_iter().map(|(nulls, bounds)| objects::FieldSummary { nulls, bounds }).collect();
    Ok(objects::Uploaded { size: encoded.bytes.len() as u64, rows: encoded.rows, fields })
}

impl catalog::Host for Guest {
    async fn request(&mut self, path: Vec<String>, json: Option<String>) -> Result<Outcome<catalog::Answer>> {
        let Some(address) = &self.plugin.grants.catalog else {
            return Ok(Err(Failure::fatal(
                "it needs a catalog. Add to its [[sink]]: allow.catalog = \"https://HOST\"",
            )));
        };
        if let Err(failure) = self.may_use("catalog", json.is_some()) {
            return Ok(Err(failure));
        }
        let (slot, authorities) = (&mut self.lake.catalog, &self.plugin.grants.authorities);
        let asking = async {
            let catalog = match slot.take() {
                Some(catalog) => catalog,
                None => Catalog::connect(address, authorities).await?,
            };
            slot.insert(catalog).request(&path, json).await
        };
        Ok(untimed(self.excused.clone(), asking).await.map(|(status, json)| catalog::Answer { status, json }))
    }
}
