//! Task after task: fetch it and its model, have the trainer do it, and return the result.

mod answer;
mod fetch;
mod parts;
mod train;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fedferry_pipe::Task as Work;

use super::job_cell::JobCell;
use super::metrics::MetricsQueue;
use super::secure::SecureRounds;
use super::trainer::Trainer;
use super::upstream::Upstream;
use crate::app::Native;
use crate::proto::outcome::{Ending, code};
use crate::proto::task::Task;
use crate::site::counters::COUNTERS;
use crate::site::egress::Egress;
use crate::site::jobs::Job;
use crate::site::studies::StudyFiles;
use crate::site::workspace::file_for;
use crate::support::{blocking, files};

const CONNECTING: &str = "its trainer to connect, as `init()` does";

pub(super) struct TaskLoop<'a, U> {
    pub(super) job: &'a Job,
    pub(super) native: &'a Native,
    /// For models.
    pub(super) folder: &'a Path,
    /// Where the trainer writes.
    pub(super) results: PathBuf,
    pub(super) study_files: &'a StudyFiles,
    /// The keys of the job's settings to which the site has given other values.
    pub(super) overridden: &'a [String],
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
            // A trainer that still has it mapped keeps its content.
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
        work.trainable = self.model_file(task);
        work.result = file_for(&self.results, "result", &task.id);
        work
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
