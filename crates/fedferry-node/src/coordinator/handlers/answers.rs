//! Whether a result answers its task.

use crate::coordinator::inbox::{Answer, Unusable};
use crate::coordinator::plan::StepKind;
use crate::coordinator::scores::Scores;
use crate::proto::task::TaskResult;
use crate::support::counted;
use crate::support::limits::TAGS;

const BRANCH: &str = "A trainer tells its tasks apart like this:
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={METRIC: score}), weight=count)
        continue
    # train, and then
    flare.send(flare.FLModel(params=params), weight=count)";

/// The answer without its tensors. `metric` is the one that decides the best model. Scores without a weight take the
/// `latest_weight` of their site.
pub(super) fn judge(
    result: &TaskResult,
    kind: StepKind,
    metric: Option<&str>,
    latest_weight: Option<f64>,
) -> Result<Answer, Unusable> {
    if let Some(failure) = &result.failure {
        return Err(Unusable(failure.clone()));
    }
    let unusable = |error: anyhow::Error| Unusable(error.to_string());
    let weight = result.weight().map_err(unusable)?;
    let weight = weight.or(latest_weight.filter(|_| kind == StepKind::Evaluate));
    let scores = Scores::new(&result.scores).map_err(unusable)?;
    let numbers = scores.numbers();
    if kind == StepKind::Evaluate && numbers.len() as u64 > TAGS.get() {
        return Err(Unusable(format!(
            "its metrics are past --limit tags={}",
            TAGS.get()
        )));
    }
    let lacking = match (kind, metric) {
        (StepKind::Train, _) if result.params.is_none() => {
            Some("no weights for the task train".into())
        }
        (StepKind::Evaluate, _) if weight == Some(0.0) => None,
        (StepKind::Evaluate, Some(metric)) if !numbers.contains_key(metric) => {
            Some(format!("no number {metric:?} for the task validate"))
        }
        (StepKind::Evaluate, None) if numbers.is_empty() => {
            Some("no number for the task validate".to_owned())
        }
        _ => None,
    };
    if let Some(lacking) = lacking {
        let params = if result.has_trained() {
            "params and "
        } else {
            ""
        };
        let branch = BRANCH.replace("METRIC", &format!("{:?}", metric.unwrap_or("accuracy")));
        let withheld = match result.withheld.scores {
            0 => String::new(),
            count => format!(", and its site has withheld {}", counted(count, "score")),
        };
        return Err(Unusable(format!(
            "its trainer sent {lacking}; it sent {params}{}{withheld}. {branch}",
            scores.listed()
        )));
    }
    Ok(Answer {
        weight,
        scores,
        withheld: result.withheld,
        overridden: result.overridden.clone(),
        tensors: None,
        announcement: None,
        bound_to: Vec::new(),
    })
}
