//! Secure aggregation at the coordinator: a masked step is two exchanges.
//!
//! - The first closes by the step's own rule, but with announcements in place of updates. One counts only while its site
//!   is there, since the site's key goes with its job.
//! - The second sends the roster, and needs the masked update of every site in it.
//! - If one of those leaves the job first, both are repeated for just those sites, which have stored their updates.
//! - A site says if it has added to a sum of this model before. The step then ends with the same sites, or without it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use fedferry_job::proto::secure::{Announced, MASK, Roster};
use fedferry_job::proto::task::TaskResult;
use fedferry_job::support::blocking;
use fedferry_tensor::{Error, masks};
use tokio_util::sync::CancellationToken;

use super::{Ended, Steps};
use crate::job::machine::{CloseRule, LeastWeighted, RequiredSites, Terms};
use crate::job::request::Request;
use crate::job::snapshot::{Label, Work};
use crate::job::step::{
    Collect, Combine, Each, Inputs, Judge, Results, SiteResult, SiteResults, Step,
};

const NAMES_SHOWN: usize = 20;

pub(super) async fn run<C: Combine>(
    steps: &mut Steps,
    step: Step,
    combine: C,
) -> Result<(Results, C::Combined)> {
    let combine = Arc::new(combine);
    let mut earlier_roster = None;
    loop {
        let announcing = Request {
            expects_models: false,
            read_required: required_by,
            ..Request::new(step.clone())
        };
        let terms = terms_of_announcing(earlier_roster);
        let (announced, ()) = steps
            .exchange(announcing, terms, Arc::new(Each))
            .await?
            .closed()?;

        let roster: BTreeSet<_> = announced.sites.keys().cloned().collect();
        let masking = Request {
            seconds_before: announced.seconds,
            ..Request::new(masking_step(steps, &step, &announced)?)
        };
        let with_announced = Arc::new(WithAnnounced {
            announced: announced.sites.clone(),
            combine: combine.clone(),
        });
        match steps
            .exchange(masking, terms_of_masking(roster.clone()), with_announced)
            .await?
        {
            Ended::Closed(masked, combined) => return Ok((join(announced, &masked), combined)),
            Ended::Lost {
                site,
                may_return: true,
            } => tracing::warn!(
                "{} has lost {site} after its roster was sent, and is repeated with the same sites and their stored updates",
                step.label
            ),
            Ended::Lost { .. } => {} // the next exchange fails, and names the cause
        }
        // Each site sends the step's metrics again with its stored update.
        let (metrics, sites, round) = (steps.metrics.clone(), roster.clone(), step.label.round);
        blocking(move || {
            sites
                .iter()
                .try_for_each(|site| metrics.forget(site, round))
        })
        .await?;
        earlier_roster = Some(roster);
    }
}

pub(in crate::job) fn terms_of_announcing(earlier_roster: Option<BTreeSet<String>>) -> Terms {
    Terms {
        least_weighted: Some(LeastWeighted {
            count: masks::Roster::LEAST,
            needed_by: "secure aggregation",
        }),
        needs_presence: true,
        required: earlier_roster.map(sum_of),
        ..Terms::default()
    }
}

pub(in crate::job) fn terms_of_masking(roster: BTreeSet<String>) -> Terms {
    Terms {
        ends_at_loss: true,
        required: Some(sum_of(roster)),
        ..Terms::default()
    }
}

pub(in crate::job) fn sum_of(sites: BTreeSet<String>) -> RequiredSites {
    let names = sites.iter().take(NAMES_SHOWN);
    let names: Vec<_> = names.map(|name| format!("{name:.64}")).collect();
    RequiredSites {
        sites,
        why: "The round can end only with all the sites of its roster, since two sums that differ by one site reveal that site",
        why_not_others: "the others have added to a sum of this model without it",
        if_impossible: format!(
            "for this model and app, or this dataset, it has added to a sum of {}, and may add to no other, since two sums that differ by one site reveal that site; run it with just those sites, or ask its operator to lift that with `fedferry forget`",
            names.join(", ")
        ),
    }
}

fn required_by(result: &SiteResult) -> Result<Option<RequiredSites>, String> {
    let announced = Announced::decode(&result.from_site).ok_or("it has announced no key")?;
    let sites = BTreeSet::from_iter(announced.required_sites);
    Ok((!sites.is_empty()).then(|| sum_of(sites)))
}

fn masking_step(steps: &Steps, step: &Step, announced: &Results) -> Result<Step> {
    let announcement_of =
        |result: &SiteResult| Some(Announced::decode(&result.from_site)?.announcement);
    let announcements = announced
        .sites
        .values()
        .map(announcement_of)
        .collect::<Option<_>>();
    let roster = Roster {
        announcements: announcements.context("an announcement is missing")?,
        revoked: steps.revoked.borrow().as_ref().map(|list| list.pem.clone()),
    };
    let sites = announced.sites.keys();
    let sites: BTreeMap<_, _> = sites
        .map(|site| (site.clone(), Inputs::default()))
        .collect();
    Ok(Step {
        task: MASK.into(),
        label: Label {
            work: match step.label.work {
                Work::Analysing => Work::Analysing,
                _ => Work::Sending,
            },
            ..step.label.clone()
        },
        total_rounds: step.total_rounds,
        for_sites: roster.encode(),
        outputs: step.outputs.clone(),
        collect: Collect::Plain,
        close: CloseRule {
            quorum: sites.len(),
            grace: Some(Duration::MAX),
            deadline: step.close.deadline,
        },
        logs_scores: false,
        may_fail: step.may_fail,
        judge: Arc::new(Unreadable {
            has_model: !step.outputs.is_empty(),
        }),
        sites,
    })
}

/// A masked update shows nothing that could be judged.
struct Unreadable {
    /// Otherwise what is masked is among the site's own values.
    has_model: bool,
}

impl Judge for Unreadable {
    fn judge(&self, _: &str, sent: &TaskResult, _: &mut SiteResult) -> Result<Option<f64>, String> {
        if sent.params.is_some() != self.has_model || !sent.models.is_empty() {
            return Err("it is not one masked update".into());
        }
        Ok(None)
    }
}

/// Combines masked updates as if each had come with its site's announcement, which has its weight and scores.
struct WithAnnounced<C> {
    announced: SiteResults,
    combine: Arc<C>,
}

impl<C: Combine> Combine for WithAnnounced<C> {
    type Combined = C::Combined;

    fn combine(
        &self,
        masked: &SiteResults,
        ended: &CancellationToken,
    ) -> Result<C::Combined, Error> {
        let mut results = self.announced.clone();
        for (result, masked) in results.values_mut().zip(masked.values()) {
            result.models.clone_from(&masked.models);
            result.from_site.clone_from(&masked.from_site);
        }
        self.combine.combine(&results, ended)
    }
}

/// The results of both exchanges, as those of one step.
fn join(mut announced: Results, masked: &Results) -> Results {
    announced.seconds += masked.seconds;
    announced.traffic += masked.traffic;
    if let Some(timing) = &mut announced.timing {
        timing.aggregating = masked.timing.as_ref().map_or(0.0, |it| it.aggregating);
        timing.up += masked.seconds - timing.aggregating;
    }
    announced
}
