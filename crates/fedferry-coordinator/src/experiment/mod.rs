//! Experiments that are made of several jobs. This says which jobs those are, and the caller runs them. All of it blocks.

mod baselines;
mod sweep;

pub use baselines::Baselines;
pub use sweep::SweepFolder;
