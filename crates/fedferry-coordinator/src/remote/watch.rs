//! `watch`: a job's log and its snapshot, shown as if it ran on this machine.

use std::path::Path;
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
    /// The latest that has arrived, in HTML.
    history: Mutex<String>,
}

impl Shown for RemoteJob<'_> {
    async fn snapshot(&self) -> Option<Snapshot> {
        self.latest.lock().clone()
    }

    async fn history(&self) -> Markup {
        let ask = Ask::About(self.id.clone(), AskOfJob::History);
        // If this fails, the page asks again in a second.
        if let Ok((html, _)) = self.remote.link.exchange(&ask, Bytes::new()).await {
            *self.history.lock() = html;
        }
        PreEscaped(self.history.lock().clone())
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
                    snapshot: ending(&news.job, news.snapshot),
                    job: news.job,
                    fetched: None,
                });
            }
            if news.snapshot.is_some() {
                *self.latest.lock() = news.snapshot;
            }
            sleep(ASK_EVERY).await;
        }
    }
}

/// A job that has ended before it ran has no `last` snapshot.
fn ending(job: &JobRow, last: Option<Snapshot>) -> Snapshot {
    let mut snapshot = Snapshot {
        job: job.name.clone(),
        rounds: job.rounds,
        rounds_done: job.rounds_done,
        ..last.unwrap_or_default()
    };
    match job.state {
        JobState::Finished => snapshot.end(Phase::Finished, None),
        JobState::Stopped => snapshot.end(Phase::Stopped, snapshot.error.clone().as_deref()),
        _ => snapshot.end(Phase::Failed, job.error.as_deref()),
    }
    snapshot
}

impl Remote {
    /// Shows a job until it has ended, however long the server is away meanwhile. Then it fetches it into `out`.
    pub async fn watch(&self, id: &JobId, viewers: Viewers, out: Option<&Path>) -> Result<Ended> {
        let job = RemoteJob {
            remote: self,
            id,
            latest: Mutex::default(),
            history: Mutex::default(),
        };
        let work = async {
            let mut ended = job.follow().await?;
            *job.latest.lock() = Some(ended.snapshot.clone());
            if let Some(out) = out {
                let fetched = self.fetch(id, out, false).await;
                let report = fetched
                    .as_ref()
                    .ok()
                    .and_then(|it| it.json["report"].as_str());
                ended.snapshot.report = report.map(String::from);
                ended.fetched = Some(fetched);
                *job.latest.lock() = Some(ended.snapshot.clone());
            }
            Ok(ended)
        };
        viewers.show_during(&job, Box::pin(work)).await
    }
}

pub struct Ended {
    job: JobRow,
    snapshot: Snapshot,
    pub fetched: Option<Result<Summary>>,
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
        let mut json = self.snapshot.to_json();
        json["id"] = json!(job.id);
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
