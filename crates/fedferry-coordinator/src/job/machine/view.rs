//! What the machine's state looks like from outside.

use std::collections::BTreeSet;
use std::time::Instant;

use fedferry_job::support::first_line;

use super::site::{Site, SiteState};
use super::{JobError, Machine, Phase as Inner};
use crate::job::snapshot::{Phase, SiteActivity, SiteStatus};

impl<R, P: Clone> Machine<R, P> {
    /// When the present exchange has opened.
    pub(crate) fn opened(&self) -> Option<Instant> {
        self.open().map(|open| open.opened)
    }

    pub(crate) fn phase(&self) -> Phase {
        match &self.phase {
            Inner::Idle if !self.has_launched => Phase::Starting,
            Inner::Launch(..) => Phase::Starting,
            Inner::Exchange(open) => open.exchange.label.phase(open.is_collecting()),
            Inner::Idle | Inner::Shutdown(_) | Inner::Ended => Phase::Finishing,
        }
    }

    /// It knows nothing of transfers, so a site that has a task counts as at work on it.
    pub(crate) fn statuses(&self) -> Vec<SiteStatus> {
        let awaited = self.awaited_sites();
        let status_of = |site: &Site| self.status(site, awaited.contains(&site.name));
        self.sites.values().map(status_of).collect()
    }

    /// Why it cannot go on, while its sites are being told.
    pub(crate) fn failure(&self) -> Option<&JobError> {
        match &self.phase {
            Inner::Shutdown(shutdown) => shutdown.failure(),
            _ => None,
        }
    }

    fn awaited_sites(&self) -> BTreeSet<&String> {
        let names = |is_awaited: &dyn Fn(&Site) -> bool| {
            let sites = self.sites.values().filter(|site| is_awaited(site));
            sites.map(|site| &site.name).collect()
        };
        match &self.phase {
            Inner::Launch(launch, _) => names(&|site| {
                let state = self.state_and_cause(site).0;
                !matches!(state, SiteActivity::Ready | SiteActivity::Failed)
                    && launch.may_wait_for(site)
            }),
            Inner::Exchange(open) => open.held_up_by(&self.sites),
            _ => names(&Site::is_running),
        }
    }

    fn status(&self, site: &Site, awaited: bool) -> SiteStatus {
        let (state, cause) = self.state_and_cause(site);
        SiteStatus {
            name: site.name.clone(),
            state,
            cause: cause.as_deref().map(first_line),
            percent: None,
            seconds: None,
            awaited,
            restarted: site.restarted.clone(),
        }
    }

    fn state_and_cause(&self, site: &Site) -> (SiteActivity, Option<String>) {
        let cause = site.cause().map(String::from);
        match &site.state {
            SiteState::Running(_) if !site.is_present => {
                (SiteActivity::Away, Some("its link is down".into()))
            }
            SiteState::Running(run) => match (&run.busy_with, self.open()) {
                (Some(busy), open) => {
                    let is_over = open.is_none_or(|open| open.older_task(site).is_some());
                    let cause = is_over.then(|| format!("it is still busy with {}", busy.label));
                    (busy.label.activity(), cause)
                }
                (None, Some(open)) if open.lacks(site) => (SiteActivity::Starting, None),
                (None, Some(open)) if !open.is_for(site) => (SiteActivity::Idle, None),
                (None, Some(open)) => (SiteActivity::Done, open.refusal(site).map(String::from)),
                (None, None) if self.phase() == Phase::Starting => (SiteActivity::Starting, None),
                (None, None) => (SiteActivity::Done, None),
            },
            SiteState::Absent(_) if !site.is_present => (SiteActivity::Away, cause),
            SiteState::Absent(absence) if site.awaits_approval() => (
                SiteActivity::WaitingForApproval,
                absence.awaited_approval.clone(),
            ),
            SiteState::Absent(absence) => match absence.refusal() {
                _ if site.is_on_its_way_in() => (SiteActivity::Starting, None),
                Some(refusal) if absence.is_busy() => {
                    (SiteActivity::WaitingForResources, Some(refusal.into()))
                }
                Some(refusal) => (SiteActivity::Away, Some(refusal.into())),
                None if self.phase() == Phase::Starting => (SiteActivity::Ready, None),
                None => (SiteActivity::Starting, None),
            },
            SiteState::Failed { .. } | SiteState::Gone { .. } => (SiteActivity::Failed, cause),
            SiteState::Done => (SiteActivity::Ended, None),
        }
    }
}
