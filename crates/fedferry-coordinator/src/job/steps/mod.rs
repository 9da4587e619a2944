//! A workflow, and how its steps become the machine's exchanges.

mod early;
pub(super) mod secure;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use fedferry_job::kit::SignedList;
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::software::Versions;
use fedferry_job::support::{blocking, first_line};
use fedferry_tensor::net::TensorReceiver;
use fedferry_tensor::{Error, Model};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;

use super::inbox::Inbox;
use super::machine::{Event, Exchange, Need, Report, Terms};
use super::metrics::MetricsLog;
use super::request::Request;
use super::snapshot::{Label, Snapshot};
use super::step::{Collect, Combine, Results, SiteResult, SiteResults, Step, Timing};

use early::Early;

/// What a job runs.
pub(crate) trait Workflow: Send {
    /// What its steps will need, so that no job starts which is bound to fail.
    fn needs(&self) -> Vec<Need>;

    fn observer(&self) -> Arc<dyn Observer>;

    /// The job is done once this returns. Unless a step has [`TooFew`] results, it fails only if the job has, and then
    /// this must return too.
    fn run(self, steps: Steps) -> impl Future<Output = Result<()>> + Send;
}

/// The side of a workflow that the job may call at any time. It must not block.
pub(crate) trait Observer: Send + Sync {
    /// Adds how far the workflow has come. `step` is the one that is open.
    fn describe(&self, step: Option<&Label>, snapshot: &mut Snapshot);

    /// A site has a result of this weight ready, which may be too late.
    fn note_weight(&self, site: &str, weight: f64);

    fn note_privacy(&self, site: &str, report: PrivacyReport);

    fn note_software(&self, site: &str, versions: Versions);
}

/// A workflow's way to its job.
pub(crate) struct Steps {
    pub(super) inbox: Inbox,
    pub(super) reports: mpsc::UnboundedReceiver<Report<SiteResult>>,
    pub(super) receiver: TensorReceiver,
    pub(super) metrics: Arc<MetricsLog>,
    pub(super) revoked: watch::Receiver<Option<SignedList>>,
    pub(super) ended: CancellationToken,
    /// By name: the models of the step before, which the sites are likely to have.
    pub(super) previous: BTreeMap<String, Model>,
    /// Whether no exchange has closed yet.
    pub(super) is_first: bool,
    pub(super) checked_plans: secure::CheckedPlans,
}

/// How a step fails that [may](Step::may_fail), or any whose sites have spent their privacy budgets.
#[derive(Debug, thiserror::Error)]
#[error("{cause}")]
pub(crate) struct TooFew {
    pub(crate) cause: String,
    /// The sites that were asked and have no usable result, each with the cause.
    pub(crate) failures: BTreeMap<String, String>,
    is_out_of_budget: bool,
}

impl TooFew {
    /// The `error`, if spent privacy budgets have left its step too few sites.
    pub(crate) fn for_budgets(error: &anyhow::Error) -> Option<&Self> {
        error
            .downcast_ref::<Self>()
            .filter(|it| it.is_out_of_budget)
    }
}

/// How an exchange has ended.
enum Ended<T> {
    Closed(Results, T),
    Lost { site: String },
}

impl<T> Ended<T> {
    /// For an exchange whose terms do not end it at a loss.
    fn closed(self) -> Result<(Results, T)> {
        match self {
            Self::Closed(results, combined) => Ok((results, combined)),
            Self::Lost { site } => bail!("it has lost {site}"),
        }
    }
}

impl Steps {
    /// Returns the step's results once it has closed, with what `combine` has made of them.
    pub(crate) async fn run<C: Combine>(
        &mut self,
        step: Step,
        combine: C,
    ) -> Result<(Results, C::Combined)> {
        if step.collect == Collect::Masked {
            return Box::pin(secure::run(self, step, combine)).await;
        }
        let ended = self.exchange(Request::new(step), Terms::default(), Arc::new(combine));
        ended.await?.closed()
    }

    /// Cancelled once the job has ended.
    pub(crate) fn ended(&self) -> CancellationToken {
        self.ended.clone()
    }

    /// Says that no step follows, if the workflow has long work left.
    pub(crate) fn finish(&self) {
        self.inbox.tell(Event::LastExchangeDone);
    }

    /// Runs one exchange to its end.
    async fn exchange<C: Combine>(
        &mut self,
        request: Request,
        terms: Terms,
        combine: Arc<C>,
    ) -> Result<Ended<C::Combined>> {
        let request = Arc::new(request);
        request.swap_bases(&mut self.previous);
        if early::suits(&request.step, combine.overlap()) {
            request.arrivals.begin_watching();
        }
        self.inbox.tell(Event::Open(Exchange {
            id: request.id.clone(),
            label: request.step.label.clone(),
            sites: request.step.sites.keys().cloned().collect(),
            close: request.step.close,
            terms: Terms {
                may_fail: request.step.may_fail,
                ..terms
            },
            request: request.clone(),
        }));
        let mut early = None;
        let ended = self.collect(&request, combine, &mut early).await;
        request.arrivals.stop_watching();
        if let Some(early) = early {
            early.stop().await;
        }
        // An upload that has stopped short may still hold the file which the site's next one needs.
        self.receiver.clear().await;
        ended
    }

    async fn collect<C: Combine>(
        &mut self,
        request: &Arc<Request>,
        combine: Arc<C>,
        early: &mut Option<Early<C::Combined>>,
    ) -> Result<Ended<C::Combined>> {
        let mut standing = None;
        loop {
            let report = tokio::select! {
                biased;
                all = request.arrivals.all(request.step.sites.len()) => {
                    let (inbox, ended) = (self.inbox.clone(), self.ended.clone());
                    *early = Early::begin(request, all, combine.clone(), inbox, ended);
                    continue;
                }
                report = self.reports.recv() => report.context("the job has ended")?,
            };
            match report {
                Report::Enough { results, opened } => {
                    request.drop_bases(); // so that their files can be written over
                    request.arrivals.stop_watching();
                    let began = Instant::now();
                    let made = match early.take() {
                        Some(early) => early.finish(&results).await,
                        None => None,
                    };
                    let (combine, ended) = (combine.clone(), self.ended.clone());
                    let work = move || {
                        let combined = made.map_or_else(|| combine.combine(&results, &ended), Ok);
                        Ok((combined, results))
                    };
                    match blocking(work).await? {
                        (Err(Error::Refused { input, cause, .. }), _) => {
                            self.inbox.tell(Event::Refuse { site: input, cause });
                        }
                        (combined, results) => {
                            standing = Some((combined?, results, opened, began));
                            self.inbox.tell(Event::Close);
                        }
                    }
                }
                Report::Closed { left_out } => {
                    let (combined, sites, opened, began) =
                        standing.context("a step has closed without results")?;
                    let slowest = sites.values().max_by_key(|result| result.arrived);
                    let timing = slowest.and_then(|result| result.timing.clone());
                    let starting = starting_seconds(&sites, opened).filter(|_| self.is_first);
                    self.is_first = false;
                    let results = Results {
                        task_id: request.id.clone(),
                        left_out: left_out
                            .into_iter()
                            .map(|(site, cause)| (site, first_line(&cause)))
                            .collect(),
                        seconds: opened.elapsed().as_secs_f64(),
                        traffic: *request.traffic.lock(),
                        timing: timing.map(|timing| Timing {
                            aggregating: began.elapsed().as_secs_f64(),
                            starting,
                            ..timing
                        }),
                        sum_of: None,
                        sites,
                    };
                    return Ok(Ended::Closed(results, combined));
                }
                Report::Failed {
                    error,
                    left_out,
                    is_out_of_budget,
                } => bail!(TooFew {
                    cause: error.to_string(),
                    failures: left_out,
                    is_out_of_budget,
                }),
                Report::Lost { site } => return Ok(Ended::Lost { site }),
            }
        }
    }
}

/// How much sooner these `results` would have come from trainers that were ready when the step had `opened`.
fn starting_seconds(results: &SiteResults, opened: Instant) -> Option<f64> {
    let (mut taken, mut needed) = (0.0_f64, 0.0_f64);
    for result in results.values() {
        let timing = result.timing.as_ref()?;
        taken = taken.max(
            result
                .arrived
                .saturating_duration_since(opened)
                .as_secs_f64(),
        );
        needed = needed.max(timing.down + result.trainer_seconds? + timing.up);
    }
    Some((taken - needed).max(0.0))
}
