//! Scores, as metrics.

use fedferry_core::Value;
use fedferry_pipe::{DataType, Metric, MetricBatch};

pub(super) fn as_batch(
    site: &str,
    round: u64,
    scores: impl Iterator<Item = (String, Value)>,
) -> MetricBatch {
    let mut metrics = Vec::new();
    for (tag, value) in scores {
        let data_type = if value.as_f64().is_some() {
            DataType::Scalar
        } else {
            DataType::Parameter
        };
        match Metric::new(&tag, value, data_type, Some(round)) {
            Ok(mut metric) => {
                metric.round = Some(round);
                metrics.push(metric);
            }
            Err(error) => tracing::warn!("a score of {site} is lost: {error}"),
        }
    }
    MetricBatch::new(metrics, 0)
}
