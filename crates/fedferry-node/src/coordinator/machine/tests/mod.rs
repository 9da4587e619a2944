//! The machine, under a stepped clock.

mod ending;
mod launch;
mod properties;
mod rounds;
mod secure;
mod studies;

use std::ops::Range;
use std::time::{Duration, Instant};

use super::{
    Action, Command, Event, Failure, Machine, Obstacle, Refusal, Reply, Settings, SiteEvent, Update,
};

use crate::coordinator::plan::{Plan, Progress, Sampling, Step, StepKind};

const ABSENCE: u64 = 600;

/// Plays the driver and the sites, whose names are single letters.
struct Harness {
    machine: Machine,
    began: Instant,
    now: Instant,
    /// Those that no test has taken yet.
    actions: Vec<Action>,
    /// Every notice so far, one a line.
    log: String,
    /// The step that was opened last.
    step: Step,
}

fn names(letters: &str) -> Vec<String> {
    letters.chars().map(String::from).collect()
}

fn settings(sites: &str, min_sites: usize, rounds: Range<u64>) -> Settings {
    Settings {
        sites: names(sites),
        sampling: Sampling {
            sites_per_round: sites.len(),
            seed: 0,
        },
        min_sites,
        min_of_all_sites: min_sites,
        plan: Plan {
            rounds: rounds.end,
            ..Plan::default()
        },
        progress: Progress {
            rounds_done: rounds.start,
            ..Progress::default()
        },
        grace: None,
        deadline: Duration::MAX,
        restarts: 0,
        is_secure: false,
        absence: Duration::from_secs(ABSENCE),
        may_have_leftovers: false,
    }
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

fn held() -> Reply {
    Reply::Held { token: token() }
}

fn refused(reason: &str, is_temporary: bool) -> Reply {
    Reply::Refused(Refusal {
        reason: reason.into(),
        obstacle: if is_temporary {
            Code::Busy
        } else {
            Code::NoResources
        },
    })
}

fn failed(cause: &str) -> SiteEvent {
    SiteEvent::JobFailed {
        cause: cause.into(),
    }
}

impl Harness {
    fn with(settings: Settings) -> Self {
        let now = Instant::now();
        let mut harness = Self {
            machine: Machine::new(now, settings),
            began: now,
            now,
            actions: Vec::new(),
            log: String::new(),
            step: Step::train(0),
        };
        harness.handle(Event::Tick);
        harness
    }

    /// A job of three rounds that no site has joined.
    fn new(sites: &str, min_sites: usize) -> Self {
        Self::with(settings(sites, min_sites, 0..3))
    }

    /// A job in which every site has been given the task of round 0.
    fn running(sites: &str, min_sites: usize, rounds: u64) -> Self {
        Self::started(settings(sites, min_sites, 0..rounds))
    }

    fn started(settings: Settings) -> Self {
        let sites = &settings.sites.concat();
        let mut job = Self::with(settings);
        job.beat(sites, "first");
        job.accept_invitation(sites);
        job.ask(sites);
        assert!(job.take().contains(&Action::Open(Step::train(0))));
        job
    }

    fn handle(&mut self, event: Event) {
        self.machine.handle(self.now, event);
        while let Some(action) = self.machine.poll_action() {
            if let Action::Open(step) = action {
                self.step = step;
            }
            match action {
                Action::Say(notice) => self.log += &format!("{notice}\n"),
                other => self.actions.push(other),
            }
        }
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
                instance: Some(instance.into()),
            },
        );
    }

    fn reply(&mut self, sites: &str, reply: Reply) {
        self.tell(sites, SiteEvent::Replied(reply));
    }

    /// Answers the commands to reserve, deploy and start.
    fn accept_invitation(&mut self, sites: &str) {
        for reply in [held(), held(), Reply::Done] {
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
            self.handle(Event::Result {
                site,
                step: Step::train(round),
                update: Update::Stored {
                    weight: Some(weight),
                },
            });
        }
    }

    fn answer(&mut self, sites: &str, round: u64) {
        self.answer_with(sites, round, 1.0);
    }

    fn refuse(&mut self, site: char) {
        self.handle(Event::UpdateRefused {
            site: site.into(),
            cause: "it holds a NaN".into(),
        });
    }

    fn commit(&mut self) {
        self.handle(Event::Averaged);
        self.handle(self.committed());
    }

    /// What the disk says once the open step is on it.
    fn committed(&self) -> Event {
        Event::Committed(Progress {
            rounds_done: self.step.round + 1,
            is_evaluated: self.step.kind != StepKind::Train,
            ..Progress::default()
        })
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

    /// Steps the clock to the next action, and returns the seconds since the job began.
    fn wait_for_action(&mut self) -> u64 {
        while self.actions.is_empty() {
            self.now = self
                .machine
                .next_deadline()
                .expect("it waits with no deadline");
            self.handle(Event::Tick);
        }
        (self.now - self.began).as_secs()
    }

    /// The sites whose updates are to be averaged, if that is among the actions. It takes them all.
    fn averaged(&mut self) -> Option<String> {
        self.take().into_iter().find_map(|action| match action {
            Action::Average { sites } => Some(sites.concat()),
            _ => None,
        })
    }

    /// Lets the sites that run be aborted, and returns why the job has failed.
    fn failure(&mut self) -> String {
        loop {
            let actions = self.take();
            assert!(!actions.is_empty(), "the job has not failed:\n{}", self.log);
            for action in actions {
                match action {
                    Action::Command { site, .. } => self.reply(&site, Reply::NotRunning),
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
