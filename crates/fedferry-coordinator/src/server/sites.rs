//! Which sites are there, and which jobs must hear of each.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fedferry_job::kit::KnownSites;
use fedferry_job::proto::membership::{Heartbeat, HeartbeatReply};
use fedferry_net::Cell;
use parking_lot::Mutex;

use crate::job::inbox::{Inbox, Input};
use crate::job::line::Line;
use crate::job::machine::SiteEvent;

/// One lock orders all that the jobs are told, so that none hears of a link's end after the next link's heartbeat.
pub(crate) struct Sites(Mutex<State>);

struct State {
    line: Arc<Line>,
    /// By id.
    jobs: BTreeMap<String, Inbox>,
    /// Each site that has sent a heartbeat on its present link, with its instance.
    present: BTreeMap<String, String>,
    /// The sites whose link is being watched.
    watched: BTreeSet<String>,
    /// By site: its version of fedferry as of its latest heartbeat, or `None` once it is barred.
    versions: BTreeMap<String, Option<String>>,
}

impl State {
    /// A job ignores sites that are not its own.
    fn tell(&mut self, site: &str, event: &SiteEvent) {
        self.present.remove(site);
        self.line.note_presence(site, false);
        for inbox in self.jobs.values() {
            inbox.tell_of(site, event.clone());
        }
    }
}

impl Sites {
    pub(super) fn new(line: Arc<Line>) -> Self {
        Self(Mutex::new(State {
            line,
            jobs: BTreeMap::new(),
            present: BTreeMap::new(),
            watched: BTreeSet::new(),
            versions: BTreeMap::new(),
        }))
    }

    pub(crate) fn present(&self) -> BTreeSet<String> {
        self.0.lock().present.keys().cloned().collect()
    }

    /// Adds the sites that have been heard from, and takes out those that have been barred since.
    pub(crate) fn update(&self, known: &mut KnownSites) {
        for (site, version) in &self.0.lock().versions {
            match version {
                Some(_) => known.sites.insert(site.clone(), version.clone()),
                None => known.sites.remove(site),
            };
        }
    }

    pub(super) fn bar(&self, site: &str, cause: &str) {
        let mut state = self.0.lock();
        state.versions.insert(site.into(), None);
        let cause = cause.into();
        state.tell(site, &SiteEvent::Barred { cause });
    }

    /// From now on the job hears of the sites, first of those that are there already.
    pub(super) fn add_job(&self, id: &str, inbox: Inbox) {
        let mut state = self.0.lock();
        for (site, instance) in &state.present {
            let instance = instance.clone();
            inbox.tell_of(site, SiteEvent::Heartbeat { instance });
        }
        state.jobs.retain(|_, inbox| !inbox.has_ended());
        state.jobs.insert(id.into(), inbox);
    }

    /// Tells every job of something after which the site is not there until its next heartbeat.
    pub(super) fn tell(&self, site: &str, event: SiteEvent) {
        self.0.lock().tell(site, &event);
    }

    pub(super) fn tell_job(&self, id: &str, site: &str, event: SiteEvent) {
        if let Some(inbox) = self.0.lock().jobs.get(id) {
            inbox.tell_of(site, event);
        }
    }

    /// The reply tells the site to abort the jobs that the server does not have, and those that it is no longer in.
    pub(super) async fn heartbeat(
        self: &Arc<Self>,
        cell: &Cell,
        site: &str,
        heartbeat: Heartbeat,
    ) -> HeartbeatReply {
        let mut questions = Vec::new();
        {
            let mut state = self.0.lock();
            state
                .present
                .insert(site.into(), heartbeat.instance.clone());
            if state.watched.insert(site.into()) {
                tokio::spawn(self.clone().watch_link(cell.clone(), site.into()));
            }
            state.line.note_presence(site, true);
            state.versions.insert(site.into(), Some(heartbeat.version));
            for (id, inbox) in &state.jobs {
                // Only those that the site has named are waited for, so that no other can hold up the reply.
                if !heartbeat.jobs.contains(id) && !heartbeat.held_for.contains(id) {
                    let instance = heartbeat.instance.clone();
                    inbox.tell_of(site, SiteEvent::Heartbeat { instance });
                    continue;
                }
                let question = |reply| Input::Heartbeat {
                    site: site.into(),
                    instance: heartbeat.instance.clone(),
                    reply,
                };
                questions.push((id.clone(), inbox.request(question)));
            }
        }
        let mut is_in_job = BTreeMap::new();
        for (id, answer) in questions {
            // A job that has ended gives no answer.
            is_in_job.extend(answer.await.ok().map(|answer| (id, answer)));
        }
        let stale_jobs = heartbeat
            .jobs
            .into_iter()
            .filter(|id| is_in_job.get(id) != Some(&true));
        let stale_holds = heartbeat
            .held_for
            .into_iter()
            .filter(|id| !is_in_job.contains_key(id));
        HeartbeatReply {
            abort_jobs: stale_jobs.chain(stale_holds).collect(),
        }
    }

    async fn watch_link(self: Arc<Self>, cell: Cell, site: String) {
        loop {
            cell.disconnected(&site).await;
            let mut state = self.0.lock();
            // The site may have a newer link already, whose heartbeat has come meanwhile.
            if !cell.is_connected(&site) {
                state.watched.remove(&site);
                return state.tell(&site, &SiteEvent::LinkLost);
            }
        }
    }
}
