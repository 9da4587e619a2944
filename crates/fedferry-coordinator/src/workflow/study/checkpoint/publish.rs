//! The whole models that the user takes from an output folder. Each is a copy, so editing it cannot change a checkpoint.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use fedferry_job::support::files::{self, set_aside};
use fedferry_job::support::names;
use fedferry_tensor::Model;

use super::names::{
    BEST, BEST_FOLDER, EVALUATION, LATEST, MODEL, MODEL_FOLDER, OutputFiles, RESULT, RESULT_TABLE,
};
use super::state::State;
use crate::workflow::study::setup::Study;

pub(super) struct Publisher<'a> {
    pub(super) files: &'a OutputFiles,
    pub(super) study: &'a Study,
    pub(super) state: &'a State,
}

/// Adds to `claimed` the names that this job writes and others do not, unless something of the user's has them.
pub(super) fn claim_names(
    files: &OutputFiles,
    study: &Study,
    claimed: &mut BTreeSet<String>,
) -> Result<()> {
    let trains = !study.job.only_evaluates();
    let is_folder = study.job.model.is_dir();
    let wanted = [
        (
            EVALUATION,
            study.job.evaluate.is_some() || study.job.runs_workflow(),
        ),
        (BEST, study.selects_best()),
        (LATEST, study.defers_whole_models()),
        (BEST_FOLDER, is_folder && study.selects_best()),
        (MODEL_FOLDER, is_folder && trains),
        (RESULT, study.job.analysis.is_some()),
        (RESULT_TABLE, study.job.analysis.is_some()),
    ];
    for (name, _) in wanted.into_iter().filter(|(_, is_wanted)| *is_wanted) {
        let path = files.public(name);
        let is_the_starting_model =
            path.exists() && path.canonicalize().ok() == study.job.model.canonicalize().ok();
        if is_the_starting_model && claimed.contains(name) {
            bail!(
                "its {name} is the job's starting model, and would be replaced; use another --out"
            );
        } else if claimed.contains(name) || path.symlink_metadata().is_err() {
            claimed.insert(name.into());
        } else if name == MODEL_FOLDER {
            // It may well be the starting model, and jobs of earlier releases ran beside it.
            tracing::warn!(
                "{} is not this job's, so the final model is written only as {MODEL}",
                path.display()
            );
        } else {
            bail!(
                "{} holds a {name} that this job did not write; move it, or use another --out",
                files.folder().display()
            );
        }
    }
    Ok(())
}

impl Publisher<'_> {
    /// At an attempt's start: leaves no model that could pass for this attempt's result and is not, and loses none.
    /// The checkpoint `is_final` if no round or evaluation is left.
    pub(super) fn begin(&self, checkpoint: &Model, is_final: bool) -> Result<()> {
        if self.state.is_of_analysis() {
            let mut results = [RESULT, RESULT_TABLE].into_iter();
            return results.try_for_each(|it| set_aside(&self.files.public(it), "result-earlier"));
        }
        if self.state.journal.is_some() {
            return self.after_better(); // an earlier attempt may have been killed before it wrote that
        }
        let done = self.state.rounds_done;
        let stem = format!("model-after-{done}");
        let model = self.files.model();
        if model.symlink_metadata().is_ok() {
            let fingerprint = Model::open(&model).and_then(|model| model.fingerprint());
            match fingerprint.ok() == Some(self.study.whole(checkpoint)?.fingerprint()?) {
                true if is_final => {}
                true => set_aside(&model, &stem)?,
                false => set_aside(&model, "model-earlier")?,
            }
        }
        if let Some(latest) = self.claimed(LATEST) {
            files::discard(&latest);
        }
        if is_final {
            return Ok(());
        }
        if let Some(folder) = self.claimed(MODEL_FOLDER) {
            set_aside(&folder, &stem)?;
        }
        self.set_aside_at_sites(MODEL, &stem)?;
        // An earlier attempt may have been killed between finding a better model and writing it.
        if self.study.defers_whole_models() {
            Ok(())
        } else {
            self.write_best()
        }
    }

    /// Just before a better model is recorded.
    pub(super) fn before_better(&self) -> Result<()> {
        self.set_aside_at_sites(BEST, "best_model-earlier")?;
        if !self.study.defers_whole_models() {
            return Ok(());
        }
        // What an earlier stop has written is no longer the best, and will not be replaced until the next.
        if let Some(file) = self.claimed(BEST) {
            files::discard(&file);
        }
        if let Some(folder) = self.claimed(BEST_FOLDER) {
            discard_weights(&folder);
        }
        Ok(())
    }

    /// Under `run`, the sites' own models are in the output folder too.
    fn set_aside_at_sites(&self, name: &str, stem: &str) -> Result<()> {
        if !self.study.plan().delivers {
            return Ok(());
        }
        let mut sites = self.study.job.sites.iter();
        sites.try_for_each(|site| {
            set_aside(
                &names::site_folder_in(self.files.folder(), site).join(name),
                stem,
            )
        })
    }

    pub(super) fn after_better(&self) -> Result<()> {
        if self.study.defers_whole_models() {
            Ok(())
        } else {
            self.write_best()
        }
    }

    /// When the job has finished. The model's file comes last, since it says that.
    pub(super) fn finish(&self) -> Result<()> {
        if self.study.job.only_evaluates() {
            return Ok(());
        }
        if self.state.journal.is_some() {
            return self.stop();
        }
        // If it is there, an earlier attempt has written all of these, and the user may have edited them since.
        let was_finished = self.files.model().exists();
        let is_due = |name: &str| !was_finished || !self.files.public(name).exists();
        if let Some(best) = &self.state.evaluations.best {
            let model = self.whole_after(best.rounds())?;
            if is_due(BEST) {
                self.write_file(&model, BEST)?;
            }
            if is_due(BEST_FOLDER) {
                self.write_folder(&model, BEST_FOLDER);
            }
        }
        let model = self.whole_after(self.state.rounds_done)?;
        if is_due(MODEL_FOLDER) {
            self.write_folder(&model, MODEL_FOLDER);
        }
        if is_due(MODEL) {
            self.write_file(&model, MODEL)?;
        }
        Ok(())
    }

    /// When the job has stopped short.
    pub(super) fn stop(&self) -> Result<()> {
        if self.state.steps_done() == 0 || !self.study.defers_whole_models() {
            return Ok(());
        }
        self.write_best()?;
        if self.state.checkpoint.is_none() {
            return Ok(());
        }
        self.write_file(&self.whole_after(self.state.rounds_done)?, LATEST)?;
        tracing::info!(
            "the latest whole model is {}",
            self.files.public(LATEST).display()
        );
        Ok(())
    }

    fn claimed(&self, name: &str) -> Option<PathBuf> {
        self.state
            .claimed
            .contains(name)
            .then(|| self.files.public(name))
    }

    fn whole_after(&self, rounds: u64) -> Result<Model> {
        Ok(self
            .study
            .whole(&Model::open(&self.files.model_after(rounds))?)?)
    }

    fn write_best(&self) -> Result<()> {
        let Some(best) = &self.state.evaluations.best else {
            return Ok(());
        };
        let model = self.whole_after(best.number())?;
        self.write_file(&model, BEST)?;
        self.write_folder(&model, BEST_FOLDER);
        Ok(())
    }

    /// For a workflow's `job.save`.
    pub(super) fn write_saved(&self, model: &Model, name: &str) -> Result<()> {
        let file = format!("{name}.safetensors");
        self.write_file(model, &file)?;
        if file == MODEL && self.claimed(MODEL_FOLDER).is_some() {
            self.write_folder(&Model::open(&self.files.model())?, MODEL_FOLDER);
        }
        Ok(())
    }

    fn write_file(&self, model: &Model, name: &str) -> Result<()> {
        let path = self.files.public(name);
        // Staged, so that the draft of a killed run lies where the next clears it away.
        let staged = self.files.private(MODEL);
        let write = || {
            model.save(&staged)?;
            fs::rename(&staged, &path)?;
            anyhow::Ok(files::sync_folder(self.files.folder())?)
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }

    /// It depends on the starting folder, which may have changed since. That must not cost the job its model's file.
    fn write_folder(&self, model: &Model, name: &str) {
        let Some(folder) = self.claimed(name) else {
            return;
        };
        files::discard_drafts(&folder);
        match model.save_folder(&folder, &self.study.job.model) {
            Ok(too_large) => {
                for file in too_large {
                    tracing::warn!(
                        "{} is too large to be copied into {}",
                        file.display(),
                        folder.display()
                    );
                }
            }
            Err(error) => {
                discard_weights(&folder);
                tracing::warn!(
                    "{} is not written: {error}; mend that, remove the folder, and run the job again",
                    folder.display()
                );
            }
        }
    }
}

/// So that a folder which is out of date does not load.
fn discard_weights(folder: &Path) {
    for entry in files::entries(folder) {
        let path = entry.path();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            discard_weights(&path);
        } else if path.extension() == Some("safetensors".as_ref()) {
            files::discard(&path);
        }
    }
}
