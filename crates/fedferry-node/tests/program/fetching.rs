//! What `fetch` brings, and what it leaves alone.

use std::fs;

use crate::faults::large_model;
use crate::standing::{ADD, Standing};
use crate::studies::{EVALUATE, three_tensors};

#[test]
fn each_fetch_of_a_running_job_is_of_one_moment() {
    let it = Standing::new("");
    it.study(
        100_000,
        "",
        &format!("{EVALUATE}[tensors]\ntrain = ['adapter', 'head']"),
    );
    three_tensors(&it);
    let start = it.values("start.safetensors");
    let id = it.submit("ana", "");
    it.until_job(&id, |job| job["rounds_done"].as_u64() > Some(1));
    for _ in 0..5 {
        let fetched = it.ok(&format!("fetch kits/ana {id} --out out"));
        assert_eq!(fetched["state"], "running");
        assert!(
            fetched["model"]
                .as_str()
                .unwrap()
                .ends_with("out/latest_model.safetensors")
        );
        let after = |rounds: f32| [start[0] + 2.5 * rounds, start[1], start[2] + 2.5 * rounds];
        let rounds = fetched["rounds"].as_array().unwrap().len();
        assert_eq!(
            it.values("out/latest_model.safetensors"),
            after(rounds as f32)
        );
        let best = fetched["best"]["round"].as_f64().unwrap() as f32;
        assert_eq!(it.values("out/best_model.safetensors"), after(best + 1.0));
        let mut logged = it.lines("out/metrics.jsonl").into_iter();
        assert!(logged.all(|line| line["step"].as_u64() < Some(rounds as u64)));
        it.ok("report out");
    }
}

#[test]
fn a_fetch_replaces_only_what_an_earlier_one_has_written() {
    let it = Standing::new("");
    it.job(1, ADD, "");
    let [id, other] = ["ana", "ana"].map(|who| it.submit(who, ""));
    it.result(&id);
    it.result(&other);
    let fetch = |out: &str| format!("fetch kits/ana {id} --out {out}");
    it.fails(
        &fetch(&other),
        &[&format!("the results of the job {other}")],
    );
    it.fails(
        &fetch(&format!("kits/server/jobs/{id}/out")),
        &["another --out"],
    );
    it.write("mine/model.safetensors", "precious");
    it.fails(&fetch("mine"), &["no fedferry job wrote"]);

    // The earlier final model must not pass for that of the longer job.
    it.write(&format!("{id}/notes.txt"), "mine");
    it.ok(&format!("resume kits/ana {id} --set rounds=100000"));
    it.until_job(&id, |job| job["rounds_done"].as_u64() > Some(1));
    it.ok(&format!("stop kits/ana {id}"));
    it.ok(&fetch(&id));
    assert!(!it.path(&format!("{id}/model.safetensors")).exists());
    assert_eq!(
        it.values(&format!("{id}/model-after-1.safetensors")),
        [2.5, 3.5]
    );
    assert_eq!(it.read(&format!("{id}/notes.txt")), "mine");

    it.model(&format!("{id}/latest_model.safetensors"), &[7.0]);
    it.fails(&fetch(&id), &["latest_model.safetensors", "would be lost"]);
    assert_eq!(it.values(&format!("{id}/latest_model.safetensors")), [7.0]);
}

#[test]
fn a_model_folder_keeps_its_form_there_and_back() {
    let it = Standing::new("");
    it.job(1, ADD, "");
    it.write("hub/config.json", "{}");
    it.write("hub/empty.txt", "");
    it.write("hub/tokenizer.json", "x".repeat(2_500_000));
    it.write("hub/optimizer.pt", "stays at home");
    it.tensors("hub/a.safetensors", &[("a", &[1.0])]);
    it.tensors("hub/b.safetensors", &[("b", &[2.0])]);
    it.write(
        "hub/model.safetensors.index.json",
        r#"{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}"#,
    );
    it.ok("run job.toml --set model=hub --out local");
    it.ok("submit kits/ana job.toml --set model=hub --out remote");
    assert_eq!(it.values("remote/model"), [3.5, 4.5]);
    assert_eq!(it.list("remote/model"), it.list("local/model"));
    for name in it.list("local/model") {
        let [local, remote] = ["local", "remote"]
            .map(|out| fs::read(it.path(&format!("{out}/model/{name}"))).unwrap());
        assert!(local == remote, "{name}");
    }
}

#[test]
fn a_fetch_goes_on_after_a_cut_and_brings_no_block_twice() {
    let it = Standing::new("");
    it.job(1, ADD, "");
    large_model(&it, "start.safetensors");
    let size = it.path("start.safetensors").metadata().unwrap().len();
    let id = it.submit("ana", "");
    it.until_state(&id, "finished");
    let relay = it.relay_for("ana");
    let command = format!("fetch kits/ana {id} --out out");
    let mut fetch = None;
    relay.hold_at(size / 2, || fetch = Some(it.start(&command)));
    relay.cut();
    fetch.unwrap().ends_with(0);
    let [ours, theirs] = ["out".into(), format!("kits/server/jobs/{id}/out")]
        .map(|out: String| fs::read(it.path(&out).join("model.safetensors")).unwrap());
    assert!(ours == theirs);
    let first = relay.carried();
    assert!(first < size * 14 / 10, "{first} of {size}");
    it.ok(&command);
    assert!(relay.carried() - first < 100_000);
}
