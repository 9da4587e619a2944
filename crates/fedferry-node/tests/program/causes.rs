//! What a trainer does wrong, and what its site and the coordinator say of it.

use std::fs;

use rustix::process::Signal;

use crate::federation::{ONE_GPU, SERVE, federation};
use crate::harness::{Place, Running};

#[test]
fn an_exception_s_type_and_place_reach_the_coordinator_and_its_message_does_not() {
    let (place, _sites) = federation("tcp");
    place.write(
        "app/train.py",
        "import json\njson.loads('{}')['patient 7']\n",
    );
    place.job(
        1,
        "exec python3 train.py",
        &format!("app = 'app'\n{ONE_GPU}"),
    );
    let mut serve = place.start(SERVE);
    serve.fails(&["KeyError at train.py, line 2", "/log.txt"]);
    assert!(!serve.log.contains("patient"), "{}", serve.log);
}

#[test]
fn a_second_process_that_speaks_for_the_site_fails_the_job() {
    let place = Place::new();
    place.job(1000, r#""$ADD" 1 & "$ADD" 2 & wait"#, "");
    place.fails(
        "run job.toml",
        &["two of the trainer's processes speak for the site"],
    );
}

#[test]
fn the_rank_of_the_site_itself_is_not_passed_on() {
    let place = Place::new();
    place.job(
        1,
        r#"[ "$SLURM_PROCID,$PMI_RANK,$RANK" = 0,, ] && exec "$ADD""#,
        "",
    );
    let mut command = place.command("run job.toml");
    Running::start(command.env("SLURM_PROCID", "3").env("RANK", "2")).ends_with(0);
}

#[test]
fn what_a_trainer_prints_is_bounded_and_keeps_its_start_and_its_end() {
    let place = Place::new();
    place.job_at_site_1(
        1,
        "echo the start; yes | head -c 3000000; echo the end; exit 3",
        "",
    );
    place.fails(
        "run job.toml --out out --limit log=300KiB",
        &["status 3", "y\nthe end"],
    );
    let size = |name: &String| {
        fs::metadata(place.path(&format!("out/logs/{name}")))
            .unwrap()
            .len()
    };
    let logs = place.list("out/logs");
    assert!(
        logs.iter()
            .filter(|name| name.contains("trainer"))
            .map(size)
            .sum::<u64>()
            <= 300 << 10
    );
    assert!(
        place
            .read("out/logs/site-1.trainer.start.log")
            .starts_with("the start\n")
    );
    assert!(
        place
            .read("out/logs/site-1.trainer.log")
            .ends_with("the end\n")
    );
}

#[test]
fn a_site_or_trainer_may_be_paused_for_as_long_as_idle_allows() {
    let place = Place::new();
    place.provision("tcp");
    // Site 1's trainer stops itself once it has connected, and site 3 is stopped from here.
    let script = r#"[ $FEDFERRY_SITE = site-3 ] || (until [ -e "$PLACE/go" ]; do sleep 0.1; done; kill -STOP $$; sleep 37; kill -CONT $$) & exec "$ADD""#;
    place.job(100, script, "");
    let mut sites =
        ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site} --limit idle=600")));
    let mut serve = place.start(&format!("{SERVE} --limit idle=600"));
    serve.logs("round 0 (");
    sites[1].signal(Signal::STOP);
    place.write("go", "");
    std::thread::sleep(std::time::Duration::from_secs(37)); // other processes' clocks cannot be stepped
    sites[1].signal(Signal::CONT);
    serve.ends_with(0);
    assert!(!serve.log.contains("warning"), "{}", serve.log);
}

#[test]
fn a_site_s_log_and_status_name_each_job_and_its_end() {
    let (place, mut sites) = federation("tcp");
    place.job_at_site_1(1, "exit 3", "");
    let mut serve = place.start(SERVE);
    serve.fails(&["status 3"]);
    assert!(!serve.log.contains("nothing"), "{}", serve.log);
    sites[0].logs(r#"warning: "test", job "#);
    let stamp = sites[0].log[..20].replace(char::is_numeric, "0");
    assert_eq!(stamp, "0000-00-00T00:00:00Z");
    let ended = &place.ok("status kits/site-1")["ended"][0];
    assert!(
        ended["name"] == "test" && ended["error"].as_str().unwrap().contains("status 3"),
        "{ended}"
    );
}
