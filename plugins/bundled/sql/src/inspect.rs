//! What the target holds and what the sink would do to it, found without changing anything.

use std::collections::HashSet;

use lsnpipe_plugin::{Batch, FailureKind, Inspection, Result, TablePlan};

use crate::catalog::{self, describe};
use crate::config::Config;
use crate::database::Database;
use crate::layout::{self, Layout};
use crate::tables::Claims;
use crate::{plan, registry, sharing};

/// Also returns the tables that exist. `lost` gains those that do, but without this sink's rows.
pub fn inspect(
    database: &Database,
    config: &Config,
    name: &str,
    batches: &[Batch],
    lost: &mut HashSet<String>,
) -> Result<(Inspection, HashSet<String>)> {
    let losses = sharing::losses(database, name)?;
    let (mut claims, mut planned, mut seen, mut tables) =
        (Claims::default(), HashSet::new(), HashSet::new(), Vec::new());
    for table in batches.iter().map(Batch::table) {
        let mut exists = None;
        let mut look = || {
            let location = layout::locate(database.dialect, config, &table);
            let (existing, loss) = (describe(database, &location)?, losses.get(&sharing::id_of(&location)));
            let is_hidden = existing.is_none() && loss.is_none() && catalog::is_hidden(database, &location);
            exists = (!is_hidden).then_some(existing.is_some() && loss.is_none());
            lost.extend(loss.cloned());
            seen.extend(existing.iter().map(|existing| existing.location.to_string()));
            claims.claim(database.dialect, config, &table)?;
            let layout = Layout::new(database.dialect, config, &table)?;
            if let Some(existing) = &existing {
                if sharing::has_lost_column(database, name, &layout, existing)? {
                    exists = Some(false);
                }
                catalog::suspend_foreign_keys(database, existing)?;
            }
            plan::statements(database, config, &layout, existing.as_ref())
        };
        let (mut statements, problem) = match look() {
            Err(failure) if failure.kind == FailureKind::Transient => return Err(failure),
            Err(failure) => (Vec::new(), Some(failure.message)),
            Ok(statements) => (statements, None),
        };
        // Tables that share a schema or a target create it once.
        statements.retain(|statement: &String| {
            !statement.starts_with("CREATE") && !statement.starts_with("COMMENT") || planned.insert(statement.clone())
        });
        tables.push(TablePlan { exists, statements, problem });
    }
    Ok((Inspection { tracked: true, receipt: registry::peek(database, name)?, tables }, seen))
}
