//! The lists of a standing server's jobs, sites and their datasets, as JSON and as tables.

use std::fmt;

use fedferry_job::proto::analysis::ListedDataset;
use fedferry_job::support::{Summary, columns, first_line, printable};
use fedferry_resource::Share;
use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::JobId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum JobState {
    Queued,
    Running,
    Finished,
    Failed,
    Stopped,
}

impl JobState {
    pub(crate) const ALL: [Self; 5] = [
        Self::Queued,
        Self::Running,
        Self::Finished,
        Self::Failed,
        Self::Stopped,
    ];

    pub(crate) fn has_ended(self) -> bool {
        !matches!(self, Self::Queued | Self::Running)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(json!(self).as_str().unwrap_or_default())
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobRow {
    pub id: JobId,
    pub name: String,
    pub owner: String,
    pub(crate) state: JobState,
    pub(crate) rounds_done: u64,
    pub(crate) rounds: u64,
    /// What it waits for, other than its sites' work.
    pub(crate) waiting: Option<String>,
    pub(crate) error: Option<String>,
}

impl JobRow {
    /// For a command that has changed its state.
    pub fn summary(&self) -> Summary {
        let text = format!("The job {} is {}.", self.id, self.state);
        Summary::ok(text, json!({"id": self.id, "state": self.state}))
    }

    pub(crate) fn summary_of(jobs: &[Self]) -> Summary {
        let row = |job: &Self| {
            let waiting = job.waiting.as_ref().map(|it| format!("waiting for {it}"));
            let error = job.error.as_deref().map(first_line);
            let rounds = match job.rounds {
                0 => job.rounds_done.to_string(),
                planned => format!("{} of {planned}", job.rounds_done),
            };
            vec![
                job.id.to_string(),
                job.name.clone(),
                job.owner.clone(),
                job.state.to_string(),
                rounds,
                waiting.or(error).unwrap_or_default(),
            ]
        };
        let text = match jobs {
            [] => "The server has no job.".into(),
            _ => columns(
                &["ID", "NAME", "OWNER", "STATE", "ROUNDS", ""],
                jobs.iter().map(row),
            ),
        };
        Summary::ok(text, json!({"jobs": jobs}))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SiteRow {
    pub(crate) name: String,
    pub(crate) connected: bool,
    pub(crate) version: Option<String>,
    /// `None` unless the site has answered.
    pub(crate) free: Option<Vec<FreeShare>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct FreeShare {
    kind: String,
    unit: String,
    bytes: Option<u64>,
}

impl SiteRow {
    pub(crate) fn summary_of(sites: &[Self]) -> Summary {
        let share = |it: &FreeShare| Share::new(&it.kind, &it.unit, it.bytes);
        let row = |site: &Self| {
            let free = match site.free.as_deref() {
                None => "unknown".into(),
                Some([]) => "none".into(),
                Some(shares) => shares.iter().map(share).join(", "),
            };
            vec![
                site.name.clone(),
                if site.connected { "yes" } else { "no" }.into(),
                site.version.clone().unwrap_or("unknown".into()),
                free,
            ]
        };
        let text = match sites {
            [] => "No site has connected yet.".into(),
            _ => columns(
                &["NAME", "CONNECTED", "VERSION", "FREE"],
                sites.iter().map(row),
            ),
        };
        Summary::ok(text, json!({"sites": sites}))
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SiteDatasets {
    pub(crate) name: String,
    /// `None` unless the site has answered.
    pub(crate) datasets: Option<Vec<ListedDataset>>,
    pub(crate) error: Option<String>,
}

impl SiteDatasets {
    pub(crate) fn summary_of(sites: &[Self]) -> Summary {
        let mut lines = Vec::new();
        for site in sites {
            lines.push(match (&site.error, site.datasets.as_deref()) {
                (Some(error), _) => format!("{}: unknown, since {error}", site.name),
                (None, None | Some([])) => format!("{}: none", site.name),
                (None, Some(_)) => format!("{}:", site.name),
            });
            lines.extend(site.datasets.iter().flatten().flat_map(describe_dataset));
        }
        if lines.is_empty() {
            lines.push("No site has connected yet.".into());
        }
        let text = lines.iter().map(|line| printable(line)).join("\n");
        Summary::ok(text, json!({"sites": sites}))
    }
}

fn describe_dataset(dataset: &ListedDataset) -> Vec<String> {
    let mut lines = vec![
        format!("  {}  {}", dataset.name, dataset.description)
            .trim_end()
            .into(),
    ];
    if !dataset.analyses.is_empty() {
        let kinds = dataset.analyses.iter().map(|it| it.name()).join(", ");
        lines.push(format!(
            "    open to {kinds}, with min_count {}",
            dataset.min_count
        ));
    }
    lines.extend(
        dataset
            .columns
            .iter()
            .map(|it| format!("    columns: {}", it.join(", "))),
    );
    lines.extend(
        dataset
            .error
            .iter()
            .map(|it| format!("    it cannot be used: {it}")),
    );
    lines
}

/// What `status` shows of a standing server.
#[derive(Serialize, Deserialize)]
pub(crate) struct Overview {
    pub(crate) jobs: Vec<JobRow>,
    pub(crate) sites: Vec<SiteRow>,
}

impl Overview {
    pub(crate) fn summary(&self) -> Summary {
        let sites = SiteRow::summary_of(&self.sites).text;
        let jobs = JobRow::summary_of(&self.jobs).text;
        Summary::ok(format!("{sites}\n\n{jobs}"), json!(self))
    }
}
