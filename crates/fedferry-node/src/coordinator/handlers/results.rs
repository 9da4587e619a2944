//! The tensors of results, which arrive ahead of the results themselves.

use fedferry_net::Cell;
use fedferry_tensor::net::{Ended, Offer, Placement, TensorReceiver, Topic};
use fedferry_tensor::{Error, Model};

use crate::coordinator::activity::Activity;
use crate::coordinator::checkpoint::ResultFiles;
use crate::coordinator::inbox::{Inbox, Input, Unusable};
use crate::support::limits;
use crate::support::names::{job_cell, site_of};

/// Tied copies and a wrong dtype make a result larger than the model. Those are taken, and judged by name when
/// averaging.
const MAX_GROWTH: u64 = 8;
const SIZE_SLACK: u64 = 1 << 20;

#[derive(Debug, thiserror::Error)]
enum Unwanted {
    #[error("no round is waiting for this result")]
    NotAwaited,
    #[error("the result has {size} bytes, past the limit of {limit} for this model")]
    TooLarge { size: u64, limit: u64 },
}

#[derive(Clone)]
struct ResultHandler {
    run_id: String,
    files: ResultFiles,
    inbox: Inbox,
    activity: Activity,
}

pub(in crate::coordinator) fn receive_results(
    cell: &Cell,
    run_id: &str,
    files: ResultFiles,
    inbox: Inbox,
    activity: Activity,
) -> TensorReceiver {
    let settings = limits::of_receiver(files.folder(), false);
    let placer = ResultHandler {
        run_id: run_id.into(),
        files,
        inbox,
        activity,
    };
    let watcher = placer.clone();
    TensorReceiver::builder(Topic::TaskResult)
        .settings(settings)
        .place(move |offer| placer.place(offer).map_err(|unwanted| unwanted.to_string()))
        .on_end(move |ended| watcher.on_end(ended))
        .register(cell)
}

impl ResultHandler {
    /// The site whose job cell this is.
    fn site<'a>(&self, cell: &'a str) -> Option<&'a str> {
        let site = site_of(cell);
        (cell == job_cell(site, &self.run_id)).then_some(site)
    }

    /// The receiver calls this on a thread that may block.
    fn place(&self, offer: &Offer<'_>) -> Result<Placement, Unwanted> {
        let site = self.site(offer.peer).ok_or(Unwanted::NotAwaited)?;
        let model = self
            .model_if_awaited(site, offer.task)
            .ok_or(Unwanted::NotAwaited)?;
        let size = offer.layout.data_len();
        let limit = model
            .layout()
            .data_len()
            .saturating_mul(MAX_GROWTH)
            .saturating_add(SIZE_SLACK);
        if size > limit {
            return Err(Unwanted::TooLarge { size, limit });
        }
        // The site is awaited, so its name is one from the job file and is safe in a path.
        Ok(Placement::at(self.files.whole(site))
            .recycle(self.files.spare(site))
            .resume_from(self.files.partial(site))
            .basis(Some(model))
            .unsynced()
            .on_progress(self.activity.follow_result(site)))
    }

    fn model_if_awaited(&self, site: &str, task_id: &str) -> Option<Model> {
        let check = |reply| Input::CheckTask {
            site: site.into(),
            task_id: task_id.into(),
            reply,
        };
        Some(self.inbox.request(check).blocking_recv().ok()??.model)
    }

    /// Called before the site hears of a failure, so that by then the round no longer wants its result.
    fn on_end(&self, ended: &Ended<'_>) {
        let (Some(site), Err(error)) = (self.site(ended.peer), ended.outcome) else {
            return;
        };
        match error {
            Error::Write { .. } => self.inbox.stop(error),
            Error::Invalid(_) | Error::Damaged(_) => {
                let answer = Err(Unusable(error.to_string()));
                let result = |reply| Input::Result {
                    site: site.into(),
                    task_id: ended.task.into(),
                    answer,
                    reply,
                };
                drop(self.inbox.request(result)); // nobody is waiting to hear
            }
            // The site sends it again, or reports why it cannot.
            _ => {}
        }
    }
}
