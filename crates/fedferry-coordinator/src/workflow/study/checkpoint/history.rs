//! `settings.json`: the settings and the app that each round had, and which of their changes a job may go on with.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::app::{FileHashes, Omitted};
use fedferry_job::spec::{FlatSettings, JobSpec, OnChange, TensorRules};
use fedferry_job::support::{counted, files};
use serde::{Deserialize, Serialize};

use super::state::{AFRESH, State};
use crate::workflow::study::plan::StepKind;
use crate::workflow::study::setup::Study;

const RANGE: &str = "secure_aggregation.range";
const CHANGES_SHOWN: usize = 10;

/// Some rounds with the same settings and app.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Period {
    pub(crate) from_round: u64,
    /// How many rounds and evaluations came before it.
    from_step: u64,
    /// A hash of the app's files. It is unknown for rounds from formats 1 and 2.
    pub(crate) app: Option<String>,
    pub(crate) settings: FlatSettings,
    /// Dropped once no later attempt can be compared with this period.
    pub(super) files: FileHashes,
    /// Whether its app is the one before, less some files. Sites then keep to the sums that they have made with that.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    has_lost_files: bool,
}

impl Period {
    pub(super) fn new(state: &State, settings: FlatSettings, files: FileHashes) -> Self {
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
            has_lost_files: false,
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
        // No folder of format 1 or 2 was made with any of these.
        settings.retain(|key, _| {
            !matches!(JobSpec::on_change(key), OnChange::Fixed | OnChange::Shapes)
                && !is_within(key, "evaluate")
        });
        settings.insert("strategy.name".into(), r#""fedavg""#.into());
        Self {
            from_round: 0,
            from_step: 0,
            app: None,
            settings,
            files: self.files.clone(),
            has_lost_files: false,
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

    /// Whether each of its files is as it was `before`, and some have been lost since an earlier app.
    fn only_lacks_files_of(&self, before: &Self) -> bool {
        let mut files = self.files.iter();
        files.all(|(name, hash)| before.files.get(name) == Some(hash))
            && (self.files.len() < before.files.len() || before.has_lost_files)
    }

    fn changed_files(&self, before: &Self, left_out: &[Omitted]) -> FileChanges {
        let left_out: BTreeSet<_> = left_out.iter().map(|it| Path::new(&it.name)).collect();
        let mut changes = FileChanges::default();
        for name in differing(&before.files, &self.files) {
            let is_left_out = Path::new(name).ancestors().any(|it| left_out.contains(it));
            let (list, change) = match (
                before.files.contains_key(name),
                self.files.contains_key(name),
            ) {
                (false, _) => (&mut changes.edits, "is new"),
                (_, false) if is_left_out => (&mut changes.left_out, "is left out"),
                (_, false) => (&mut changes.edits, "is gone"),
                _ => (&mut changes.edits, "has changed"),
            };
            list.push(format!("the app's {name} {change}"));
        }
        changes
    }

    fn is_secure(&self) -> bool {
        self.settings.keys().any(|key| key == RANGE)
    }
}

/// A sentence for each file.
#[derive(Default)]
struct FileChanges {
    edits: Vec<String>,
    /// These are still in the app's folder, and no longer go to the sites.
    left_out: Vec<String>,
}

fn differing<'a>(
    a: &'a BTreeMap<String, String>,
    b: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<_> = a.keys().chain(b.keys()).collect();
    keys.into_iter().filter(|key| a.get(*key) != b.get(*key))
}

fn is_within(key: &str, table: &str) -> bool {
    key.split('.').next() == Some(table)
}

pub(super) fn listed(changes: &[String]) -> String {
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
        if !files::is_there(path)? {
            return Ok(Self::default());
        }
        let read = || anyhow::Ok(serde_json::from_slice(&fs::read(path)?)?);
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

    pub(super) fn has_app_lost_files(&self) -> bool {
        self.periods
            .last()
            .is_some_and(|period| period.has_lost_files)
    }

    /// Adds `next` and says what it changes, unless the job may not go on with it. For a workflow, which may have no step
    /// left, it returns the changes that would shape results instead.
    pub(super) fn go_on(
        &mut self,
        mut next: Period,
        left_out: &[Omitted],
        state: &State,
        study: &Study,
    ) -> Result<Vec<String>> {
        let mut changes = Vec::new();
        next.has_lost_files = self
            .periods
            .last()
            .is_some_and(|last| next.only_lacks_files_of(last));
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
            changes = check_and_announce(&before, &next, left_out, state, study, was_to_evaluate)?;
            if (&before.app, &before.settings) == (&next.app, &next.settings) {
                return Ok(changes);
            }
        }
        for period in self.periods.iter_mut().rev().skip(1) {
            period.files.clear();
        }
        self.periods.push(next);
        Ok(changes)
    }
}

fn check_and_announce(
    before: &Period,
    next: &Period,
    left_out: &[Omitted],
    state: &State,
    study: &Study,
    was_to_evaluate: bool,
) -> Result<Vec<String>> {
    let done = state.rounds_done;
    let plan = study.plan();
    ensure!(
        next.is_secure() || !before.is_secure(),
        "its rounds have had secure aggregation, and without that the server would see each site's update; put [secure_aggregation] back into the job file, or {AFRESH}"
    );
    // A pattern may be added that only says what held anyway.
    let has_same_roles = TensorRules::from_settings(&before.settings)
        .is_some_and(|rules| rules.agrees_with(&study.job.tensors, study.initial.layout()));
    let is_fixed = |key: &str| {
        JobSpec::on_change(key) == OnChange::Fixed && !(has_same_roles && key == "tensors.frozen")
    };
    let fixed = next.changed_settings(before, is_fixed);
    if !fixed.is_empty() {
        bail!(
            "[strategy], [tensors] and [transfer] cannot change after {}, but {}; change that back, or {AFRESH}",
            counted(done, "round"),
            listed(&fixed)
        );
    }

    let only_evaluates = study.job.only_evaluates();
    let secure = study.job.secure_aggregation.zip(before.settings.get(RANGE));
    let is_range_as_written = secure.is_some_and(|(it, recorded)| it.was_recorded_as(recorded));
    let is_shaping = |key: &str| {
        if key == RANGE && is_range_as_written {
            return false;
        }
        matches!(JobSpec::on_change(key), OnChange::Shapes | OnChange::Code)
            || (only_evaluates && key == "sites")
    };
    let files = next.changed_files(before, left_out);
    let mut changes = files.edits;
    changes.extend(next.changed_settings(before, is_shaping));
    if study.job.runs_workflow() {
        return Ok(changes);
    }
    let progress = state.progress();
    let has_rounds_left = done < plan.rounds && !plan.stops_early(progress);
    let step = plan.next_step(progress);
    // The code of a last evaluation that has failed may be mended, though no round is trained with it.
    let is_mending = step.is_some_and(|step| step.kind == StepKind::Evaluate)
        && was_to_evaluate
        && next
            .changed_settings(before, |key| JobSpec::on_change(key) == OnChange::Shapes)
            .is_empty();
    if !changes.is_empty() && !has_rounds_left && !is_mending {
        let remedy = if only_evaluates {
            "Use another --out, or on a standing server submit a new job".into()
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

    changes.extend(files.left_out);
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
    Ok(Vec::new())
}
