//! Trainers in a real Apptainer image, which has Python and the wheel. `cargo xtask containers` makes that.

use std::net::TcpListener;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::cluster::Cluster;
use crate::federation::{ONE_GPU, SERVE};
use crate::harness::{Place, Running, examples, started_by, until};
use crate::policy::POLICY;
use crate::sandbox::{DATASETS, LEASED_GPU, NOTE_GPUS, start_with_gpus};

const TRAINER: &str = r#"
import fedferry.client as flare
flare.init()
while flare.is_running():
    model = flare.receive()
    flare.send(flare.FLModel(params={"w": model.params["w"] + 1}))
"#;
/// Notes each thing that it can do, and then trains.
const PRYING: &str = r#"
can() { what=$1; shift; "$@" >/dev/null 2>&1 && echo "$what" >> "$PLACE/notes/can"; }
kit="$PLACE/kits/site-1"
can key cat "$kit/startup/client.key"
can "other job" ls "$kit/other-job"
can "other dataset" cat "$PLACE/records/cancer.csv"
can network bash -c "echo > /dev/tcp/127.0.0.1/$1"
can processes grep -a "serv[e].kits" /proc/[0-9]*/cmdline -q
can variable test -n "$STUDY"
can "machine's programs" test -e /usr/sbin/slurmd
can "write dataset" touch "$PLACE/records/heart.csv"
can "write data" touch "$PLACE/da,t:a/new"
can "write models" touch "$FEDFERRY_CONFIG"
can "read dataset" cat "$PLACE/records/heart.csv"
can "read data" cat "$PLACE/da,t:a/atlas"
can "write app" touch new
can "large tmp" python3 -c 'import os; open(os.path.expanduser("~/large"), "wb").write(bytes(100 << 20)); os.remove(os.path.expanduser("~/large"))'
can "text as it is" test "$WORDS" = '$(echo run); `id`'
exec python3 train.py
"#;
const ALLOWED: &str = "read dataset\nread data\nwrite app\nlarge tmp\ntext as it is\n";

fn image() -> String {
    std::env::var("FEDFERRY_IMAGE").expect("`cargo xtask containers` runs this test")
}

/// The policy's table with which the example trainers run in the image.
pub(crate) fn launcher_for_examples() -> String {
    format!(
        "[launcher]\nkind = 'apptainer'\nimages.default = {}\nread = [{}]\nenv = ['PLACE', 'STUDY', 'LD_LIBRARY_PATH=/opt/env/lib']",
        json!(image()),
        json!(examples())
    )
}

/// One with kits, and the files that a trainer tries to reach.
fn place_with_files() -> Place {
    let place = Place::new();
    place.provision("tcp");
    for file in [
        "records/heart.csv",
        "records/cancer.csv",
        "da,t:a/atlas",
        "notes/can",
        "kits/site-1/other-job/log.txt",
    ] {
        place.write(file, "");
    }
    place
}

/// One whose site-1 has the image under this `kind` of launcher.
fn place_with_image(kind: &str) -> Place {
    let place = place_with_files();
    let path = |name| json!(place.path(name));
    let [heart, cancer] = ["records/heart.csv", "records/cancer.csv"].map(path);
    place.write(
        DATASETS,
        format!("heart.path = {heart}\ncancer.path = {cancer}"),
    );
    let [read, write] = ["da,t:a", "notes"].map(path);
    place.write(
        POLICY,
        format!(
            "approve = false\n[launcher]\nkind = '{kind}'\nimages = {{ numpy = {} }}\nread = [{read}]\nwrite = [{write}]\nenv = ['PLACE', 'WORDS=$(echo run); `id`']\n",
            json!(image())
        ),
    );
    place.write("app/train.py", TRAINER);
    place
}

fn job(place: &Place, script: &str, more: &str) {
    place.job_at_site_1(2, script, &format!("app = 'app'\nimage = 'numpy'\n{more}"));
}

/// Returns the job's result.
fn pry(place: &Place, more: &str) -> serde_json::Value {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    place.write("app/pry.sh", PRYING);
    job(
        place,
        &format!("exec sh pry.sh {port}"),
        &format!("datasets = ['heart']\n{more}"),
    );
    let result = place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [2.0, 3.0]);
    result
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_trainer_in_an_image_reaches_only_what_its_job_lists() {
    let place = place_with_image("apptainer");
    let mut site = place.command("site kits/site-1");
    let _site = Running::start(site.env("APPTAINER_BIND", place.path("kits")));
    let result = pry(&place, "requires = ['fedferry', 'numpy>=1.24']");
    assert_eq!(place.read("notes/can"), ALLOWED);
    assert_eq!(
        result["software"]["site-1"]["fedferry"],
        env!("CARGO_PKG_VERSION")
    );

    let hash = xtask::output(Command::new("sha256sum").arg(image())).unwrap();
    let audited = place.ok("audit kits/site-1")["jobs"][0]["image"].take();
    assert_eq!(audited, json!({"name": "numpy", "sha256": hash[..64]}));
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_slurm_job_in_an_image_reaches_no_more() {
    let (cluster, place) = (Cluster::start(), place_with_image("slurm"));
    let _site = Running::start(cluster.give_to(&mut place.command("site kits/site-1")));
    let result = pry(&place, &format!("requires = ['numpy']\n{ONE_GPU}"));
    assert_eq!(place.read("notes/can"), ALLOWED);
    assert!(result["software"]["site-1"]["numpy"].is_string());
    assert!(cluster.jobs().is_empty());
}

/// The same script shows that each of its tries can succeed.
#[test]
fn a_trainer_can_pry_outside_an_image() {
    let place = place_with_files();
    let mut site = place.command("site kits/site-1");
    site.env("HOME", place.path("notes"))
        .env("WORDS", "$(echo run); `id`");
    let _site = Running::start(&mut site);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    place.write(
        "app/pry.sh",
        PRYING.replace("python3 train.py", r#""$ADD""#),
    );
    place.job_at_site_1(1, &format!("exec sh pry.sh {port}"), "app = 'app'");
    place.ok(SERVE);
    assert_eq!(
        place.read("notes/can").lines().count(),
        PRYING.matches("\ncan ").count()
    );
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_trainer_in_an_image_has_only_its_leased_gpu_and_the_driver() {
    let place = place_with_image("apptainer");
    let _site = start_with_gpus(&place);
    let library = r#"cat "${LD_LIBRARY_PATH##*:}/libcuda.so.1" > "$PLACE/notes/library""#;
    job(
        &place,
        &format!("{NOTE_GPUS}; {library}; exec python3 train.py"),
        ONE_GPU,
    );
    place.ok(SERVE);
    assert_eq!(place.read("notes/gpus"), LEASED_GPU);
    assert_eq!(place.read("notes/library"), "driver");
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_container_has_neither_the_site_s_terminal_nor_the_kernel_s_settings() {
    let place = place_with_image("apptainer");
    let with_terminal = "import pty, sys; pty.spawn(sys.argv[1:], lambda it: b' ' if __import__('os').read(it, 1024) else b'')";
    let mut site = started_by(
        "python3",
        &["-c", with_terminal],
        &place.command("site kits/site-1"),
    );
    let _site = Running::start(site.stdin(std::process::Stdio::null()));
    let script = r#"for file in /dev/tty /proc/sys/kernel/core_pattern /proc/sysrq-trigger /sys/fs/cgroup/cgroup.procs "$PLACE/notes/can"; do
        (true >> "$file") 2>/dev/null && echo "${file##*/}" >> "$PLACE/notes/can"; done; exec python3 train.py"#;
    job(&place, script, "");
    place.ok(SERVE);
    assert_eq!(place.read("notes/can"), "can\n");
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_container_s_end_is_told_and_nothing_outlives_it() {
    let place = place_with_image("apptainer");
    place.write(POLICY, place.read(POLICY) + "memory = '512MiB'");
    let mut site = place.start("site kits/site-1");
    job(&place, "kill -9 $$", "");
    place.fails(SERVE, &["killed by signal 9"]);
    site.logs("the trainer ran in a container, which hid from it the network");
    place.write("app/greedy.py", "bytearray(600 << 20)");
    job(&place, "exec python3 greedy.py", "");
    place.fails(SERVE, &["MemoryError"]);

    let runs = place.path("notes/runs");
    job(
        &place,
        r#"python3 -c 'import os, time; os.setsid(); time.sleep(600)' & touch "$PLACE/notes/runs"; wait"#,
        "",
    );
    for is_site_killed in [false, true] {
        let mut serve = place.start(SERVE);
        until("it runs", || runs.exists());
        assert!(!place.trainers().is_empty());
        if is_site_killed {
            site.kill();
        } else {
            serve.signal(Signal::INT).ends_with(130);
        }
        until("all of it has gone", || place.trainers().is_empty());
        std::fs::remove_file(&runs).unwrap();
        serve.kill();
    }
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn what_a_container_cannot_do_or_hide_is_refused() {
    let place = place_with_image("apptainer");
    let policy = place.read(POLICY);
    for (from, to, words) in [
        ("/da,t:a", "/kits", "holds the kit"),
        ("/da,t:a", "/notes/can", "could put a link"),
        (&image(), "/nowhere.sif", "cannot use its image numpy"),
        (&image(), "/etc/passwd", "it says"),
    ] {
        place.write(POLICY, policy.replace(from, to));
        place.fails("site kits/site-1", &["apptainer launcher", words]);
    }
    place.write(POLICY, policy);
    let records = json!(place.path("records"));
    place.write(
        DATASETS,
        format!("{}\nall.path = {records}", place.read(DATASETS)),
    );
    let _site = place.start("site kits/site-1");
    for (keys, words) in [
        ("", "set image in the job file to one of numpy"),
        ("image = 'torch'", "only numpy"),
        (
            "image = 'numpy'\nrequires = ['torch']",
            "image numpy lacks torch",
        ),
        (
            "image = 'numpy'\ndatasets = ['all']",
            "one that the job does not list",
        ),
    ] {
        place.job_at_site_1(1, "true", keys);
        place.fails(SERVE, &[words]);
    }
}

#[test]
#[ignore = "it needs Apptainer; run `cargo xtask containers`"]
fn a_listed_folder_may_not_show_another_dataset() {
    let place = place_with_image("apptainer");
    place.edit(POLICY, "/da,t:a", "/records");
    let _site = place.start("site kits/site-1");
    job(&place, "true", "datasets = ['heart']");
    place.fails(SERVE, &["a dataset that the job does not list"]);
}
