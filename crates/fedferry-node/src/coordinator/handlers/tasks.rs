//! Requests to the job's cell: tasks, results and metrics.

use std::sync::{Arc, Once};
use std::time::Duration;

use fedferry_net::{Cell, Fault, Message, Request};
use fedferry_pipe::Params;
use fedferry_tensor::Error;
use fedferry_tensor::net::{TensorReceiver, TensorSender, Topic};
use tokio::time::timeout;

use super::answers;
use crate::coordinator::activity::Activity;
use crate::coordinator::inbox::{Awaited, Inbox, Input, Tensors, Unusable};
use crate::coordinator::metrics::MetricsLog;
use crate::coordinator::plan::StepKind;
use crate::coordinator::rehearsal::Rehearsal;
use crate::coordinator::revocation::Revoker;
use crate::coordinator::study::Study;
use crate::job::Role;
use crate::proto::job::{AUX_CHANNEL, JobReply, JobRequest, NumberedBatch, TASK_CHANNEL};
use crate::proto::task::{NextTask, TaskResult};
use crate::support::blocking;
use crate::support::names::site_of;

/// How long a request for a task is held before the site is told to ask again.
const HOLD: Duration = Duration::from_secs(30);

pub(crate) struct TaskHandler {
    pub(in crate::coordinator) inbox: Inbox,
    pub(in crate::coordinator) metrics: Arc<MetricsLog>,
    pub(in crate::coordinator) study: Arc<Study>,
    pub(in crate::coordinator) activity: Activity,
    pub(in crate::coordinator) revoker: Arc<Revoker>,
    /// Only under `run`.
    pub(in crate::coordinator) rehearsal: Option<Arc<Rehearsal>>,
    pub(crate) cell: Cell,
    pub(crate) results: TensorReceiver,
    /// The warning of a trainer that trains when it is asked to evaluate.
    pub(crate) needless_training: Once,
    /// The warning of one that does not return its local tensors.
    pub(crate) unkept_local: Once,
}

impl TaskHandler {
    pub(crate) fn serve(self) {
        let cell = self.cell.clone();
        let handler = Arc::new(self);
        for channel in [TASK_CHANNEL, AUX_CHANNEL] {
            let handler = handler.clone();
            cell.handle(channel, "*", move |request| handler.clone().answer(request));
        }
    }

    async fn answer(self: Arc<Self>, request: Request) -> Result<Message, Fault> {
        let origin = request.origin.clone();
        let site = site_of(&origin);
        let reply = match JobRequest::decode(request).await? {
            JobRequest::Hello => {
                self.activity.note_queue(site, None);
                JobReply::Hello
            }
            JobRequest::Heartbeat { queued } => {
                self.activity.note_queue(site, queued);
                JobReply::Ok
            }
            JobRequest::GetTask => JobReply::Task(self.next_task(site).await),
            JobRequest::CheckTask { id, weight } => {
                if let Some(weight) = weight {
                    self.inbox.send(Input::Weight {
                        site: site.into(),
                        weight,
                    });
                }
                if self.awaited(site, &id).await?.is_some() {
                    JobReply::Ok
                } else {
                    JobReply::TaskUnknown
                }
            }
            JobRequest::Submit(result) => {
                self.take_result(&origin, *result).await?;
                JobReply::Submitted
            }
            JobRequest::Metrics(batch) => {
                self.take_metrics(site, batch).await?;
                JobReply::Ok
            }
            JobRequest::GetPart(role) => {
                self.send_part(&origin, role).await?;
                JobReply::Ok
            }
            JobRequest::Unknown => JobReply::TopicUnknown,
        };
        Ok(reply.encode())
    }

    async fn next_task(&self, site: &str) -> NextTask {
        let next = self.inbox.request(|reply| Input::AskTask {
            site: site.into(),
            reply,
        });
        match timeout(HOLD, next).await {
            Ok(Ok(NextTask::Ready(mut task))) if !task.roster.is_empty() => {
                task.revoked = self.revoker.signed_list();
                NextTask::Ready(task)
            }
            Ok(Ok(next)) => next,
            // A newer request has taken this one's place, or the coordinator is stopping.
            Ok(Err(_)) => NextTask::TryAgain(None),
            Err(_) => NextTask::TryAgain(Some(Duration::ZERO)),
        }
    }

    async fn awaited(&self, site: &str, task_id: &str) -> Result<Option<Awaited>, Fault> {
        let check = |reply| Input::CheckTask {
            site: site.into(),
            task_id: task_id.into(),
            reply,
        };
        self.inbox.ask(check).await
    }

    /// Returns once the site has the starting model's tensors of one role.
    async fn send_part(&self, origin: &str, role: Role) -> Result<(), Fault> {
        let sender = TensorSender::new(&self.cell, origin, Topic::TaskData);
        let site = site_of(origin);
        let on_progress = self
            .activity
            .follow_model(site, &format!("{} tensors", role.name()));
        match sender
            .send(role.name(), self.study.part(role), on_progress)
            .await
        {
            Ok(sent) => {
                self.activity.model_arrived(site);
                self.inbox.send(Input::ModelSent {
                    bytes: sent.bytes_sent,
                });
                Ok(())
            }
            Err(error) if error.is_transient() => Err(Fault::unavailable(error)),
            Err(Error::Net(error)) => Err(Fault::new(error)),
            Err(ours) => {
                self.inbox.stop(&ours);
                Err(Fault::unavailable(ours))
            }
        }
    }

    async fn take_result(&self, origin: &str, result: TaskResult) -> Result<(), Fault> {
        let site = site_of(origin);
        let Some(Awaited {
            step,
            given_up,
            latest_weight,
            ..
        }) = self.awaited(site, &result.task_id).await?
        else {
            return Ok(()); // a repeat, or too late
        };
        // An upload that has stopped short may still hold the file which the site's next one needs.
        if let Some(task_id) = given_up {
            self.results.cancel(origin, &task_id).await;
        }
        if let Some(rehearsal) = &self.rehearsal {
            rehearsal.note_values(&result.scores);
            rehearsal.note_values(&result.meta);
        }
        if result.lacks_local {
            self.unkept_local.call_once(|| {
                tracing::warn!("the trainer of {site} sends none of the local tensors, so they keep their starting values. Send them with the others; the site keeps them, and they do not leave it");
            });
        }
        let mut answer = answers::judge(&result, step.kind, self.study.metric(), latest_weight);
        match &mut answer {
            Ok(announced) if step.kind == StepKind::Train && self.study.job.secure_aggregation.is_some() => {
                announced.announcement.clone_from(&result.announcement);
                announced.bound_to.clone_from(&result.bound_to);
                if result.announcement.is_none() {
                    answer = Err(Unusable("it has announced no key".into()));
                }
            }
            Ok(answer) if step.kind.makes_a_model() => {
                let received = self.results.take(origin, &result.task_id);
                let received = received.ok_or_else(|| Fault::unavailable("its model has not arrived"))?;
                answer.tensors = Some(Tensors {
                    model: received.model,
                    is_difference: result.params == Some(Params::Difference),
                    bytes_received: received.bytes_sent,
                });
            }
            Ok(_) if result.has_trained() => self.needless_training.call_once(|| {
                tracing::warn!("{site} answered validate with params, which are not used; if it trains before it scores, its scores are not those of the global model. Branch on is_evaluate()");
            }),
            _ => {}
        }
        let task_id = result.task_id;
        self.inbox
            .ask(|reply| Input::Result {
                site: site.into(),
                task_id,
                answer,
                reply,
            })
            .await
    }

    async fn take_metrics(&self, site: &str, batch: NumberedBatch) -> Result<(), Fault> {
        if let Some(rehearsal) = &self.rehearsal {
            rehearsal.note_metrics(&batch.batch.metrics);
        }
        let log = self.metrics.clone();
        let site = site.to_owned();
        blocking(move || log.append_batch(&site, batch))
            .await
            .map_err(|error| {
                self.inbox.stop(&error);
                Fault::new(format!("{error:#}"))
            })
    }
}
