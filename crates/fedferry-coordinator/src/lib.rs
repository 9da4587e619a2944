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
mod experiment;
mod job;
mod remote;
mod report;
mod server;
mod standing;
mod study_job;
mod wire;
mod workflow;

pub use app::contents_of;
pub use experiment::{Baselines, SweepFolder};
pub use job::snapshot::Snapshot;
pub use remote::{Ended, Remote, check_can_fetch_into};
pub use report::{Finished, Reports, Viewers, ask_status, write_reports};
pub use server::{Server, ServerOptions};
pub use standing::{JobLogs, StandingServer, describe_server_audit};
pub use study_job::{PreparedStudy, SiteSupervisor, StudyJob};
pub use wire::{JobId, JobRow, read_as_request};
pub use workflow::study::scored::evaluating;
