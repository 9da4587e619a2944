//! `settings.json`: the settings and the app that each round had, and which of their changes a job may go on with.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};

use super::state::{AFRESH, State};
use crate::app::FileHashes;
use crate::coordinator::plan::StepKind;
use crate::coordinator::study::Study;
use crate::job::{Settings, TensorRules};
use crate::support::{counted, files};

/// The keys that the checkpoint's own form depends on.
const FIXED: [&str; 3] = ["strategy", "tensors", "transfer"];
/// The other keys that would have made another model, and that no folder of format 1 or 2 was made with.
const NEWER_SHAPING: [&str; 5] = [
    "config",
    "site_config",
    "sites_per_round",
    "seed",
    "secure_aggregation",
];
const OLDER_SHAPING: [&str; 2] = ["trainer", "format"];
const CHANGES_SHOWN: usize = 10;

/// Some rounds with the same settings and app.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Period {
    pub(crate) from_round: u64,
    /// How many rounds and evaluations came before it.
    from_step: u64,
    /// A hash of the app's files. It is unknown for rounds from formats 1 and 2.
    pub(crate) app: Option<String>,
    pub(crate) settings: Settings,
    /// Dropped once no later attempt can be compared with this period.
    files: FileHashes,
}

impl Period {
    pub(super) fn new(state: &State, settings: Settings, files: FileHashes) -> Self {
        let mut hasher = blake3::Hasher::new();
        for (name, hash) in &files {
            hasher.update(format!("{hash} {name}\0").as_bytes());
        }
        Self {
            from_round: state.rounds_done,
            from_step: state.steps_done(),
            app: Some(hasher.finalize().to_string()),
            settings,
            files,
        }
    }

    pub(crate) fn sites(&self) -> Vec<String> {
        let list = self.settings.get("sites");
        let sites = list.and_then(|list| serde_json::from_str(list).ok());
        sites.unwrap_or_default()
    }

    /// What rounds that recorded nothing are taken to have had: these settings, less those that did not exist.
    fn unrecorded(&self) -> Self {
        let mut settings = self.settings.clone();
        settings.retain(|key, _| {
            !is_among(key, &FIXED)
                && !is_among(key, &NEWER_SHAPING)
                && !is_among(key, &["evaluate"])
        });
        settings.insert("strategy.name".into(), r#""fedavg""#.into());
        Self {
            from_round: 0,
            from_step: 0,
            app: None,
            settings,
            files: self.files.clone(),
        }
    }

    /// How the settings that `is_wanted` picks differ from those `before`.
    fn changed_settings(&self, before: &Self, is_wanted: impl Fn(&str) -> bool) -> Vec<String> {
        let describe = |key: &String| {
            let [old, new] = [before, self]
                .map(|period| period.settings.get(key).map_or("not set", String::as_str));
            format!("{key} was {old:.80} and is {new:.80}")
        };
        differing(&before.settings, &self.settings)
            .filter(|key| is_wanted(key))
            .map(describe)
            .collect()
    }

    fn changed_files(&self, before: &Self) -> Vec<String> {
        let describe = |name: &String| match (
            before.files.contains_key(name),
            self.files.contains_key(name),
        ) {
            (false, _) => format!("the app's {name} is new"),
            (_, false) => format!("the app's {name} is gone"),
            _ => format!("the app's {name} has changed"),
        };
        differing(&before.files, &self.files)
            .map(describe)
            .collect()
    }
}

fn differing<'a>(
    a: &'a BTreeMap<String, String>,
    b: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<_> = a.keys().chain(b.keys()).collect();
    keys.into_iter().filter(|key| a.get(*key) != b.get(*key))
}

fn is_among(key: &str, tops: &[&str]) -> bool {
    key.split('.').next().is_some_and(|top| tops.contains(&top))
}

fn listed(changes: &[String]) -> String {
    match changes.split_at_checked(CHANGES_SHOWN) {
        Some((shown, rest @ [_, ..])) => format!("{}; and {} more", shown.join("; "), rest.len()),
        _ => changes.join("; "),
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct History {
    pub(super) periods: Vec<Period>,
}

impl History {
    /// Formats 1 and 2 have none.
    pub(super) fn read(path: &Path) -> Result<Self> {
        let read = || match fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Self::default()),
            bytes => anyhow::Ok(serde_json::from_slice(&bytes?)?),
        };
        read().with_context(|| format!("cannot use {}", path.display()))
    }

    pub(super) fn write(&self, path: &Path) -> Result<()> {
        files::write_durably(path, &serde_json::to_vec_pretty(self)?)
    }

    /// The fewest sites that the first round could have had.
    pub(super) fn least_sites(&self) -> Option<usize> {
        let first = self.periods.first()?;
        let count = |key: &str| first.settings.get(key)?.parse().ok();
        count("min_sites")
            .or(count("sites_per_round"))
            .or(Some(first.sites().len()))
    }

    /// Adds `next` and says what it changes, unless the job may not go on with it.
    pub(super) fn go_on(&mut self, next: Period, state: &State, study: &Study) -> Result<()> {
        let was_to_evaluate = self
            .periods
            .last()
            .is_some_and(|period| period.settings.contains_key("evaluate.every"));
        // A period in which nothing was finished has left no trace.
        self.periods
            .retain(|period| period.from_step < state.steps_done());
        if state.steps_done() > 0 {
            let before = self
                .periods
                .last()
                .cloned()
                .unwrap_or_else(|| next.unrecorded());
            check_and_announce(&before, &next, state, study, was_to_evaluate)?;
            if (&before.app, &before.settings) == (&next.app, &next.settings) {
                return Ok(());
            }
        }
        for period in self.periods.iter_mut().rev().skip(1) {
            period.files.clear();
        }
        self.periods.push(next);
        Ok(())
    }
}

fn check_and_announce(
    before: &Period,
    next: &Period,
    state: &State,
    study: &Study,
    was_to_evaluate: bool,
) -> Result<()> {
    let done = state.rounds_done;
    let plan = study.plan();
    // A pattern may be added that only says what held anyway.
    let has_same_roles = TensorRules::from_settings(&before.settings)
        .is_some_and(|rules| rules.agrees_with(&study.job.tensors, study.initial.layout()));
    let is_fixed =
        |key: &str| is_among(key, &FIXED) && !(has_same_roles && key == "tensors.frozen");
    let fixed = next.changed_settings(before, is_fixed);
    if !fixed.is_empty() {
        bail!(
            "[strategy], [tensors] and [transfer] cannot change after {}, but {}; change that back, or {AFRESH}",
            counted(done, "round"),
            listed(&fixed)
        );
    }

    let only_evaluates = plan.rounds == 0;
    let is_shaping = |key: &str| {
        is_among(key, &NEWER_SHAPING)
            || is_among(key, &OLDER_SHAPING)
            || (only_evaluates && key == "sites")
    };
    let mut changes = next.changed_files(before);
    changes.extend(next.changed_settings(before, is_shaping));
    let progress = state.progress();
    let has_rounds_left = done < plan.rounds && !plan.stops_early(progress);
    let step = plan.next_step(progress);
    // The code of a last evaluation that has failed may be mended, though no round is trained with it.
    let is_mending = step.is_some_and(|step| step.kind == StepKind::Evaluate)
        && was_to_evaluate
        && next
            .changed_settings(before, |key| is_among(key, &NEWER_SHAPING))
            .is_empty();
    if !changes.is_empty() && !has_rounds_left && !is_mending {
        let remedy = if only_evaluates {
            "Use another --out".into()
        } else if plan.stops_early(progress) {
            format!("Raise evaluate.patience to go on with it, or {AFRESH}")
        } else {
            format!("Add rounds to go on with it, or {AFRESH}")
        };
        bail!(
            "no round is left to run, so its results would be those from before this change: {}. {remedy}",
            listed(&changes)
        );
    }

    changes.extend(next.changed_settings(before, |key| !is_shaping(key) && key != "rounds"));
    match step {
        _ if changes.is_empty() => {}
        Some(step) if has_rounds_left => tracing::warn!(
            "from {step} on, the job differs from the rounds before: {}",
            listed(&changes)
        ),
        _ => tracing::warn!(
            "no round is trained with this change, as none is left: {}",
            listed(&changes)
        ),
    }
    Ok(())
}
