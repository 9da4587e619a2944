//! `result.csv`. A level is written with its column, as `cp=1-2`, or a spreadsheet would take it for a date.

use anyhow::Result;
use fedferry_stats::{Analysis, Count, Curves, Description, Figures, Fit, Outcome, Summary, Table};

use super::figures::{ALL_SITES, effects, in_order, ratio_name};
use super::tables::group_name;
use crate::report::scores_table::{as_text, for_excel};

type Row = Vec<String>;

pub(super) fn of(outcome: &Outcome) -> Result<Vec<u8>> {
    let analysis = &outcome.analysis;
    let (headings, rows) = match &outcome.figures {
        Figures::Describe(description) => of_description(description, analysis),
        Figures::Glm(fit) | Figures::Cox(fit) => of_fit(fit, analysis),
        Figures::KaplanMeier(curves) => of_curves(curves, analysis),
    };
    let headings: Vec<_> = headings.split(',').collect();
    let mut table = csv::Writer::from_writer(Vec::new());
    table.write_record(&headings)?;
    for mut row in rows {
        row.resize(headings.len(), String::new());
        table.write_record(row)?;
    }
    Ok(for_excel(table.into_inner()?))
}

fn cell(number: impl Into<Option<f64>>) -> String {
    let finite = number.into().filter(|it| it.is_finite());
    finite.map(|it| format!("{it:?}")).unwrap_or_default()
}

/// The count if it is known, and then its bounds.
fn cells_of(count: Count) -> [String; 3] {
    match count {
        Count::Exact(count) => [count; 3].map(|it| it.to_string()),
        Count::Range { low, high } => [String::new(), low.to_string(), high.to_string()],
        Count::HeldBack => Default::default(),
    }
}

fn of_description(description: &Description, analysis: &Analysis) -> (&'static str, Vec<Row>) {
    let mut rows = Vec::new();
    let groups = in_order(&description.groups).map(|(level, it)| (group_name(level, analysis), it));
    for (group, tables) in [("all rows".into(), &description.all)]
        .into_iter()
        .chain(groups)
    {
        let sites = tables
            .sites
            .iter()
            .map(|(site, table)| (site.as_str(), table));
        for (site, table) in [(ALL_SITES, &tables.pooled)].into_iter().chain(sites) {
            let start = vec![as_text(&group), as_text(site)];
            rows.extend(
                of_table(table, analysis)
                    .into_iter()
                    .map(|row| [start.clone(), row].concat()),
            );
        }
    }
    let headings = "group,site,column,held_back,n,n_low,n_high,missing,mean,sd,q1,q1_low,q1_high,median,median_low,median_high,q3,q3_low,q3_high";
    (headings, rows)
}

fn of_table(table: &Table, analysis: &Analysis) -> Vec<Row> {
    let start = |name: &str, is_held_back: bool, n: Count| {
        let mut row = vec![as_text(name), is_held_back.to_string()];
        row.extend(cells_of(n));
        row
    };
    let mut rows = Vec::new();
    for name in analysis.columns.iter().chain(&analysis.categories) {
        match table.get(name) {
            Some(Summary::Numbers(it)) => {
                let mut row = start(name, it.held_back, it.n);
                row.extend(cells_of(it.missing).into_iter().take(1));
                let quartiles = it
                    .quartiles
                    .iter()
                    .flatten()
                    .flat_map(|it| [it.estimate, it.low, it.high]);
                row.extend([it.mean, it.sd].into_iter().chain(quartiles).map(cell));
                rows.push(row);
            }
            Some(Summary::Categories(it)) => {
                let mut row = start(name, it.held_back, it.n);
                row.extend(cells_of(it.missing).into_iter().take(1));
                rows.push(row);
                for (level, count) in in_order(&it.counts) {
                    rows.push(start(
                        &format!("{name}={level}"),
                        !matches!(count, Count::Exact(_)),
                        *count,
                    ));
                }
            }
            None => {}
        }
    }
    rows
}

fn of_fit(fit: &Fit, analysis: &Analysis) -> (&'static str, Vec<Row>) {
    let has_ratios = ratio_name(analysis).is_some();
    let first_effect = fit.coefficients.len() - effects(&fit.coefficients, analysis).len();
    let rows = fit.coefficients.iter().enumerate().map(|(place, it)| {
        let mut row = vec![as_text(&it.name)];
        row.extend([it.estimate, it.se, it.low, it.high, it.p].map(cell));
        if has_ratios && place >= first_effect {
            row.extend([it.estimate, it.low, it.high].map(|it| cell(it.exp())));
        }
        row
    });
    let headings = match has_ratios {
        true => "name,estimate,se,low,high,p,ratio,ratio_low,ratio_high",
        false => "name,estimate,se,low,high,p",
    };
    (headings, rows.collect())
}

fn of_curves(curves: &Curves, analysis: &Analysis) -> (&'static str, Vec<Row>) {
    let mut rows = Vec::new();
    for it in &curves.curves {
        let group = as_text(&group_name(&it.group, analysis));
        for (time, at_risk, events, survival, low, high) in itertools::izip!(
            &it.times,
            &it.at_risk,
            &it.events,
            &it.survival,
            &it.low,
            &it.high
        ) {
            let mut row = vec![
                group.clone(),
                cell(*time),
                at_risk.to_string(),
                events.to_string(),
            ];
            row.extend([*survival, *low, *high].map(cell));
            rows.push(row);
        }
    }
    ("group,time,at_risk,events,survival,low,high", rows)
}
