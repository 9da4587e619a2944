//! The built-in study as a job on a server: from its job file to its output folder and its report.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_core::Map;
use fedferry_job::app::Omitted;
use fedferry_job::proto::admin::JobCommands;
use fedferry_job::proto::seal::{Sealed, hash_of_app};
use fedferry_job::spec::{JobSpec, SecureAggregation};
use fedferry_job::support::{Meters, blocking, job_span};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span};

use crate::app::{self, JobApp};
use crate::job::inbox::Inbox;
use crate::job::machine::SiteEvent;
use crate::job::metrics::MetricsLog;
use crate::job::{Job, Storage};
use crate::report::{self, Finished, Viewers};
use crate::server::Server;
use crate::workflow::study::StudyWorkflow;
use crate::workflow::study::checkpoint::{Checkpoint, OutputFolder, RunOutcome};
use crate::workflow::study::recorder::Recorder;
use crate::workflow::study::setup::Study;

/// A study of which all has been checked that can be without touching its output folder.
pub struct PreparedStudy {
    study: Arc<Study>,
    app: JobApp,
    out: PathBuf,
}

impl PreparedStudy {
    pub async fn new(spec: JobSpec, out: &Path) -> Result<Self> {
        let out = out.to_owned();
        blocking(move || {
            let study = Arc::new(Study::open(spec)?);
            let app = JobApp::pack(&study.job, &out)?;
            Ok(Self { study, app, out })
        })
        .await
    }

    /// Begins a new attempt in its output folder, as a job of `server`.
    pub async fn open(self, server: &Server) -> Result<StudyJob> {
        let Self { study, app, out } = self;
        let JobApp {
            zip,
            files,
            left_out,
        } = app;
        let (output, start) = {
            let (study, left_out, kit) =
                (study.clone(), left_out.clone(), server.kit.folder.clone());
            blocking(move || OutputFolder::open(&out, study, files, &left_out, &kit)).await?
        };
        let spec = &study.job;
        let commands = JobCommands {
            id: output.run_id(),
            study: output.study_id(),
            resources: spec
                .resources
                .iter()
                .map(|(key, amount)| (key, *amount))
                .collect(),
            sealed: Sealed {
                app: hash_of_app(&zip),
                name: spec.name.clone(),
                config: Map::new(),
                site_keys: Vec::new(),
                is_range_unset: spec
                    .secure_aggregation
                    .is_some_and(SecureAggregation::is_range_unset),
                metric: study.metric().map(String::from),
            },
            signer: server.submitter.clone(),
            app: zip,
            has_lost_files: output.has_app_lost_files(),
        };
        Ok(StudyJob {
            span: job_span(&commands.id, &spec.name),
            job: server.add_job(spec.clone(), commands),
            meters: server.options.work_meters.clone(),
            output: Arc::new(output),
            study,
            start,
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
        SiteSupervisor(self.job.inbox.clone())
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
    pub async fn run(mut self, viewers: Viewers, stop: &CancellationToken) -> Result<Finished> {
        let span = self.span.clone();
        let (study, output) = (self.study.clone(), self.output.clone());
        let left_out = std::mem::take(&mut self.left_out);
        let watching = viewers.show(&self.job.inbox, output.files().folder());
        let work = async move {
            let outcome = tokio::select! {
                biased;
                outcome = self.run_steps(stop) => outcome,
                never = watching => match never {},
            };
            blocking(move || match outcome {
                Ok(()) => finish(&study, &output),
                Err(error) => Err(fail(&output, app::with_hint(error, &study.job, &left_out))),
            })
            .await
        };
        work.instrument(span).await
    }

    async fn run_steps(self, stop: &CancellationToken) -> Result<()> {
        let Self {
            job,
            study,
            output,
            start,
            meters,
            ..
        } = self;
        let folder = output.files().folder();
        let progress = output.progress();
        let first_step = study.plan().next_step(progress);
        match first_step {
            Some(_) => report::withdraw(output.files()),
            None => tracing::info!(
                "{} holds all the rounds already; to start afresh, use another --out",
                folder.display()
            ),
        }
        let limits = job.host.limits;
        let first_round = first_step.map_or(progress.rounds_done, |step| step.round);
        let metrics = Arc::new(MetricsLog::open(
            folder,
            output.kept_metrics(),
            first_round,
            limits,
        )?);
        let recorder = Arc::new(Recorder::open(study, output.clone(), metrics.clone())?);
        let storage = Storage {
            metrics: metrics.clone(),
            results: output.result_files().folder().into(),
            may_have_leftovers: !output.was_closed(),
        };
        let workflow = StudyWorkflow::new(recorder.clone(), start, limits, meters);
        job.run(workflow, storage, stop).await?;
        recorder.warn_of_left_out();
        // What trainers log after their last task belongs to the finished job.
        output
            .close(metrics.sync()?)
            .context("cannot record the last metrics")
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
    Finished::of(study, output, report::leave(output.files()))
}

/// Returns `cause`, with how to go on.
fn fail(output: &OutputFolder, cause: anyhow::Error) -> anyhow::Error {
    output.leave_unfinished();
    match output.record_outcome(RunOutcome::Failed(format!("{cause:#}"))) {
        Ok(()) => {
            if let Some(report) = report::leave(output.files()) {
                tracing::info!("the report of the job so far is {}", report.display());
            }
        }
        Err(error) => tracing::warn!("there is no report: {error:#}"),
    }
    output.with_advice(cause)
}
