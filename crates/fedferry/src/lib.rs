//! A federated-learning site runtime. Each module is a crate that also stands alone, behind the feature of its name.
//!
//! ```
//! # #[cfg(feature = "resource")] {
//! use fedferry::resource::{GpuPool, Manager};
//!
//! let manager = Manager::new(GpuPool::new([("0", 16 << 30)]).unwrap());
//! assert_eq!(manager.report().free[0].to_string(), "gpu 0 (16 GiB)");
//! # }
//! ```

#[cfg(feature = "admin")]
pub use fedferry_admin as admin;
#[cfg(feature = "core")]
pub use fedferry_core as core;
#[cfg(feature = "net")]
pub use fedferry_net as net;
#[cfg(feature = "pipe")]
pub use fedferry_pipe as pipe;
#[cfg(feature = "resource")]
pub use fedferry_resource as resource;
#[cfg(feature = "tensor")]
pub use fedferry_tensor as tensor;
