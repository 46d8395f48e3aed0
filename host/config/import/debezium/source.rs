//! The connector's own keys, as `[source]`.

use super::{Connector, tables};
use crate::config::import::{Draft, options};

const RENAMED: [(&[&str], &str); 8] = [
    (&["database.hostname"], "hostname"),
    (&["database.port"], "port"),
    (&["database.user"], "username"),
    (&["database.names", "database.dbname"], "database-name"),
    (&["database.server.timezone"], "server-time-zone"),
    (&["database.instance", "database.instanceName", "driver.instanceName"], "instance-name"),
    (&["column.include.list", "column.whitelist"], "debezium.column.include.list"),
    (&["column.exclude.list", "column.blacklist"], "debezium.column.exclude.list"),
];

const UNSEEN: &str = "no message depends on it";

/// Keys that lsnpipe has no match for, and what follows from that.
const UNMATCHED: [(&str, &str); 9] = [
    ("signal.", "Signals are not read. `lsnpipe resync` reads a table again"),
    ("notification.", "No notifications are sent"),
    ("heartbeat.action.query", "heartbeat.action.query is not run. The cursor moves on without it"),
    ("column.propagate.source.type", "Schemas lack the __debezium.source.column parameters"),
    ("datatype.propagate.source.type", "Schemas lack the __debezium.source.column parameters"),
    ("source.struct.version", "`source` has the fields of Debezium 3.6"),
    ("database.ssl.trust", "Java's trust store can't be read. Give the server's authority, as PEM, in `ca-file`"),
    ("database.trustStore", "Java's trust store can't be read. Give the server's authority, as PEM, in `ca-file`"),
    ("driver.trustStore", "Java's trust store can't be read. Give the server's authority, as PEM, in `ca-file`"),
];

pub fn connection(connector: &mut Connector, draft: &mut Draft) {
    if connector.database.is_empty() {
        connector.refuse("it needs database.names");
    }
    let logins = ["integratedSecurity", "authentication", "authenticationScheme", "accessToken", "domain"];
    for key in logins.iter().flat_map(|name| [format!("database.{name}"), format!("driver.{name}")]) {
        let usual = |value: &String| {
            ["false", "sqlpassword", "notspecified", "nativeauthentication"].contains(&&*value.to_lowercase())
        };
        if connector.take(&key).is_some_and(|value| !usual(&value)) {
            connector.refuse(format!(
                "{key}: only a password login is carried over. Import with database.user in its place, then set \
                 `authentication` as docs/configuration.md says"
            ));
        }
    }
    for key in ["database.hostname", "database.user"].into_iter().filter(|key| !connector.has(key)).collect::<Vec<_>>()
    {
        connector.refuse(format!("it needs {key}"));
    }
    let one_database = connector.is_old && !connector.has("database.names");
    draft.heading("[source]");
    for (theirs, ours) in RENAMED {
        match (connector.take_any(theirs), connector.databases()) {
            (Some(_), names) if ours == "database-name" && names.len() > 1 => _ = draft.set(ours, names),
            (value, _) => value.into_iter().for_each(|value| connector.pass(draft, ours, value)),
        }
    }
    let password = draft.secret(&connector.take("database.password").unwrap_or_default(), "MSSQL_PASSWORD");
    draft.set("password", password);
    tables::select(connector, draft);
    if connector.is_old && !connector.has("database.encrypt") && !connector.has("database.trustServerCertificate") {
        draft.comment("Debezium 1.x didn't check the server's certificate. To check it, remove this line.");
        draft.set("trust-server-certificate", true);
    }
    connector
        .take_any(&["topic.prefix", "database.server.name"])
        .map(|prefix| draft.set("debezium.topic.prefix", prefix));
    let strategy =
        connector.take("topic.naming.strategy").filter(|class| !class.ends_with(".SchemaTopicNamingStrategy"));
    strategy.into_iter().for_each(|class| {
        connector.refuse(format!("topic.naming.strategy: {class} is not supported. Use a RegexRouter"))
    });
    let delimiter = connector.take("topic.delimiter");
    if one_database || delimiter.is_some() {
        let parts = ["{prefix}", "{database}", "{schema}", "{table}"]
            .into_iter()
            .filter(|part| !(one_database && *part == "{database}"));
        connector.pass(
            draft,
            "debezium.topic.template",
            parts.collect::<Vec<_>>().join(delimiter.as_deref().unwrap_or(".")),
        );
    }
}

/// Whatever nothing else has taken.
pub fn rest(connector: &mut Connector, draft: &mut Draft) {
    if connector.take_flag("include.schema.changes") != Some(false) {
        draft.differs("The topic of schema changes is not written");
    }
    if connector.take_flag("provide.transaction.metadata") == Some(true) {
        draft.differs("The topic of transactions is not written, and each event's `transaction` is null");
    }
    if connector.take_flag("extended.headers.enabled") != Some(false) && !connector.is_old {
        draft.differs("Messages lack the __debezium.context headers of Debezium's latest versions");
    }
    draft.differs(
        "Values and their schemas are Debezium 3.6's. Before 2.6 there was no ts_us or ts_ns, and in 1.x source.snapshot was never `first`",
    );
    draft.differs(
        "A NULL stays null in a column that has a default, and a value's schema has no defaults. A few odd values are \
         exact where Debezium's are not: see docs/events.md",
    );
    draft.differs(
        "A key with a schema changes its bytes, and so its partition, if a key column has a constant default of a decimal, \
         float, time or binary type, or if the login is changed for one that differs in VIEW DEFINITION",
    );
    for key in ["converters", "post.processors"] {
        let Some(names) = connector.take(key) else { continue };
        connector.refuse(format!("{key}: these are Java code. Use the compute plugin, or write one"));
        for name in names.split(',').map(str::trim) {
            connector.take_all(&format!("{name}."));
            connector.take_all(&format!("{key}.{name}."));
        }
    }
    for (key, value) in connector.take_all("") {
        let is_comment =
            key.starts_with(['_', '#', '/']) || key.to_lowercase().contains("comment") && !key.starts_with("include.");
        match (&*key, &*value.to_lowercase()) {
            _ if is_comment => draft.left_out(&key, UNSEEN),
            _ if let Some((_, what)) = UNMATCHED.iter().find(|(start, _)| key.starts_with(start)) => {
                draft.differs(what)
            }
            _ if let Some(why) = options::harmless(&key) => draft.left_out(&key, why),
            ("snapshot.isolation.mode", "read_uncommitted" | "exclusive") | ("include.schema.comments", _) => {
                draft.left_out(&key, UNSEEN)
            }
            ("snapshot.mode", "when_needed") => {
                draft.differs("A gap is not mended unasked. For that, set on-stale = \"resync\"")
            }
            ("snapshot.mode", "always") => {
                draft.differs("Only the first start takes a snapshot. `lsnpipe resync` takes another")
            }
            ("snapshot.mode", "recovery" | "schema_only_recovery") => {
                connector.refuse("snapshot.mode: to carry on from the connector's offset, give it with --offset")
            }
            _ => connector.pass(draft, &format!("debezium.{key}"), value),
        }
    }
}
