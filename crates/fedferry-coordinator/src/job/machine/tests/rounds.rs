use super::*;

#[test]
fn a_round_closes_as_soon_as_every_site_has_answered() {
    let mut job = Harness::running("abc", 2, 2);
    job.answer("cb", 0);
    job.ask("c");
    assert_eq!(job.averaged(), None);
    job.answer("a", 0);
    assert_eq!(job.averaged().unwrap(), "abc");
    job.commit();
    assert_eq!(job.open_id(), "round 1");
    assert_eq!(job.take(), [Action::Assign { site: "c".into() }]);
}

#[test]
fn late_sites_get_as_long_again_as_the_round_has_taken_and_at_least_15_s() {
    for (first_result, closed) in [(0, 15), (10, 25), (100, 200)] {
        let mut job = Harness::running("ab", 1, 1);
        job.pass(first_result);
        job.answer("a", 0);
        assert_eq!(job.averaged(), None);
        assert_eq!(job.wait_for_action(), closed);
        assert_eq!(job.averaged().unwrap(), "a");
        job.commit();
        job.assert_said("left out b: its result is late");
    }
}

#[test]
fn with_too_few_results_a_running_site_is_waited_for_without_limit() {
    let mut job = Harness::running("ab", 2, 1);
    job.answer("a", 0);
    assert_eq!(job.machine.next_deadline(), None);
}

#[test]
fn refused_updates_do_not_start_the_wait_for_late_sites_afresh() {
    let mut job = Harness::running("abcd", 1, 1);
    job.answer("abc", 0);
    job.take();
    assert_eq!(job.wait_for_action(), 15);
    assert_eq!(job.averaged().unwrap(), "abc");
    job.refuse('a');
    assert_eq!(job.averaged().unwrap(), "bc");
    job.refuse('b');
    assert_eq!(job.averaged().unwrap(), "c");
    job.commit();
    job.assert_said("left out b: its update is refused: it holds a NaN");
    assert!(!job.log.contains("waiting for other sites"));
}

#[test]
fn a_refusal_that_leaves_too_few_keeps_the_round_open() {
    let mut job = Harness::running("ab", 1, 1);
    job.answer("a", 0);
    job.pass(15);
    job.take();
    job.refuse('a');
    job.assert_said("the update of a is refused; waiting for other sites");
    job.pass(1000);
    job.answer("ab", 0);
    assert_eq!(job.averaged().unwrap(), "b");
    job.refuse('b');
    let cause = "its update is refused: it holds a NaN";
    assert_eq!(
        job.failure(),
        format!("round 0 failed: a: {cause}\nb: {cause}")
    );
}

#[test]
fn a_site_that_is_busy_with_an_older_task_is_not_waited_for_until_it_asks_again() {
    let mut job = Harness::running("ab", 1, 3);
    job.answer("a", 0);
    job.pass(15);
    job.commit();
    job.take();
    job.ask("a");
    job.answer("b", 0);
    job.answer("a", 1);
    assert_eq!(job.averaged().unwrap(), "a");
    job.commit();
    job.assert_said("left out b: it is still busy with round 0");

    job.ask("ab");
    job.answer("a", 2);
    assert_eq!(job.averaged(), None);
}

#[test]
fn a_site_with_no_link_is_not_waited_for_once_enough_are_in() {
    let mut job = Harness::running("ab", 1, 1);
    job.answer("a", 0);
    job.tell("b", SiteEvent::LinkLost);
    assert_eq!(job.averaged().unwrap(), "a");
    job.commit();
    job.assert_said("left out b: its link is down");
}

#[test]
fn an_unusable_update_costs_its_site_that_round_and_no_more() {
    let weights = [1e308, 1e-320, -1.0, f64::NAN, f64::INFINITY];
    let too_large = Event::Result {
        site: "b".into(),
        id: "round 0".into(),
        result: Err("it is too large".into()),
    };
    let weighted = weights.map(|weight| result("b", "round 0", Some(weight)));
    for update in weighted.into_iter().chain([too_large]) {
        let mut job = Harness::running("abc", 2, 2);
        job.handle(update);
        job.answer("ac", 0);
        assert_eq!(job.averaged().unwrap(), "ac");
        job.commit();
        job.assert_said("left out b: its update is refused");
        job.ask("abc");
        job.answer("abc", 1);
        assert_eq!(job.averaged().unwrap(), "abc");
    }
}

#[test]
fn updates_that_all_weigh_nothing_are_not_enough() {
    for (weight, is_saved) in [(2.0, true), (0.0, false)] {
        let mut job = Harness::running("ab", 1, 1);
        job.answer_with("a", 0, 0.0);
        job.pass(1000);
        assert_eq!(job.averaged(), None);
        job.answer_with("b", 0, weight);
        if is_saved {
            assert_eq!(job.averaged().unwrap(), "ab");
        } else {
            assert!(job.failure().contains("the weights add up to 0"));
        }
    }
}

#[test]
fn a_result_that_is_sent_twice_or_too_late_is_not_accepted() {
    let mut job = Harness::running("abc", 1, 2);
    job.answer("aa", 0);
    job.answer("b", 1);
    assert_eq!(
        [("a", 0), ("b", 0), ("b", 1), ("z", 0)].map(|(site, round)| job
            .machine
            .awaited(site, &format!("round {round}"))
            .is_some()),
        [false, true, false, false]
    );
    job.pass(15);
    assert_eq!(job.averaged().unwrap(), "a");
    job.work();
    assert!(job.machine.awaited("b", "round 0").is_none());
}

#[test]
fn models_on_their_way_to_late_sites_are_cancelled_when_the_round_closes() {
    let mut job = Harness::running("ab", 1, 1);
    job.answer("a", 0);
    job.pass(15);
    job.take();
    job.work();
    assert_eq!(job.take(), [Action::CancelSend { site: "b".into() }]);
}

#[test]
fn two_sites_may_be_restarted_in_one_round() {
    let mut job = Harness::running("abc", 2, 1);
    job.answer("c", 0);
    job.tell("a", SiteEvent::Quit);
    job.assert_said("a has left the job: it has shut down");
    job.tell("a", SiteEvent::Registered);
    job.beat("a", "second");
    job.rejoin('a');
    let actions = job.take();
    assert!(actions.contains(&Action::ForgetMetrics {
        site: "a".into(),
        is_done: false
    }));
    assert_eq!(actions.last(), Some(&Action::Assign { site: "a".into() }));

    job.tell(
        "b",
        SiteEvent::JobLost {
            cause: "the site was killed".into(),
        },
    );
    job.answer("a", 0);
    assert_eq!(job.averaged().unwrap(), "ac");
}

#[test]
fn a_job_survives_a_restart_when_all_sites_are_required_and_says_whom_it_waits_for() {
    let mut job = Harness::running("ab", 2, 1);
    job.answer("a", 0);
    job.beat("b", "second");
    assert!(!job.machine.is_in_job("b") && job.machine.is_in_job("a"));
    job.rejoin('b');
    job.assert_said("round 0 lacks b: it was restarted; waiting up to 600s for it to come back");
    job.answer("b", 0);
    assert_eq!(job.averaged().unwrap(), "ab");
}

#[test]
fn a_site_that_restarts_after_its_result_keeps_that_and_its_metrics() {
    let mut job = Harness::running("ab", 2, 2);
    job.answer("a", 0);
    job.beat("a", "second");
    job.rejoin('a');
    let actions = job.take();
    assert!(actions.contains(&Action::ForgetMetrics {
        site: "a".into(),
        is_done: true
    }));
    assert!(!actions.contains(&Action::Assign { site: "a".into() }));
    job.answer("b", 0);
    assert_eq!(job.averaged().unwrap(), "ab");
}

#[test]
fn an_absent_site_is_waited_for_up_to_the_limit() {
    for (event, cause) in [
        (SiteEvent::Quit, "it has shut down"),
        (SiteEvent::LinkLost, "it had no link for 600s"),
    ] {
        let mut job = Harness::running("ab", 2, 1);
        job.pass(7);
        job.tell("b", event.clone());
        job.pass(100);
        job.tell("b", event);
        assert_eq!(job.wait_for_action(), 7 + ABSENCE);
        assert_eq!(job.failure(), format!("round 0 failed: b: {cause}"));
    }
}

#[test]
fn a_link_that_comes_back_costs_nothing() {
    let mut job = Harness::running("a", 1, 1);
    job.tell("a", SiteEvent::LinkLost);
    job.assert_said("the link to a is down; waiting up to 600s for it");
    job.pass(ABSENCE - 1);
    job.beat("a", "first");
    job.pass(10 * ABSENCE);
    job.ask("a");
    assert_eq!(job.take(), [Action::Assign { site: "a".into() }]);
}

#[test]
fn a_site_that_was_given_up_is_told_so_when_it_asks() {
    let mut job = Harness::running("ab", 1, 1);
    job.tell("b", SiteEvent::LinkLost);
    job.pass(ABSENCE);
    job.ask("b");
    assert_eq!(job.take(), [Action::Dismiss { site: "b".into() }]);
}

#[test]
fn a_failed_trainer_s_site_rejoins_once_it_is_restarted_and_no_sooner() {
    let by_new_instance: fn(&mut Harness) = |job| job.beat("b", "second");
    let by_new_token: fn(&mut Harness) = |job| {
        job.tell("b", SiteEvent::Registered);
        job.beat("b", "first");
    };
    for restart in [by_new_instance, by_new_token] {
        let mut job = Harness::running("ab", 1, 1);
        job.tell("b", failed("the trainer crashed"));
        job.tell("b", SiteEvent::LinkLost);
        job.beat("b", "first");
        job.pass(10 * ABSENCE);
        assert_eq!(job.take(), []);
        restart(&mut job);
        job.rejoin('b');
        job.answer("ab", 0);
        assert_eq!(job.averaged().unwrap(), "ab");
    }
}

#[test]
fn a_failed_trainer_that_is_needed_fails_the_job_at_once_with_its_first_cause() {
    let mut job = Harness::running("abc", 3, 1);
    job.answer("a", 0);
    job.tell("b", failed("the trainer crashed"));
    job.tell("b", SiteEvent::Quit);
    assert_eq!(job.failure(), "round 0 failed: b: the trainer crashed");
    assert!(!job.log.contains("has left"));
}

#[test]
fn invitations_that_fail_come_ever_more_slowly_until_the_site_is_restarted() {
    let mut job = Harness::running("ab", 1, 1);
    job.beat("b", "second");
    let mut times = Vec::new();
    for _ in 0..12 {
        times.push(job.wait_for_action());
        assert_eq!(job.take(), [command('b', Command::Reserve)]);
        job.reply("b", refused("its GPU is busy", true));
    }
    assert_eq!(times, [0, 1, 3, 7, 15, 31, 63, 127, 255, 511, 811, 1111]);
    job.assert_said("b cannot join yet: its GPU is busy; next attempt in 1s");
    job.beat("b", "third");
    job.rejoin('b');
}

#[test]
fn a_site_whose_process_is_gone_fails_the_job_only_if_it_is_needed() {
    for min_sites in [1, 2] {
        let mut job = Harness::running("ab", min_sites, 1);
        job.answer("a", 0);
        job.tell(
            "b",
            SiteEvent::Gone {
                cause: "it has died".into(),
            },
        );
        if min_sites == 1 {
            assert_eq!(job.averaged().unwrap(), "a");
            job.assert_said("b has left the job: it has died");
        } else {
            assert_eq!(job.failure(), "round 0 failed: b: it has died");
        }
    }
}

#[test]
fn the_coordinator_s_own_failure_stops_the_job_and_blames_no_site() {
    let mut job = Harness::running("ab", 1, 1);
    job.handle(Event::Stop {
        cause: "the disk is full".into(),
    });
    job.tell("a", failed("cannot return the result"));
    assert!(
        job.actions
            .contains(&Action::CancelSend { site: "b".into() })
    );
    assert_eq!(job.failure(), "round 0 failed: the disk is full");
    assert!(!job.log.contains("left"), "{}", job.log);
}

#[test]
fn a_site_that_comes_back_after_the_limit_is_counted_on_again() {
    let mut job = Harness::running("abc", 2, 1);
    job.tell("c", SiteEvent::Quit);
    job.pass(ABSENCE + 60);
    job.beat("c", "second");
    job.tell("b", failed("its trainer crashed"));
    job.rejoin('c');
    job.answer("ac", 0);
    assert_eq!(job.averaged().unwrap(), "ac");
}

#[test]
fn a_site_that_keeps_refusing_holds_a_round_for_one_more_wait_and_gives_its_reason() {
    let mut job = Harness::running("ab", 2, 1);
    job.tell("b", SiteEvent::Quit);
    job.pass(100);
    job.beat("b", "second");
    job.pass(1);
    job.reply("b", refused("it has no GPU", false));
    for _ in 0..3 {
        job.tell("b", SiteEvent::LinkLost);
        job.beat("b", "second");
        job.tell("b", SiteEvent::LinkLost);
        job.pass(100);
    }
    job.reply("b", refused("it has no GPU", false));
    job.take();
    assert_eq!(job.wait_for_action(), 100 + ABSENCE);
    assert_eq!(job.failure(), "round 0 failed: b: it has no GPU");
}

#[test]
fn a_failed_site_is_counted_on_from_the_moment_that_it_registers_again() {
    let mut job = Harness::running("ab", 1, 1);
    job.tell("b", failed("its trainer crashed"));
    job.tell("b", SiteEvent::Registered);
    job.tell("a", failed("its trainer crashed"));
    job.assert_said("round 0 lacks b");
}

#[test]
fn a_barred_site_s_update_does_not_count_and_it_is_not_waited_for() {
    let barred = || SiteEvent::Barred {
        cause: "revoked".into(),
    };
    let mut job = Harness::running("abc", 2, 3);
    job.answer("a", 0);
    job.tell("a", barred());
    job.answer("bc", 0);
    assert_eq!(job.averaged().as_deref(), Some("bc"));
    job.commit();
    job.tell("b", barred());
    assert!(job.failure().contains("b: revoked"));
}

#[test]
fn a_result_without_a_weight_counts_only_among_its_like_whenever_it_comes() {
    for (weights, averaged) in [
        ([None, None, None], "abc"),
        ([None, Some(5.0), Some(5.0)], "bc"),
        ([Some(5.0), Some(5.0), None], "ab"),
    ] {
        let mut job = Harness::running("abc", 2, 1);
        for (site, weight) in names("abc").into_iter().zip(weights) {
            job.handle(result(&site, "round 0", weight));
        }
        assert_eq!(job.averaged().unwrap(), averaged);
    }
}
