//! Models on their way to the sites, and those of results, which arrive ahead of the results themselves.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use fedferry_job::proto::task::{Fingerprints, MODEL, split_transfer_id, transfer_id};
use fedferry_job::support::names::{job_cell, site_of};
use fedferry_job::support::spawn;
use fedferry_net::Cell;
use fedferry_tensor::net::{
    Ended, Offer, Placement, ReceiverSettings, TensorReceiver, TensorSender, Topic,
};
use fedferry_tensor::{Error, Growing};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::ahead::Ahead;
use super::inbox::{Inbox, Input};
use super::request::Request;
use super::turns::Turns;

/// One site's files in the folder of an output.
pub(crate) struct ResultFiles {
    pub(crate) whole: PathBuf,
    /// A result that is still arriving. A later attempt goes on from it.
    pub(crate) partial: PathBuf,
    /// An earlier result, to be written over. That is quicker than making a new file.
    pub(crate) spare: PathBuf,
}

impl ResultFiles {
    pub(crate) fn of(folder: &Path, site: &str) -> Self {
        Self {
            whole: folder.join(format!("{site}.safetensors")),
            partial: folder.join(format!("{site}.partial")),
            spare: folder.join(format!("{site}.spare")),
        }
    }
}

pub(super) struct Transfers {
    pub(super) activity: Activity,
    inbox: Inbox,
    turns: Turns,
    senders: HashMap<String, Sender>,
}

struct Sender {
    /// It learns how fast the site's link is.
    sender: TensorSender,
    cancel: CancellationToken,
    /// Until the site is given its next task.
    ahead: Option<Ahead>,
}

impl Transfers {
    pub(super) fn new(
        cell: &Cell,
        job: &str,
        sites: &[String],
        inbox: Inbox,
        activity: Activity,
    ) -> Self {
        let sender = |site: &str| Sender {
            sender: TensorSender::new(cell, &job_cell(site, job), Topic::TaskData),
            cancel: CancellationToken::new(),
            ahead: None,
        };
        Self {
            senders: sites
                .iter()
                .map(|site| (site.clone(), sender(site)))
                .collect(),
            turns: Turns::new(cell.settings().idle),
            inbox,
            activity,
        }
    }

    /// Starts to send `model` to the sites of the request that it is being made `after`.
    pub(super) fn send_ahead(&mut self, model: &Growing, after: &Request) {
        for (site, to) in &mut self.senders {
            let send = |basis| Ahead::send(&to.sender, model.clone(), basis);
            to.ahead = after.main_model(site).map(send);
        }
    }

    /// What has been sent ahead to a site, if that is the main model of `request`. Anything else is ended.
    pub(super) fn take_ahead(
        &mut self,
        site: &str,
        request: &Request,
        held: &Fingerprints,
    ) -> Option<Ahead> {
        let ahead = self.senders.get_mut(site)?.ahead.take()?;
        ahead
            .brings(request.main_model(site)?, held)
            .then_some(ahead)
    }

    /// Sends a site its models in the background, but for those that it has `held` and one that is `ahead` already.
    pub(super) fn send(
        &self,
        site: &str,
        request: Arc<Request>,
        mut held: Fingerprints,
        ahead: Option<Ahead>,
    ) {
        let Some(Sender { sender, cancel, .. }) = self.senders.get(site) else {
            return;
        };
        let (sender, site) = (sender.clone(), site.to_owned());
        let (inbox, activity) = (self.inbox.clone(), self.activity.clone());
        let turns = self.turns.clone();
        activity.assign(&site);
        let sending = async move {
            if let Some((ahead, main)) = ahead.zip(request.main_model(&site)) {
                let Some(sent) = ahead.finish(activity.follow_model(&site, MODEL)).await else {
                    return;
                };
                request.traffic.lock().sent += sent.bytes_sent;
                held.insert(MODEL.into(), main.fingerprint.clone());
            }
            let _turn = turns.take().await;
            match send_lacking(&sender, &site, &request, &held, &activity).await {
                Ok(()) => activity.model_arrived(&site),
                // The site hears of the failure too, and either asks again or reports why it cannot go on.
                Err(Error::Net(error)) => {
                    tracing::debug!("a model did not reach its site: {error}")
                }
                Err(ours) => inbox.stop(ours),
            }
        };
        spawn(cancel.clone().run_until_cancelled_owned(sending));
    }

    pub(super) fn cancel(&mut self, site: &str) {
        if let Some(site) = self.senders.get_mut(site) {
            std::mem::take(&mut site.cancel).cancel();
        }
    }
}

/// In the order of their names, in which the site waits for them.
async fn send_lacking(
    sender: &TensorSender,
    site: &str,
    request: &Request,
    held: &Fingerprints,
    activity: &Activity,
) -> Result<(), Error> {
    let models = request
        .step
        .sites
        .get(site)
        .into_iter()
        .flat_map(|inputs| &inputs.models);
    // A site finds a model under any name, even one that has only come with this task.
    let mut held: HashSet<_> = held.values().collect();
    for (name, input) in models {
        if !held.insert(&input.fingerprint) {
            continue;
        }
        let basis = request.bases.lock().get(name).cloned();
        let sender = sender.clone().basis(basis);
        let on_progress = activity.follow_model(site, name);
        let sent = sender
            .send(&transfer_id(&request.id, name), &input.model, on_progress)
            .await?;
        request.traffic.lock().sent += sent.bytes_sent;
    }
    Ok(())
}

#[derive(Clone)]
pub(super) struct ResultReceiver {
    pub(super) job: String,
    pub(super) inbox: Inbox,
    pub(super) activity: Activity,
}

impl ResultReceiver {
    pub(super) fn register(self, cell: &Cell, settings: ReceiverSettings) -> TensorReceiver {
        let watcher = self.clone();
        TensorReceiver::builder(Topic::TaskResult)
            .settings(settings)
            .place(move |offer| self.place(offer))
            .on_end(move |ended| watcher.on_end(ended))
            .register(cell)
    }

    /// The site whose job cell this is.
    fn site<'a>(&self, cell: &'a str) -> Option<&'a str> {
        let site = site_of(cell);
        (cell == job_cell(site, &self.job)).then_some(site)
    }

    /// The receiver calls this on a thread that may block.
    fn place(&self, offer: &Offer<'_>) -> Result<Placement, String> {
        const NOT_AWAITED: &str = "no round is waiting for this result";
        let (task_id, name) = split_transfer_id(offer.task);
        let site = self.site(offer.peer).ok_or(NOT_AWAITED)?;
        let request = self
            .awaited(site, task_id)
            .filter(|request| request.expects_models);
        let request = request.ok_or(NOT_AWAITED)?;
        let output = request.step.outputs.get(name).ok_or(NOT_AWAITED)?;
        let size = offer.layout.data_len();
        let limit = output.most_bytes;
        if size > limit {
            return Err(format!(
                "the result has {size} bytes, past the limit of {limit} for this model"
            ));
        }
        // The site is awaited, so its name is one from the job file and is safe in a path.
        let files = ResultFiles::of(&output.folder, site);
        let placement = Placement::at(files.whole)
            .recycle(files.spare)
            .resume_from(files.partial)
            .basis(Some(output.like.clone()))
            .unsynced()
            .on_progress(self.activity.follow_result(site));
        if name != MODEL || !request.arrivals.is_watched() {
            return Ok(placement);
        }
        let site = site.to_owned();
        Ok(placement.on_begin(move |model| request.arrivals.note_model(site, model)))
    }

    fn awaited(&self, site: &str, task_id: &str) -> Option<Arc<Request>> {
        let check = |reply| Input::CheckTask {
            site: site.into(),
            task_id: task_id.into(),
            reply,
        };
        self.inbox.request(check).blocking_recv().ok()?
    }

    /// Called before the site hears of a failure, so that by then the step no longer wants its result.
    fn on_end(&self, ended: &Ended<'_>) {
        let (Some(site), Err(error)) = (self.site(ended.peer), ended.outcome) else {
            return;
        };
        match error {
            Error::Write { .. } => self.inbox.stop(error),
            Error::Invalid(_) | Error::Damaged(_) => {
                let result = |reply| Input::Result {
                    site: site.into(),
                    task_id: split_transfer_id(ended.task).0.into(),
                    result: Err(error.to_string()),
                    reply,
                };
                drop(self.inbox.request(result)); // nobody is waiting to hear
            }
            // The site sends it again, or reports why it cannot.
            _ => {}
        }
    }
}
