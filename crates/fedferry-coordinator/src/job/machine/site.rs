//! One site: whether it is in the job, and the commands that bring it in.

use std::time::{Duration, Instant};

use fedferry_admin::{Code, Refusal};
use fedferry_job::proto::outcome::before_quoted_log;
use fedferry_job::support::first_line;

use super::{Action, Command, CommandOutcome, Context, Notice, SiteEvent};
use crate::job::snapshot::{Label, Restarted};

/// Before a site that is back is invited. It may still be reporting the end of its earlier start.
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
/// Between questions to a site whose operator has yet to approve the app. Each is a line in its audit record.
pub(super) const APPROVAL_PAUSE: Duration = Duration::from_secs(3);

pub(super) struct Site {
    pub(super) name: String,
    pub(super) state: SiteState,
    /// Whether it has sent a heartbeat on its present link. Until then its replies carry no token.
    pub(super) is_present: bool,
    /// Whether its request for a task is being held.
    pub(super) is_asking: bool,
    /// Whether it has stopped running the job, and the user has yet to be told.
    pub(super) has_just_left: bool,
    /// Why it trains no more, though it may do other tasks.
    pub(super) withdrawal: Option<String>,
    /// How often its trainer has been started again after a failure.
    restarts: u32,
    /// Why it has stopped running the job, until it starts that again.
    left_for: Option<String>,
    /// For any cause.
    pub(super) restarted: Option<Restarted>,
    instance: Option<String>,
    /// The token of resources that it holds for a job that has not started.
    hold: Option<String>,
    /// The command that it has yet to answer.
    pending: Option<Command>,
}

pub(super) enum SiteState {
    /// It is invited whenever it is present.
    Absent(Absence),
    Running(Run),
    /// The job has failed there, with no `restarts` left. It is invited again once its operator has restarted it.
    Failed {
        cause: String,
    },
    /// Its process has ended for good.
    Gone {
        cause: String,
    },
    /// It has ended the job in good order.
    Done,
}

pub(super) struct Absence {
    pub(super) cause: String,
    /// Until then, an exchange that needs this site waits for it.
    pub(super) awaited_until: Option<Instant>,
    /// Whether the wait starts afresh when the site comes back. It does so once, so a flapping site cannot hold an exchange.
    pub(super) is_wait_renewable: bool,
    /// Whether the user has been told that an exchange waits for it.
    pub(super) is_announced: bool,
    /// Whether its trainer has failed, and is to be started again.
    is_restart: bool,
    pub(super) invitation: Invitation,
    /// Before the next invitation. It doubles with each that fails.
    pause: Duration,
    /// Whether `cause` is that its resources are in use.
    was_busy: bool,
    /// What it has said, while its operator has yet to approve the app.
    pub(super) awaited_approval: Option<String>,
}

/// How far an absent site has come on its way into the job.
pub(super) enum Invitation {
    NotSent,
    DueAt(Instant),
    Reserved,
    Deployed,
    Refused(Refusal),
}

#[derive(Default)]
pub(super) struct Run {
    /// Until it answers, or asks for another task.
    pub(super) busy_with: Option<Busy>,
    /// The id of the exchange from which its result was withdrawn, until it is given a task again.
    pub(super) withdrawn_from: Option<String>,
    pub(super) is_aborted: bool,
    /// While its link is down: when it is given up.
    link_deadline: Option<Instant>,
}

/// The exchange whose request a site was given last.
pub(super) struct Busy {
    pub(super) id: String,
    pub(super) label: Label,
}

impl Absence {
    /// Why the site has turned down its latest invitation, if it has.
    pub(super) fn refusal(&self) -> Option<&str> {
        match &self.invitation {
            Invitation::Refused(refusal) => Some(&refusal.message),
            _ => (self.pause > FIRST_PAUSE).then_some(&self.cause),
        }
    }

    /// Whether that refusal is for lack of free resources.
    pub(super) fn is_busy(&self) -> bool {
        match &self.invitation {
            Invitation::Refused(refusal) => refusal.code == Code::Busy,
            _ => self.was_busy,
        }
    }

    fn new(cause: String) -> Self {
        Self {
            cause,
            awaited_until: None,
            is_wait_renewable: false,
            is_announced: false,
            is_restart: false,
            invitation: Invitation::NotSent,
            pause: FIRST_PAUSE,
            was_busy: false,
            awaited_approval: None,
        }
    }
}

/// The state of a site that has been in the job.
fn absent(cause: String, awaited_until: Option<Instant>) -> SiteState {
    SiteState::Absent(Absence {
        awaited_until,
        is_wait_renewable: true,
        ..Absence::new(cause)
    })
}

impl Site {
    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            state: SiteState::Absent(Absence::new("it has not joined".into())),
            is_present: false,
            is_asking: false,
            has_just_left: false,
            withdrawal: None,
            restarts: 0,
            left_for: None,
            restarted: None,
            instance: None,
            hold: None,
            pending: None,
        }
    }

    pub(super) fn run(&self) -> Option<&Run> {
        match &self.state {
            SiteState::Running(run) => Some(run),
            _ => None,
        }
    }

    pub(super) fn run_mut(&mut self) -> Option<&mut Run> {
        match &mut self.state {
            SiteState::Running(run) => Some(run),
            _ => None,
        }
    }

    pub(super) fn absence(&self) -> Option<&Absence> {
        match &self.state {
            SiteState::Absent(absence) => Some(absence),
            _ => None,
        }
    }

    pub(super) fn is_running(&self) -> bool {
        self.run().is_some()
    }

    pub(super) fn is_gone(&self) -> bool {
        matches!(self.state, SiteState::Gone { .. })
    }

    /// Whether it is absent, and has not been so for too long.
    pub(super) fn may_return(&self) -> bool {
        self.absence()
            .is_some_and(|absence| absence.awaited_until.is_some())
    }

    pub(super) fn is_being_restarted(&self) -> bool {
        self.may_return() && self.absence().is_some_and(|absence| absence.is_restart)
    }

    pub(super) fn owes_reply(&self) -> bool {
        self.pending.is_some()
    }

    /// Why it does not run the job.
    pub(super) fn cause(&self) -> Option<&str> {
        match &self.state {
            SiteState::Running(_) => None,
            SiteState::Absent(Absence { cause, .. })
            | SiteState::Failed { cause }
            | SiteState::Gone { cause } => Some(cause),
            SiteState::Done => Some("it has left the job"),
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        match &self.state {
            SiteState::Running(run) => run.link_deadline,
            SiteState::Absent(absence) => absence.awaited_until,
            _ => None,
        }
    }

    /// When it is to be invited, if nothing but time stands in the way.
    pub(super) fn invitation_due(&self) -> Option<Instant> {
        match self.absence()?.invitation {
            Invitation::DueAt(due) if self.is_present && !self.owes_reply() => Some(due),
            _ => None,
        }
    }

    pub(super) fn set_busy(&mut self, busy: Option<Busy>) {
        if let Some(run) = self.run_mut() {
            run.busy_with = busy;
        }
    }

    pub(super) fn handle(&mut self, event: SiteEvent, context: &mut Context) {
        if self.is_gone() {
            return;
        }
        match event {
            SiteEvent::Registered => {
                self.is_present = false;
                self.on_restart(context);
            }
            SiteEvent::Heartbeat { instance } => self.on_heartbeat(instance, context),
            SiteEvent::LinkLost => self.on_link_lost(context),
            SiteEvent::Quit => {
                self.is_present = false;
                self.lose("it has shut down".into(), context);
            }
            SiteEvent::Gone { cause } => {
                self.has_just_left |= self.is_running();
                self.state = SiteState::Gone { cause };
                self.is_present = false;
                self.hold = None;
                self.pending = None;
            }
            SiteEvent::Barred { cause } => {
                self.has_just_left = true;
                self.state = SiteState::Absent(Absence::new(cause));
                self.is_present = false;
                self.hold = None;
            }
            SiteEvent::Replied(reply) => self.on_reply(reply, context),
            SiteEvent::AskedForTask => {
                self.is_asking = true;
                self.set_busy(None);
            }
            SiteEvent::Withdrawn { cause } => self.withdrawal = Some(cause),
            SiteEvent::JobDone => self.leave(SiteState::Done),
            SiteEvent::JobFailed { cause } => self.on_failure(cause, context),
            SiteEvent::JobLost { cause } => self.lose(cause, context),
        }
    }

    /// Only a running site can leave, so the first cause stays.
    fn leave(&mut self, state: SiteState) {
        if self.is_running() {
            self.state = state;
            self.has_just_left = true;
            self.left_for = self
                .cause()
                .map(|it| first_line(before_quoted_log(it).unwrap_or(it)));
        }
    }

    /// The site is out through no fault of the job's, so it may come back.
    fn lose(&mut self, cause: String, context: &Context) {
        self.leave(absent(cause, Some(context.now + context.config.absence)));
    }

    fn on_failure(&mut self, cause: String, context: &Context) {
        if !self.is_running() || self.restarts >= context.config.restarts {
            return self.leave(SiteState::Failed { cause });
        }
        self.restarts += 1;
        self.leave(SiteState::Absent(Absence {
            awaited_until: Some(context.now + context.config.absence),
            is_restart: true,
            ..Absence::new(cause)
        }));
    }

    fn on_restart(&mut self, context: &Context) {
        match &mut self.state {
            SiteState::Failed { cause } => {
                self.state = absent(
                    std::mem::take(cause),
                    Some(context.now + context.config.absence),
                );
            }
            SiteState::Absent(absence) => {
                absence.pause = FIRST_PAUSE;
                if let Invitation::DueAt(_) = absence.invitation {
                    absence.invitation = Invitation::NotSent;
                }
            }
            _ => self.lose("it was restarted".into(), context),
        }
    }

    fn on_heartbeat(&mut self, instance: String, context: &Context) {
        let is_restarted = self
            .instance
            .as_ref()
            .is_some_and(|known| *known != instance);
        if is_restarted {
            self.on_restart(context);
        }
        if let SiteState::Absent(absence) = &mut self.state
            && (is_restarted || !self.is_present)
            && std::mem::take(&mut absence.is_wait_renewable)
        {
            absence.awaited_until = Some(context.now + context.config.absence);
        }
        self.instance = Some(instance);
        self.is_present = true;
        if let Some(run) = self.run_mut() {
            run.link_deadline = None;
        }
    }

    fn on_link_lost(&mut self, context: &mut Context) {
        self.is_present = false;
        self.is_asking = false;
        self.wait_for_link(context);
    }

    fn wait_for_link(&mut self, context: &mut Context) {
        if let Some(run) = self.run_mut()
            && run.link_deadline.is_none()
        {
            let limit = context.config.absence;
            run.link_deadline = Some(context.now + limit);
            context.say(Notice::LinkDown {
                site: self.name.clone(),
                limit,
            });
        }
    }

    fn on_reply(&mut self, reply: CommandOutcome, context: &mut Context) {
        let site = self.name.clone();
        if matches!(self.pending, Some(Command::Reserve | Command::Deploy)) {
            self.note_approval(&reply, context);
        }
        match (self.pending.take(), reply) {
            (Some(Command::Reserve), CommandOutcome::Held { token }) => {
                self.hold = Some(token);
                self.set_invitation(Invitation::Reserved);
            }
            (Some(Command::Deploy), CommandOutcome::Held { token }) => {
                self.hold = Some(token);
                self.set_invitation(Invitation::Deployed);
            }
            (Some(Command::Reserve | Command::Deploy), CommandOutcome::Refused(refusal)) => {
                self.set_invitation(Invitation::Refused(refusal));
            }
            (Some(Command::Start { .. }), CommandOutcome::Refused(refusal)) => {
                if refusal.code.is_retryable() {
                    self.lose(refusal.message, context);
                } else {
                    self.leave(SiteState::Failed {
                        cause: refusal.message,
                    });
                }
            }
            (Some(Command::Start { .. }), _) => {
                self.hold = None;
                context.say(Notice::Started { site });
            }
            (Some(Command::Abort), CommandOutcome::NotRunning) => self.leave(SiteState::Done),
            (Some(Command::Abort), CommandOutcome::Refused(refusal)) => {
                context.say(Notice::CannotAbort {
                    site,
                    cause: refusal.message,
                });
                self.leave(SiteState::Done);
            }
            // An abort is under way, or a release has ended. A hold that was not released expires.
            _ => {}
        }
    }

    /// A site that waits for its operator is waited for as long as it keeps saying so.
    fn note_approval(&mut self, reply: &CommandOutcome, context: &mut Context) {
        let SiteState::Absent(absence) = &mut self.state else {
            return;
        };
        let reason = match reply {
            CommandOutcome::Refused(refusal) if refusal.code == Code::AwaitsApproval => {
                &refusal.message
            }
            CommandOutcome::Refused(refusal) if !refusal.code.is_retryable() => {
                if absence.awaited_approval.take().is_some() {
                    absence.awaited_until = None;
                }
                return;
            }
            _ => {
                absence.awaited_approval = None;
                return;
            }
        };
        absence.awaited_until = Some(context.now + context.config.absence);
        // The reason names a hash, which changes with the site's `may_vary`.
        if absence.awaited_approval.replace(reason.clone()).as_ref() != Some(reason) {
            context.say(Notice::AwaitsApproval {
                site: self.name.clone(),
                cause: reason.clone(),
            });
        }
    }

    pub(super) fn awaits_approval(&self) -> bool {
        self.absence()
            .is_some_and(|absence| absence.awaited_approval.is_some())
    }

    pub(super) fn set_invitation(&mut self, invitation: Invitation) {
        if let SiteState::Absent(absence) = &mut self.state {
            absence.invitation = invitation;
        }
    }

    /// Does what is due in any phase of the job.
    pub(super) fn advance(&mut self, context: &mut Context) {
        if self
            .deadline()
            .is_some_and(|deadline| deadline <= context.now)
        {
            match &mut self.state {
                SiteState::Absent(absence) => absence.awaited_until = None,
                _ => self.leave(absent(
                    format!("it had no link for {:?}", context.config.absence),
                    None,
                )),
            }
        }
        if !self.is_on_its_way_in() {
            self.release(context);
        }
        if self.is_asking && !self.is_running() {
            self.dismiss(context);
        }
    }

    pub(super) fn is_on_its_way_in(&self) -> bool {
        self.absence().is_some_and(|absence| {
            matches!(
                absence.invitation,
                Invitation::Reserved | Invitation::Deployed
            )
        })
    }

    pub(super) fn dismiss(&mut self, context: &mut Context) {
        self.is_asking = false;
        context.act(Action::Dismiss {
            site: self.name.clone(),
        });
    }

    fn command(&mut self, command: Command, context: &mut Context) {
        self.pending = Some(command.clone());
        context.act(Action::Command {
            site: self.name.clone(),
            command,
        });
    }

    pub(super) fn reserve(&mut self, context: &mut Context) {
        self.set_invitation(Invitation::NotSent);
        self.command(Command::Reserve, context);
    }

    /// Gives up any hold, once the site is free for a command.
    pub(super) fn release(&mut self, context: &mut Context) {
        if !self.owes_reply()
            && let Some(token) = self.hold.take()
        {
            if self.is_on_its_way_in() {
                self.set_invitation(Invitation::NotSent);
            }
            self.command(Command::Release { token }, context);
        }
    }

    /// Aborts a running job, once the site is free for a command. Says whether this call did.
    pub(super) fn abort(&mut self, context: &mut Context) -> bool {
        match &mut self.state {
            SiteState::Running(run) if !run.is_aborted && self.pending.is_none() => {
                run.is_aborted = true;
                self.command(Command::Abort, context);
                true
            }
            _ => false,
        }
    }

    /// Takes a site that holds resources one step further into the job. It may be done with the present exchange.
    pub(super) fn bring_in(&mut self, is_done: bool, context: &mut Context) {
        let (Some(absence), Some(token), None) = (self.absence(), self.hold.clone(), &self.pending)
        else {
            return;
        };
        match absence.invitation {
            Invitation::Reserved => self.command(Command::Deploy, context),
            Invitation::Deployed => {
                // Running from now on, since a trainer may fail sooner than the reply arrives.
                self.state = SiteState::Running(Run::default());
                self.is_asking = false;
                if let Some(cause) = self.left_for.take() {
                    let times = self
                        .restarted
                        .as_ref()
                        .map_or(0, |it| it.times)
                        .saturating_add(1);
                    self.restarted = Some(Restarted { times, cause });
                }
                context.act(Action::ForgetMetrics {
                    site: self.name.clone(),
                    is_done,
                });
                self.command(Command::Start { token }, context);
                if !self.is_present {
                    self.wait_for_link(context);
                }
            }
            _ => {}
        }
    }

    /// Invites a site that is present and not in the job, again and again with longer pauses.
    pub(super) fn invite(&mut self, context: &mut Context) {
        let is_free = self.is_present && !self.owes_reply();
        let SiteState::Absent(absence) = &mut self.state else {
            return;
        };
        if absence.is_restart && !std::mem::replace(&mut absence.is_announced, true) {
            self.has_just_left = false;
            context.say(Notice::Restarting {
                site: self.name.clone(),
                cause: absence.cause.clone(),
                number: self.restarts,
                limit: context.config.restarts,
            });
        }
        match &absence.invitation {
            Invitation::Refused(refusal) if refusal.code == Code::AwaitsApproval => {
                absence.cause.clone_from(&refusal.message);
                absence.invitation = Invitation::DueAt(context.now + APPROVAL_PAUSE);
            }
            Invitation::Refused(refusal) => {
                absence.cause.clone_from(&refusal.message);
                absence.was_busy = refusal.code == Code::Busy;
                absence.pause = (2 * absence.pause).min(LONGEST_PAUSE);
                context.say(Notice::CannotJoinYet {
                    site: self.name.clone(),
                    cause: refusal.message.clone(),
                    pause: absence.pause,
                });
                absence.invitation = Invitation::DueAt(context.now + absence.pause);
            }
            Invitation::NotSent if is_free => {
                absence.invitation = Invitation::DueAt(context.now + absence.pause)
            }
            Invitation::DueAt(due) if is_free && *due <= context.now => self.reserve(context),
            _ => {}
        }
    }
}
