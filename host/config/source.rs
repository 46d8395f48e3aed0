//! `[source]`, under Flink CDC's and Debezium's option names. Every option takes effect or is refused.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use sqlparser::dialect::MsSqlDialect;
use sqlparser::tokenizer::{Token, Tokenizer};

use super::section::Section;
use super::server::server;
use crate::event::{Kind, Lsn, split_outside_brackets};
use crate::json::{BinaryMode, DecimalMode, Json, TimeMode};
use crate::source::{FenceChoice, Isolation, Options, Selection, Startup, named_zone};
use crate::text::shell_word;

const SNAPSHOT: &str = "scan.incremental.snapshot";

/// Options that bound what lsnpipe's design already bounds.
const NEEDLESS: [(&str, &str); 13] = [
    ("debezium.snapshot.fetch.size", "rows are streamed, and batches are bounded by bytes"),
    ("debezium.query.fetch.size", "rows are streamed, and batches are bounded by bytes"),
    ("debezium.max.iteration.transactions", "windows are bounded by bytes"),
    ("debezium.data.query.mode", "change tables are always read directly"),
    ("scan.incremental.close-idle-reader.enabled", "snapshot connections always close when the snapshot ends"),
    (
        "scan.incremental.snapshot.metadata.release.enabled",
        "the state holds one frontier a table, not a record of each chunk",
    ),
    ("chunk-meta.group.size", "the state holds one frontier a table, not a record of each chunk"),
    ("scan.incremental.snapshot.unbounded-chunk-first.enabled", "a chunk that outgrows memory spills to disk"),
    ("scan.snapshot.fetch.size", "rows are streamed, and batches are bounded by bytes"),
    ("debezium.max.batch.size", "rows are streamed, and batches are bounded by bytes"),
    ("debezium.max.queue.size", "the outbox is the queue; see outbox.limit"),
    ("connection.pool.size", "there is one connection for the stream and one for each snapshot reader"),
    ("debezium.snapshot.locking.mode", "the snapshot takes no table locks"),
];

/// What is missing is reported only after what is misspelt, which is usually the cause.
pub fn read(section: &mut Section, base: &Path, label: &str) -> Result<(Options, Json, Vec<String>)> {
    section.choice("connector", &super::worker::CONNECTORS[..1])?;
    let mut remarks = Vec::new();
    for (key, why) in NEEDLESS {
        remarks.extend(section.text(key)?.map(|_| format!("{key} is accepted and not needed: {why}")));
    }
    let (server, selection, startup) = (server(section, base)?, selection(section)?, startup(section)?);
    let skipped = section.list("debezium.skipped.operations")?.unwrap_or_default();
    let kinds = [
        ("c", Some(Kind::Insert)),
        ("u", Some(Kind::UpdateAfter)),
        ("d", Some(Kind::Delete)),
        ("t", None),
        ("none", None),
    ];
    if skipped.iter().any(|letter| kinds.iter().all(|(known, _)| known != letter)) {
        return Err(section.error("debezium.skipped.operations", "it takes c, u, d, t or none"));
    }
    let json = json(section, !skipped.iter().any(|letter| letter == "t"))?;
    let fences = [
        ("auto", FenceChoice::Auto),
        ("marker", FenceChoice::Marker),
        ("scan", FenceChoice::Scan),
        ("none", FenceChoice::None),
    ];
    let fence = match (
        section.choice(&format!("{SNAPSHOT}.fence"), &fences)?,
        section.flag(&format!("{SNAPSHOT}.backfill.skip"))?,
    ) {
        (Some(FenceChoice::Marker | FenceChoice::Scan), Some(true)) => {
            return Err(section
                .error(&format!("{SNAPSHOT}.backfill.skip"), "it means no fence, and a fence is chosen. Remove one"));
        }
        (_, Some(true)) => FenceChoice::None,
        (fence, _) => fence.unwrap_or(FenceChoice::Auto),
    };
    let parallelism = section.number(&format!("{SNAPSHOT}.parallelism"), 1, 64)?.or(section.number(
        "debezium.snapshot.max.threads",
        1,
        64,
    )?);
    let isolations = [
        ("read_committed", Isolation::ReadCommitted),
        ("repeatable_read", Isolation::RepeatableRead),
        ("snapshot", Isolation::Snapshot),
    ];
    let factor = |section: &mut Section, end: &str| {
        section.number(&format!("chunk-key.even-distribution.factor.{end}-bound"), 0.0, 1e15)
    };
    let zone = |name: &str| {
        named_zone(name)
            .or_else(|| fixed_zone(name))
            .ok_or("it takes a zone such as UTC, Asia/Shanghai or +08:00".into())
    };
    let poll_interval = section.duration("poll-interval")?.or(section.duration("debezium.poll.interval.ms")?);
    let poll_interval = poll_interval.unwrap_or(Duration::from_millis(100));
    let options = Options {
        pool: None,
        spill_bytes: 4 << 20,
        snapshot_new_tables: section
            .flag("scan.newly-added-table.enabled")?
            .unwrap_or(matches!(startup, Startup::Initial | Startup::Snapshot)),
        time_zone: section.parsed("server-time-zone", zone)?,
        chunk_rows: section.number(&format!("{SNAPSHOT}.chunk.size"), 1, 1 << 30)?.unwrap_or(8096),
        chunk_columns: section
            .text(&format!("{SNAPSHOT}.chunk.key-column"))?
            .map(|text| chunk_columns(&text))
            .unwrap_or_default(),
        even_distribution: factor(section, "lower")?.unwrap_or(0.05)..=factor(section, "upper")?.unwrap_or(1000.0),
        parallelism: if section.flag(&format!("{SNAPSHOT}.enabled"))? == Some(false) {
            1
        } else {
            parallelism.unwrap_or(2)
        },
        isolation: section.choice("debezium.snapshot.isolation.mode", &isolations)?.unwrap_or(Isolation::ReadCommitted),
        rows_a_second: section.number(&format!("{SNAPSHOT}.max-rows-per-second"), 1, 1 << 40)?,
        snapshot_first: section.list("snapshot-first")?.unwrap_or_default(),
        snapshot_filters: snapshot_filters(section)?,
        follows_schema: section.choice("schema-changes", &[("warn", false), ("auto", true)])?.unwrap_or(false),
        page_bytes: 512 << 10,
        fence_timeout: section.duration(&format!("{SNAPSHOT}.fence-timeout"))?.unwrap_or(Duration::from_secs(120)),
        poll_interval,
        idle_poll_interval: section.duration("idle-poll-interval")?.unwrap_or_default().max(poll_interval),
        stall_timeout: section.duration("capture-stall-timeout")?.unwrap_or(Duration::from_secs(45)),
        connect_retries: section.number("connect.max-retries", 0, 1_000_000)?.unwrap_or(3),
        instances: section.list("capture-instance")?.unwrap_or_default(),
        included_columns: section.patterns("debezium.column.include.list")?,
        excluded_columns: section.patterns("debezium.column.exclude.list")?,
        skipped: kinds
            .iter()
            .filter(|(letter, _)| skipped.iter().any(|given| given == letter))
            .filter_map(|(_, kind)| *kind)
            .collect(),
        label: shell_word(label),
        server: section.finish().and(server.map_err(|key| section.missing(key)))?,
        selection,
        startup,
        fence,
    };
    if options.selection.names.is_empty() && options.selection.patterns.is_empty() {
        return Err(section.missing("table-name"));
    }
    Ok((options, json, remarks))
}

/// The document has made a key of each table.
fn snapshot_filters(section: &mut Section) -> Result<Vec<(String, String)>> {
    const KEY: &str = "snapshot-where";
    if section.value(KEY)?.is_some() {
        return Err(section.error(KEY, "it takes a condition for each table: { \"dbo.orders\" = \"id > 100\" }"));
    }
    let table = |key: &String| Some(key.strip_prefix(KEY)?.strip_prefix('.')?.to_owned());
    let mut filters = Vec::new();
    for table in section.unread_keys().filter_map(table).collect::<Vec<_>>() {
        let filter = section.parsed(&format!("{KEY}.{table}"), one_condition)?;
        filters.extend(filter.map(|filter| (table, filter)));
    }
    Ok(filters)
}

/// It goes between brackets in each chunk's query, and must not reach outside them.
fn one_condition(text: &str) -> Result<String, String> {
    let mut depth = 0;
    let stays_inside = |token: &Token| {
        depth += i32::from(*token == Token::LParen) - i32::from(*token == Token::RParen);
        depth >= 0 && *token != Token::SemiColon
    };
    let tokens = Tokenizer::new(&MsSqlDialect {}, text).tokenize();
    match tokens.is_ok_and(|tokens| tokens.iter().all(stays_inside)) && depth == 0 && !text.is_empty() {
        true => Ok(text.into()),
        false => Err("it takes what follows WHERE: one condition, with its brackets and quotes closed".into()),
    }
}

fn fixed_zone(name: &str) -> Option<jiff::tz::TimeZone> {
    let offset = name.trim_start_matches("GMT").trim_start_matches("UTC");
    let (hours, minutes) = offset.split_once(':').unwrap_or((offset, "0"));
    let seconds = i32::from(hours.get(1..)?.parse::<u8>().ok()?) * 3600 + i32::from(minutes.parse::<u8>().ok()?) * 60;
    let sign = [("+", 1), ("-", -1)].into_iter().find(|(sign, _)| offset.starts_with(sign))?.1;
    Some(jiff::tz::Offset::from_seconds(sign * seconds).ok()?.to_time_zone())
}

fn chunk_columns(text: &str) -> Vec<(Option<String>, String)> {
    let entry = |entry: &str| match split_outside_brackets(entry, ':')[..] {
        [table, column] => (Some(table.into()), column.trim_matches(['[', ']']).into()),
        _ => (None, entry.trim_matches(['[', ']']).into()),
    };
    split_outside_brackets(text, ';').into_iter().filter(|entry| !entry.is_empty()).map(entry).collect()
}

fn selection(section: &mut Section) -> Result<Selection> {
    let schema = section.text("schema-name")?;
    if schema.as_ref().is_some_and(|schema| schema.len() > 1000) {
        return Err(section.error("schema-name", "it is too long for a schema's name"));
    }
    let qualify = |name: String| match &schema {
        Some(schema) if split_outside_brackets(&name, '.').len() == 1 => format!("{schema}.{name}"),
        _ => name,
    };
    Ok(Selection {
        names: section.list("table-name")?.unwrap_or_default().into_iter().map(qualify).collect(),
        patterns: section.patterns("table-pattern")?,
        excluded: section.patterns("table-exclude-pattern")?,
    })
}

fn startup(section: &mut Section) -> Result<Startup> {
    const MODE: &str = "scan.startup.mode";
    const TIME: &str = "scan.startup.timestamp-millis";
    const OFFSET: &str = "scan.startup.specific-offset.lsn";
    let names = ["initial", "snapshot", "earliest-offset", "latest-offset", "timestamp", "specific-offset"]
        .map(|name| (name, name));
    let flink = section.choice(MODE, &[&names[..], &[("initial_only", "snapshot")]].concat())?;
    let theirs = [
        ("initial", "initial"),
        ("initial_only", "snapshot"),
        ("schema_only", "latest-offset"),
        ("no_data", "latest-offset"),
    ];
    let debezium = section.choice("debezium.snapshot.mode", &theirs)?;
    if flink.zip(debezium).is_some_and(|(flink, debezium)| flink != debezium) {
        return Err(section.error("debezium.snapshot.mode", format!("it conflicts with {MODE}. Remove one")));
    }
    let (time, commit) = (section.number(TIME, 0, 253_370_764_800_000)?, section.parsed(OFFSET, str::parse::<Lsn>)?);
    let change = section.parsed("scan.startup.specific-offset.change-lsn", str::parse::<Lsn>)?;
    let serial = section.number("scan.startup.specific-offset.event-serial-no", 0, 1000)?.unwrap_or(1);
    Ok(match (flink.or(debezium).unwrap_or("initial"), time, commit) {
        ("initial", None, None) => Startup::Initial,
        ("snapshot", None, None) => Startup::Snapshot,
        ("earliest-offset", None, None) => Startup::Earliest,
        ("latest-offset", None, None) => Startup::Latest,
        ("timestamp", Some(time), None) => Startup::Timestamp(time),
        ("specific-offset", None, Some(commit)) => {
            change.map_or(Startup::After(commit), |change| Startup::Within { commit, change, serial })
        }
        _ => {
            return Err(section.error(
                MODE,
                format!("\"timestamp\" needs {TIME} and \"specific-offset\" needs {OFFSET}; no other mode takes them"),
            ));
        }
    })
}

pub fn json(section: &mut Section, truncates: bool) -> Result<Json> {
    for (key, what) in
        [("debezium.include.schema.changes", "schema change"), ("debezium.provide.transaction.metadata", "transaction")]
    {
        if section.flag(key)? == Some(true) {
            return Err(section.error(key, format!("lsnpipe writes no {what} topic. Remove it")));
        }
    }
    let decimals =
        [("precise", DecimalMode::Precise), ("string", DecimalMode::String), ("double", DecimalMode::Double)];
    let times = [
        ("adaptive", TimeMode::Adaptive),
        ("adaptive_time_microseconds", TimeMode::AdaptiveTimeMicroseconds),
        ("connect", TimeMode::Connect),
        ("isostring", TimeMode::IsoString),
        ("microseconds", TimeMode::Microseconds),
        ("nanoseconds", TimeMode::Nanoseconds),
    ];
    let binaries = [
        ("bytes", BinaryMode::Bytes),
        ("base64", BinaryMode::Base64),
        ("base64-url-safe", BinaryMode::Base64UrlSafe),
        ("hex", BinaryMode::Hex),
    ];
    let (usual, schemas) = (Json::default(), section.flag("debezium.converter.schemas.enable")?.unwrap_or(false));
    let json = Json {
        prefix: section
            .text("debezium.topic.prefix")?
            .or(section.text("debezium.database.server.name")?)
            .unwrap_or(usual.prefix),
        decimals: section.choice("debezium.decimal.handling.mode", &decimals)?.unwrap_or_default(),
        times: section.choice("debezium.time.precision.mode", &times)?.unwrap_or_default(),
        binary: section.choice("debezium.binary.handling.mode", &binaries)?.unwrap_or_default(),
        key_schemas: section.flag("debezium.key.converter.schemas.enable")?.unwrap_or(schemas),
        value_schemas: section.flag("debezium.value.converter.schemas.enable")?.unwrap_or(schemas),
        tombstones: section.flag("debezium.tombstones.on.delete")?.unwrap_or(true),
        placeholder: section.text("debezium.unavailable.value.placeholder")?.unwrap_or(usual.placeholder),
        connect: super::connect::read(section)?,
        type_headers: section.flag("type-headers")?.unwrap_or(false),
        truncates,
    };
    match json.obstacle_to_type_headers().filter(|_| json.type_headers) {
        Some(why) => Err(section.error("type-headers", format!("workers could not read the topics back: {why}"))),
        None => Ok(json),
    }
}
