//! How the log tells jobs apart.

use serde_json::Value as Json;

use crate::federation::{SERVE, federation};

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
    sites[0].logs(&format!("Z  [test] \"test\", job {id}"));
}
