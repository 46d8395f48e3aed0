//! Debezium's masks, hashes and truncations, as `mask` plugins.

use regex::Regex;
use toml::Table as Config;

use super::Connector;
use crate::config::import::Draft;

pub fn write(connector: &mut Connector, draft: &mut Draft) {
    let mut plugins = Vec::new();
    let mut masks: Vec<_> = connector.take_all("column.truncate.").into_iter().collect();
    masks.extend(connector.take_all("column.mask."));
    for (number, (key, columns)) in (1..).zip(masks) {
        // The key is not quoted, since it may hold a salt.
        let Some(config) = mask(&key, number, draft) else {
            connector.refuse(
                "a key that begins column.mask or column.truncate is not one that Debezium has, or has an unknown hash",
            );
            continue;
        };
        for column in columns.split(',').map(str::trim).filter(|column| !column.is_empty()) {
            let plain = |(_, name): &(&str, &str)| Draft::names_and_patterns([*name].into_iter()).1.is_empty();
            let Some((table, name)) = column.rsplit_once('.').filter(plain) else {
                connector.refuse(format!("a mask is for {column}. Name each column; only its table can be a pattern"));
                continue;
            };
            let (table, mut config) = (table.trim_end_matches('\\'), config.clone());
            config.insert("columns".into(), vec![name].into());
            if !Draft::names_and_patterns([table].into_iter()).1.is_empty() {
                config.insert("optional".into(), true.into());
            }
            plugins.push((table.to_owned(), config));
        }
    }
    let databases = connector.databases();
    for (number, (table, config)) in (1..).zip(plugins) {
        let within = |database: &String| {
            let rest = [".", r"\."].iter().find_map(|dot| table.strip_prefix(database)?.strip_prefix(dot));
            rest.filter(|rest| rest.contains('.')).map(|rest| (database.clone(), rest))
        };
        let (database, rest) = databases.iter().find_map(within).unzip();
        let (names, patterns) = Draft::names_and_patterns([rest.unwrap_or(&table)].into_iter());
        draft.heading("[[plugin]]").set("name", format!("mask-{number}")).set("use", "mask");
        draft.set_if_any("databases", &Vec::from_iter(database.filter(|_| databases.len() > 1)));
        draft.set_if_any("tables", &names).set_if_any("table-pattern", &patterns).set("config", config);
    }
}

fn mask(key: &str, number: usize, draft: &mut Draft) -> Option<Config> {
    let pattern =
        r"^(?:(with|to)\.(\d{1,4})\.chars|hash\.(v2\.)?((?i)MD5|SHA-?(?:1|224|256|384|512))\.with\.salt\.(.+))$";
    let found = Regex::new(pattern).ok()?.captures(key)?;
    let mut config = Config::new();
    let mut set = |key: &str, value: toml::Value| _ = config.insert(key.into(), value);
    if let Some(word) = found.get(1) {
        set("mode", if word.as_str() == "with" { "stars" } else { "truncate" }.into());
        set("length", found[2].parse::<i64>().ok()?.into());
        return Some(config);
    }
    let variable = format!("MASK_SALT_{number}");
    draft.differs(&format!(
        "Set {variable} to the salt of its {} hash. A hashed key column is hashed in the message's key too",
        &found[4]
    ));
    set("mode", if found.get(3).is_some() { "salted-hash" } else { "salted-hash-v1" }.into());
    set("algorithm", found[4].to_uppercase().into());
    set("key", draft.secret(&found[5], &variable).into());
    Some(config)
}
