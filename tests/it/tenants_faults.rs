//! Many databases through crashes, a lost state folder and a standby. A changelog shows any gap or repeat.

use std::sync::atomic::{AtomicBool, Ordering};

use rustix::process::Signal;

use crate::support::*;

const FOUR: [&str; 4] = ["t1", "t2", "t3", "t4"];
const ALL: &str = "database-pattern = 't\\d'\nidle-poll-interval = '200ms'";
const TIGHT: &str = "on-failure = 'pause'\npool = { source = 3, sink = 2 }";
const CHANGELOG: &str = "config.mode = 'changelog'\n";
const MASK: &str = "[[plugin]]\nuse = 'mask'\nconfig = { columns = ['other'], optional = true }\n";
const HIDE_NAME: [&str; 7] = ["plugin", "swap", "p.toml", "mask", "mask", "--config", r#"{"columns": ["name"]}"#];

fn logged(targets: &[Target]) -> String {
    KEYED_BY_DATABASE.to_owned() + &targets.iter().map(|target| target.sink() + CHANGELOG).collect::<String>()
}

/// Rows are only ever inserted, so each must be logged just once.
#[track_caller]
fn assert_each_row_once(tenants: &Tenants, targets: &[Target]) {
    for (name, target) in FOUR.iter().flat_map(|name| targets.iter().map(move |target| (name, target))) {
        let found = target.run(&format!("SELECT id FROM item WHERE tenant = '{name}' ORDER BY id"));
        assert_eq!(found, tenants.run(name, "SELECT id FROM item ORDER BY id"), "{name} in {}", target.name);
    }
}

fn insert_in_each(tenants: &Tenants, id: i32) {
    FOUR.iter().for_each(|name| _ = tenants.run(name, &format!("INSERT item VALUES ({id}, DB_NAME(), 0)")));
}

/// Until every sink of every database has committed more.
fn progresses(host: &Host) {
    let events = |status: &Value| {
        let sinks =
            FOUR.iter().flat_map(|name| unit(status, name)["sinks"].as_array().cloned().unwrap_or(vec![Value::Null]));
        sinks.map(|sink| sink["events"].as_u64()).collect::<Vec<_>>()
    };
    let before = events(&host.streams_at_all(&FOUR));
    host.until("progress", |status| events(status).iter().zip(&before).all(|(now, then)| now > then));
}

struct Stops<'a>(&'a AtomicBool);

impl Drop for Stops<'_> {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn under_writes(tenants: &Tenants, work: impl FnOnce()) {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // Downwards, so that no snapshot has to chase them.
            for id in (1000..).take_while(|_| !done.load(Ordering::Relaxed)) {
                insert_in_each(tenants, -id);
                std::thread::sleep(std::time::Duration::from_millis(200));
            }
        });
        let _stops = Stops(&done);
        work();
    });
}

#[test]
fn no_row_is_lost_or_repeated_through_kills_cuts_a_deleted_state_folder_and_a_restored_backup() {
    let tenants = Tenants::new(&FOUR, 40);
    let job = tenants.job(ALL, TIGHT, "");
    let targets = Target::all(&job);
    job.rewrite(&format!("scan.incremental.snapshot.chunk.size = 10\n{}{FILE_SINK}", logged(&targets)));
    let mut faults = ["kill", "cut", "lose", "restore"].repeat(setting("LSNPIPE_TEST_TENANT_FAULTS", 1) as usize);
    fastrand::Rng::with_seed(setting("LSNPIPE_TEST_SEED", 1)).shuffle(&mut faults);
    under_writes(&tenants, || {
        let first = job.start();
        first.logs("snapshot done");
        first.stop(Signal::KILL);
        let mut host = job.start();
        progresses(&host);
        job.cli(&["backup", "p.toml", "saved"]).ok().says(&["4 of its databases"]);
        for fault in faults {
            progresses(&host);
            if fault == "cut" {
                tenants.0.sim().cut_connections();
                continue;
            }
            host.stop(Signal::KILL);
            if fault != "kill" {
                job.lose_state();
                let from = if fault == "restore" { &["--from", "saved"][..] } else { &[] };
                job.cli(&[&["recover", "p.toml"], from].concat()).ok();
            }
            host = job.start();
        }
        progresses(&host);
    });
    job.catch_up();
    assert_each_row_once(&tenants, &targets);
    for name in FOUR {
        let own = job.filed_by_all().into_iter().filter(|event| event["source"]["db"] == name);
        let mut ids: Vec<_> = own.map(|event| event["after"]["id"].as_i64().unwrap()).collect();
        ids.sort();
        assert_eq!(
            Vec::from_iter(ids.iter().map(i64::to_string)),
            tenants.run(name, "SELECT id FROM item ORDER BY id")
        );
        let status = job.status();
        let own = unit(&status, name);
        assert!(copies(own).iter().all(|copy| copy.ends_with(" complete")), "{}", own["copies"]);
    }
}

#[test]
fn damaged_state_of_one_database_stops_only_that_one_and_is_recovered_alone() {
    let tenants = Tenants::new(&FOUR, 1);
    let job = tenants.job(ALL, TIGHT, "");
    let targets = [Target::sqlite(&job)];
    job.rewrite(&logged(&targets));
    job.catch_up();
    job.write("p.state/units/t2/state.db", "not a database, and long enough to be read as the header of one");
    insert_in_each(&tenants, 2);
    let host = job.start();
    assert!(host.part("t2", "paused")["cause"].as_str().unwrap().contains("can't open the state file"));
    wait_for("the others", || targets[0].run("SELECT COUNT(*) FROM item") == ["7"]);
    host.stop(Signal::TERM).ok();
    std::fs::remove_dir_all(job.path("p.state/units/t2")).unwrap();
    let refused = job.attempt(&[]).fails(1, &["the database t2", "receipt that the state file doesn't know"]);
    job.paste(&refused.stderr, "recover").ok();
    job.catch_up();
    assert_each_row_once(&tenants, &targets);
}

#[test]
fn backup_brings_back_a_swap_for_every_database() {
    let tenants = Tenants::new(&FOUR, 0);
    let job = tenants.job(ALL, TIGHT, &format!("{MASK}{KEYED_BY_DATABASE}{LITE}"));
    job.catch_up();
    job.cli(&HIDE_NAME).ok();
    job.cli(&["backup", "p.toml", "."]).fails(1, &["is not a backup of many databases"]);
    job.cli(&["backup", "p.toml", "saved"]).ok();
    job.lose_state();
    job.cli(&["recover", "p.toml", "--from", "saved"]).ok();
    insert_in_each(&tenants, 1);
    job.catch_up();
    assert_eq!(
        Target::sqlite(&job).run("SELECT COUNT(*), COUNT(CASE WHEN name = tenant THEN 1 END) FROM item"),
        ["4|0"]
    );
}

#[test]
fn standby_takes_every_database_from_a_frozen_host_and_gives_them_back() {
    let tenants = Tenants::new(&FOUR, 1);
    let job = tenants.job(ALL, &format!("standby = {{ timeout = '3s', database = 'shop' }}\n{TIGHT}"), "");
    let targets = Target::all(&job);
    job.rewrite(&logged(&targets));
    under_writes(&tenants, || {
        let first = job.standby("a");
        progresses(&first);
        let second = job.standby("b");
        second.logs("standing by");
        // A frozen host would keep SQLite's one lock.
        wait_for("a moment between commits", || {
            first.signal(Signal::CONT);
            std::thread::sleep(std::time::Duration::from_millis(7));
            first.freeze();
            !targets.iter().any(Target::is_locked)
        });
        progresses(&second);
        first.signal(Signal::CONT);
        first.end().fails(1, &["another host has taken over"]);
        let first = job.standby("a");
        first.logs("standing by");
        second.stop(Signal::KILL);
        progresses(&first);
        first.stop(Signal::TERM).ok();
    });
    job.attempt(&["state-dir=a"]).ok();
    assert_each_row_once(&tenants, &targets);
}

#[test]
fn standby_refuses_what_it_could_not_take_over() {
    let tenants = Tenants::new(&FOUR[..1], 1);
    let job = tenants.job(ALL, "", LITE);
    job.standby("a").end().fails(2, &["needs standby.database"]);
    let job = job.with("standby.database = 'shop'", FILE_SINK);
    job.standby("a").end().fails(2, &["the sink file doesn't"]);
    job.rewrite(&format!("{KEYED_BY_DATABASE}{LITE}"));
    job.catch_up();
    job.standby("a").logs("has run without --standby");
}
