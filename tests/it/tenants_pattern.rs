//! `database-pattern`: databases that come and go.

use rustix::process::Signal;

use crate::support::*;

const PATTERN: &str =
    "database-pattern = 'tenant_\\d+'\ndatabase-exclude-pattern = 'tenant_0'\nidle-poll-interval = '200ms'";

fn filed(job: &Job) -> Vec<String> {
    let events = job.filed_by_all();
    let named = |(event, brief): (&Value, String)| format!("{} {brief}", event["source"]["db"].as_str().unwrap());
    events.iter().zip(brief(&events)).map(named).collect()
}

#[test]
fn database_joins_once_it_can_be_read_and_leaves_when_it_is_dropped() {
    let tenants = Tenants::new(&["tenant_0", "tenant_1", "tenant_x"], 1);
    let job = tenants.job(PATTERN, "", FILE_SINK);
    let host = job.start();
    host.streams(&["tenant_1"]);

    tenants.0.run("CREATE DATABASE Tenant_2");
    let waiting = host.part("Tenant_2", "retrying");
    assert!(waiting["cause"].as_str().unwrap().contains("CDC is not enabled"), "{waiting}");
    tenants.run("Tenant_2", &format!("{ITEMS}; INSERT item VALUES (5, 'x', 5)"));
    job.cli(&["setup", "p.toml", "--database", "tenant_2", "--apply"]).ok();
    host.streams(&["tenant_1", "Tenant_2"]);

    tenants.0.run("DROP DATABASE tenant_1");
    tenants.run("Tenant_2", "DELETE item");
    host.streams(&["Tenant_2"]);
    wait_for("the delete", || filed(&job) == ["tenant_1 r1", "Tenant_2 r5", "Tenant_2 d5"]);
    assert_eq!(host.get("/health", false).unwrap().0, 200);
    host.stop(Signal::TERM).ok().says(&["the database tenant_1 has left the pipeline"]);
}

#[test]
fn dropped_database_still_delivers_what_was_read_of_it_even_after_a_restart() {
    let tenants = Tenants::new(&["tenant_1", "tenant_2"], 1);
    let job = tenants.job(PATTERN, PAUSING, &format!("{KEYED_BY_DATABASE}{LITE}"));
    let lite = Target::sqlite(&job);
    lite.run("CREATE TABLE item (id int, name text, qty int CHECK (qty < 5), tenant text, PRIMARY KEY (tenant, id))");
    let host = job.start();
    host.streams(&["tenant_1", "tenant_2"]);
    tenants.run("tenant_1", "UPDATE item SET qty = 9");
    host.part("lite", "paused");
    tenants.0.run("DROP DATABASE tenant_1");
    host.logs("tenant_1 has left");
    host.stop(Signal::KILL);
    lite.run("ALTER TABLE item DROP COLUMN qty; ALTER TABLE item ADD qty int");
    job.catch_up();
    assert_eq!(lite.run("SELECT qty FROM item WHERE tenant = 'tenant_1'"), ["9"]);
}

#[test]
fn new_database_under_a_dropped_ones_name_is_never_read_from_the_old_cursor() {
    let tenants = Tenants::new(&["tenant_1", "tenant_2"], 3);
    let top = format!("{PAUSING}\non-stale = 'resync'");
    let job = tenants.job(PATTERN, &top, &format!("{KEYED_BY_DATABASE}{LITE}"));
    let host = job.start();
    host.streams(&["tenant_1", "tenant_2"]);
    tenants.0.run("DROP DATABASE tenant_1");
    host.streams(&["tenant_2"]);
    host.freeze();
    tenants.create("tenant_1", 1);
    host.signal(Signal::CONT);
    let counts = || Target::sqlite(&job).run("SELECT tenant, COUNT(*) FROM item GROUP BY 1 ORDER BY 1");
    wait_for("its resync", || counts() == ["tenant_1|1", "tenant_2|3"]);
}

#[test]
fn pattern_that_matches_nothing_is_a_problem_until_it_does() {
    let tenants = Tenants::new(&[], 0);
    let job = tenants.job(PATTERN, "", FILE_SINK);
    job.attempt(&[]).fails(1, &["no database matches"]);
    job.cli(&["check", "p.toml"]).fails(1, &["no database matches"]);
    let host = job.start();
    host.part("localhost", "retrying");
    assert_eq!(host.get("/health", false).unwrap().0, 503);
    tenants.create("tenant_7", 0);
    host.streams(&["tenant_7"]);
    wait_for("health", || host.get("/health", false).unwrap().0 == 200);
}

#[test]
fn odd_name_stays_a_name_in_folders_receipts_and_commands() {
    let name = "a'b/../c.d &e";
    let tenants = Tenants::new(&[name], 1);
    let job = tenants.job("database-pattern = 'a.*'", PAUSING, &format!("{KEYED_BY_DATABASE}{LITE}{FILE_SINK}"));
    let host = job.start();
    host.streams(&[name]);
    job.cli(&["resync", "p.toml", "--database", name, "--sink", "lite"]).ok();
    assert_eq!(Target::sqlite(&job).run("SELECT tenant FROM item"), [name]);
    assert_eq!((job.filed_by_all().len(), job.path("p.state/units").read_dir().unwrap().count()), (1, 1));
}
