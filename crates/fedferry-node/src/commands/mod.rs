//! One function for each command.

mod approval;
mod audit;
mod datasets;
mod demo;
mod experiment;
mod inspect;
mod kept;
mod kit;
mod local_sites;
mod models;
mod new;
mod other_sum;
mod privacy;
mod remote;
mod run;
mod serve;
mod status;
mod transfer;

use std::fs::File;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use clap::CommandFactory;
use fedferry_coordinator::{Reports, write_reports};
use fedferry_job::datasets::DATASETS;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Limits, Summary, blocking, unless_stopped};
use fedferry_launch::Console;
use serde_json::json;
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use crate::cli::{Cli, Command, JobArguments, KitCommand, SiteArguments};
use crate::ui;
use crate::ui::logs::Log;

/// What the flags of every command have set.
#[derive(Clone)]
pub(crate) struct GlobalOptions {
    pub(crate) limits: Limits,
    pub(crate) log: Log,
}

pub(crate) async fn run(
    command: Command,
    options: GlobalOptions,
    stop: CancellationToken,
) -> Result<Summary> {
    let limits = options.limits;
    match command {
        Command::Demo { rounds, out } => demo::run(rounds, out, &options, &stop).await,
        Command::New { dir, from } => new::write(&dir, from),
        Command::Run {
            job,
            experiment,
            out,
            monitor,
            debug,
        } => {
            let watching = run::Watching { monitor, debug };
            if experiment.is_one_job() {
                return run::run(read_job(job)?, out, watching, &options, &stop)
                    .await?
                    .summary();
            }
            let here = run::Here {
                watching,
                options: &options,
                stop: &stop,
            };
            experiment::run(&here, job, experiment, out, &stop).await
        }
        Command::Report {
            folders,
            out,
            csv,
            figures,
        } => {
            let wanted = Reports {
                page: out,
                csv,
                figures,
                summary: None,
            };
            unless_stopped(&stop, blocking(move || write_reports(&folders, wanted))).await
        }
        Command::Provision(arguments) => blocking(move || kit::write(arguments, &stop)).await,
        // It may wait for an answer at the terminal.
        Command::Kit(command @ KitCommand::Accept { .. }) => {
            unless_stopped(&stop, blocking(move || kit::run(command))).await
        }
        Command::Kit(command) => blocking(move || kit::run(command)).await,
        Command::Review { kit } => blocking(move || approval::review(&kit)).await,
        Command::Approve { kit, hash } => {
            blocking(move || approval::approve(&kit, &hash, limits)).await
        }
        Command::Reject { kit, hash, reason } => {
            blocking(move || approval::reject(&kit, &hash, reason, limits)).await
        }
        Command::Discard { kit, study } => {
            blocking(move || kept::discard(&kit, study.as_deref())).await
        }
        Command::Forget { kit, id } => {
            blocking(move || kept::forget(&kit, id.as_deref(), limits)).await
        }
        Command::Privacy { kit } => blocking(move || privacy::show(&kit)).await,
        Command::Audit { kit, job } => {
            unless_stopped(&stop, blocking(move || audit::run(&kit, job.as_deref()))).await
        }
        Command::Serve(arguments) => serve::run(arguments, &options, &stop).await,
        Command::Remote(command) => Box::pin(remote::run(command, limits, &stop)).await,
        Command::Site(arguments) => run_site(arguments, options, stop).await,
        Command::Doctor { kit, python } => {
            let python = python.map(program).transpose()?;
            unless_stopped(&stop, async {
                Ok(fedferry_site::examine(&kit, python.as_deref(), limits).await)
            })
            .await
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "fedferry", &mut script);
            let text = String::from_utf8(script)?;
            let json = json!({"script": text});
            Ok(Summary::ok(text, json))
        }
        Command::Status { kit } => blocking(move || status::ask(&kit)).await,
        Command::Receive { url, out, kit } => {
            transfer::receive(&url, out, kit.as_deref(), limits, &stop).await
        }
        Command::Send { model, url, kit } => {
            transfer::send(&model, &url, kit.as_deref(), limits, &stop).await
        }
        Command::Inspect { model } if inspect::is_job_file(&model) => {
            unless_stopped(&stop, blocking(move || inspect::describe_app(&model))).await
        }
        Command::Inspect { model } => {
            blocking(move || match &inspect::apps_in(&model)[..] {
                [] => models::inspect(&model, &stop),
                apps => Ok(inspect::describe(apps)),
            })
            .await
        }
        Command::Average(arguments) => blocking(move || models::average(arguments, &stop)).await,
        Command::SlurmRelay { folder } => {
            std::process::exit(fedferry_launch::relay(&folder, &stop).await?)
        }
        Command::DemoTrainer => {
            unless_stopped(&stop, blocking(crate::demo::train)).await?;
            Ok(Summary::done())
        }
    }
}

async fn run_site(
    arguments: SiteArguments,
    options: GlobalOptions,
    stop: CancellationToken,
) -> Result<Summary> {
    if arguments.under_run.is_some() {
        tokio::spawn(stop_when_stdin_closes(stop.clone()));
    }
    let options = fedferry_site::Options {
        python: program(arguments.python)?,
        prefers_native: arguments.prefer_native,
        start_within: Duration::from_secs(arguments.start_within.into()),
        monitor: arguments.monitor,
        prune_after: arguments.prune_after,
        use_proxy: arguments.under_run.is_none(),
        trainer_log: arguments.under_run,
        run_output: arguments.run_output,
        own_app: arguments.own_app,
        console: match arguments.debug_input {
            Some(input) => {
                let output = std::io::stdout().as_fd().try_clone_to_owned()?;
                Console::terminal(File::open(input)?.into(), output)
            }
            None => Console::None,
        },
        limits: options.limits,
        meters: ui::meters(),
        set_log_level: Arc::new(move |level| options.log.set_level(level)),
    };
    fedferry_site::run(&arguments.kit, options, stop).await?;
    Ok(Summary::done())
}

fn read_job(arguments: JobArguments) -> Result<JobSpec> {
    let job = JobSpec::read(&arguments.job, &arguments.set)?;
    Ok(match arguments.evaluate {
        Some(model) => fedferry_coordinator::evaluating(job, model)?,
        None => job,
    })
}

fn read_job_for_real_sites(arguments: JobArguments) -> Result<JobSpec> {
    let job = read_job(arguments)?;
    if !job.site_datasets.is_empty() {
        tracing::info!(
            "[site_datasets] is only for `run`, and is not sent; each site reads what its own {DATASETS} names"
        );
    }
    Ok(job)
}

/// `folder`, or else the first of `folder-2`, `folder-3` and so on that does not exist.
fn unused(folder: &Path) -> PathBuf {
    let numbered = (2..u32::MAX).map(|number| format!("{}-{number}", folder.display()).into());
    [folder.to_owned()]
        .into_iter()
        .chain(numbered)
        .find(|folder| !folder.exists())
        .unwrap_or_else(|| folder.into())
}

async fn stop_when_stdin_closes(stop: CancellationToken) {
    _ = tokio::io::stdin().read_u8().await; // nothing is ever written, so any answer is the end
    stop.cancel();
}

/// Workers start in another folder. Links are not followed, or a virtual environment would be left.
fn program(name: PathBuf) -> Result<PathBuf> {
    Ok(if name.components().count() > 1 {
        std::path::absolute(name)?
    } else {
        name
    })
}
