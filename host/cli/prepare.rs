//! `init` and `setup`.

use std::path::Path;

use anyhow::{Context, Result, bail};

use super::args::{Init, Setup as SetupArgs};
use super::say;
use super::units::within;
use crate::config::{self, Document, Draft};
use crate::pipeline::{Invalid, Pipeline};
use crate::source::{self, Endpoint, Login, Options, Platform, Setup};

pub async fn init(args: Init) -> Result<()> {
    let to_file = args.output != Path::new("-");
    if to_file && args.output.exists() {
        return Err(anyhow::anyhow!("it already exists. Give another --output")
            .context(Invalid(args.output.display().to_string())));
    }
    let mut draft = Draft::without_secrets();
    draft.comment("A failure pauses the one table, plugin or sink, and the rest go on.").set("on-failure", "pause");
    draft.heading("[source]").set("hostname", args.hostname);
    args.port.map(|port| draft.set("port", i64::from(port)));
    draft.set("username", args.username).set("password", "${MSSQL_PASSWORD}").set("database-name", args.database_name);
    if args.trust_server_certificate {
        draft.set("trust-server-certificate", true);
    }
    // A secret given here is used to connect, and never written.
    for (key, value) in args
        .overrides
        .iter()
        .filter_map(|setting| setting.split_once('='))
        .filter(|(key, _)| !key.contains("password") && !key.ends_with("secret") && !key.ends_with("token"))
    {
        draft.set(key.trim_start_matches("source."), value);
    }
    let read = || {
        let mut document = Document::parse(&draft.clone().finish(), false)?;
        args.overrides.iter().try_for_each(|setting| document.set(setting))?;
        document.source.set("table-pattern", ".*");
        config::build(document, &args.output)
    };
    let server = as_admin(read().context(Invalid("init".into()))?.source.server, args.admin_user.clone())?;
    let wanted: Vec<_> =
        args.table_name.iter().flat_map(|names| crate::event::split_outside_brackets(names, ',')).collect();
    let mut tables = source::list_tables(&server).await.map_err(advise)?;
    tables.sort_by_key(|(name, _)| name.to_string());
    let any_captured = tables.iter().any(|(_, captured)| *captured);
    if let Some(missing) = wanted.iter().find(|written| tables.iter().all(|(name, _)| !name.answers_to(written, false)))
    {
        bail!(
            "there is no table {missing}.{}",
            crate::event::suggestion(missing, tables.iter().map(|(name, _)| name.to_string()))
        );
    }
    let (chosen, others): (Vec<_>, Vec<_>) = tables.into_iter().partition(|(name, captured)| match wanted.is_empty() {
        true => *captured || !any_captured,
        false => wanted.iter().any(|written| name.answers_to(written, false)),
    });
    if chosen.is_empty() {
        bail!("the login sees no table in {}. Grant it SELECT, or add --admin-user", server.database);
    }
    draft.set("table-name", chosen.iter().map(|(name, _)| name.to_string()).collect::<Vec<_>>());
    others.iter().take(50).for_each(|(name, _)| _ = draft.comment(&format!("Also in the database: {name}")));
    draft.comment("Readable JSON. Without these two lines, values are as Debezium writes them by default.");
    draft.set("debezium.decimal.handling.mode", "string").set("debezium.time.precision.mode", "isostring");
    draft.heading("# Filters and transforms run in order. `lsnpipe plugin list` shows the bundled ones.");
    draft.comment(&format!(
        "[[plugin]]\nuse = \"mask\"\ntables = [{:?}]\nconfig = {{ columns = [\"email\"] }}",
        chosen[0].0.to_string()
    ));
    draft.heading("# With no sink, events go to standard output.");
    draft.comment("[[sink]]\nuse = \"sql\"\nallow.sql = \"mysql://app:${MYSQL_PASSWORD}@localhost/shop\"");
    draft.comment("config = { names = \"snake_case\", times = \"native\" }");
    if !to_file {
        return say(draft.finish().trim_end());
    }
    let path = args.output.display();
    std::fs::write(&args.output, draft.finish()).with_context(|| format!("can't write {path}"))?;
    let admin = args.admin_user.map(|login| format!(" --admin-user {login}")).unwrap_or_default();
    say(format!(
        "Wrote {path}. Next:\n  lsnpipe setup {path}{admin} --apply\n  lsnpipe check {path}\n  lsnpipe run {path}"
    ))
}

fn as_admin(server: Endpoint, admin: Option<String>) -> Result<Endpoint> {
    let Some(username) = admin else { return Ok(server) };
    let secret = |name| std::env::var(name).ok().map(Into::into);
    let login = match (secret("MSSQL_ADMIN_PASSWORD"), secret("MSSQL_ADMIN_TOKEN")) {
        // No login of SQL Server's own has a backslash.
        (Some(password), _) if username.contains('\\') => Login::Windows { username, password },
        (Some(password), _) => Login::Sql { username, password },
        (None, Some(token)) => Login::Token(token),
        (None, None) => {
            let why = anyhow::anyhow!("for an Entra administrator, set MSSQL_ADMIN_TOKEN in its place");
            return Err(why.context(Invalid("--admin-user needs MSSQL_ADMIN_PASSWORD".into())));
        }
    };
    let extended_protection = server.extended_protection && matches!(login, Login::Windows { .. });
    Ok(Endpoint { login, extended_protection, ..server })
}

fn advise(error: anyhow::Error) -> anyhow::Error {
    match source::number_of(&error) {
        Some(4060) => anyhow::anyhow!("{error:#} For a login that has none yet, add --admin-user"),
        _ => error,
    }
}

pub async fn setup(args: SetupArgs) -> Result<()> {
    let whole = args.pipeline.origin().load()?;
    // The pipeline's own login may not see the databases yet.
    let mut as_seen = Pipeline { rebuild: None, ..whole.clone() };
    as_seen.source.server = as_admin(whole.source.server.clone(), args.admin_user.clone())?;
    for mut pipeline in args.pipeline.each_of(&as_seen).await.map_err(advise)? {
        let database = pipeline.source.server.database;
        pipeline.source.server = Endpoint { database, ..whole.source.server.clone() };
        within(&pipeline, set_up(&args, &pipeline.source).await)?;
    }
    if args.apply { say(format!("CDC is set up. Next: lsnpipe check {}", whole.source.label)) } else { Ok(()) }
}

async fn set_up(args: &SetupArgs, options: &Options) -> Result<()> {
    let server = as_admin(options.server.clone(), args.admin_user.clone())?;
    let platform = args.platform.as_deref().map(|name| match name {
        "rds" => Platform::Rds,
        "azure" => Platform::Azure,
        _ => Platform::SqlServer,
    });
    // A login can't grant to itself, and one that can run this needs no grants.
    let own = options
        .server
        .login
        .username()
        .filter(|&user| !(user.eq_ignore_ascii_case("sa") || args.apply && server.login.username() == Some(user)));
    let setup = Setup {
        platform,
        user: args.grant_to.clone().or(own.map(Into::into)),
        role: args.role.clone(),
        filegroup: args.filegroup.clone(),
    };
    let script = setup.script(&server, options).await.map_err(advise)?;
    if args.apply {
        return Setup::apply(&server, &script).await;
    }
    for step in script.chunk_by(|a, b| a.0 == b.0) {
        say(step.iter().fold(format!("-- {}\n", step[0].0), |text, (_, batch)| text + batch + "\nGO\n"))?;
    }
    if setup.user.is_none() {
        say("-- For a login with only the grants that it needs, add --grant-to LOGIN")?;
    }
    Ok(())
}
