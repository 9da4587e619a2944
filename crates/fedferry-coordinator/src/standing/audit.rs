//! The server's audit record of who did what. It has the form of a site's, and all of it blocks.

use std::path::Path;

use anyhow::{Context, Result};
use fedferry_admin::AuditLog;
use fedferry_job::support::{Limits, Summary, printable};
use serde::Serialize;
use serde_json::{Value as Json, json};

use super::person::Person;
use crate::wire::{JobId, JobState, Submission};

const FILE: &str = "audit.jsonl";

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(super) enum Event<'a> {
    ServerStart {
        version: &'a str,
    },
    Submit(Act<'a>),
    Resume(Act<'a>),
    Stop(Act<'a>),
    Fetch(Act<'a>),
    Remove(Act<'a>),
    End {
        job: &'a JobId,
        state: JobState,
    },
    Refused {
        by: &'a str,
        job: Option<&'a JobId>,
        reason: String,
    },
}

#[derive(Serialize)]
pub(super) struct Act<'a> {
    by: &'a str,
    job: &'a JobId,
    #[serde(flatten)]
    signed: Option<SignedInputs<'a>>,
}

#[derive(Serialize)]
struct SignedInputs<'a> {
    name: String,
    /// The hash of its zip.
    app: &'a str,
    /// Its fingerprint.
    model: String,
}

impl<'a> Act<'a> {
    pub(super) fn new(by: &'a Person, job: &'a JobId) -> Self {
        Self {
            by: &by.name,
            job,
            signed: None,
        }
    }

    /// One that brings a `submission` of the job with this `name`.
    pub(super) fn signing(by: &'a Person, submission: &'a Submission, name: &str) -> Self {
        let signed = SignedInputs {
            name: name.into(),
            app: &submission.seals.app,
            model: format!("{:.64}", submission.model.fingerprint),
        };
        Self {
            signed: Some(signed),
            ..Self::new(by, &submission.id)
        }
    }
}

pub(super) struct Audit(AuditLog);

impl Audit {
    pub(super) fn of_kit(kit: &Path, limits: Limits) -> Self {
        Self(AuditLog::new(kit.join(FILE)).rotating_at(limits.audit))
    }

    /// For what is done only once it is on record.
    pub(super) fn record(&self, event: &Event<'_>) -> Result<()> {
        self.0
            .append(event)
            .context("the server cannot write its audit record")
    }

    /// For what must be possible even on a full disk.
    pub(super) fn note(&self, event: &Event<'_>) {
        if let Err(error) = self.record(event) {
            tracing::error!("{error:#}");
        }
    }
}

/// Verifies the record in a server's `kit`, and lists its events, or those of one `job`.
pub fn describe_server_audit(kit: &Path, job: Option<&str>) -> Result<Summary> {
    let job = job
        .map(str::parse::<JobId>)
        .transpose()
        .map_err(anyhow::Error::msg)?;
    let mut events = Vec::new();
    let chain = AuditLog::new(kit.join(FILE)).verify(|line| {
        if job.as_ref().is_none_or(|id| line["job"] == id.as_str()) {
            let shown = ["time", "event", "by", "job", "name", "state", "reason"].into_iter();
            events.push(
                shown
                    .filter_map(|key| Some((key, line.get(key)?.clone())))
                    .collect::<Json>(),
            );
        }
    })?;
    let mut text = format!(
        "The chain is unbroken from line {} to line {}, whose hash is {}.",
        chain.first_line, chain.last_line, chain.last_hash
    );
    for event in &events {
        let words = ["time", "by", "event", "job", "name", "state", "reason"]
            .map(|key| event[key].as_str());
        let words: Vec<_> = words.into_iter().flatten().collect();
        text += &format!("\n{}", printable(&words.join("  ")));
    }
    let json = json!({"first_line": chain.first_line, "last_line": chain.last_line, "last_hash": chain.last_hash, "events": events});
    Ok(Summary::ok(text, json))
}
