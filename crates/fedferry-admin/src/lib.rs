#![doc = include_str!("../README.md")]

mod app;
mod approvals;
mod audit;
mod dispatcher;
mod engine;
mod message;
mod policy;
mod privacy;
mod processors;
mod refusal;
mod report;
mod start;
mod store_error;

pub use app::App;
pub use approvals::{Approvals, Decision, Submission};
pub use audit::{AuditLog, Chain};
pub use dispatcher::Dispatcher;
pub use engine::{Check, Consumer, Engine, Environment, GpuConsumer, Start};
pub use fedferry_core as core;
pub use fedferry_resource as resource;
pub use message::{AdminMessage, header, topic};
pub use policy::{Denied, Person, Policy, PolicyError};
pub use privacy::{Budget, Charge, Charged, Ledger, PrivacyError};
pub use refusal::{Code, Refusal};
pub use store_error::StoreError;
