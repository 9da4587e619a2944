//! A stock job: NVFlare's own Python worker runs it, and the site starts, watches and ends that.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::{AdminMessage, Start, header};
use fedferry_core::{Map, Value};
use fedferry_net::{Fault, Message, Request, Security, Url};
use tokio::process::Command;
use tokio::runtime::Handle;
use tokio::sync::{OnceCell, watch};
use tokio::time::timeout;

use super::Site;
use super::jobs::{Ending, Job, Jobs, Stage};
use super::paths::{job_path, search_path};
use super::process::{Exit, ProcessGroup};
use crate::app::CUSTOM;
use crate::kit::Kit;
use crate::protocol::{ADMIN, NVFLARE_RELEASE, code, member};
use crate::{files, lock};

const MODULE: &str = "nvflare.private.fed.app.client.worker_process";
/// In the job's folder: what the worker printed. It writes `log.txt` itself.
const CONSOLE: &str = "console.txt";
/// In the job's folder: the worker's own word on how it ended.
const CODE_FILE: &str = "_process_rc.txt";
const CHANNEL: &str = "client_command";
/// How long a worker gets to answer a command.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// Between telling a worker to abort and signalling its group.
const ABORT_WITHIN: Duration = Duration::from_secs(10);
/// Prints NVFlare's version, without the seconds that importing it takes.
const PROBE: &str = "
import importlib.metadata as m, importlib.util as u
print(next((d.version for d in m.distributions(name='nvflare')), 'unknown') if u.find_spec('nvflare') else 'missing')";

/// The stage that a worker has reported.
pub(super) type Worker = watch::Sender<Stage>;

/// Where workers dial the site. It opens with the first of them.
pub(super) type Listener = OnceCell<Url>;

/// Checks that the site's Python has an NVFlare whose worker we can start.
pub(super) async fn check_python(kit: &Kit, program: &Path) -> Result<()> {
    let python = program.display();
    let remedy = format!("install nvflare {NVFLARE_RELEASE} there, or start the site with --python PATH");
    let mut probe = Command::new(program);
    probe.env("PATH", job_path(program)?);
    let probe = probe.args(["-c", PROBE]).current_dir(&kit.folder).stdin(Stdio::null()).kill_on_drop(true).output();
    // The server waits 10 s for a deploy. A Python that is merely slow shows what it has when the worker starts.
    let Ok(output) = timeout(Duration::from_secs(5), probe).await else { return Ok(()) };
    let cause = match output.map(|output| String::from_utf8_lossy(&output.stdout).trim().to_owned()) {
        Err(error) => format!("NVFlare is not installed, since {python} cannot be started: {error}"),
        Ok(said) if said == "missing" => format!("NVFlare is not installed for {python}"),
        Ok(said) if said.starts_with("2.") && !said.starts_with(&format!("{NVFLARE_RELEASE}.")) => {
            format!("{python} has NVFlare {said}, whose worker fedferry cannot start")
        }
        Ok(_) => return Ok(()),
    };
    bail!("{} can run only apps whose executor is fedferry.Trainer: {cause}; {remedy}", kit.name)
}

/// Lets in the cells of running stock jobs, and nobody else.
pub(super) fn admit(site: &str, jobs: &Arc<Jobs>) -> impl Fn(&str) -> Result<(), String> + use<> {
    let (site, jobs) = (site.to_owned(), jobs.clone());
    move |peer| {
        job_of(&site, &jobs, peer).map(drop).ok_or_else(|| format!("{peer} belongs to no stock job of this site"))
    }
}

fn job_of(site: &str, jobs: &Jobs, cell: &str) -> Option<Arc<Job>> {
    jobs.find(cell.strip_prefix(site)?.strip_prefix('.')?.split('.').next()?).filter(|job| job.worker.is_some())
}

pub(super) fn hear_workers(site: &Site) {
    let (name, jobs) = (site.cell.name().to_owned(), site.jobs.clone());
    site.cell
        .handle(ADMIN, "train.notify_job_status", move |request| hear(job_of(&name, &jobs, &request.origin), request));
}

async fn hear(job: Option<Arc<Job>>, request: Request) -> Result<Message, Fault> {
    let news = AdminMessage::try_from(&request.message.body.value().await?)?;
    let job = job.filter(|job| news.headers.str(header::JOB_ID) == Some(&job.id));
    let job = job.ok_or_else(|| Fault::unauthenticated("only a job's own worker can report on it"))?;
    let stage = if news.headers.u64("job_status") == Some(3) { Stage::Stopped } else { Stage::Started };
    job.worker.as_ref().inspect(|worker| worker.send_modify(|reported| *reported = stage.max(*reported)));
    let mut progress = lock(&job.progress);
    progress.stage = progress.stage.max(Stage::Started);
    Ok(Message::new(news.reply("")))
}

fn cell_of(site: &Site, job: &Job) -> String {
    format!("{}.{}", site.cell.name(), job.id)
}

/// Asks the job's worker. It blocks.
pub(super) fn ask(site: &Site, job: &Job, topic: &str, body: Value) -> Result<Value> {
    let answer = async {
        site.cell
            .request(&cell_of(site, job), CHANNEL, topic, Message::new(body), ANSWER_WITHIN)
            .await?
            .body
            .value()
            .await
    };
    Handle::current().block_on(answer).context("the job's worker does not answer")
}

/// Tells the job's worker. It blocks.
pub(super) fn tell(site: &Site, job: &Job, topic: &str, body: Value) -> Result<()> {
    let sent = Handle::current().block_on(site.cell.notify(&cell_of(site, job), CHANNEL, topic, Message::new(body)));
    sent.context("the job's worker cannot be reached")
}

/// Opens the listener unless it is open. It has no login, so it is on loopback.
pub(super) async fn listen(site: &Site) -> Result<()> {
    let open = || async {
        let (settings, mut outcome) = (&site.local.for_workers, None);
        for port in settings.ports.iter().cloned().flatten() {
            let url = Url::new(settings.scheme, &format!("127.0.0.1:{port}"))?;
            if outcome.insert(site.cell.listen(&url, &Security::Clear).await).is_ok() {
                break;
            }
        }
        outcome
            .context("local/comm_config.json lists no port")?
            .context("the worker would have no way to reach its site")
    };
    site.workers.get_or_try_init(open).await.map(drop)
}

/// Starts the worker, and returns its processes and the work of watching them.
pub(super) fn start(
    site: &Arc<Site>,
    job: &Arc<Job>,
    app: &Path,
    order: &Start<'_>,
) -> Result<(ProcessGroup, impl Future<Output = Ending> + use<>)> {
    let (kit, python, folder) = (&site.kit, &site.options.python, site.job_folder(&job.id));
    let parent = site.workers.get().context("the site does not listen for workers")?;
    let mut command = Command::new(python);
    (command
        .current_dir(&kit.folder)
        .args(["-u", "-m", MODULE, "-m"])
        .arg(&kit.folder)
        .arg("-w")
        .arg(kit.folder.join("startup")))
    .args([format!("--job_id={}", job.id), format!("--client_name={}", kit.name)])
    .args(["-p", &parent.to_string(), "--parent_conn_sec", "clear", "-s", "fed_client.json"])
    .args(["-g", &kit.server_url.target(), "-scheme", &kit.server_url.scheme.to_string()])
    .args(["--set", "secure_train=true", "config_folder=config", "print_conf=True"])
    .args([format!("uid={}", kit.name), format!("org={}", kit.identity.certificate().org)]);

    let credentials = site.memory.credentials().context("the site is not registered")?;
    for (variable, key) in
        [("AUTH_TOKEN", member::TOKEN), ("TOKEN_SIGNATURE", member::TOKEN_SIGNATURE), ("SSID", member::SESSION)]
    {
        command.env(format!("NVFLARE_JOB_{variable}"), credentials.str(key).unwrap_or_default());
    }
    command.env("PYTHONPATH", search_path(None, "PYTHONPATH", Some(&app.join(CUSTOM)))?);
    // An external trainer is started as `python3`, and needs the same NVFlare.
    command.env("PATH", job_path(python)?);
    // NVFlare's kits list no GPUs, and their jobs count on seeing all that the machine has.
    if site.has_gpus {
        command.envs(order.environment.clone());
    }
    _ = fs::remove_file(folder.join(CODE_FILE)); // an earlier start's
    let processes = ProcessGroup::spawn(&mut command, order.allocation.token(), &folder.join(CONSOLE))
        .with_context(|| format!("cannot start NVFlare's worker with {}", python.display()))?;
    Ok((processes.clone(), watch_over(site.clone(), job.clone(), processes)))
}

async fn watch_over(site: Arc<Site>, job: Arc<Job>, processes: ProcessGroup) -> Ending {
    let mut reported = job.worker.clone().unwrap_or_default().subscribe();
    let (stage, limit) = (reported.clone(), site.options.start_within);
    // A worker that fails while it starts may log the error and never exit.
    let overdue = async { timeout(limit, reported.wait_for(|stage| *stage > Stage::Starting)).await.is_err() };
    let (code, cause) = tokio::select! {
        exit = processes.gone() => match verdict(&site.job_folder(&job.id), exit, *stage.borrow()) {
            Ok(()) => return Ending::DONE,
            Err(failure) => failure,
        },
        true = overdue => (code::INFRASTRUCTURE, format!("did not start within {limit:?}, the site's --start-within")),
        ending = job.aborted() => {
            let had_finished = *stage.borrow() == Stage::Stopped;
            let asked = async {
                ensure!(*stage.borrow() > Stage::Starting, "it is not listening yet");
                _ = site.cell.notify(&cell_of(&site, &job), CHANNEL, "abort", Message::new(Map::new())).await;
                Ok(processes.gone().await)
            };
            let is_clean = matches!(timeout(ABORT_WITHIN, asked).await, Ok(Ok(exit)) if exit.is_success());
            return if had_finished && is_clean { Ending::DONE } else { ending };
        }
    };
    Ending::failed(code, format!("NVFlare's worker {cause}; see {}/{CONSOLE} at {}", job.id, site.kit.name))
}

/// The code and the cause, if the worker has failed.
fn verdict(folder: &Path, exit: Exit, stage: Stage) -> Result<(), (i64, String)> {
    let written = files::read_text(&folder.join(CODE_FILE)).ok().and_then(|text| text.trim().parse().ok());
    let code = match (written.unwrap_or(if exit.is_success() { code::DONE } else { code::LATE_FAILURE }), stage) {
        (code::DONE, _) => return Ok(()),
        (code::LATE_FAILURE, Stage::Starting) => code::INFRASTRUCTURE,
        (code::LATE_FAILURE, Stage::Started) => code::EXCEPTION,
        (code, _) => code,
    };
    let what = written.map_or_else(|| exit.to_string(), |written| format!("ended with the code {written}"));
    Err((code, if stage == Stage::Starting { format!("{what} before it had started") } else { what }))
}
