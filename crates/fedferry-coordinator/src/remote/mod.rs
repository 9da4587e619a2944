//! A standing server, as a researcher's commands speak to it.

mod fetch;
mod fetched;
mod inputs;
mod link;
mod submit;
mod watch;

use anyhow::{Result, ensure};
use fedferry_job::kit::Kit;
use fedferry_job::support::{Limits, Meters, Summary};

use crate::wire::{Ask, AskOfJob, JobId, JobRow, News, SiteDatasets, SiteRow};
use link::Link;

pub use fetched::check_can_fetch_into;
pub use watch::Ended;

pub struct Remote {
    link: Link,
    limits: Limits,
    meters: Meters,
}

impl Remote {
    /// Dials the server of a researcher's kit, or of the server's own.
    pub async fn connect(kit: Kit, limits: Limits, meters: Meters) -> Result<Self> {
        Ok(Self {
            link: Link::dial(kit, limits).await?,
            limits,
            meters,
        })
    }

    pub async fn hang_up(&self) {
        self.link.hang_up().await;
    }

    pub async fn jobs(&self) -> Result<Summary> {
        let jobs: Vec<_> = self.link.ask(&Ask::Jobs).await?;
        Ok(JobRow::summary_of(&jobs))
    }

    pub async fn sites(&self) -> Result<Summary> {
        let sites: Vec<_> = self.link.ask(&Ask::Sites).await?;
        Ok(SiteRow::summary_of(&sites))
    }

    pub async fn datasets(&self) -> Result<Summary> {
        let sites: Vec<_> = self.link.ask(&Ask::Datasets).await?;
        Ok(SiteDatasets::summary_of(&sites))
    }

    pub async fn job(&self, id: &JobId) -> Result<JobRow> {
        Ok(self.news(id, None).await?.job)
    }

    pub async fn stop(&self, id: &JobId) -> Result<JobRow> {
        self.link.ask(&Ask::About(id.clone(), AskOfJob::Stop)).await
    }

    pub async fn remove(&self, id: &JobId) -> Result<()> {
        self.job(id).await?;
        let ask = Ask::About(id.clone(), AskOfJob::Remove);
        let Err(error) = self.link.ask::<()>(&ask).await else {
            return Ok(());
        };
        // The answer may have been lost, and then the repeat has found no job.
        let jobs: Vec<JobRow> = self.link.ask(&Ask::Jobs).await?;
        ensure!(jobs.iter().all(|job| job.id != *id), error);
        Ok(())
    }

    async fn news(&self, id: &JobId, log_from: Option<u64>) -> Result<News> {
        let ask = Ask::About(id.clone(), AskOfJob::Watch { log_from });
        self.link.ask(&ask).await
    }
}
