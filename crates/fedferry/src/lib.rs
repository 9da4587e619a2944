#![doc = include_str!("../README.md")]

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
#[cfg(feature = "stats")]
pub use fedferry_stats as stats;
#[cfg(feature = "tensor")]
pub use fedferry_tensor as tensor;
