//! A step as a workflow asks for it, and what comes back.

use std::collections::BTreeMap;
use std::sync::Arc;

use fedferry_core::Map;

use super::Handle;
use super::link::{Held, Link};
use super::wire::{self, Answers, Call, Combination, Values};
use crate::Error;

/// What a site's trainer is given.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Inputs {
    /// The main model. It travels in the types of the job's own.
    pub model: Option<Handle>,
    /// Further models, by name.
    pub models: BTreeMap<String, Handle>,
    /// Any other values.
    pub meta: Map,
}

impl Inputs {
    fn to_wire(&self) -> wire::Inputs {
        let numbered = |(name, model): (&String, &Handle)| (name.clone(), model.number());
        wire::Inputs {
            model: self.model.as_ref().map(Handle::number),
            models: self.models.iter().map(numbered).collect(),
            meta: Values(self.meta.clone()),
        }
    }
}

/// One step.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Ask {
    /// The name by which a trainer knows what to do.
    pub task: String,
    /// For every site.
    pub inputs: Inputs,
    /// By site: what is laid over those.
    pub each: BTreeMap<String, Inputs>,
    /// By default those that the job draws for the round, or those in `each` if no model is for every site.
    pub sites: Option<Vec<String>>,
    /// By default, how many steps with this task have been answered before.
    pub round: Option<u64>,
    /// In place of the job's.
    pub min_sites: Option<u64>,
    /// In seconds, in place of the job's.
    pub deadline: Option<f64>,
    /// Under secure aggregation, by output: whether its mean is weighted. By default only that of `model` is.
    pub weighted: BTreeMap<String, bool>,
}

impl Ask {
    /// One that gives its sites nothing but `model`.
    pub fn new(task: &str, model: Option<&Handle>) -> Self {
        let inputs = Inputs {
            model: model.cloned(),
            ..Inputs::default()
        };
        Self {
            task: task.into(),
            inputs,
            ..Self::default()
        }
    }

    pub(super) fn to_wire(&self) -> wire::Ask {
        let of_site = |(site, inputs): (&String, &Inputs)| (site.clone(), inputs.to_wire());
        wire::Ask {
            task: self.task.clone(),
            inputs: self.inputs.to_wire(),
            each: self.each.iter().map(of_site).collect(),
            sites: self.sites.clone(),
            round: self.round,
            min_sites: self.min_sites,
            deadline: self.deadline,
            weighted: self.weighted.clone(),
        }
    }
}

/// One site's answer, but for its models.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct SiteResult {
    /// The site's name.
    pub site: String,
    /// How much it counts in a weighted mean. It is 1 if no site has given a weight.
    pub weight: f64,
    /// Its scores.
    pub metrics: Map,
    /// What else its trainer has sent.
    pub meta: Map,
    /// Whether it has a main model.
    pub has_model: bool,
    /// The names of its further models.
    pub models: Vec<String>,
}

/// Those of one step. Wherever a name is asked for, `None` is the main model.
#[non_exhaustive]
pub struct Results {
    /// Sorted by site.
    pub sites: Vec<SiteResult>,
    /// The other sites that were asked, each with the cause.
    pub failures: BTreeMap<String, String>,
    held: Held,
}

impl Results {
    pub(super) fn new(link: &Arc<Link>, answers: Answers) -> Self {
        let of_site = |answer: wire::Answer| SiteResult {
            site: answer.site,
            weight: answer.weight,
            metrics: answer.metrics.0,
            meta: answer.meta.0,
            has_model: answer.has_model,
            models: answer.models,
        };
        Self {
            sites: answers.sites.into_iter().map(of_site).collect(),
            failures: answers.failures,
            held: Held {
                link: link.clone(),
                number: answers.number,
            },
        }
    }

    fn take(&self, name: Option<&str>, how: Combination) -> Result<Handle, Error> {
        let (results, name) = (self.held.number, name.map(String::from));
        let reply = self.held.link.call(Call::Take { results, name, how })?;
        Handle::in_reply(&self.held.link, reply)
    }

    /// What one site has sent.
    pub fn model(&self, site: &str, name: Option<&str>) -> Result<Handle, Error> {
        self.take(name, Combination::OfSite(site.into()))
    }

    /// The mean over the sites.
    pub fn mean(&self, name: Option<&str>, is_weighted: bool) -> Result<Handle, Error> {
        self.take(name, Combination::Mean { is_weighted })
    }

    /// The sum over the sites.
    pub fn sum(&self, name: Option<&str>, is_weighted: bool) -> Result<Handle, Error> {
        self.take(name, Combination::Sum { is_weighted })
    }

    /// Each value's median over the sites.
    pub fn median(&self, name: Option<&str>) -> Result<Handle, Error> {
        self.take(name, Combination::Median)
    }
}
