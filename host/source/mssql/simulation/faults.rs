//! What goes wrong.

use std::time::Duration;

use tokio::time::Instant;

use super::database::{Logged, MARKER_TABLE, PART, column, retype};
use super::world::World;
use crate::event::Lsn;
use crate::source::mssql::field::SqlColumn;
use crate::source::mssql::server::Fork;

pub fn deal(world: &mut World) {
    let table = world.random.i32(1..4);
    let name = world.primary.tables[&table].name;
    let fault = world.random.u8(0..if world.harmless { 13 } else { 19 });
    tracing::info!("fault {fault} on {name}, at {}", world.primary.last_lsn);
    match fault {
        0 | 1 => world.pipeline.crash.notify_one(),
        2 => world.connections += 1,
        3 => world.deadlocks += 1,
        4 => world.capture_resumes = Instant::now() + world.up_to(4000),
        5 => world.secondaries[world.random.usize(0..2)].1 = Instant::now() + world.up_to(4000),
        6 => world.next_transaction = Some((60, Duration::ZERO)),
        7 => world.next_transaction = Some((6, world.up_to(5000))),
        8 => {
            let sent = world.pipeline.state.stream.as_ref().map_or(Lsn::ZERO, |stream| stream.cursor.sent());
            // A recovery reads again from its backup, so cleanup that overtakes it is a loss.
            let backup = world.pipeline.backup.filter(|_| world.harmless);
            clean_up(world, backup.map_or(sent, |backup| backup.after.min(sent)))
        }
        9 => fail_over(world),
        10 => world.pipeline.resync(name),
        11 => world.pipeline.truncate(name),
        12 => {
            (world.pipeline.is_lost, world.pipeline.is_frozen) = (true, world.random.bool());
            world.pipeline.crash.notify_one();
        }
        13 => clean_up(world, world.primary.last_lsn),
        14 => {
            world.primary = world.secondaries[0].0.clone();
            fail_over(world);
        }
        15 => {
            world.primary.table(table).instances.clear();
            let (id, now) = (world.next_id(), world.now());
            world.primary.add_instance(table, id, now);
        }
        _ => alter(world, table),
    }
}

fn clean_up(world: &mut World, up_to: Lsn) {
    let database = &mut world.primary;
    let Some((&mark, _)) = database.commits.range(..=up_to).next_back() else { return };
    for (&id, table) in &mut database.tables {
        table.instances.iter_mut().filter(|_| id != MARKER_TABLE).for_each(|it| it.start = it.start.max(mark));
    }
    database.commits = database.commits.split_off(&mark);
}

fn fail_over(world: &mut World) {
    // Two forks that the pipeline has not seen apart look like a loss.
    let stored = world.pipeline.state.stream.as_ref().and_then(|stream| stream.recovery_fork.as_ref());
    if !world.harmless || stored == Some(&world.primary.fork.id) {
        let parent = Some((world.primary.fork.id.clone(), world.primary.last_lsn.next()));
        world.primary.fork = Fork { id: world.next_id().to_string(), parent };
    }
    world.primary.scans.clear();
    world.secondaries = [(); 2].map(|()| (world.primary.clone(), Instant::now()));
    world.connections += 1;
    world.roll_back_all();
}

fn alter(world: &mut World, id: i32) {
    world.roll_back_all();
    let (number, now, kind) = (world.next_id(), world.now(), world.random.u8(0..4));
    let table = world.primary.tables.get_mut(&id).unwrap();
    let victim = table.columns[world.random.usize(0..table.columns.len())].clone();
    let (statement, retyped) = match kind {
        0 if victim.id > PART => {
            table.columns.retain(|column| column.id != victim.id);
            table.rows.values_mut().for_each(|row| _ = row.remove(&victim.id));
            (format!("DROP COLUMN {}", victim.name), None)
        }
        1 | 2 if victim.id > PART => {
            let new =
                SqlColumn { type_name: if victim.type_name == "int" { "bigint" } else { "int" }.into(), ..victim };
            retype(&mut table.columns, table.rows.values_mut(), &new);
            (format!("ALTER COLUMN {} {}", new.name, new.type_name), Some(new))
        }
        _ => {
            table.columns.push(column(number, &format!("c{number}")));
            table.rows.values_mut().filter(|_| kind % 2 == 0).for_each(|row| _ = row.insert(number, 5));
            (format!("ADD c{number} bigint"), None)
        }
    };
    table.modified = number.into();
    let statement = format!("ALTER TABLE {} {statement}", table.name);
    world.primary.commit(Logged::Ddl(id, statement, retyped), now);
}
