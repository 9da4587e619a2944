//! The rules of a job: who is in it, what each site is asked, and when it moves on.
//!
//! The machine has no I/O, clock or lock. It is given each event with the time, and answers with actions. It runs
//! exchanges: one request, some sites, and one rule for closing. It holds each request `R` and each result `P`, and never
//! looks into them. The first exchange waits for the rules in `launch`, and the last is followed by those in `shutdown`.

mod exchange;
mod launch;
mod messages;
mod shutdown;
mod site;
mod terms;
#[cfg(test)]
mod tests;
mod view;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use exchange::OpenExchange;
use launch::Launch;
use shutdown::Shutdown;
use site::Site;

pub(super) use messages::{Action, Command, CommandOutcome, Notice};
pub(crate) use messages::{JobError, SiteEvent};
pub(crate) use terms::CloseRule;
pub(super) use terms::{
    Exchange, LeastWeighted, Loss, Report, RequiredSites, Terms, Usable, is_valid_weight,
};

pub(super) struct MachineConfig {
    pub(super) sites: Vec<String>,
    pub(super) needs: Vec<Need>,
    /// How often each site's trainer is started again after a failure.
    pub(super) restarts: u32,
    /// How long a site that is lost may be waited for.
    pub(super) absence: Duration,
    /// Whether an earlier attempt may have left its job running at the sites.
    pub(super) may_have_leftovers: bool,
    /// Whether someone steps through a trainer, which may then take any time to end.
    pub(super) is_debugged: bool,
    /// Whether it starts only once no site is busy, so that other people's jobs do not decide which sites train.
    pub(super) waits_for_busy_sites: bool,
}

/// An exchange that is to come fails unless `least` of these `sites` answer.
pub(crate) struct Need {
    pub(crate) sites: BTreeSet<String>,
    pub(crate) least: usize,
}

/// What a job wants of its sites' resources, by which a server orders its jobs.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Claim {
    /// It has yet to hear from some of its sites.
    Gathering,
    /// Nothing else keeps it from starting.
    Resources,
    /// It wants nothing until an operator has approved it.
    Approval,
    /// It has started, and wants resources again at those of its sites that it has lost.
    Running { lost: BTreeSet<String> },
}

/// What the machine is told.
#[derive(Debug, Clone)]
pub(crate) enum Event<R, P> {
    /// A deadline may have passed.
    Tick,
    Site {
        site: String,
        event: SiteEvent,
    },
    /// A job that awaits its turn may now ask its sites for resources.
    Turn,
    Open(Exchange<R>),
    /// A site's result in the exchange with this id, or why that is of no use.
    Result {
        site: String,
        id: String,
        result: Result<Usable<P>, String>,
    },
    /// One of the results that were reported as enough cannot be used after all.
    Refuse {
        site: String,
        cause: String,
    },
    /// Those results stand.
    Close,
    /// No exchange follows, though the job's own work may go on.
    LastExchangeDone,
    /// The job's work is done.
    Finish,
    /// The coordinator cannot go on, for a cause of its own such as Ctrl-C or a full disk.
    Stop {
        cause: String,
    },
}

pub(super) struct Machine<R, P> {
    phase: Phase<R, P>,
    has_launched: bool,
    sites: Sites,
    context: Context,
}

type Sites = BTreeMap<String, Site>;

/// What every rule may read, and where it puts its actions.
struct Context {
    now: Instant,
    config: MachineConfig,
    actions: VecDeque<Action>,
}

enum Phase<R, P> {
    /// Before the first exchange, or after the last.
    Idle,
    /// With the first exchange, which waits for that.
    Launch(Launch, Exchange<R>),
    /// One that has closed stays until the next opens, so that sites keep joining meanwhile.
    Exchange(OpenExchange<R, P>),
    Shutdown(Shutdown),
    Ended,
}

impl Context {
    fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    fn say(&mut self, notice: Notice) {
        self.act(Action::Say(notice));
    }

    /// Whether the sites that `is_there` picks are enough for every exchange to come.
    fn are_enough(&self, sites: &Sites, is_there: impl Fn(&Site) -> bool) -> bool {
        let there = sites.values().filter(|site| is_there(site));
        let there: BTreeSet<_> = there.map(|site| &site.name).collect();
        let is_met = |need: &Need| {
            need.sites
                .iter()
                .filter(|site| there.contains(site))
                .count()
                >= need.least
        };
        self.config.needs.iter().all(is_met)
    }
}

impl<R, P: Clone> Machine<R, P> {
    pub(super) fn new(now: Instant, config: MachineConfig) -> Self {
        let sites = config.sites.iter();
        Self {
            phase: Phase::Idle,
            has_launched: false,
            sites: sites.map(|name| (name.clone(), Site::new(name))).collect(),
            context: Context {
                now,
                config,
                actions: VecDeque::new(),
            },
        }
    }

    pub(super) fn handle(&mut self, now: Instant, event: Event<R, P>) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        self.note(now, event);
        self.settle();
    }

    /// As [`handle`](Self::handle), but nothing follows from the event until the machine is [settled](Self::settle).
    /// That looks at every site, so with many sites it pays to do it once for many answers.
    pub(super) fn note(&mut self, now: Instant, event: Event<R, P>) {
        self.context.now = now;
        self.apply(event);
    }

    /// Does all that is due.
    pub(super) fn settle(&mut self) {
        if matches!(self.phase, Phase::Ended) {
            return;
        }
        while let Some(next) = self.advance() {
            self.phase = next;
        }
    }

    pub(super) fn poll_action(&mut self) -> Option<Action> {
        self.context.actions.pop_front()
    }

    /// What whoever has opened the exchange must hear.
    pub(super) fn poll_report(&mut self) -> Option<Report<P>> {
        match &mut self.phase {
            Phase::Exchange(open) => open.reports.pop_front(),
            _ => None,
        }
    }

    /// When it needs an [`Event::Tick`], if nothing else has happened by then.
    pub(super) fn next_deadline(&self) -> Option<Instant> {
        let of_phase = match &self.phase {
            Phase::Launch(launch, _) => launch.deadline(),
            Phase::Exchange(open) => open.deadline(&self.sites),
            Phase::Shutdown(shutdown) => Some(shutdown.deadline()),
            Phase::Idle => None,
            Phase::Ended => return None,
        };
        let of_sites = self.sites.values().filter_map(Site::deadline);
        of_sites.chain(of_phase).min()
    }

    /// The latest, or the first while that waits for the launch.
    pub(super) fn exchange(&self) -> Option<&Exchange<R>> {
        match &self.phase {
            Phase::Launch(_, first) => Some(first),
            Phase::Exchange(open) => Some(&open.exchange),
            _ => None,
        }
    }

    /// The request of the exchange `id`, if a result of this site for it would be taken now.
    pub(super) fn awaited(&self, site: &str, id: &str) -> Option<&R> {
        let open = self.open().filter(|open| open.exchange.id == id)?;
        open.awaits(self.sites.get(site)?)
            .then_some(&open.exchange.request)
    }

    fn open(&self) -> Option<&OpenExchange<R, P>> {
        match &self.phase {
            Phase::Exchange(open) => Some(open),
            _ => None,
        }
    }

    /// Whether its sites are there, and it needs an [`Event::Turn`] to go on.
    pub(super) fn awaits_turn(&self) -> bool {
        matches!(&self.phase, Phase::Launch(launch, _) if launch.awaits_turn())
    }

    pub(super) fn claim(&self) -> Claim {
        let is_lost = |site: &&Site| site.may_return() && !site.awaits_approval();
        match &self.phase {
            Phase::Launch(launch, _) => launch.claim(),
            Phase::Exchange(_) => {
                let lost = self.sites.values().filter(is_lost);
                let lost = lost.map(|site| site.name.clone()).collect();
                Claim::Running { lost }
            }
            Phase::Idle if !self.has_launched => Claim::Gathering,
            Phase::Idle | Phase::Shutdown(_) | Phase::Ended => Claim::Running {
                lost: BTreeSet::new(),
            },
        }
    }

    /// Whether the site should be running the job. If it runs it nonetheless, it is told to abort.
    pub(super) fn is_in_job(&self, site: &str) -> bool {
        self.sites.get(site).is_some_and(Site::is_running)
    }

    fn apply(&mut self, event: Event<R, P>) {
        let Self {
            phase,
            has_launched,
            sites,
            context,
        } = self;
        match (event, &mut *phase) {
            (Event::Site { site, event }, phase) => {
                if let Some(site) = sites.get_mut(&site) {
                    if let (SiteEvent::Barred { cause }, Phase::Exchange(open)) = (&event, phase) {
                        open.discount(site, cause);
                    }
                    site.handle(event, context);
                }
            }
            (Event::Turn, Phase::Launch(launch, _)) => launch.give_turn(),
            (Event::Open(first), Phase::Idle) if !*has_launched => {
                *has_launched = true;
                *phase = Phase::Launch(Launch::new(context.now), first);
            }
            (Event::Open(exchange), Phase::Idle | Phase::Exchange(_)) => {
                *phase = Phase::Exchange(OpenExchange::new(exchange, context));
            }
            (Event::Result { site, id, result }, Phase::Exchange(open)) => {
                if let Some(site) = sites.get_mut(&site)
                    && id == open.exchange.id
                {
                    open.take_result(site, result, context);
                }
            }
            (Event::Refuse { site, cause }, Phase::Exchange(open)) => {
                open.reopen_without(site, &cause)
            }
            (Event::Close, Phase::Exchange(open)) => open.close(sites, context),
            (Event::LastExchangeDone, Phase::Exchange(_)) => *phase = Phase::Idle,
            (Event::Finish, Phase::Idle | Phase::Exchange(_)) => {
                let has_leftovers = !*has_launched && context.config.may_have_leftovers;
                *phase = Phase::Shutdown(Shutdown::after_success(has_leftovers, context));
            }
            (Event::Stop { cause }, _) => self.stop(cause),
            // Time has passed, or the event belongs to a phase that is over.
            _ => {}
        }
    }

    fn stop(&mut self, cause: String) {
        let error = match &mut self.phase {
            Phase::Idle | Phase::Launch(..) => JobError::Stopped { cause },
            Phase::Exchange(open) => {
                open.cancel_sends(&self.sites, &mut self.context);
                open.error(cause)
            }
            Phase::Shutdown(shutdown) => return shutdown.hurry(self.context.now),
            Phase::Ended => return,
        };
        self.phase = Phase::Shutdown(Shutdown::after_failure(error, self.context.now));
    }

    /// Does what is due in the present phase, and returns the next phase if this one is over.
    fn advance(&mut self) -> Option<Phase<R, P>> {
        let Self {
            phase,
            sites,
            context,
            ..
        } = self;
        for site in sites.values_mut() {
            site.advance(context);
        }
        let error = match phase {
            Phase::Launch(launch, _) => match launch.advance(sites, context) {
                Ok(true) => return Some(std::mem::replace(phase, Phase::Idle).launched(context)),
                Ok(false) => return None,
                Err(error) => error,
            },
            Phase::Exchange(open) => open.advance(sites, context).err()?,
            Phase::Shutdown(shutdown) => {
                let outcome = shutdown.advance(sites, context)?;
                context.act(Action::End(outcome));
                return Some(Phase::Ended);
            }
            Phase::Idle | Phase::Ended => return None,
        };
        Some(Phase::Shutdown(Shutdown::after_failure(error, context.now)))
    }
}

impl<R, P: Clone> Phase<R, P> {
    fn launched(self, context: &Context) -> Self {
        match self {
            Self::Launch(_, first) => Self::Exchange(OpenExchange::new(first, context)),
            other => other,
        }
    }
}
