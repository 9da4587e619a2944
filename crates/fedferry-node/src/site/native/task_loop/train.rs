//! Having the trainer do a task.

use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_pipe::{Outcome, Task as Work};

use super::{CONNECTING, TaskLoop, discard};
use crate::proto::task::Task;
use crate::site::egress::{Cleared, OutgoingResult, Trained};
use crate::site::native::secure::SecureRounds;
use crate::site::native::stored::Answer;
use crate::site::native::trainer::Trainer;
use crate::site::native::upstream::Upstream;
use crate::site::parts::TaskModel;
use crate::site::rounding::Rounding;
use crate::site::secure::Round;
use crate::site::workspace::file_for;
use crate::support::blocking;

impl<U: Upstream> TaskLoop<'_, U> {
    pub(super) async fn train(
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
            let fixed = parts.as_ref().map(TaskModel::fixed).transpose()?;
            let (rounds, begun) = (secure.clone(), task.clone());
            if let Some(round) =
                blocking(move || rounds.begin(&begun, start, fixed.as_ref())).await?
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

    fn rounding(&self, task: &Task) -> Result<Option<Rounding>> {
        let Some(bits) = self.native.transfer.bits() else {
            return Ok(None);
        };
        let start = self
            .upstream
            .latest_model()
            .context("the task has no model")?;
        Ok(Some(Rounding::new(
            bits,
            start,
            &self.study_files.rounding_errors,
            task,
        )))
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
            transfer: self.native.transfer_type(),
            parts,
            round,
            rounding: self.rounding(&task)?,
            overridden: self.overridden.into(),
        };
        self.egress.result(task, trained).await
    }
}
