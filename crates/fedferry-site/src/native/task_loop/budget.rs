//! How a site whose privacy budget is spent leaves the training in good order.

use anyhow::{Result, anyhow};
use fedferry_job::proto::task::Task;
use fedferry_pipe::{self as pipe, Outcome};

use super::TaskLoop;
use crate::egress::TaskFailure;
use crate::native::charges::refused_for_good;
use crate::native::trainer::Trainer;
use crate::native::upstream::Upstream;

impl<U: Upstream> TaskLoop<'_, U> {
    /// Only fedferry's coordinator has a use for it.
    pub(in crate::native) async fn report_privacy(&self) -> Result<()> {
        if !U::IS_COORDINATOR || self.native.datasets.is_empty() {
            return Ok(());
        }
        self.reported.update(self.cell, self.egress).await
    }

    pub(super) async fn run_within_budget(
        &self,
        trainer: &mut Trainer,
        task: &pipe::Task,
    ) -> Result<Outcome> {
        tokio::select! {
            outcome = trainer.run(task) => outcome,
            () = refused_for_good(self.egress.privacy()) => Err(anyhow!("its charge was refused")),
        }
    }

    /// Answers a task that the budget does not allow. Lacking scores must not cost a study its end.
    pub(super) async fn answer_as_spent(&self, task: Task, cause: String) -> Result<()> {
        let outgoing = if task.wants_scores_only() {
            self.egress.receipt(task)?
        } else {
            self.egress.failure(task, TaskFailure::new(cause))?
        };
        self.return_result(outgoing).await
    }
}
