//! Giving out a job's results, also while it runs.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_job::support::blocking;
use fedferry_net::{Cell, Error};
use fedferry_tensor::Model;
use fedferry_tensor::net::{TensorSender, Topic};
use parking_lot::Mutex;

use super::stored_job::StoredJob;
use crate::wire::{JobId, JobRow, Manifest, PIECE};
use crate::workflow::study::checkpoint::{Export, is_output};
use fedferry_job::support::names::check_is_inside;

/// The models of each link's latest manifest. They stay as they were then, until that link ends.
#[derive(Clone, Default)]
pub(super) struct OpenModels(Arc<Mutex<HashMap<String, Opened>>>);

struct Opened {
    job: JobId,
    models: BTreeMap<PathBuf, Model>,
}

impl OpenModels {
    /// Lists the results for the cell `origin`. `row` is the job as it stood before.
    pub(super) async fn list(
        &self,
        job: &Arc<StoredJob>,
        row: JobRow,
        cell: &Cell,
        origin: &str,
    ) -> Result<Manifest> {
        let (stored, start) = (job.clone(), job.record().start);
        let (export, scored) = blocking(move || {
            ensure!(
                is_output(&stored.out()),
                "the job {} has no results yet",
                stored.id
            );
            let submission = stored.signed()?.read()?;
            let initial = submission.model_in(&stored.inputs());
            let export = Export::of(&stored.out(), &initial, stored.live().is_some())?;
            Ok((export, submission.evaluation.map(|it| it.model.into())))
        })
        .await?;
        let manifest = Manifest {
            job: row,
            start,
            study: export.study,
            scored,
            models: export.models.keys().cloned().collect(),
            files: export.files,
            texts: export.texts,
        };
        let opened = Opened {
            job: job.id.clone(),
            models: export.models,
        };
        if self.0.lock().insert(origin.into(), opened).is_none() {
            let (open, cell, origin) = (self.clone(), cell.clone(), origin.to_owned());
            tokio::spawn(async move {
                cell.disconnected(&origin).await;
                open.0.lock().remove(&origin);
            });
        }
        Ok(manifest)
    }

    pub(super) async fn send(
        &self,
        job: &JobId,
        name: &Path,
        cell: &Cell,
        origin: &str,
    ) -> Result<()> {
        let model = match self.0.lock().get(origin) {
            Some(opened) if opened.job == *job => opened.models.get(name).cloned(),
            _ => None,
        };
        // The link that the list was made for has ended, so the fetch begins again.
        let model = model.ok_or_else(|| Error::Unreachable(origin.into()))?;
        let sender = TensorSender::new(cell, origin, Topic::TaskResult);
        sender.send(&name.to_string_lossy(), &model, |_| {}).await?;
        Ok(())
    }
}

/// A piece of a file in the manifest with this `start`. It blocks.
pub(super) fn read_result(job: &StoredJob, start: u64, name: &Path, offset: u64) -> Result<Bytes> {
    check_is_inside(name)?;
    ensure!(
        Export::may_have(name),
        "{} is no part of a job's results",
        name.display()
    );
    let piece = read_piece(&job.out().join(name), offset);
    ensure!(
        job.record().start == start,
        "the job has been resumed meanwhile; fetch it again"
    );
    piece
}

pub(super) fn read_piece(path: &Path, offset: u64) -> Result<Bytes> {
    let mut piece = Vec::new();
    let mut read = || {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(offset))?;
        file.take(PIECE).read_to_end(&mut piece)
    };
    read().with_context(|| format!("the server cannot read {}", path.display()))?;
    Ok(piece.into())
}
