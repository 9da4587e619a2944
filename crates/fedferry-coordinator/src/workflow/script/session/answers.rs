//! The results of one step as a script holds them, and the models that it can take of them.

use std::collections::BTreeMap;

use fedferry_job::proto::bundle;
use fedferry_job::proto::task::MODEL;
use fedferry_job::support::a_few;
use fedferry_pipe::workflow::wire::{self, Combination};
use fedferry_tensor::{Average, Error, Model, Reducer};
use itertools::Itertools;

use super::Session;
use crate::job::step::uncovered;
use crate::workflow::script::failure::{Failure, Outcome, require};
use crate::workflow::script::journal::{Answered, SiteAnswer};
use crate::workflow::script::node::{Content, Id, Node};
use crate::workflow::script::question::Question;

pub(super) struct StepResults {
    /// How many steps have come before.
    pub(super) step: u64,
    pub(super) question: Question,
    pub(super) answered: Answered,
    /// By site, if it was given a main model that its own must be like.
    pub(super) starts: BTreeMap<String, Start>,
    /// By site and output: the models as they have come.
    pub(super) received: BTreeMap<(String, String), Node>,
}

/// A task's main model.
#[derive(Clone)]
pub(super) struct Start {
    /// As the script has worked it out.
    pub(super) exact: Node,
    /// In the types of the job's model.
    pub(super) sent: Node,
}

pub(super) fn id_of_received(step: u64, site: &str, output: &str) -> Id {
    Id::of(["result", &step.to_string(), site, output])
}

impl SiteAnswer {
    /// Under masks, all its outputs are in one.
    pub(super) fn files(&self, is_masked: bool) -> Vec<String> {
        match is_masked {
            true => vec![MODEL.into()],
            false => self.outputs.clone(),
        }
    }
}

impl StepResults {
    pub(super) fn nodes(&self) -> Vec<Node> {
        let starts = self.starts.values().flat_map(|it| [&it.exact, &it.sent]);
        starts.chain(self.received.values()).cloned().collect()
    }

    pub(super) fn for_script(&self) -> anyhow::Result<Vec<wire::Answer>> {
        let answer = |(site, answer): (&String, &SiteAnswer)| {
            let (main, models): (Vec<_>, _) =
                answer.outputs.iter().cloned().partition(|it| it == MODEL);
            Ok(wire::Answer {
                site: site.clone(),
                weight: answer.weight,
                metrics: wire::Values(answer.metrics.to_map()?),
                meta: wire::Values(answer.meta.to_map()?),
                has_model: !main.is_empty(),
                models,
            })
        };
        self.answered.sites.iter().map(answer).collect()
    }

    fn node(&self, site: &str, output: &str) -> Node {
        let found = self.received.get(&(site.into(), output.into())).cloned();
        found.unwrap_or_else(|| Node::new(id_of_received(self.step, site, output), Content::Gone))
    }

    fn id(&self, what: &str, output: &str) -> Id {
        Id::of([what, &self.step.to_string(), output])
    }

    /// In the order of the sites.
    fn weights(&self, is_weighted: bool) -> Vec<f64> {
        let answers = self.answered.sites.values();
        answers
            .map(|it| if is_weighted { it.weight } else { 1.0 })
            .collect()
    }

    fn check_all_have(&self, output: &str) -> Outcome<()> {
        let answers = self.answered.sites.iter();
        let lacking = answers.filter(|(_, answer)| !answer.outputs.iter().any(|it| it == output));
        let lacking: Vec<_> = lacking.map(|(site, _)| site).collect();
        require(lacking.is_empty(), || lacks(&a_few(&lacking), output))
    }
}

fn lacks(sites: &str, output: &str) -> String {
    match output {
        MODEL => format!("no model has come from {sites}; a trainer sends one as params"),
        _ => format!(
            "no output {output:?} has come from {sites}; a trainer sends one with send(answer, models={{{output:?}: ...}})"
        ),
    }
}

/// One site's main model, for an average.
struct Trained {
    site: String,
    weight: f64,
    is_difference: bool,
}

impl Session {
    pub(super) fn take(
        &mut self,
        results: &StepResults,
        name: Option<&str>,
        how: Combination,
    ) -> Outcome<Node> {
        let output = name.unwrap_or(MODEL);
        if results.answered.is_masked {
            return self.take_masked(results, output, how);
        }
        let (what, reducer, is_weighted) = match how {
            Combination::OfSite(site) => return self.of_site(results, &site, output),
            Combination::Mean { is_weighted } => ("mean", Some(Reducer::Mean), is_weighted),
            Combination::Median => ("median", Some(Reducer::Median), false),
            Combination::Sum { is_weighted } => ("sum", None, is_weighted),
        };
        results.check_all_have(output)?;
        let id = results.id(&format!("{what} {is_weighted}"), output);
        let sites: Vec<_> = results.answered.sites.keys().cloned().collect();
        let weights = results.weights(is_weighted);
        let starts = sites
            .iter()
            .map(|site| results.starts.get(site).map(|it| it.exact.id()));
        let has_one_start =
            output == MODEL && starts.dedup().exactly_one().is_ok_and(|it| it.is_some());
        if let Some(reducer) = reducer.filter(|_| has_one_start) {
            return self.trained(id, results, sites.into_iter().zip(weights), reducer);
        }

        let of_sites = sites.iter().map(|site| self.of_site(results, site, output));
        let of_sites = of_sites.collect::<Outcome<Vec<_>>>()?;
        self.derive(id, &of_sites, |models| {
            let Some(reducer) = reducer else {
                return Model::weighted_sum(models.iter().cloned().zip(weights));
            };
            let mut average = Average::new();
            average.set_reducer(reducer);
            for ((site, model), weight) in sites.iter().zip(Model::promoted(models)?).zip(weights) {
                average.add(&format!("the {output} of {site}"), model, weight);
            }
            average.computed()
        })
    }

    fn of_site(&mut self, results: &StepResults, site: &str, output: &str) -> Outcome<Node> {
        let answer = results.answered.sites.get(site);
        let answer = answer.filter(|it| it.outputs.iter().any(|name| name == output));
        let answer = answer.ok_or_else(|| Failure::invalid(lacks(site, output)))?;
        if answer.is_whole || output != MODEL || !results.starts.contains_key(site) {
            return Ok(results.node(site, output));
        }
        let id = results.id(&format!("of {site}"), output);
        self.trained(id, results, [(site.to_owned(), 1.0)], Reducer::Mean)
    }

    /// Combines the main models of `sites`, each with its weight, as the built-in rounds do. All have had one start.
    fn trained(
        &mut self,
        id: Id,
        results: &StepResults,
        sites: impl IntoIterator<Item = (String, f64)>,
        reducer: Reducer,
    ) -> Outcome<Node> {
        let describe = |(site, weight): (String, f64)| Trained {
            is_difference: results.answered.sites[&site].is_difference,
            site,
            weight,
        };
        let inputs: Vec<_> = sites.into_iter().map(describe).collect();
        let start = inputs.first().and_then(|it| results.starts.get(&it.site));
        let start = start.ok_or_else(|| Failure::invalid("no site was given a model"))?;
        let mut operands = vec![start.exact.clone(), start.sent.clone()];
        operands.extend(inputs.iter().map(|it| results.node(&it.site, MODEL)));
        self.derive(id, &operands, |models| {
            let (exact, sent) = (&models[0], &models[1]);
            let mut average = Average::starting_from(sent.widened()?);
            average.set_reducer(reducer);
            for (input, model) in inputs.iter().zip(&models[2..]) {
                let add = match input.is_difference {
                    true => Average::add_difference,
                    false => Average::add,
                };
                add(&mut average, &input.site, model.clone(), input.weight);
            }
            average.computed()?.with_remainder(exact, sent)
        })
    }

    fn take_masked(
        &mut self,
        results: &StepResults,
        output: &str,
        how: Combination,
    ) -> Outcome<Node> {
        let hidden = |what: &str| {
            Failure::invalid(format!(
                "{what} cannot be had under [secure_aggregation], which shows only a mean over the sites and its sum"
            ))
        };
        let (is_sum, is_weighted) = match how {
            Combination::OfSite(_) => return Err(hidden("a single site's model")),
            Combination::Median => return Err(hidden("a median")),
            Combination::Mean { is_weighted } => (false, is_weighted),
            Combination::Sum { is_weighted } => (true, is_weighted),
        };
        results.check_all_have(output)?;
        require(results.question.is_weighted(output) == is_weighted, || {
            let [masked, wanted] = if is_weighted {
                ["False", "True"]
            } else {
                ["True", "False"]
            };
            format!(
                "under [secure_aggregation] each site weights an output before it masks it, and two weightings of one output would leak. The sites have masked {output:?} with weighted={masked}, so pass that here, or pass weighted={{{output:?}: {wanted}}} to ask"
            )
        })?;
        let mean = self.masked_mean(results, output)?;
        if !is_sum {
            return Ok(mean);
        }
        let total = results.weights(is_weighted).iter().sum();
        self.derive(results.id("masked sum", output), &[mean], |models| {
            Model::weighted_sum([(models[0].clone(), total)])
        })
    }

    fn masked_mean(&mut self, results: &StepResults, output: &str) -> Outcome<Node> {
        let sites: Vec<_> = results.answered.sites.keys().map(String::as_str).collect();
        let mut operands: Vec<_> = sites.iter().map(|site| results.node(site, MODEL)).collect();
        let start = results.starts.values().next();
        operands.extend(
            start
                .into_iter()
                .flat_map(|it| [it.exact.clone(), it.sent.clone()]),
        );
        let study = self.recorder.study.clone();
        self.derive(results.id("masked mean", output), &operands, |models| {
            let (masked, start) = models.split_at(sites.len());
            let sent = start.get(1).map_or_else(Model::empty, Model::widened)?;
            let answers = results.answered.sites.iter().zip(masked);
            let masked = answers.map(|((site, it), model)| (site.as_str(), model.clone(), it.seed));
            let mut average = unmask(masked.collect(), &sent, study.masked_range())?;
            let positive = study.positive.iter().map(|it| bundle::name_of_trained(it));
            average.set_positive(positive.collect());
            let mean = bundle::part(&average.computed()?, output)?;
            match start {
                [exact, sent] if output == MODEL => mean
                    .with_metadata_of(sent.layout())?
                    .with_remainder(exact, sent),
                _ => Ok(mean),
            }
        })
    }
}

/// The mean of the sites' `masked` bundles, each with its seed, whose task has brought the model `sent`.
pub(super) fn unmask(
    masked: Vec<(&str, Model, Option<[u8; 32]>)>,
    sent: &Model,
    range: f64,
) -> Result<Average, Error> {
    let none = || Error::Invalid("there is nothing to average".into());
    let layout = masked.first().ok_or_else(none)?.1.layout();
    let start = bundle::start_of(layout, sent).map_err(|it| Error::Invalid(format!("{it:#}")))?;
    let mut updates = Vec::new();
    for (site, model, seed) in masked {
        updates.push((site, uncovered(&model, seed)?));
    }
    Average::of_masked(start, updates, range)
}
