//! Where the job stands. Handlers write here, and whoever needs a change waits for it.

use std::collections::{BTreeMap, BTreeSet};

use fedferry_tensor::Model;
use tokio::sync::watch;

pub(super) struct Board {
    /// The job's id at the sites. Each attempt has its own, so nothing from an older one is taken for this one's.
    pub(super) run_id: String,
    min_sites: usize,
    state: watch::Sender<State>,
}

#[derive(Default)]
pub(super) struct State {
    /// The sites that were asked to start the job.
    pub(super) sites: BTreeMap<String, Standing>,
    /// Those of them that started during a round and wait for the next, with why each was away.
    pub(super) joining: BTreeMap<String, String>,
    /// Those whose link is down.
    pub(super) unlinked: BTreeSet<String>,
    pub(super) round: Option<Round>,
    pub(super) over: bool,
    /// Bytes of models that have gone out and come in since the last round ended.
    pub(super) traffic: [u64; 2],
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Standing {
    Running,
    /// With the cause, unless all went well.
    Ended(Option<String>),
    /// The site itself was lost, for this cause. It is started again if it comes back.
    Away(String),
}

pub(super) struct Round {
    pub(super) number: u64,
    pub(super) task_id: String,
    pub(super) model: Model,
    /// The model of the round before, which the sites are likely to have.
    pub(super) previous: Option<Model>,
    /// By site: its update, or why that cannot be used.
    pub(super) results: BTreeMap<String, Result<Update, String>>,
}

#[derive(Clone)]
pub(super) struct Update {
    pub(super) model: Model,
    pub(super) weight: f64,
    pub(super) difference: bool,
}

impl Board {
    pub(super) fn new(run_id: String, min_sites: usize) -> Self {
        Self { run_id, min_sites, state: watch::Sender::default() }
    }

    pub(super) fn read<T>(&self, read: impl FnOnce(&State) -> T) -> T {
        read(&self.state.borrow())
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(change);
    }

    /// Waits until `find` finds something. Cancel-safe.
    pub(super) async fn wait<T>(&self, mut find: impl FnMut(&State) -> Option<T>) -> T {
        let mut changes = self.state.subscribe();
        loop {
            if let Some(found) = find(&changes.borrow_and_update()) {
                return found;
            }
            _ = changes.changed().await; // cannot fail while `self` holds the sender
        }
    }

    /// Records the end of the job at a site. The first cause stays.
    pub(super) fn end(&self, site: &str, ending: Standing) {
        self.change(|state| {
            // Otherwise the job's own end says it.
            let goes_on = !state.over && state.running().count() > self.min_sites;
            if let Some(standing @ Standing::Running) = state.sites.get_mut(site) {
                ending.cause().filter(|_| goes_on).inspect(|cause| tracing::warn!("{site} has left the job: {cause}"));
                *standing = ending;
            }
        });
    }
}

impl Standing {
    pub(super) fn failed(cause: impl std::fmt::Display) -> Self {
        Self::Ended(Some(format!("{cause:#}")))
    }

    pub(super) fn cause(&self) -> Option<&str> {
        match self {
            Self::Ended(Some(cause)) | Self::Away(cause) => Some(cause),
            _ => None,
        }
    }
}

impl State {
    pub(super) fn running(&self) -> impl Iterator<Item = &String> {
        self.sites.iter().filter(|(_, standing)| **standing == Standing::Running).map(|(site, _)| site)
    }

    /// The round, if it is still waiting for this site.
    pub(super) fn round_for(&self, site: &str) -> Option<&Round> {
        let takes_part = self.sites.get(site) == Some(&Standing::Running) && !self.joining.contains_key(site);
        self.round.as_ref().filter(|round| takes_part && !round.results.contains_key(site))
    }
}
