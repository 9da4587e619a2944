//! Moving a model between cells: in verified blocks between fedferry peers, and in NVFlare's two ways with NVFlare.

mod blocks;
mod linux;
mod nvflare;
mod peer;
mod placement;
mod receiver;
mod store;

pub use blocks::{QuantizedWriter, Sent, TensorSender};
pub use fedferry_core as core;
pub use fedferry_net as cells;
pub use nvflare::{Flavor, Form, MergeError, Outlined, Params};
pub use peer::{Incoming, NvflarePeer, Submission};
pub use placement::{Offer, Placement};
pub use receiver::{Ended, Received, ReceiverBuilder, ReceiverSettings, TensorReceiver, Unclaimed};

use fedferry_net::Workers;

use crate::Error;

const DEFAULT_CHANNEL: &str = "tensor_stream";

/// What a model is to the job that moves it.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topic {
    /// The model of a task.
    TaskData,
    /// The result of a task.
    TaskResult,
}

impl Topic {
    fn name(self) -> &'static str {
        if self == Self::TaskData {
            "task_data"
        } else {
            "task_result"
        }
    }
}

/// Runs disk work and hashing off the async threads, one block at a time, so that a stalled transfer holds no thread.
async fn off_thread<T: Send + 'static>(
    workers: &Workers,
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    workers.run(work).await?
}
