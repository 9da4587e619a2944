//! How handlers and background work reach the driver, which alone owns the machine.

use std::sync::{Arc, OnceLock};

use fedferry_job::proto::task::{Fingerprints, NextTask};
use fedferry_net::Fault;
use fedferry_tensor::Growing;
use tokio::sync::{mpsc, oneshot};

use super::machine::{self, SiteEvent, Usable};
use super::request::Request;
use super::snapshot::Snapshot;
use super::step::SiteResult;

pub(super) type Event = machine::Event<Arc<Request>, SiteResult>;

pub(crate) enum Input {
    Event(Event),
    /// The reply says whether the site should be running the job.
    Heartbeat {
        site: String,
        instance: String,
        reply: oneshot::Sender<bool>,
    },
    /// The reply comes once there is a task, or will be none.
    AskTask {
        site: String,
        held: Fingerprints,
        reply: oneshot::Sender<NextTask>,
    },
    /// The reply is the task's request, if the site's result for it is still wanted.
    CheckTask {
        site: String,
        task_id: String,
        reply: oneshot::Sender<Option<Arc<Request>>>,
    },
    /// The reply comes once the result has been taken or dropped.
    Result {
        site: String,
        task_id: String,
        result: Result<Usable<SiteResult>, String>,
        reply: oneshot::Sender<()>,
    },
    /// The sites of the request `after` are to get this model with their next task.
    SendAhead {
        model: Growing,
        after: Arc<Request>,
    },
    Snapshot(oneshot::Sender<Snapshot>),
    /// Someone wants the job stopped, which is no failure.
    StopOnRequest {
        cause: String,
    },
}

impl Input {
    /// Whether it is one of those that every site sends in every step. Several of these can be taken in one go.
    pub(super) fn is_routine(&self) -> bool {
        matches!(
            self,
            Self::AskTask { .. } | Self::CheckTask { .. } | Self::Result { .. }
        )
    }
}

/// The queue has no bound of its own. A peer can add to it only by requests, which its link limits.
#[derive(Clone)]
pub(crate) struct Inbox {
    inputs: mpsc::UnboundedSender<Input>,
    last: Arc<OnceLock<Snapshot>>,
}

pub(crate) fn channel() -> (Inbox, mpsc::UnboundedReceiver<Input>) {
    let (inputs, receiver) = mpsc::unbounded_channel();
    let last = Arc::default();
    (Inbox { inputs, last }, receiver)
}

impl Inbox {
    pub(crate) fn send(&self, input: Input) {
        _ = self.inputs.send(input); // once the job has ended, nothing more matters
    }

    pub(crate) fn tell(&self, event: Event) {
        self.send(Input::Event(event));
    }

    pub(crate) fn tell_of(&self, site: &str, event: SiteEvent) {
        self.tell(Event::Site {
            site: site.into(),
            event,
        });
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.inputs.is_closed()
    }

    /// Stops the job for a cause of the coordinator's own, for which no site is blamed.
    pub(crate) fn stop(&self, cause: impl std::fmt::Display) {
        self.tell(Event::Stop {
            cause: format!("{cause:#}"),
        });
    }

    pub(crate) fn stop_on_request(&self, cause: String) {
        self.send(Input::StopOnRequest { cause });
    }

    /// Sends the input that `make` builds around a channel for the reply, and returns that channel's end.
    pub(crate) fn request<T>(
        &self,
        make: impl FnOnce(oneshot::Sender<T>) -> Input,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.send(make(reply));
        answer
    }

    /// `None` once the job has ended.
    pub(crate) async fn snapshot(&self) -> Option<Snapshot> {
        self.request(Input::Snapshot).await.ok()
    }

    pub(super) fn leave_last(&self, snapshot: Snapshot) {
        self.last.get_or_init(|| snapshot);
    }

    /// How the job stood at its end, once it has ended.
    pub(crate) fn last_snapshot(&self) -> Option<Snapshot> {
        self.last.get().cloned()
    }

    pub(crate) async fn ask<T>(
        &self,
        make: impl FnOnce(oneshot::Sender<T>) -> Input,
    ) -> Result<T, Fault> {
        self.request(make)
            .await
            .map_err(|_| Fault::unavailable("the coordinator is stopping"))
    }
}

/// Answers a handler, and says whether that was still waiting. One whose link was cut has gone, and its site asks again.
pub(crate) fn reply<T>(channel: oneshot::Sender<T>, answer: T) -> bool {
    channel.send(answer).is_ok()
}
