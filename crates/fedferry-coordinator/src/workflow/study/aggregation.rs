//! From a round's results to the next model. It blocks.

use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use fedferry_job::proto::task::MODEL;
use fedferry_job::support::{Meters, spare};
use fedferry_tensor::net::QuantizedWriter;
use fedferry_tensor::{Average, Error, Model, Progress, Quantized, Rounding};
use tokio_util::sync::CancellationToken;
use tracing::Span;

use super::checkpoint::{Checkpoint, OutputFolder, sent_ahead};
use super::setup::Study;
use crate::job::step::{Combine, OnBegin, Overlap, SiteResults, uncovered, weights_of};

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
        let mut written = self.write(results, ended, Box::new(drop));
        if let Err(Error::Refused { input, cause, .. }) = &mut written
            && let Some(remedy) = self.remedy(results, input)
        {
            *cause += &remedy;
        }
        written
    }

    fn overlap(&self) -> Overlap {
        let job = &self.study.job;
        let plan = self.study.plan();
        let is_last_step =
            self.round + 1 >= plan.rounds && plan.evaluate_every.is_none() && !plan.delivers;
        if job.secure_aggregation.is_some() {
            Overlap::None
        } else if is_last_step || !sent_ahead::is_safe_for(job) {
            Overlap::Combine
        } else {
            Overlap::CombineAndSend
        }
    }

    fn combine_early(
        &self,
        results: &SiteResults,
        ended: &CancellationToken,
        on_begin: OnBegin,
    ) -> Result<Checkpoint, Error> {
        if self.overlap() == Overlap::CombineAndSend {
            let noted = sent_ahead::note(self.output.files(), self.round, &self.study.job);
            noted.map_err(|error| Error::Invalid(format!("{error:#}")))?;
        }
        self.write(results, ended, on_begin)
    }
}

impl Aggregation {
    /// Writes the checkpoint after the round.
    fn write(
        &self,
        results: &SiteResults,
        stop: &CancellationToken,
        on_begin: OnBegin,
    ) -> Result<Checkpoint, Error> {
        let mut average = self.average(results)?;
        average.set_positive(self.study.positive.clone());
        let mut meter = self.meters.begin("averaging", &Span::current());
        let go_on = |progress: Progress| {
            meter(progress.done, progress.total);
            !stop.is_cancelled()
        };
        let Some(rounding) = self.study.job.transfer.rounding_down() else {
            average.on_begin(on_begin);
            let path = self.output.files().model_after(self.round + 1);
            let spare = self.output.result_files().spare_checkpoint();
            return self.write_exact(average, &path, spare, go_on);
        };
        if self.study.optimizer.is_none() {
            return self.quantize(&average.computed()?, rounding, on_begin, go_on);
        }
        // The optimiser's step is quantised while it is being written.
        let (give, begun) = mpsc::channel();
        average.on_begin(move |model| _ = give.send(model));
        let path = self.output.files().unrounded();
        let spare = self.output.result_files().spare_unrounded();
        thread::scope(|scope| {
            let step = || self.write_exact(average, &path, spare, |_| !stop.is_cancelled());
            let stepping = thread::Builder::new().spawn_scoped(scope, step);
            let stepping = stepping
                .map_err(|error| Error::Invalid(format!("cannot start a thread: {error}")))?;
            let quantized = match begun.recv() {
                Ok(exact) => self.quantize(exact.model(), rounding, on_begin, go_on),
                Err(_) => Err(Error::Cancelled),
            };
            // Its error comes first, since that cancels the quantising.
            let exact = stepping
                .join()
                .unwrap_or_else(|panic| resume_unwind(panic))?;
            Ok(Checkpoint {
                optimizer: exact.optimizer,
                ..quantized?
            })
        })
    }

    fn write_exact(
        &self,
        mut average: Average,
        path: &Path,
        spare: PathBuf,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Checkpoint, Error> {
        if spare::claim(&spare) {
            average.recycle(spare);
        }
        let spare = self.output.result_files().spare_optimizer();
        if spare::claim(&spare) {
            average.recycle_state(spare);
        }
        let (model, optimizer) = match &self.study.optimizer {
            Some(optimizer) => {
                let state = self.start.optimizer.as_ref();
                let state_path = self.output.files().optimizer_after(self.round + 1);
                let stepped = average.write_step(optimizer, state, path, &state_path, go_on)?;
                (stepped.model, Some(stepped.state))
            }
            None => (average.write(path, go_on)?, None),
        };
        Ok(Checkpoint {
            model,
            optimizer,
            rounding_error: None,
        })
    }

    /// The global model is what the sites will make of the quantised change.
    fn quantize(
        &self,
        exact: &Model,
        rounding: Rounding,
        on_begin: OnBegin,
        go_on: impl FnMut(Progress) -> bool,
    ) -> Result<Checkpoint, Error> {
        let study = &self.study;
        let start = &self.start.model;
        let carried = self.start.rounding_error.as_ref();
        let quantized =
            Quantized::keeping_positive(exact, start, carried, rounding, study.positive.clone())?;
        let is_kept_by_optimizer = |name: &str| {
            let both = study.optimizer.as_ref().zip(start.layout().tensor(name));
            both.is_some_and(|(optimizer, tensor)| optimizer.keeps_copy_of(tensor))
        };
        let error = quantized
            .error
            .select(|tensor| !is_kept_by_optimizer(&tensor.name))?;

        let (names, spares) = (self.output.files(), self.output.result_files());
        let values = spare::writer(
            &spares.spare_checkpoint(),
            &names.model_after(self.round + 1),
            quantized.model.layout().clone(),
        )?;
        let error = spare::writer(
            &spares.spare_rounding_error(),
            &names.rounding_error_after(self.round + 1),
            error.layout().clone(),
        )?;
        let writer = QuantizedWriter::new(&quantized, Some(values), error)?;
        on_begin(writer.growing());
        let written = writer.write(go_on)?;
        Ok(Checkpoint {
            model: written.model,
            optimizer: None,
            rounding_error: Some(written.error),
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
