//! `state.json`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_job::privacy::Spending;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{counted, files, names};
use fedferry_tensor::Model;
use serde::{Deserialize, Serialize};

use super::best::{Best, Evaluations};
use super::home::Home;
use super::names::RESULT;
use crate::job::metrics::Lengths;
use crate::workflow::study::plan::Progress;

const FORMAT_VERSION: u32 = 4;
pub(crate) const AFRESH: &str =
    "to start afresh, use another --out, or on a standing server submit a new job";

/// By site, and then by package: each version that it has had, in their order.
pub(crate) type UsedVersions = BTreeMap<String, BTreeMap<String, Vec<String>>>;

/// Replacing this file is what finishes a step.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct State {
    pub(super) format_version: u32,
    pub(super) job_id: String,
    pub(super) attempt: u64,
    /// Where the latest attempt has run. Formats 1 to 3 have none.
    pub(super) home: Option<Home>,
    pub(super) name: String,
    /// BLAKE3 of the starting model's data.
    pub(super) initial_model: String,
    pub(super) rounds_done: u64,
    /// The fingerprint of the model after those rounds. Format 1 has none.
    pub(super) checkpoint: Option<String>,
    pub(super) rounds_bytes: u64,
    /// Whether the sites were told of the end after the last of those rounds.
    pub(super) closed: bool,
    #[serde(flatten)]
    pub(super) metrics: Lengths,
    /// The fingerprint of the optimiser's state after those rounds.
    pub(super) optimizer: Option<String>,
    /// And that of the rounding error, if the job has `bits`.
    pub(super) rounding_error: Option<String>,
    #[serde(default)]
    pub(super) evaluations: Evaluations,
    /// If the job has local tensors or `bits`: the latest task of each site whose result has counted.
    #[serde(default)]
    pub(super) local_from: BTreeMap<String, String>,
    /// By site: the id of the latest state that its trainer has left with a result that counted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) state_from: BTreeMap<String, String>,
    /// If it draws its sites and masks: those of the latest sum with a model and of the latest without, by their keys.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) sums: BTreeMap<String, BTreeSet<String>>,
    /// If a workflow runs in the folder. It has no checkpoints, and `rounds_done` is one more than its highest round.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) journal: Option<JournalMark>,
    /// Whether the sites have been given the model after those rounds as the final one.
    #[serde(default)]
    pub(super) delivered: bool,
    /// And the best model.
    #[serde(default)]
    pub(super) best_delivered: bool,
    /// Whether some site has missed either, so that the next attempt delivers them again.
    #[serde(default)]
    pub(super) delivery_was_missed: bool,
    /// The names in the folder that only some jobs write, and that this one has found free.
    #[serde(default)]
    pub(super) claimed: BTreeSet<String>,
    /// By site: the keys of `[config]` to which it has given other values.
    #[serde(default)]
    pub(super) overridden: BTreeMap<String, BTreeSet<String>>,
    /// By site: what it has last told of its datasets' ledgers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) privacy: BTreeMap<String, Vec<Spending>>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) software: UsedVersions,
    /// Why the latest attempt trains no more rounds, if privacy budgets are the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) out_of_budget: Option<String>,
    /// The latest round that was drawn without some sites, since their budgets were spent, and those sites.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) passed_over: Option<(u64, BTreeSet<String>)>,
    /// On a standing server: who has signed its attempts, each once.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) submitters: Vec<String>,
    /// How the latest attempt has ended, unless it still runs or was killed.
    pub(super) outcome: Option<RunOutcome>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RunOutcome {
    Finished,
    StoppedEarly,
    Failed(String),
}

/// That of the journal, and of the ids of models.
const JOURNAL_VERSION: u32 = 1;

/// A part of `state.json`.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct JournalMark {
    pub(super) format_version: u32,
    /// Those of the journal that count, and their hash.
    pub(crate) bytes: u64,
    pub(crate) hash: String,
    /// How many steps have a line in `rounds.jsonl`. Several may have one round.
    pub(crate) rounds: u64,
    /// The fingerprint of each model that the script held at its last step, by id.
    pub(crate) kept: BTreeMap<String, String>,
    /// The names under which it has saved models.
    pub(crate) saved: BTreeSet<String>,
    /// By name: the id of the model that the file has.
    #[serde(default)]
    pub(super) saved_from: BTreeMap<String, String>,
    /// Those whose files it has written after its last step, and then ended. They are never replaced.
    pub(crate) last_saved: BTreeSet<String>,
}

impl State {
    pub(super) fn fresh(job: &JobSpec, initial: &Model) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        initial.scan(0, initial.layout().data_len(), |piece| {
            hasher.update(piece);
            anyhow::Ok(())
        })?;
        let random = uuid::Uuid::new_v4().to_string();
        // So that a researcher and a site's operator can speak of a job by the same digits.
        let start = job.submitted.as_ref().map_or("", |it| &it.id);
        Ok(Self {
            format_version: FORMAT_VERSION,
            job_id: format!("{start}{}", random.get(start.len()..).unwrap_or_default()),
            attempt: 1,
            home: None,
            name: job.name.clone(),
            initial_model: hasher.finalize().to_string(),
            rounds_done: 0,
            checkpoint: None,
            rounds_bytes: 0,
            closed: false,
            metrics: Lengths::default(),
            optimizer: None,
            rounding_error: None,
            evaluations: Evaluations::default(),
            local_from: job.scored_study.clone().unwrap_or_default().local_from,
            state_from: BTreeMap::new(),
            sums: BTreeMap::new(),
            journal: job.runs_workflow().then(|| JournalMark {
                format_version: JOURNAL_VERSION,
                ..JournalMark::default()
            }),
            delivered: false,
            best_delivered: false,
            overridden: BTreeMap::new(),
            delivery_was_missed: false,
            claimed: BTreeSet::new(),
            privacy: BTreeMap::new(),
            software: UsedVersions::new(),
            out_of_budget: None,
            passed_over: None,
            submitters: job.submitted.iter().map(|it| it.by.clone()).collect(),
            outcome: None,
        })
    }

    pub(super) fn read(path: &Path) -> Result<Self> {
        let json = files::read_versioned(path, FORMAT_VERSION)?;
        let mut state: Self = serde_json::from_value(json)
            .with_context(|| format!("cannot use {}", path.display()))?;
        names::check_segment("a job's id", &state.job_id)?;
        ensure!(
            state.attempt < u64::MAX,
            "{} counts too many attempts",
            path.display()
        );
        if let Some(journal) = &state.journal {
            files::check_version(journal.format_version.into(), JOURNAL_VERSION)
                .with_context(|| format!("cannot use the journal that {} names", path.display()))?;
            let mut own_files = journal
                .kept
                .keys()
                .chain(&journal.saved)
                .chain(&journal.last_saved);
            own_files.try_for_each(|name| names::check_segment("a model's name", name))?;
        }
        // Format 3 counts evaluations with no number too.
        if state.evaluations.best.is_none() {
            state.evaluations.since_best = 0;
        }
        // The sites have the best round's local tensors for as long as that is the latest, whatever was recorded.
        if let Some(best) = &mut state.evaluations.best
            && best.rounds() == state.rounds_done
        {
            best.local_from
                .get_or_insert_with(|| state.local_from.clone());
        }
        Ok(state)
    }

    pub(super) fn steps_done(&self) -> u64 {
        self.round_records().saturating_add(self.evaluations.count)
    }

    /// How many lines of `rounds.jsonl` count.
    pub(super) fn round_records(&self) -> u64 {
        self.journal
            .as_ref()
            .map_or(self.rounds_done, |it| it.rounds)
    }

    pub(super) fn progress(&self) -> Progress {
        Progress {
            rounds_done: self.rounds_done,
            is_evaluated: self.evaluations.is_current,
            evaluations_since_best: self.evaluations.since_best,
            is_out_of_budget: self.out_of_budget.is_some(),
            is_delivered: self.delivered,
            is_best_due: self.best_local_from().is_some() && !self.best_delivered,
        }
    }

    pub(super) fn best_local_from(&self) -> Option<&BTreeMap<String, String>> {
        self.evaluations.best.as_ref()?.local_from.as_ref()
    }

    /// The sites' own models are out of date, or some site lacks them.
    pub(super) fn forget_deliveries(&mut self) {
        self.delivered = false;
        self.best_delivered = false;
        self.delivery_was_missed = false;
    }

    pub(super) fn is_of_analysis(&self) -> bool {
        self.claimed.contains(RESULT)
    }

    pub(super) fn check_same_job(&self, wanted: &Self, job: &JobSpec) -> Result<()> {
        match job.analysis {
            Some(_) => ensure!(
                self.steps_done() == 0,
                "it holds a study's models or scores; {AFRESH}"
            ),
            None => ensure!(!self.is_of_analysis(), "it holds an analysis; {AFRESH}"),
        }
        if self.steps_done() == 0 {
            return Ok(());
        }
        let done = self.rounds_done;
        let rounds = counted(done, "round");
        if done == 0 && self.journal.is_none() {
            let is_same = job.only_evaluates()
                && self.initial_model == wanted.initial_model
                && self.local_from == wanted.local_from;
            ensure!(
                is_same,
                "it holds the scores of an earlier --evaluate; use another --out"
            );
            return Ok(());
        }
        ensure!(
            !job.only_evaluates(),
            "it holds {rounds}, and --evaluate needs a folder of its own; use another --out"
        );
        ensure!(
            self.journal.is_some() == wanted.journal.is_some(),
            "it holds {rounds}, and a job cannot gain or lose its workflow after those; {AFRESH}"
        );
        ensure!(
            self.name == wanted.name,
            "it holds {rounds} of the job {:?}; {AFRESH}",
            self.name
        );
        ensure!(
            self.initial_model == wanted.initial_model,
            "its {rounds} started from another model; {AFRESH}"
        );
        ensure!(
            done <= job.rounds || job.runs_workflow(),
            "it holds {rounds}, more than the job's {}; {AFRESH}",
            job.rounds
        );
        if let (Some(Best { metric, mode, .. }), Some(evaluate)) =
            (&self.evaluations.best, &job.evaluate)
        {
            ensure!(
                (Some(metric), Some(mode)) == (evaluate.metric.as_ref(), evaluate.mode.as_ref()),
                "its best model was chosen by metric = {metric:?} and mode = {mode:?}, and the other rounds' models are gone; keep those two, or {AFRESH}"
            );
        }
        Ok(())
    }
}
