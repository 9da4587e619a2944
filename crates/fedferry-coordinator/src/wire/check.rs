//! Whether a job could start, site by site.

use std::collections::BTreeMap;

use fedferry_job::proto::admin::Readiness;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Summary, counted, printable};
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

#[derive(Serialize, Deserialize)]
pub(crate) struct Checked {
    pub(crate) by_site: BTreeMap<String, Readiness>,
}

impl Checked {
    pub(crate) fn summary(&self, job: &JobSpec) -> Summary {
        let unready = self.by_site.values().filter(|it| !it.problems.is_empty());
        let unready = unready.count();
        // Whichever sites are drawn for a round, enough of them must be ready.
        let could_start = job.sites_per_round().saturating_sub(unready) >= job.min_sites();
        let verdict = match (could_start, counted(unready, "site")) {
            (true, _) if unready == 0 => "The job could start.".into(),
            (true, sites) => format!("The job could start without {sites}."),
            (false, sites) => format!("The job cannot start yet, because of {sites}."),
        };
        let lines = self.by_site.iter().flat_map(describe);
        let text = lines.map(|line| printable(&line)).join("\n");
        let site = |(name, it): (&String, &Readiness)| json!({"name": name, "ready": it.problems.is_empty(), "problems": it.problems, "software": it.software});
        let sites = self.by_site.iter().map(site).collect_vec();
        let mut json = json!({"ok": could_start, "sites": sites});
        if !could_start {
            json["error"] = json!(verdict);
        }
        Summary {
            text: format!("{text}\n\n{verdict}"),
            json,
        }
    }
}

fn describe((site, readiness): (&String, &Readiness)) -> Vec<String> {
    let state = match readiness.problems.is_empty() {
        true => "ready",
        false => "not ready",
    };
    let mut heading = format!("{site}: {state}");
    if !readiness.software.is_empty() {
        let versions = readiness.software.iter();
        let mut versions = versions.map(|(name, version)| format!("{name} {version}"));
        heading += &format!(", with {}", versions.join(", "));
    }
    let problems = readiness.problems.iter().map(|it| format!("  {it}"));
    [heading].into_iter().chain(problems).collect()
}
