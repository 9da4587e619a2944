//! One server with several jobs, and how the log tells jobs apart.

use fedferry_coordinator::{PreparedStudy, Server, ServerOptions, Viewers};
use fedferry_job::kit::Kit;
use fedferry_job::spec::JobSpec;
use serde_json::Value as Json;
use tokio_util::sync::CancellationToken;

use crate::federation::{SERVE, federation};

#[tokio::test(flavor = "multi_thread")]
async fn one_server_runs_two_jobs_at_once_on_the_same_sites() {
    let (place, _sites) = federation("tcp");
    // No trainer begins until all four have started, so neither job can end before the other runs.
    let script = r#"echo $$ >> "$PLACE/pids"; until [ $(wc -l < "$PLACE/pids") = 4 ]; do sleep 0.1; done; exec "$ADD""#;
    place.job(1, script, "");
    let kit = Kit::open_server(&place.path("kits/server")).unwrap();
    let (url, sites) = (kit.server_url.clone(), ["site-1".into(), "site-3".into()]);
    let server = Server::listen(kit, &sites, &url, ServerOptions::default())
        .await
        .unwrap();
    let run = async |name: &str, rounds| {
        let spec = JobSpec {
            name: name.into(),
            rounds,
            ..JobSpec::read(&place.path("job.toml"), &[]).unwrap()
        };
        let prepared = PreparedStudy::new(spec, &place.path(name)).await.unwrap();
        let job = prepared.open(&server).await.unwrap();
        let viewers = Viewers::listen(None).await.unwrap();
        job.run(viewers, &CancellationToken::new()).await.unwrap();
        place.values(&format!("{name}/model.safetensors"))
    };
    let (short, long) = tokio::join!(run("short", 2), run("long", 4));
    assert_eq!((short, long), (vec![5.0, 6.0], vec![10.0, 11.0]));
    server.shut_down().await;
}

#[test]
fn each_line_about_a_job_names_it() {
    let (place, mut sites) = federation("tcp");
    place.job(1, r#"exec "$ADD""#, "");
    let mut serve = place.start(&format!("{SERVE} --log-format json"));
    serve.logs("has started its trainer");
    serve.logs("round 0 (1 of 1)");
    let id = format!("{}-1", place.study_id("out"));
    for line in serve.log.lines() {
        let line: Json = serde_json::from_str(line).unwrap();
        let is_of_the_server = line["message"].as_str().unwrap().starts_with("listening");
        let expected = (!is_of_the_server).then_some((id.as_str(), "test"));
        assert_eq!(
            line["job"].as_str().zip(line["job_name"].as_str()),
            expected,
            "{line}"
        );
    }
    sites[0].logs("Z  [test] round 0: the trainer has the task train");
    sites[0].logs(&format!("Z  [test] job {id}"));
}
