//! Preparing a database, watching a host, and trying plugins offline.

use rustix::process::Signal;

use crate::support::*;

#[test]
fn init_setup_check_and_run_reach_exactly_once_with_only_the_printed_grants() {
    let db = Db::start(Some(Db::settings()), "shop");
    db.run(&format!("{ITEMS}; INSERT item (id) VALUES (1); CREATE LOGIN reader WITH PASSWORD = 'Password!'"));
    let (job, port) = (Job::offline(), db.port.to_string());
    job.cli(&[
        "init",
        "--port",
        &port,
        "--username",
        "sa",
        "--database-name",
        "shop",
        "--trust-server-certificate",
        "-o",
        "p.toml",
    ])
    .ok();
    assert!(!std::fs::read_to_string(job.path("p.toml")).unwrap().contains(sqlsim::PASSWORD));
    job.cli(&["check", "p.toml"])
        .fails(1, &["CDC is not enabled on the database shop", "lsnpipe setup p.toml --apply"]);
    for _ in 0..2 {
        job.cli(&["setup", "p.toml", "--apply", "--set", "username=reader", "--admin-user", "sa", "--role", "readers"])
            .ok();
    }
    job.cli(&["check", "p.toml", "--set", "username=reader"]).ok().says(&["fence: marker. Guarantee: exactly-once"]);
    assert_eq!(brief(&job.attempt(&["username=reader"]).ok().says(&["exactly-once"]).events()), ["r1"]);
    db.run("INSERT item (id) VALUES (2)");
    assert_eq!(brief(&job.attempt(&["username=reader"]).ok().events()), ["c2"]);
    job.cli(&["setup", "p.toml", "--platform", "rds"]).ok().says(&["msdb.dbo.rds_cdc_enable_db"]);
}

#[test]
fn setup_refuses_the_name_that_cdc_takes_for_itself() {
    let job = Job::new(&items(0), "item", "");
    for flag in ["--grant-to", "--role"] {
        job.cli(&["setup", "p.toml", flag, "CDC"]).fails(1, &["keeps the name cdc"]);
    }
}

#[test]
fn setup_gives_a_filegroup_one_file_whose_path_a_managed_instance_chooses() {
    for (edition, with_path) in [(3, true), (8, false)] {
        let db = Db::simulated(ITEMS, &[], |settings| settings.edition = edition);
        db.run(&format!("ALTER DATABASE {} ADD FILEGROUP changes", db.name));
        let job = Job::new(&db, "item", "");
        let setup = |more: &[&str]| job.cli(&[&["setup", "p.toml", "--filegroup", "changes"], more].concat()).ok();
        assert_eq!(setup(&[]).stdout.contains("FILENAME"), with_path);
        for _ in 0..2 {
            setup(&["--apply"]);
            assert_eq!(db.run("SELECT 1 FROM sys.database_files").len(), 2);
        }
    }
}

#[test]
fn check_lists_every_problem_at_once() {
    let db = Db::simulated(
        &format!("{ITEMS}; CREATE TABLE bare (id int); CREATE TABLE heap (id int)"),
        &["item", "heap"],
        |_| {},
    );
    db.run("ALTER TABLE item ADD colour int\nGO\nEXEC sys.sp_cdc_change_job N'cleanup', @retention = 60");
    db.sim().configure(|settings| (settings.agent_running, settings.remembered_name) = (false, "old".into()));
    let rest = format!(
        "[[plugin]]\nuse = 'mask'\n[[sink]]\nuse = 'sql'\nallow.sql = 'mysql://app:x@127.0.0.1:{}/shop'",
        closed_port()
    );
    let problems = [
        "sp_dropserver",
        "Agent is stopped",
        "dbo.bare does not have CDC",
        "dbo.heap has no key",
        "colour is not being captured",
        "only 60 minutes",
        "missing field `columns`",
        "Check allow.sql",
    ];
    Job::new(&db, "item,bare,heap", &rest).cli(&["check", "p.toml"]).fails(1, &problems);
}

#[test]
fn tail_records_exact_types_for_plugin_test_and_touches_no_state() {
    let db = Db::new(
        "CREATE TABLE sale (id int PRIMARY KEY, total money); INSERT sale VALUES (1, 5.25), (2, 20), (3, 30)",
        &["sale"],
    );
    let job = Job::new(&db, "sale", FILE_SINK);
    assert_eq!(job.cli(&["tail", "p.toml", "--limit", "3", "--record", "sample"]).ok().events().len(), 3);
    assert_eq!(job.cli(&["tail", "p.toml", "--limit", "2"]).ok().events().len(), 2);
    assert!(!job.path("p.state").exists() && !job.path("out").exists());
    let tested =
        job.cli(&["plugin", "test", "where", "--input", "sample", "--config", r#"{"condition": "total < 10"}"#]).ok();
    assert_eq!(afters(&tested.events()), json!([{"id": 1, "total": "5.2500"}]));
}

#[test]
fn plugin_test_takes_typed_events_and_shows_differences() {
    let job = Job::offline();
    job.write(
        "in",
        "\u{feff}{\"op\": \"c\", \"after\": {\"id\": 1}}\r\n\r\n{\"op\": \"d\",\n \"before\": {\"id\": 2}}",
    );
    let test = |more: &[&str]| job.cli(&[&["plugin", "test", "counter", "--input", "in"], more].concat());
    let output = test(&[]).ok();
    assert_eq!(output.events()[1]["before"], json!({"id": 2, "event_number": 2}));
    job.write("expected", output.stdout);
    test(&["--expect", "expected"]).ok().says(&["the same as expected: 2 events"]);
    test(&["--expect", "in"]).fails(1, &["event_number"]);
    test(&["--against", "metadata"]).ok().says(&["-{", "op_ts", "+{", "event_number"]);
    job.write("in", "{\"op\": \"c\", \"after\": {\"id\": 1}}\n{\"op\": \"u\", \"after\": {\"id\": 1}}");
    test(&[]).fails(2, &["line 2", "\"u\" with both"]);
    job.write("in", r#"{"op": "c", "after": {"id": 1}}"#);
    let mistyped = job.cli(&["plugin", "test", "mask", "--input", "in", "--config", r#"{"key": 987654}"#]);
    assert!(!mistyped.fails(2, &["`key` must be a string"]).stderr.contains("987654"));
    job.cli(&["plugin", "inspect", "sql"]).ok().says(&["sink", "1.1.0", "lsnpipe:plugin/sql"]);
    assert_eq!(job.cli(&["plugin", "list", "--json"]).ok().events()[0].as_array().unwrap().len(), 18);
}

#[test]
fn metrics_are_open_and_control_needs_the_token() {
    let db = items(3);
    let job = Job::new(&db, "item", "");
    let host = job.streaming();
    let metrics = host.get("/metrics", false).unwrap().1;
    let value = |name: &str| {
        metrics
            .lines()
            .find(|line| line.starts_with(&format!("lsnpipe_{name}{{")))
            .and_then(|line| line.rsplit(' ').next())
    };
    assert_eq!(
        ["is_stream_reading", "is_snapshotting", "snapshot_rows_total", "sink_events_total"].map(value),
        ["1", "0", "3", "3"].map(Some)
    );
    assert_eq!(host.get("/status", false).unwrap().0, 401);
    let order = json!({"command": {"resnapshot": {"tables": [], "truncate": true}}});
    assert_eq!(host.request("POST", "/control", false, &order).unwrap().0, 401);
    job.cli(&["status", "p.toml"]).ok().says(&["exactly-once", "dbo.item", "print"]);
    job.attempt(&[]).fails(1, &["another lsnpipe is running"]);
    let mode = std::os::unix::fs::PermissionsExt::mode(&job.path("p.state").metadata().unwrap().permissions());
    assert_eq!((mode & 0o777, host.stop(Signal::INT).ok().events().len()), (0o700, 3));
}

#[test]
fn no_output_holds_a_password() {
    let (db, port) = (items(1), closed_port());
    let sinks = format!(
        "[[plugin]]\nuse = 'mask'\nconfig = {{ columns = ['name'], mode = 'hash', key = 'hush-key' }}\n\
         [[sink]]\nuse = 'sql'\nallow.sql = 'mysql://app:hush-my@127.0.0.1:{port}/shop'\n\
         [[sink]]\nname = 'pg'\nuse = 'sql'\nallow.sql = 'postgres://app:hush-pg@127.0.0.1:{port}/shop'"
    );
    let job = Job::new(&db, "item", &sinks);
    let host = job.spawn(&["run", "p.toml", "--log-level", "trace"]);
    let status =
        host.until("both to fail", |status| status["sinks"].as_array().unwrap().iter().all(|sink| sink["errors"] != 0));
    let mut all =
        vec![status.to_string(), host.get("/metrics", false).unwrap().1, host.get("/health", false).unwrap().1];
    let mut outcomes = vec![job.cli(&["status", "p.toml"]), host.stop(Signal::TERM)];
    outcomes.extend(["check", "setup", "verify"].map(|command| job.cli(&[command, "p.toml", "--log-level", "trace"])));
    for mistake in [
        "access-token = hush-bare",
        "access-token = 'hush",
        "[[sink]]\nuse = 'sql'\nallow.sql = 'myql://app:hush@host/db'",
    ] {
        job.rewrite(mistake);
        outcomes.push(job.attempt(&[]).fails(2, &["line"]));
    }
    all.extend(outcomes.into_iter().map(|outcome| outcome.stdout + &outcome.stderr));
    all.iter().for_each(|text| assert!(!text.contains("hush") && !text.contains(&db.password), "{text}"));
}

#[test]
fn library_yields_events_and_carries_on_from_its_state() {
    let (db, job) = (items(1), Job::offline());
    let read = || {
        let source = lsnpipe::Source::new(&db.host, &db.name)
            .port(db.port)
            .login(&db.user, &db.password)
            .option("trust-server-certificate", "true");
        let source =
            source.table("dbo.item").plugin("columns", &[], r#"{"keep": ["id"]}"#).deserializer("flat-json", "{}");
        let events = source.state_dir(job.path("state")).until_caught_up().start().unwrap();
        events.map(|event| String::from_utf8(event.unwrap().value).unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(read(), [r#"{"id":1,"__op":"read","__table":"dbo.item"}"#]);
    db.run("DELETE item");
    assert_eq!(read(), [r#"{"id":1,"__op":"delete","__table":"dbo.item"}"#]);
}

#[test]
fn settings_that_could_be_misread_are_refused() {
    let job = Job::new(&items(0), "item", "");
    for (mistake, words) in [
        ("access-token = '$MASK_KEY'", "write a variable as ${NAME}"),
        ("access-token = '${MASK_KEY:-x}'", "write a variable as ${NAME}"),
        ("read-timeout = 10", "such as \"500ms\""),
        ("[[sink]]\nuse = 'file'\nlimits.memory = 64", "such as \"256MiB\""),
        ("[[sink]]\nuse = 'file'\nallow.dir = '~/out'", "${HOME}"),
        ("debezium.column.mask.with.5.chars = 'dbo.item.name'", "use the mask plugin"),
        ("outbox.limit = '1GB'", "above the first heading"),
        ("[[plugin]]\nuse = 'mask'\nconfig.colums = []", "unknown field `colums`"),
        ("[[sink]]\nuse = 'file'", "it needs a folder"),
    ] {
        job.rewrite(mistake);
        job.attempt(&[]).fails(2, &[words]);
    }
    job.cli(&["reload", "p.toml", "--set", "plugin.mask.config.columns=[]"]).fails(2, &["plugin swap --config"]);
}

#[test]
fn plugin_flag_puts_each_plugin_where_its_role_belongs() {
    let db = items(1);
    let job = Job::new(&db, "item", "");
    let mask = r#"mask={"columns": ["name"]}"#;
    let run = || job.cli(&["run", "p.toml", "--until-caught-up", "--plugin", "flat-json", "--plugin", mask]);
    assert_eq!(run().ok().events()[0]["name"], "***");
    job.rewrite(&format!("[[sink]]\nuse = 'print'\n{FILE_SINK}"));
    run().fails(2, &["several sinks", "`deserializer`"]);
}
