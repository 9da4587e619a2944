//! A job together with its starting model, and what follows from the two.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::spec::{JobSpec, Role};
use fedferry_job::support::open_model;
use fedferry_tensor::{Error, Model, Optimizer, Quantized};

use super::plan::{Plan, PlannedStep, Progress, Sampling, StepKind};
use crate::job::machine::{CloseRule, Need};
use crate::job::step::Input;

/// The rounds whose needs are looked at have at most this many sites to draw from, taken together.
const MAX_CANDIDATES: usize = 100_000;

pub(crate) struct Study {
    pub(crate) job: Arc<JobSpec>,
    /// The whole starting model.
    pub(crate) initial: Model,
    /// Its parts. Tasks, results and checkpoints hold only the shared tensors.
    shared: Model,
    frozen: Model,
    local: Model,
    /// The strategy's, or else the plain one if the model needs that.
    pub(crate) optimizer: Option<Optimizer>,
    /// The shared tensors that are all above 0 at the start, as variances are.
    pub(crate) positive: BTreeSet<String>,
}

impl Study {
    pub(crate) fn open(job: JobSpec) -> Result<Self> {
        let initial = match job.has_model() {
            true => open_model(&job.model)?.aligned()?,
            false => Model::empty()?,
        };
        job.check_patterns(initial.layout())?;
        let shared = job.tensors.select(&initial, Role::Shared)?;
        if let Some((key, rounding)) = job.transfer.key().zip(job.transfer.rounding_up())
            && Quantized::new(&shared, &shared, None, rounding)?
                .error
                .layout()
                .data_len()
                == 0
        {
            tracing::warn!(
                "{key} saves nothing here, since integers and small tensors always travel exactly"
            );
        }
        // With `[transfer]`, the rounding error keeps what a 16-bit model leaves out.
        let plain = Optimizer::plain_if_needed(shared.layout()).filter(|_| job.transfer.is_exact());
        Ok(Self {
            positive: shared.positive_tensors()?,
            shared,
            frozen: job.tensors.select(&initial, Role::Frozen)?,
            local: job.tensors.select(&initial, Role::Local)?,
            optimizer: job.strategy.optimizer(initial.layout())?.or(plain),
            initial,
            job: Arc::new(job),
        })
    }

    /// The starting model's tensors of one role.
    pub(crate) fn part(&self, role: Role) -> &Model {
        match role {
            Role::Shared => &self.shared,
            Role::Frozen => &self.frozen,
            Role::Local => &self.local,
        }
    }

    /// The global model that has these shared tensors.
    pub(crate) fn whole(&self, shared: &Model) -> Result<Model, Error> {
        if self.job.tensors.is_whole_model() {
            return Ok(shared.clone());
        }
        self.frozen.overlay(&self.local)?.overlay(shared)
    }

    /// The models that go with every task and never change, by name.
    pub(crate) fn fixed_inputs(&self) -> Result<BTreeMap<String, Input>, Error> {
        let roles = [Role::Frozen, Role::Local].into_iter();
        let roles = roles.filter(|_| !self.job.tensors.is_whole_model());
        let input = |role: Role| Ok((role.name().into(), Input::new(self.part(role).clone())?));
        roles.map(input).collect()
    }

    /// What follows the cause for which `result` was refused, if that lacks some tensors of `sent`.
    pub(crate) fn remedy_for_lacking(&self, result: &Model, sent: &Model) -> Option<String> {
        let untied = result.without_tied_copies(sent.layout()).ok()?;
        let line = self
            .job
            .tensors
            .line_to_freeze(sent.layout(), untied.layout())?;
        Some(format!(
            ". If what it lacks is not to be trained, put this into the job file:\n[tensors]\n{line}"
        ))
    }

    /// The most that a float may change by under masks.
    pub(crate) fn masked_range(&self) -> f64 {
        self.job.secure_aggregation.unwrap_or_default().range()
    }

    /// Whether whole models are written only when the job ends or stops, since writing one would dwarf a round.
    pub(crate) fn defers_whole_models(&self) -> bool {
        let frozen = self.frozen.layout().data_len();
        frozen > 0 && (self.job.tensors.names_trained() || frozen > self.shared.layout().data_len())
    }

    pub(crate) fn metric(&self) -> Option<&str> {
        self.job.evaluate.as_ref()?.metric.as_deref()
    }

    /// Whether it has a best model to keep.
    pub(crate) fn selects_best(&self) -> bool {
        self.metric().is_some() && !self.job.only_evaluates()
    }

    pub(crate) fn plan(&self) -> Plan {
        let evaluate = self.job.evaluate.as_ref();
        Plan {
            rounds: self.job.rounds,
            evaluate_every: evaluate.map(|evaluate| evaluate.every()),
            patience: evaluate.and_then(|evaluate| evaluate.patience),
            delivers: self.job.tensors.has_local() && !self.job.only_evaluates(),
        }
    }

    /// The sites that are asked in a step.
    pub(super) fn sites_of(&self, step: PlannedStep) -> BTreeSet<String> {
        match step.kind {
            StepKind::Train => self.draw(step.round),
            _ => self.job.sites.iter().cloned().collect(),
        }
    }

    /// Those that train in a round.
    pub(super) fn draw(&self, round: u64) -> BTreeSet<String> {
        self.sampling().draw(&self.job.sites, round)
    }

    pub(super) fn sampling(&self) -> Sampling {
        Sampling {
            sites_per_round: self.job.sites_per_round(),
            seed: self.job.seed,
        }
    }

    pub(crate) fn close_rule(&self, kind: StepKind) -> CloseRule {
        self.close_rule_for(match kind {
            StepKind::Train => self.job.sites_per_round(),
            _ => self.job.sites.len(),
        })
    }

    /// That of a step which asks so many `sites`.
    pub(crate) fn close_rule_for(&self, sites: usize) -> CloseRule {
        let job = &self.job;
        let unless_debugged = |seconds| {
            if job.is_debugged {
                Duration::MAX
            } else {
                duration_of(seconds)
            }
        };
        CloseRule {
            quorum: job.min_sites.unwrap_or(sites).min(sites),
            grace: job
                .grace
                .or(job.is_debugged.then_some(0.0))
                .map(unless_debugged),
            deadline: job.deadline.map_or(Duration::MAX, unless_debugged),
        }
    }

    /// Those of the steps that are to come after `progress`.
    pub(super) fn needs(&self, progress: Progress) -> Vec<Need> {
        let plan = self.plan();
        let need_of = |step: PlannedStep| Need {
            sites: self.sites_of(step),
            least: self.close_rule(step.kind).quorum,
        };
        let count = self.job.sites.len();
        let is_drawing = self.job.sites_per_round() < count;
        let looked_at = match is_drawing {
            _ if plan.stops_early(progress) => 0,
            true => MAX_CANDIDATES / count,
            false => 1,
        };
        let rounds = (progress.rounds_done..plan.rounds).take(looked_at);
        let asks_all = plan.evaluate_every.is_some() || plan.delivers;
        let of_all = asks_all.then_some(PlannedStep {
            round: 0,
            kind: StepKind::Evaluate,
        });
        rounds
            .map(PlannedStep::train)
            .chain(of_all)
            .map(need_of)
            .collect()
    }
}

pub(crate) fn duration_of(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
