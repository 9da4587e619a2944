//! What a finished job tells the user.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::privacy::Spending;
use fedferry_job::support::names::{BEST_MODEL, SITES};
use fedferry_job::support::{Summary, a_few, counted, printable};
use fedferry_stats::Outcome;
use serde_json::json;

use super::cross_site::CrossSite;
use super::run::add_to_its_round;
use super::scores::{name_of_all, note_on_estimate};
use super::{analysis, privacy, software};
use crate::job::metrics;
use crate::job::scores::{self, Means};
use crate::workflow::study::checkpoint::{
    Best, EvaluationLine, OutputFiles, RoundRecord, RunOutcome, StoredRun, UsedVersions,
};

/// Of a job that has not finished, it tells what there is so far.
pub struct Finished {
    /// The final model, the latest, or the one that was only evaluated.
    model: Option<PathBuf>,
    /// If it has a workflow: the models that that has saved, by name.
    saved: Option<BTreeMap<String, PathBuf>>,
    /// If it is an analysis: its result, once it has one.
    result: Option<Option<Outcome>>,
    files: OutputFiles,
    report: Option<PathBuf>,
    rounds: Vec<RoundRecord>,
    seconds: f64,
    best: Option<Best>,
    /// Whether its scores are of models that have each site's local tensors.
    has_local: bool,
    outcome: Option<RunOutcome>,
    why_stopped_early: &'static str,
    out_of_budget: Option<String>,
    /// By site.
    privacy: BTreeMap<String, Vec<Spending>>,
    privacy_lines: Vec<String>,
    software: UsedVersions,
    /// Of the latest evaluation.
    scores: Vec<EvaluationLine>,
    deciding_metric: Option<String>,
    cross_site: CrossSite,
}

impl Finished {
    /// It writes the folder's report again, with what its baselines have found since.
    pub fn of_folder(folder: &Path) -> Result<Self> {
        let report = super::files::write_final(&StoredRun::open(folder)?.files);
        Self::read(folder, None, report)
    }

    /// `scored` is the model of a job that only evaluates.
    pub(crate) fn read(
        folder: &Path,
        scored: Option<PathBuf>,
        report: Option<PathBuf>,
    ) -> Result<Self> {
        let mut run = StoredRun::open(folder)?;
        let mut rounds = Vec::new();
        run.new_rounds(|record| rounds.push(record))?;
        let mut seconds = rounds.iter().fold(0.0, |sum, round| sum + round.seconds);
        run.new_evaluations(|record| seconds += record.seconds)?;
        let mut scores = Vec::new();
        run.new_scores(|line| add_to_its_round(&mut scores, line))?;
        let made = [run.files.model(), run.files.latest_model()];
        Ok(Self {
            model: scored.or(made.into_iter().find(|path| path.exists())),
            saved: run.has_workflow().then(|| run.saved()),
            result: run
                .is_of_analysis()
                .then(|| analysis::read(&run.files))
                .transpose()?,
            report,
            rounds,
            seconds,
            best: run.best().cloned(),
            has_local: run.has_local_tensors(),
            outcome: run.outcome(),
            why_stopped_early: run.why_stopped_early(),
            out_of_budget: run.out_of_budget().map(String::from),
            privacy: run.privacy().clone(),
            privacy_lines: privacy::lines(&run),
            software: run.software().clone(),
            cross_site: CrossSite::read(&run, &scores)?,
            scores,
            deciding_metric: run.deciding_metric(),
            files: run.files,
        })
    }

    pub fn summary(&self) -> Result<Summary> {
        let mut text = self.text()?;
        if let Some(table) = self.cross_site.as_text(self.deciding_metric.as_ref()) {
            text = format!("{table}\n\n{text}");
        }
        let deciding = self.deciding_metric.as_ref();
        if let Some(note) = deciding.and_then(|tag| note_on_estimate(&self.scores, tag)) {
            text = format!("{note}\n{text}");
        }
        if let Some(report) = &self.report {
            write!(text, "\n  report:  {}", report.display())?;
        }
        Ok(Summary::ok(text, self.json()))
    }

    pub(crate) fn report(&self) -> Option<&Path> {
        self.report.as_deref()
    }

    /// The weighted mean of a metric in the latest evaluation.
    pub fn final_score(&self, metric: &str) -> Option<f64> {
        self.scores.last()?.metrics.get(metric)?.as_f64()
    }

    fn metrics(&self) -> PathBuf {
        self.files.folder().join(metrics::LINES)
    }

    fn text(&self) -> Result<String> {
        match &self.result {
            Some(Some(outcome)) => {
                let [json, table] = [self.files.result(), self.files.result_table()];
                let (json, table) = (json.display(), table.display());
                let shown = analysis::as_text(outcome);
                return Ok(format!("{shown}\n\n  result:  {json}\n  table:   {table}"));
            }
            Some(None) => return Ok("The analysis has not finished.".into()),
            None => {}
        }
        match &self.model {
            _ if self.saved.is_some() => {}
            None => return Ok("It has no finished round.".into()),
            Some(_) if !self.rounds.is_empty() => {}
            Some(_) if self.scores.is_empty() => {
                return Ok("It has not finished, and has no scores yet.".into());
            }
            Some(model) => return self.text_of_scores(model),
        }
        let rounds: BTreeSet<_> = self.rounds.iter().map(|it| it.round).collect();
        let work = format!(
            "{} in {:.1} s",
            counted(rounds.len(), "round"),
            self.seconds
        );
        let mut text = match self.outcome {
            Some(RunOutcome::Finished) => format!("Finished {work}"),
            Some(RunOutcome::StoppedEarly) => {
                format!(
                    "Finished {work}, and stopped early as {}",
                    self.why_stopped_early
                )
            }
            _ => format!("It has not finished, and has run {work}"),
        };
        text.push('.');
        if let Some(model) = &self.model {
            write!(text, "\n  model:   {}", model.display())?;
        }
        if let Some(saved) = &self.saved {
            let others = saved.values().filter(|it| Some(*it) != self.model.as_ref());
            let others: Vec<_> = others.map(|file| file.display()).collect();
            if saved.is_empty() {
                text += "\n  The workflow has saved no model.";
            } else if !others.is_empty() {
                write!(text, "\n  saved:   {}", a_few(others))?;
            }
        }
        if let Some(best) = &self.best {
            write!(
                text,
                "\n  best:    {}, from round {}, with {} {}",
                self.whereabouts_of(best),
                best.round,
                printable(&best.metric),
                scores::rounded(best.value)
            )?;
        }
        if !self.scores.is_empty() {
            write!(text, "\n  scores:  {}", self.files.evaluation().display())?;
        }
        for line in &self.privacy_lines {
            write!(text, "\n  privacy: {line}")?;
        }
        write!(text, "\n  metrics: {}", self.metrics().display())?;
        write!(
            text,
            "\n  curves:  tensorboard --logdir {}",
            self.files.folder().join(metrics::EVENTS).display()
        )?;
        Ok(text)
    }

    /// With local tensors, the model that has earned the best score is in no file of the coordinator's.
    fn whereabouts_of(&self, best: &Best) -> String {
        let of_sites = self.files.folder().join(SITES);
        match (self.has_local, &best.local_from) {
            (false, _) => self.files.best_model().display().to_string(),
            (true, None) => {
                "in no file, since the sites' local tensors of that round were not kept".into()
            }
            (true, Some(_)) if of_sites.exists() => format!(
                "each site's own, as {}/SITE/{BEST_MODEL}",
                of_sites.display()
            ),
            (true, Some(_)) => format!("each site's own, as models/STUDY/{BEST_MODEL} in its kit"),
        }
    }

    fn text_of_scores(&self, model: &Path) -> Result<String> {
        let with = if self.has_local {
            ", with each site's local tensors"
        } else {
            ""
        };
        let mut text = format!("Scores of {}{with}:", model.display());
        let sites = self.scores.iter().filter_map(|line| line.site.clone());
        let has_pooled = self.scores.iter().any(|line| !line.pooled.is_empty());
        for line in &self.scores {
            // JSON has no NaN, so that is stored as null.
            let numbers = line
                .metrics
                .iter()
                .filter(|(_, value)| value.is_number() || value.is_null());
            let numbers = Means {
                values: numbers
                    .map(|(tag, value)| (tag.clone(), value.as_f64().unwrap_or(f64::NAN)))
                    .collect(),
                partial: line.partial.clone(),
                sites: match line.site {
                    None => sites.clone().collect(),
                    Some(_) => Vec::new(),
                },
                ..Means::default()
            };
            let shown = numbers.shown(self.deciding_metric.as_deref()).join(", ");
            write!(
                text,
                "\n  {}: {shown}, at weight {}",
                line.site.as_deref().unwrap_or(name_of_all(has_pooled)),
                line.weight
            )?;
        }
        write!(text, "\n\n  scores:  {}", self.files.evaluation().display())?;
        Ok(text)
    }

    fn json(&self) -> serde_json::Value {
        let round = |it: &RoundRecord| json!({"round": it.round, "seconds": it.seconds, "sites": it.sites, "weights": it.weights});
        let best = |it: &Best| {
            let mut best = json!({"round": it.round, "metric": it.metric, "value": it.value, "model": self.files.best_model().to_string_lossy()});
            if self.has_local {
                best["needs_local_tensors"] = true.into();
            }
            best
        };
        let mut json = json!({
            "model": self.model.as_ref().map(|path| path.to_string_lossy()),
            "metrics": self.metrics().to_string_lossy(),
            "rounds": self.rounds.iter().map(round).collect::<Vec<_>>(),
            "best": self.best.as_ref().map(best),
            "stopped_early": matches!(self.outcome, Some(RunOutcome::StoppedEarly)),
            "evaluation": (!self.scores.is_empty()).then(|| self.files.evaluation().to_string_lossy().into_owned()),
            "scores": self.scores,
            "report": self.report.as_ref().map(|path| path.to_string_lossy()),
        });
        if !self.privacy.is_empty() {
            json["privacy"] = json!(self.privacy);
            json["out_of_budget"] = json!(self.out_of_budget);
        }
        if !self.software.is_empty() {
            json["software"] = software::json(&self.software);
        }
        if let Some(cross_site) = self.cross_site.json() {
            json["cross_site"] = cross_site;
        }
        if let Some(result) = &self.result {
            json["result"] = json!(result);
        }
        if let Some(saved) = &self.saved {
            let saved = saved
                .iter()
                .map(|(name, file)| (name, file.to_string_lossy()));
            json["saved"] = json!(BTreeMap::from_iter(saved));
        }
        json
    }
}
