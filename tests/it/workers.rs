//! Workers, on librdkafka's mock cluster or on the brokers that `LSNPIPE_TEST_KAFKA` names.

use rustix::process::Signal;

use crate::kafka::Kafka;
use crate::support::*;
use crate::types::{READABLE, extremes_table, insert_extremes};

pub const TYPED: &str = "type-headers = true\n";
const LOG: &str = "[[sink]]\nname = 'log'\nuse = 'sql'\nallow.sql = 'sqlite://copy.db'\nconfig = { mode = 'changelog', schema = 'log' }\n";
const PRINT: &str = "[[sink]]\nuse = 'print'\n";

pub fn worker(kafka: &Kafka, rest: &str) -> Job {
    Job::worker(&kafka.brokers, &kafka.prefix, rest)
}

pub fn debezium(kafka: &Kafka, partitions: i32) -> Debezium {
    let topic = format!("{}.item", kafka.prefix);
    kafka.create(&topic, partitions);
    Debezium::new(&kafka.brokers, &topic)
}

fn check(job: &Job) -> Outcome {
    job.cli(&["check", "p.toml"])
}

#[test]
fn every_type_comes_back_from_a_topic_as_it_went_in() {
    for modes in ["", READABLE] {
        let (db, kafka) = (Db::new(&extremes_table(), &["extremes"]), Kafka::start());
        let writer = Job::new(&db, "extremes", &format!("{TYPED}{modes}{}{PRINT}{LITE}", kafka.sink()));
        let mut direct = writer.catch_up();
        db.run(&format!("{}UPDATE extremes SET c1 = 7 WHERE id = 0; DELETE extremes WHERE id = 1", insert_extremes(2)));
        direct.extend(writer.catch_up());
        let job = worker(&kafka, &format!("{modes}debezium.topic.prefix = '{}'\n{PRINT}{LITE}", kafka.prefix));
        let essence = |events: Vec<Value>| {
            let parts =
                |event: &Value| json!([event["op"], event["before"], event["after"], event["source"]]).to_string();
            std::collections::BTreeSet::from_iter(events.iter().map(parts))
        };
        let through = job.catch_up();
        assert_eq!((through.len(), essence(through)), (6, essence(direct)));
        for query in ["SELECT sql FROM sqlite_schema WHERE name = 'extremes'", "SELECT * FROM extremes ORDER BY id"] {
            assert_eq!(Target::sqlite(&job).run(query), Target::sqlite(&writer).run(query));
        }
    }
}

#[test]
fn topic_without_types_and_a_writer_that_would_lose_some_are_refused() {
    let (db, kafka) = (items(2), Kafka::start());
    let writer = Job::new(&db, "item", &format!("debezium.converter.schemas.enable = true\n{}", kafka.sink()));
    writer.catch_up();
    let job = worker(&kafka, "on-error = 'dead-letter'");
    for outcome in [check(&job), job.attempt(&[])] {
        outcome.fails(1, &["shop.dbo.item can't be read", "type-headers = true"]);
    }
    for lossy in ["debezium.decimal.handling.mode=double", "debezium.time.precision.mode=connect"] {
        writer.attempt(&["type-headers=true", lossy]).fails(2, &["type-headers", lossy.split('=').next().unwrap()]);
    }
}

#[test]
fn debeziums_updates_tombstones_and_truncates_reach_a_table() {
    let kafka = Kafka::start();
    let (mut topic, job) = (debezium(&kafka, 1), worker(&kafka, ""));
    let targets = Target::all(&job);
    job.rewrite(&(Target::sinks(&targets) + LOG));
    let all_hold = |rows: &[&str]| {
        job.catch_up();
        targets
            .iter()
            .for_each(|target| assert_eq!(target.run("SELECT * FROM item ORDER BY id"), rows, "{}", target.name));
    };
    topic.columns.push(("int64", "qty"));
    (1..=3).for_each(|id| topic.send(0, "r", json!({"id": id, "name": "long", "qty": 0})));
    topic.send(0, "u", json!({"id": 1, "name": "longer", "qty": 1}));
    topic.send(0, "u", json!({"id": 1, "name": "__debezium_unavailable_value", "qty": 2}));
    topic.send(0, "d", json!({"id": 2, "name": null, "qty": null}));
    all_hold(&["1|longer|2", "3|long|0"]);
    // The first follows its delete across a restart. Compaction has taken the second's.
    topic.tombstone(0, 2);
    topic.tombstone(0, 3);
    all_hold(&["1|longer|2"]);
    assert_eq!(targets[0].run("SELECT id FROM log_item WHERE _op = 'delete' ORDER BY _seq"), ["2", "3"]);
    topic.send(0, "t", Value::Null);
    topic.send(0, "c", json!({"id": 4, "name": "new", "qty": 0}));
    all_hold(&["4|new|0"]);
    // A sink that reads it all again must not make the others repeat the truncate.
    job.rewrite(&format!("{}{LOG}{}start = 'snapshot'", Target::sinks(&targets), LITE.replace("copy.db", "new.db")));
    all_hold(&["4|new|0"]);
    assert_eq!(Target::named(&job, "new")[0].run("SELECT * FROM item"), ["4|new|0"]);
}

#[test]
fn what_needs_more_than_order_by_key_is_refused_by_name() {
    let kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 2), worker(&kafka, LITE));
    topic.insert(0, 1);
    check(&job).ok().says(&["partitions: 2"]);
    job.write("seen.js", "import { onChange, state } from 'lsnpipe';\nonChange(() => { state.set('k', 1); });");
    let plugin = |keys: &str| format!("[[plugin]]\n{keys}\n{LITE}");
    let refused = [
        (plugin("use = 'counter'"), "counter keeps state"),
        (plugin("use = 'seen.js'\non-error = 'dead-letter'"), "it keeps state"),
        (plugin("use = 'where'\nconfig.condition = 'id > 0'\nordered = true"), "where is `ordered`"),
        (plugin("use = 'columns'\nconfig.key = ['name']"), "a plugin gives it a new key"),
        (plugin("use = 'columns'\nconfig.key = []"), "it has no key"),
        (FILE_SINK.into(), "the sink file can't run in a worker"),
    ];
    for (at, (rest, words)) in refused.iter().enumerate() {
        job.rewrite(rest);
        // A group of its own has no offset, and no member to wait for.
        for outcome in [check(&job), job.attempt(&[&format!("group={}-{at}", kafka.prefix)])] {
            assert_ne!(outcome.says(&[words]).code, Some(0));
        }
    }
    job.rewrite(&plugin("use = 'columns'\nconfig.key = ['name', 'id']"));
    check(&job).ok();
    for command in [&["verify"][..], &["tail"], &["setup"], &["recover"], &["run", "--standby"]] {
        job.cli(&[command, &["p.toml"]].concat()).fails(2, &["worker on Kafka"]);
    }

    job.rewrite(LITE);
    let host = job.start();
    host.reads(2);
    job.cli(&["resync", "p.toml", "--stale"]).fails(1, &["can't do `resync`"]);
    topic.send(1, "t", Value::Null);
    host.end().fails(1, &["truncate of public.item", "several partitions"]);
    job.cli(&["resync", "p.toml", "--stale"]).fails(1, &["can't do `resync`"]);
    job.attempt(&["debezium.skipped.operations=t"]).ok();
    assert_eq!(Target::sqlite(&job).run("SELECT id FROM item"), ["1"]);
    let rekeyed = Debezium { columns: vec![("string", "name"), ("int32", "id")], ..topic };
    rekeyed.insert(0, 2);
    job.attempt(&[]).fails(1, &["its key went from (id) to (name)"]);
}

#[test]
fn misspelt_table_of_a_mask_stops_a_worker_before_it_joins() {
    let kafka = Kafka::start();
    let (topic, mut job) = (debezium(&kafka, 1), worker(&kafka, ""));
    topic.insert(0, 1);
    job.source = job.source.replace("topic-pattern", &format!("topics = '{}'\n#", topic.topic));
    job.rewrite("[[plugin]]\nuse = 'mask'\ntables = 'public.itme'\nconfig.columns = ['name']");
    assert!(job.attempt(&[]).fails(1, &["Did you mean public.item?"]).stdout.is_empty());
    job.attempt(&["brokers.auto.offset.reset=latest"]).fails(2, &["sets auto.offset.reset itself"]);
}

#[test]
fn sink_that_would_write_to_a_topic_of_the_workers_own_is_refused() {
    let kafka = Kafka::start();
    debezium(&kafka, 1).insert(0, 1);
    let sink =
        |topic: &str| format!("[[sink]]\nuse = 'kafka'\nallow.kafka = '{}'\nconfig.topic = '{topic}'", kafka.brokers);
    let job = worker(&kafka, &sink(&format!("{}.copy-{{table}}", kafka.prefix)));
    for outcome in [check(&job), job.attempt(&[])] {
        outcome.fails(1, &[".copy-item, which this worker reads"]);
    }
    job.rewrite(&sink(&format!("copy-{}", kafka.prefix)));
    assert!(!check(&job).stderr.contains("which this worker reads"));
}

#[test]
fn two_databases_share_a_table_only_with_the_database_in_its_key() {
    let kafka = Kafka::start();
    let (job, other) = (worker(&kafka, LITE), format!("{}.other", kafka.prefix));
    debezium(&kafka, 1).insert(0, 1);
    kafka.create(&other, 1);
    Debezium { database: "north", ..Debezium::new(&kafka.brokers, &other) }.insert(0, 1);
    for outcome in [check(&job), job.attempt(&[])] {
        outcome.fails(1, &["public.item of shop and public.item of north in one table"]);
    }
    let owner = "[[plugin]]\nuse = 'metadata'\nconfig.named.tenant = 'database_name'\n";
    job.rewrite(&format!("{owner}[[plugin]]\nuse = 'columns'\nconfig.key = ['tenant', 'id']\n{LITE}"));
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT tenant, id FROM item ORDER BY 1"), ["north|1", "shop|1"]);
}

#[test]
fn each_sink_goes_on_from_its_receipt_or_from_the_groups_offset() {
    let kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 2), worker(&kafka, &format!("{LOG}{PRINT}")));
    let logged = || Target::sqlite(&job).run("SELECT id FROM log_item ORDER BY id").join(" ");
    (1..=2).for_each(|id| topic.insert(id % 2, id));
    assert_eq!(sorted(&job.catch_up()), ["c1", "c2"]);
    let backup = job.path("backup.db");
    Target::sqlite(&job).run(&format!("VACUUM INTO '{}'", backup.display()));
    (3..=4).for_each(|id| topic.insert(id % 2, id));
    job.lose_state();
    assert_eq!((sorted(&job.catch_up()), logged()), (vec!["c3".into(), "c4".into()], "1 2 3 4".into()));
    // A restored target is behind the group.
    std::fs::rename(backup, job.path("copy.db")).unwrap();
    topic.insert(1, 5);
    assert_eq!((sorted(&job.catch_up()), logged()), (vec!["c5".into()], "1 2 3 4 5".into()));
    std::fs::remove_file(job.path("copy.db")).unwrap();
    job.attempt(&[]).fails(1, &["the sink log has no receipt", "start = \"snapshot\""]);
    assert!(job.attempt(&["sink.log.start=snapshot"]).ok().events().is_empty());
    assert_eq!(logged(), "1 2 3 4 5");
}

#[test]
fn groups_offset_waits_for_a_sink_that_is_down() {
    let kafka = Kafka::start();
    let (topic, port) = (debezium(&kafka, 1), closed_port());
    let hook = format!(
        "[[sink]]\nname = 'out'\nuse = 'http'\nallow.http = '127.0.0.1:{port}'\nconfig.url = 'http://127.0.0.1:{port}/'\n"
    );
    let job = worker(&kafka, &hook);
    topic.insert(0, 1);
    let host = job.start();
    host.part("out", "retrying");
    host.stop(Signal::TERM).ok();
    job.lose_state();
    job.rewrite(PRINT);
    assert_eq!(brief(&job.catch_up()), ["c1"]);
}

#[test]
fn partitions_meet_a_schema_change_at_different_times() {
    let kafka = Kafka::start();
    let (old, job) = (debezium(&kafka, 2), worker(&kafka, ""));
    let mut new = Debezium::new(&kafka.brokers, &old.topic);
    new.columns = vec![("int32", "id"), ("string", "name"), ("int64", "qty"), ("string", "colour")];
    let old = Debezium { columns: vec![("int32", "id"), ("string", "name"), ("int16", "qty")], ..old };
    let targets = Target::all(&job);
    job.rewrite(&Target::sinks(&targets));
    let host = job.start();
    let sent = |count: u64| {
        _ = host.until("the rows", |status| {
            status["sinks"].as_array().unwrap().iter().filter(|sink| sink["events"] == count).count() == targets.len()
        })
    };
    (0..2).for_each(|id| old.send(id, "c", json!({"id": id, "name": "a", "qty": 1})));
    sent(2);
    new.send(0, "u", json!({"id": 0, "name": "b", "qty": 5_000_000_000_u64, "colour": "red"}));
    sent(3);
    old.send(1, "c", json!({"id": 3, "name": "c", "qty": 3}));
    new.send(1, "u", json!({"id": 1, "name": "d", "qty": 4, "colour": "blue"}));
    sent(5);
    for target in &targets {
        let rows = target.run("SELECT id, name, qty, colour FROM item ORDER BY id");
        assert_eq!(rows, ["0|b|5000000000|red", "1|d|4|blue", "3|c|3|NULL"], "{}", target.name);
    }
}

#[test]
fn swap_and_dead_letters_stay_with_a_worker_while_partitions_move() {
    let kafka = Kafka::start();
    let topic = debezium(&kafka, 2);
    let tag = "[[plugin]]\nname = 'tag'\nuse = 'compute'\nconfig.columns = { tag = \"'old'\" }\n";
    let job = worker(&kafka, &format!("{tag}{LOG}"));
    for partition in 0..2 {
        topic.raw(partition, None, Some("hush, not JSON".into()));
        topic.insert(partition, partition);
    }
    let stopped = job.attempt(&[]).fails(1, &["offset 0 of", "not a JSON object", "on-error"]);
    assert!(!stopped.stderr.contains("hush"));

    job.rewrite(&format!("on-error = 'dead-letter'\n{tag}{LOG}"));
    let first = job.start();
    first.until("both rows", |status| status["dead_letters"] == 2 && status["sinks"][0]["events"] == 2);
    let second = job.start_in("second");
    let (_, status) = (second.reads(1), first.reads(1));
    assert_eq!(status["dead_letters"], 2);
    job.cli(&["plugin", "swap", "p.toml", "tag", "compute", "--config", r#"{"columns": {"tag": "'new'"}}"#]).ok();
    let tags = |from: i32| {
        (0..2).for_each(|partition| topic.insert(partition, from + partition));
        let query = format!("SELECT tag FROM log_item WHERE id >= {from} ORDER BY tag");
        wait_for("two rows", || Target::sqlite(&job).run(&query).len() == 2);
        Target::sqlite(&job).run(&query)
    };
    assert_eq!(tags(2), ["new", "old"]);
    let letters = job.cli(&["dead-letters", "list", "p.toml", "--json"]).ok().events().remove(0);
    assert_eq!(Vec::from_iter((0..2).map(|at| &letters[at]["event"]["after"]["value"])), ["hush, not JSON"; 2]);
    job.cli(&["dead-letters", "drop", "p.toml", "--all"]).ok();
    assert_eq!(first.status().unwrap()["dead_letters"], 0);
    second.stop(Signal::TERM).ok();
    first.reads(2);
    assert_eq!(tags(4), ["new", "new"]);
    assert_eq!(Target::sqlite(&job).run("SELECT count(*) FROM log_item"), ["6"]);
}

#[test]
fn frozen_worker_commits_nothing_after_its_partition_has_moved() {
    let kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, LOG));
    let (frozen, events) = (job.start(), |count: u64| move |status: &Value| status["sinks"][0]["events"] == count);
    topic.insert(0, 1);
    frozen.until("the first row", events(1));
    frozen.freeze();
    topic.insert(0, 2);
    let second = job.start_in("second");
    second.until("the second row", events(1));
    frozen.signal(Signal::CONT);
    frozen.logs("no longer reading");
    second.stop(Signal::TERM).ok();
    topic.insert(0, 3);
    let logged = || Target::sqlite(&job).run("SELECT id FROM log_item ORDER BY _seq");
    wait_for("the last row", || logged().contains(&"3".into()));
    frozen.stop(Signal::TERM).ok();
    assert_eq!(logged(), ["1", "2", "3"]);
}

#[test]
fn worker_that_finds_a_later_epoch_commits_nothing_until_it_has_taken_its_partition_again() {
    let kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, LOG));
    let (target, early) = (Target::sqlite(&job), job.path("early.db"));
    topic.insert(0, 1);
    job.catch_up();
    target.run(&format!("VACUUM INTO '{}'", early.display()));
    topic.insert(0, 2);
    (0..2).for_each(|_| _ = job.catch_up());
    let later = target.run("SELECT receipt FROM lsnpipe_receipts").remove(0);
    std::fs::rename(early, job.path("copy.db")).unwrap();
    let host = job.start();
    host.until("the second row", |status| status["sinks"][0]["events"] == 1);
    // As a frozen worker would, which woke in the middle of its takeover.
    target.run(&format!("UPDATE lsnpipe_receipts SET receipt = '{later}'"));
    topic.insert(0, 3);
    host.logs("another worker has taken it over");
    let logged = || target.run("SELECT id FROM log_item ORDER BY _seq");
    wait_for("the last row", || logged().len() > 2);
    host.stop(Signal::TERM).ok();
    assert_eq!(logged(), ["1", "2", "3"]);
}

#[test]
fn new_topic_joins_by_the_pattern_and_leaves_by_a_reload() {
    let kafka = Kafka::start();
    let (topic, mut job) = (debezium(&kafka, 1), worker(&kafka, ""));
    let (host, other) = (job.start(), format!("{}.other", kafka.prefix));
    host.reads(1);
    kafka.create(&other, 1);
    Debezium::new(&kafka.brokers, &other).insert(0, 1);
    assert_eq!(brief(&host.events(1)), ["c1"]);
    job.cli(&["status", "p.toml"]).ok().says(&[&format!("{other}-0")]);
    job.source = job.source.replace("topic-pattern", &format!("topics = '{}'\n#", topic.topic));
    job.rewrite("");
    job.cli(&["reload", "p.toml"]).ok();
    host.logs(&format!("no longer reading {other}-0"));
    topic.insert(0, 2);
    assert_eq!(brief(&host.events(2)), ["c1", "c2"]);
    job.source = job.source.replace("group = '", "group = 'another ");
    job.rewrite("");
    job.cli(&["reload", "p.toml"]).says(&["`group` change only with a restart"]);
    assert_eq!(host.reads(1)["units"][0]["unit"]["name"], format!("{}-0", topic.topic));
}

#[test]
fn removed_offsets_and_a_recreated_topic_stop_a_worker_until_the_gap_is_accepted() {
    let mut kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, LITE));
    topic.insert(0, 1);
    job.catch_up();
    topic.insert(0, 2);
    kafka.expire(&topic.topic, 2);
    topic.insert(0, 3);
    job.attempt(&[]).fails(1, &["offsets 1 to", "were removed before they were read", "accept-gap=true"]);
    job.attempt(&["accept-gap=true"]).ok().says(&["may lack changes"]);
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT id FROM item ORDER BY id"), ["1", "3"]);

    kafka.delete(&topic.topic);
    let (topic, brokers) = (debezium(&kafka, 1), format!("brokers.bootstrap.servers={}", kafka.brokers));
    // It is longer than the old one, so only its id gives it away.
    (10..30).for_each(|id| topic.insert(0, id));
    job.attempt(&[&brokers]).fails(1, &["was deleted and created again"]);
    job.attempt(&[&brokers, "accept-gap=true"]).ok();
    assert_eq!(Target::sqlite(&job).run("SELECT count(*) FROM item"), ["22"]);
}

#[test]
fn second_database_in_a_partition_stops_it_though_the_newest_messages_show_only_one() {
    let kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, LITE));
    topic.insert(0, 1);
    let host = job.start();
    host.until("the row", |status| status["sinks"][0]["events"] == 1);
    Debezium { database: "north", ..topic }.send(0, "d", json!({"id": 1}));
    host.end().fails(1, &["in one table, where rows with the same key"]);
    assert_eq!(Target::sqlite(&job).run("SELECT id FROM item"), ["1"]);
}

#[test]
fn update_that_lacks_a_new_value_passes_no_plugin() {
    let kafka = Kafka::start();
    let filter = "[[plugin]]\nuse = 'where'\nconfig.condition = 'id > 0'\n";
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, &format!("{filter}{LITE}")));
    topic.insert(0, 1);
    job.catch_up();
    topic.send(0, "u", json!({"id": 1, "name": "__debezium_unavailable_value"}));
    job.attempt(&[]).fails(1, &["its new row's name", "REPLICA IDENTITY FULL"]);
    assert_eq!(Target::sqlite(&job).run("SELECT * FROM item"), ["1|n1"]);
}
