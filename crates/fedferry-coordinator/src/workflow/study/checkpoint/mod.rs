//! A job's output folder, from which a later run goes on.

mod attempt;
mod best;
mod export;
mod history;
mod home;
mod names;
mod privacy;
mod publish;
mod records;
mod results;
mod saved;
pub(crate) mod sent_ahead;
mod software;
mod state;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use fedferry_job::app::{FileHashes, Omitted};
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::software::Versions;
use fedferry_job::support::{Unfinished, counted, files, spare};
use fedferry_tensor::Model;
use parking_lot::Mutex;

use super::plan::{Progress, StepKind};
use super::setup::Study;
use crate::job::metrics::Lengths;
use crate::job::site_score::{SiteScore, combined};
use crate::job::snapshot::Resumed;
use crate::job::step::Inputs;
use attempt::Attempt;
use names::{CHECKPOINT, EVALUATIONS, ROUNDS, STATE};
use publish::Publisher;
use state::State;

pub(crate) use attempt::{Checkpoint, check_nothing_is_replaced, open_checked};
pub(crate) use best::Best;
pub(crate) use export::Export;
pub(crate) use history::Period;
pub(crate) use names::{FEDERATED, OutputFiles, SWEEP_MARK, holds_results, is_output, is_sweep};
pub(crate) use records::append as append_records;
pub(crate) use records::{EvaluationLine, EvaluationRecord, LeftOut, RoundRecord};
pub(crate) use results::ResultFolder;
pub(crate) use state::{AFRESH, JournalMark, RunOutcome, UsedVersions};
pub(crate) use stored::{Goal, StoredRun};

/// By site: the tasks that have made its local tensors or rounding error, as of the latest round and of the best.
pub(crate) struct LocalSources {
    pub(crate) latest: BTreeMap<String, String>,
    pub(crate) best: BTreeMap<String, String>,
}

/// What the folder's state takes over from a step that has closed.
pub(crate) struct Commit<'a> {
    pub(crate) task_id: &'a str,
    /// If it was masked: the key of its model.
    pub(crate) sum_of: Option<String>,
    /// By site: the state that its trainer has left there, if any.
    pub(crate) states: BTreeMap<String, String>,
    pub(crate) metrics: Lengths,
    pub(crate) made: Made<'a>,
}

/// What a later attempt goes on from. It is on disk.
pub(crate) enum Made<'a> {
    Checkpoint(&'a Checkpoint),
    /// After an evaluation, with the model that it has scored.
    Journal(JournalMark, Option<&'a Model>),
}

pub(crate) struct OutputFolder {
    files: OutputFiles,
    study: Arc<Study>,
    results: ResultFolder,
    /// As it is on disk.
    state: Mutex<State>,
    /// By site: the latest of this attempt.
    privacy: Mutex<BTreeMap<String, PrivacyReport>>,
    /// By site: what it has told in this attempt.
    software: Mutex<BTreeMap<String, Versions>>,
    has_app_lost_files: bool,
    /// For a workflow: how the app and the settings that shape results differ from those of its finished steps.
    changes: Vec<String>,
    resumed: Option<Resumed>,
    _lock: File,
}

impl OutputFolder {
    /// Begins a new attempt with the app that has the files `app`, and returns what its first step starts from.
    pub(crate) fn open(
        folder: &Path,
        study: Arc<Study>,
        app: FileHashes,
        left_out: &[Omitted],
        kit: &Path,
    ) -> Result<(Self, Checkpoint)> {
        check_nothing_is_replaced(folder)?;
        attempt::check_is_not_fetched(folder)?;
        attempt::check_can_trim(folder, &study.job)?;
        let shown = folder.display();
        let files = OutputFiles::at(folder)?;
        let taken = format!("another coordinator is using {shown}; use another --out");
        let lock = files::lock_folder(&folder.join(CHECKPOINT), &taken)?;
        let Attempt {
            mut state,
            start,
            has_app_lost_files,
            changes,
            resumed,
        } = attempt::begin(&files, &study, app, left_out, kit)
            .with_context(|| format!("cannot go on in {shown}"))?;
        let done = state.rounds_done;
        let has_checkpoint = done > 0 && state.journal.is_none();
        state.checkpoint = has_checkpoint
            .then(|| start.model.fingerprint())
            .transpose()?;
        let output = Self {
            results: ResultFolder::new(files.private("results"), &study.job),
            files,
            study,
            state: Mutex::new(state),
            privacy: Mutex::default(),
            software: Mutex::default(),
            has_app_lost_files,
            changes,
            resumed,
            _lock: lock,
        };
        output.update(|_| {})?;
        output.clean_up_unfinished();
        let next_step = output.study.plan().next_step(output.progress());
        let is_final = next_step.is_none_or(|step| step.kind.is_delivery());
        output.publishing(|publisher| publisher.begin(&start.model, is_final))?;
        if output.progress().is_delivered && !is_final {
            output.update(State::forget_deliveries)?; // the sites' final models have just been set aside
        }
        output.results.create()?;
        if done > 0 && !output.is_finished() {
            tracing::info!(
                "{shown} holds {}; going on from there",
                counted(done, "finished round")
            );
        }
        Ok((output, start))
    }

    pub(crate) fn files(&self) -> &OutputFiles {
        &self.files
    }

    pub(crate) fn is_submitted(&self) -> bool {
        self.study.job.submitted.is_some()
    }

    /// Whether the app is the study's earlier one, less some of its files.
    pub(crate) fn has_app_lost_files(&self) -> bool {
        self.has_app_lost_files
    }

    /// If this attempt goes on from an earlier one.
    pub(crate) fn resumed(&self) -> Option<&Resumed> {
        self.resumed.as_ref()
    }

    /// What all attempts in this folder have in common.
    pub(crate) fn study_id(&self) -> String {
        self.state.lock().job_id.clone()
    }

    /// The job's id at the sites. Each attempt has its own, so nothing from an older one is taken for this one's.
    pub(crate) fn run_id(&self) -> String {
        let state = self.state.lock();
        format!("{}-{}", state.job_id, state.attempt)
    }

    pub(crate) fn progress(&self) -> Progress {
        self.state.lock().progress()
    }

    /// Only its script could tell that of a workflow, and an analysis is done anew, since the data may have changed.
    pub(crate) fn is_finished(&self) -> bool {
        let job = &self.study.job;
        let is_planned = !job.runs_workflow() && job.analysis.is_none();
        is_planned && self.study.plan().next_step(self.progress()).is_none()
    }

    pub(crate) fn best(&self) -> Option<Best> {
        self.state.lock().evaluations.best.clone()
    }

    /// The shared tensors of the best round.
    pub(crate) fn best_checkpoint(&self) -> Result<Model> {
        let best = self.best().context("there is no best model")?;
        Ok(Model::open(&self.files.model_after(best.number()))?)
    }

    pub(crate) fn local_sources(&self) -> LocalSources {
        let state = self.state.lock();
        LocalSources {
            latest: state.local_from.clone(),
            best: state.best_local_from().cloned().unwrap_or_default(),
        }
    }

    /// The id of the state that the trainer of `site` goes on from.
    pub(crate) fn state_of(&self, site: &str) -> Option<String> {
        self.state.lock().state_from.get(site).cloned()
    }

    /// The sites that a masked step with these `inputs` must ask in place of a new draw, if its model is that of the
    /// sum before. They are bound to each other for as long as it is unchanged.
    pub(crate) fn bound_sites(&self, inputs: &Inputs, quorum: usize) -> Option<BTreeSet<String>> {
        let sites = self.state.lock().sums.get(inputs.key_of_sum())?.clone();
        let are_in_job = sites.iter().all(|it| self.study.job.sites.contains(it));
        (are_in_job && sites.len() >= quorum).then_some(sites)
    }

    /// Records that a site has given other values to these `keys` of the job's `[config]`.
    pub(crate) fn note_overridden(&self, site: &str, keys: &[String]) -> Result<()> {
        let known = self
            .state
            .lock()
            .overridden
            .get(site)
            .cloned()
            .unwrap_or_default();
        let mut keys = Vec::from_iter(keys.iter().filter(|key| !known.contains(*key)));
        if !keys.is_empty() {
            let settings = self.study.job.settings();
            keys.retain(|key| settings.contains_key(*key));
        }
        if keys.is_empty() {
            return Ok(());
        }
        self.update(|state| {
            state
                .overridden
                .entry(site.into())
                .or_default()
                .extend(keys.into_iter().cloned())
        })
    }

    pub(crate) fn kept_metrics(&self) -> Lengths {
        self.state.lock().metrics.clone()
    }

    /// Whether the sites were told of the end after the last finished step.
    pub(crate) fn was_closed(&self) -> bool {
        self.state.lock().closed
    }

    pub(crate) fn result_files(&self) -> ResultFolder {
        self.results.clone()
    }

    /// Finishes a round.
    pub(crate) fn commit_round(&self, record: &RoundRecord, commit: Commit<'_>) -> Result<()> {
        let fingerprint = |model: Option<&Model>| model.map(Model::fingerprint).transpose();
        let (checkpoint, mark) = match commit.made {
            Made::Checkpoint(checkpoint) => (Some(checkpoint), None),
            Made::Journal(mark, _) => (None, Some(mark)),
        };
        let model = fingerprint(checkpoint.map(|it| &it.model))?;
        let optimizer = fingerprint(checkpoint.and_then(|it| it.optimizer.as_ref()))?;
        let rounding_error = fingerprint(checkpoint.and_then(|it| it.rounding_error.as_ref()))?;
        let len = self.state.lock().rounds_bytes;
        let len = records::append(&self.files.private(ROUNDS), len, &[record])?;
        self.update(|state| {
            state.closed = false;
            state.forget_deliveries();
            state.evaluations.is_current = false;
            state.checkpoint = model;
            state.optimizer = optimizer;
            state.rounding_error = rounding_error;
            state.journal = mark;
            state.rounds_done = state.rounds_done.max(record.round + 1);
            state.rounds_bytes = len;
            state.metrics = commit.metrics;
            state.state_from.extend(commit.states);
            let job = &self.study.job;
            if let Some(key) = commit
                .sum_of
                .filter(|_| job.sites_per_round() < job.sites.len())
            {
                state
                    .sums
                    .retain(|old, _| [old, &key].iter().any(|it| *it == Inputs::NO_MODEL));
                state
                    .sums
                    .insert(key, record.sites.iter().cloned().collect());
            }
            if job.has_state_at_sites() {
                state.local_from.extend(
                    record
                        .sites
                        .iter()
                        .map(|site| (site.clone(), commit.task_id.into())),
                );
            }
        })?;
        sent_ahead::discard(&self.files);
        self.discard_old_models();
        Ok(())
    }

    /// Finishes an evaluation with the sites' scores in the `deciding` metric, and says whether its model is the best so far.
    pub(crate) fn commit_evaluation(
        &self,
        record: &EvaluationRecord,
        lines: &[EvaluationLine],
        deciding: BTreeMap<String, SiteScore>,
        commit: Commit<'_>,
    ) -> Result<bool> {
        let mut evaluations = self.state.lock().evaluations.clone();
        evaluations.lines_bytes =
            records::append(&self.files.evaluation(), evaluations.lines_bytes, lines)?;
        evaluations.records_bytes = records::append(
            &self.files.private(EVALUATIONS),
            evaluations.records_bytes,
            &[record],
        )?;
        files::sync_folder(self.files.folder())?;
        evaluations.count += 1;
        evaluations.is_current = true;
        let mut candidate = self.candidate(record.round, deciding);
        let (mark, scored) = match commit.made {
            Made::Journal(mark, scored) => (Some(mark), scored),
            Made::Checkpoint(_) => (None, None),
        };
        if let Some((candidate, scored)) = candidate.as_mut().zip(scored) {
            candidate.kept_as = Some(evaluations.count);
            candidate.checkpoint = Some(scored.fingerprint()?);
        }
        let is_best = candidate
            .zip(self.study.job.evaluate.as_ref())
            .is_some_and(|(candidate, rule)| evaluations.judge(candidate, rule));
        if is_best {
            let file = self.files.model_after(evaluations.count);
            scored.map(|model| model.save(&file)).transpose()?;
            self.publishing(|publisher| publisher.before_better())?;
        }
        self.update(|state| {
            state.closed = false;
            state.best_delivered &= !is_best;
            state.evaluations = evaluations;
            state.metrics = commit.metrics;
            state.state_from.extend(commit.states);
            state.journal = mark;
        })?;
        if is_best {
            self.publishing(|publisher| publisher.after_better())?;
            self.discard_old_models();
        }
        Ok(is_best)
    }

    /// What would be recorded of a round if it were the best, if the job keeps a best model.
    fn candidate(&self, round: u64, by_site: BTreeMap<String, SiteScore>) -> Option<Best> {
        let evaluate = self
            .study
            .job
            .evaluate
            .as_ref()
            .filter(|_| self.study.selects_best())?;
        let state = self.state.lock();
        Some(Best {
            round,
            metric: evaluate.metric.clone()?,
            mode: evaluate.mode.clone()?,
            value: combined(by_site.values().cloned()),
            by_site,
            checkpoint: state.checkpoint.clone(),
            kept_as: None,
            local_from: Some(state.local_from.clone()),
        })
    }

    pub(crate) fn commit_delivery(&self, kind: StepKind, is_missed: bool) -> Result<()> {
        self.update(|state| {
            state.closed = false;
            match kind {
                StepKind::DeliverBest => state.best_delivered = true,
                _ => state.delivered = true,
            }
            state.delivery_was_missed |= is_missed;
        })
    }

    /// Records that the sites have been told of the job's end, and how far their metrics went by then.
    pub(crate) fn close(&self, metrics: Lengths) -> Result<()> {
        self.update(|state| {
            state.metrics = metrics;
            state.closed = true;
        })
    }

    pub(crate) fn record_outcome(&self, outcome: RunOutcome) -> Result<()> {
        self.update(|state| state.outcome = Some(outcome))
    }

    /// Only one change is made at a time. The lock is free while it is written, so that the driver never waits for the disk.
    fn update(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let mut changed = self.state.lock().clone();
        let steps_before = changed.steps_done();
        change(&mut changed);
        if changed.steps_done() > steps_before {
            self.add_software_to(&mut changed);
        }
        for (site, report) in self.privacy.lock().iter() {
            changed
                .privacy
                .insert(site.clone(), report.datasets.clone());
        }
        files::write_durably(
            &self.files.private(STATE),
            &serde_json::to_vec_pretty(&changed)?,
        )?;
        *self.state.lock() = changed;
        Ok(())
    }

    fn publishing<T>(&self, work: impl FnOnce(&Publisher<'_>) -> T) -> T {
        let state = self.state.lock().clone();
        work(&Publisher {
            files: &self.files,
            study: &self.study,
            state: &state,
        })
    }

    /// Writes the finished job's models.
    pub(crate) fn publish(&self) -> Result<()> {
        self.publishing(|publisher| publisher.finish())
    }

    /// Leaves a job that has stopped short so that its results can be used, and a later attempt can go on.
    pub(crate) fn leave_unfinished(&self) {
        if let Err(error) = self.publishing(|publisher| publisher.stop()) {
            tracing::warn!("{error:#}");
        }
        self.clean_up_unfinished();
    }

    /// Removes those of our own files that a later attempt does not go on from.
    fn clean_up_unfinished(&self) {
        self.discard_old_models();
        self.results.discard_whole();
    }

    fn discard_old_models(&self) {
        let done = self.progress().rounds_done;
        let mut kept = vec![
            self.files.model_after(done),
            self.files.optimizer_after(done),
            self.files.rounding_error_after(done),
        ];
        kept.retain(|_| !self.study.job.runs_workflow());
        kept.extend(
            self.best()
                .map(|best| self.files.model_after(best.number())),
        );
        let (files, spares, before) = (&self.files, &self.results, done.saturating_sub(1));
        for (old, spare) in [
            (files.model_after(before), spares.spare_checkpoint()),
            (files.optimizer_after(before), spares.spare_optimizer()),
            (
                files.rounding_error_after(before),
                spares.spare_rounding_error(),
            ),
            (files.unrounded(), spares.spare_unrounded()),
        ] {
            if !kept.contains(&old) && old.exists() {
                spare::keep(&old, &spare);
            }
        }
        for entry in files::entries(&self.files.public(CHECKPOINT)) {
            let is_ours = entry
                .file_name()
                .to_str()
                .is_some_and(names::is_our_model_or_draft);
            if is_ours && !kept.contains(&entry.path()) {
                files::discard(&entry.path());
            }
        }
    }

    pub(crate) fn clean_up_finished(&self) {
        self.clean_up_unfinished();
        self.results.discard_all();
    }

    /// Adds to a failure how to go on, if there is something to go on from.
    pub(crate) fn with_advice(&self, error: anyhow::Error) -> anyhow::Error {
        let done = self.progress().rounds_done;
        if done == 0 {
            return error;
        }
        let how = match &self.study.job.submitted {
            Some(job) => format!("`fedferry resume KIT {}`", job.id),
            None => format!("again with --out {}", self.files.folder().display()),
        };
        let rounds = counted(done, "round");
        let advice = match self.study.job.runs_workflow() {
            true => format!("the steps of {rounds} are kept; to go on from them, run {how}"),
            false => format!("the model after {rounds} is kept; to go on from it, run {how}"),
        };
        Unfinished {
            cause: error,
            advice,
        }
        .into()
    }
}
