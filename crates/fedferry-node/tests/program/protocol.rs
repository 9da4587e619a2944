//! Peers of another release.

use fedferry_core::{Map, Shareable};
use fedferry_net::{Cell, Message, Roots, Security, Trust};
use fedferry_pipe::{Pipe, UnixPipe};

use crate::deploy::identity;
use crate::federation::SERVE;
use crate::harness::{LONG, Place};
use crate::strangers::credentials;

#[tokio::test(flavor = "multi_thread")]
async fn a_site_of_another_release_is_refused_by_name_even_if_it_has_a_token() {
    let place = Place::new();
    let port = place.provision("tcp");
    place.job(1, r#"exec "$ADD""#, "");
    let mut serve = place.start(SERVE);
    let mut site = place.start("site kits/site-1");
    site.logs("registered with");
    site.kill();

    let roots = Roots::from_pem(place.read("kits/site-1/startup/rootCA.pem").as_bytes()).unwrap();
    let trust = Trust::new(identity(&place, "site-1/startup/client"), roots);
    let security = Security::Mutual(trust.with_common_name("server", "127.0.0.1"));
    let cell = Cell::builder("site-1").build().unwrap();
    let url = format!("tcp://127.0.0.1:{port}").parse().unwrap();
    cell.keep_connected(&url, &security, "server").unwrap();
    cell.connected("server").await;
    cell.set_credentials(credentials(&place, "site-1"));

    for (number, older) in [(None, "site-1"), (Some(3), "the coordinator")] {
        let ask = async |topic| {
            let message = Message::new(Shareable::new())
                .with_header("nonce", uuid::Uuid::new_v4().to_string())
                .with_header("project_name", "fedferry")
                .with_header("fedferry_version", "0.1.0")
                .with_header("fedferry_protocol", number);
            let reply = cell.request("server", "task", topic, message, LONG).await;
            reply.err().map(|error| error.to_string())
        };
        let words = format!(
            "site-1 speaks fedferry's protocol {}, and the coordinator speaks 2; upgrade fedferry for {older}",
            number.unwrap_or(1)
        );
        assert!(ask("heart_beat").await.unwrap().contains(&words));
        assert_eq!(ask("challenge").await, None);
        assert!(ask("register").await.unwrap().contains(&words));
        serve.logs(&words);
    }
}

#[test]
fn a_trainer_of_another_release_fails_its_job_and_is_given_no_model_that_it_could_open() {
    let place = Place::new();
    let script =
        r#"printf %s "$FEDFERRY_PIPE" > "$PLACE/pipe"; echo $$ > "$PLACE/pids"; exec sleep 1000"#;
    place.job_at_site_1(1, script, "");
    let mut run = place.start("run job.toml");
    place.pids(1);
    let pipe = UnixPipe::connect(place.read("pipe").as_ref()).unwrap();
    let mut messages = std::iter::repeat_with(|| pipe.receive(LONG).unwrap());
    let task = messages.find(|message| message.topic == "task").unwrap();
    assert_eq!(task.data.as_map().unwrap().get("model"), None);
    pipe.send(fedferry_pipe::Message::new("result", Map::new()))
        .unwrap();
    run.fails(&["the trainer speaks fedferry's protocol 1, and its site speaks 2; upgrade fedferry for the trainer"]);
}
