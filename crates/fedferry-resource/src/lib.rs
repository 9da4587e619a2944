#![doc = include_str!("../README.md")]

mod cards;
mod gpu;
#[cfg(feature = "journal")]
mod journal;
mod lease;
mod ledger;
mod list;
mod manager;
#[cfg(feature = "nvml")]
mod nvml;
mod pool;
mod settings;

pub use cards::Card;
pub use gpu::GpuPool;
#[cfg(feature = "journal")]
pub use journal::JournalError;
pub use lease::{Lease, LeaseError, Refusal, Report, Token};
pub use list::ListPool;
pub use manager::{Allocation, Manager};
pub use pool::{ConfigError, GPU, Misfit, Pool, Requirement, Share};
pub use settings::Settings;
