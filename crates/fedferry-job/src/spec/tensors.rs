//! `[tensors]`: which parts of the model are trained together, which are not trained, and which each site keeps.
//! `[transfer]`: how their change is rounded for its way.

use std::collections::BTreeSet;

use fedferry_tensor::{Bits, Layout, Model, Reducer, Rounding};
use serde::{Deserialize, Serialize};

use super::JobSpec;
use super::keys::{FlatSettings, Setting, keys};
use super::patterns::Patterns;
use super::source::{Mistake, require};

keys! {
    #[derive(Debug, Clone, Default, Serialize, Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table, [tensors]")]
    pub struct TensorRules {
        pub(super) train: Option<Patterns>,
        #[serde(default)]
        pub(super) frozen: Patterns => |it| it.frozen.unless_empty().cloned(),
        #[serde(default)]
        pub(super) local: Patterns => |it| it.local.unless_empty().cloned(),
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// It comes back from the sites, and is averaged.
    Shared,
    Frozen,
    /// Each site trains and keeps its own.
    Local,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Shared, Self::Frozen, Self::Local];

    /// That of a task's model which has the tensors of this role.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Shared => "model",
            Self::Frozen => "frozen",
            Self::Local => "local",
        }
    }
}

pub(super) fn names_in(model: &Layout) -> impl Iterator<Item = &str> {
    model.tensors().iter().map(|tensor| tensor.name.as_str())
}

impl TensorRules {
    /// Those that an output folder has recorded.
    pub fn from_settings(settings: &FlatSettings) -> Option<Self> {
        let lines = settings.iter().filter_map(|(key, list)| {
            Some(format!("{} = {list}\n", key.strip_prefix("tensors.")?))
        });
        toml::from_str(&lines.collect::<String>()).ok()
    }

    /// Whether both give each tensor of `model` the same role.
    pub fn agrees_with(&self, other: &Self, model: &Layout) -> bool {
        names_in(model).all(|name| self.role(name) == other.role(name))
    }

    pub fn is_whole_model(&self) -> bool {
        self.train.is_none() && self.frozen.is_empty() && self.local.is_empty()
    }

    pub fn names_trained(&self) -> bool {
        self.train.is_some()
    }

    pub fn has_local(&self) -> bool {
        !self.local.is_empty()
    }

    pub fn role(&self, name: &str) -> Role {
        let is_trained = self.train.as_ref().is_none_or(|train| train.matches(name));
        if self.local.matches(name) {
            Role::Local
        } else if is_trained && !self.frozen.matches(name) {
            Role::Shared
        } else {
            Role::Frozen
        }
    }

    /// Whether a tensor is frozen only because `train` does not name it.
    pub fn is_unnamed(&self, name: &str) -> bool {
        self.role(name) == Role::Frozen && !self.frozen.matches(name)
    }

    /// The lines of a job file that would each give a role to the tensors of `model` that are named in `changed`.
    pub fn lines_for(&self, changed: &BTreeSet<String>, model: &Layout) -> String {
        let (wanted, others): (Vec<_>, Vec<_>) =
            names_in(model).partition(|name| changed.contains(*name));
        let train = self.train.clone().unwrap_or_default();
        let choices = [
            ("train", &train, "to average them over the sites"),
            ("local", &self.local, "to let each site keep its own"),
            ("frozen", &self.frozen, "to drop their changes"),
        ];
        let lines = choices.map(|(key, patterns, purpose)| {
            let list = patterns.covering(&wanted, &others);
            let list = list.map_or("[...]".into(), |list| list.to_toml());
            format!("{key} = {list}    # {purpose}")
        });
        lines.join("\n")
    }

    pub fn select(&self, model: &Model, role: Role) -> Result<Model, fedferry_tensor::Error> {
        model.select(|tensor| self.role(&tensor.name) == role)
    }

    /// The line of a job file that freezes what `result` lacks of `expected`, if it lacks some tensors but not all.
    pub fn line_to_freeze(&self, expected: &Layout, result: &Layout) -> Option<String> {
        let (sent, lacking): (Vec<_>, Vec<_>) =
            names_in(expected).partition(|name| result.tensor(name).is_some());
        if sent.is_empty() || lacking.is_empty() || result.looks_renamed_from(expected) {
            return None;
        }
        Some(format!(
            "frozen = {}",
            self.frozen.covering(&lacking, &sent)?.to_toml()
        ))
    }
}

keys! {
    #[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
    #[serde(deny_unknown_fields, expecting = "a table, [transfer]")]
    pub struct Transfer {
        #[serde(skip_serializing_if = "Option::is_none")]
        bits: Option<BitCount>,
        #[serde(skip_serializing_if = "Option::is_none")]
        keep: Option<Share>,
    }
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "i64")]
struct BitCount(i64);

impl TryFrom<i64> for BitCount {
    type Error = String;

    fn try_from(count: i64) -> Result<Self, String> {
        match count {
            4 | 8 => Ok(Self(count)),
            _ => Err(format!(
                "bits must be 8 or 4, not {count}; leave it out to send models exactly"
            )),
        }
    }
}

impl Setting for BitCount {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        self.0.store(key, into);
    }
}

/// Of a change's values.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
#[serde(try_from = "f64")]
struct Share(f64);

impl TryFrom<f64> for Share {
    type Error = String;

    fn try_from(share: f64) -> Result<Self, String> {
        if (0.001..=0.5).contains(&share) {
            return Ok(Self(share));
        }
        Err(format!(
            "keep must be a share from 0.001 to 0.5, such as 0.03 for 3%, not {share}; leave it out to send models exactly"
        ))
    }
}

impl Setting for Share {
    fn store(&self, key: &str, into: &mut FlatSettings) {
        self.0.store(key, into);
    }
}

impl Transfer {
    pub fn is_exact(&self) -> bool {
        self.key().is_none()
    }

    /// The one that is set.
    pub fn key(self) -> Option<&'static str> {
        let bits = self.bits.map(|_| "bits");
        bits.or(self.keep.map(|_| "keep"))
    }

    /// With its table's name, for a message.
    pub(super) fn full_key(self) -> &'static str {
        match self.bits {
            Some(_) => "transfer.bits",
            None => "transfer.keep",
        }
    }

    /// That of a site's change.
    pub fn rounding_up(self) -> Option<Rounding> {
        match (self.bits, self.keep) {
            (Some(BitCount(4)), _) => Some(Bits::Four.into()),
            (Some(_), _) => Some(Bits::Eight.into()),
            (None, keep) => keep.map(|Share(share)| Rounding::Largest(share)),
        }
    }

    /// That of the coordinator's. The sites' largest changes are in different places, so it keeps twice their share.
    pub fn rounding_down(self) -> Option<Rounding> {
        Some(match self.rounding_up()? {
            Rounding::Largest(share) => Rounding::Largest(2.0 * share),
            steps => steps,
        })
    }
}

impl JobSpec {
    pub(super) fn check_transfer(&self) -> Result<(), Mistake> {
        let transfer = self.transfer;
        let Some(key) = transfer.key() else {
            return Ok(());
        };
        require(
            transfer.bits.is_none() || transfer.keep.is_none(),
            "transfer.keep",
            "bits and keep are two ways to shrink a change; leave one of them out",
        )?;
        require(
            self.secure_aggregation.is_none(),
            transfer.full_key(),
            format!(
                "{key} cannot be used with [secure_aggregation], since every masked value must travel with all its bits; leave one of them out"
            ),
        )?;
        require(
            transfer.keep.is_none() || self.strategy.reducer() == Reducer::Mean,
            "transfer.keep",
            "keep cannot be used with the strategies median and trimmed_mean: most sites send no change of any one value, so those would drop nearly all of them; use bits, or another strategy",
        )
    }

    /// Whether a site goes on from what it has kept of the last round in which it counted.
    pub fn has_state_at_sites(&self) -> bool {
        self.tensors.has_local() || !self.transfer.is_exact()
    }
}
