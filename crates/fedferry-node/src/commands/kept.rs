//! `discard` and `forget`: giving up what a site keeps of a study, and its record of a sum.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use fedferry_job::kit;
use fedferry_job::support::{Limits, Summary, counted, printable};
use fedferry_site::{Audit, Entry, KeptStudy, Studies, SumRecord, SumRecords};
use indicatif::DecimalBytes;
use itertools::Itertools;
use serde_json::{Value as Json, json};

use super::approval::{id_start, operator};

pub(super) fn discard(folder: &Path, typed: Option<&str>) -> Result<Summary> {
    let kit = kit::site_folder(folder)?;
    let studies = Studies::of_kit(&kit);
    let mut kept = studies.list();
    let Some(typed) = typed else {
        return Ok(list(&kept));
    };
    let start = id_start(typed, "the study's id")?;
    kept.retain(|it| it.study.starts_with(&start));
    let [chosen] = &kept[..] else {
        bail!(
            "{} studies have an id that begins with {typed:?}; `fedferry discard KIT` lists them",
            kept.len()
        );
    };
    check_is_not_running(&kit, &chosen.study)?;
    studies.remove(&chosen.study)?;
    let text = format!("Removed {}.", describe(&json!(chosen)));
    let json = json!({"study": chosen.study, "bytes": chosen.bytes});
    Ok(Summary::ok(text, json))
}

fn check_is_not_running(kit: &Path, study: &str) -> Result<()> {
    let status = fedferry_site::ask_status(kit)?.unwrap_or_default();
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
    let json = json!({"kept": kept});
    Summary::ok(lines.join("\n"), json)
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
    let start = id_start(typed, "the sum's id")?;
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
    let text = format!("The site has forgotten the sum {id}. {WARNING}");
    let json = json!({"id": id});
    Ok(Summary::ok(text, json))
}

fn list_sums(sums: &SumRecords) -> Result<Summary> {
    let mut all: Vec<_> = sums.ids()?.iter().map(|id| sums.read(id)).try_collect()?;
    all.sort_by(|a, b| (&a.job, a.round).cmp(&(&b.job, b.round)));
    let line = |it: &SumRecord| {
        let (id, sites) = (it.id(), it.sites().iter().join(", "));
        printable(&format!(
            "{id}  job {}, round {}: {sites}",
            it.job, it.round
        ))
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
    let json = json!({"sums": all.iter().map(as_json).collect::<Json>()});
    Ok(Summary::ok(lines.join("\n"), json))
}
