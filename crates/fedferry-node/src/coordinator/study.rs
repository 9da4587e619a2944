//! A job together with its starting model, and what follows from the two.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use fedferry_tensor::{Error, Model, Optimizer, Quantized};

use super::plan::{Plan, Sampling};
use crate::job::{Job, Role};
use crate::support::open_model;

pub(super) struct Study {
    pub(super) job: Job,
    /// The whole starting model.
    pub(super) initial: Model,
    /// Its parts. Tasks, results and checkpoints hold only the shared tensors.
    shared: Model,
    frozen: Model,
    local: Model,
    /// The strategy's, or else the plain one if the model needs that.
    pub(super) optimizer: Option<Optimizer>,
    /// The shared tensors that are all above 0 at the start, as variances are.
    pub(super) positive: BTreeSet<String>,
}

impl Study {
    pub(super) fn open(job: Job) -> Result<Self> {
        let initial = open_model(&job.model)?.aligned()?;
        job.check_patterns(initial.layout())?;
        let shared = job.tensors.select(&initial, Role::Shared)?;
        if let Some(bits) = job.transfer.bits()
            && Quantized::new(&shared, &shared, None, bits)?
                .error
                .layout()
                .data_len()
                == 0
        {
            tracing::warn!(
                "bits saves nothing here, since integers and short vectors always travel exactly"
            );
        }
        // With `bits`, the rounding error keeps what a 16-bit model leaves out.
        let plain = Optimizer::plain_if_needed(shared.layout()).filter(|_| job.transfer.is_exact());
        Ok(Self {
            positive: shared.positive_tensors()?,
            shared,
            frozen: job.tensors.select(&initial, Role::Frozen)?,
            local: job.tensors.select(&initial, Role::Local)?,
            optimizer: job.strategy.optimizer(initial.layout())?.or(plain),
            initial,
            job,
        })
    }

    /// The starting model's tensors of one role.
    pub(super) fn part(&self, role: Role) -> &Model {
        match role {
            Role::Shared => &self.shared,
            Role::Frozen => &self.frozen,
            Role::Local => &self.local,
        }
    }

    /// The global model that has these shared tensors.
    pub(super) fn whole(&self, shared: &Model) -> Result<Model, Error> {
        if self.job.tensors.is_whole_model() {
            return Ok(shared.clone());
        }
        self.initial.overlay(shared)
    }

    /// Whether whole models are written only when the job ends or stops, since writing one would dwarf a round.
    pub(super) fn defers_whole_models(&self) -> bool {
        let frozen = self.frozen.layout().data_len();
        frozen > 0 && (self.job.tensors.names_trained() || frozen > self.shared.layout().data_len())
    }

    pub(super) fn metric(&self) -> Option<&str> {
        self.job.evaluate.as_ref()?.metric.as_deref()
    }

    /// Whether it has a best model to keep.
    pub(super) fn selects_best(&self) -> bool {
        self.metric().is_some() && !self.job.only_evaluates()
    }

    pub(super) fn plan(&self) -> Plan {
        let evaluate = self.job.evaluate.as_ref();
        Plan {
            rounds: self.job.rounds,
            evaluate_every: evaluate.map(|evaluate| evaluate.every()),
            patience: evaluate.and_then(|evaluate| evaluate.patience),
            delivers: self.job.tensors.has_local() && !self.job.only_evaluates(),
        }
    }

    pub(super) fn sampling(&self) -> Sampling {
        Sampling {
            sites_per_round: self.job.sites_per_round(),
            seed: self.job.seed,
        }
    }

    pub(super) fn grace(&self) -> Option<Duration> {
        self.job.grace.map(span)
    }

    pub(super) fn deadline(&self) -> Duration {
        self.job.deadline.map_or(Duration::MAX, span)
    }
}

fn span(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)
}
