//! fedferry's coordinator. Models move in verified blocks beside their messages, and metrics in batches.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::Shareable;
use fedferry_tensor::net::{Offer, Placement, Received, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Model};
use parking_lot::Mutex;
use tokio::time::sleep;
use uuid::Uuid;

use super::{Arrival, Upstream};
use crate::job::Role;
use crate::proto::job::{Call, NumberedBatch};
use crate::proto::outcome::Ending;
use crate::proto::task::Task;
use crate::site::egress::{Cleared, OutgoingResult};
use crate::site::jobs::{Direction, Job};
use crate::site::native::job_cell::JobCell;
use crate::site::native::meter::Meter;
use crate::site::rounding::RoundingError;
use crate::site::workspace::file_for;
use crate::support::{blocking, files, limits, spare};

/// Time for a transfer that was under way at a cut to end by itself, well or not.
const AFTER_CUT: Duration = Duration::from_secs(1);
/// While a model is awaited, how often the coordinator is asked whether its round is still open.
const CHECK_EVERY: Duration = Duration::from_secs(2);

pub(in crate::site::native) struct Fedferry<'a> {
    cell: &'a JobCell,
    job: Arc<Job>,
    receiver: TensorReceiver,
    sender: TensorSender,
    models: Arc<Models>,
}

/// Where models go, and what need not be sent again.
struct Models {
    folder: PathBuf,
    /// For the models of tasks.
    shared: Slot,
    frozen: Slot,
    local: Slot,
}

/// The models of one role, each of which may have much in common with the one before.
struct Slot {
    latest: Mutex<Option<Model>>,
    /// The model that is arriving. The job's next attempt goes on from it.
    arriving_file: PathBuf,
    /// Another name of the latest model, for the job's next attempt too.
    latest_file: PathBuf,
    /// The model before that, if it is kept to be written over.
    spare_file: Option<PathBuf>,
}

impl Models {
    fn slot(&self, role: Role) -> &Slot {
        match role {
            Role::Shared => &self.shared,
            Role::Frozen => &self.frozen,
            Role::Local => &self.local,
        }
    }

    /// Each offer has a file of its own there. So none can replace a model that the site has taken, and maybe signed.
    fn offered(&self) -> PathBuf {
        self.folder.join("offered")
    }

    fn place(&self, offer: &Offer<'_>, job: &Arc<Job>) -> anyhow::Result<Placement> {
        files::create_folder(&self.offered())?;
        let slot = self.slot(Role::sent_once(offer.task).unwrap_or(Role::Shared));
        let mut placement = Placement::at(self.offered().join(Uuid::new_v4().to_string()));
        // An earlier attempt that is still being ended may have the file.
        let is_taken = File::open(&slot.arriving_file).is_ok_and(|file| file.try_lock().is_err());
        if !is_taken {
            placement = placement.resume_from(&slot.arriving_file);
            if let Some(spare) = slot.spare_file.as_ref().filter(|spare| spare::claim(spare)) {
                placement = placement.recycle(spare);
            }
        }
        let mut meter = Meter::new(job, Direction::Receiving);
        Ok(placement
            .unsynced()
            .basis(slot.latest.lock().clone())
            .on_progress(move |progress| meter.show(progress)))
    }
}

impl Slot {
    /// Its files in `partials` have names that begin with `prefix`.
    fn open(partials: &Path, prefix: &str, job: &Job) -> Self {
        let latest_file = file_for(partials, &format!("{prefix}latest"), &job.name);
        Self {
            latest: Mutex::new(Model::open(&latest_file).ok()),
            arriving_file: file_for(partials, &format!("{prefix}arriving"), &job.name),
            latest_file,
            spare_file: None,
        }
    }

    /// Gives a model that has arrived the name `file`.
    fn take(&self, received: Received, file: &Path) -> Result<(), Error> {
        let moved = received.path.map_or(Ok(()), |path| fs::rename(path, file));
        moved
            .map_err(|error| Error::Invalid(format!("cannot write {}: {error}", file.display())))?;
        *self.latest.lock() = Some(received.model);
        match &self.spare_file {
            Some(spare) => spare::keep(&self.latest_file, spare),
            None => files::discard(&self.latest_file),
        }
        if let Err(error) = fs::hard_link(file, &self.latest_file) {
            tracing::debug!("the job's next attempt will need the whole model again: {error}");
        }
        Ok(())
    }
}

impl<'a> Fedferry<'a> {
    /// Models go into `folder`. What outlives a failure is kept in `partials`, under the job's name.
    /// Files are used again only if the trainer is on this machine, where it shows whether that still reads them.
    pub(in crate::site::native) fn new(
        cell: &'a JobCell,
        job: &Arc<Job>,
        folder: &Path,
        partials: &Path,
        is_trainer_here: bool,
    ) -> Self {
        let models = Arc::new(Models {
            folder: folder.into(),
            shared: Slot {
                spare_file: is_trainer_here.then(|| folder.join("spare")),
                ..Slot::open(partials, "", job)
            },
            frozen: Slot::open(partials, "frozen-", job),
            local: Slot::open(partials, "local-", job),
        });
        let place = {
            let models = models.clone();
            let job = job.clone();
            move |offer: &Offer<'_>| {
                models
                    .place(offer, &job)
                    .map_err(|error| format!("{error:#}"))
            }
        };
        let peer = cell.peer.clone();
        let receiver = TensorReceiver::builder(Topic::TaskData)
            .settings(limits::of_receiver(folder, false))
            .only_from(move |from| from == peer)
            .place(place)
            .register(&cell.cell);
        let sender = TensorSender::new(&cell.cell, &cell.peer, Topic::TaskResult);
        Self {
            cell,
            job: job.clone(),
            receiver,
            sender,
            models,
        }
    }

    async fn wait_for_model(&self, task_id: &str) -> Result<Received, Error> {
        let JobCell { cell, peer, .. } = self.cell;
        // A model that has not set out when the link is cut never comes, until it is asked for again.
        let cut = async {
            let cause = cell.disconnected(peer).await;
            sleep(AFTER_CUT).await;
            cause
        };
        tokio::select! {
            biased;
            received = self.receiver.wait_on(cell, peer, task_id) => received,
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
    type Reply = Shareable;
    const AWAITS_ANSWERS: bool = false;

    async fn ask_for_task(&self) -> Result<Shareable, Error> {
        let reply = self.cell.ask(Call::get_task(&self.cell.context)).await?;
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
            received = self.wait_for_model(&task.id) => Some(received),
            () = self.withdrawn(&task.id) => None,
        };
        let arrival = match received {
            Some(Ok(received)) => {
                self.models.shared.take(received, file)?;
                Arrival::Whole
            }
            // The coordinator stops sending when the round closes, which looks like any other failure.
            Some(Err(error)) if error.is_transient() || !self.is_withdrawn(&task.id).await => {
                self.receiver.expect_retry(&self.cell.peer, &task.id);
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

    fn latest_model(&self) -> Option<Model> {
        self.models.shared.latest.lock().clone()
    }

    async fn receive_part(&self, role: Role) -> Result<PathBuf, Error> {
        self.cell
            .ask(Call::get_part(&self.cell.context, role))
            .await?;
        let received = self.receiver.take(&self.cell.peer, role.name());
        let received =
            received.ok_or_else(|| Error::Invalid("the coordinator has not sent them".into()))?;
        let file = file_for(&self.models.folder, "model", role.name());
        self.models.slot(role).take(received, &file)?;
        Ok(file)
    }

    async fn send_result(&self, outgoing: &Cleared<OutgoingResult>) -> Result<(), Error> {
        if let Some(model) = &outgoing.model {
            let sender = self
                .sender
                .clone()
                .basis(self.models.shared.latest.lock().clone());
            let mut meter = Meter::new(&self.job, Direction::Sending);
            let sending = sender.send(&outgoing.result.task_id, model, |progress| {
                meter.show(progress)
            });
            let error = outgoing.rounding_error.clone();
            let saving = blocking(move || Ok(error.iter().try_for_each(RoundingError::save)?));
            let (sent, saved) = tokio::join!(sending, saving);
            saved.map_err(|error| Error::Invalid(format!("{error:#}")))?;
            sent?;
        }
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

    async fn lost(&self) -> Ending {
        self.cell.lost().await
    }

    async fn close(&self, is_job_done: bool) {
        self.receiver.clear().await;
        if is_job_done {
            let Models {
                shared,
                frozen,
                local,
                ..
            } = &*self.models;
            for slot in [shared, frozen, local] {
                files::discard(&slot.arriving_file);
                files::discard(&slot.latest_file);
            }
        }
    }
}
