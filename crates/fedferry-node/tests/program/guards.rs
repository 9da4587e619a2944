//! What a site and `run` keep closed with no setting at all.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use crate::federation::{SERVE, federation};
use crate::harness::{Place, Running, after, started_by};

/// The command, as a user who cannot pass over a file's mode.
fn unprivileged(place: &Place, arguments: &str) -> Running {
    let mut command = place.command(arguments);
    if rustix::process::geteuid().is_root() {
        command = started_by(
            "setpriv",
            &["--bounding-set=-dac_override,-dac_read_search"],
            &command,
        );
    }
    Running::start(&mut command)
}

#[test]
fn a_site_that_cannot_read_its_own_settings_does_not_start() {
    let place = Place::new();
    place.provision("tcp");
    let local = place.path("kits/site-1/local");
    let is_refused = |words: &[&str]| {
        for command in ["doctor", "site"] {
            unprivileged(&place, &format!("{command} kits/site-1")).fails(words);
        }
    };
    // The second lets a file be opened by its name, and hides those that are found by their endings.
    for mode in [0o000, 0o100] {
        fs::set_permissions(&local, Permissions::from_mode(mode)).unwrap();
        is_refused(&["site-1/local", "Permission denied"]);
    }
    fs::set_permissions(&local, Permissions::from_mode(0o700)).unwrap();
    fs::rename(&local, place.path("elsewhere")).unwrap();
    place.link("kits/site-1/local", "unmounted");
    is_refused(&["site-1/local", "a link that leads nowhere"]);
}

#[test]
fn a_running_site_whose_settings_are_lost_takes_no_job() {
    let (place, _sites) = federation("tcp");
    fs::rename(place.path("kits/site-1/local"), place.path("elsewhere")).unwrap();
    place.link("kits/site-1/local", "unmounted");
    place.job(1, r#"exec "$ADD""#, "");
    place.fails(SERVE, &["site-1", "cannot use its local/policy.toml"]);
}

#[test]
fn logs_withheld_values_and_a_site_s_own_models_are_for_their_owner_alone() {
    let place = Place::new();
    place.provision("tcp");
    place.write(crate::policy::POLICY, "approve = false\nmetrics = []");
    place.study(1, "", "[tensors]\nlocal = ['head']");
    place.tensors("start.safetensors", &[("head", &[2.0]), ("w", &[0.0])]);
    place.write("kits/site-1/earlier/fl_app.txt", "app");
    fs::set_permissions(
        place.path("kits/site-1/earlier"),
        Permissions::from_mode(0o755),
    )
    .unwrap();
    let start =
        |arguments: &str| Running::start(&mut after("umask 022", &place.command(arguments)));
    let _sites = ["site-1", "site-3"].map(|site| start(&format!("site kits/{site}")));
    start(SERVE).ends_with(0);
    start("run job.toml --out local").ends_with(0);

    let (job, study) = (place.job_folder("site-1"), place.study_id("out"));
    for name in [
        &job,
        &format!("{job}/log.txt"),
        &format!("{job}/withheld.jsonl"),
        "kits/site-1/earlier",
        "kits/site-1/models",
        &format!("kits/site-1/models/{study}/model.safetensors"),
        "local/logs",
        "local/logs/site-1.log",
        "local/logs/site-1.trainer.log",
        "local/sites",
        "local/sites/site-1/model.safetensors",
    ] {
        assert_eq!(place.mode(name) & 0o077, 0, "{name}");
    }
}

#[test]
fn no_page_or_table_holds_a_site_s_settings_or_what_a_trainer_has_printed() {
    let place = Place::new();
    place.study(1, "", "[evaluate]\nmetric = 'distance'\nmode = 'min'");
    for (out, path) in [("a", "secret-a"), ("b", "secret-b")] {
        place.ok(&format!(
            "run job.toml --out {out} --set site_config.site-1.data={path}"
        ));
    }
    place.write("patient", "secret-name");
    place.job(1, r#"cat "$PLACE/patient"; exit 3"#, "");
    place.fails("run job.toml --out c", &["secret-name"]);
    place.ok("report a b --csv scores.csv");
    for page in [
        "a/report.html",
        "c/report.html",
        "comparison.html",
        "scores.csv",
    ] {
        assert!(!place.read(page).contains("secret-"), "{page}");
    }
    assert!(
        place
            .read("comparison.html")
            .contains("site_config.site-1.data")
    );
    assert!(place.read("c/report.html").contains("status 3"));
}

#[test]
fn a_job_s_key_that_would_do_nothing_is_named() {
    let place = Place::new();
    for table in ["config", "site_config.site-1"] {
        place.job_at_site_1(1, "", &format!("[{table}]\nsecure_aggregation = true"));
        place.fails("run job.toml", &[table, "would run without it"]);
        place.job_at_site_1(
            1,
            "",
            &format!("seed = 1\ngrace = 1\n[{table}]\nmin_sites = 1"),
        );
        place.says(
            "inspect job.toml",
            &[
                "min_sites stands under",
                "seed only draws",
                "grace does nothing",
            ],
        );
    }
}
