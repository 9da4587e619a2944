//! A round's model is made and sent while its results are still arriving.

use crate::federation::SERVE;
use crate::harness::{Place, Running, until};
use crate::relay::Relay;

const VALUES: usize = 1_500_000;
const BYTES: u64 = 4 * VALUES as u64;
const BLOCK: u64 = 512 << 10;

/// A job of two rounds, in the first of which the result of site-3 has stopped halfway.
struct Stalled {
    serve: Running,
    sites: [Running; 2],
    relay: Relay,
    start: Vec<f32>,
    place: Place,
}

impl Stalled {
    fn new(keys: &str) -> Self {
        let place = Place::new();
        let port = place.provision("tcp");
        place.study(2, keys, "");
        let mut dice = fastrand::Rng::with_seed(1);
        let start: Vec<_> = (0..VALUES).map(|_| dice.f32()).collect();
        place.model("start.safetensors", &start);
        let relay = Relay::for_site(&place, "site-3", port);
        relay.allow(BYTES + BYTES / 2);
        let stalled = Self {
            serve: place.start(SERVE),
            sites: ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}"))),
            relay,
            start,
            place,
        };
        until("the mean has its first blocks", || {
            stalled.size_of("out/checkpoint", ".fedferry-") > BLOCK
        });
        stalled
    }

    /// That of the largest file in `folder` whose name begins with `prefix`.
    fn size_of(&self, folder: &str, prefix: &str) -> u64 {
        let files = self.place.path(folder).read_dir().into_iter().flatten();
        let named = files
            .flatten()
            .filter(|file| file.file_name().to_string_lossy().starts_with(prefix));
        let sizes = named.filter_map(|file| Some(file.metadata().ok()?.len()));
        sizes.max().unwrap_or(0)
    }

    fn sent_ahead_to_site_1(&self) -> u64 {
        self.size_of("kits/site-1/.fedferry/partial", "arriving")
    }

    fn ends_with_two_rounds_of(mut self, round: impl Fn(f32) -> f32) {
        self.serve.ends_with(0);
        let expected: Vec<_> = self.start.iter().map(|it| round(round(*it))).collect();
        assert!(self.place.values("out/model.safetensors") == expected);
        let report = self.place.read("out/report.html");
        assert!(report.contains("The rounds were bounded by "));
    }
}

fn mean_of_both(value: f32) -> f32 {
    ((f64::from(value + 1.0) + 3.0 * f64::from(value + 3.0)) / 4.0) as f32
}

#[test]
fn the_next_model_sets_out_before_the_round_ends_and_a_lost_result_makes_it_start_over() {
    let faults: [fn(&mut Stalled); 4] = [
        |job| job.relay.release(),
        |job| job.relay.cut(),
        |job| {
            job.sites[0].kill();
            job.sites[0] = job.place.start("site kits/site-1");
            job.relay.release();
        },
        |job| {
            job.serve.kill();
            job.relay.cut();
            job.serve = job.place.start(SERVE);
        },
    ];
    for fault in faults {
        let mut job = Stalled::new("");
        until("site-1 has the next model's first blocks", || {
            job.sent_ahead_to_site_1() > BLOCK
        });
        assert!(
            !job.place
                .path("out/checkpoint/after-1.safetensors")
                .exists()
        );
        fault(&mut job);
        job.ends_with_two_rounds_of(mean_of_both);
    }
}

#[test]
fn a_round_whose_mean_has_set_out_is_not_finished_without_one_of_its_sites() {
    let mut job = Stalled::new("");
    until("site-1 has the next model's first blocks", || {
        job.sent_ahead_to_site_1() > BLOCK
    });
    job.serve.kill();
    job.relay.cut();
    let refused = |set: &str| {
        let words = ["a part of the mean of round 0", "sent-ahead.json"];
        job.place.fails(&format!("{SERVE} --set {set}"), &words);
    };
    refused("min_sites=1");
    job.place.copy_golden("sent-ahead-v1", "out/checkpoint");
    refused("sites=['site-1']");
    refused("sites_per_round=1");
    job.serve = job.place.start(SERVE);
    job.ends_with_two_rounds_of(mean_of_both);
}

#[test]
fn nothing_sets_out_early_if_the_round_may_close_without_a_site() {
    let mut job = Stalled::new("min_sites = 1\ngrace = 600");
    job.relay.allow(BYTES + BYTES * 3 / 4);
    until("the mean has half its blocks", || {
        job.size_of("out/checkpoint", ".fedferry-") > BYTES / 2
    });
    assert_eq!(job.sent_ahead_to_site_1(), 0);
    job.sites[1].kill();
    job.relay.cut();
    job.ends_with_two_rounds_of(|value| value + 1.0);
}
