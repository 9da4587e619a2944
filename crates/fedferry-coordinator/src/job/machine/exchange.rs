//! The rules of an exchange: whom it asks, which results count, whom it waits for, and when it closes or fails.
//!
//! - Each of its sites that runs the job is given the request, also one that comes back while the exchange is open.
//! - A site answers once. Whatever is wrong with its result costs that site this exchange, and no more.
//! - A result without a weight is refused once another has one. If none has, all count alike.
//! - Once a quorum of results is in, the others get one grace period. It is not spent on a site that has no link, or
//!   that is still busy with an older exchange.
//! - With too few results, the exchange waits for the sites that run, and for absent ones until the limit for absence.
//!   It fails as soon as those could not make up the quorum.
//! - A site that has withdrawn is not asked to train. If the others are too few, the exchange fails and the job goes on.
//! - At its deadline, it closes with what it has, or fails if that is too little.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::site::{Busy, Site, SiteState};
use super::terms::{
    CloseRule, Exchange, LeastWeighted, Loss, Report, RequiredSites, Terms, Usable, WEIGHTS,
    is_valid_weight,
};
use super::{Action, Context, JobError, Notice, Sites};
use crate::job::snapshot::{Label, Work};

/// Unless the rule says, the grace period is as long again as the exchange has taken, and at least this.
const LEAST_GRACE: Duration = Duration::from_secs(15);

const NO_WEIGHT: &str = "it has no weight, while those of other sites have one; give the number of examples, as in send(model, weight=count) or under NUM_STEPS_CURRENT_ROUND in meta";

pub(super) struct OpenExchange<R, P> {
    pub(super) exchange: Exchange<R>,
    pub(super) opened: Instant,
    pub(super) reports: VecDeque<Report<P>>,
    deadline: Timer,
    grace: Timer,
    stage: Stage,
    /// By site.
    results: BTreeMap<String, ResultStatus<P>>,
    /// Sites whose result has just been refused, of which the user has yet to be told.
    just_refused: Vec<String>,
}

enum Stage {
    Collecting,
    /// The results of these sites have been reported. Others are still taken, since one of these may be refused.
    Reported(BTreeSet<String>),
    Closed,
}

enum ResultStatus<P> {
    /// The payload goes once the exchange has closed, since it may hold a file that the next one writes over.
    Usable {
        weight: Option<f64>,
        payload: Option<P>,
    },
    Unusable {
        cause: String,
    },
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

impl<R, P: Clone> OpenExchange<R, P> {
    pub(super) fn new(mut exchange: Exchange<R>, context: &Context) -> Self {
        let required = exchange.terms.required.take();
        let mut open = Self {
            opened: context.now,
            reports: VecDeque::new(),
            deadline: Timer::start(context.now, exchange.close.deadline),
            grace: Timer::NotBegun,
            stage: Stage::Collecting,
            results: BTreeMap::new(),
            just_refused: Vec::new(),
            exchange,
        };
        if let Some(required) = required {
            open.narrow_to(required);
        }
        open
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
        !self.is_closed() && site.is_running() && self.lacks(site)
    }

    /// Whether it is for this site, which has yet to answer.
    pub(super) fn lacks(&self, site: &Site) -> bool {
        self.is_for(site) && !self.results.contains_key(&site.name)
    }

    pub(super) fn is_for(&self, site: &Site) -> bool {
        self.exchange.sites.contains(&site.name)
    }

    pub(super) fn is_collecting(&self) -> bool {
        matches!(self.stage, Stage::Collecting)
    }

    fn is_closed(&self) -> bool {
        matches!(self.stage, Stage::Closed)
    }

    /// The sites for whose sake the exchange stays open. An absent one is among them only if those that run are too few.
    pub(super) fn held_up_by<'a>(&self, sites: &'a Sites) -> BTreeSet<&'a String> {
        let has_enough = self.has_enough();
        let running = sites.values().filter(|site| self.awaits(site)).count();
        let needs_absent = running < self.needed();
        let is_awaited = |site: &&Site| {
            let may_answer = site.is_running() || (site.may_return() && needs_absent);
            self.deserves_grace(site) || (!has_enough && self.lacks(site) && may_answer)
        };
        let awaited = sites
            .values()
            .filter(is_awaited)
            .filter(|_| self.is_collecting());
        awaited.map(|site| &site.name).collect()
    }

    /// How many more results it needs. Even a quorum may weigh too little.
    fn needed(&self) -> usize {
        let lacking = self
            .exchange
            .close
            .quorum
            .saturating_sub(self.usable().count());
        lacking.max(self.least_weighted().saturating_sub(self.weighted()))
    }

    /// Why the site's result cannot be used, if it cannot.
    pub(super) fn refusal(&self, site: &Site) -> Option<&str> {
        match self.results.get(&site.name)? {
            ResultStatus::Usable { .. } => None,
            ResultStatus::Unusable { cause } => Some(cause),
        }
    }

    pub(super) fn error(&self, cause: String) -> JobError {
        JobError::Exchange {
            exchange: self.exchange.label.to_string(),
            cause,
        }
    }

    pub(super) fn take_result(
        &mut self,
        site: &mut Site,
        result: Result<Usable<P>, String>,
        context: &mut Context,
    ) {
        if !self.awaits(site) {
            return;
        }
        site.set_busy(None);
        match result.and_then(|usable| self.check(&site.name, usable, context)) {
            Ok(usable) => _ = self.results.insert(site.name.clone(), usable),
            Err(cause) => self.refuse(site.name.clone(), &cause),
        }
    }

    fn check(
        &mut self,
        site: &str,
        result: Usable<P>,
        context: &mut Context,
    ) -> Result<ResultStatus<P>, String> {
        let Usable {
            weight,
            required,
            payload,
        } = result;
        if let Some(weight) = weight.filter(|weight| !is_valid_weight(*weight)) {
            let (least, most) = WEIGHTS.into_inner();
            return Err(format!(
                "its weight must be 0, or from {least:e} to {most:e}, not {weight:?}"
            ));
        }
        if let Some(required) = required {
            self.check_required_sites(site, required, context)?;
        }
        Ok(ResultStatus::Usable {
            weight,
            payload: Some(payload),
        })
    }

    /// The first result that requires certain sites has its way if it can, and later ones must agree with it.
    fn check_required_sites(
        &mut self,
        site: &str,
        required: RequiredSites,
        context: &mut Context,
    ) -> Result<(), String> {
        let Exchange {
            sites,
            close,
            terms,
            ..
        } = &self.exchange;
        let wanted = &required.sites;
        let is_possible =
            wanted.contains(site) && wanted.is_subset(sites) && wanted.len() >= close.quorum;
        match &terms.required {
            Some(earlier) if earlier.sites == *wanted => Ok(()),
            // Once results have been reported, it is too late to leave any of them out.
            None if is_possible && self.is_collecting() => {
                for other in sites.difference(wanted) {
                    context.act(Action::CancelSend {
                        site: other.clone(),
                    });
                }
                self.narrow_to(required);
                Ok(())
            }
            _ => Err(required.if_impossible),
        }
    }

    fn narrow_to(&mut self, required: RequiredSites) {
        for other in self.exchange.sites.difference(&required.sites) {
            let cause = required.why_not_others.into();
            self.results
                .insert(other.clone(), ResultStatus::Unusable { cause });
        }
        self.exchange.close.quorum = required.sites.len();
        self.exchange.terms.required = Some(required);
    }

    pub(super) fn reopen_without(&mut self, site: String, cause: &str) {
        if let Stage::Reported(_) = self.stage {
            self.refuse(site, cause);
            self.stage = Stage::Collecting;
        }
    }

    /// Takes back a site's result, unless that has been reported already.
    pub(super) fn discount(&mut self, site: &Site, cause: &str) {
        if self.is_collecting() && self.results.contains_key(&site.name) {
            self.refuse(site.name.clone(), cause);
        }
    }

    /// Beside weights in the thousands, any guess would all but drop such a site, and nobody would know.
    fn refuse_unweighted(&mut self) {
        let (weighted, unweighted): (Vec<_>, Vec<_>) =
            self.usable().partition(|(_, weight)| weight.is_some());
        if weighted.is_empty() {
            return;
        }
        for site in Vec::from_iter(unweighted.into_iter().map(|(site, _)| site.clone())) {
            self.refuse(site, NO_WEIGHT);
        }
    }

    fn refuse(&mut self, site: String, cause: &str) {
        let cause = format!(
            "its {} is refused: {cause}",
            self.exchange.label.result_noun()
        );
        self.just_refused.push(site.clone());
        self.results.insert(site, ResultStatus::Unusable { cause });
    }

    /// Closes it with the results that have been reported.
    pub(super) fn close(&mut self, sites: &Sites, context: &mut Context) {
        let Stage::Reported(counted) = &self.stage else {
            return;
        };
        let mut left_out = BTreeMap::new();
        for site in sites.values() {
            if self.is_for(site) && !counted.contains(&site.name) {
                let cause = self.why_missing(site);
                left_out.insert(site.name.clone(), cause.clone());
                context.say(Notice::LeftOut {
                    site: site.name.clone(),
                    cause,
                });
            }
        }
        self.end(Report::Closed { left_out }, sites, context);
    }

    fn end(&mut self, report: Report<P>, sites: &Sites, context: &mut Context) {
        self.cancel_sends(sites, context);
        self.stage = Stage::Closed;
        for status in self.results.values_mut() {
            if let ResultStatus::Usable { payload, .. } = status {
                *payload = None;
            }
        }
        self.reports.push_back(report);
    }

    /// Stops what may still be on its way to late sites.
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
    ) -> Result<(), JobError> {
        if self.is_collecting() {
            self.leave_out_withdrawn(sites, context);
            self.apply_losses(sites, context);
        }
        self.grace.advance(context.now);
        self.deadline.advance(context.now);
        for site in sites.values_mut() {
            self.admit_and_assign(site, context);
        }
        if self.is_collecting() {
            self.refuse_unweighted();
            if self.has_enough() {
                self.report_when_due(sites, context);
            } else if let Err(cause) = self.wait_for_more(sites, context) {
                self.fail(cause, sites, context)?;
            }
        }
        self.tell_of_changes(sites, context);
        Ok(())
    }

    /// Returns the job's error, unless its terms let the job go on.
    fn fail(
        &mut self,
        cause: String,
        sites: &Sites,
        context: &mut Context,
    ) -> Result<(), JobError> {
        let error = self.error(cause);
        let willing = sites.values().filter(|it| self.is_for(it));
        let willing = willing
            .filter(|it| self.withdrawal_of(it).is_none())
            .count();
        let least = self.exchange.close.quorum.max(self.least_weighted());
        let is_out_of_budget = willing < least && willing < self.exchange.sites.len();
        if !self.exchange.terms.may_fail && !is_out_of_budget {
            self.cancel_sends(sites, context);
            return Err(error);
        }
        let is_missing = |site: &&Site| self.lacks(site) || self.refusal(site).is_some();
        let missing = sites.values().filter(is_missing);
        let left_out = missing.map(|site| (site.name.clone(), self.why_missing(site)));
        let left_out = left_out.collect();
        let report = Report::Failed {
            error,
            left_out,
            is_out_of_budget,
        };
        self.end(report, sites, context);
        Ok(())
    }

    fn withdrawal_of<'a>(&self, site: &'a Site) -> Option<&'a String> {
        let trains = self.exchange.label.work == Work::Training;
        site.withdrawal.as_ref().filter(|_| trains)
    }

    fn leave_out_withdrawn(&mut self, sites: &Sites, context: &mut Context) {
        for site in sites.values() {
            if let Some(cause) = self
                .withdrawal_of(site)
                .filter(|_| self.lacks(site))
                .cloned()
            {
                let site = site.name.clone();
                self.results
                    .insert(site.clone(), ResultStatus::Unusable { cause });
                context.act(Action::CancelSend { site });
            }
        }
    }

    /// What its terms make of sites that have gone.
    fn apply_losses(&mut self, sites: &mut Sites, context: &mut Context) {
        let Terms {
            needs_presence,
            ends_at_loss,
            ..
        } = self.exchange.terms;
        let is_lost = |site: &&Site| match ends_at_loss {
            Some(Loss::BeforeAnswer) => self.lacks(site) && !site.is_running(),
            Some(Loss::OfAnySite) => self.is_for(site) && !site.is_running(),
            None => false,
        };
        if let Some(lost) = sites.values().find(is_lost) {
            let report = Report::Lost {
                site: lost.name.clone(),
            };
            return self.end(report, sites, context);
        }
        let is_away = |site: &&mut Site| needs_presence && !(site.is_running() && site.is_present);
        for site in sites.values_mut().filter(is_away) {
            if let Some(ResultStatus::Usable { .. }) = self.results.get(&site.name) {
                self.results.remove(&site.name);
                if let Some(run) = site.run_mut() {
                    run.withdrawn_from = Some(self.exchange.id.clone());
                }
            }
        }
    }

    fn admit_and_assign(&self, site: &mut Site, context: &mut Context) {
        site.invite(context);
        site.bring_in(!self.lacks(site) || self.is_closed(), context);
        if !site.is_asking || !self.awaits(site) {
            return;
        }
        let Exchange { id, label, .. } = &self.exchange;
        site.is_asking = false;
        site.set_busy(Some(Busy {
            id: id.clone(),
            label: label.clone(),
        }));
        // Only now, since until it asks it may just send its result again, without its metrics.
        let withdrawn_from = site.run_mut().and_then(|run| run.withdrawn_from.take());
        if withdrawn_from.as_ref() == Some(id) {
            context.act(Action::ForgetMetrics {
                site: site.name.clone(),
                is_done: false,
            });
        }
        context.act(Action::Assign {
            site: site.name.clone(),
        });
    }

    /// The sites whose results can count, each with its weight.
    fn usable(&self) -> impl Iterator<Item = (&String, Option<f64>)> {
        self.results
            .iter()
            .filter_map(|(site, status)| match status {
                ResultStatus::Usable { weight, .. } => Some((site, *weight)),
                ResultStatus::Unusable { .. } => None,
            })
    }

    fn has_enough(&self) -> bool {
        self.usable().count() >= self.exchange.close.quorum
            && self.weighted() >= self.least_weighted()
    }

    fn weighted(&self) -> usize {
        self.usable()
            .filter(|(_, weight)| *weight != Some(0.0))
            .count()
    }

    fn least_weighted(&self) -> usize {
        self.exchange
            .terms
            .least_weighted
            .map_or(1, |least| least.count)
    }

    fn report_when_due(&mut self, sites: &Sites, context: &Context) {
        if self.grace == Timer::NotBegun {
            let taken = context.now.saturating_duration_since(self.opened);
            let span = self.exchange.close.grace.unwrap_or(taken.max(LEAST_GRACE));
            self.grace = Timer::start(context.now, span);
        }
        let is_time_up = self.grace == Timer::Over || self.deadline == Timer::Over;
        if !is_time_up && sites.values().any(|site| self.deserves_grace(site)) {
            return;
        }
        let usable = self
            .results
            .iter()
            .filter_map(|(site, status)| match status {
                ResultStatus::Usable { payload, .. } => Some((site.clone(), payload.clone()?)),
                ResultStatus::Unusable { .. } => None,
            });
        let results: BTreeMap<_, _> = usable.collect();
        self.stage = Stage::Reported(results.keys().cloned().collect());
        self.reports.push_back(Report::Enough {
            results,
            opened: self.opened,
        });
    }

    fn deserves_grace(&self, site: &Site) -> bool {
        let is_at_work = site.is_running() && self.older_task(site).is_none();
        self.lacks(site) && site.is_present && (is_at_work || site.is_being_restarted())
    }

    /// The earlier exchange that a site is still busy with.
    pub(super) fn older_task<'a>(&self, site: &'a Site) -> Option<&'a Label> {
        let busy = site.run()?.busy_with.as_ref()?;
        (busy.id != self.exchange.id).then_some(&busy.label)
    }

    /// Fails with the cause, unless the sites that may still answer could make up enough.
    fn wait_for_more(&self, sites: &mut Sites, context: &mut Context) -> Result<(), String> {
        let CloseRule {
            quorum, deadline, ..
        } = self.exchange.close;
        if self.deadline == Timer::Over {
            let lacking = self.causes(sites, |site| self.lacks(site)).join("\nand ");
            return Err(format!(
                "its deadline of {deadline:?} has passed, and it lacks {lacking}"
            ));
        }
        let lacking = quorum.saturating_sub(self.usable().count());
        let needed = self.needed();
        let running = sites.values().filter(|site| self.awaits(site)).count();
        let absent = sites
            .values()
            .filter(|site| site.may_return() && self.lacks(site))
            .count();
        if running + absent < needed {
            return Err(match self.exchange.terms.least_weighted {
                _ if lacking > 0 => self
                    .causes(sites, |site| self.lacks(site) && !site.is_running())
                    .join("\n"),
                Some(LeastWeighted { count, needed_by }) => {
                    format!(
                        "{needed_by} needs {count} sites with a weight above 0, and it has {}",
                        self.weighted()
                    )
                }
                None => "the weights add up to 0; at least one must be above 0".into(),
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
                exchange: self.exchange.label.to_string(),
                site: site.name.clone(),
                cause: absence.cause.clone(),
                limit: until.saturating_duration_since(context.now),
            });
        }
    }

    /// Each site whose result was refused or that `is_missing` picks, with its cause.
    fn causes(&self, sites: &Sites, is_missing: impl Fn(&Site) -> bool) -> Vec<String> {
        let required = self.exchange.terms.required.as_ref();
        sites
            .values()
            .filter(|site| self.refusal(site).is_some() || is_missing(site))
            .map(|site| format!("{}: {}", site.name, self.why_missing(site)))
            .chain(required.map(|required| required.why.into()))
            .collect()
    }

    /// Why a site's result does not count.
    fn why_missing(&self, site: &Site) -> String {
        if let Some(cause) = self.refusal(site).or(site.cause()) {
            cause.into()
        } else if !site.is_present {
            "its link is down".into()
        } else if let Some(older) = self.older_task(site) {
            format!("it is still busy with {older}")
        } else {
            "its result is late".into()
        }
    }

    /// Warns of what the exchange survives. One that fails names its causes itself.
    fn tell_of_changes(&mut self, sites: &mut Sites, context: &mut Context) {
        for site in std::mem::take(&mut self.just_refused) {
            if self.is_collecting() {
                context.say(Notice::ResultRefused { site });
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
