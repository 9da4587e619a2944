//! The site's jobs in Slurm's queue. One question serves them all, and a job that nothing here waits for is cancelled.

use std::collections::HashSet;
use std::convert::Infallible;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use super::commands::{self, Listed};

const SHORTEST_PAUSE: Duration = Duration::from_secs(3);
/// What administrators ask of programs that poll. It is well below the five minutes for which Slurm lists an ended job.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub(super) struct Queue {
    /// The names of this kit's jobs start with it, by which a later process of the site finds them.
    prefix: String,
    claimed: Mutex<HashSet<String>>,
    /// When something has last happened to one of its jobs.
    latest_news: Mutex<Instant>,
    has_news: Notify,
    latest: watch::Sender<Listing>,
}

#[derive(Clone)]
struct Listing {
    asked: Instant,
    /// `None` if Slurm has not answered.
    jobs: Option<Vec<Listed>>,
}

/// The name of a job that is wanted. Once this is dropped, any job of that name is cancelled.
pub(super) struct Claim {
    queue: Arc<Queue>,
    pub(super) name: String,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.queue.claimed.lock().remove(&self.name);
        self.queue.hurry();
    }
}

impl Queue {
    pub(super) fn of_kit(kit: &Path) -> Result<Self> {
        let hash = blake3::hash(kit.canonicalize()?.as_os_str().as_bytes());
        Ok(Self {
            prefix: format!("fedferry-{}-", &hash.to_hex()[..10]),
            claimed: Mutex::default(),
            latest_news: Mutex::new(Instant::now()),
            has_news: Notify::new(),
            latest: watch::Sender::new(Listing {
                asked: Instant::now(),
                jobs: None,
            }),
        })
    }

    pub(super) fn claim(self: &Arc<Self>) -> Claim {
        let name = format!("{}{}", self.prefix, &uuid::Uuid::new_v4().to_string()[..8]);
        self.claimed.lock().insert(name.clone());
        self.hurry();
        Claim {
            queue: self.clone(),
            name,
        }
    }

    /// Has Slurm asked soon and often, since a job is about to change.
    pub(super) fn hurry(&self) {
        *self.latest_news.lock() = Instant::now();
        self.has_news.notify_one();
    }

    /// The jobs of a claim, as of a question that is asked from now on. `None` if Slurm has not answered that.
    pub(super) async fn next_look(&self, claim: &Claim) -> Option<Vec<Listed>> {
        let now = Instant::now();
        let mut listings = self.latest.subscribe();
        let listing = listings
            .wait_for(|listing| listing.asked > now)
            .await
            .ok()?;
        let jobs = listing.jobs.as_ref()?.iter();
        Some(jobs.filter(|job| job.name == claim.name).cloned().collect())
    }

    /// Asks nothing while the site has no job in the queue.
    pub(super) async fn keep_listing(&self) -> Infallible {
        let mut was_reachable = true;
        loop {
            let asked = Instant::now();
            let answer = commands::list().await;
            match (&answer, was_reachable) {
                (Err(error), true) => {
                    tracing::warn!("cannot reach Slurm, and will keep asking: {error:#}")
                }
                (Ok(_), false) => tracing::info!("Slurm answers again"),
                _ => {}
            }
            was_reachable = answer.is_ok();
            let mut jobs = answer.ok();
            let mut is_settled = false;
            if let Some(jobs) = &mut jobs {
                jobs.retain(|job| job.name.starts_with(&self.prefix));
                self.cancel_unclaimed(jobs).await;
                is_settled = jobs.iter().all(Listed::has_ended);
            }
            if self.latest.borrow().jobs != jobs {
                *self.latest_news.lock() = asked;
            }
            self.latest.send_replace(Listing { asked, jobs });
            sleep(SHORTEST_PAUSE).await;
            if is_settled && self.claimed.lock().is_empty() {
                self.has_news.notified().await;
            } else {
                let rest = pause_after(self.latest_news.lock().elapsed()) - SHORTEST_PAUSE;
                _ = timeout(rest, self.has_news.notified()).await; // either way a question is due
            }
        }
    }

    async fn cancel_unclaimed(&self, jobs: &[Listed]) {
        for job in jobs {
            let is_ending = job.has_ended() || job.state == "COMPLETING";
            if !is_ending && !self.claimed.lock().contains(&job.name) {
                tracing::warn!(
                    "cancelling the Slurm job {}, whose own job at this site has ended",
                    job.id
                );
                if let Err(error) = commands::cancel(&job.name).await {
                    tracing::warn!("{error:#}");
                }
            }
        }
    }
}

/// The pause between two questions, once nothing has happened for that long.
fn pause_after(quiet: Duration) -> Duration {
    (quiet / 4).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_hour_costs_little_more_than_a_question_a_minute() {
        let next = |time: &Duration| Some(*time + pause_after(*time));
        let times = std::iter::successors(Some(Duration::ZERO), next);
        let questions = times.take_while(|it| *it < Duration::from_hours(1));
        assert!((60..80).contains(&questions.count()));
    }
}
