//! A Debezium connector's configuration, and its stored offset, as a pipeline file.
//!
//! Consumers get the same topics, keys and values as before, or the file says what differs.

mod connector;
mod file;
mod masks;
mod messages;
mod offset;
mod sink;
mod source;
mod tables;
mod variables;

use std::path::Path;

use anyhow::{Context, Result, bail};
use connector::Connector;

use super::Draft;

pub fn translate(text: &str, offset: Option<&Path>) -> Result<String> {
    let mut settings = file::read(text)?;
    if !settings
        .get("connector.class")
        .map_or(settings.contains_key("database.hostname"), |class| class.contains("SqlServer"))
    {
        bail!("this is neither a Flink job (.sql) nor the configuration of Debezium's SqlServerConnector");
    }
    let references = variables::rename(&mut settings);
    let (mut connector, mut draft) = (Connector::new(settings), Draft::without_secrets());
    draft.set("on-failure", "pause");
    connector.name.as_deref().map(|name| draft.set("name", name));
    let (mut plugins, mut sink) = (Draft::without_secrets(), Draft::without_secrets());
    masks::write(&mut connector, &mut plugins);
    source::connection(&mut connector, &mut draft);
    let converters = messages::write(&mut connector, &mut draft);
    sink::write(&mut connector, &mut sink, converters);
    if offset.is_some() && connector.databases().len() > 1 {
        connector.refuse(
            "--offset: each of database.names has an offset of its own. Import a copy of the configuration for \
             each, or leave out --offset",
        );
    } else if let Some(path) = offset {
        connector.take("snapshot.mode");
        let resumed = offset::resume_at(&connector, &mut draft, path).with_context(|| path.display().to_string());
        connector.problems.keep(resumed);
    }
    tables::snapshot(&mut connector, &mut draft, offset.is_none());
    source::rest(&mut connector, &mut draft);
    connector.problems.finish()?;
    draft.append(plugins).append(sink);
    let mut text = draft.finish();
    for (reference, name) in references {
        if text.contains(&format!("${{{name}}}")) {
            text += &format!("# Set {name} to what was in {}\n", reference.replace(char::is_control, " "));
        }
    }
    Ok(text)
}
