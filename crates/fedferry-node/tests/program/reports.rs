//! `report.html` and `report`.

use std::fs;

use serde_json::json;

use crate::harness::Place;
use crate::studies::{EVALUATE, RUN};

fn has_all(page: &str, words: &[&str]) {
    for word in words {
        assert!(page.contains(word), "{word:?} is not in:\n{page}");
    }
}

#[test]
fn a_failed_job_s_report_has_the_cause_as_text() {
    let place = Place::new();
    place.job(1, "echo '</pre><b>no data'; exit 3", "");
    place.fails(RUN, &["status 3"]);
    let page = place.read("out/report.html");
    has_all(
        &page,
        &[
            "Did not finish",
            "exited with status 3",
            "&lt;/pre&gt;&lt;b&gt;no data",
        ],
    );
    fs::remove_file(place.path("out/report.html")).unwrap();
    assert_eq!(
        place.ok("report out")["report"],
        json!(place.path("out/report.html"))
    );
    has_all(&place.read("out/report.html"), &["exited with status 3"]);
    place.fails("report .", &["is not a job's output folder"]);
    for flag in ["--out", "--csv"] {
        place.fails(
            &format!("report out {flag} out/checkpoint/state.json"),
            &["is part of a job's results"],
        );
    }
}

#[test]
fn runs_are_compared_by_the_settings_that_differ_and_old_folders_open() {
    let place = Place::new();
    place.copy_golden("job-v1/out", "old");
    let before = place.read("old/checkpoint/state.json");
    place.says("report old --csv none.csv", &["the table is empty"]);
    has_all(
        &place.read("old/report.html"),
        &[
            "2 rounds with 2 sites",
            "recorded no settings",
            "<figcaption>loss",
            "2 of 2",
        ],
    );
    assert_eq!(place.read("old/checkpoint/state.json"), before);

    place.study(2, "", EVALUATE);
    let first = place.ok("run job.toml --out a");
    place.ok("run job.toml --out b --set config.add=5");
    let sha256 = xtask::output(
        std::process::Command::new("sha256sum").arg(first["model"].as_str().unwrap()),
    )
    .unwrap();
    has_all(
        &place.read("a/report.html"),
        &["Finished", &sha256[..64], "config.target", "0–1"],
    );

    place.ok("report a b old --csv scores.csv");
    has_all(
        &place.read("comparison.html"),
        &[
            "3 runs compared",
            "a: config.add = 1",
            "b: config.add = 5",
            "<figcaption>distance",
        ],
    );
    let table = place.read("scores.csv");
    let rows: Vec<_> = table.lines().collect();
    assert_eq!(
        rows[..2],
        [
            "run,round,site,weight,distance",
            "a: config.add = 1,0,site-1,1,2.5"
        ]
    );
    assert_eq!(rows[12..], ["b: config.add = 5,1,weighted mean,4,2.0"]);
}
