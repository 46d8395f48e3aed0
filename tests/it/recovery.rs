//! `backup` and `recover`: the state folder is lost or old, and the targets go on.

use rustix::process::Signal;

use crate::kafka::Kafka;
use crate::support::*;

const PRINT: &str = "[[sink]]\nuse = 'print'\n";
const COUNTER: &str = "[[plugin]]\nuse = 'counter'\n";
const IDS: &str = "SELECT id FROM item ORDER BY id";

fn recover(job: &Job, flags: &[&str]) -> Outcome {
    job.cli(&[&["recover", "p.toml"], flags].concat())
}

fn back_up(job: &Job) {
    job.cli(&["backup", "p.toml", "backup"]).ok();
}

fn insert(db: &Db, id: usize) {
    db.run(&format!("INSERT item VALUES ({id}, 'n{id}', {id})"));
}

#[test]
fn sinks_at_different_positions_get_no_gap_no_repeat_and_no_snapshot() {
    let (db, kafka) = (items(2), Kafka::start());
    let log = "[[sink]]\nname = 'log'\nuse = 'sql'\nallow.sql = 'sqlite://copy.db'\nconfig.mode = 'changelog'\n";
    let job = Job::new(&db, "item", "").with(PAUSING, &format!("{}{FILE_SINK}{log}", kafka.sink()));
    job.catch_up();
    let (host, draft) = (job.streaming(), job.path("out/.p.file.receipt.new"));
    // The file sink can't commit while a folder has its draft's name.
    wait_for("the draft's name", || std::fs::create_dir(&draft).is_ok());
    insert(&db, 3);
    db.run("DELETE item WHERE id = 1");
    let has_both = |sink: &Value| sink["name"] == "file" || sink["events"] == 2;
    host.until("the other sinks", |status| status["sinks"].as_array().unwrap().iter().all(has_both));
    host.stop(Signal::KILL);
    std::fs::remove_dir(draft).unwrap();
    job.lose_state();
    insert(&db, 4);

    let refused = job.attempt(&[]).fails(1, &["a receipt that the state file doesn't know"]);
    job.paste(&refused.stderr, "recover").ok().says(&["HOLDS UP TO", "receipt", "lsnpipe run p.toml"]);
    // A recovery that is lost in its turn can be made again.
    job.lose_state();
    let found = recover(&job, &["--json"]).ok().events().remove(0);
    let position = |at: usize| found["sinks"][at]["position"].as_str().unwrap();
    assert!(position(1) == found["after"] && position(1) < position(2) && found["copies"] == json!([]), "{found}");
    job.catch_up();

    let all = ["c3", "c4", "d1", "r1", "r2"];
    let sent = kafka.read(&format!("{}.dbo.item", db.name)).into_iter().map(|(.., value)| value);
    assert_eq!(sorted(&sent.filter(|value| !value.is_null()).collect::<Vec<_>>()), all);
    assert_eq!(sorted(&job.filed()), all);
    assert_eq!(Target::sqlite(&job).run(IDS), ["1", "1", "2", "3", "4"]);
    assert_eq!(job.copies().iter().filter(|copy| copy.ends_with("complete")).count(), 3);
}

#[test]
fn copy_stays_proved_while_its_sink_is_given_the_entries_of_a_backup() {
    let db = items(2);
    let job = Job::new(&db, "item", "").with(PAUSING, &format!("{LITE}{FILE_SINK}"));
    job.catch_up();
    let target = Target::sqlite(&job);
    target.run("CREATE UNIQUE INDEX by_qty ON item (qty); CREATE UNIQUE INDEX by_name ON item (name)");
    // Each start announces the tables, so the sink commits between the rows.
    for (count, row) in [(3, "3, 'n3', 1"), (4, "4, 'n1', 4"), (5, "5, 'n5', 5")] {
        let host = job.start();
        db.run(&format!("INSERT item VALUES ({row})"));
        host.until("the file", |status| status["sinks"][0]["events"] == 1);
        host.stop(Signal::TERM);
        if count == 4 {
            back_up(&job);
        }
    }
    job.lose_state();
    recover(&job, &["--from", "backup"]).ok();
    target.run("DROP INDEX by_qty");
    let host = job.start();
    host.part("lite", "paused");
    host.stop(Signal::KILL);
    assert_eq!(target.run(IDS), ["1", "2", "3"]);

    target.run("DROP INDEX by_name");
    job.lose_state();
    recover(&job, &[]).ok();
    job.catch_up();
    assert_eq!(target.run(IDS), ["1", "2", "3", "4", "5"]);
    assert_eq!(job.copies(), ["file dbo.item complete", "lite dbo.item complete"]);
}

#[test]
fn backup_of_a_running_host_brings_back_plugin_state_and_a_swapped_file() {
    let db = items(2);
    let job = Job::new(&db, "item", &format!("{COUNTER}{FILE_SINK}"));
    job.write("v2.wasm", std::fs::read(project("tests/fixtures/release-1/transform.wasm")).unwrap());
    let host = job.streaming();
    job.cli(&["plugin", "swap", "p.toml", "counter", "./v2.wasm"]).ok();
    job.cli(&["resync", "p.toml", "--accept"]).ok();
    back_up(&job);
    insert(&db, 3);
    host.until("the insert", |status| status["sinks"][0]["events"] == 3);
    let plugins = host.status().unwrap()["plugins"][0]["hash"].clone();
    host.stop(Signal::KILL);
    job.lose_state();
    std::fs::remove_file(job.path("v2.wasm")).unwrap();
    insert(&db, 4);

    recover(&job, &["--from", "backup"]).ok().says(&["plugin state is rebuilt"]);
    job.catch_up();
    let numbers: Value = job.filed().iter().map(|event| event["after"]["event_number"].clone()).collect();
    assert_eq!((numbers, job.copies()), (json!([1, 2, 3, 4]), vec!["file dbo.item complete".into()]));
    assert!(plugins.is_string() && job.status()["plugins"][0]["hash"] == plugins);
}

#[test]
fn what_cannot_be_proved_is_stale() {
    type Loss = fn(&Db, &Job);
    let losses: [(&str, &str, Loss); 5] = [
        (COUNTER, "a plugin's state was lost", |_, _| {}),
        ("[[plugin]]\nuse = 'where'\nconfig.condition = 'id > 0'\n", "its plugins have changed", |_, job| {
            job.cli(&["plugin", "swap", "p.toml", "where", "where", "--config", r#"{"condition": "id > 1"}"#]).ok();
            job.cli(&["resync", "p.toml"]).ok();
            job.catch_up();
        }),
        (
            "[[plugin]]\nuse = 'where'\nconfig.condition = '1 / (id - 3) < 9'\non-error = 'dead-letter'\n",
            "nothing proves it complete",
            |db, job| {
                insert(db, 3);
                job.catch_up();
            },
        ),
        ("", "its table", |db, _| _ = db.run("ALTER TABLE item ALTER COLUMN qty smallint")),
        ("", "CDC no longer has the changes of dbo.item", |db, _| {
            db.run("DELETE item WHERE id = 1; WAITFOR DELAY '00:00:00.020'");
            db.run(&format!("EXEC sys.sp_cdc_cleanup_change_table 'dbo_item', {}", db.captured()));
        }),
    ];
    for (plugin, reason, loss) in losses {
        let db = items(2);
        let job = Job::new(&db, "item", &format!("{plugin}{LITE}"));
        job.catch_up();
        loss(&db, &job);
        db.captured();
        job.lose_state();
        recover(&job, &[]).ok().says(&["dbo.item in lite is stale", reason]);
        assert_eq!(job.copies(), ["lite dbo.item stale"], "{reason}");
    }
}

/// Kills a host part of the way through reading 40 rows.
fn lose_state_while_reading(job: &Job) {
    let slowly = ["scan.incremental.snapshot.chunk.size=2", "scan.incremental.snapshot.max-rows-per-second=4"];
    let host = job.spawn(&["run", "p.toml", "--set", slowly[0], "--set", slowly[1]]);
    host.until("some rows", |status| status["sinks"][0]["events"].as_u64() > Some(0));
    host.stop(Signal::KILL);
    job.lose_state();
}

#[test]
fn snapshot_under_way_is_stale_and_the_printed_resync_mends_it() {
    let db = items(40);
    let job = Job::new(&db, "item", LITE);
    lose_state_while_reading(&job);
    db.run("DELETE item WHERE id = 1");
    let found = recover(&job, &[]).ok().says(&["dbo.item in lite is stale"]);
    job.paste(&found.stdout, "resync").ok();
    job.catch_up();
    job.cli(&["verify", "p.toml"]).ok().says(&["identical"]);
    assert_eq!(job.copies(), ["lite dbo.item complete"]);
}

#[test]
fn resync_under_way_deletes_nothing_even_once_its_copy_is_accepted() {
    let db = items(40);
    let job = Job::new(&db, "item", LITE);
    job.catch_up();
    job.cli(&["resync", "p.toml"]).ok();
    lose_state_while_reading(&job);
    recover(&job, &[]).ok().says(&["dbo.item in lite is stale"]);
    job.cli(&["resync", "p.toml", "--accept"]).ok();
    job.catch_up();
    let copy = Target::sqlite(&job);
    assert_eq!(copy.run("SELECT COUNT(*) FROM item"), ["40"]);
    assert_eq!(copy.run("SELECT COUNT(*) FROM sqlite_schema WHERE name LIKE 'lsnpipe_work%'"), ["0"]);
}

#[test]
fn sink_with_no_receipts_needs_a_backup_or_the_operators_word() {
    let db = items(1);
    let job = Job::new(&db, "item", PRINT);
    job.catch_up();
    back_up(&job);
    insert(&db, 2);
    job.catch_up();
    insert(&db, 3);
    job.lose_state();
    recover(&job, &[]).fails(1, &["print", "--from FILE", "--accept-gap"]);
    assert!(!job.path("p.state/state.db").exists());
    recover(&job, &["--from", "backup"]).ok().says(&["backup", "at-least-once"]);
    assert_eq!(brief(&job.catch_up()), ["c2", "c3"]);

    job.lose_state();
    recover(&job, &["--accept-gap"]).ok().says(&["is stale", "may lack changes"]);
    insert(&db, 4);
    assert_eq!(brief(&job.catch_up()), ["c4"]);
}

#[test]
fn backup_from_inside_a_large_transaction_loses_none_of_those_before_it() {
    let db = Db::new("CREATE TABLE item (id int PRIMARY KEY, note varchar(2000))", &["item"]);
    let rest =
        |bad: i32| format!("[[plugin]]\nuse = 'where'\nconfig.condition = '1 / (id - {bad}) < 9'\n{PRINT}{LITE}");
    let job = Job::new(&db, "item", &rest(2900));
    job.catch_up();
    db.run("INSERT item VALUES (0, 'small')");
    db.run(&format!("INSERT item SELECT value, REPLICATE('x', 1000) FROM {}", numbers(3000)));
    db.captured();
    assert_eq!(job.attempt(&[]).fails(1, &["where"]).stdout, "");
    assert!(job.status()["outbox_bytes"].as_u64() > Some(500_000));
    back_up(&job);
    job.rewrite(&rest(9999));
    job.catch_up();
    job.lose_state();
    recover(&job, &["--from", "backup"]).ok();
    let mut ids: Vec<_> = job.catch_up().iter().map(|event| event["after"]["id"].as_i64().unwrap()).collect();
    ids.sort();
    assert!(ids.iter().copied().eq(0..=3000), "{} events from {:?}", ids.len(), ids.first());
}

#[test]
fn state_folder_that_was_restored_goes_on_and_so_does_a_target_that_was() {
    let db = items(1);
    let job = Job::new(&db, "item", &format!("{LITE}{FILE_SINK}"));
    let copy = |from: &str, to: &str| _ = std::fs::copy(job.path(from), job.path(to)).unwrap();
    job.catch_up();
    back_up(&job);
    insert(&db, 2);
    job.catch_up();
    Target::sqlite(&job).run(&format!("VACUUM INTO '{}'", job.path("old.db").display()));
    job.lose_state();
    std::fs::create_dir(job.path("p.state")).unwrap();
    copy("backup", "p.state/state.db");
    insert(&db, 3);
    let refused = job.attempt(&[]).fails(1, &["receipt"]);
    job.paste(&refused.stderr, "recover").ok();
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run(IDS), ["1", "2", "3"]);

    ["copy.db-wal", "copy.db-shm"].iter().for_each(|name| _ = std::fs::remove_file(job.path(name)));
    copy("old.db", "copy.db");
    job.attempt(&[]).fails(1, &["receipt"]);
    recover(&job, &[]).ok();
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run(IDS), ["1", "2", "3"]);
    assert_eq!(brief(&job.filed()), ["r1", "c2", "c3"]);
    assert_eq!(job.copies(), ["file dbo.item complete", "lite dbo.item complete"]);
}

#[test]
fn host_that_was_thought_lost_commits_nothing_more_and_exits() {
    let db = items(1);
    let job = Job::new(&db, "item", "").with(PAUSING, LITE);
    let host = job.spawn(&["run", "p.toml", "--set", "state-dir=first"]);
    host.copies_become(&["lite dbo.item complete"]);
    recover(&job, &["--set", "state-dir=first"]).fails(1, &["a host is running"]);
    // It is refused while the other host is in the middle of a commit.
    wait_for("the recovery", || recover(&job, &[]).code == Some(0));
    insert(&db, 2);
    host.end().fails(1, &["another host has taken over"]);
    assert_eq!(Target::sqlite(&job).run(IDS), ["1"]);
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run(IDS), ["1", "2"]);
}

#[test]
fn more_tables_than_a_receipt_has_fingerprints_stay_complete_and_one_that_cannot_be_read_is_paused() {
    let names: Vec<_> = (0..40).map(|at| format!("t{at}")).collect();
    let schema: String = names.iter().map(|name| format!("CREATE TABLE {name} (id int PRIMARY KEY);")).collect();
    let db = Db::new(&schema, &names.iter().map(String::as_str).collect::<Vec<_>>());
    let job = Job::new(&db, &names.join(","), "").with(PAUSING, LITE);
    job.catch_up();
    job.lose_state();
    recover(&job, &[]).ok();
    assert_eq!(job.copies().iter().filter(|copy| copy.ends_with("complete")).count(), 40);

    db.run("EXEC sys.sp_cdc_disable_table 'dbo', 't0', 'all'; INSERT t0 VALUES (1); INSERT t1 VALUES (1)");
    job.lose_state();
    recover(&job, &[]).ok().says(&["dbo.t0", "CDC"]);
    let host = job.start();
    host.part("dbo.t0", "paused");
    db.enable("t0", "");
    job.cli(&["resume", "p.toml", "dbo.t0"]).ok();
    host.until("the table", |status| copies(status).contains(&"lite dbo.t0 complete".into()));
    assert_eq!(Target::sqlite(&job).run("SELECT COUNT(*) FROM t0, t1"), ["1"]);
}

#[test]
fn wrong_files_and_targets_are_refused_with_nothing_changed() {
    let db = items(1);
    let (job, other) = (Job::new(&db, "item", LITE), Job::new(&db, "item", LITE));
    job.cli(&["backup", "p.toml", "backup"]).fails(1, &["has never run"]);
    recover(&job, &[]).fails(1, &["nothing to recover"]);
    job.catch_up();
    other.catch_up();
    back_up(&other);
    for file in ["p.toml", "copy.db", "p.state/state.db", "p.state"] {
        job.cli(&["backup", "p.toml", file]).fails(1, &["is not a backup"]);
    }
    job.cli(&["backup", "p.toml", "no/folder"]).fails(1, &["can't write no/folder"]);
    job.write("empty", "");
    job.write("cut", &std::fs::read(other.path("backup")).unwrap()[..70_000]);
    for file in ["p.toml", "copy.db", "empty", "cut", "missing"] {
        recover(&job, &["--from", file]).fails(1, &["can't recover from", file]);
    }
    recover(&job, &["--from", other.path("backup").to_str().unwrap()]).fails(1, &["not the one that wrote"]);
    back_up(&job);
    back_up(&job);
    insert(&db, 2);
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run(IDS), ["1", "2"]);
}
