//! An NVFlare server. Models move by its download service or its tensor stream, and metrics one by one.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::{Map, Shareable};
use fedferry_job::app::Native;
use fedferry_job::proto::job::{Call, NumberedBatch, SUBMIT, TASK_CHANNEL};
use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::proto::task::{EncodedResult, Task};
use fedferry_job::spec::Format;
use fedferry_pipe::{DataType, Metric};
use fedferry_tensor::net::{
    Flavor, Form, Incoming, NvflarePeer, Params, Submission, TensorReceiver, Topic,
};
use fedferry_tensor::{Error, Layout, Model, TensorInfo};
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::{Arrival, Upstream};
use crate::egress::{Cleared, OutgoingResult};
use crate::jobs::{Direction, Meter, RunningJob};
use crate::native::job_cell::JobCell;

const TAGS_AT_ONCE: usize = 16;
const METER_EVERY: Duration = Duration::from_millis(200);
/// NVFlare does not say how large a model is.
const UNKNOWN_SIZE: u64 = 0;
/// The headers of a task from which the Client API makes its `FLModel`.
const FOR_THE_SCRIPT: [&str; 5] = [
    "start_round",
    "current_round",
    "num_rounds",
    "submit_model_name",
    "_validate_type",
];

pub(in crate::native) struct Nvflare<'a> {
    cell: &'a JobCell,
    job: Arc<RunningJob>,
    receiver: TensorReceiver,
    peer: NvflarePeer,
    is_client_api: bool,
    /// For tensors of a job in which the server has yet to show which type it wants.
    default_flavor: Flavor,
    /// How the latest model came. A task that brings none, such as `submit_model`, is answered in that form too.
    form: Mutex<Form>,
    /// The latest model of each task whose tensors are streamed, by the task's name.
    streamed: Mutex<HashMap<String, Layout>>,
}

impl<'a> Nvflare<'a> {
    pub(in crate::native) fn new(
        cell: &'a JobCell,
        job: &Arc<RunningJob>,
        folder: &Path,
        native: &Native,
    ) -> Self {
        let server = cell.peer.clone();
        let receiver = TensorReceiver::builder(Topic::TaskData)
            .settings(cell.limits.of_receiver(folder, true))
            .only_from(move |from| from == server)
            .register(&cell.cell);
        Self {
            cell,
            job: job.clone(),
            peer: NvflarePeer::register(
                &cell.cell,
                &cell.peer,
                &receiver,
                cell.context.properties(),
            ),
            receiver,
            is_client_api: native.client_api.is_some(),
            default_flavor: match native.format {
                Format::Numpy => Flavor::Numpy,
                Format::Pytorch => Flavor::Torch,
            },
            form: Mutex::default(),
            streamed: Mutex::default(),
        }
    }

    fn streamed_layout(&self, task_name: &str) -> Option<Layout> {
        self.streamed.lock().get(task_name).cloned()
    }

    /// Notes how a model came, so that the task's result goes back the same way.
    fn remember(&self, task_name: &str, layout: &Layout, form: Form) {
        if form.is_streamed() {
            self.streamed
                .lock()
                .insert(task_name.into(), layout.clone());
        } else {
            self.streamed.lock().remove(task_name);
        }
        let others = form.other_names();
        if !self.is_client_api && !others.is_empty() && others != self.form.lock().other_names() {
            tracing::warn!(
                "the trainer does not get these params, which are not tensors: {}; send them in meta",
                others.join(", ")
            );
        }
        if !layout.tensors().is_empty() {
            *self.form.lock() = form;
        }
    }

    async fn receive_outlined(
        &self,
        reply: Incoming,
        task: &Task,
        file: &Path,
    ) -> Result<Arrival, Error> {
        let is_for_the_script = |key: &str| FOR_THE_SCRIPT.contains(&key);
        let headers = reply.shareable.headers.clone().into_iter();
        let headers: Map = headers
            .filter(|(key, _)| key.as_str().is_some_and(is_for_the_script))
            .collect();
        let expected = self.streamed_layout(&task.name);
        let gathering = self.peer.outlined(reply, &task.id, expected.as_ref());
        let outlined = self.receiving(gathering).await?;
        let Params { model, form, .. } = outlined.params;
        self.remember(&task.name, model.layout(), form);
        save(outlined.tensors, file).await?;
        let outline = Map::new()
            .with("kind", task.kind.clone())
            .with("headers", headers)
            .with("data", outlined.data);
        let meta = outlined.meta;
        Ok(Arrival::Outlined { outline, meta })
    }

    async fn receiving<T>(&self, work: impl Future<Output = T>) -> T {
        self.metered(Direction::Receiving, UNKNOWN_SIZE, work).await
    }

    /// Shows the bytes that move while `work` runs.
    async fn metered<T>(
        &self,
        direction: Direction,
        total: u64,
        work: impl Future<Output = T>,
    ) -> T {
        let mut meter = Meter::new(&self.job, direction);
        let before = self.peer.bytes_moved();
        let mut work = std::pin::pin!(work);
        loop {
            if let Ok(outcome) = timeout(METER_EVERY, &mut work).await {
                return outcome;
            }
            let done = self.peer.bytes_moved() - before;
            if done > 0 {
                meter.show_bytes(done, total);
            }
        }
    }

    async fn send_in_order(&self, events: Vec<Call>) -> Result<(), fedferry_net::Error> {
        for event in events {
            self.cell.ask(event).await?;
        }
        Ok(())
    }
}

impl Upstream for Nvflare<'_> {
    type TaskMessage = Incoming;
    /// Its workflow then decides whether to go on. A site that reports a failed job would end that for all.
    const AWAITS_ANSWERS: bool = true;
    const IS_COORDINATOR: bool = false;

    /// A streamed model arrives ahead of the reply.
    async fn ask_for_task(&self) -> Result<Incoming, Error> {
        let call = Call::get_task(&self.cell.context, &BTreeMap::new());
        let reply = self.peer.fetch(call.channel, call.topic, call.body);
        self.receiving(reply).await
    }

    fn message(reply: &Incoming) -> &Shareable {
        &reply.shareable
    }

    async fn receive_model(
        &self,
        reply: Incoming,
        task: &Task,
        file: &Path,
    ) -> Result<Arrival, Error> {
        if self.is_client_api {
            return self.receive_outlined(reply, task, file).await;
        }
        let expected = self.streamed_layout(&task.name);
        let gathering = self.peer.params(reply, &task.id, expected.as_ref());
        let Params { model, form, .. } = self.receiving(gathering).await?;
        self.remember(&task.name, model.layout(), form);
        save(model, file).await?;
        Ok(Arrival::Whole)
    }

    async fn send_result(&self, outgoing: &Cleared<OutgoingResult>) -> Result<(), Error> {
        let OutgoingResult {
            result,
            model,
            outline,
            ..
        } = &**outgoing;
        let EncodedResult { envelope, mut dxo } = result.encode(&self.cell.context);
        let has_params = result.params.is_some();
        if let Some(outline) = outline.as_ref().filter(|_| has_params) {
            dxo.data = outline.clone();
        }
        // A stream must have every tensor of its task. A Client API script may send fewer, which then go by download.
        let may_stream = |expected: &Layout| {
            let is_sent = |info: &TensorInfo| {
                model
                    .as_ref()
                    .is_some_and(|model| model.layout().tensor(&info.name).is_some())
            };
            has_params && (outline.is_none() || expected.tensors().iter().all(is_sent))
        };
        let streamed = self.streamed_layout(&result.task_name).filter(may_stream);
        let mut submission = Submission::new(envelope, dxo);
        if let Some(model) = model {
            let params = Params::new(model.clone(), self.form.lock().clone());
            if let Some(expected) = &streamed {
                submission = submission.by_stream(params, &result.task_id, expected);
            } else if outline.is_none() {
                submission = submission.by_download(params, self.default_flavor);
            }
            if outline.is_some() {
                submission = submission.outlining(model.clone());
            }
        }
        let size = model.as_ref().map_or(0, |model| model.layout().data_len());
        let sending = self.peer.submit(TASK_CHANNEL, SUBMIT, submission);
        self.metered(Direction::Sending, size, sending).await
    }

    /// NVFlare takes one value a message, and reorders what is on its way together. So each tag waits for its answers.
    async fn send_metrics(
        &self,
        metrics: &Cleared<NumberedBatch>,
    ) -> Result<(), fedferry_net::Error> {
        let mut by_tag = BTreeMap::<_, Vec<_>>::new();
        for (index, metric) in metrics.batch.metrics.iter().enumerate() {
            let id = format!("{}-{index}", metrics.number);
            let event = Call::metric_event(&self.cell.context, &id, &for_nvflare(metric));
            by_tag.entry(metric.tag.clone()).or_default().push(event);
        }
        let sends = stream::iter(by_tag.into_values()).map(|events| self.send_in_order(events));
        sends.buffer_unordered(TAGS_AT_ONCE).try_collect().await
    }

    /// An NVFlare server may come back to its job at any time.
    async fn lost(&self) -> ExitReport {
        std::future::pending().await
    }

    async fn close(&self, _: bool) {
        self.receiver.clear().await;
    }
}

async fn save(model: Model, file: &Path) -> Result<(), Error> {
    let file = file.to_owned();
    let saved = spawn_blocking(move || model.save_unsynced(&file)).await;
    saved.unwrap_or(Err(Error::Cancelled)).map(drop)
}

/// NVFlare's receivers take an image only as an array. One that is a file becomes a note under the same tag.
fn for_nvflare(metric: &Metric) -> Cow<'_, Metric> {
    if metric.data_type != DataType::Image || metric.value.as_bin().is_none() {
        return Cow::Borrowed(metric);
    }
    let note = format!(
        "the image {:?} is not delivered: NVFlare takes an array of pixels, not a file",
        metric.tag
    );
    tracing::warn!("{note}");
    let mut refusal = metric.clone();
    refusal.data_type = DataType::Text;
    refusal.value = note.into();
    Cow::Owned(refusal)
}
