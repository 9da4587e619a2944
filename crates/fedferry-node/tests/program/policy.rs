//! A site's `policy.toml`: approval, and the metrics that may leave.

use fedferry_admin::{AdminMessage, header, topic};
use fedferry_core::{Map, Shareable};
use serde_json::{Value as Json, json};

use crate::deploy::{Scripted, app, identity, signed, zipped};
use crate::federation::{ONE_GPU, SERVE, assert_idle, federation};
use crate::harness::{Place, until};
use crate::members::with_authority;

pub(crate) const POLICY: &str = "kits/site-1/local/policy.toml";

/// The one app that waits at site-1.
fn waiting(place: &Place) -> Json {
    let waiting = place.ok("review kits/site-1")["waiting"].take();
    assert_eq!(waiting.as_array().unwrap().len(), 1, "{waiting}");
    waiting[0].clone()
}

fn hash(app: &Json) -> &str {
    app["hash"].as_str().unwrap()
}

/// Stored approvals, sums and updates are found by this hash, so no release may change it.
/// Approves all that waits at a site, and returns how much that was.
pub(crate) fn approve_all(place: &Place, site: &str) -> usize {
    let waiting = place.ok(&format!("review kits/{site}"))["waiting"].take();
    let waiting = waiting.as_array().unwrap();
    for app in waiting {
        place.ok(&format!(
            "approve kits/{site} {}",
            app["hash"].as_str().unwrap()
        ));
    }
    waiting.len()
}

#[test]
fn an_app_keeps_the_hash_that_it_was_approved_by() {
    let sites = ["site-1", "site-3", "site-4"];
    let place = with_authority(&sites);
    place.write(POLICY, "approve = true");
    place.write("app/train.sh", "exec true\n");
    let _sites = sites.map(|site| place.start(&format!("site kits/{site}")));
    let mut hashes = Vec::new();
    for tables in [
        "",
        "[secure_aggregation]",
        "[secure_aggregation]\nrange = 2",
        "[transfer]\nbits = 4\n[tensors]\ntrain = ['w']",
    ] {
        place.study(1, "app = 'app'", tables);
        place.edit("job.toml", "'site-3']", "'site-3', 'site-4']");
        place.edit("job.toml", "site_config.site-3", "site_config.site-1");
        place.start(SERVE).logs("site-1 is waiting for approval");
        let app = waiting(&place);
        place.ok(&format!("reject kits/site-1 {}", hash(&app)));
        hashes.push(hash(&app).to_owned());
    }
    assert_eq!(
        hashes,
        [
            "6aec515a00c15965cdda3be818da20989b2e30eb6541ac77ac1e91f2482e00c0",
            "425ba4aefcd6c00a991ef677e5e467f5004fd80daf9d944f3319ff4f2e5a335c",
            "8a761e4c1355fdfbda612e43abecd7389c701df14730b4ac82e2a6fb23651ada",
            "a5b5532e6a1132feddff9709d731d4c216d6f94c23414ee38ada98cc3303a504"
        ]
    );
}

#[test]
fn a_new_kit_waits_for_the_one_command_that_the_coordinator_prints() {
    let place = Place::new();
    let port = xtask::free_port();
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --sites site-1,site-3"
    ));
    let _sites = ["site-1", "site-3"].map(|site| place.start(&format!("site kits/{site}")));
    place.study(1, "", "");
    let mut serve = place.start(SERVE);
    let commands = [(); 2].map(|()| serve.logs("`fedferry ").trim_end_matches('`').to_owned());
    let [one, three] = ["site-1", "site-3"]
        .map(|site| place.ok(&format!("review kits/{site}"))["waiting"][0].take());
    assert!(one["hash"] != three["hash"] && one["files_hash"].is_string());
    assert_eq!(one["files_hash"], three["files_hash"]);
    assert_eq!(
        place.ok("audit kits/site-1")["jobs"][0]["started"],
        Json::Null
    );
    for command in commands {
        let mut shell = std::process::Command::new("sh");
        xtask::output(shell.args([
            "-c",
            &format!(r#""$0" {command}"#),
            env!("CARGO_BIN_EXE_fedferry"),
        ]))
        .unwrap();
    }
    serve.ends_with(0);
    assert_eq!(place.values("out/model.safetensors"), [2.5, 3.5]);
}

#[test]
fn an_app_starts_only_as_it_was_approved() {
    let (place, _sites) = federation("tcp");
    place.write(POLICY, "approve = true\nmay_vary = ['lr']");
    let script = r#"echo $$ >> "$PLACE/pids"; [ -e "$PLACE/stall" ] && sleep 600; exec "$ADD""#;
    place.write("app/train.sh", script);
    place.job(
        1,
        "exec sh train.sh",
        &format!("app = 'app'\n{ONE_GPU}\n[config]\nlr = 0.1\ndata = 'heart'"),
    );
    let mut serve = place.start(SERVE);
    serve.logs("site-1 is waiting for approval");
    let first = waiting(&place);
    assert_eq!(first["submitter"], "submitter@fedferry");
    assert_eq!(first["command"], json!(["sh", "-c", "exec sh train.sh"]));
    assert_eq!(first["settings"], json!({"config.data": "\"heart\""}));
    assert_eq!(
        place.read(&format!(
            "{}/custom/train.sh",
            first["files"].as_str().unwrap()
        )),
        script
    );
    until("the other site's hold is given up", || {
        place.ok("status kits/site-3")["leases"] == json!([])
    });
    assert_idle(&place);
    assert!(!place.path("pids").exists());
    assert_eq!(
        place.ok("status kits/server")["sites"][0]["state"],
        "waiting_for_approval"
    );
    place.fails("approve kits/site-1 0123456789", &["no app with the hash"]);
    place.ok(&format!("approve kits/site-1 {}", &hash(&first)[..12]));
    serve.ends_with(0);
    place.ok(&format!(
        "{SERVE} --set rounds=2 --set config.lr=0.5 --set site_config.site-3.data=other"
    ));
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);

    place.write("app/train.sh", script.replace("600", "601"));
    let mut serve = place.start(&format!(
        "{SERVE} --set rounds=3 --set site_config.site-1.data=oncology"
    ));
    serve.logs("site-1 is waiting for approval");
    let second = waiting(&place);
    let changes = [
        "custom/train.sh has changed",
        r#"config.data was "heart" and is "oncology""#,
    ];
    assert_eq!(second["changes"], json!(changes));
    place.ok(&format!(
        "reject kits/site-1 {} --reason not-agreed",
        hash(&second)
    ));
    serve.fails(&["could not start at site-1", "is rejected: not-agreed"]);

    place.write("app/train.sh", script);
    place.write("stall", "");
    let mut serve = place.start(&format!("{SERVE} --set rounds=3"));
    place.pids(6);
    place.ok(&format!("reject kits/site-1 {}", hash(&first)));
    serve.fails(&["site-1", "is rejected"]);
    assert_idle(&place);
    let decisions = place.ok("audit kits/site-1")["approvals"].take();
    let decisions: Vec<_> = decisions
        .as_array()
        .unwrap()
        .iter()
        .map(|it| &it["approved"])
        .collect();
    assert_eq!(decisions, [true, false, false]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_that_does_not_wait_is_refused_and_cannot_change_what_is_approved() {
    let place = Place::new();
    let port = place.provision_as_nvflare("tcp");
    place.write(POLICY, "approve = true\nmetrics = []");
    let server = Scripted::start(&place, port).await;
    let submitter = identity(&place, "server/startup/submitter");
    let deploy = async |files| {
        server
            .deploy("job", zipped(&signed(files, &submitter)), "", "lead")
            .await
    };
    let refusal = deploy(app(json!({}))).await.unwrap_err();
    assert!(
        refusal.contains("submit the job again once it is approved"),
        "{refusal}"
    );
    assert!(!place.path("kits/site-1/job").exists());
    place.ok(&format!("approve kits/site-1 {}", hash(&waiting(&place))));
    deploy(app(json!({}))).await.unwrap();

    let start = async |meta: Map| {
        let about = |topic| AdminMessage::new(topic, ()).with_header(header::JOB_ID, "job");
        let hold =
            Shareable::try_from(server.command(about(topic::CHECK_RESOURCE)).await.body).unwrap();
        let command = about(topic::START_JOB)
            .with_header(header::TOKEN, hold.headers.str(header::TOKEN))
            .with_header(header::JOB_META, meta.with("scope", ""));
        server
            .command(command)
            .await
            .failure()
            .unwrap_or_default()
            .to_owned()
    };
    let aimed = Map::new().with("data", "oncology");
    for key in ["fedferry_config", "custom_props"] {
        assert!(
            start(Map::new().with(key, aimed.clone()))
                .await
                .contains("has yet to approve")
        );
    }
    let long = Map::new().with("a", Map::new().with(&"b".repeat(1024), 1));
    let many: Map = (0..20_001).map(|key| (key.to_string(), 1)).collect();
    for (config, limit) in [(long, "1024 bytes"), (many, "20000 settings")] {
        let refusal = start(Map::new().with("fedferry_config", config)).await;
        assert!(refusal.contains(limit), "{refusal}");
    }
    place.write("kits/site-1/job/app_site-1/custom/train.py", "Pass");
    assert!(start(Map::new()).await.contains("has yet to approve"));
    assert_eq!(place.ok("status kits/site-1")["leases"], json!([]));

    let stock =
        app(json!({"executors": [{"tasks": ["train"], "executor": {"path": "own.Learner"}}]}));
    assert!(deploy(stock).await.unwrap_err().contains("stock job"));
    let shell = server.command(AdminMessage::new("sys.shell", "ls")).await;
    assert!(
        shell
            .body
            .as_str()
            .unwrap()
            .contains("shell commands are off")
    );
    let last = place.lines("kits/site-1/audit.jsonl").pop().unwrap();
    assert_eq!([&last["command_line"], &last["verdict"]], ["ls", "refused"]);
}

#[test]
fn a_tag_that_the_policy_does_not_name_stays_at_the_site() {
    let (place, _sites) = federation("tcp");
    place.study(2, "", "[evaluate]\nmetric = 'distance'\nmode = 'min'");
    place.write(POLICY, "approve = false\nmetrics = ['tr*']");
    place.fails(SERVE, &["site-1", r#"needs the metric "distance""#]);
    place.write(POLICY, "approve = false\nmetrics = ['tr*', 'distance']");
    place.ok(SERVE);
    assert_eq!(place.values("out/model.safetensors"), [5.0, 6.0]);
    let tags_of = |site: &str| -> Vec<Json> {
        let lines = place.lines("out/metrics.jsonl").into_iter();
        lines
            .filter(|line| line["site"] == site)
            .map(|line| line["tag"].clone())
            .collect()
    };
    assert_eq!(tags_of("site-1"), ["train", "train"]);
    assert_eq!(
        tags_of("site-3"),
        ["train", "validate", "train", "validate"]
    );
    let withheld = place.lines(&format!("{}/withheld.jsonl", place.job_folder("site-1")));
    assert_eq!(
        withheld.iter().map(|line| &line["tag"]).collect::<Vec<_>>(),
        ["validate", "validate"]
    );
    let job = &place.ok("audit kits/site-1")["jobs"][1];
    assert_eq!(
        (&job["withheld"], &job["tags"]),
        (&json!(2), &json!({"train": 2}))
    );
}

#[test]
fn a_policy_that_cannot_be_applied_stops_the_site_by_name() {
    let place = Place::new();
    place.provision("tcp");
    for (text, words) in [
        (
            "aprove = true",
            r#""aprove" is not a key of a policy; the nearest is approve"#,
        ),
        ("approve = 'yes'", "expected a boolean"),
        ("metrics = 'loss'", "expected a sequence"),
        ("metric_kinds = ['image']", "`images`"),
        (
            "peers = []\nsecure_aggregation = false",
            "peers protects nothing",
        ),
    ] {
        place.write(POLICY, text);
        place.fails("site kits/site-1", &["policy.toml", words]);
    }
    place.write("kits/site-3/policy.toml", "approve = true");
    place.fails("site kits/site-3", &["is not read", "local/policy.toml"]);
}

#[test]
fn approvals_of_format_1_still_hold() {
    let place = Place::new();
    place.provision("tcp");
    std::fs::create_dir(place.path("kits/site-1/.fedferry")).unwrap();
    place.copy_golden("apps-v1", "kits/site-1/.fedferry/apps");
    place.write(POLICY, "approve = true");
    let _site = place.start("site kits/site-1");
    place.job_at_site_1(1, r#"exec "$ADD""#, "[config]\nlr = 0.1");
    assert_eq!(
        place.ok("review kits/site-1")["approved"][0]["name"],
        "test"
    );
    place.ok(SERVE);
}

#[test]
fn review_says_when_an_app_has_lost_a_protection() {
    let place = Place::new();
    let port = xtask::free_port();
    place.ok(&format!(
        "provision kits --server 127.0.0.1:{port} --sites site-1,site-3,site-4"
    ));
    let _sites =
        ["site-1", "site-3", "site-4"].map(|site| place.start(&format!("site kits/{site}")));
    let mut apps = Vec::new();
    for (out, table) in [("masked", "[secure_aggregation]"), ("plain", "")] {
        place.job(1, r#"exec "$ADD""#, table);
        place.edit("job.toml", "sites = [", "sites = ['site-4', ");
        let mut serve = place.start(&format!("serve kits/server job.toml --out {out}"));
        serve.logs("site-1 is waiting for approval");
        let app = waiting(&place);
        place.ok(&format!("approve kits/site-1 {}", hash(&app)));
        apps.push(app);
    }
    assert_eq!(apps[0]["protections"]["secure aggregation"], "on");
    assert_eq!(
        apps[1]["changes"][0],
        "secure aggregation was on and is off"
    );
    assert!(
        place
            .read("masked/checkpoint/settings.json")
            .contains(r#"range": "16777216""#)
    );
}
