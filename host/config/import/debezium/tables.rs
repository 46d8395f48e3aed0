//! Which tables are read, and which of their rows the snapshot takes.

use regex::Regex;

use super::Connector;
use crate::config::import::Draft;

pub fn select(connector: &mut Connector, draft: &mut Draft) {
    let schemas = connector.take_any(&["schema.include.list", "schema.whitelist"]);
    let tables = match (connector.take_any(&["table.include.list", "table.whitelist"]), schemas) {
        (Some(tables), None) => tables,
        (None, None) => ".*".into(),
        (None, Some(schemas)) => items(&schemas).map(|schema| format!(r"({schema})\..*")).collect::<Vec<_>>().join(","),
        (Some(tables), Some(schemas)) => {
            let within = |table: &str| {
                let schema = table.split('.').next().unwrap_or("").trim_end_matches('\\');
                items(&schemas).any(|listed| listed.eq_ignore_ascii_case(schema))
            };
            if !items(&tables).all(within) {
                connector
                    .refuse("schema.include.list narrows table.include.list. Take those tables out, and remove it");
            }
            tables
        }
    };
    let (names, patterns) = Draft::names_and_patterns(items(&tables));
    draft.set_if_any("table-name", &names);
    if !patterns.is_empty() {
        draft.differs(
            "A pattern takes only tables that have CDC enabled, where Debezium's snapshot also read the others",
        );
        connector.pass(draft, "table-pattern", patterns);
    }
    let (tables, schemas) = (["table.exclude.list", "table.blacklist"], ["schema.exclude.list", "schema.blacklist"]);
    let [tables, schemas] = [tables, schemas].map(|keys| connector.take_any(&keys).unwrap_or_default());
    let excluded: Vec<_> =
        items(&tables).map(Into::into).chain(items(&schemas).map(|schema| format!(r"({schema})\..*"))).collect();
    if !excluded.is_empty() {
        connector.pass(draft, "table-exclude-pattern", excluded);
    }
    let databases = connector.take_any(&["database.include.list", "database.whitelist"]);
    let is_in = |listed: &str, own: &String| items(listed).any(|name| name.eq_ignore_ascii_case(own));
    if databases.is_some_and(|listed| !connector.databases().iter().all(|own| is_in(&listed, own))) {
        connector.refuse("database.include.list doesn't name the connector's database. Remove it");
    }
}

fn items(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// `takes_one` is false where the pipeline starts from an offset.
pub fn snapshot(connector: &mut Connector, draft: &mut Draft, takes_one: bool) {
    const OVERRIDES: &str = "snapshot.select.statement.overrides";
    if connector.take("snapshot.include.collection.list").is_some() && takes_one {
        draft.differs("The snapshot takes every table, whatever snapshot.include.collection.list says");
    }
    let (tables, statements) =
        (connector.take(OVERRIDES).unwrap_or_default(), connector.take_all(&format!("{OVERRIDES}.")));
    let plain = r"(?is)^\s*SELECT\s+\*\s+FROM\s+(?:\[[^\]]*\]|[\w.])+(?:\s+WITH\s*\(\s*NOLOCK\s*\))?(?:\s+WHERE\s+(.+?))?(?:\s+ORDER\s+BY\s[^()']*?)?[\s;]*$";
    let plain = Regex::new(plain).expect("the pattern is valid");
    for table in items(&tables).filter(|_| takes_one) {
        let Some(statement) = statements.get(table) else { continue };
        let Some(found) = plain.captures(statement) else {
            connector.refuse(format!("{OVERRIDES}.{table}: only SELECT * FROM TABLE WHERE CONDITION is supported"));
            continue;
        };
        let table =
            if table.split('.').count() > 2 { table.split_once('.').map_or(table, |(_, rest)| rest) } else { table };
        if let Some(condition) = found.get(1) {
            connector.pass(draft, &format!("snapshot-where.{table}"), condition.as_str());
        }
    }
}
