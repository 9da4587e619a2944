//! A real site, given admin commands by a scripted server.

use bytes::Bytes;
use fedferry_admin::{AdminMessage, Person, header, topic};
use fedferry_core::{Map, Shareable};
use fedferry_net::Message;
use serde_json::{Value as Json, json};

use crate::deploy::{Scripted, app, identity, signed, zipped};
use crate::harness::{Place, until};

async fn text(server: &Scripted, topic: &str, body: &str) -> String {
    let command = AdminMessage::new(topic, body)
        .with_header(header::JOB_ID, "job")
        .authorized_as("any", &Person::new("root", "a", "super"));
    server.command(command).await.body.as_str().unwrap().into()
}

async fn answer(server: &Scripted, topic: &str) -> Json {
    serde_json::from_str(&text(server, topic, "").await).unwrap()
}

#[tokio::test(flavor = "multi_thread")]
async fn the_shell_reads_only_the_workspace_and_no_key() {
    let place = Place::new();
    let server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    place.write("kits/site-1/my notes.txt", "one\nTwo\n-three; $(id)\n");
    place.write(
        "kits/site-1/copy.txt",
        place.read("kits/site-1/startup/client.key"),
    );
    place.write("kits/site-1/large.log", "x".repeat(3 << 20));
    place.write("outside.txt", "secret");
    for (link, target) in [
        ("out.txt", "../../outside.txt"),
        ("key.txt", "startup/client.key"),
        ("up", ".."),
    ] {
        std::os::unix::fs::symlink(target, place.path("kits/site-1").join(link)).unwrap();
    }
    for (line, output) in [
        (
            "pwd",
            format!(
                "{}\n",
                place.path("kits/site-1").canonicalize().unwrap().display()
            )
            .as_str(),
        ),
        ("ls local", "authorization.json\nresources.json\n"),
        ("head -n 1 'my notes.txt'", "one\n"),
        ("tail -c6 my\\ notes.txt", "$(id)\n"),
        ("grep -in two 'my notes.txt'", "2:Two\n"),
        ("grep '; $(id)' 'my notes.txt'", "-three; $(id)\n"),
    ] {
        assert_eq!(text(&server, "sys.shell", line).await, output);
    }
    assert!(
        text(&server, "sys.shell", "cat large.log")
            .await
            .ends_with("x\n[cut at 2 MiB; use head, tail or grep]\n")
    );
    assert!(!text(&server, "sys.shell", "ls -R").await.contains("site-3"));
    for (line, words) in [
        ("", "not a supported"),
        ("rm copy.txt", "not a supported"),
        ("cat 'open", "quote"),
        ("cat", "needs a file"),
        ("cat -", "not in the site's workspace"),
        ("cat startup/client.key", "is not shown"),
        ("cat key.txt", "is not shown"),
        ("head -c 99 copy.txt", "holds a private key"),
        ("grep a large.log copy.txt", "holds a private key"),
        ("cat out.txt", "not in the site's workspace"),
        ("cat ../../outside.txt", "not in the site's workspace"),
        ("cat /etc/hostname", "not in the site's workspace"),
        ("ls up", "not in the site's workspace"),
        ("ls .fedferry", "not in the site's workspace"),
        ("cat large.log > new.txt", "not in the site's workspace"),
        ("grep -r KEY startup", "no option -r"),
        ("grep --file=copy.txt large.log", "no option"),
        ("tail -f large.log", "no option -f"),
        ("head -né large.log", "-n needs a number"),
        ("head -é large.log", "no option"),
    ] {
        let output = text(&server, "sys.shell", line).await;
        assert!(
            output.starts_with("Error: ") && output.contains(words),
            "{line}: {output}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_started_as_deployed_shown_and_deleted() {
    let place = Place::new();
    let port = place.provision_as_nvflare("tcp");
    place.write(
        "kits/site-1/local/privacy.json",
        r#"{"scopes": [{"name": "a"}, {"name": "b"}], "default_scope": "a"}"#,
    );
    let server = Scripted::start(&place, port).await;
    server.cell.handle("task", "report_job_failure", |_| async {
        Ok(Message::default())
    });
    let executor = json!({"path": "fedferry.Trainer", "args": {"command": ["sleep", "600"]}});
    let files = app(json!({"executors": [{"tasks": ["train"], "executor": executor}]}));
    let zip = zipped(&signed(
        files,
        &identity(&place, "server/startup/submitter"),
    ));
    server
        .deploy("job", zip.clone(), "a", "lead")
        .await
        .unwrap();
    let start = async |scope: &str| {
        let about = |topic| AdminMessage::new(topic, ()).with_header(header::JOB_ID, "job");
        let hold =
            Shareable::try_from(server.command(about(topic::CHECK_RESOURCE)).await.body).unwrap();
        let meta = Map::new()
            .with("scope", scope)
            .with("byoc", false)
            .with("job_clients", "all");
        let command =
            about(topic::START_JOB).with_header(header::TOKEN, hold.headers.str(header::TOKEN));
        server
            .command(command.with_header(header::JOB_META, meta))
            .await
            .failure()
            .map(String::from)
    };
    assert_eq!(
        start("b").await.as_deref(),
        Some("the job's scope has changed since it was deployed")
    );
    assert_eq!(start("a").await, None);
    let meta: Json = serde_json::from_str(&place.read("kits/site-1/job/meta.json")).unwrap();
    assert_eq!(
        meta,
        json!({"scope": "a", "byoc": true, "job_clients": "all"})
    );

    let running = json!([{"job_id": "job", "app_name": "app", "status": "starting"}]);
    assert_eq!(
        answer(&server, "train.check_status").await,
        json!({"client_name": "site-1", "running_jobs": running})
    );
    assert_eq!(
        answer(&server, "train.get_scopes").await,
        json!({"scope_names": ["a", "b"], "default_scope": "a"})
    );
    assert_eq!(answer(&server, "info.show_errors").await, json!({}));
    assert_eq!(
        answer(&server, "info.reset_errors").await,
        json!({"status": "OK"})
    );
    for (topic, body, words) in [
        ("train.delete_run", "", "is running"),
        ("train.abort_task", "", "can only be aborted as a whole"),
        ("sys.configure_site_log", "loud", "not a log level"),
        ("sys.unknown", "", "invalid_request"),
    ] {
        assert!(text(&server, topic, body).await.contains(words), "{topic}");
    }
    let as_lead = AdminMessage::new("train.shutdown", ())
        .authorized_as("shutdown", &Person::new("ann", "a", "lead"));
    assert!(
        server
            .command(as_lead)
            .await
            .failure()
            .unwrap()
            .contains("lacks the right shutdown")
    );

    text(&server, topic::ABORT, "").await;
    until("the job is gone", || {
        place.ok("status kits/site-1")["jobs"] == json!([])
    });
    let stamp = "kits/site-1/job/.fedferry-prune";
    std::fs::remove_file(place.path(stamp)).unwrap();
    server.deploy("job", zip, "a", "lead").await.unwrap();
    assert!(
        text(&server, "train.delete_run", "")
            .await
            .contains("one to keep")
    );
    place.write(stamp, "");
    text(&server, "train.delete_run", "").await;
    assert_eq!(
        place.list("kits/site-1"),
        [
            ".fedferry",
            "audit.jsonl",
            "daemon_pid.fl",
            "local",
            "startup"
        ]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_log_level_can_be_set_and_the_stop_script_s_file_ends_the_site() {
    let place = Place::new();
    let mut server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    for (level, topic) in [("DEBUG", "sys.info"), ("warning", "sys.report_env")] {
        text(&server, "sys.configure_site_log", level).await;
        text(&server, topic, "").await;
    }
    place.write("kits/site-1/shutdown.fl", "");
    server.site.ends_with(0);
    assert!(
        server.site.log.contains("the command sys.info")
            && !server.site.log.contains("sys.report_env")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_of_a_later_protocol_is_named() {
    let place = Place::new();
    let mut server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    let us = identity(&place, "server/startup/server");
    server.cell.handle("task", "challenge", move |request| {
        let signature = us
            .sign(format!("127.0.0.1{}", request.message.headers.str("nonce").unwrap()).as_bytes())
            .unwrap();
        let proof = Shareable::new()
            .with("nonce", "n")
            .with("signature", Bytes::from(signature));
        std::future::ready(Ok(Message::new(
            proof.with("cert", Bytes::copy_from_slice(us.certificate_pem())),
        )))
    });
    let reply = Map::new()
        .with("federation_protocol_version", 2)
        .with("nvflare_version", "3.0.0");
    server.cell.handle("task", "register", move |_| {
        std::future::ready(Ok(Message::new(reply.clone())))
    });
    assert!(
        server
            .site
            .logs("the server runs NVFlare 3.0.0")
            .contains("update fedferry")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_comes_before_its_app_says_what_is_missing() {
    let place = Place::new();
    let server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    let command = |topic| AdminMessage::new(topic, ()).with_header(header::JOB_ID, "job");
    let held = fedferry_core::Shareable::try_from(
        server.command(command(topic::CHECK_RESOURCE)).await.body,
    )
    .unwrap();
    let start =
        command(topic::START_JOB).with_header(header::TOKEN, held.headers.str(header::TOKEN));
    assert!(
        server
            .command(start)
            .await
            .failure()
            .unwrap()
            .contains("its app has not arrived")
    );
    assert_eq!(place.ok("status kits/site-1")["leases"], json!([]));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shell_command_needs_the_right_for_its_own_program() {
    let place = Place::new();
    let server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    let ls = || AdminMessage::new("sys.shell", "ls");
    let lead = Person::new("ann", "a", "lead");
    for command in [
        ls(),
        ls().authorized_as("check_status", &lead),
        ls().authorized_as("ls", &lead),
    ] {
        let reply = server.command(command).await;
        let text = reply.body.as_str().unwrap();
        assert!(text.contains("lacks the right ls"), "{text}");
        assert_eq!(
            place.lines("kits/site-1/audit.jsonl").pop().unwrap()["verdict"],
            "refused"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_is_on_record_before_it_acts_and_its_verdict_is_not_read_from_its_output() {
    let place = Place::new();
    let server = Scripted::start(&place, place.provision_as_nvflare("tcp")).await;
    let record = "kits/site-1/audit.jsonl";
    for start in ["Error: ", "NVFLARE_ERROR: "] {
        place.write("kits/site-1/notes.txt", format!("{start}a secret"));
        text(&server, "sys.shell", "cat notes.txt").await;
        let last = place.lines(record).split_off(place.lines(record).len() - 2);
        assert_eq!([&last[0]["event"], &last[1]["verdict"]], ["asked", "done"]);
    }

    std::fs::rename(place.path(record), place.path("record")).unwrap();
    std::fs::create_dir(place.path(record)).unwrap();
    place.write("kits/site-1/job/fl_app.txt", "app");
    place.write("kits/site-1/job/.fedferry-prune", "");
    assert!(
        text(&server, "train.delete_run", "")
            .await
            .contains("cannot write its audit record")
    );
    assert!(place.path("kits/site-1/job").exists());
}
