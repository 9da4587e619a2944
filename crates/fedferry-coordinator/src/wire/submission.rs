//! A job as a researcher has signed it. The server stores it just so, beside the files that it names.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_job::proto::seal::Seals;
use fedferry_job::spec::{JobSpec, JobText, ScoredStudy};
use fedferry_job::support::files;
use fedferry_job::support::names::check_is_inside;
use fedferry_net::{Certificate, Identity, Roots};
use fedferry_tensor::Model;
use serde::{Deserialize, Serialize};

use super::JobId;
use crate::app::AppListing;
use crate::workflow::script::ScriptFile;

/// It stands before what is signed, so that no other signature by the same key can pass for this one.
const LABEL: &[u8] = b"\0fedferry submission 1\n";
/// With its signature, it must fit a file that is read as text.
const MAX_BYTES: usize = 12 << 20;
const MAX_MODEL_FILES: usize = 10_000;

/// The names of its files on the server.
pub(crate) const APP: &str = "app.zip";
const MODEL_FILE: &str = "model.safetensors";
const MODEL_FOLDER: &str = "model";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Submission {
    pub(crate) id: JobId,
    /// The job file, as its user has named it.
    pub(crate) file: String,
    pub(crate) job: JobText,
    pub(crate) evaluation: Option<Evaluation>,
    pub(crate) model: ModelFiles,
    pub(crate) app: AppListing,
    /// That of its workflow, which is no part of the app.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) script: Option<ScriptFile>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) has_baselines: bool,
    pub(crate) zip_bytes: u64,
    pub(crate) seals: Seals,
    /// For each file that the submitter has at hand: its [`proof`](Self::proof).
    #[serde(default)]
    pub(crate) proofs: BTreeMap<BlobId, String>,
}

/// What `--evaluate` has named.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Evaluation {
    /// On the submitter's machine.
    pub(crate) model: String,
    pub(crate) study: Option<ScoredStudy>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ModelFiles {
    /// Of the whole model, once that is aligned.
    pub(crate) fingerprint: String,
    pub(crate) is_folder: bool,
    /// By path within its folder, or else just one.
    pub(crate) files: BTreeMap<PathBuf, Blob>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub(crate) id: BlobId,
    pub(crate) bytes: u64,
}

/// The content of a file.
#[derive(Clone)]
pub(crate) enum Source {
    Model(Model),
    File(PathBuf),
    Bytes(Bytes),
}

/// A file's name among those that the server has: a model's fingerprint with its ending, or else the BLAKE3 hash.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct BlobId(String);

impl BlobId {
    const OF_MODEL: &str = ".safetensors";

    pub(crate) fn of_model(model: &Model) -> Result<Self> {
        Ok(Self(model.fingerprint()? + Self::OF_MODEL))
    }

    pub(crate) fn of_plain_file(path: &Path) -> Result<Self> {
        let hash = File::open(path)
            .and_then(|file| Ok(blake3::Hasher::new().update_reader(file)?.finalize()));
        let hash = hash.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(Self(hash.to_string()))
    }

    pub(crate) fn is_of_model(&self) -> bool {
        self.0.ends_with(Self::OF_MODEL)
    }

    /// Whether the file at `path` is the one with this id.
    pub(crate) fn matches(&self, path: &Path) -> Result<bool> {
        let found = if self.is_of_model() {
            Self::of_model(&Model::open(path)?)?
        } else {
            Self::of_plain_file(path)?
        };
        Ok(found == *self)
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for BlobId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let hash = text.strip_suffix(Self::OF_MODEL).unwrap_or(&text);
        match blake3::Hash::from_hex(hash) {
            Ok(_) => Ok(Self(text)),
            Err(_) => Err("it is not the hash of a file"),
        }
    }
}

impl Submission {
    pub(crate) fn zip(&self) -> Result<Blob> {
        let id = BlobId::try_from(self.seals.app.clone()).map_err(anyhow::Error::msg)?;
        ensure!(!id.is_of_model(), "the submission names a model as its app");
        Ok(Blob {
            id,
            bytes: self.zip_bytes,
        })
    }

    /// Whether it has the job file, the app, the model and the workflow of `other`.
    pub(crate) fn is_same_job(&self, other: &Self) -> bool {
        let content =
            |it: &Self| serde_json::json!([it.job, it.seals.app, it.model.fingerprint, it.script]);
        content(self) == content(other)
    }

    /// A hash that only someone with the whole `content` can make, and that counts only for this job.
    pub(crate) fn proof(&self, content: &Source) -> Result<String> {
        let mut hasher = blake3::Hasher::new_derive_key("fedferry proof of holding 1");
        hasher.update(self.id.as_str().as_bytes());
        match content {
            Source::Model(model) => model.scan(0, model.layout().data_len(), |piece| {
                hasher.update(piece);
                anyhow::Ok(())
            })?,
            Source::File(path) => _ = hasher.update_reader(File::open(path)?)?,
            Source::Bytes(bytes) => _ = hasher.update(bytes),
        }
        Ok(hasher.finalize().to_string())
    }

    /// Whether the submitter has `blob`, which is the file at `path`.
    pub(crate) fn proves_holding(&self, blob: &BlobId, path: &Path) -> bool {
        let proof = || {
            self.proof(&if blob.is_of_model() {
                Source::Model(Model::open(path)?)
            } else {
                Source::File(path.into())
            })
        };
        self.proofs
            .get(blob)
            .is_some_and(|given| proof().is_ok_and(|it| it == *given))
    }

    /// All its files, each by its path within the folder of its inputs.
    pub(crate) fn files(&self) -> Result<Vec<(PathBuf, Blob)>> {
        let most = if self.model.is_folder {
            MAX_MODEL_FILES
        } else {
            1
        };
        ensure!(
            self.model.files.len() <= most,
            "the model is past the limit of {most} files; keep other files out of its folder"
        );
        let mut files = vec![(APP.into(), self.zip()?)];
        for (name, blob) in &self.model.files {
            check_is_inside(name)?;
            let mut path = self.model_in(Path::new(""));
            if self.model.is_folder {
                path.push(name);
            }
            files.push((path, blob.clone()));
        }
        Ok(files)
    }

    pub(crate) fn model_in(&self, inputs: &Path) -> PathBuf {
        inputs.join(if self.model.is_folder {
            MODEL_FOLDER
        } else {
            MODEL_FILE
        })
    }

    /// The job, with `model` as its starting model.
    pub(crate) fn spec(&self, model: PathBuf) -> Result<JobSpec> {
        let mut job = JobSpec::of_text(&self.job)?;
        if let Some(evaluation) = &self.evaluation {
            job = job.evaluating(PathBuf::new(), evaluation.study.clone());
        }
        job.model = model;
        job.app = None;
        job.has_baselines = self.has_baselines;
        job.file = self.file.clone().into();
        Ok(job)
    }

    /// `signer` has made its seals too.
    pub(crate) fn sign(&self, signer: &Identity) -> Result<Signed> {
        let text = serde_json::to_string(self)?;
        let signature = signer.sign(&[LABEL, text.as_bytes()].concat())?;
        let signed = Signed {
            signature: BASE64_STANDARD.encode(signature),
            text,
        };
        signed.read()?;
        Ok(signed)
    }
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Signed {
    /// A [`Submission`] in JSON.
    text: String,
    /// In Base64.
    signature: String,
}

impl Signed {
    const TEXT: &str = "submission.json";
    const SIGNATURE: &str = "submission.signature";

    /// What it says, whoever has signed it.
    pub(crate) fn read(&self) -> Result<Submission> {
        ensure!(
            self.text.len() <= MAX_BYTES && self.signature.len() <= MAX_BYTES,
            "the job file and the list of the app's files are past the limit of {} MiB",
            MAX_BYTES >> 20
        );
        serde_json::from_str(&self.text).context("the submission is damaged")
    }

    /// Also returns who has signed it.
    pub(crate) fn verify(&self, roots: &Roots) -> Result<(Submission, Certificate)> {
        let submission = self.read()?;
        let signer = submission.seals.signer(roots)?;
        let signature = BASE64_STANDARD.decode(&self.signature).unwrap_or_default();
        ensure!(
            signer.has_signed(&[LABEL, self.text.as_bytes()].concat(), &signature),
            "the job is not what {} has signed",
            signer.name
        );
        Ok((submission, signer))
    }

    pub(crate) fn save_in(&self, inputs: &Path) -> Result<()> {
        files::write_durably(&inputs.join(Self::TEXT), self.text.as_bytes())?;
        files::write_durably(&inputs.join(Self::SIGNATURE), self.signature.as_bytes())
    }

    pub(crate) fn saved_in(inputs: &Path) -> Result<Self> {
        Ok(Self {
            text: files::read_text(&inputs.join(Self::TEXT))?,
            signature: files::read_text(&inputs.join(Self::SIGNATURE))?,
        })
    }
}
