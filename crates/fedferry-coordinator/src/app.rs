//! The app that the coordinator makes of a job. It blocks.

use std::path::Path;

use anyhow::{Result, anyhow};
use bytes::Bytes;
use fedferry_job::app::{self, Contents, FileHashes, Native, Omitted, Packed, TransferType};
use fedferry_job::proto::outcome::tells_of_missing_file;
use fedferry_job::proto::task::{TRAIN, VALIDATE};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{a_few, counted, printable};

use crate::workflow::study::checkpoint;

/// What goes into a job's app and what does not, wherever its output may go.
pub fn contents_of(job: &JobSpec) -> Result<Contents> {
    Contents::of(job, &checkpoint::is_output)
}

pub(crate) struct JobApp {
    pub(crate) zip: Bytes,
    pub(crate) files: FileHashes,
    pub(crate) left_out: Vec<Omitted>,
}

impl JobApp {
    pub(crate) fn pack(job: &JobSpec, out: &Path) -> Result<Self> {
        let native = Native {
            command: job.trainer.clone(),
            format: job.format,
            params_transfer_type: TransferType::Full,
            tensors: job.tensors.clone(),
            secure_aggregation: job.secure_aggregation,
            transfer: job.transfer,
            tasks: vec![TRAIN.into(), VALIDATE.into()],
            client_api: None,
        };
        let out = out.canonicalize().ok();
        let is_output = |path: &Path| checkpoint::is_output(path) || out.as_deref() == Some(path);
        let contents = Contents::of(job, &is_output)?;
        let Packed { zip, files } = app::pack(&native, &contents)?;
        if !contents.left_out.is_empty() {
            tracing::info!(
                "the app has {}, and leaves out {}; `fedferry inspect {}` lists them",
                counted(files.len(), "file"),
                contents.left_out.len(),
                job.file.display()
            );
        }
        Ok(Self {
            zip,
            files,
            left_out: contents.left_out,
        })
    }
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
