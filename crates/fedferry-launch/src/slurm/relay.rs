//! What a Slurm job runs on its compute node: it starts the trainer there, and carries its pipe to the site.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_job::support::{blocking, linux};
use fedferry_pipe::{Pipe, Trainer};
use futures_util::StreamExt;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::LATEST;
use super::folder::{LaunchFolder, Order, Report};
use super::shared_pipe::SharedPipe;
use crate::apptainer::Container;
use crate::confinement::gpus::Devices;
use crate::launcher::listen;
use crate::plain;
use crate::processes::Exit;
use crate::program::Program;

/// The relay's exit status once it has reported a failure. Any other means that there may be no report to wait for.
pub(super) const TRAINER_FAILED: i32 = 111;
/// For the site to read the last messages of a job that Slurm is ending.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Returns the status to exit with.
pub async fn relay(folder: &Path, stop: &CancellationToken) -> Result<i32> {
    let folder = LaunchFolder::at(folder);
    let Order {
        program,
        container,
        files,
    } = folder.await_order().await.with_context(|| {
        format!(
            "this node does not see {}; the kit must be on a shared file system",
            folder.path().display()
        )
    })?;
    folder.mark_started().context("cannot take the job")?;
    blocking(move || Ok(files.iter().try_for_each(|file| file.wait(LATEST))?)).await?;
    linux::adopt_orphans();
    let (exit, printed) = match run_trainer(&folder, &program, container, stop).await {
        Ok(ended) => ended,
        Err(error) => {
            let cause = format!("failed on its compute node ({error:#})");
            (Exit::Told(cause), String::new())
        }
    };
    let status = if exit.is_success() { 0 } else { TRAINER_FAILED };
    folder.write_report(&Report {
        exit,
        was_stopped: stop.is_cancelled(),
        printed,
    })?;
    Ok(status)
}

/// Returns how it has ended, and the end of what it has printed.
async fn run_trainer(
    folder: &LaunchFolder,
    program: &Program,
    container: Option<Container>,
    stop: &CancellationToken,
) -> Result<(Exit, String)> {
    let on_this_node = tempfile::tempdir()?;
    let (socket, mut connections) = listen(on_this_node.path(), 0)?;
    let processes = match container {
        Some(container) => {
            let devices = Devices::of_slurm_job(program.gpus.len())?;
            container.spawn(program, &socket, &devices, on_this_node.path())?
        }
        None => plain::spawn(program, &socket)?,
    };
    let site_is_gone = CancellationToken::new();
    let mut bridges = Vec::new();
    // The site ends a trainer whose second process connects, so a third is never needed.
    for number in 0..2 {
        tokio::select! {
            biased;
            Some(trainer) = connections.next() => {
                let site = SharedPipe::create(&folder.pipe(number))?;
                bridges.push(bridge(trainer?, site, silence_limit(program), site_is_gone.clone()));
            }
            _ = processes.gone() => break,
            () = site_is_gone.cancelled() => break,
            () = stop.cancelled() => break,
        }
    }
    stop.run_until_cancelled(site_is_gone.run_until_cancelled(processes.gone()))
        .await;
    let exit = processes.terminate().await;
    for bridge in bridges {
        let patience = if stop.is_cancelled() {
            LAST_WORDS
        } else {
            LATEST
        };
        _ = timeout(patience, bridge).await; // the report says the rest
    }
    Ok((exit, processes.printed_end()))
}

fn silence_limit(program: &Program) -> Duration {
    let variable = program
        .environment
        .iter()
        .find(|(name, _)| name == Trainer::SILENCE_VARIABLE);
    let seconds = variable.and_then(|(_, value)| value.to_str()?.parse().ok());
    seconds.map_or(LATEST, Duration::from_secs)
}

/// Carries messages both ways, until the site has closed its end or fallen silent.
fn bridge(
    trainer: Box<dyn Pipe>,
    site: SharedPipe,
    silence: Duration,
    site_is_gone: CancellationToken,
) -> JoinHandle<()> {
    let ends = Arc::new((trainer, site));
    let trainer_has_left = CancellationToken::new();
    spawn_blocking({
        let ends = ends.clone();
        let trainer_has_left = trainer_has_left.clone();
        move || {
            let (trainer, site) = &*ends;
            while let Ok(message) = trainer.receive(silence) {
                if let Err(error) = site.send(message) {
                    tracing::warn!("{error}");
                    break;
                }
            }
            trainer_has_left.cancel();
            _ = site.send_last(); // a site that is gone needs no word
        }
    });
    spawn_blocking(move || {
        let (trainer, site) = &*ends;
        let error = loop {
            match site.receive(silence) {
                Ok(message) => _ = trainer.send(message), // one that has left is dealt with above
                Err(error) => break error,
            }
        };
        // A trainer that has closed its pipe may still be saving its own state.
        if !trainer_has_left.is_cancelled() {
            tracing::warn!("ending the trainer, which has lost its site: {error}");
            site_is_gone.cancel();
        }
        trainer.close();
        site.close();
    })
}
