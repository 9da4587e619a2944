//! The jobs of a site, each from its start until the server has heard how it ended.

mod folders;
mod job;
mod recovery;
mod supervisor;
mod table;
mod trainers_files;

use fedferry_resource::Manager;

pub(crate) use folders::{JobFolders, MARKER, META, STAMP, is_to_be_kept, keep_pruning};
pub(crate) use job::{Direction, Meter, RunningJob, Stage};
pub(crate) use recovery::end_left_jobs;
pub use recovery::end_orphans;
pub(crate) use supervisor::{Started, Supervisor};
pub(crate) use table::JobTable;
pub use trainers_files::keep_trainers_files;
pub(crate) use trainers_files::{clear_app, note_deployed};

/// Gives up the resources that are held for a job that has not started, if there are any.
pub(crate) fn cancel_hold(resources: &Manager, job: &str) {
    if let Some(token) = resources.hold_of(job)
        && let Err(error) = resources.cancel(&token)
    {
        tracing::debug!("cannot cancel the hold of job {job}: {error}");
    }
}
