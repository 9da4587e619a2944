//! What the user sees of a job: its snapshot while it runs, and its output folder as a page or a table.

mod analysis;
mod chart;
mod comparison;
mod curve;
mod document;
mod files;
mod labels;
mod logged;
mod monitor;
mod page;
mod rounds;
mod run;
mod scores_table;
mod summary;
mod viewers;

pub(crate) use analysis::publish;
pub use files::write_reports;
pub(crate) use files::{leave, withdraw};
pub(crate) use monitor::{LocalJob, Shown};
pub use summary::Finished;
pub(crate) use viewers::StatusSocket;
pub use viewers::{Viewers, ask_status};
