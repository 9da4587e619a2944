//! Many sites in one process. Each has its own kit and its own link under mutual TLS, and says just what a job needs.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use fedferry_admin::{AdminMessage, Dispatcher, Engine, Start, topic};
use fedferry_net::core::{Dxo, Map, Protocol, Shareable, Value};
use fedferry_net::{Cell, Identity, Message, Request, Roots, Security, Trust, Url};
use fedferry_resource::{ListPool, Manager};
use fedferry_tensor::net::{ReceiverSettings, TensorReceiver, TensorSender, Topic};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use uuid::Uuid;

const PATIENCE: Duration = Duration::from_secs(600);
const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const TASK_ID: &str = "__task_id__";
const COOKIES: &str = "__cookie_jar__";

/// Runs one job at `site-1` to `site-COUNT`, whose kits are in `kits`.
#[tokio::main]
pub(crate) async fn run(kits: &Path, count: usize, url: Url) -> Result<()> {
    let mut running = JoinSet::new();
    for number in 1..=count {
        let name = format!("site-{number}");
        let site = Site::join(&name, kits.join(&name), &url).await?;
        running.spawn(site.serve());
    }
    running.join_all().await.into_iter().collect()
}

struct Site {
    cell: Cell,
    kit: PathBuf,
    started: mpsc::UnboundedReceiver<String>,
}

/// It passes on the id of each job that the server starts.
struct Starter(Manager, mpsc::UnboundedSender<String>);

impl Engine for Starter {
    fn resources(&self) -> &Manager {
        &self.0
    }

    fn start_job(&self, order: Start<'_>) -> Result<(), String> {
        self.1
            .send(order.job_id.into())
            .map_err(|error| error.to_string())
    }

    fn abort_job(&self, _: &str) -> bool {
        false
    }
}

impl Site {
    async fn join(name: &str, kit: PathBuf, url: &Url) -> Result<Self> {
        let read = |file: &str| fs::read(kit.join("startup").join(file));
        let identity = Identity::from_pem(&read("client.crt")?, &read("client.key")?)?;
        let config: serde_json::Value = serde_json::from_slice(&read("fed_client.json")?)?;
        let [project, server] =
            ["name", "identity"].map(|key| config["servers"][0][key].as_str().unwrap_or_default());
        let trust = Trust::new(identity.clone(), Roots::from_pem(&read("rootCA.pem")?)?)
            .with_common_name("server", server);

        let cell = Cell::builder(name).build()?;
        let started = serve_commands(&cell)?;
        cell.keep_connected(url, &Security::Mutual(trust), "server")?;
        cell.connected("server").await;

        let challenge =
            Message::new(Shareable::new()).with_header("nonce", Uuid::new_v4().to_string());
        let challenge =
            Shareable::try_from(ask(&cell, "server", "task", "challenge", challenge).await?)?;
        let nonce = challenge.fields.str("nonce").context("there is no nonce")?;
        let proof = Shareable::new()
            .with("cert", Bytes::copy_from_slice(identity.certificate_pem()))
            .with(
                "signature",
                Bytes::from(identity.sign(format!("{name}{nonce}").as_bytes())?),
            );
        let registration = Message::new(proof)
            .with_header("project_name", project)
            .with_header("fedferry_version", "0")
            .with_header(Protocol::KEY, Protocol::OURS.number());
        let credentials = ask(&cell, "server", "task", "register", registration).await?;
        cell.set_credentials(credentials.into_map().context("there is no token")?);
        Ok(Self { cell, kit, started })
    }

    async fn serve(mut self) -> Result<()> {
        let cell = self.cell.clone();
        let heartbeats = async {
            loop {
                ask(
                    &cell,
                    "server",
                    "task",
                    "heart_beat",
                    Message::new(Shareable::new())
                        .with_header(Protocol::KEY, Protocol::OURS.number()),
                )
                .await?;
                tokio::time::sleep(HEARTBEAT_EVERY).await;
            }
        };
        tokio::select! {
            done = self.run_job() => done,
            failure = heartbeats => failure,
        }
    }

    async fn run_job(&mut self) -> Result<()> {
        let job = self.started.recv().await.context("no job has started")?;
        let (cell, peer) = (self.cell.child(&job)?, format!("server.{job}"));
        let mut settings = ReceiverSettings::on_disk(&self.kit);
        settings.timeout = PATIENCE;
        let receiver = TensorReceiver::builder(Topic::TaskData)
            .settings(settings)
            .register(&cell);
        let sender = TensorSender::new(&cell, &peer, Topic::TaskResult);
        loop {
            let task = ask(
                &cell,
                &peer,
                "server_command",
                "get_task",
                Message::new(Shareable::new()),
            )
            .await?;
            let headers = Shareable::try_from(task)?.headers;
            match (headers.str("task_name"), headers.str(TASK_ID)) {
                (Some("__end_run__"), _) => break,
                (_, None) => continue,
                (_, Some(id)) => {
                    let transfer = format!("{id}/model");
                    let model = receiver.wait(&peer, &transfer).await?.model;
                    let trained = crate::add_one(&model, &self.kit.join("result"))?;
                    let preview = Shareable::new()
                        .with_header(TASK_ID, id)
                        .with_header("fedferry_is_difference", false);
                    let check = Message::new(preview);
                    ask(&cell, &peer, "aux_communication", "__task_check__", check).await?;
                    sender.send(&transfer, &trained, drop).await?;
                    let result = Shareable::new()
                        .with_header(TASK_ID, id)
                        .with_header(COOKIES, headers.get(COOKIES).cloned())
                        .with_dxo(Dxo::new(Dxo::WEIGHTS, Map::new()));
                    ask(
                        &cell,
                        &peer,
                        "server_command",
                        "submit_update",
                        Message::new(result),
                    )
                    .await?;
                }
            }
        }
        let outcome = Message::new(Map::new().with("job_id", job).with("code", 0));
        _ = ask(&self.cell, "server", "task", "report_job_failure", outcome).await; // with the last, the server exits
        Ok(())
    }
}

fn serve_commands(cell: &Cell) -> Result<mpsc::UnboundedReceiver<String>> {
    let (start, started) = mpsc::unbounded_channel();
    let starter = Starter(Manager::new(ListPool::new([("gpu", ["0"])])?), start);
    let parts = Arc::new((Dispatcher::standard(), starter));
    cell.handle("admin", "admin", move |request: Request| {
        let parts = parts.clone();
        async move {
            let command = AdminMessage::try_from(&request.message.body.value().await?)?;
            let reply = match command.topic.as_str() {
                topic::DEPLOY => command.outcome(Ok("deployed".into())),
                _ => parts.0.dispatch(&parts.1, &command),
            };
            Ok(Message::new(Value::from(reply)))
        }
    });
    Ok(started)
}

async fn ask(cell: &Cell, to: &str, channel: &str, topic: &str, message: Message) -> Result<Value> {
    Ok(cell
        .request(to, channel, topic, message, PATIENCE)
        .await?
        .body
        .value()
        .await?)
}
