//! A standing server: it stays up, takes jobs from researchers, and keeps each in a folder of its own.
//!
//! Every job that has not ended runs as a task here. One that is queued waits in the server's line for resources.

mod accept;
mod audit;
mod blobs;
mod check;
mod disk;
mod handler;
mod job_log;
mod life;
mod monitor;
mod person;
mod queue;
mod results;
mod stored_job;
mod upkeep;
mod uploads;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use fedferry_job::kit::Kit;
use fedferry_job::kit::state_folder;
use fedferry_job::support::blocking;
use fedferry_job::support::http::Monitor;
use fedferry_net::Url;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::report::StatusSocket;
use crate::server::{Server, ServerOptions};
use crate::wire::Overview;
use audit::Event;
use handler::Handler;
use person::Person;
use queue::Queue;

pub use audit::describe_server_audit;
pub use job_log::JobLogs;

pub struct StandingServer {
    queue: Arc<Queue>,
    monitor: Option<Monitor>,
}

impl StandingServer {
    /// Reads the jobs that are in `folder`, or else in the kit. None goes on yet.
    pub async fn open(
        kit: Kit,
        folder: Option<PathBuf>,
        monitor: Option<SocketAddr>,
        options: ServerOptions,
    ) -> Result<Self> {
        let mut monitor = Monitor::listen(monitor, "/metrics and /health").await?;
        if let Some(monitor) = &mut monitor {
            monitor.keep_token_in(&state_folder(&kit.folder), "/metrics")?;
        }
        let folder = std::path::absolute(folder.unwrap_or(kit.folder.join("jobs")))?;
        let server = Server::for_all(kit, options)?;
        let queue = Arc::new(blocking(move || Queue::open(server, folder)).await?);
        Ok(Self { queue, monitor })
    }

    pub fn folder(&self) -> &Path {
        &self.queue.folder
    }

    /// Where the process's log is to copy each line about a job.
    pub fn job_logs(&self) -> JobLogs {
        JobLogs::new(self.folder(), self.queue.limits().log)
    }

    /// Serves until `stop`. The jobs that are open then go on at its next start.
    pub async fn run(self, listen: &Url, stop: &CancellationToken) -> Result<()> {
        let Self { queue, monitor } = self;
        let server = &queue.server;
        Handler::serve(&queue);
        queue.audit.record(&Event::ServerStart {
            version: env!("CARGO_PKG_VERSION"),
        })?;
        // First, so that no request finds an open job that is not live, and no new job gets ahead of those.
        queue.go_on_with_open_jobs();
        let url = match server.listen(listen).await {
            Ok(url) => url,
            Err(error) => {
                queue.close().await;
                return Err(error);
            }
        };
        let status = StatusSocket::bind(&server.kit.folder, url.port);
        let overview = || async {
            json!(Overview {
                jobs: queue.rows(&Person::operator()).await,
                sites: queue.sites().await,
            })
        };
        tracing::info!(
            "listening on {url}, with the jobs in {}",
            queue.folder.display()
        );
        tokio::select! {
            () = stop.cancelled() => {}
            never = upkeep::keep_up(&queue) => match never {},
            never = monitor::serve(monitor, &queue) => match never {},
            never = StatusSocket::serve(status, overview) => match never {},
        }
        queue.close().await;
        server.shut_down().await;
        Ok(())
    }
}
