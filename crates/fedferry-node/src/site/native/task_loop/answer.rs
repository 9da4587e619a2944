//! Returning a task's result.

use anyhow::{Result, bail};

use super::TaskLoop;
use crate::proto::task::{MASK, Task};
use crate::site::egress::{Cleared, Failure, OutgoingResult};
use crate::site::native::upstream::Upstream;

impl<U: Upstream> TaskLoop<'_, U> {
    pub(super) async fn return_result(
        &self,
        outgoing: Cleared<OutgoingResult>,
        round: u64,
    ) -> Result<()> {
        let delivery = self.deliver(&outgoing, round).await;
        self.egress
            .after_sending(&outgoing, matches!(delivery, Ok(true)))
            .await?;
        delivery.map(drop)
    }

    pub(super) async fn return_failure(&self, task: Task, error: anyhow::Error) -> Result<()> {
        let round = task.round;
        tracing::warn!("round {round}: {error:#}");
        let failure = self
            .egress
            .failure(task, Failure::new(format!("{error:#}")))?;
        self.return_result(failure, round).await
    }

    /// Says whether the server has taken the result.
    async fn deliver(&self, outgoing: &Cleared<OutgoingResult>, round: u64) -> Result<bool> {
        let mut refusal = None;
        let result = &outgoing.result;
        let has_weight = result.params.is_some() && result.task_name != MASK;
        let weight = result.weight().ok().flatten().filter(|_| has_weight);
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
