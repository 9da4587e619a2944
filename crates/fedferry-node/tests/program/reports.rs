//! `report.html` and `report`.

use std::fs;

use serde_json::json;

use crate::harness::Place;
use crate::studies::{EVALUATE, RUN};

pub(crate) fn has_all(page: &str, words: &[&str]) {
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
            "config.add = 1",
            "config.add = 5",
            "<figcaption>distance",
        ],
    );
    let table = place.read("scores.csv");
    let rows: Vec<_> = table.lines().collect();
    assert_eq!(
        rows[..2],
        [
            "run,round,site,weight,config.add,distance",
            "a,0,site-1,1,1,2.5"
        ]
    );
    assert_eq!(rows[12..], ["b,1,weighted mean,4,5,2.0"]);
}

/// The text of each row of the comparison's table of runs.
fn results(place: &Place) -> Vec<String> {
    let page = place.read("comparison.html");
    let body = page.split_once("Each run").unwrap().1;
    let body = body.split("tbody>").nth(1).unwrap();
    let text_of = |row: &str| {
        row.split('<')
            .filter_map(|tag| Some(tag.split_once('>')?.1))
            .collect::<Vec<_>>()
            .join("|")
    };
    body.split("<tr").skip(1).map(text_of).collect()
}

#[test]
fn runs_are_compared_on_the_sites_that_they_have_in_common() {
    let place = Place::new();
    place.study(1, "", &format!("target = 100\n{EVALUATE}"));
    place.ok("run job.toml --out both");
    place.ok(r#"run job.toml --out easy --set sites=["site-1"]"#);
    place.ok("report both easy");
    // By their own means they have 73.4 and 4.
    let rows = results(&place);
    assert!(
        rows[0].contains("|2.5|") && rows[1].contains("|4|"),
        "{rows:?}"
    );
    has_all(
        &place.read("comparison.html"),
        &[
            "on the 1 site that the runs have in common: site-1",
            "leaves out site-3",
        ],
    );
}

#[test]
fn a_resumed_run_is_compared_by_the_settings_of_all_its_rounds() {
    let place = Place::new();
    place.study(2, "", EVALUATE);
    place.ok("run job.toml --out resumed");
    for out in ["resumed", "whole"] {
        place.ok(&format!(
            "run job.toml --out {out} --set rounds=3 --set config.add=9"
        ));
    }
    place.ok("report resumed whole");
    let rows = results(&place);
    assert!(
        rows[0].contains("|resumed|") && rows[0].contains("|with config.add = 1|"),
        "{rows:?}"
    );
    has_all(
        &place.read("resumed/report.html"),
        &["The settings changed at each red line: from round 2."],
    );
    has_all(
        &place.read("comparison.html"),
        &["<code>1, then 9 from round 2</code>"],
    );
}

#[test]
fn report_replaces_only_what_it_has_written() {
    let place = Place::new();
    place.study(1, "", EVALUATE);
    place.ok(RUN);
    place.write(
        "mine.csv",
        "run,round,site,weight\nfirst,one,ward 3,heavy\n",
    );
    place.write("out/mine.html", "<");
    for file in ["job.toml", "start.safetensors", "mine.csv", "out/mine.html"] {
        let before = fs::read(place.path(file)).unwrap();
        for flag in ["--out", "--csv"] {
            place.fails(
                &format!("report out {flag} {file}"),
                &[file, "was not written by fedferry"],
            );
        }
        assert_eq!(fs::read(place.path(file)).unwrap(), before);
    }
    std::os::unix::fs::symlink("new.html", place.path("link")).unwrap();
    for (flags, words) in [
        ("--csv ./out/../out/report.html", "the same file"),
        ("--out new.html --csv out/../new.html", "the same file"),
        ("--out new.html --csv link", "as a table"),
        (
            "--out out/latest_model.safetensors",
            "part of a job's results",
        ),
    ] {
        place.fails(&format!("report out {flags}"), &[words]);
    }
    for _ in 0..2 {
        place.ok("report out --out new.html --csv new.csv");
    }
}

#[test]
fn each_chart_is_saved_as_a_figure_and_only_figures_are_replaced() {
    let place = Place::new();
    place.study(2, "", EVALUATE);
    place.ok(RUN);
    for _ in 0..2 {
        place.ok("report out --figures for/paper");
    }
    let figure = "for/paper/evaluation-distance.svg";
    has_all(
        &place.read(figure),
        &["http://www.w3.org/2000/svg", ">site-3", "best: round 1"],
    );
    place.write(figure, "<svg>edited</svg>");
    place.fails(
        "report out --figures for/paper",
        &[figure, "was not written by fedferry"],
    );
}

#[test]
fn runs_without_a_metric_show_their_last_scores_and_excel_reads_their_names() {
    let place = Place::new();
    place.study(1, "", "[evaluate]");
    place.ok("run job.toml --out Zürich --set config.target=12348");
    place.ok("run job.toml --out scored --evaluate Zürich");
    let compared = place.ok("report Zürich scored --csv scores.csv");
    assert_eq!(
        [0, 1].map(|it| &compared["groups"][it]["mean"]),
        [12345.0, 2.5]
    );
    let page = place.read("comparison.html");
    assert!(
        page.contains("<td>12345</td>") && !page.contains('–'),
        "{page}"
    );
    assert!(place.read("scores.csv").starts_with("\u{feff}run,"));
    place.ok("report Zürich scored --csv scores.csv");
    place.fails("report scored ./scored", &["named twice"]);
}
