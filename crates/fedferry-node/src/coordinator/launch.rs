//! Starting the job at its sites, and ending it there.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use fedferry_admin::{AdminMessage, header, topic};
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::Error::{LinkLost, Unreachable};
use fedferry_net::Message;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Coordinator;
use super::board::Standing;
use super::metrics::MetricsLog;
use crate::limits;
use crate::protocol::ADMIN;
use crate::{lock, unless_stopped};

/// Once `min_sites` have joined, how long the others are waited for.
const LATECOMERS: Duration = Duration::from_secs(15);
const REMIND_EVERY: Duration = Duration::from_secs(15);
const CHECK_AGAIN_AFTER: Duration = Duration::from_secs(1);
const LONGEST_BETWEEN_INVITATIONS: Duration = Duration::from_secs(300);
/// A site gives its trainer a minute after the last task, and then a few seconds to die.
const FINISH_WITHIN: Duration = Duration::from_secs(90);
const ABORT_WITHIN: Duration = Duration::from_secs(15);

pub(super) struct Launcher<'a> {
    coordinator: &'a Coordinator,
    metrics: &'a MetricsLog,
    /// The token of each site that holds resources and has not started.
    holds: Mutex<BTreeMap<String, String>>,
}

/// Why a site holds nothing.
struct Refusal {
    reason: String,
    waiting_may_help: bool,
}

impl<'a> Launcher<'a> {
    pub(super) fn new(coordinator: &'a Coordinator, metrics: &'a MetricsLog) -> Self {
        Self { coordinator, metrics, holds: Mutex::default() }
    }

    /// Returns once enough sites run the job.
    pub(super) async fn launch(&self, stop: &CancellationToken) -> Result<()> {
        let mut told = String::new();
        while let Some(obstacle) = self.reserve(&unless_stopped(stop, self.gather()).await?).await? {
            if obstacle != told {
                tracing::info!("waiting for resources: {obstacle}");
            }
            told = obstacle;
            self.cancel_holds().await; // so that other jobs can use them meanwhile
            stop.run_until_cancelled(sleep(CHECK_AGAIN_AFTER)).await;
        }
        let holds = lock(&self.holds).clone();
        let starts = holds
            .keys()
            .map(|site| async move { self.start(site).await.err().map(|error| format!("{site}: {error:#}")) });
        let failures: Vec<_> =
            unless_stopped(stop, async { Ok(join_all(starts).await) }).await?.into_iter().flatten().collect();
        self.cancel_holds().await;
        if holds.len() - failures.len() < self.coordinator.job.min_sites() {
            bail!("the job could not start at {}", failures.join("\nand at "));
        }
        failures.iter().for_each(|failure| tracing::warn!("going on without {failure}"));
        Ok(())
    }

    /// Starts the job at each site that is there and was not before, for as long as it is polled. A site whose trainer
    /// has failed stays out.
    pub(super) async fn readmit(&self) -> Infallible {
        let Coordinator { job, members, cell, board, .. } = self.coordinator;
        let invite = |site: &'a String| async move {
            let mut pause = CHECK_AGAIN_AFTER;
            loop {
                sleep(pause).await;
                let is_away = board.read(|state| matches!(state.sites.get(site), None | Some(Standing::Away(_))));
                if !(is_away && cell.is_connected(site) && members.ready.borrow().contains(site)) {
                    pause = CHECK_AGAIN_AFTER;
                    continue;
                }
                let started = match self.check(site).await {
                    Ok(_) => self.start(site).await,
                    Err(refusal) => Err(anyhow!(refusal.reason)),
                };
                if let Err(error) = started {
                    pause = (2 * pause).min(LONGEST_BETWEEN_INVITATIONS);
                    tracing::warn!("{site} cannot join yet: {error:#}; next attempt in {pause:?}");
                    self.cancel_hold(site).await;
                }
            }
        };
        join_all(job.sites.iter().map(invite)).await;
        std::future::pending().await
    }

    /// Waits for the sites to join, and returns those that have.
    async fn gather(&self) -> Result<Vec<String>> {
        let Coordinator { job, members, cell, .. } = self.coordinator;
        let (mut changes, mut enough_since, mut reminded) = (members.ready.subscribe(), None, Instant::now());
        loop {
            let ready = changes.borrow_and_update().clone();
            let (here, missing): (Vec<_>, Vec<_>) =
                job.sites.iter().cloned().partition(|site| ready.contains(site) && cell.is_connected(site));
            enough_since = enough_since.or(Some(Instant::now())).filter(|_| here.len() >= job.min_sites());
            if missing.is_empty() {
                return Ok(here);
            }
            if enough_since.is_some_and(|since| since.elapsed() >= LATECOMERS) {
                tracing::warn!("going on without {}, which did not join", missing.join(", "));
                return Ok(here);
            }
            if reminded.elapsed() >= REMIND_EVERY {
                tracing::info!("waiting for {} to join", missing.join(", "));
                reminded = Instant::now();
            }
            _ = timeout(Duration::from_secs(1), changes.changed()).await;
        }
    }

    /// Asks each site for a hold. Returns what to wait for if too few gave one.
    async fn reserve(&self, sites: &[String]) -> Result<Option<String>> {
        let job = &self.coordinator.job;
        let answers = join_all(sites.iter().map(|site| self.check(site))).await;
        let refused: Vec<_> =
            sites.iter().zip(answers).filter_map(|(site, answer)| Some((site, answer.err()?))).collect();
        let reasons =
            refused.iter().map(|(site, refusal)| format!("{site}: {}", refusal.reason)).collect::<Vec<_>>().join("\n");
        let hopeless = refused.iter().filter(|(_, refusal)| !refusal.waiting_may_help).count();
        if job.sites.len() - hopeless < job.min_sites() {
            bail!(
                "too few sites have what [resources] asks for; ask for less, or add to the sites' local/resources.json\n{reasons}"
            );
        }
        if sites.len() - refused.len() < job.min_sites() {
            return Ok(Some(reasons));
        }
        reasons.lines().for_each(|reason| tracing::warn!("going on without {reason}"));
        Ok(None)
    }

    async fn check(&self, site: &str) -> Result<String, Refusal> {
        let reply = self.command(site, self.about_resources(topic::CHECK_RESOURCE)).await;
        let reply = reply.map_err(|error| Refusal {
            reason: format!("{error:#}"),
            waiting_may_help: error.is::<fedferry_net::Error>(),
        })?;
        let headers = Shareable::try_from(reply.body).unwrap_or_default().headers;
        let token = headers.str(header::TOKEN).unwrap_or_default().to_owned();
        if !headers.is_set(header::ENOUGH) {
            return Err(Refusal { reason: token, waiting_may_help: headers.is_set(header::BUSY) });
        }
        lock(&self.holds).insert(site.into(), token.clone());
        Ok(token)
    }

    async fn start(&self, site: &str) -> Result<()> {
        let Coordinator { job, app, submitter, board, .. } = self.coordinator;
        let deploy = AdminMessage::new(topic::DEPLOY, app.clone()).with_header("app_name", &job.name);
        self.command(site, deploy.authorized_as("submit_job", submitter)).await?;
        // A slow deploy may outlast the hold. While that lives, asking again gives the same token.
        let token = self.check(site).await.map_err(|refusal| anyhow!(refusal.reason))?;
        // Beforehand, since a trainer may fail sooner than the reply arrives.
        self.metrics.restart(site);
        board.change(|state| {
            let earlier = state.sites.insert(site.into(), Standing::Running);
            state
                .joining
                .insert(site.into(), earlier.as_ref().and_then(Standing::cause).unwrap_or("it came late").into());
        });
        let started =
            self.command(site, self.about_resources(topic::START_JOB).with_header(header::TOKEN, token)).await;
        if let Err(error) = started {
            let is_lost = error.is::<fedferry_net::Error>();
            board.end(site, if is_lost { Standing::Away(format!("{error:#}")) } else { Standing::failed(&error) });
            // A site that was killed before it could reply has told why, and merely refuses the repeat.
            return Err(board.read(|state| Some(anyhow!("{}", state.sites.get(site)?.cause()?))).unwrap_or(error));
        }
        lock(&self.holds).remove(site);
        tracing::info!("{site} has started its trainer, with a lease on {}", job.requirement());
        Ok(())
    }

    /// Lets the trainers end by themselves, and aborts those that are still at work after that.
    pub(super) async fn finish(&self) {
        let board = &self.coordinator.board;
        let running: Vec<_> = board.read(|state| state.running().cloned().collect());
        board.change(|state| state.over = true);
        self.cancel_holds().await;
        self.wait_for_ends(FINISH_WITHIN).await;
        for site in running {
            match board.read(|state| state.sites.get(&site).cloned()) {
                Some(Standing::Ended(None)) => tracing::info!("{site} has ended its trainer and freed its lease"),
                Some(Standing::Ended(Some(cause)) | Standing::Away(cause)) => tracing::warn!("{site}: {cause}"),
                _ => tracing::warn!("{site} has not said that its trainer has ended"),
            }
        }
        self.abort().await;
    }

    pub(super) async fn abort(&self) {
        let Coordinator { board, submitter, .. } = self.coordinator;
        let running: Vec<_> = board.read(|state| state.running().cloned().collect());
        let abort = |site| async move {
            let reply =
                self.command(site, AdminMessage::new(topic::ABORT, ()).authorized_as("abort_job", submitter)).await;
            match reply {
                Err(error) => tracing::warn!("cannot abort the job at {site}: {error:#}"),
                Ok(reply) if !reply.headers.is_set(header::WAS_RUNNING) => {}
                Ok(_) => return,
            }
            board.end(site, Standing::Ended(None)); // no report will come
        };
        let aborts = async {
            join_all(running.iter().map(|site| abort(site.as_str()))).await;
            self.cancel_holds().await;
            self.wait_for_ends(ABORT_WITHIN).await;
        };
        _ = timeout(ABORT_WITHIN, aborts).await;
    }

    async fn wait_for_ends(&self, limit: Duration) {
        _ = timeout(limit, self.coordinator.board.wait(|state| state.running().next().is_none().then_some(()))).await;
    }

    async fn cancel_holds(&self) {
        let sites: Vec<_> = lock(&self.holds).keys().cloned().collect();
        join_all(sites.iter().map(|site| self.cancel_hold(site))).await;
    }

    async fn cancel_hold(&self, site: &str) {
        let Some(token) = lock(&self.holds).remove(site) else { return };
        let cancel = self.command(site, self.about_resources(topic::CANCEL_RESOURCE).with_header(header::TOKEN, token));
        _ = timeout(ABORT_WITHIN, cancel).await; // one that is left expires
    }

    fn about_resources(&self, topic: &str) -> AdminMessage {
        AdminMessage::new(
            topic,
            self.coordinator.job.resources.iter().map(|(key, amount)| (key, *amount)).collect::<Map>(),
        )
    }

    async fn command(&self, site: &str, command: AdminMessage) -> Result<AdminMessage> {
        let Coordinator { job, cell, board, .. } = self.coordinator;
        let meta = Map::new().with("name", &job.name).with("job_id", &board.run_id);
        let command =
            Value::from(command.with_header(header::JOB_ID, &board.run_id).with_header(header::JOB_META, meta));
        // Every command can be repeated, so a link that comes back within the idle limit costs nothing.
        let reply = loop {
            match cell.request(site, ADMIN, ADMIN, Message::new(command.clone()), limits::idle()).await {
                Err(LinkLost { .. } | Unreachable(_))
                    if timeout(limits::idle(), cell.connected(site)).await.is_ok() =>
                {
                    sleep(CHECK_AGAIN_AFTER).await;
                }
                other => break other?,
            }
        };
        let reply = AdminMessage::try_from(&reply.body.value().await?)?;
        reply.failure().map_or(Ok(()), |reason| Err(anyhow!("{reason}")))?;
        Ok(reply)
    }
}
