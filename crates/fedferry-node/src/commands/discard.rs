//! `fedferry discard`: removes what a site keeps of a study.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use fedferry_job::kit;
use fedferry_job::support::{Summary, counted, printable};
use fedferry_site::{KeptStudy, Studies};
use indicatif::DecimalBytes;
use serde_json::{Value as Json, json};

const LEAST_DIGITS: usize = 8;

pub(super) fn run(folder: &Path, typed: Option<&str>) -> Result<Summary> {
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
