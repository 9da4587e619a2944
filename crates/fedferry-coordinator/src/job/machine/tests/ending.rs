use super::*;

/// A job whose one round has been committed with the results of `answering`.
fn after_last_round(answering: &str) -> Harness {
    let mut job = Harness::running("ab", 1, 1);
    job.answer(answering, 0);
    job.ask(answering);
    job.pass(15);
    job.commit();
    job.take();
    job
}

fn dismiss(site: char) -> Action {
    Action::Dismiss { site: site.into() }
}

#[test]
fn the_workflow_ends_before_any_site_is_told_or_waited_for() {
    let mut job = after_last_round("ab");
    assert_eq!(job.take(), []);
    job.work();
    assert_eq!(job.take(), [dismiss('a'), dismiss('b')]);
    job.tell("a", SiteEvent::JobDone);
    assert_eq!(job.take(), []);
    job.tell(
        "b",
        failed("the trainer exited with status 1 after its last task"),
    );
    assert_eq!(job.take(), [Action::End(Ok(()))]);
    job.assert_said("a has ended its trainer and freed its lease");
    job.assert_said("b: the trainer exited with status 1 after its last task");
}

#[test]
fn a_trainer_that_is_still_busy_is_aborted_at_once() {
    let mut job = after_last_round("a");
    job.work();
    assert_eq!(job.take(), [dismiss('a'), command('b', Command::Abort)]);
    job.assert_said("b is still busy with round 0");
    job.reply("b", CommandOutcome::Done);
    job.tell("a", SiteEvent::JobDone);
    assert_eq!(job.wait_for_action(), 15 + 15);
    assert_eq!(job.take(), [Action::End(Ok(()))]);
}

#[test]
fn a_site_that_does_not_end_is_aborted_after_90_s() {
    let mut job = after_last_round("ab");
    job.work();
    job.tell("a", SiteEvent::JobDone);
    job.take();
    assert_eq!(job.wait_for_action(), 15 + 90);
    assert_eq!(job.take(), [command('b', Command::Abort)]);
    job.assert_said("b has not said that its trainer has ended");
    job.reply("b", refused("no link", true));
    job.assert_said("cannot abort the job at b: no link");
    assert_eq!(job.take(), [Action::End(Ok(()))]);
}

#[test]
fn a_stop_cuts_the_wait_for_trainers_short_and_the_job_stays_finished() {
    let mut job = after_last_round("ab");
    job.work();
    job.take();
    job.handle(Event::Stop {
        cause: "interrupted".into(),
    });
    assert_eq!(
        job.take(),
        ['a', 'b'].map(|site| command(site, Command::Abort))
    );
    job.reply("ab", CommandOutcome::NotRunning);
    assert_eq!(job.take(), [Action::End(Ok(()))]);
}

#[test]
fn a_failed_job_waits_for_its_sites_to_report_but_for_no_longer_than_15_s() {
    for reporting in ["a", "ab"] {
        let mut job = Harness::running("ab", 2, 1);
        job.handle(Event::Stop {
            cause: "interrupted".into(),
        });
        job.reply("ab", CommandOutcome::Done);
        job.take();
        job.tell(reporting, failed("the server aborted it"));
        assert_eq!(
            job.wait_for_action(),
            if reporting == "ab" { 0 } else { 15 }
        );
        assert_eq!(
            job.take(),
            [Action::End(Err(crate::job::machine::JobError::Exchange {
                exchange: "round 0".into(),
                cause: "interrupted".into()
            }))]
        );
    }
}

#[test]
fn a_finished_job_that_was_killed_waits_for_its_sites_heartbeats() {
    for (may_have_leftovers, beating, ended) in [(false, "", 0), (true, "a", 15), (true, "ab", 0)] {
        let mut job = Harness::with(Study {
            may_have_leftovers,
            ..study("ab", 2, 0)
        });
        assert_eq!(job.take(), []);
        job.work();
        job.beat(beating, "first");
        assert_eq!(job.wait_for_action(), ended);
        assert_eq!(job.take(), [Action::End(Ok(()))]);
    }
}
