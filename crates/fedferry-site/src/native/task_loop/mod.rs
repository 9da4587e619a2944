//! Task after task: fetch it and its model, have the trainer do it, and return the result.

mod budget;
mod fetch;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use fedferry_job::app::Native;
use fedferry_job::proto::job::{Call, Preview};
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::proto::task::{DELIVER, MODEL, START_ROUND, Task};
use fedferry_job::software::Versions;
use fedferry_job::spec::Role;
use fedferry_job::support::{blocking, files, names};
use fedferry_pipe as pipe;
use fedferry_tensor::Model;

use super::charges::Reported;
use super::config::TrainerConfig;
use super::job_cell::JobCell;
use super::metrics::MetricsQueue;
use super::trainer::Trainer;
use super::upstream::{Held, Upstream};
use crate::egress::{Cleared, Egress, OutgoingResult, Packer, TaskInputs, Trained};
use crate::jobs::RunningJob;
use crate::store::model_parts::ModelParts;
use crate::store::studies::{StudyFiles, save_model};
use crate::store::tasks::{Entry, ResultFiles, StoredResult};
use crate::store::trainer_state::TrainerState;
use crate::store::workspace::file_for;

pub(super) struct TaskLoop<'a, U> {
    pub(super) job: &'a RunningJob,
    pub(super) native: &'a Native,
    /// For models.
    pub(super) folder: &'a Path,
    /// Where the trainer writes.
    pub(super) results: PathBuf,
    pub(super) study_files: &'a StudyFiles,
    pub(super) state: Arc<TrainerState>,
    pub(super) config: &'a TrainerConfig,
    pub(super) versions: &'a Versions,
    pub(super) cell: &'a JobCell,
    pub(super) upstream: &'a U,
    pub(super) egress: &'a Egress,
    pub(super) metrics: &'a MetricsQueue,
    pub(super) reported: Reported,
}

impl<U: Upstream> TaskLoop<'_, U> {
    /// Runs until the server has no more tasks, and then lets the trainer end.
    pub(super) async fn run(&self, trainer: &mut Trainer) -> ExitReport {
        let tasks = self.do_tasks(trainer);
        match self.cell.ended.run_until_cancelled(tasks).await {
            Some(Err(error)) => ExitReport::failed(code::EXCEPTION, error),
            Some(Ok(())) | None => {
                self.job.note_wait("its trainer to end");
                if trainer.is_for_one_task() {
                    trainer.retire(true).await;
                }
                trainer.finish().await
            }
        }
    }

    /// Only fedferry's coordinator has a use for it.
    async fn report_software(&self) -> Result<()> {
        if U::IS_COORDINATOR && !self.versions.is_empty() {
            let versions = self.egress.versions(self.versions);
            let tell = || self.cell.ask(Call::software(&self.cell.context, &versions));
            self.cell.persist("reporting its packages", tell).await?;
        }
        Ok(())
    }

    async fn do_tasks(&self, trainer: &mut Trainer) -> Result<()> {
        let mut latest_model = None;
        self.report_software().await?;
        self.report_privacy().await?;
        loop {
            let next = tokio::select! {
                next = self.next_task() => next?,
                failure = trainer.failed() => {
                    self.egress.privacy().withdraw_if_refused().ok_or(failure)?;
                    trainer.retire(false).await;
                    self.report_privacy().await?;
                    continue;
                }
            };
            let Some(task) = next else { return Ok(()) };
            if self.egress.answers_itself(&task) {
                self.job
                    .note_wait("the server to take its part of a masked sum");
                self.return_result(self.egress.own_answer(task).await?)
                    .await?;
                continue;
            }
            let model = self.model_file(&task);
            // A trainer that still has it mapped keeps its content.
            if let Some(older) = latest_model.replace(model.clone())
                && older != model
                && self.upstream.held(MODEL).is_none_or(|it| it.file != older)
            {
                discard(older).await?;
            }
            let entry = self.study_files.tasks.begin(&task);
            match self.parts(&task, &entry).await? {
                Some(parts) if task.is_delivery() => self.save_delivered(task, parts).await?,
                parts => self.train(trainer, task, parts, entry).await?,
            }
            self.job.counters.tasks.inc();
        }
    }

    fn model_file(&self, task: &Task) -> PathBuf {
        file_for(self.folder, "model", &task.id)
    }

    fn part_file(&self, role: Role) -> Result<PathBuf> {
        let held = self.upstream.held(role.name());
        let held =
            held.context("the app's argument `tensors` needs fedferry's coordinator; remove it")?;
        Ok(held.file)
    }

    /// `None` unless the job has `[tensors]`.
    async fn parts(&self, task: &Task, entry: &Entry) -> Result<Option<ModelParts>> {
        if self.native.tensors.is_whole_model() {
            return Ok(None);
        }
        let (rules, entry) = (self.native.tensors.clone(), entry.clone());
        let shared = self.model_file(task);
        let (frozen, local) = (self.part_file(Role::Frozen)?, self.part_file(Role::Local)?);
        blocking(move || ModelParts::open(rules, entry, [&shared, &frozen, &local]).map(Some)).await
    }

    async fn save_delivered(&self, task: Task, parts: ModelParts) -> Result<()> {
        let (which, name) = match task.name.as_str() {
            DELIVER => ("final", names::MODEL),
            _ => ("best", names::BEST_MODEL),
        };
        let folder = self.study_files.models.clone();
        let file = blocking(move || save_model(&parts.whole()?, &folder, name)).await?;
        tracing::info!(
            "the {which} model with this site's local tensors is {}",
            file.display()
        );
        self.return_result(self.egress.receipt(task)?).await
    }

    async fn train(
        &self,
        trainer: &mut Trainer,
        task: Task,
        parts: Option<ModelParts>,
        entry: Entry,
    ) -> Result<()> {
        let privacy = self.egress.privacy();
        if let Some(cause) = privacy.withdrawal().filter(|_| !task.wants_scores_only()) {
            return self.answer_as_spent(task, cause).await;
        }
        let mut given = self.for_trainer(&task, parts.as_ref()).await?;
        let further = self.further_models(&task)?.into_iter();
        let inputs = TaskInputs {
            start: match self.upstream.held(MODEL) {
                Some(held) if task.inputs.contains_key(MODEL) => Some(held.model),
                _ => U::IS_COORDINATOR.then(Model::empty).transpose()?,
            },
            further: further.map(|(name, held)| (name, held.model)).collect(),
            task: task.clone(),
            parts: parts.clone(),
            settings: self.config.hash.clone(),
            entry,
        };
        let (packing, scratch) = (self.egress.packing().clone(), self.folder.to_owned());
        let (mut packer, earlier) = blocking(move || {
            let packer = packing.begin(inputs)?;
            let earlier = packer.earlier_result(&scratch);
            Ok((packer, earlier))
        })
        .await?;
        let (answer, files) = match earlier {
            Ok(Some((answer, files))) => {
                tracing::info!(
                    "round {}: it is repeated with the stored update",
                    task.round
                );
                self.metrics.add_copies(answer.logged.clone());
                (answer, files)
            }
            Ok(None) => {
                let answered = self.ask_trainer(trainer, &task, &mut given, &mut packer);
                let answered = answered.await;
                // Whatever the script has made of the refusal, its answer is not that of a whole round.
                if let Some(cause) = privacy.withdraw_if_refused() {
                    self.answer_as_spent(task, cause).await?;
                    trainer.retire(answered.is_ok()).await;
                    return Ok(());
                }
                match answered {
                    // The next task has a new process, and may fare better.
                    Err(error) if trainer.is_for_one_task() => {
                        trainer.retire(false).await;
                        return self.return_result(self.egress.refuse(task, error)?).await;
                    }
                    answered => answered?,
                }
            }
            Err(error) => return self.return_result(self.egress.refuse(task, error)?).await,
        };

        self.job.note_wait("the server to take the result");
        self.metrics.flush(self.cell, self.upstream).await; // so that the round's checkpoint has them
        let mut used: Vec<_> = files.values().cloned().collect();
        used.push(given.result.clone());
        used.extend(Some(given.trainable.clone()).filter(|it| *it != self.model_file(&task)));
        let trained = Trained {
            outcome: answer.outcome,
            task: given,
            files,
            state: answer.state,
            is_charged: answer.is_charged,
            seconds: trainer.seconds.take(),
            outputs: self.native.outputs.clone(),
            transfer: self.native.transfer_type(),
            parts,
        };
        let outgoing = self
            .egress
            .result(task, trained, packer, &self.config.overridden);
        self.return_result(outgoing.await?).await?;
        if trainer.is_for_one_task() {
            self.job.note_wait("its trainer to end");
            trainer.retire(true).await;
        }
        for file in used {
            discard(file).await?;
        }
        Ok(())
    }

    fn further_models(&self, task: &Task) -> Result<BTreeMap<String, Held>> {
        let held = |name: &String| {
            let held = self.upstream.held(name);
            let held = held.with_context(|| format!("the model {name:?} has not arrived"))?;
            Ok((name.clone(), held))
        };
        task.further_inputs().map(held).collect()
    }

    async fn for_trainer(&self, task: &Task, parts: Option<&ModelParts>) -> Result<pipe::Task> {
        let mut given = pipe::Task::default();
        given.id = task.id.clone();
        given.name = task.name.clone();
        given.round = task.round;
        given.start_round = task
            .for_site
            .u64(START_ROUND)
            .or(task.meta.u64(START_ROUND))
            .unwrap_or(0);
        given.total_rounds = task.total_rounds;
        given.meta = task.meta.clone();
        given.outline = task.outline.clone();
        given.trainable = self.model_file(task);
        let further = self.further_models(task)?.into_iter();
        given.models = further.map(|(name, held)| (name, held.file)).collect();
        given.result = file_for(&self.results, "result", &task.id);
        let Some(parts) = parts else {
            return Ok(given);
        };
        if !parts.frozen.layout().tensors().is_empty() {
            given.frozen = Some(self.part_file(Role::Frozen)?);
        }
        if parts.rules.has_local() {
            given.trainable = file_for(self.folder, "joined", &task.id);
            let (joined, file) = (parts.trained()?, given.trainable.clone());
            blocking(move || Ok(joined.save_unsynced(&file)?)).await?;
        }
        Ok(given)
    }

    async fn ask_trainer(
        &self,
        trainer: &mut Trainer,
        task: &Task,
        given: &mut pipe::Task,
        packer: &mut Packer,
    ) -> Result<(StoredResult, ResultFiles)> {
        let (state, named, mut prepared) = (self.state.clone(), task.state.clone(), given.clone());
        *given = blocking(move || state.prepare(named, &mut prepared).map(|()| prepared)).await?;
        tracing::info!(
            "round {}: the trainer has the task {}",
            task.round,
            task.name
        );
        if packer.keeps_result() {
            self.metrics.begin_copying();
        }
        self.job
            .note_wait("its trainer to connect, as `init()` does");
        trainer.wait_until_connected().await?;
        self.job.note_wait("its trainer to answer the task");
        let outcome = self.run_within_budget(trainer, given).await?;
        let mut files = ResultFiles::new();
        if outcome.params.is_some() || outcome.outline.is_some() {
            files.insert(MODEL.into(), trainer.take_result(&given.result)?);
        }
        // Only a name that the app lists is safe in a path.
        let listed = self.native.outputs.names();
        for name in listed.filter(|name| outcome.models.contains(*name)) {
            names::check_segment("an output's name", name)?;
            files.insert(name.clone(), trainer.take_result(&given.result_of(name))?);
        }
        let (state, answered) = (self.state.clone(), given.clone());
        let mut answer = StoredResult {
            state: blocking(move || state.keep(&answered)).await?,
            logged: Vec::new(),
            is_charged: self.egress.privacy().take_has_charged(),
            outcome,
        };
        if packer.keeps_result() {
            answer.logged = self.metrics.take_copies();
            packer.keep(answer.clone());
        }
        Ok((answer, files))
    }

    async fn return_result(&self, outgoing: Cleared<OutgoingResult>) -> Result<()> {
        self.report_privacy().await?;
        let delivery = self.deliver(&outgoing).await;
        let is_taken = matches!(delivery, Ok(true));
        if let Some(state) = outgoing.result.state.clone().filter(|_| is_taken) {
            self.state.note_taken(state);
        }
        self.egress.after_sending(&outgoing, is_taken).await?;
        delivery.map(drop)
    }

    /// Says whether the server has taken the result.
    async fn deliver(&self, outgoing: &Cleared<OutgoingResult>) -> Result<bool> {
        let result = &outgoing.result;
        let preview = Preview::of(result);
        let mut refusal = None;
        while self.cell.is_wanted(&result.task_id, preview).await? {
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
        let round = result.round.unwrap_or_default();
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
