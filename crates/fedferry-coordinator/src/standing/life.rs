//! A job's life on a standing server: opening it, running it, and recording how it has ended.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_job::kit::Fingerprint;
use fedferry_job::spec::{JobSpec, Submitted};
use fedferry_job::support::{blocking, files, first_line};
use fedferry_net::Certificate;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::audit::{Act, Event};
use super::person::Person;
use super::queue::Queue;
use super::stored_job::{Live, StoredJob};
use crate::job::Ticket;
use crate::job::line::KeptAhead;
use crate::report::LocalJob;
use crate::study_job::{PreparedStudy, StudyJob, stored_cause};
use crate::wire::{APP, JobState, Signed, Submission};

/// Keeps a job live until it is dropped.
pub(super) struct Life {
    queue: Arc<Queue>,
    job: Arc<StoredJob>,
    live: Arc<Live>,
    /// Cancelled once the job has its resources.
    started: CancellationToken,
    /// If it was running when the server stopped.
    kept_ahead: Option<KeptAhead>,
}

/// What a job is opened with.
pub(super) struct Start {
    spec: JobSpec,
    submission: Submission,
    zip: PathBuf,
    ticket: Ticket,
}

impl Life {
    /// Gives the job its place in line. It blocks.
    pub(super) fn begin(
        queue: &Arc<Queue>,
        job: &Arc<StoredJob>,
        inputs: &Path,
    ) -> Result<(Self, Start)> {
        let verified = Signed::saved_in(inputs)?.verify(&queue.server.kit.roots);
        let (submission, signer) =
            verified.context("it must be resumed with its job file, and so signed anew")?;
        ensure!(
            submission.id == job.id,
            "its inputs are those of another job"
        );
        let mut spec = submission.spec(submission.model_in(inputs))?;
        spec.submitted = Some(Submitted {
            id: job.id.to_string(),
            by: signer.name.clone(),
        });
        let ticket = queue.server.take_on(job.id.as_str(), &spec);
        let live = Arc::new(Live {
            inbox: ticket.inbox.clone(),
            shown: LocalJob::new(ticket.inbox.clone(), &job.out()),
            signer,
            has_workflow: spec.runs_workflow(),
            ended: CancellationToken::new(),
        });
        queue
            .check_may_run(job, &live)
            .map_err(anyhow::Error::msg)?;
        *job.live.lock() = Some(live.clone());
        let life = Self {
            queue: queue.clone(),
            job: job.clone(),
            started: ticket.place.started.clone(),
            kept_ahead: (job.record().state == JobState::Running)
                .then(|| ticket.place.keep_ahead()),
            live,
        };
        let start = Start {
            spec,
            submission,
            zip: inputs.join(APP),
            ticket,
        };
        Ok((life, start))
    }

    /// Begins an attempt in the job's output folder, if it may go on with these settings.
    pub(super) async fn open(&self, start: Start) -> Result<StudyJob> {
        let _opening = self.queue.opening.acquire().await?;
        ensure!(!self.queue.closing.is_cancelled(), "the server is stopping");
        let (zip, out) = (start.zip, self.job.out());
        let prepare = move || PreparedStudy::submitted(start.spec, start.submission, zip, out);
        let prepared = blocking(prepare).await?;
        prepared.open_with(start.ticket, &self.queue.server).await
    }

    /// Runs the job to its end, and records that.
    pub(super) async fn run(mut self, opened: Result<StudyJob>) {
        let closing = self.queue.closing.clone();
        // In a task of its own, so that even a panic ends only this job, and is recorded.
        let work = tokio::spawn(attempt(opened, closing).in_current_span());
        let outcome = tokio::select! {
            outcome = work => outcome.unwrap_or_else(|panic| Some(Err(panic.into()))),
            never = self.record_start() => match never {},
        };
        if let Some(outcome) = outcome {
            let record = move || {
                self.queue.record_end(&self.job, outcome, Some(&self.live));
                Ok(())
            };
            _ = blocking(record).await; // it logs what it cannot do
        }
    }

    /// A job that was running has its resources kept for it, for as long as its sites may take to dial in again.
    async fn record_start(&mut self) -> Infallible {
        if let Some(_kept) = self.kept_ahead.take()
            && timeout(self.queue.limits().idle(), self.started.cancelled())
                .await
                .is_err()
        {
            self.change_state(JobState::Running, JobState::Queued).await;
        }
        self.started.cancelled().await;
        self.change_state(JobState::Queued, JobState::Running).await;
        std::future::pending().await
    }

    async fn change_state(&self, from: JobState, to: JobState) {
        let job = self.job.clone();
        let change = move || {
            job.update(|record| {
                if record.state == from {
                    record.state = to;
                }
            })
        };
        if let Err(error) = blocking(change).await {
            tracing::error!("{error:#}");
        }
    }
}

impl Drop for Life {
    fn drop(&mut self) {
        *self.job.live.lock() = None;
        self.live.ended.cancel();
    }
}

/// `None` if the server's stop has cut it short, so that it goes on at the next start.
async fn attempt(opened: Result<StudyJob>, closing: CancellationToken) -> Option<Result<()>> {
    let unrecorded = match opened {
        Ok(study) => study.run_to_end(&closing).await,
        Err(cause) => return (!closing.is_cancelled()).then_some(Err(cause)),
    };
    if closing.is_cancelled() && !unrecorded.is_finished() {
        return None;
    }
    Some(blocking(move || unrecorded.record().map(drop)).await)
}

impl Queue {
    /// Those that were running come first, since the others were waiting for them.
    pub(super) fn go_on_with_open_jobs(self: &Arc<Self>) {
        let mut jobs = self.all();
        jobs.retain(|job| !job.record().state.has_ended());
        jobs.sort_by_key(|job| job.record().state != JobState::Running);
        for job in jobs {
            let _in_span = job.span().entered();
            match Life::begin(self, &job, &job.inputs()) {
                Ok((life, start)) => {
                    let work = async move {
                        let opened = life.open(start).await;
                        life.run(opened).await;
                    };
                    self.tasks.spawn(work.in_current_span());
                }
                Err(cause) => self.record_end(&job, Err(cause), None),
            }
        }
    }

    /// Fails once the job's owner or its signer has been revoked or barred, or may no longer run its workflow.
    pub(super) fn check_may_run(&self, job: &StoredJob, live: &Live) -> Result<(), String> {
        self.server.admission.check(&live.signer)?;
        if live.has_workflow {
            self.check_may_run_workflow(&live.signer)?;
        }
        self.server.admission.check_name(&job.record().owner)
    }

    /// The server's own operator needs no leave, since she has its key anyway.
    pub(super) fn check_may_run_workflow(&self, signer: &Certificate) -> Result<(), String> {
        if Fingerprint::of(signer) == Fingerprint::of(self.server.submitter.certificate()) {
            return Ok(());
        }
        self.server.admission.check_may_run_workflow(&signer.name)
    }

    /// It blocks.
    fn record_end(&self, job: &StoredJob, outcome: Result<()>, live: Option<&Live>) {
        let rounds_done = job.rounds_in_output();
        let (state, error) = match outcome {
            Ok(()) => (JobState::Finished, None),
            Err(_) if job.record().state == JobState::Stopped => (JobState::Stopped, None),
            Err(cause) => (JobState::Failed, Some(stored_cause(&cause))),
        };
        match &error {
            Some(cause) => tracing::info!("the job {} has failed: {}", job.id, first_line(cause)),
            None => tracing::info!("the job {} is {state}", job.id),
        }
        let mut ending = live.and_then(|live| live.inbox.last_snapshot());
        let written = [
            ending.as_mut().map_or(Ok(()), |snapshot| {
                snapshot.rounds_done = rounds_done;
                job.save_ending(snapshot)
            }),
            self.audit.record(&Event::End {
                job: &job.id,
                state,
            }),
            job.update(|record| {
                record.state = state;
                record.rounds_done = rounds_done;
                record.error = error;
            }),
        ];
        for error in written.into_iter().filter_map(Result::err) {
            tracing::error!("{error:#}");
        }
        job.measure();
    }

    /// Returns once the job's sites have been told.
    pub(super) async fn stop(
        self: &Arc<Self>,
        job: &Arc<StoredJob>,
        person: &Person,
    ) -> Result<()> {
        let _changing = job.changing.lock().await;
        let Some(live) = job.live() else {
            return Ok(());
        };
        let (queue, stopped, by) = (self.clone(), job.clone(), person.clone());
        let saved = blocking(move || {
            queue.audit.note(&Event::Stop(Act::new(&by, &stopped.id)));
            stopped.update(|record| {
                if !record.state.has_ended() {
                    record.state = JobState::Stopped;
                }
            })
        });
        let saved = saved.await;
        live.inbox
            .stop_on_request(format!("{} has stopped the job", person.name));
        live.ended.cancelled().await;
        saved.context("the job is stopped, but may go on when the server is restarted")
    }

    pub(super) async fn remove(
        self: &Arc<Self>,
        job: &Arc<StoredJob>,
        person: &Person,
    ) -> Result<()> {
        let _changing = job.changing.lock().await;
        job.check_has_ended("stop it before you remove it").await?;
        let (queue, job, by) = (self.clone(), job.clone(), person.clone());
        blocking(move || {
            queue.delete(&job)?;
            queue.audit.note(&Event::Remove(Act::new(&by, &job.id)));
            Ok(())
        })
        .await
    }

    /// It blocks.
    pub(super) fn delete(&self, job: &StoredJob) -> Result<()> {
        // A rename needs no room on the disk, and leaves no half job after a crash.
        let draft = self.drafts().join(uuid::Uuid::new_v4().to_string());
        std::fs::rename(&job.folder, &draft)
            .with_context(|| format!("cannot remove the job {}", job.id))?;
        self.jobs.lock().remove(&job.id);
        files::sync_folder(&self.folder)?;
        files::discard_folder(&draft);
        self.blobs.remove_unused();
        Ok(())
    }
}
