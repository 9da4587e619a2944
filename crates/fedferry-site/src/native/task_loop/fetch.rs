//! Getting a task and its model, or declining it.

use anyhow::{Context, Result};
use fedferry_job::proto::task::{NextTask, Task};
use tokio::time::sleep;

use super::{TaskLoop, discard};
use crate::egress::TaskFailure;
use crate::native::job_cell::LONGEST_PAUSE;
use crate::native::upstream::{Arrival, Upstream};

impl<U: Upstream> TaskLoop<'_, U> {
    /// Waits for a task and its model, or returns `None` once the job is over.
    pub(super) async fn next_task(&self) -> Result<Option<Task>> {
        loop {
            let Some((task, reply)) = self.ask_for_task().await? else {
                return Ok(None);
            };
            if self.egress.answers_itself(&task) {
                return Ok(Some(task));
            }
            let Task { name, round, .. } = &task;
            let is_for_the_site = task.is_delivery() && self.native.tensors.has_local();
            if !self.native.takes(name) && !is_for_the_site {
                let cause = format!(
                    "the server sent the task {name:?}, but the app lists only {:?} for its trainer",
                    self.native.tasks
                );
                tracing::warn!("{cause}");
                self.decline(task, reply, TaskFailure::new(cause)).await?;
                continue;
            }
            if self.native.client_api.is_none() {
                task.check_brings_weights()?;
            }
            self.job.progress.lock().round = Some(*round);
            self.job.note_wait("the task's model to arrive");
            let file = self.model_file(&task);
            match self.upstream.receive_model(reply, &task, &file).await {
                Ok(Arrival::Whole) => return Ok(Some(task)),
                Ok(Arrival::Outlined { outline, meta }) => {
                    return Ok(Some(Task {
                        outline: Some(outline),
                        meta,
                        ..task
                    }));
                }
                Ok(Arrival::Withdrawn) => {
                    tracing::warn!("round {round}: it has closed before its model had arrived");
                }
                Ok(Arrival::AskAgain) => {}
                Err(error) if error.is_transient() => {
                    self.cell.back_off("receiving the model", &error).await
                }
                Err(error) => {
                    return Err(error)
                        .context(format!("cannot receive the model of the task {name}"));
                }
            }
        }
    }

    /// Waits for a task and the reply that brought it, or returns `None` once the job is over.
    async fn ask_for_task(&self) -> Result<Option<(Task, U::TaskMessage)>> {
        self.job
            .note_wait("the next task, which comes once the other sites have answered");
        loop {
            let reply = match self.upstream.ask_for_task().await {
                Err(error) if error.is_transient() => {
                    self.cell.back_off("asking for a task", &error).await;
                    continue;
                }
                other => other.context("cannot get a task")?,
            };
            match NextTask::decode(U::message(&reply))? {
                NextTask::Ready(task) => return Ok(Some((*task, reply))),
                NextTask::Over => return Ok(None),
                NextTask::TryAgain(advice) => {
                    sleep(advice.unwrap_or(LONGEST_PAUSE).min(LONGEST_PAUSE)).await
                }
            }
        }
    }

    /// Answers every task with a failure, until the server has no more. It gives the open task again.
    pub(in crate::native) async fn decline_all(&self, mut failure: TaskFailure) -> Result<()> {
        while let Some((task, reply)) = self.ask_for_task().await? {
            self.decline(task, reply, failure.clone()).await?;
            failure.has_raised = false;
        }
        Ok(())
    }

    async fn decline(&self, task: Task, reply: U::TaskMessage, failure: TaskFailure) -> Result<()> {
        // Taken and thrown away, since the server holds on to a model until then.
        let file = self.model_file(&task);
        if let Err(error) = self.upstream.receive_model(reply, &task, &file).await {
            tracing::debug!("the model of a declined task has not arrived: {error}");
        }
        discard(file).await?;
        self.return_result(self.egress.failure(task, failure)?)
            .await
    }
}
