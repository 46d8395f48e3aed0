//! What users wrote and stored for a release must keep working. Never change `tests/fixtures/release-*`.

use std::collections::BTreeSet;

use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use sha2::{Digest, Sha256};

use crate::kafka::Kafka;
use crate::support::*;
use crate::types::extremes_table;
use crate::workers::worker;

const RELEASES: [u32; 2] = [1, 2];

fn fixture_of(release: u32, name: &str) -> String {
    project(&format!("tests/fixtures/release-{release}")).join(name).display().to_string()
}

fn fixture(name: &str) -> String {
    fixture_of(1, name)
}

#[test]
fn bundled_plugins_are_built_from_these_sources() {
    let list = |name: &str| std::fs::read_to_string(project("plugins/dist").join(name)).unwrap();
    let sums = list("sources.sha256") + &list("javascript.sha256");
    assert!(sums.contains("plugin.wit"));
    for (sum, path) in sums.lines().filter_map(|line| line.split_once("  ")) {
        let source = std::fs::read(project("plugins").join(path)).unwrap_or_default();
        assert_eq!(
            hex::encode(Sha256::digest(source)),
            sum,
            "{path} has changed. Run plugins/build and plugins/scripts/build"
        );
    }
}

#[test]
fn released_plugins_of_each_role_still_run() {
    RELEASES.into_iter().for_each(plugins_run);
}

fn plugins_run(release: u32) {
    let db = items(2);
    let [filter, transform, deserializer, sink] =
        ["filter", "transform", "deserializer", "sink"].map(|role| fixture_of(release, &format!("{role}.wasm")));
    let rest = format!(
        "[[plugin]]\nuse = '{filter}'\nconfig.condition = 'id = 2'\n[[plugin]]\nuse = '{transform}'\n[[sink]]\nuse = '{sink}'\ndeserializer = '{deserializer}'"
    );
    assert_eq!(
        Job::new(&db, "item", &rest).catch_up(),
        [json!({"id": 2, "name": "n2", "qty": 2, "event_number": 1, "__op": "read", "__table": "dbo.item"})]
    );
}

/// Makes a state file belong to this database, whose ids and clock differ from run to run.
fn adopt(db: &Db, state: rusqlite::Connection) {
    let row = db.run("SELECT source_object_id, object_id, create_date FROM cdc.change_tables WHERE capture_instance = 'dbo_item'").remove(0);
    let [table, instance, created] = [0, 1, 2].map(|at| row[at].clone().unwrap());
    let created = created
        .parse::<jiff::civil::DateTime>()
        .unwrap()
        .duration_since(jiff::civil::date(1970, 1, 1).into())
        .as_millis();
    let cursor = json!(hex::decode(&db.captured()[2..]).unwrap());
    let adopt = format!(
        "UPDATE tables SET object_id = {table}, state = json_set(state, '$.instance.object_id', {instance}, '$.instance.created', {created}, '$.joined', json('{cursor}'));
         UPDATE facts SET value = json_set(value, '$.anchor', NULL, '$.recovery_fork', NULL, '$.cursor.after', json('{cursor}')) WHERE name = 'stream'"
    );
    state.execute_batch(&adopt).unwrap();
}

fn with_released_state(job: &Job, file: &str) -> rusqlite::Connection {
    std::fs::create_dir(job.path("p.state")).unwrap();
    std::fs::copy(fixture(file), job.path("p.state/state.db")).unwrap();
    rusqlite::Connection::open(job.path("p.state/state.db")).unwrap()
}

/// The file was caught in a snapshot of 40 rows, with its sink dead and the row with id 3 a dead letter.
#[test]
fn released_state_file_carries_on_mid_snapshot() {
    let db = Db::simulated(
        &format!("{ITEMS}; INSERT item SELECT value, 'n', value FROM {}", numbers(40)),
        &["item"],
        |_| {},
    );
    let job = Job::new(&db, "item", "[[plugin]]\nuse = 'counter'\n[[sink]]\nname = 'out'\nuse = 'print'");
    adopt(&db, with_released_state(&job, "state.db"));

    let outcome = job.attempt(&[]).ok();
    let cells = |column: &str| {
        let mut all: Vec<_> = outcome.events().iter().map(|event| event["after"][column].as_u64().unwrap()).collect();
        all.sort();
        all
    };
    assert_eq!((cells("id"), cells("event_number")), ((1..=40).filter(|&id| id != 3).collect(), (1..=39).collect()));
    job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["id = 3", "an unlucky row"]);
}

/// Three rows had gone to both targets through a mask that hashed, which was then swapped for one that keeps a character.
#[test]
fn released_receipts_and_swap_carry_on_with_the_released_sinks_and_with_these() {
    let sinks = [(fixture("sql.wasm"), fixture("file.wasm")), ("sql".into(), "file".into())];
    for ((sql, file), recovers) in sinks.iter().flat_map(|sinks| [(sinks, false), (sinks, true)]) {
        let db = Db::simulated(
            &format!("{ITEMS}; INSERT item VALUES (1, 'n1', 1), (2, 'n2', 2), (3, 'n3', 3)"),
            &["item"],
            |_| {},
        );
        let rest = format!(
            "[[plugin]]\nuse = 'mask'\nconfig = {{ columns = ['name'], mode = 'hash', key = '${{file:key}}' }}\n\
             [[sink]]\nuse = '{sql}'\nallow.sql = 'sqlite://copy.db'\n[[sink]]\nuse = '{file}'\nallow.dir = 'out'"
        );
        let job = Job::new(&db, "item", &rest);
        adopt(&db, with_released_state(&job, "receipts/state.db"));
        job.write("key", "released-secret");
        std::fs::create_dir(job.path("out")).unwrap();
        for name in ["copy.db", "out/.p.file.receipt", "out/p.file.0000000000.jsonl"] {
            std::fs::copy(fixture(&format!("receipts/{name}")), job.path(name)).unwrap();
        }
        job.cli(&["status", "p.toml"]).ok().says(&["not running"]);
        if recovers {
            job.cli(&["backup", "p.toml", "backup"]).ok();
            job.lose_state();
            job.cli(&["recover", "p.toml"]).fails(1, &["from the first release", "--from FILE"]);
            job.cli(&["recover", "p.toml", "--from", "backup"]).ok();
        }
        db.run("DELETE item WHERE id = 1; INSERT item VALUES (4, 'n4', 4)");
        job.catch_up();
        assert_eq!(brief(&job.filed()), ["r3", "r2", "r1", "d1", "c4"]);
        assert!(!job.state_holds("released-secret"));
        let copy = Target::sqlite(&job);
        assert_eq!(copy.run("SELECT id, substr(name, 1, 2) FROM item ORDER BY id"), ["2|7d", "3|83", "4|*4"]);
        assert_eq!(job.copies(), ["file dbo.item unverified", "sql dbo.item unverified"]);
        if recovers {
            // The receipts that they hold now have a position.
            job.lose_state();
            job.cli(&["recover", "p.toml"]).ok();
            db.run("DELETE item WHERE id = 2");
            job.catch_up();
            assert_eq!(brief(&job.filed())[3..], ["d1", "c4", "d2"]);
            assert_eq!(copy.run("SELECT id FROM item ORDER BY id"), ["3", "4"]);
        }
    }
}

/// Gives the job what a folder of the second release holds.
fn unpack(job: &Job, folder: &str) -> rusqlite::Connection {
    let from = fixture_of(2, &format!("{folder}/."));
    assert!(std::process::Command::new("cp").args(["-R", &from]).arg(job.path("")).status().unwrap().success());
    std::fs::rename(job.path("state"), job.path("p.state")).unwrap();
    rusqlite::Connection::open(job.path("p.state/state.db")).unwrap()
}

/// As the first release's, through a script that numbers rows in `qty` from its own state.
#[test]
fn second_releases_state_and_script_carry_on_mid_snapshot() {
    let db = Db::simulated(
        &format!("{ITEMS}; INSERT item SELECT value, 'n', value FROM {}", numbers(40)),
        &["item"],
        |_| {},
    );
    let script = fixture_of(2, "unlucky.js");
    let rest = format!(
        "[[plugin]]\nuse = '{script}'\non-error = 'dead-letter'\n[[plugin]]\nuse = 'counter'\n[[sink]]\nname = 'out'\nuse = 'print'"
    );
    let job = Job::new(&db, "item", &rest);
    adopt(&db, unpack(&job, "mid-snapshot"));
    let events = job.catch_up();
    let cells = |column: &str| BTreeSet::from_iter(events.iter().map(|event| event["after"][column].as_u64().unwrap()));
    assert_eq!((events.len(), cells("id")), (39, (1..=40).filter(|&id| id != 3).collect()));
    assert_eq!((cells("qty"), cells("event_number")), ((1..=39).collect(), (1..=39).collect()));
    job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["id = 3", "an unlucky row"]);
}

fn at_rest(sql: &str, file: &str) -> String {
    format!(
        "[[plugin]]\nuse = 'mask'\nconfig = {{ columns = ['name'], mode = 'hash', key = '${{file:key}}' }}\n\
         [[sink]]\nuse = '{sql}'\nallow.sql = 'sqlite://copy.db'\n[[sink]]\nuse = '{file}'\nallow.dir = 'out'\n\
         [[sink]]\nname = 'history'\nuse = '{sql}'\nallow.sql = 'sqlite://copy.db'\nconfig = {{ mode = 'history', schema = 'past' }}"
    )
}

/// As the first release's, with a history too. The swap left every copy stale.
#[test]
fn second_releases_ledger_receipts_and_backup_carry_on_with_its_sinks_and_with_these() {
    for (sql, file) in [(fixture_of(2, "sql.wasm"), fixture_of(2, "file.wasm")), ("sql".into(), "file".into())] {
        let db = Db::simulated(
            &format!("{ITEMS}; INSERT item VALUES (1, 'n1', 1), (2, 'n2', 2), (3, 'n3', 3)"),
            &["item"],
            |_| {},
        );
        let job = Job::new(&db, "item", &at_rest(&sql, &file));
        job.write("key", "released-secret");
        adopt(&db, unpack(&job, "at-rest"));
        assert_eq!(job.status()["copies"][0]["reason"], "the plugin mask changed");
        db.run("DELETE item WHERE id = 1; INSERT item VALUES (4, 'n4', 4)");
        job.catch_up();
        assert_eq!(sorted(&job.filed()), ["c4", "d1", "r1", "r2", "r3"]);
        let copy = Target::sqlite(&job);
        assert_eq!(copy.run("SELECT id, substr(name, 1, 2) FROM item ORDER BY id"), ["2|7d", "3|83", "4|*4"]);
        assert_eq!(copy.run("SELECT id, _current FROM past_item ORDER BY id"), ["1|0", "2|1", "3|1", "4|1"]);

        // The receipts are read, and found to be from another history than this database's.
        let job = Job::new(&db, "item", &at_rest(&sql, &file));
        job.write("key", "released-secret");
        drop(unpack(&job, "at-rest"));
        job.lose_state();
        job.cli(&["recover", "p.toml", "--from", "backup"]).ok().says(&["restored"]);
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        assert_eq!(Target::sqlite(&job).run("SELECT name FROM item ORDER BY id"), ["*2", "*3", "*4"]);
    }
}

fn by_pattern(db: &Db, sql: &str, parquet: &str) -> Job {
    // Only the bundled sink is given a folder for each database.
    let (mut job, lake) = (Job::new(db, "item", ""), if parquet == "parquet" { "lake" } else { "lake/shop" });
    job.source = job.source.replace("database-name", "database-pattern");
    job.rewrite(&format!(
        "{KEYED_BY_DATABASE}[[sink]]\nuse = '{sql}'\nallow.sql = 'sqlite://copy.db'\n\
         [[sink]]\nuse = '{parquet}'\nallow.objects = '{lake}'"
    ));
    job
}

/// Three rows of the one database that the pattern matched had gone to both targets.
#[test]
fn second_releases_units_and_lake_carry_on_with_its_sinks_and_with_these() {
    for (sql, parquet) in [(fixture_of(2, "sql.wasm"), fixture_of(2, "parquet.wasm")), ("sql".into(), "parquet".into())]
    {
        let db =
            Db::simulated(&format!("{ITEMS}; INSERT item SELECT value, 'n', 0 FROM {}", numbers(3)), &["item"], |_| {});
        let job = by_pattern(&db, &sql, &parquet);
        drop(unpack(&job, "units"));
        adopt(&db, rusqlite::Connection::open(job.path("p.state/units/shop/state.db")).unwrap());
        db.run("DELETE item WHERE id = 1; INSERT item VALUES (4, 'n4', 4)");
        job.catch_up();
        assert_eq!(Target::sqlite(&job).run("SELECT tenant, id FROM item ORDER BY id"), ["shop|2", "shop|3", "shop|4"]);
        let logged = job.parquet_files("lake/shop/dbo.item").iter().flat_map(|file| parquet_rows(file)).collect();
        let mut logged = operations(&in_sequence(logged));
        logged[..3].sort();
        assert_eq!(logged, ["read 1", "read 2", "read 3", "delete 1", "insert 4"]);
    }
}

#[test]
fn second_releases_iceberg_sink_still_reaches_for_its_catalog() {
    let (sink, port) = (fixture_of(2, "iceberg.wasm"), closed_port());
    let rest = format!("[[sink]]\nuse = '{sink}'\nallow = {{ objects = 'lake', catalog = 'http://127.0.0.1:{port}' }}");
    Job::new(&items(1), "item", &rest).cli(&["check", "p.toml"]).fails(1, &["Connection refused"]);
}

/// The messages are the snapshot of the table of extreme values, with `type-headers`.
#[test]
fn second_releases_topic_is_read_back_with_every_type() {
    let (kafka, db) = (Kafka::start(), Db::new(&extremes_table(), &["extremes"]));
    let direct = Job::new(&db, "extremes", LITE);
    direct.catch_up();
    let topic = format!("{}.extremes", kafka.prefix);
    kafka.create(&topic, 1);
    let producer = Debezium::new(&kafka.brokers, &topic).producer;
    for message in json_lines(&std::fs::read_to_string(fixture_of(2, "topic.jsonl")).unwrap()) {
        let [key, value, table] = ["key", "value", "lsnpipe.table"].map(|part| message[part].as_str().unwrap());
        let headers = OwnedHeaders::new().insert(Header { key: "lsnpipe.table", value: Some(table) });
        producer.send(BaseRecord::to(&topic).key(key).payload(value).headers(headers)).unwrap();
    }
    producer.flush(std::time::Duration::from_secs(60)).unwrap();
    let job = worker(&kafka, LITE);
    job.catch_up();
    let rows = |job| Target::sqlite(job).run("SELECT * FROM extremes ORDER BY id");
    assert_eq!((rows(&job).len(), rows(&job)), (2, rows(&direct)));
}

#[test]
fn newer_state_file_is_refused_untouched() {
    let job = Job::new(&items(0), "item", "");
    with_released_state(&job, "state.db").pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(job.path("p.state/state.db")).unwrap();
    job.attempt(&[]).fails(1, &["format 99, from a newer lsnpipe"]);
    assert!(std::fs::read(job.path("p.state/state.db")).unwrap() == before);
}

#[test]
fn released_recording_still_plays() {
    for [input, expected] in
        RELEASES.map(|release| ["recording", "recording.jsonl"].map(|name| fixture_of(release, name)))
    {
        Job::offline()
            .cli(&["plugin", "test", "flat-json", "--input", &input, "--expect", &expected])
            .ok()
            .says(&["2 events"]);
    }
}

/// `tail` reads the file and starts its filters and transforms, then finds no server.
#[track_caller]
fn loads(job: &Job, file: &str, label: &str) {
    if std::fs::read_to_string(job.path(file)).unwrap().contains("connector = \"kafka\"") {
        job.cli(&["tail", file]).fails(2, &["worker on Kafka"]);
        return;
    }
    let port = format!("port={}", closed_port());
    let endpoint = format!("entra.endpoint=http://127.0.0.1:{}", closed_port());
    let mut command =
        vec!["tail", file, "--set", "hostname=127.0.0.1", "--set", &port, "--set", "connect.max-retries=0"];
    // No token is asked of anybody but this machine.
    if std::fs::read_to_string(job.path(file)).unwrap().contains("entra.") {
        command.extend(["--set", &endpoint]);
    }
    let outcome = job.cli(&command);
    assert!(
        ["can't reach SQL Server", "Entra", "can't read the plugin"].iter().any(|words| outcome.stderr.contains(words)),
        "{label}: {}",
        outcome.stderr
    );
}

#[test]
fn released_pipeline_with_every_key_still_loads() {
    for (release, name) in [(1, ""), (2, ""), (2, "-databases"), (2, "-worker")] {
        let file = fixture_of(release, &format!("every-key{name}.toml"));
        loads(&Job::offline(), &file, &file);
    }
}

#[test]
fn every_pipeline_in_the_docs_and_examples_loads() {
    let files = |folder: &str| project(folder).read_dir().unwrap().map(|file| file.unwrap().path());
    let (job, block, mut count) = (Job::offline(), regex::Regex::new("(?s)```toml\n(.*?)```").unwrap(), 0);
    let source = "[source]\nhostname = 'x'\nusername = 'x'\npassword = 'x'\ndatabase-name = 'x'\ntable-name = 'x'\n";
    for page in files("docs").filter(|file| file.extension().is_some_and(|it| it == "md")).chain([project("README.md")])
    {
        for (_, [text]) in block.captures_iter(&std::fs::read_to_string(&page).unwrap()).map(|found| found.extract()) {
            let text = &text.replace("AZURE_CLIENT_SECRET", "API_TOKEN");
            job.write("p.toml", format!("{}{text}", if text.contains("[source]") { "" } else { source }));
            loads(&job, "p.toml", text);
            count += 1;
        }
    }
    for example in files("examples/pipelines").chain(files("examples/deploy")) {
        let path = example.to_str().unwrap();
        match example.extension().and_then(|extension| extension.to_str()) {
            Some("toml") => loads(&job, path, path),
            Some("sql" | "json") if path.contains("pipelines") => _ = job.cli(&["import", path]).ok(),
            _ => continue,
        }
        count += 1;
    }
    assert!(count > 10);
}
