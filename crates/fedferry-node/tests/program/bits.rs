//! `[transfer]`: `bits` and `keep`.

use std::fs;

use crate::harness::Place;

const VALUES: usize = 20_000;

fn job(place: &Place, rounds: u32, tables: &str) {
    place.study(rounds, "", tables);
    let values: Vec<_> = (0..VALUES).map(|at| (at as f32).sin()).collect();
    place.model("start.safetensors", &values);
}

#[test]
fn a_quantised_job_moves_few_bytes_stays_near_the_exact_one_and_resumes_to_the_same_bytes() {
    let place = Place::new();
    job(&place, 4, "");
    place.ok("run job.toml --out exact");
    job(&place, 4, "[transfer]\nbits = 4");
    place.ok("run job.toml --out whole");
    for round in &place.lines("whole/checkpoint/rounds.jsonl")[1..] {
        for direction in ["sent", "received"] {
            let bytes = round["traffic"][direction].as_u64().unwrap();
            assert!(bytes < (2 * 4 * VALUES / 8) as u64, "{round}");
        }
    }
    let [exact, rounded] =
        ["exact", "whole"].map(|out| place.values(&format!("{out}/model.safetensors")));
    assert_ne!(exact, rounded);
    // Every round's step is rounded up, by which it would be off four times over if no error were carried.
    let worst = exact
        .iter()
        .zip(rounded)
        .map(|(a, b)| (a - b).abs())
        .fold(0.0, f32::max);
    assert!(worst < 0.03, "{worst}");

    place.ok("run job.toml --out resumed --set rounds=2");
    place.fails(
        "run job.toml --out resumed --set transfer.bits=8",
        &["transfer.bits was 4 and is 8"],
    );
    place.ok("run job.toml --out resumed");
    for file in [
        "model.safetensors",
        "checkpoint/rounding-after-4.safetensors",
    ] {
        let [whole, resumed] =
            ["whole", "resumed"].map(|out| fs::read(place.path(out).join(file)).unwrap());
        assert!(whole == resumed, "{file}");
    }
}

#[test]
fn a_sparse_job_moves_few_bytes_loses_nothing_and_resumes_to_the_same_bytes() {
    let place = Place::new();
    job(&place, 4, "[transfer]\nkeep = 0.03");
    place.ok("run job.toml --out whole");
    for round in &place.lines("whole/checkpoint/rounds.jsonl")[1..] {
        for direction in ["sent", "received"] {
            let bytes = round["traffic"][direction].as_u64().unwrap();
            assert!(bytes < (2 * 4 * VALUES / 50) as u64, "{round}");
        }
    }
    // Each round moves every value by 2.5. What the model lacks of that is still with the coordinator or a site.
    let of_site = |site: &str| {
        let folder = format!("whole/checkpoint/rounding/{site}");
        let files = place.list(&folder).into_iter();
        let residuals = files.map(|file| place.values(&format!("{folder}/{file}")));
        residuals
            .max_by_key(|values| values.iter().sum::<f32>() as u64)
            .unwrap()
    };
    let [start, model, carried] = [
        "start.safetensors",
        "whole/model.safetensors",
        "whole/checkpoint/rounding-after-4.safetensors",
    ]
    .map(|file| place.values(file));
    let (light, heavy) = (of_site("site-1"), of_site("site-3"));
    assert_ne!(start, model);
    for at in 0..VALUES {
        let total = model[at] + carried[at] + (light[at] + 3.0 * heavy[at]) / 4.0;
        assert!((total - start[at] - 10.0).abs() < 1e-4, "{at}: {total}");
    }

    place.ok("run job.toml --out resumed --set rounds=2");
    place.fails(
        "run job.toml --out resumed --set transfer.keep=0.1",
        &["transfer.keep was 0.03 and is 0.1"],
    );
    place.ok("run job.toml --out resumed");
    assert!(place.values("resumed/model.safetensors") == model);
}

#[test]
fn keep_is_refused_where_it_makes_no_sense() {
    let place = Place::new();
    for (tables, words) in [
        ("keep = 3", "such as 0.03 for 3%, not 3"),
        ("keep = 0", "not 0"),
        ("keep = nan", "not NaN"),
        ("keep = 0.03\nbits = 4", "leave one of them out"),
        (
            "keep = 0.03\n[strategy]\nname = 'median'",
            "most sites send no change",
        ),
    ] {
        job(&place, 1, &format!("[transfer]\n{tables}"));
        place.fails("run job.toml", &[words]);
    }
}

#[test]
fn other_counts_of_bits_and_secure_aggregation_are_refused() {
    let place = Place::new();
    job(&place, 1, "[transfer]\nbits = 16");
    place.fails("run job.toml", &["bits must be 8 or 4, not 16"]);
    job(&place, 1, "[transfer]\nbits = 8\n[secure_aggregation]");
    place.edit("job.toml", "'site-3']", "'site-3', 'site-4']");
    place.fails(
        "run job.toml",
        &["bits cannot be used with [secure_aggregation]"],
    );
}

#[test]
fn a_stored_job_goes_on_with_its_rounding_errors() {
    let run = |removed: Option<&str>, words: &[&str]| {
        let place = Place::new();
        place.copy_golden("bits-v3", "");
        if let Some(folder) = removed {
            fs::remove_dir_all(place.path(folder)).unwrap();
        }
        place.says("run job.toml --out out --set rounds=3", words);
        (
            place.values("out/model.safetensors"),
            place.values("out/checkpoint/rounding-after-3.safetensors"),
        )
    };
    let stored = run(None, &["holds 2 finished rounds"]);
    assert_eq!(stored, run(Some("out"), &[]));
    assert_ne!(stored, run(Some("out/checkpoint/rounding"), &[]));
}
