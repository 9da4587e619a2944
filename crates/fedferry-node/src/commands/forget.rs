//! `fedferry forget`: lets a site add to another sum of a model than the one that it has added to.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use fedferry_job::kit;
use fedferry_job::support::{Limits, Summary, printable};
use fedferry_site::{Audit, Entry, SumRecord, SumRecords};
use serde_json::{Value as Json, json};

use super::approval::operator;

const LEAST_DIGITS: usize = 8;
const WARNING: &str = "If the server gets two sums of one model that differ by one site, it learns that site's update.";

pub(super) fn run(folder: &Path, typed: Option<&str>, limits: Limits) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let sums = SumRecords::of_kit(&kit);
    let Some(typed) = typed else {
        return list(&sums);
    };
    let start = typed.trim().to_lowercase();
    ensure!(
        start.len() >= LEAST_DIGITS,
        "give at least the first {LEAST_DIGITS} digits of the sum's id"
    );
    let mut ids = sums.ids()?;
    ids.retain(|id| id.starts_with(&start));
    let [id] = &ids[..] else {
        bail!(
            "{} sums have an id that begins with {typed:?}; `fedferry forget KIT` lists them",
            ids.len()
        );
    };
    Audit::of_kit(&kit, limits).record(&Entry::Forget {
        sum: id.clone(),
        by: operator(),
    })?;
    sums.lift(id)?;
    Ok(Summary {
        text: format!("The site has forgotten the sum {id}. {WARNING}"),
        json: json!({"ok": true, "id": id}),
    })
}

fn list(sums: &SumRecords) -> Result<Summary> {
    let mut all = sums
        .ids()?
        .iter()
        .map(|id| sums.read(id))
        .collect::<Result<Vec<_>>>()?;
    all.sort_by(|a, b| (&a.job, a.round).cmp(&(&b.job, b.round)));
    let line = |it: &SumRecord| {
        printable(&format!(
            "{}  job {}, round {}: {}",
            it.id(),
            it.job,
            it.round,
            it.sites().join(", ")
        ))
        .to_string()
    };
    let mut lines: Vec<_> = all.iter().map(line).collect();
    lines.push(if all.is_empty() {
        "This site has added to no masked sum.".into()
    } else {
        format!(
            "`fedferry forget KIT ID` lets the site add to another sum of the same model. {WARNING}"
        )
    });
    let as_json = |it: &SumRecord| json!({"id": it.id(), "job": it.job, "round": it.round, "sites": it.sites()});
    Ok(Summary {
        text: lines.join("\n"),
        json: json!({"ok": true, "sums": all.iter().map(as_json).collect::<Json>()}),
    })
}
