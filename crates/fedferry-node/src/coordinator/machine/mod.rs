//! The rules of a job: who is in it, what each site is asked, and when it moves on.
//!
//! The machine has no I/O, clock or lock. It is given each event with the time, and answers with actions. A job goes
//! through the rules in `launch`, then those in `step` for each step of its plan, and then those in `ending`.

mod action;
mod ending;
mod event;
mod launch;
mod needs;
mod notice;
mod site;
mod step;
#[cfg(test)]
mod tests;
mod view;

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

pub(super) use action::{Action, Command, Failure};
pub(super) use event::{Event, Reply, SiteEvent, Update};
pub(super) use notice::Notice;

use super::plan::{Plan, Progress, Sampling, Step};
use ending::Ending;
use launch::Launch;
use needs::Needs;
use site::Site;
use step::OpenStep;

pub(super) struct Settings {
    pub(super) sites: Vec<String>,
    pub(super) sampling: Sampling,
    /// The results that a round's training needs.
    pub(super) min_sites: usize,
    /// The answers that a step needs which is for every site.
    pub(super) min_of_all_sites: usize,
    pub(super) plan: Plan,
    /// What earlier attempts have done.
    pub(super) progress: Progress,
    /// How long the rest are waited for once enough answers are in. `Duration::MAX` never ends, here and in `deadline`.
    pub(super) grace: Option<Duration>,
    pub(super) deadline: Duration,
    /// How often each site's trainer is started again after a failure.
    pub(super) restarts: u32,
    /// Whether a round's training ends with announcements, and its updates come masked in a step of their own.
    pub(super) is_secure: bool,
    /// How long a site that is lost may be waited for.
    pub(super) absence: Duration,
    /// Whether an earlier attempt may have left its job running at the sites.
    pub(super) may_have_leftovers: bool,
}

impl Settings {
    fn first_step(&self) -> Option<Step> {
        self.plan.next_step(self.progress)
    }
}

pub(super) struct Machine {
    phase: Phase,
    sites: Sites,
    context: Context,
}

type Sites = BTreeMap<String, Site>;

/// What every rule may read, and where it puts its actions.
struct Context {
    now: Instant,
    settings: Settings,
    needs: Needs,
    actions: VecDeque<Action>,
}

enum Phase {
    Launch(Launch),
    Step(OpenStep),
    Publishing,
    Ending(Ending),
    Ended,
}

impl Context {
    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn say(&mut self, notice: Notice) {
        self.act(Action::Say(notice));
    }
}

impl Machine {
    pub(super) fn new(now: Instant, settings: Settings) -> Self {
        let sites = settings
            .sites
            .iter()
            .map(|name| (name.clone(), Site::new(name)))
            .collect();
        let mut context = Context {
            now,
            needs: Needs::of(&settings),
            settings,
            actions: VecDeque::new(),
        };
        let phase = match context.settings.first_step() {
            Some(first) => Phase::Launch(Launch::new(now, first.round)),
            None => begin(None, &mut context),
        };
        Self {
            phase,
            sites,
            context,
        }
    }

    pub(super) fn handle(&mut self, now: Instant, event: Event) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.context.now = now;
        self.apply(event);
        while let Some(next) = self.advance() {
            self.phase = next;
        }
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.context.actions.pop_front()
    }

    /// When it needs an [`Event::Tick`], if nothing else has happened by then.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let of_phase = match &self.phase {
            Phase::Launch(launch) => launch.deadline(),
            Phase::Step(open) => open.deadline(&self.sites),
            Phase::Ending(ending) => Some(ending.deadline()),
            Phase::Publishing => None,
            Phase::Ended => return None,
        };
        self.sites
            .values()
            .filter_map(Site::deadline)
            .chain(of_phase)
            .min()
    }

    /// Whether a result of this site for this step would be taken now.
    pub(super) fn awaits(&self, site: &str, step: Step) -> bool {
        match (&self.phase, self.sites.get(site)) {
            (Phase::Step(open), Some(site)) => open.step == step && open.awaits(site),
            _ => false,
        }
    }

    /// Whether the site should be running the job. If it runs it nonetheless, it is told to abort.
    pub(super) fn is_in_job(&self, site: &str) -> bool {
        self.sites.get(site).is_some_and(Site::is_running)
    }

    fn apply(&mut self, event: Event) {
        let Self {
            phase,
            sites,
            context,
        } = self;
        match (event, &mut *phase) {
            (Event::Site { site, event }, phase) => {
                if let Some(site) = sites.get_mut(&site) {
                    if let (SiteEvent::Barred { cause }, Phase::Step(open)) = (&event, phase) {
                        open.discount(site, cause);
                    }
                    site.handle(event, context);
                }
            }
            (Event::Result { site, step, update }, Phase::Step(open)) => {
                if let Some(site) = sites.get_mut(&site)
                    && step == open.step
                {
                    open.take_result(site, update, context);
                }
            }
            (Event::UpdateRefused { site, cause }, Phase::Step(open)) => {
                open.refuse_update(site, &cause)
            }
            (Event::Averaged, Phase::Step(open)) => open.commit(sites, context),
            (Event::Committed(progress), Phase::Step(_)) => {
                *phase = begin(context.settings.plan.next_step(progress), context);
            }
            (Event::Published, Phase::Publishing) => {
                *phase = Phase::Ending(Ending::after_success(context))
            }
            (Event::Stop { cause }, _) => self.stop(cause),
            // Time has passed, or the event belongs to a phase that is over.
            _ => {}
        }
    }

    fn stop(&mut self, cause: String) {
        let failure = match &mut self.phase {
            Phase::Launch(_) | Phase::Publishing => Failure::Stopped { cause },
            Phase::Step(open) => {
                open.cancel_sends(&self.sites, &mut self.context);
                Failure::Step {
                    step: open.step,
                    cause,
                }
            }
            Phase::Ending(ending) => return ending.hurry(self.context.now),
            Phase::Ended => return,
        };
        self.phase = Phase::Ending(Ending::after_failure(failure, self.context.now));
    }

    /// Does what is due in the present phase, and returns the next phase if this one is over.
    fn advance(&mut self) -> Option<Phase> {
        let Self {
            phase,
            sites,
            context,
        } = self;
        for site in sites.values_mut() {
            site.advance(context);
        }
        let failure = match phase {
            Phase::Launch(launch) => match launch.advance(sites, context) {
                Ok(true) => return Some(begin(context.settings.first_step(), context)),
                Ok(false) => return None,
                Err(failure) => failure,
            },
            Phase::Step(open) => open.advance(sites, context).err()?,
            Phase::Ending(ending) => {
                let outcome = ending.advance(sites, context)?;
                context.act(Action::End(outcome));
                return Some(Phase::Ended);
            }
            Phase::Publishing | Phase::Ended => return None,
        };
        Some(Phase::Ending(Ending::after_failure(failure, context.now)))
    }
}

/// Opens a step. After the last one the model is published instead, before any site is waited for.
fn begin(step: Option<Step>, context: &mut Context) -> Phase {
    if let Some(step) = step {
        context.act(Action::Open(step));
        Phase::Step(OpenStep::new(step, context))
    } else {
        context.act(Action::Publish);
        Phase::Publishing
    }
}
