#![doc = include_str!("../README.md")]

mod dispatcher;
mod engine;
mod message;
mod policy;
mod processors;
mod report;
mod start;

pub use dispatcher::Dispatcher;
pub use engine::{Check, Consumer, Engine, Environment, GpuConsumer, Start};
pub use fedferry_core as core;
pub use fedferry_resource as resource;
pub use message::{AdminMessage, header, topic};
pub use policy::{Denied, Person, Policy, PolicyError};
