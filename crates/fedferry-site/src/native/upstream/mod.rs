//! How tasks, results and metrics travel between a native job and its server.

mod fedferry;
mod nvflare;

use std::path::{Path, PathBuf};

use fedferry_core::{Map, Shareable};
use fedferry_job::proto::job::NumberedBatch;
use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::proto::task::Task;
use fedferry_tensor::{Error, Model};

use crate::egress::{Cleared, OutgoingResult};

pub(super) use fedferry::Fedferry;
pub(super) use nvflare::Nvflare;

/// One kind of server. Each call is one attempt, and may be repeated after a transient error.
pub(super) trait Upstream: Sync {
    /// The reply to a request for a task, with any part of the model that came along.
    type TaskMessage: Send + Sync;

    /// Whether a site whose trainer has failed stays in the job, and answers each task with that failure.
    const AWAITS_ANSWERS: bool;

    /// Only our own server names the trainer's state that a task starts from, and says which tensors stay local.
    const IS_COORDINATOR: bool;

    fn ask_for_task(&self) -> impl Future<Output = Result<Self::TaskMessage, Error>> + Send;

    /// The message in a reply.
    fn message(reply: &Self::TaskMessage) -> &Shareable;

    /// Returns once the task's own model is in `file`, and any others that go with it are [held](Self::held). For a
    /// task without one, the file has no tensors.
    fn receive_model(
        &self,
        reply: Self::TaskMessage,
        task: &Task,
        file: &Path,
    ) -> impl Future<Output = Result<Arrival, Error>> + Send;

    /// The latest model of this name, if the server names its models.
    fn held(&self, _name: &str) -> Option<Held> {
        None
    }

    fn send_result(
        &self,
        outgoing: &Cleared<OutgoingResult>,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    fn send_metrics(
        &self,
        metrics: &Cleared<NumberedBatch>,
    ) -> impl Future<Output = Result<(), fedferry_net::Error>> + Send;

    /// Waits until the server has been out of reach for too long, and says how that ends the job.
    fn lost(&self) -> impl Future<Output = ExitReport> + Send;

    /// Ends any transfer. Metrics can still be sent afterwards.
    fn close(&self, is_job_done: bool) -> impl Future<Output = ()> + Send;
}

/// How the wait for a task's model has ended.
pub(super) enum Arrival {
    Whole,
    /// It is whole, and the task is for an app of NVFlare's Client API.
    Outlined {
        outline: Map,
        meta: Map,
    },
    /// The task's round has closed meanwhile.
    Withdrawn,
    /// What was sent ahead of the task is of no use. Asking for the task again brings its model in the usual way.
    AskAgain,
}

/// A model that has come with the hashes of its blocks.
#[derive(Clone)]
pub(super) struct Held {
    pub(super) model: Model,
    pub(super) file: PathBuf,
}
