//! All that a site keeps in its kit: where it is, what each task leaves for the next, and the audit record.

pub(crate) mod audit;
pub(crate) mod ledgers;
pub(crate) mod model_parts;
pub(crate) mod saved;
mod state_archive;
pub(crate) mod studies;
pub(crate) mod tasks;
pub(crate) mod trainer_state;
pub(crate) mod workspace;
