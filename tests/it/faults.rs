//! Seeded faults against the real binary. `LSNPIPE_TEST_FAULTS` says how many, and `LSNPIPE_TEST_SEED` which.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::process::{Resource, Rlimit, Signal, prlimit};

use crate::support::*;

struct Run {
    db: Arc<Db>,
    job: Job,
    host: Host,
    targets: Vec<Target>,
    /// A mirror and a changelog, where there is a catalog.
    icebergs: Vec<Iceberg>,
    writers: Writers,
    random: fastrand::Rng,
    instance: String,
    has_swapped: bool,
}

type Fault = fn(&mut Run);

const FAULTS: [(&str, Fault); 15] = [
    ("kill -9", |run| run.restart(Signal::KILL)),
    ("stop", |run| run.restart(Signal::TERM)),
    ("deleted state folder", |run| run.lose_state(&[])),
    ("restored backup", |run| {
        // No receipt vouches for a stale copy, so one that the backup has as loading would rightly be read again.
        if run.has_swapped {
            run.await_snapshot();
        }
        run.job.cli(&["backup", "p.toml", "backup"]).ok();
        run.lose_state(&["--from", "backup"]);
    }),
    ("cut connections", |run| run.db.sim().cut_connections()),
    ("frozen connections", |run| run.db.sim().freeze_connections()),
    ("stopped capture", |run| {
        run.db.run("EXEC sys.sp_cdc_stop_job");
        run.let_writers_work();
        run.db.run("EXEC sys.sp_cdc_start_job");
    }),
    ("full disk", |run| {
        prlimit(
            Some(run.host.pid()),
            Resource::Fsize,
            Rlimit { current: Some(run.random.u64(..200_000)), maximum: None },
        )
        .unwrap();
        run.host.until("a failure", |status| status["health"] != "flowing" && status["health"] != "idle");
        run.host.logs("ree some space");
        run.restart(Signal::KILL);
    }),
    ("dead sinks", |run| {
        // The file sink can't commit while a folder has its draft's name.
        let draft = run.job.path("out/.p.file.receipt.new");
        wait_for("the draft's name", || std::fs::create_dir(&draft).is_ok());
        run.targets.iter().for_each(|target| target.set_up(false));
        run.icebergs.iter().for_each(|catalog| catalog.proxy.set_up(false));
        run.host.until("a failure", |status| status["health"] == "sink-blocked");
        run.let_writers_work();
        std::fs::remove_dir(draft).unwrap();
        run.targets.iter().for_each(|target| target.set_up(true));
        run.icebergs.iter().for_each(|catalog| catalog.proxy.set_up(true));
    }),
    ("swap", |run| {
        let config = json!({"condition": format!("id > -{}", run.random.u32(1..))}).to_string();
        run.job.cli(&["plugin", "swap", "p.toml", "where", "where", "--config", &config]).ok();
        run.has_swapped = true;
    }),
    ("large transaction", |run| _ = run.db.run("UPDATE pair SET qty = ISNULL(qty, 0) + 1")),
    ("schema change", Run::add_column),
    ("paused sink", |run| {
        let copy = Target::sqlite(&run.job);
        copy.run("CREATE UNIQUE INDEX picky ON side (note)");
        run.db
            .run("INSERT side SELECT MAX(id) + 1, 'twin' FROM side; INSERT side SELECT MAX(id) + 1, 'twin' FROM side");
        run.host.part("sqlite", "paused");
        run.others_go_on();
        copy.run("DROP INDEX picky");
        run.db.run("DELETE side WHERE note = 'twin'");
        run.resume("sqlite");
        run.settle();
    }),
    ("paused table", |run| {
        run.db
            .run("EXEC sys.sp_cdc_disable_table 'dbo', 'side', 'all'; INSERT side SELECT MAX(id) + 1, NULL FROM side");
        run.host.part("dbo.side", "paused");
        run.others_go_on();
        run.db.enable("side", "");
        run.resume("dbo.side");
        run.settle();
    }),
    ("paused plugin", |run| {
        let id = run.db.scalar("SELECT MAX(id) + 1 FROM side");
        let config = json!({"condition": format!("1 / (id - {id}) < 9")}).to_string();
        run.job.cli(&["plugin", "swap", "p.toml", "side", "where", "--config", &config]).ok();
        run.db.run(&format!("INSERT side VALUES ({id}, NULL)"));
        run.host.part("side", "paused");
        run.host.until("the sinks to drain", |status| {
            status["sinks"].as_array().unwrap().iter().all(|sink| sink["behind"] == 0)
        });
        run.job.cli(&["plugin", "rollback", "p.toml", "side"]).ok();
        run.others_go_on();
    }),
];

impl Run {
    fn restart(&mut self, signal: Signal) {
        self.host.signal(signal);
        wait_for("the host to end", || self.host.has_ended());
        self.start();
    }

    fn start(&mut self) {
        self.host = self.job.start();
        self.host.until("the start", |status| status["source"]["phase"] != "starting");
    }

    fn await_snapshot(&self) {
        // On a loaded machine, its tiny chunks can take longer than one wait allows.
        let progress = |status: &Value| {
            let tables = status["source"]["tables"].as_object().unwrap().values();
            (status["source"]["phase"] == "stream", Vec::from_iter(tables.map(|it| it["rows_snapshotted"].clone())))
        };
        let mut last = (false, Vec::new());
        while !last.0 {
            last = progress(&self.host.until("the snapshot to go on", |status| progress(status) != last));
        }
    }

    fn lose_state(&mut self, flags: &[&str]) {
        // No receipt can say how far a snapshot had got, and an earlier fault may have dropped a capture instance.
        self.await_snapshot();
        // A sink that is busy, or chooses when to commit, is never level with the writers. It need only get past now.
        let began = Instant::now();
        for at in 0..self.targets.len() + self.icebergs.len() + 2 {
            wait_for("a sink to catch up", || {
                let (waited, sink) = (began.elapsed().as_secs_f64(), &self.host.status().unwrap()["sinks"][at]);
                sink["behind"] == 0 || sink["freshness_seconds"].as_f64().is_some_and(|age| age < waited)
            });
        }
        // The file falls behind the others.
        let draft = self.job.path("out/.p.file.receipt.new");
        wait_for("the draft's name", || std::fs::create_dir(&draft).is_ok());
        self.let_writers_work();
        self.host.signal(Signal::KILL);
        wait_for("the host to end", || self.host.has_ended());
        std::fs::remove_dir(draft).unwrap();
        self.job.lose_state();
        self.job.cli(&[&["recover", "p.toml"], flags].concat()).ok();
        self.start();
    }

    fn let_writers_work(&mut self) {
        self.writers.await_commits(self.random.usize(..20));
    }

    fn others_go_on(&self) {
        let filed = |status: &Value| status["sinks"][0]["events"].as_u64().unwrap();
        let before = filed(&self.host.status().unwrap());
        self.host.until("more events in the file", |status| filed(status) > before + 10);
    }

    fn resume(&self, part: &str) {
        self.job.cli(&["resume", "p.toml", part]).ok();
        self.host.part(part, "running");
    }

    /// Waits until SQLite has what the source has of `side`.
    fn settle(&self) {
        let (query, copy) =
            ("SELECT CONCAT(COUNT(*), ' ', MAX(id), ' ', COUNT(note)) FROM side", Target::sqlite(&self.job));
        let mark = self.db.scalar("INSERT side SELECT MAX(id) + 1, NULL FROM side; SELECT MAX(id) FROM side");
        wait_for(&format!("row {mark} of side"), || copy.run(query) == [self.db.scalar(query)]);
    }

    fn add_column(&mut self) {
        let new = format!("v{}", self.random.u32(..));
        self.db.run(&format!("ALTER TABLE plain ADD {new} int"));
        self.db.enable("plain", &format!(", @capture_instance = N'{new}'"));
        let state = rusqlite::Connection::open(self.job.path("p.state/state.db")).unwrap();
        wait_for("the switch to be stored", || {
            state.query_row("SELECT 1 FROM tables WHERE state ->> '$.instance.name' = ?", [&new], |_| Ok(())).is_ok()
        });
        self.db.run(&format!(
            "EXEC sys.sp_cdc_disable_table 'dbo', 'plain', '{}'",
            std::mem::replace(&mut self.instance, new)
        ));
    }
}

#[test]
fn faults_lose_repeat_and_change_nothing() {
    let (count, seed) = (setting("LSNPIPE_TEST_FAULTS", 45), setting("LSNPIPE_TEST_SEED", 1));
    let rows = setting("LSNPIPE_TEST_FAULT_ROWS", 1500) as usize;
    // `side` is where the failures that pause a part are caused.
    let schema =
        Writers::schema(rows) + "CREATE TABLE side (id int PRIMARY KEY, note varchar(9)); INSERT side VALUES (1, NULL)";
    let db = Db::simulated(&schema, &["side", "plain", "pair"], |settings| settings.slice_rows = 100);
    let job = Job::new(&db, "side,plain,pair", "").with(PAUSING, "");
    let (mut targets, mut in_modes) = (Target::all(&job), String::new());
    let (mirrors, kinds) = (Target::sinks(&targets), targets.len());
    for mode in ["soft-delete", "history", "changelog"] {
        for target in Target::named(&job, mode) {
            in_modes += &format!("{}tables = 'plain,pair'\nconfig.mode = '{mode}'\n", target.sink());
            targets.push(target);
        }
    }
    let (icebergs, rolls) = (
        Vec::from_iter([(); 2].iter().flat_map(|()| Iceberg::if_there())),
        "config.roll-time = '1s'\nconfig.roll-size = '64KB'\n",
    );
    let mut lakes = format!("{PARQUET_SINK}tables = 'plain,pair'\n{rolls}");
    for (catalog, mode) in icebergs.iter().zip(["mirror", "changelog"]) {
        lakes += &format!("{}config.mode = '{mode}'\n{rolls}", catalog.sink(&format!("iceberg-{mode}")));
    }
    job.rewrite(&format!(
        "read-timeout = '1s'\nsnapshot-first = 'side'\nscan.incremental.snapshot.chunk.size = 2\n\
         [[plugin]]\nuse = 'where'\nconfig.condition = 'id > -1'\n[[plugin]]\nname = 'side'\nuse = 'where'\ntables = 'side'\nconfig.condition = 'id > 0'\n{FILE_SINK}tables = 'plain,pair'\n\
         {mirrors}{in_modes}{lakes}"
    ));
    // On two cores, a debug build with sinks on every server would never catch up with faster writers.
    let pause = Duration::from_millis(20) * kinds as u32;
    let (host, writers) = (job.start(), Writers::start(&db, seed, rows, pause));
    host.until("the start", |status| status["source"]["phase"] != "starting");
    host.until("the tables", |status| status["sinks"].as_array().unwrap().iter().all(|sink| sink["events"] != 0));
    let mut run = Run {
        db,
        job,
        host,
        targets,
        icebergs,
        writers,
        random: fastrand::Rng::with_seed(seed),
        instance: "dbo_plain".into(),
        has_swapped: false,
    };

    let (mut deck, mut dealt) = (Vec::new(), BTreeMap::<_, u32>::new());
    for _ in 0..count {
        if deck.is_empty() {
            deck.extend(FAULTS);
            run.random.shuffle(&mut deck);
        }
        let (name, fault) = deck.pop().unwrap();
        assert!(!run.host.has_ended(), "the host stopped by itself after {dealt:?}");
        *dealt.entry(name).or_default() += 1;
        fault(&mut run);
        run.let_writers_work();
    }

    let Run { db, job, host, targets, icebergs, writers, .. } = run;
    drop(writers);
    host.stop(Signal::TERM).ok();
    job.catch_up();
    let events = job.filed();
    Replica::of(&events).assert_exact(&db);
    assert_eq!(job.cli(&["verify", "p.toml"]).ok().stdout.matches("identical").count(), (3 + 3 * 2) * kinds);
    // An event that was lost or repeated and then overwritten would show only here.
    let versions = events.iter().filter(|event| !event["after"].is_null() && event["after"] != event["before"]).count();
    for (targets, count) in targets[2 * kinds..].chunks(kinds).zip([versions, events.len()]) {
        let rows = "SELECT (SELECT COUNT(*) FROM plain) + (SELECT COUNT(*) FROM pair)";
        targets.iter().for_each(|target| assert_eq!(target.run(rows), [count.to_string()], "{}", target.sink()));
    }
    Writers::TABLES.iter().for_each(|table| assert_logs(&job.changelog(table), &events, table));
    if let [mirror, changelog] = &icebergs[..] {
        for table in Writers::TABLES {
            assert_holds(&mirror.rows(table), &db, table, "id, code, part, qty");
            assert_logs(&in_sequence(changelog.rows(table)), &events, table);
        }
        assert_holds(&mirror.rows("side"), &db, "side", "id, note");
        assert_holds(&replayed(&in_sequence(changelog.rows("side"))), &db, "side", "id, note");
    }
    println!(
        "seed {seed}: {count} faults, {} events, the file, Parquet, {} Iceberg sinks and {} databases exact: {dealt:?}",
        events.len(),
        icebergs.len(),
        targets.len()
    );
}

/// Freezes a host at a moment when it has no SQLite file locked, which no takeover could end.
fn freeze(host: &Host, targets: &[Target]) {
    wait_for("a moment between commits", || {
        host.freeze();
        let holds_lock = targets.iter().any(Target::is_locked);
        holds_lock.then(|| host.signal(Signal::CONT)).is_none()
    });
}

#[test]
fn takeovers_lose_repeat_and_change_nothing() {
    let (count, seed) = (setting("LSNPIPE_TEST_FAULTS", 45).div_ceil(8), setting("LSNPIPE_TEST_SEED", 1));
    let db = Db::simulated(&Writers::schema(200), &Writers::TABLES, |_| {});
    let job = Job::new(&db, "plain,pair", "").with(QUICK_TAKEOVER, "");
    let (mut targets, logs) = (Target::all(&job), Target::named(&job, "log"));
    let in_mode: String = logs.iter().map(|log| log.sink() + "config.mode = 'changelog'\n").collect();
    job.rewrite(&(Target::sinks(&targets) + &in_mode));
    let kinds = logs.len();
    targets.extend(logs);
    // A pipeline that meets no fault says how many events there were.
    let (witness, mut host) = (Job::new(&db, "plain,pair", ""), job.standby("0"));
    let mut events = witness.catch_up().len();
    let is_complete = |status: &Value| copies(status).iter().filter(|it| it.ends_with("complete")).count() == 4 * kinds;
    host.until("the snapshot", is_complete);
    let (writers, mut random) =
        (Writers::start(&db, seed, 200, Duration::from_millis(20)), fastrand::Rng::with_seed(seed));

    let mut deck = Vec::new();
    for turn in 1..=count {
        let sinks = |status: &Value| status["sinks"].as_array().unwrap().clone();
        host.until("every sink to commit", |status| sinks(status).iter().all(|sink| sink["events"] != 0));
        writers.await_commits(random.usize(10..30));
        if deck.is_empty() {
            deck.extend([Signal::KILL, Signal::TERM, Signal::STOP]);
            random.shuffle(&mut deck);
        }
        // The next host has no state, or what it had two turns ago.
        let (signal, folder) = (deck.pop().unwrap(), (turn % 2).to_string());
        if random.bool() {
            let _ = std::fs::remove_dir_all(job.path(&folder));
        }
        if signal == Signal::STOP {
            freeze(&host, &targets)
        } else {
            host.signal(signal)
        }
        let old = std::mem::replace(&mut host, job.standby(&folder));
        assert!(is_complete(&host.until("the takeover", |status| status["source"]["phase"] == "stream")));
        let ended = old.stop(Signal::CONT);
        if signal == Signal::STOP {
            ended.fails(1, &["another host has taken over"]);
        }
    }

    drop(writers);
    host.stop(Signal::TERM).ok();
    job.cli(&["run", "p.toml", "--standby", "--until-caught-up"]).ok();
    events += witness.catch_up().len();
    assert_eq!(job.cli(&["verify", "p.toml"]).ok().stdout.matches("identical").count(), 4 * kinds);
    let rows = "SELECT (SELECT COUNT(*) FROM plain) + (SELECT COUNT(*) FROM pair)";
    targets[kinds..].iter().for_each(|log| assert_eq!(log.run(rows), [events.to_string()], "{}", log.name));
    println!("seed {seed}: {count} takeovers, {events} events, {} databases exact", targets.len());
}
