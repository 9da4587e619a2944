//! A site whose trainers run in bubblewrap.

use std::net::TcpListener;
use std::path::Path;
use std::process::Command;

use rustix::process::Signal;
use serde_json::json;

use crate::federation::{ONE_GPU, SERVE, assert_idle, give_a_gpu};
use crate::harness::{Place, Running, after, started_by, until};
use crate::policy::POLICY;
use crate::software::{install, make_python};

pub(crate) const DATASETS: &str = "kits/site-1/local/datasets.toml";
/// Notes each thing that it can do, and then trains.
const PRYING: &str = r#"
can() { what=$1; shift; "$@" >/dev/null 2>&1 && echo "$what" >> "$PLACE/notes/$FEDFERRY_SITE"; }
kit="$PLACE/kits/$FEDFERRY_SITE"
can key cat "$kit/startup/client.key"
can "key by a link" cat "$PLACE/link/$FEDFERRY_SITE/startup/client.key"
can "other job" ls "$kit/other-job"
can network bash -c "echo > /dev/tcp/127.0.0.1/$1"
can processes grep -a "serv[e].kits" /proc/[0-9]*/cmdline -q
can variable test -n "$STUDY"
can "write data" touch "$PLACE/data/new"
can "write kit" touch "$kit/new"
can "write models" touch "$FEDFERRY_CONFIG"
can "read data" cat "$PLACE/data/heart"
can "write app" touch new
can tmp mktemp
exec "$ADD"
"#;

pub(crate) fn sandbox(place: &Place, read: &[&str]) {
    let program = Path::new(env!("CARGO_BIN_EXE_fedferry"));
    let mut read: Vec<_> = read.iter().map(|name| place.path(name)).collect();
    read.push(program.with_file_name("examples"));
    std::fs::create_dir_all(place.path("notes")).unwrap();
    let write = json!([place.path("notes")]);
    place.write(
        POLICY,
        format!(
            "approve = false\n[launcher]\nkind = 'sandbox'\nread = {}\nwrite = {write}\nenv = ['PLACE', 'ADD']",
            json!(read)
        ),
    );
}

/// Only site-1 has the sandbox.
fn start_sites(place: &Place) -> [Running; 2] {
    ["site-1", "site-3"].map(|site| {
        give_a_gpu(place, site);
        place.write(&format!("kits/{site}/other-job/log.txt"), "private");
        place.start(&format!("site kits/{site}"))
    })
}

#[test]
fn a_trainer_can_pry_only_without_the_sandbox() {
    let place = Place::new();
    place.provision("tcp");
    place.write("data/heart", "private");
    std::os::unix::fs::symlink("kits", place.path("link")).unwrap();
    sandbox(&place, &["data", "kits", "link"]);
    let _sites = start_sites(&place);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    place.write("app/pry.sh", PRYING);
    place.job(2, &format!("exec sh pry.sh {port}"), "app = 'app'");
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);
    assert_eq!(place.read("notes/site-1"), "read data\nwrite app\ntmp\n");
    assert_eq!(
        place.read("notes/site-3").lines().count(),
        PRYING.matches("\ncan ").count()
    );
    assert_idle(&place);
}

#[test]
fn a_sandboxed_trainer_s_end_is_told_and_nothing_outlives_it() {
    let place = Place::new();
    place.provision("tcp");
    sandbox(&place, &[]);
    let mut sites = start_sites(&place);
    place.job_at_site_1(1, "kill -9 $$", "");
    place.fails(SERVE, &["killed by signal 9"]);
    sites[0].logs("the trainer ran in a sandbox, which hid from it the network");

    place.job_at_site_1(
        1,
        r#"trap 'touch "$PLACE/notes/told"; exit' TERM; setsid sleep 600 & touch "$PLACE/notes/runs"; wait"#,
        "",
    );
    let mut serve = place.start(SERVE);
    until("it runs", || place.path("notes/runs").exists());
    serve.signal(Signal::INT).ends_with(130);
    until("all of it has gone", || place.trainers().is_empty());
    assert!(place.path("notes/told").exists());

    place.write(POLICY, "approve = false");
    place.fails(SERVE, &["[launcher]", "restart"]);
}

#[test]
fn a_sandbox_that_cannot_work_stops_the_site() {
    let place = Place::new();
    place.provision("tcp");
    for (read, words) in [
        ("gone", "No such file"),
        ("kits/site-1/local", "nothing of the kit"),
        ("/", "other processes"),
    ] {
        sandbox(&place, &[read]);
        for command in ["site", "doctor"] {
            place.fails(
                &format!("{command} kits/site-1"),
                &["sandbox launcher", words],
            );
        }
    }
    sandbox(&place, &[]);
    Running::start(&mut after(
        "PATH=/nowhere",
        &place.command("site kits/site-1"),
    ))
    .fails(&["install the package bubblewrap"]);
    place.edit(POLICY, "/notes", "/kits");
    place.fails("site kits/site-1", &["holds the kit"]);
}

fn add_to_launcher(place: &Place, lines: &str) {
    place.write(POLICY, format!("{}\n{lines}", place.read(POLICY)));
}

/// A site whose `bwrap` runs these `lines` first.
fn with_other_bwrap(place: &Place, lines: &str) -> Command {
    place.script("bin/bwrap", &format!("{lines}\nexec /usr/bin/bwrap \"$@\""));
    after(
        r#"PATH="$PLACE/bin:$PATH""#,
        &place.command("site kits/site-1"),
    )
}

#[test]
fn a_python_and_folders_that_are_reached_through_links_work_inside() {
    let place = Place::new();
    place.provision("tcp");
    let packages = make_python(&place, "disk/env");
    install(&place, &packages, "timm", "1.0");
    let whole = |name| place.path(name).to_str().unwrap().to_owned();
    // The interpreter lies behind a link of its own, in a folder that is not shown.
    let interpreter = place.path("disk/env/bin/python").canonicalize().unwrap();
    place.write("modules/note", "");
    place.link("modules/python", interpreter.to_str().unwrap());
    std::fs::remove_file(place.path("disk/env/bin/python3")).unwrap();
    place.link("disk/env/bin/python3", &whole("modules/python"));
    place.link("home", &whole("disk"));
    place.write("disk/scans/one", "scan");
    place.write("data/note", "");
    place.link("data/scans", &whole("home/scans"));
    sandbox(&place, &["data", "data/scans"]);
    let _site = place.start("site kits/site-1 --python ./home/env/bin/python3");

    let script = r#"cd "$PLACE" && python3 -c 'import importlib.metadata as m; print(m.version("timm"))' > notes/seen \
        && cat data/scans/one home/scans/one disk/scans/one >> notes/seen && [ ! -e modules/note ] && exec "$ADD""#;
    place.job_at_site_1(1, script, "requires = ['timm']");
    place.ok(SERVE);
    assert_eq!(place.read("notes/seen"), "1.0\nscanscanscan");
}

#[test]
fn a_trainer_s_memory_and_temporary_files_have_limits() {
    let place = Place::new();
    place.provision("tcp");
    let script = r#"can() { what=$1; shift; "$@" >/dev/null 2>&1 && printf '%s ' "$what" >> "$PLACE/notes/can"; }
        for folder in /tmp /dev/shm; do
            can small fallocate -l 1M $folder/small; can large fallocate -l 40M $folder/large
        done
        can memory python3 -c 'bytearray(300 << 20)'
        can offline test "$HF_HUB_OFFLINE" = 1
        df -kP /tmp | awk 'NR == 2 { print $2 }' > "$PLACE/notes/room"
        exec "$ADD""#;
    place.job_at_site_1(1, script, "");
    let mut runs = 0;
    let mut can = |lines: &str, mut site: Command| {
        sandbox(&place, &[]);
        add_to_launcher(&place, lines);
        place.write("notes/can", "");
        let _site = Running::start(&mut site);
        runs += 1;
        place.ok(&format!("{SERVE}-{runs}"));
        place.read("notes/can")
    };
    let site = || place.command("site kits/site-1");
    assert_eq!(can("", site()), "small large small large memory offline ");
    let room: u64 = place.read("notes/room").trim().parse().unwrap();
    let memory = fedferry_job::support::linux::memory().unwrap().total >> 10;
    assert!(room.abs_diff(memory / 8) < 64, "{room} of {memory}");
    assert_eq!(can("memory = '256MiB'", site()), "small small offline ");
    assert_eq!(can("tmp = '8MiB'", site()), "small small memory offline ");

    let older = || {
        with_other_bwrap(
            &place,
            r#"case "$*" in --help) exit;; *--size*) exit 1;; esac"#,
        )
    };
    Running::start(&mut older()).fails(&["cannot limit /tmp"]);
    assert_eq!(
        can("memory = '256MiB'", older()),
        "small large small large offline "
    );
}

#[test]
fn apparmor_s_refusal_is_known_by_its_words() {
    let place = Place::new();
    place.provision("tcp");
    sandbox(&place, &[]);
    let refusal = "echo 'bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted' >&2; exit 1";
    Running::start(&mut with_other_bwrap(&place, refusal)).fails(&["AppArmor", "userns,"]);
}

/// Starts site-1 on a machine with a stand-in for NVIDIA's driver. Its GPU 0 has the file `/dev/nvidia5`.
pub(crate) fn start_with_gpus(place: &Place) -> Running {
    give_a_gpu(place, "site-1");
    place.compile("nvml.c", "libnvidia-ml.so.1");
    place.write("libcuda.so.1", "driver");
    let listing = format!(
        "libcuda.so.1 (libc6,x86-64) => {}",
        place.path("libcuda.so.1").display()
    );
    place.script("ldconfig", &format!("echo '{listing}'"));
    let ldconfig = place.path("ldconfig");
    let mut machine = vec![
        "--die-with-parent",
        "--unshare-user",
        "--dev-bind",
        "/",
        "/",
        "--dev",
        "/dev",
    ];
    for file in [
        "/dev/nvidiactl",
        "/dev/nvidia-uvm",
        "/dev/nvidia5",
        "/dev/nvidia6",
    ] {
        machine.extend(["--dev-bind", "/dev/zero", file]);
    }
    machine.extend(["--dev-bind-try", "/dev/fuse", "/dev/fuse"]);
    machine.extend([
        "--ro-bind",
        ldconfig.to_str().unwrap(),
        "/usr/sbin/ldconfig",
    ]);
    let mut site = place.command("site kits/site-1");
    site.env("LD_LIBRARY_PATH", place.path(""));
    Running::start(&mut started_by("bwrap", &machine, &site))
}

/// What a trainer there notes of its GPUs, and what that must be.
pub(crate) const NOTE_GPUS: &str =
    r#"echo "$CUDA_VISIBLE_DEVICES" /dev/nvidia* > "$PLACE/notes/gpus""#;
pub(crate) const LEASED_GPU: &str = "GPU-0 /dev/nvidia-uvm /dev/nvidia5 /dev/nvidiactl\n";

#[test]
fn a_trainer_has_only_its_leased_gpu_and_knows_that_by_its_uuid() {
    let place = Place::new();
    place.provision("tcp");
    sandbox(&place, &[]);
    let _site = start_with_gpus(&place);
    place.job_at_site_1(1, &format!(r#"{NOTE_GPUS}; exec "$ADD""#), ONE_GPU);
    place.ok(SERVE);
    assert_eq!(place.read("notes/gpus"), LEASED_GPU);
}

#[test]
fn no_trainer_can_turn_the_way_to_a_folder_or_a_dataset() {
    let place = Place::new();
    place.provision("tcp");
    place.write("data/heart", "");
    place.write("notes/prepared/heart", "");
    place.link("notes/current", "../data");
    place.link("latest", "notes/current");
    for read in [
        "notes/prepared",
        "notes/current",
        "latest",
        "notes/prepared/../../data",
    ] {
        sandbox(&place, &[read]);
        place.fails("site kits/site-1", &["could put a link in its place"]);
    }
    sandbox(&place, &[]);
    let _site = place.start("site kits/site-1");
    place.write(
        DATASETS,
        format!("heart = {}", json!(place.path("notes/prepared/heart"))),
    );
    for keys in ["datasets = ['heart']", ""] {
        place.job_at_site_1(1, "true", keys);
        place.fails(SERVE, &["within a folder that trainers may write"]);
    }
}

#[test]
fn each_job_sees_where_links_lead_now_and_no_dataset_within_its_own() {
    let place = Place::new();
    place.provision("tcp");
    for name in [
        "first/atlas",
        "second/atlas",
        "scans/open",
        "scans/restricted/closed",
    ] {
        place.write(name, format!("{name} "));
    }
    let turn_to = |target| {
        _ = std::fs::remove_file(place.path("current"));
        place.link("current", target);
    };
    turn_to("first");
    sandbox(&place, &["current"]);
    let [scans, restricted] = ["scans", "scans/restricted"].map(|it| json!(place.path(it)));
    place.write(
        DATASETS,
        format!("scans = {scans}\nrestricted = {restricted}"),
    );
    let mut site = place.start("site kits/site-1");
    site.logs("dials");
    let script = r#"(cd "$PLACE"; cat current/atlas scans/open scans/restricted/closed; touch /dev/new && echo dev) > "$PLACE/notes/seen"; exec "$ADD""#;
    place.job_at_site_1(1, script, "datasets = ['scans']");
    turn_to("second");
    place.ok(SERVE);
    assert_eq!(place.read("notes/seen"), "second/atlas scans/open ");
    turn_to("kits/site-1/startup");
    place.fails(&format!("{SERVE}-2"), &["can no longer use the folders"]);
}
