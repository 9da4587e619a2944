//! A site whose trainers are Slurm jobs.

use rustix::process::Signal;

use crate::cluster::Cluster;
use crate::federation::{ONE_GPU, SERVE};
use crate::harness::{Place, Running, is_alive, until};
use crate::policy::POLICY;
use crate::workflows::{after_rounds, scaffold};

const SLURM: &str = "approve = false\n[launcher]\nkind = 'slurm'\noptions = ['--partition=main', '--time', '1:00:00']\nsetup = 'export FROM_SETUP=yes'";
/// It stalls for as long as the file `stall` is there.
const TRAINER: &str =
    r#"echo $$ >> "$PLACE/pids"; while [ -e "$PLACE/stall" ]; do sleep 0.1; done; exec "$ADD""#;

fn cluster_and_place() -> (Cluster, Place) {
    let place = Place::new();
    place.provision("tcp");
    place.write(POLICY, SLURM);
    (Cluster::start(), place)
}

fn start(cluster: &Cluster, place: &Place, arguments: &str) -> Running {
    Running::start(cluster.give_to(&mut place.command(arguments)))
}

/// Takes both of the node's GPUs.
fn occupy(cluster: &Cluster, partition: &str) -> String {
    cluster.run(&format!(
        "sbatch --parsable -p {partition} --gres=gpu:2 -n4 --wrap 'sleep 600'"
    ))
}

#[test]
fn a_job_waits_in_the_queue_outlasts_an_outage_and_gets_its_gpus() {
    let (mut cluster, place) = cluster_and_place();
    let mut site = start(&cluster, &place, "site kits/site-1");
    let other = occupy(&cluster, "main");
    let script = format!(
        r#"echo "$FROM_SETUP $SLURM_GPUS_ON_NODE $CUDA_VISIBLE_DEVICES '; $(echo %j)" > "$PLACE/seen"; {TRAINER}"#
    );
    place.job_at_site_1(3, &script, "[resources]\nnum_of_gpus = 2");
    place.write("stall", "");
    let mut serve = place.start(SERVE);
    serve.logs("the trainer of site-1 waits in Slurm's queue: Resources");
    assert_eq!(
        place.ok("status kits/site-1")["jobs"][0]["queued"],
        "Resources"
    );
    let shown = place.ok("status kits/server")["sites"][0].take();
    assert!(
        shown["state"] == "queued" && shown["cause"] == "Resources",
        "{shown}"
    );

    cluster.run(&format!("scancel {other}"));
    place.pids(1);
    cluster.while_unreachable(|| _ = site.logs("cannot reach Slurm"));
    site.logs("Slurm answers again");
    std::fs::remove_file(place.path("stall")).unwrap();
    serve.ends_with(0);
    assert_eq!(place.values("out/model.safetensors"), [3.0, 4.0]);
    assert_eq!(place.lines("out/metrics.jsonl").len(), 3);
    assert_eq!(place.read("seen"), "yes 2 0,1 '; %j\n");
    assert!(cluster.jobs().is_empty());
}

#[test]
fn each_end_that_is_slurm_s_doing_is_named_and_counts_as_a_restart() {
    let (cluster, place) = cluster_and_place();
    let _site = start(&cluster, &place, "site kits/site-1");
    place.job_at_site_1(1, TRAINER, &format!("restarts = 2\n{ONE_GPU}"));
    place.write("stall", "");
    let mut serve = place.start(SERVE);

    place.pids(1);
    let urgent = occupy(&cluster, "urgent");
    serve.logs("the trainer was pre-empted");
    cluster.run(&format!("scancel {urgent}"));

    place.pids(2);
    cluster.run("scontrol update job $(squeue -h -p main -o %i) endtime=now+1");
    serve.logs("the trainer reached its time limit");

    place.pids(3);
    cluster.run("scontrol update nodename=node state=down reason=test");
    serve.fails(&["site-1", "the trainer was lost to a node failure"]);
    until("no trainer is left", || !place.pids(3).iter().any(is_alive));
}

#[test]
fn neither_an_abort_nor_a_killed_site_leaves_a_job_behind() {
    let (cluster, place) = cluster_and_place();
    let mut site = start(&cluster, &place, "site kits/site-1");
    place.job_at_site_1(1, TRAINER, ONE_GPU);
    place.write("stall", "");
    let mut serve = place.start(SERVE);
    let aborted = place.pids(1)[0];
    serve.signal(Signal::INT).ends_with(130);
    until("it is cancelled", || {
        cluster.jobs().is_empty() && !is_alive(&aborted)
    });

    let mut serve = place.start(SERVE);
    let left = place.pids(2)[1];
    site.kill();
    let left_job = cluster.jobs();
    assert!(left_job.len() == 1 && is_alive(&left));
    site = start(&cluster, &place, "site kits/site-1");
    site.logs(&format!("cancelling the Slurm job {}", left_job[0]));
    until("it has gone", || !is_alive(&left));
    std::fs::remove_file(place.path("stall")).unwrap();
    serve.ends_with(0);
    assert_eq!(place.values("out/model.safetensors"), [1.0, 2.0]);
    assert!(cluster.jobs().is_empty());
}

#[test]
fn a_trainer_finds_its_state_again_in_the_next_slurm_job() {
    let (cluster, place) = cluster_and_place();
    let _sites = ["site-1", "site-3"].map(|it| start(&cluster, &place, &format!("site kits/{it}")));
    for rounds in [2, 4] {
        scaffold(&place, rounds, "", "");
        place.ok(SERVE);
    }
    assert_eq!(place.values("out/model.safetensors"), after_rounds(4, 4.0));
}

#[test]
fn what_cannot_work_under_slurm_is_named() {
    let (cluster, place) = cluster_and_place();
    place.edit(POLICY, "=main", "=gone");
    for command in ["site", "doctor"] {
        start(&cluster, &place, &format!("{command} kits/site-1"))
            .fails(&["slurm launcher", "invalid partition"]);
    }
    place.write(
        POLICY,
        SLURM.replace("export FROM_SETUP=yes", r#"[ -e "$PLACE/ready" ]"#),
    );
    let _site = start(&cluster, &place, "site kits/site-1");
    place.job_at_site_1(1, "exit 3", "");
    place.fails(SERVE, &["whose script exited with status 1", "slurm.txt"]);
    place.write("ready", "");
    place.fails(SERVE, &["the trainer exited with status 3"]);
    place.job_at_site_1(1, TRAINER, "[resources]\nnum_of_gpus = 3");
    place.fails(
        SERVE,
        &[
            "could not be submitted to Slurm",
            "configuration is not available",
        ],
    );

    place.job_at_site_1(1, TRAINER, &format!("{ONE_GPU}\nmem_per_gpu_in_GiB = 16"));
    place.fails(SERVE, &["mem_per_gpu_in_GiB", "gpu_types"]);

    let class = "nvflare.app_opt.job_launcher.slurm.ClientSlurmJobLauncher";
    place.write(
        "kits/site-3/local/resources.json",
        format!(r#"{{"components": [{{"path": "{class}"}}]}}"#),
    );
    place.fails("site kits/site-3", &[class, "[launcher]"]);
}

#[test]
fn a_drained_node_is_waited_for_and_a_job_gets_the_smallest_type_that_fits() {
    let (cluster, place) = cluster_and_place();
    let types = |types: &str| place.write(POLICY, format!("{SLURM}\ngpu_types = {{ {types} }}"));
    types("h100 = 80");
    start(&cluster, &place, "site kits/site-1").fails(&["h100 under gpu_types"]);

    types("v100 = 32, a100 = 80");
    cluster.run("scontrol update nodename=node state=drain reason=test");
    let mut site = start(&cluster, &place, "site kits/site-1");
    site.logs("out of service");
    let script = format!(r#"echo "$SLURM_JOB_GPUS" >> "$PLACE/given"; {TRAINER}"#);
    let job = |gib| {
        place.job_at_site_1(
            1,
            &script,
            &format!("{ONE_GPU}\nmem_per_gpu_in_GiB = {gib}"),
        )
    };
    job(40);
    let mut serve = place.start(SERVE);
    site.logs("waits in the queue");
    cluster.run("scontrol update nodename=node state=resume");
    serve.ends_with(0);
    job(16);
    place.ok(&format!("{SERVE} --set rounds=2"));
    assert_eq!(place.read("given"), "1\n0\n");
    job(100);
    place.fails(
        &format!("{SERVE} --set rounds=3"),
        &["more than this site has"],
    );
}
