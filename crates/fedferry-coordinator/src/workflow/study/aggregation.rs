//! From a round's results to the next model. It blocks.

use std::sync::Arc;

use fedferry_job::proto::task::MODEL;
use fedferry_job::support::{Meters, spare};
use fedferry_tensor::{Average, Bits, Error, Progress, Quantized};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::checkpoint::{Checkpoint, OutputFolder};
use super::setup::Study;
use crate::job::step::{Combine, SiteResults, uncovered, weights_of};

/// That of one round.
pub(super) struct Aggregation {
    pub(super) round: u64,
    /// What the results were trained from.
    pub(super) start: Checkpoint,
    pub(super) study: Arc<Study>,
    pub(super) output: Arc<OutputFolder>,
    pub(super) meters: Meters,
}

impl Combine for Aggregation {
    type Combined = Checkpoint;

    fn combine(
        &self,
        results: &SiteResults,
        ended: &CancellationToken,
    ) -> Result<Checkpoint, Error> {
        let mut written = self.write(results, ended);
        if let Err(Error::Refused { input, cause, .. }) = &mut written
            && let Some(remedy) = self.remedy(results, input)
        {
            *cause += &remedy;
        }
        written
    }
}

impl Aggregation {
    /// Writes the checkpoint after the round.
    fn write(&self, results: &SiteResults, stop: &CancellationToken) -> Result<Checkpoint, Error> {
        let Self { study, output, .. } = self;
        let mut average = self.average(results)?;
        average.set_positive(study.positive.clone());
        let spare = output.result_files().spare_checkpoint();
        if spare::claim(&spare) {
            average.recycle(spare);
        }
        let spare = output.result_files().spare_optimizer();
        if spare::claim(&spare) {
            average.recycle_state(spare);
        }
        let mut meter = self.meters.begin("averaging", &Span::current());
        let go_on = |progress: Progress| {
            meter(progress.done, progress.total);
            !stop.is_cancelled()
        };
        let names = output.files();
        let bits = study.job.transfer.bits();
        let path = match bits {
            Some(_) => names.unrounded(),
            None => names.model_after(self.round + 1),
        };
        let (model, optimizer) = match &study.optimizer {
            Some(optimizer) => {
                let state = self.start.optimizer.as_ref();
                let state_path = names.optimizer_after(self.round + 1);
                let stepped = average.write_step(optimizer, state, &path, &state_path, go_on)?;
                (stepped.model, Some(stepped.state))
            }
            None if bits.is_some() => (average.write_unsynced(&path, go_on)?, None),
            None => (average.write(&path, go_on)?, None),
        };
        let exact = Checkpoint {
            model,
            optimizer,
            rounding_error: None,
        };
        match bits {
            Some(bits) => self.quantize(exact, bits),
            None => Ok(exact),
        }
    }

    /// The global model is what the sites will make of the quantised change.
    fn quantize(&self, exact: Checkpoint, bits: Bits) -> Result<Checkpoint, Error> {
        let study = &self.study;
        let names = self.output.files();
        let start = &self.start.model;
        let quantized = Quantized::keeping_positive(
            &exact.model,
            start,
            self.start.rounding_error.as_ref(),
            bits,
            study.positive.clone(),
        )?;
        let is_kept_by_optimizer = |name: &str| {
            let both = study.optimizer.as_ref().zip(start.layout().tensor(name));
            both.is_some_and(|(optimizer, tensor)| optimizer.keeps_copy_of(tensor))
        };
        let error = quantized
            .error
            .select(|tensor| !is_kept_by_optimizer(&tensor.name))?;
        Ok(Checkpoint {
            model: quantized.model.save(&names.model_after(self.round + 1))?,
            rounding_error: Some(error.save(&names.rounding_error_after(self.round + 1))?),
            ..exact
        })
    }

    fn average(&self, results: &SiteResults) -> Result<Average, Error> {
        let study = &self.study;
        let mut start = self.start.model.clone();
        // The mean then reaches quantising in `f32`, and the rounding error keeps all that the model leaves out.
        if study.optimizer.is_none() && !study.job.transfer.is_exact() {
            start = start.widened()?;
        }
        let mut models = Vec::new();
        for (site, result) in results {
            let lacking = || Error::Invalid(format!("the result of {site} has no tensors"));
            let model = result.models.get(MODEL).ok_or_else(lacking)?;
            models.push((site.as_str(), uncovered(model, result.seed)?));
        }
        if let Some(secure) = study.job.secure_aggregation {
            return Average::of_masked(start, models, secure.range());
        }
        let weights = weights_of(results);
        let mut average = Average::starting_from(start);
        average.set_reducer(study.job.strategy.reducer());
        for (site, model) in models {
            if results[site].is_difference {
                average.add_difference(site, model, weights[site]);
            } else {
                average.add(site, model, weights[site]);
            }
        }
        Ok(average)
    }

    /// What follows the cause for which the result of `site` was refused, if that lacks some tensors.
    fn remedy(&self, results: &SiteResults, site: &str) -> Option<String> {
        let result = results.get(site)?.models.get(MODEL)?;
        self.study.remedy_for_lacking(result, &self.start.model)
    }
}
