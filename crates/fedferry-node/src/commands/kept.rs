//! `discard` and `forget`: giving up what a site keeps of a study, and its record of a sum.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use fedferry_job::kit;
use fedferry_job::support::{Limits, Summary, counted, printable};
use fedferry_site::{Audit, Entry, KeptStudy, Studies, SumRecord, SumRecords};
use indicatif::DecimalBytes;
use serde_json::{Value as Json, json};

use super::approval::operator;

const LEAST_DIGITS: usize = 8;

pub(super) fn discard(folder: &Path, typed: Option<&str>) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let studies = Studies::of_kit(&kit);
    let mut kept = studies.list();
    let Some(typed) = typed else {
        return Ok(list(&kept));
    };
    let start = typed.trim().to_lowercase();
    ensure!(
        start.len() >= LEAST_DIGITS,
        "give at least the first {LEAST_DIGITS} digits of the study's id"
    );
    kept.retain(|it| it.study.starts_with(&start));
    let [chosen] = &kept[..] else {
        bail!(
            "{} studies have an id that begins with {typed:?}; `fedferry discard KIT` lists them",
            kept.len()
        );
    };
    check_is_not_running(&kit, &chosen.study)?;
    studies.remove(&chosen.study)?;
    Ok(Summary {
        text: format!("Removed {}.", describe(&json!(chosen))),
        json: json!({"ok": true, "study": chosen.study, "bytes": chosen.bytes}),
    })
}

fn check_is_not_running(kit: &Path, study: &str) -> Result<()> {
    // A site that does not answer runs no job.
    let status = fedferry_site::ask_status(kit).unwrap_or_default();
    let jobs = status["jobs"].as_array().into_iter().flatten();
    let mut ids = jobs.filter_map(|job| job["id"].as_str());
    ensure!(
        !ids.any(|id| id.starts_with(study)),
        "a job of the study {study} is running; wait for its end"
    );
    Ok(())
}

fn list(kept: &[KeptStudy]) -> Summary {
    let mut lines: Vec<_> = kept.iter().map(|it| describe(&json!(it))).collect();
    lines.push(if kept.is_empty() {
        "This site keeps nothing of any study.".into()
    } else {
        "`fedferry discard KIT STUDY` removes one for good. The study then cannot go on.".into()
    });
    Summary {
        text: lines.join("\n"),
        json: json!({"ok": true, "kept": kept}),
    }
}

/// One of `kept` in a site's status.
pub(super) fn describe(kept: &Json) -> String {
    let models = kept["models"].as_array().map_or(0, Vec::len);
    printable(&format!(
        "{} ({}): {}, with {}",
        kept["name"].as_str().unwrap_or("a study"),
        kept["study"].as_str().unwrap_or_default(),
        DecimalBytes(kept["bytes"].as_u64().unwrap_or_default()),
        counted(models, "model")
    ))
}

const WARNING: &str = "If the server gets two sums of one model that differ by one site, it learns that site's update.";

pub(super) fn forget(folder: &Path, typed: Option<&str>, limits: Limits) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let sums = SumRecords::of_kit(&kit);
    let Some(typed) = typed else {
        return list_sums(&sums);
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

fn list_sums(sums: &SumRecords) -> Result<Summary> {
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
