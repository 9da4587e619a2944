//! The rules of a job's end: the sites are told, and their leases are given up.

use std::time::{Duration, Instant};

use super::site::{Site, SiteState};
use super::{Context, JobError, Notice, Sites};

/// A site dials at least every 10 s.
const REDIAL_WITHIN: Duration = Duration::from_secs(15);
/// A site gives its trainer a minute after the last task, and then a few seconds to die.
const WIND_DOWN_WITHIN: Duration = Duration::from_secs(90);
const DEBUG_WITHIN: Duration = Duration::from_hours(365 * 24);
const ABORT_WITHIN: Duration = Duration::from_secs(15);

pub(super) struct Shutdown {
    outcome: Result<(), JobError>,
    stage: Stage,
    /// When the stage ends at the latest.
    deadline: Instant,
}

enum Stage {
    /// An earlier attempt was killed after its last exchange. The reply to each site's heartbeat ends its job there.
    AwaitingHeartbeats,
    /// The trainers end by themselves.
    WindingDown,
    Aborting,
}

impl Shutdown {
    pub(super) fn after_success(may_have_leftovers: bool, context: &Context) -> Self {
        let (stage, limit) = if may_have_leftovers {
            (Stage::AwaitingHeartbeats, REDIAL_WITHIN)
        } else if context.config.is_debugged {
            (Stage::WindingDown, DEBUG_WITHIN)
        } else {
            (Stage::WindingDown, WIND_DOWN_WITHIN)
        };
        Self {
            outcome: Ok(()),
            stage,
            deadline: context.now + limit,
        }
    }

    pub(super) fn after_failure(failure: JobError, now: Instant) -> Self {
        Self {
            outcome: Err(failure),
            stage: Stage::Aborting,
            deadline: now + ABORT_WITHIN,
        }
    }

    pub(super) fn failure(&self) -> Option<&JobError> {
        self.outcome.as_ref().err()
    }

    pub(super) fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Stops waiting for sites to end by themselves.
    pub(super) fn hurry(&mut self, now: Instant) {
        if !matches!(self.stage, Stage::Aborting) {
            self.stage = Stage::Aborting;
            self.deadline = now + ABORT_WITHIN;
        }
    }

    /// Returns the job's outcome once nothing is left to wait for.
    pub(super) fn advance(
        &mut self,
        sites: &mut Sites,
        context: &mut Context,
    ) -> Option<Result<(), JobError>> {
        for site in sites.values_mut() {
            site.release(context);
        }
        let is_stage_over = match self.stage {
            Stage::AwaitingHeartbeats => {
                context.now >= self.deadline
                    || sites.values().all(|site| site.is_present || site.is_gone())
            }
            Stage::WindingDown => self.wind_down(sites, context),
            Stage::Aborting => true,
        };
        if !is_stage_over {
            return None;
        }
        self.hurry(context.now);
        for site in sites.values_mut() {
            site.abort(context);
        }
        let is_any_left = sites
            .values()
            .any(|site| site.is_running() || site.owes_reply());
        (!is_any_left || context.now >= self.deadline).then(|| self.outcome.clone())
    }

    /// Says whether the wait for the trainers is over.
    fn wind_down(&self, sites: &mut Sites, context: &mut Context) -> bool {
        for site in sites.values_mut() {
            if site.is_asking {
                site.dismiss(context);
            }
            let busy = site.run().and_then(|run| run.busy_with.as_ref());
            if let Some(exchange) = busy.map(|busy| busy.label.to_string())
                && site.abort(context)
            {
                context.say(Notice::StillBusy {
                    site: site.name.clone(),
                    exchange,
                });
            }
            if std::mem::take(&mut site.has_just_left) {
                context.say(farewell(site));
            }
        }
        let mut awaited = sites
            .values()
            .filter(|site| site.run().is_some_and(|run| !run.is_aborted));
        if context.now < self.deadline {
            return awaited.next().is_none();
        }
        for site in awaited {
            context.say(Notice::NoWordOfEnd {
                site: site.name.clone(),
            });
        }
        true
    }
}

fn farewell(site: &Site) -> Notice {
    match (&site.state, site.cause()) {
        (SiteState::Done, _) | (_, None) => Notice::Ended {
            site: site.name.clone(),
        },
        (_, Some(cause)) => Notice::EndedBadly {
            site: site.name.clone(),
            cause: cause.into(),
        },
    }
}
