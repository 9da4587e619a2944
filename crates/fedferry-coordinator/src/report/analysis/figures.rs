//! Numbers and tables as a paper prints them.

use fedferry_stats::{Analysis, Coefficient, Count, Family, Kind, Level};
use itertools::Itertools;

pub(super) const HELD_BACK: &str = "held back";
/// No site's name has a space.
pub(super) const ALL_SITES: &str = "all sites";
pub(super) const NOTHING: &str = "–";

pub(super) fn count(count: Count) -> String {
    match count {
        Count::Exact(count) => count.to_string(),
        Count::Range { low, high } => format!("{low} to {high}"),
        Count::HeldBack => HELD_BACK.into(),
    }
}

/// With as many decimals as give `scale` three digits.
pub(super) fn number(value: f64, scale: f64) -> String {
    let scale = if scale > 0.0 { scale } else { value.abs() };
    let decimals = 2.0 - scale.log10().floor();
    match decimals {
        _ if value == 0.0 && scale == 0.0 => "0".into(),
        ..=7.0 if value.abs() < 1e15 => format!("{value:.*}", decimals.max(0.0) as usize),
        _ => format!("{value:.3e}"),
    }
}

pub(super) fn p_value(p: f64) -> String {
    match p {
        ..0.001 => "< 0.001".into(),
        _ => format!("{p:.3}"),
    }
}

/// What a coefficient's exponential is, if that is what people read.
pub(super) fn ratio_name(analysis: &Analysis) -> Option<&'static str> {
    match (analysis.kind, analysis.family) {
        (Kind::Cox, _) => Some("Hazard ratio"),
        (_, Some(Family::Binomial)) => Some("Odds ratio"),
        (_, Some(Family::Poisson)) => Some("Rate ratio"),
        _ => None,
    }
}

/// Those that compare rows, which the intercept does not.
pub(super) fn effects<'a>(
    coefficients: &'a [Coefficient],
    analysis: &Analysis,
) -> &'a [Coefficient] {
    let intercepts = usize::from(analysis.kind == Kind::Glm);
    coefficients.get(intercepts..).unwrap_or_default()
}

/// Such as `1.62 (1.10 to 2.39)`.
pub(super) fn ratio(term: &Coefficient) -> String {
    let [ratio, low, high] = [term.estimate, term.low, term.high].map(f64::exp);
    let scale = ratio.min(10.0 * (high - low));
    let [ratio, low, high] = [ratio, low, high].map(|it| number(it, scale));
    format!("{ratio} ({low} to {high})")
}

pub(super) fn estimate(term: &Coefficient) -> String {
    let [estimate, low, high] = [term.estimate, term.low, term.high].map(|it| number(it, term.se));
    format!("{estimate} ({low} to {high})")
}

/// A table.
pub(super) struct Shown {
    pub(super) title: String,
    pub(super) headings: Vec<String>,
    /// One whose name begins with a space belongs to the one above.
    pub(super) rows: Vec<Vec<String>>,
    pub(super) notes: Vec<String>,
}

/// Numbers by their value.
pub(super) fn in_order<'a, T: 'a>(
    by_level: impl IntoIterator<Item = (&'a String, T)>,
) -> impl Iterator<Item = (&'a String, T)> {
    by_level
        .into_iter()
        .sorted_by_cached_key(|(level, _)| Level::new(level))
}
