//! Feeds each sink from the outbox, on a thread of its own.

mod deliver;
mod known;
mod plugins;
mod remainder;
mod runner;
#[cfg(test)]
mod tests;

pub use plugins::{Consumer, Handoff, SinkPlugins, apart, inspect_apart, render, try_opening};
pub use runner::{Context, Runner, SinkStatus};
