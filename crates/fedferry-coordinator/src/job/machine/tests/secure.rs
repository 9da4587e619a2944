//! Rounds with secure aggregation.

use super::*;

fn secure(sites: &'static str, quorum: usize) -> Harness {
    Harness::started(Study {
        is_secure: true,
        ..study(sites, quorum, 2)
    })
}

impl Harness {
    fn announce(&mut self, sites: &str, weight: f64, required: &str) {
        for site in names(sites) {
            let usable = Usable {
                weight: Some(weight),
                required: (!required.is_empty()).then(|| sum_of(set(required))),
                payload: site.clone(),
            };
            self.handle(Event::Result {
                site,
                id: self.open_id(),
                result: Ok(usable),
            });
        }
    }

    fn send_masked(&mut self, sites: &str) {
        for site in names(sites) {
            self.handle(result(&site, &self.open_id(), None));
        }
    }

    /// Sends it, if the announcements are enough.
    fn roster(&mut self) -> Option<String> {
        self.averaged().inspect(|_| self.commit())
    }
}

#[test]
fn a_site_that_is_lost_before_the_roster_costs_nothing() {
    let mut job = secure("abcde", 3);
    job.announce("abcd", 1.0, "");
    job.tell("d", SiteEvent::LinkLost);
    assert_eq!(job.roster(), None);
    job.tell("e", SiteEvent::Quit);
    assert_eq!(job.roster().unwrap(), "abc");
    job.send_masked("ab");
    job.pass(10 * ABSENCE);
    assert_eq!(job.averaged(), None);
    job.send_masked("c");
    assert_eq!(job.averaged().unwrap(), "abc");
}

#[test]
fn a_site_that_is_lost_before_the_release_is_not_waited_for() {
    let after_roster = || {
        let mut job = secure("abcd", 3);
        job.announce("abcd", 1.0, "");
        assert_eq!(job.roster().unwrap(), "abcd");
        job
    };
    let mut job = after_roster();
    job.send_masked("abc");
    job.pass(10 * ABSENCE);
    assert_eq!(job.averaged(), None);
    job.tell("d", SiteEvent::LinkLost);
    assert_eq!(job.roster().unwrap(), "abc");
    assert_eq!(job.open_id(), "round 0 masked again");

    // Its upload is whole, but its seed has gone with it.
    let mut job = after_roster();
    job.send_masked("d");
    job.tell("d", SiteEvent::Quit);
    job.work();
    job.announce("abc", 1.0, "");
    assert_eq!(job.roster().unwrap(), "abc");
}

#[test]
fn a_site_that_is_lost_amid_the_release_is_waited_for_and_never_replaced() {
    for comes_back in [true, false] {
        let mut job = secure("abcde", 3);
        job.announce("abcd", 1.0, "");
        job.pass(15);
        assert_eq!(job.roster().unwrap(), "abcd");
        job.send_masked("abcd");
        job.commit();
        job.send_masked("a");
        job.tell("d", SiteEvent::Quit);
        job.work();
        assert_eq!(job.open_id(), "round 0 masked released again");
        job.announce("a", 1.0, "abcd");
        job.announce("bce", 1.0, "");
        job.pass(ABSENCE / 2);
        assert_eq!(job.roster(), None);
        if comes_back {
            job.beat("d", "second");
            job.rejoin('d');
            job.announce("d", 1.0, "");
            assert_eq!(job.roster().unwrap(), "abcd");
        } else {
            job.pass(ABSENCE / 2);
            let failure = job.failure();
            assert!(
                failure.contains("d: it has shut down") && failure.contains("reveal"),
                "{failure}"
            );
        }
    }
}

#[test]
fn a_round_keeps_to_the_sites_of_an_earlier_sum_or_fails() {
    let mut job = secure("abcde", 3);
    job.announce("e", 1.0, "");
    job.announce("abc", 1.0, "abcd");
    job.pass(10 * ABSENCE);
    assert_eq!(job.roster(), None);
    job.announce("d", 1.0, "");
    assert_eq!(job.roster().unwrap(), "abcd");

    for (sites, bound_to) in [("abc", "abcd"), ("abcd", "abc")] {
        let mut job = secure(sites, sites.len());
        job.announce("a", 1.0, bound_to);
        assert!(job.failure().contains("fedferry forget"));
    }
}

#[test]
fn three_sites_must_have_a_weight() {
    let mut job = secure("abcd", 3);
    job.announce("ab", 1.0, "");
    job.announce("cd", 0.0, "");
    assert!(
        job.failure()
            .contains("needs 3 sites with a weight above 0, and it has 2")
    );
}

#[test]
fn a_withdrawn_announcement_loses_its_metrics_only_when_its_task_is_given_again() {
    let forget = Action::ForgetMetrics {
        site: "a".into(),
        is_done: false,
    };
    let withdrawn = || {
        let mut job = secure("abc", 3);
        job.announce("a", 1.0, "");
        job.tell("a", SiteEvent::LinkLost);
        job.beat("a", "first");
        job
    };

    // A site that has missed the reply sends its announcement again, and nothing else.
    let mut job = withdrawn();
    job.announce("abc", 1.0, "");
    job.ask("a");
    assert!(!job.actions.contains(&forget));
    assert_eq!(job.roster().unwrap(), "abc");

    let mut job = withdrawn();
    job.take();
    job.ask("a");
    assert_eq!(job.take(), [forget, Action::Assign { site: "a".into() }]);
}
