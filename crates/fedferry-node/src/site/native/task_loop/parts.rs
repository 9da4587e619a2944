//! The tasks of a job with `[tensors]`.

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{TaskLoop, discard};
use crate::job::Role;
use crate::proto::task::{DELIVER, Task};
use crate::site::native::trainer::Trainer;
use crate::site::native::upstream::Upstream;
use crate::site::parts::{FixedParts, TaskModel};
use crate::site::studies::save_model;
use crate::site::workspace::file_for;
use crate::support::blocking;
use crate::support::names::{BEST_MODEL, MODEL};

impl<U: Upstream> TaskLoop<'_, U> {
    pub(super) async fn receive_fixed_parts(&self) -> Result<FixedParts> {
        Ok(FixedParts {
            rules: self.native.tensors.clone(),
            frozen_file: self.receive_part(Role::Frozen).await?,
            local_file: self.receive_part(Role::Local).await?,
            store: self.study_files.local_tensors.clone(),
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

    pub(super) async fn do_task_in_parts(
        &self,
        trainer: &mut Trainer,
        task: Task,
        fixed: &FixedParts,
    ) -> Result<()> {
        let mut work = self.for_trainer(&task);
        let parts = {
            let fixed = fixed.clone();
            let task = task.clone();
            let shared = work.trainable.clone();
            blocking(move || fixed.for_task(&task, &shared)).await?
        };
        if task.is_delivery() {
            return self.save_delivered(task, parts).await;
        }

        let has_frozen = !parts.frozen.layout().tensors().is_empty();
        work.frozen = has_frozen.then(|| fixed.frozen_file.clone());
        let joined = fixed
            .rules
            .has_local()
            .then(|| parts.trained())
            .transpose()?;
        let joined_file = file_for(self.folder, "joined", &task.id);
        if let Some(joined) = joined {
            work.trainable = joined_file.clone();
            let file = joined_file.clone();
            blocking(move || Ok(joined.save_unsynced(&file)?)).await?;
        }
        self.train(trainer, work, task, Some(parts)).await?;
        discard(joined_file).await
    }

    async fn save_delivered(&self, task: Task, parts: TaskModel) -> Result<()> {
        let (which, name) = if task.name == DELIVER {
            ("final", MODEL)
        } else {
            ("best", BEST_MODEL)
        };
        let folder = self.study_files.models.clone();
        let file = blocking(move || save_model(&parts.whole()?, &folder, name)).await?;
        tracing::info!(
            "the {which} model with this site's local tensors is {}",
            file.display()
        );
        let round = task.round;
        self.return_result(self.egress.receipt(task)?, round).await
    }
}
