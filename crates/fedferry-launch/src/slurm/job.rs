//! One Slurm job, from its submission until it has left the queue.

use std::convert::Infallible;
use std::future::pending;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::kit::SlurmSettings;
use fedferry_job::support::{blocking, files};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::commands::{self, Listed, SLURM_LOG};
use super::folder::LaunchFolder;
use super::queue::{Claim, Queue};
use super::relay::TRAINER_FAILED;
use crate::launcher::Queued;
use crate::printed::Printed;
use crate::processes::Exit;
use crate::program::Program;

/// A refusal cannot be told from an outage that has just ended, so each is tried again.
const SUBMISSIONS: u32 = 3;
/// After this the queue's watch goes on cancelling. It is longer than Slurm's usual wait between SIGTERM and SIGKILL.
const CANCEL_WITHIN: Duration = Duration::from_secs(90);
const LOOK_EVERY: Duration = Duration::from_secs(1);
const SLURM_LOG_LINES: usize = 15;

pub(super) struct SlurmJob {
    pub(super) settings: SlurmSettings,
    pub(super) program: Program,
    pub(super) queue: Arc<Queue>,
    pub(super) folder: LaunchFolder,
    pub(super) queued: Queued,
    pub(super) printed: Printed,
}

impl SlurmJob {
    pub(super) async fn run(self, terminating: CancellationToken) -> Exit {
        let claim = self.queue.claim();
        let seen_through = async {
            tokio::select! {
                exit = self.see_through(&claim) => exit,
                never = self.hurry_at_news() => match never {},
            }
        };
        let exit = match terminating.run_until_cancelled(seen_through).await {
            Some(Ok(exit)) => exit,
            Some(Err(error)) => Exit::Told(format!("could not be submitted to Slurm ({error:#})")),
            None => {
                if timeout(CANCEL_WITHIN, self.cancel(&claim)).await.is_err() {
                    tracing::warn!(
                        "Slurm has yet to end the job {}, and will be asked again",
                        claim.name
                    );
                }
                Exit::Told("was cancelled".into())
            }
        };
        let printed = match self.folder.report() {
            Some(report) => report.printed,
            None => files::tail(&self.program.job_folder.join(SLURM_LOG), SLURM_LOG_LINES),
        };
        self.printed.remember(printed.as_bytes());
        self.queued.send_replace(None);
        // This closes the pipe, which a failed node cannot do.
        files::discard_folder(self.folder.path());
        exit
    }

    async fn see_through(&self, claim: &Claim) -> Result<Exit> {
        let folder = self.folder.clone();
        blocking(move || folder.copy_relay_program()).await?;
        let id = self.submit(claim).await?;
        tracing::info!("the trainer is the Slurm job {id}");
        loop {
            let Some(jobs) = self.queue.next_look(claim).await else {
                // A trainer that has ended by itself need not wait for Slurm to come back.
                match self.folder.report() {
                    Some(report) if !report.was_stopped => return Ok(report.exit),
                    _ => continue,
                }
            };
            // If Slurm has taken it twice, either may be the one that runs the trainer.
            if let Some(job) = jobs.iter().find(|job| !job.has_ended()) {
                self.note(job);
                continue;
            }
            let forgotten =
                Exit::Told(format!("has ended, and Slurm no longer knows its job {id}"));
            let ran = jobs
                .iter()
                .max_by_key(|job| (has_reported(job), job.id == id));
            return Ok(match ran {
                Some(job) => self.exit_of(job).await,
                None => self.folder.report().map_or(forgotten, |report| report.exit),
            });
        }
    }

    /// The folder shows the trainer's start and end with no question to Slurm.
    async fn hurry_at_news(&self) -> Infallible {
        while !self.folder.has_started() {
            sleep(LOOK_EVERY).await;
        }
        self.queue.hurry();
        while self.folder.report().is_none() {
            sleep(LOOK_EVERY).await;
        }
        self.queue.hurry();
        pending().await
    }

    /// `sbatch` can fail after Slurm has taken the job, so the queue is looked at before it is tried again.
    async fn submit(&self, claim: &Claim) -> Result<String> {
        let mut attempt = 1;
        loop {
            let submitted =
                commands::submit(&self.settings, &claim.name, &self.program, &self.folder).await;
            let Err(error) = submitted else {
                return submitted;
            };
            let jobs = loop {
                if let Some(jobs) = self.queue.next_look(claim).await {
                    break jobs;
                }
                self.queued
                    .send_replace(Some("Slurm does not answer".into()));
            };
            // Slurm lists some of the jobs that it has refused as failed.
            if let Some(job) = jobs.into_iter().find(|job| job.state != "FAILED") {
                return Ok(job.id);
            }
            if attempt == SUBMISSIONS {
                return Err(error);
            }
            attempt += 1;
        }
    }

    fn note(&self, job: &Listed) {
        let reason = match job.state.as_str() {
            "PENDING" if !self.folder.has_started() => Some(job.reason.as_str()),
            "CONFIGURING" if !self.folder.has_started() => Some("its node is starting"),
            "SUSPENDED" => Some("it is suspended"),
            _ => None,
        };
        let before = self.queued.send_replace(reason.map(String::from));
        if let Some(reason) = reason.filter(|reason| before.as_deref() != Some(reason)) {
            tracing::info!("the Slurm job {} waits in the queue: {reason}", job.id);
        }
    }

    async fn exit_of(&self, job: &Listed) -> Exit {
        if let Some(exit) = ended_by_slurm(job) {
            return exit;
        }
        let report = if has_reported(job) {
            self.folder.await_report().await
        } else {
            self.folder.report()
        };
        if let Some(report) = report {
            return report.exit;
        }
        let (id, reason) = (&job.id, &job.reason);
        let exit = Exit::from(ExitStatus::from_raw(job.wait_status));
        Exit::Told(format!(
            "did not run to its end in the Slurm job {id}, whose script {exit} (Slurm's reason is {reason}; see {SLURM_LOG} in the job's folder)"
        ))
    }

    async fn cancel(&self, claim: &Claim) {
        self.queue.hurry();
        loop {
            if let Err(error) = commands::cancel(&claim.name).await {
                tracing::warn!(
                    "{error:#}; if the site stops first, run `scancel --name={}`",
                    claim.name
                );
            }
            let jobs = self.queue.next_look(claim).await;
            if jobs.is_some_and(|jobs| jobs.iter().all(Listed::has_ended)) {
                return;
            }
        }
    }
}

/// Whether its relay has written a report, which may have yet to show up.
fn has_reported(job: &Listed) -> bool {
    job.state == "COMPLETED" || job.wait_status == TRAINER_FAILED << 8
}

/// The cause of an end that was Slurm's doing, however the trainer took it.
fn ended_by_slurm(job: &Listed) -> Option<Exit> {
    let what = match job.state.as_str() {
        "TIMEOUT" => "reached its time limit",
        "PREEMPTED" => "was pre-empted",
        "OUT_OF_MEMORY" => "ran out of memory",
        "NODE_FAIL" | "BOOT_FAIL" => "was lost to a node failure",
        "REVOKED" => "was revoked, as when another cluster has taken its job",
        "DEADLINE" => "missed its deadline",
        "CANCELLED" => "was cancelled from outside the site",
        _ => return None,
    };
    Some(Exit::Told(format!(
        "{what} (Slurm job {}: {})",
        job.id, job.state
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relay_s_report_is_awaited_under_old_and_new_slurm() {
        for (exit_code, is_awaited) in [
            ("28416", true),
            ("111:0", true),
            ("1:0", false),
            ("0:9", false),
        ] {
            let job = Listed::parse(&format!("17|FAILED|{exit_code}|name|None")).unwrap();
            assert_eq!(has_reported(&job), is_awaited, "{exit_code}");
        }
    }

    /// Only a federation of clusters says this one.
    #[test]
    fn a_revoked_job_has_ended() {
        let job = Listed::parse("17|REVOKED|0|fedferry-1-2|None").unwrap();
        assert!(job.has_ended() && ended_by_slurm(&job).is_some());
    }

    /// A cluster without control groups never says this one.
    #[test]
    fn out_of_memory_is_a_cause_of_its_own() {
        let job = Listed::parse("17|OUT_OF_MEMORY|253|fedferry-1-2|OutOfMemory").unwrap();
        assert!(job.has_ended());
        assert_eq!(
            ended_by_slurm(&job).unwrap().to_string(),
            "ran out of memory (Slurm job 17: OUT_OF_MEMORY)"
        );
    }
}
