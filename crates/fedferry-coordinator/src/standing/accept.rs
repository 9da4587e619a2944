//! Taking a submission, for a new job or for one that goes on. It is stored whole or not at all.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{blocking, files, size};
use tempfile::TempDir;
use tracing::Instrument;

use super::audit::{Act, Event};
use super::job_log;
use super::life::Life;
use super::person::Person;
use super::queue::Queue;
use super::stored_job::{FORMAT_VERSION, Record, StoredJob};
use crate::study_job::StudyJob;
use crate::wire::{BlobId, JobId, JobState, Receipt, Signed, Submission};

const INPUTS: &str = "inputs";

/// A submission whose files are all in the folder [`INPUTS`] of a draft.
pub(super) struct Staged {
    draft: TempDir,
    pub(super) submission: Submission,
    pub(super) spec: JobSpec,
}

impl Staged {
    pub(super) fn inputs(&self) -> PathBuf {
        self.draft.path().join(INPUTS)
    }
}

/// That, or the files that it lacks.
type Staging = Result<Staged, Vec<BlobId>>;

type Opened = (Life, StudyJob);

impl Queue {
    pub(super) async fn submit(
        self: &Arc<Self>,
        signed: Signed,
        person: &Person,
    ) -> Result<Receipt> {
        let id = signed.read()?.id;
        // A submission that is repeated after a cut waits for the first, and is then known.
        let _submitting = self.lock_submission(&id).await;
        let known = self.jobs.lock().get(&id).cloned();
        if let Some(job) = known {
            ensure!(
                job.signed().is_ok_and(|it| it == signed),
                "there is a job {id} already; submit this one again, which gives it another id"
            );
            return Ok(Receipt::Accepted);
        }
        self.check_count(&self.jobs.lock(), &person.name)?;
        let staged = match self.stage(signed, person, &person.name).await? {
            Ok(staged) => staged,
            Err(lacking) => return Ok(Receipt::Lacks(lacking)),
        };
        let start = self.next_start();
        let record = Record {
            format_version: FORMAT_VERSION,
            owner: person.name.clone(),
            name: staged.spec.name.clone(),
            start,
            inputs: start,
            log_from: 0,
            state: JobState::Queued,
            rounds: staged.spec.rounds,
            rounds_done: 0,
            error: None,
        };
        let job = StoredJob::new(id.clone(), self.folder.join(id.as_str()), record);
        let _changing = job.changing.lock().await;
        let (queue, new, by) = (self.clone(), job.clone(), person.clone());
        blocking(move || queue.store_new(&new, &staged, &by)).await?;
        let opened = self.open_job(&job, &job.record()).await;
        let (queue, stored, is_refused) = (self.clone(), job.clone(), opened.is_err());
        blocking(move || {
            if is_refused {
                return queue.delete(&stored);
            }
            stored.tidy();
            Ok(())
        })
        .await?;
        self.run_job(&job, opened?);
        Ok(Receipt::Accepted)
    }

    fn store_new(&self, job: &Arc<StoredJob>, staged: &Staged, by: &Person) -> Result<()> {
        let (record, draft) = (job.record(), staged.draft.path());
        fs::rename(staged.inputs(), record.inputs_in(draft))?;
        record.save_in(draft)?;
        self.audit.record(&Event::Submit(Act::signing(
            by,
            &staged.submission,
            &record.name,
        )))?;
        {
            let mut jobs = self.jobs.lock();
            self.check_count(&jobs, &record.owner)?;
            // It fails if another job has taken the id meanwhile, since that one's folder is not empty.
            fs::rename(draft, &job.folder)
                .with_context(|| format!("cannot store the job {}", job.id))?;
            jobs.insert(job.id.clone(), job.clone());
        }
        files::sync_folder(&self.folder).or_else(|error| self.delete(job).and(Err(error.into())))
    }

    pub(super) async fn resume(
        self: &Arc<Self>,
        job: &Arc<StoredJob>,
        signed: Option<Signed>,
        person: &Person,
    ) -> Result<Receipt> {
        let _changing = job.changing.lock().await;
        if signed.is_some() && job.signed().ok() == signed {
            return Ok(Receipt::Accepted); // the same again, if the answer was lost
        }
        job.check_has_ended("only a job that has ended can be resumed")
            .await?;
        let before = job.record();
        let mut staged = None;
        if let Some(signed) = signed {
            ensure!(
                signed.read()?.id == job.id,
                "the submission is for another job"
            );
            match self.stage(signed, person, &before.owner).await? {
                Ok(it) => staged = Some(it),
                Err(lacking) => return Ok(Receipt::Lacks(lacking)),
            }
        }
        self.check_room(&before.owner, BTreeMap::new())?;
        let outcome = self.open_and_record(job, staged, person).await;
        let (queue, stored) = (self.clone(), job.clone());
        blocking(move || {
            stored.tidy();
            queue.blobs.remove_unused();
            Ok(())
        })
        .await?;
        self.run_job(job, outcome?);
        Ok(Receipt::Accepted)
    }

    /// The record changes only once the output folder has taken the new inputs, so that it never names any which do
    /// not belong to the job's rounds.
    async fn open_and_record(
        self: &Arc<Self>,
        job: &Arc<StoredJob>,
        staged: Option<Staged>,
        person: &Person,
    ) -> Result<Opened> {
        let before = job.record();
        let mut record = Record {
            start: self.next_start(),
            log_from: job_log::len(&job.folder),
            state: JobState::Queued,
            error: None,
            ..before.clone()
        };
        if let Some(staged) = &staged {
            record.inputs = record.start;
            record.name.clone_from(&staged.spec.name);
            record.rounds = staged.spec.rounds;
            fs::rename(staged.inputs(), record.inputs_in(&job.folder))?;
        }
        let opened = self.open_job(job, &record).await;
        let opened = opened.map_err(|cause| anyhow!("{cause:#}\nthe job stays as it was"))?;
        let (queue, job, by) = (self.clone(), job.clone(), person.clone());
        blocking(move || {
            queue.audit.record(&Event::Resume(match &staged {
                Some(staged) => Act::signing(&by, &staged.submission, &record.name),
                None => Act::new(&by, &job.id),
            }))?;
            job.update(|stored| *stored = record)
                .or_else(|error| job.update(|stored| *stored = before).and(Err(error)))
        })
        .await?;
        Ok(opened)
    }

    /// Opens a job with the inputs that `record` names.
    async fn open_job(self: &Arc<Self>, job: &Arc<StoredJob>, record: &Record) -> Result<Opened> {
        let (queue, stored, inputs) = (self.clone(), job.clone(), record.inputs_in(&job.folder));
        let open = async {
            let (life, start) = blocking(move || Life::begin(&queue, &stored, &inputs)).await?;
            let study = life.open(start).await?;
            Ok((life, study))
        };
        open.instrument(job.span()).await
    }

    fn run_job(&self, job: &StoredJob, (life, study): Opened) {
        self.tasks.spawn(life.run(Ok(study)).instrument(job.span()));
    }

    /// Checks that `person` has signed it, and gathers its files, which count as those of `owner`.
    pub(super) async fn stage(
        self: &Arc<Self>,
        signed: Signed,
        person: &Person,
        owner: &str,
    ) -> Result<Staging> {
        let (queue, sender, owner) = (self.clone(), person.name.clone(), owner.to_owned());
        blocking(move || {
            let (submission, signer) = signed.verify(&queue.server.kit.roots)?;
            ensure!(
                signer.name == sender,
                "the job is signed by {}, and not by {sender}",
                signer.name
            );
            let spec = submission.spec(Default::default())?;
            if spec.runs_workflow() {
                queue
                    .check_may_run_workflow(&signer)
                    .map_err(anyhow::Error::msg)?;
            }
            let named = submission.files()?;
            let sizes = named.iter().map(|(_, blob)| (blob.id.clone(), blob.bytes));
            queue.check_room(&owner, sizes.collect())?;

            let mut lacking: Vec<_> = named.iter().map(|(_, blob)| blob.id.clone()).collect();
            lacking.retain(|blob| !queue.blobs.has(blob, &sender));
            if !lacking.is_empty() {
                return Ok(Err(lacking));
            }
            let draft = tempfile::tempdir_in(queue.drafts())?;
            files::make_private(draft.path())?;
            let inputs = draft.path().join(INPUTS);
            let (owned, mut sizes) = (queue.files_of(&owner), BTreeMap::new());
            for (name, blob) in named {
                let target = inputs.join(name);
                let folder = target.parent().unwrap_or(&inputs);
                files::create_folder(folder)?;
                // Knowing the hash of another's file must not be enough to read it.
                let may_have = |path: &Path| {
                    owned.contains_key(&blob.id) || submission.proves_holding(&blob.id, path)
                };
                if !queue.blobs.link(&blob.id, &sender, &target, may_have)? {
                    return Ok(Err(vec![blob.id]));
                }
                sync_folders(folder, &inputs)?;
                sizes.insert(blob.id, target.metadata()?.len());
            }
            queue.check_room(&owner, sizes)?;
            signed.save_in(&inputs)?;
            Ok(Ok(Staged {
                draft,
                submission,
                spec,
            }))
        })
        .await
    }

    pub(super) fn check_count(
        &self,
        jobs: &BTreeMap<JobId, Arc<StoredJob>>,
        owner: &str,
    ) -> Result<()> {
        let most = self.limits().jobs;
        ensure!(
            (jobs.values().filter(|job| job.is_of(owner)).count() as u64) < most,
            "{owner} has reached the limit of {most} jobs on this server; fetch and remove some that have ended, or ask its operator to raise --limit jobs"
        );
        Ok(())
    }

    fn check_room(&self, owner: &str, further: BTreeMap<BlobId, u64>) -> Result<()> {
        self.check_disk(owner, self.bytes_of(owner, further))
    }

    /// Fails if `owner` may not have that many `bytes`.
    pub(super) fn check_disk(&self, owner: &str, bytes: u64) -> Result<()> {
        let most = self.limits().disk;
        if bytes > most {
            bail!(
                "the jobs of {owner} need {}, past the limit of {} on this server; fetch and remove some that have ended, or ask its operator to raise --limit disk",
                size(bytes),
                size(most)
            );
        }
        Ok(())
    }
}

/// From `folder` up to `top`.
fn sync_folders(folder: &Path, top: &Path) -> Result<()> {
    let mut folders = folder.ancestors().take_while(|it| it.starts_with(top));
    Ok(folders.try_for_each(files::sync_folder)?)
}
