//! A standing server with three jobs, which is killed at seeded moments.

use std::sync::OnceLock;
use std::time::{Duration, Instant};
use std::{fs, thread};

use super::{ROUNDS, SCHEMES, for_each_seed, logged_points};
use crate::federation::{ONE_GPU, give_a_gpu};
use crate::harness::{LONG, Place};
use crate::relay::Relay;
use crate::standing::serve;
use crate::studies::EVALUATE;

const SITES: [&str; 3] = ["site-1", "site-3", "site-4"];
const FILES: [&str; 3] = [
    "model.safetensors",
    "best_model.safetensors",
    "evaluation.jsonl",
];

/// For each job: its files, and the points that it has logged.
type Results = Vec<([Vec<u8>; FILES.len()], Vec<String>)>;

/// Two of the jobs need the same GPUs, and the third runs beside them. Also returns how often the server was killed.
fn run(seed: u64, mut kills: u32) -> (Results, u64) {
    let (place, port, mut dice) = (
        Place::new(),
        xtask::free_port(),
        fastrand::Rng::with_seed(seed),
    );
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --sites {} --researchers ana,ben --no-approval --scheme {}",
        SITES.join(","),
        SCHEMES[seed as usize % SCHEMES.len()]
    ));
    let relays = SITES.map(|site| Relay::for_site(&place, site, port));
    let mut server = serve(&place, "");
    let jobs = [
        (
            "ana",
            format!("[strategy]\nname = 'fedadam'\nlearning_rate = 1\n{ONE_GPU}"),
        ),
        ("ben", format!("[secure_aggregation]\n{ONE_GPU}")),
        (
            "ana",
            "[tensors]\nlocal = ['head']\n[transfer]\nbits = 4".into(),
        ),
    ];
    let values: Vec<_> = (0..300_000)
        .map(|index| (index % 9973) as f32 / 7001.0)
        .collect();
    let ids = jobs.map(|(who, tables)| {
        place.study(ROUNDS, "", &format!("{EVALUATE}{tables}"));
        place.edit("job.toml", "'site-3']", "'site-3', 'site-4']");
        place.tensors("start.safetensors", &[("head", &[2.0]), ("w", &values)]);
        let submitted = place.ok(&format!("submit kits/{who} job.toml"));
        submitted["id"].as_str().unwrap().to_owned()
    });
    let _sites = SITES.map(|site| {
        give_a_gpu(&place, site);
        place.start(&format!("site kits/{site}"))
    });

    let has_ended = |id: &String| {
        let record = place.read(&format!("kits/server/jobs/{id}/job.json"));
        assert!(!record.contains(r#""state": "failed""#), "{record}");
        record.contains(r#""state": "finished""#)
    };
    // Measured in traffic, so that kills fall anywhere in the jobs whatever the machine's speed.
    let traffic = || relays.iter().map(Relay::carried).sum::<u64>();
    let mut next_due =
        || traffic() + [dice.u64(1..50_000), dice.u64(1..60_000_000)][dice.usize(..2)];
    let (began, mut due, mut struck) = (Instant::now(), next_due(), 0);
    while !ids.iter().all(has_ended) {
        assert!(began.elapsed() < 3 * LONG, "the jobs do not finish");
        assert!(server.exit().is_none());
        if kills > 0 && traffic() >= due {
            server.kill();
            server = serve(&place, "");
            (kills, struck, due) = (kills - 1, struck + 1, next_due());
        }
        thread::sleep(Duration::from_millis(2));
    }

    let results = ids.iter().map(|id| {
        place.ok(&format!("fetch kits/server {id} --out {id}"));
        let files = FILES.map(|name| fs::read(place.path(id).join(name)).unwrap());
        (files, logged_points(&place, id))
    });
    (results.collect(), struck)
}

#[test]
fn each_job_of_a_server_that_is_killed_ends_with_its_undisturbed_bytes() {
    let undisturbed = OnceLock::new();
    for_each_seed(1, 10, |seed| {
        let (results, struck) = run(seed, 6);
        assert!(results == *undisturbed.get_or_init(|| run(0, 0).0));
        struck
    });
}
