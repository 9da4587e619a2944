//! What the sites have told of their privacy budgets. Each change of the folder's state takes that along.

use std::collections::BTreeSet;

use anyhow::Result;
use fedferry_job::privacy::PrivacyReport;

use super::OutputFolder;

impl OutputFolder {
    /// It does not wait for the disk.
    pub(crate) fn note_privacy(&self, site: &str, report: PrivacyReport) {
        self.privacy.lock().insert(site.into(), report);
    }

    /// Whether a budget may keep the site from giving any score.
    pub(crate) fn may_lack_scores(&self, site: &str) -> bool {
        let reports = self.privacy.lock();
        let report = reports.get(site);
        report.is_some_and(|it| it.keeps_scores || it.withdrawal.is_some())
    }

    /// Those that train in a round. Sites whose budgets are spent are drawn only if the others are too few.
    pub(crate) fn draw(&self, round: u64) -> BTreeSet<String> {
        let job = &self.study.job;
        let reports = self.privacy.lock();
        let mut sites = job.sites.clone();
        sites.retain(|site| reports.get(site).is_none_or(|it| it.withdrawal.is_none()));
        match sites.len() >= job.sites_per_round() {
            true => self.study.sampling().draw(&sites, round),
            false => self.study.draw(round),
        }
    }

    /// Records that no more rounds can be trained in this attempt, and why.
    pub(crate) fn note_out_of_budget(&self, cause: &str) -> Result<()> {
        self.update(|state| state.out_of_budget = Some(cause.into()))
    }

    pub(crate) fn out_of_budget(&self) -> Option<String> {
        self.state.lock().out_of_budget.clone()
    }
}
