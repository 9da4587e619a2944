//! `audit`: the site's record, verified and summed up for a data-protection officer.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::kit::{self, Kind};
use fedferry_job::support::{Summary, counted, printable};
use fedferry_site::{AUDIT_FILE, AuditSummary, JobSummary};
use indicatif::DecimalBytes;
use itertools::Itertools;
use serde_json::json;

const NAMES_SHOWN: usize = 50;
const LIMITS: &str = "What this cannot show: that the last lines were cut off, or that someone who may write in the kit has \
    made the whole chain anew. To catch that, note the last line's number and hash elsewhere, and look for that hash in the \
    record later. Nor does it show what tensors carry, or what a trainer that is not sandboxed has sent by itself.";

pub(super) fn run(folder: &Path, job: Option<&str>) -> Result<Summary> {
    if let Ok((kit, config)) = kit::find_config(folder)
        && kit::kind_of(&config) == Kind::Server
    {
        return fedferry_coordinator::describe_server_audit(&kit, job);
    }
    let summary = AuditSummary::read(&record_at(folder)?, job)?;
    let mut lines = vec![format!(
        "The chain is unbroken from line {} ({}) to line {} ({}), whose hash is {}.",
        summary.first_line,
        summary.from.as_deref().unwrap_or("none"),
        summary.last_line,
        summary.until.as_deref().unwrap_or("none"),
        summary.last_hash
    )];
    if summary.first_line > 1 {
        lines.push(
            "The files with the lines before that are not beside it, and were not checked.".into(),
        );
    }
    for job in &summary.jobs {
        lines.push(String::new());
        lines.extend(describe_job(job));
    }
    lines.extend(describe_approvals(&summary));
    lines.extend(describe_commands(&summary));
    lines.extend([String::new(), LIMITS.into()]);

    let text = lines.iter().map(|line| printable(line)).join("\n");
    Ok(Summary::ok(text, json!(summary)))
}

/// A site's record may have left its kit, as a copy for an officer does.
fn record_at(path: &Path) -> Result<PathBuf> {
    if path.is_file() {
        return Ok(path.into());
    }
    match path.join(AUDIT_FILE) {
        record if record.is_file() => Ok(record),
        _ => Ok(kit::site_folder(path)?.join(AUDIT_FILE)),
    }
}

fn describe_job(job: &JobSummary) -> Vec<String> {
    let mut lines = vec![
        format!("Job {:?}, with the id {}", job.name, job.id),
        format!("  app:       {}, from {}", job.hash, job.submitter),
    ];
    let Some(started) = &job.started else {
        lines.push("  It never started here.".into());
        return lines;
    };
    lines.push(match (&job.ended, &job.error) {
        (None, _) => format!("  ran:       from {started}, with no end on record"),
        (Some(ended), None) => format!("  ran:       from {started} to {ended}"),
        (Some(ended), Some(error)) => {
            format!("  ran:       from {started} to {ended}, and failed: {error}")
        }
    });
    if let Some(launcher) = job.launcher.as_ref().filter(|_| job.analysis.is_none()) {
        lines.push(format!("  trainer:   it ran {launcher}"));
    }
    if let Some(image) = &job.image {
        lines.push(format!(
            "  image:     {}, with the SHA-256 {}",
            image.name, image.sha256
        ));
    }
    if !job.datasets.is_empty() {
        lines.push(format!("  datasets:  {}", job.datasets.join(", ")));
    }
    for (dataset, steps) in &job.steps_charged {
        lines.push(format!(
            "  charged:   {} of DP-SGD on {dataset}, which had then spent ε = {:.3}",
            counted(steps, "step"),
            job.spent[dataset]
        ));
    }
    if let Some(analysis) = &job.analysis {
        lines.push(format!(
            "  analysis:  {}, of the columns {}",
            analysis.kind,
            analysis.columns.join(", ")
        ));
        lines.push(format!(
            "  sums:      {} were sent; {} masked",
            job.sums, job.sums_masked
        ));
    } else if job.way.as_deref() == Some("stock") {
        lines.push("  NVFlare's worker ran it, and what that has sent is not on record.".into());
    } else {
        lines.extend(describe_sendings(job));
    }
    if job.log_bytes > 0 {
        lines.push(format!(
            "  printed:   {} of its log were sent",
            DecimalBytes(job.log_bytes)
        ));
    }
    lines
}

fn describe_sendings(job: &JobSummary) -> [String; 5] {
    let tags = job
        .tags
        .iter()
        .map(|(tag, count)| format!("{tag} ({count})"));
    [
        format!(
            "  tensors:   {} sent, with {} and {} in all; {} masked; the server took {}",
            counted(job.results, "result"),
            counted(job.tensors, "tensor"),
            DecimalBytes(job.bytes),
            job.results_masked,
            job.results_taken
        ),
        format!("  scores:    {}", listed(job.scores.iter().cloned())),
        format!("  meta keys: {}", listed(job.meta.iter().cloned())),
        format!("  metrics:   {}", listed(tags)),
        format!("  withheld:  {}", counted(job.withheld, "value")),
    ]
}

fn listed(names: impl ExactSizeIterator<Item = String>) -> String {
    let more = names.len().saturating_sub(NAMES_SHOWN);
    let shown = names.take(NAMES_SHOWN).join(", ");
    match more {
        0 if shown.is_empty() => "none".into(),
        0 => shown,
        _ => format!("{shown}, and {more} more, which --json lists"),
    }
}

fn describe_approvals(summary: &AuditSummary) -> Vec<String> {
    let lines = summary.approvals.iter().map(|approval| {
        let verb = if approval.approved {
            "approved"
        } else {
            "rejected"
        };
        let reason = approval.reason.as_ref().map(|reason| format!(": {reason}"));
        format!(
            "  {} {} {verb} {}{}",
            approval.time,
            approval.by,
            approval.hash,
            reason.unwrap_or_default()
        )
    });
    section("Decisions on apps", lines.collect())
}

fn describe_commands(summary: &AuditSummary) -> Vec<String> {
    let mut lines = Vec::new();
    for (sender, topics) in &summary.commands {
        for (topic, verdicts) in topics {
            lines.push(format!(
                "  {sender}: {topic}, {} done and {} refused",
                verdicts.done, verdicts.refused
            ));
        }
    }
    section(
        "Admin commands, of which check_resource is refused for as long as a job must wait",
        lines,
    )
}

fn section(heading: &str, lines: Vec<String>) -> Vec<String> {
    if lines.is_empty() {
        return lines;
    }
    [vec![String::new(), heading.into()], lines].concat()
}
