mod database;
mod job;
mod lake;
mod operator;
mod proxy;
mod replica;
mod target;
mod tenants;
mod worker;

use std::time::{Duration, Instant};

pub use database::Db;
pub use job::{Host, Job, Outcome};
pub use lake::{Iceberg, PARQUET_SINK, assert_holds, assert_logs, in_sequence, operations, parquet_rows, replayed};
pub use operator::{LITE, PAUSING, QUICK_TAKEOVER, copies};
pub use proxy::Proxy;
pub use replica::{Replica, Writers};
pub use serde_json::{Value, json};
pub use target::{Target, all_hold, each_target};
pub use tenants::{KEYED_BY_DATABASE, Tenants, unit};
pub use worker::Debezium;

pub const ITEMS: &str = "CREATE TABLE item (id int PRIMARY KEY, name nvarchar(50), qty int)";
pub const FILE_SINK: &str = "[[sink]]\nuse = 'file'\nallow.dir = 'out'\n";
pub const UNRULY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/plugins/unruly.wasm");

#[track_caller]
pub fn wait_for(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < Duration::from_secs(180), "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A table of the whole numbers from 1, as `n.value`, on any version of SQL Server.
pub fn numbers(count: usize) -> String {
    let digits = (count - 1).max(1).ilog10() as usize + 1;
    let tables: Vec<_> =
        (0..digits).map(|at| format!("(VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9)) d{at}(d)")).collect();
    let sum: Vec<_> = (0..digits).map(|at| format!("d{at}.d * {}", 10usize.pow(at as u32))).collect();
    format!("(SELECT 1 + {0} AS value FROM {1} WHERE {0} < {count}) n", sum.join(" + "), tables.join(", "))
}

/// `item`, with CDC and this many rows.
pub fn items(rows: usize) -> std::sync::Arc<Db> {
    let db = Db::new(ITEMS, &["item"]);
    if rows > 0 {
        db.run(&format!("INSERT item SELECT value, CONCAT('n', value), value FROM {}", numbers(rows)));
    }
    db
}

/// Each event as its operation and its row's id, such as `c1`.
pub fn brief(events: &[Value]) -> Vec<String> {
    let id = |event: &Value| event[if event["op"] == "d" { "before" } else { "after" }]["id"].to_string();
    events.iter().map(|event| format!("{}{}", event["op"].as_str().unwrap(), id(event))).collect()
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}"))).collect()
}

pub const CHINOOK: [&str; 11] = [
    "Album",
    "Artist",
    "Customer",
    "Employee",
    "Genre",
    "Invoice",
    "InvoiceLine",
    "MediaType",
    "Playlist",
    "PlaylistTrack",
    "Track",
];

/// The public Chinook database, from the script that `LSNPIPE_TEST_CHINOOK` names.
pub fn chinook() -> std::sync::Arc<Db> {
    let script = std::fs::read_to_string(std::env::var("LSNPIPE_TEST_CHINOOK").unwrap()).unwrap();
    let mut db = Db::start(Some(Db::settings()), "shop");
    db.run(script.trim_start_matches('\u{feff}'));
    db.name = "Chinook".into();
    db.prepared("", &CHINOOK)
}

/// A number from the environment.
pub fn setting(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| text.parse().unwrap())
}

/// A path in the project.
pub fn project(path: &str) -> std::path::PathBuf {
    std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A port on loopback that nothing listens on.
pub fn closed_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

pub fn afters(events: &[Value]) -> Value {
    events.iter().map(|event| event["after"].clone()).collect()
}

pub fn sorted(events: &[Value]) -> Vec<String> {
    let mut all = brief(events);
    all.sort();
    all
}
