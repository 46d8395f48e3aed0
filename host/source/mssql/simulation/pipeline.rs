//! Runs the engine as a host does: it stores windows at checkpoints, and crashes between any two.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::connection::Connection;
use super::recovery;
use super::world::Shared;
use crate::backoff::backoff;
use crate::source::link::{Link, Source};
use crate::source::mssql::engine::Engine;
use crate::source::mssql::options::Options;
use crate::source::mssql::state::State;

pub async fn run(world: Shared, options: Options) {
    let crash = world.lock().pipeline.crash.clone();
    loop {
        tokio::select! {
            biased;
            () = crash.notified() => {}
            () = host(&world, options.clone()) => return,
        }
        let down = world.lock().up_to(1500);
        sleep(down).await;
        let old = world.lock().pipeline.state.clone();
        recovery::after_crash(&world, &options).await;
        let stored = &mut world.lock().pipeline;
        if !stored.is_lost && std::mem::take(&mut stored.is_frozen) {
            tokio::spawn(wake(world.clone(), options.clone(), old));
        }
    }
}

/// Until it finds its lease gone, a host that was frozen reads on from its own state, beside its successor.
/// The targets take nothing from it, but it still writes markers and changes capture instances.
async fn wake(world: Shared, options: Options, state: State) {
    let [asleep, awake] = [(); 2].map(|()| world.lock().up_to(3000));
    sleep(asleep).await;
    let ((windows, mut sent), (_ask, requests)) = (mpsc::channel(2), mpsc::unbounded_channel());
    let link = Link { windows, requests, status: Default::default(), spill_folder: "".into(), until_caught_up: false };
    let mut engine = Engine::<Connection>::at(world, options, state, link, true);
    let store = async {
        while let Some(window) = sent.recv().await {
            window.stored.map(|stored| stored.send(()));
        }
    };
    tokio::select! { biased; () = sleep(awake) => {}, _ = engine.read() => {}, () = store => {} }
}

async fn host(world: &Shared, options: Options) {
    let (windows, mut sent) = mpsc::channel(2);
    let (state, requests) = world.lock().pipeline.start();
    let link = Link { windows, requests, status: Default::default(), spill_folder: "".into(), until_caught_up: false };
    let mut engine = Engine::<Connection>::at(world.clone(), options, state, link, true);
    // Dropping the set stops the engine.
    let mut reading = JoinSet::new();
    reading.spawn(async move {
        loop {
            match engine.read().await {
                Err(error) if engine.may_pass(&error) => {
                    tracing::warn!("{error:#}");
                    sleep(backoff(1)).await;
                }
                ended => return ended,
            }
        }
    });
    let mut unstored = Vec::new();
    while let Some(window) = sent.recv().await {
        let commits = window.checkpoint.is_some();
        unstored.push(window);
        let delay = world.lock().up_to(8);
        sleep(delay).await;
        if commits && (sent.is_empty() || world.lock().random.bool()) {
            unstored.drain(..).for_each(|window| world.lock().pipeline.store(window));
        }
    }
    let ended = reading.join_next().await;
    world.lock().pipeline.object(format!("the source ended: {ended:?}"));
}

pub async fn resync_stale_copies(world: Shared) {
    loop {
        sleep(Duration::from_millis(700)).await;
        world.lock().pipeline.resync_stale();
    }
}
