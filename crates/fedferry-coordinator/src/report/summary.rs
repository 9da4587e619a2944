//! What a finished job tells the user.

use std::fmt::Write;
use std::path::PathBuf;

use anyhow::Result;
use fedferry_job::support::names::{BEST_MODEL, SITES};
use fedferry_job::support::{Summary, a_few, counted, printable};
use serde_json::json;

use crate::job::metrics;
use crate::job::scores::{self, Means};
use crate::workflow::study::checkpoint::{
    Best, EvaluationLine, OutputFiles, OutputFolder, RoundRecord,
};
use crate::workflow::study::setup::Study;

pub struct Finished {
    /// The final model, or the one that was only evaluated.
    model: PathBuf,
    files: OutputFiles,
    report: Option<PathBuf>,
    rounds: Vec<RoundRecord>,
    seconds: f64,
    best: Option<Best>,
    /// Whether its scores are of models that have each site's local tensors.
    has_local: bool,
    is_stopped_early: bool,
    /// Of the latest evaluation.
    scores: Vec<EvaluationLine>,
    deciding_metric: Option<String>,
}

impl Finished {
    pub(crate) fn of(
        study: &Study,
        output: &OutputFolder,
        report: Option<PathBuf>,
    ) -> Result<Self> {
        let rounds = output.rounds()?;
        let training: f64 = rounds.iter().map(|round| round.seconds).sum();
        let evaluating: f64 = output.evaluations()?.iter().map(|it| it.seconds).sum();
        if study.selects_best() && output.best().is_none() {
            tracing::warn!("there is no best model, since the metric was never a finite number");
        }
        let sites = &study.job.sites;
        if let Some(best) = output.best()
            && (1..sites.len()).contains(&best.by_site.len())
        {
            let without = sites
                .iter()
                .filter(|site| !best.by_site.contains_key(*site));
            tracing::warn!(
                "the best round's score is the mean of only {} of the {} sites, without {}",
                best.by_site.len(),
                sites.len(),
                a_few(without)
            );
        }
        Ok(Self {
            model: if study.job.only_evaluates() {
                std::path::absolute(&study.job.model)?
            } else {
                output.files().model()
            },
            files: output.files().clone(),
            report,
            rounds,
            seconds: training + evaluating,
            best: output.best(),
            has_local: study.job.tensors.has_local(),
            is_stopped_early: study.plan().stops_early(output.progress()),
            scores: output.latest_scores()?,
            deciding_metric: study.metric().map(String::from),
        })
    }

    pub fn summary(&self) -> Result<Summary> {
        let mut text = self.text()?;
        if let Some(report) = &self.report {
            write!(text, "\n  report:  {}", report.display())?;
        }
        Ok(Summary::ok(text, self.json()))
    }

    /// The weighted mean of a metric in the latest evaluation.
    pub fn final_score(&self, metric: &str) -> Option<f64> {
        self.scores.last()?.metrics.get(metric)?.as_f64()
    }

    fn metrics(&self) -> PathBuf {
        self.files.folder().join(metrics::LINES)
    }

    fn text(&self) -> Result<String> {
        if self.rounds.is_empty() {
            return self.text_of_scores();
        }
        let mut text = format!(
            "Finished {} in {:.1} s",
            counted(self.rounds.len(), "round"),
            self.seconds
        );
        if self.is_stopped_early {
            text += ", and stopped early as the model no longer improved";
        }
        write!(text, ".\n  model:   {}", self.model.display())?;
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

    fn text_of_scores(&self) -> Result<String> {
        let with = if self.has_local {
            ", with each site's local tensors"
        } else {
            ""
        };
        let mut text = format!("Scores of {}{with}:", self.model.display());
        let sites = self.scores.iter().filter_map(|line| line.site.clone());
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
            };
            let shown = numbers.shown(self.deciding_metric.as_deref()).join(", ");
            write!(
                text,
                "\n  {}: {shown}, at weight {}",
                line.site.as_deref().unwrap_or("weighted mean"),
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
        json!({
            "model": self.model.to_string_lossy(),
            "metrics": self.metrics().to_string_lossy(),
            "rounds": self.rounds.iter().map(round).collect::<Vec<_>>(),
            "best": self.best.as_ref().map(best),
            "stopped_early": self.is_stopped_early,
            "evaluation": (!self.scores.is_empty()).then(|| self.files.evaluation().to_string_lossy().into_owned()),
            "scores": self.scores,
            "report": self.report.as_ref().map(|path| path.to_string_lossy()),
        })
    }
}
