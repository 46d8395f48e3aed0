//! Readers of what the lake sinks write: Parquet in a folder, and Iceberg through Apache's Java library.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use parquet::file::reader::SerializedFileReader;
use parquet::record::Field;

use super::{Db, Job, Proxy, Value, json};

pub const PARQUET_SINK: &str = "[[sink]]\nuse = 'parquet'\nallow.objects = 'lake'\n";

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

pub fn parquet_rows(file: &Path) -> Vec<Value> {
    let cell = |field: &Field| match field {
        Field::Null => Value::Null,
        Field::Str(text) => json!(text),
        other => json!(other.to_string()),
    };
    let rows = SerializedFileReader::try_from(file).unwrap().into_iter().map(Result::unwrap);
    rows.map(|row| row.get_column_iter().map(|(name, field)| (name.clone(), cell(field))).collect()).collect()
}

/// Rows whose cells are text or null.
pub fn in_sequence(mut lines: Vec<Value>) -> Vec<Value> {
    lines.sort_by_key(|line| line["_seq"].as_str().unwrap().parse::<i64>().unwrap());
    lines
}

/// Each line as its operation and its id, such as `insert 1`.
pub fn operations(lines: &[Value]) -> Vec<String> {
    let brief = |line: &Value| format!("{} {}", line["_op"].as_str().unwrap(), line["id"].as_str().unwrap_or("-"));
    lines.iter().map(brief).collect()
}

/// The rows that a changelog leaves, of a table whose key is `id`.
pub fn replayed(lines: &[Value]) -> Vec<Value> {
    let mut rows = BTreeMap::new();
    for line in lines {
        match line["_op"].as_str().unwrap() {
            "truncate" => rows.clear(),
            "delete" => _ = rows.remove(&line["id"].to_string()),
            _ => _ = rows.insert(line["id"].to_string(), line.clone()),
        }
    }
    rows.into_values().collect()
}

#[track_caller]
pub fn assert_holds(rows: &[Value], db: &Db, table: &str, columns: &str) {
    let cells = |row: &Value| Vec::from_iter(columns.split(", ").map(|name| row[name].as_str().map(String::from)));
    let (mut source, mut copy) =
        (db.run(&format!("SELECT {columns} FROM {table}")), Vec::from_iter(rows.iter().map(cells)));
    source.sort();
    copy.sort();
    let difference = source.iter().zip(&copy).find(|(a, b)| a != b);
    assert!(source == copy, "{table}: {} rows against the source's {}; {difference:?}", copy.len(), source.len());
}

/// The changelog must have just the table's events, in their order.
#[track_caller]
pub fn assert_logs(lines: &[Value], events: &[Value], table: &str) {
    let of_event = |event: &Value| {
        let ops = [("r", "read"), ("c", "insert"), ("u", "update"), ("d", "delete")];
        let (_, op) = ops.into_iter().find(|(short, _)| event["op"] == *short).unwrap();
        let row = &event[if op == "delete" { "before" } else { "after" }];
        format!("{op} {} {}", row["id"], row["qty"])
    };
    let of_line = |line: &Value| ["_op", "id", "qty"].map(|name| line[name].as_str().unwrap_or("null")).join(" ");
    let expected: Vec<_> = events.iter().filter(|event| event["source"]["table"] == table).map(of_event).collect();
    let found: Vec<_> = lines.iter().map(of_line).collect();
    let difference = expected.iter().zip(&found).enumerate().find(|(_, (a, b))| a != b);
    assert!(expected == found, "{table}: {} lines for {} events; {difference:?}", found.len(), expected.len());
}

impl Job {
    /// What a reader finds under this folder of the job's.
    pub fn parquet_files(&self, folder: &str) -> Vec<PathBuf> {
        let mut files = files_under(&self.path(folder));
        files.retain(|file| file.extension().is_some_and(|it| it == "parquet"));
        files.sort();
        files
    }

    pub fn changelog(&self, table: &str) -> Vec<Value> {
        in_sequence(
            self.parquet_files(&format!("lake/dbo.{table}")).iter().flat_map(|file| parquet_rows(file)).collect(),
        )
    }
}

/// A namespace of its own in the catalog that `tests/outside/with-lake` starts.
pub struct Iceberg {
    pub namespace: String,
    pub proxy: Proxy,
    url: String,
}

impl Iceberg {
    pub fn if_there() -> Option<Iceberg> {
        let url = std::env::var("LSNPIPE_TEST_ICEBERG").ok()?;
        let proxy = Proxy::to(url.trim_start_matches("http://").into());
        Some(Iceberg { namespace: format!("n{}", fastrand::u32(..)), proxy, url })
    }

    pub fn new() -> Iceberg {
        Iceberg::if_there().expect("run it under tests/outside/with-lake")
    }

    pub fn sink(&self, name: &str) -> String {
        format!(
            "[[sink]]\nname = '{name}'\nuse = 'iceberg'\nallow.objects = 'warehouse'\n\
             allow.catalog = {{ url = 'http://127.0.0.1:{}', token = 'catalog-secret' }}\nconfig.namespace = '{}'\n",
            self.proxy.port, self.namespace
        )
    }

    /// `table` may be followed by `&column=NAME`.
    #[track_caller]
    pub fn ask(&self, action: &str, table: &str) -> Value {
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
        let mut answer =
            agent.get(format!("{}/do/{action}?table={}.{table}", self.url, self.namespace)).call().unwrap();
        let text = answer.body_mut().with_config().limit(u64::MAX).read_to_string().unwrap();
        serde_json::from_str(&text).unwrap_or_else(|_| panic!("{action} {table}: {text:.3000}"))
    }

    #[track_caller]
    pub fn rows(&self, table: &str) -> Vec<Value> {
        self.ask("rows", table).as_array().unwrap().clone()
    }
}
