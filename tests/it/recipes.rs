//! Each file in `examples/pipelines` does what it says, with only its addresses changed.

use std::sync::{Arc, Mutex};

use rdkafka::Message;
use regex::Regex;

use crate::kafka::Kafka;
use crate::registry::Registry;
use crate::support::*;

const SHOP: &str = "
    CREATE TABLE customers (id int PRIMARY KEY, name nvarchar(100), email varchar(200), phone varchar(30))
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, total decimal(10, 2), placed datetime2(3))
    INSERT customers VALUES (1, 'Ada', 'ada@example.com', '555-0101')
    INSERT orders VALUES (1, 1, 19.90, '2026-01-05T09:30:00')";

fn shop() -> Arc<Db> {
    Db::new(SHOP, &["customers", "orders"])
}

fn example(name: &str) -> String {
    std::fs::read_to_string(project("examples/pipelines").join(name)).unwrap()
}

fn imported(name: &str) -> String {
    Job::offline().cli(&["import", project("examples/pipelines").join(name).to_str().unwrap()]).ok().stdout
}

/// It reads this database, and writes to `copy.db` in place of a server.
fn recipe(db: &Db, text: &str) -> Job {
    let job = Job::new(db, "", "");
    let mut file: toml::Table =
        Regex::new(r#""(postgres|mysql)://.*""#).unwrap().replace(text, "'sqlite://copy.db'").parse().unwrap();
    let mut ours = job.source.parse::<toml::Table>().unwrap()["source"].as_table().unwrap().clone();
    ours.remove("table-name");
    ours.retain(|key, _| key != "database-name" || file["source"].get("database-pattern").is_none());
    file["source"].as_table_mut().unwrap().extend(ours);
    job.write("p.toml", file.to_string());
    job
}

#[test]
fn mysql_copy_follows_the_source() {
    let db = shop();
    let job = recipe(&db, &example("mysql-copy.toml"));
    job.catch_up();
    db.run("UPDATE orders SET total = 25");
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT name, total FROM customers, orders"), ["Ada|25.00"]);
}

#[test]
fn warehouse_history_answers_the_query_in_its_comment() {
    let (db, text) = (shop(), example("warehouse-history.toml"));
    let job = recipe(&db, &text);
    job.catch_up();
    db.run("UPDATE orders SET total = 25");
    job.catch_up();
    let query = text.lines().find_map(|line| line.strip_prefix("#   ")).unwrap().replace('*', "total");
    let at = |year: &str| Target::sqlite(&job).run(&query.replace("2026", year));
    assert_eq!([at("2000"), at("9000")], [["19.90"], ["25.00"]]);
}

#[test]
fn masked_copy_holds_no_contact_details_and_masks_again_when_its_key_changes() {
    let db = shop();
    let job = recipe(&db, &example("masked-copy.toml"));
    job.catch_up();
    let row = || Target::sqlite(&job).run("SELECT * FROM customers").concat();
    let (first, masked) = (row(), Regex::new(r"^1\|[0-9a-f]{64}\|\*{4}0101$").unwrap());
    job.attempt(&["plugin.hash-email.config.key=another"]).ok();
    assert!(masked.is_match(&first) && masked.is_match(&row()) && row() != first, "{first} {}", row());
    assert!(!job.state_holds("ada@example.com"));
}

#[test]
fn tenants_share_tables_and_a_resync_of_one_leaves_the_other() {
    let tenants = Tenants::new(&[], 0);
    ["tenant_1", "tenant_2", "other"].iter().for_each(|name| tenants.create_with(name, SHOP, &["customers", "orders"]));
    let job = recipe(&tenants.0, &example("tenants.toml"));
    job.catch_up();
    job.cli(&["resync", "p.toml", "--database", "tenant_1"]).ok();
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT tenant, id FROM orders ORDER BY 1"), ["tenant_1|1", "tenant_2|1"]);
}

#[test]
fn masked_csv_hides_contact_details() {
    let db = shop();
    let job = recipe(&db, &example("masked-csv.toml"));
    job.catch_up();
    let text = String::from_utf8(job.files().remove(0).1).unwrap();
    assert!(Regex::new(r#"read,1,"Ada","[0-9a-f]{64}","\*{4}0101""#).unwrap().is_match(&text), "{text}");
}

#[test]
fn lake_gets_each_tables_changes() {
    let db = shop();
    let job = recipe(&db, &example("lake.toml"));
    job.catch_up();
    db.run("UPDATE orders SET total = 25");
    job.catch_up();
    assert_eq!(operations(&job.changelog("customers")), ["read 1"]);
    assert_holds(&replayed(&job.changelog("orders")), &db, "orders", "id, total");
}

#[test]
fn webhook_gets_only_new_large_orders() {
    let (db, runtime, posted) = (shop(), tokio::runtime::Runtime::new().unwrap(), Arc::new(Mutex::new(String::new())));
    let (listener, kept) = (runtime.block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap(), posted.clone());
    let address = listener.local_addr().unwrap().to_string();
    let keep = move |body: String| async move { kept.lock().unwrap().push_str(&body) };
    runtime.spawn(axum::serve(listener, axum::Router::new().route("/orders", axum::routing::post(keep))).into_future());
    let job = recipe(&db, &example("webhook.toml").replace("https:", "http:").replace("hooks.example.com", &address));
    job.catch_up();
    db.run("INSERT orders (id, total) VALUES (2, 99.99), (3, 100)");
    job.catch_up();
    assert_eq!(brief(&json_lines(&posted.lock().unwrap())), ["c3"]);
}

/// Runs it, and returns the value of its one order.
fn order_on_kafka(text: &str) -> Vec<u8> {
    let (db, kafka) = (shop(), Kafka::start());
    let text = text.replace("localhost:9092", &kafka.brokers).replace("\"erp\"", &format!("{:?}", kafka.prefix));
    let receipts = format!("sink.0.config.receipt-topic={}-receipts", kafka.prefix);
    recipe(&db, &text).attempt(&[&receipts]).ok();
    let [order] = &kafka.raw(&format!("{}.{}.dbo.orders", kafka.prefix, db.name))[..] else { panic!("not one order") };
    order.payload().unwrap().into()
}

#[test]
fn kafka_gets_debeziums_json_from_the_recipe_and_from_the_imported_connector() {
    let [own, theirs] = [example("kafka.toml"), imported("debezium-connector.json")]
        .map(|text| serde_json::from_slice::<Value>(&order_on_kafka(&text)).unwrap());
    assert_eq!([&own["after"]["total"], &theirs["payload"]["after"]["total"]], ["19.90"; 2]);
}

#[test]
fn kafka_worker_keeps_a_masked_copy_of_what_the_kafka_recipe_sends() {
    let (db, kafka, worker) = (shop(), Kafka::start(), Job::offline());
    let ours = |name: &str| {
        let text =
            example(name).replace("localhost:9092", &kafka.brokers).replace("\"erp", &format!("\"{}", kafka.prefix));
        text.replace(".shop.", &format!(".{}.", db.name)).replace("\"warehouse\"", &format!("'{}'", kafka.prefix))
    };
    let receipts = format!("config.receipt-topic = '{}-receipts'", kafka.prefix);
    recipe(&db, &(ours("kafka.toml") + &receipts)).catch_up();
    let server = Regex::new(r#""postgres://.*""#).unwrap();
    worker.write("p.toml", &*server.replace(&ours("kafka-worker.toml"), "'sqlite://copy.db'"));
    worker.cli(&["check", "p.toml"]).ok();
    worker.catch_up();
    assert_eq!(Target::sqlite(&worker).run("SELECT name, email, total FROM customers, orders"), ["Ada|***|19.90"]);
}

#[test]
fn kafka_avro_registers_its_envelope() {
    let registry = Registry::start();
    let address = format!("reader:hush@{}", registry.address);
    let value = order_on_kafka(&example("kafka-avro.toml").replace("localhost:8081", &address));
    let (subject, schema, _) = registry.open(Some(&value));
    assert!(subject.ends_with(".dbo.orders-value") && schema["name"] == "Envelope", "{subject} {schema}");
}

#[test]
fn flink_job_copies_large_orders() {
    let db = shop();
    db.run("INSERT orders (id, total) VALUES (2, 240)");
    let job = recipe(&db, &imported("flink-job.sql"));
    job.catch_up();
    assert_eq!(Target::sqlite(&job).run("SELECT id, total FROM large_orders"), ["2|240.00"]);
}
