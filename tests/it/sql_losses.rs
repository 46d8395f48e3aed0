//! Tables and columns that somebody drops from the sql sink's target.

use rustix::process::Signal;
use serde_json::Value;

use crate::support::*;

const WATCHFUL: &str = "inspect-interval = '100ms'\n";
const LOSSES: [&str; 2] = ["DROP TABLE item", "ALTER TABLE item DROP COLUMN name"];

#[test]
fn column_dropped_from_the_target_makes_the_copy_stale_whether_or_not_the_host_was_running() {
    let db = items(3);
    for (job, target) in each_target(&db, "item", "") {
        for is_running in [false, true] {
            job.catch_up();
            let host = is_running.then(|| job.streaming());
            host.iter().for_each(|host| _ = host.until("the start", |status| status["sinks"][0]["behind"] == 0));
            target.run("ALTER TABLE item DROP COLUMN name");
            db.run("UPDATE item SET qty = qty + 1 WHERE id = 1");
            if let Some(host) = host {
                host.logs("has vanished from the target");
                host.stop(Signal::TERM).ok();
            }
            job.catch_up();
            assert_eq!(job.copies(), [format!("{} dbo.item stale", target.name)]);
            job.cli(&["resync", "p.toml", "--stale"]).ok();
            job.catch_up();
            assert_eq!(job.copies(), [format!("{} dbo.item complete", target.name)]);
            assert_eq!(target.run("SELECT COUNT(name) FROM item"), ["3"]);
        }
    }
}

#[test]
fn loss_of_a_table_or_column_that_gets_no_writes_is_found_and_one_resync_mends_it() {
    let db = items(3);
    for (job, target) in each_target(&db, "item", "") {
        job.rewrite(&(target.sink() + WATCHFUL));
        let (host, copy) = (job.streaming(), |state: &str| format!("{} dbo.item {state}", target.name));
        for loss in LOSSES {
            host.copies_become(&[&copy("complete")]);
            target.run(loss);
            let status = host.copies_become(&[&copy("stale")]);
            job.paste(status["copies"][0]["remedy"].as_str().unwrap(), "resync").ok();
            host.copies_become(&[&copy("complete")]);
            assert_eq!(target.run("SELECT COUNT(name) FROM item"), ["3"], "{loss}");
        }
        assert_eq!(host.stop(Signal::TERM).ok().stderr.matches("is stale").count(), LOSSES.len());
    }
}

#[test]
fn resync_mends_a_loss_that_the_host_has_yet_to_find() {
    let db = items(3);
    for (job, target) in each_target(&db, "item", "") {
        let (host, complete) = (job.streaming(), format!("{} dbo.item complete", target.name));
        for loss in LOSSES {
            host.copies_become(&[&complete]);
            target.run(loss);
            // `plan` reads the state file, which hears of a sink's commit a moment later than `status` does.
            wait_for("the plan to say so", || job.cli(&["plan", "p.toml"]).ok().stdout.contains("vanished"));
            job.cli(&["resync", "p.toml"]).ok();
            host.copies_become(&[&complete]);
            assert_eq!(target.run("SELECT COUNT(name) FROM item"), ["3"], "{loss}");
        }
    }
}

#[test]
fn one_resync_mends_the_losses_of_several_tables_and_pauses_no_sink_again() {
    let create = |name| format!("CREATE TABLE {name} (id int PRIMARY KEY, v int); INSERT {name} VALUES (1, 7)\n");
    let db = Db::new(&["a", "b", "c"].map(create).concat(), &["a", "b", "c"]);
    for (job, target) in each_target(&db, "a,b,c", "") {
        let job = job.with("on-stale = 'pause'\non-failure = 'pause'", &(target.sink() + WATCHFUL));
        let host = job.streaming();
        let become_all = |state: &str| {
            let all = ["a", "b", "c"].map(|table| format!("{} dbo.{table} {state}", target.name));
            host.until(state, |status| copies(status) == all)
        };
        become_all("complete");
        target.run("ALTER TABLE b DROP COLUMN v; ALTER TABLE a DROP COLUMN v; DROP TABLE c");
        host.until("a stale copy", |status| copies(status).iter().any(|copy| copy.ends_with("stale")));
        job.cli(&["resync", "p.toml"]).ok();
        become_all("complete");
        assert_eq!(target.run("SELECT a.v, b.v, c.v FROM a, b, c"), ["7|7|7"]);
    }
}

#[test]
fn lost_column_of_a_mode_makes_the_copy_stale_and_the_remedy_mends_it() {
    for (mode, column, live) in [
        ("soft-delete", "_deleted", "NOT _deleted"),
        ("history", "_current", "_current"),
        ("changelog", "_op", "_op = 'read'"),
    ] {
        let db = items(3);
        let all = each_target(&db, "item", "");
        for (job, target) in &all {
            job.rewrite(&format!("{}{WATCHFUL}config.mode = '{mode}'", target.sink()));
            job.catch_up();
        }
        db.run("DELETE item WHERE id = 3");
        for (job, target) in all {
            let (host, copy) = (job.streaming(), |state: &str| format!("{} dbo.item {state}", target.name));
            host.until("the delete", |status| status["sinks"][0]["events"] == 1);
            target.run(&format!("ALTER TABLE item DROP COLUMN {column}"));
            host.copies_become(&[&copy("stale")]);
            host.stop(Signal::TERM).ok();
            if mode != "soft-delete" {
                job.attempt(&[]).fails(1, &[&format!("has no column {column}"), "drop the table and resync"]);
                target.run("DROP TABLE item");
            }
            job.cli(&["resync", "p.toml", "--stale"]).ok();
            job.catch_up();
            assert_eq!(job.copies(), [copy("complete")]);
            assert_eq!(target.run(&format!("SELECT id FROM item WHERE {live} ORDER BY id")), ["1", "2"], "{mode}");
        }
    }
}

#[test]
fn merged_table_misses_a_column_of_any_table_that_still_feeds_it() {
    let schema = "CREATE TABLE a (id int PRIMARY KEY, w int); CREATE TABLE b (id int PRIMARY KEY, z int)
                  INSERT a VALUES (1, 1); INSERT b VALUES (2, 2)";
    let db = Db::new(schema, &["a", "b"]);
    for (job, target) in each_target(&db, "a,b", "") {
        job.rewrite(&format!("[[plugin]]\nuse = 'route'\nconfig.to = 'm'\n{}{WATCHFUL}", target.sink()));
        let (host, copy) = (job.streaming(), |state: &str| format!("{} dbo.m {state}", target.name));
        for column in ["w", "z"] {
            host.copies_become(&[&copy("complete")]);
            target.run(&format!("ALTER TABLE m DROP COLUMN {column}"));
            host.copies_become(&[&copy("stale")]);
            job.cli(&["resync", "p.toml", "--stale"]).ok();
        }
        host.copies_become(&[&copy("complete")]);
        assert_eq!(target.run("SELECT id, w, z FROM m ORDER BY id"), ["1|1|NULL", "2|NULL|2"]);
    }
}

#[test]
fn table_that_a_revoked_grant_hides_has_not_vanished() {
    let db = Db::new(&format!("{ITEMS}; CREATE TABLE other (id int PRIMARY KEY)"), &["item", "other"]);
    for (job, target) in each_target(&db, "item,other", "").into_iter().filter(|(_, target)| target.name == "mysql") {
        job.catch_up();
        let name = format!("user_{}", fastrand::u32(..));
        target.run(&format!("CREATE USER {name}@'127.0.0.1' IDENTIFIED BY 'app-secret'"));
        for table in ["item", "other", "lsnpipe_receipts", "lsnpipe_tables"] {
            target.run(&format!("GRANT ALL ON {table} TO {name}@'127.0.0.1'"));
        }
        job.rewrite(&(target.sink().replace("//app:", &format!("//{name}:")) + WATCHFUL));
        let host = job.streaming();
        host.until("the start", |status| status["sinks"][0]["behind"] == 0);
        target.run(&format!("REVOKE ALL ON item FROM {name}@'127.0.0.1'; DROP TABLE other"));
        host.copies_become(&["mysql dbo.item complete", "mysql dbo.other stale"]);
    }
}

#[test]
fn databases_that_share_a_table_get_it_back_by_the_printed_remedies() {
    let tenants = Tenants::new(&["t1", "t2"], 2);
    let job = tenants.job("database-name = ['t1', 't2']\nidle-poll-interval = '200ms'", "", "");
    let target = Target::all(&job).pop().unwrap();
    job.rewrite(&format!("{KEYED_BY_DATABASE}{}{WATCHFUL}", target.sink()));
    let host = job.start();
    let copy = |status: &Value, name: &str| unit(status, name)["copies"][0].clone();
    let become_both =
        |state: &str| host.until(state, |status| ["t1", "t2"].iter().all(|name| copy(status, name)["state"] == state));
    let resync = |name: &str, state: &str| {
        job.cli(&["resync", "p.toml", "--database", name]).ok();
        copy(&host.until(state, |status| copy(status, name)["state"] == state), name)
    };
    let rows = || target.run("SELECT tenant, id FROM item ORDER BY tenant, id");
    become_both("complete");
    let before = rows();
    target.run("DROP TABLE item");
    become_both("stale");
    for name in ["t1", "t2"] {
        resync(name, "complete");
    }
    assert_eq!(rows(), before);
    if target.name == "postgres" {
        target.run("ALTER TABLE item DROP COLUMN tenant");
        become_both("stale");
        target.run(resync("t1", "stale")["reason"].as_str().unwrap().split('`').nth(1).unwrap());
        for name in ["t1", "t2"] {
            resync(name, "complete");
        }
        assert_eq!(rows(), before);
    }
}
