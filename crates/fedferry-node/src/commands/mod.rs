//! One function for each command.

mod models;
mod new;
pub(crate) mod run;
mod transfer;

use std::fmt::Write;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use fedferry_net::Url;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value as Json, json};
use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use crate::cli::Command;
use crate::coordinator::Coordinator;
use crate::job::Job;
use crate::kit::{self, Kit};
use crate::protocol::SERVER;
use crate::ui::{Summary, printable};
use crate::{blocking, demo, site};

pub(crate) async fn run(command: Command, stop: CancellationToken) -> Result<Summary> {
    match command {
        Command::Demo { rounds, out } => demo::run(rounds, out, &stop).await,
        Command::New { dir } => new::write(&dir),
        Command::Run { job, out } => Ok(run::run(Job::read(&job)?, out, None, &stop).await?.summary()),
        Command::Provision { dir, server, sites, scheme } => {
            blocking(move || provision(&dir, &Url::new(scheme, &server)?, &sites, &stop)).await
        }
        Command::Serve { kit, job, out, listen } => {
            serve(Kit::open_server(&kit)?, Job::read(&job)?, out, listen, &stop).await
        }
        Command::Site { kit, python, start_within, under_run } => {
            if under_run.is_some() {
                let stop = stop.clone();
                tokio::spawn(async move { (tokio::io::stdin().read_u8().await, stop.cancel()) });
            }
            // Workers start in another folder. Links are not followed, or a virtual environment would be left.
            let python = if python.components().count() > 1 { std::path::absolute(python)? } else { python };
            let start_within = Duration::from_secs(start_within.into());
            site::run(
                &kit,
                site::Options { python, start_within, use_proxy: under_run.is_none(), trainer_log: under_run },
                stop,
            )
            .await?;
            Ok(Summary { text: String::new(), json: json!({"ok": true}) })
        }
        Command::Status { kit } => blocking(move || site::ask_status(&kit).map(describe_status)).await,
        Command::Receive { url, out, kit } => transfer::receive(&url, out, kit.as_deref(), &stop).await,
        Command::Send { model, url, kit } => transfer::send(&model, &url, kit.as_deref(), &stop).await,
        Command::Inspect { model } => blocking(move || models::inspect(&model, &stop)).await,
        Command::Average { models, weights, out } => {
            blocking(move || models::average(&models, &weights, &out, &stop)).await
        }
        Command::DemoTrainer => {
            crate::unless_stopped(&stop, blocking(demo::train)).await?;
            Ok(Summary { text: String::new(), json: json!({"ok": true}) })
        }
    }
}

fn provision(folder: &Path, server: &Url, sites: &[String], stop: &CancellationToken) -> Result<Summary> {
    let sites: Vec<_> = sites.iter().map(|site| site.trim().to_owned()).collect();
    kit::provision(folder, server, &sites, stop)?;
    let kit = |name: &str| folder.join(name).to_string_lossy().into_owned();
    let mut text = format!("Wrote the kits for {server}. Each holds a private key: give it only to its owner.\n");
    write!(text, "  fedferry serve {} JOB.toml", kit(SERVER))?;
    sites.iter().try_for_each(|site| write!(text, "\n  fedferry site {}", kit(site)))?;
    let kits: Json = sites.iter().map(String::as_str).chain([SERVER]).map(|name| (name, kit(name))).collect();
    Ok(Summary { text, json: json!({"ok": true, "kits": kits}) })
}

async fn serve(
    kit: Kit,
    job: Job,
    out: Option<PathBuf>,
    listen: Option<String>,
    stop: &CancellationToken,
) -> Result<Summary> {
    let public = &kit.server_url;
    // A cloud machine does not own the address that its public name leads to.
    let usual = match public.host.parse::<IpAddr>() {
        _ if public.is_loopback() => public.target(),
        Ok(IpAddr::V6(_)) => format!("[::]:{}", public.port),
        _ => format!("0.0.0.0:{}", public.port),
    };
    let listen = Url::new(public.scheme, &listen.unwrap_or(usual))?;
    // Not the folder of `run`, or a rehearsal's rounds would count as the federation's.
    let out = out.unwrap_or_else(|| job.default_folder().with_extension("served"));
    // Each site takes a socket and a file, and the usual soft limit is 1,024.
    let most = getrlimit(Resource::Nofile).maximum;
    _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let sites = job.sites.join(", ");
    let (coordinator, url) = Coordinator::open(kit, job, &out, &listen).await?;
    tracing::info!("listening on {url} for {sites}");
    Ok(coordinator.run(None, stop).await?.summary())
}

fn describe_status(json: Json) -> Summary {
    let text = |value: &Json| printable(value.as_str().unwrap_or_default());
    let each = |list: &Json, show: &dyn Fn(&Json) -> String| {
        let items: Vec<_> = list.as_array().into_iter().flatten().map(show).collect();
        if items.is_empty() { "none".into() } else { items.join(", ") }
    };
    let job = |job: &Json| {
        let round = job["round"].as_u64().map_or(String::new(), |round| format!(", round {round}"));
        format!("{} ({}: {}{round})", text(&job["id"]), text(&job["name"]), text(&job["state"]))
    };
    let lease = |lease: &Json| {
        format!("{} {} for {}", each(&lease["resources"], &text), text(&lease["state"]), text(&lease["job"]))
    };
    let text = format!(
        "{} is {} {}\n  jobs:   {}\n  leases: {}\n  free:   {}",
        text(&json["site"]),
        if json["connected"] == true { "connected to" } else { "waiting for" },
        text(&json["server"]),
        each(&json["jobs"], &job),
        each(&json["leases"], &lease),
        each(&json["free"], &text),
    );
    Summary { text, json }
}
