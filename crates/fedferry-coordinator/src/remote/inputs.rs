//! What a submission brings: its app and its model, as files that the server knows by their hashes. All of it blocks.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::proto::seal::{Seals, hash_of_app};
use fedferry_job::spec::JobSpec;
use fedferry_net::Identity;
use fedferry_tensor::Model;

use crate::app;
use crate::wire::{Blob, BlobId, Evaluation, JobId, ModelFiles, Signed, Source, Submission};
use crate::workflow::script::ScriptFile;
use crate::workflow::study::setup::Study;

pub(super) type Sources = BTreeMap<BlobId, Source>;

/// A submission, with those of its files that are on this machine.
pub(super) struct Inputs {
    pub(super) submission: Submission,
    pub(super) sources: Sources,
}

impl Inputs {
    /// Checks `job` as `run` would. `out` is where its results will be fetched to.
    pub(super) fn of(
        id: JobId,
        job: JobSpec,
        out: Option<&Path>,
        signer: &Identity,
    ) -> Result<Self> {
        let study = Study::open(job)?;
        let job = &study.job;
        let mut sources = Sources::new();
        let model = model_files(&study.initial, &job.model, &mut sources)?;
        let mut evaluation = None;
        if job.only_evaluates() {
            evaluation = Some(Evaluation {
                model: std::path::absolute(&job.model)?.to_string_lossy().into(),
                study: job.scored_study.clone(),
            });
        }
        let mut inputs = Self::with_model(id, job, model, evaluation, out, signer)?;
        inputs.sources.extend(sources);
        Ok(inputs)
    }

    pub(super) fn without_model(mut self) -> Self {
        for blob in std::mem::take(&mut self.submission.model.files).values() {
            self.sources.remove(&blob.id);
        }
        self
    }

    /// Also returns the files.
    pub(super) fn sign(self, signer: &Identity) -> Result<(Signed, Sources)> {
        let Self {
            mut submission,
            sources,
        } = self;
        submission.files()?;
        submission.proofs.clear();
        for (blob, source) in &sources {
            let proof = submission.proof(source)?;
            submission.proofs.insert(blob.clone(), proof);
        }
        Ok((submission.sign(signer)?, sources))
    }

    /// With a `model` whose files the server has.
    pub(super) fn with_model(
        id: JobId,
        job: &JobSpec,
        model: ModelFiles,
        evaluation: Option<Evaluation>,
        out: Option<&Path>,
        signer: &Identity,
    ) -> Result<Self> {
        let (zip, listing) = app::pack(job, out)?;
        let submission = Submission {
            id,
            file: job.file.to_string_lossy().into(),
            job: job.written.clone(),
            evaluation,
            model,
            app: listing,
            script: ScriptFile::of(job)?,
            has_baselines: job.has_baselines,
            zip_bytes: zip.len() as u64,
            proofs: BTreeMap::new(),
            seals: Seals::new(job, hash_of_app(&zip), signer)?,
        };
        Ok(Self {
            sources: [(submission.zip()?.id, Source::Bytes(zip))].into(),
            submission,
        })
    }
}

/// The files of `model`, which is aligned and was opened from `path`. A folder keeps its form, so that the job's
/// results can have that too.
fn model_files(model: &Model, path: &Path, sources: &mut Sources) -> Result<ModelFiles> {
    let (mut weights, mut others) = (vec![(PathBuf::from("model"), model.clone())], Vec::new());
    if path.is_dir() {
        let folder = model.folder_files(path)?;
        for file in &folder.too_large {
            tracing::warn!("{} is too large to go with the model", file.display());
        }
        (weights, others) = (folder.weights, folder.others);
    }
    let mut files = BTreeMap::new();
    for (name, model) in weights {
        let bytes = model.layout().data_len();
        let id = BlobId::of_model(&model)?;
        sources.insert(id.clone(), Source::Model(model));
        files.insert(name, Blob { id, bytes });
    }
    for (name, file) in others {
        name.to_str()
            .with_context(|| format!("rename {file:?}: a name must be UTF-8"))?;
        let (id, bytes) = (BlobId::of_plain_file(&file)?, file.metadata()?.len());
        sources.insert(id.clone(), Source::File(file));
        files.insert(name, Blob { id, bytes });
    }
    Ok(ModelFiles {
        fingerprint: model.fingerprint()?,
        is_folder: path.is_dir(),
        files,
    })
}
