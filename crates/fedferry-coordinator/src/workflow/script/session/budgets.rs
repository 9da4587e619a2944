//! How a script's job ends well once too few sites have a privacy budget left.

use anyhow::Result;
use fedferry_job::proto::task::MODEL;

use super::planning::Planned;
use super::{LastWord, Session};
use crate::job::steps::TooFew;
use crate::workflow::script::failure::Failure;
use crate::workflow::script::node::{Content, Node};

pub(super) struct Spent {
    cause: String,
    /// That of the step, if all its sites were sent the same.
    model: Option<Node>,
}

impl Session {
    /// After a step that has failed with `error`. A job that has learnt nothing yet must not end well by itself.
    pub(super) fn note_if_spent(&mut self, error: &anyhow::Error, planned: &Planned) -> Result<()> {
        let Some(too_few) = TooFew::for_budgets(error) else {
            return Ok(());
        };
        self.recorder.output.note_out_of_budget(&too_few.cause)?;
        let model = planned.model_of_all().cloned();
        let is_untrained = |it: &Node| matches!(it.content(), Content::Initial(_));
        if self.has_tensors && !model.as_ref().is_some_and(is_untrained) {
            let cause = too_few.cause.clone();
            self.spent = Some(Spent { cause, model });
        }
        Ok(())
    }

    /// Whether that is what the script was told last.
    pub(in super::super) fn is_out_of_budget(&self, last_word: &LastWord) -> bool {
        let cause = self.spent.as_ref().map(|it| &it.cause);
        matches!(last_word, LastWord::TooFew(told) if Some(told) == cause)
    }

    /// For a script which has not caught that. If it has saved a model itself, that stands.
    pub(in super::super) fn save_last_model(&mut self) -> Result<()> {
        if self.saves.has_model {
            return Ok(());
        }
        let last = self.spent.take().and_then(|it| it.model);
        match last.map(|node| self.save(&node, MODEL)) {
            Some(Err(Failure::Fatal(error))) => return Err(error),
            Some(Ok(_)) => {
                tracing::warn!("the job's model is that which the workflow last sent out")
            }
            _ => tracing::warn!("the workflow has ended before it could save its model"),
        }
        Ok(())
    }
}
