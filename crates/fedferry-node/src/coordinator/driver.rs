//! The one task that owns the machine. It feeds it events and carries out its actions, and decides nothing itself.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use fedferry_tensor::Error;
use fedferry_tensor::net::TensorReceiver;
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::activity::Activity;
use super::aggregation::Aggregation;
use super::checkpoint::{Checkpoint, OutputFolder};
use super::commander::Commander;
use super::inbox::{Answer, Awaited, Inbox, Input, Unusable, reply};
use super::machine::{Action, Command, Event, Failure, Machine, Notice, SiteEvent, Update};
use super::metrics::MetricsLog;
use super::plan::{Step, StepKind};
use super::recorder::Recorder;
use super::senders::Senders;
use super::snapshot::{BestRound, Snapshot};
use super::step_data::StepData;
use super::study::Study;
use crate::proto::task::NextTask;
use crate::support::{blocking, first_line};

/// What the driver works with.
pub(super) struct Parts {
    pub(super) study: Arc<Study>,
    pub(super) inbox: Inbox,
    pub(super) activity: Activity,
    pub(super) commander: Arc<Commander>,
    pub(super) senders: Senders,
    pub(super) results: TensorReceiver,
    pub(super) output: Arc<OutputFolder>,
    pub(super) metrics: Arc<MetricsLog>,
    pub(super) recorder: Arc<Recorder>,
}

pub(super) struct Driver {
    machine: Machine,
    parts: Parts,
    /// The latest: what the attempt started from, and then what each round has made.
    checkpoint: Checkpoint,
    step: Option<StepData>,
    /// The result that the machine is deciding on.
    offered: Option<Answer>,
    /// The requests for a task that are being held, by site.
    asking: HashMap<String, oneshot::Sender<NextTask>>,
    /// The sites whose link is being watched.
    watched: HashSet<String>,
    /// Work on the output folder, which must be over before the folder is cleaned up.
    disk_work: TaskTracker,
    /// Cancelled when the machine has ended, which ends the work in the background.
    ended: CancellationToken,
}

impl Driver {
    pub(super) fn new(machine: Machine, start: Checkpoint, parts: Parts) -> Self {
        Self {
            machine,
            parts,
            checkpoint: start,
            step: None,
            offered: None,
            asking: HashMap::new(),
            watched: HashSet::new(),
            disk_work: TaskTracker::new(),
            ended: CancellationToken::new(),
        }
    }

    /// Runs the job to its end. However that comes, the sites are told.
    pub(super) async fn run(
        mut self,
        mut inputs: mpsc::UnboundedReceiver<Input>,
        stop: &CancellationToken,
    ) -> Result<(), Failure> {
        let mut is_stopping = false;
        let outcome = loop {
            if let Some(outcome) = self.carry_out_actions().await {
                break outcome;
            }
            let deadline = self.machine.next_deadline();
            tokio::select! {
                biased;
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    self.handle(Event::Stop { cause: "interrupted".into() });
                }
                Some(()) = wait_until(deadline) => self.handle(Event::Tick),
                Some(input) = inputs.recv() => self.take(input),
            }
        };
        // First, since disk work may be waiting for a handler that is waiting for us.
        drop(inputs);
        self.ended.cancel();
        self.disk_work.close();
        self.disk_work.wait().await;
        outcome
    }

    fn handle(&mut self, event: Event) {
        self.machine.handle(Instant::now(), event);
    }

    fn handle_site(&mut self, site: &str, event: SiteEvent) {
        self.handle(Event::Site {
            site: site.into(),
            event,
        });
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle(event),
            Input::Heartbeat {
                site,
                instance,
                reply: channel,
            } => {
                self.handle_site(&site, SiteEvent::Heartbeat { instance });
                reply(channel, self.machine.is_in_job(&site));
                if self.watched.insert(site.clone()) {
                    self.watch_link(site);
                }
            }
            // The site has a newer link already, whose heartbeat may have come before this input.
            Input::LinkEnded { site } if self.parts.commander.cell.is_connected(&site) => {
                self.watch_link(site)
            }
            Input::LinkEnded { site } => {
                self.watched.remove(&site);
                self.handle_site(&site, SiteEvent::LinkLost);
            }
            Input::AskTask {
                site,
                reply: channel,
            } => {
                self.handle_site(&site, SiteEvent::AskedForTask);
                self.asking.insert(site, channel);
            }
            Input::CheckTask {
                site,
                task_id,
                reply: channel,
            } => {
                let data = self
                    .step_of(&task_id)
                    .filter(|data| self.machine.awaits(&site, data.step));
                reply(
                    channel,
                    data.map(|data| Awaited {
                        step: data.step,
                        model: data.model.clone(),
                        given_up: data.given_up.clone(),
                        latest_weight: self.parts.recorder.tally().given_weight(&site),
                    }),
                );
            }
            Input::Result {
                site,
                task_id,
                answer,
                reply: channel,
            } => {
                self.offer_result(site, &task_id, answer);
                reply(channel, ());
            }
            Input::ModelSent { bytes } => {
                if let Some(data) = &mut self.step {
                    data.traffic.sent += bytes;
                }
            }
            Input::Weight { site, weight } => {
                self.parts.recorder.tally().note_weight(&site, weight)
            }
            Input::Snapshot(channel) => _ = reply(channel, self.snapshot()), // whoever asked may have given up
            Input::Averaged(checkpoint) => {
                self.checkpoint = checkpoint;
                self.handle(Event::Averaged);
            }
        }
    }

    fn snapshot(&self) -> Snapshot {
        let Parts {
            study,
            output,
            recorder,
            activity,
            ..
        } = &self.parts;
        let mut sites = self.machine.statuses();
        sites.iter_mut().for_each(|site| activity.refine(site));
        let open = self
            .step
            .as_ref()
            .filter(|_| self.machine.open_step().is_some());
        let tally = recorder.tally();
        Snapshot {
            job: study.job.name.clone(),
            phase: self.machine.phase(),
            round: open.map(|data| data.step.round),
            rounds: study.job.rounds,
            rounds_done: output.progress().rounds_done,
            step_seconds: open.map(StepData::seconds),
            usual_seconds: open.and_then(|data| tally.usual_seconds(data.step.kind)),
            seconds_left: open
                .and_then(|data| tally.seconds_left(&study.plan(), data.step, data.seconds())),
            sites,
            best: output.best().map(|best| BestRound {
                round: best.round,
                metric: best.metric,
                value: best.value,
            }),
            sent_bytes: tally.traffic.sent,
            received_bytes: tally.traffic.received,
        }
    }

    fn step_of(&self, task_id: &str) -> Option<&StepData> {
        self.step.as_ref().filter(|data| data.task_id() == task_id)
    }

    fn offer_result(&mut self, site: String, task_id: &str, answer: Result<Answer, Unusable>) {
        let Some(step) = self.step_of(task_id).map(|data| data.step) else {
            return;
        };
        let update = match &answer {
            Ok(answer) if answer.announcement.is_some() => Update::Announced {
                weight: answer.weight,
                bound_to: answer.bound_to.iter().cloned().collect(),
            },
            // A site that no round has drawn yet cannot have a weight. Its scores are recorded, and do not count.
            Ok(Answer { weight: None, .. })
                if step.kind == StepKind::Evaluate
                    && self.parts.recorder.tally().has_yet_to_weigh_in(&site) =>
            {
                Update::Stored { weight: Some(0.0) }
            }
            Ok(answer) => Update::Stored {
                weight: answer.weight,
            },
            Err(Unusable(cause)) => Update::Unusable {
                cause: cause.clone(),
            },
        };
        self.offered = answer.ok();
        self.handle(Event::Result { site, step, update });
    }

    /// Returns the job's outcome if the machine has ended.
    async fn carry_out_actions(&mut self) -> Option<Result<(), Failure>> {
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Command { site, command } => self.command(site, command),
                Action::ForgetMetrics { site, from_round } => {
                    self.change_metrics(move |log| log.forget(&site, from_round))
                        .await;
                }
                Action::Open(step) => self.open_step(step),
                Action::Assign { site } => self.assign(&site),
                Action::Dismiss { site } => {
                    if let Some(channel) = self.asking.remove(&site) {
                        reply(channel, NextTask::Over);
                    }
                }
                Action::Accept { site } => self.accept(site).await,
                Action::CancelSend { site } => self.parts.senders.cancel(&site),
                Action::Mask { sites } => {
                    if let Some(data) = &mut self.step {
                        data.begin_masking(&sites);
                    }
                }
                Action::Average { sites } => self.average(&sites),
                Action::Commit { sites } => self.commit(&sites),
                Action::Publish => self.publish(),
                Action::Say(notice) => self.say(&notice),
                Action::End(outcome) => return Some(outcome),
            }
        }
        self.offered = None;
        None
    }

    fn say(&mut self, notice: &Notice) {
        if let (Notice::LeftOut { site, cause }, Some(data)) = (notice, &mut self.step) {
            data.left_out.insert(site.clone(), first_line(cause));
        }
        let job = &self.parts.study.job;
        match notice {
            Notice::Started { .. } if job.requirement().iter().next().is_some() => {
                tracing::info!("{notice}, with a lease on {}", job.requirement())
            }
            _ if notice.is_warning() => tracing::warn!("{notice}"),
            _ => tracing::info!("{notice}"),
        }
    }

    /// Runs `work` until the job ends, and takes what it returns as an input.
    fn spawn(&self, work: impl Future<Output = Input> + Send + 'static) {
        let inbox = self.parts.inbox.clone();
        let work = async move { inbox.send(work.await) };
        tokio::spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    /// Runs `work` to its end, and takes what it returns as an input. A failure stops the job.
    fn spawn_disk_work(&self, work: impl Future<Output = Result<Input>> + Send + 'static) {
        let inbox = self.parts.inbox.clone();
        self.disk_work.spawn(async move {
            match work.await {
                Ok(input) => inbox.send(input),
                Err(error) => inbox.stop(error),
            }
        });
    }

    fn watch_link(&self, site: String) {
        let cell = self.parts.commander.cell.clone();
        self.spawn(async move {
            cell.disconnected(&site).await;
            Input::LinkEnded { site }
        });
    }

    fn command(&self, site: String, command: Command) {
        let commander = self.parts.commander.clone();
        self.spawn(async move {
            let event = SiteEvent::Replied(commander.give(&site, command).await);
            Input::Event(Event::Site { site, event })
        });
    }

    /// Waits for the change, so that it is made before the next action.
    async fn change_metrics(
        &mut self,
        change: impl FnOnce(&MetricsLog) -> Result<()> + Send + 'static,
    ) {
        let log = self.parts.metrics.clone();
        if let Err(error) = blocking(move || change(&log)).await {
            self.parts.inbox.stop(error);
        }
    }

    fn open_step(&mut self, step: Step) {
        let output = &self.parts.output;
        let model = if step.kind == StepKind::DeliverBest {
            output.best_checkpoint()
        } else {
            Ok(self.checkpoint.model.clone())
        };
        let before = self.step.take();
        match model {
            Ok(model) => {
                self.step = Some(StepData::open(step, model, before, output.local_sources()))
            }
            Err(error) => self.parts.inbox.stop(error),
        }
    }

    fn assign(&mut self, site: &str) {
        let (Some(data), Some(channel)) = (&self.step, self.asking.remove(site)) else {
            return;
        };
        let task = data.task_for(site, &self.parts.study);
        if reply(channel, NextTask::Ready(Box::new(task))) && data.step.kind != StepKind::Mask {
            self.parts.senders.send(
                site,
                data.task_id(),
                data.model.clone(),
                data.previous.clone(),
            );
        }
    }

    async fn accept(&mut self, site: String) {
        let (Some(data), Some(answer)) = (&mut self.step, self.offered.take()) else {
            return;
        };
        let Step { round, kind } = data.step;
        let scores = answer.scores.clone();
        data.accept(site.clone(), answer, self.parts.activity.timing(&site));
        if kind == StepKind::Train && !scores.is_empty() {
            self.change_metrics(move |log| log.append_scores(&site, round, &scores))
                .await;
        }
    }

    fn average(&mut self, sites: &[String]) {
        let Some(data) = &mut self.step else { return };
        if !data.step.kind.makes_a_model() {
            return self.parts.inbox.tell(Event::Averaged); // scores are averaged as they are recorded
        }
        let aggregation = Aggregation {
            round: data.step.round,
            start: self.checkpoint.clone(),
            answers: data.begin_aggregating(sites),
        };
        let study = self.parts.study.clone();
        let output = self.parts.output.clone();
        let ended = self.ended.clone();
        self.spawn_disk_work(blocking(move || {
            match aggregation.write(&study, &output, &ended) {
                Err(Error::Refused {
                    input: site, cause, ..
                }) => {
                    let cause = aggregation.with_remedy(&study, &site, cause);
                    Ok(Input::Event(Event::UpdateRefused { site, cause }))
                }
                written => Ok(Input::Averaged(written?)),
            }
        }));
    }

    fn commit(&mut self, sites: &[String]) {
        let Some(data) = &mut self.step else { return };
        let closed = data.close(sites, self.checkpoint.clone());
        let results = self.parts.results.clone();
        let recorder = self.parts.recorder.clone();
        self.spawn_disk_work(async move {
            results.clear().await;
            let progress = blocking(move || recorder.commit(closed)).await?;
            Ok(Input::Event(Event::Committed(progress)))
        });
    }

    fn publish(&self) {
        let output = self.parts.output.clone();
        self.spawn_disk_work(blocking(move || {
            output.publish().map(|()| Input::Event(Event::Published))
        }));
    }
}

/// Returns `None` at once if there is no deadline.
async fn wait_until(deadline: Option<Instant>) -> Option<()> {
    sleep_until(deadline?.into()).await;
    Some(())
}
