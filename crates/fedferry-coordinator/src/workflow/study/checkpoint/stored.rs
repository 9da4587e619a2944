//! An output folder as a reader sees it, who takes no lock and changes nothing. Its job may be running.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fedferry_job::app::FileHashes;
use fedferry_job::privacy::Spending;
use fedferry_job::spec::FlatSettings;

use super::best::Best;
use super::history::{History, Period};
use super::names::{EVALUATIONS, HISTORY, OutputFiles, ROUNDS, STATE, is_output};
use super::records::{self, EvaluationLine, EvaluationRecord, RoundRecord};
use super::state::{RunOutcome, State, UsedVersions};
use crate::workflow::study::setup::Study;

/// What a job's best model is chosen by.
#[derive(PartialEq)]
pub(crate) struct Goal {
    pub(crate) metric: String,
    pub(crate) is_lower_better: bool,
}

impl Goal {
    /// The better of two scores is the lesser.
    pub(crate) fn rank(&self, a: f64, b: f64) -> Ordering {
        if self.is_lower_better {
            a.total_cmp(&b)
        } else {
            b.total_cmp(&a)
        }
    }
}

pub(crate) struct StoredRun {
    pub(crate) files: OutputFiles,
    pub(crate) periods: Vec<Period>,
    pub(super) state: State,
    /// How many bytes of each file of records have been read.
    rounds_read: u64,
    evaluations_read: u64,
    scores_read: u64,
}

impl StoredRun {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        ensure!(
            is_output(folder),
            "{} is not a job's output folder; name the one that was given as --out",
            folder.display()
        );
        let files = OutputFiles::at(folder)?;
        Ok(Self {
            state: State::read(&files.private(STATE))?,
            periods: History::read(&files.private(HISTORY))?.periods,
            files,
            rounds_read: 0,
            evaluations_read: 0,
            scores_read: 0,
        })
    }

    /// Learns of the steps that have been finished since.
    pub(crate) fn catch_up(&mut self) -> Result<()> {
        self.state = State::read(&self.files.private(STATE))?;
        Ok(())
    }

    pub(crate) fn name(&self) -> &str {
        &self.state.name
    }

    /// The id by which sites know it.
    pub(crate) fn study_id(&self) -> &str {
        &self.state.job_id
    }

    pub(crate) fn submitters(&self) -> &[String] {
        &self.state.submitters
    }

    pub(crate) fn rounds_done(&self) -> u64 {
        self.state.rounds_done
    }

    /// Those of its latest rounds.
    pub(crate) fn settings(&self) -> Option<&FlatSettings> {
        self.periods.last().map(|period| &period.settings)
    }

    pub(crate) fn deciding_metric(&self) -> Option<String> {
        let written: toml::Value = self.settings()?.get("evaluate.metric")?.parse().ok()?;
        written.as_str().map(String::from)
    }

    pub(crate) fn goal(&self) -> Option<Goal> {
        Some(Goal {
            metric: self.deciding_metric()?,
            is_lower_better: self.settings()?.get("evaluate.mode")?.contains("min"),
        })
    }

    /// Whether it has finished with just the settings and the starting model of `study`, and these files of its `app`.
    pub(crate) fn is_result_of(&self, study: &Study, app: &FileHashes) -> Result<bool> {
        let is_same = |it: &Period| it.settings == study.job.settings() && it.files == *app;
        let model = State::fresh(&study.job, &study.initial)?.initial_model;
        Ok(self.is_finished()
            && self.periods.last().is_some_and(is_same)
            && self.initial_model() == model)
    }

    pub(crate) fn is_finished(&self) -> bool {
        matches!(
            self.outcome(),
            Some(RunOutcome::Finished | RunOutcome::StoppedEarly)
        )
    }

    pub(crate) fn has_local_tensors(&self) -> bool {
        self.settings()
            .is_some_and(|it| it.contains_key("tensors.local"))
    }

    /// Whether its checkpoints may have only some of the model's tensors.
    pub(super) fn has_parts(&self) -> bool {
        let mut keys = self.settings().into_iter().flat_map(FlatSettings::keys);
        keys.any(|key| key.starts_with("tensors."))
    }

    pub(crate) fn is_of_analysis(&self) -> bool {
        self.state.is_of_analysis()
    }

    pub(crate) fn has_workflow(&self) -> bool {
        self.state.journal.is_some()
    }

    /// The files of the models that its workflow has saved, by name.
    pub(crate) fn saved(&self) -> BTreeMap<String, PathBuf> {
        let names = self.state.journal.iter().flat_map(|it| &it.saved);
        let files = names.map(|name| (name.clone(), self.files.saved(name)));
        files.filter(|(_, file)| file.exists()).collect()
    }

    /// BLAKE3 of the starting model's tensor data.
    pub(crate) fn initial_model(&self) -> &str {
        &self.state.initial_model
    }

    pub(crate) fn best(&self) -> Option<&Best> {
        self.state.evaluations.best.as_ref()
    }

    /// By site: the task that has made the local tensors of the best model, or of the latest if there is none.
    pub(crate) fn local_from_of_result(&self) -> Option<BTreeMap<String, String>> {
        match self.best() {
            Some(best) => best.local_from.clone(),
            None => Some(self.state.local_from.clone()),
        }
    }

    /// By site: the keys of `[config]` to which it has given other values.
    pub(crate) fn overridden(&self) -> &BTreeMap<String, BTreeSet<String>> {
        &self.state.overridden
    }

    /// By site: what it has last told of its datasets' ledgers.
    pub(crate) fn privacy(&self) -> &BTreeMap<String, Vec<Spending>> {
        &self.state.privacy
    }

    pub(crate) fn software(&self) -> &UsedVersions {
        &self.state.software
    }

    /// Why it has stopped early, if privacy budgets are the cause.
    pub(crate) fn out_of_budget(&self) -> Option<&str> {
        self.state.out_of_budget.as_deref()
    }

    /// What follows "stopped early as".
    pub(crate) fn why_stopped_early(&self) -> &'static str {
        match self.out_of_budget() {
            Some(_) => "too few sites had a privacy budget left",
            None => "the model no longer improved",
        }
    }

    pub(crate) fn outcome(&self) -> Option<RunOutcome> {
        // Formats 1 and 2 record none, but the model's file appears only once a job has finished.
        let is_older_and_finished = self.periods.is_empty() && self.files.model().exists();
        self.state
            .outcome
            .clone()
            .or(is_older_and_finished.then_some(RunOutcome::Finished))
    }

    /// Shows `visit` the rounds that no earlier call has shown. So do the next two for their records.
    pub(crate) fn new_rounds(&mut self, visit: impl FnMut(RoundRecord)) -> Result<()> {
        let end = self.state.rounds_bytes;
        let start = std::mem::replace(&mut self.rounds_read, end);
        records::scan(&self.files.private(ROUNDS), start..end, visit)
    }

    pub(crate) fn new_evaluations(&mut self, visit: impl FnMut(EvaluationRecord)) -> Result<()> {
        let end = self.state.evaluations.records_bytes;
        let start = std::mem::replace(&mut self.evaluations_read, end);
        records::scan(&self.files.private(EVALUATIONS), start..end, visit)
    }

    pub(crate) fn new_scores(&mut self, visit: impl FnMut(EvaluationLine)) -> Result<()> {
        let end = self.state.evaluations.lines_bytes;
        let start = std::mem::replace(&mut self.scores_read, end);
        records::scan(&self.files.evaluation(), start..end, visit)
    }
}
