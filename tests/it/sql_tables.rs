//! The sql sink at the target's limits, in tables that a user made, and in tables that it shares.

use crate::support::*;

fn on(name: &str, jobs: Vec<(Job, Target)>) -> Vec<(Job, Target)> {
    jobs.into_iter().filter(|(_, target)| target.name == name).collect()
}

fn columns(count: usize, declared: &str) -> String {
    (0..count).map(|at| format!(", c{at} {declared}")).collect()
}

#[test]
fn wide_tables_and_long_keys_get_a_working_copy() {
    let schema = format!(
        "CREATE TABLE form (id int PRIMARY KEY{}); CREATE TABLE ids (id int PRIMARY KEY{})
         CREATE TABLE essay (id int PRIMARY KEY{}); CREATE TABLE many (id int PRIMARY KEY{})
         CREATE TABLE claim (who nvarchar(450), what nvarchar(450), n int, PRIMARY KEY (who, what))
         INSERT form VALUES (1{}); INSERT ids (id) VALUES (1); INSERT essay (id) VALUES (1); INSERT many (id, c299) VALUES (1, 'z')
         INSERT claim VALUES (REPLICATE(N'u', 440) + N'1', N'r', 0), (REPLICATE(N'u', 440) + N'2', N'r', 0)",
        columns(45, "nvarchar(50)"),
        columns(70, "uniqueidentifier"),
        columns(70, "varchar(255)"),
        columns(300, "varchar(20)"),
        ", REPLICATE(N'東', 50)".repeat(45),
    );
    let tables = ["form", "ids", "essay", "many", "claim"];
    let db = Db::new(&schema, &tables);
    let jobs = each_target(&db, &tables.join(","), "");
    all_hold(&jobs, "SELECT COUNT(*) FROM claim", &["2"]);
    db.run("UPDATE claim SET n = 1 WHERE who LIKE '%1'; DELETE claim WHERE who LIKE '%2'");
    all_hold(&jobs, "SELECT n FROM claim", &["1"]);
    jobs.iter().for_each(|(job, _)| _ = job.cli(&["verify", "p.toml"]).ok());
}

#[test]
fn table_past_the_limit_on_columns_is_refused_with_those_to_drop() {
    let db = Db::new(&format!("CREATE TABLE huge (id int PRIMARY KEY{})", columns(1018, "bit")), &["huge"]);
    for (job, _) in on("mysql", each_target(&db, "huge", "")) {
        job.cli(&["check", "p.toml"]).fails(1, &["limit of 1017 columns", "Drop 2", "c1017, c1016"]);
    }
}

#[test]
fn with_create_tables_off_nothing_is_altered_and_the_advice_works() {
    for (job, target) in each_target(&items(1), "item", "CREATE TABLE item (id int PRIMARY KEY, name varchar(9))") {
        let refusal = job.attempt(&["sink.0.config.create-tables=false"]).fails(1, &["has no column qty"]).stderr;
        target.run("INSERT INTO item VALUES (5, 'two');DELETE FROM item");
        target.run(refusal.split_once("or run: ").unwrap().1.lines().next().unwrap());
        job.attempt(&["sink.0.config.create-tables=false"]).ok();
        assert_eq!(target.run("SELECT * FROM item"), ["1|n1|1"]);
    }
}

#[test]
fn columns_that_would_round_or_reword_a_value_reject_it() {
    let rows =
        "(1, 1.25, 'red', 1), (2, 1234567.89, 'red', 1), (3, 1.2345, 'red', 1), (4, 1, 'RED', 1), (5, 1, 'red', NULL)";
    let db = Db::new(
        &format!("CREATE TABLE t (id int PRIMARY KEY, v money, w varchar(9), n int); INSERT t VALUES {rows}"),
        &["t"],
    );
    for (job, target) in each_target(&db, "t", "") {
        let (create, kept) = match target.name {
            "mysql" => (
                "CREATE TABLE t (id int PRIMARY KEY, v float(10,2), w enum('red'), n int AUTO_INCREMENT, KEY (n))",
                "1",
            ),
            "postgres" => (
                "CREATE DOMAIN cents AS numeric(9,2);CREATE DOMAIN price AS cents;CREATE TYPE colour AS ENUM ('red');\
                 CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, v price, w colour, n int NOT NULL)",
                "1 2",
            ),
            _ => continue,
        };
        target.run(create);
        job.attempt(&["sink.0.on-error=dead-letter"]).ok();
        assert_eq!(target.run("SELECT id FROM t ORDER BY id").join(" "), kept);
    }
}

#[test]
fn key_that_cannot_be_stored_is_a_dead_letter_whose_replay_leaves_the_copy_right() {
    let rows = "(N'Köln', 1), (N'Köln', 2), (N'?', 1), (N'東', 1), (N'a long name', 1)";
    let db = Db::new(
        &format!("CREATE TABLE stop (town nvarchar(20), n int, PRIMARY KEY (town, n)); INSERT stop VALUES {rows}"),
        &["stop"],
    );
    let existing = "CREATE TABLE stop (town varchar(6), n int, PRIMARY KEY (town, n))";
    let mut jobs = each_target(&db, "stop", "");
    for (job, target) in &jobs[1..] {
        let narrow =
            if target.name == "mysql" { " CHARSET latin1" } else { ";ALTER TABLE stop ADD CHECK (town <> '東')" };
        target.run(&format!("{existing}{narrow}"));
        job.rewrite(&format!("{}on-error = 'dead-letter'", target.sink()));
    }
    jobs.remove(0);
    all_hold(&jobs, "SELECT COUNT(*) FROM stop", &["3"]);
    db.run("DELETE stop WHERE town <> N'?'");
    all_hold(&jobs, "SELECT * FROM stop", &["?|1"]);
    jobs.iter().for_each(|(job, _)| _ = job.cli(&["dead-letters", "replay", "p.toml"]).ok().says(&["2 dead letters"]));
    all_hold(&jobs, "SELECT * FROM stop", &["?|1"]);
    jobs.iter()
        .for_each(|(job, _)| assert!(!job.cli(&["dead-letters", "list", "p.toml"]).ok().stdout.contains("town")));
}

#[test]
fn unique_values_can_shift_and_swap_while_extra_columns_stay() {
    let schema = format!(
        "CREATE TABLE seat (id int PRIMARY KEY, place int); INSERT seat SELECT value, value FROM {}",
        numbers(20)
    );
    let db = Db::new(&schema, &["seat"]);
    let jobs = each_target(&db, "seat", "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE, own int)");
    all_hold(&jobs, "UPDATE seat SET own = id;SELECT COUNT(*) FROM seat", &["20"]);
    db.run("UPDATE seat SET place = place + 1; UPDATE seat SET place = 23 - place");
    let right = "SELECT COUNT(*) FROM seat WHERE own = id AND place = 22 - id";
    all_hold(&jobs, right, &["20"]);

    db.run("UPDATE seat SET place = 2 WHERE id = 1");
    for (job, target) in &jobs {
        job.attempt(&[]).fails(1, &["the row with id = 1"]);
        job.attempt(&["sink.0.on-error=dead-letter"]).ok();
        assert_eq!(target.run(right), ["20"]);
    }
}

#[test]
fn row_that_keeps_its_unique_value_is_not_blamed_for_one_that_wants_it() {
    let db =
        Db::new("CREATE TABLE seat (id int PRIMARY KEY, place int, n int); INSERT seat VALUES (1, 1, 0)", &["seat"]);
    let jobs = each_target(&db, "seat", "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE, n int)");
    all_hold(&jobs, "SELECT n FROM seat", &["0"]);
    db.run("BEGIN TRAN INSERT seat VALUES (2, 1, 0) UPDATE seat SET n = 1 WHERE id = 1 COMMIT");
    for (job, target) in &jobs {
        job.attempt(&["sink.0.on-error=dead-letter"]).ok();
        assert_eq!(target.run("SELECT id, n FROM seat"), ["1|1"]);
        let letters = job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["the row with id = 2"]);
        assert_eq!(letters.stdout.matches("the row with").count(), 1);
    }
}

#[test]
fn text_that_the_targets_column_pads_is_verified_without_the_padding() {
    let db = items(2);
    for (job, target) in each_target(&db, "item", "CREATE TABLE item (id int PRIMARY KEY, name char(30), qty int)") {
        job.catch_up();
        job.cli(&["verify", "p.toml"]).ok().says(&["2 rows, identical"]);
        target.run("UPDATE item SET name = 'other' WHERE id = 1");
        job.cli(&["verify", "p.toml"]).fails(1, &["1 changed"]);
    }
}

#[test]
fn resync_never_deletes_a_row_in_the_way_that_has_values_of_the_users() {
    let schema = format!(
        "CREATE TABLE seat (id int PRIMARY KEY, place int); INSERT seat SELECT value, value FROM {}",
        numbers(30)
    );
    let db = Db::new(&schema, &["seat"]);
    for (job, target) in &each_target(&db, "seat", "CREATE TABLE seat (id int PRIMARY KEY, place int UNIQUE, own int)")
    {
        job.catch_up();
        target.run("UPDATE seat SET place = 0 WHERE id = 1;INSERT INTO seat VALUES (99, 1, 7)");
        job.cli(&["resync", "p.toml"]).ok();
        job.attempt(&[]).fails(1, &["the row with id = 1"]);
        assert_eq!(target.run("SELECT own FROM seat WHERE id = 99"), ["7"]);
        target.run("DELETE FROM seat WHERE id = 99");
        job.catch_up();
        target.run("UPDATE seat SET place = 0 WHERE id = 1;INSERT INTO seat VALUES (99, 1, NULL)");
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        assert_eq!(target.run("SELECT COUNT(*), SUM(place - id) FROM seat"), ["30|0"]);
    }
}

#[test]
fn duplicate_is_a_dead_letter_where_the_table_would_settle_or_defer_the_conflict() {
    let clauses = [
        ("sqlite", "ON CONFLICT REPLACE"),
        ("sqlite", "ON CONFLICT IGNORE"),
        ("postgres", "DEFERRABLE INITIALLY DEFERRED"),
    ];
    for (name, clause) in clauses {
        let db = Db::new("CREATE TABLE t (id int PRIMARY KEY, u int); INSERT t VALUES (1, 1), (2, 2)", &["t"]);
        for (job, target) in on(name, each_target(&db, "t", "")) {
            target.run(&format!("CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE {clause}, own int)"));
            job.catch_up();
            target.run("UPDATE t SET own = id");
            db.run("UPDATE t SET u = 3 - u; INSERT t VALUES (3, 1); INSERT t VALUES (4, 4)");
            job.attempt(&[]).fails(1, &["the row with id = 3"]);
            job.attempt(&["sink.0.on-error=dead-letter"]).ok();
            assert_eq!(target.run("SELECT id, u, own FROM t ORDER BY id"), ["1|2|1", "2|1|2", "4|4|NULL"], "{clause}");
        }
    }
}

#[test]
fn keyless_copy_that_a_resync_could_not_replace_stops_no_other_table() {
    let db = Db::new(&format!("{ITEMS}; CREATE TABLE heap (n int); INSERT heap VALUES (1), (2)"), &["item", "heap"]);
    let (job, target) = each_target(&db, "item,heap", "").remove(0);
    job.catch_up();
    target.run("DELETE FROM heap WHERE n = 1");
    job.rewrite(&format!("snapshot-where = {{ 'dbo.heap' = 'n > 0' }}\n{}", target.sink()));
    job.cli(&["resync", "p.toml", "dbo.heap"]).ok();
    job.catch_up();
    db.run("DELETE heap WHERE n = 1; INSERT item (id) VALUES (1)");
    job.catch_up();
    assert_eq!(target.run("SELECT id FROM item"), ["1"]);
    assert_eq!(job.copies(), ["sqlite dbo.heap stale", "sqlite dbo.item complete"]);

    // Once it is whole again, a missing row is an error again.
    job.rewrite(&target.sink());
    job.cli(&["resync", "p.toml", "--stale"]).ok();
    job.catch_up();
    target.run("DELETE FROM heap");
    db.run("DELETE heap");
    job.attempt(&[]).fails(1, &["no row of the target equals its old image"]);
}

#[test]
fn columns_named_as_sqlites_row_number_lose_no_row() {
    let schema = "CREATE TABLE two (_rowid_ int, rowid int, n int); INSERT two VALUES (0, 0, 1), (0, 0, 2)
        CREATE TABLE three (_rowid_ int, rowid int, oid int, n int); INSERT three VALUES (0, 0, 0, 1), (0, 0, 0, 2)";
    let db = Db::new(schema, &["two", "three"]);
    let (job, target) = each_target(&db, "two,three", "").remove(0);
    job.catch_up();
    db.run("DELETE two WHERE n = 1");
    job.catch_up();
    db.run("DELETE three WHERE n = 1");
    job.attempt(&[]).fails(1, &["hide SQLite's own row number"]);
    assert_eq!(target.run("SELECT n FROM two UNION ALL SELECT n * 10 FROM three ORDER BY 1"), ["2", "10", "20"]);
}

#[test]
fn type_that_the_sink_cannot_check_is_named() {
    let db = items(0);
    for (job, target) in on("postgres", each_target(&db, "item", "")) {
        target.run("CREATE TABLE item (id int PRIMARY KEY, name jsonb, qty int)");
        job.attempt(&[]).ok().says(&["is jsonb, so the database may round or reword"]);
    }
}

#[test]
fn index_column_and_foreign_key_added_while_it_runs_lose_nothing() {
    let schema = "CREATE TABLE team (id int PRIMARY KEY, code int); CREATE TABLE player (id int PRIMARY KEY, team int)
        INSERT team VALUES (1, 1), (2, 2); INSERT player VALUES (1, 1), (2, 2)";
    let db = Db::new(schema, &["team", "player"]);
    let existing =
        "CREATE TABLE team (id int PRIMARY KEY, code int);CREATE TABLE player (id int PRIMARY KEY, team int)";
    let jobs = each_target(&db, "team,player", existing);
    let _hosts: Vec<_> = jobs.iter().map(|(job, _)| job.streaming()).collect();
    for (_, target) in &jobs {
        target.run("CREATE UNIQUE INDEX by_code ON team (code);ALTER TABLE team ADD own int;UPDATE team SET own = 7");
        if target.name != "sqlite" {
            target.run("ALTER TABLE player ADD FOREIGN KEY (team) REFERENCES team (id) ON DELETE CASCADE");
        }
    }
    db.run(
        "BEGIN TRAN INSERT team VALUES (3, 2) UPDATE team SET code = 5 WHERE id = 2 DELETE team WHERE id = 1 COMMIT",
    );
    for (_, target) in &jobs {
        wait_for("the change", || target.run("SELECT 1 FROM team WHERE id = 1").is_empty());
        assert_eq!(target.run("SELECT * FROM team ORDER BY id"), ["2|5|7", "3|2|NULL"]);
        assert_eq!(target.run("SELECT COUNT(*) FROM player"), ["2"]);
    }
}

#[test]
fn rows_are_found_by_index_with_a_key_of_two_columns_or_none() {
    let rows = format!("SELECT value, 'n' FROM {}", numbers(3000));
    let schema = format!(
        "CREATE TABLE line (n int, s varchar(9), PRIMARY KEY (n, s)); CREATE TABLE heap (n int, s varchar(max))
         INSERT line {rows}; INSERT heap {rows}"
    );
    let db = Db::new(&schema, &["line", "heap"]);
    // A scan would wait for ever at the rows that another session has locked.
    for (number, (job, target)) in on("mysql", each_target(&db, "line,heap", "")).iter().enumerate() {
        job.catch_up();
        let _locks =
            target.hold("BEGIN;SELECT n FROM line WHERE n = 1 FOR UPDATE;SELECT n FROM heap WHERE n = 1 FOR UPDATE");
        db.run(&format!("DELETE line WHERE n = 2000 + {number}; DELETE heap WHERE n = 2000 + {number}"));
        job.catch_up();
        assert_eq!(target.run("SELECT COUNT(*) FROM line UNION ALL SELECT COUNT(*) FROM heap"), ["2999", "2999"]);
    }
}

#[test]
fn connection_that_goes_silent_is_replaced_and_its_locks_ended() {
    let db = items(1);
    for (round, (job, target)) in (2..).zip(each_target(&db, "item", "").iter().skip(1)) {
        job.rewrite(&format!(
            "{}limits.time = '5s'",
            target.sink().replace(&target.url, &format!("{}?sslmode=disable", target.url))
        ));
        let _host = job.streaming();
        target.go_silent_at("COMMIT");
        db.run(&format!("UPDATE item SET qty = {round}"));
        wait_for("the change", || target.run("SELECT qty FROM item") == [round.to_string()]);
        assert!(target.has_gone_silent());
    }
}

const TENANT: &str = "[[plugin]]\nuse = 'metadata'\nconfig.named = { tenant = 'database_name' }\n\
                      [[plugin]]\nuse = 'columns'\nconfig.key = ['tenant', 'id']\n";

/// Two pipelines for each target, from databases named north and south, started at the same moment.
fn tenants(plugins: &str) -> (Vec<std::sync::Arc<Db>>, Vec<(Job, Target)>) {
    let schema = |first: u32| format!("{ITEMS}; INSERT item (id) VALUES ({first}), ({first} + 1)");
    let dbs = Vec::from(
        [("north", 1), ("south", 3)]
            .map(|(name, first)| Db::start(Some(Db::settings()), name).prepared(&schema(first), &["item"])),
    );
    let jobs = each_target(&dbs[1], "item", "");
    for (south, target) in &jobs {
        let rest = format!("{plugins}{}", target.sink());
        south.rewrite(&rest);
        south.write("north.toml", Job::new(&dbs[0], "item", "").source + &rest);
        let hosts = ["north.toml", "p.toml"].map(|file| south.spawn(&["run", file, "--until-caught-up"]));
        hosts.into_iter().for_each(|host| _ = host.end().ok());
    }
    (dbs, jobs)
}

#[test]
fn truncate_and_resync_of_a_shared_table_touch_only_own_rows() {
    let (_dbs, jobs) = tenants(TENANT);
    let (stray, rows) =
        ("INSERT INTO item (tenant, id) VALUES ('south', 9)", "SELECT tenant, id FROM item ORDER BY id");
    for (job, target) in &jobs {
        // As the first release left it.
        target.run("DROP TABLE lsnpipe_tables");
        for command in [&["resnapshot", "p.toml", "item", "--truncate"][..], &["resync", "p.toml", "item"]] {
            target.run(stray);
            job.cli(command).ok();
            job.catch_up();
            assert_eq!(target.run(rows), ["north|1", "north|2", "south|3", "south|4"]);
        }
    }
}

#[test]
fn shared_table_that_one_pipeline_creates_again_is_stale_for_the_other_whether_or_not_it_runs() {
    let (dbs, jobs) = tenants(TENANT);
    for (turn, (south, target)) in (0..).zip(&jobs) {
        for is_running in [false, true] {
            let host = is_running.then(|| south.streaming());
            target.run("DROP TABLE item");
            south.cli(&["run", "north.toml", "--until-caught-up", "--set", "on-stale=resync"]).ok();
            let [stale, complete] = ["stale", "complete"].map(|state| format!("{} dbo.item {state}", target.name));
            if let Some(host) = host {
                dbs[1].run(&format!("UPDATE item SET qty = {turn} WHERE id = 3"));
                host.copies_become(&[&stale]);
                host.stop(rustix::process::Signal::TERM).ok();
            }
            south.catch_up();
            assert_eq!(south.copies(), [stale]);
            south.cli(&["resync", "p.toml", "--stale"]).ok();
            (0..2).for_each(|_| _ = south.catch_up());
            assert_eq!(south.copies(), [complete]);
            assert_eq!(target.run("SELECT id FROM item ORDER BY id"), ["1", "2", "3", "4"]);
        }
    }
}

#[test]
fn renamed_sink_never_doubles_a_table_with_no_key() {
    let db = Db::new("CREATE TABLE heap (n int); INSERT heap VALUES (1), (1)", &["heap"]);
    for (job, target) in &each_target(&db, "heap", "") {
        job.catch_up();
        job.rewrite(&(target.sink().replacen("name = '", "name = 'new-", 1) + "start = 'snapshot'"));
        job.attempt(&[]).fails(1, &["would double its rows", "Empty it"]);
        target.run("DELETE FROM heap");
        job.catch_up();
        assert_eq!(target.run("SELECT n FROM heap"), ["1", "1"]);
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        assert_eq!(job.copies(), [format!("new-{} dbo.heap complete", target.name)]);
    }
}

#[test]
fn truncate_is_refused_where_a_plugin_has_rewritten_the_owner() {
    let (_dbs, jobs) = tenants(&format!(
        "{TENANT}[[plugin]]\nuse = 'mask'\nconfig = {{ columns = ['tenant'], mode = 'hash', key = 'k' }}\n"
    ));
    for (job, target) in &jobs {
        job.cli(&["resnapshot", "p.toml", "item", "--truncate"]).ok();
        job.attempt(&[])
            .fails(1, &["a truncate was refused", &format!("north.{}", target.name), "skip-shared-truncates"]);
        job.attempt(&["sink.0.config.skip-shared-truncates=true"]).ok();
        assert_eq!(target.run("SELECT id FROM item ORDER BY id"), ["1", "2", "3", "4"]);
    }
}

#[test]
fn resync_keeps_a_key_that_the_user_gave_a_copy_with_none() {
    let db = Db::new("CREATE TABLE heap (n int); INSERT heap VALUES (1), (1)", &["heap"]);
    for (job, target) in each_target(&db, "heap", "").iter().skip(1) {
        job.catch_up();
        let numbered = if target.name == "mysql" { "int AUTO_INCREMENT" } else { "serial" };
        target.run(&format!("ALTER TABLE heap ADD own {numbered} PRIMARY KEY;UPDATE heap SET n = 5"));
        job.cli(&["resync", "p.toml", "heap"]).ok();
        job.catch_up();
        assert_eq!(target.run("SELECT n, own FROM heap ORDER BY own"), ["1|3", "1|4"]);
    }
}
