//! Stands in for `client` in a build without the `kafka` feature, where no consumer can exist.

use std::time::Duration;

use anyhow::{Result, bail};
use tokio::sync::mpsc::UnboundedSender;

use super::log::{Log, Polled, Rebalance, Topic};
use super::options::{Options, Partition};
use crate::target::Failure;

pub enum Client {}

impl Client {
    pub fn new(_: &Options) -> Result<Self> {
        bail!(Failure::not_built("kafka").message)
    }

    pub fn connect(options: &Options) -> Result<Self> {
        Client::new(options)
    }

    pub fn topics(&self) -> Result<Vec<String>> {
        match *self {}
    }

    pub fn topic(&self, _: &str) -> Result<Option<Topic>> {
        match *self {}
    }

    pub fn log(&self, _: &Partition) -> Result<Log> {
        match *self {}
    }

    pub fn committed(&self, _: &Partition) -> Result<Option<i64>> {
        match *self {}
    }

    pub fn read_from(&self, _: &Partition, _: i64) -> Result<()> {
        match *self {}
    }

    pub fn poll(&self, _: Duration) -> Result<Polled> {
        match *self {}
    }
}

#[derive(Clone)]
pub struct Member(std::convert::Infallible);

impl Member {
    pub fn new(_: &Options, _: UnboundedSender<Rebalance>) -> Result<Self> {
        bail!(Failure::not_built("kafka").message)
    }

    pub fn attend(&self, _: &Options, _: impl Fn(Option<String>)) -> Result<()> {
        match self.0 {}
    }

    pub fn leave(&self) {
        match self.0 {}
    }

    pub fn close(self) {
        match self.0 {}
    }

    pub fn commit(&self, _: &[(Partition, i64)]) -> Result<()> {
        match self.0 {}
    }
}
