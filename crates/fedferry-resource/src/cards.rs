//! A machine's GPUs, and which of them `CUDA_VISIBLE_DEVICES` shows.

use std::path::PathBuf;

use crate::ConfigError;

/// A GPU, or one MIG instance of a GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// What names it in a job's `CUDA_VISIBLE_DEVICES`: its index in PCI order, or an instance's UUID.
    pub id: String,
    /// Its UUID, which starts with `GPU-` or `MIG-`.
    pub uuid: String,
    /// Its memory.
    pub bytes: u64,
    /// Its MIG instances. A GPU that has some can be used only through them.
    pub instances: Vec<Card>,
    /// Such as `/dev/nvidia0`, whose number need not be its index. A MIG instance has none.
    pub device_file: Option<PathBuf>,
    /// In MIG mode, even if no instance has been made yet.
    pub(crate) is_split: bool,
}

impl Card {
    /// The GPU with this index.
    pub fn new(index: u32, uuid: &str, bytes: u64) -> Self {
        Self {
            id: index.to_string(),
            uuid: uuid.into(),
            bytes,
            instances: Vec::new(),
            device_file: None,
            is_split: false,
        }
    }

    /// This with one more MIG instance.
    pub fn with_instance(mut self, uuid: &str, bytes: u64) -> Self {
        self.instances.push(Self {
            id: uuid.into(),
            ..Self::new(0, uuid, bytes)
        });
        self
    }

    /// What can be used of `cards` under this value of `CUDA_VISIBLE_DEVICES`, in its order.
    ///
    /// An entry is an index, a UUID or the unique start of one. As for CUDA, the list ends at the first entry that
    /// names nothing. Naming a card twice, for which CUDA shows none at all, is an error.
    pub fn visible(cards: &[Self], variable: Option<&str>) -> Result<Vec<Self>, ConfigError> {
        let Some(list) = variable else {
            return Ok(cards.iter().flat_map(Self::usable).cloned().collect());
        };
        let mut shown: Vec<Self> = Vec::new();
        for entry in list.split(',').map(str::trim) {
            let Some(found) = find(cards, entry) else {
                break;
            };
            for card in found.usable() {
                if shown.iter().any(|earlier| earlier.uuid == card.uuid) {
                    return Err(ConfigError(format!(
                        "CUDA_VISIBLE_DEVICES names GPU {} twice; name it once",
                        card.id
                    )));
                }
                shown.push(card.clone());
            }
        }
        Ok(shown)
    }

    fn usable(&self) -> &[Self] {
        if self.instances.is_empty() && !self.is_split {
            std::slice::from_ref(self)
        } else {
            &self.instances
        }
    }
}

fn find(cards: &[Card], entry: &str) -> Option<Card> {
    // The older form of an instance: MIG-GPU-UUID/GPU INSTANCE/COMPUTE INSTANCE.
    if let Some((parent, place)) = entry
        .strip_prefix("MIG-")
        .and_then(|rest| rest.split_once('/'))
    {
        let (first, second) = place.split_once('/')?;
        first.parse::<u32>().and(second.parse::<u32>()).ok()?;
        // Nothing says which instance has these numbers, so it counts as the smallest.
        let bytes = find(cards, parent)?
            .instances
            .iter()
            .map(|instance| instance.bytes)
            .min()?;
        return Some(Card {
            id: entry.into(),
            ..Card::new(0, entry, bytes)
        });
    }
    if entry.starts_with("GPU-") || entry.starts_with("MIG-") {
        let all = cards
            .iter()
            .flat_map(|card| [card].into_iter().chain(&card.instances));
        let mut matching =
            all.filter(|card| card.uuid.to_lowercase().starts_with(&entry.to_lowercase()));
        return matching
            .next()
            .filter(|_| matching.next().is_none())
            .cloned();
    }
    // CUDA reads a number as far as it goes.
    let digits = entry
        .strip_prefix('+')
        .unwrap_or(entry)
        .split(|char: char| !char.is_ascii_digit())
        .next()?;
    let index = digits.parse::<u32>().ok()?.to_string();
    cards.iter().find(|card| card.id == index).cloned()
}
