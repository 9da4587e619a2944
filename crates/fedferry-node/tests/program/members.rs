//! An authority: joining by request, renewing and revoking.

use std::process::Command;

use rustix::process::Signal;
use serde_json::Value as Json;

use crate::federation::SERVE;
use crate::harness::{Place, Running, started_by, until};

pub(crate) const LIST: &str = "kits/server/startup/revoked.pem";

/// An authority in `ca`, and the kits of the server and of `sites`, each of which has made its own key and asks for no approval.
pub(crate) fn with_authority(sites: &[&str]) -> Place {
    let place = Place::new();
    let port = xtask::free_port();
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --authority ca"
    ));
    for site in sites {
        certify(&place, site, "");
    }
    place
}

/// Request, sign with `flags`, and accept.
pub(crate) fn certify(place: &Place, name: &str, flags: &str) -> Json {
    let request = place.ok(&format!("kit request kits/{name} --name {name}"));
    let signed = place.ok(&format!(
        "kit sign ca kits/{name}/request.pem --out answer.pem{flags}"
    ));
    let root = match flags {
        "" => format!(" --root {}", signed["root_fingerprint"].as_str().unwrap()),
        _renewal => String::new(),
    };
    let accepted = place.ok(&format!("kit accept kits/{name} answer.pem{root}"));
    if name != "server" {
        place.write(&format!("kits/{name}/local/policy.toml"), "approve = false");
    }
    assert_eq!(request["fingerprint"].as_str().unwrap().len(), 64);
    assert_eq!(request["fingerprint"], signed["fingerprint"]);
    assert_eq!(signed["root_fingerprint"], accepted["root_fingerprint"]);
    signed
}

/// Whether it succeeds, and all that it prints.
fn openssl(place: &Place, arguments: &str) -> (bool, String) {
    let mut command = Command::new("openssl");
    let output = command
        .args(arguments.split(' '))
        .current_dir(place.path(""))
        .output();
    let output = output.expect("the tests need openssl");
    (
        output.status.success(),
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    )
}

fn verify(place: &Place, certificate: &str) -> (bool, String) {
    openssl(
        place,
        &format!("verify -crl_check -CAfile ca/rootCA.pem -CRLfile ca/revoked.pem {certificate}"),
    )
}

fn site(place: &Place, name: &str) -> Running {
    place.start(&format!("site kits/{name}"))
}

#[test]
fn sites_join_by_request_renew_and_enter_a_resumed_job() {
    let place = with_authority(&["site-1"]);
    let mode = |name| place.mode(name);
    assert_eq!(
        [
            mode("ca"),
            mode("ca/root.key"),
            mode("kits/site-1/startup/client.key")
        ],
        [0o700, 0o600, 0o600]
    );
    let mut first = site(&place, "site-1");
    place.job_at_site_1(1, r#"exec "$ADD""#, "");
    place.ok(SERVE);

    let before = place.read("kits/site-1/startup/client.key");
    place.ok("kit request kits/site-3 --name site-3");
    let key = place.read("kits/site-3/startup/client.key");
    place.fails("site kits/site-3", &["no answer yet", "kit accept"]);
    let signed = certify(&place, "site-3", "");
    assert_eq!(place.read("kits/site-3/startup/client.key"), key);
    let (_, shown) = openssl(&place, "x509 -in ca/rootCA.pem -noout -fingerprint -sha256");
    assert!(
        shown
            .replace(':', "")
            .to_lowercase()
            .contains(signed["root_fingerprint"].as_str().unwrap())
    );
    let _third = site(&place, "site-3");
    place.job(2, r#"exec "$ADD""#, "");
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [3.5, 4.5]);

    place.ok("kit request kits/site-1");
    place.fails(
        "kit sign ca kits/site-1/request.pem --out a.pem",
        &["site-1 is in use", "--renew"],
    );
    assert_eq!(place.read("kits/site-1/startup/client.key"), before);
    certify(&place, "site-1", " --renew");
    assert_ne!(place.read("kits/site-1/startup/client.key"), before);
    place.ok("kit request kits/server");
    place.fails(
        "kit sign ca kits/server/request.pem --out a.pem --renew",
        &["add --server"],
    );
    let old =
        ["server", "submitter"].map(|name| place.read(&format!("kits/server/startup/{name}.crt")));
    certify(&place, "server", " --server");
    for (name, old) in ["server", "submitter"].iter().zip(old) {
        let file = format!("kits/server/startup/{name}.crt");
        assert!(place.read(&file) != old && verify(&place, &file).0);
    }
    first.signal(Signal::TERM).ends_with(0);
    let _first = site(&place, "site-1");
    place.job(3, r#"exec "$ADD""#, "");
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [6.0, 7.0]);

    let listed = place.ok("kit list ca");
    let names = listed["certificates"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["name"].as_str().unwrap());
    assert_eq!(
        names.collect::<Vec<_>>().join(" "),
        "server server site-1 site-1 site-3 submitter submitter"
    );
}

#[test]
fn a_request_yields_a_site_s_certificate_and_no_more() {
    let place = with_authority(&["site-1"]);
    assert!(openssl(&place, "genrsa -out own.key 2048").0);
    let request = |subject: &str| {
        let wishes = "-addext basicConstraints=CA:TRUE -addext subjectAltName=IP:127.0.0.1 -addext keyUsage=keyCertSign";
        assert!(
            openssl(
                &place,
                &format!("req -new -key own.key -out own.pem -subj {subject} {wishes}")
            )
            .0
        );
    };
    let sign = "kit sign ca own.pem --out answer.pem";
    for (subject, words) in [
        ("/CN=server", "no site can be named server"),
        ("/CN=127.0.0.1", "cannot be a site's name"),
        ("/CN=submitter@fedferry", "cannot be a site's name"),
        ("/CN=SITE-1", "only in case"),
        ("/O=nobody", "names nobody"),
    ] {
        request(subject);
        place.fails(sign, &[words]);
    }
    request("/CN=greedy/O=other/unstructuredName=lead");
    place.fails(
        &format!("{sign} --server"),
        &["only the request of the server's kit"],
    );
    place.fails(&format!("{sign} --renew"), &["no site greedy"]);
    place.fails("kit sign ca own.pem --out ca/root.key", &["exists already"]);
    place.ok(sign);
    let (_, shown) = openssl(&place, "x509 -in answer.pem -noout -text");
    assert!(
        shown.contains("DNS:greedy") && verify(&place, "answer.pem").0,
        "{shown}"
    );
    for wish in ["CA:TRUE", "lead", "other", "127.0.0.1", "Certificate Sign"] {
        assert!(!shown.contains(wish), "{wish}");
    }
    request("/CN=twin");
    place.fails(sign, &["its key is that of greedy"]);
    place.fails(
        "kit accept kits/site-1 answer.pem",
        &["answers no request of this kit"],
    );
    place.fails(
        "kit request kits/site-1 --name other",
        &["the kit of site-1"],
    );

    let stranger = with_authority(&[]);
    stranger.write("request.pem", place.read("kits/site-1/request.pem"));
    stranger.ok("kit sign ca request.pem --out answer.pem");
    place.write("answer.pem", stranger.read("answer.pem"));
    place.fails(
        "kit accept kits/site-1 answer.pem",
        &["another federation's root"],
    );
    for authority in ["ca", "more/server/ca", "kits/site-1/local/ca"] {
        place.fails(
            &format!("provision more --server a:1 --authority {authority}"),
            &[authority],
        );
    }
    place.job(1, "true", "app = 'ca'");
    place.fails(SERVE, &["root key, which would go to every site"]);
}

#[test]
fn a_site_that_is_revoked_during_a_round_is_dropped_and_told() {
    let place = with_authority(&["site-1", "site-3"]);
    let (_first, mut third) = (site(&place, "site-1"), site(&place, "site-3"));
    let script =
        r#"[ "$FEDFERRY_SITE" = site-1 ] || { echo $$ > "$PLACE/pids"; sleep 600; }; exec "$ADD""#;
    place.job(2, script, "min_sites = 1\ngrace = inf");
    let empty = place.read("ca/revoked.pem");
    let mut serve = place.start(SERVE);
    place.pids(1);
    assert!(verify(&place, "kits/site-3/startup/client.crt").0);
    place.fails("kit revoke ca server", &["only those can be revoked"]);
    place.ok("kit revoke ca site-3");
    place.write(LIST, "half a list");
    serve.logs("error: the revocation list");
    place.write(LIST, place.read("ca/revoked.pem"));
    serve.logs("site-3 has left the job: its certificate has been revoked");
    serve.ends_with(0);
    assert_eq!(place.values("out/model.safetensors"), [2.0, 3.0]);

    let (is_valid, why) = verify(&place, "kits/site-3/startup/client.crt");
    assert!(!is_valid && why.contains("certificate revoked"), "{why}");
    assert!(verify(&place, "kits/site-1/startup/client.crt").0);
    let stranger = with_authority(&[]);
    let latest = place.read(LIST);
    for (list, words) in [
        (empty, "older than one that this kit has seen"),
        (
            stranger.read("ca/revoked.pem"),
            "not signed by this federation's root",
        ),
        (latest[..300].into(), "not one whole revocation list"),
        (String::new(), "not one whole revocation list"),
    ] {
        place.write(LIST, list);
        place.fails(SERVE, &["revoked.pem", words]);
    }
    std::fs::remove_file(place.path(LIST)).unwrap();
    place.fails(SERVE, &["must be the authority's latest"]);

    place.write(LIST, latest);
    place.job(3, r#"exec "$ADD""#, "");
    let mut serve = place.start(SERVE);
    third.logs("site-3 is barred, since its certificate has been revoked");
    until("the barred site has ended its trainer", || {
        place.trainers().is_empty()
    });
    place.fails(
        "kit sign ca kits/site-3/request.pem --out a.pem --renew",
        &["its key has been revoked"],
    );
    certify(&place, "site-3", " --renew");
    third.signal(Signal::TERM).ends_with(0);
    let _third = site(&place, "site-3");
    serve.ends_with(0);
    assert_eq!(place.values("out/model.safetensors"), [4.5, 5.5]);
}

#[test]
fn a_certificate_s_end_is_warned_of_from_30_days_before() {
    let place = with_authority(&["site-1"]);
    for (key, subject, days) in [
        ("site-1/startup/client", "site-1", 20),
        ("server/startup/submitter", "submitter", 29),
    ] {
        place.write("extensions", "keyUsage=digitalSignature");
        assert!(
            openssl(
                &place,
                &format!("req -new -key kits/{key}.key -out short.pem -subj /CN={subject}")
            )
            .0
        );
        let sign = "x509 -req -in short.pem -CA ca/rootCA.pem -CAkey ca/root.key -set_serial 7 -extfile extensions";
        assert!(openssl(&place, &format!("{sign} -days {days} -out kits/{key}.crt")).0);
    }
    place.job(1, "true", "");
    let mut serve = place.start(SERVE);
    serve.logs("the certificate of submitter expires in 28 days");
    serve.logs("listening");
    assert!(!serve.log.contains("127.0.0.1 expires"));
    place.says(
        "doctor kits/site-1",
        &["the certificate of site-1 expires in 19 days"],
    );
    site(&place, "site-1").logs("the certificate of site-1 expires in 19 days; renew it");
}

#[test]
fn the_register_of_format_1_opens() {
    let place = with_authority(&[]);
    place.copy_golden("authority-v1", "ca");
    place.ok("kit revoke ca site-1");
    let listed = &place.ok("kit list ca")["certificates"];
    assert_eq!(
        [&listed[1]["name"], &listed[1]["state"], &listed[2]["state"]],
        ["site-1", "revoked", "revoked"]
    );
    let (_, shown) = openssl(&place, "crl -in ca/revoked.pem -noout -text");
    assert_eq!(shown.matches("Serial Number:").count(), 2, "{shown}");
}

#[test]
fn a_full_register_signs_no_more_and_still_lists_and_revokes() {
    let place = with_authority(&["site-1"]);
    let mut register: Json = serde_json::from_str(&place.read("ca/authority.json")).unwrap();
    let certificates = register["certificates"].as_array_mut().unwrap();
    let mut other = certificates.last().unwrap().clone();
    other["name"] = "x".repeat(64).into();
    certificates.resize(40_000, other);
    certificates[39_999]["name"] = "x".repeat(70_000).into();
    place.write("ca/authority.json", register.to_string());
    place.ok("kit request kits/site-2 --name site-2");
    place.fails(
        "kit sign ca kits/site-2/request.pem --out other.pem",
        &["limit of 40000 certificates"],
    );
    place.ok("kit revoke ca site-1");
    let listed = place.ok("kit list ca");
    assert_eq!(listed["certificates"].as_array().unwrap().len(), 40_000);
}

#[test]
fn a_new_kit_takes_only_a_root_that_its_operator_has_confirmed() {
    let (place, stranger) = (with_authority(&[]), with_authority(&[]));
    place.ok("kit request kits/site-1 --name site-1");
    stranger.write("request.pem", place.read("kits/site-1/request.pem"));
    stranger.ok("kit sign ca request.pem --out answer.pem");
    place.write("forged.pem", stranger.read("answer.pem"));
    let signed = place.ok("kit sign ca kits/site-1/request.pem --out answer.pem");
    let root = signed["root_fingerprint"].as_str().unwrap();
    place.fails("kit accept kits/site-1 forged.pem", &["--root FINGERPRINT"]);
    place.fails(
        &format!("kit accept kits/site-1 forged.pem --root {root}"),
        &["not the one that --root names"],
    );

    let at_terminal = |reply: &str| {
        let accept = place.command("kit accept kits/site-1 answer.pem");
        let terminal = "import pty, sys; pty.spawn(sys.argv[1:])";
        place.write("reply", reply);
        let mut command = started_by("python3", &["-c", terminal], &accept);
        let shown = command
            .stdin(std::fs::File::open(place.path("reply")).unwrap())
            .output()
            .unwrap();
        assert!(String::from_utf8_lossy(&shown.stdout).contains(root));
        place.list("kits/site-1/startup").len()
    };
    assert_eq!(
        [at_terminal("\n"), at_terminal("no\n"), at_terminal("Yes\n")],
        [1, 1, 4]
    );
}

#[test]
fn a_renewed_kit_that_is_in_use_ends_its_old_certificate() {
    let place = with_authority(&["site-1"]);
    xtask::run(
        Command::new("cp")
            .args(["-R", "kits/site-1", "kits/old"])
            .current_dir(place.path("")),
    )
    .unwrap();
    certify(&place, "site-1", " --renew");
    place.job_at_site_1(1, r#"exec "$ADD""#, "");
    let mut old = site(&place, "old");
    place.ok(SERVE);
    old.kill();
    let mut renewed = site(&place, "site-1");
    place.ok(&format!("{SERVE} --set rounds=2"));
    renewed.kill();

    let _serve = place.start(&format!("{SERVE} --set rounds=3"));
    site(&place, "old").logs("site-1 has renewed its kit");
}

#[test]
fn the_newest_certificates_of_format_1_still_count() {
    let place = with_authority(&["site-1"]);
    place.copy_golden("certificates-v1", "kits/server/.fedferry");
    place.job_at_site_1(1, "true", "");
    let mut serve = place.start(SERVE);
    site(&place, "site-1").logs("site-1 has renewed its kit");
    serve.kill();
    place.write("kits/server/.fedferry/certificates.json", "{");
    place.fails(SERVE, &["certificates.json", "restore"]);
}

#[test]
fn an_earlier_answer_does_not_pass_for_a_renewal() {
    let place = with_authority(&["site-1"]);
    place.ok("kit request kits/site-1");
    place.fails("kit accept kits/site-1 answer.pem", &["an earlier request"]);
}
