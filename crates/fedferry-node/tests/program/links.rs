//! Who gets a link to the coordinator, by which way, and what is said to those who do not.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use crate::federation::{ONE_GPU, SERVE, federation};
use crate::harness::{Place, Running};
use crate::quorum::ON_GO;

const ADD: &str = r#"exec "$ADD""#;

#[test]
fn a_copy_of_a_running_site_s_kit_is_refused_and_the_job_goes_on() {
    let (place, mut sites) = federation("tcp");
    xtask::run(
        Command::new("cp")
            .args(["-R", "kits/site-1", "copy"])
            .current_dir(place.path("")),
    )
    .unwrap();
    place.job(1, ON_GO, ONE_GPU);
    let mut serve = place.start(SERVE);
    sites[0].logs("the trainer has the task");
    let mut copy = place.start("site copy");
    for end in [&mut copy, &mut serve] {
        end.logs("the name site-1 is in use, from 127.0.0.1:");
    }
    place.write("go", "");
    serve.ends_with(0);
    assert_eq!(serve.log.matches("warning").count(), 1, "{}", serve.log);
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
}

#[test]
fn a_site_that_is_not_in_the_job_is_told_once_and_keeps_asking_each_second() {
    let place = Place::new();
    place.provision("tcp");
    place.job_at_site_1(1, ON_GO, "");
    let mut serve = place.start(&format!("{SERVE} --log-level debug"));
    serve.logs("listening");
    let mut other = place.start("site kits/site-3");
    for _ in 0..4 {
        serve.logs("site-3 is not among this job's sites");
    }
    other.signal(rustix::process::Signal::TERM).ends_with(0);
    for log in [&serve.log, &other.log] {
        assert!(
            log.matches("warning").count() == 1 && !log.contains("identity check"),
            "{log}"
        );
    }
    assert!(other.log.contains("next attempt in 1s, and so on"));
}

#[test]
fn a_coordinator_with_a_host_s_name_listens_on_ipv4_and_ipv6() {
    let place = Place::new();
    let port = xtask::free_port();
    place.ok(&format!(
        "provision kits --server fl.example.org:{port} --sites site-1,site-3"
    ));
    place.job(1, ADD, "");
    let mut serve = place.start(SERVE);
    serve.logs("listening");
    assert!(TcpStream::connect(("127.0.0.1", port)).is_ok());
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    assert_eq!(TcpStream::connect(("::1", port)).is_ok(), has_ipv6);
}

/// A proxy that answers every request with 403.
fn refusing_proxy() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    std::thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            let request = BufReader::new(&socket).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            _ = (&socket).write_all(b"HTTP/1.1 403 Forbidden\r\n\r\n");
        }
    });
    address
}

/// Waits until a site with these variables logs `words`, while its server listens.
fn dials(place: &Place, variables: Vec<(&str, &str)>, words: &str) {
    place.job(1, ADD, "");
    let mut serve = place.start(SERVE);
    serve.logs("listening");
    let mut site = Running::start(place.command("site kits/site-1").envs(variables));
    site.logs(words);
    assert_eq!(
        site.log.contains("connected without"),
        words.contains("connected without")
    );
}

#[test]
fn a_set_proxy_is_the_only_way_out_for_our_own_kits() {
    let (refusing, dead) = (
        refusing_proxy(),
        format!("127.0.0.1:{}", xtask::free_port()),
    );
    let place = Place::new();
    place.provision("tcp");
    dials(&place, vec![("HTTPS_PROXY", &refusing)], "403 Forbidden");
    dials(
        &place,
        vec![("HTTPS_PROXY", &dead)],
        &format!("the proxy failed: {dead}"),
    );
    dials(
        &place,
        vec![("HTTPS_PROXY", &refusing), ("NO_PROXY", "127.0.0.1")],
        "registered",
    );

    place.ok("provision far --server fl.invalid:8002 --sites site-1");
    let socks = ("HTTPS_PROXY", "socks5://127.0.0.1:1");
    Running::start(place.command("site far/site-1").envs([socks]))
        .fails(&["cannot use HTTPS_PROXY"]);
    Running::start(
        place
            .command("site far/site-1")
            .envs([socks, ("NO_PROXY", "fl.invalid")]),
    )
    .logs("dials");
}

#[test]
fn nvflare_s_kit_connects_wherever_it_would_under_nvflare_unless_a_proxy_refuses() {
    let [dead, other] = [(); 2].map(|()| format!("127.0.0.1:{}", xtask::free_port()));
    let refusing = refusing_proxy();
    for (scheme, variables, words) in [
        (
            "tcp",
            vec![("HTTPS_PROXY", &*refusing)],
            "403 Forbidden".into(),
        ),
        (
            "tcp",
            vec![("HTTPS_PROXY", &*dead)],
            "connected without the proxy, as NVFlare does".into(),
        ),
        (
            "grpc",
            vec![("https_proxy", &dead), ("no_grpc_proxy", "127.0.0.1")],
            "registered".into(),
        ),
        (
            "grpc",
            vec![("https_proxy", &dead), ("no_proxy", "*")],
            "registered".into(),
        ),
        (
            "grpc",
            vec![("grpc_proxy", &dead), ("https_proxy", &other)],
            format!("the proxy failed: {dead}"),
        ),
        (
            "grpc",
            vec![("http_proxy", &dead)],
            format!("the proxy failed: {dead}"),
        ),
        (
            "grpc",
            vec![("https_proxy", &dead), ("HTTPS_PROXY", &other)],
            format!("the proxy failed: {dead}"),
        ),
    ] {
        let place = Place::new();
        place.provision_as_nvflare(scheme);
        dials(&place, variables, &words);
    }
}

#[test]
fn an_app_past_a_site_s_frame_limit_fails_the_job_by_name() {
    let place = Place::new();
    place.provision("tcp");
    let mut noise = vec![0; 3 << 20];
    blake3::Hasher::new().finalize_xof().fill(&mut noise);
    place.write("app/noise", noise);
    place.job(1, ADD, "app = 'app'");
    let _sites = [
        place.start("site kits/site-1 --limit frame=2MiB"),
        place.start("site kits/site-3"),
    ];
    place.fails(SERVE, &["the limit `frame` of site-1, which is 2097152"]);
}

#[test]
fn past_the_limit_on_connections_both_ends_name_it() {
    let place = Place::new();
    place.provision("tcp");
    place.job(1, ADD, "");
    let mut serve = place.start(&format!("{SERVE} --limit connections=1"));
    let mut first = place.start("site kits/site-1");
    first.logs("registered");
    let mut second = place.start("site kits/site-3");
    for end in [&mut second, &mut serve] {
        end.logs("its limit `connections`, which is 1");
    }
}

#[test]
fn receive_listens_at_any_log_level() {
    let place = Place::new();
    let port = xtask::free_port();
    let _receive = place.start(&format!(
        "receive tcp://127.0.0.1:{port} --out copy --log-level error"
    ));
    crate::harness::until("it listens", || {
        TcpStream::connect(("127.0.0.1", port)).is_ok()
    });
}
