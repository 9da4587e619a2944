//! Models on their way to the sites.

use std::collections::HashMap;

use fedferry_net::Cell;
use fedferry_tensor::net::{TensorSender, Topic};
use fedferry_tensor::{Error, Model};
use tokio_util::sync::CancellationToken;

use super::activity::Activity;
use super::inbox::{Inbox, Input};
use crate::support::names::job_cell;

pub(super) struct Senders {
    sites: HashMap<String, Sender>,
    inbox: Inbox,
    activity: Activity,
}

struct Sender {
    /// It learns how fast the site's link is.
    sender: TensorSender,
    cancel: CancellationToken,
}

impl Senders {
    pub(super) fn new(
        cell: &Cell,
        run_id: &str,
        sites: &[String],
        inbox: Inbox,
        activity: Activity,
    ) -> Self {
        let sender = |site: &str| Sender {
            sender: TensorSender::new(cell, &job_cell(site, run_id), Topic::TaskData),
            cancel: CancellationToken::new(),
        };
        Self {
            sites: sites
                .iter()
                .map(|site| (site.clone(), sender(site)))
                .collect(),
            inbox,
            activity,
        }
    }

    /// Sends `model` in the background. The site is likely to have `previous`.
    pub(super) fn send(&self, site: &str, task_id: String, model: Model, previous: Option<Model>) {
        let Some(Sender { sender, cancel }) = self.sites.get(site) else {
            return;
        };
        let sender = sender.clone().basis(previous);
        let inbox = self.inbox.clone();
        let activity = self.activity.clone();
        activity.assign(site);
        let on_progress = activity.follow_model(site, "model");
        let site = site.to_owned();
        let sending = async move {
            match sender.send(&task_id, &model, on_progress).await {
                Ok(sent) => {
                    activity.model_arrived(&site);
                    inbox.send(Input::ModelSent {
                        bytes: sent.bytes_sent,
                    });
                }
                // The site hears of the failure too, and either asks again or reports why it cannot go on.
                Err(Error::Net(error)) => {
                    tracing::debug!("a model did not reach its site: {error}")
                }
                Err(ours) => inbox.stop(ours),
            }
        };
        tokio::spawn(cancel.clone().run_until_cancelled_owned(sending));
    }

    pub(super) fn cancel(&mut self, site: &str) {
        if let Some(site) = self.sites.get_mut(site) {
            std::mem::take(&mut site.cancel).cancel();
        }
    }
}
