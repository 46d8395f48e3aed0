//! The sql sink's bulk paths store what its plain statements would.

use crate::support::*;
use crate::types::{extremes_table, insert_extremes};

fn identical(job: &Job, rows: usize) {
    job.cli(&["verify", "p.toml"]).ok().says(&[&format!("{rows} rows, identical")]);
}

#[test]
fn every_type_arrives_whole_in_bulk_and_a_resync_mends_a_wrong_cell_among_them() {
    let many = |first: usize| (first..first + 110).map(|pair| insert_extremes(pair * 2)).collect::<String>();
    let db = Db::new(&format!("{}{}INSERT extremes (id) VALUES (-1)", extremes_table(), many(1)), &["extremes"]);
    let jobs = each_target(&db, "extremes", "");
    all_hold(&jobs, "SELECT COUNT(*) FROM extremes", &["223"]);
    db.run(&format!("BEGIN TRAN {}UPDATE extremes SET c1 = 7 COMMIT", many(200)));
    for (job, target) in &jobs {
        job.catch_up();
        identical(job, 443);
        target.run("UPDATE extremes SET c3 = NULL WHERE id = 5; UPDATE extremes SET c3 = 0 WHERE id = -1");
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        identical(job, 443);
    }
}

#[test]
fn column_that_is_null_for_the_first_megabytes_of_a_transaction_keeps_its_later_values() {
    let db = Db::new("CREATE TABLE late (id int PRIMARY KEY, body varchar(max), n int, note nvarchar(9))", &["late"]);
    let jobs = each_target(&db, "late", "");
    all_hold(&jobs, "SELECT COUNT(*) FROM late", &["0"]);
    db.run(&format!(
        "INSERT late SELECT value, REPLICATE('x', 4000), IIF(value > 590, value, NULL), IIF(value > 590, N'é?', NULL) FROM {}",
        numbers(600)
    ));
    all_hold(&jobs, "SELECT COUNT(*), SUM(n), COUNT(note) FROM late", &["600|5955|10"]);
}

#[test]
fn triggers_that_write_elsewhere_take_no_rows_from_a_bulk() {
    let db = items(0);
    for (job, target) in each_target(&db, "item", "").iter().filter(|(_, target)| target.name == "mysql") {
        job.catch_up();
        target.run("CREATE TABLE audit (id int, step varchar(20))");
        for step in ["BEFORE INSERT", "AFTER INSERT", "BEFORE UPDATE", "AFTER UPDATE"] {
            let name = step.replace(' ', "_");
            target.run(&format!(
                "CREATE TRIGGER {name} {step} ON item FOR EACH ROW INSERT INTO audit VALUES (NEW.id, '{name}')"
            ));
        }
        for change in [
            format!("INSERT item (id, qty) SELECT value, 1 FROM {}", numbers(100)),
            "UPDATE item SET qty = id + 1".into(),
        ] {
            db.run(&change);
            job.catch_up();
            identical(job, 100);
        }
        assert_eq!(
            target.run("SELECT COUNT(DISTINCT id) FROM audit WHERE step LIKE 'AFTER%' GROUP BY step"),
            ["100", "100"]
        );
    }
}

#[test]
fn resync_into_postgresql_rewrites_only_the_rows_that_differ() {
    let db = items(300);
    let own = "CREATE TABLE item (id int PRIMARY KEY, name text, qty numeric, mine text)";
    for (job, target) in each_target(&db, "item", own).iter().filter(|(_, target)| target.name == "postgres") {
        job.catch_up();
        target.run(
            "UPDATE item SET mine = 'kept'; UPDATE item SET name = NULL WHERE id = 1; \
             UPDATE item SET qty = qty * 1.0 WHERE id = 2; UPDATE item SET id = -3 WHERE id = 3; \
             CREATE TABLE before AS SELECT id, xmin::text AS version FROM item",
        );
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        let written = "SELECT id, mine FROM item LEFT JOIN before USING (id) \
                       WHERE version IS DISTINCT FROM item.xmin::text ORDER BY id";
        assert_eq!(target.run(written), ["1|kept", "2|kept", "3|NULL"]);
        identical(job, 300);
    }
}

#[test]
fn resync_into_postgresql_needs_no_right_to_temporary_tables() {
    let db = items(300);
    for (job, target) in each_target(&db, "item", "").iter().filter(|(_, target)| target.name == "postgres") {
        let database = &target.run("SELECT current_database()")[0];
        target.run(&format!(
            "CREATE USER {database} PASSWORD 'app-secret'; GRANT CREATE ON SCHEMA public TO {database}; \
             REVOKE TEMP ON DATABASE {database} FROM public"
        ));
        let mut url = url::Url::parse(&target.url).unwrap();
        url.set_username(database).and(url.set_password(Some("app-secret"))).unwrap();
        job.rewrite(&target.sink().replace(&target.url, url.as_str()));
        job.catch_up();
        target.run("UPDATE item SET qty = -1");
        job.cli(&["resync", "p.toml"]).ok();
        job.catch_up();
        identical(job, 300);
    }
}

#[test]
fn rows_refused_in_the_middle_of_a_snapshot_become_the_only_dead_letters() {
    let db = items(12_000);
    db.run("UPDATE item SET qty = -1 WHERE id IN (7000, 11999); UPDATE item SET name = NCHAR(0) WHERE id = 9000");
    let own = "CREATE TABLE item (id int PRIMARY KEY, name text, qty int CHECK (qty > 0))";
    for (job, target) in each_target(&db, "item", own).iter().filter(|(_, target)| target.name == "postgres") {
        job.rewrite(&format!("scan.incremental.snapshot.chunk.size = 1000\n{}on-error = 'dead-letter'", target.sink()));
        job.attempt(&[]).ok().says(&["a row of a bulk write was refused"]);
        let missing = "SELECT generate_series(1, 12000) EXCEPT SELECT id FROM item ORDER BY 1";
        assert_eq!(target.run(missing), ["7000", "9000", "11999"]);
        let letters = job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["7000", "9000", "11999"]);
        assert_eq!(letters.stdout.matches("the row with").count(), 3);
    }
}

#[test]
fn rows_that_mysql_refuses_after_the_sink_has_gone_on_become_the_only_dead_letters() {
    let db = items(0);
    for (job, target) in each_target(&db, "item", "").iter().filter(|(_, target)| target.name == "mysql") {
        job.rewrite(&format!("{}on-error = 'dead-letter'", target.sink()));
        job.catch_up();
        target.run("ALTER TABLE item ADD CHECK (qty > 0)");
        db.run(&format!(
            "BEGIN TRAN INSERT item SELECT value, 'n', IIF(value IN (15000, 29999), -1, 1) FROM {} \
             DELETE item WHERE id <= 100 COMMIT",
            numbers(30_000)
        ));
        job.attempt(&[]).ok().says(&["a row of a bulk write was refused"]);
        let found = "SELECT COUNT(*), MIN(id), SUM(id IN (15000, 29999)) FROM item";
        assert_eq!(target.run(found), ["29898|101|0"]);
        let letters = job.cli(&["dead-letters", "list", "p.toml"]).ok().says(&["15000", "29999"]);
        assert_eq!(letters.stdout.matches("the row with").count(), 2);
    }
}

#[test]
fn delete_that_mysql_refuses_is_noticed_wherever_it_stands_in_a_round_trip() {
    let db = Db::new(&format!("{ITEMS} CREATE TABLE other (id int PRIMARY KEY, qty int)"), &["item", "other"]);
    db.run(&format!("INSERT item SELECT value, 'n', 1 FROM {} INSERT other SELECT id, qty FROM item", numbers(20_000)));
    for (job, target) in each_target(&db, "item,other", "").iter().filter(|(_, target)| target.name == "mysql") {
        job.rewrite(&format!("{}on-error = 'dead-letter'", target.sink()));
        job.catch_up();
        for (table, kept) in [("item", 50), ("other", 150)] {
            target.run(&format!(
                "CREATE TABLE gone_{table} (id int PRIMARY KEY); INSERT INTO gone_{table} VALUES ({kept}); \
                 CREATE TRIGGER note_{table} BEFORE DELETE ON {table} FOR EACH ROW INSERT INTO gone_{table} VALUES (OLD.id)"
            ));
            let last = kept + 50;
            db.run(&format!(
                "BEGIN TRAN UPDATE item SET qty = qty + 1 UPDATE other SET qty = qty + 1 \
                 DELETE item WHERE id <= {last} DELETE other WHERE id <= {last} COMMIT"
            ));
            job.attempt(&[]).ok().says(&["a row of a bulk write was refused", "Duplicate entry"]);
            assert_eq!(target.run(&format!("SELECT id FROM {table} WHERE id <= {last}")), [kept.to_string()]);
        }
        let left = "SELECT COUNT(*), MIN(qty) FROM other WHERE id > 200";
        assert_eq!(target.run(left), ["19800|3"]);
    }
}

#[test]
fn snapshot_that_meets_rows_already_there_replaces_them() {
    let db = items(6000);
    let own = "CREATE TABLE item (id int PRIMARY KEY, name text, qty int); INSERT INTO item VALUES (5990, 'old', 0)";
    for (job, target) in each_target(&db, "item", own) {
        job.rewrite(&format!("scan.incremental.snapshot.chunk.size = 1000\n{}", target.sink()));
        job.catch_up();
        identical(&job, 6000);
    }
}
