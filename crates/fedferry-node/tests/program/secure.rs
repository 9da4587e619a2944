//! Secure aggregation.

use rustix::process::Signal;
use serde_json::json;

use crate::federation::SERVE;
use crate::harness::{Place, Running, until};
use crate::members::{LIST, with_authority};
use crate::policy::POLICY;
use crate::relay::Relay;

const SITES: [&str; 4] = ["site-1", "site-3", "site-4", "site-5"];
const SECURE: &str = "[secure_aggregation]\n";

/// With site-3's 3 at a weight of 3, and the others' 1 at a weight of 1, a round of three sites adds 2.2.
fn job(place: &Place, sites: usize, rounds: u32, keys: &str, tables: &str) {
    place.study(rounds, keys, tables);
    place.edit(
        "job.toml",
        "['site-1', 'site-3']",
        &json!(SITES[..sites]).to_string(),
    );
}

fn start(place: &Place, site: &str) -> Running {
    place.start(&format!("site kits/{site}"))
}

fn relay_for_site_1(place: &Place) -> Relay {
    let config: serde_json::Value =
        serde_json::from_str(&place.read("kits/site-1/startup/fed_client.json")).unwrap();
    let target = config["servers"][0]["service"]["target"].as_str().unwrap();
    let port = target.rsplit(':').next().unwrap().parse().unwrap();
    Relay::for_site(place, "site-1", port)
}

fn assert_near(place: &Place, model: &str, first: f32) {
    let values = place.values(model);
    assert!((values[0] - first).abs() < 1e-6, "{:?}", values[0]);
}

#[test]
fn a_secure_study_ends_as_the_plain_one() {
    let place = Place::new();
    // More than would fit into an announcement.
    let frozen = json!(vec!["body"; 3000]);
    let tables =
        format!("[strategy]\nname = 'fedavgm'\n[tensors]\nfrozen = {frozen}\nlocal = ['head']\n");
    for (out, secure) in [("plain", ""), ("secure", SECURE)] {
        job(&place, 3, 2, "", &format!("{tables}{secure}"));
        place.tensors(
            "start.safetensors",
            &[
                ("body", &[1.0]),
                ("head", &[2.0]),
                ("w", &[0.0, f32::NEG_INFINITY]),
            ],
        );
        let result = place.ok(&format!("run job.toml --out {out}"));
        assert_eq!(
            result["rounds"][1]["weights"],
            json!({"site-1": 1.0, "site-3": 3.0, "site-4": 1.0})
        );
        assert_near(&place, &format!("{out}/model.safetensors"), 2.2 + 2.2 * 1.9);
        assert_eq!(
            place.values(&format!("{out}/model.safetensors"))[1],
            f32::NEG_INFINITY
        );
    }
}

#[test]
fn what_secure_aggregation_cannot_do_is_refused_with_the_reason() {
    let place = Place::new();
    for (sites, keys, tables, words) in [
        (2, "", "", "at least 3 sites"),
        (4, "min_sites = 2", "", "min_sites allows 2"),
        (
            3,
            "",
            "[strategy]\nname = 'median'",
            "must see each site's values",
        ),
        (3, "", "rnage = 1", "range"),
        (3, "", "range = 0", "range must be"),
        (
            3,
            "",
            "range = 2",
            r#"site-3: its update is refused: the trainer's result is unusable: "w" has a value that has changed by more than the range of 2"#,
        ),
    ] {
        job(&place, sites, 1, keys, &format!("{SECURE}{tables}"));
        place.fails("run job.toml", &[words]);
    }
}

#[test]
fn a_site_can_insist_and_name_its_peers_and_adds_to_one_set_of_sites() {
    let place = with_authority(&SITES);
    let listed = place.ok("kit list ca")["certificates"].take();
    let fingerprint = |name| {
        listed
            .as_array()
            .unwrap()
            .iter()
            .find(|it| it["name"] == name)
            .unwrap()["fingerprint"]
            .clone()
    };
    place.write(
        POLICY,
        format!(
            "approve = false\npeers = {}",
            json!([fingerprint("site-3"), fingerprint("site-4")])
        ),
    );
    let _sites = SITES.map(|site| start(&place, site));
    let serve = |out: &str| format!("serve kits/server job.toml --out {out}");
    job(&place, 3, 1, "", "");
    place.fails(
        &serve("plain"),
        &["site-1", "only jobs with secure aggregation"],
    );
    job(&place, 3, 1, "", SECURE);
    place.ok(&serve("first"));
    place.ok(&serve("again"));
    assert_near(&place, "first/model.safetensors", 2.2);
    assert_eq!(
        place.ok("audit kits/site-1")["jobs"][1]["results_masked"],
        1
    );

    job(&place, 4, 1, "", SECURE);
    place.fails(
        &serve("four"),
        &["two sums that differ by one site", "fedferry forget"],
    );
    for site in &SITES[..3] {
        let sums = place.ok(&format!("forget kits/{site}"))["sums"].take();
        assert_eq!(sums[0]["sites"], json!(SITES[..3]));
        place.ok(&format!(
            "forget kits/{site} {}",
            sums[0]["id"].as_str().unwrap()
        ));
    }
    place.fails(
        &serve("four"),
        &["site-1", r#"the key of "site-5" is not among the peers"#],
    );
}

#[test]
fn a_round_that_loses_a_site_after_its_roster_is_repeated_with_the_stored_updates() {
    let place = with_authority(&SITES[..3]);
    job(&place, 3, 1, "", SECURE);
    place.model(
        "start.safetensors",
        &(0..4_000_000)
            .map(|at| (at as f32).sin())
            .collect::<Vec<_>>(),
    );
    let relay = relay_for_site_1(&place);
    let mut sites = [0, 1, 2].map(|at| start(&place, SITES[at]));
    let mut serve = None;
    // The model takes at most 16 MB, so this is within the masked update.
    relay.hold_at(20_000_000, || serve = Some(place.start(SERVE)));
    let mut serve = serve.unwrap();
    assert_eq!(place.ok("forget kits/site-1")["sums"], json!([]));
    sites[0].kill();
    relay.cut();
    sites[0] = start(&place, "site-1");
    serve.logs("has lost site-1 after its roster was sent");
    serve.ends_with(0);
    for site in &mut sites {
        site.logs("it is repeated with the stored update");
    }
    assert_near(&place, "out/model.safetensors", 2.2);
    assert_eq!(place.lines("out/metrics.jsonl").len(), 3);
    assert_eq!(place.list("kits/site-1/.fedferry/local"), [""; 0]);
}

#[test]
fn an_upload_that_a_lost_site_has_only_offered_does_not_fail_the_repeated_round() {
    let place = with_authority(&SITES[..3]);
    job(&place, 3, 1, "", SECURE);
    let relay = relay_for_site_1(&place);
    relay.hold_at(0, || ());
    let mut serve = place.start(SERVE);
    let mut sites = [0, 1, 2].map(|at| start(&place, SITES[at]));
    // Piece by piece, until the coordinator has opened the file for the offer. No block has come by then.
    while !place.path("out/checkpoint/results/site-1.partial").exists() {
        relay.hold_at(relay.carried() + 1, || ());
    }
    sites[0].kill();
    relay.cut();
    sites[0] = start(&place, "site-1");
    serve.logs("has lost site-1 after its roster was sent");
    serve.ends_with(0);
    assert_near(&place, "out/model.safetensors", 2.2);
}

#[test]
fn a_study_that_began_with_secure_aggregation_does_not_go_on_without() {
    let place = Place::new();
    job(&place, 3, 1, "", SECURE);
    place.ok("run job.toml --out out");
    job(&place, 3, 2, "", "");
    place.fails("run job.toml --out out", &["put [secure_aggregation] back"]);
}

#[test]
fn a_site_masks_with_no_peer_that_it_has_once_heard_to_be_revoked() {
    let place = with_authority(&SITES);
    let older = place.read("ca/revoked.pem");
    place.ok("kit revoke ca site-5");
    place.write(LIST, place.read("ca/revoked.pem"));
    let _sites = SITES.map(|site| start(&place, site));
    job(&place, 3, 1, "", "");
    place.ok(SERVE);

    std::fs::remove_file(place.path("kits/server/.fedferry/revoked.pem")).unwrap();
    place.write(LIST, older);
    job(&place, 4, 1, "", SECURE);
    place.fails(
        "serve kits/server job.toml --out other",
        &["refuses the roster", "site-5 is barred"],
    );
    assert_eq!(
        place.ok("audit kits/site-1")["jobs"][1]["results_masked"],
        0
    );
}

#[test]
fn a_round_whose_app_loses_a_file_is_repeated_with_its_stored_updates() {
    let place = with_authority(&SITES[..3]);
    place.write("app/.env", "");
    job(&place, 3, 1, "app = 'app'\napp_include = ['.env']", SECURE);
    let mut serve = place.start(SERVE);
    until("its folder is made", || {
        place.path("out/checkpoint/results").exists()
    });
    // The sum is opened, and its model cannot be written.
    let obstacle = place.path("out/checkpoint/after-1.safetensors");
    std::fs::create_dir(&obstacle).unwrap();
    let mut sites = [0, 1, 2].map(|at| start(&place, SITES[at]));
    serve.fails(&["after-1"]);
    std::fs::remove_dir(obstacle).unwrap();

    place.edit("job.toml", "app_include = ['.env']", "");
    place.ok(SERVE);
    for site in &mut sites {
        site.logs("it is repeated with the stored update");
    }
    assert_near(&place, "out/model.safetensors", 2.2);
}

#[test]
fn a_second_study_with_other_sites_is_stopped_until_each_operator_has_decided() {
    let place = with_authority(&SITES);
    let mut sites = SITES.map(|site| start(&place, site));
    job(&place, 4, 1, "", SECURE);
    place.ok(SERVE);

    // Another range makes it another app.
    job(&place, 3, 1, "", &format!("{SECURE}range = 64"));
    let second = "serve kits/server job.toml --out second";
    for (decided, site) in SITES[..3].iter().enumerate() {
        place.fails(second, &["before anyone trains", site, "fedferry review"]);
        let waiting = place.ok(&format!("review kits/{site}"))["waiting"].take();
        let risk = waiting[0]["sum"]["risk"].as_str().unwrap();
        assert!(
            risk.contains("the whole update of site-5"),
            "{decided}: {risk}"
        );
        let hash = waiting[0]["hash"].as_str().unwrap();
        place.ok(&format!("approve kits/{site} {hash}"));
    }
    place.ok(second);
    assert_near(&place, "second/model.safetensors", 2.2);
    sites[0].signal(Signal::TERM).ends_with(0);
    assert_eq!(sites[0].log.matches("the trainer has the task").count(), 2);
}

#[test]
fn a_drawn_study_asks_the_same_sites_for_as_long_as_its_model_is_unchanged() {
    let place = with_authority(&SITES);
    let _sites = SITES.map(|site| start(&place, site));
    let unchanging = "--set config.add=0 --set site_config.site-3.add=0";
    let mut rounds = json!([]);
    for (count, settings) in [(2, unchanging), (4, unchanging), (9, "--set config.add=1")] {
        job(&place, 4, count, "sites_per_round = 3", SECURE);
        rounds = place.ok(&format!("{SERVE} {settings}"))["rounds"].take();
    }
    let is_as_first = |round: usize| rounds[round]["sites"] == rounds[0]["sites"];
    assert!(
        (1..5).all(is_as_first) && !(5..9).all(is_as_first),
        "{rounds}"
    );
}
