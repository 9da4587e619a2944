//! The job's cell: it hands out tasks, and takes results and metrics.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_net::{Cell, Fault, Message, Request};
use fedferry_pipe::{DataType, Metric, MetricBatch, Outcome};
use fedferry_tensor::Model;
use fedferry_tensor::net::{Offer, Placement, TensorReceiver, TensorSender, Topic};

use super::Coordinator;
use super::board::{Board, Standing, Update};
use super::members::site_of;
use super::metrics::MetricsLog;
use crate::protocol::{aux, feature, task};
use crate::ui::Meter;
use crate::{blocking, limits};

/// How long `get_task` is held before the site is told to ask again.
const HOLD: Duration = Duration::from_secs(30);

struct Desk {
    board: Arc<Board>,
    rounds: u64,
    /// By site. Each knows how fast its link is.
    senders: HashMap<String, TensorSender>,
    results: TensorReceiver,
    metrics: Arc<MetricsLog>,
}

/// Serves the job on `cell`, and returns the receiver of its results.
pub(super) fn serve(cell: &Cell, coordinator: &Coordinator, metrics: &Arc<MetricsLog>) -> TensorReceiver {
    let (board, inbox) = (coordinator.board.clone(), coordinator.store.scratch());
    let settings = limits::of_receiver(&inbox, false);
    let results = TensorReceiver::builder(Topic::TaskResult).settings(settings).place(move |offer| {
        let (site, basis) = (site_of(offer.peer), admit(&board, offer)?);
        let mut meter = Meter::new(&format!("result of {site}"));
        // Admitted, so the task's id is our own and the site's name is one from the job file.
        let placement =
            Placement::at(inbox.join(format!("{site}.safetensors"))).recycle(inbox.join(format!("{site}.spare")));
        let placement = placement.resume_from(inbox.join(format!("{site}.partial"))).basis(Some(basis)).unsynced();
        Ok(placement.on_progress(move |progress| meter.show(progress)))
    });
    let results = results.register(cell);
    let (board, rounds) = (coordinator.board.clone(), coordinator.job.rounds);
    let sender =
        |site: &String| (site.clone(), TensorSender::new(cell, &format!("{site}.{}", board.run_id), Topic::TaskData));
    let senders = coordinator.job.sites.iter().map(sender).collect();
    let desk = Arc::new(Desk { senders, board, rounds, results: results.clone(), metrics: metrics.clone() });
    for channel in [task::CHANNEL, aux::CHANNEL] {
        let desk = desk.clone();
        cell.handle(channel, "*", move |request| desk.clone().answer(request));
    }
    results
}

/// The round's model, if the round wants this result.
fn admit(board: &Board, offer: &Offer<'_>) -> Result<Model, String> {
    let site = site_of(offer.peer);
    let wanted = board.read(|state| {
        state.round_for(site).filter(|round| round.task_id == offer.task).map(|round| round.model.clone())
    });
    let model = wanted
        .filter(|_| offer.peer == format!("{site}.{}", board.run_id))
        .ok_or("no round is waiting for this result")?;
    // Tied copies and a wrong dtype make a result larger. Those are taken, and judged by name when averaging.
    let (size, limit) = (offer.layout.data_len(), model.layout().data_len().saturating_mul(8).saturating_add(1 << 20));
    if size > limit {
        return Err(format!("the result has {size} bytes, past the limit of {limit} for this model"));
    }
    Ok(model)
}

impl Desk {
    async fn answer(self: Arc<Self>, request: Request) -> Result<Message, Fault> {
        let (origin, site) = (&request.origin, site_of(&request.origin));
        let body = Shareable::try_from(request.message.body.value().await?)?;
        let coded = |code| Shareable::new().with_header(aux::CODE, code);
        let reply = match request.topic.as_str() {
            task::GET => self.next_task(origin).await,
            task::SUBMIT => return self.take_result(origin, &body).await.map(|()| Message::new("")),
            aux::SYNC => coded(aux::OK).with_header(aux::FEATURES, Value::from_iter(feature::ALL)),
            aux::HEARTBEAT => coded(aux::OK),
            aux::TASK_CHECK => {
                coded(if self.is_awaited(site, body.headers.str(task::ID)) { aux::OK } else { aux::TASK_UNKNOWN })
            }
            aux::METRICS => {
                let batch =
                    MetricBatch::try_from(body.fields.get("batch").unwrap_or(&Value::Nil)).map_err(Fault::new)?;
                self.log(site, Some(body.fields.u64("number").unwrap_or(0)), batch).await?;
                coded(aux::OK)
            }
            _ => coded(aux::TOPIC_UNKNOWN),
        };
        Ok(Message::new(reply))
    }

    async fn log(&self, site: &str, number: Option<u64>, batch: MetricBatch) -> Result<(), Fault> {
        let (log, site) = (self.metrics.clone(), site.to_owned());
        blocking(move || log.append(&site, number, batch)).await.map_err(|error| Fault::new(format!("{error:#}")))
    }

    fn is_awaited(&self, site: &str, task: Option<&str>) -> bool {
        self.board.read(|state| state.round_for(site).is_some_and(|round| Some(round.task_id.as_str()) == task))
    }

    /// A task is repeated until its result is in. Its model is sent beside the reply.
    async fn next_task(&self, origin: &str) -> Shareable {
        let site = site_of(origin);
        let news = self.board.wait(|state| match state.round_for(site) {
            Some(round) => {
                Some(Some((round.number, round.task_id.clone(), round.model.clone(), round.previous.clone())))
            }
            None => (state.over || state.sites.get(site) != Some(&Standing::Running)).then_some(None),
        });
        let next = |name| Shareable::new().with_header(task::NEXT, name);
        let (round, id, model, previous) = match tokio::time::timeout(HOLD, news).await {
            Ok(Some(task)) => task,
            Ok(None) => return next(task::END_RUN),
            Err(_) => return next(task::TRY_AGAIN).with_header(task::WAIT, 0.0),
        };
        if let Some(sender) = self.senders.get(site) {
            tokio::spawn(send_model(
                sender.clone().basis(previous),
                self.board.clone(),
                site.into(),
                id.clone(),
                model,
            ));
        }
        next(task::TRAIN)
            .with_header(task::NAME, task::TRAIN)
            .with_header(task::ID, &id)
            .with_header(task::COOKIES, Map::new().with(task::ID, id))
            .with_header(task::ROUND, round)
            .with_header(task::ROUNDS, self.rounds)
            .with_dxo(Dxo::new(Dxo::WEIGHTS, Map::new()))
    }

    async fn take_result(&self, origin: &str, result: &Shareable) -> Result<(), Fault> {
        let (site, id) = (site_of(origin), result.headers.map(task::COOKIES).and_then(|jar| jar.str(task::ID)));
        let Some(id) = id.filter(|_| self.is_awaited(site, id)) else { return Ok(()) }; // a repeat, or too late
        let dxo = result.dxo()?;
        let weight = dxo.meta.get(Outcome::WEIGHT).map_or(Some(1.0), Value::as_f64);
        let update = match (dxo.kind.as_str(), weight) {
            (Dxo::WEIGHTS | Dxo::WEIGHT_DIFF, Some(weight)) => {
                let received =
                    self.results.take(origin, id).ok_or_else(|| Fault::unavailable("its model has not arrived"))?;
                self.board.change(|state| state.traffic[1] += received.bytes_sent);
                Ok(Update { model: received.model, weight, difference: dxo.kind == Dxo::WEIGHT_DIFF })
            }
            (_, None) => Err(format!("its {} is not a number", Outcome::WEIGHT)),
            _ => Err("its trainer sent no weights".into()),
        };
        let (round, scores) = (result.headers.u64(task::ROUND), dxo.meta.map(task::SCORES));
        let score = |(tag, value): (&Value, &Value)| {
            let mut metric = Metric::new(&tag.to_key(), value.clone(), DataType::Scalar, round).ok()?;
            metric.round = round;
            Some(metric)
        };
        let metrics = scores.into_iter().flat_map(Map::iter).filter_map(score).collect();
        self.log(site, None, MetricBatch::new(metrics, 0)).await?;
        self.board.change(|state| {
            if let Some(round) = state.round.as_mut().filter(|round| round.task_id == id) {
                round.results.entry(site.into()).or_insert(update);
            }
        });
        Ok(())
    }
}

async fn send_model(sender: TensorSender, board: Arc<Board>, site: String, task: String, model: Model) {
    let mut meter = Meter::new(&format!("model for {site}"));
    match sender.send(&task, &model, |progress| meter.show(progress)).await {
        Ok(sent) => board.change(|state| state.traffic[0] += sent.bytes_sent),
        // The site hears of the failure too, and either asks again or reports why it cannot go on.
        Err(fedferry_tensor::Error::Net(_)) => {}
        Err(ours) => board.end(&site, Standing::failed(ours)),
    }
}
