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

/// That of one step.
pub(crate) struct StudyJudge {
    pub(crate) kind: StepKind,
    /// The one that decides the best model.
    pub(crate) metric: Option<String>,
    pub(crate) most_tags: u64,
    pub(crate) recorder: Arc<Recorder>,
    /// Of a site whose privacy budget keeps its scores back. It is given once in a run.
    pub(crate) warning: Arc<Once>,
}

impl Judge for StudyJudge {
    fn judge(
        &self,
        site: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String> {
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
                self.warning.call_once(|| {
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
            let what = "a changed model for the task validate, so its scores may not be those of the global model";
            return Err(self.lacking(what, sent, result));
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
