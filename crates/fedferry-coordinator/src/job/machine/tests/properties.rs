//! Random events in any order, and what must hold whatever they are.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;
use crate::job::machine::JobError;

const SITES: &str = "abcd";
const ROUNDS: u64 = 3;

#[derive(Debug, Clone)]
enum Move {
    /// Any one thing that the machine is waiting for happens, and goes well or not.
    Progress {
        which: Index,
        goes_well: bool,
    },
    Site(char, SiteEvent),
    /// A result that may be unasked for, repeated, late or early.
    Result {
        site: char,
        round: u64,
        weight: f64,
    },
    Pass(u64),
    Stop,
}

fn any_move() -> impl Strategy<Value = Move> {
    let site = || select(SITES.chars().collect::<Vec<_>>());
    let beat = |instance: &str| SiteEvent::Heartbeat {
        instance: instance.into(),
    };
    let usual = vec![beat("first"), SiteEvent::AskedForTask];
    let faults = vec![
        beat("second"),
        SiteEvent::Registered,
        SiteEvent::LinkLost,
        SiteEvent::Quit,
        SiteEvent::JobLost {
            cause: "lost".into(),
        },
    ];
    let endings = vec![
        failed("failed"),
        SiteEvent::JobDone,
        SiteEvent::Barred {
            cause: "barred".into(),
        },
        SiteEvent::Gone {
            cause: "gone".into(),
        },
    ];
    let weights = select(vec![1.0, 0.0, 1e308]);
    prop_oneof![
        600 => (any::<Index>(), prop::bool::weighted(0.93)).prop_map(|(which, goes_well)| Move::Progress { which, goes_well }),
        200 => (site(), select(usual)).prop_map(|(site, event)| Move::Site(site, event)),
        40 => (site(), select(faults)).prop_map(|(site, event)| Move::Site(site, event)),
        6 => (site(), select(endings)).prop_map(|(site, event)| Move::Site(site, event)),
        60 => (site(), 0..ROUNDS, weights).prop_map(|(site, round, weight)| Move::Result { site, round, weight }),
        60 => select(vec![1, 1, 1, 20, 20, 700]).prop_map(Move::Pass),
        1 => Just(Move::Stop),
    ]
}

/// Whether a site whose result was taken may be asked again.
fn may_withdraw(job: &Harness) -> bool {
    job.machine
        .exchange()
        .is_some_and(|it| it.terms.needs_presence)
}

/// What can be known of a job from outside the machine.
#[derive(Default)]
struct Watcher {
    quorum: usize,
    commands: BTreeMap<String, Command>,
    /// Sites whose latest word was a heartbeat on a link that still stands.
    linked: BTreeSet<String>,
    /// Of the open exchange: the weight of each result that was taken, and the sites that the workflow has refused.
    taken: BTreeMap<String, f64>,
    refused: BTreeSet<String>,
    repeats: u32,
    is_finished: bool,
    outcome: Option<Result<(), JobError>>,
}

impl Watcher {
    fn play(&mut self, job: &mut Harness, next: Move) {
        let event = match next {
            Move::Progress { which, goes_well } => {
                let awaited = self.awaited(job, goes_well);
                if awaited.is_empty() {
                    Event::Tick
                } else {
                    which.get(&awaited).clone()
                }
            }
            Move::Site(site, event) => Event::Site {
                site: site.into(),
                event,
            },
            Move::Result {
                site,
                round,
                weight,
            } => result(&site.to_string(), &format!("round {round}"), Some(weight)),
            Move::Pass(seconds) => {
                job.pass(seconds);
                Event::Tick
            }
            Move::Stop => Event::Stop {
                cause: "stop".into(),
            },
        };
        self.handle(job, event);
    }

    /// The events that live sites and the workflow owe the machine.
    fn awaited(&self, job: &Harness, goes_well: bool) -> Vec<Event> {
        let mut events = Vec::new();
        for (site, command) in &self.commands {
            let reply = match command {
                _ if !goes_well => refused("no", site.as_str() < "d"),
                Command::Reserve | Command::Deploy => held(),
                _ => CommandOutcome::Done,
            };
            events.push(Event::Site {
                site: site.clone(),
                event: SiteEvent::Replied(reply),
            });
        }
        let id = job.open_id();
        for site in self
            .linked
            .iter()
            .filter(|site| job.machine.awaited(site, &id).is_some())
        {
            events.push(result(
                site,
                &id,
                Some(if goes_well { 1.0 } else { f64::NAN }),
            ));
        }
        events.extend(match &job.owed {
            Some(Event::Close) if !goes_well => Some(Event::Refuse {
                site: job.counted[..1].into(),
                cause: "no".into(),
            }),
            other => other.clone(),
        });
        events
    }

    fn handle(&mut self, job: &mut Harness, event: Event) {
        self.note(job, &event);
        job.handle(event);
        for action in job.take() {
            assert_eq!(self.outcome, None, "{action:?} comes after the end");
            self.check(action, job);
        }
        if std::mem::take(&mut job.has_news) {
            self.check_counted(job);
        }
        let deadline = job.machine.next_deadline();
        assert!(
            deadline.is_none_or(|deadline| deadline > job.now),
            "a deadline that has passed would spin"
        );
        let has_way_on = deadline.is_some() || !self.awaited(job, true).is_empty();
        assert!(
            has_way_on || self.outcome.is_some(),
            "it hangs:\n{}",
            job.log
        );
    }

    fn note(&mut self, job: &mut Harness, event: &Event) {
        if !matches!(
            event,
            Event::Site { .. } | Event::Result { .. } | Event::Tick | Event::Stop { .. }
        ) {
            job.owed = None;
        }
        match event {
            Event::Site { site, event } => match event {
                SiteEvent::Heartbeat { .. } => drop(self.linked.insert(site.clone())),
                SiteEvent::LinkLost
                | SiteEvent::Quit
                | SiteEvent::Registered
                | SiteEvent::Barred { .. } => {
                    self.linked.remove(site);
                }
                SiteEvent::Replied(_) | SiteEvent::Gone { .. } => drop(self.commands.remove(site)),
                _ => {}
            },
            Event::Result {
                site,
                id,
                result: Ok(usable),
            } if job.machine.awaited(site, id).is_some() => {
                let earlier = self.taken.insert(site.clone(), usable.weight.unwrap());
                assert!(
                    earlier.is_none() || may_withdraw(job),
                    "{site} is counted twice"
                );
            }
            Event::Refuse { site, .. } => drop(self.refused.insert(site.clone())),
            Event::Open(exchange) => {
                self.taken.clear();
                self.refused.clear();
                self.repeats += u32::from(exchange.id.ends_with("again"));
            }
            Event::Finish => self.is_finished = true,
            _ => {}
        }
    }

    fn check(&mut self, action: Action, job: &Harness) {
        match action {
            Action::Command { site, command } => {
                assert_eq!(
                    self.commands.insert(site, command),
                    None,
                    "two commands at once"
                )
            }
            Action::Assign { site } => {
                assert!(
                    !self.taken.contains_key(&site) || may_withdraw(job),
                    "{site} is asked again"
                )
            }
            Action::End(outcome) => {
                assert!(outcome.is_err() || (self.is_finished && job.steps.is_empty()));
                self.outcome = Some(outcome);
            }
            _ => {}
        }
    }

    fn check_counted(&self, job: &Harness) {
        let sites = set(&job.counted);
        assert!(sites.len() >= self.quorum, "{sites:?} are too few");
        assert!(sites.is_disjoint(&self.refused));
        let total: f64 = sites.iter().map(|site| self.taken[site]).sum();
        assert!(
            (1.0..=4.0).contains(&total),
            "the weights add up to {total}"
        );
        let is_release = |it: &&Exchange<()>| it.terms.ends_at_loss == Some(Loss::BeforeAnswer);
        if let Some(exchange) = job.machine.exchange().filter(is_release) {
            assert_eq!(sites, exchange.sites, "a sum lacks a seed");
            assert!(sites.len() >= 3);
        }
    }

    /// From any state, the job ends if every site comes and all goes well from now on.
    fn finish(&mut self, job: &mut Harness) {
        for _ in 0..1000 {
            for site in SITES.chars() {
                self.play(
                    job,
                    Move::Site(
                        site,
                        SiteEvent::Heartbeat {
                            instance: "last".into(),
                        },
                    ),
                );
            }
            match self.awaited(job, true).pop() {
                _ if self.outcome.is_some() => return,
                Some(event) => self.handle(job, event),
                None => self.play(job, Move::Pass(20)),
            }
        }
        panic!("the job does not end:\n{}", job.log);
    }
}

#[test]
fn it_never_hangs_never_counts_a_site_twice_and_never_closes_with_too_few() {
    let config = ProptestConfig {
        cases: 600,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let finished = std::cell::Cell::new(0);
    let repeats = std::cell::Cell::new(0);
    proptest!(config, |(quorum in 1..=SITES.len(), kind in 0..3, moves in prop::collection::vec(any_move(), 0..200))| {
        let mut study = study(SITES, quorum, ROUNDS);
        if kind == 1 {
            study.drawn = &SITES[..quorum.max(3)];
            study.evaluates = true;
            study.close.grace = Some(Duration::MAX);
            study.close.deadline = Duration::from_secs(1000);
            study.restarts = 1;
        } else if kind == 2 {
            study.is_secure = true;
            study.close.quorum = quorum.max(3);
        }
        let mut watcher = Watcher { quorum: study.close.quorum, ..Watcher::default() };
        let mut job = Harness::with(study);
        for next in moves {
            watcher.play(&mut job, next);
        }
        watcher.finish(&mut job);
        finished.set(finished.get() + u32::from(watcher.outcome == Some(Ok(()))));
        repeats.set(repeats.get() + watcher.repeats);
    });
    // Both ways of ending must be common, and so must a lost roster, or the cases would not reach the rules.
    assert!(
        (150..500).contains(&finished.get()),
        "{finished:?} of 600 jobs finished"
    );
    assert!(
        repeats.get() >= 10,
        "{repeats:?} secure steps were repeated"
    );
}
