//! A workflow and a trainer in Rust. The Python package's tests have the rest of what a workflow can do.

use serde_json::json;

use crate::harness::Place;
use crate::studies::{EVALUATE, RUN};

/// Its sites pull towards 2, and site-3 towards 6. `keys` go above its tables and `tables` below.
pub(crate) fn scaffold(place: &Place, rounds: u32, keys: &str, tables: &str) {
    let example = r#"exec "${STUDY%/*}/scaffold""#;
    let workflow = json!(["/bin/sh", "-c", format!("{example} workflow")]);
    let settings = "[config]\ntarget = 2\n[site_config.site-3]\ntarget = 6";
    let more = format!("workflow = {workflow}\noutputs = ['dc']\n{keys}\n{settings}\n{tables}");
    place.job(rounds, example, &more);
}

/// If all sites take part, their variates cancel, and each round goes a quarter of the way to the mean of the targets.
pub(crate) fn after_rounds(rounds: i32, target: f32) -> [f32; 2] {
    [0.0, 1.0].map(|start| target + (start - target) * 0.75f32.powi(rounds))
}

#[test]
fn a_stored_workflow_goes_on_with_its_variates() {
    let place = Place::new();
    scaffold(&place, 4, "", EVALUATE);
    place.copy_golden("workflow-v1", "out");
    let result = place.ok(RUN);
    assert_eq!(place.values("out/model.safetensors"), after_rounds(4, 4.0));
    assert_eq!(
        place.values("out/model-after-2.safetensors"),
        after_rounds(2, 4.0)
    );
    // From that round on, the model lies between the two targets.
    assert_eq!(result["best"]["round"], 2);
    let lines = place.lines("out/metrics.jsonl");
    let sizes = lines.iter().filter(|line| line["tag"] == "size");
    assert!(
        sizes
            .map(|line| line["round"].as_u64())
            .eq((0..4).map(Some))
    );
}

#[test]
fn a_damaged_journal_or_a_lost_state_stops_the_job() {
    let place = Place::new();
    scaffold(&place, 4, "", EVALUATE);
    place.copy_golden("workflow-v1", "out");
    let journal = "out/checkpoint/journal.jsonl";
    let whole = place.read(journal);
    place.edit(journal, r#""weight":1.0"#, r#""weight":2.0"#);
    place.fails(RUN, &["journal.jsonl", "damaged"]);

    place.write(journal, whole);
    std::fs::remove_dir_all(place.path("out/checkpoint/local/site-3")).unwrap();
    place.fails(RUN, &["site-3", "lost its trainer's state"]);
}
