//! What must be done to the target before a table's rows can be written, or why they can't be. It changes nothing.

use lsnpipe_plugin::{Failure, Result};

use crate::capacity::Capacity;
use crate::catalog::{self, Existing};
use crate::config::{self, Config, Mode};
use crate::database::{Database, Dialect, list};
use crate::ddl::{Definition, Field, Keys, most_parts};
use crate::layout::{Layout, Wanted};
use crate::{innodb, mapping};

pub fn statements(
    database: &Database,
    config: &Config,
    layout: &Layout,
    existing: Option<&Existing>,
) -> Result<Vec<String>> {
    let Some(table) = existing else { return creation(database, config, layout) };
    check(database.dialect, layout, table)?;
    let mut definition = Definition::of(table);
    for (at, column) in layout.columns.iter().enumerate() {
        let in_key = layout.key.contains(&at);
        let Some(found) = table.column(&column.name) else {
            definition.fields.push(field(database.dialect, column, in_key));
            continue;
        };
        let wider = mapping::widen(database.dialect, &found.declared, column.need, in_key);
        let Some(wider) = wider.filter(|_| table.ours && config.create_tables) else { continue };
        if found.viewed {
            return Err(Failure::fatal(format!(
                "the column {} of {} must become {wider}, which PostgreSQL refuses while a view reads it. Drop the \
                 view, let the sink start, and create the view again",
                found.name, table.name
            )));
        }
        definition
            .fields
            .iter_mut()
            .filter(|field| field.name == found.name)
            .for_each(|field| field.declared = wider.clone());
    }
    if definition == Definition::of(table) {
        return Ok(Vec::new());
    }
    if table.ours {
        definition = fitted(database, definition, table.columns.len(), &table.name)?;
    }
    let mut statements = definition.alter(database, table)?;
    if !config.create_tables {
        let missing = layout.columns.iter().filter(|column| table.column(&column.name).is_none());
        return Err(Failure::fatal(format!(
            "{} has no column {}, and create-tables = false. Leave it out with the columns plugin, or run: {}",
            table.name,
            list(missing.map(|column| &column.name)),
            statements.join("; ")
        )));
    }
    if layout.mode == Mode::SoftDelete && table.column(config::DELETED).is_none() {
        statements.push(format!("UPDATE {} SET {} = FALSE", table.name, config::DELETED));
    }
    Ok(statements)
}

fn field(dialect: Dialect, column: &Wanted, in_key: bool) -> Field {
    Field { name: column.name.clone(), declared: mapping::declare(dialect, column.need, in_key), collation: None }
}

/// The keys of a table in this mode. `name` gives a column's name in the target.
pub fn keys(layout: &Layout, mode: Mode, name: impl Fn(usize) -> String) -> Keys {
    let key = || layout.key.iter().map(|&at| name(at));
    match mode {
        Mode::Changelog => {
            let last = (!layout.key.is_empty()).then(|| config::SEQUENCE.into());
            Keys { primary: vec![config::SEQUENCE.into()], lookup: key().chain(last).collect(), by_value: false }
        }
        _ if layout.key.is_empty() => {
            // Only what an old image always has can find a row.
            let logged = |at: &usize| {
                let source = &layout.columns[*at].source;
                !matches!(source.source_type.as_deref(), Some("text" | "ntext" | "image"))
            };
            Keys { primary: Vec::new(), lookup: (0..layout.sourced).filter(logged).map(name).collect(), by_value: true }
        }
        Mode::History => Keys { primary: key().chain([config::VALID_FROM.into()]).collect(), ..Keys::default() },
        _ => Keys { primary: key().collect(), ..Keys::default() },
    }
}

/// Whether a table that the sink created is keyed by other columns than the source now is.
pub fn has_other_key(dialect: Dialect, layout: &Layout, table: &Existing) -> bool {
    let set = |names: &[String]| {
        let own = names.iter().filter(|name| !layout.mode.columns().contains(&name.as_str()));
        own.map(|name| name.to_lowercase()).collect::<std::collections::BTreeSet<_>>()
    };
    let (has, wanted) = (Keys::of(table), keys(layout, layout.mode, |at| layout.columns[at].name.clone()));
    let wanted = wanted.identity();
    // A key of the user's own, as a server that requires one adds to a table with none.
    let is_surrogate = |name: &String| table.column(name).is_some_and(|column| column.automatic);
    table.ours
        && !set(has.identity()).iter().any(is_surrogate)
        && ![wanted.len(), most_parts(dialect).min(wanted.len())]
            .iter()
            .any(|&n| set(has.identity()) == set(&wanted[..n]))
}

fn creation(database: &Database, config: &Config, layout: &Layout) -> Result<Vec<String>> {
    let (dialect, name) = (database.dialect, database.qualify(&layout.location));
    let fields = layout.columns.iter().enumerate().map(|(at, column)| field(dialect, column, layout.key.contains(&at)));
    let keys = keys(layout, layout.mode, |at| layout.columns[at].name.clone());
    let definition = fitted(database, Definition { fields: fields.collect(), keys }, 0, &name)?;
    let mut statements = definition.create(database, &layout.location, false);
    if !config.create_tables {
        return Err(Failure::fatal(format!(
            "the target has no table {}. Create it, or remove create-tables = false",
            layout.location
        )));
    }
    match &layout.location.schema {
        Some(schema) if !catalog::has_schema(database, schema)? => {
            statements.insert(0, format!("CREATE SCHEMA IF NOT EXISTS {}", database.quote(schema)))
        }
        schema if dialect == Dialect::Postgres => {
            let schema = schema.as_ref().map_or(Ok("current_schema()".into()), |schema| database.text(schema))?;
            let grant = format!(
                "SELECT format('GRANT CREATE ON SCHEMA %I TO %I', {schema}, current_user) \
                 WHERE NOT has_schema_privilege({schema}, 'CREATE')"
            );
            if let Some(grant) = database.scalar(&grant)? {
                return Err(Failure::fatal(format!("the sink may not create {name}. Create it, or run: {grant}")));
            }
        }
        _ => {}
    }
    Ok(statements)
}

/// Makes a definition fit the target's limits, or says what to drop. The first `old` fields exist already.
fn fitted(database: &Database, definition: Definition, old: usize, table: &str) -> Result<Definition> {
    let Definition { mut fields, keys } = definition.within_limits(database.dialect);
    let (product, most) = [("MySQL", 1017), ("PostgreSQL", 1600), ("SQLite", 2000)][database.dialect as usize];
    let (mut over, mut limit) = (fields.len().saturating_sub(most), format!("{product}'s limit of {most} columns"));
    if database.dialect == Dialect::MySql && over == 0 {
        let slot = |(at, field)| {
            let Field { name, declared, .. }: &mut Field = field;
            innodb::Slot { in_key: keys.identity().contains(name), declared, new: at >= old }
        };
        let excess = innodb::fit(&mut fields.iter_mut().enumerate().map(slot).collect::<Vec<_>>(), database.mariadb);
        if !database.lenient_rows {
            (over, limit) = (excess, "InnoDB's limit of 8126 bytes a row".into());
        }
    }
    if over > 0 {
        let spare =
            fields.iter().rev().filter(|field| !keys.identity().contains(&field.name) && !field.name.starts_with('_'));
        return Err(Failure::fatal(format!(
            "{table} would pass {limit}. Drop {over} of its columns with the columns plugin, such as {}",
            list(spare.take(over.min(20)).map(|field| &field.name))
        )));
    }
    Ok(Definition { fields, keys })
}

fn check(dialect: Dialect, layout: &Layout, table: &Existing) -> Result<()> {
    let (name, mode) = (&table.name, layout.mode);
    let refuse = |why: String| Err(Failure::fatal(why));
    let sourced = |added: &str| layout.columns[..layout.sourced].iter().any(|column| column.name == added);
    let has = |mode: &Mode| mode.columns().iter().all(|added| table.column(added).is_some() && !sourced(added));
    let made_for = [Mode::History, Mode::Changelog, Mode::SoftDelete].into_iter().find(has).unwrap_or(Mode::Mirror);
    let suits = match mode {
        Mode::Mirror => made_for == mode || !table.ours,
        Mode::SoftDelete => matches!(made_for, Mode::Mirror | Mode::SoftDelete),
        _ => has(&mode),
    };
    let lacking: Vec<_> = mode.columns().iter().filter(|added| table.column(added).is_none()).collect();
    if !suits && (1..mode.columns().len()).contains(&lacking.len()) {
        return refuse(format!(
            "{name} has no column {}, which mode = \"{}\" needs and can't fill in afterwards. Restore it, or rename \
             or drop the table and resync",
            list(lacking),
            mode.name()
        ));
    }
    if !suits {
        return refuse(format!(
            "{name} has the columns of mode = \"{}\", and can't change to \"{}\" (which adds {}). Rename or drop it, \
             or give the sink another `schema`",
            made_for.name(),
            mode.name(),
            if mode == Mode::Mirror { "none".into() } else { list(mode.columns()) }
        ));
    }
    let mut taken = std::collections::HashSet::new();
    for (at, column) in layout.columns.iter().enumerate() {
        let Some(found) = table.column(&column.name) else { continue };
        if !taken.insert(&found.name) {
            return refuse(format!("{name} has no column of its own for {}", column.source.name));
        }
        if found.generated {
            return refuse(format!("{name} computes {} itself. Leave it out with the columns plugin", found.name));
        }
        let holds = Capacity::of(dialect, &found.declared);
        let need = match column.need {
            Capacity::Timestamp { digits, .. } => Capacity::Timestamp { digits, zoned: false },
            need => need,
        };
        if at >= layout.sourced && !holds.covers(need) {
            let declared = mapping::declare(dialect, column.need, false);
            return refuse(format!(
                "the column {} of {name} is {}, and must be {declared}",
                found.name, found.declared
            ));
        }
    }
    let in_key = |name: &String| layout.key.iter().any(|&at| layout.columns[at].name.eq_ignore_ascii_case(name));
    let mut unique = table.indexes.iter().filter(|index| index.unique && index.plain);
    if matches!(mode, Mode::History | Mode::Changelog) && unique.any(|index| index.columns.iter().all(in_key)) {
        return refuse(format!(
            "{name} has a unique index on the key, and mode = \"{}\" keeps several rows for each. Drop the index",
            mode.name()
        ));
    }
    Ok(())
}
