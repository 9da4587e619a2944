//! The coordinator: a server runs jobs, a job runs a workflow, and a workflow asks for steps.
//!
//! It is a part of the program, and promises no interface to other programs.

#![allow(
    missing_docs,
    clippy::exhaustive_enums,
    clippy::exhaustive_structs,
    reason = "only the program uses it"
)]

mod app;
mod job;
mod report;
mod server;
mod study_job;
mod workflow;

pub use app::contents_of;
pub use job::snapshot::Snapshot;
pub use report::{Finished, Viewers, ask_status, write_reports};
pub use server::{Server, ServerOptions};
pub use study_job::{PreparedStudy, SiteSupervisor, StudyJob};
pub use workflow::study::scored::evaluating;
