//! Sampling, evaluation, `grace`, `deadline` and `restarts`.

use super::*;

fn assigned(job: &mut Harness) -> String {
    let sites = job.take().into_iter().filter_map(|action| match action {
        Action::Assign { site } => Some(site),
        _ => None,
    });
    sites.collect()
}

/// A job of one round.
fn closing(sites: &'static str, quorum: usize, grace: Duration, deadline: Duration) -> Harness {
    let close = CloseRule {
        quorum,
        grace: Some(grace),
        deadline,
    };
    Harness::started(Study {
        close,
        ..study(sites, quorum, 1)
    })
}

#[test]
fn only_the_drawn_sites_train_and_then_all_evaluate() {
    let drawn = "cd";
    let mut job = Harness::started(Study {
        drawn,
        evaluates: true,
        ..study("abcd", 2, 1)
    });
    job.answer("abcd", 0);
    assert_eq!(job.averaged().unwrap(), drawn);
    job.ask(drawn);
    job.commit();
    assert_eq!(assigned(&mut job), "abcd");
    assert!(!job.log.contains("left out"), "{}", job.log);

    job.answer("d", 0); // a repeated result is no score
    for site in names("abc") {
        job.handle(result(&site, "the evaluation", Some(1.0)));
    }
    job.pass(100);
    assert_eq!(job.averaged(), None);
    job.tell("d", failed("it crashed"));
    assert_eq!(job.failure(), "the evaluation failed: d: it crashed");
}

#[test]
fn the_job_s_grace_replaces_the_usual_one() {
    for seconds in [0, 120] {
        let mut job = closing("ab", 1, Duration::from_secs(seconds), Duration::MAX);
        job.pass(1000);
        job.answer("a", 0);
        assert_eq!(job.wait_for_action(), 1000 + seconds);
        assert_eq!(job.averaged().unwrap(), "a");
    }
}

#[test]
fn an_endless_grace_waits_for_healthy_sites_only() {
    let mut job = closing("ab", 1, Duration::MAX, Duration::MAX);
    job.answer("a", 0);
    assert_eq!((job.machine.next_deadline(), job.averaged()), (None, None));
    job.tell("b", SiteEvent::LinkLost);
    assert_eq!(job.averaged().unwrap(), "a");
}

#[test]
fn at_its_deadline_a_step_closes_with_enough_or_names_whom_it_lacks() {
    for min_sites in [1, 2] {
        let mut job = closing("abc", min_sites, Duration::MAX, Duration::from_secs(60));
        job.answer("a", 0);
        job.tell("c", SiteEvent::LinkLost);
        job.take();
        assert_eq!(job.wait_for_action(), 60);
        if min_sites == 1 {
            assert_eq!(job.averaged().unwrap(), "a");
        } else {
            let lacking = "b: its result is late\nand c: its link is down";
            assert_eq!(
                job.failure(),
                format!("round 0 failed: its deadline of 60s has passed, and it lacks {lacking}")
            );
        }
    }
}

#[test]
fn a_failed_trainer_is_started_and_asked_again_as_often_as_the_job_allows() {
    for min_sites in [1, 2] {
        let mut job = Harness::started(Study {
            restarts: 2,
            ..study("ab", min_sites, 1)
        });
        job.answer("a", 0);
        for number in 1..=2 {
            job.tell("b", failed("it crashed"));
            job.assert_said(&format!(
                "the trainer of b is started again ({number} of 2), since it crashed"
            ));
            job.rejoin('b');
            assert_eq!(assigned(&mut job), "b");
        }
        job.tell("b", failed("it crashed for good"));
        if min_sites == 1 {
            assert_eq!(job.averaged().unwrap(), "a");
        } else {
            assert_eq!(job.failure(), "round 0 failed: b: it crashed for good");
        }
    }
}

#[test]
fn the_view_says_what_each_site_does_and_whom_the_job_waits_for() {
    let view = |job: &Harness| -> Vec<String> {
        let statuses = job.machine.statuses();
        statuses
            .iter()
            .map(|site| site.describe() + if site.awaited { " *" } else { "" })
            .collect()
    };
    let mut job = Harness::new("abc", 2);
    job.beat("a", "first");
    assert_eq!(
        view(&job),
        [
            "ready",
            "away: it has not joined *",
            "away: it has not joined *"
        ]
    );
    job.beat("bc", "first");
    job.reply("a", held());
    job.reply("bc", refused("its GPU is busy", true));
    assert_eq!(view(&job)[2], "waiting for resources: its GPU is busy *");

    let mut job = Harness::running("abcd", 2, 2);
    job.answer("a", 0);
    job.tell("c", SiteEvent::LinkLost);
    job.tell("d", failed("it crashed\nand printed this"));
    assert_eq!(
        view(&job),
        [
            "done",
            "training *",
            "away: its link is down *",
            "failed: it crashed"
        ]
    );
    job.beat("c", "first");
    job.answer("c", 0);
    job.pass(15);
    job.commit();
    job.ask("ac");
    assert_eq!(
        view(&job)[..2],
        ["training *", "training: it is still busy with round 0 *"]
    );
}

#[test]
fn a_job_waits_for_a_site_without_which_a_later_step_would_fail() {
    for (drawn, evaluates, starts) in [
        ("cd", false, true),
        ("ad", false, false),
        ("cd", true, false),
    ] {
        let mut job = Harness::with(Study {
            drawn,
            evaluates,
            ..study("abcd", 2, 2)
        });
        job.beat("bcd", "first");
        job.pass(20);
        assert_eq!(job.take().contains(&command('b', Command::Reserve)), starts);
        if !starts {
            job.assert_said("waiting for a to join");
            job.beat("a", "first");
            assert!(job.take().contains(&command('b', Command::Reserve)));
        }
    }
}
