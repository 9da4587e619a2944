//! The site's audit record: what it was asked, what it ran, and what left it. It holds no secrets and no values.

mod summary;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Result, anyhow};
use fedferry_admin::{AuditLog, StoreError};
use fedferry_job::support::Limits;
use fedferry_stats::Analysis;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

pub use summary::{AuditSummary, JobSummary};

pub const AUDIT_FILE: &str = "audit.jsonl";
/// Of a name or a reason that a peer or a trainer has chosen, in bytes.
const MAX_TEXT: usize = 256;
/// Of the names in one line.
pub(crate) const MAX_NAMES: usize = 1000;

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Entry {
    SiteStart {
        version: String,
    },
    /// Written before an admin command is obeyed.
    Asked(Order),
    Command {
        #[serde(flatten)]
        order: Order,
        verdict: Verdict,
        reason: Option<String>,
    },
    App {
        job: String,
        name: String,
        hash: String,
        submitter: String,
    },
    Approval {
        hash: String,
        approved: bool,
        /// The user's name on this machine.
        by: String,
        reason: Option<String>,
    },
    /// The operator has let the site add to another sum of a model.
    Forget {
        sum: String,
        by: String,
    },
    Start {
        job: String,
        name: String,
        hash: String,
        way: String,
        /// The SHA-256 of the policy that the job is held to, if the site has one.
        policy: Option<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        datasets: Vec<String>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        analysis: Option<RecordedAnalysis>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        image: Option<RecordedImage>,
        /// How its trainers run, in words.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        launcher: Option<String>,
    },
    /// Written before the trainer hears that it may take these steps.
    Charge {
        job: String,
        dataset: String,
        noise_multiplier: f64,
        sample_rate: f64,
        steps: u64,
        /// The dataset's ε with them, over all jobs.
        spent: f64,
        delta: f64,
    },
    End {
        job: String,
        error: Option<String>,
    },
    /// Written before the first byte leaves.
    Sending(Sending),
    Sent(Sent),
    /// Written by the record itself, or by a later release.
    #[serde(other)]
    Other,
}

#[derive(Serialize, Deserialize)]
pub struct RecordedImage {
    pub name: String,
    pub sha256: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RecordedAnalysis {
    pub kind: String,
    /// All that it reads.
    pub columns: Vec<String>,
    pub in_words: String,
}

impl From<&Analysis> for RecordedAnalysis {
    fn from(analysis: &Analysis) -> Self {
        Self {
            kind: analysis.kind.name().into(),
            columns: analysis.used_columns().map(short).collect(),
            in_words: short(&analysis.to_string()),
        }
    }
}

/// An admin command.
#[derive(Clone, Serialize, Deserialize)]
pub struct Order {
    pub(crate) topic: String,
    pub(crate) sender: String,
    pub(crate) job: Option<String>,
    /// Of a shell command.
    pub(crate) command_line: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Done,
    Refused,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    /// A result with tensors.
    #[default]
    Weights,
    Difference,
    Masked,
    /// A weight, a key and scores, under secure aggregation.
    Announcement,
    /// What takes the site's own mask off, so that a sum can be opened.
    Seed,
    /// A result without tensors.
    Scores,
    /// An answer of an analysis.
    Sums,
    Failure,
    Metrics,
    /// Text that a job has printed.
    Log,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sending {
    pub(crate) job: String,
    pub(crate) kind: Kind,
    pub(crate) round: Option<u64>,
    pub(crate) tensors: u64,
    pub(crate) bytes: u64,
    /// How many numbers of an analysis.
    #[serde(skip_serializing_if = "is_zero")]
    pub(crate) sums: u64,
    /// Names, here and below. A metric's tag is listed only before it first leaves in a job.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) scores: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) meta: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) tags: Vec<String>,
    /// A result's further models, each with its bytes. `tensors` and `bytes` count these too.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) outputs: BTreeMap<String, u64>,
    /// The sites of a masked result's sum.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) roster: Vec<String>,
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Sent {
    pub(crate) job: String,
    pub(crate) kind: Kind,
    pub(crate) round: Option<u64>,
    /// The fingerprint of a result's tensors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) hash: Option<String>,
    /// And that of each of its further models.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) outputs: BTreeMap<String, String>,
    /// Whether the server has taken a result.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) taken: Option<bool>,
    /// How many metrics of each tag have left since the last such line.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) tags: BTreeMap<String, u64>,
    /// How many values the site's policy has kept back since then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) withheld: Option<u64>,
}

#[derive(Clone)]
pub struct Audit(AuditLog);

impl Audit {
    pub fn of_kit(kit: &Path, limits: Limits) -> Self {
        Self(AuditLog::new(kit.join(AUDIT_FILE)).rotating_at(limits.audit))
    }

    /// For what is about to be done. It returns once the line is on disk.
    pub fn record(&self, entry: &Entry) -> Result<()> {
        block_in_place(|| self.0.append(entry)).map_err(unwritable)
    }

    /// For what has been done already, and so need not wait for the disk.
    pub(crate) fn note(&self, entry: &Entry) -> Result<()> {
        block_in_place(|| self.0.append_unsynced(entry)).map_err(unwritable)
    }
}

/// The server may hear this. It names only the file and the system's cause.
fn unwritable(error: StoreError) -> anyhow::Error {
    anyhow!("the site cannot write its audit record, so nothing may leave it: {error}")
}

/// As much of `text` as the record takes.
pub(crate) fn short(text: &str) -> String {
    let line = text.lines().next().unwrap_or_default();
    let kept = &line[..line.floor_char_boundary(MAX_TEXT)];
    let mark = if kept.len() < text.len() { "…" } else { "" };
    format!("{kept}{mark}")
}
