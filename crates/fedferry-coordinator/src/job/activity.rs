//! How far each site has come with its task, as the transfers to and from it show.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use fedferry_job::proto::task::MODEL;
use fedferry_job::support::Meters;
use fedferry_tensor::Progress;
use parking_lot::Mutex;
use tracing::Span;

use super::snapshot::{SiteActivity, SiteStatus};
use super::step::Timing;

#[derive(Clone)]
pub(super) struct Activity {
    meters: Meters,
    span: Span,
    tasks: Arc<Mutex<HashMap<String, TaskProgress>>>,
    /// Why each trainer that waits in a scheduler's queue does.
    queued: Arc<Mutex<HashMap<String, String>>>,
}

#[derive(Clone, Copy)]
struct TaskProgress {
    assigned: Instant,
    model_arrived: Option<Instant>,
    result_set_out: Option<Instant>,
    /// Of the transfer that is under way.
    transfer: Progress,
}

impl Activity {
    pub(super) fn new(meters: Meters, span: Span) -> Self {
        Self {
            meters,
            span,
            tasks: Arc::default(),
            queued: Arc::default(),
        }
    }

    pub(crate) fn assign(&self, site: &str) {
        let task = TaskProgress {
            assigned: Instant::now(),
            model_arrived: None,
            result_set_out: None,
            transfer: Progress::default(),
        };
        self.tasks.lock().insert(site.into(), task);
    }

    pub(crate) fn note_queue(&self, site: &str, reason: Option<String>) {
        let Some(reason) = reason else {
            self.queued.lock().remove(site);
            return;
        };
        if self
            .queued
            .lock()
            .insert(site.into(), reason.clone())
            .as_ref()
            != Some(&reason)
        {
            tracing::info!("the trainer of {site} waits in Slurm's queue: {reason}");
        }
    }

    /// What is to hear of the progress of the model `name` on its way to a site.
    pub(crate) fn follow_model(
        &self,
        site: &str,
        name: &str,
    ) -> impl FnMut(Progress) + Send + use<> {
        let kind = if name == MODEL { "" } else { " tensors" };
        self.follow(site, &format!("{name}{kind} for {site}"))
    }

    pub(crate) fn model_arrived(&self, site: &str) {
        self.change(site, |task| task.model_arrived = Some(Instant::now()));
    }

    pub(crate) fn follow_result(&self, site: &str) -> impl FnMut(Progress) + Send + use<> {
        self.change(site, |task| {
            _ = task.result_set_out.get_or_insert_with(Instant::now)
        });
        self.follow(site, &format!("result of {site}"))
    }

    fn follow(&self, site: &str, label: &str) -> impl FnMut(Progress) + Send + use<> {
        self.change(site, |task| task.transfer = Progress::default());
        let activity = self.clone();
        let site = site.to_owned();
        let mut meter = self.meters.begin(label, &self.span);
        move |progress| {
            activity.change(&site, |task| task.transfer = progress);
            meter(progress.done, progress.total);
        }
    }

    fn change(&self, site: &str, change: impl FnOnce(&mut TaskProgress)) {
        if let Some(task) = self.tasks.lock().get_mut(site) {
            change(task);
        }
    }

    /// Where the time of a site's task has gone, now that it has answered.
    pub(crate) fn timing(&self, site: &str) -> Option<Timing> {
        let task = *self.tasks.lock().get(site)?;
        let now = Instant::now();
        let set_out = task.result_set_out.unwrap_or(now);
        let arrived = task.model_arrived.unwrap_or(set_out).min(set_out);
        let seconds = |from: Instant, to: Instant| to.saturating_duration_since(from).as_secs_f64();
        Some(Timing {
            slowest: site.into(),
            down: seconds(task.assigned, arrived),
            training: seconds(arrived, set_out),
            up: seconds(set_out, now),
            ..Timing::default()
        })
    }

    /// Adds to the status of a site that is at work whether it is in fact receiving or sending, and since when.
    pub(crate) fn refine(&self, status: &mut SiteStatus) {
        let is_at_work = matches!(
            status.state,
            SiteActivity::Training
                | SiteActivity::Evaluating
                | SiteActivity::Saving
                | SiteActivity::Sending
        );
        let is_in_the_job =
            is_at_work || matches!(status.state, SiteActivity::Starting | SiteActivity::Idle);
        if let Some(reason) = self
            .queued
            .lock()
            .get(&status.name)
            .filter(|_| is_in_the_job)
        {
            status.state = SiteActivity::Queued;
            status.cause = Some(reason.clone());
            return;
        }
        let Some(task) = self
            .tasks
            .lock()
            .get(&status.name)
            .copied()
            .filter(|_| is_at_work)
        else {
            return;
        };
        let (transfer, since) = match (task.model_arrived, task.result_set_out) {
            (_, Some(set_out)) => (Some(SiteActivity::Sending), set_out),
            (Some(arrived), None) => (None, arrived),
            (None, None) => (Some(SiteActivity::Receiving), task.assigned),
        };
        status.seconds = Some(since.elapsed().as_secs_f64());
        if let Some(state) = transfer {
            status.state = state;
            status.percent =
                Some((100.0 * task.transfer.done as f64 / task.transfer.total.max(1) as f64) as u8);
        }
    }
}
