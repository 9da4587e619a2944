//! fedferry's coordinator. Models move in verified blocks beside their messages, and metrics in batches.

mod models;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::Shareable;
use fedferry_job::proto::job::{Call, NumberedBatch};
use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::proto::task::{MODEL, Task, transfer_id};
use fedferry_job::support::{blocking, files};
use fedferry_tensor::net::{Offer, QuantizedWriter, Received, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Growing, Model};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::{Arrival, Held, Upstream};
use crate::egress::{Cleared, OutgoingResult, Residual};
use crate::jobs::{Direction, Meter, RunningJob};
use crate::native::job_cell::JobCell;
use crate::site::Site;
use crate::store::workspace::file_for;
use models::Models;

/// Time for a transfer that was under way at a cut to end by itself, well or not.
const AFTER_CUT: Duration = Duration::from_secs(1);
/// While a model is awaited, how often the coordinator is asked whether its round is still open.
const CHECK_EVERY: Duration = Duration::from_secs(2);

pub(in crate::native) struct Fedferry<'a> {
    cell: &'a JobCell,
    receiver: TensorReceiver,
    sender: TensorSender,
    models: Arc<Models>,
}

fn invalid(error: anyhow::Error) -> Error {
    Error::Invalid(format!("{error:#}"))
}

impl<'a> Fedferry<'a> {
    /// Models go into `folder`. What outlives a failure is kept among the site's partials, under the id of the job's `study`.
    pub(in crate::native) fn new(
        cell: &'a JobCell,
        job: &Arc<RunningJob>,
        study: &str,
        folder: &Path,
        site: &Site,
    ) -> Self {
        let launcher = &site.local.first_policy.launcher;
        let models = Arc::new(Models {
            job: job.clone(),
            folder: folder.into(),
            partials: site.workspace.partials(),
            study: study.into(),
            is_trainer_here: launcher.slurm().is_none(),
            slots: Mutex::default(),
        });
        let placing = models.clone();
        let place =
            move |offer: &Offer<'_>| placing.place(offer).map_err(|error| format!("{error:#}"));
        let peer = cell.peer.clone();
        let receiver = TensorReceiver::builder(Topic::TaskData)
            .settings(cell.limits.of_receiver(folder, false))
            .only_from(move |from| from == peer)
            .place(place)
            .register(&cell.cell);
        let sender = TensorSender::new(&cell.cell, &cell.peer, Topic::TaskResult);
        Self {
            cell,
            receiver,
            sender,
            models,
        }
    }

    /// In the order of their names, in which the coordinator sends them. The task's own model goes into `file`.
    async fn receive_lacking(&self, task: &Task, file: &Path) -> Result<Arrival, Error> {
        let models = &self.models;
        // First, since a model that arrives takes the place of the one that has had its name.
        let mut copies = BTreeMap::new();
        for (name, fingerprint) in &task.inputs {
            if !models.slot(name).map_err(invalid)?.has(fingerprint) {
                copies.insert(name, models.copy_of(fingerprint).map_err(invalid)?);
            }
        }
        for (name, fingerprint) in &task.inputs {
            let slot = models.slot(name).map_err(invalid)?;
            let file = match name.as_str() {
                MODEL => file.into(),
                _ => file_for(&models.folder, "model", &format!("{name} {fingerprint}")),
            };
            if slot.reuse(fingerprint, &file)? {
                continue;
            }
            let mut copy = copies.remove(name).flatten();
            if copy.is_none() {
                copy = models.copy_of(fingerprint).map_err(invalid)?;
            }
            let arrived = match copy {
                Some(copy) => copy,
                None => match task.sent_ahead.as_ref().filter(|_| name == MODEL) {
                    Some(id) => match self.receive_ahead(id, fingerprint).await {
                        Some(arrived) => arrived,
                        None => return Ok(Arrival::AskAgain),
                    },
                    None => self.receive(&transfer_id(&task.id, name)).await?,
                },
            };
            let fingerprint = fingerprint.clone();
            let take = move || Ok(slot.take(arrived, &fingerprint, &file)?);
            blocking(take).await.map_err(invalid)?;
        }
        models.make_room(&task.inputs);
        if !task.inputs.contains_key(MODEL) {
            Model::empty()?.save_unsynced(file)?;
        }
        Ok(Arrival::Whole)
    }

    /// The main model, which has set out before its task was there, unless anything has gone wrong with it.
    async fn receive_ahead(&self, id: &str, fingerprint: &str) -> Option<Held> {
        let received = self.receive(&transfer_id(id, MODEL)).await;
        let note = |error: &_| tracing::debug!("what was sent ahead has not arrived: {error}");
        // Its blocks were hashed as they arrived, so this reads nothing.
        let is_the_task_s =
            |held: &Held| held.model.fingerprint().is_ok_and(|it| it == fingerprint);
        received.inspect_err(note).ok().filter(is_the_task_s)
    }

    async fn receive(&self, id: &str) -> Result<Held, Error> {
        let received = self.wait_for_model(id).await;
        let received = received.inspect_err(|_| self.receiver.expect_retry(&self.cell.peer, id))?;
        let unplaced = || Error::Invalid("a model has arrived without a file".into());
        Ok(Held {
            file: received.path.ok_or_else(unplaced)?,
            model: received.model,
        })
    }

    async fn wait_for_model(&self, id: &str) -> Result<Received, Error> {
        let JobCell { cell, peer, .. } = self.cell;
        // A model that has not set out when the link is cut never comes, until it is asked for again.
        let cut = async {
            let cause = cell.disconnected(peer).await;
            sleep(AFTER_CUT).await;
            cause
        };
        tokio::select! {
            biased;
            received = self.receiver.wait_on(cell, peer, id) => received,
            cause = cut => Err(cause.into()),
        }
    }

    /// If the question cannot be put, the task still counts.
    async fn is_withdrawn(&self, task_id: &str) -> bool {
        self.cell
            .is_wanted(task_id, None)
            .await
            .is_ok_and(|is_wanted| !is_wanted)
    }

    async fn withdrawn(&self, task_id: &str) {
        loop {
            sleep(CHECK_EVERY).await;
            if self.is_withdrawn(task_id).await {
                return;
            }
        }
    }
}

impl Upstream for Fedferry<'_> {
    type TaskMessage = Shareable;
    const AWAITS_ANSWERS: bool = false;
    const IS_COORDINATOR: bool = true;

    async fn ask_for_task(&self) -> Result<Shareable, Error> {
        let reply = self
            .cell
            .ask(Call::get_task(
                &self.cell.context,
                &self.models.fingerprints(),
            ))
            .await?;
        Ok(Shareable::try_from(reply).map_err(fedferry_net::Error::from)?)
    }

    fn message(reply: &Shareable) -> &Shareable {
        reply
    }

    async fn receive_model(
        &self,
        _: Shareable,
        task: &Task,
        file: &Path,
    ) -> Result<Arrival, Error> {
        let received = tokio::select! {
            biased;
            received = self.receive_lacking(task, file) => Some(received),
            () = self.withdrawn(&task.id) => None,
        };
        let arrival = match received {
            Some(Ok(arrival)) => arrival,
            // The coordinator stops sending when the round closes, which looks like any other failure.
            Some(Err(error)) if error.is_transient() || !self.is_withdrawn(&task.id).await => {
                return Err(error);
            }
            Some(Err(_)) | None => Arrival::Withdrawn,
        };
        self.receiver.clear().await;
        for unwanted in files::entries(&self.models.offered()) {
            files::discard(&unwanted.path());
        }
        Ok(arrival)
    }

    fn held(&self, name: &str) -> Option<Held> {
        self.models.held(name)
    }

    async fn send_result(&self, outgoing: &Cleared<OutgoingResult>) -> Result<(), Error> {
        let residual = outgoing.residual.clone();
        let begin = move || Ok(residual.as_ref().map(Residual::writer).transpose()?);
        let writer = blocking(begin).await.map_err(invalid)?;
        let quantized = writer.as_ref().map(QuantizedWriter::growing);
        let sending = async {
            for (name, model) in outgoing.models() {
                let basis = self.held(MODEL).filter(|_| name == MODEL);
                let quantized = quantized.as_ref().filter(|_| name == MODEL);
                let model = quantized.map_or(model, Growing::model);
                let sender = self.sender.clone().basis(basis.map(|held| held.model));
                let mut meter = Meter::new(&self.models.job, Direction::Sending);
                let id = transfer_id(&outgoing.result.task_id, name);
                sender.send(&id, model, |it| meter.show(it)).await?;
            }
            Ok::<_, Error>(())
        };
        let saving = blocking(move || Ok(writer.map(|it| it.write(|_| true)).transpose()?));
        let (sent, saved) = tokio::join!(sending, saving);
        saved.map_err(invalid)?;
        sent?;
        self.cell
            .ask(Call::submit(&self.cell.context, &outgoing.result))
            .await?;
        Ok(())
    }

    async fn send_metrics(
        &self,
        metrics: &Cleared<NumberedBatch>,
    ) -> Result<(), fedferry_net::Error> {
        self.cell
            .ask(Call::metrics(&self.cell.context, metrics))
            .await
            .map(drop)
    }

    async fn lost(&self) -> ExitReport {
        self.cell.lost().await
    }

    async fn close(&self, is_job_done: bool) {
        self.receiver.clear().await;
        if is_job_done {
            self.models.discard_partials();
        }
    }
}
