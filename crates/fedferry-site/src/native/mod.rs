//! A native job: the site fetches each task, hands it to the trainer, and sends the result back.

mod analysis;
mod charges;
mod config;
mod job_cell;
mod metrics;
mod pipe;
mod script;
mod task_loop;
mod trainer;
mod upstream;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_admin::Start;
use fedferry_job::app::{CUSTOM, Native, Variables};
use fedferry_job::datasets::Datasets;
use fedferry_job::proto::admin::{JobDetails, JobMeta};
use fedferry_job::proto::job::Hello;
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::software::Versions;
use fedferry_job::support::{files, names};
use fedferry_launch::{Mark, Program, gpus_as_in_nvflare, job_path};
use fedferry_resource::GPU;
use tempfile::TempDir;
use tokio::time::timeout;

use crate::egress::{Egress, TaskFailure};
use crate::jobs::{RunningJob, Stage, Started};
use crate::site::{Site, Software};
use crate::store::studies::{Studies, StudyFiles};
use crate::store::trainer_state::TrainerState;
use config::TrainerConfig;
use job_cell::JobCell;
use metrics::MetricsQueue;
use task_loop::TaskLoop;
use trainer::{Setup, Trainer};
use upstream::{Fedferry, Nvflare, Upstream};

/// In the job's folder: what its processes printed.
const LOG: &str = "log.txt";
/// How long a job's last metrics may take to reach the server.
const LAST_METRICS: Duration = Duration::from_secs(10);

pub(crate) fn start(
    site: &Arc<Site>,
    job: &Arc<RunningJob>,
    app: &Path,
    native: Native,
    software: Software,
    order: &Start<'_>,
    egress: Egress,
) -> Result<Started> {
    let datasets = Datasets::read_for_command(&site.kit.folder)?;
    if let Some(analysis) = native.analysis {
        let dataset = datasets.get(&analysis.dataset)?.clone();
        return analysis::start(site, job, analysis, dataset, egress);
    }
    let scratch = tempfile::tempdir_in(site.workspace.scratch())
        .context("cannot make the job's scratch folder")?;
    let details = JobDetails::decode(order.job_meta);
    let study = details.study.as_deref().unwrap_or(&job.id);
    let study_files = study_files(site, study, job, &native)?;
    let config = scratch.path().join("config.msgpack");
    let trainer_config = config::write(&config, &details.sealed, &site.kit.folder)?;
    let cell = JobCell::open(site, &job.id)?;
    let api = native.client_api.as_ref();
    let sends_metrics = api.is_none_or(|api| api.sends_metrics);
    let lost = site.counters.metrics_lost.clone();
    let metrics = Arc::new(MetricsQueue::new(egress.clone(), sends_metrics, lost));
    let mut program = program(site, job, app, &native, order, scratch.path(), config)?;
    program.image = software.image;
    give_datasets(&mut program, &native.datasets, &datasets)?;
    if let Some(api) = api {
        script::adapt(&mut program, api, site)?;
    }
    files::create_folder(&program.results())?;
    let setup = Setup {
        launcher: site.launcher.clone(),
        queued: job.queued.clone(),
        silence: pipe::silence_limit(site),
        may_tell_cause: egress.sends_cause(),
        scripts: match &program.own_folder {
            Some(own) => own.clone(),
            None if native.client_api.is_some() => app.into(),
            None => app.join(CUSTOM),
        },
        program,
        client_api: native.client_api.clone(),
        metrics: metrics.clone(),
        privacy: egress.privacy().clone(),
    };
    let trainer = Trainer::spawn(Arc::new(setup), 0)?;
    let processes = Some(trainer.processes());
    let run = NativeJob {
        job: job.clone(),
        native,
        cell,
        scratch,
        study: study.into(),
        study_files,
        config: trainer_config,
        versions: software.versions,
        metrics,
        site: site.clone(),
        egress,
    };
    Ok(Started {
        processes,
        work: Box::pin(run.run(trainer)),
        log_to_send: None,
    })
}

fn give_datasets(program: &mut Program, listed: &[String], of_site: &Datasets) -> Result<()> {
    let mut lines = String::new();
    for name in listed {
        lines += &format!("{name}={}\n", of_site.get(name)?.path.display());
    }
    program.datasets = of_site.paths_for(listed)?;
    program.set_variable(fedferry_pipe::Trainer::DATASETS_VARIABLE, lines);
    Ok(())
}

fn study_files(site: &Site, study: &str, job: &RunningJob, native: &Native) -> Result<StudyFiles> {
    names::check_segment("a study's id", study)?;
    let output = site.options.run_output.as_deref();
    let files = Studies::of_kit(&site.kit.folder).files(study, &job.name, &site.kit.name, output);
    let may_keep = native.secure_aggregation.is_some() || !native.transfer.is_exact();
    if may_keep || native.tensors.has_local() {
        files.note_name()?;
    }
    Ok(files)
}

fn program(
    site: &Site,
    job: &RunningJob,
    app: &Path,
    native: &Native,
    order: &Start<'_>,
    scratch: &Path,
    config: PathBuf,
) -> Result<Program> {
    use fedferry_pipe::Trainer as Names;
    let job_folder = site.workspace.job(&job.id);
    let launcher = &site.local.first_policy.launcher;
    let silence = pipe::silence_limit(site).as_secs().to_string();
    let environment = [
        (Names::CONFIG_VARIABLE, config.into()),
        (Names::SITE_VARIABLE, site.kit.name.clone().into()),
        (Names::JOB_VARIABLE, job.id.clone().into()),
        (Names::FORMAT_VARIABLE, native.format.name().into()),
        (Names::SILENCE_VARIABLE, silence.into()),
        ("PYTHONUNBUFFERED", "1".into()), // or its log would lag, and lose its end in a crash
    ];
    let shares = order.allocation.shares().iter();
    let gpus = shares.filter(|share| share.kind == GPU);
    let trainer_log = site.options.trainer_log.clone();
    let mut program = Program {
        command: native.command.clone(),
        folder: app.join(CUSTOM),
        app: app.into(),
        scratch: scratch.into(),
        datasets: Default::default(),
        log: trainer_log.unwrap_or(job_folder.join(LOG)),
        log_limit: site.options.limits.log,
        own_folder: site.options.own_app.clone(),
        console: site.options.console.clone(),
        job_folder,
        path: Some(job_path(&site.options.python)?),
        modules: None,
        image: None,
        environment: environment.map(|(name, value)| (name.into(), value)).into(),
        resources: order.environment.clone(),
        gpus: gpus.map(|share| share.unit.clone()).collect(),
        mark: Mark::of(order.allocation.token()),
    };
    if native.client_api.is_some() && launcher.is_plain() {
        program.resources = gpus_as_in_nvflare(job, &site.kit.name, site.has_gpus, order);
    } else if site.has_gpus && program.gpus.is_empty() {
        tracing::warn!("{job} asks for no GPUs, so its trainer sees none of this site's");
    }
    if native.client_api.is_some() {
        return Ok(program);
    }

    // A folder with a colon in its name cannot be on PYTHONPATH, and most of these trainers do without the hook.
    match script::hooked_modules(scratch, None) {
        Ok(modules) => program.modules = Some(modules),
        Err(error) => {
            tracing::warn!("the trainer of {job} cannot import nvflare.client: {error:#}")
        }
    }
    // The command of a job file is run as it is written.
    if JobMeta::decode(order.job_meta).is_from_nvflare() {
        let variables = Variables {
            site: &site.kit.name,
            job: &job.id,
            kit: Some(&site.kit.folder),
            app,
            environment: &|name| launcher.variable(name),
        };
        program.command = native
            .command
            .iter()
            .map(|word| variables.fill(word))
            .collect::<Result<_>>()?;
    }
    Ok(program)
}

struct NativeJob {
    job: Arc<RunningJob>,
    native: Native,
    cell: JobCell,
    /// Holds its models and results, and goes with the job.
    scratch: TempDir,
    /// The id that all its attempts share.
    study: String,
    study_files: StudyFiles,
    config: TrainerConfig,
    versions: Versions,
    metrics: Arc<MetricsQueue>,
    site: Arc<Site>,
    egress: Egress,
}

impl NativeJob {
    /// Learns which kind of server the job has, and runs it with the upstream for that kind.
    async fn run(self, mut trainer: Trainer) -> ExitReport {
        self.site.workspace.remove_abandoned_partials();
        self.job.note_wait("the server's side of the job to start");
        let greeting = tokio::select! {
            biased;
            ending = self.job.aborted() => Err(ending),
            ending = self.cell.lost() => Err(ending),
            greeting = self.greet(&mut trainer) => greeting,
        };
        let folder = self.scratch.path();
        let ending = match greeting {
            Ok(hello) if hello.is_fedferry => {
                let upstream =
                    Fedferry::new(&self.cell, &self.job, &self.study, folder, &self.site);
                self.run_with(upstream, trainer).await
            }
            Ok(_) => {
                let upstream = Nvflare::new(&self.cell, &self.job, folder, &self.native);
                self.run_with(upstream, trainer).await
            }
            Err(ending) => {
                trainer.stop(&ending).await;
                ending
            }
        };
        if ending.is_done() {
            self.egress.packing().finish(&self.study_files.tasks);
        }
        self.cell.close().await;
        ending
    }

    /// Waits for the server's side of the job, unless the job ends first. What follows a failure depends on the server.
    async fn greet(&self, trainer: &mut Trainer) -> Result<Hello, ExitReport> {
        tokio::select! {
            hello = self.cell.greet() => return match self.native.needs_coordinator() {
                Some(setting) if !hello.is_fedferry => Err(ExitReport::failed(code::EXCEPTION, format!("{setting} needs fedferry's coordinator"))),
                _ => Ok(hello),
            },
            () = self.cell.ended.cancelled() => {}
        }
        Err(trainer.finish().await)
    }

    async fn run_with<U: Upstream>(&self, upstream: U, mut trainer: Trainer) -> ExitReport {
        self.job.reach(Stage::Started);
        let stored_in = U::IS_COORDINATOR.then(|| self.study_files.clone());
        let state = TrainerState::new(self.scratch.path().into(), trainer.results(), stored_in);
        let tasks = TaskLoop {
            state: Arc::new(state),
            job: &self.job,
            native: &self.native,
            folder: self.scratch.path(),
            results: trainer.results(),
            study_files: &self.study_files,
            config: &self.config,
            versions: &self.versions,
            cell: &self.cell,
            upstream: &upstream,
            egress: &self.egress,
            metrics: &self.metrics,
            reported: Default::default(),
        };
        let ending = tokio::select! {
            biased;
            ending = self.job.aborted() => ending,
            ending = tasks.run(&mut trainer) => ending,
            ending = upstream.lost() => ending,
            never = self.metrics.keep_sending(&self.cell, &upstream) => match never {},
            never = self.cell.send_heartbeats(&self.job.queued) => match never {},
        };
        let is_declining = U::AWAITS_ANSWERS && ending.code == code::EXCEPTION;
        if !is_declining {
            upstream.close(ending.is_done()).await;
        }
        trainer.stop(&ending).await;
        let last_metrics = async {
            if let Err(error) = tasks.report_privacy().await {
                tracing::warn!("cannot report the privacy spent: {error:#}");
            }
            self.metrics.flush(&self.cell, &upstream).await;
        };
        if !self.job.is_aborted() && timeout(LAST_METRICS, last_metrics).await.is_err() {
            tracing::warn!(
                "job {}: its last metrics did not reach the server",
                self.job.id
            );
        }
        if is_declining {
            let ending = self
                .decline_tasks(&tasks, ending, trainer.has_raised().await)
                .await;
            upstream.close(false).await;
            return ending;
        }
        ending
    }

    /// Answers each task with the failure until the job is over, and leaves the job's fate to the server.
    async fn decline_tasks(
        &self,
        tasks: &TaskLoop<'_, impl Upstream>,
        failure: ExitReport,
        has_raised: bool,
    ) -> ExitReport {
        let cause = failure.reason.as_deref().unwrap_or_default();
        tracing::warn!(
            "job {} cannot go on here, and its tasks are answered with that: {cause}",
            self.job.id
        );
        let told = TaskFailure {
            cause: cause.into(),
            has_raised,
        };
        let code = tokio::select! {
            abort = self.job.aborted() => abort.code,
            () = self.cell.ended.cancelled() => code::LATE_FAILURE,
            declined = tasks.decline_all(told) => match declined {
                Ok(()) => code::LATE_FAILURE,
                Err(error) => { tracing::warn!("cannot answer the server: {error:#}"); failure.code }
            },
            never = self.cell.send_heartbeats(&self.job.queued) => match never {},
        };
        ExitReport { code, ..failure }
    }
}
