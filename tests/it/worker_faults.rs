//! Workers on a real broker and a real PostgreSQL. `tests/outside/workers` starts those and runs these.

use std::time::Duration;

use rustix::process::Signal;

use crate::kafka::Kafka;
use crate::support::*;
use crate::workers::{TYPED, debezium, worker};

const ROWS: usize = 200;

fn delivered(host: &Host) -> u64 {
    host.status().and_then(|status| status["sinks"][0]["events"].as_u64()).unwrap_or(0)
}

#[test]
#[ignore = "needs tests/outside/workers"]
fn three_workers_killed_frozen_and_started_at_random_leave_postgresql_equal_to_the_source() {
    let (seed, faults) = (setting("LSNPIPE_TEST_SEED", 1), setting("LSNPIPE_TEST_FAULTS", 9));
    let (db, kafka) = (Db::new(&Writers::schema(ROWS), &Writers::TABLES), Kafka::start());
    let reader = Job::new(&db, "plain, pair", &format!("{TYPED}{}config.create.partitions = 3", kafka.sink()));
    let (reading, job) = (reader.streaming(), worker(&kafka, ""));
    let postgres = Target::all(&job).into_iter().find(|target| target.name == "postgres").unwrap();
    let log = postgres.sink().replace("'postgres'", "'log'") + "config = { mode = 'changelog', schema = 'log' }\n";
    job.rewrite(&(postgres.sink() + &log));

    let (writers, mut random) =
        (Writers::start(&db, seed, ROWS, Duration::from_millis(100)), fastrand::Rng::with_seed(seed));
    let mut workers: Vec<_> = (0..3).map(|at| job.start_in(&format!("w{at}"))).collect();
    let progress = |workers: &[Host]| {
        let before: Vec<_> = workers.iter().map(delivered).collect();
        wait_for("a delivery", || workers.iter().zip(&before).any(|(host, before)| delivered(host) > *before));
    };
    for fault in 0..faults {
        let at = random.usize(..3);
        progress(&workers[at..=at]);
        if fault == faults / 2 {
            db.run("ALTER TABLE plain ADD extra int");
            db.enable("plain", ", @capture_instance = N'dbo_plain_v2'");
            db.run("UPDATE plain SET extra = id");
        }
        let (mut victim, kind) = (workers.swap_remove(at), (fault + seed) % 3);
        assert!(!victim.has_ended(), "{}", victim.log());
        println!("fault {fault}: {}", ["a freeze", "a kill", "a stop"][kind as usize]);
        if kind == 0 {
            victim.freeze();
            // The others have taken all six partitions, whatever locks it held.
            let streams = |status: Value| {
                let units = status["units"].as_array().unwrap().iter();
                units.filter(|unit| unit["source"]["phase"] == "stream").count()
            };
            wait_for("a takeover", || workers.iter().filter_map(Host::status).map(streams).sum::<usize>() == 6);
            progress(&workers);
            victim.signal(Signal::CONT);
            workers.push(victim);
            continue;
        }
        let outcome = victim.stop(if kind == 1 { Signal::KILL } else { Signal::TERM });
        assert!(kind == 1 || outcome.code == Some(0), "{}", outcome.stderr);
        workers.push(job.start_in(&format!("after{fault}")));
    }
    progress(&workers);
    drop(writers);
    reading.stop(Signal::TERM).ok();
    reader.catch_up();
    workers.into_iter().for_each(|host| _ = host.stop(Signal::TERM).ok());
    job.catch_up();

    for (table, more) in [("plain", ", extra"), ("pair", "")] {
        let query = format!("SELECT id, code, part, qty{more} FROM {table} ORDER BY id");
        let cells =
            |row: Vec<Option<String>>| Vec::from_iter(row.into_iter().map(|cell| cell.unwrap_or("NULL".into())));
        assert_eq!(postgres.run(&query), Vec::from_iter(db.run(&query).into_iter().map(|row| cells(row).join("|"))));
        // A mirror would hide a repeat.
        let events =
            kafka.read(&format!("{}.dbo.{table}", db.name)).iter().filter(|(.., value)| !value.is_null()).count();
        let counts = postgres.run(&format!("SELECT count(*), count(DISTINCT (_lsn, _op, id)) FROM log.{table}"));
        assert_eq!(counts, [format!("{events}|{events}")]);
        println!("{table}: {events} events, each once");
    }
}

#[test]
#[ignore = "needs tests/outside/workers"]
fn topic_that_is_recreated_under_a_frozen_worker_stops_it() {
    let mut kafka = Kafka::start();
    let (topic, job) = (debezium(&kafka, 1), worker(&kafka, LITE));
    topic.insert(0, 1);
    let host = job.start();
    host.until("the row", |status| status["sinks"][0]["events"] == 1);
    host.freeze();
    kafka.delete(&topic.topic);
    let topic = debezium(&kafka, 1);
    (2..5).for_each(|id| topic.insert(0, id));
    host.signal(Signal::CONT);
    host.end().fails(1, &["was deleted and created again"]);
}

#[test]
#[ignore = "needs tests/outside/workers"]
fn worker_logs_in_with_scram_over_tls_and_writes_a_topic_of_its_own() {
    let (kafka, variable) = (Kafka::start(), |name| std::env::var(format!("LSNPIPE_TEST_KAFKA_{name}")).unwrap());
    let topic = debezium(&kafka, 2);
    (0..2).for_each(|id| topic.insert(id, id));
    let out = format!("{}-out", kafka.prefix);
    let job = Job::worker(&variable("SASL"), &kafka.prefix, &format!("{}config.topic = '{out}'", kafka.sink()));
    let attempt = |password: &str| {
        let login = ["security.protocol=SASL_SSL", "sasl.mechanism=SCRAM-SHA-512", "sasl.username=app"];
        let more = [format!("sasl.password={password}"), format!("ssl.ca.location={}", variable("CERTIFICATE"))];
        let settings = login.into_iter().chain(more.iter().map(String::as_str)).map(|one| format!("brokers.{one}"));
        job.attempt(&Vec::from_iter(settings).iter().map(String::as_str).collect::<Vec<_>>())
    };
    assert!(!attempt("hush-wrong").fails(1, &["uthentication", "`brokers`"]).stderr.contains("hush"));
    attempt("app-secret").ok();
    job.lose_state();
    topic.insert(0, 2);
    attempt("app-secret").ok();
    assert_eq!(kafka.raw(&out).len(), 3);
}
