//! What the user sees of a job: its snapshot while it runs, and its output folder as a page or a table.

mod analysis;
mod bottleneck;
mod charts;
mod comparison;
mod cross_site;
mod curve;
mod document;
mod drawing;
mod files;
mod labels;
mod live;
mod logged;
mod page;
mod privacy;
mod rounds;
mod run;
mod scores;
mod scores_table;
mod software;
mod summary;
mod whole;

pub(crate) use analysis::publish;
pub use files::{Reports, write_reports};
pub(crate) use files::{remove_outdated, write_final};
pub(crate) use live::{LocalJob, Shown, StatusSocket, history_of};
pub use live::{Viewers, ask_status};
pub use summary::Finished;
