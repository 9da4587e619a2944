//! Whether a site's result answers a script's step. One that does not costs its site the step, before the script sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;

use fedferry_job::proto::bundle::Name;
use fedferry_job::proto::task::{MODEL, TaskResult};
use fedferry_job::support::size;
use fedferry_pipe::{Outcome, without_pooling};
use fedferry_tensor::{Average, Error, Model};
use tokio_util::sync::CancellationToken;

use super::answers::unmask;
use crate::job::step::{Combine, Judge, SiteResult, SiteResults};
use crate::workflow::script::store::sync;
use crate::workflow::study::checkpoint::ResultFolder;
use crate::workflow::study::setup::Study;

/// Of the scores and meta of all sites of a step together, in bytes. They reach the script in one message.
const MAX_VALUES: usize = 32 << 20;

pub(super) struct ScriptJudge {
    /// How many are asked.
    pub(super) sites: usize,
}

impl Judge for ScriptJudge {
    fn judge(
        &self,
        _: &str,
        sent: &TaskResult,
        result: &mut SiteResult,
    ) -> Result<Option<f64>, String> {
        let most = MAX_VALUES / self.sites;
        if sent.scores.memory() + sent.meta.memory() > most {
            return Err(format!(
                "its metrics and meta are past the limit of {} for a step with so many sites; send large values as a further model",
                size(most as u64)
            ));
        }
        result.metrics = without_pooling(sent.scores.clone());
        result.meta = sent.meta.clone();
        result.meta.remove(Outcome::WEIGHT);
        Ok(result.weight)
    }
}

/// Checks the models of a step's results, and makes their files durable.
pub(super) struct Receiver {
    pub(super) study: Arc<Study>,
    pub(super) folder: ResultFolder,
    /// By site: the main model that it was given.
    pub(super) sent: BTreeMap<String, Model>,
}

/// By site and output.
pub(super) type Received = BTreeMap<String, BTreeMap<String, (Model, PathBuf)>>;

impl Combine for Receiver {
    type Combined = Received;

    fn combine(&self, results: &SiteResults, _: &CancellationToken) -> Result<Received, Error> {
        let mut received = Received::new();
        for (site, result) in results {
            let of_site = received.entry(site.clone()).or_default();
            for (output, model) in &result.models {
                let file = self.folder.files_for(output, site).whole;
                of_site.insert(output.clone(), (model.clone(), file));
            }
        }
        let files = || received.values().flat_map(BTreeMap::values);
        std::thread::scope(|scope| {
            let syncing = scope.spawn(|| files().try_for_each(|(_, file)| sync(file)));
            self.check(results)?;
            let synced = syncing
                .join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            synced.map_err(|error| Error::Invalid(format!("{error:#}")))
        })?;
        Ok(received)
    }
}

impl Receiver {
    fn check(&self, results: &SiteResults) -> Result<(), Error> {
        if self.study.job.secure_aggregation.is_some() {
            let masked = results
                .iter()
                .filter_map(|(site, it)| Some((&**site, it.models.get(MODEL)?.clone(), it.seed)));
            let sent = self
                .sent
                .values()
                .next()
                .cloned()
                .map_or_else(Model::empty, Ok)?;
            return unmask(masked.collect(), &sent, self.study.masked_range()).map(drop);
        }
        let free = self.study.job.outputs().free;
        for (site, result) in results {
            let models = result.models.iter();
            for (output, model) in models.filter(|(output, _)| !free.contains_key(*output)) {
                let checked = self.check_like_model(site, output, model, result.is_difference);
                checked.map_err(|error| match error {
                    Error::Refused { cause, .. } | Error::Invalid(cause) => {
                        Error::refused(site, cause)
                    }
                    other => other,
                })?;
            }
        }
        Ok(())
    }

    fn check_like_model(
        &self,
        site: &str,
        output: &str,
        model: &Model,
        is_difference: bool,
    ) -> Result<(), Error> {
        let sent = self.sent.get(site).cloned().map_or_else(Model::empty, Ok)?;
        if output != MODEL {
            let fault = match model.fitting(sent.layout()) {
                Ok(_) if model.is_finite()? => return Ok(()),
                Ok(_) => "it has a value that is not finite".into(),
                Err(error) => error.to_string(),
            };
            return Err(Error::Invalid(format!("in its output {output}, {fault}")));
        }
        let mut alone = Average::starting_from(sent.widened()?);
        let add = if is_difference {
            Average::add_difference
        } else {
            Average::add
        };
        add(&mut alone, site, model.clone(), 1.0);
        let alone = alone
            .computed()
            .map_err(|error| self.with_remedy(error, model, &sent))?;
        // Only reading the average shows whether such a value is a mask that the model has had all along.
        if !model.is_finite()? {
            alone.is_finite()?;
        }
        Ok(())
    }

    fn with_remedy(&self, mut error: Error, model: &Model, sent: &Model) -> Error {
        if let Error::Refused { cause, .. } = &mut error {
            *cause += &self
                .study
                .remedy_for_lacking(model, sent)
                .unwrap_or_default();
        }
        error
    }
}

/// The names of the outputs in a masked bundle.
pub(super) fn outputs_in(bundle: &Model) -> Vec<String> {
    let names = bundle.layout().tensors().iter().filter_map(Name::of);
    let outputs: BTreeSet<_> = names.map(|name| name.output).collect();
    outputs.into_iter().map(String::from).collect()
}
