//! A few sentences for a paper's methods.

use fedferry_job::support::{counted, printable};
use fedferry_stats::{Family, Kind, Outcome};

pub(super) fn of(outcome: &Outcome) -> String {
    let analysis = &outcome.analysis;
    let sites = counted(outcome.site_count, "site");
    let mut sentences = vec![
        format!("This is {}.", printable(&analysis.to_string())),
        format!("It was computed with fedferry at {sites}, none of which gave out a row."),
    ];
    let of_kind = match analysis.kind {
        Kind::Describe => {
            "Means and sample standard deviations are those of the pooled rows that have a value, but for any that are marked as held back. Quartiles were interpolated from the sites' counts on a shared grid. Each site held back any count below its own minimum, and any mean that would have shown so few rows."
        }
        Kind::Glm if analysis.family == Some(Family::Gaussian) => {
            "Rows with a missing value were left out. The model was fitted by least squares on the sites' cross-products, which gives the estimates of the pooled rows. Intervals and p-values are from Student's t distribution."
        }
        Kind::Glm => {
            "Rows with a missing value were left out. The model was fitted by maximum likelihood, with Newton's method on the sites' sums, which gives the estimates of the pooled rows. Intervals and p-values are Wald's."
        }
        Kind::Cox => {
            "Rows with a missing value were left out. The model is stratified by site, with Efron's method for ties, and was fitted by maximum partial likelihood on the sites' sums. Intervals and p-values are Wald's."
        }
        _ => {
            "Rows with a missing value were left out. Each time was rounded up to a shared grid, on which no site had a count below its own minimum. So a row that is censored within an interval counts as at risk throughout it, which raises the curves if intervals are long and censoring is heavy. The 95% bands are Greenwood's, on the log-log scale. Any log-rank test is stratified by site, and uses the exact times."
        }
    };
    sentences.push(of_kind.into());
    if outcome.secure_aggregation {
        sentences.push(
            "The sums were added under secure aggregation, so no site's own were seen.".into(),
        );
    }
    sentences.join(" ")
}
