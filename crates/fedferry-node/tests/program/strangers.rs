//! A real coordinator, and a scripted peer that has the kit of site-1.

use fedferry_core::{Map, Shareable};
use fedferry_net::{Cell, Error, Message, Roots, Security, Trust, Url};
use fedferry_pipe::{DataType, Metric, MetricBatch};
use fedferry_tensor::Model;
use fedferry_tensor::net::{TensorSender, Topic};
use serde_json::Value as Json;

use crate::deploy::identity;
use crate::federation::SERVE;
use crate::harness::{LONG, Place};

pub(crate) fn credentials(place: &Place, site: &str) -> Map {
    let memory: Json =
        serde_json::from_str(&place.read(&format!("kits/{site}/.fedferry/site.json"))).unwrap();
    memory["credentials"]
        .as_object()
        .unwrap()
        .iter()
        .map(|(key, value)| (key, value.as_str()))
        .collect()
}

async fn log(
    cell: &Cell,
    to: &str,
    number: u64,
    tags: impl Iterator<Item = String>,
) -> Result<Message, Error> {
    let metrics = tags
        .map(|tag| Metric::new(&tag, 1, DataType::Scalar, None).unwrap())
        .collect();
    let batch = Shareable::new()
        .with("number", number)
        .with("batch", MetricBatch::new(metrics, 0));
    cell.request(
        to,
        "aux_communication",
        "fedferry.metrics",
        Message::new(batch),
        LONG,
    )
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_site_can_speak_only_as_itself_and_within_its_limits() {
    let (place, port) = (Place::new(), xtask::free_port());
    // The certificate's name is one that this machine does not have.
    place.ok(&format!(
        "provision kits --server fl.invalid:{port} --sites site-1,site-3 --no-approval"
    ));
    place.job(1, r#"echo $$ >> "$PLACE/pids"; exec sleep 1000"#, "");
    let mut serve = place.start(&format!(
        "{SERVE} --listen 127.0.0.1:{port} --limit tags=3 --limit metric-rate=10"
    ));
    let _sites = ["site-1", "site-3"].map(|site| {
        place.edit(
            &format!("kits/{site}/startup/fed_client.json"),
            "fl.invalid:",
            "127.0.0.1:",
        );
        place.start(&format!("site kits/{site}"))
    });
    place.pids(2);
    let job = format!(
        "server.{}",
        place.ok("status kits/site-1")["jobs"][0]["id"]
            .as_str()
            .unwrap()
    );

    let roots = Roots::from_pem(place.read("kits/site-1/startup/rootCA.pem").as_bytes()).unwrap();
    let trust = Trust::new(identity(&place, "site-1/startup/client"), roots)
        .with_common_name("server", "fl.invalid");
    let url: Url = format!("tcp://127.0.0.1:{port}").parse().unwrap();
    let dial = async |name: &str, security: Security| {
        let cell = Cell::builder(name).build().unwrap();
        cell.connect(&url, &security, Some("server"))
            .await
            .map(|_| cell)
            .map_err(|error| error.to_string())
    };
    assert!(
        dial("site-1.x", Security::OneWay(trust.clone()))
            .await
            .unwrap_err()
            .contains("wants our certificate")
    );
    let as_another = dial(
        &job.replace("server", "site-3"),
        Security::Mutual(trust.clone()),
    )
    .await;
    assert!(
        as_another
            .unwrap_err()
            .contains(r#"must have a certificate for "site-3""#)
    );

    let cell = dial("site-1.x", Security::Mutual(trust)).await.unwrap();
    for shown in [Map::new(), credentials(&place, "site-3")] {
        cell.set_credentials(shown);
        assert!(
            log(&cell, &job, 0, ["x".into()].into_iter())
                .await
                .unwrap_err()
                .to_string()
                .contains("token is not valid")
        );
    }
    cell.set_credentials(credentials(&place, "site-1"));
    let (sender, model) = (
        TensorSender::new(&cell, &job, Topic::TaskResult),
        Model::open(&place.path("start.safetensors")),
    );
    let unasked = sender
        .send("../site-3", &model.unwrap(), drop)
        .await
        .unwrap_err();
    assert!(
        unasked
            .to_string()
            .contains("no round is waiting for this result")
    );
    assert!(
        log(&cell, "site-3", 0, [].into_iter())
            .await
            .unwrap_err()
            .to_string()
            .contains("cannot reach site-3")
    );

    for number in [0, 0] {
        log(
            &cell,
            &job,
            number,
            (0..200).map(|index| format!("../\n{}", index % 4)),
        )
        .await
        .unwrap();
    }
    serve.logs("dropped 100 metrics of site-1, past --limit metric-rate=10");
    serve.logs("dropped 25 metrics of site-1, past --limit tags=3");
    assert_eq!(
        (
            place.read("out/metrics.jsonl").lines().count(),
            place.list("out/tb_events")
        ),
        (75, vec!["site-1".into()])
    );

    let forged = "lost\n00:00:00Z  site-3 is done\r\u{1b}[2J\u{2028}";
    let report = Map::new()
        .with("job_id", job.trim_start_matches("server."))
        .with("code", 101)
        .with("reason", forged);
    cell.request(
        "server",
        "task",
        "report_job_failure",
        Message::new(report),
        LONG,
    )
    .await
    .unwrap();
    serve.fails(&["site-1: lost"]);
    assert!(
        serve
            .log
            .contains(r"  00:00:00Z  site-3 is done\r\u{1b}[2J\u{2028}"),
        "{}",
        serve.log
    );
}
