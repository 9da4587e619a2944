//! The machine, under a stepped clock.

mod ending;
mod launch;
mod properties;
mod rounds;
mod secure;
mod studies;

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use fedferry_admin::{Code, Refusal};

use super::{
    Action, CloseRule, Command, CommandOutcome, Exchange, Loss, Machine, MachineConfig, Need,
    Report, SiteEvent, Terms, Usable,
};
use crate::job::snapshot::{Label, Work};
use crate::job::steps::secure::{
    sum_of, terms_before_release, terms_of_announcing, terms_of_release,
};

const ABSENCE: u64 = 600;

/// A result's payload is its site's name.
type Event = super::Event<(), String>;

/// What the workflow of a test asks for.
#[derive(Clone)]
struct Study {
    sites: &'static str,
    /// Those that train.
    drawn: &'static str,
    rounds: u64,
    /// Whether every site then scores the last model.
    evaluates: bool,
    is_secure: bool,
    close: CloseRule,
    restarts: u32,
    may_have_leftovers: bool,
}

fn study(sites: &'static str, quorum: usize, rounds: u64) -> Study {
    Study {
        sites,
        drawn: sites,
        rounds,
        evaluates: false,
        is_secure: false,
        close: CloseRule {
            quorum,
            grace: None,
            deadline: Duration::MAX,
        },
        restarts: 0,
        may_have_leftovers: false,
    }
}

impl Study {
    fn exchanges(&self) -> VecDeque<Exchange<()>> {
        let exchange = |name: String, work, sites, close, terms| Exchange {
            id: name.clone(),
            label: Label {
                name,
                round: 0,
                work,
            },
            sites: set(sites),
            close,
            terms,
            request: (),
        };
        let terms = if self.is_secure {
            terms_of_announcing()
        } else {
            Terms::default()
        };
        let round = |number| {
            exchange(
                format!("round {number}"),
                Work::Training,
                self.drawn,
                self.close,
                terms.clone(),
            )
        };
        let of_all = CloseRule {
            quorum: self.sites.len(),
            ..self.close
        };
        let evaluation = exchange(
            "the evaluation".into(),
            Work::Evaluating,
            self.sites,
            of_all,
            Terms::default(),
        );
        (0..self.rounds)
            .map(round)
            .chain(self.evaluates.then_some(evaluation))
            .collect()
    }
}

/// Plays the driver, the workflow and the sites, whose names are single letters.
struct Harness {
    machine: Machine<(), String>,
    began: Instant,
    now: Instant,
    /// Those that no test has taken yet.
    actions: Vec<Action>,
    /// Every notice so far, one a line.
    log: String,
    /// The first exchange of each step that has yet to close.
    steps: VecDeque<Exchange<()>>,
    /// The sites that were last reported as enough.
    counted: String,
    /// Whether no test has taken that report yet.
    has_news: bool,
    /// What the workflow does next, if it is its turn.
    owed: Option<Event>,
    is_first_in_line: bool,
}

fn names(letters: &str) -> Vec<String> {
    letters.chars().map(String::from).collect()
}

fn set(letters: &str) -> BTreeSet<String> {
    names(letters).into_iter().collect()
}

fn command(site: char, command: Command) -> Action {
    Action::Command {
        site: site.into(),
        command,
    }
}

fn token() -> String {
    "token".into()
}

fn held() -> CommandOutcome {
    CommandOutcome::Held { token: token() }
}

fn refused(reason: &str, is_temporary: bool) -> CommandOutcome {
    CommandOutcome::Refused(Refusal::new(
        if is_temporary {
            Code::Busy
        } else {
            Code::NoResources
        },
        reason,
    ))
}

fn failed(cause: &str) -> SiteEvent {
    SiteEvent::JobFailed {
        cause: cause.into(),
    }
}

fn result(site: &str, id: &str, weight: Option<f64>) -> Event {
    Event::Result {
        site: site.into(),
        id: id.into(),
        result: Ok(Usable {
            weight,
            required: None,
            payload: site.into(),
        }),
    }
}

impl Harness {
    fn with(study: Study) -> Self {
        let now = Instant::now();
        let steps = study.exchanges();
        let need = |step: &Exchange<()>| Need {
            sites: step.sites.clone(),
            least: step.close.quorum,
        };
        let config = MachineConfig {
            sites: names(study.sites),
            needs: steps.iter().map(need).collect(),
            restarts: study.restarts,
            is_debugged: false,
            absence: Duration::from_secs(ABSENCE),
            may_have_leftovers: study.may_have_leftovers,
            waits_for_busy_sites: false,
        };
        let mut job = Self {
            machine: Machine::new(now, config),
            began: now,
            now,
            actions: Vec::new(),
            log: String::new(),
            steps,
            counted: String::new(),
            has_news: false,
            owed: None,
            is_first_in_line: true,
        };
        job.handle(job.next_step());
        job
    }

    /// A job of three rounds that no site has joined.
    fn new(sites: &'static str, quorum: usize) -> Self {
        Self::with(study(sites, quorum, 3))
    }

    /// A job in which every site has been given the task of round 0.
    fn running(sites: &'static str, quorum: usize, rounds: u64) -> Self {
        Self::started(study(sites, quorum, rounds))
    }

    fn started(study: Study) -> Self {
        let sites = study.sites;
        let mut job = Self::with(study);
        job.beat(sites, "first");
        job.accept_invitation(sites);
        job.ask(sites);
        job.assert_is_in_round_0();
        job
    }

    /// It takes the actions.
    #[track_caller]
    fn assert_is_in_round_0(&mut self) {
        self.take();
        assert_eq!(self.open_id(), "round 0", "{}", self.log);
    }

    /// That of the exchange which has opened last.
    fn open_id(&self) -> String {
        let open = self.machine.open().map(|open| open.exchange.id.clone());
        open.unwrap_or_default()
    }

    fn handle(&mut self, event: Event) {
        if matches!(event, Event::LastExchangeDone) {
            self.owed = Some(Event::Finish);
        }
        self.machine.handle(self.now, event);
        if self.machine.awaits_turn() && self.is_first_in_line {
            self.machine.handle(self.now, Event::Turn);
        }
        while let Some(action) = self.machine.poll_action() {
            match action {
                Action::Say(notice) => self.log += &format!("{notice}\n"),
                other => self.actions.push(other),
            }
        }
        while let Some(report) = self.machine.poll_report() {
            let next = self.answer_to(report);
            assert!(self.owed.replace(next).is_none(), "two reports at once");
        }
    }

    /// As `Steps` would answer, but with no roll call, whose rules are those of the uploads.
    fn answer_to(&mut self, report: Report<String>) -> Event {
        let open = self.machine.exchange().unwrap().clone();
        match report {
            Report::Enough { results, .. } => {
                assert!(results.iter().all(|(site, payload)| site == payload));
                self.counted = results.into_keys().collect();
                self.has_news = true;
                Event::Close
            }
            Report::Closed { .. } if open.terms.needs_presence => Event::Open(Exchange {
                id: format!("{} masked", open.id),
                sites: set(&self.counted),
                close: CloseRule {
                    grace: Some(Duration::MAX),
                    ..open.close
                },
                terms: terms_before_release(open.terms.required.map(|it| it.sites)),
                ..open
            }),
            Report::Closed { left_out } if open.terms.ends_at_loss == Some(Loss::OfAnySite) => {
                if !left_out.is_empty() {
                    return self.again(&open.id, set(&self.counted));
                }
                Event::Open(Exchange {
                    id: format!("{} released", open.id),
                    terms: terms_of_release(open.sites.clone()),
                    ..open
                })
            }
            Report::Closed { .. } => {
                self.steps.pop_front();
                self.next_step()
            }
            Report::Failed { .. } => unreachable!("no exchange of a study may fail"),
            Report::Lost { .. } => self.again(&open.id, open.sites),
        }
    }

    fn again(&self, id: &str, sites: BTreeSet<String>) -> Event {
        Event::Open(Exchange {
            id: format!("{id} again"),
            sites,
            ..self.steps[0].clone()
        })
    }

    fn next_step(&self) -> Event {
        self.steps
            .front()
            .cloned()
            .map_or(Event::LastExchangeDone, Event::Open)
    }

    /// Lets the workflow take its turn.
    #[track_caller]
    fn work(&mut self) {
        let event = self.owed.take().expect("it is not the workflow's turn");
        self.handle(event);
    }

    fn take(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    fn tell(&mut self, sites: &str, event: SiteEvent) {
        for site in names(sites) {
            self.handle(Event::Site {
                site,
                event: event.clone(),
            });
        }
    }

    fn beat(&mut self, sites: &str, instance: &str) {
        self.tell(
            sites,
            SiteEvent::Heartbeat {
                instance: instance.into(),
            },
        );
    }

    fn reply(&mut self, sites: &str, reply: CommandOutcome) {
        self.tell(sites, SiteEvent::Replied(reply));
    }

    /// Answers the commands to reserve, deploy and start.
    fn accept_invitation(&mut self, sites: &str) {
        for reply in [held(), held(), CommandOutcome::Done] {
            self.reply(sites, reply);
        }
    }

    /// A site that is present again is invited, starts, and asks for a task.
    fn rejoin(&mut self, site: char) {
        self.pass(1);
        assert!(
            self.take().contains(&command(site, Command::Reserve)),
            "{}",
            self.log
        );
        self.accept_invitation(&site.to_string());
        self.ask(&site.to_string());
    }

    fn ask(&mut self, sites: &str) {
        self.tell(sites, SiteEvent::AskedForTask);
    }

    fn answer_with(&mut self, sites: &str, round: u64, weight: f64) {
        for site in names(sites) {
            self.handle(result(&site, &format!("round {round}"), Some(weight)));
        }
    }

    fn answer(&mut self, sites: &str, round: u64) {
        self.answer_with(sites, round, 1.0);
    }

    fn refuse(&mut self, site: char) {
        self.owed = None;
        self.handle(Event::Refuse {
            site: site.into(),
            cause: "it holds a NaN".into(),
        });
    }

    /// Closes the exchange, and opens the next.
    #[track_caller]
    fn commit(&mut self) {
        self.has_news = false;
        self.work();
        self.work();
    }

    /// Steps the clock, and wakes the machine only at the deadlines that it names.
    fn pass(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        while let Some(deadline) = self
            .machine
            .next_deadline()
            .filter(|deadline| *deadline <= end)
        {
            assert!(deadline > self.now);
            self.now = deadline;
            self.handle(Event::Tick);
        }
        self.now = end;
    }

    /// Steps the clock to the next action or report, and returns the seconds since the job began.
    fn wait_for_action(&mut self) -> u64 {
        while self.actions.is_empty() && !self.has_news {
            self.now = self
                .machine
                .next_deadline()
                .expect("it waits with no deadline");
            self.handle(Event::Tick);
        }
        (self.now - self.began).as_secs()
    }

    /// The sites whose results have been reported as enough since the last call, if any. It takes the actions too.
    fn averaged(&mut self) -> Option<String> {
        self.take();
        std::mem::take(&mut self.has_news).then(|| self.counted.clone())
    }

    /// Lets the sites that run be aborted, and returns why the job has failed.
    fn failure(&mut self) -> String {
        loop {
            let actions = self.take();
            assert!(!actions.is_empty(), "the job has not failed:\n{}", self.log);
            for action in actions {
                match action {
                    Action::Command { site, .. } => self.reply(&site, CommandOutcome::NotRunning),
                    Action::End(outcome) => return outcome.unwrap_err().to_string(),
                    _ => {}
                }
            }
        }
    }

    #[track_caller]
    fn assert_said(&self, words: &str) {
        assert_eq!(
            self.log.matches(words).count(),
            1,
            "{words:?} in:\n{}",
            self.log
        );
    }
}
