//! The admin commands that the program adds to the standard ones.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use fedferry_admin::{AdminMessage, Dispatcher, header, topic};
use fedferry_core::{Map, Value};
use fedferry_net::{Fault, Message, Request};
use serde_json::{Value as Json, json};

use super::jobs::{Engine, Job};
use super::{RESTART_FILE, SHUTDOWN_FILE, Site, deploy, shell, stock};
use crate::protocol::{ADMIN, NVFLARE_RELEASE, SERVER};
use crate::{blocking, files, lock, ui};

/// Answers with JSON.
type Question = fn(&Site, &AdminMessage) -> Result<Json>;
/// Answers with a line of text.
type Order = fn(&Site, &AdminMessage) -> Result<String>;

const QUESTIONS: [(&str, Question); 8] = [
    ("train.check_status", check_status),
    ("train.get_scopes", get_scopes),
    ("sys.info", system_info),
    ("sys.report_env", report_env),
    ("sys.report_version", report_version),
    ("info.show_stats", show_stats),
    ("info.show_errors", show_errors),
    ("info.reset_errors", reset_errors),
];

const ORDERS: [(&str, Order); 7] = [
    (topic::DEPLOY, deploy::deploy),
    ("train.delete_run", deploy::delete),
    ("train.abort_task", abort_task),
    ("train.configure_job_log", configure_job_log),
    ("sys.configure_site_log", configure_site_log),
    ("train.shutdown", |site, _| end(site, SHUTDOWN_FILE, "shutting down")),
    ("train.restart", |site, _| end(site, RESTART_FILE, "restarting")),
];

pub(super) fn serve(site: &Arc<Site>) {
    let mut dispatcher = Dispatcher::standard()
        .with_policy(site.local.policy.clone())
        .before_check(|Engine(site), _| site.jobs.check_open());
    let failed = |request: &AdminMessage, error: anyhow::Error| request.outcome(Err(format!("{error:#}")));
    for (topic, question) in QUESTIONS {
        dispatcher = dispatcher.with(topic, move |Engine(site), request| {
            question(site, request)
                .map_or_else(|error| failed(request, error), |json| request.outcome(Ok(json.to_string())))
        });
    }
    for (topic, order) in ORDERS {
        dispatcher = dispatcher.with(topic, move |Engine(site), request| {
            order(site, request).map_or_else(|error| failed(request, error), |text| request.outcome(Ok(text)))
        });
    }
    let dispatcher = dispatcher.with("sys.shell", |Engine(site), request| {
        let output = shell::run(&site.kit.folder, request.body.as_str().unwrap_or_default());
        request.reply(output.unwrap_or_else(|error| format!("Error: {error:#}")))
    });
    let (served, dispatcher) = (site.clone(), Arc::new(dispatcher));
    site.cell.handle(ADMIN, ADMIN, move |request| obey(served.clone(), dispatcher.clone(), request));
}

async fn obey(site: Arc<Site>, dispatcher: Arc<Dispatcher<Engine>>, request: Request) -> Result<Message, Fault> {
    if request.origin != SERVER {
        return Err(Fault::unauthenticated("only the server gives admin commands"));
    }
    let command = AdminMessage::try_from(&request.message.body.value().await?)?;
    match command.headers.str("_userName").filter(|user| !user.is_empty()) {
        Some(user) => tracing::info!("{user} gives the command {}", command.topic),
        None => tracing::debug!("the server gives the command {}", command.topic),
    }
    let reply = blocking(move || Ok(dispatcher.dispatch(&Engine(site), &command))).await.map_err(Fault::new)?;
    if let Some(reason) = reply.failure() {
        tracing::warn!("refused {}: {reason}", reply.topic.trim_start_matches("reply_"));
    }
    Ok(Message::new(reply))
}

fn check_status(site: &Site, _: &AdminMessage) -> Result<Json> {
    let describe =
        |job: &Arc<Job>| json!({"job_id": job.id, "app_name": job.app_name, "status": lock(&job.progress).stage});
    Ok(json!({"client_name": site.kit.name, "running_jobs": site.jobs.list().iter().map(describe).collect::<Json>()}))
}

fn get_scopes(site: &Site, _: &AdminMessage) -> Result<Json> {
    let privacy = site.local.privacy.as_ref();
    let default = privacy.and_then(|privacy| privacy.default_scope.as_deref()).unwrap_or_default();
    Ok(json!({"scope_names": privacy.map(|privacy| privacy.names()).unwrap_or_default(), "default_scope": default}))
}

fn system_info(_: &Site, _: &AdminMessage) -> Result<Json> {
    let [total, available, free] = crate::linux::memory()?;
    let used = total.saturating_sub(available);
    Ok(json!({
        "total": total,
        "available": available,
        "used": used,
        "free": free,
        "percent": (1000.0 * used as f64 / total as f64).round() / 10.0,
        "cpu_count": std::thread::available_parallelism()?.get(),
    }))
}

fn report_env(site: &Site, _: &AdminMessage) -> Result<Json> {
    let (workspace, url) = (site.kit.folder.to_string_lossy(), site.kit.server_url.to_string());
    Ok(json!({"site_name": site.kit.name, "workspace": workspace, "secure_mode": true, "root_url": url}))
}

fn report_version(_: &Site, _: &AdminMessage) -> Result<Json> {
    Ok(
        json!({"version": concat!("fedferry ", env!("CARGO_PKG_VERSION")), "speaks": format!("NVFlare {NVFLARE_RELEASE}")}),
    )
}

/// The job that `request` is about, if it is running.
fn job_of(site: &Site, request: &AdminMessage) -> Result<Option<Arc<Job>>> {
    Ok(site.jobs.find(request.required(header::JOB_ID).map_err(anyhow::Error::msg)?))
}

fn stock_job_of(site: &Site, request: &AdminMessage) -> Result<Arc<Job>> {
    let job = job_of(site, request)?.context("the job is not running")?;
    ensure!(job.worker.is_some(), "a native job has no {}; it can only be aborted as a whole", request.topic);
    Ok(job)
}

fn command_for_worker(name: &str) -> Value {
    Map::new().with("command", name).with("data", Map::new()).into()
}

fn ask_for_map(site: &Site, job: &Job, name: &str) -> Result<Json> {
    let answer = json!(stock::ask(site, job, name, command_for_worker(name))?);
    Ok(if answer.is_object() { answer } else { json!({}) })
}

fn show_stats(site: &Site, request: &AdminMessage) -> Result<Json> {
    match job_of(site, request)? {
        Some(job) if job.worker.is_some() => ask_for_map(site, &job, "show_stats"),
        Some(job) => {
            let progress = *lock(&job.progress);
            Ok(json!({"fedferry.Trainer": {"job_id": job.id, "status": progress.stage, "round": progress.round}}))
        }
        None => Ok(json!({})),
    }
}

/// A native job collects none, since its first error ends it.
fn show_errors(site: &Site, request: &AdminMessage) -> Result<Json> {
    let job = job_of(site, request)?.filter(|job| job.worker.is_some());
    job.map_or(Ok(json!({})), |job| ask_for_map(site, &job, "show_errors"))
}

fn reset_errors(site: &Site, request: &AdminMessage) -> Result<Json> {
    if let Some(job) = job_of(site, request)?.filter(|job| job.worker.is_some()) {
        stock::tell(site, &job, "reset_errors", command_for_worker("reset_errors"))?;
    }
    Ok(json!({"status": "OK"}))
}

fn abort_task(site: &Site, request: &AdminMessage) -> Result<String> {
    stock::tell(site, &*stock_job_of(site, request)?, "abort_task", command_for_worker("abort_task"))?;
    Ok("the worker has been told to abort its task".into())
}

fn configure_job_log(site: &Site, request: &AdminMessage) -> Result<String> {
    let job = stock_job_of(site, request)?;
    let complaint = stock::ask(site, &job, "configure_job_log", request.body.clone())?;
    let complaint = complaint.as_str().unwrap_or_default();
    ensure!(complaint.is_empty(), "{complaint}");
    Ok(format!("successfully configured {} job {} log", site.kit.name, job.id))
}

fn configure_site_log(site: &Site, request: &AdminMessage) -> Result<String> {
    let level = request.body.as_str().map_or_else(|| json!(request.body).to_string(), String::from);
    ui::logs::set_level(ui::logs::parse_level(&level)?);
    Ok(format!("successfully configured {} log", site.kit.name))
}

fn end(site: &Site, file: &str, doing: &str) -> Result<String> {
    files::write(&site.kit.folder.join(file), "")?;
    site.asked_to_end.notify_one();
    Ok(format!("{} is {doing}", site.kit.name))
}
