//! Sorts a delivery's rows by table, and hands each table's to its mode.

use std::rc::Rc;

use lsnpipe_plugin::{Batch, Place, Result, Rows};

use crate::config::{Config, DELETED, Mode};
use crate::database::Database;
use crate::input::{Change, Input};
use crate::parking::Parking;
use crate::target::Target;
use crate::{changelog, fit, history, mirror};

pub fn delivery(
    database: &Database,
    config: &Config,
    parking: &mut Parking,
    batches: &[Batch],
    targets: &[Rc<Target>],
    order: &[Place],
) -> Result<()> {
    let (mut inputs, mut absent) = (Vec::new(), Vec::new());
    for (at, (batch, target)) in batches.iter().zip(targets).enumerate() {
        // Read before `fit` rewrites them, for its message.
        let before = Input::new(database, target, batch);
        before.load_key();
        absent.push(fit::batch(database.dialect, config, target, batch).map_err(|failure| {
            match order.iter().position(|place| (place.batch as usize, Some(place.row)) == (at, failure.row)) {
                Some(place) => Change { input: &before, row: order[place].row as usize, place }.blame(failure),
                None => failure,
            }
        })?);
        add_columns(target, batch)?;
        inputs.push(Input::new(database, target, batch));
    }
    // Several batches can feed one table.
    let first = |target: &Rc<Target>| targets.iter().position(|other| other.name() == target.name()).unwrap_or(0);
    let (first, mut tables) = (Vec::from_iter(targets.iter().map(first)), vec![Vec::new(); inputs.len()]);
    for (place, at) in order.iter().enumerate() {
        let (batch, row) = (at.batch as usize, at.row as usize);
        if absent[batch].is_empty() || !absent[batch].contains(&row) {
            tables[first[batch]].push(Change { input: &inputs[batch], row, place });
        }
    }
    let mut later = mirror::Later::default();
    tables.iter().filter(|changes| !changes.is_empty()).try_for_each(|changes| match changes[0].input.target.mode {
        Mode::Mirror | Mode::SoftDelete => mirror::apply(changes, parking, &mut later),
        Mode::History => history::apply(changes),
        Mode::Changelog => changelog::apply(changes),
    })?;
    later.run(database)
}

/// The mode's columns join the batch, so that they reach the target by the same bulk paths.
fn add_columns(target: &Target, batch: &Batch) -> Result<()> {
    target.columns[target.sourced..].iter().try_for_each(|column| batch.add_column(&column.source))?;
    match target.mode {
        Mode::SoftDelete => {
            let output = Rows::new(batch);
            (0..batch.row_count() as usize).try_for_each(|row| output.set(row, target.added(DELETED), false))?;
            output.save()
        }
        Mode::Changelog => changelog::stamp(target, batch),
        Mode::Mirror | Mode::History => Ok(()),
    }
}
