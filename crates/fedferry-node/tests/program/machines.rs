//! What real machines have, and that of the tests has not: NFS, and long host names.

use std::process::Command;

use serde_json::Value as Json;

use crate::harness::{Place, Running};
use crate::standing::{ADD, provision};

#[test]
fn every_lock_is_one_that_nfs_grants() {
    let (place, _) = provision("tcp");
    place.compile("nfs.c", "nfs.so");
    let start = |arguments: &str| {
        let mut command = place.command(arguments);
        command.env("LD_LIBRARY_PATH", place.path(""));
        Running::start(command.env("LD_PRELOAD", "nfs.so"))
    };
    let mut server = start("serve kits/server");
    server.logs("listening");
    let _site = start("site kits/site-1");
    place.job_at_site_1(1, ADD, "");
    // As a submission that was cut leaves it.
    let model = fedferry_tensor::Model::open(&place.path("start.safetensors")).unwrap();
    let name = model.fingerprint().unwrap();
    place.write(&format!("kits/server/jobs/.uploads/ana/{name}.partial"), "");
    start("submit kits/ana job.toml --out fetched").ends_with(0);
    for command in [
        "audit kits/site-1",
        "status kits/site-1",
        "run job.toml --out out",
        "run job.toml --out out --set rounds=2",
        "report out",
    ] {
        start(command).ends_with(0);
    }
    assert_eq!(place.values("out/model.safetensors"), [2.0, 3.0]);
}

#[test]
fn a_long_host_name_is_cut_in_the_common_name_alone() {
    let (place, port) = (Place::new(), xtask::free_port());
    let host = format!("{}.{}.example.org", "a".repeat(40), "b".repeat(40));
    place.ok(&format!(
        "provision kits --server {host}:{port} --sites site-1,site-3 --no-approval"
    ));
    let mut openssl = Command::new("openssl");
    openssl.args(["x509", "-noout", "-text", "-nameopt", "compat", "-in"]);
    let shown = xtask::output(openssl.arg(place.path("kits/server/startup/server.crt"))).unwrap();
    assert!(shown.contains(&format!("CN={}", &host[..64])), "{shown}");
    assert!(!shown.contains(&format!("CN={}", &host[..65])), "{shown}");
    assert!(shown.contains(&format!("DNS:{host}")), "{shown}");

    // A kit may also know its server by the whole name.
    let _sites = [("site-1", &host[..64]), ("site-3", &host)].map(|(site, identity)| {
        let file = format!("kits/{site}/startup/fed_client.json");
        let mut config: Json = serde_json::from_str(&place.read(&file)).unwrap();
        assert_eq!(config["servers"][0]["identity"], host[..64]);
        config["servers"][0]["identity"] = identity.into();
        config["servers"][0]["service"]["target"] = format!("127.0.0.1:{port}").into();
        place.write(&file, config.to_string());
        place.start(&format!("site kits/{site}"))
    });
    place.job(1, ADD, "");
    place.ok(&format!(
        "serve kits/server job.toml --out out --listen 127.0.0.1:{port}"
    ));
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
}
