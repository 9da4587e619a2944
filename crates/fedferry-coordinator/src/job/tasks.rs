//! Requests to the job's cell: tasks, results and metrics. Each is decoded, told to the driver, and answered.
//! Under `run`, it also notes what they hold that a real site would keep back.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fedferry_core::{Map, Value};
use fedferry_job::kit::{MetricKinds, POLICY};
use fedferry_job::proto::job::{
    AUX_CHANNEL, JobReply, JobRequest, NumberedBatch, Preview, TASK_CHANNEL,
};
use fedferry_job::proto::task::{Fingerprints, MODEL, NextTask, TaskResult, transfer_id};
use fedferry_job::support::names::{is_cell_of_person, site_of};
use fedferry_job::support::{blocking, first_line};
use fedferry_net::{Cell, Fault, Message};
use fedferry_pipe::{Metric, Params};
use fedferry_tensor::net::TensorReceiver;
use parking_lot::Mutex;
use tokio::time::timeout;
use tracing::{Instrument, Span};

use super::activity::Activity;
use super::inbox::{Inbox, Input};
use super::machine::{SiteEvent, Usable};
use super::metrics::MetricsLog;
use super::request::Request;
use super::scores::Scores;
use super::step::SiteResult;
use super::steps::Observer;
use super::turns::{Turn, Turns};

/// How long a request for a task is held before the site is told to ask again.
const HOLD: Duration = Duration::from_secs(30);

pub(super) struct TaskHandler {
    /// The job's own. The server lets in other sites too, and people.
    pub(super) sites: BTreeSet<String>,
    pub(super) inbox: Inbox,
    pub(super) metrics: Arc<MetricsLog>,
    pub(super) observer: Arc<dyn Observer>,
    pub(super) activity: Activity,
    /// Only under `run`.
    pub(super) rehearsal: Option<Arc<Rehearsal>>,
    pub(super) receiver: TensorReceiver,
    /// For sending a result.
    pub(super) turns: Turns,
    /// By site.
    pub(super) uploading: Mutex<BTreeMap<String, Turn>>,
}

impl TaskHandler {
    pub(super) fn serve(self, cell: &Cell) {
        let handler = Arc::new(self);
        for channel in [TASK_CHANNEL, AUX_CHANNEL] {
            let (handler, span) = (handler.clone(), Span::current());
            cell.handle(channel, "*", move |request| {
                handler.clone().answer(request).instrument(span.clone())
            });
        }
    }

    async fn answer(self: Arc<Self>, request: fedferry_net::Request) -> Result<Message, Fault> {
        let origin = request.origin.clone();
        let site = site_of(&origin);
        if !self.sites.contains(site) || is_cell_of_person(&origin) {
            return Err(Fault::unauthenticated("only the job's sites may ask this"));
        }
        let reply = match JobRequest::decode(request).await? {
            JobRequest::Hello => {
                self.activity.note_queue(site, None);
                JobReply::Hello
            }
            JobRequest::Heartbeat { queued } => {
                self.activity.note_queue(site, queued);
                JobReply::Ok
            }
            JobRequest::GetTask { held } => JobReply::Task(self.next_task(site, held).await),
            JobRequest::CheckTask { id, preview } => self.check_task(site, &id, preview).await?,
            JobRequest::Submit(result) => {
                self.take_result(&origin, *result).await?;
                JobReply::Submitted
            }
            JobRequest::Metrics(batch) => {
                self.take_metrics(site, batch).await?;
                JobReply::Ok
            }
            JobRequest::Privacy(report) => {
                let withdrawal = report.withdrawal.as_deref().map(first_line);
                self.observer.note_privacy(site, report);
                if let Some(cause) = withdrawal {
                    self.inbox.tell_of(site, SiteEvent::Withdrawn { cause });
                }
                JobReply::Ok
            }
            JobRequest::Software(versions) => {
                self.observer.note_software(site, versions);
                JobReply::Ok
            }
            JobRequest::Unknown => JobReply::TopicUnknown,
        };
        Ok(reply.encode())
    }

    async fn next_task(&self, site: &str, held: Fingerprints) -> NextTask {
        let next = self.inbox.request(|reply| Input::AskTask {
            site: site.into(),
            held,
            reply,
        });
        match timeout(HOLD, next).await {
            Ok(Ok(next)) => next,
            // A newer request has taken this one's place, or the coordinator is stopping.
            Ok(Err(_)) => NextTask::TryAgain(None),
            Err(_) => NextTask::TryAgain(Some(Duration::ZERO)),
        }
    }

    async fn check_task(
        &self,
        site: &str,
        task_id: &str,
        preview: Option<Preview>,
    ) -> Result<JobReply, Fault> {
        if let Some(weight) = preview.and_then(|it| it.weight) {
            self.observer.note_weight(site, weight);
        }
        let Some(request) = self.awaited(site, task_id).await? else {
            return Ok(JobReply::TaskUnknown);
        };
        if let Some(preview) = preview {
            request.arrivals.note_preview(site, preview);
            // The site sends its model once it has this answer.
            let turn = self.turns.take().await;
            self.uploading.lock().insert(site.into(), turn);
        }
        Ok(JobReply::Ok)
    }

    async fn awaited(&self, site: &str, task_id: &str) -> Result<Option<Arc<Request>>, Fault> {
        let check = |reply| Input::CheckTask {
            site: site.into(),
            task_id: task_id.into(),
            reply,
        };
        self.inbox.ask(check).await
    }

    async fn take_result(&self, origin: &str, sent: TaskResult) -> Result<(), Fault> {
        let site = site_of(origin);
        self.uploading.lock().remove(site);
        let Some(request) = self.awaited(site, &sent.task_id).await? else {
            return Ok(()); // a repeat, or too late
        };
        if let Some(rehearsal) = &self.rehearsal {
            rehearsal.note_values(&sent.scores);
            rehearsal.note_values(&sent.meta);
        }
        let mut result = self.judge(site, &sent, &request);
        if let Ok(usable) = &mut result {
            self.add_models(origin, &request, &sent, &mut usable.payload)?;
        }
        let input = |reply| Input::Result {
            site: site.into(),
            task_id: sent.task_id,
            result,
            reply,
        };
        self.inbox.ask(input).await
    }

    fn judge(
        &self,
        site: &str,
        sent: &TaskResult,
        request: &Request,
    ) -> Result<Usable<SiteResult>, String> {
        if let Some(failure) = &sent.failure {
            return Err(failure.clone());
        }
        let mut result = SiteResult {
            weight: sent.weight().map_err(|error| error.to_string())?,
            scores: Scores::new(&sent.scores).map_err(|error| error.to_string())?,
            metrics: Map::new(),
            meta: Map::new(),
            state: sent.state.clone(),
            models: BTreeMap::new(),
            is_difference: sent.params == Some(Params::Difference),
            withheld: sent.withheld,
            overridden: sent.overridden.clone(),
            from_site: sent.for_coordinator.clone(),
            seed: None,
            arrived: Instant::now(),
            timing: self.activity.timing(site),
            trainer_seconds: sent.seconds,
        };
        Ok(Usable {
            weight: request.step.judge.judge(site, sent, &mut result)?,
            required: (request.read_required)(&result)?,
            payload: result,
        })
    }

    fn add_models(
        &self,
        origin: &str,
        request: &Request,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<(), Fault> {
        let has_sent = |name: &&String| match name.as_str() {
            _ if !request.expects_models => false,
            MODEL => sent.params.is_some(),
            _ => sent.models.contains(name),
        };
        for name in request.step.outputs.keys().filter(has_sent) {
            let received = self.receiver.take(origin, &transfer_id(&request.id, name));
            let received =
                received.ok_or_else(|| Fault::unavailable("its model has not arrived"))?;
            request.traffic.lock().received += received.bytes_sent;
            result.models.insert(name.clone(), received.model);
        }
        Ok(())
    }

    async fn take_metrics(&self, site: &str, batch: NumberedBatch) -> Result<(), Fault> {
        if let Some(rehearsal) = &self.rehearsal {
            rehearsal.note_metrics(&batch.batch.metrics);
        }
        let log = self.metrics.clone();
        let site = site.to_owned();
        blocking(move || log.append_batch(&site, batch))
            .await
            .map_err(|error| {
                self.inbox.stop(&error);
                Fault::new(format!("{error:#}"))
            })
    }
}

const NAMES_SHOWN: usize = 10;

#[derive(Default)]
pub(crate) struct Rehearsal(Mutex<KeptBack>);

#[derive(Default)]
struct KeptBack {
    names: BTreeSet<String>,
    has_more_names: bool,
    kinds: MetricKinds,
}

impl KeptBack {
    fn add(&mut self, name: &str, kinds: &MetricKinds) {
        if kinds.is_empty() {
            return;
        }
        self.kinds.add(kinds);
        self.names.insert(format!("{:?}", format!("{name:.80}")));
        if self.names.len() > NAMES_SHOWN {
            self.names.pop_last();
            self.has_more_names = true;
        }
    }
}

impl Rehearsal {
    /// For a result's scores or meta.
    pub(crate) fn note_values(&self, values: &Map) {
        let note = |(key, value): (&Value, &Value)| {
            self.0
                .lock()
                .add(&key.to_key(), &MetricKinds::of_value(value));
        };
        values.iter().for_each(note);
    }

    pub(crate) fn note_metrics(&self, metrics: &[Metric]) {
        for metric in metrics {
            let whole = MetricKinds::of_whole(metric);
            let kinds = whole.unwrap_or_else(|| MetricKinds::of_value(&metric.value));
            self.0.lock().add(&metric.tag, &kinds);
        }
    }

    pub(crate) fn tell(&self) {
        let kept = self.0.lock();
        if kept.names.is_empty() {
            return;
        }
        let names = Vec::from_iter(kept.names.iter().cloned()).join(", ");
        let more = if kept.has_more_names { " and more" } else { "" };
        tracing::warn!(
            "a real site would keep back {names}{more}, since only single numbers leave it; its operator can allow those with {} in {POLICY}",
            kept.kinds.line()
        );
    }
}
