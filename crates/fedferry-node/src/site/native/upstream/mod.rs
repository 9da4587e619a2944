//! How tasks, results and metrics travel between a native job and its server.

mod fedferry;
mod nvflare;

use std::path::{Path, PathBuf};

use fedferry_core::{Map, Shareable};
use fedferry_tensor::{Error, Model};

pub(super) use fedferry::Fedferry;
pub(super) use nvflare::Nvflare;

use crate::job::Role;
use crate::proto::job::NumberedBatch;
use crate::proto::outcome::Ending;
use crate::proto::task::Task;
use crate::site::egress::{Cleared, OutgoingResult};

/// One kind of server. Each call is one attempt, and may be repeated after a transient error.
pub(super) trait Upstream: Sync {
    /// The reply to a request for a task, with any part of the model that came along.
    type Reply: Send + Sync;

    /// Whether a site whose trainer has failed stays in the job, and answers each task with that failure.
    const AWAITS_ANSWERS: bool;

    fn ask_for_task(&self) -> impl Future<Output = Result<Self::Reply, Error>> + Send;

    /// The message in a reply.
    fn message(reply: &Self::Reply) -> &Shareable;

    /// Returns once the model of `task` is in `file`.
    fn receive_model(
        &self,
        reply: Self::Reply,
        task: &Task,
        file: &Path,
    ) -> impl Future<Output = Result<Arrival, Error>> + Send;

    /// The model that has arrived last, if it has come with the hashes of its blocks.
    fn latest_model(&self) -> Option<Model> {
        None
    }

    /// Fetches the starting model's frozen or local tensors, and returns their file.
    fn receive_part(&self, role: Role) -> impl Future<Output = Result<PathBuf, Error>> + Send;

    fn send_result(
        &self,
        outgoing: &Cleared<OutgoingResult>,
    ) -> impl Future<Output = Result<(), Error>> + Send;

    fn send_metrics(
        &self,
        metrics: &Cleared<NumberedBatch>,
    ) -> impl Future<Output = Result<(), fedferry_net::Error>> + Send;

    /// Waits until the server has been out of reach for too long, and says how that ends the job.
    fn lost(&self) -> impl Future<Output = Ending> + Send;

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
}
