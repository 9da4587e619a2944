//! `submit`, `check` and `resume`. Whatever is signed here was read on this machine, or has been signed here before.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use fedferry_job::app;
use fedferry_job::kit::Kind;
use fedferry_job::proto::seal::{Seals, hash_of_app};
use fedferry_job::spec::{JobSpec, Override};
use fedferry_job::support::names::SERVER;
use fedferry_job::support::{Summary, a_few, blocking, printable, size};
use fedferry_tensor::Progress;
use fedferry_tensor::net::{TensorSender, Topic};
use serde_json::json;
use tracing::Span;

use super::inputs::Inputs;
use super::{Remote, fetched};
use crate::app::native_of;
use crate::wire::{
    Ask, AskOfJob, BlobId, JobId, JobRow, JobState, PIECE, Receipt, Signed, Source, Submission,
};
use crate::workflow::study::checkpoint::{StoredRun, is_output};
use crate::workflow::study::setup::Study;

/// A file that the server had may be removed, or found damaged, before the job is stored.
const MAX_ROUNDS_OF_UPLOADS: usize = 10;

impl Remote {
    /// Returns once the server has stored all of the job. `out` is where its results will be fetched to.
    pub async fn submit(&self, job: JobSpec, out: Option<PathBuf>) -> Result<JobId> {
        let (id, signer) = (JobId::random(), self.link.identity.clone());
        let (drawn, sites) = (id.clone(), job.sites.clone());
        let inputs = blocking(move || Inputs::of(drawn, job, out.as_deref(), &signer)).await?;
        self.deliver(inputs, Ask::Submit).await?;
        self.warn_of_unknown(&sites).await;
        Ok(id)
    }

    /// Asks whether `job` could start. Its model is checked here, and not sent.
    pub async fn check(&self, job: JobSpec) -> Result<Summary> {
        let (spec, signer) = (job.clone(), self.link.identity.clone());
        let inputs = blocking(move || Inputs::of(JobId::random(), spec, None, &signer)).await?;
        match self.deliver(inputs.without_model(), Ask::Check).await? {
            Receipt::Checked(checked) => Ok(checked.summary(&job)),
            _ => bail!("the server has not checked the job"),
        }
    }

    /// Sees to it that `job` is run for the folder `out`, which may be that of an earlier call. It is `None` if the server
    /// no longer has the job, and its results are all here.
    pub async fn submit_or_go_on(&self, job: JobSpec, out: &Path) -> Result<Option<JobId>> {
        let (folder, signer, spec) = (out.to_owned(), self.link.identity.clone(), job.clone());
        let inputs =
            blocking(move || Inputs::of(fetched::claim(&folder)?, spec, Some(&folder), &signer))
                .await?;
        let wanted = &inputs.submission;
        let id = wanted.id.clone();
        let jobs: Vec<JobRow> = self.link.ask(&Ask::Jobs).await?;
        match jobs
            .into_iter()
            .find(|row| row.id == id)
            .map(|row| row.state)
        {
            None if is_output(out) => {
                let (run, app) = (StoredRun::open(out)?, wanted.app.files.clone());
                ensure!(
                    blocking(move || run.is_result_of(&Study::open(job)?, &app)).await?,
                    "the server no longer has the job {id}, so it cannot go on; move {} away to run it afresh",
                    out.display()
                );
                return Ok(None);
            }
            None => {
                self.deliver(inputs, Ask::Submit).await?;
                self.warn_of_unknown(&job.sites).await;
            }
            Some(state) => {
                let is_same = self.signed(&id).await?.read()?.is_same_job(wanted);
                ensure!(
                    is_same || state.has_ended(),
                    "the job {id} is {state} with an earlier job file or app; stop it first, or let it end"
                );
                if state.has_ended() && !(is_same && state == JobState::Finished) {
                    let resume = |signed| Ask::About(id.clone(), AskOfJob::Resume(Some(signed)));
                    self.deliver(inputs, resume).await?;
                }
            }
        }
        Ok(Some(id))
    }

    /// A job waits for a site with a misspelt name for ever.
    async fn warn_of_unknown(&self, sites: &[String]) {
        // The job is stored, so a failure here must not pass for its refusal.
        let Ok((known, _)) = self
            .link
            .exchange::<Vec<String>>(&Ask::SiteNames, Bytes::new())
            .await
        else {
            return;
        };
        let mut unknown = sites.iter().filter(|site| !known.contains(site)).peekable();
        if unknown.peek().is_some() {
            tracing::warn!(
                "the server knows no site {}, so the job may wait for ever; `fedferry sites` lists them",
                a_few(unknown)
            );
        }
    }

    /// Goes on with a job that has ended: as it was, with further `overrides`, or with a mended job `file` and just those.
    pub async fn resume(
        &self,
        id: &JobId,
        file: Option<PathBuf>,
        overrides: Vec<Override>,
    ) -> Result<JobRow> {
        let about = |ask| Ask::About(id.clone(), ask);
        let inputs = match file {
            Some(file) => Some(self.mended(id, JobSpec::read(&file, &overrides)?).await?),
            None => self.changed(id, &overrides).await?,
        };
        match inputs {
            Some(inputs) => {
                self.deliver(inputs, |it| about(AskOfJob::Resume(Some(it))))
                    .await?;
            }
            None => self.resume_as_it_was(id).await?,
        }
        // They say how the job differs from its rounds so far.
        let news = self.news(id, None).await?;
        for line in news.lines.iter().filter(|line| line.is_warning) {
            tracing::warn!("{}", line.message);
        }
        Ok(news.job)
    }

    async fn resume_as_it_was(&self, id: &JobId) -> Result<()> {
        let had_ended = self.job(id).await?.state.has_ended();
        let ask = Ask::About(id.clone(), AskOfJob::Resume(None));
        match self.link.ask::<Receipt>(&ask).await {
            // The answer was lost, and the repeat has found the job going on.
            Err(_) if had_ended && !self.job(id).await?.state.has_ended() => Ok(()),
            outcome => outcome.map(drop),
        }
    }

    async fn mended(&self, id: &JobId, job: JobSpec) -> Result<Inputs> {
        let (earlier, signer) = (self.signed(id).await?, self.link.identity.clone());
        let id = id.clone();
        if earlier.read()?.evaluation.is_none() {
            return blocking(move || Inputs::of(id, job, None, &signer)).await;
        }
        // It scores the same model as before, whatever the job file names.
        let Submission {
            model, evaluation, ..
        } = self.own(&id, &earlier)?;
        let study = evaluation.as_ref().and_then(|it| it.study.clone());
        let job = job.evaluating(PathBuf::new(), study);
        blocking(move || Inputs::with_model(id, &job, model, evaluation, None, &signer)).await
    }

    /// `None` if the job is to go on with the signature that it has.
    async fn changed(&self, id: &JobId, overrides: &[Override]) -> Result<Option<Inputs>> {
        let earlier = self.signed(id).await?;
        let signer = self.link.identity.clone();
        let verified = earlier.verify(&self.link.kit.roots);
        let is_of_another = verified.is_ok_and(|(_, it)| it.name != signer.certificate().name);
        if overrides.is_empty() && is_of_another {
            return Ok(None);
        }
        // Her own job is signed again even if nothing changes, since she may have a new certificate.
        let mut submission = self.own(id, &earlier)?;
        let before = submission.spec(PathBuf::new())?;
        submission.job = before.changed_text(overrides)?;
        let job = submission.spec(PathBuf::new())?;
        let (mut app, mut zip) = (submission.seals.app.clone(), None);
        if json!(native_of(&job)) != json!(native_of(&before)) {
            let repacked = app::repack(&self.zip_of(&submission).await?, &native_of(&job))?;
            app = hash_of_app(&repacked);
            submission.zip_bytes = repacked.len() as u64;
            zip = Some(Source::Bytes(repacked));
        }
        submission.seals = blocking(move || Seals::new(&job, app, &signer)).await?;
        let blob = submission.zip()?.id;
        Ok(Some(Inputs {
            sources: zip.map(|zip| (blob, zip)).into_iter().collect(),
            submission,
        }))
    }

    async fn signed(&self, id: &JobId) -> Result<Signed> {
        self.link
            .ask(&Ask::About(id.clone(), AskOfJob::Submission))
            .await
    }

    /// What the server has sent of the job `id`, if this kit may sign that unseen.
    fn own(&self, id: &JobId, signed: &Signed) -> Result<Submission> {
        let check = || {
            let (submission, signer) = signed.verify(&self.link.kit.roots)?;
            let is_hers = signer.name == self.link.identity.certificate().name;
            ensure!(submission.id == *id, "the server has sent another job");
            ensure!(
                is_hers || self.link.kit.kind == Kind::Server,
                "it was last signed by {}",
                printable(&signer.name)
            );
            Ok(submission)
        };
        check().with_context(|| format!("to sign the job {id} anew, give its job file too"))
    }

    async fn zip_of(&self, submission: &Submission) -> Result<Vec<u8>> {
        let mut zip = Vec::new();
        while (zip.len() as u64) < submission.zip_bytes {
            let ask = AskOfJob::ReadApp {
                offset: zip.len() as u64,
            };
            let piece = self
                .link
                .read(&Ask::About(submission.id.clone(), ask))
                .await?;
            if piece.is_empty() {
                break;
            }
            zip.extend(piece);
        }
        ensure!(
            hash_of_app(&zip) == submission.seals.app,
            "the server's copy of the app is not the one that was signed; give the job file too"
        );
        Ok(zip)
    }

    /// Signs the submission, and sends it with whichever of its files the server lacks.
    async fn deliver(&self, inputs: Inputs, ask: impl Fn(Signed) -> Ask) -> Result<Receipt> {
        let signer = self.link.identity.clone();
        let (signed, sources) = blocking(move || inputs.sign(&signer)).await?;
        let ask = ask(signed);
        for _ in 0..MAX_ROUNDS_OF_UPLOADS {
            let blobs = match self.link.ask(&ask).await? {
                Receipt::Lacks(blobs) => blobs,
                receipt => return Ok(receipt),
            };
            for blob in blobs {
                let source = sources.get(&blob);
                let source = source
                    .context("the server has lost a file of the job; give its job file too")?;
                self.upload(&blob, source).await?;
            }
        }
        bail!("the server keeps asking for the job's files; its log may say why")
    }

    async fn upload(&self, blob: &BlobId, source: &Source) -> Result<()> {
        let bytes = match source.clone() {
            Source::Model(model) => {
                let sender = TensorSender::new(&self.link.cell, SERVER, Topic::TaskData);
                let send = || async {
                    let mut meter = self.meters.begin("sending the model", &Span::current());
                    let on_progress = move |it: Progress| meter(it.done, it.total);
                    Ok(sender.send(blob.as_str(), &model, on_progress).await?)
                };
                self.link.persist(send).await?;
                tracing::info!("sent {} of the model", size(sender.bytes_sent()));
                return Ok(());
            }
            Source::File(path) => blocking(move || Ok(std::fs::read(path)?)).await?.into(),
            Source::Bytes(bytes) => bytes,
        };
        // An empty file is one piece too.
        for offset in (0..bytes.len().max(1)).step_by(PIECE as usize) {
            let end = bytes.len().min(offset + PIECE as usize);
            let ask = Ask::Put {
                blob: blob.clone(),
                offset: offset as u64,
                is_last: end == bytes.len(),
            };
            let put = || self.link.exchange::<()>(&ask, bytes.slice(offset..end));
            self.link.persist(put).await?;
        }
        Ok(())
    }
}
