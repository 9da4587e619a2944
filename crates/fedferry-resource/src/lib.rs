//! Leases on GPUs and other units. A hold expires by itself, and an allocation is freed exactly once.
//!
//! ```
//! use fedferry_resource::{ListPool, Manager, Requirement};
//!
//! let manager = Manager::new(ListPool::new([("gpu", ["0", "1"])])?);
//! let wanted = Requirement::from_iter([("gpu", 1.0)]);
//!
//! let token = manager.check("job-1", &wanted)?;
//! let allocation = manager.allocate(&token, "job-1", &wanted)?;
//! assert_eq!(allocation.shares()[0].unit, "0");
//!
//! drop(allocation);
//! assert_eq!(manager.report().free.len(), 2);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod gpu;
mod lease;
mod list;
mod manager;
mod pool;

pub use gpu::GpuPool;
pub use lease::{Lease, LeaseError, Refusal, Report, Token};
pub use list::ListPool;
pub use manager::{Allocation, Manager, Settings};
pub use pool::{ConfigError, GPU, Misfit, Pool, Requirement, Share};
