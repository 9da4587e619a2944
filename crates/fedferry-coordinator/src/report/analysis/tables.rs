//! The tables of each kind of analysis, as text in cells.

use fedferry_job::support::printable;
use fedferry_stats::{Analysis, Curve, Curves, Figures, Fit, Outcome, RowCounts, RowUse};
use itertools::Itertools;

use super::cohort;
use super::figures::{self, ALL_SITES, NOTHING, Shown, number, p_value};

/// In a share of the rows. A smaller difference is not worth a word.
const NOTABLE: f64 = 0.005;

/// The main one comes first.
pub(super) fn of(outcome: &Outcome) -> Vec<Shown> {
    let analysis = &outcome.analysis;
    match &outcome.figures {
        Figures::Describe(description) => cohort::tables(description, analysis),
        Figures::Glm(fit) | Figures::Cox(fit) => {
            vec![of_fit(fit, analysis), of_rows(&fit.rows, analysis)]
        }
        Figures::KaplanMeier(curves) => {
            vec![of_curves(curves, analysis), of_rows(&curves.rows, analysis)]
        }
    }
}

fn of_fit(fit: &Fit, analysis: &Analysis) -> Shown {
    let ratio = figures::ratio_name(analysis);
    let mut headings = ["Term", "Estimate (95% CI)", "SE"]
        .map(String::from)
        .to_vec();
    headings.extend(ratio.map(|name| format!("{name} (95% CI)")));
    headings.push("p".into());
    let first_effect = fit.coefficients.len() - figures::effects(&fit.coefficients, analysis).len();
    let rows = fit.coefficients.iter().enumerate().map(|(place, term)| {
        let mut row = vec![
            term.name.clone(),
            figures::estimate(term),
            number(term.se, term.se),
        ];
        row.extend(ratio.map(|_| {
            if place < first_effect {
                NOTHING.into()
            } else {
                figures::ratio(term)
            }
        }));
        row.push(p_value(term.p));
        row
    });
    let explained = analysis.outcome.as_ref().or(analysis.event.as_ref());
    let explained = printable(explained.map_or("", String::as_str));
    let mut notes = vec![use_of_rows(&fit.rows.pooled)];
    notes.extend(
        fit.events
            .map(|events| format!("{explained} is 1 in {events} of the used rows.")),
    );
    if !fit.references.is_empty() {
        let mut references = fit
            .references
            .iter()
            .map(|(name, level)| format!("{name}={level}"));
        notes.push(format!(
            "Levels are compared with {}.",
            printable(&references.join(", "))
        ));
    }
    Shown {
        title: format!("The model of {explained}"),
        headings,
        rows: rows.collect(),
        notes,
    }
}

fn use_of_rows(rows: &RowCounts) -> String {
    format!(
        "Rows used: {}. Left out for a missing value: {}.",
        rows.used, rows.left_out
    )
}

fn of_curves(curves: &Curves, analysis: &Analysis) -> Shown {
    let rows = curves.curves.iter().map(|curve| {
        let events = curve
            .events
            .iter()
            .fold(0, |sum: u64, it| sum.saturating_add(*it));
        let last =
            [&curve.survival, &curve.low, &curve.high].map(|it| it.last().copied().unwrap_or(1.0));
        vec![
            group_name(&curve.group, analysis),
            curve.at_risk.first().unwrap_or(&0).to_string(),
            events.to_string(),
            match curve.median {
                Some(median) => format!("{} to {median}", curve.median_after()),
                None if curve.beyond > 0 => format!("over {}", curve.median_after()),
                None => "not reached".into(),
            },
            format!("{:.3} ({:.3} to {:.3})", last[0], last[1], last[2]),
        ]
    });
    let end = curves
        .curves
        .iter()
        .find_map(|it| it.times.last())
        .unwrap_or(&0.0);
    let mut notes = vec![use_of_rows(&curves.rows.pooled)];
    notes.push(match analysis.interval {
        Some(asked) if asked < curves.interval => format!(
            "Times are rounded up to steps of {}, since steps of {asked} would have shown too few rows at some site.",
            curves.interval
        ),
        _ => format!("Times are rounded up to steps of {}.", curves.interval),
    });
    notes.extend(curves.defers_censoring.then(|| {
        "Where a site had too few censored rows in an interval, they count as at risk until it had enough.".into()
    }));
    notes.extend(note_on_censoring(curves));
    notes.extend(analysis.by.as_ref().map(|_| {
        match curves.log_rank_p {
            Some(p) => format!(
                "The log-rank test, stratified by site, gives p {}{}.",
                if p < 0.001 { "" } else { "= " },
                p_value(p)
            ),
            None => {
                "There is no log-rank test, since the groups are not at risk together within sites."
                    .into()
            }
        }
    }));
    Shown {
        title: "Survival".into(),
        headings: vec![
            "Group".into(),
            "Rows".into(),
            format!("Events up to {end}"),
            "Median".into(),
            format!("Survival at {end} (95% CI)"),
        ],
        rows: rows.collect(),
        notes,
    }
}

/// How much long intervals may have raised the curves, if that matters.
fn note_on_censoring(curves: &Curves) -> Option<String> {
    let by_life_table = |curve: &Curve| {
        let after = curve.at_risk.iter().skip(1).chain([&curve.beyond]);
        let intervals =
            itertools::izip!(&curve.at_risk, &curve.events, after).filter(|it| *it.1 > 0);
        let survived = intervals.map(|(at_risk, events, after)| {
            let [at_risk, events, after] = [at_risk, events, after].map(|it| *it as f64);
            1.0 - events / (at_risk - (at_risk - events - after) / 2.0)
        });
        survived.product::<f64>()
    };
    let differs = |it: &Curve| {
        it.survival
            .last()
            .is_some_and(|last| last - by_life_table(it) > NOTABLE)
    };
    let mut lower = curves
        .curves
        .iter()
        .map(|it| format!("{:.3}", by_life_table(it)));
    curves.curves.iter().any(differs).then(|| {
        format!(
            "A censored row counts as at risk to its interval's end. If such rows have left evenly within it, the last survival is nearer {}.",
            lower.join(" and ")
        )
    })
}

pub(super) fn group_name(level: &str, analysis: &Analysis) -> String {
    analysis
        .by
        .as_ref()
        .map_or(level.into(), |by| format!("{by}={level}"))
}

fn of_rows(rows: &RowUse, analysis: &Analysis) -> Shown {
    let is_lacked = |name: &&str| rows.pooled.missing.get(*name).is_some_and(|it| *it > 0);
    let lacked = analysis.used_columns().filter(is_lacked).collect_vec();
    let row = |(site, counts): (&str, &RowCounts)| {
        let missing = lacked
            .iter()
            .map(|name| counts.missing.get(*name).unwrap_or(&0));
        let cells = [&counts.used, &counts.left_out].into_iter().chain(missing);
        [site.to_owned()]
            .into_iter()
            .chain(cells.map(u64::to_string))
            .collect()
    };
    let of_sites = rows
        .by_site
        .iter()
        .map(|(site, counts)| (site.as_str(), counts));
    let mut headings = ["Site", "Used", "Left out"].map(String::from).to_vec();
    headings.extend(lacked.iter().map(|name| format!("Lacking {name}")));
    Shown {
        title: "Rows".into(),
        headings,
        rows: of_sites
            .chain([(ALL_SITES, &rows.pooled)])
            .map(row)
            .collect(),
        notes: vec![
            "A row is left out if it lacks any used column, and it may lack several.".into(),
        ],
    }
}
