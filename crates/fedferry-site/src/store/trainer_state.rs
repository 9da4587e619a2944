//! What a trainer keeps from task to task, such as its optimiser's moments. All that it does blocks.
//!
//! Each state has a random id, which is all of it that leaves the site. The coordinator notes the id of each result that
//! counts, and names it in the site's next task.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use fedferry_job::support::files;
use fedferry_pipe::Task;
use parking_lot::Mutex;
use uuid::Uuid;

use super::state_archive;
use super::studies::StudyFiles;

/// That of one job.
pub(crate) struct TrainerState {
    /// Where the trainer can only read, and where it can write.
    scratch: PathBuf,
    results: PathBuf,
    /// `None` under a server whose jobs cannot go on, for which nothing need be stored.
    study: Option<StudyFiles>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// The states that are folders in `scratch`, by id.
    folders: Vec<(String, PathBuf)>,
    /// That of the latest result which the server has taken.
    taken: Option<String>,
}

impl TrainerState {
    pub(crate) fn new(scratch: PathBuf, results: PathBuf, study: Option<StudyFiles>) -> Self {
        Self {
            scratch,
            results,
            study,
            known: Mutex::default(),
        }
    }

    /// Gives `task` its two folders. `named` is the state that the coordinator has named.
    pub(crate) fn prepare(&self, named: Option<String>, task: &mut Task) -> Result<()> {
        let mut known = self.known.lock();
        let wanted = match self.study {
            Some(_) => named,
            None => known.taken.clone(),
        };
        let is_unwanted = |(id, _): &mut (String, PathBuf)| Some(&*id) != wanted.as_ref();
        for (_, folder) in known.folders.extract_if(.., is_unwanted) {
            files::discard_folder(&folder);
        }
        let archive = self
            .study
            .as_ref()
            .map(|it| it.tasks.state(wanted.as_deref()));
        if let Some((id, archive)) = wanted.zip(archive.transpose()?.flatten())
            && known.folders.is_empty()
        {
            let folder = self.scratch.join(new_name());
            state_archive::unpack(&archive, &folder).with_context(|| {
                format!(
                    "the site has lost its trainer's state of the last finished task; restore {}, or start the job afresh, with another --out or as a new submission",
                    archive.display()
                )
            })?;
            known.folders.push((id, folder));
        }
        task.previous_state_dir = known.folders.first().map(|(_, folder)| folder.clone());
        task.state_dir = self.results.join(new_name());
        files::create_private_folder(&task.state_dir)
    }

    /// Takes what the trainer has left for an answered `task`. Returns its id once it is on disk, unless it is empty.
    pub(crate) fn keep(&self, task: &Task) -> Result<Option<String>> {
        if fs::remove_dir(&task.state_dir).is_ok() || !files::is_there(&task.state_dir)? {
            return Ok(None);
        }
        let id = files::name_of(&task.state_dir);
        let folder = self.scratch.join(&id);
        let keep = || {
            fs::rename(&task.state_dir, &folder)?;
            self.known.lock().folders.push((id.clone(), folder.clone()));
            let Some(study) = &self.study else {
                return Ok(());
            };
            study.note_name()?;
            state_archive::pack(&folder, &study.tasks.new_state(&id)?)
        };
        keep().context("the site cannot keep the trainer's state_dir")?;
        Ok(Some(id))
    }

    /// The server has taken the result that has left this `state`.
    pub(crate) fn note_taken(&self, state: String) {
        self.known.lock().taken = Some(state);
    }
}

fn new_name() -> String {
    format!("state-{}", Uuid::new_v4())
}
