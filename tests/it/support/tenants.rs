//! Several databases with the same tables, on one simulated server.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Db, Host, ITEMS, Job, Value, json_lines, numbers};

/// Puts each database's rows in the one table `item`, under its name.
pub const KEYED_BY_DATABASE: &str = "[[plugin]]\nuse = 'metadata'\nconfig.named = { tenant = 'database_name' }\n\
                                     [[plugin]]\nuse = 'columns'\nconfig.key = ['tenant', 'id']\n";

pub struct Tenants(pub Arc<Db>);

impl Tenants {
    /// Each has `item`, with CDC and this many rows.
    pub fn new(names: &[&str], rows: usize) -> Self {
        let tenants = Tenants(Arc::new(Db::start(Some(Db::settings()), "shop")));
        names.iter().for_each(|name| tenants.create(name, rows));
        tenants
    }

    pub fn create(&self, name: &str, rows: usize) {
        self.create_with(name, ITEMS, &["item"]);
        if rows > 0 {
            self.run(name, &format!("INSERT item SELECT value, DB_NAME(), value FROM {}", numbers(rows)));
        }
    }

    pub fn create_with(&self, name: &str, schema: &str, captured: &[&str]) {
        self.0.run(&format!("CREATE DATABASE [{name}]"));
        self.run(name, schema);
        self.run(name, "CREATE TABLE lsnpipe_marker (run nvarchar(32) NOT NULL, number bigint NOT NULL, PRIMARY KEY (run, number)); EXEC sys.sp_cdc_enable_db");
        ["lsnpipe_marker"].iter().chain(captured).for_each(|table| self.enable(name, table, ""));
    }

    pub fn enable(&self, name: &str, table: &str, more: &str) {
        let call = "EXEC sys.sp_cdc_enable_table @source_schema = N'dbo', @role_name = NULL, @source_name";
        self.run(name, &format!("{call} = N'{table}'{more}"));
    }

    /// Each row of the last result, with `|` between its cells.
    #[track_caller]
    pub fn run(&self, name: &str, script: &str) -> Vec<String> {
        let rows = self.0.run(&format!("USE [{name}]\nGO\n{script}"));
        let cell = |cell: Option<String>| cell.unwrap_or("NULL".into());
        rows.into_iter().map(|row| row.into_iter().map(cell).collect::<Vec<_>>().join("|")).collect()
    }

    /// `databases` is the key that chooses them, `top` goes above `[source]`, and `rest` continues that.
    pub fn job(&self, databases: &str, top: &str, rest: &str) -> Job {
        let mut job = Job::new(&self.0, "item", "");
        job.source = job.source.replace("database-name = 'shop'", &format!("encrypt = false\n{databases}"));
        job.with(top, rest)
    }
}

/// One database's report, of a status that has many.
pub fn unit<'a>(status: &'a Value, name: &str) -> &'a Value {
    let units = status["units"].as_array().into_iter().flatten();
    units.into_iter().find(|unit| unit["unit"]["name"] == name).unwrap_or(&Value::Null)
}

/// Whether it streams, and its sinks have all that it has read.
pub fn is_level(unit: &Value) -> bool {
    unit["source"]["phase"] == "stream" && unit["sinks"].as_array().unwrap().iter().all(|sink| sink["behind"] == 0)
}

impl Job {
    /// What the file sink has written for every database, one after another.
    pub fn filed_by_all(&self) -> Vec<Value> {
        let within = |folder: PathBuf| folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
        let files = within(self.path("out")).flat_map(within).filter(|file| file.extension() == Some("jsonl".as_ref()));
        let files = BTreeSet::from_iter(files);
        files.iter().flat_map(|file| json_lines(&std::fs::read_to_string(file).unwrap())).collect()
    }
}

impl Host {
    /// Waits until each of these has ended its snapshot, whatever writes go on.
    #[track_caller]
    pub fn streams_at_all(&self, names: &[&str]) -> Value {
        let is_loaded = |unit: &Value| {
            unit["source"]["phase"] == "stream" && super::copies(unit).iter().all(|copy| !copy.ends_with(" loading"))
        };
        self.until("the streams", |status| names.iter().all(|name| is_loaded(unit(status, name))))
    }

    /// Waits until it has just these databases, and each is level.
    #[track_caller]
    pub fn streams(&self, names: &[&str]) -> Value {
        self.until(&format!("{names:?} to stream"), |status| {
            status["units"].as_array().unwrap().len() == names.len()
                && names.iter().all(|name| is_level(unit(status, name)))
        })
    }
}
