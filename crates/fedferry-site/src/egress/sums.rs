//! What an analysis lets out. Its limits on disclosure have been applied by then, in `fedferry-stats`.

use anyhow::{Context, Result};
use fedferry_job::proto::analysis::{self, Reply};
use fedferry_job::proto::task::{Task, TaskResult};
use fedferry_job::support::blocking;
use fedferry_stats::Question;

use super::stages::OutgoingResult;
use super::{Cleared, Egress};
use crate::store::audit::Kind;

/// What the site has made of a question.
pub(crate) struct Analysed {
    pub(crate) dataset: String,
    pub(crate) question: Question,
    pub(crate) reply: Reply,
    /// The id of this reading of the table.
    pub(crate) reading: String,
}

impl Egress {
    /// The reply leaves. If the job has masks, its sums do so only under those, and here just their announcement does.
    pub(crate) async fn analysed(
        &self,
        task: Task,
        analysed: Analysed,
    ) -> Result<Cleared<OutgoingResult>> {
        let masker = self.packing().masker();
        let Analysed {
            dataset,
            question,
            mut reply,
            reading,
        } = analysed;
        let asked = task.clone();
        let pack = move || {
            if asked.name == analysis::ADD_UP {
                let masker = masker.context("the job has no masks")?;
                let announced = masker.announce_sums(&asked, &dataset, &question, reply?.sums)?;
                return Ok((announced.encode(), Kind::Announcement, 0));
            }
            if let (Ok(answer), Some(_)) = (&mut reply, masker) {
                answer.sums.clear();
            }
            let (kind, count) = match &reply {
                Ok(answer) => (Kind::Sums, answer.sums.len()),
                Err(_) => (Kind::Failure, 0),
            };
            Ok((analysis::encode_reply(&reply)?, kind, count))
        };
        let (values, kind, sums) = match blocking(pack).await {
            Ok(packed) => packed,
            Err(error) => return self.refuse(task, error),
        };
        let result = TaskResult {
            for_coordinator: analysis::with_reading(values, &reading),
            ..TaskResult::answering(task)
        };
        self.clear(OutgoingResult {
            sums,
            ..OutgoingResult::bare(result, kind)
        })
    }
}
