//! The sql sink's `inspect` and `sweep`, called as no pipeline can be made to: repeated, and cut off at each step.

use std::sync::Arc;

use crate::event::{Batch, Column, DataType, Entry, Kind, Notice, Origin, Place, SourceTable, Table, TableName, Value};
use crate::json::Json;
use crate::plugin::{Code, Delivery, Fault, FaultKind, Grants, Instance, Plugin, SharedState};
use crate::target::sql::{Address, Connection};

struct Sink {
    plugin: Plugin,
    instance: Instance,
    commits: u32,
    folder: tempfile::TempDir,
}

async fn query(address: &Address, statements: &str) -> Vec<String> {
    let (mut connection, mut rows) = (Connection::open(address).await.ok().unwrap(), Vec::new());
    let mut keep = |row: Vec<Option<String>>| {
        rows.push(row.into_iter().map(Option::unwrap_or_default).collect::<Vec<_>>().join("|"));
        Ok(())
    };
    for statement in statements.split(';') {
        connection.scan(statement, &mut keep).await.unwrap();
    }
    rows.sort();
    rows
}

/// SQLite, and the servers that the environment names.
async fn each_target() -> Vec<Sink> {
    // As `pipeline::runtime` does, since two providers are linked.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let (module, mut sinks) = (Code::named("sql", "".as_ref()).unwrap().load().unwrap(), Vec::new());
    let servers = ["LSNPIPE_TEST_MYSQL", "LSNPIPE_TEST_POSTGRES"].map(|name| std::env::var(name).ok());
    for url in std::iter::once("sqlite://copy.db".to_owned()).chain(servers.into_iter().flatten()) {
        let folder = tempfile::tempdir().unwrap();
        let mut address = Address::parse(&url, folder.path()).unwrap();
        let server = address.clone();
        if let Address::MySql(remote) | Address::Postgres(remote) = &mut address {
            remote.database = format!("lsnpipe_{}", fastrand::u32(..));
            query(&server, &format!("CREATE DATABASE {}", remote.database)).await;
        }
        let plugin = Plugin {
            name: url.split(':').next().unwrap().into(),
            module: module.clone(),
            config: "{}".into(),
            limits: Default::default(),
            grants: Grants { sql: Some(address), ..Grants::default() },
            meter: Arc::default(),
        };
        let instance = Instance::start(&plugin, SharedState::default(), false).await.unwrap();
        sinks.push(Sink { plugin, instance, commits: 0, folder });
    }
    sinks
}

/// The table `t`. Each column is `NAME TYPE`, and each row its cells with `|` between them.
fn batch(columns: &str, key: &str, kind: Kind, rows: &[&str]) -> Batch {
    let column = |text: &str| {
        let (name, source_type) = text.split_once(' ').unwrap();
        let data_type = if source_type.ends_with("int") { DataType::Int64 } else { DataType::Text };
        Column { source_type: Some(source_type.into()), ..Column::new(name, data_type) }
    };
    let name = TableName { database: "shop".into(), schema: "dbo".into(), name: "t".into() };
    let key = key.split_terminator(',').map(Into::into).collect();
    let table = Table { name: name.clone(), columns: columns.split(", ").map(column).collect(), key };
    let mut batch = Batch::new(table.into(), SourceTable { name, ..SourceTable::default() }.into());
    batch.notice = rows.is_empty().then_some(Notice::Schema);
    for row in rows {
        batch.kinds.push(kind);
        batch.origins.push(Origin::default());
        for ((packed, column), cell) in batch.columns.iter_mut().zip(&batch.table.columns).zip(row.split('|')) {
            assert!(Arc::make_mut(packed).push(column.data_type, Value::Text(cell)));
        }
    }
    batch
}

impl Sink {
    /// As after a crash: what was not committed is gone.
    async fn reopen(&mut self) {
        self.instance = Instance::start(&self.plugin, SharedState::default(), false).await.unwrap();
        self.instance.open("p.s").await.unwrap();
    }

    async fn commit(&mut self) {
        self.commits += 1;
        self.instance.commit(&self.commits.to_string()).await.unwrap();
    }

    async fn try_write(&mut self, batch: Batch) -> Result<(), Fault> {
        let entry = Arc::new(Entry::new(vec![batch], true, 0));
        let order = Place::order(&entry.batches);
        self.instance
            .write(Delivery::new(self.commits.to_string(), entry, order, Arc::new(Json::default())).into())
            .await
    }

    async fn write(&mut self, columns: &str, key: &str, kind: Kind, rows: &[&str]) {
        self.try_write(batch(columns, key, kind, rows)).await.unwrap();
        self.commit().await;
    }

    async fn run(&self, statements: &str) -> Vec<String> {
        query(self.plugin.grants.sql.as_ref().unwrap(), statements).await
    }

    async fn holds(&self, rows: &[&str]) {
        assert_eq!(self.run("SELECT * FROM t").await, rows, "{}", self.plugin.name);
    }

    /// Once cut off before its commit, and then twice whole.
    async fn begin(&mut self, columns: &str, key: &str) {
        for commits in [false, true, true] {
            self.instance.begin_sweep(&[batch(columns, key, Kind::Read, &[])]).await.unwrap();
            if commits {
                self.commit().await;
            }
            self.reopen().await;
        }
    }

    async fn finish(&mut self, columns: &str, key: &str, delete: bool) -> Option<String> {
        let (before, mut answers) = (self.run("SELECT * FROM t").await, Vec::new());
        for commits in [false, true, true] {
            answers.push(self.instance.finish_sweep(&[batch(columns, key, Kind::Read, &[])], delete).await.unwrap());
            if commits {
                self.commit().await;
            } else {
                assert_eq!(self.run("SELECT * FROM t").await, before);
            }
            self.reopen().await;
        }
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
        answers.remove(0)
    }
}

const PLAIN: &str = "id int, v varchar(9)";

#[tokio::test]
async fn inspection_changes_nothing_and_a_vanished_table_is_not_made_again_unannounced() {
    for mut sink in each_target().await {
        let mut twin = batch(PLAIN, "id", Kind::Read, &[]);
        Arc::make_mut(&mut twin.table).name.schema = "other".into();
        let tables = [batch(PLAIN, "id", Kind::Read, &[]), twin];
        let found = sink.instance.inspect("p.s", &tables).await.unwrap().unwrap();
        assert_eq!((found.receipt, found.tables[0].exists), (None, Some(false)));
        assert!(found.tables[0].statements[0].starts_with("CREATE TABLE"));
        assert!(found.tables[1].problem.as_ref().unwrap().contains("would both be written"));
        assert_eq!(sink.folder.path().read_dir().unwrap().count(), 0);

        sink.reopen().await;
        sink.write(PLAIN, "id", Kind::Read, &["1|a"]).await;
        let found = sink.instance.inspect("p.s", &tables[..1]).await.unwrap().unwrap();
        assert_eq!((found.receipt.as_deref(), found.tables[0].exists), (Some("1"), Some(true)));
        assert!(found.tables[0].statements.is_empty());
        sink.run("DROP TABLE t").await;
        let fault = sink.try_write(batch(PLAIN, "id", Kind::Insert, &["2|b"])).await.unwrap_err();
        assert!(fault.kind == FaultKind::Transient && fault.message.contains("vanished"), "{fault}");
    }
}

#[tokio::test]
async fn sweep_removes_what_was_not_written_through_crashes_and_changing_columns() {
    for mut sink in each_target().await {
        sink.reopen().await;
        sink.write("id int, v varchar(9), gone int", "id", Kind::Read, &["1|a|7", "2|b|7", "3|c|7"]).await;
        sink.begin(PLAIN, "id").await;
        sink.write(PLAIN, "id", Kind::Read, &["3|c"]).await;
        sink.begin(PLAIN, "id").await;
        sink.write(PLAIN, "id", Kind::Read, &["1|new"]).await;
        sink.reopen().await;
        let wider = "id varchar(20), v varchar(9), w int";
        sink.write(wider, "id", Kind::Insert, &["x|d|4"]).await;
        sink.holds(&["1|new|7|", "2|b|7|", "3|c|7|", "x|d||4"]).await;
        assert_eq!(sink.finish(wider, "id", true).await, None);
        sink.holds(&["1|new||", "x|d||4"]).await;

        sink.begin(wider, "id").await;
        assert_eq!(sink.finish(wider, "id", false).await, None);
        sink.holds(&["1|new||", "x|d||4"]).await;
    }
}

#[tokio::test]
async fn copy_with_no_key_is_replaced_at_once_and_keeps_its_views() {
    for mut sink in each_target().await {
        sink.reopen().await;
        sink.write(PLAIN, "", Kind::Read, &["1|a", "1|a", "2|b"]).await;
        sink.run("CREATE VIEW seen AS SELECT id FROM t").await;
        sink.begin(PLAIN, "").await;
        sink.write(PLAIN, "", Kind::Read, &["9|z"]).await;
        assert!(sink.finish(PLAIN, "", false).await.unwrap().contains("no key"));
        sink.holds(&["1|a", "1|a", "2|b"]).await;

        sink.begin(PLAIN, "").await;
        sink.write(PLAIN, "", Kind::Read, &["1|a", "3|c", "3|c", "3|c"]).await;
        sink.write(PLAIN, "", Kind::Delete, &["3|c"]).await;
        let wider = "id int, v varchar(9), w int";
        sink.write(wider, "", Kind::Insert, &["4|d|5"]).await;
        assert_eq!(sink.finish(wider, "", true).await, None);
        sink.holds(&["1|a|", "3|c|", "3|c|", "4|d|5"]).await;
        assert_eq!(sink.run("SELECT * FROM seen").await, ["1", "3", "3", "4"]);
    }
}

#[tokio::test]
async fn changed_key_rejects_rows_until_a_resync_brings_it() {
    for mut sink in each_target().await {
        sink.reopen().await;
        sink.write(PLAIN, "id", Kind::Read, &["1|a", "2|a"]).await;
        sink.run("CREATE VIEW seen AS SELECT id FROM t;CREATE INDEX by_both ON t (id, v)").await;
        sink.write(PLAIN, "v", Kind::Read, &[]).await;
        let fault = sink.try_write(batch(PLAIN, "v", Kind::Insert, &["1|b"])).await.unwrap_err();
        assert!(fault.row == Some(0) && fault.message.contains("lsnpipe resync"), "{fault}");

        sink.reopen().await;
        sink.begin(PLAIN, "v").await;
        sink.write(PLAIN, "v", Kind::Read, &["1|a", "1|b"]).await;
        assert_eq!(sink.finish(PLAIN, "v", true).await, None);
        sink.write(PLAIN, "v", Kind::Insert, &["1|c", "3|a"]).await;
        sink.holds(&["1|b", "1|c", "3|a"]).await;
        assert_eq!(sink.run("SELECT * FROM seen").await, ["1", "1", "3"]);
        let mut user = Connection::open(sink.plugin.grants.sql.as_ref().unwrap()).await.ok().unwrap();
        assert!(user.scan("INSERT INTO t VALUES (7, 'a')", &mut |_| Ok(())).await.is_err(), "the key is not unique");
        assert!(user.scan("CREATE INDEX by_both ON t (id)", &mut |_| Ok(())).await.is_err(), "the index is gone");
    }
}

#[tokio::test]
async fn sweep_keeps_rows_that_may_be_another_writers_until_its_advice_is_followed() {
    for mut sink in each_target().await {
        sink.reopen().await;
        sink.write(PLAIN, "id", Kind::Read, &["1|a", "2|b"]).await;
        sink.run("INSERT INTO lsnpipe_receipts VALUES ('released.sql', 'r')").await;
        for rows in [&["1|a", "2|b"][..], &["1|a"]] {
            sink.begin(PLAIN, "id").await;
            sink.write(PLAIN, "id", Kind::Read, &["1|a"]).await;
            let kept = sink.finish(PLAIN, "id", true).await;
            sink.holds(rows).await;
            assert_eq!(kept.is_some(), rows.len() == 2);
            sink.run(kept.as_ref().map_or("SELECT 1", |kept| kept.split_once("run: ").unwrap().1)).await;
        }
    }
}
