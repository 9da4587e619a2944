//! fedferry's coordinator. Models move in verified blocks beside their messages, and metrics in batches.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use fedferry_core::Shareable;
use fedferry_job::kit::LauncherSettings;
use fedferry_job::proto::job::{Call, NumberedBatch};
use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::proto::task::{Fingerprints, MODEL, Task, split_transfer_id, transfer_id};
use fedferry_job::spec::Role;
use fedferry_job::support::{blocking, files, spare};
use fedferry_tensor::net::{Offer, Placement, Received, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Model};
use parking_lot::Mutex;
use tokio::time::sleep;
use uuid::Uuid;

use super::{Arrival, Held, Upstream};
use crate::egress::{Cleared, OutgoingResult, Residual};
use crate::jobs::{Direction, Meter, RunningJob};
use crate::native::job_cell::JobCell;
use crate::site::Site;
use crate::store::workspace::file_for;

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

/// Where models go, and what need not be sent again.
struct Models {
    job: Arc<RunningJob>,
    folder: PathBuf,
    /// By the name that a task gives each.
    slots: BTreeMap<&'static str, Slot>,
}

/// The models of one name, each of which may have much in common with the one before.
struct Slot {
    latest: Mutex<Option<Model>>,
    /// What is known of the latest, once it has come in this job.
    taken: Mutex<Option<Taken>>,
    /// The model that is arriving. The job's next attempt goes on from it.
    arriving_file: PathBuf,
    /// Another name of the latest model, for the job's next attempt too.
    latest_file: PathBuf,
    /// The model before that, if it is kept to be written over.
    spare_file: Option<PathBuf>,
}

#[derive(Clone)]
struct Taken {
    fingerprint: String,
    file: PathBuf,
    written: Option<SystemTime>,
}

fn time_written(file: &Path) -> Option<SystemTime> {
    file.metadata().and_then(|about| about.modified()).ok()
}

fn cannot_write(file: &Path, error: std::io::Error) -> Error {
    Error::Invalid(format!("cannot write {}: {error}", file.display()))
}

impl Models {
    fn slot(&self, name: &str) -> anyhow::Result<&Slot> {
        let slot = self.slots.get(name);
        slot.with_context(|| format!("this site has no use for a model {name:?}"))
    }

    /// Those that need not be sent again. A file that a trainer has moved or written to is given up.
    fn held(&self) -> Fingerprints {
        let held = |(name, slot): (&&str, &Slot)| {
            let mut taken = slot.taken.lock();
            taken.take_if(|taken| time_written(&taken.file) != taken.written);
            Some((name.to_string(), taken.as_ref()?.fingerprint.clone()))
        };
        self.slots.iter().filter_map(held).collect()
    }

    /// Each offer has a file of its own there. So none can replace a model that the site has taken, and maybe signed.
    fn offered(&self) -> PathBuf {
        self.folder.join("offered")
    }

    fn place(&self, offer: &Offer<'_>) -> anyhow::Result<Placement> {
        files::create_folder(&self.offered())?;
        let slot = self.slot(split_transfer_id(offer.task).1)?;
        let mut placement = Placement::at(self.offered().join(Uuid::new_v4().to_string()));
        // An earlier attempt that is still being ended may have the file.
        let is_taken = File::open(&slot.arriving_file).is_ok_and(|file| file.try_lock().is_err());
        if !is_taken {
            placement = placement.resume_from(&slot.arriving_file);
            if let Some(spare) = slot.spare_file.as_ref().filter(|spare| spare::claim(spare)) {
                placement = placement.recycle(spare);
            }
        }
        let mut meter = Meter::new(&self.job, Direction::Receiving);
        Ok(placement
            .unsynced()
            .basis(slot.latest.lock().clone())
            .on_progress(move |progress| meter.show(progress)))
    }
}

impl Slot {
    /// Its files in `partials` have names that begin with `prefix`.
    fn open(partials: &Path, prefix: &str, study: &str) -> Self {
        let latest_file = file_for(partials, &format!("{prefix}latest"), study);
        Self {
            latest: Mutex::new(Model::open(&latest_file).ok()),
            arriving_file: file_for(partials, &format!("{prefix}arriving"), study),
            taken: Mutex::default(),
            latest_file,
            spare_file: None,
        }
    }

    /// Gives the latest model the name `file`, if it has this `fingerprint`. Says whether it has.
    fn reuse(&self, fingerprint: &str, file: &Path) -> Result<bool, Error> {
        let mut taken = self.taken.lock();
        let Some(taken) = taken.as_mut().filter(|it| it.fingerprint == fingerprint) else {
            return Ok(false);
        };
        fs::rename(&taken.file, file).map_err(|error| cannot_write(file, error))?;
        taken.file = file.into();
        Ok(true)
    }

    /// Gives a model that has arrived the name `file`.
    fn take(&self, received: Received, fingerprint: &str, file: &Path) -> Result<(), Error> {
        let moved = received.path.map_or(Ok(()), |path| fs::rename(path, file));
        moved.map_err(|error| cannot_write(file, error))?;
        *self.taken.lock() = Some(Taken {
            fingerprint: fingerprint.into(),
            file: file.into(),
            written: time_written(file),
        });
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
    /// Models go into `folder`. What outlives a failure is kept among the site's partials, under the id of the job's `study`.
    /// Files are used again only if the trainer is on this machine, where it shows whether that still reads them.
    pub(in crate::native) fn new(
        cell: &'a JobCell,
        job: &Arc<RunningJob>,
        study: &str,
        folder: &Path,
        site: &Site,
    ) -> Self {
        let partials = &site.workspace.partials();
        let is_trainer_here =
            !matches!(site.local.first_policy.launcher, LauncherSettings::Slurm(_));
        let shared = Slot {
            spare_file: is_trainer_here.then(|| folder.join("spare")),
            ..Slot::open(partials, "", study)
        };
        let slots = [
            (MODEL, shared),
            (Role::Frozen.name(), Slot::open(partials, "frozen-", study)),
            (Role::Local.name(), Slot::open(partials, "local-", study)),
        ];
        let models = Arc::new(Models {
            job: job.clone(),
            folder: folder.into(),
            slots: slots.into(),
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
    async fn receive_lacking(&self, task: &Task, file: &Path) -> Result<(), Error> {
        for (name, fingerprint) in &task.inputs {
            let slot = self
                .models
                .slot(name)
                .map_err(|error| Error::Invalid(error.to_string()))?;
            let file = match name.as_str() {
                MODEL => file.into(),
                _ => file_for(&self.models.folder, "model", name),
            };
            if !slot.reuse(fingerprint, &file)? {
                let id = transfer_id(&task.id, name);
                let received = self.wait_for_model(&id).await;
                let received =
                    received.inspect_err(|_| self.receiver.expect_retry(&self.cell.peer, &id));
                slot.take(received?, fingerprint, &file)?;
            }
        }
        Ok(())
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

    async fn ask_for_task(&self) -> Result<Shareable, Error> {
        let reply = self
            .cell
            .ask(Call::get_task(&self.cell.context, &self.models.held()))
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
            Some(Ok(())) => Arrival::Whole,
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
        let slot = self.models.slots.get(name)?;
        Some(Held {
            file: slot.taken.lock().as_ref()?.file.clone(),
            model: slot.latest.lock().clone()?,
        })
    }

    async fn send_result(&self, outgoing: &Cleared<OutgoingResult>) -> Result<(), Error> {
        if let Some(model) = &outgoing.model {
            let sender = self
                .sender
                .clone()
                .basis(self.held(MODEL).map(|held| held.model));
            let mut meter = Meter::new(&self.models.job, Direction::Sending);
            let id = transfer_id(&outgoing.result.task_id, MODEL);
            let sending = sender.send(&id, model, |progress| meter.show(progress));
            let residual = outgoing.residual.clone();
            let saving = blocking(move || Ok(residual.iter().try_for_each(Residual::save)?));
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

    async fn lost(&self) -> ExitReport {
        self.cell.lost().await
    }

    async fn close(&self, is_job_done: bool) {
        self.receiver.clear().await;
        if is_job_done {
            for slot in self.models.slots.values() {
                files::discard(&slot.arriving_file);
                files::discard(&slot.latest_file);
            }
        }
    }
}
