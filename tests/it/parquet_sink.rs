//! The `parquet` sink, in a folder. `tests/outside/parquet` has its types, and S3.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use axum::http::StatusCode;
use rustix::process::Signal;

use crate::support::*;

const COLUMNS: &str = "id, name, qty";

fn has_read(status: &Value) -> bool {
    status["source"]["phase"] == "stream"
}

/// Returns once the file sink beside it has this many events, so that the outbox has had them.
fn filed(host: &Host, count: usize) {
    host.until("the events", |status| status["sinks"][0]["events"] == count);
}

#[test]
fn changelog_has_each_event_in_commit_order_by_table_and_date() {
    let db = Db::new(&format!("{ITEMS}; CREATE TABLE [a/b.c] (id int, qty int)"), &["item"]);
    db.enable("a/b.c", ", @capture_instance = N'odd'");
    db.run("INSERT item VALUES (1, 'one', 1)");
    let job = Job::new(&db, "item,dbo.[a/b.c]", PARQUET_SINK);
    job.catch_up();
    db.run("INSERT [a/b.c] VALUES (7, 0); UPDATE item SET qty = 2; UPDATE [a/b.c] SET qty = 1; UPDATE item SET id = 3");
    job.catch_up();
    let (keyed, keyless) = (job.changelog("item"), job.changelog("a%2Fb%2Ec"));
    let all = in_sequence([&keyed[..], &keyless].concat());
    assert_eq!(operations(&all), ["read 1", "insert 7", "update 1", "delete 7", "insert 7", "delete 1", "insert 3"]);
    assert!(keyed.iter().map(|line| line["_lsn"].as_str().unwrap()).is_sorted());
    assert!(keyed[0]["_commit_time"].is_null());
    let file = job.parquet_files("lake/dbo.item").pop().unwrap();
    let day = &parquet_rows(&file)[0]["_commit_time"].as_str().unwrap()[..10].to_owned();
    assert!(file.parent().unwrap().ends_with(format!("change_date={day}")), "{file:?}");
    assert_eq!(job.copies(), ["parquet dbo.[a/b.c] complete", "parquet dbo.item complete"]);
}

#[test]
fn trickle_makes_one_file_which_a_stop_commits() {
    let db = items(0);
    let job = Job::new(&db, "item", &format!("{FILE_SINK}{PARQUET_SINK}config.roll-time = '1h'"));
    let host = job.streaming();
    for id in 1..=10 {
        db.run(&format!("INSERT item (id) VALUES ({id})"));
        filed(&host, id);
    }
    assert_eq!(job.parquet_files("lake").len(), 0);
    host.stop(Signal::TERM).ok();
    job.catch_up();
    // The last event may not have reached the sink when it stopped.
    assert!(parquet_rows(&job.parquet_files("lake")[0]).len() > 1 && job.parquet_files("lake").len() <= 2);
    assert_holds(&job.changelog("item"), &db, "item", COLUMNS);
}

#[test]
fn it_commits_unasked_on_time_on_size_and_before_the_outbox_fills() {
    for (top, config) in
        [("", "roll-time = '1s'"), ("", "roll-size = '1KB'"), ("outbox.limit = '4KiB'", "times = 'native'")]
    {
        let db = items(0);
        let job = Job::new(&db, "item", "").with(top, &format!("{PARQUET_SINK}config.{config}"));
        let host = job.streaming();
        db.run(&format!("INSERT item SELECT value, 'name', 0 FROM {}", numbers(200)));
        host.until("the commit", |status| status["sinks"][0]["events"] == 200);
        assert_holds(&job.changelog("item"), &db, "item", COLUMNS);
    }
}

#[test]
fn commit_that_is_cut_short_is_finished_and_files_that_were_never_committed_are_removed() {
    let db = Db::new(&Writers::schema(5), &Writers::TABLES);
    let job = Job::new(&db, "plain,pair", &format!("{FILE_SINK}{PARQUET_SINK}"));
    job.catch_up();
    db.run("BEGIN TRAN UPDATE pair SET qty = 1; UPDATE plain SET qty = 1 COMMIT");
    std::fs::rename(job.path("lake/dbo.plain"), job.path("aside")).unwrap();
    job.write("lake/dbo.plain", "in the way");
    job.attempt(&[]).fails(1, &["dbo.plain"]);
    assert_eq!(job.changelog("pair").len(), 10);
    std::fs::remove_file(job.path("lake/dbo.plain")).unwrap();
    std::fs::rename(job.path("aside"), job.path("lake/dbo.plain")).unwrap();
    std::fs::copy(&job.parquet_files("lake")[0], job.path("lake/_lsnpipe/staged/1-1")).unwrap();
    job.catch_up();
    Writers::TABLES.iter().for_each(|table| assert_logs(&job.changelog(table), &job.filed(), table));
    assert_eq!(job.path("lake/_lsnpipe/staged").read_dir().unwrap().count(), 0);
}

#[test]
fn kills_under_writes_repeat_nothing_and_take_no_file_back() {
    let db = Db::new(&Writers::schema(300), &Writers::TABLES);
    let sinks = format!("scan.incremental.snapshot.chunk.size = 20\n{FILE_SINK}{PARQUET_SINK}config.roll-size = '4KB'");
    let (job, mut seen) = (Job::new(&db, "plain,pair", &sinks), Vec::new());
    let writers = Writers::start(&db, 1, 300, Duration::from_millis(5));
    for _ in 0..6 {
        let (host, before) = (job.start(), job.parquet_files("lake").len());
        wait_for("more files", || job.parquet_files("lake").len() > before + 2);
        host.stop(Signal::KILL);
        seen.extend(job.parquet_files("lake").into_iter().map(|file| (std::fs::read(&file).unwrap(), file)));
    }
    drop(writers);
    job.catch_up();
    Writers::TABLES.iter().for_each(|table| assert_logs(&job.changelog(table), &job.filed(), table));
    assert!(seen.iter().all(|(bytes, file)| std::fs::read(file).unwrap() == *bytes));
}

#[test]
fn schema_change_starts_a_new_file_within_one_commit() {
    let db = items(0);
    let job = Job::new(&db, "item", &format!("{FILE_SINK}{PARQUET_SINK}config.roll-time = '1h'"));
    let host = job.streaming();
    db.run("INSERT item (id) VALUES (1)");
    filed(&host, 1);
    db.run("ALTER TABLE item ADD note varchar(9)");
    db.enable("item", ", @capture_instance = N'second'");
    db.run("INSERT item (id, note) VALUES (2, 'new')");
    filed(&host, 2);
    host.stop(Signal::KILL);
    job.catch_up();
    let notes = job.parquet_files("lake").into_iter().map(|file| parquet_rows(&file)[0].get("note").cloned());
    assert_eq!(Vec::from_iter(notes), [None, Some(json!("new"))]);
}

#[test]
fn many_tables_and_a_transaction_larger_than_its_memory_limit_fit() {
    let names: Vec<_> = (0..setting("LSNPIPE_TEST_TABLES", 60)).map(|number| format!("t{number}")).collect();
    let each = |statement: &str| names.iter().map(|name| statement.replace('@', name) + "\n").collect::<String>();
    let tables = each("CREATE TABLE @ (id int PRIMARY KEY, name varchar(8000)); INSERT @ VALUES (0, 'first')");
    let db = Db::new(&tables, &Vec::from_iter(names.iter().map(String::as_str)));
    let job =
        Job::new(&db, &names.join(","), &format!("{PARQUET_SINK}limits.memory = '12MiB'\nconfig.roll-size = '2MiB'"));
    job.catch_up();
    let rows = 3000 / names.len() + 1;
    let insert = format!("INSERT @ SELECT value, REPLICATE('x', 8000) FROM {}", numbers(rows));
    db.run(&format!("BEGIN TRAN\n{}COMMIT", each(&insert)));
    job.catch_up();
    names.iter().for_each(|name| assert_eq!(job.changelog(name).len(), rows + 1, "{name}"));
}

#[test]
fn resync_and_truncate_void_the_rows_that_are_gone() {
    let db = items(3);
    let filtered =
        |condition: &str| format!("[[plugin]]\nuse = 'where'\nconfig.condition = '{condition}'\n{PARQUET_SINK}");
    let job = Job::new(&db, "item", &filtered("id > 0"));
    job.catch_up();
    job.rewrite(&filtered("id > 1"));
    job.catch_up();
    assert_eq!(job.copies(), ["parquet dbo.item stale"]);
    job.cli(&["resync", "p.toml"]).ok();
    job.catch_up();
    assert_eq!(operations(&job.changelog("item"))[3], "truncate -");
    assert_eq!(operations(&replayed(&job.changelog("item"))), ["read 2", "read 3"]);
    assert_eq!(job.copies(), ["parquet dbo.item complete"]);

    // One that reads only some rows must void none.
    job.rewrite(&format!("snapshot-where.'dbo.item' = 'id = 3'\n{}", filtered("id > 1")));
    job.cli(&["resync", "p.toml"]).ok();
    job.catch_up();
    assert_eq!(operations(&job.changelog("item"))[6..], ["read 3"]);
    job.cli(&["resnapshot", "p.toml", "dbo.item", "--truncate"]).ok();
    job.catch_up();
    assert_eq!(operations(&replayed(&job.changelog("item"))), ["read 3"]);
}

#[test]
fn recover_goes_on_from_the_receipt_and_shuts_the_old_host_out() {
    let db = items(1);
    let job = Job::new(&db, "item", &format!("{PARQUET_SINK}config.roll-time = '1ms'"));
    job.catch_up();
    let old = job.streaming();
    db.run("INSERT item (id) VALUES (2)");
    old.until("the insert", |status| status["sinks"][0]["events"] == 1);
    old.freeze();
    db.run("INSERT item (id) VALUES (3)");
    job.cli(&["recover", "p.toml", "--set", "state-dir=new"]).ok();
    job.attempt(&["state-dir=new"]).ok();
    old.stop(Signal::CONT).fails(1, &["another host has taken over"]);
    job.attempt(&["state-dir=new"]).ok();
    assert_eq!(operations(&job.changelog("item")), ["read 1", "insert 2", "insert 3"]);
}

#[test]
fn check_refuses_anothers_folder_a_column_of_its_own_and_a_missing_grant() {
    let clashes = "CREATE TABLE clash (id int PRIMARY KEY, _OP int); CREATE TABLE dated (Change_Date date)";
    let db = Db::new(&format!("{ITEMS}; {clashes}"), &["item", "clash", "dated"]);
    let job = Job::new(&db, "item", PARQUET_SINK);
    job.cli(&["check", "p.toml"]).ok();
    assert!(!job.path("lake").exists());
    job.catch_up();
    let refuses = |setting: &str, words: &str| _ = job.cli(&["check", "p.toml", "--set", setting]).fails(1, &[words]);
    refuses("sink.0.name=other", "is written by the sink p.parquet, not p.other");
    refuses("table-name=clash", "has a column _op");
    refuses("table-name=dated", "has a column change_date");
    job.rewrite("[[sink]]\nuse = 'parquet'");
    refuses("table-name=item", "Add to its [[sink]]: allow.objects");
}

#[test]
fn store_that_refuses_the_credentials_fails_check_and_one_that_throttles_is_retried() {
    let (db, runtime) = (items(1), tokio::runtime::Runtime::new().unwrap());
    let listener = runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
    let (address, store) = (listener.local_addr().unwrap(), Arc::new((AtomicU16::new(403), AtomicUsize::new(0))));
    let shared = store.clone();
    let answer = move || async move {
        shared.1.fetch_add(1, Relaxed);
        (
            StatusCode::from_u16(shared.0.load(Relaxed)).unwrap(),
            "<Error><Code>No</Code><Message>not with hush-hush</Message></Error>",
        )
    };
    runtime.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
    let sink = format!(
        "[[sink]]\nuse = 'parquet'\nallow.objects.url = 's3://lake/shop'\nallow.objects.endpoint = 'http://{address}'\n"
    );
    let mut job = Job::new(&db, "item", &sink);
    // Should the refusal ever fail, the metadata service that it asks is this one.
    job.wrapper =
        ["env", "-u", "AWS_ACCESS_KEY_ID", &format!("AWS_METADATA_ENDPOINT=http://{address}")].map(Into::into).into();
    job.cli(&["check", "p.toml"]).fails(1, &["has no credentials"]);
    assert_eq!(store.1.load(Relaxed), 0);

    let gcs_key = json!({"private_key": "", "private_key_id": "", "client_email": "", "disable_oauth": true});
    for login in [
        "url = 'az://lake', account-name = 'app', account-key = 'aHVzaA=='".into(),
        format!("url = 'gs://lake', service-account-key = '{gcs_key}'"),
    ] {
        job.rewrite(&format!(
            "[[sink]]\nuse = 'parquet'\nallow.objects = {{ {login}, endpoint = 'http://{address}' }}"
        ));
        job.cli(&["check", "p.toml"]).fails(1, &["403", "Check the credentials of allow.objects"]);
    }
    job.rewrite(&format!("{sink}allow.objects.access-key-id = 'app'\nallow.objects.secret-access-key = 'hush-hush'"));
    let refused = job.cli(&["check", "p.toml"]).fails(1, &["403", "Check the credentials of allow.objects"]);
    assert!(!(refused.stdout + &refused.stderr).contains("hush"));
    store.0.store(503, Relaxed);
    let host = job.start();
    host.until("the snapshot", has_read);
    host.until("a second try", |status| status["sinks"][0]["errors"].as_u64() > Some(1));
    host.part("parquet", "retrying");
    assert!(!host.log().contains("hush") && !job.state_holds("hush"));
}
