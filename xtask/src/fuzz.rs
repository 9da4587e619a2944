//! Runs libFuzzer on every parser, with the stable compiler and a cap on memory.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use xtask::{cargo, output, root, run, target};

/// Each target, and the samples under `crates` that it starts from.
const TARGETS: [(&str, &[&str]); 18] = [
    ("frames", &["fedferry-core/tests/vectors/frames"]),
    ("fobs", &["fedferry-core/tests/vectors/fobs"]),
    ("streams", &["fedferry-core/tests/vectors/frames"]),
    ("models", &["fedferry-tensor/tests/inputs"]),
    ("npy", &[]),
    ("journal", &["fedferry-resource/tests/golden"]),
    ("pipe", &[]),
    (
        "job",
        &[
            "fedferry-node/src/commands/template",
            "fedferry-node/tests/golden/job-v1",
            "fedferry-node/tests/golden/study-v3",
        ],
    ),
    ("kit", &["fedferry-node/tests/golden/kit-v2"]),
    ("policy", &[]),
    ("membership", &["fedferry-node/tests/golden"]),
    ("audit", &["fedferry-node/tests/golden/audit-v1"]),
    ("app", &["fedferry-node/tests/golden/apps-v1"]),
    ("blocks", &[]),
    ("tables", &[]),
    ("requests", &["fedferry-node/tests/golden/jobs-v1"]),
    ("workflow", &[]),
    ("ledger", &["fedferry-admin/tests/golden"]),
];

/// Further samples, for those that have too few files.
const SAMPLES: [(&str, &[u8]); 10] = [
    ("policy", b"approve = true\nmay_vary = ['lr']\nmetrics = ['val_*']\nsecure_aggregation = true\npeers = []\n[launcher]\nkind = 'slurm'\noptions = ['--time=1']"),
    ("policy", b"[heart]\npath = 'a.csv'\nanalyses = ['glm']\nepsilon = 8\ndelta = 1e-5\nmissing = { a = [0] }\nrecode = { a = { 2 = 1 } }"),
    ("requests", br#"{"Submit": {"text": "{}", "signature": ""}}"#),
    ("requests", br#"{"About": ["380863b9", {"Read": {"start": 1, "name": "a", "offset": 0}}]}"#),
    ("membership", include_bytes!("../fuzz/request.pem")),
    ("app", br#"{"n": 1, "executors": [{"tasks": ["train"], "executor": {"path": "nvflare.app_common.executors.client_api_executor.ClientAPIExecutor", "args": {"execution_mode": "external_process", "command": "python3 {JOB_CUSTOM_DIR}/train.py {n}"}}}]}"#),
    ("blocks", b"\x04\x04\x80\x3f\0\0\0\0\0\0\0\0\0\0\0\0\xff\xff|\x12\x34|\x01"),
    ("tables", include_bytes!("../fuzz/table.csv")),
    ("npy", b"\x93NUMPY\x01\0\x39\0{'descr': '>u2', 'fortran_order': True, 'shape': (2, 2)}\n12345678"),
    ("pipe", b"\x82\xa5topic\xa1t\xa4data\x82\xa7dropped\0\xa7metrics\x91\x96\xa1x\x01\xa6SCALAR\x02\x03\x04"),
];

const COVERAGE: &str = "-Cpasses=sancov-module -Cllvm-args=-sanitizer-coverage-level=4 \
    -Cllvm-args=-sanitizer-coverage-inline-8bit-counters -Cllvm-args=-sanitizer-coverage-pc-table \
    -Cllvm-args=-sanitizer-coverage-trace-compares";

/// Runs the named targets, or all, for `seconds` each.
pub(crate) fn run_targets(seconds: &str, names: &[&str]) -> Result<()> {
    let known = TARGETS.map(|(name, _)| name);
    ensure!(
        names.iter().all(|name| known.contains(name)),
        "the targets are {}",
        known.join(", ")
    );
    // Naming the machine keeps the flags away from build scripts.
    let host = output(Command::new("rustc").args(["--print", "host-tuple"]))?;
    let (host, home) = (host.trim(), target().join("fuzz"));
    let mut build = cargo(&format!(
        "build --locked --package fuzz --profile fuzz --target {host}"
    ));
    run(build
        .env("RUSTFLAGS", COVERAGE)
        .env("CARGO_TARGET_DIR", &home))?;
    for (name, samples) in TARGETS
        .into_iter()
        .filter(|(name, _)| names.is_empty() || names.contains(name))
    {
        let (corpus, folder) = (
            home.join("corpus").join(name),
            tempfile::tempdir_in("/dev/shm")?,
        );
        fs::create_dir_all(&corpus)?;
        SAMPLES
            .iter()
            .filter(|sample| sample.0 == name)
            .enumerate()
            .try_for_each(|(number, (_, bytes))| {
                fs::write(corpus.join(number.to_string()), bytes)
            })?;
        let mut fuzzer = Command::new(home.join(host).join("fuzz/fuzz"));
        fuzzer.arg(corpus).args(
            samples
                .iter()
                .map(|sample| root().join("crates").join(sample)),
        );
        fuzzer.args([
            &format!("-max_total_time={seconds}"),
            "-rss_limit_mb=512",
            "-max_len=8192",
            "-timeout=10",
        ]);
        fuzzer
            .args(["-verbosity=0", "-print_final_stats=1"])
            .current_dir(&home);
        eprintln!("fuzzing {name}");
        run(fuzzer
            .env("FUZZ_TARGET", name)
            .env("FUZZ_FOLDER", folder.path()))
        .with_context(|| format!("the input is in {}", home.display()))?;
    }
    Ok(())
}
