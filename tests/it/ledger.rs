//! Whatever can make a copy wrong marks it stale, and `plan` says so beforehand.

use rustix::process::Signal;

use crate::support::*;

const TABLES: &str = "CREATE TABLE item (id int PRIMARY KEY, name nvarchar(50), price decimal(10,4))
    INSERT item VALUES (1, 'one', 1.2345), (2, 'two', 2)
    CREATE TABLE other (id int PRIMARY KEY); INSERT other VALUES (1)";
const COMPLETE: [&str; 2] = ["lite dbo.item complete", "lite dbo.other complete"];
const ITEM_STALE: [&str; 2] = ["lite dbo.item stale", "lite dbo.other complete"];

fn filter(condition: &str) -> String {
    format!("[[plugin]]\nuse = 'where'\ntables = ['item']\nconfig.condition = '{condition}'\n")
}

fn shop(top: &str, rest: &str) -> (std::sync::Arc<Db>, Job) {
    let db = Db::new(TABLES, &["item", "other"]);
    let job = Job::new(&db, "item,other", "").with(top, rest);
    (db, job)
}

#[test]
fn changed_filter_is_planned_marks_only_its_copies_and_the_printed_resync_mends_them() {
    let (_db, job) = shop("", &(filter("id = 1") + LITE));
    job.cli(&["plan", "p.toml"]).ok().says(&["join", "dbo.item in lite: a snapshot, then changes", "CREATE TABLE"]);
    assert!(!job.path("p.state").exists() && !job.path("copy.db").exists());
    job.catch_up();
    job.cli(&["plan", "p.toml"]).ok().says(&["nothing would change"]);
    job.rewrite(
        &(filter("id = 2") + "[[plugin]]\nuse = 'columns'\ntables = ['item']\nconfig.rename.name = 'title'\n" + LITE),
    );
    let plan = job.cli(&["plan", "p.toml"]).ok().says(&[
        "the plugin where changed",
        "the plugin columns was added",
        "the column title was added",
        "ALTER TABLE",
        "stale",
    ]);
    assert!(!plan.stdout.contains("other") && job.copies() == COMPLETE, "{}", plan.stdout);
    let run = job.attempt(&[]).ok();
    assert_eq!(job.copies(), ITEM_STALE);
    job.paste(&run.stderr, "resync").ok();
    assert_eq!(job.copies()[0], "lite dbo.item loading");
    job.catch_up();
    assert_eq!(
        (job.copies(), Target::sqlite(&job).run("SELECT id, title FROM item")),
        (COMPLETE.map(String::from).into(), vec!["2|two".into()])
    );
}

#[test]
fn reordered_plugins_are_a_change_and_a_new_name_or_limit_is_not() {
    let mask = "[[plugin]]\nuse = 'mask'\ntables = ['item']\nconfig.columns = ['name']\n";
    let (_db, job) = shop("", &(filter("id > 0") + mask + LITE));
    job.catch_up();
    job.rewrite(&(filter("id > 0") + mask + "name = 'hide'\nlimits.time = '1m'\n" + LITE));
    job.catch_up();
    assert_eq!(job.copies(), COMPLETE);
    job.rewrite(&(mask.to_owned() + "name = 'hide'\n" + &filter("id > 0") + LITE));
    job.attempt(&[]).ok().says(&["its plugins were reordered"]);
}

#[test]
fn table_that_leaves_a_sink_and_comes_back_is_stale_until_it_is_resynced_or_accepted() {
    let (db, job) = shop("", LITE);
    job.catch_up();
    for accept in [true, false] {
        job.rewrite(&format!("{LITE}tables = ['other']"));
        db.run("DELETE TOP (1) FROM item");
        job.catch_up();
        assert_eq!(job.copies(), ITEM_STALE);
        job.cli(&["resync", "p.toml", "--stale", "--sink", "lite"]).ok().says(&["have left the pipeline"]);
        job.rewrite(LITE);
        job.cli(&["check", "p.toml"]).ok().says(&["dbo.item in lite would go stale"]);
        job.attempt(&[]).ok().says(&["has come back"]);
        job.cli(&["resync", "p.toml", "item", "--accept"][..3 + usize::from(accept)]).ok();
        job.catch_up();
        assert_eq!(job.copies(), COMPLETE);
        assert_eq!(Target::sqlite(&job).run("SELECT count(*) FROM item"), [if accept { "2" } else { "0" }]);
    }
}

#[test]
fn rewritten_column_is_mended_by_itself_under_resync_unless_plugins_drop_it_unread() {
    let narrow = "[[sink]]\nname = 'narrow'\nuse = 'print'\nplugins = [{ use = 'columns', tables = ['item'], config.keep = ['id', 'name'] }]\n";
    let (db, job) = shop("on-stale = 'resync'", &format!("{LITE}{narrow}"));
    job.catch_up();
    db.run("ALTER TABLE item ALTER COLUMN price decimal(10,2)");
    db.captured();
    assert_eq!(job.catch_up().len(), 0);
    assert_eq!(Target::sqlite(&job).run("SELECT price FROM item ORDER BY id"), ["1.23", "2.00"]);
    assert!(job.copies().iter().all(|copy| copy.ends_with("complete")));
}

#[test]
fn stale_copy_pauses_its_sink_under_pause_before_any_changed_row_reaches_it() {
    let (db, job) = shop("on-stale = 'pause'", &(filter("id < 9") + LITE));
    let host = job.streaming();
    job.cli(&["plugin", "swap", "p.toml", "where", "where", "--config", r#"{"condition": "id > 1"}"#])
        .ok()
        .says(&["stale", "dbo.item in lite"]);
    db.run("INSERT item (id) VALUES (9)");
    let paused = host.part("lite", "paused");
    host.until("the row in the outbox", |status| {
        status["sinks"][0]["behind"].as_i64() > Some(1) && status["sinks"][0]["freshness_seconds"].as_f64() > Some(0.0)
    });
    job.cli(&["resume", "p.toml"]).fails(1, &["stays paused"]);
    assert!(
        host.get("/metrics", false)
            .unwrap()
            .1
            .contains(r#"reason="the plugin where changed",sink="lite",state="stale",table="dbo.item""#)
    );
    assert_eq!(Target::sqlite(&job).run("SELECT id FROM item ORDER BY id"), ["1", "2"]);
    job.paste(paused["remedy"].as_str().unwrap(), "resync").ok();
    host.copies_become(&COMPLETE);
    assert_eq!(Target::sqlite(&job).run("SELECT id FROM item ORDER BY id"), ["2", "9"]);
}

#[test]
fn vanished_table_is_noticed_whether_or_not_the_host_was_running() {
    let (db, job) = shop("", LITE);
    let (host, copy) = (job.streaming(), Target::sqlite(&job));
    copy.run("DROP TABLE item");
    db.run("INSERT item (id) VALUES (3)");
    host.copies_become(&ITEM_STALE);
    job.cli(&["resync", "p.toml", "--stale"]).ok();
    host.copies_become(&COMPLETE);
    host.stop(Signal::TERM).ok();
    copy.run("DROP TABLE item");
    job.cli(&["plan", "p.toml"]).ok().says(&["vanished"]);
    job.attempt(&["on-stale=resync"]).ok().says(&["vanished"]);
    assert_eq!(
        (copy.run("SELECT count(*) FROM item"), job.copies()),
        (vec!["3".into()], COMPLETE.map(String::from).into())
    );
}

#[test]
fn lost_target_is_refused_until_the_printed_resync_fills_it_again() {
    let (_db, job) = shop("", LITE);
    job.catch_up();
    std::fs::remove_file(job.path("copy.db")).unwrap();
    job.cli(&["check", "p.toml"]).fails(1, &["has no receipt"]);
    job.paste(&job.attempt(&[]).fails(1, &["has no receipt"]).stderr, "resync").ok();
    job.catch_up();
    assert_eq!(
        (Target::sqlite(&job).run("SELECT count(*) FROM item"), job.copies()),
        (vec!["2".into()], COMPLETE.map(String::from).into())
    );
}

#[test]
fn sqlite_file_that_is_deleted_under_a_running_host_is_noticed_and_filled_again() {
    let (db, job) = shop(PAUSING, LITE);
    let host = job.streaming();
    ["", "-wal", "-shm"].iter().for_each(|end| std::fs::remove_file(job.path(&format!("copy.db{end}"))).unwrap());
    db.run("INSERT item (id) VALUES (3)");
    let status = host.copies_become(&["lite dbo.item stale", "lite dbo.other stale"]);
    job.paste(status["copies"][0]["remedy"].as_str().unwrap(), "resync").ok();
    host.copies_become(&COMPLETE);
    assert_eq!(Target::sqlite(&job).run("SELECT count(*) FROM item"), ["3"]);
}

#[test]
fn resync_fills_a_lost_target_that_the_host_has_yet_to_miss() {
    let db = items(3);
    for (job, target) in each_target(&db, "item", "") {
        let (host, complete) = (job.streaming(), format!("{} dbo.item complete", target.name));
        host.copies_become(&[&complete]);
        target.run("DELETE FROM lsnpipe_receipts; DROP TABLE item");
        job.cli(&["resync", "p.toml"]).ok();
        host.logs("It goes on, since a resync will fill it again");
        host.copies_become(&[&complete]);
        assert_eq!(target.run("SELECT count(*) FROM item"), ["3"]);
    }
}

#[test]
fn merge_is_warned_of_until_the_key_names_the_table_which_keeps_a_row_that_is_moved() {
    let schema = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT a VALUES (1)";
    let (db, merge) = (Db::new(schema, &["a", "b"]), "[[plugin]]\nuse = 'route'\nconfig.to = 'both'\n");
    let job = Job::new(&db, "a,b", &format!("{merge}{LITE}"));
    let warns = || job.cli(&["check", "p.toml"]).ok().stderr.contains("dbo.both in lite merges 2 tables");
    assert!(warns());
    job.rewrite(&format!("{merge}{LITE}\nunique-keys = true"));
    assert!(!warns());
    job.rewrite(&format!("{}{merge}{LITE}", KEYED_BY_DATABASE.replace("database_name", "table_name")));
    assert!(!warns());
    job.catch_up();
    db.run("BEGIN TRAN INSERT b SELECT id FROM a DELETE a COMMIT");
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT tenant, id FROM \"both\""), ["b|1"]);
}

#[test]
fn merged_copy_is_stale_as_soon_as_a_reload_drops_a_table_and_while_that_comes_back_paused() {
    let schema = "CREATE TABLE a (id int PRIMARY KEY); CREATE TABLE b (id int PRIMARY KEY); INSERT b VALUES (2)";
    let db = Db::new(schema, &["a", "b"]);
    let rest = format!("[[plugin]]\nuse = 'route'\nconfig.to = 'both'\n{LITE}");
    let job = Job::new(&db, "a,b", "").with(PAUSING, &rest);
    let host = job.streaming();
    for (tables, rows) in [("a", &[][..]), ("a,b", &["2"])] {
        job.write("p.toml", job.source.replace("'a,b'", &format!("'{tables}'")) + &rest);
        job.cli(&["reload", "p.toml"]).ok().says(&["stale"]);
        assert_eq!(job.copies(), ["lite dbo.both stale"]);
        job.cli(&["resync", "p.toml", "--stale"]).ok();
        host.copies_become(&["lite dbo.both complete"]);
        assert_eq!(Target::sqlite(&job).run("SELECT id FROM both"), rows);
    }
}

#[test]
fn table_that_joins_a_sink_while_paused_is_mended_there_by_the_same_resync() {
    for key in ["PRIMARY KEY", ""] {
        let db = Db::new(&format!("CREATE TABLE a (id int {key}); CREATE TABLE b (id int {key})"), &["a", "b"]);
        let sinks = |tables: &str| {
            format!("{LITE}tables = {tables}\n[[sink]]\nname = 'all'\nuse = 'sql'\nallow.sql = 'sqlite://all.db'\n")
        };
        let job = Job::new(&db, "a,b", "").with(PAUSING, &sinks("['a']"));
        let host = job.streaming();
        db.run("EXEC sys.sp_cdc_disable_table 'dbo', 'b', 'all'; INSERT b VALUES (2)");
        db.enable("b", "");
        host.copies_become(&["all dbo.a complete", "all dbo.b stale", "lite dbo.a complete"]);
        job.rewrite(&sinks("['a', 'b']"));
        job.cli(&["reload", "p.toml"]).ok();
        job.cli(&["resync", "p.toml", "--stale"]).ok();
        host.copies_become(&["all dbo.a complete", "all dbo.b complete", "lite dbo.a complete", "lite dbo.b complete"]);
        assert_eq!(Target::sqlite(&job).run("SELECT id FROM b"), ["2"]);
    }
}

#[test]
fn remedies_end_what_no_resync_or_replay_can() {
    let db = Db::new("CREATE TABLE heap (n int); INSERT heap VALUES (1), (0)", &["heap"]);
    let inverse = "[[plugin]]\nuse = 'where'\nconfig.condition = '1 / n > 0'\non-error = 'dead-letter'\n";
    let keyless = Job::new(&db, "heap", &format!("{inverse}{LITE}"));
    keyless.catch_up();
    db.run("DELETE heap WHERE n = 0");
    let (_db, partial) = shop("", &format!("snapshot-where = {{ 'dbo.item' = 'id = 1' }}\n{LITE}"));
    partial.catch_up();
    partial.cli(&["resync", "p.toml"]).ok();
    for (job, command) in [(keyless, "resync"), (partial, "verify")] {
        job.catch_up();
        job.paste(job.status()["copies"][0]["remedy"].as_str().unwrap(), command).ok();
        job.catch_up();
        assert!(job.copies().iter().all(|copy| copy.ends_with("complete")), "{:?}", job.copies());
    }
}

#[test]
fn dead_letter_leaves_its_copy_stale_until_it_is_replayed_and_for_good_once_dropped() {
    let (db, job) = shop("", &(filter("1 / price > 0") + "on-error = 'dead-letter'\n" + LITE));
    job.catch_up();
    for (command, after) in [(&["replay", "p.toml"][..], COMPLETE), (&["drop", "p.toml", "--all"], ITEM_STALE)] {
        db.run("UPDATE item SET price = 0 WHERE id = 1; DELETE item WHERE id = 1; INSERT item VALUES (1, 'one', 5)");
        job.catch_up();
        assert_eq!(job.copies(), ITEM_STALE);
        job.cli(&[&["dead-letters"], command].concat()).ok();
        job.catch_up();
        assert_eq!(job.copies(), after);
    }
}

#[test]
fn skipped_operations_make_a_feed_and_a_start_with_no_snapshot_is_not_complete() {
    let (_db, job) = shop("", &format!("debezium.skipped.operations = 'd'\n{LITE}"));
    job.catch_up();
    assert_eq!(job.copies(), ["lite dbo.item feed", "lite dbo.other feed"]);
    job.rewrite(LITE);
    job.catch_up();
    assert_eq!(job.copies(), ["lite dbo.item stale", "lite dbo.other stale"]);

    let (_db, job) = shop("on-stale = 'resync'", "scan.startup.mode = 'latest-offset'");
    assert_eq!(
        (job.catch_up().len(), job.copies()),
        (0, vec!["print dbo.item stale".into(), "print dbo.other stale".into()])
    );
}

#[test]
fn check_finds_what_run_refuses_and_the_refusal_blocks_no_corrected_file() {
    let twins = "CREATE TABLE client (id int PRIMARY KEY)\nGO\nCREATE SCHEMA sales\nGO\nCREATE TABLE sales.client (id int PRIMARY KEY); INSERT sales.client VALUES (2)";
    let db = Db::new(twins, &["client"]);
    db.run("EXEC sys.sp_cdc_enable_table 'sales', 'client', @role_name = NULL");
    let job = Job::new(&db, "dbo.client,sales.client", LITE);
    for command in [&["check", "p.toml"][..], &["plan", "p.toml"], &["run", "p.toml"]] {
        job.cli(command).fails(1, &["would both be written to"]);
    }
    job.rewrite(&format!(
        "[[plugin]]\nuse = 'route'\ntables = ['sales.client']\nconfig.to = 'buyer'\n{}",
        LITE.replace("'lite'", "'renamed'")
    ));
    job.catch_up();
    assert_eq!(job.copies(), ["renamed dbo.client complete", "renamed sales.buyer complete"]);
}

#[test]
fn one_sinks_plugins_reach_that_sink_alone_and_their_output_is_replayed_as_it_was() {
    let db = items(1);
    let sinks = |mask: &str| {
        format!(
            "{LITE}{FILE_SINK}plugins = [{{ use = 'counter' }}, {{ use = 'mask', config = {{ columns = ['name']{mask} }} }}]"
        )
    };
    let job = Job::new(&db, "item", &sinks(""));
    let host = job.streaming();
    std::fs::create_dir(job.path("out/.p.file.receipt.new")).unwrap();
    db.run("INSERT item VALUES (2, 'two', 2)");
    host.part("file", "retrying");
    host.stop(Signal::KILL);
    std::fs::remove_dir(job.path("out/.p.file.receipt.new")).unwrap();
    job.rewrite(&sinks(", mode = 'keep-last', keep = 1"));
    db.run("INSERT item VALUES (3, 'three', 3)");
    job.attempt(&[]).ok().says(&["the plugin file.mask changed"]);
    let filed: Vec<_> = job
        .filed()
        .iter()
        .map(|event| format!("{} {}", event["after"]["event_number"], event["after"]["name"]))
        .collect();
    assert_eq!(filed, [r#"1 "***""#, r#"2 "***""#, r#"3 "****e""#]);
    assert_eq!(Target::sqlite(&job).run("SELECT * FROM item ORDER BY id"), ["1|n1|1", "2|two|2", "3|three|3"]);
    assert_eq!(job.copies(), ["file dbo.item stale", "lite dbo.item complete"]);
}

#[test]
fn verify_settles_a_copy_either_way() {
    let (_db, job) = shop("", LITE);
    job.catch_up();
    Target::sqlite(&job).run("UPDATE item SET name = 'wrong' WHERE id = 1");
    job.cli(&["verify", "p.toml"]).fails(1, &["1 changed"]);
    assert_eq!(job.copies(), ITEM_STALE);
    job.cli(&["verify", "p.toml", "--repair"]).ok();
    assert_eq!(job.copies(), COMPLETE);
}
