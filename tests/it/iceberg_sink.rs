//! The `iceberg` sink, with Apache Iceberg's Java library as its catalog and its reader. `tests/outside/iceberg` runs these.

use std::time::Duration;

use rustix::process::Signal;

use crate::support::*;

const COLUMNS: &str = "id, name, qty";
const WRITTEN: &str = "id, code, part, qty";

fn columns(catalog: &Iceberg, table: &str) -> Value {
    catalog.ask("describe", table)["columns"].take()
}

#[test]
#[ignore = "needs a catalog"]
fn every_type_is_exact_also_as_a_key() {
    let nines = "99999999999999999999999999999999999999";
    let guid = "6f9619ff-8b86-d011-b42d-00c04fc964ff";
    // SQL Server's type, Iceberg's, a value, and what Java makes of it.
    let cases = [
        ("bit", "boolean", "1", "true"),
        ("tinyint", "int", "255", "255"),
        ("bigint", "long", "-9223372036854775808", "-9223372036854775808"),
        ("decimal(1,0)", "decimal(1, 0)", "-7", "-7"),
        ("decimal(12,2)", "decimal(12, 2)", "-1.28", "-1.28"),
        ("decimal(38,0)", "decimal(38, 0)", nines, nines),
        ("uniqueidentifier", "uuid", &format!("'{guid}'"), guid),
        ("nvarchar(99)", "string", "REPLICATE(N'語', 40)", &"語".repeat(40)),
        ("varbinary(4)", "binary", "0x00FF", "00ff"),
        ("date", "date", "'0001-01-01'", "0001-01-01"),
        ("time(6)", "time", "'23:59:59.999999'", "23:59:59.999999"),
        ("datetime2(6)", "timestamp", "'9999-12-31 23:59:59.999999'", "9999-12-31T23:59:59.999999"),
        ("datetimeoffset(0)", "timestamptz", "'2024-01-01T00:30:00+05:45'", "2023-12-31T18:45Z"),
        ("datetime2(7)", "string", "'2024-01-01 00:00:00.1234567'", "2024-01-01T00:00:00.1234567"),
        ("datetime2(7)", "timestamp", "'2024-01-01 00:00:00.1234567'", "2024-01-01T00:00:00.123456"),
        ("real", "float", "0.1", "0.1"),
        ("float", "double", "-1.5e300", "-1.5E300"),
    ];
    let (keys, all) = (14, || cases.iter().enumerate());
    let declared = Vec::from_iter(all().map(|(at, case)| format!("c{at} {} NOT NULL", case.0))).join(", ");
    let key = Vec::from_iter((0..keys).map(|at| format!("c{at}"))).join(", ");
    let db = Db::new(&format!("CREATE TABLE t ({declared}, qty int, PRIMARY KEY ({key}))"), &["t"]);
    db.run(&format!("INSERT t VALUES ({}, 0)", Vec::from_iter(cases.iter().map(|case| case.2)).join(", ")));
    let catalog = Iceberg::new();
    let job = Job::new(&db, "t", &catalog.sink("lake"));
    job.catch_up();
    db.run("UPDATE t SET qty = 1");
    job.catch_up();
    let ([row], found) = (&catalog.rows("t")[..], columns(&catalog, "t")) else { panic!("{:?}", catalog.rows("t")) };
    for (at, (_, of, _, value)) in all() {
        assert_eq!(found[at], format!("c{at} {of}{}", if at < keys { "!" } else { "" }));
        assert_eq!(row[format!("c{at}")], *value);
    }
    for at in 0..keys {
        assert_eq!(catalog.ask("seek", &format!("t&column=c{at}")), 0, "c{at}");
    }
    db.run("DELETE t");
    job.catch_up();
    assert_eq!(catalog.rows("t").len(), 0);
}

#[test]
#[ignore = "needs a catalog"]
fn it_follows_added_and_widened_columns_and_says_how_to_get_past_another_change() {
    let db = Db::new(
        "CREATE TABLE t (id int PRIMARY KEY, qty int, price decimal(5,2)); INSERT t VALUES (1, 1, 1.5), (2, 2, 2)",
        &["t"],
    );
    let catalog = Iceberg::new();
    let job = Job::new(&db, "t", &catalog.sink("lake"));
    job.cli(&["plan", "p.toml"]).ok().says(&["CREATE TABLE", "t (id int NOT NULL, qty int, price decimal(5, 2))"]);
    job.catch_up();
    db.run("ALTER TABLE t ALTER COLUMN qty bigint; ALTER TABLE t ALTER COLUMN price decimal(20,2); ALTER TABLE t ADD note varchar(9)");
    db.enable("t", ", @capture_instance = N'second'");
    db.run("UPDATE t SET qty = 5000000000, price = 123456789012345678.25, note = 'new' WHERE id = 2");
    job.catch_up();
    assert_eq!(columns(&catalog, "t"), json!(["id int!", "qty long", "price decimal(20, 2)", "note string"]));
    assert_holds(&catalog.rows("t"), &db, "t", "id, qty, price, note");

    db.run("ALTER TABLE t ALTER COLUMN qty varchar(20)\nGO\nUPDATE t SET qty = 'many'");
    job.attempt(&[]).fails(1, &["its column qty is long", "Rename or drop that column"]);
    catalog.ask("drop-column", "t&column=qty");
    job.cli(&["resync", "p.toml"]).ok();
    job.catch_up();
    assert_holds(&catalog.rows("t"), &db, "t", "id, qty, price, note");
}

#[test]
#[ignore = "needs a catalog"]
fn rows_that_were_waiting_are_committed_before_a_change_that_it_cant_follow_stops_it() {
    let db = Db::new("CREATE TABLE t (id int PRIMARY KEY, price decimal(5,2)); INSERT t VALUES (1, 1.5)", &["t"]);
    let catalog = Iceberg::new();
    let job = Job::new(&db, "t", "").with(PAUSING, &catalog.sink("lake"));
    job.catch_up();
    let host = job.streaming();
    db.run("INSERT t VALUES (2, 2.25)");
    host.until("the row to wait", |status| status["sinks"][0]["behind"] != 0);
    db.run("ALTER TABLE t ALTER COLUMN price decimal(9,4)\nGO\nINSERT t VALUES (3, 3.1234)");
    host.part("lake", "paused");
    assert_eq!(catalog.rows("t").len(), 2);
    catalog.ask("drop-column", "t&column=price");
    job.cli(&["resync", "p.toml"]).ok();
    host.copies_become(&["lake dbo.t complete"]);
    assert_holds(&catalog.rows("t"), &db, "t", "id, price");
}

#[test]
#[ignore = "needs a catalog"]
fn crash_between_two_tables_commits_repeats_nothing_even_with_the_state_lost() {
    let (db, catalog) = (Db::new(&Writers::schema(5), &Writers::TABLES), Iceberg::new());
    let sinks = format!("{FILE_SINK}{}config.mode = 'changelog'\nconfig.roll-time = '1ms'", catalog.sink("lake"));
    let job = Job::new(&db, "plain,pair", &sinks);
    job.catch_up();
    for (round, loses_state) in [(2, false), (3, true)] {
        catalog.ask("down", "plain");
        db.run("BEGIN TRAN UPDATE plain SET qty = qty + 1; UPDATE pair SET qty = qty + 1 COMMIT");
        let host = job.start();
        host.part("lake", "retrying");
        host.stop(Signal::KILL);
        assert_eq!([catalog.rows("pair").len(), catalog.rows("plain").len()], [5 * round, 5 * (round - 1)]);
        catalog.ask("up", "plain");
        // Its snapshot expires, and what says that it has the commit must not.
        catalog.ask("maintain", "pair");
        if loses_state {
            job.lose_state();
            job.cli(&["recover", "p.toml"]).ok();
        }
        job.catch_up();
        Writers::TABLES.iter().for_each(|table| assert_logs(&in_sequence(catalog.rows(table)), &job.filed(), table));
        assert!(job.copies().iter().all(|copy| copy.ends_with("complete")), "{:?}", job.copies());
    }
}

#[test]
#[ignore = "needs a catalog"]
fn commit_is_tried_again_when_a_compaction_commits_first() {
    let (db, catalog) = (items(5), Iceberg::new());
    let job = Job::new(&db, "item", &catalog.sink("lake"));
    job.catch_up();
    catalog.ask("race", "item");
    db.run("UPDATE item SET qty = 0 WHERE id = 1; DELETE item WHERE id = 2");
    assert!(!job.attempt(&[]).ok().stderr.contains("failed"));
    assert_eq!(catalog.ask("describe", "item")["operations"], json!(["append", "replace", "overwrite"]));
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);

    catalog.ask("partition", "item&column=id");
    catalog.ask("maintain", "item");
    db.run("DELETE item WHERE id = 3");
    job.catch_up();
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
}

#[test]
#[ignore = "needs a catalog"]
fn transaction_larger_than_a_file_arrives_whole() {
    let (db, catalog) = (items(1), Iceberg::new());
    let job = Job::new(&db, "item", &format!("{}config.roll-size = '1KB'", catalog.sink("lake")));
    job.catch_up();
    let fill = format!("INSERT item SELECT value + 1, 'new', 0 FROM {}", numbers(12_000));
    db.run(&format!("BEGIN TRAN {fill}; UPDATE item SET qty = id; DELETE item WHERE id % 100 > 1 COMMIT"));
    job.catch_up();
    let table = catalog.ask("describe", "item");
    assert!(table["operations"].as_array().unwrap().len() > 2, "{table}");
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
}

#[test]
#[ignore = "needs a catalog"]
fn resync_removes_what_is_gone_through_writes_kills_and_compactions() {
    let (db, catalog) = (Db::new(&Writers::schema(300), &Writers::TABLES), Iceberg::new());
    let sinks = |condition: &str| {
        let filter = format!("[[plugin]]\nuse = 'where'\nconfig.condition = '{condition}'\n");
        format!("scan.incremental.snapshot.chunk.size = 20\n{filter}{}config.roll-time = '200ms'", catalog.sink("lake"))
    };
    let job = Job::new(&db, "plain", &sinks("id > -1"));
    job.catch_up();
    job.rewrite(&format!("scan.incremental.snapshot.max-rows-per-second = 5\n{}", sinks("id > 100")));
    job.cli(&["resync", "p.toml"]).ok();
    let (host, writers) = (job.start(), Writers::start(&db, 1, 300, Duration::from_millis(20)));
    host.until("some rows", |status| status["sinks"][0]["events"].as_u64() > Some(30));
    host.stop(Signal::KILL);
    drop(writers);
    assert_eq!(catalog.ask("describe", "plain")["refs"].as_array().unwrap().len(), 2);
    assert!(catalog.rows("plain").iter().any(|row| row["id"] == "2"));
    catalog.ask("maintain", "plain");
    job.rewrite(&sinks("id > 100"));
    job.catch_up();
    catalog.ask("maintain", "plain");
    assert_holds(&catalog.rows("plain"), &db, "plain WHERE id > 100", WRITTEN);
    assert_eq!(catalog.ask("describe", "plain")["refs"], json!(["main"]));
    assert_eq!(job.copies(), ["lake dbo.plain complete"]);

    job.rewrite(&sinks("id > 200"));
    job.cli(&["resnapshot", "p.toml", "dbo.plain", "--truncate"]).ok();
    job.catch_up();
    assert_holds(&catalog.rows("plain"), &db, "plain WHERE id > 200", WRITTEN);
}

#[test]
#[ignore = "needs a catalog"]
fn table_that_is_dropped_or_given_a_new_key_is_stale_and_comes_back_by_a_resync() {
    let (db, catalog) = (items(3), Iceberg::new());
    let sink = catalog.sink("lake") + "config.roll-time = '1ms'\n";
    let job = Job::new(&db, "item", &sink);
    let host = job.streaming();
    catalog.ask("drop", "item");
    db.run("INSERT item VALUES (4, 'n4', 4)");
    host.copies_become(&["lake dbo.item stale"]);
    job.cli(&["resync", "p.toml"]).ok();
    host.copies_become(&["lake dbo.item complete"]);
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
    host.stop(Signal::TERM).ok();

    job.rewrite(&format!("[[plugin]]\nuse = 'columns'\nconfig.key = ['name']\n{sink}"));
    job.cli(&["resync", "p.toml"]).ok();
    job.catch_up();
    db.run("UPDATE item SET id = 9 WHERE id = 1; UPDATE item SET name = NULL WHERE id = 2; UPDATE item SET qty = 0");
    job.catch_up();
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
}

#[test]
#[ignore = "needs a catalog"]
fn dropped_table_that_gets_no_writes_is_found() {
    let (db, catalog) = (items(3), Iceberg::new());
    let job = Job::new(&db, "item", &(catalog.sink("lake") + "config.roll-time = '1ms'\ninspect-interval = '100ms'\n"));
    let host = job.streaming();
    host.copies_become(&["lake dbo.item complete"]);
    catalog.ask("drop", "item");
    host.copies_become(&["lake dbo.item stale"]);
    job.cli(&["resync", "p.toml", "--stale"]).ok();
    host.copies_become(&["lake dbo.item complete"]);
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
}

#[test]
#[ignore = "needs a catalog"]
fn check_finds_wrong_credentials_and_tables_that_it_cant_keep() {
    let db = Db::new(&format!("{ITEMS}; INSERT item (id) VALUES (1); CREATE TABLE heap (id int)"), &["item", "heap"]);
    let catalog = Iceberg::new();
    let sink = catalog.sink("lake");
    let job =
        Job::new(&db, "item", &sink.replace("token = 'catalog-secret'", "client-id = 'app', client-secret = 'x'"));
    job.catch_up();
    job.rewrite(&sink);
    for (setting, words) in [
        ("sink.lake.allow.catalog.token=wrong", "Check the credentials of allow.catalog"),
        ("table-name=heap", "a mirror needs a key"),
        ("sink.lake.config.mode=changelog", "its lsnpipe.mode is \"mirror\""),
        ("sink.lake.name=other", "its lsnpipe.sink is \"p.lake\""),
        ("sink.lake.allow.objects=elsewhere", "is outside allow.objects"),
    ] {
        job.cli(&["check", "p.toml", "--set", setting]).fails(1, &[words]);
    }
    job.lose_state();
    std::fs::remove_dir_all(job.path("warehouse/_lsnpipe")).unwrap();
    job.attempt(&[]).fails(1, &["has no record of"]);
}

#[test]
#[ignore = "needs a catalog and S3"]
fn mirror_in_s3_follows_the_source() {
    let (db, catalog, endpoint) = (items(5), Iceberg::new(), std::env::var("LSNPIPE_TEST_S3").unwrap());
    let login = "access-key-id = 'app', secret-access-key = 'app-secret'";
    let bucket = format!("{{ url = 's3://lake/{}', endpoint = '{endpoint}', {login} }}", catalog.namespace);
    let job = Job::new(&db, "item", &catalog.sink("lake").replace("'warehouse'", &bucket));
    for change in ["DELETE item WHERE id = 1", "UPDATE item SET qty = 0 WHERE id = 2"] {
        job.catch_up();
        catalog.ask("maintain", "item");
        db.run(change);
    }
    job.catch_up();
    assert_holds(&catalog.rows("item"), &db, "item", COLUMNS);
}
