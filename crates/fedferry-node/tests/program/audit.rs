//! A site's audit record.

use fedferry_tensor::Model;
use serde_json::{Value as Json, json};

use crate::federation::{SERVE, federation};
use crate::harness::Place;
use crate::quorum::ON_GO;

const RECORD: &str = "kits/site-1/audit.jsonl";

#[test]
fn the_record_has_all_that_left_and_no_value() {
    let (place, _sites) = federation("tcp");
    place.study(2, "", "[evaluate]");
    place.edit("job.toml", "target = 5.5", "target = 98765.5");
    place.ok(SERVE);
    let lines = place.lines(RECORD);
    let word = |line: &Json| {
        ["topic", "kind", "event"]
            .iter()
            .find_map(|key| line[key].as_str())
            .unwrap()
            .to_owned()
    };
    let words: Vec<_> = lines
        .iter()
        .map(word)
        .filter(|word| word != "metrics" && word != "train.start_job")
        .collect();
    assert_eq!(
        words.join(" "),
        "site_start scheduler.check_resource train.deploy app train.deploy scheduler.check_resource start \
        weights weights scores scores weights weights scores scores end"
    );
    place.model("first.safetensors", &[1.0, 2.0]);
    let first = Model::open(&place.path("first.safetensors"))
        .unwrap()
        .fingerprint()
        .unwrap();
    let sent = lines
        .iter()
        .find(|line| line["event"] == "sent" && line["kind"] == "weights");
    assert_eq!(sent.unwrap()["hash"], first);
    assert!(!place.read(RECORD).contains("9876.") && !place.read(RECORD).contains("98765."));

    let id = lines[1]["job"]
        .as_str()
        .unwrap()
        .rsplit_once('-')
        .unwrap()
        .0;
    let job = &place.ok(&format!("audit kits/site-1 --job {id}"))["jobs"][0];
    assert_eq!(
        [
            &job["results"],
            &job["results_taken"],
            &job["tensors"],
            &job["bytes"]
        ],
        [2, 2, 2, 16]
    );
    assert_eq!(
        (&job["tags"], &job["scores"]),
        (&json!({"train": 2, "validate": 2}), &json!(["distance"]))
    );
    assert_eq!(job["launcher"], "as plain processes");
    place.write("copy/audit.jsonl", place.read(RECORD));
    for copy in ["copy", "copy/audit.jsonl"] {
        let summary = place.ok(&format!("audit {copy} --job {}", &id[..8]));
        assert_eq!(summary["jobs"][0], *job);
    }
    place.write("copy/audit.jsonl", "");
    place.fails("audit copy", &["is empty"]);
    place.fails("audit kits/site-1 --job other", &["no job with the id"]);
    place.edit(RECORD, r#""bytes":8"#, r#""bytes":4"#);
    place.fails(
        "audit kits/site-1",
        &["the chain is broken", "has been changed"],
    );
}

#[test]
fn nothing_leaves_while_the_record_cannot_be_written() {
    let (place, _sites) = federation("tcp");
    place.job(1, ON_GO, "");
    let mut serve = place.start(SERVE);
    serve.logs("site-1 has started its trainer");
    // A folder in its place stops even root from writing.
    std::fs::remove_file(place.path(RECORD)).unwrap();
    std::fs::create_dir(place.path(RECORD)).unwrap();
    place.write("go", "");
    serve.fails(&["site-1: the site cannot write its audit record"]);
    assert!(!place.read("out/metrics.jsonl").contains("site-1"));
    place.fails(SERVE, &["site-1", "cannot write its audit record"]);
}

#[test]
fn a_record_of_format_1_verifies_and_grows() {
    let place = Place::new();
    place.provision("tcp");
    place.copy_golden("audit-v1", "kits/site-1");
    let before = place.ok("audit kits/site-1");
    assert_eq!(
        [&before["first_line"], &before["jobs"][0]["results"]],
        [1, 1]
    );
    place.start("site kits/site-1").logs("dials");
    assert!(place.ok("audit kits/site-1")["last_line"].as_u64() > before["last_line"].as_u64());
}
