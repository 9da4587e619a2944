//! The rules of a step, such as a round's training or its evaluation: whom it asks, which results count, whom it waits for, and when it closes or fails.
//!
//! - Every site that runs the job is given the task, also one that comes back while the step is open. A round's
//!   training may be for a sample of the sites.
//! - A site answers once. Whatever is wrong with its update costs that site this step, and no more.
//! - An answer without a weight is refused once another has one. If none has, all count alike.
//! - Once `min_sites` updates are in, the others get one grace period. It is not spent on a site that has no link, or
//!   that is still busy with an older step.
//! - With too few updates, the step waits for the sites that run, and for absent ones until the limit for absence.
//!   It fails as soon as those could not make up `min_sites`.
//! - At the job's `deadline`, the step closes with what it has, or fails if that is too little.

mod masking;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use fedferry_tensor::masks::Roster;

use super::site::{Site, SiteState};
use super::{Action, Context, Failure, Notice, Sites, Update};
use crate::coordinator::plan::{Step, StepKind};

/// Unless the job says, the grace period is as long again as the step has taken, and at least this.
const LEAST_GRACE: Duration = Duration::from_secs(15);
/// Weights other than 0. Within these, no sum of weights or of weighted `f32` values overflows or vanishes.
const WEIGHTS: RangeInclusive<f64> = 1e-100..=1e100;

const NO_WEIGHT: &str = "it has no weight, while those of other sites have one; give the number of examples, as in send(model, weight=count) or under NUM_STEPS_CURRENT_ROUND in meta";

pub(super) struct OpenStep {
    pub(super) step: Step,
    /// The sites that it is for.
    asked: BTreeSet<String>,
    /// How many usable answers it needs.
    quorum: usize,
    /// How many of those must have a weight above 0.
    least_weighted: usize,
    /// Whether it ends with a roster, and not with an average.
    is_announcing: bool,
    /// The only sites that it can end with, once they may have sent masked updates.
    bound_to: Option<BTreeSet<String>>,
    opened: Instant,
    deadline: Timer,
    stage: Stage,
    grace: Timer,
    /// By site.
    answers: BTreeMap<String, Answer>,
    /// Sites whose update has just been refused, of which the user has yet to be told.
    just_refused: Vec<String>,
}

enum Stage {
    Collecting,
    /// The updates of these sites. Others are still taken, since one of these may be refused.
    Averaging(Vec<String>),
    Closed,
}

#[derive(Clone, Copy, PartialEq)]
enum Timer {
    NotBegun,
    Until(Instant),
    Endless,
    Over,
}

impl Timer {
    fn start(now: Instant, span: Duration) -> Self {
        match now.checked_add(span) {
            _ if span.is_zero() => Self::Over,
            Some(end) => Self::Until(end),
            None => Self::Endless,
        }
    }

    fn end(self) -> Option<Instant> {
        match self {
            Self::Until(end) => Some(end),
            _ => None,
        }
    }

    fn advance(&mut self, now: Instant) {
        if self.end().is_some_and(|end| end <= now) {
            *self = Self::Over;
        }
    }
}

enum Answer {
    Usable { weight: Option<f64> },
    Unusable { cause: String },
}

impl OpenStep {
    pub(super) fn new(step: Step, context: &Context) -> Self {
        let Context { now, settings, .. } = context;
        let (asked, quorum) = match step.kind {
            StepKind::Train => (
                settings.sampling.draw(&settings.sites, step.round),
                settings.min_sites,
            ),
            _ => (
                settings.sites.iter().cloned().collect(),
                settings.min_of_all_sites,
            ),
        };
        let is_announcing = settings.is_secure && step.kind == StepKind::Train;
        Self {
            step,
            asked,
            quorum,
            least_weighted: if is_announcing { Roster::LEAST } else { 1 },
            is_announcing,
            bound_to: None,
            opened: *now,
            deadline: Timer::start(*now, settings.deadline),
            stage: Stage::Collecting,
            grace: Timer::NotBegun,
            answers: BTreeMap::new(),
            just_refused: Vec::new(),
        }
    }

    pub(super) fn deadline(&self, sites: &Sites) -> Option<Instant> {
        sites
            .values()
            .filter_map(Site::invitation_due)
            .chain(self.grace.end())
            .chain(self.deadline.end())
            .min()
    }

    /// Whether a result of this site would be taken now.
    pub(super) fn awaits(&self, site: &Site) -> bool {
        !matches!(self.stage, Stage::Closed) && site.is_running() && self.lacks(site)
    }

    /// Whether it is for this site, which has yet to answer.
    pub(super) fn lacks(&self, site: &Site) -> bool {
        self.is_for(site) && !self.answers.contains_key(&site.name)
    }

    pub(super) fn is_for(&self, site: &Site) -> bool {
        self.asked.contains(&site.name)
    }

    pub(super) fn is_collecting(&self) -> bool {
        matches!(self.stage, Stage::Collecting)
    }

    /// Whether this is one of the sites for whose sake the step stays open.
    pub(super) fn is_held_up_by(&self, site: &Site) -> bool {
        let may_answer = self.lacks(site) && (site.is_running() || site.may_return());
        self.is_collecting()
            && if self.has_enough() {
                self.deserves_grace(site)
            } else {
                may_answer
            }
    }

    /// Why the site's answer cannot be used, if it cannot.
    pub(super) fn refusal(&self, site: &Site) -> Option<&str> {
        match self.answers.get(&site.name)? {
            Answer::Usable { .. } => None,
            Answer::Unusable { cause } => Some(cause),
        }
    }

    pub(super) fn take_result(&mut self, site: &mut Site, update: Update, context: &mut Context) {
        if !self.awaits(site) {
            return;
        }
        site.set_busy(None);
        let name = site.name.clone();
        context.act(Action::Accept { site: name.clone() });
        let (weight, bound_to) = match update {
            Update::Stored { weight } => (weight, BTreeSet::new()),
            Update::Announced { weight, bound_to } => (weight, bound_to),
            Update::Unusable { cause } => return self.refuse(name, &cause),
        };
        if let Some(weight) = weight.filter(|weight| *weight != 0.0 && !WEIGHTS.contains(weight)) {
            let (least, most) = WEIGHTS.into_inner();
            let cause =
                format!("its weight must be 0, or from {least:e} to {most:e}, not {weight:?}");
            return self.refuse(name, &cause);
        }
        match self.respect_bond(&name, bound_to, context) {
            Ok(()) => _ = self.answers.insert(name, Answer::Usable { weight }),
            Err(cause) => self.refuse(name, &cause),
        }
    }

    /// Averaging has given up because of this site's update.
    pub(super) fn refuse_update(&mut self, site: String, cause: &str) {
        self.refuse(site, cause);
        self.stage = Stage::Collecting;
    }

    /// Takes back a site's answer, unless that is being averaged already.
    pub(super) fn discount(&mut self, site: &Site, cause: &str) {
        if self.is_collecting() && self.answers.contains_key(&site.name) {
            self.refuse(site.name.clone(), cause);
        }
    }

    /// Beside weights in the thousands, any guess would all but drop such a site, and nobody would know.
    fn refuse_unweighted(&mut self) {
        let has_weight = |answer: &Answer| matches!(answer, Answer::Usable { weight: Some(_) });
        if !self.answers.values().any(has_weight) {
            return;
        }
        let unweighted = self
            .answers
            .iter()
            .filter(|(_, answer)| matches!(answer, Answer::Usable { weight: None }));
        for site in unweighted.map(|(site, _)| site.clone()).collect::<Vec<_>>() {
            self.refuse(site, NO_WEIGHT);
        }
    }

    fn refuse(&mut self, site: String, cause: &str) {
        let what = if self.step.kind.makes_a_model() {
            "update"
        } else {
            "answer"
        };
        self.just_refused.push(site.clone());
        self.answers.insert(
            site,
            Answer::Unusable {
                cause: format!("its {what} is refused: {cause}"),
            },
        );
    }

    /// Closes the step with the average that has been written.
    pub(super) fn commit(&mut self, sites: &Sites, context: &mut Context) {
        let Stage::Averaging(averaged) = &mut self.stage else {
            return;
        };
        let averaged = std::mem::take(averaged);
        self.leave_out_others(&averaged, sites, context);
        self.stage = Stage::Closed;
        context.act(Action::Commit { sites: averaged });
    }

    /// `counted` is sorted by name.
    fn leave_out_others(&self, counted: &[String], sites: &Sites, context: &mut Context) {
        for site in sites.values().filter(|site| self.is_for(site)) {
            if counted.binary_search(&site.name).is_err() {
                context.say(Notice::LeftOut {
                    site: site.name.clone(),
                    cause: self.why_missing(site),
                });
            }
        }
        self.cancel_sends(sites, context);
    }

    /// Stops the models that may still be on their way to late sites.
    pub(super) fn cancel_sends(&self, sites: &Sites, context: &mut Context) {
        for site in sites.values().filter(|site| self.lacks(site)) {
            context.act(Action::CancelSend {
                site: site.name.clone(),
            });
        }
    }

    pub(super) fn advance(
        &mut self,
        sites: &mut Sites,
        context: &mut Context,
    ) -> Result<(), Failure> {
        self.repeat_if_one_is_lost(sites, context);
        self.withdraw_lost_announcements(sites);
        self.grace.advance(context.now);
        self.deadline.advance(context.now);
        for site in sites.values_mut() {
            self.admit_and_assign(site, context);
        }
        if self.is_collecting() {
            self.refuse_unweighted();
            if self.has_enough() {
                self.average_when_due(sites, context);
            } else if let Err(failure) = self.wait_for_more(sites, context) {
                self.cancel_sends(sites, context);
                return Err(failure);
            }
        }
        self.report_changes(sites, context);
        Ok(())
    }

    fn admit_and_assign(&self, site: &mut Site, context: &mut Context) {
        let is_done_with_this = !self.lacks(site) || matches!(self.stage, Stage::Closed);
        site.invite(context);
        site.bring_in(self.step.round + u64::from(is_done_with_this), context);
        if site.is_asking && self.awaits(site) {
            site.is_asking = false;
            site.set_busy(Some(self.step));
            self.forget_withdrawn_metrics(site, context);
            context.act(Action::Assign {
                site: site.name.clone(),
            });
        }
    }

    /// The sites whose updates can be averaged, each with its weight.
    fn usable(&self) -> impl Iterator<Item = (&String, f64)> {
        self.answers
            .iter()
            .filter_map(|(site, answer)| match answer {
                Answer::Usable { weight } => Some((site, weight.unwrap_or(1.0))),
                Answer::Unusable { .. } => None,
            })
    }

    fn has_enough(&self) -> bool {
        self.usable().count() >= self.quorum && self.weighted() >= self.least_weighted
    }

    fn weighted(&self) -> usize {
        self.usable().filter(|(_, weight)| *weight > 0.0).count()
    }

    fn average_when_due(&mut self, sites: &mut Sites, context: &mut Context) {
        if self.grace == Timer::NotBegun {
            let taken = context.now.saturating_duration_since(self.opened);
            let span = context.settings.grace.unwrap_or(taken.max(LEAST_GRACE));
            self.grace = Timer::start(context.now, span);
        }
        if self.grace == Timer::Over
            || self.deadline == Timer::Over
            || !sites.values().any(|site| self.deserves_grace(site))
        {
            let usable: Vec<_> = self.usable().map(|(site, _)| site.clone()).collect();
            if self.is_announcing {
                return self.send_roster(usable, sites, context);
            }
            context.act(Action::Average {
                sites: usable.clone(),
            });
            self.stage = Stage::Averaging(usable);
        }
    }

    fn deserves_grace(&self, site: &Site) -> bool {
        let is_at_work = site.is_running() && self.older_task(site).is_none();
        self.lacks(site) && site.is_present && (is_at_work || site.is_being_restarted())
    }

    /// The earlier step that a site is still busy with.
    fn older_task(&self, site: &Site) -> Option<Step> {
        site.run()?.busy_with.filter(|step| *step < self.step)
    }

    /// Fails unless the sites that may still answer could make up enough.
    fn wait_for_more(&self, sites: &mut Sites, context: &mut Context) -> Result<(), Failure> {
        if self.deadline == Timer::Over {
            return Err(Failure::PastDeadline {
                step: self.step,
                deadline: context.settings.deadline,
                sites: self.causes(sites, |site| self.lacks(site)),
            });
        }
        let usable = self.usable().count();
        // Even enough updates may weigh too little.
        let needed = self
            .quorum
            .saturating_sub(usable)
            .max(self.least_weighted.saturating_sub(self.weighted()));
        let running = sites.values().filter(|site| self.awaits(site)).count();
        let absent = sites
            .values()
            .filter(|site| site.may_return() && self.lacks(site))
            .count();
        if running + absent < needed {
            return Err(if usable >= self.quorum && self.is_announcing {
                Failure::TooFewWeights {
                    step: self.step,
                    count: self.weighted(),
                }
            } else if usable >= self.quorum {
                Failure::NoWeight { step: self.step }
            } else {
                Failure::TooFewResults {
                    step: self.step,
                    sites: self.causes(sites, |site| self.lacks(site) && !site.is_running()),
                }
            });
        }
        if running < needed {
            for site in sites.values_mut().filter(|site| self.lacks(site)) {
                self.announce_wait(site, context);
            }
        }
        Ok(())
    }

    fn announce_wait(&self, site: &mut Site, context: &mut Context) {
        if let SiteState::Absent(absence) = &mut site.state
            && let Some(until) = absence.awaited_until
            && !absence.is_announced
        {
            absence.is_announced = true;
            site.has_just_left = false;
            context.say(Notice::WaitingForAbsent {
                step: self.step,
                site: site.name.clone(),
                cause: absence.cause.clone(),
                limit: until.saturating_duration_since(context.now),
            });
        }
    }

    /// Each site whose answer was refused or that `is_missing` picks, with its cause.
    fn causes(&self, sites: &Sites, is_missing: impl Fn(&Site) -> bool) -> Vec<String> {
        let blamed = sites
            .values()
            .filter(|site| self.refusal(site).is_some() || is_missing(site));
        blamed
            .map(|site| format!("{}: {}", site.name, self.why_missing(site)))
            .chain(
                self.bound_to
                    .as_ref()
                    .map(|_| masking::NO_OTHER_SITES.into()),
            )
            .collect()
    }

    /// Why a site's update is not in the average.
    fn why_missing(&self, site: &Site) -> String {
        if let Some(cause) = self.refusal(site).or(site.cause()) {
            cause.into()
        } else if !site.is_present {
            "its link is down".into()
        } else if let Some(step) = self.older_task(site) {
            format!("it is still busy with {step}")
        } else {
            "its result is late".into()
        }
    }

    /// Warns of what the step survives. A step that fails names its causes itself.
    fn report_changes(&mut self, sites: &mut Sites, context: &mut Context) {
        for site in std::mem::take(&mut self.just_refused) {
            if self.is_collecting() {
                context.say(Notice::UpdateRefused { site });
            }
        }
        for site in sites.values_mut() {
            if std::mem::take(&mut site.has_just_left)
                && let Some(cause) = site.cause()
            {
                context.say(Notice::Left {
                    site: site.name.clone(),
                    cause: cause.into(),
                });
            }
        }
    }
}
