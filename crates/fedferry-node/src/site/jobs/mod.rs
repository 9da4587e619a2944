//! The jobs of a site, each from its start until the server has heard how it ended.

mod folders;
mod job;
mod prune;
mod recovery;
mod supervisor;
mod table;
mod trainers_files;

use fedferry_resource::Manager;

pub(super) use folders::{JobFolders, MARKER, META, STAMP, is_to_be_kept};
pub(super) use job::{Direction, Job, Progress, Stage, Transfer};
pub(super) use prune::keep_pruning;
pub(super) use recovery::end_left_jobs;
pub(crate) use recovery::end_orphans;
pub(super) use supervisor::{Started, Supervisor};
pub(super) use table::JobTable;
pub(crate) use trainers_files::keep_trainers_files;
pub(super) use trainers_files::{clear_app, note_deployed};

/// Gives up the resources that are held for a job that has not started, if there are any.
pub(super) fn cancel_hold(resources: &Manager, job: &str) {
    if let Some(token) = resources.hold_of(job)
        && let Err(error) = resources.cancel(&token)
    {
        tracing::debug!("cannot cancel the hold of job {job}: {error}");
    }
}
