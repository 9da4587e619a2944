//! What the audit record adds up to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_admin::AuditLog;
use fedferry_job::support::files;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Entry, Kind, RecordedAnalysis, RecordedImage, Sending, Sent, Verdict};

#[derive(Default, Serialize)]
pub struct AuditSummary {
    pub first_line: u64,
    pub last_line: u64,
    pub last_hash: String,
    pub from: Option<String>,
    pub until: Option<String>,
    /// In the order in which they came.
    pub jobs: Vec<JobSummary>,
    /// Where in `jobs` each id is.
    #[serde(skip)]
    places: BTreeMap<String, usize>,
    pub approvals: Vec<ApprovalSummary>,
    /// By sender, and then by topic.
    pub commands: BTreeMap<String, BTreeMap<String, Verdicts>>,
}

#[derive(Default, Serialize)]
pub struct Verdicts {
    pub done: u64,
    pub refused: u64,
}

#[derive(Serialize)]
pub struct ApprovalSummary {
    pub time: String,
    pub hash: String,
    pub approved: bool,
    pub by: String,
    pub reason: Option<String>,
}

#[derive(Default, Serialize)]
pub struct JobSummary {
    pub id: String,
    pub name: String,
    pub submitter: String,
    pub hash: String,
    /// `None` if it never started.
    pub way: Option<String>,
    pub datasets: Vec<String>,
    pub image: Option<RecordedImage>,
    pub launcher: Option<String>,
    /// By dataset: the steps of private training that it has charged.
    pub steps_charged: BTreeMap<String, u64>,
    /// By dataset: the ε of all jobs so far, after its last charge.
    pub spent: BTreeMap<String, f64>,
    pub analysis: Option<RecordedAnalysis>,
    /// The numbers that an analysis has let out, and how many of those were masked.
    pub sums: u64,
    pub sums_masked: u64,
    pub started: Option<String>,
    pub ended: Option<String>,
    pub error: Option<String>,
    /// Those with tensors that began to leave, and how many of them the server is known to have taken.
    pub results: u64,
    pub results_taken: u64,
    pub results_masked: u64,
    pub tensors: u64,
    pub bytes: u64,
    pub scores: BTreeSet<String>,
    pub meta: BTreeSet<String>,
    pub tags: BTreeMap<String, u64>,
    pub withheld: u64,
    pub log_bytes: u64,
}

impl AuditSummary {
    /// Verifies the whole `record`. With `job`, it sums up only the attempts whose ids begin with that.
    pub fn read(record: &Path, job: Option<&str>) -> Result<Self> {
        let shown = record.display();
        ensure!(
            files::is_there(record)?,
            "there is no {shown}; a site begins one when it starts"
        );
        let mut summary = Self::default();
        let chain = AuditLog::new(record).verify(|line| summary.add(line, job))?;
        ensure!(
            chain.last_line > 0,
            "{shown} is empty, so it shows nothing; a site writes a line as soon as it starts"
        );
        if let Some(job) = job {
            ensure!(
                !summary.jobs.is_empty() || !summary.commands.is_empty(),
                "the record has no job with the id {job:?}; without --job it lists them all"
            );
            let jobs = &summary.jobs;
            summary
                .approvals
                .retain(|approval| jobs.iter().any(|job| job.hash == approval.hash));
        }
        Ok(Self {
            first_line: chain.first_line,
            last_line: chain.last_line,
            last_hash: chain.last_hash,
            ..summary
        })
    }

    fn add(&mut self, line: &Json, only_job: Option<&str>) {
        let time = line["time"].as_str().unwrap_or_default().to_owned();
        self.from.get_or_insert_with(|| time.clone());
        self.until = Some(time.clone());
        let entry = Entry::deserialize(line).unwrap_or(Entry::Other);
        let id = line["job"].as_str().unwrap_or_default();
        let is_wanted = only_job.is_none_or(|wanted| is_named_by(id, wanted));
        match entry {
            Entry::Approval {
                hash,
                approved,
                by,
                reason,
            } => {
                self.approvals.push(ApprovalSummary {
                    time,
                    hash,
                    approved,
                    by,
                    reason,
                });
            }
            _ if !is_wanted => {}
            Entry::Command { order, verdict, .. } => {
                let counts = self
                    .commands
                    .entry(order.sender)
                    .or_default()
                    .entry(order.topic)
                    .or_default();
                match verdict {
                    Verdict::Done => counts.done += 1,
                    Verdict::Refused => counts.refused += 1,
                }
            }
            Entry::App {
                name,
                hash,
                submitter,
                ..
            } => {
                let job = self.job(id);
                job.name = name;
                job.hash = hash;
                job.submitter = submitter;
            }
            Entry::Start {
                name,
                hash,
                way,
                datasets,
                analysis,
                image,
                launcher,
                ..
            } => {
                let job = self.job(id);
                job.name = name;
                job.hash = hash;
                job.way = Some(way);
                job.datasets = datasets;
                job.analysis = analysis;
                job.image = image;
                job.launcher = launcher;
                job.started.get_or_insert(time);
                job.ended = None;
            }
            Entry::Charge {
                dataset,
                steps,
                spent,
                ..
            } => {
                self.job(id).spent.insert(dataset.clone(), spent);
                let total = self.job(id).steps_charged.entry(dataset).or_default();
                *total = total.saturating_add(steps);
            }
            Entry::End { error, .. } => {
                let job = self.job(id);
                job.ended = Some(time);
                job.error = error;
            }
            Entry::Sending(sending) => self.job(id).add_sending(sending),
            Entry::Sent(sent) => self.job(id).add_sent(sent),
            Entry::SiteStart { .. } | Entry::Asked(_) | Entry::Forget { .. } | Entry::Other => {}
        }
    }

    fn job(&mut self, id: &str) -> &mut JobSummary {
        let index = *self.places.entry(id.into()).or_insert_with(|| {
            self.jobs.push(JobSummary {
                id: id.into(),
                ..JobSummary::default()
            });
            self.jobs.len() - 1
        });
        &mut self.jobs[index]
    }
}

/// Whether `wanted` is the attempt's whole `id`, or some of its first parts, such as the 8 digits that a server shows.
fn is_named_by(id: &str, wanted: &str) -> bool {
    let rest = id.strip_prefix(wanted);
    rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
}

impl JobSummary {
    fn add_sending(&mut self, sending: Sending) {
        if sending.kind == Kind::Log {
            self.log_bytes = self.log_bytes.saturating_add(sending.bytes);
        } else if sending.tensors > 0 {
            self.results += 1;
            self.results_masked += u64::from(sending.kind == Kind::Masked);
            self.tensors = self.tensors.saturating_add(sending.tensors);
            self.bytes = self.bytes.saturating_add(sending.bytes);
        }
        self.sums = self.sums.saturating_add(sending.sums);
        if sending.kind == Kind::Masked {
            self.sums_masked = self.sums_masked.saturating_add(sending.sums);
        }
        self.scores.extend(sending.scores);
        self.meta.extend(sending.meta);
        for tag in sending.tags {
            self.tags.entry(tag).or_default();
        }
    }

    fn add_sent(&mut self, sent: Sent) {
        self.results_taken += u64::from(sent.hash.is_some() && sent.taken == Some(true));
        self.withheld = self.withheld.saturating_add(sent.withheld.unwrap_or(0));
        for (tag, count) in sent.tags {
            let total = self.tags.entry(tag).or_default();
            *total = total.saturating_add(count);
        }
    }
}
