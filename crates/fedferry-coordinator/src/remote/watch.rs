//! `watch`: a job's log and its snapshot, shown as if it ran on this machine.

use std::time::Duration;

use anyhow::{Result, bail};
use bytes::Bytes;
use fedferry_job::support::{Summary, counted};
use maud::{Markup, PreEscaped};
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::sleep;

use super::Remote;
use crate::job::snapshot::{Phase, Snapshot};
use crate::report::{Shown, Viewers};
use crate::wire::{self, Ask, AskOfJob, JobId, JobRow, JobState, News};

const ASK_EVERY: Duration = Duration::from_millis(250);

struct RemoteJob<'a> {
    remote: &'a Remote,
    id: &'a JobId,
    /// `None` while the server does not answer.
    latest: Mutex<Option<Snapshot>>,
}

impl Shown for RemoteJob<'_> {
    async fn snapshot(&self) -> Option<Snapshot> {
        self.latest.lock().clone()
    }

    async fn history(&self) -> Markup {
        let ask = Ask::About(self.id.clone(), AskOfJob::History);
        let answer = self.remote.link.exchange(&ask, Bytes::new()).await;
        // The page asks again each second.
        PreEscaped(answer.map(|(html, _)| html).unwrap_or_default())
    }
}

impl RemoteJob<'_> {
    async fn follow(&self) -> Result<Ended> {
        let link = &self.remote.link;
        let mut log_from = None;
        loop {
            let ask = Ask::About(self.id.clone(), AskOfJob::Watch { log_from });
            let news: News = match link.exchange(&ask, Bytes::new()).await {
                Ok((news, _)) => news,
                Err(error) if wire::is_transient(&error) => {
                    if self.latest.lock().take().is_some() {
                        tracing::warn!(
                            "{error:#}; the job does not need this link, and is shown again once it is back"
                        );
                    }
                    link.restore().await?;
                    continue;
                }
                Err(error) => return Err(error),
            };
            for line in &news.lines {
                if line.is_warning {
                    tracing::warn!(logged_at = line.time, "{}", line.message);
                } else {
                    tracing::info!(logged_at = line.time, "{}", line.message);
                }
            }
            log_from = Some(news.log_end);
            if news.has_more_lines {
                continue;
            }
            if news.is_over {
                return Ok(Ended {
                    job: news.job,
                    snapshot: news.snapshot,
                });
            }
            if news.snapshot.is_some() {
                *self.latest.lock() = news.snapshot;
            }
            sleep(ASK_EVERY).await;
        }
    }
}

impl Remote {
    /// Shows a job until it has ended, however long the server is away meanwhile.
    pub async fn watch(&self, id: &JobId, viewers: Viewers) -> Result<Ended> {
        let job = RemoteJob {
            remote: self,
            id,
            latest: Mutex::default(),
        };
        tokio::select! {
            ended = job.follow() => ended,
            never = viewers.show(&job) => match never {},
        }
    }
}

pub struct Ended {
    job: JobRow,
    snapshot: Option<Snapshot>,
}

impl Ended {
    /// Fails as the job has.
    pub fn check(&self) -> Result<()> {
        let JobRow { id, error, .. } = &self.job;
        match (self.job.state, error) {
            (JobState::Finished, _) => Ok(()),
            (_, Some(cause)) => bail!("{cause}"),
            (_, None) => bail!(
                "the job {id} was stopped after {}; `fedferry resume KIT {id}` goes on",
                counted(self.job.rounds_done, "round")
            ),
        }
    }

    pub fn summary(self) -> Result<Summary> {
        self.check()?;
        let job = self.job;
        let snapshot = self.snapshot.unwrap_or(Snapshot {
            job: job.name,
            phase: Phase::Finishing,
            rounds: job.rounds,
            rounds_done: job.rounds_done,
            ..Snapshot::default()
        });
        let mut json = json!(snapshot);
        json["id"] = json!(job.id);
        json["state"] = json!(job.state);
        let work = match job.rounds_done {
            0 => String::new(),
            rounds => format!(", after {}", counted(rounds, "round")),
        };
        let text = format!(
            "The job has finished{work}. `fedferry fetch KIT {} --out DIR` brings its results.",
            job.id
        );
        Ok(Summary::ok(text, json))
    }
}
