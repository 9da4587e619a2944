//! What jobs run. Each workflow asks its job for steps, and keeps its own state in the output folder.

pub(crate) mod analysis;
pub(crate) mod script;
pub(crate) mod study;
