//! From a round's results to the next model. It blocks.

use std::collections::BTreeMap;

use fedferry_tensor::{Average, Bits, Error, Progress, Quantized};
use tokio_util::sync::CancellationToken;

use super::checkpoint::{Checkpoint, OutputFiles, OutputFolder};
use super::inbox::{Answer, weights_of};
use super::study::Study;
use crate::support::spare;
use crate::ui::Meter;

/// One round's results, and what they were trained from.
pub(super) struct Aggregation {
    pub(super) round: u64,
    pub(super) start: Checkpoint,
    pub(super) answers: BTreeMap<String, Answer>,
}

impl Aggregation {
    /// Writes the checkpoint after the round.
    pub(super) fn write(
        &self,
        study: &Study,
        output: &OutputFolder,
        stop: &CancellationToken,
    ) -> Result<Checkpoint, Error> {
        let mut average = self.average(study)?;
        average.set_positive(study.positive.clone());
        let spare = output.result_files().spare_checkpoint();
        if spare::claim(&spare) {
            average.recycle(spare);
        }
        let spare = output.result_files().spare_optimizer();
        if spare::claim(&spare) {
            average.recycle_state(spare);
        }
        let mut meter = Meter::new("averaging");
        let go_on = |progress: Progress| {
            meter.show(progress);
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
            Some(bits) => self.quantize(exact, bits, study, names),
            None => Ok(exact),
        }
    }

    /// The global model is what the sites will make of the quantised change.
    fn quantize(
        &self,
        exact: Checkpoint,
        bits: Bits,
        study: &Study,
        names: &OutputFiles,
    ) -> Result<Checkpoint, Error> {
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

    fn average(&self, study: &Study) -> Result<Average, Error> {
        let mut start = self.start.model.clone();
        // The mean then reaches quantising in `f32`, and the rounding error keeps all that the model leaves out.
        if study.optimizer.is_none() && !study.job.transfer.is_exact() {
            start = start.widened()?;
        }
        let weights = weights_of(&self.answers);
        let mut results = Vec::new();
        for (site, answer) in &self.answers {
            let lacking = || Error::Invalid(format!("the result of {site} has no tensors"));
            results.push((
                site.as_str(),
                answer.tensors.as_ref().ok_or_else(lacking)?,
                weights[site],
            ));
        }
        if let Some(secure) = study.job.secure_aggregation {
            let masked = results
                .into_iter()
                .map(|(site, tensors, _)| (site, tensors.model.clone()));
            return Average::of_masked(start, masked, secure.range());
        }
        let mut average = Average::starting_from(start);
        average.set_reducer(study.job.strategy.reducer());
        for (site, tensors, weight) in results {
            if tensors.is_difference {
                average.add_difference(site, tensors.model.clone(), weight);
            } else {
                average.add(site, tensors.model.clone(), weight);
            }
        }
        Ok(average)
    }

    /// `cause`, for which the result of `site` was refused, with the remedy if that result lacks some tensors.
    pub(super) fn with_remedy(&self, study: &Study, site: &str, cause: String) -> String {
        let result = self
            .answers
            .get(site)
            .and_then(|answer| answer.tensors.as_ref());
        let expected = self.start.model.layout();
        let line = result.and_then(|result| {
            let untied = result.model.less_tied(expected).ok()?;
            study.job.tensors.line_to_freeze(expected, untied.layout())
        });
        match line {
            Some(line) => format!(
                "{cause}. If what it lacks is not to be trained, put this into the job file:\n[tensors]\n{line}"
            ),
            None => cause,
        }
    }
}
