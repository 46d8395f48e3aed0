//! A plugin's state and history, and going back to an earlier version.

use rustix::process::Signal;

use crate::support::*;

const PRINT: &str = "[[sink]]\nuse = 'print'\n";
const OLD: &str = "import { onRow, state } from 'lsnpipe';
    onRow((row) => {
      state.set('n', (state.get('n') ?? 0) + 1);
      row.name = `old${state.get('n')}`;
    });";
/// It keeps its count in a form that the old one can't read.
const NEW: &str = "import { onRow, state } from 'lsnpipe';
    onRow((row) => {
      if (row.qty === 13) throw new Error('an unlucky row');
      const count = (state.get('n').count ?? state.get('n')) + 1;
      state.set('n', { count });
      row.name = `new${count}`;
    });";

/// Runs `old.js` as the plugin `number`, and has `new.js` beside it.
fn numbering(db: &Db) -> Job {
    let job = Job::new(db, "item", &format!("[[plugin]]\nname = 'number'\nuse = 'old.js'\n{PRINT}"));
    job.write("old.js", OLD);
    job.write("new.js", NEW);
    job
}

/// Inserts a row, and returns what its `name` became.
fn next_name(db: &Db, host: &Host, qty: u8) -> Value {
    let count = host.events(0).len();
    db.run(&format!("INSERT item SELECT COUNT(*) + 1, 'x', {qty} FROM item"));
    host.events(count + 1)[count]["after"]["name"].clone()
}

fn exported(job: &Job, plugin: &str) -> Vec<Value> {
    job.cli(&["plugin", "state", "export", "p.toml", plugin]).ok().events()
}

/// One field of each of a plugin's versions, newest first.
fn history(job: &Job, plugin: &str, field: &str) -> Value {
    let all = job.cli(&["plugin", "history", "p.toml", "--json"]).ok().events().remove(0);
    let own = all.as_array().unwrap().iter().filter(|version| version["plugin"] == plugin);
    own.map(|version| version[field].clone()).collect()
}

#[test]
fn state_is_shown_cleared_and_imported_into_a_running_host() {
    let db = items(2);
    let job = numbering(&db);
    let list = ["plugin", "state", "list", "p.toml", "number"];
    job.cli(&list).fails(1, &["has never run"]);
    job.catch_up();
    assert_eq!(job.copies(), ["print dbo.item complete"]);
    job.cli(&list).ok().says(&["KEY", "VALUE"]);
    assert_eq!(exported(&job, "number"), [json!({"key": "n", "value": "2"})]);

    job.cli(&["plugin", "state", "clear", "p.toml", "number"]).ok().says(&["Now stale: dbo.item in print"]);
    job.cli(&list).ok().says(&["number has no state"]);
    assert_eq!(job.copies(), ["print dbo.item stale"]);
    let host = job.streaming();
    assert_eq!(next_name(&db, &host, 1), "old1");

    job.write("saved", r#"{"key": "n", "value": "40"}"#);
    job.cli(&["plugin", "state", "import", "p.toml", "number", "saved"]).ok();
    assert_eq!(next_name(&db, &host, 1), "old41");
    host.stop(Signal::KILL);
    assert_eq!(exported(&job, "number"), [json!({"key": "n", "value": "41"})]);
}

#[test]
fn binary_state_comes_back_from_its_export_and_a_bad_import_changes_nothing() {
    let db = items(2);
    let job = Job::new(&db, "item", &format!("[[plugin]]\nuse = 'counter'\n{PRINT}"));
    job.catch_up();
    let saved = job.cli(&["plugin", "state", "export", "p.toml", "counter"]).ok().stdout;
    assert_eq!(json_lines(&saved), [json!({"key": {"base64": "ZGJvAGl0ZW0="}, "value": {"base64": "AgAAAAAAAAA="}})]);
    let import = |plugin: &str, text: &str| {
        job.write("saved", text);
        job.cli(&["plugin", "state", "import", "p.toml", plugin, "saved"])
    };
    let refused =
        import("counter", "{\"key\": \"a\", \"value\": \"1\"}\nhunter2").fails(2, &["line 2 is not an entry"]);
    assert!(!refused.stderr.contains("hunter2"));
    import("counter", &saved.repeat(2)).fails(2, &["line 2 repeats a key"]);
    import("counter", "").fails(2, &["it has no entries"]);
    import("countr", &saved).fails(1, &["Did you mean counter?"]);
    import("print", &saved).fails(1, &["a sink has no state"]);
    import("counter", &saved).ok().says(&["is that already"]);
    assert_eq!(job.copies(), ["print dbo.item complete"]);

    job.cli(&["plugin", "state", "clear", "p.toml", "counter"]).ok();
    import("counter", &saved).ok();
    db.run("INSERT item (id) VALUES (3)");
    assert_eq!(job.catch_up()[0]["after"]["event_number"], 3);
}

#[test]
fn tail_starts_from_a_copy_of_the_state() {
    let db = items(1);
    let job = numbering(&db);
    job.catch_up();
    assert_eq!(job.cli(&["tail", "p.toml", "--limit", "1"]).ok().events()[0]["after"]["name"], "old2");
    assert_eq!(exported(&job, "number"), [json!({"key": "n", "value": "1"})]);
}

#[test]
fn one_rollback_undoes_a_swap_that_was_made_twice() {
    let db = items(0);
    let job = Job::new(&db, "item", &format!("[[plugin]]\nuse = 'where'\nconfig.condition = 'id = 1'\n{PRINT}"));
    job.catch_up();
    for _ in 0..2 {
        job.cli(&["plugin", "swap", "p.toml", "where", "where", "--config", r#"{"condition": "id = 2"}"#]).ok();
    }
    job.cli(&["plugin", "rollback", "p.toml", "where"]).ok();
    db.run("INSERT item (id) VALUES (1), (2)");
    assert_eq!(brief(&job.catch_up()), ["c1"]);
}

#[test]
fn rollback_with_state_restores_what_the_swap_found_and_a_second_undoes_it() {
    let db = items(0);
    let job = numbering(&db);
    let host = job.streaming();
    assert_eq!(next_name(&db, &host, 1), "old1");
    job.cli(&["plugin", "swap", "p.toml", "number", "new.js"]).ok();
    assert_eq!(next_name(&db, &host, 1), "new2");
    job.cli(&["plugin", "rollback", "p.toml", "print", "--with-state"]).fails(1, &["which has no state"]);
    let roll_back = ["plugin", "rollback", "p.toml", "number", "--with-state"];
    job.cli(&roll_back).ok();
    assert_eq!(next_name(&db, &host, 1), "old2");
    let reason = job.status()["copies"][0]["reason"].to_string();
    assert!(reason.contains("the state of the plugin number was put back to commit"), "{reason}");

    assert_eq!(history(&job, "number", "by"), json!(["rollback with state", "swap", "the pipeline file"]));
    let hashes = history(&job, "number", "sha256");
    assert!(hashes[0] == hashes[2] && hashes[0] != hashes[1], "{hashes}");
    job.cli(&["plugin", "history", "p.toml"]).ok().says(&["new.js", &hashes[1].as_str().unwrap()[..12]]);

    host.stop(Signal::TERM).ok();
    job.cli(&roll_back).ok().says(&["at the next"]);
    assert_eq!(next_name(&db, &job.streaming(), 1), "new3");
}

#[test]
fn version_that_fails_on_probation_is_rolled_back_with_its_state_and_loses_no_event() {
    let db = items(0);
    let job = numbering(&db);
    let host = job.streaming();
    assert_eq!(next_name(&db, &host, 1), "old1");
    job.cli(&["plugin", "swap", "p.toml", "number", "new.js", "--auto-rollback", "1h", "--with-state"]).ok();
    assert_eq!(next_name(&db, &host, 1), "new2");
    assert_eq!(next_name(&db, &host, 13), "old2");
    host.logs("number failed within its --auto-rollback time, and was rolled back");
    assert_eq!(history(&job, "number", "by"), json!(["automatic rollback with state", "swap", "the pipeline file"]));
    let until = history(&job, "number", "auto_rollback_until");
    assert!(until[0].is_null() && until[1].is_string(), "{until}");
    assert_eq!(brief(&host.stop(Signal::TERM).ok().events()), ["c1", "c2", "c3"]);
}

#[test]
fn probation_outlives_a_restart_and_ends_with_its_time() {
    let db = items(0);
    let job = Job::new(&db, "item", &format!("[[plugin]]\nuse = '{UNRULY}'\nconfig = {{ does = 'reject', at = 0 }}"));
    let swap = |id: u8, within: &str| {
        let config = json!({"does": "reject", "at": id}).to_string();
        job.cli(&["plugin", "swap", "p.toml", "unruly", UNRULY, "--config", &config, "--auto-rollback", within])
    };
    let host = job.streaming();
    swap(1, "169h").fails(2, &["up to 168h"]);
    swap(1, "1h").ok();
    host.stop(Signal::TERM).ok();
    swap(1, "1h").fails(1, &["--auto-rollback needs a host"]);

    let host = job.streaming();
    db.run("INSERT item (id) VALUES (1)");
    host.logs("was rolled back");
    assert_eq!(brief(&host.events(1)), ["c1"]);
    swap(2, "1ms").ok();
    db.run("INSERT item (id) VALUES (2)");
    host.end().fails(1, &["id = 2", "an unlucky row"]);
    assert_eq!(history(&job, "unruly", "by"), json!(["swap", "automatic rollback", "swap", "the pipeline file"]));
}

#[test]
fn sink_that_fails_on_probation_hands_its_event_to_the_one_before() {
    let db = items(0);
    let job = Job::new(&db, "item", PRINT);
    job.write("bad.js", "import { Fatal, onEvent } from 'lsnpipe';\nonEvent(() => { throw new Fatal('no way'); });");
    let host = job.streaming();
    job.cli(&["plugin", "swap", "p.toml", "print", "bad.js", "--auto-rollback", "1h"]).ok();
    assert_eq!(next_name(&db, &host, 1), "x");
    host.logs("no way");
    host.logs("print failed within its --auto-rollback time, and was rolled back");
}
