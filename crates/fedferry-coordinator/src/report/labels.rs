//! What tells runs apart: their folders' names, and the settings that differ in any round.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::run::Run;
use crate::workflow::study::checkpoint::Period;

const KEYS_IN_LABEL: usize = 4;
const CHANGES_SHOWN: usize = 4;
/// The keys that only say for how long a run goes on. Their earlier values have left no trace in it.
const OF_LENGTH: [&str; 3] = ["rounds", "evaluate.patience", "evaluate.min_delta"];
/// These keys of a history have hashes for their values.
const HASHES: [&str; 2] = ["app", "model"];
const STRATEGY: &str = "strategy.name";

/// Whether runs that differ only in this key are repeats.
pub(super) fn is_seed(key: &str) -> bool {
    key.rsplit('.').next() == Some("seed")
}

/// Those from which a run had other settings or another app, and not just more rounds.
pub(super) fn rounds_of_change(run: &Run) -> Vec<u64> {
    let history = history_of(run, u64::MAX);
    let changes = history.values().flat_map(|values| values.0.iter().skip(1));
    changes.map(|(round, _)| *round).sorted().dedup().collect()
}

/// A setting's value as a page has it. Pages are passed around, and no site may see another's settings or paths.
pub(super) fn shown<'a>(key: &str, value: Option<&'a String>) -> &'a str {
    match value {
        None => "not set",
        Some(_) if key.starts_with("site_config.") || key.starts_with("site_datasets.") => {
            "not shown"
        }
        Some(value) => value,
    }
}

/// The values that one key has had in a run, each with its first round. `None` stands for a key that was not set.
#[derive(PartialEq)]
pub(super) struct Values(Vec<(u64, Option<String>)>);

impl Values {
    /// The one that it had in `round`, as the job file would have it.
    pub(super) fn in_round(&self, key: &str, round: u64) -> Json {
        let latest = self.0.iter().rfind(|(first, _)| *first <= round);
        let Some((_, Some(value))) = latest else {
            return Json::Null;
        };
        let text = shown(key, Some(value));
        match text.parse::<toml::Value>() {
            Ok(value) if !HASHES.contains(&key) => json!(value),
            _ => text.into(),
        }
    }

    /// Its one value, or else all of them in words.
    pub(super) fn to_json(&self, key: &str) -> Json {
        match self.0.len() {
            1 => self.in_round(key, 0),
            _ => self.describe(key, 200).into(),
        }
    }

    /// Such as `0.1, then 0.02 from round 8`, with each value of `key` cut to `width`.
    pub(super) fn describe(&self, key: &str, width: usize) -> String {
        let describe = |(place, (round, value)): (usize, &(u64, Option<String>))| {
            let value = shown(key, value.as_ref());
            match place {
                0 => format!("{value:.width$}"),
                1..=CHANGES_SHOWN => format!(", then {value:.width$} from round {round}"),
                _ => ", and so on".into(),
            }
        };
        self.0
            .iter()
            .enumerate()
            .take(CHANGES_SHOWN + 2)
            .map(describe)
            .collect()
    }
}

/// By key. The hashes of the app and of the starting model are among them.
pub(super) type History = BTreeMap<String, Values>;

/// Of the rounds up to `last`.
fn history_of(run: &Run, last: u64) -> History {
    let short = |hash: &str| format!("{hash:.8}");
    let periods = || run.stored.periods.iter().filter(|it| it.from_round <= last);
    let values_of = |value_in: &dyn Fn(&Period) -> Option<String>| {
        let mut values: Vec<_> = periods().map(|it| (it.from_round, value_in(it))).collect();
        values.dedup_by(|later, earlier| later.1 == earlier.1);
        // Rounds before the first period have no record.
        values.iter_mut().take(1).for_each(|first| first.0 = 0);
        Values(values)
    };
    let only = |value: String| Values(vec![(0, Some(value))]);

    let keys = periods().flat_map(|period| period.settings.keys()).unique();
    let mut history = History::new();
    for key in keys.filter(|key| !OF_LENGTH.contains(&key.as_str())) {
        let values = values_of(&|period| period.settings.get(key).cloned());
        history.insert(key.clone(), values);
    }
    for key in OF_LENGTH {
        let latest = run.stored.settings().and_then(|settings| settings.get(key));
        history.extend(latest.map(|value| (key.to_owned(), only(value.clone()))));
    }
    if periods().next().is_some() {
        let apps = values_of(&|period| period.app.as_deref().map(short));
        history.insert("app".into(), apps);
    }
    history.insert("model".into(), only(short(run.stored.initial_model())));
    history
}

pub(super) struct Labels<'a> {
    runs: &'a [Run],
    /// Of each run.
    pub(super) histories: Vec<History>,
    pub(super) differing: Vec<String>,
    /// Those of them that go into a label.
    pub(super) telling: Vec<String>,
}

impl<'a> Labels<'a> {
    pub(super) fn of(runs: &'a [Run]) -> Self {
        let histories: Vec<_> = runs.iter().map(|run| history_of(run, u64::MAX)).collect();
        // A run that recorded no settings would differ in every one.
        let both = runs.iter().zip(&histories);
        let recorded: Vec<_> = both
            .filter(|(run, _)| run.stored.settings().is_some())
            .map(|(_, it)| it)
            .collect();
        let keys: BTreeSet<_> = recorded.iter().flat_map(|history| history.keys()).collect();
        let differs = |key: &&String| !recorded.iter().map(|it| it.get(*key)).all_equal();
        let differing: Vec<_> = keys.into_iter().filter(differs).cloned().collect();
        // A number that differs only between strategies says no more than the strategy's name.
        let is_telling = |key: &&String| {
            let differ_in_one_strategy = |(a, b): (&&History, &&History)| {
                a.get(STRATEGY) == b.get(STRATEGY) && a.get(*key) != b.get(*key)
            };
            *key == STRATEGY
                || !key.starts_with("strategy.")
                || recorded
                    .iter()
                    .tuple_combinations()
                    .any(differ_in_one_strategy)
        };
        Self {
            runs,
            telling: differing.iter().filter(is_telling).cloned().collect(),
            differing,
            histories,
        }
    }

    /// The settings other than seeds that tell a run from the others, in its rounds up to `last`.
    pub(super) fn settings_up_to(&self, run: &Run, last: u64) -> String {
        let history = history_of(run, last);
        let setting =
            |key: &String| Some(format!("{key} = {}", history.get(key)?.describe(key, 30)));
        let keys = self.telling.iter().filter(|key| !is_seed(key));
        keys.filter_map(setting).take(KEYS_IN_LABEL).join(", ")
    }

    /// As much of the end of its folder's path as tells it from the others'.
    pub(super) fn name_of(&self, run: &Run) -> String {
        let folder = run.stored.files.folder();
        let parts: Vec<_> = folder.iter().collect();
        let mut endings = (0..parts.len())
            .rev()
            .map(|start| PathBuf::from_iter(&parts[start..]));
        let is_unique = |ending: &PathBuf| {
            let folders = self.runs.iter().map(|other| other.stored.files.folder());
            folders.filter(|other| other.ends_with(ending)).count() == 1
        };
        endings
            .find(is_unique)
            .unwrap_or(folder.into())
            .display()
            .to_string()
    }
}
