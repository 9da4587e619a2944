//! The coordinator: one job, for fedferry sites. This file wires its parts together, and `machine` has its rules.

mod activity;
mod aggregation;
mod checkpoint;
mod commander;
mod driver;
mod handlers;
mod inbox;
mod job_app;
mod machine;
mod members;
mod metrics;
mod plan;
mod recorder;
mod rehearsal;
mod remarks;
mod report;
mod revocation;
mod scored_study;
mod scores;
mod senders;
mod snapshot;
mod step_data;
mod study;
mod tally;

use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fedferry_core::Map;
use fedferry_net::{Cell, Certificate, Url};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

pub(crate) use job_app::contents_of;
pub(crate) use report::{Finished, Viewers, ask_status, write_reports};
pub(crate) use scored_study::evaluating;

use crate::app::Omitted;
use crate::job::{Job, SecureAggregation};
use crate::kit::{Kit, expiry};
use crate::proto::admin::JobCommands;
use crate::proto::seal::{Sealed, hash_of_app};
use crate::support::names::SERVER;
use crate::support::{blocking, limits};
use activity::Activity;
use checkpoint::{Checkpoint, Outcome, OutputFolder};
use commander::Commander;
use driver::{Driver, Parts};
use handlers::{MembershipHandler, TaskHandler};
use inbox::{Inbox, Input};
use job_app::JobApp;
use machine::{Machine, Settings, SiteEvent};
use members::Members;
use metrics::MetricsLog;
use recorder::Recorder;
use rehearsal::Rehearsal;
use revocation::Revoker;
use senders::Senders;
use study::Study;

const SHUTDOWN_WITHIN: Duration = Duration::from_secs(2);

pub(crate) struct Coordinator {
    study: Arc<Study>,
    url: Url,
    cell: Cell,
    revoker: Arc<Revoker>,
    /// The server's and the submitter's.
    certificates: [Certificate; 2],
    commands: JobCommands,
    left_out: Vec<Omitted>,
    /// Only under `run`.
    rehearsal: Option<Arc<Rehearsal>>,
    start: Checkpoint,
    output: Arc<OutputFolder>,
    inbox: Inbox,
    inputs: mpsc::UnboundedReceiver<Input>,
}

/// For whoever has started the sites' processes, and so knows what the coordinator cannot see.
#[derive(Clone)]
pub(crate) struct SiteSupervisor(Inbox);

impl SiteSupervisor {
    /// Says that a site will not come back, so that it is not waited for.
    pub(crate) fn report_gone(&self, site: &str, cause: String) {
        self.0.tell_of(site, SiteEvent::Gone { cause });
    }
}

impl Coordinator {
    /// Checks everything that can be checked alone, and only then touches `out`.
    pub(crate) async fn open(kit: Kit, job: Job, out: &Path, listen: &Url) -> Result<Self> {
        let signer = kit.submitter()?;
        let certificates = [&kit.identity, &signer].map(|it| it.certificate().clone());
        let revoker = Revoker::open(&kit, &job.sites)?;
        let study = Arc::new(blocking(move || Study::open(job)).await?);
        let job = &study.job;
        let JobApp {
            zip,
            files,
            left_out,
        } = {
            let study = study.clone();
            let out = out.to_owned();
            blocking(move || JobApp::pack(&study.job, &out)).await?
        };

        let members = Arc::new(Members::new(&kit, &job.sites));
        let builder = Cell::builder(SERVER)
            .settings(limits::of_cell())
            .secure_messages(kit.trust.clone());
        let cell = revoker.protect(members.protect(builder)).build()?;
        let url = cell.listen(listen, &kit.security).await?;
        let (output, start, left_out) = {
            let study = study.clone();
            let out = out.to_owned();
            let kit = kit.folder.clone();
            blocking(move || {
                let (output, start) = OutputFolder::open(&out, study, files, &left_out, &kit)?;
                Ok((output, start, left_out))
            })
            .await?
        };

        let (inbox, inputs) = inbox::channel();
        MembershipHandler {
            run_id: output.run_id(),
            members,
            inbox: inbox.clone(),
        }
        .serve(&cell);
        let commands = JobCommands {
            id: output.run_id(),
            study: output.study_id(),
            resources: job
                .resources
                .iter()
                .map(|(key, amount)| (key, *amount))
                .collect(),
            sealed: Sealed {
                app: hash_of_app(&zip),
                name: job.name.clone(),
                config: Map::new(),
                site_keys: Vec::new(),
                is_range_unset: job
                    .secure_aggregation
                    .is_some_and(SecureAggregation::is_range_unset),
                metric: study.metric().map(String::from),
            },
            signer,
            app: zip,
            has_lost_files: output.has_app_lost_files(),
        };
        Ok(Self {
            study,
            url,
            cell,
            revoker,
            certificates,
            commands,
            left_out,
            rehearsal: kit.is_throwaway.then(Arc::default),
            start,
            output: Arc::new(output),
            inbox,
            inputs,
        })
    }

    /// Where it listens.
    pub(crate) fn url(&self) -> &Url {
        &self.url
    }

    pub(crate) fn supervisor(&self) -> SiteSupervisor {
        SiteSupervisor(self.inbox.clone())
    }

    /// Whether an earlier run in the same folder did all that there is to do.
    pub(crate) fn is_finished(&self) -> bool {
        self.output.is_finished()
    }

    /// Runs the rounds that are left. However that ends, the sites are told and their leases given up.
    pub(crate) async fn run(
        mut self,
        viewers: Viewers,
        stop: &CancellationToken,
    ) -> Result<Finished> {
        let cell = self.cell.clone();
        let output = self.output.clone();
        let study = self.study.clone();
        if self.is_finished() {
            tracing::info!(
                "{} holds all the rounds already; to start afresh, use another --out",
                output.files().folder().display()
            );
        }
        if !self.is_finished() {
            report::withdraw(output.files());
        }
        let watching = viewers.show(&self.inbox, output.files().folder());
        let inbox = self.inbox.clone();
        let revoker = self.revoker.clone();
        let certificates = self.certificates.clone();
        let left_out = std::mem::take(&mut self.left_out);
        let rehearsal = self.rehearsal.clone();
        let outcome = tokio::select! {
            biased;
            never = expiry::keep_warning(&certificates) => match never {},
            never = revoker.keep_watching(&cell, &inbox) => match never {},
            outcome = self.drive(stop) => outcome,
            never = watching => match never {},
        };
        cell.shutdown(SHUTDOWN_WITHIN).await;
        if let Some(rehearsal) = rehearsal {
            rehearsal.tell();
        }
        blocking(move || {
            if let Err(error) = revoker.save_renewals() {
                tracing::error!("{error:#}");
            }
            match outcome {
                Ok(()) => finish(&study, &output),
                Err(error) => Err(fail(
                    &output,
                    job_app::with_hint(error, &study.job, &left_out),
                )),
            }
        })
        .await
    }

    /// The folder of the output that only fedferry writes in.
    pub(crate) fn own_folder(&self) -> PathBuf {
        self.output.files().own_folder()
    }

    /// In place of [`run`](Self::run), for a cause that has shown since it was opened.
    pub(crate) fn give_up(self, cause: anyhow::Error) -> anyhow::Error {
        fail(&self.output, cause)
    }

    async fn drive(self, stop: &CancellationToken) -> Result<()> {
        let Self {
            study,
            cell,
            revoker,
            commands,
            rehearsal,
            start,
            output,
            inbox,
            inputs,
            ..
        } = self;
        let job = &study.job;
        let run_id = output.run_id();
        let progress = output.progress();
        let first_step = study.plan().next_step(progress);
        let metrics = Arc::new(MetricsLog::open(
            output.files().folder(),
            output.kept_metrics(),
            first_step.map_or(progress.rounds_done, |step| step.round),
        )?);
        let recorder = Arc::new(Recorder::open(
            study.clone(),
            output.clone(),
            metrics.clone(),
        )?);
        let activity = Activity::default();
        let job_cell = cell.child(&run_id)?;
        let results = handlers::receive_results(
            &job_cell,
            &run_id,
            output.result_files(),
            inbox.clone(),
            activity.clone(),
        );
        TaskHandler {
            inbox: inbox.clone(),
            metrics: metrics.clone(),
            study: study.clone(),
            activity: activity.clone(),
            revoker: revoker.clone(),
            rehearsal,
            cell: job_cell.clone(),
            results: results.clone(),
            needless_training: Once::new(),
            unkept_local: Once::new(),
        }
        .serve();

        let settings = Settings {
            sites: job.sites.clone(),
            min_sites: job.min_sites(),
            min_of_all_sites: job.min_sites.unwrap_or(job.sites.len()),
            sampling: study.sampling(),
            plan: study.plan(),
            progress,
            grace: study.grace(),
            deadline: study.deadline(),
            restarts: job.restarts,
            is_secure: job.secure_aggregation.is_some(),
            absence: limits::absence(),
            may_have_leftovers: !output.was_closed(),
        };
        let parts = Parts {
            study: study.clone(),
            recorder: recorder.clone(),
            senders: Senders::new(
                &job_cell,
                &run_id,
                &job.sites,
                inbox.clone(),
                activity.clone(),
            ),
            activity,
            inbox,
            commander: Arc::new(Commander::new(cell, commands, study.clone(), revoker)),
            results: results.clone(),
            output: output.clone(),
            metrics: metrics.clone(),
        };
        let machine = Machine::new(Instant::now(), settings);
        let outcome = Driver::new(machine, start, parts).run(inputs, stop).await;
        job_cell.shutdown(Duration::ZERO).await;
        results.clear().await;
        outcome?;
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
        Outcome::StoppedEarly
    } else {
        Outcome::Finished
    })?;
    Finished::of(study, output, report::leave(output.files()))
}

/// Returns `cause`, with how to go on.
fn fail(output: &OutputFolder, cause: anyhow::Error) -> anyhow::Error {
    output.leave_unfinished();
    match output.record_outcome(Outcome::Failed(format!("{cause:#}"))) {
        Ok(()) => {
            if let Some(report) = report::leave(output.files()) {
                tracing::info!("the report of the job so far is {}", report.display());
            }
        }
        Err(error) => tracing::warn!("there is no report: {error:#}"),
    }
    output.with_advice(cause)
}
