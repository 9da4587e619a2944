//! Fetching tasks with their models, and returning results.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_pipe::{Outcome, Params, Task};
use fedferry_tensor::{Error, Model};

use super::blocks::Blocks;
use super::file_for;
use super::nvflare::Nvflare;
use super::server::Server;
use crate::app::Native;
use crate::protocol::{aux, feature, task};
use crate::{blocking, lock};

/// NVFlare advises 2 s between questions, which would add a second to the average round.
const LONGEST_PAUSE: Duration = Duration::from_millis(250);
/// Headers that say what a task other than `train` is about.
const FOR_THE_TRAINER: [&str; 3] = ["submit_model_name", "validate_type", "model_owner"];

/// A task, and what the server needs to see again with its result.
pub(super) struct Assignment {
    pub(super) task: Task,
    cookies: Option<Value>,
}

pub(super) struct Tasks<'a> {
    server: &'a Server,
    native: &'a Native,
    folder: &'a Path,
    blocks: Blocks<'a>,
    nvflare: Nvflare,
    /// The file of the latest model.
    latest: Option<PathBuf>,
}

impl<'a> Tasks<'a> {
    pub(super) fn new(server: &'a Server, native: &'a Native, folder: &'a Path, blocks: Blocks<'a>) -> Self {
        let nvflare = Nvflare::new(server, &blocks.receiver, native.format);
        Self { server, native, folder, blocks, nvflare, latest: None }
    }

    /// Waits for a task and its model, or returns `None` once the job is over.
    pub(super) async fn next(&mut self) -> Result<Option<Assignment>> {
        let server = self.server;
        loop {
            let incoming = match self.nvflare.ask(server.shareable()).await {
                Err(error) if error.is_transient() => {
                    server.back_off("asking for a task", &error).await;
                    continue;
                }
                other => other.context("cannot get a task")?,
            };
            let headers = &incoming.shareable.headers;
            let assignment = match headers.str(task::NEXT) {
                Some(task::END_RUN) => return Ok(None),
                Some(task::TRY_AGAIN) | None => {
                    let advice = headers.f64(task::WAIT).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    tokio::time::sleep(advice.unwrap_or(Duration::MAX).min(LONGEST_PAUSE)).await;
                    continue;
                }
                Some(name) => self.read(name, &incoming.shareable)?,
            };
            let task = &assignment.task;
            lock(&server.job.progress).round = Some(task.round);
            let received = match server.can(feature::BLOCKS) {
                true => self.blocks.receive(&task.id).await,
                false => self.nvflare.receive(incoming, task).await,
            };
            match received {
                Err(error) if error.is_transient() => server.back_off("receiving the model", &error).await,
                other => {
                    other.with_context(|| format!("cannot receive the model of the task {}", task.name))?;
                    // Removed, never rewritten: a trainer that still has it mapped keeps its content.
                    let older = self.latest.replace(task.model.clone()).filter(|older| *older != task.model);
                    blocking(move || Ok(older.map(fs::remove_file))).await?;
                    tracing::info!("round {}: the trainer has the task {}", task.round, task.name);
                    return Ok(Some(assignment));
                }
            }
        }
    }

    fn read(&self, name: &str, reply: &Shareable) -> Result<Assignment> {
        let (headers, tasks) = (&reply.headers, &self.native.tasks);
        ensure!(
            self.native.takes(name),
            "the server sent the task {name:?}, but the app lists only {tasks:?} for its trainer"
        );
        let id = headers.str(task::ID).context("the server's task has no id")?;
        let Dxo { kind, mut meta, .. } = reply.dxo().unwrap_or_else(|_| Dxo::new(Dxo::WEIGHTS, Map::new()));
        ensure!(kind == Dxo::WEIGHTS, "the task {name:?} brings {kind}, and a native trainer takes only whole weights");
        for key in FOR_THE_TRAINER {
            headers.get(key).inspect(|value| meta.insert(key, (*value).clone()));
        }
        let mut task = Task::default();
        (task.id, task.name) = (id.into(), name.into());
        task.round = headers.u64(task::ROUND).or(meta.u64(task::ROUND)).unwrap_or(0);
        (task.total_rounds, task.meta) = (headers.u64(task::ROUNDS), meta);
        (task.model, task.result) = (file_for(self.folder, "model", id), file_for(self.folder, "result", id));
        Ok(Assignment { task, cookies: headers.get(task::COOKIES).cloned() })
    }

    pub(super) async fn answer(&self, Assignment { task, cookies }: Assignment, outcome: Outcome) -> Result<()> {
        let Outcome { params, metrics, mut meta, .. } = outcome;
        let (dxo, model) = match params {
            None => (Dxo { kind: Dxo::METRICS.into(), data: metrics, meta }, None),
            Some(params) => {
                let path = task.result.clone();
                // In the layout of the model that it came from, so that unchanged blocks are in the same places.
                let model = blocking(move || Ok(Model::open(&path)?.aligned()?)).await;
                if !metrics.is_empty() {
                    meta.insert(task::SCORES, metrics);
                }
                let kind = if params == Params::Full { Dxo::WEIGHTS } else { Dxo::WEIGHT_DIFF };
                (
                    Dxo { kind: kind.into(), data: Map::new(), meta },
                    Some(model.context("the trainer's result is unusable")?),
                )
            }
        };
        let result = self.server.shareable().with_header(task::ID, &task.id).with_header(task::NAME, &task.name);
        let result = result.with_header(task::COOKIES, cookies).with_header(task::ROUND, task.round);

        let mut refusal = None;
        while self.is_wanted(&task).await? {
            if let Some(error) = refusal {
                bail!("cannot return the result: {error}");
            }
            match self.deliver(&task, model.as_ref(), result.clone(), dxo.clone()).await {
                Ok(()) => break,
                Err(error) if error.is_transient() => self.server.back_off("returning the result", &error).await,
                // No failure if the round has merely ended without it.
                Err(error) => refusal = Some(error),
            }
        }
        blocking(move || Ok((fs::remove_file(task.result), drop(model)))).await.map(drop)
    }

    async fn is_wanted(&self, task: &Task) -> Result<bool> {
        let check = || self.server.aux(aux::TASK_CHECK, Shareable::new().with_header(task::ID, &task.id));
        let wanted =
            self.server.persist("checking the task", check).await?.headers.str(aux::CODE) != Some(aux::TASK_UNKNOWN);
        if !wanted {
            tracing::warn!("round {}: the server no longer wants the result", task.round);
        }
        Ok(wanted)
    }

    async fn deliver(&self, task: &Task, model: Option<&Model>, result: Shareable, dxo: Dxo) -> Result<(), Error> {
        match self.server.can(feature::BLOCKS) {
            true => self.blocks.deliver(&task.id, model, result, dxo).await,
            false => self.nvflare.deliver(task, model, result, dxo).await,
        }
    }

    pub(super) async fn close(self, is_done: bool) {
        self.blocks.close(is_done).await;
    }
}
