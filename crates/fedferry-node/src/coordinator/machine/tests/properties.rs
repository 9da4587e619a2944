//! Random events in any order, and what must hold whatever they are.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::*;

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
        instance: Some(instance.into()),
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

/// What a driver knows from the machine's actions alone.
#[derive(Default)]
struct Watcher {
    min_sites: usize,
    commands: BTreeMap<String, Command>,
    /// What answers the disk work that is under way.
    disk: Option<Event>,
    /// Sites whose latest word was a heartbeat on a link that still stands.
    linked: BTreeSet<String>,
    /// Of the open step: the weight of each accepted result, and the sites that averaging has refused.
    accepted: BTreeMap<String, f64>,
    refused: BTreeSet<String>,
    averaging: Vec<String>,
    committed: u64,
    is_published: bool,
    outcome: Option<Result<(), Failure>>,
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
            } => Event::Result {
                site: site.into(),
                step: Step::train(round),
                update: Update::Stored {
                    weight: Some(weight),
                },
            },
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

    /// The events that live sites and the disk owe the machine.
    fn awaited(&self, job: &Harness, goes_well: bool) -> Vec<Event> {
        let mut events = Vec::new();
        for (site, command) in &self.commands {
            let reply = match command {
                _ if !goes_well => refused("no", site.as_str() < "d"),
                Command::Reserve | Command::Deploy => held(),
                _ => Reply::Done,
            };
            events.push(Event::Site {
                site: site.clone(),
                event: SiteEvent::Replied(reply),
            });
        }
        for site in self
            .linked
            .iter()
            .filter(|site| job.machine.awaits(site, job.step))
        {
            let weight = if goes_well { 1.0 } else { f64::NAN };
            events.push(Event::Result {
                site: site.clone(),
                step: job.step,
                update: Update::Stored {
                    weight: Some(weight),
                },
            });
        }
        events.extend(match &self.disk {
            Some(Event::Averaged) if !goes_well => Some(Event::UpdateRefused {
                site: self.averaging[0].clone(),
                cause: "no".into(),
            }),
            other => other.clone(),
        });
        events
    }

    fn handle(&mut self, job: &mut Harness, event: Event) {
        self.note(&event);
        job.handle(event.clone());
        for action in job.take() {
            assert_eq!(self.outcome, None, "{action:?} comes after the end");
            self.check(action, &event, job);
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

    fn note(&mut self, event: &Event) {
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
            Event::UpdateRefused { site, .. } => {
                self.refused.insert(site.clone());
                self.disk = None;
            }
            Event::Averaged | Event::Committed(_) | Event::Published => self.disk = None,
            _ => {}
        }
    }

    fn check(&mut self, action: Action, cause: &Event, job: &Harness) {
        match action {
            Action::Command { site, command } => {
                assert_eq!(
                    self.commands.insert(site, command),
                    None,
                    "two commands at once"
                )
            }
            Action::Open(step) => {
                assert_eq!(
                    step.round + u64::from(step.kind != StepKind::Train),
                    self.committed
                );
                self.accepted.clear();
                self.refused.clear();
            }
            Action::Assign { site } => {
                assert!(!self.accepted.contains_key(&site), "{site} is asked again")
            }
            Action::Accept { site } => {
                let Event::Result {
                    step,
                    update:
                        Update::Stored {
                            weight: Some(weight),
                        },
                    ..
                } = cause
                else {
                    panic!("{cause:?} is no result")
                };
                assert_eq!(*step, job.step);
                assert_eq!(
                    self.accepted.insert(site, *weight),
                    None,
                    "a site is counted twice"
                );
            }
            Action::Average { sites } => {
                assert!(
                    sites.is_sorted_by(|a, b| a < b),
                    "a site is counted twice in {sites:?}"
                );
                assert!(sites.len() >= self.min_sites, "{sites:?} are too few");
                assert!(sites.iter().all(|site| !self.refused.contains(site)));
                let total: f64 = sites.iter().map(|site| self.accepted[site]).sum();
                assert!(
                    (1.0..=4.0).contains(&total),
                    "the weights add up to {total}"
                );
                assert!(self.disk.replace(Event::Averaged).is_none());
                self.averaging = sites;
            }
            Action::Commit { sites } => {
                assert_eq!(sites, self.averaging);
                self.committed += u64::from(job.step.kind == StepKind::Train);
                self.disk = Some(job.committed());
            }
            Action::Publish => {
                assert_eq!(self.committed, ROUNDS);
                self.is_published = true;
                self.disk = Some(Event::Published);
            }
            Action::End(outcome) => {
                assert!(outcome.is_err() || self.is_published);
                self.outcome = Some(outcome);
            }
            _ => {}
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
                            instance: Some("last".into()),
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
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    };
    let finished = std::cell::Cell::new(0);
    proptest!(config, |(min_sites in 1..=SITES.len(), is_study: bool, moves in prop::collection::vec(any_move(), 0..200))| {
        let mut settings = settings(SITES, min_sites, 0..ROUNDS);
        if is_study {
            settings.sampling.sites_per_round = min_sites.max(3);
            settings.plan.evaluate_every = Some(2);
            settings.grace = Some(Duration::MAX);
            settings.deadline = Duration::from_secs(1000);
            settings.restarts = 1;
        }
        let mut job = Harness::with(settings);
        let mut watcher = Watcher { min_sites, ..Watcher::default() };
        for next in moves {
            watcher.play(&mut job, next);
        }
        watcher.finish(&mut job);
        finished.set(finished.get() + u32::from(watcher.outcome == Some(Ok(()))));
    });
    // Both ways of ending must be common, or the cases would not reach the rules.
    assert!(
        (100..350).contains(&finished.get()),
        "{finished:?} of 400 jobs finished"
    );
}
