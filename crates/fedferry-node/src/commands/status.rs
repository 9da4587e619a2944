//! `status`.

use std::path::Path;

use anyhow::{Context, Result, bail};
use fedferry_job::kit::{self, Kind};
use fedferry_job::support::{Summary, printable};
use fedferry_resource::Share;
use indicatif::DecimalBytes;
use itertools::Itertools;
use serde_json::Value as Json;

use super::kept;

/// Asks the site or the coordinator that runs on a kit.
pub(super) fn ask(kit: &Path) -> Result<Summary> {
    let (folder, config) =
        kit::find_config(kit).with_context(|| format!("cannot use the kit {}", kit.display()))?;
    match kit::kind_of(&config) {
        Kind::Site => {
            let status = fedferry_site::ask_status(&folder)?.with_context(|| {
                let shown = folder.display();
                format!(
                    "no fedferry site is running on the kit {shown}; start one with `fedferry site`"
                )
            });
            status.map(describe_site)
        }
        Kind::Researcher => bail!(
            "{0} is a researcher's kit, on which nothing runs; `fedferry jobs {0}` and `fedferry sites {0}` ask its server",
            kit.display()
        ),
        Kind::Server | Kind::Submitter => fedferry_coordinator::ask_status(&folder),
    }
}

fn describe_site(json: Json) -> Summary {
    let (state, hint) = if json["connected"] == true {
        ("connected to", "")
    } else {
        ("waiting for", "; `fedferry doctor` says why")
    };
    let mut lines = vec![
        format!(
            "{} is {state} {}{hint}",
            text(&json["site"]),
            text(&json["server"])
        ),
        format!("  jobs:   {}", each(&json["jobs"], job, BELOW)),
        format!("  ended:  {}", each(&json["ended"], ended, BELOW)),
        format!("  leases: {}", each(&json["leases"], lease, BELOW)),
        format!("  free:   {}", each(&json["free"], share, ", ")),
        format!("  kept:   {}", each(&json["kept"], kept::describe, BELOW)),
    ];
    if json["waiting"].is_string() {
        lines.insert(1, format!("  waits:  for {}", text(&json["waiting"])));
    }
    Summary {
        text: lines.join("\n"),
        json,
    }
}

const BELOW: &str = "\n          ";

fn text(value: &Json) -> String {
    printable(value.as_str().unwrap_or_default())
}

fn each(list: &Json, show: fn(&Json) -> String, between: &str) -> String {
    match list.as_array() {
        Some(items) if !items.is_empty() => items.iter().map(show).join(between),
        _ => "none".into(),
    }
}

fn title(job: &Json) -> String {
    format!("{} ({})", text(&job["name"]), text(&job["id"]))
}

fn job(job: &Json) -> String {
    let mut parts = vec![format!("{}: {}", title(job), text(&job["state"]))];
    parts.extend(job["round"].as_u64().map(|round| format!("round {round}")));
    let transfer = &job["transfer"];
    parts.extend(transfer["done"].as_u64().map(|done| {
        let of = transfer["total"].as_u64().map_or("so far".into(), |total| {
            format!("of {}", DecimalBytes(total))
        });
        format!(
            "{} {} {of}",
            text(&transfer["direction"]),
            DecimalBytes(done)
        )
    }));
    parts.join(", ") + &way(job)
}

/// A second line, on which way the job runs.
fn way(job: &Json) -> String {
    let how = match job["way"].as_str() {
        Some("native") => "natively",
        Some(_) => "in NVFlare's worker",
        None => return String::new(),
    };
    format!("{BELOW}  {how}: {}", text(&job["why"]))
}

fn ended(job: &Json) -> String {
    let how = if job["error"].is_null() {
        "done".into()
    } else {
        text(&job["error"])
    };
    format!("{}: {how}{}", title(job), way(job))
}

fn lease(lease: &Json) -> String {
    let until = lease["expires_in_seconds"]
        .as_u64()
        .map_or("until the job ends".into(), |left| {
            format!("for {left} s more")
        });
    let what = if lease["resources"][0].is_null() {
        "no resources".into()
    } else {
        each(&lease["resources"], share, ", ")
    };
    format!(
        "{what}: {} for {}, {until}",
        text(&lease["state"]),
        text(&lease["job"])
    )
}

fn share(share: &Json) -> String {
    Share::new(
        &text(&share["kind"]),
        &text(&share["unit"]),
        share["bytes"].as_u64(),
    )
    .to_string()
}
