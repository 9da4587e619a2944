//! What a site keeps of each study beyond its jobs: its own models, and what the study goes on from. Only the operator
//! removes any of it.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_job::support::files;
use fedferry_job::support::names::{self, MODEL};
use fedferry_tensor::Model;
use serde::Serialize;
use serde_json::json;

use super::tasks::TaskStore;
use super::workspace::Workspace;

const FORMAT_VERSION: u32 = 1;
/// Each stands before a study's id in the name of a folder. No id starts with a dot.
const ROUNDING: &str = ".rounding-";
const UPDATE: &str = ".update-";

/// Where one study's files are.
#[derive(Clone)]
pub(crate) struct StudyFiles {
    pub(crate) tasks: Arc<TaskStore>,
    /// For its final and best models with the site's local tensors.
    pub(crate) models: PathBuf,
    /// Unless they are in an output folder: the file for its name, and that name.
    label: Option<(PathBuf, String)>,
}

impl StudyFiles {
    /// Lets the operator know what is kept by the name of its job.
    pub(crate) fn note_name(&self) -> Result<()> {
        let label = self.label.as_ref();
        label.map_or(Ok(()), |(file, name)| write_label(file, name))
    }
}

fn write_label(file: &Path, name: &str) -> Result<()> {
    let label = json!({"format_version": FORMAT_VERSION, "name": name});
    files::write(file, label.to_string())
}

/// What there is of one study.
#[derive(Serialize)]
pub struct KeptStudy {
    pub study: String,
    /// That of its job.
    pub name: Option<String>,
    pub bytes: u64,
    pub models: Vec<String>,
}

#[derive(Clone)]
pub struct Studies(Workspace);

impl Studies {
    pub fn of_kit(kit: &Path) -> Self {
        Self(Workspace::new(kit))
    }

    /// Under `run`, whose kits do not outlast it, most are in its `output` folder.
    pub(crate) fn files(
        &self,
        study: &str,
        name: &str,
        site: &str,
        output: Option<&Path>,
    ) -> StudyFiles {
        let [mut models, mut local_tensors, mut residuals, result] = self.folders(study);
        if let Some(output) = output {
            models = names::site_folder_in(output, site);
            local_tensors = names::local_tensors_in(output, site);
            residuals = names::rounding_errors_in(output, site);
        }
        let tasks = Arc::new(TaskStore {
            local_tensors,
            residuals,
            result,
            is_in_kit: output.is_none(),
            made: Default::default(),
        });
        StudyFiles {
            tasks,
            models,
            label: output.is_none().then(|| (self.label(study), name.into())),
        }
    }

    fn folders(&self, study: &str) -> [PathBuf; 4] {
        let state = self.0.study_states();
        [
            self.0.models().join(study),
            state.join(study),
            state.join(format!("{ROUNDING}{study}")),
            state.join(format!("{UPDATE}{study}")),
        ]
    }

    fn label(&self, study: &str) -> PathBuf {
        self.0.study_labels().join(format!("{study}.json"))
    }

    /// Notes the name by which the operator knows a study.
    pub(crate) fn note_name(&self, study: &str, name: &str) -> Result<()> {
        write_label(&self.label(study), name)
    }

    /// Takes over a final model that lies in the folder of the study's job, where pruning would remove it.
    pub(crate) fn adopt_model(&self, study: &str, file: &Path) -> Result<()> {
        let target = make_way(&self.0.models().join(study), MODEL)?;
        files::make_private(file)?;
        fs::rename(file, &target).with_context(|| format!("cannot move {}", file.display()))?;
        tracing::info!("the model {} is now {}", file.display(), target.display());
        Ok(())
    }

    pub fn list(&self) -> Vec<KeptStudy> {
        let places = [self.0.models(), self.0.study_states()];
        let entries = places.iter().flat_map(|place| files::entries(place));
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let studies: BTreeSet<String> = names
            .map(|name| name.replacen(ROUNDING, "", 1).replacen(UPDATE, "", 1))
            .filter(|study| names::check_segment("a study's id", study).is_ok())
            .collect();
        studies
            .into_iter()
            .map(|study| self.describe(study))
            .collect()
    }

    fn describe(&self, study: String) -> KeptStudy {
        let folders = self.folders(&study);
        let all_files = folders.iter().flat_map(|folder| files::entries(folder));
        let sizes = all_files.filter_map(|file| Some(file.metadata().ok()?.len()));
        let models = files::entries(&self.0.models().join(&study));
        let mut models: Vec<_> = models
            .map(|file| file.path().display().to_string())
            .collect();
        models.sort();
        // Without its label, a study is shown by its id alone.
        let label = files::read_versioned(&self.label(&study), FORMAT_VERSION).unwrap_or_default();
        KeptStudy {
            name: label["name"].as_str().map(String::from),
            bytes: sizes.sum(),
            models,
            study,
        }
    }

    /// `study` is one of those that [`list`](Self::list) gives.
    pub fn remove(&self, study: &str) -> Result<()> {
        for folder in self.folders(study) {
            if let Err(error) = fs::remove_dir_all(&folder)
                && error.kind() != ErrorKind::NotFound
            {
                return Err(error).with_context(|| format!("cannot remove {}", folder.display()));
            }
        }
        files::discard(&self.label(study));
        Ok(())
    }
}

/// Saves a model under `name` in `folder`, and returns its file. Another model that had the name is set aside.
pub(crate) fn save_model(model: &Model, folder: &Path, name: &str) -> Result<PathBuf> {
    let file = folder.join(name);
    let earlier = Model::open(&file).and_then(|earlier| earlier.fingerprint());
    if earlier.ok() != Some(model.fingerprint()?) {
        files::discard_drafts(folder);
        model.save(&make_way(folder, name)?)?;
    }
    files::make_private(&file)?;
    Ok(file)
}

/// Returns the file `name` in `folder`, once that is free.
fn make_way(folder: &Path, name: &str) -> Result<PathBuf> {
    let file = folder.join(name);
    folder
        .parent()
        .map_or(Ok(()), files::create_private_folder)?;
    files::create_durable_folder(folder)?;
    files::set_aside(&file, &name.replace(".safetensors", "-earlier"))?;
    Ok(file)
}
