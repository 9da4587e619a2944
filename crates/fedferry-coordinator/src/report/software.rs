//! The versions of Python and of the job's packages at each site, for a paper's methods.

use std::collections::BTreeMap;

use fedferry_job::software::PYTHON;
use itertools::Itertools;
use maud::{Markup, html};
use serde_json::Value as Json;

use super::document::{in_natural_order, name, table, text};
use crate::workflow::study::checkpoint::UsedVersions;

const MAX_ROWS: usize = 200;

pub(super) fn section(used: &UsedVersions) -> Markup {
    let by_site = in_natural_order(used, |(site, _)| site);
    html! {
        @if !by_site.is_empty() {
            section #software {
                h2 { "Software" }
                p.note { "What each site has found in the Python or the image of its trainers, before they started." }
                (table(&["Site", "Python", "Packages"], html! {
                    @for (site, versions) in by_site.iter().take(MAX_ROWS) {
                        tr {
                            th scope="row" { (name(site)) }
                            td.words { @if let Some(python) = versions.get(PYTHON) { (text(&in_turn(python))) } }
                            td.words { @for line in packages(versions) { div { (text(&line)) } } }
                        }
                    }
                }))
                @if by_site.len() > MAX_ROWS { p.note { "checkpoint/state.json has the others." } }
            }
        }
    }
}

fn in_turn(versions: &[String]) -> String {
    versions.join(", then ")
}

fn packages(versions: &BTreeMap<String, Vec<String>>) -> Vec<String> {
    let others = versions.iter().filter(|(name, _)| *name != PYTHON);
    let lines = others.map(|(name, versions)| format!("{name} {}", in_turn(versions)));
    lines.collect_vec()
}

/// By site, and then by package: its latest version.
pub(super) fn json(used: &UsedVersions) -> Json {
    let latest = |versions: &BTreeMap<String, Vec<String>>| {
        Json::from_iter(
            versions
                .iter()
                .map(|(name, all)| (name, all.last().cloned())),
        )
    };
    Json::from_iter(used.iter().map(|(site, it)| (site, latest(it))))
}
