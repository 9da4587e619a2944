//! The site's answers to the tasks of secure aggregation that need no trainer.

use anyhow::{Context, Result};
use fedferry_job::proto::analysis;
use fedferry_job::proto::secure::{self, CHECK_PLAN, MASK, OWN_TASKS, Plan, ROLL_CALL, Roster};
use fedferry_job::proto::task::{Task, TaskResult};
use fedferry_job::support::blocking;
use fedferry_pipe::Params;

use super::secure::{Masked, Masker};
use super::stages::OutgoingResult;
use super::{Cleared, Egress};
use crate::store::audit::Kind;

impl Egress {
    pub(crate) fn answers_itself(&self, task: &Task) -> bool {
        self.packing().masker().is_some() && OWN_TASKS.contains(&task.name.as_str())
    }

    pub(crate) async fn own_answer(&self, task: Task) -> Result<Cleared<OutgoingResult>> {
        let (masker, asked) = (self.packing().masker(), task.clone());
        let answer = move || {
            let masker = masker.context("the job has no masks")?;
            match asked.name.as_str() {
                CHECK_PLAN => Ok(verdict(&masker, asked)),
                MASK => masked(&masker, asked).context("the site refuses the roster"),
                ROLL_CALL => masker.check_has_seed().map(|()| empty(asked, Kind::Scores)),
                _ => seed(&masker, asked).context("the site keeps its seed"),
            }
        };
        match blocking(answer).await {
            Ok(outgoing) => self.clear(outgoing),
            Err(error) => self.refuse(task, error),
        }
    }
}

fn empty(task: Task, kind: Kind) -> OutgoingResult {
    OutgoingResult::bare(TaskResult::answering(task), kind)
}

fn verdict(masker: &Masker, task: Task) -> OutgoingResult {
    let Err(objection) = masker.check_plan(&Plan::read(&task.for_site)) else {
        return empty(task, Kind::Scores);
    };
    let objection = format!("{objection:#}");
    tracing::warn!("{objection}");
    let mut outgoing = empty(task, Kind::Failure);
    outgoing.result.for_coordinator = secure::encode_objection(&objection);
    outgoing
}

/// The update that was announced last, under the masks of the task's roster and the site's own.
fn masked(masker: &Masker, task: Task) -> Result<OutgoingResult> {
    let (masked, roster) = masker.mask(Roster::decode(&task.for_site)?)?;
    let mut outgoing = empty(task, Kind::Masked);
    outgoing.roster = roster;
    match masked {
        Masked::Update(model) => {
            outgoing.model = Some(model);
            outgoing.result.params = Some(Params::Difference);
        }
        Masked::Sums { count, bytes } => {
            outgoing.sums = count;
            outgoing.result.for_coordinator = analysis::encode_masked(bytes);
        }
    }
    Ok(outgoing)
}

fn seed(masker: &Masker, task: Task) -> Result<OutgoingResult> {
    let (seed, roster) = masker.release()?;
    let mut outgoing = empty(task, Kind::Seed);
    outgoing.roster = roster;
    outgoing.result.for_coordinator = secure::encode_seed(seed);
    Ok(outgoing)
}
