use super::*;
use crate::job::machine::Claim;

#[test]
fn latecomers_get_15_s_and_join_the_open_round_later() {
    let mut job = Harness::new("abc", 2);
    job.beat("a", "first");
    job.pass(100);
    assert_eq!(job.log.matches("waiting for b, c to join").count(), 6);
    job.beat("b", "first");
    assert_eq!(job.wait_for_action(), 115);
    assert_eq!(
        job.take(),
        ['a', 'b'].map(|site| command(site, Command::Reserve))
    );
    job.accept_invitation("ab");
    job.assert_is_in_round_0();
    job.assert_said("going on without c, which did not join");
    job.assert_said("going on without");

    job.beat("c", "first");
    job.rejoin('c');
    assert_eq!(
        job.take().last(),
        Some(&Action::Assign { site: "c".into() })
    );
}

#[test]
fn the_wait_for_latecomers_ends_if_too_few_remain() {
    let mut job = Harness::new("abc", 2);
    job.beat("ab", "first");
    job.pass(10);
    job.tell("b", SiteEvent::LinkLost);
    job.pass(100);
    job.beat("b", "first");
    assert_eq!(job.wait_for_action(), 125);
}

#[test]
fn no_site_is_started_until_enough_hold_resources_at_once() {
    let mut job = Harness::new("ab", 2);
    job.beat("ab", "first");
    for second in 0..3 {
        assert_eq!(job.wait_for_action(), second);
        assert_eq!(
            job.take(),
            ['a', 'b'].map(|site| command(site, Command::Reserve))
        );
        job.reply("a", held());
        job.reply("b", refused("its GPU is busy", true));
        assert_eq!(
            job.take(),
            [command('a', Command::Release { token: token() })]
        );
        job.reply("a", CommandOutcome::Done);
    }
    job.assert_said("waiting for resources: b: its GPU is busy");
    job.pass(1);
    job.accept_invitation("ab");
    job.assert_is_in_round_0();
}

#[test]
fn a_site_that_can_never_have_the_resources_fails_the_job_only_if_it_is_needed() {
    for min_sites in [1, 2] {
        let mut job = Harness::new("ab", min_sites);
        job.beat("ab", "first");
        job.take();
        job.reply("b", refused("it has no GPU", false));
        job.reply("a", held());
        if min_sites == 2 {
            assert_eq!(
                job.actions,
                [command('a', Command::Release { token: token() })]
            );
            assert!(
                job.failure()
                    .ends_with("local/resources.json\nb: it has no GPU")
            );
        } else {
            job.reply("a", held());
            job.reply("a", CommandOutcome::Done);
            job.assert_is_in_round_0();
            job.assert_said("going on without b: it has no GPU");
        }
    }
}

#[test]
fn a_refused_deploy_or_start_fails_the_job_and_frees_the_hold() {
    for steps in [1, 2] {
        let mut job = Harness::new("a", 1);
        job.beat("a", "first");
        (0..steps).for_each(|_| job.reply("a", held()));
        job.take();
        job.reply("a", refused("no", false));
        assert_eq!(
            job.actions,
            [command('a', Command::Release { token: token() })]
        );
        assert_eq!(job.failure(), "the job could not start at a: no");
    }
}

#[test]
fn a_site_that_is_lost_while_it_starts_is_waited_for() {
    for steps in [1, 2] {
        let mut job = Harness::new("a", 1);
        job.beat("a", "first");
        (0..steps).for_each(|_| job.reply("a", held()));
        job.reply("a", refused("the site is shutting down", true));
        job.reply("a", CommandOutcome::Done);
        job.assert_is_in_round_0();
        job.rejoin('a');
        job.answer("a", 0);
        assert_eq!(job.averaged().unwrap(), "a");
    }
}

#[test]
fn a_site_whose_process_is_gone_is_not_waited_for() {
    let gone = SiteEvent::Gone {
        cause: "it has died".into(),
    };
    let mut job = Harness::new("ab", 1);
    job.tell("b", gone.clone());
    job.beat("a", "first");
    assert_eq!(job.take(), [command('a', Command::Reserve)]);
    job.accept_invitation("a");
    job.assert_said("going on without b: it has died");

    let mut job = Harness::new("ab", 2);
    job.tell("b", gone);
    assert_eq!(job.failure(), "the job could not start at b: it has died");
}

#[test]
fn the_wait_for_latecomers_ends_on_time_between_two_reminders() {
    let mut job = Harness::new("ab", 1);
    job.pass(20);
    job.beat("a", "first");
    job.pass(11);
    assert_eq!(job.log.matches("b").count(), 2, "{}", job.log);
    assert_eq!(job.wait_for_action(), 35);
}

#[test]
fn a_site_that_never_joined_is_waited_for_once_a_round_needs_it() {
    let mut job = Harness::new("ab", 1);
    job.beat("a", "first");
    job.pass(15);
    job.accept_invitation("a");
    job.tell("a", failed("its trainer crashed"));
    job.assert_said("round 0 lacks b");
}

#[test]
fn a_site_that_dies_while_it_is_asked_for_resources_is_named_as_the_cause() {
    let mut job = Harness::new("ab", 2);
    job.beat("ab", "first");
    job.tell(
        "b",
        SiteEvent::Gone {
            cause: "it has exited".into(),
        },
    );
    job.reply("a", held());
    job.reply("a", CommandOutcome::Done);
    job.take();
    job.wait_for_action();
    assert_eq!(job.failure(), "the job could not start at b: it has exited");
}

fn unapproved() -> CommandOutcome {
    CommandOutcome::Refused(Refusal::new(Code::AwaitsApproval, "not yet"))
}

#[test]
fn only_the_site_that_awaits_approval_is_asked_for_as_long_as_that_takes() {
    let mut job = Harness::new("ab", 2);
    job.beat("ab", "first");
    job.take();
    job.reply("a", held());
    job.reply("b", unapproved());
    assert_eq!(
        job.take(),
        [command('a', Command::Release { token: token() })]
    );
    job.reply("a", CommandOutcome::Done);
    while job.wait_for_action() < 3 * ABSENCE {
        assert_eq!(job.take(), [command('b', Command::Reserve)]);
        job.reply("b", unapproved());
    }
    job.assert_said("b is waiting for approval: not yet");
    assert!(job.machine.statuses()[1].awaited);
    job.reply("b", held());
    job.reply("b", CommandOutcome::Done);
    job.accept_invitation("ab");
    job.assert_is_in_round_0();
}

#[test]
fn a_site_that_is_not_needed_joins_once_it_has_approved() {
    let mut job = Harness::new("ab", 1);
    job.beat("ab", "first");
    job.reply("b", unapproved());
    assert!(!job.machine.statuses()[1].awaited);
    job.accept_invitation("a");
    job.assert_is_in_round_0();
    assert!(!job.machine.statuses()[1].awaited);
    for second in [1, 4, 7, 10] {
        assert!(job.wait_for_action() <= second);
        assert_eq!(job.take(), [command('b', Command::Reserve)]);
        job.reply("b", unapproved());
    }
    job.pass(2);
    job.rejoin('b');
    assert_eq!(
        job.take().last(),
        Some(&Action::Assign { site: "b".into() })
    );
}

#[test]
fn a_job_reserves_only_in_its_turn_and_claims_nothing_while_a_site_is_missing() {
    let mut job = Harness::new("ab", 2);
    job.is_first_in_line = false;
    job.beat("a", "first");
    assert_eq!(job.machine.claim(), Claim::Gathering);
    job.beat("b", "first");
    job.pass(3600);
    assert_eq!(job.machine.claim(), Claim::Resources);
    assert_eq!(job.take(), []);
    job.tell("b", SiteEvent::LinkLost);
    assert!(!job.machine.awaits_turn());
    job.is_first_in_line = true;
    job.beat("b", "first");
    assert_eq!(
        job.take(),
        ['a', 'b'].map(|it| command(it, Command::Reserve))
    );
}
