//! What the machine's state looks like from outside.

use super::site::{Site, SiteState as Membership};
use super::step::OpenStep;
use super::{Machine, Phase as Inner};
use crate::coordinator::plan::{Step, StepKind};
use crate::coordinator::snapshot::{Phase, SiteState, SiteStatus};
use crate::support::first_line;

impl Machine {
    pub(crate) fn open_step(&self) -> Option<Step> {
        self.step().map(|open| open.step)
    }

    fn step(&self) -> Option<&OpenStep> {
        match &self.phase {
            Inner::Step(open) => Some(open),
            _ => None,
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        match &self.phase {
            Inner::Launch(_) => Phase::Starting,
            Inner::Step(open) => match open.step.kind {
                StepKind::Train if open.is_collecting() => Phase::Training,
                StepKind::Train | StepKind::Mask => Phase::Aggregating,
                StepKind::Evaluate => Phase::Evaluating,
                StepKind::DeliverBest | StepKind::Deliver => Phase::Delivering,
            },
            Inner::Publishing | Inner::Ending(_) | Inner::Ended => Phase::Finishing,
        }
    }

    /// It knows nothing of transfers, so a site that has a task counts as at work on it.
    pub(crate) fn statuses(&self) -> Vec<SiteStatus> {
        self.sites.values().map(|site| self.status(site)).collect()
    }

    fn status(&self, site: &Site) -> SiteStatus {
        let (state, cause) = self.state_and_cause(site);
        let awaited = match &self.phase {
            Inner::Launch(_) => !matches!(state, SiteState::Ready | SiteState::Failed),
            Inner::Step(open) => open.is_held_up_by(site),
            _ => site.is_running(),
        };
        SiteStatus {
            name: site.name.clone(),
            state,
            cause: cause.as_deref().map(first_line),
            percent: None,
            seconds: None,
            awaited,
        }
    }

    fn state_and_cause(&self, site: &Site) -> (SiteState, Option<String>) {
        let cause = site.cause().map(String::from);
        match &site.state {
            Membership::Running(_) if !site.is_present => {
                (SiteState::Away, Some("its link is down".into()))
            }
            Membership::Running(run) => match (run.busy_with, self.step()) {
                (Some(step), _) => (
                    at_work(step),
                    (self.open_step().is_none_or(|open| step < open))
                        .then(|| format!("it is still busy with {step}")),
                ),
                (None, Some(open)) if open.lacks(site) => (SiteState::Starting, None),
                (None, Some(open)) if !open.is_for(site) => (SiteState::Idle, None),
                (None, Some(open)) => (SiteState::Done, open.refusal(site).map(String::from)),
                (None, None) if self.phase() == Phase::Starting => (SiteState::Starting, None),
                (None, None) => (SiteState::Done, None),
            },
            Membership::Absent(_) if !site.is_present => (SiteState::Away, cause),
            Membership::Absent(absence) if site.awaits_approval() => (
                SiteState::WaitingForApproval,
                absence.awaited_approval.clone(),
            ),
            Membership::Absent(absence) => match absence.refusal() {
                _ if site.is_on_its_way_in() => (SiteState::Starting, None),
                Some(refusal) if absence.is_busy() => {
                    (SiteState::WaitingForResources, Some(refusal.into()))
                }
                Some(refusal) => (SiteState::Away, Some(refusal.into())),
                None if self.phase() == Phase::Starting => (SiteState::Ready, None),
                None => (SiteState::Starting, None),
            },
            Membership::Failed { .. } | Membership::Gone { .. } => (SiteState::Failed, cause),
            Membership::Done => (SiteState::Ended, None),
        }
    }
}

fn at_work(step: Step) -> SiteState {
    match step.kind {
        StepKind::Train => SiteState::Training,
        StepKind::Mask => SiteState::Sending,
        StepKind::Evaluate => SiteState::Evaluating,
        StepKind::DeliverBest | StepKind::Deliver => SiteState::Saving,
    }
}
