//! A step that a script asks for: checked, and with its defaults filled in.

use std::collections::{BTreeMap, BTreeSet};

use fedferry_core::Value;
use fedferry_job::proto::task::MODEL;
use fedferry_job::spec::{JobSpec, MAX_MODELS, check_model_name};
use fedferry_job::support::{a_few, counted, names};
use fedferry_pipe::workflow::wire;
use fedferry_tensor::masks::Roster;

use super::Session;
use crate::job::machine::CloseRule;
use crate::workflow::script::failure::{Failure, Outcome, require};
use crate::workflow::script::node::Node;
use crate::workflow::script::question::{Given, Question};
use crate::workflow::study::setup::duration_of;

/// Reports have a row for each round.
pub(super) const MAX_ROUND: u64 = u32::MAX as u64;

pub(super) struct Planned {
    pub(super) question: Question,
    pub(super) sites: BTreeSet<String>,
    common: Given,
    each: BTreeMap<String, Given>,
    pub(super) close: CloseRule,
}

impl Planned {
    pub(super) fn given_to(&self, site: &str) -> Given {
        self.common.under(self.each.get(site))
    }

    /// The main model of `site`, as the script holds it.
    pub(super) fn model_of(&self, site: &str) -> Option<&Node> {
        let own = self.each.get(site).and_then(|it| it.model.as_ref());
        own.or(self.common.model.as_ref())
    }

    /// The main model, unless some site has one of its own.
    pub(super) fn model_of_all(&self) -> Option<&Node> {
        let is_shared = self.each.values().all(|it| it.model.is_none());
        self.common.model.as_ref().filter(|_| is_shared)
    }
}

impl Session {
    pub(super) fn plan(&self, ask: wire::Ask) -> Outcome<Planned> {
        names::check_segment("a task's name", &ask.task).map_err(Failure::invalid)?;
        require(!ask.task.starts_with("fedferry_"), || {
            "the names of tasks that begin with fedferry_ are fedferry's own; choose another".into()
        })?;
        let round = ask.round.unwrap_or(self.times_asked(&ask.task));
        check_round(round)?;
        let common = self.given(ask.inputs)?;
        let mut each = BTreeMap::new();
        for (site, inputs) in ask.each {
            each.insert(site, self.given(inputs)?);
        }
        let is_for_each_alone =
            !each.is_empty() && common.model.is_none() && common.models.is_empty();
        let named = match ask.sites {
            Some(sites) => Some(each_once(sites)?),
            None => is_for_each_alone.then(|| each.keys().cloned().collect()),
        };
        let mut question = Question {
            task: ask.task,
            round,
            sites: named.clone(),
            models: BTreeMap::new(),
            meta: BTreeMap::new(),
            weighted: ask.weighted,
        };
        question.add("", &common)?;
        for (site, own) in &each {
            question.add(site, own)?;
        }
        let study = &self.recorder.study;
        let sites = named.map_or_else(|| self.recorder.output.draw(round), Ok)?;
        let mut close = study.close_rule_for(sites.len());
        close.quorum = ask.min_sites.map_or(close.quorum, |count| count as usize);
        if let Some(seconds) = ask.deadline {
            require(seconds > 0.0, || {
                format!("deadline must be above 0 seconds, not {seconds}")
            })?;
            if !study.job.is_debugged {
                close.deadline = duration_of(seconds);
            }
        }
        Ok(Planned {
            question,
            sites,
            common,
            each,
            close,
        })
    }

    fn given(&self, inputs: wire::Inputs) -> Outcome<Given> {
        let mut models = BTreeMap::new();
        for (name, number) in inputs.models {
            check_model_name(&name).map_err(Failure::invalid)?;
            models.insert(name, self.node(number)?);
        }
        let meta = inputs.meta.0;
        require(meta.iter().all(|it| matches!(it.0, Value::Str(_))), || {
            "the keys of meta must be texts".into()
        })?;
        Ok(Given {
            model: inputs.model.map(|number| self.node(number)).transpose()?,
            models,
            meta,
        })
    }
}

impl Planned {
    /// Whether `job` can run it now. A step that is replayed need not be possible any more.
    pub(super) fn check(&self, job: &JobSpec) -> Outcome<()> {
        let mut named = self.sites.iter().chain(self.each.keys());
        if let Some(stranger) = named.find(|site| !job.sites.contains(site)) {
            return Err(Failure::invalid(format!(
                "the job has no site {stranger:?}; its sites are {}",
                a_few(&job.sites)
            )));
        }
        for site in self.each.keys() {
            require(self.sites.contains(site), || {
                format!(
                    "each has inputs for {site}, which this step does not ask; name it in sites, or leave it out"
                )
            })?;
        }
        let count = self.sites.len();
        require(count > 0, || "sites is empty; name at least one".into())?;
        require((1..=count).contains(&self.close.quorum), || {
            format!("min_sites must be from 1 to {count}, the number of sites that are asked")
        })?;
        for site in &self.sites {
            let own = self
                .each
                .get(site)
                .into_iter()
                .flat_map(|it| it.models.keys());
            let names = BTreeSet::from_iter(self.common.models.keys().chain(own));
            require(names.len() <= MAX_MODELS, || {
                format!("the step is past the limit of {MAX_MODELS} further models")
            })?;
        }
        self.check_secure(job)
    }

    fn check_secure(&self, job: &JobSpec) -> Outcome<()> {
        let outputs = job.outputs();
        for name in self.question.weighted.keys() {
            require(
                name == MODEL || outputs.names().any(|it| it == name),
                || {
                    format!(
                        "weighted names {name:?}, which is neither {MODEL:?} nor an output of the job file"
                    )
                },
            )?;
        }
        if job.secure_aggregation.is_none() {
            return Ok(());
        }
        require(self.each.is_empty(), || {
            "each cannot be used with [secure_aggregation]: with inputs of its own, one site's result could be told from the sum".into()
        })?;
        require(self.close.quorum >= Roster::LEAST, || {
            format!(
                "[secure_aggregation] needs at least {} sites in each step, and this one allows {}; with fewer, the mean gives each site's result away",
                Roster::LEAST,
                counted(self.close.quorum, "site")
            )
        })
    }
}

pub(super) fn check_round(round: u64) -> Outcome<()> {
    require(round < MAX_ROUND, || {
        format!("round must be below {MAX_ROUND}")
    })
}

fn each_once(sites: Vec<String>) -> Outcome<BTreeSet<String>> {
    let mut once = BTreeSet::new();
    for site in sites {
        require(once.insert(site.clone()), || {
            format!("sites has {site:?} twice")
        })?;
    }
    Ok(once)
}
