//! The app that the coordinator makes of a job. It blocks.

use std::path::Path;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use fedferry_job::app::{self, Contents, FileHashes, Native, Omitted, Packed, TransferType};
use fedferry_job::proto::analysis::ANALYSE;
use fedferry_job::proto::outcome::tells_of_missing_file;
use fedferry_job::proto::task::{TRAIN, VALIDATE};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{a_few, counted, printable};
use serde::{Deserialize, Serialize};

use crate::workflow::study::checkpoint;

/// What goes into a job's app and what does not, wherever its output may go.
pub fn contents_of(job: &JobSpec) -> Result<Contents> {
    Contents::of(job, &checkpoint::holds_results)
}

/// What a site is to make of the job.
pub(crate) fn native_of(job: &JobSpec) -> Native {
    Native {
        command: job.trainer.clone(),
        format: job.format,
        params_transfer_type: TransferType::Full,
        tensors: job.tensors.clone(),
        secure_aggregation: job.secure_aggregation,
        transfer: job.transfer,
        outputs: job.outputs(),
        datasets: job.dataset_names(),
        requires: job.requires.clone(),
        image: job.image.clone(),
        analysis: job.analysis.clone(),
        baselines: job.has_baselines,
        tasks: match job.workflow {
            _ if job.analysis.is_some() => vec![ANALYSE.into()],
            Some(_) => vec!["*".into()],
            None => vec![TRAIN.into(), VALIDATE.into()],
        },
        client_api: None,
    }
}

/// What an app carries, and what it leaves out.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct AppListing {
    pub(crate) files: FileHashes,
    pub(crate) left_out: Vec<Omitted>,
}

/// Returns the app's zip. `out` is the folder that the job's results will go to.
pub(crate) fn pack(job: &JobSpec, out: Option<&Path>) -> Result<(Bytes, AppListing)> {
    let out = out.and_then(|out| out.canonicalize().ok());
    let is_output = |path: &Path| checkpoint::holds_results(path) || out.as_deref() == Some(path);
    let contents = Contents::of(job, &is_output)?;
    let Packed { zip, files } = app::pack(&native_of(job), &contents)?;
    let left_out = contents.left_out;
    if !left_out.is_empty() {
        tracing::info!(
            "the app has {}, and leaves out {}; `fedferry inspect {}` lists them",
            counted(files.len(), "file"),
            left_out.len(),
            job.file.display()
        );
    }
    Ok((zip, AppListing { files, left_out }))
}

/// The `cause` of a job's failure, with a hint if a trainer may miss something that was `left_out`.
pub(crate) fn with_hint(
    cause: anyhow::Error,
    job: &JobSpec,
    left_out: &[Omitted],
) -> anyhow::Error {
    let text = format!("{cause:#}");
    let mut suspects: Vec<_> = left_out
        .iter()
        .filter(|it| it.why.can_be_overruled())
        .collect();
    if suspects.is_empty() || !tells_of_missing_file(&text) {
        return cause;
    }
    suspects.sort_by_key(|it| (!text.contains(&it.name), it.why));
    anyhow!(
        "{text}\nThe app has left out {}. If the trainer needs any of that, put it into app_include; `fedferry inspect {}` says why each stays",
        printable(&a_few(suspects.iter().map(|it| &it.name))),
        job.file.display()
    )
}
