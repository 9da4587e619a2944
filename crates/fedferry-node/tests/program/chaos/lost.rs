//! A secure round that loses a site for good, at any moment from its start to its end.

use std::time::Instant;

use serde_json::json;

use super::{Kits, SITES, for_each_seed};
use crate::federation::SERVE;
use crate::harness::{LONG, Place, until};
use crate::relay::Relay;

/// The pieces of a site's traffic that a round has, with some to spare. A seed lets so many pass.
const MOMENTS: u64 = 80;
const LOST: &str = "site-1";

/// What site-3 and two others add, and all four.
const MEANS: [f32; 2] = [2.2, 2.0];

fn lose_a_site(kits: &Kits, moment: u64) {
    let place = Place::new();
    let port = kits.copy_into(&place, 0);
    place.study(1, "min_sites = 3\ngrace = inf", "[secure_aggregation]");
    let all = json!(SITES).to_string();
    place.edit("job.toml", "['site-1', 'site-3']", &all);
    place.model("start.safetensors", &vec![0.0; 50_000]);
    let relay = Relay::for_site(&place, LOST, port);
    relay.hold_at(0, || ());
    let mut serve = place.start(SERVE);
    let start = |site: &str| place.start(&format!("site kits/{site}"));
    let mut sites = SITES.map(start);

    let audit = |site: &str| place.read(&format!("kits/{site}/audit.jsonl"));
    let has_model = || place.path("out/model.safetensors").exists();
    let (began, mut passed) = (Instant::now(), 0);
    while passed <= moment && !has_model() {
        assert!(began.elapsed() < LONG, "the job does not finish");
        let next = relay.carried() + 1;
        relay.allow(next);
        until("a piece has passed", || {
            relay.carried() >= next || has_model()
        });
        passed += u64::from(audit(LOST).contains(r#""event":"sending""#));
    }
    sites[0].kill();
    relay.cut();

    let has_released_for_all = |site: &&str| {
        let is_such = |line: &str| line.contains(r#""kind":"seed""#) && line.contains(&all);
        audit(site).lines().any(is_such)
    };
    let is_bound = || SITES[1..].iter().any(has_released_for_all);
    until("the job has ended, or waits", || has_model() || is_bound());
    if is_bound() {
        // Only a loss amid the release means waiting: the site has answered the roll call after its upload.
        let audit = audit(LOST);
        let (_, after_upload) = audit.split_once(r#""kind":"masked""#).unwrap();
        assert!(after_upload.contains(r#""kind":"scores""#));
        sites[0] = start(LOST);
    }
    until("the job has its model", has_model);
    serve.kill(); // it would wait for word from the lost site
    let mean = place.values("out/model.safetensors")[0];
    assert!(
        (mean - MEANS[usize::from(is_bound())]).abs() < 1e-6,
        "{mean}"
    );
    println!("after {passed} pieces, the mean is {mean}");
    for site in &mut sites[1..] {
        site.kill();
        site.exit();
        assert_eq!(site.log.matches("the trainer has the task").count(), 1);
    }
}

#[test]
fn a_site_that_is_lost_for_good_costs_a_secure_round_nothing_until_its_release() {
    let kits = Kits::default();
    for_each_seed(4, 4, |seed| {
        // This stride reaches every moment, and the first few are far apart.
        lose_a_site(&kits, (seed + 1) * 17 % MOMENTS);
        1
    });
}
