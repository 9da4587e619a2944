//! Task after task: fetch it and its model, have the trainer do it, and return the result.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fedferry_pipe::{Outcome, Task as Work};
use tokio::time::sleep;

use super::job_cell::JobCell;
use super::metrics::MetricsQueue;
use super::secure::SecureRounds;
use super::stored::Answer;
use super::trainer::Trainer;
use super::upstream::{Arrival, Upstream};
use crate::app::Native;
use crate::job::Role;
use crate::proto::outcome::{Ending, code};
use crate::proto::task::{DELIVER, MASK, NextTask, Task};
use crate::site::counters::COUNTERS;
use crate::site::egress::{Cleared, Egress, Failure, OutgoingResult, Trained};
use crate::site::jobs::Job;
use crate::site::parts::{FixedParts, TaskModel};
use crate::site::secure::Round;
use crate::site::workspace::file_for;
use crate::support::{blocking, files};

/// NVFlare advises 2 s between questions, which would add a second to the average round.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
const CONNECTING: &str = "its trainer to connect, as `init()` does";

/// Where a job with local tensors keeps them, and where it ends with its own whole model.
pub(super) struct OwnFiles {
    pub(super) local_tensors: PathBuf,
    pub(super) final_model: PathBuf,
}

pub(super) struct TaskLoop<'a, U> {
    pub(super) job: &'a Job,
    pub(super) native: &'a Native,
    /// For models.
    pub(super) folder: &'a Path,
    /// Where the trainer writes.
    pub(super) results: PathBuf,
    pub(super) own_files: &'a OwnFiles,
    pub(super) cell: &'a JobCell,
    pub(super) upstream: &'a U,
    pub(super) egress: &'a Egress,
    pub(super) metrics: &'a MetricsQueue,
    pub(super) secure: Option<Arc<SecureRounds>>,
}

impl<U: Upstream> TaskLoop<'_, U> {
    /// Runs until the server has no more tasks, and then lets the trainer end.
    pub(super) async fn run(&self, trainer: &mut Trainer) -> Ending {
        match self
            .cell
            .ended()
            .run_until_cancelled(self.do_tasks(trainer))
            .await
        {
            Some(Err(error)) => Ending::failed(code::EXCEPTION, error),
            Some(Ok(())) | None => {
                self.job.note_wait("its trainer to end");
                if trainer.is_for_one_task() {
                    trainer.retire(true).await;
                }
                trainer.finish().await
            }
        }
    }

    async fn do_tasks(&self, trainer: &mut Trainer) -> Result<()> {
        let mut latest_model = None;
        let mut fixed_parts = None;
        loop {
            let next = async {
                let task = self.next_task().await?;
                if task.is_some() && fixed_parts.is_none() && !self.native.tensors.is_whole_model()
                {
                    fixed_parts = Some(self.receive_fixed_parts().await?);
                }
                anyhow::Ok(task)
            };
            let next = tokio::select! {
                next = next => next?,
                failure = trainer.failed() => return Err(failure),
            };
            let Some(task) = next else { return Ok(()) };
            if self.brings_roster(&task) {
                self.job.note_wait("the server to take the masked update");
                let round = task.round;
                self.return_result(self.egress.masked(task).await?, round)
                    .await?;
                continue;
            }
            let model = self.model_file(&task);
            // Removed, never rewritten: a trainer that still has it mapped keeps its content.
            if let Some(older) = latest_model.replace(model.clone())
                && older != model
            {
                discard(older).await?;
            }
            match &fixed_parts {
                Some(fixed) => self.do_task_in_parts(trainer, task, fixed).await?,
                None => {
                    self.train(trainer, self.for_trainer(&task), task, None)
                        .await?
                }
            }
            COUNTERS.tasks.inc();
        }
    }

    async fn train(
        &self,
        trainer: &mut Trainer,
        mut work: Work,
        task: Task,
        parts: Option<TaskModel>,
    ) -> Result<()> {
        if let Some(secure) = &self.secure {
            let start = self
                .upstream
                .latest_model()
                .context("the task has no model")?;
            let frozen = parts.as_ref().map(|parts| parts.frozen.clone());
            let (rounds, begun) = (secure.clone(), task.clone());
            if let Some(round) =
                blocking(move || rounds.begin(&begun, start, frozen.as_ref())).await?
            {
                return self
                    .train_securely(trainer, work, task, parts, (secure, round))
                    .await;
            }
        }
        let outcome = match self.ask_trainer(trainer, &mut work).await {
            // The next task has a new process, and may fare better.
            Err(error) if trainer.is_for_one_task() => {
                trainer.retire(false).await;
                return self.return_failure(task, error).await;
            }
            outcome => outcome?,
        };
        let outgoing = self.clear(task, outcome, &work, parts, None).await?;
        self.return_result(outgoing, work.round).await?;
        if trainer.is_for_one_task() {
            self.job.note_wait("its trainer to end");
            trainer.retire(true).await;
        }
        discard(work.result).await
    }

    /// Announces the round's update, which is the stored one if the round is being repeated.
    async fn train_securely(
        &self,
        trainer: &mut Trainer,
        mut work: Work,
        task: Task,
        parts: Option<TaskModel>,
        (secure, round): (&Arc<SecureRounds>, Round),
    ) -> Result<()> {
        let again = file_for(self.folder, "stored", &task.id);
        let recall = {
            let (secure, round, again) = (secure.clone(), round.clone(), again.clone());
            move || secure.recall(&round, &again)
        };
        let (outcome, logged) = match blocking(recall).await {
            Ok(Some(Answer { outcome, logged })) => {
                tracing::info!(
                    "round {}: it is repeated with the stored update",
                    task.round
                );
                work.result = again;
                self.metrics.add_copies(logged);
                (outcome, None)
            }
            Ok(None) => {
                self.metrics.begin_copying();
                let outcome = self.ask_trainer(trainer, &mut work).await?;
                (outcome, Some(self.metrics.take_copies()))
            }
            Err(error) => return self.return_failure(task, error).await,
        };
        let outgoing = self
            .clear(task, outcome.clone(), &work, parts, Some(round.clone()))
            .await?;
        if let Some(logged) = logged.filter(|_| outgoing.result.announcement.is_some()) {
            let (secure, result) = (secure.clone(), work.result.clone());
            blocking(move || secure.store(&round, &result, Answer { outcome, logged })).await?;
        }
        self.return_result(outgoing, work.round).await?;
        discard(work.result).await
    }

    async fn clear(
        &self,
        task: Task,
        outcome: Outcome,
        work: &Work,
        parts: Option<TaskModel>,
        round: Option<Round>,
    ) -> Result<Cleared<OutgoingResult>> {
        self.job.note_wait("the server to take the result");
        self.metrics.flush(self.cell, self.upstream).await; // so that the round's checkpoint has them
        let trained = Trained {
            outcome,
            work: work.clone(),
            transfer: self.native.params_transfer_type,
            parts,
            round,
        };
        self.egress.result(task, trained).await
    }

    async fn return_failure(&self, task: Task, error: anyhow::Error) -> Result<()> {
        let round = task.round;
        tracing::warn!("round {round}: {error:#}");
        let failure = self
            .egress
            .failure(task, Failure::new(format!("{error:#}")))?;
        self.return_result(failure, round).await
    }

    fn brings_roster(&self, task: &Task) -> bool {
        self.secure.is_some() && task.name == MASK
    }

    async fn ask_trainer(&self, trainer: &mut Trainer, work: &mut Work) -> Result<Outcome> {
        tracing::info!(
            "round {}: the trainer has the task {}",
            work.round,
            work.name
        );
        self.job.note_wait(CONNECTING);
        trainer.wait_until_connected().await?;
        self.job.note_wait("its trainer to answer the task");
        let outcome = trainer.run(work).await?;
        work.result = trainer.take_result(&work.result)?;
        Ok(outcome)
    }

    async fn receive_fixed_parts(&self) -> Result<FixedParts> {
        Ok(FixedParts {
            rules: self.native.tensors.clone(),
            frozen_file: self.receive_part(Role::Frozen).await?,
            local_file: self.receive_part(Role::Local).await?,
            store: self.own_files.local_tensors.clone(),
        })
    }

    async fn receive_part(&self, role: Role) -> Result<PathBuf> {
        loop {
            match self.upstream.receive_part(role).await {
                Err(error) if error.is_transient() => {
                    self.cell.back_off("receiving the model", &error).await
                }
                other => {
                    return other
                        .with_context(|| format!("cannot receive the {} tensors", role.name()));
                }
            }
        }
    }

    async fn do_task_in_parts(
        &self,
        trainer: &mut Trainer,
        task: Task,
        fixed: &FixedParts,
    ) -> Result<()> {
        let mut work = self.for_trainer(&task);
        let parts = {
            let fixed = fixed.clone();
            let work = work.clone();
            let local_from = task.local_from.clone();
            blocking(move || fixed.for_task(&work.id, &work.model, local_from.as_deref())).await?
        };
        if task.name == DELIVER {
            return self.save_final_model(task, parts).await;
        }

        self.job.note_wait(CONNECTING);
        let has_frozen = !parts.frozen.layout().tensors().is_empty();
        let joined = if has_frozen && !trainer.accepts_frozen().await? {
            Some(parts.whole()?)
        } else {
            work.frozen = has_frozen.then(|| fixed.frozen_file.clone());
            fixed
                .rules
                .has_local()
                .then(|| parts.trained())
                .transpose()?
        };
        let joined_file = file_for(self.folder, "joined", &task.id);
        if let Some(joined) = joined {
            work.model = joined_file.clone();
            let file = joined_file.clone();
            blocking(move || Ok(joined.save_unsynced(&file)?)).await?;
        }
        self.train(trainer, work, task, Some(parts)).await?;
        discard(joined_file).await
    }

    async fn save_final_model(&self, task: Task, parts: TaskModel) -> Result<()> {
        let file = self.own_files.final_model.clone();
        blocking(move || {
            if let Some(folder) = file.parent() {
                files::create_durable_folder(folder)?;
                files::discard_drafts(folder);
            }
            Ok(parts.whole()?.save(&file)?)
        })
        .await?;
        tracing::info!(
            "the final model with this site's local tensors is {}",
            self.own_files.final_model.display()
        );
        let round = task.round;
        self.return_result(self.egress.receipt(task)?, round).await
    }

    /// Answers every task with a failure, until the server has no more. It gives the open task again.
    pub(super) async fn decline_all(&self, cause: &str, mut has_raised: bool) -> Result<()> {
        while let Some((task, reply)) = self.ask_for_task().await? {
            self.decline(
                task,
                reply,
                Failure {
                    cause: cause.into(),
                    has_raised,
                },
            )
            .await?;
            has_raised = false;
        }
        Ok(())
    }

    async fn decline(&self, task: Task, reply: U::Reply, failure: Failure) -> Result<()> {
        // Taken and thrown away, since the server holds on to a model until then.
        let file = self.model_file(&task);
        if let Err(error) = self.upstream.receive_model(reply, &task, &file).await {
            tracing::debug!("the model of a declined task has not arrived: {error}");
        }
        discard(file).await?;
        let round = task.round;
        self.return_result(self.egress.failure(task, failure)?, round)
            .await
    }

    /// Waits for a task and the reply that brought it, or returns `None` once the job is over.
    async fn ask_for_task(&self) -> Result<Option<(Task, U::Reply)>> {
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

    /// Waits for a task and its model, or returns `None` once the job is over.
    async fn next_task(&self) -> Result<Option<Task>> {
        loop {
            let Some((task, reply)) = self.ask_for_task().await? else {
                return Ok(None);
            };
            if self.brings_roster(&task) {
                return Ok(Some(task));
            }
            let Task { name, round, .. } = &task;
            let is_for_the_site = name == DELIVER && self.native.tensors.has_local();
            if !self.native.takes(name) && !is_for_the_site {
                let cause = format!(
                    "the server sent the task {name:?}, but the app lists only {:?} for its trainer",
                    self.native.tasks
                );
                tracing::warn!("{cause}");
                self.decline(task, reply, Failure::new(cause)).await?;
                continue;
            }
            if self.native.client_api.is_none() {
                task.check_brings_weights()?;
            }
            self.job.progress.lock().round = Some(*round);
            self.job.note_wait("the task's model to arrive");
            match self
                .upstream
                .receive_model(reply, &task, &self.model_file(&task))
                .await
            {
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
                    discard(self.model_file(&task)).await?; // in case its last block came just then
                }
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

    fn model_file(&self, task: &Task) -> PathBuf {
        file_for(self.folder, "model", &task.id)
    }

    fn for_trainer(&self, task: &Task) -> Work {
        let mut work = Work::default();
        work.id = task.id.clone();
        work.name = task.name.clone();
        work.round = task.round;
        work.total_rounds = task.total_rounds;
        work.meta = task.meta.clone();
        work.outline = task.outline.clone();
        work.model = self.model_file(task);
        work.result = file_for(&self.results, "result", &task.id);
        work
    }

    async fn return_result(&self, outgoing: Cleared<OutgoingResult>, round: u64) -> Result<()> {
        let delivery = self.deliver(&outgoing, round).await;
        self.egress
            .after_sending(&outgoing, matches!(delivery, Ok(true)))
            .await?;
        delivery.map(drop)
    }

    /// Says whether the server has taken the result.
    async fn deliver(&self, outgoing: &Cleared<OutgoingResult>, round: u64) -> Result<bool> {
        let mut refusal = None;
        let result = &outgoing.result;
        let has_weight = result.params.is_some() && result.task_name != MASK;
        let weight = result.weight().filter(|_| has_weight);
        while self
            .cell
            .is_wanted(&outgoing.result.task_id, weight)
            .await?
        {
            if let Some(error) = refusal {
                bail!("cannot return the result: {error}");
            }
            match self.upstream.send_result(outgoing).await {
                Ok(()) => return Ok(true),
                Err(error) if error.is_transient() => {
                    self.cell.back_off("returning the result", &error).await
                }
                // This is no failure of the job if the round goes on without the result.
                Err(error) => refusal = Some(error),
            }
        }
        let why = refusal
            .map(|error| format!(": {error}"))
            .unwrap_or_default();
        tracing::warn!("round {round}: the server no longer wants the result{why}");
        Ok(false)
    }
}

/// Removing a large file takes a while.
async fn discard(file: PathBuf) -> Result<()> {
    blocking(move || {
        files::discard(&file);
        Ok(())
    })
    .await
}
