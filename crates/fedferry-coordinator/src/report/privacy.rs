//! What the sites have spent of their datasets' privacy.

use fedferry_job::support::printable;
use maud::{Markup, html};

use super::document::{in_natural_order, name, table};
use crate::workflow::study::checkpoint::StoredRun;

const MAX_ROWS: usize = 2000;
const MAX_LINES: usize = 20;

pub(super) fn section(run: &StoredRun) -> Markup {
    let by_site = in_natural_order(run.privacy(), |(site, _)| site);
    let rows = by_site
        .iter()
        .flat_map(|(site, all)| all.iter().map(move |it| (site, it)));
    let rows: Vec<_> = rows.collect();
    html! {
        @if !rows.is_empty() {
            section #privacy {
                h2 { "Privacy spent" }
                p.note { "Each site's own count, over all jobs on the dataset, as it last reported that. It is as true as the code that the site has approved, and does not cover scores, weights or analyses." }
                (table(&["Site", "Dataset", "ε spent", "Budget", "δ"], html! {
                    @for (site, it) in rows.iter().take(MAX_ROWS) {
                        tr {
                            th scope="row" { (name(site)) }
                            td { (name(&it.name)) }
                            td { (format!("{:.3}", it.spent)) }
                            td { (it.epsilon.map_or("none".into(), |it| it.to_string())) }
                            td { (format!("{:e}", it.delta)) }
                        }
                    }
                }))
                @if rows.len() > MAX_ROWS { p.note { "checkpoint/state.json has the others." } }
            }
        }
    }
}

/// For the terminal. The report has those of a job with many sites.
pub(super) fn lines(run: &StoredRun) -> Vec<String> {
    let mut lines = Vec::new();
    for (site, datasets) in in_natural_order(run.privacy(), |(site, _)| site) {
        for it in datasets {
            lines.push(printable(&format!(
                "{site} has spent {} on {}",
                it.in_words(),
                it.name
            )));
        }
    }
    if lines.len() > MAX_LINES {
        lines = vec!["the report has each site's ε".into()];
    }
    lines
}
