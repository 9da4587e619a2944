//! A study as a job on a server: from its job file to its output folder and its report.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_job::app::Omitted;
use fedferry_job::proto::admin::JobCommands;
use fedferry_job::proto::seal::{Seals, hash_of_app};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Meters, a_few, blocking, job_span};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::app::{self, AppListing};
use crate::job::inbox::Inbox;
use crate::job::machine::SiteEvent;
use crate::job::metrics::MetricsLog;
use crate::job::{AppZip, Job, Storage, Ticket};
use crate::report::{self, Finished, LocalJob, Viewers};
use crate::server::Server;
use crate::wire::Submission;
use crate::workflow::analysis::AnalysisWorkflow;
use crate::workflow::script::{ScriptFile, ScriptSource, ScriptWorkflow, SubmittedScript};
use crate::workflow::study::StudyWorkflow;
use crate::workflow::study::checkpoint::{AFRESH, Checkpoint, OutputFolder, RunOutcome};
use crate::workflow::study::recorder::Recorder;
use crate::workflow::study::setup::Study;

/// A study of which all has been checked that can be without touching its output folder.
pub struct PreparedStudy {
    study: Arc<Study>,
    zip: AppZip,
    listing: AppListing,
    seals: Seals,
    out: PathBuf,
    /// If it was submitted: its workflow's script, and the file of its app.
    submitted: Option<(Option<ScriptFile>, PathBuf)>,
}

impl PreparedStudy {
    /// For a job of this machine, which the `server` signs itself.
    pub async fn new(spec: JobSpec, out: &Path, server: &Server) -> Result<Self> {
        let (out, signer) = (out.to_owned(), server.submitter.clone());
        blocking(move || {
            let study = Arc::new(Study::open(spec)?);
            let (zip, listing) = app::pack(&study.job, Some(&out))?;
            Ok(Self {
                seals: Seals::new(&study.job, hash_of_app(&zip), &signer)?,
                zip: AppZip::Packed(zip),
                study,
                listing,
                out,
                submitted: None,
            })
        })
        .await
    }

    /// For a job that was packed and signed elsewhere, and whose app is in the file `zip`. It blocks.
    pub(crate) fn submitted(
        spec: JobSpec,
        submission: Submission,
        zip: PathBuf,
        out: PathBuf,
    ) -> Result<Self> {
        let study = Arc::new(Study::open(spec)?);
        ensure!(
            study.initial.fingerprint()? == submission.model.fingerprint,
            "the server's copy of the starting model is not the one that was submitted"
        );
        Ok(Self {
            study,
            zip: AppZip::stored(zip.clone()),
            submitted: Some((submission.script, zip)),
            listing: submission.app,
            seals: submission.seals,
            out,
        })
    }

    /// Begins a new attempt in its output folder, as a job of `server`.
    pub async fn open(self, server: &Server) -> Result<StudyJob> {
        let ticket = server.take_on(&self.study.job.name, &self.study.job);
        self.open_with(ticket, server).await
    }

    pub(crate) async fn open_with(self, ticket: Ticket, server: &Server) -> Result<StudyJob> {
        let Self {
            study,
            zip,
            listing,
            seals,
            out,
            submitted,
        } = self;
        let script = match submitted {
            None => ScriptSource::Own { is_debugged: false },
            Some((file, zip)) => ScriptSource::Submitted(SubmittedScript {
                file,
                zip,
                kit: server.kit.folder.clone(),
                turn: ticket.place.script_turn(),
            }),
        };
        let signer = seals.signer(&server.kit.roots)?;
        let left_out = listing.left_out.clone();
        let (output, start) = {
            let (study, kit) = (study.clone(), server.kit.folder.clone());
            blocking(move || {
                OutputFolder::open(&out, study, listing.files, &listing.left_out, &kit)
            })
            .await?
        };
        let commands = JobCommands {
            id: output.run_id(),
            study: output.study_id(),
            job: study.job.clone(),
            seals,
            signer,
            has_lost_files: output.has_app_lost_files(),
        };
        Ok(StudyJob {
            span: job_span(&commands.id, &study.job.name),
            job: server.add_job(ticket, commands, zip),
            meters: server.options.work_meters.clone(),
            output: Arc::new(output),
            study,
            start,
            script,
            left_out,
        })
    }
}

pub struct StudyJob {
    job: Job,
    span: Span,
    study: Arc<Study>,
    output: Arc<OutputFolder>,
    start: Checkpoint,
    /// Where its workflow is, if it has one.
    script: ScriptSource,
    /// What its app does not carry.
    left_out: Vec<Omitted>,
    meters: Meters,
}

/// For whoever has started the sites' processes, and so knows what the coordinator cannot see.
#[derive(Clone)]
pub struct SiteSupervisor(Inbox);

impl SiteSupervisor {
    /// Says that a site will not come back, so that it is not waited for.
    pub fn report_gone(&self, site: &str, cause: String) {
        self.0.tell_of(site, SiteEvent::Gone { cause });
    }
}

impl StudyJob {
    pub fn supervisor(&self) -> SiteSupervisor {
        SiteSupervisor(self.job.ticket.inbox.clone())
    }

    /// Gives the terminal to the workflow of a job of this machine.
    pub fn debug_workflow(&mut self) {
        if let ScriptSource::Own { is_debugged } = &mut self.script {
            *is_debugged = true;
        }
    }

    /// Whether an earlier run in the same folder did all that there is to do.
    pub fn is_finished(&self) -> bool {
        self.output.is_finished()
    }

    /// The folder of the output that only fedferry writes in.
    pub fn own_folder(&self) -> PathBuf {
        self.output.files().own_folder()
    }

    /// In place of [`run`](Self::run), for a cause that has shown since it was opened.
    pub fn give_up(self, cause: anyhow::Error) -> anyhow::Error {
        self.span.in_scope(|| fail(&self.output, cause))
    }

    /// Runs the rounds that are left, and writes the report.
    pub async fn run(self, viewers: Viewers, stop: &CancellationToken) -> Result<Finished> {
        let span = self.span.clone();
        let shown = LocalJob::new(self.job.ticket.inbox.clone(), self.output.files().folder());
        let work = async {
            let name = self.study.job.name.clone();
            let unrecorded = self.run_to_end(stop).await;
            let outcome = blocking(move || unrecorded.record()).await;
            shown.end(&name, &outcome);
            outcome
        };
        viewers.show_during(&shown, work).instrument(span).await
    }

    pub(crate) async fn run_to_end(mut self, stop: &CancellationToken) -> Unrecorded {
        Unrecorded {
            study: self.study.clone(),
            output: self.output.clone(),
            left_out: std::mem::take(&mut self.left_out),
            // On the heap, since each caller's frame would otherwise have room for a copy.
            outcome: Box::pin(self.run_steps(stop)).await,
        }
    }

    async fn run_steps(self, stop: &CancellationToken) -> Result<()> {
        let Self {
            job,
            study,
            output,
            start,
            script,
            meters,
            ..
        } = self;
        let folder = output.files().folder();
        let progress = output.progress();
        let first_step = study.plan().next_step(progress);
        let runs_workflow = study.job.runs_workflow();
        if output.is_finished() {
            let folder = folder.display();
            tracing::info!("{folder} holds all the rounds already; {AFRESH}");
        } else {
            report::remove_outdated(output.files());
        }
        let limits = job.host.limits;
        let first_round = match first_step {
            _ if runs_workflow => u64::MAX, // its script will tell
            Some(step) => step.round,
            None => progress.rounds_done,
        };
        let metrics = Arc::new(MetricsLog::open(
            folder,
            output.kept_metrics(),
            first_round,
            limits,
        )?);
        let recorder = Arc::new(Recorder::open(
            study.clone(),
            output.clone(),
            metrics.clone(),
        )?);
        let storage = Storage {
            metrics: metrics.clone(),
            results: output.result_files().folder().into(),
            may_have_leftovers: !output.was_closed(),
        };
        if let Some(analysis) = study.job.analysis.clone() {
            let files = output.files().clone();
            let workflow = AnalysisWorkflow {
                publish: move |outcome: &_| report::publish(outcome, &files),
                analysis,
                study,
            };
            job.run(workflow, storage, stop).await?;
        } else if runs_workflow {
            let workflow = ScriptWorkflow {
                source: script,
                recorder: recorder.clone(),
                limits,
                meters,
            };
            job.run(workflow, storage, stop).await?;
        } else {
            let workflow = StudyWorkflow::new(recorder.clone(), start, limits, meters);
            job.run(workflow, storage, stop).await?;
        }
        recorder.warn_of_left_out();
        // What trainers log after their last task belongs to the finished job.
        output
            .close(metrics.sync()?)
            .context("cannot record the last metrics")
    }
}

/// An attempt that has ended. Until that is recorded, its output folder is like that of a killed one.
pub(crate) struct Unrecorded {
    study: Arc<Study>,
    output: Arc<OutputFolder>,
    left_out: Vec<Omitted>,
    outcome: Result<()>,
}

impl Unrecorded {
    pub(crate) fn is_finished(&self) -> bool {
        self.outcome.is_ok()
    }

    /// Also writes the report. It blocks.
    pub(crate) fn record(self) -> Result<Finished> {
        let (study, output) = (&self.study, &self.output);
        match self.outcome {
            Ok(()) => finish(study, output),
            Err(error) => Err(fail(
                output,
                app::with_hint(error, &study.job, &self.left_out),
            )),
        }
    }
}

fn finish(study: &Study, output: &OutputFolder) -> Result<Finished> {
    output.clean_up_finished();
    let is_early = study.plan().stops_early(output.progress());
    output.record_outcome(if is_early {
        RunOutcome::StoppedEarly
    } else {
        RunOutcome::Finished
    })?;
    warn_of_best(study, output);
    let scored = study.job.only_evaluates().then_some(&study.job.model);
    let scored = scored.map(std::path::absolute).transpose()?;
    Finished::read(
        output.files().folder(),
        scored,
        report::write_final(output.files()),
    )
}

fn warn_of_best(study: &Study, output: &OutputFolder) {
    let sites = &study.job.sites;
    match output.best() {
        None if study.selects_best() && study.job.runs_workflow() => tracing::warn!(
            "there is no best model, since no job.evaluate of the workflow has given the metric as a finite number"
        ),
        None if study.selects_best() => {
            tracing::warn!("there is no best model, since the metric was never a finite number");
        }
        Some(best) if (1..sites.len()).contains(&best.by_site.len()) => {
            let without = sites.iter().filter(|it| !best.by_site.contains_key(*it));
            tracing::warn!(
                "the best round's score is the mean of only {} of the {} sites, without {}",
                best.by_site.len(),
                sites.len(),
                a_few(without)
            );
        }
        _ => {}
    }
}

/// With the causes of thousands of sites, it could outgrow the file that records it.
pub(crate) fn stored_cause(cause: &anyhow::Error) -> String {
    const MAX_CHARS: usize = 100_000;
    format!("{cause:#}").chars().take(MAX_CHARS).collect()
}

/// Returns `cause`, with how to go on.
fn fail(output: &OutputFolder, cause: anyhow::Error) -> anyhow::Error {
    output.leave_unfinished();
    match output.record_outcome(RunOutcome::Failed(stored_cause(&cause))) {
        Ok(()) => {
            let report = report::write_final(output.files());
            // The owner of a submitted job gets one of her own from `fetch`.
            if let Some(report) = report.filter(|_| !output.is_submitted()) {
                tracing::info!("the report of the job so far is {}", report.display());
            }
        }
        Err(error) => tracing::warn!("there is no report: {error:#}"),
    }
    output.with_advice(cause)
}
