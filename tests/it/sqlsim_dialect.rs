//! T-SQL that public sample scripts and other readers use, which sqlsim must take as SQL Server does.

use crate::support::*;

#[test]
fn alias_types_and_old_date_forms_reach_the_events() {
    let schema = "EXEC sp_addtype code, 'varchar(11)', 'NOT NULL'
        CREATE TYPE dbo.price FROM decimal(6,2)
        GO
        CREATE TABLE title (id code, cost dbo.price, a date, b date, c date, name varchar(9) CONSTRAINT pk PRIMARY KEY (id))
        INSERT title VALUES ('x', 1.5, '06/12/91', '1/2/49', '16-JAN-2016', N'čé世')";
    let db = Db::simulated(schema, &["title"], |_| {});
    let expected =
        json!({"id": "x", "cost": "1.50", "a": "1991-06-12Z", "b": "2049-01-02Z", "c": "2016-01-16Z", "name": "cé?"});
    assert_eq!(Job::new(&db, "title", crate::types::READABLE).catch_up()[0]["after"], expected);
}

#[test]
fn column_can_be_renamed_unless_it_is_captured() {
    let db = Db::simulated(ITEMS, &["item"], |_| {});
    let refusal = db.try_run("EXEC sp_rename 'dbo.item.qty', 'count', 'COLUMN'").unwrap_err().to_string();
    assert!(refusal.contains("4928"), "{refusal}");
    db.run("ALTER TABLE item ADD late int; EXEC sp_rename 'dbo.item.late', 'later', 'COLUMN'");
    assert_eq!(db.scalar("INSERT item (id, later) VALUES (1, 7); SELECT later FROM item"), "7");
}

#[test]
fn partition_switch_moves_rows_with_nothing_captured() {
    let schema = format!("{ITEMS}; {}; INSERT staged (id) VALUES (1)", ITEMS.replace("item", "staged"));
    let db = Db::simulated(&schema, &["item"], |_| {});
    let partition =
        |table| db.scalar(&format!("SELECT partition_id FROM sys.partitions WHERE object_id = OBJECT_ID('{table}')"));
    let staged = partition("staged");
    db.run("ALTER TABLE staged SWITCH TO item");
    db.captured();
    assert_eq!(partition("item"), staged);
    let counts = ["item", "staged", "cdc.dbo_item_CT"].map(|table| db.scalar(&format!("SELECT COUNT(*) FROM {table}")));
    assert_eq!(counts, ["1", "0", "0"]);
}

#[test]
fn database_has_the_time_of_its_creation() {
    let db = Db::simulated(ITEMS, &[], |_| {});
    db.sim().advance_clock(std::time::Duration::from_secs(30 * 86_400));
    db.run("CREATE DATABASE later");
    let recent = "SELECT name FROM sys.databases WHERE DATEDIFF(day, create_date, GETDATE()) < 2";
    assert_eq!(db.run(recent), [[Some("later".into())]]);
}

const READER: &str =
    "CREATE LOGIN reader WITH PASSWORD = 'Password!'; CREATE USER reader; GRANT SELECT ON item TO reader";

#[test]
fn information_schema_lists_the_tables_that_the_login_may_see() {
    let db = Db::simulated(&format!("{ITEMS}; CREATE TABLE hidden (id int); {READER}"), &[], |_| {});
    let tables = db.sim().client_as("reader").run("USE shop; SELECT * FROM [shop].INFORMATION_SCHEMA.TABLES").unwrap();
    assert_eq!(tables, [["shop", "dbo", "item", "BASE TABLE"].map(|cell| Some(cell.into()))]);
    assert_eq!(db.scalar("SELECT COUNT(*) FROM information_schema.tables WHERE table_name = 'hidden'"), "1");
    let refusal = db.try_run("SELECT * FROM msdb.INFORMATION_SCHEMA.TABLES").unwrap_err().to_string();
    assert!(refusal.contains("another database"), "{refusal}");
}

#[test]
fn partition_stats_count_rows_for_a_login_that_may_view_the_state() {
    let rows = "CREATE TABLE heap (id int); INSERT heap VALUES (1); INSERT item (id) VALUES (1), (2), (3)";
    let db = Db::simulated(&format!("{ITEMS}; {rows}; {READER}"), &[], |_| {});
    let stats = |table| {
        format!(
            "USE shop; SELECT CONCAT(index_id, ':', row_count) FROM sys.dm_db_partition_stats
            WHERE OBJECT_NAME(object_id) = '{table}'"
        )
    };
    assert_eq!(["heap", "item"].map(|table| db.scalar(&stats(table))), ["0:1", "1:3"]);
    let as_reader = || db.sim().client_as("reader").run(&stats("item"));
    assert!(as_reader().unwrap_err().to_string().contains("VIEW DATABASE STATE"));
    db.run("GRANT VIEW DATABASE STATE TO reader; GRANT VIEW DEFINITION TO reader");
    assert_eq!(as_reader().unwrap(), [[Some("1:3".into())]]);
}
