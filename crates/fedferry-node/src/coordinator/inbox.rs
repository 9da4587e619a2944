//! How handlers and background work reach the driver, which alone owns the machine.

use std::collections::BTreeMap;

use fedferry_net::Fault;
use fedferry_tensor::Model;
use tokio::sync::{mpsc, oneshot};

use super::checkpoint::Checkpoint;
use super::machine::{Event, SiteEvent};
use super::plan::Step;
use super::scores::Scores;
use super::snapshot::Snapshot;
use crate::proto::secure::Announcement;
use crate::proto::task::{NextTask, Withheld};

pub(super) enum Input {
    Event(Event),
    /// The reply says whether the site should be running the job.
    Heartbeat {
        site: String,
        instance: String,
        reply: oneshot::Sender<bool>,
    },
    /// The link on which a site sent its heartbeats has ended.
    LinkEnded {
        site: String,
    },
    /// The reply comes once there is a task, or will be none.
    AskTask {
        site: String,
        reply: oneshot::Sender<NextTask>,
    },
    /// The reply is what the task is for, if the site's result for this task is still wanted.
    CheckTask {
        site: String,
        task_id: String,
        reply: oneshot::Sender<Option<Awaited>>,
    },
    /// The reply comes once the result has been taken or dropped.
    Result {
        site: String,
        task_id: String,
        answer: Result<Answer, Unusable>,
        reply: oneshot::Sender<()>,
    },
    /// Bytes of a model that has reached a site.
    ModelSent {
        bytes: u64,
    },
    /// The weight of a result that a site has ready, which may be too late.
    Weight {
        site: String,
        weight: f64,
    },
    Averaged(Checkpoint),
    Snapshot(oneshot::Sender<Snapshot>),
}

/// A step that waits for a site's answer.
pub(super) struct Awaited {
    pub(super) step: Step,
    pub(super) model: Model,
    /// If the step repeats a round: the task whose masked updates are no longer wanted.
    pub(super) given_up: Option<String>,
    /// That of the site's latest result, if that had one.
    pub(super) latest_weight: Option<f64>,
}

/// What a site has returned for a task.
#[derive(Clone)]
pub(super) struct Answer {
    pub(super) weight: Option<f64>,
    pub(super) scores: Scores,
    pub(super) withheld: Withheld,
    /// The keys of the job's `[config]` to which the site has given other values.
    pub(super) overridden: Vec<String>,
    /// Only a round's training has them, or under secure aggregation its second step.
    pub(super) tensors: Option<Tensors>,
    pub(super) announcement: Option<Announcement>,
    pub(super) bound_to: Vec<String>,
}

/// How much each of a step's answers counts. If none has a weight, all count alike. Otherwise only the scores of a site
/// that has yet to train can lack one, and they do not count.
pub(super) fn weights_of(answers: &BTreeMap<String, Answer>) -> BTreeMap<String, f64> {
    let otherwise = if are_unweighted(answers) { 1.0 } else { 0.0 };
    let weight_of =
        |(site, answer): (&String, &Answer)| (site.clone(), answer.weight.unwrap_or(otherwise));
    answers.iter().map(weight_of).collect()
}

pub(super) fn are_unweighted(answers: &BTreeMap<String, Answer>) -> bool {
    answers.values().all(|answer| answer.weight.is_none())
}

#[derive(Clone)]
pub(super) struct Tensors {
    pub(super) model: Model,
    pub(super) is_difference: bool,
    pub(super) bytes_received: u64,
}

/// Why what a site has returned is no answer to its task.
pub(super) struct Unusable(pub(super) String);

/// The queue has no bound of its own. A peer can add to it only by requests, which its link limits.
#[derive(Clone)]
pub(super) struct Inbox(mpsc::UnboundedSender<Input>);

pub(super) fn channel() -> (Inbox, mpsc::UnboundedReceiver<Input>) {
    let (sender, receiver) = mpsc::unbounded_channel();
    (Inbox(sender), receiver)
}

impl Inbox {
    pub(super) fn send(&self, input: Input) {
        _ = self.0.send(input); // once the job has ended, nothing more matters
    }

    pub(super) fn tell(&self, event: Event) {
        self.send(Input::Event(event));
    }

    pub(super) fn tell_of(&self, site: &str, event: SiteEvent) {
        self.tell(Event::Site {
            site: site.into(),
            event,
        });
    }

    /// Stops the job for a cause of the coordinator's own, for which no site is blamed.
    pub(super) fn stop(&self, cause: impl std::fmt::Display) {
        self.tell(Event::Stop {
            cause: format!("{cause:#}"),
        });
    }

    /// Sends the input that `make` builds around a channel for the reply, and returns that channel's end.
    pub(super) fn request<T>(
        &self,
        make: impl FnOnce(oneshot::Sender<T>) -> Input,
    ) -> oneshot::Receiver<T> {
        let (reply, answer) = oneshot::channel();
        self.send(make(reply));
        answer
    }

    /// `None` once the job has ended.
    pub(super) async fn snapshot(&self) -> Option<Snapshot> {
        self.request(Input::Snapshot).await.ok()
    }

    pub(super) async fn ask<T>(
        &self,
        make: impl FnOnce(oneshot::Sender<T>) -> Input,
    ) -> Result<T, Fault> {
        self.request(make)
            .await
            .map_err(|_| Fault::unavailable("the coordinator is stopping"))
    }
}

/// Answers a handler, and says whether that was still waiting. One whose link was cut has gone, and its site asks again.
pub(super) fn reply<T>(channel: oneshot::Sender<T>, answer: T) -> bool {
    channel.send(answer).is_ok()
}
