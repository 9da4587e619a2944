//! Secure aggregation at the coordinator: a masked step is four exchanges.
//!
//! 1. The sites announce their updates, by the step's own rule for closing. An announcement counts only while its site
//!    is there, since the site's key goes with its job.
//! 2. They get the roster, and upload their updates under its masks and their own.
//! 3. A roll call shows that all of them are still there.
//! 4. They release the seeds of their own masks, and with that each is bound to the roster.
//!
//! If a site is lost on the way, all four are repeated with the stored updates. Until the release, that can be without
//! the site. A site says if it is bound already, and the step then ends with the same sites or not at all.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fedferry_core::Map;
use fedferry_job::proto::secure::{
    self, Announced, CHECK_PLAN, MASK, Plan, RELEASE, ROLL_CALL, Roster,
};
use fedferry_job::proto::task::TaskResult;
use fedferry_job::support::{a_few, blocking, printable};
use fedferry_tensor::{Error, masks};
use itertools::Itertools;
use tokio_util::sync::CancellationToken;

use super::{Ended, Steps};
use crate::job::machine::{CloseRule, LeastWeighted, Loss, RequiredSites, Terms};
use crate::job::request::Request;
use crate::job::snapshot::Work;
use crate::job::step::{
    Collect, Combine, Each, Inputs, Judge, Results, SiteResult, SiteResults, Step, weights_of,
};

const OBJECTIONS_SHOWN: usize = 20;
const LEAST_WEIGHTED: LeastWeighted = LeastWeighted {
    count: masks::Roster::LEAST,
    needed_by: "secure aggregation",
};

/// Which first steps of an attempt the sites have been shown. Later ones mostly have models that are new to them.
#[derive(Default)]
pub(in crate::job) struct CheckedPlans {
    with_model: bool,
    without_model: bool,
}

/// Why the sum of a roster was not opened.
enum Setback {
    /// This site has left the job, and its seed has gone with it.
    Left(String),
    /// The others have gone on without these sites, each for its cause.
    Missing(BTreeMap<String, String>),
}

pub(super) async fn run<C: Combine>(
    steps: &mut Steps,
    mut step: Step,
    combine: C,
) -> Result<(Results, C::Combined)> {
    let combine = Arc::new(combine);
    let inputs = step.sites.values().next().cloned().unwrap_or_default();
    let plan = Plan {
        model: inputs.fingerprint().cloned(),
        sites: step.sites.keys().cloned().collect(),
        least: step.close.quorum,
    };
    plan.add_to(&mut step.for_sites);
    check_plan(steps, &step, &plan).await?;

    let mut asked = step.clone();
    let mut left_out = BTreeMap::new();
    loop {
        let announced = announce(steps, asked.clone()).await?;
        left_out.extend(announced.left_out.clone());
        let mut roster: BTreeSet<_> = announced.sites.keys().cloned().collect();
        let lost = match open_sum(steps, &step, announced, combine.clone()).await? {
            Ok((mut results, combined)) => {
                left_out.retain(|site, _| !roster.contains(site));
                results.left_out = left_out;
                results.sum_of = Some(inputs.key_of_sum().into());
                return Ok((results, combined));
            }
            Err(Setback::Left(site)) => {
                if roster.len() <= plan.least {
                    roster.clone_from(&plan.sites); // another may take its place
                }
                site
            }
            Err(Setback::Missing(causes)) => {
                roster.retain(|site| !causes.contains_key(site));
                let names = a_few(causes.keys());
                left_out.extend(causes);
                names
            }
        };
        tracing::warn!(
            "{} has lost {lost} after its roster was sent, and is repeated with the stored updates",
            step.label
        );
        asked.sites.clone_from(&step.sites);
        asked.sites.retain(|site, _| roster.contains(site));
        // Each site sends the step's metrics again with its stored update.
        let (metrics, round) = (steps.metrics.clone(), step.label.round);
        blocking(move || roster.iter().try_for_each(|it| metrics.forget(it, round))).await?;
    }
}

/// Fails if some site is bound to other sites, so that nobody trains in vain.
async fn check_plan(steps: &mut Steps, step: &Step, plan: &Plan) -> Result<()> {
    let is_checked = match plan.model {
        Some(_) => &mut steps.checked_plans.with_model,
        None => &mut steps.checked_plans.without_model,
    };
    if std::mem::replace(is_checked, true) {
        return Ok(());
    }
    let mut checking = for_sites_alone(step, CHECK_PLAN, &plan.sites);
    plan.add_to(&mut checking.for_sites);
    let is_first = steps.is_first;
    let ended = steps.exchange(Request::new(checking), Terms::default(), Arc::new(Each));
    let (answers, ()) = ended.await?.closed()?;
    steps.is_first = is_first; // the trainers may still be starting
    let objection_of = |(site, answer): (&String, &SiteResult)| {
        let objection = secure::objection_in(&answer.from_site)?;
        Some(format!("{site}: {}", printable(&objection)))
    };
    let objections = answers.sites.iter().filter_map(objection_of);
    let objections = objections.take(OBJECTIONS_SHOWN).join("\n");
    ensure!(
        objections.is_empty(),
        "it is stopped before anyone trains\n{objections}"
    );
    Ok(())
}

async fn announce(steps: &mut Steps, step: Step) -> Result<Results> {
    let request = Request {
        expects_models: false,
        read_required: required_by,
        ..Request::new(step)
    };
    let ended = steps.exchange(request, terms_of_announcing(), Arc::new(Each));
    Ok(ended.await?.closed()?.0)
}

/// The three exchanges that follow the announcements. `results` become those of the whole step.
async fn open_sum<C: Combine>(
    steps: &mut Steps,
    step: &Step,
    mut results: Results,
    combine: Arc<C>,
) -> Result<Result<(Results, C::Combined), Setback>> {
    let roster: BTreeSet<_> = results.sites.keys().cloned().collect();
    let announced = results
        .sites
        .values()
        .map(|it| Announced::decode(&it.from_site));
    let announced: Option<Vec<_>> = announced.collect();
    let announced = announced.context("an announcement is missing")?;
    let is_bound = announced.iter().any(|it| !it.required_sites.is_empty());
    let for_sites = Roster {
        announcements: announced.into_iter().map(|it| it.announcement).collect(),
        revoked: steps.revoked.borrow().as_ref().map(|list| list.pem.clone()),
    };
    let request = |task, results: &Results| {
        let mut own = for_sites_alone(step, task, &roster);
        own.close.grace = Some(Duration::MAX);
        own.judge = Arc::new(Unreadable {
            has_model: task == MASK && !step.outputs.is_empty(),
            has_seed: task == RELEASE,
            weights: weights_of(&results.sites),
        });
        if step.label.work != Work::Analysing {
            own.label.work = Work::Sending;
        }
        Request {
            seconds_before: results.seconds,
            ..Request::new(own)
        }
    };
    let terms = terms_before_release(is_bound.then(|| roster.clone()));

    let mut masking = request(MASK, &results);
    masking.step.for_sites = for_sites.encode();
    masking.step.outputs.clone_from(&step.outputs);
    let ended = steps.exchange(masking, terms.clone(), Arc::new(Each));
    let uploads = match ended.await?.with_all(&mut results) {
        Ok((uploads, ())) => uploads,
        Err(setback) => return Ok(Err(setback)),
    };

    // A site whose machine has died after its upload may not have been missed yet.
    let ended = steps.exchange(request(ROLL_CALL, &results), terms, Arc::new(Each));
    if let Err(setback) = ended.await?.with_all(&mut results) {
        return Ok(Err(setback));
    }

    let opening = Arc::new(WithUploads {
        announced: results.sites.clone(),
        uploads,
        combine,
    });
    let releasing = request(RELEASE, &results);
    let ended = steps.exchange(releasing, terms_of_release(roster.clone()), opening);
    Ok(ended
        .await?
        .with_all(&mut results)
        .map(|(seeds, combined)| {
            for (result, released) in results.sites.values_mut().zip(seeds.values()) {
                result.seed = released.seed;
            }
            (results, combined)
        }))
}

impl<T> Ended<T> {
    /// The answers, if every site has given one. Its time and bytes are then added to those of the `step`.
    fn with_all(self, step: &mut Results) -> Result<(SiteResults, T), Setback> {
        let (part, combined) = match self {
            Self::Lost { site } => return Err(Setback::Left(site)),
            Self::Closed(part, combined) if part.left_out.is_empty() => (part, combined),
            Self::Closed(part, _) => return Err(Setback::Missing(part.left_out)),
        };
        step.seconds += part.seconds;
        step.traffic += part.traffic;
        if let Some(timing) = &mut step.timing {
            timing.aggregating = part.timing.as_ref().map_or(0.0, |it| it.aggregating);
            timing.up += part.seconds - timing.aggregating;
        }
        Ok((part.sites, combined))
    }
}

/// A `task` within `step` that these `sites` do without their trainers.
fn for_sites_alone(step: &Step, task: &str, sites: &BTreeSet<String>) -> Step {
    let without_inputs = |site: &String| (site.clone(), Inputs::default());
    Step {
        task: task.into(),
        label: step.label.clone(),
        total_rounds: step.total_rounds,
        sites: sites.iter().map(without_inputs).collect(),
        for_sites: Map::new(),
        outputs: BTreeMap::new(),
        collect: Collect::Plain,
        close: CloseRule {
            quorum: step.close.quorum.min(sites.len()),
            ..step.close
        },
        logs_scores: false,
        may_fail: step.may_fail,
        judge: Arc::new(Unreadable::default()),
    }
}

pub(in crate::job) fn terms_of_announcing() -> Terms {
    Terms {
        least_weighted: Some(LEAST_WEIGHTED),
        needs_presence: true,
        ..Terms::default()
    }
}

/// With a `bond` from an earlier sum, it is of no use to go on without a site.
pub(in crate::job) fn terms_before_release(bond: Option<BTreeSet<String>>) -> Terms {
    Terms {
        least_weighted: Some(LEAST_WEIGHTED),
        ends_at_loss: Some(Loss::OfAnySite),
        required: bond.map(sum_of),
        ..Terms::default()
    }
}

pub(in crate::job) fn terms_of_release(roster: BTreeSet<String>) -> Terms {
    Terms {
        ends_at_loss: Some(Loss::BeforeAnswer),
        required: Some(sum_of(roster)),
        ..Terms::default()
    }
}

pub(in crate::job) fn sum_of(sites: BTreeSet<String>) -> RequiredSites {
    RequiredSites {
        why: "The round can end only with all the sites of its roster, since two sums that differ by one site reveal that site",
        why_not_others: "the others have added to a sum of this model without it",
        if_impossible: format!(
            "for this model or dataset, it has added to a sum of {}, and may add to no other, since two sums that differ by one site reveal that site; run it with just those sites, or ask its operator to lift that with `fedferry forget`",
            printable(&a_few(&sites))
        ),
        sites,
    }
}

fn required_by(result: &SiteResult) -> Result<Option<RequiredSites>, String> {
    let announced = Announced::decode(&result.from_site).ok_or("it has announced no key")?;
    let sites = announced.required_sites;
    Ok((!sites.is_empty()).then(|| sum_of(sites)))
}

/// These answers show nothing that could be judged, beyond having their parts.
#[derive(Default)]
struct Unreadable {
    has_model: bool,
    has_seed: bool,
    /// As the sites have announced them.
    weights: BTreeMap<String, f64>,
}

impl Judge for Unreadable {
    fn judge(
        &self,
        site: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String> {
        if sent.params.is_some() != self.has_model || !sent.models.is_empty() {
            return Err("it is not one masked update".into());
        }
        if self.has_seed {
            let seed = secure::seed_in(&sent.for_coordinator);
            result.seed = Some(seed.ok_or("it has released no seed")?);
        }
        Ok(self.weights.get(site).copied())
    }
}

/// Combines the uploads as if each had come with its site's seed, and with the weight and scores of its announcement.
struct WithUploads<C> {
    announced: SiteResults,
    uploads: SiteResults,
    combine: Arc<C>,
}

impl<C: Combine> Combine for WithUploads<C> {
    type Combined = C::Combined;

    fn combine(
        &self,
        seeds: &SiteResults,
        ended: &CancellationToken,
    ) -> Result<C::Combined, Error> {
        let mut results = self.announced.clone();
        let parts = self.uploads.values().zip(seeds.values());
        for (result, (upload, released)) in results.values_mut().zip(parts) {
            result.models.clone_from(&upload.models);
            result.from_site.clone_from(&upload.from_site);
            result.seed = released.seed;
        }
        self.combine.combine(&results, ended)
    }
}
