//! The one task that owns the machine. It feeds it events and carries out its actions, and decides nothing itself.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use fedferry_job::proto::task::{Fingerprints, NextTask, Task};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{blocking, spawn};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep_until;
use tokio_util::sync::CancellationToken;

use super::commander::Commander;
use super::inbox::{Event, Inbox, Input, reply};
use super::line::Place;
use super::machine::{
    Action, Claim, Command, JobError, Machine, Notice, Report, SiteEvent, Usable,
};
use super::metrics::MetricsLog;
use super::request::Request;
use super::snapshot::{Phase, Snapshot};
use super::step::SiteResult;
use super::steps::Observer;
use super::transfers::Transfers;

pub(super) struct Driver {
    pub(super) machine: Machine<Arc<Request>, SiteResult>,
    pub(super) spec: Arc<JobSpec>,
    pub(super) inbox: Inbox,
    /// To the workflow.
    pub(super) reports: mpsc::UnboundedSender<Report<SiteResult>>,
    pub(super) observer: Arc<dyn Observer>,
    pub(super) commander: Arc<Commander>,
    pub(super) transfers: Transfers,
    pub(super) metrics: Arc<MetricsLog>,
    /// The requests for a task that are being held, by site, each with the models that its site has.
    pub(super) asking: HashMap<String, (oneshot::Sender<NextTask>, Fingerprints)>,
    /// Cancelled when the machine has ended, which ends the work in the background.
    pub(super) ended: CancellationToken,
    pub(super) place: Place,
    /// What the job's turn waits for.
    pub(super) behind: Option<String>,
    /// Whether it has shown the sites its app out of turn.
    pub(super) has_asked_ahead: bool,
    /// Whether someone has stopped it before it could fail.
    pub(super) is_stopped: bool,
}

impl Driver {
    /// Runs the job to its end. However that comes, the sites are told.
    pub(super) async fn run(
        mut self,
        mut inputs: mpsc::UnboundedReceiver<Input>,
        stop: &CancellationToken,
    ) -> Result<(), JobError> {
        let _ends = self.ended.clone().drop_guard();
        let mut is_stopping = false;
        let mut later = None;
        loop {
            self.stand_in_line();
            if let Some(outcome) = self.carry_out_actions().await {
                self.inbox.leave_last(self.snapshot(outcome.as_ref().err()));
                return outcome;
            }
            if let Some(input) = later.take() {
                self.take(input).await;
                continue;
            }
            let deadline = self.machine.next_deadline();
            tokio::select! {
                biased;
                () = stop.cancelled(), if !is_stopping => {
                    is_stopping = true;
                    self.stop_on_request("interrupted".into());
                }
                Some(()) = wait_until(deadline) => self.handle(Event::Tick),
                Some(input) = inputs.recv() => later = self.take_waiting(input, &mut inputs).await,
                () = self.place.changed(), if self.machine.awaits_turn() => {}
            }
        }
    }

    fn stand_in_line(&mut self) {
        let claim = self.machine.claim();
        self.behind.take_if(|_| claim != Claim::Resources);
        self.place.claim(claim);
        if !self.machine.awaits_turn() {
            return;
        }
        self.behind = self.place.take_turn().err();
        if let Some(behind) = &self.behind {
            if std::mem::replace(&mut self.has_asked_ahead, true) {
                return;
            }
            // The sites hold nothing for it then. But their operators can approve it meanwhile, and a job that
            // could never start fails now.
            tracing::info!("waiting for {behind}");
        }
        self.handle(Event::Turn);
    }

    fn handle(&mut self, event: Event) {
        self.machine.handle(Instant::now(), event);
    }

    fn stop_on_request(&mut self, cause: String) {
        self.is_stopped |= self.machine.failure().is_none();
        self.handle(Event::Stop { cause });
    }

    fn handle_site(&mut self, site: &str, event: SiteEvent) {
        self.handle(Event::Site {
            site: site.into(),
            event,
        });
    }

    /// Takes `first` and, if it is routine, all such inputs that wait behind it. Returns the one that comes after them.
    async fn take_waiting(
        &mut self,
        first: Input,
        inputs: &mut mpsc::UnboundedReceiver<Input>,
    ) -> Option<Input> {
        if !first.is_routine() {
            self.take(first).await;
            return None;
        }
        let mut next = Some(first);
        for _ in 0..self.spec.sites.len() {
            let Some(input) = next.take_if(|input| input.is_routine()) else {
                break;
            };
            self.note_or_take(input).await;
            next = inputs.try_recv().ok();
        }
        self.machine.settle();
        next
    }

    async fn take(&mut self, input: Input) {
        let is_routine = input.is_routine();
        self.note_or_take(input).await;
        if is_routine {
            self.machine.settle();
        }
    }

    /// After a routine input, the machine has yet to be settled.
    async fn note_or_take(&mut self, input: Input) {
        match input {
            Input::Event(event) => self.handle(event),
            Input::Heartbeat {
                site,
                instance,
                reply: channel,
            } => {
                self.handle_site(&site, SiteEvent::Heartbeat { instance });
                reply(channel, self.machine.is_in_job(&site));
            }
            Input::AskTask {
                site,
                held,
                reply: channel,
            } => {
                self.asking.insert(site.clone(), (channel, held));
                let event = SiteEvent::AskedForTask;
                self.machine
                    .note(Instant::now(), Event::Site { site, event });
            }
            Input::CheckTask {
                site,
                task_id,
                reply: channel,
            } => {
                reply(channel, self.machine.awaited(&site, &task_id).cloned());
            }
            Input::Result {
                site,
                task_id,
                result,
                reply: channel,
            } => {
                if let Ok(usable) = &result {
                    self.log_scores(&site, &task_id, usable).await;
                }
                let id = task_id;
                self.machine
                    .note(Instant::now(), Event::Result { site, id, result });
                reply(channel, ());
            }
            Input::SendAhead { model, after } => self.transfers.send_ahead(&model, &after),
            Input::StopOnRequest { cause } => self.stop_on_request(cause),
            Input::Snapshot(channel) => _ = reply(channel, self.snapshot(self.machine.failure())), // whoever asked may have given up
        }
    }

    /// Before the machine hears of the result, so that they are on file when its step closes.
    async fn log_scores(&self, site: &str, task_id: &str, result: &Usable<SiteResult>) {
        let scores = &result.payload.scores;
        if let Some(request) = self.machine.awaited(site, task_id)
            && request.step.logs_scores
            && !scores.is_empty()
        {
            let (site, round, scores) = (site.to_owned(), request.step.label.round, scores.clone());
            let task_id = task_id.to_owned();
            self.change_metrics(move |log| log.append_scores(&site, &task_id, round, &scores))
                .await;
        }
    }

    fn snapshot(&self, failure: Option<&JobError>) -> Snapshot {
        let mut sites = self.machine.statuses();
        sites.sort_by(|a, b| alphanumeric_sort::compare_str(&a.name, &b.name));
        sites
            .iter_mut()
            .for_each(|site| self.transfers.activity.refine(site));
        let open = self.machine.exchange().zip(self.machine.opened());
        let mut snapshot = Snapshot {
            job: self.spec.name.clone(),
            phase: self.machine.phase(),
            round: open.map(|(exchange, _)| exchange.label.round),
            step_seconds: open.map(|(exchange, since)| {
                exchange.request.seconds_before + since.elapsed().as_secs_f64()
            }),
            sites,
            behind: self.behind.clone(),
            ..Snapshot::default()
        };
        self.observer
            .describe(open.map(|(exchange, _)| &exchange.label), &mut snapshot);
        if let Some(failure) = failure {
            let phase = if self.is_stopped {
                Phase::Stopped
            } else {
                Phase::Failed
            };
            snapshot.end(phase, Some(&failure.to_string()));
        }
        snapshot
    }

    /// Returns the job's outcome if the machine has ended.
    async fn carry_out_actions(&mut self) -> Option<Result<(), JobError>> {
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Command { site, command } => self.command(site, command),
                Action::ForgetMetrics { site, is_done } => self.forget_metrics(site, is_done).await,
                Action::Assign { site } => self.assign(&site),
                Action::Dismiss { site } => {
                    if let Some((channel, _)) = self.asking.remove(&site) {
                        reply(channel, NextTask::Over);
                    }
                }
                Action::CancelSend { site } => self.transfers.cancel(&site),
                Action::Say(notice) => self.say(&notice),
                Action::End(outcome) => return Some(outcome),
            }
        }
        while let Some(report) = self.machine.poll_report() {
            _ = self.reports.send(report); // a workflow that has returned has stopped the job
        }
        None
    }

    fn say(&self, notice: &Notice) {
        match notice {
            Notice::WaitingForResources { .. } if !self.place.may_reserve() => {}
            Notice::Started { site } if self.spec.analysis.is_some() => {
                tracing::info!("{site} has started the analysis")
            }
            Notice::Ended { .. } if self.spec.analysis.is_some() => {}
            Notice::Started { .. } if self.spec.requirement().iter().next().is_some() => {
                tracing::info!("{notice}, with a lease on {}", self.spec.requirement())
            }
            _ if notice.is_warning() => tracing::warn!("{notice}"),
            _ => tracing::info!("{notice}"),
        }
    }

    fn command(&self, site: String, command: Command) {
        let commander = self.commander.clone();
        let inbox = self.inbox.clone();
        let is_turn = self.place.may_reserve();
        let work = async move {
            let outcome = commander.give(&site, command, is_turn).await;
            inbox.tell_of(&site, SiteEvent::Replied(outcome));
        };
        spawn(self.ended.clone().run_until_cancelled_owned(work));
    }

    async fn forget_metrics(&self, site: String, is_done: bool) {
        if let Some(exchange) = self.machine.exchange() {
            let from_round = exchange.label.round + u64::from(is_done);
            self.change_metrics(move |log| log.forget(&site, from_round))
                .await;
        }
    }

    /// Waits for the change, so that it is made before the next action.
    async fn change_metrics(
        &self,
        change: impl FnOnce(&MetricsLog) -> Result<()> + Send + 'static,
    ) {
        let log = self.metrics.clone();
        if let Err(error) = blocking(move || change(&log)).await {
            self.inbox.stop(error);
        }
    }

    fn assign(&mut self, site: &str) {
        if let Some(exchange) = self.machine.exchange()
            && let Some(inputs) = exchange.request.step.sites.get(site)
            && let Some((channel, held)) = self.asking.remove(site)
        {
            let ahead = self.transfers.take_ahead(site, &exchange.request, &held);
            let task = Task {
                sent_ahead: ahead.as_ref().map(|ahead| ahead.id.clone()),
                ..exchange.request.task(inputs)
            };
            if reply(channel, NextTask::Ready(Box::new(task))) {
                self.transfers
                    .send(site, exchange.request.clone(), held, ahead);
            }
        }
    }
}

/// Returns `None` at once if there is no deadline.
async fn wait_until(deadline: Option<Instant>) -> Option<()> {
    sleep_until(deadline?.into()).await;
    Some(())
}
