//! Many databases in one host: where their rows land, and the commands.

use rustix::process::Signal;

use crate::support::*;

const BOTH: &str = "database-name = ['north', 'south']";
const BY_SCHEMA: &str = "config.schema = '{database}'\n";
const MASK: &str = "[[plugin]]\nuse = 'mask'\nconfig = { columns = ['name'], mode = 'stars', length = 1 }\n";

fn both(rows: usize) -> Tenants {
    Tenants::new(&["north", "south"], rows)
}

#[track_caller]
fn holds(job: &Job, query: &str, rows: &[&str]) {
    wait_for(&format!("{rows:?}"), || Target::sqlite(job).run(query) == rows);
}

#[test]
fn each_database_has_its_own_cursor_receipt_and_schema() {
    let tenants = both(1);
    let job = tenants.job(BOTH, "", &format!("{LITE}{BY_SCHEMA}{FILE_SINK}"));
    job.catch_up();
    tenants.run("south", "UPDATE item SET qty = 7");
    job.catch_up();
    let lite = Target::sqlite(&job);
    assert_eq!(lite.run("SELECT * FROM north_item UNION ALL SELECT * FROM south_item"), ["1|north|1", "1|south|7"]);
    assert_eq!(lite.run("SELECT name FROM lsnpipe_receipts ORDER BY 1"), ["p.north.lite", "p.south.lite"]);
    let filed = job.filed_by_all().into_iter().map(|event| format!("{} {}", event["source"]["db"], event["op"]));
    assert_eq!(Vec::from_iter(filed), [r#""north" "r""#, r#""south" "r""#, r#""south" "u""#]);
    assert_eq!(copies(unit(&job.status(), "south")), ["file dbo.item complete", "lite dbo.item complete"]);
    job.cli(&["status", "p.toml"]).ok().says(&["DATABASE", "north", "4 complete"]);
}

#[test]
fn state_of_one_database_is_never_taken_for_that_of_many() {
    let tenants = both(1);
    let job = tenants.job("database-name = 'north'", "", FILE_SINK);
    job.catch_up();
    job.attempt(&["database-name=['north']"]).fails(2, &["state of the one database north"]);
    job.attempt(&["database-name=['north']", "name=q", "state-dir=q"]).ok();
    job.attempt(&["name=q", "state-dir=q"]).fails(2, &["state of many databases"]);
    assert_eq!(job.filed_by_all().len(), 1);
}

#[test]
fn paused_database_holds_up_no_other_and_resumes_by_its_printed_remedy() {
    let tenants = both(1);
    let job = tenants.job(BOTH, PAUSING, &format!("{LITE}{BY_SCHEMA}"));
    Target::sqlite(&job).run("CREATE TABLE north_item (id int PRIMARY KEY, name text, qty int CHECK (qty < 5))");
    let host = job.start();
    host.streams(&["north", "south"]);
    tenants.run("north", "UPDATE item SET qty = 9");
    let paused = host.part("lite", "paused");
    assert_eq!(paused["unit"], "north");
    tenants.run("south", "UPDATE item SET qty = 9");
    holds(&job, "SELECT qty FROM south_item", &["9"]);
    let health = |route| host.get(route, false).unwrap().0;
    assert_eq!(["/health", "/health?database=north", "/health?database=south"].map(health), [503, 503, 200]);
    let metrics = host.get("/metrics", false).unwrap().1;
    let series = |name: &str, database: &str| {
        let mut lines = metrics.lines().filter(|line| line.starts_with(&format!("lsnpipe_{name}{{")));
        lines.find(|line| line.contains(&format!("database=\"{database}\""))).unwrap().rsplit(' ').next().unwrap()
    };
    assert_eq!(
        [series("healthy", "north"), series("healthy", "south"), series("changes_total", "south")],
        ["0", "1", "1"]
    );
    assert_eq!(metrics.matches("# TYPE lsnpipe_healthy ").count(), 1);

    Target::sqlite(&job).run("ALTER TABLE north_item DROP COLUMN qty; ALTER TABLE north_item ADD qty int");
    job.paste(paused["remedy"].as_str().unwrap(), "resume").ok().says(&["north: trying the sink lite again"]);
    holds(&job, "SELECT qty FROM north_item", &["9"]);
    job.cli(&["resume", "p.toml", "lit"]).fails(1, &["no database, table, plugin or sink called lit"]);
    host.stop(Signal::TERM).ok();
}

#[test]
fn failure_of_one_database_ends_a_host_that_exits() {
    let tenants = both(1);
    let job = tenants.job("database-name = ['north', 'wets']", "", FILE_SINK);
    job.start().end().fails(1, &["the database wets", "database-name"]);
}

#[test]
fn swap_reaches_every_database_and_one_that_joins_later() {
    let tenants = Tenants::new(&["north", "south", "west"], 0);
    let rest = format!("{}{LITE}{BY_SCHEMA}", MASK.replace("length = 1", "length = 2"));
    let mut job = tenants.job(BOTH, PAUSING, &rest);
    let host = job.start();
    host.streams(&["north", "south"]);
    let config = r#"{"columns": ["name"], "mode": "stars", "length": 1}"#;
    job.cli(&["plugin", "swap", "p.toml", "mask", "mask", "--config", config]).ok().says(&["mask: reconfigured"]);
    job.source = job.source.replace("'south'", "'south', 'west'");
    job.rewrite(&rest);
    job.cli(&["reload", "p.toml"]).ok();
    host.streams(&["north", "south", "west"]);
    let insert =
        |id| ["north", "south", "west"].map(|name| tenants.run(name, &format!("INSERT item VALUES ({id}, 'x', 1)")));
    let all = "SELECT DISTINCT * FROM (SELECT * FROM north_item UNION ALL SELECT * FROM south_item UNION ALL SELECT * FROM west_item)";
    let counted = all.replace("DISTINCT *", "id, name, qty, COUNT(*)") + " GROUP BY 1, 2, 3";
    insert(1);
    holds(&job, &counted, &["1|*|1|3"]);

    job.cli(&["plugin", "rollback", "p.toml", "mask"]).ok();
    host.stop(Signal::TERM).ok();
    insert(2);
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run(&counted), ["1|*|1|3", "2|**|1|3"]);
}

#[test]
fn change_that_one_database_refuses_reaches_none() {
    let tenants = Tenants::new(&["north"], 0);
    tenants.create_with("south", "CREATE TABLE item (id int PRIMARY KEY, qty int)", &["item"]);
    let mut job = tenants.job(BOTH, PAUSING, &format!("{LITE}{BY_SCHEMA}"));
    let host = job.start();
    host.streams(&["north", "south"]);
    job.rewrite(&format!("{MASK}{LITE}{BY_SCHEMA}"));
    job.cli(&["reload", "p.toml"]).fails(1, &["refused", "the database south", "name"]);
    job.cli(&["reload", "p.toml", "--database", "north"]).fails(2, &["every database at once"]);
    tenants.run("north", "INSERT item VALUES (1, 'seen', 1)");
    holds(&job, "SELECT name FROM north_item", &["seen"]);

    job.rewrite(&format!("{MASK}databases = ['north']\n{LITE}{BY_SCHEMA}"));
    job.cli(&["reload", "p.toml"]).ok().says(&["north: dbo.item in lite"]);
    tenants.run("north", "INSERT item VALUES (2, 'hidden', 1)");
    holds(&job, "SELECT name FROM north_item ORDER BY id", &["seen", "*"]);

    job.rewrite(&format!("{MASK}databases = ['nort']\n{LITE}{BY_SCHEMA}"));
    job.cli(&["reload", "p.toml"]).fails(2, &["nort, which the pipeline doesn't read"]);
    job.source = job.source.replace("'south'", "'south', 'wets'");
    job.rewrite(&format!("{LITE}{BY_SCHEMA}"));
    job.cli(&["reload", "p.toml"]).fails(1, &["refused", "the database wets"]);
}

#[test]
fn database_that_leaves_the_list_goes_on_from_its_cursor_when_it_returns() {
    let tenants = both(1);
    let job = tenants.job(BOTH, PAUSING, FILE_SINK);
    let host = job.start();
    host.streams(&["north", "south"]);
    job.write("p.toml", job.source.replace(", 'south'", "") + FILE_SINK);
    job.cli(&["reload", "p.toml"]).ok();
    host.streams(&["north"]);
    tenants.run("south", "INSERT item VALUES (2, 'x', 2)");
    job.rewrite(FILE_SINK);
    job.cli(&["reload", "p.toml"]).ok();
    host.until("the insert", |status| unit(status, "south")["sinks"][0]["events"] == 1);
    assert_eq!(brief(&job.filed_by_all()), ["r1", "r1", "c2"]);
}

#[test]
fn resync_and_verify_of_one_database_leave_the_others_rows_in_a_shared_table() {
    let tenants = both(2);
    let job = tenants.job(BOTH, "", &format!("{KEYED_BY_DATABASE}{LITE}"));
    job.catch_up();
    let (lite, rows) = (Target::sqlite(&job), "SELECT tenant, id, qty FROM item ORDER BY 1, 2");
    job.cli(&["verify", "p.toml"]).ok().says(&["north: lite: item: 2 rows, identical", "south: lite: item: 2"]);
    lite.run("UPDATE item SET id = 3 WHERE id = 2");
    job.cli(&["resync", "p.toml", "--database", "North"]).ok();
    job.catch_up();
    assert_eq!(lite.run(rows), ["north|1|1", "north|2|2", "south|1|1", "south|3|2"]);
    let failed = job.cli(&["verify", "p.toml"]).fails(1, &["1 of 2 databases", "the database south"]);
    job.paste(&failed.stderr, "verify").ok();
    job.cli(&["resync", "p.toml"]).ok().says(&["north: dbo.item will be read again", "south: dbo.item will"]);
    job.catch_up();
    assert_eq!(lite.run(rows), ["north|1|1", "north|2|2", "south|1|1", "south|2|2"]);
    job.cli(&["resync", "p.toml", "--database", "nort"]).fails(1, &["never read a database nort", "north"]);
}

#[test]
fn dead_letters_are_listed_together_and_replayed_by_database() {
    let tenants = both(0);
    let job = tenants.job(BOTH, PAUSING, &format!("{KEYED_BY_DATABASE}{LITE}on-error = 'dead-letter'\n"));
    let lite = Target::sqlite(&job);
    lite.run("CREATE TABLE item (id int, name text, qty int CHECK (qty < 5), tenant text, PRIMARY KEY (tenant, id))");
    let host = job.start();
    host.streams(&["north", "south"]);
    _ = ["north", "south"].map(|name| tenants.run(name, "INSERT item VALUES (1, 'x', 9)"));
    host.until("both letters", |status| status["dead_letters"] == 2);
    let letters = job.cli(&["dead-letters", "list", "p.toml", "--json"]).ok().events().remove(0);
    assert_eq!([&letters[0]["database"], &letters[1]["database"]], ["north", "south"]);
    job.cli(&["dead-letters", "replay", "p.toml", "1"]).fails(2, &["--database"]);
    lite.run("ALTER TABLE item DROP COLUMN qty; ALTER TABLE item ADD qty int");
    job.cli(&["dead-letters", "replay", "p.toml", "1", "--database", "south"]).ok();
    holds(&job, "SELECT tenant, qty FROM item", &["south|9"]);
    host.until("one letter", |status| status["dead_letters"] == 1 && unit(status, "north")["dead_letters"] == 1);
}

#[test]
fn setup_check_and_plan_cover_every_database() {
    let tenants = Tenants::new(&["north"], 1);
    tenants.0.run(&format!("CREATE DATABASE south\nGO\nUSE south\nGO\n{ITEMS}"));
    let job = tenants.job(BOTH, "", &format!("{LITE}{BY_SCHEMA}"));
    job.cli(&["check", "p.toml"]).fails(1, &["south: CDC is not enabled", "setup p.toml --database south --apply"]);
    job.cli(&["check", "p.toml", "--database", "north"]).ok();
    job.cli(&["setup", "p.toml"]).ok().says(&["USE [north]", "USE [south]"]);
    job.cli(&["setup", "p.toml", "--apply"]).ok();
    job.cli(&["check", "p.toml"]).ok().says(&["all 2 databases: the plugins and sinks fit"]);
    job.cli(&["plan", "p.toml"]).ok().says(&["north: dbo.item in lite: CREATE TABLE \"north_item\"", "\"south_item\""]);
    job.cli(&["tail", "p.toml"]).fails(2, &["--database"]);
    assert_eq!(brief(&job.cli(&["tail", "p.toml", "--database", "north", "--limit", "1"]).ok().events()), ["r1"]);
}

#[test]
fn version_that_fails_on_probation_in_one_database_is_rolled_back_in_all() {
    let tenants = both(0);
    let compute = |expression: &str| json!({"columns": {"share": expression}}).to_string();
    let rest = format!("[[plugin]]\nuse = 'compute'\nconfig.columns.share = 'qty + 1'\n{KEYED_BY_DATABASE}{LITE}");
    let job = tenants.job(BOTH, "", &rest);
    let host = job.start();
    host.streams(&["north", "south"]);
    let swap = ["plugin", "swap", "p.toml", "compute", "compute", "--auto-rollback", "1h", "--config"];
    job.cli(&[&swap[..], &[&compute("100 / qty")]].concat()).ok();
    tenants.run("north", "INSERT item VALUES (1, 'x', 0)");
    host.logs("was rolled back");
    tenants.run("south", "INSERT item VALUES (1, 'x', 50)");
    holds(&job, "SELECT tenant, share FROM item ORDER BY 1", &["north|1", "south|51"]);
}

#[test]
fn settings_that_cannot_hold_for_many_are_refused_by_name() {
    let job = both(0).job(BOTH, PAUSING, LITE);
    let refused = |settings: &[&str], words: &str| _ = job.attempt(settings).fails(2, &[words]);
    refused(&["database-name=['north', 'North']"], "given twice");
    refused(&["database-name=north", "pool.source=4"], "are for a list in database-name");
    refused(&["database-exclude-pattern=x"], "goes with database-pattern");
    refused(
        &["scan.startup.mode=specific-offset", "scan.startup.specific-offset.lsn=00000001:00000001:0001"],
        "one database's log",
    );
    job.rewrite(&format!("[[plugin]]\nuse = 'mask'\n{LITE}"));
    job.start().end().fails(2, &["the plugin mask did not start"]);
}

#[test]
fn debeziums_database_names_become_a_list_and_a_mask_stays_with_its_database() {
    let job = Job::offline();
    let config = json!({
        "database.hostname": "db", "database.user": "u", "database.names": "north, south", "topic.prefix": "erp",
        "table.include.list": "dbo.item", "column.mask.with.3.chars": "north.dbo.item.name,dbo.item.code",
    });
    job.write("c.json", config.to_string());
    let file: toml::Table = job.cli(&["import", "c.json"]).ok().stdout.parse().unwrap();
    let file = json!(file);
    assert_eq!(file["source"]["database-name"], json!(["north", "south"]));
    assert_eq!([&file["plugin"][0]["databases"], &file["plugin"][1]["databases"]], [&json!(["north"]), &Value::Null]);
    assert_eq!(file["plugin"][0]["tables"], json!(["dbo.item"]));
    job.cli(&["import", "c.json", "--offset", "c.json"]).fails(2, &["an offset of its own"]);
}

#[test]
fn table_in_which_tenants_would_overwrite_each_other_is_refused() {
    let tenants = both(1);
    let job = tenants.job(BOTH, "", LITE);
    job.cli(&["check", "p.toml"]).fails(1, &["all 2 databases: the sink lite would put every database's dbo.item"]);
    job.attempt(&[]).fails(1, &["overwrite each other"]);
    job.rewrite(&format!("{}{LITE}", KEYED_BY_DATABASE.replace("database_name", "table_name")));
    job.attempt(&[]).fails(1, &["overwrite each other"]);
    tenants.run("south", "UPDATE item SET id = 2");
    job.rewrite(&format!("{LITE}unique-keys = true"));
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT id, name FROM item ORDER BY 1"), ["1|north", "2|south"]);
}

#[test]
fn each_database_has_its_own_folder_in_a_lake_and_needs_its_own_namespace() {
    let tenants = both(1);
    let job = tenants.job(BOTH, "", PARQUET_SINK);
    job.catch_up();
    for name in ["north", "south"] {
        let files = job.parquet_files(&format!("lake/{name}/dbo.item"));
        let rows = files.iter().flat_map(|file| parquet_rows(file));
        assert_eq!(Vec::from_iter(rows.map(|row| row["name"].clone())), [name]);
    }
    let catalog = format!("allow.catalog = 'http://127.0.0.1:{}'", closed_port());
    let job = tenants.job(BOTH, "", &format!("[[sink]]\nuse = 'iceberg'\nallow.objects = 'lake'\n{catalog}"));
    job.cli(&["check", "p.toml"]).fails(1, &["Give it config.namespace"]);
}

#[test]
fn databases_whose_names_are_spelt_alike_never_share_a_schema() {
    let tenants = Tenants::new(&["acme-eu", "acme_eu"], 1);
    let sink = format!("{LITE}{BY_SCHEMA}config.names = 'snake_case'\n");
    let late = tenants.job("database-name = ['acme-eu']", "", &sink);
    late.catch_up();
    late.attempt(&["database-name=['acme-eu', 'acme_eu']"]).fails(1, &["would both go to"]);
    assert_eq!(Target::sqlite(&late).run("SELECT name FROM acme_eu_item"), ["acme-eu"]);
    tenants.job("database-name = ['acme-eu', 'acme_eu']", "", &sink).attempt(&[]).fails(1, &["would both go to"]);
}
