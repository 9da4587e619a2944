//! The lists of a standing server's jobs and sites, as JSON and as tables.

use std::fmt;

use fedferry_job::support::{Summary, first_line, printable};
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
            _ => table(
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
            _ => table(
                &["NAME", "CONNECTED", "VERSION", "FREE"],
                sites.iter().map(row),
            ),
        };
        Summary::ok(text, json!({"sites": sites}))
    }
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

fn table(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> String {
    /// A longer cell pushes only its own row aside.
    const WIDEST: usize = 40;
    let mut all = vec![headings.iter().map(|it| it.to_string()).collect_vec()];
    all.extend(rows.map(|row| row.iter().map(|cell| printable(cell)).collect()));
    let width_of = |column: usize| all.iter().map(|row| row[column].chars().count()).max();
    let widths = (0..headings.len()).map(|column| width_of(column).unwrap_or(0).min(WIDEST));
    let widths = widths.collect_vec();
    let line = |row: &Vec<String>| {
        let mut cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| format!("{cell:width$}"));
        cells.join("  ").trim_end().to_owned()
    };
    all.iter().map(line).join("\n")
}
