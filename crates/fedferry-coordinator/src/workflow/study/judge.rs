//! Whether a result answers its task.

use std::sync::{Arc, Once};

use fedferry_job::proto::task::TaskResult;
use fedferry_job::support::counted;

use super::plan::StepKind;
use super::recorder::Recorder;
use crate::job::step::{Judge, SiteResult};

const BRANCH: &str = "A trainer tells its tasks apart like this:
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={METRIC: score}), weight=count)
        continue
    # train, and then
    flare.send(flare.FLModel(params=params), weight=count)";

/// Each is given once in a run.
pub(crate) struct Warnings {
    /// Of a trainer that trains when it is asked to evaluate.
    needless_training: Once,
    /// Of one that does not return its local tensors.
    unkept_local: Once,
    /// Of a site whose privacy budget keeps its scores back.
    private_scores: Once,
}

impl Default for Warnings {
    fn default() -> Self {
        Self {
            needless_training: Once::new(),
            unkept_local: Once::new(),
            private_scores: Once::new(),
        }
    }
}

/// That of one step.
pub(crate) struct StudyJudge {
    pub(crate) kind: StepKind,
    /// The one that decides the best model.
    pub(crate) metric: Option<String>,
    pub(crate) most_tags: u64,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) warnings: Arc<Warnings>,
}

impl Judge for StudyJudge {
    fn judge(
        &self,
        site: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String> {
        if sent.lacks_local {
            self.warnings.unkept_local.call_once(|| {
                tracing::warn!("the trainer of {site} sends none of the local tensors, so they keep their starting values. Send them with the others; the site keeps them, and they do not leave it");
            });
        }
        match self.kind {
            StepKind::Train if sent.params.is_none() => {
                Err(self.lacking("no weights for the task train", sent, result))
            }
            StepKind::Evaluate => self.judge_scores(site, sent, result),
            _ => Ok(result.weight),
        }
    }
}

impl StudyJudge {
    fn judge_scores(
        &self,
        site: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String> {
        result.weight = result.weight.or(self.recorder.tally().given_weight(site));
        let numbers = result.scores.numbers();
        if numbers.len() as u64 > self.most_tags {
            return Err(format!(
                "its metrics are past --limit tags={}",
                self.most_tags
            ));
        }
        let lacking = match &self.metric {
            _ if result.weight == Some(0.0) => None,
            _ if numbers.is_empty() && self.recorder.output.may_lack_scores(site) => {
                self.warnings.private_scores.call_once(|| {
                    tracing::warn!("{site} gives no scores, since they have no noise and its dataset has a privacy budget; only its operator can let them out, with scores = true for that dataset");
                });
                return Ok(Some(result.weight.unwrap_or(0.0)));
            }
            Some(metric) if !numbers.contains_key(metric) => Some(format!("no number {metric:?}")),
            None if numbers.is_empty() => Some("no number".into()),
            _ => None,
        };
        if let Some(lacking) = lacking {
            return Err(self.lacking(&format!("{lacking} for the task validate"), sent, result));
        }
        if sent.has_trained() {
            self.warnings.needless_training.call_once(|| {
                tracing::warn!("{site} answered validate with params, which are not used; if it trains before it scores, its scores are not those of the global model. Branch on is_evaluate()");
            });
        }
        // A site that no round has drawn yet cannot have a weight. Its scores are recorded, and do not count.
        let has_yet_to_weigh_in = self.recorder.tally().has_yet_to_weigh_in(site);
        Ok(result.weight.or(has_yet_to_weigh_in.then_some(0.0)))
    }

    /// Why a result is refused whose trainer has sent `what`, with the remedy.
    fn lacking(&self, what: &str, sent: &TaskResult, result: &SiteResult) -> String {
        let params = if sent.has_trained() {
            "params and "
        } else {
            ""
        };
        let metric = self.metric.as_deref().unwrap_or("accuracy");
        let branch = BRANCH.replace("METRIC", &format!("{metric:?}"));
        let withheld = match sent.withheld.scores {
            0 => String::new(),
            count => format!(", and its site has withheld {}", counted(count, "score")),
        };
        format!(
            "its trainer sent {what}; it sent {params}{}{withheld}. {branch}",
            result.scores.listed()
        )
    }
}
