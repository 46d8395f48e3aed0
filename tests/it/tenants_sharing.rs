//! What many databases share: connections to the source, turns at a target, and its tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rdkafka::Message;
use rustix::process::Signal;
use serde_json::Value;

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

/// Each database's copies: the state that all its sinks agree on, after a write to it.
fn states_after_writes(tenants: &Tenants, job: &Job, names: &[&str]) -> Vec<String> {
    names.iter().for_each(|name| _ = tenants.run(name, "UPDATE item SET qty = qty + 1 WHERE id = 1"));
    job.catch_up();
    let status = job.status();
    let state = |name: &&str| {
        let copies = unit(&status, name)["copies"].as_array().unwrap();
        assert!(copies.iter().all(|copy| copy["state"] == copies[0]["state"]), "{copies:?}");
        copies[0]["state"].as_str().unwrap().to_owned()
    };
    names.iter().map(state).collect()
}

#[test]
fn dropped_column_that_a_new_database_adds_again_makes_stale_those_that_had_written_it() {
    let tenants = Tenants::new(&["t1"], 2);
    tenants.create_with("t2", "CREATE TABLE item (id int PRIMARY KEY, qty int); INSERT item VALUES (1, 1)", &["item"]);
    let job = tenants.job("database-name = ['t1', 't2']", "", "");
    let targets = Target::all(&job);
    let rest = format!("{KEYED_BY_DATABASE}{}", Target::sinks(&targets));
    job.rewrite(&rest);
    job.catch_up();
    targets.iter().for_each(|target| _ = target.run("ALTER TABLE item DROP COLUMN name"));
    tenants.create("t3", 2);
    for databases in ["['t3']", "['t1', 't2', 't3']"] {
        job.write("p.toml", job.source.replace("['t1', 't2']", databases) + &rest);
        job.catch_up();
    }
    assert_eq!(states_after_writes(&tenants, &job, &SIX[..3]), ["stale", "complete", "complete"]);
}

#[test]
fn database_that_has_yet_to_hear_of_one_lost_column_tells_the_others_of_the_next() {
    let tenants = Tenants::new(&SIX[..2], 2);
    let job = tenants.job(ALL, "", "");
    let targets = Target::all(&job);
    job.rewrite(&format!("{KEYED_BY_DATABASE}{}", Target::sinks(&targets)));
    let host = job.start();
    host.streams(&SIX[..2]);
    let write_after_a_drop = |name: &str, qty: &str| {
        targets.iter().for_each(|target| _ = target.run("ALTER TABLE item DROP COLUMN name"));
        tenants.run(name, &format!("UPDATE item SET qty = {qty} WHERE id = 1"));
        let has_it = |target: &Target| target.run(&format!("SELECT id FROM item WHERE qty = {qty}")) == ["1"];
        wait_for("the write", || targets.iter().all(has_it));
    };
    write_after_a_drop("t2", "10");
    job.cli(&["resync", "p.toml", "--database", "t2", "--stale"]).ok();
    host.until("the resync", |status| {
        let copies = unit(status, "t2")["copies"].as_array();
        copies.is_some_and(|copies| copies.iter().all(|copy| copy["state"] == "complete"))
    });
    write_after_a_drop("t1", "20");
    host.stop(Signal::TERM).ok();
    assert_eq!(states_after_writes(&tenants, &job, &SIX[..2]), ["stale", "stale"]);
}

#[test]
fn idle_databases_load_a_lost_table_or_column_again_whether_or_not_their_sink_is_open() {
    let tenants = Tenants::new(&SIX[..4], 2);
    let job = tenants.job(ALL, &format!("on-stale = 'resync'\n{TIGHT}"), "");
    let targets = Target::all(&job);
    let sinks: String = targets.iter().map(|target| target.sink() + "inspect-interval = '300ms'\n").collect();
    job.rewrite(&format!("{KEYED_BY_DATABASE}{sinks}"));
    let host = job.start();
    // How many events each database's sinks have had, once all its copies are complete.
    let events_after = |before: &[u64]| {
        let each = |status: &Value, list: &str| -> Vec<Value> {
            SIX[..4].iter().flat_map(|name| unit(status, name)[list].as_array().cloned().unwrap_or_default()).collect()
        };
        let events =
            |status: &Value| Vec::from_iter(each(status, "sinks").iter().filter_map(|it| it["events"].as_u64()));
        events(&host.until("a load of every copy", |status| {
            let loaded = events(status).iter().zip(before).filter(|(now, before)| now > before).count();
            let complete = each(status, "copies").iter().filter(|copy| copy["state"] == "complete").count();
            [loaded, complete] == [before.len(); 2]
        }))
    };
    let mut events = events_after(&vec![0; 4 * targets.len()]);
    for loss in ["DROP TABLE item", "ALTER TABLE item DROP COLUMN name"] {
        targets.iter().for_each(|target| _ = target.run(loss));
        events = events_after(&events);
        targets.iter().for_each(|target| assert_eq!(target.run("SELECT COUNT(name) FROM item"), ["8"], "{loss}"));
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
