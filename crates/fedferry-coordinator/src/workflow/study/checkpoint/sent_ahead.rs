//! The record of a round whose mean has begun to go to the sites before the round has finished.
//!
//! Blocks of one mean with a site, and of another without it, would show the other sites its update. So such a round
//! can be finished only with the same sites.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{a_few, files};
use serde::{Deserialize, Serialize};

use super::names::{OutputFiles, SENT_AHEAD};

const FORMAT_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct SentAhead {
    format_version: u32,
    round: u64,
    sites: BTreeSet<String>,
}

/// Whether each of its rounds needs every site.
pub(crate) fn is_safe_for(job: &JobSpec) -> bool {
    job.min_sites() >= job.sites.len()
}

/// It is on disk when this returns.
pub(crate) fn note(output: &OutputFiles, round: u64, job: &JobSpec) -> Result<()> {
    let record = SentAhead {
        format_version: FORMAT_VERSION,
        round,
        sites: job.sites.iter().cloned().collect(),
    };
    files::write_durably(&output.private(SENT_AHEAD), &serde_json::to_vec(&record)?)
}

/// Once its round has finished.
pub(super) fn discard(output: &OutputFiles) {
    files::discard(&output.private(SENT_AHEAD));
}

/// Fails if `job` could finish its next `round` with other sites than those of a mean that has set out.
pub(super) fn check(output: &OutputFiles, round: u64, job: &JobSpec) -> Result<()> {
    let path = output.private(SENT_AHEAD);
    if !files::is_there(&path)? {
        return Ok(());
    }
    let record = serde_json::from_value(files::read_versioned(&path, FORMAT_VERSION)?);
    let record: SentAhead = record.with_context(|| format!("cannot use {}", path.display()))?;
    let has_same_sites = is_safe_for(job) && record.sites == job.sites.iter().cloned().collect();
    ensure!(
        record.round != round || round >= job.rounds || has_same_sites,
        "a part of the mean of round {round} has gone to {}, and a second mean with other sites would show them the \
         update of the one that differs. Finish that round with sites, min_sites and sites_per_round as they were. \
         If the site that differs agrees to be exposed, remove {} instead",
        a_few(&record.sites),
        path.display()
    );
    Ok(())
}
