//! Where a task's models go, and which of them need not be sent again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::ensure;
use fedferry_job::proto::task::{Fingerprints, MODEL, split_transfer_id};
use fedferry_job::spec::{MAX_MODELS, Role};
use fedferry_job::support::{files, names, spare};
use fedferry_tensor::net::{Offer, Placement};
use fedferry_tensor::{Error, Model};
use parking_lot::Mutex;
use uuid::Uuid;

use crate::jobs::{Direction, Meter, RunningJob};
use crate::native::upstream::Held;
use crate::store::workspace::file_for;

/// The most that one task brings. As many again may be held from earlier tasks.
const MAX_OF_TASK: usize = MAX_MODELS + Role::ALL.len();

pub(super) struct Models {
    pub(super) job: Arc<RunningJob>,
    pub(super) folder: PathBuf,
    /// For what outlives a failure, under the id of the job's `study`.
    pub(super) partials: PathBuf,
    pub(super) study: String,
    /// Files are used again only if the trainer is on this machine, where it shows whether that still reads them.
    pub(super) is_trainer_here: bool,
    /// By the name that a task gives each.
    pub(super) slots: Mutex<BTreeMap<String, Arc<Slot>>>,
}

/// The models of one name, each of which may have much in common with the one before.
pub(super) struct Slot {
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
    pub(super) fn slot(&self, name: &str) -> anyhow::Result<Arc<Slot>> {
        let mut slots = self.slots.lock();
        if let Some(slot) = slots.get(name) {
            return Ok(slot.clone());
        }
        names::check_segment("a model's name", name)?;
        ensure!(
            slots.len() < 2 * MAX_OF_TASK,
            "the task is past the limit of {MAX_MODELS} further models"
        );
        let prefix = match name {
            MODEL => String::new(),
            _ => format!("{name}-"),
        };
        let partial = |what| file_for(&self.partials, &format!("{prefix}{what}"), &self.study);
        let slot = Arc::new(Slot {
            latest: Mutex::new(Model::open(&partial("latest")).ok()),
            taken: Mutex::default(),
            arriving_file: partial("arriving"),
            latest_file: partial("latest"),
            spare_file: self
                .is_trainer_here
                .then(|| self.folder.join(format!("{prefix}spare"))),
        });
        slots.insert(name.into(), slot.clone());
        Ok(slot)
    }

    /// Those that need not be sent again. A file that a trainer has moved or written to is given up.
    pub(super) fn fingerprints(&self) -> Fingerprints {
        let held = |(name, slot): (&String, &Arc<Slot>)| {
            let mut taken = slot.taken.lock();
            taken.take_if(|taken| time_written(&taken.file) != taken.written);
            Some((name.clone(), taken.as_ref()?.fingerprint.clone()))
        };
        self.slots.lock().iter().filter_map(held).collect()
    }

    pub(super) fn held(&self, name: &str) -> Option<Held> {
        self.slots.lock().get(name)?.held()
    }

    /// Each offer has a file of its own there. So none can replace a model that the site has taken, and maybe signed.
    pub(super) fn offered(&self) -> PathBuf {
        self.folder.join("offered")
    }

    fn new_offered_file(&self) -> anyhow::Result<PathBuf> {
        files::create_folder(&self.offered())?;
        Ok(self.offered().join(Uuid::new_v4().to_string()))
    }

    /// The model with this `fingerprint` as if it had just arrived, if the site holds it under any name.
    pub(super) fn copy_of(&self, fingerprint: &str) -> anyhow::Result<Option<Held>> {
        let slots = self.slots.lock();
        let found = slots.values().find(|slot| slot.has(fingerprint));
        let Some(held) = found.and_then(|slot| slot.held()) else {
            return Ok(None);
        };
        let file = self.new_offered_file()?;
        let linked = fs::hard_link(&held.file, &file);
        let copied = linked.or_else(|_| fs::copy(&held.file, &file).map(drop));
        copied.map_err(|error| cannot_write(&file, error))?;
        Ok(Some(Held { file, ..held }))
    }

    pub(super) fn place(&self, offer: &Offer<'_>) -> anyhow::Result<Placement> {
        let slot = self.slot(split_transfer_id(offer.task).1)?;
        let mut placement = Placement::at(self.new_offered_file()?);
        // An earlier attempt that is still being ended may have the file.
        if !files::is_held(&slot.arriving_file) {
            placement = placement.resume_from(&slot.arriving_file);
            if let Some(spare) = slot.spare_file.as_ref().filter(|spare| spare::claim(spare)) {
                placement = placement.recycle(spare);
            }
        }
        let mut meter = Meter::new(&self.job, Direction::Receiving);
        let basis = slot.latest.lock().clone();
        Ok(placement
            .unsynced()
            .basis(basis)
            .on_progress(move |progress| meter.show(progress)))
    }

    /// Once a workflow has used too many names, only the models of the present task stay.
    pub(super) fn make_room(&self, needed: &Fingerprints) {
        let mut slots = self.slots.lock();
        if slots.len() <= MAX_OF_TASK {
            return;
        }
        for (_, slot) in slots.extract_if(.., |name, _| !needed.contains_key(name)) {
            let taken = slot.taken.lock().take().map(|taken| taken.file);
            let own_files = taken.iter().chain(&slot.spare_file);
            own_files.for_each(|file| files::discard(file));
            slot.discard_partials();
        }
    }

    /// No later attempt will need them.
    pub(super) fn discard_partials(&self) {
        let of_model = Role::ALL.iter().flat_map(|role| self.slot(role.name()));
        let mut slots = Vec::from_iter(of_model);
        slots.extend(self.slots.lock().values().cloned());
        slots.iter().for_each(|slot| slot.discard_partials());
    }
}

impl Slot {
    pub(super) fn has(&self, fingerprint: &str) -> bool {
        let taken = self.taken.lock();
        taken
            .as_ref()
            .is_some_and(|it| it.fingerprint == fingerprint)
    }

    fn held(&self) -> Option<Held> {
        Some(Held {
            file: self.taken.lock().as_ref()?.file.clone(),
            model: self.latest.lock().clone()?,
        })
    }

    fn discard_partials(&self) {
        files::discard(&self.arriving_file);
        files::discard(&self.latest_file);
    }

    /// Gives the latest model the name `file`, if it has this `fingerprint`. Says whether it has.
    pub(super) fn reuse(&self, fingerprint: &str, file: &Path) -> Result<bool, Error> {
        let mut taken = self.taken.lock();
        let Some(taken) = taken.as_mut().filter(|it| it.fingerprint == fingerprint) else {
            return Ok(false);
        };
        fs::rename(&taken.file, file).map_err(|error| cannot_write(file, error))?;
        taken.file = file.into();
        Ok(true)
    }

    /// Gives a model that has arrived the name `file`. A trainer that still has the one before mapped keeps its content.
    pub(super) fn take(&self, arrived: Held, fingerprint: &str, file: &Path) -> Result<(), Error> {
        fs::rename(&arrived.file, file).map_err(|error| cannot_write(file, error))?;
        let before = self.taken.lock().replace(Taken {
            fingerprint: fingerprint.into(),
            file: file.into(),
            written: time_written(file),
        });
        if let Some(before) = before.filter(|before| before.file != file) {
            files::discard(&before.file);
        }
        *self.latest.lock() = Some(arrived.model);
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
