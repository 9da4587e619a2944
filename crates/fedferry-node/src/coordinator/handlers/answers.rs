//! Whether a result answers its task.

use fedferry_pipe::Outcome;

use crate::coordinator::inbox::{Answer, Unusable};
use crate::coordinator::plan::StepKind;
use crate::coordinator::scores::Scores;
use crate::proto::task::TaskResult;
use crate::support::limits::TAGS;

/// The scores of every site stay in memory until their step closes.
const MAX_SCORES: usize = 64 << 20;
const BRANCH: &str = "A trainer tells its tasks apart like this:
    if flare.is_evaluate():
        flare.send(flare.FLModel(metrics={METRIC: score}, meta={\"NUM_STEPS_CURRENT_ROUND\": count}))
        continue
    # train, and then
    flare.send(flare.FLModel(params=params, meta={\"NUM_STEPS_CURRENT_ROUND\": count}))";

/// The answer without its tensors. `metric` is the one that decides the best model.
pub(super) fn judge(
    result: &TaskResult,
    kind: StepKind,
    metric: Option<&str>,
) -> Result<Answer, Unusable> {
    if let Some(failure) = &result.failure {
        return Err(Unusable(failure.clone()));
    }
    if result.scores.memory() > MAX_SCORES {
        return Err(Unusable(format!(
            "its metrics are past the limit of {} MiB",
            MAX_SCORES >> 20
        )));
    }
    let scores = Scores::new(&result.scores);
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
        return Err(Unusable(format!(
            "its trainer sent {lacking}; it sent {params}{}. {branch}",
            scores.listed()
        )));
    }
    let weight = result
        .weight()
        .ok_or_else(|| Unusable(format!("its {} is not a number", Outcome::WEIGHT)))?;
    Ok(Answer {
        weight,
        scores,
        tensors: None,
        announcement: None,
        bound_to: Vec::new(),
    })
}
