//! What the sites have told of their privacy budgets. Each change of the folder's state takes that along.

use std::collections::BTreeSet;

use anyhow::Result;
use fedferry_job::privacy::PrivacyReport;

use super::OutputFolder;
use crate::job::steps::TooFew;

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
    pub(crate) fn draw(&self, round: u64) -> Result<BTreeSet<String>> {
        let passed_over = self.passed_over(round);
        let Some(drawn) = self.draw_without(&passed_over, round) else {
            return Ok(self.study.draw(round));
        };
        if !passed_over.is_empty() {
            // The drawn sites may be bound to each other before the round is finished.
            self.update(|state| state.passed_over = Some((round, passed_over)))?;
        }
        Ok(drawn)
    }

    /// Whether a step that has failed with `error` can be tried with others than the sites that were `drawn`.
    pub(crate) fn can_draw_again(
        &self,
        error: &anyhow::Error,
        drawn: &BTreeSet<String>,
        round: u64,
    ) -> bool {
        let others = self.draw_without(&self.passed_over(round), round);
        TooFew::for_budgets(error).is_some() && others.is_some_and(|it| it != *drawn)
    }

    /// Those that have withdrawn in this attempt, and those without which `round` has been drawn before.
    fn passed_over(&self, round: u64) -> BTreeSet<String> {
        let earlier = self.state.lock().passed_over.clone();
        let (_, mut sites) = earlier.filter(|it| it.0 == round).unwrap_or_default();
        let reports = self.privacy.lock();
        let withdrawn = reports.iter().filter(|(_, it)| it.withdrawal.is_some());
        sites.extend(withdrawn.map(|(site, _)| site.clone()));
        sites
    }

    fn draw_without(&self, passed_over: &BTreeSet<String>, round: u64) -> Option<BTreeSet<String>> {
        let mut sites = self.study.job.sites.clone();
        sites.retain(|site| !passed_over.contains(site));
        let are_enough = sites.len() >= self.study.job.sites_per_round();
        are_enough.then(|| self.study.sampling().draw(&sites, round))
    }

    /// Records that no more rounds can be trained in this attempt, and why.
    pub(crate) fn note_out_of_budget(&self, cause: &str) -> Result<()> {
        self.update(|state| state.out_of_budget = Some(cause.into()))
    }
}
