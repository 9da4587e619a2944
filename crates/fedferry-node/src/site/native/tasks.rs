//! Fetching tasks with their models, and returning results.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_pipe::{Outcome, Params, Task};
use fedferry_tensor::Model;
use fedferry_tensor::net::{Placement, Received, TensorReceiver, Topic, send};

use super::server::Server;
use crate::protocol::{PATIENCE, aux, task};
use crate::ui::Meter;
use crate::{blocking, lock};

/// A task, and what the server needs to see again with its result.
pub(super) struct Assignment {
    pub(super) task: Task,
    cookies: Option<Value>,
}

pub(super) struct Tasks<'a> {
    server: &'a Server,
    folder: &'a Path,
    receiver: TensorReceiver,
    /// The latest model. What has not changed since is not sent again.
    latest: Arc<Mutex<Option<Received>>>,
}

impl<'a> Tasks<'a> {
    pub(super) fn new(server: &'a Server, folder: &'a Path) -> Self {
        let latest = Arc::new(Mutex::new(None::<Received>));
        let (peer, inbox, basis) = (server.peer.clone(), folder.to_owned(), latest.clone());
        let receiver = TensorReceiver::register(&server.cell, Topic::TaskData, move |offer| {
            if offer.peer != peer {
                return Err("only the server sends tasks".into());
            }
            let mut meter = Meter::new("receiving the model");
            let placement = Placement::at(file_for(&inbox, "model", offer.task)).unsynced();
            Ok(placement
                .basis(lock(&basis).clone().map(|latest| latest.model))
                .on_progress(move |progress| meter.show(progress)))
        });
        Self { server, folder, receiver, latest }
    }

    /// Waits for a task and its model, or returns `None` once the job is over.
    pub(super) async fn next(&mut self) -> Result<Option<Assignment>> {
        let Self { server, receiver, .. } = self;
        loop {
            let ask = || server.ask(task::CHANNEL, task::GET, server.shareable());
            let reply = Shareable::try_from(server.persist("asking for a task", ask).await?)?;
            let headers = &reply.headers;
            let name = match headers.str(task::NEXT) {
                Some(task::END_RUN) => return Ok(None),
                Some(task::TRY_AGAIN) | None => {
                    let advice = headers.f64(task::WAIT).and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
                    tokio::time::sleep(advice.unwrap_or(Duration::MAX).min(Duration::from_millis(250))).await;
                    continue;
                }
                Some(name) => name,
            };
            let id = headers.str(task::ID).context("the server's task has no id")?;
            let received = match receiver.wait(&server.peer, id, PATIENCE).await {
                Ok(received) => received,
                Err(error) if error.is_transient() => {
                    receiver.expect_retry(&server.peer, id);
                    server.back_off("receiving the model", &error).await;
                    continue;
                }
                Err(error) => return Err(error).context("cannot receive the model"),
            };
            receiver.clear().await;

            let mut task = Task::default();
            (task.id, task.name, task.meta) =
                (id.into(), name.into(), reply.dxo().map(|dxo| dxo.meta).unwrap_or_default());
            (task.round, task.total_rounds) = (headers.u64(task::ROUND).unwrap_or(0), headers.u64(task::ROUNDS));
            (task.model, task.result) = (received.path.clone(), file_for(self.folder, "result", id));
            // Removed, never rewritten: a trainer that still has it mapped keeps its content.
            let older = lock(&self.latest).replace(received).filter(|older| older.path != task.model);
            blocking(move || Ok(older.map(|older| fs::remove_file(&older.path)))).await?;
            tracing::info!("round {}: the trainer has the task {name}", task.round);
            return Ok(Some(Assignment { task, cookies: headers.get(task::COOKIES).cloned() }));
        }
    }

    pub(super) async fn answer(&self, Assignment { task, cookies }: Assignment, outcome: Outcome) -> Result<()> {
        let (kind, model) = match outcome.params {
            None => (Dxo::METRICS, None),
            Some(params) => {
                let path = task.result.clone();
                // In the layout of the model that it came from, so that unchanged blocks are in the same places.
                let model = blocking(move || Ok(Model::open(&path)?.aligned()?))
                    .await
                    .context("the trainer's result is unusable")?;
                (if params == Params::Full { Dxo::WEIGHTS } else { Dxo::WEIGHT_DIFF }, Some(model))
            }
        };
        let dxo = match model {
            Some(_) => {
                Dxo { kind: kind.into(), data: Map::new(), meta: outcome.meta.with("initial_metrics", outcome.metrics) }
            }
            None => Dxo { kind: kind.into(), data: outcome.metrics, meta: outcome.meta },
        };
        let result = self.server.shareable().with_header(task::ID, &task.id).with_header(task::NAME, &task.name);
        let result = result.with_header(task::COOKIES, cookies).with_dxo(dxo);

        let mut refusal = None;
        while self.is_wanted(&task).await? {
            if let Some(error) = refusal {
                bail!("cannot return the result: {error}");
            }
            match self.deliver(&task, model.as_ref(), result.clone()).await {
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

    async fn deliver(
        &self,
        task: &Task,
        model: Option<&Model>,
        result: Shareable,
    ) -> Result<(), fedferry_tensor::Error> {
        let Server { cell, peer, .. } = self.server;
        if let Some(model) = model {
            let mut meter = Meter::new("sending the result");
            send(cell, peer, Topic::TaskResult, &task.id, model, |progress| meter.show(progress)).await?;
        }
        self.server.ask(task::CHANNEL, task::SUBMIT, result).await?;
        Ok(())
    }

    pub(super) async fn close(self) {
        self.receiver.clear().await;
    }
}

/// A task's id is the server's text, so only its hash goes into a path.
fn file_for(folder: &Path, what: &str, task: &str) -> PathBuf {
    folder.join(format!("{what}-{}.safetensors", &blake3::hash(task.as_bytes()).to_hex()[..16]))
}
