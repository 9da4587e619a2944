//! What secure aggregation adds to the rules of a step.
//!
//! - A round's training closes by the usual rules, but with announcements in place of updates. One counts only while its
//!   site is there, since the site's key goes with its job.
//! - A second step then needs the masked update of every site in the roster.
//! - If one of those leaves the job first, the training is opened again for just those sites, which have their updates.
//! - A site says if it has added to a sum of this model before. The round then ends with the same sites, or without it.

use std::collections::BTreeSet;

use super::{Answer, OpenStep};
use crate::coordinator::machine::site::Site;
use crate::coordinator::machine::{Action, Context, Notice, Sites};
use crate::coordinator::plan::{Step, StepKind};

pub(super) const NO_OTHER_SITES: &str = "The round can end only with all the sites of its roster, since two sums that differ by one site reveal that site";
const NAMES_SHOWN: usize = 20;

impl OpenStep {
    pub(super) fn send_roster(
        &mut self,
        roster: Vec<String>,
        sites: &mut Sites,
        context: &mut Context,
    ) {
        self.leave_out_others(&roster, sites, context);
        let step = Step {
            kind: StepKind::Mask,
            ..self.step
        };
        let members: BTreeSet<_> = roster.iter().cloned().collect();
        *self = Self {
            quorum: members.len(),
            bound_to: Some(members.clone()),
            asked: members,
            ..Self::new(step, context)
        };
        context.act(Action::Mask { sites: roster });
        for site in sites.values_mut() {
            self.admit_and_assign(site, context);
        }
    }

    pub(super) fn repeat_if_one_is_lost(&mut self, sites: &Sites, context: &mut Context) {
        if self.step.kind != StepKind::Mask || !self.is_collecting() {
            return;
        }
        let Some(lost) = sites
            .values()
            .find(|site| self.lacks(site) && !site.is_running())
        else {
            return;
        };
        let step = Step::train(self.step.round);
        if lost.may_return() {
            context.say(Notice::Repeating {
                step,
                site: lost.name.clone(),
            });
        }
        let roster = std::mem::take(&mut self.asked);
        for site in &roster {
            forget_metrics(site, step, context);
        }
        context.act(Action::Open(step));
        *self = Self::new(step, context);
        self.narrow_to(roster, context);
    }

    /// Such a site is given the task again if it is back in time.
    pub(super) fn withdraw_lost_announcements(&mut self, sites: &mut Sites) {
        if !self.is_announcing {
            return;
        }
        for site in sites
            .values_mut()
            .filter(|site| !(site.is_running() && site.is_present))
        {
            if let Some(Answer::Usable { .. }) = self.answers.get(&site.name) {
                self.answers.remove(&site.name);
                if let Some(run) = site.run_mut() {
                    run.withdrawn_from = Some(self.step);
                }
            }
        }
    }

    /// For a site that is being given the task. Until then it may just send its announcement again, without its metrics.
    pub(super) fn forget_withdrawn_metrics(&self, site: &mut Site, context: &mut Context) {
        let withdrawn_from = site.run_mut().and_then(|run| run.withdrawn_from.take());
        if withdrawn_from == Some(self.step) {
            forget_metrics(&site.name, self.step, context);
        }
    }

    /// Fails with the cause if the step cannot end with just the sites that `site` is bound to.
    pub(super) fn respect_bond(
        &mut self,
        site: &str,
        bound_to: BTreeSet<String>,
        context: &mut Context,
    ) -> Result<(), String> {
        if bound_to.is_empty() || self.bound_to.as_ref() == Some(&bound_to) {
            return Ok(());
        }
        let is_possible = bound_to.contains(site)
            && bound_to.is_subset(&self.asked)
            && bound_to.len() >= self.quorum;
        if self.bound_to.is_none() && is_possible {
            self.narrow_to(bound_to, context);
            return Ok(());
        }
        let names: Vec<_> = bound_to
            .iter()
            .take(NAMES_SHOWN)
            .map(|name| format!("{name:.64}"))
            .collect();
        Err(format!(
            "for this model and app it has added to a sum of {}, and may add to no other, since two sums that differ by one site reveal that site; run the round with just those sites, or ask its operator to lift that with `fedferry forget`",
            names.join(", ")
        ))
    }

    fn narrow_to(&mut self, roster: BTreeSet<String>, context: &mut Context) {
        for site in self.asked.difference(&roster) {
            let cause = "the others have added to a sum of this model without it".into();
            self.answers
                .insert(site.clone(), Answer::Unusable { cause });
            context.act(Action::CancelSend { site: site.clone() });
        }
        self.quorum = roster.len();
        self.bound_to = Some(roster);
    }
}

/// A site sends a round's metrics again with its stored update.
fn forget_metrics(site: &str, step: Step, context: &mut Context) {
    context.act(Action::ForgetMetrics {
        site: site.into(),
        from_round: step.round,
    });
}
