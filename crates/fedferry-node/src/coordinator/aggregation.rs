//! From a round's results to the next model. It blocks.

use std::collections::BTreeMap;

use fedferry_tensor::{Average, Error, Progress};
use tokio_util::sync::CancellationToken;

use super::checkpoint::{Checkpoint, OutputFolder};
use super::inbox::Answer;
use super::study::Study;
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
        let average = self.average(study)?;
        let mut meter = Meter::new("averaging");
        let go_on = |progress: Progress| {
            meter.show(progress);
            !stop.is_cancelled()
        };
        let path = output.files().model_after(self.round + 1);
        let Some(optimizer) = &study.optimizer else {
            return Ok(Checkpoint {
                model: average.write(&path, go_on)?,
                optimizer: None,
            });
        };
        let state_path = output.files().optimizer_after(self.round + 1);
        let stepped = average.write_step(
            optimizer,
            self.start.optimizer.as_ref(),
            &path,
            &state_path,
            go_on,
        )?;
        Ok(Checkpoint {
            model: stepped.model,
            optimizer: Some(stepped.state),
        })
    }

    fn average(&self, study: &Study) -> Result<Average, Error> {
        let start = self.start.model.clone();
        let mut results = Vec::new();
        for (site, answer) in &self.answers {
            let lacking = || Error::Invalid(format!("the result of {site} has no tensors"));
            results.push((
                site.as_str(),
                answer.tensors.as_ref().ok_or_else(lacking)?,
                answer.weight,
            ));
        }
        if let Some(secure) = study.job.secure_aggregation {
            let masked = results
                .into_iter()
                .map(|(site, tensors, _)| (site, tensors.model.clone()));
            return Average::of_masked(start, masked, secure.range);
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
        let line = result.and_then(|result| {
            study
                .job
                .tensors
                .line_to_freeze(self.start.model.layout(), result.model.layout())
        });
        match line {
            Some(line) => format!(
                "{cause}. If what it lacks is not to be trained, put this into the job file:\n[tensors]\n{line}"
            ),
            None => cause,
        }
    }
}
