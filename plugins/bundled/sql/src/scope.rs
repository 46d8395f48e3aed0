//! Which rows of a table are this sink's to delete.

use lsnpipe_plugin::{Result, Value};

use crate::database::{Database, joined};
use crate::registry::{Marks, Registry};
use crate::target::Target;

pub struct Scope {
    /// A condition on the table's columns.
    pub rows: String,
    /// Why some of those may be another's, and what to do about it.
    pub doubt: Option<String>,
}

pub fn are_apart(ours: &Marks, theirs: &Marks) -> bool {
    ours.iter().any(|(name, value)| theirs.get(name).is_some_and(|other| other != value))
}

/// `feeders` are source tables that go to one target table, each with its marks.
pub fn of(database: &Database, registry: &Registry, feeders: &[(&Target, &Marks)]) -> Result<Scope> {
    let (table, id) = (feeders[0].0.name(), feeders[0].0.table.location.to_string());
    let (mut own, mut unmarked) = (Vec::new(), Vec::new());
    for (target, marks) in feeders {
        let marked = target.columns.iter().filter_map(|column| Some((column, marks.get(&column.field.name)?)));
        let equal = marked.clone().map(|(column, value)| column.equals(database, Value::Text(value)));
        own.push(joined(equal.collect::<Result<Vec<_>>>()?, "AND"));
        unmarked.extend(
            marked.filter(|(column, _)| !column.required).map(|(column, _)| format!("{} IS NULL", column.name)),
        );
    }
    // Rows from before the column was added have no mark, so they are anybody's.
    let orphans = !unmarked.is_empty() && database.any(table, &joined(unmarked.clone(), "OR"))?;
    let unmarked = joined(unmarked, "OR");
    let rows = joined(own.into_iter().chain(orphans.then(|| unmarked.clone())), "OR");
    let rival = registry.other_writers(database, &id)?.into_iter().find(|writer| {
        orphans
            || feeders.iter().any(|(_, ours)| match &writer.marks {
                Some(theirs) => theirs.iter().any(|theirs| !are_apart(ours, theirs)),
                None => ours.is_empty(),
            })
    });
    let Some(rival) = rival else { return Ok(Scope { rows, doubt: None }) };
    let (name, statement) = (&rival.name, registry.disclaimer(database, &rival, &id)?);
    let writes =
        if rival.marks.is_some() { "writes it too" } else { "writes to this database without saying to which tables" };
    let marks_its_rows = rival.marks.as_ref().is_some_and(|all| all.iter().all(|marks| !marks.is_empty()));
    let cure = match orphans && marks_its_rows {
        true => format!("Some have no owner. Remove those with `DELETE FROM {table} WHERE {unmarked}`, and resync every writer"),
        false => "To share a table, add `database_name` with the metadata plugin and put it in the key with the columns plugin".into(),
    };
    let doubt = format!(
        "the rows of {table} can't be told apart: the sink {name} {writes}. {cure}. If {name} has no rows there, run: \
         {statement}"
    );
    Ok(Scope { rows, doubt: Some(doubt) })
}
