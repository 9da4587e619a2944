//! `privacy`, and what `review` says of budgets.

use std::path::Path;

use anyhow::Result;
use fedferry_job::app::Runs;
use fedferry_job::datasets::{DATASETS, Datasets};
use fedferry_job::kit;
use fedferry_job::support::{Summary, printable};
use fedferry_site::Ledgers;
use itertools::Itertools;
use serde_json::json;

const CAVEAT: &str = "The site cannot see whether a script adds the noise that it declares, so the count is as true as the approved code.";

pub(super) fn show(folder: &Path) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let (datasets, ledgers) = (Datasets::read(&kit)?, Ledgers::of_kit(&kit));
    let mut names = ledgers.names()?;
    let named = datasets.iter().map(|(name, _)| name.clone());
    names.extend(named.filter(|name| datasets.privacy_of(name).is_some()));
    let spending = names.iter().map(|name| ledgers.spending(name, &datasets));
    let spending: Vec<_> = spending.try_collect()?;
    let mut lines = Vec::new();
    for it in &spending {
        let remark = it.epsilon.map_or(", and has no budget", |_| "");
        lines.push(format!("{} has spent {}{remark}.", it.name, it.in_words()));
    }
    lines.push(match spending.is_empty() {
        true => format!("No dataset has a budget. Give one with epsilon and delta in {DATASETS}."),
        false => CAVEAT.into(),
    });
    let text = lines.iter().map(|line| printable(line)).join("\n");
    Ok(Summary::ok(text, json!({"datasets": spending})))
}

/// A sentence for each of the app's datasets that has a budget, and then the caveat.
pub(super) fn remarks(kit: &Path, runs: &Runs) -> Result<Vec<String>> {
    let mut remarks = Vec::new();
    if runs.datasets().is_empty() {
        return Ok(remarks);
    }
    let datasets = Datasets::read(kit)?;
    for name in runs.datasets() {
        let Some(rules) = datasets.privacy_of(name) else {
            continue;
        };
        if runs.analysis().is_some() {
            remarks.push(format!(
                "An analysis has no noise, and is outside the budget of {name}."
            ));
            continue;
        }
        let spent = match Ledgers::of_kit(kit).spending(name, &datasets) {
            Ok(spending) => format!("has spent {}", spending.in_words()),
            Err(error) => format!("cannot be used: {error:#}"),
        };
        let scores = match rules.scores {
            true => "Scores may leave, and are outside its budget",
            false => "No score leaves",
        };
        remarks.push(format!("{name} {spent}. {scores}."));
    }
    if !remarks.is_empty() && runs.analysis().is_none() {
        remarks.push(CAVEAT.into());
    }
    Ok(remarks)
}
