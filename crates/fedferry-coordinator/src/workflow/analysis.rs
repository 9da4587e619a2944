//! An analysis as a workflow: each of its questions is a step for every site. It takes seconds, so an attempt that goes
//! on simply begins again.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::proto::analysis::{self, ADD_UP, ANALYSE};
use fedferry_job::proto::task::TaskResult;
use fedferry_job::software::Versions;
use fedferry_job::support::{blocking, printable};
use fedferry_stats::{Analysis, Answers, Error, Outcome, Question};
use fedferry_tensor::masks;
use itertools::Itertools;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::study::setup::Study;
use crate::job::machine::Need;
use crate::job::snapshot::{Label, Snapshot, Work};
use crate::job::step::{Collect, Combine, Each, Inputs, Judge, SiteResult, SiteResults, Step};
use crate::job::steps::{Observer, Steps, Workflow};

/// How often it begins, if sites keep being restarted.
const MAX_BEGINNINGS: u32 = 10;

pub(crate) struct AnalysisWorkflow<F> {
    pub(crate) analysis: Analysis,
    pub(crate) study: Arc<Study>,
    /// Stores the result. It may block.
    pub(crate) publish: F,
}

impl<F: FnOnce(&Outcome) -> Result<()> + Send + 'static> Workflow for AnalysisWorkflow<F> {
    fn needs(&self) -> Vec<Need> {
        let sites = &self.study.job.sites;
        vec![Need {
            sites: sites.iter().cloned().collect(),
            least: sites.len(),
        }]
    }

    fn observer(&self) -> Arc<dyn Observer> {
        Arc::new(EverySite)
    }

    async fn run(self, steps: Steps) -> Result<()> {
        let mut session = Session {
            study: self.study,
            steps,
            runtime: Handle::current(),
            asked: 0,
            readings: BTreeMap::new(),
            has_read_anew: false,
        };
        blocking(move || {
            let outcome = session.conduct(&self.analysis)?;
            session.steps.finish();
            (self.publish)(&outcome)
        })
        .await
    }
}

/// All of it blocks.
struct Session {
    study: Arc<Study>,
    steps: Steps,
    runtime: Handle,
    asked: u64,
    /// By site: the id of its reading of its table.
    readings: BTreeMap<String, String>,
    /// Whether some site has read its table anew, which may have changed since the earlier steps.
    has_read_anew: bool,
}

impl Session {
    fn conduct(&mut self, analysis: &Analysis) -> Result<Outcome> {
        let mut beginnings = 1;
        loop {
            let outcome = fedferry_stats::conduct(analysis, |question| self.ask(question));
            if !std::mem::take(&mut self.has_read_anew) || beginnings == MAX_BEGINNINGS {
                // A site's words are among the causes.
                let lines = |error: Error| error.to_string().lines().map(printable).join("\n");
                return outcome.map_err(|error| anyhow::Error::msg(lines(error)));
            }
            tracing::warn!("a site has read its table anew, so the analysis begins again");
            beginnings += 1;
        }
    }

    fn ask(&mut self, question: &Question) -> Result<Answers, Error> {
        self.asked += 1;
        let (results, ()) = self.step(ANALYSE, question, Each).map_err(Error::other)?;
        let reply_of = |(site, result): (String, SiteResult)| {
            let reply = analysis::reply_in(&result.from_site);
            (site, reply.map_err(Error::other).flatten())
        };
        let answers = Answers::of_sites(results.into_iter().map(reply_of))?;
        if self.study.job.secure_aggregation.is_none() {
            return Ok(answers);
        }
        if !question.asks_for_sums() {
            return Ok(answers.summed(Vec::new()));
        }
        let (_, total) = self
            .step(ADD_UP, question, MaskedTotal)
            .map_err(Error::other)?;
        Ok(answers.summed(total))
    }

    fn step<C: Combine>(
        &mut self,
        task: &str,
        question: &Question,
        combine: C,
    ) -> Result<(SiteResults, C::Combined)> {
        let sites = &self.study.job.sites;
        let step = Step {
            task: task.into(),
            label: Label {
                name: format!("step {}", self.asked),
                round: 0,
                work: Work::Analysing,
            },
            total_rounds: 0,
            sites: sites
                .iter()
                .map(|site| (site.clone(), Inputs::default()))
                .collect(),
            for_sites: analysis::encode_question(question)?,
            outputs: BTreeMap::new(),
            collect: if task == ADD_UP {
                Collect::Masked
            } else {
                Collect::Plain
            },
            close: self.study.close_rule_for(sites.len()),
            logs_scores: false,
            may_fail: false,
            judge: Arc::new(EverySite),
        };
        let (results, combined) = self.runtime.block_on(self.steps.run(step, combine))?;
        for (site, result) in &results.sites {
            let reading = analysis::reading_in(&result.from_site);
            let before = self.readings.insert(site.clone(), reading.into());
            self.has_read_anew |= before.is_some_and(|it| it != reading);
        }
        ensure!(!self.has_read_anew, "its sites were restarted too often");
        Ok((results.sites, combined))
    }
}

/// Each site counts alike, and there are no rounds to tell of.
struct EverySite;

impl Judge for EverySite {
    fn judge(&self, _: &str, _: &TaskResult, _: &mut SiteResult) -> Result<Option<f64>, String> {
        Ok(Some(1.0))
    }
}

impl Observer for EverySite {
    fn describe(&self, _: Option<&Label>, snapshot: &mut Snapshot) {
        snapshot.round = None;
    }

    fn note_weight(&self, _: &str, _: f64) {}

    fn note_privacy(&self, _: &str, _: PrivacyReport) {}

    fn note_software(&self, _: &str, _: Versions) {}
}

struct MaskedTotal;

impl Combine for MaskedTotal {
    type Combined = Vec<f64>;

    fn combine(
        &self,
        results: &SiteResults,
        _: &CancellationToken,
    ) -> Result<Vec<f64>, fedferry_tensor::Error> {
        let mut parts = Vec::new();
        for result in results.values() {
            let mut part = analysis::masked_in(&result.from_site).to_vec();
            masks::Seed::from_bytes(result.seed.unwrap_or_default()).uncover_numbers(&mut part)?;
            parts.push(part);
        }
        masks::sum_of_masked(&parts.iter().map(Vec::as_slice).collect_vec())
    }
}
