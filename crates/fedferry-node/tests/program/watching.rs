//! `status` on both kinds of kit, and `--monitor` on a coordinator.

use std::io::{Read, Write};
use std::net::TcpStream;

use rustix::process::Signal;
use serde_json::{Value as Json, json};

use crate::federation::{SERVE, federation};
use crate::harness::{Place, until};

/// The status and the body. Further headers may follow the `host`.
fn request(address: &str, line: &str, host: &str) -> (String, String) {
    let mut socket = TcpStream::connect(address).unwrap();
    write!(socket, "{line} HTTP/1.1\r\nHost: {host}\r\n\r\n").unwrap();
    let mut reply = String::new();
    socket.read_to_string(&mut reply).unwrap();
    (
        reply[9..12].into(),
        reply.split_once("\r\n\r\n").unwrap().1.into(),
    )
}

fn waits_for(place: &Place, site: &str, words: &str) {
    until(words, || {
        place.ok(&format!("status kits/{site}"))["waiting"]
            .as_str()
            .is_some_and(|text| text.contains(words))
    });
}

#[test]
fn status_and_the_monitor_say_whom_a_round_waits_for_and_why() {
    let (place, mut sites) = federation("tcp");
    waits_for(&place, "site-1", "Connection refused");
    place.fails("status kits/server", &["no coordinator is running"]);
    place.job(
        3,
        r#"[ $FEDFERRY_SITE = site-1 ] && exec "$ADD"; exec sleep 1000"#,
        "",
    );
    let mut serve = place.start(&format!("{SERVE} --monitor 0"));
    let address = serve.logs("page on http://");
    serve.logs("listening on");
    let get = |path: &str| request(&address, &format!("GET {path}"), &address);
    let states = |status: &Json| {
        json!([
            status["sites"][0]["state"],
            status["sites"][1]["state"],
            status["sites"][1]["awaited"]
        ])
    };

    until("one site is done", || {
        states(&place.ok("status kits/server")) == json!(["done", "training", true])
    });
    waits_for(&place, "site-1", "the next task");
    waits_for(&place, "site-3", "its trainer to connect");
    let status: Json = serde_json::from_str(&get("/status.json").1).unwrap();
    assert_eq!(
        json!([
            status["job"],
            status["phase"],
            status["round"],
            status["rounds"]
        ]),
        json!(["test", "training", 0, 3])
    );
    let metrics = get("/metrics").1;
    assert!(
        metrics.contains("fedferry_site_state{site=\"site-3\",state=\"training\"} 1\n"),
        "{metrics}"
    );

    sites[1].signal(Signal::TERM).ends_with(0);
    until("the site is away", || {
        states(&place.ok("status kits/server")) == json!(["done", "away", true])
    });
    assert!(get("/").1.contains("away: the site is shutting down"));
    for path in ["/", "/status.json", "/metrics"] {
        assert_eq!(
            request(
                &address,
                &format!("GET {path}"),
                &address.replace("127.0.0.1", "example.org")
            )
            .0,
            "403"
        );
    }
    assert_eq!(
        [request(&address, "POST /", &address).0, get("/other").0],
        ["405", "404"]
    );
    place.fails(
        &format!("run job.toml --out other --monitor {address}"),
        &["choose another --monitor"],
    );
    assert!(!place.path("other").exists());

    serve.signal(Signal::INT).ends_with(130);
    assert!(
        place
            .read("out/report.html")
            .contains("round 0 failed: interrupted")
    );
    assert!(place.list("kits/server/.fedferry/coordinators").is_empty());
}

#[test]
fn a_monitor_beyond_loopback_needs_its_token_and_keeps_it() {
    let place = Place::new();
    place.provision("tcp");
    place.job(1, "exec sleep 600", "");
    for command in [SERVE, "run job.toml --out local", "site kits/site-1"] {
        let mut tokens = Vec::new();
        for _ in 0..2 {
            let mut running = place.start(&format!("{command} --monitor 0.0.0.0:0"));
            let url = running.logs(" on http://0.0.0.0:");
            let (port, path) = url.split_at(url.find('/').unwrap());
            let token = path.split_once("?token=").unwrap().1;
            let address = format!("127.0.0.1:{port}");
            let get = |path: &str, host: &str| request(&address, &format!("GET {path}"), host).0;
            let bearing = |token: &str| format!("monitor.example\r\nAuthorization: Bearer {token}");
            assert_eq!(
                [get(path, &address), get("/metrics", &bearing(token))],
                ["200"; 2]
            );
            let wrong = [
                get("/metrics", &address),
                get("/metrics?token=", &address),
                get("/metrics", &bearing(&token[1..])),
            ];
            assert_eq!(wrong, ["401"; 3]);
            match command.starts_with("site") {
                true => assert_eq!(get("/health", &address), "503"),
                false => assert_eq!(
                    [get("/", &address), get("/status.json", &address)],
                    ["401"; 2]
                ),
            }
            tokens.push(token.to_owned());
        }
        assert_eq!(tokens[0], tokens[1]);
    }
}
