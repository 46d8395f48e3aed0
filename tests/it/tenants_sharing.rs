//! What many databases share: connections to the source, turns at a target, and its tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rdkafka::Message;
use rustix::process::Signal;

use crate::kafka::Kafka;
use crate::support::*;

const SIX: [&str; 6] = ["t1", "t2", "t3", "t4", "t5", "t6"];
const ALL: &str = "database-pattern = 't\\d'\nidle-poll-interval = '200ms'";
const TIGHT: &str = "on-failure = 'pause'\npool = { source = 2, sink = 2, memory = '1MiB' }";
const COUNTS: &str = "SELECT COUNT(DISTINCT tenant), COUNT(*), SUM(qty) FROM item WHERE tenant = name";

#[test]
fn six_databases_are_read_through_two_connections_with_or_without_use() {
    // Azure SQL Database, edition 5, refuses USE.
    for edition in [3, 5] {
        let tenants = Tenants::new(&SIX, 50);
        tenants.0.sim().configure(|settings| settings.edition = edition);
        let job =
            tenants.job(ALL, TIGHT, &format!("scan.incremental.snapshot.chunk.size = 20\n{KEYED_BY_DATABASE}{LITE}"));
        let host = job.start();
        host.streams(&SIX);
        SIX.iter().for_each(|name| _ = tenants.run(name, "UPDATE item SET qty = 1"));
        wait_for("every update", || Target::sqlite(&job).run(COUNTS) == ["6|300|300"]);
        // The server may take a moment to see that one has been closed.
        wait_for("two connections", || tenants.0.sim().connections() <= 2);
        let log = host.stop(Signal::TERM).ok().stderr;
        assert!(!log.contains("WARN"), "{log}");
    }
}

#[test]
fn restore_is_noticed_by_a_database_that_held_no_connection_at_the_time() {
    let tenants = Tenants::new(&SIX, 1);
    let job = tenants.job(ALL, &format!("on-stale = 'resync'\n{TIGHT}"), &format!("{KEYED_BY_DATABASE}{LITE}"));
    let (host, lite) = (job.start(), Target::sqlite(&job));
    host.streams(&SIX);
    let each = |script: &str| SIX.iter().for_each(|name| _ = tenants.run(name, &script.replace("{db}", name)));
    each("BACKUP DATABASE {db} TO DISK = '{db}'");
    each("INSERT item VALUES (2, DB_NAME(), 100)");
    wait_for("the rows that will be lost", || lite.run(COUNTS) == ["6|12|606"]);
    host.freeze();
    each("USE master; RESTORE DATABASE {db} FROM DISK = '{db}'");
    // The new history passes the old cursor, so only a look at the history can tell.
    (3..9).for_each(|id| each(&format!("INSERT item VALUES ({id}, DB_NAME(), 1)")));
    host.signal(Signal::CONT);
    wait_for("every resync", || lite.run(COUNTS) == ["6|42|42"]);
}

#[test]
fn database_with_an_endless_backlog_starves_no_other() {
    let tenants = Tenants::new(&SIX, 1);
    tenants.run("t1", &format!("INSERT item SELECT value + 1, 't1', 0 FROM {}", numbers(500)));
    let job = tenants.job(ALL, TIGHT, &format!("{KEYED_BY_DATABASE}{LITE}"));
    let (host, lite) = (job.start(), Target::sqlite(&job));
    host.streams(&SIX);
    // Each time that its changes are read, it has been given more.
    let (db, rounds) = (Arc::downgrade(&tenants.0), Arc::new(AtomicUsize::new(0)));
    let counted = rounds.clone();
    tenants.0.on(move |event| {
        if matches!(event, sqlsim::Event::Request(text) if text.contains("__$update_mask") || text.contains("__$seqval")) {
            counted.fetch_add(1, Ordering::Relaxed);
            db.upgrade().map(|db| db.run("USE t1; UPDATE item SET qty = qty + 1"));
        }
        Ok(())
    });
    tenants.run("t1", "UPDATE item SET qty = qty + 1");
    wait_for("the backlog", || rounds.load(Ordering::Relaxed) > 3);
    SIX[1..].iter().for_each(|name| _ = tenants.run(name, "UPDATE item SET qty = -1"));
    wait_for("the quiet ones", || lite.run("SELECT COUNT(*) FROM item WHERE qty = -1") == ["5"]);
}

#[test]
fn full_outboxes_of_paused_databases_keep_no_connection_or_turn_from_the_rest() {
    let tenants = Tenants::new(&SIX, 1);
    let job = tenants.job(ALL, &format!("outbox.limit = '1KB'\n{TIGHT}"), &format!("{KEYED_BY_DATABASE}{LITE}"));
    let lite = Target::sqlite(&job);
    lite.run("CREATE TABLE item (id int, name text, qty int CHECK (qty < 5), tenant text, PRIMARY KEY (tenant, id))");
    let host = job.start();
    host.streams(&SIX);
    for round in 1..6 {
        let insert = format!("INSERT item SELECT value + {round}00, 'x', 9 FROM {}", numbers(99));
        SIX[..5].iter().for_each(|name| _ = tenants.run(name, &insert));
    }
    let is_full = |unit: &Value| unit["health"] == "paused" && unit["outbox_bytes"].as_u64() >= Some(1000);
    host.until("five to be full", |status| SIX[..5].iter().all(|name| is_full(unit(status, name))));
    tenants.run("t6", "UPDATE item SET qty = 4");
    wait_for("the sixth", || lite.run("SELECT tenant FROM item WHERE qty = 4") == ["t6"]);
}

#[test]
fn one_table_takes_tenants_whose_columns_differ_in_mid_migration() {
    let tenants = Tenants::new(&SIX[..3], 1);
    let job = tenants.job(ALL, &format!("on-stale = 'resync'\n{TIGHT}"), "");
    let targets = Target::all(&job);
    job.rewrite(&format!("schema-changes = 'auto'\n{KEYED_BY_DATABASE}{}", Target::sinks(&targets)));
    let host = job.start();
    host.streams(&SIX[..3]);
    tenants.run("t1", "ALTER TABLE item ADD colour varchar(10)\nGO\nUPDATE item SET colour = 'red'");
    tenants.run("t2", "ALTER TABLE item ALTER COLUMN qty bigint\nGO\nUPDATE item SET qty = 5000000000");
    tenants.run("t3", "ALTER TABLE item DROP COLUMN name\nGO\nINSERT item VALUES (2, 2)");
    host.until("the new column", |status| unit(status, "t1")["sinks"][0]["events"].as_u64() > Some(1));
    tenants.create_with(
        "t4",
        "CREATE TABLE item (id int PRIMARY KEY, qty smallint); INSERT item VALUES (1, 4)",
        &["item"],
    );
    host.streams(&SIX[..4]);
    host.stop(Signal::TERM).ok();
    job.catch_up();
    job.catch_up();
    for target in &targets {
        let rows = target.run("SELECT tenant, id, qty, colour FROM item ORDER BY 1, 2");
        let expected = ["t1|1|1|red", "t2|1|5000000000|NULL", "t3|1|1|NULL", "t3|2|2|NULL", "t4|1|4|NULL"];
        assert_eq!(rows, expected, "{}", target.name);
        assert_eq!(target.run("SELECT name FROM item WHERE tenant < 't3' ORDER BY 1"), ["t1", "t2"]);
    }
    job.cli(&["verify", "p.toml"]).ok();
}

#[test]
fn each_database_has_its_own_topics_and_receipt_on_kafka() {
    let (tenants, kafka) = (Tenants::new(&SIX[..3], 1), Kafka::start());
    let Kafka { brokers, prefix, .. } = &kafka;
    let sink = format!(
        "debezium.topic.prefix = '{prefix}'\n[[sink]]\nuse = 'kafka'\nallow.kafka = '{brokers}'\n\
         config.receipt-topic = '{prefix}-receipts'\n"
    );
    let job = tenants.job(ALL, &format!("name = '{prefix}'\n{TIGHT}"), &sink);
    job.catch_up();
    SIX[..3].iter().for_each(|name| _ = tenants.run(name, "INSERT item VALUES (2, DB_NAME(), 2)"));
    job.lose_state();
    job.cli(&["recover", "p.toml"]).ok();
    job.catch_up();
    for name in &SIX[..3] {
        let messages = kafka.raw(&format!("{prefix}.{name}.dbo.item"));
        let events: Vec<Value> =
            messages.iter().map(|it| serde_json::from_slice(it.payload().unwrap()).unwrap()).collect();
        assert_eq!(sorted(&events), ["c2", "r1"]);
        assert!(events.iter().all(|event| event["after"]["name"] == *name));
    }
}

#[test]
fn lines_of_many_databases_on_standard_output_stay_whole() {
    let events = Tenants::new(&SIX, 300).job(ALL, "", "").catch_up();
    assert_eq!(events.iter().filter(|event| event["after"]["name"] == event["source"]["db"]).count(), 1800);
}
