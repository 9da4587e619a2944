//! `[strategy]`: how a round's results become the next model.

use anyhow::Result;
use fedferry_tensor::{Layout, Optimizer, Reducer};
use serde::{Deserialize, Serialize};

use super::diagnostics::nearest;
use super::keys::{Key, keys};
use super::patterns::Patterns;
use super::source::{Mistake, require};

const FEDAVG: &str = "fedavg";
const FEDAVGM: &str = "fedavgm";
const FEDADAM: &str = "fedadam";
const FEDYOGI: &str = "fedyogi";
const FEDADAGRAD: &str = "fedadagrad";
const MEDIAN: &str = "median";
const TRIMMED_MEAN: &str = "trimmed_mean";

const LEARNING_RATE: &str = "learning_rate";
const MOMENTUM: &str = "momentum";
const BETA1: &str = "beta1";
const BETA2: &str = "beta2";
const TAU: &str = "tau";
const TRIM: &str = "trim";

pub const DEFAULT_TRIM: f64 = 0.2;
/// One result to drop at each end, and one to keep.
pub const LEAST_TO_TRIM: usize = 3;
type Defaults = &'static [(&'static str, f64)];
const OF_ADAM: Defaults = &[
    (LEARNING_RATE, 0.01),
    (BETA1, 0.9),
    (BETA2, 0.99),
    (TAU, 0.001),
];
/// Each strategy, with the numbers that it takes.
const STRATEGIES: [(&str, Defaults); 7] = [
    (FEDAVG, &[]),
    (FEDAVGM, &[(LEARNING_RATE, 1.0), (MOMENTUM, 0.9)]),
    (FEDADAM, OF_ADAM),
    (FEDYOGI, OF_ADAM),
    (
        FEDADAGRAD,
        &[(LEARNING_RATE, 0.01), (BETA1, 0.0), (TAU, 0.001)],
    ),
    (MEDIAN, &[]),
    (TRIMMED_MEAN, &[(TRIM, DEFAULT_TRIM)]),
];
/// Batch norm's running statistics, as PyTorch, Keras and Flax name them.
const USUALLY_PLAIN: [&str; 5] = [
    "*running_mean",
    "*running_var",
    "*moving_mean*",
    "*moving_variance*",
    "*batch_stats*",
];

keys! {
    #[derive(Debug, Clone, Default, Serialize, Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table, [strategy], with the strategy as its name")]
    pub struct Strategy {
        name: Option<String> => |it| it.name(),
        learning_rate: Option<f64> = Key::short_for(&["lr"]) => |it| it.number(LEARNING_RATE),
        momentum: Option<f64> => |it| it.number(MOMENTUM),
        beta1: Option<f64> => |it| it.number(BETA1),
        beta2: Option<f64> => |it| it.number(BETA2),
        tau: Option<f64> = Key::short_for(&["eps", "epsilon"]) => |it| it.number(TAU),
        trim: Option<f64> => |it| it.number(TRIM),
        pub(super) plain: Option<Patterns>,
    }
}

impl Strategy {
    pub(super) fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(FEDAVG)
    }

    /// The numbers that the job file gives.
    fn written(&self) -> impl Iterator<Item = (String, f64)> + use<> {
        let table = toml::Table::try_from(self).unwrap_or_default(); // it was read from one
        table
            .into_iter()
            .filter_map(|(key, value)| Some((key, value.as_float()?)))
    }

    /// One of its numbers, as it is written or else by default. `None` if the strategy takes no such number.
    fn number(&self, wanted: &str) -> Option<f64> {
        let (_, defaults) = STRATEGIES.iter().find(|(name, _)| *name == self.name())?;
        let (_, default) = defaults.iter().find(|(key, _)| *key == wanted)?;
        let written = self.written().find(|(key, _)| key == wanted);
        Some(written.map_or(*default, |(_, number)| number))
    }

    pub fn reducer(&self) -> Reducer {
        match self.number(TRIM) {
            Some(trim) => Reducer::TrimmedMean(trim),
            None if self.name() == MEDIAN => Reducer::Median,
            None => Reducer::Mean,
        }
    }

    pub fn trims(&self) -> bool {
        self.number(TRIM).is_some_and(|trim| trim > 0.0)
    }

    /// Its optimiser for a model, if it has one.
    pub fn optimizer(&self, model: &Layout) -> Result<Option<Optimizer>> {
        let usual = Patterns::try_from(USUALLY_PLAIN.map(String::from).to_vec())
            .map_err(anyhow::Error::msg)?;
        let plain = self.plain.as_ref().unwrap_or(&usual);
        let names = model.tensors().iter().map(|tensor| tensor.name.clone());
        Ok(self
            .rule()
            .map(|rule| rule.with_plain(names.filter(|name| plain.matches(name)))))
    }

    fn rule(&self) -> Option<Optimizer> {
        let number = |key| self.number(key);
        let rate = number(LEARNING_RATE)?;
        Some(match self.name() {
            FEDAVGM => Optimizer::momentum(rate, number(MOMENTUM)?),
            FEDADAM => Optimizer::adam(rate, number(BETA1)?, number(BETA2)?, number(TAU)?),
            FEDYOGI => Optimizer::yogi(rate, number(BETA1)?, number(BETA2)?, number(TAU)?),
            _ => Optimizer::adagrad(rate, number(BETA1)?, number(TAU)?),
        })
    }

    pub(super) fn check(&self) -> Result<(), Mistake> {
        let name = self.name();
        let names = STRATEGIES.map(|(name, _)| name);
        let near = nearest(name, names).0;
        let remedy = if name.eq_ignore_ascii_case("fedprox") {
            "FedProx is a term in the trainer's loss, with fedavg here".into()
        } else {
            format!("the nearest is {near}")
        };
        require(
            name == near,
            "strategy.name",
            format!(
                "{name:?} is not one of the strategies {}; {remedy}",
                names.join(", ")
            ),
        )?;

        let not_taken =
            |key: &str| format!("{name} takes no {key}; remove it, or name a strategy that does");
        for (key, value) in self.written() {
            let key = key.as_str();
            let (is_allowed, allowed) = match key {
                LEARNING_RATE | TAU => (value.is_finite() && value > 0.0, "above 0"),
                TRIM => ((0.0..0.5).contains(&value), "from 0 to below 0.5"),
                _ => ((0.0..1.0).contains(&value), "from 0 to below 1"),
            };
            let path = format!("strategy.{key}");
            require(self.number(key).is_some(), &path, not_taken(key))?;
            require(
                is_allowed,
                &path,
                format!("{key} must be {allowed}, not {value}"),
            )?;
        }
        require(
            self.plain.is_none() || self.rule().is_some(),
            "strategy.plain",
            not_taken("plain"),
        )
    }
}
