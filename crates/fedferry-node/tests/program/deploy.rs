//! A real site, given apps by a scripted server.

use std::collections::BTreeMap;
use std::io::{Cursor, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_admin::{AdminMessage, Person, header, topic};
use fedferry_core::Map;
use fedferry_net::{Cell, Identity, Message, Roots, Security, Trust};
use serde_json::json;
use zip::write::SimpleFileOptions;

use crate::harness::{LONG, Place, Running};

const CONFIG: &str = "config/config_fed_client.json";
type Files = BTreeMap<String, Vec<u8>>;

pub(crate) fn identity(place: &Place, stem: &str) -> Identity {
    let read = |ending| place.read(&format!("kits/{stem}.{ending}"));
    Identity::from_pem(read("crt").as_bytes(), read("key").as_bytes()).unwrap()
}

pub(crate) fn app(more: serde_json::Value) -> Files {
    let mut config = json!({"executors": [{"tasks": ["train"], "executor": {"path": "fedferry.Trainer", "args": {"command": ["true"]}}}]});
    config
        .as_object_mut()
        .unwrap()
        .extend(more.as_object().unwrap().clone());
    Files::from([
        (CONFIG.into(), config.to_string().into()),
        ("custom/train.py".into(), "pass".into()),
    ])
}

pub(crate) fn signed(mut files: Files, signer: &Identity) -> Files {
    let mut folders = BTreeMap::<String, BTreeMap<String, String>>::new();
    let sign = |content: &[u8]| BASE64_STANDARD.encode(signer.sign(content).unwrap());
    for (path, content) in &files {
        let (folder, name) = path.split_once('/').unwrap();
        folders
            .entry(format!("{folder}/"))
            .or_default()
            .insert(name.into(), sign(content));
        folders
            .entry(String::new())
            .or_default()
            .insert(folder.into(), sign(folder.as_bytes()));
    }
    for (folder, signatures) in folders {
        files.insert(
            format!("{folder}.__nvfl_sig.json"),
            serde_json::to_vec(&signatures).unwrap(),
        );
        files.insert(
            format!("{folder}.__nvfl_submitter.crt"),
            signer.certificate_pem().into(),
        );
    }
    files
}

pub(crate) fn zipped(files: &Files) -> Vec<u8> {
    let mut zip = zip::ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in files {
        if name.ends_with("link") {
            zip.add_symlink(name, "train.py", SimpleFileOptions::default())
                .unwrap();
        } else {
            zip.start_file(name, SimpleFileOptions::default()).unwrap();
            zip.write_all(content).unwrap();
        }
    }
    zip.finish().unwrap().into_inner()
}

pub(crate) struct Scripted {
    pub(crate) cell: Cell,
    pub(crate) site: Running,
}

impl Scripted {
    pub(crate) async fn start(place: &Place, port: u16) -> Self {
        let roots =
            Roots::from_pem(place.read("kits/server/startup/rootCA.pem").as_bytes()).unwrap();
        let security =
            Security::Mutual(Trust::new(identity(place, "server/startup/server"), roots));
        let cell = Cell::builder("server").build().unwrap();
        cell.listen(
            &format!("tcp://127.0.0.1:{port}").parse().unwrap(),
            &security,
        )
        .await
        .unwrap();
        let mut site = place.start("site kits/site-1");
        site.logs("connected to server");
        Self { cell, site }
    }

    pub(crate) async fn command(&self, command: AdminMessage) -> AdminMessage {
        let reply = self
            .cell
            .request("site-1", "admin", "admin", Message::new(command), LONG)
            .await
            .unwrap();
        AdminMessage::try_from(&reply.body.value().await.unwrap()).unwrap()
    }

    pub(crate) async fn deploy(
        &self,
        job: &str,
        zip: Vec<u8>,
        scope: &str,
        role: &str,
    ) -> Result<(), String> {
        let meta = Map::new().with("scope", scope).with("byoc", false);
        let command =
            AdminMessage::new(topic::DEPLOY, Bytes::from(zip)).with_header("app_name", "app");
        let command = command
            .with_header(header::JOB_ID, job)
            .with_header(header::JOB_META, meta);
        let reply = self
            .command(command.authorized_as("submit_job", &Person::new("ann", "a", role)))
            .await;
        reply.failure().map_or(Ok(()), |reason| Err(reason.into()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_signed_whole_and_authorised_app_is_deployed() {
    let (place, stranger) = (Place::new(), Place::new());
    let port = place.provision_as_nvflare("tcp");
    stranger.provision("tcp");
    let scopes =
        json!([{"name": "open"}, {"name": "strict", "task_result_filters": [{"path": "a.Noise"}]}]);
    place.write(
        "kits/site-1/local/privacy.json",
        json!({"scopes": scopes, "default_scope": "open"}).to_string(),
    );
    let mut server = Scripted::start(&place, port).await;

    let submitter = identity(&place, "server/startup/submitter");
    let good = signed(app(json!({})), &submitter);
    let changed = |name: &str, content: Option<&str>| {
        let mut files = good.clone();
        files.remove(name);
        files.extend(content.map(|content| (name.into(), content.into())));
        zipped(&files)
    };
    let mut bomb = zipped(&good);
    let entry = bomb
        .windows(4)
        .position(|bytes| bytes == b"PK\x01\x02")
        .unwrap();
    bomb[entry + 24..][..4].copy_from_slice(&(2u32 << 30).to_le_bytes());
    let filtered = app(
        json!({"task_result_filters": [{"tasks": ["train"], "filters": [{"path": "a.Clip"}]}]}),
    );
    for (zip, words) in [
        (b"no zip".to_vec(), "not a zip"),
        (zipped(&app(json!({}))), "not signed"),
        (
            changed("custom/train.py", Some("evil")),
            r#""custom/train.py" is not what submitter@fedferry signed"#,
        ),
        (changed("custom/more.py", Some("")), "has no signature"),
        (
            changed("custom/train.py", None),
            "was signed, and is missing",
        ),
        (changed("custom/.__nvfl_sig.json", None), "is not signed"),
        (changed("../escape", Some("")), "would leave its folder"),
        (changed("custom/link", Some("")), "is a link"),
        (bomb, "unpacks past the limit of 1073741824 bytes"),
        (
            zipped(&signed(
                app(json!({})),
                &identity(&stranger, "server/startup/submitter"),
            )),
            "not issued by this federation's root",
        ),
        (
            zipped(&signed(
                app(json!({})),
                &identity(&place, "site-3/startup/client"),
            )),
            "lacks the right submit_job",
        ),
        (
            zipped(&signed(filtered, &submitter)),
            "cannot apply the filter a.Clip",
        ),
        (
            zipped(&signed(
                app(json!({"components": [{"path": "a.Audit"}]})),
                &submitter,
            )),
            "cannot run the component a.Audit",
        ),
    ] {
        let reason = server.deploy("job", zip, "", "lead").await.unwrap_err();
        assert!(reason.contains(words), "{reason}");
    }
    for (job, scope, role, words) in [
        ("job", "", "member", "lacks the right submit_job"),
        ("job", "other", "lead", "is not allowed"),
        ("job", "strict", "lead", "cannot apply the filter a.Noise"),
        ("../job", "", "lead", "cannot be a job's id"),
        ("startup", "", "lead", "something else in the kit"),
    ] {
        let reason = server
            .deploy(job, zipped(&good), scope, role)
            .await
            .unwrap_err();
        assert!(reason.contains(words), "{reason}");
    }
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
    assert_eq!(place.list("kits/site-1/.fedferry/scratch"), ["status.sock"]);

    for _ in 0..2 {
        server
            .deploy("job", zipped(&good), "", "lead")
            .await
            .unwrap();
    }
    server.site.logs("deployed job job");
    assert_eq!(
        place.read("kits/site-1/job/app_site-1/custom/train.py"),
        "pass"
    );
    assert!(
        place
            .read("kits/site-1/job/meta.json")
            .contains(r#""byoc": true"#)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn an_app_s_signer_needs_each_right_whomever_the_server_names() {
    for (rights, lacking) in [
        (json!({"byoc": "any"}), "submit_job"),
        (json!({"submit_job": "any"}), "byoc"),
    ] {
        let place = Place::new();
        let port = place.provision_as_nvflare("tcp");
        let permissions = json!({"lead": rights, "project_admin": "any"});
        let rights = json!({"format_version": "1.0", "permissions": permissions});
        place.write("kits/site-1/local/authorization.json", rights.to_string());
        let server = Scripted::start(&place, port).await;
        let zip = zipped(&signed(
            app(json!({})),
            &identity(&place, "server/startup/submitter"),
        ));
        let reason = server
            .deploy("job", zip, "", "project_admin")
            .await
            .unwrap_err();
        assert!(
            reason.contains(&format!("lacks the right {lacking}")),
            "{reason}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn in_a_fedferry_federation_signatures_of_single_files_and_shell_commands_are_refused() {
    let place = Place::new();
    let server = Scripted::start(&place, place.provision("tcp")).await;
    let submitter = identity(&place, "server/startup/submitter");
    // Nothing in these shows that a file has been dropped with its signature.
    let zip = zipped(&signed(app(json!({})), &submitter));
    let reason = server.deploy("job", zip, "", "lead").await.unwrap_err();
    assert!(reason.contains("not signed"), "{reason}");
    let as_anyone = Person::new("ann", "a", "super");
    let shell = AdminMessage::new("sys.shell", "ls").authorized_as("ls", &as_anyone);
    let reply = server.command(shell).await;
    assert_eq!(
        reply.body.as_str(),
        Some("Error: shell commands are off in a fedferry federation")
    );
}
