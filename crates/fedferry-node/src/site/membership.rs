//! Joining the federation and staying in it.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Cell, Error, Message};
use tokio::time::{sleep, timeout};

use super::{Site, stock};
use crate::kit::Kit;
use crate::protocol::{self, NVFLARE_RELEASE, SERVER, member};

const HEARTBEAT_EVERY: Duration = Duration::from_secs(10);
const RETRY_AFTER: Duration = Duration::from_secs(2);
/// Headers have 64 KiB in all.
const MAX_HOLDS_TOLD: usize = 256;

fn set_credentials(site: &Site, headers: Map) {
    site.memory.set_credentials(&headers);
    site.cell.set_credentials(headers);
}

/// Registers and sends heartbeats, for as long as it is polled. A restarted server knows the site again by its token.
pub(super) async fn keep(site: &Arc<Site>) {
    let joining = format!("registering for the project {:?}", site.kit.project);
    loop {
        site.cell.connected(SERVER).await;
        let registered = site.memory.credentials().is_some();
        let (stage, outcome) =
            if registered { ("the heartbeat", beat(site).await) } else { (joining.as_str(), register(site).await) };
        let pause = match outcome {
            Ok(()) if registered => HEARTBEAT_EVERY,
            Ok(()) => continue,
            Err(error) => {
                if wants_new_token(site, &error) {
                    set_credentials(site, Map::new());
                }
                tracing::warn!(
                    "{stage} at {} failed: {error:#}; next attempt in {RETRY_AFTER:?}",
                    site.local.route.url
                );
                RETRY_AFTER
            }
        };
        // A new link gets its heartbeat at once.
        _ = timeout(pause, site.cell.disconnected(SERVER)).await;
    }
}

/// NVFlare refuses a token that has been replaced in the same words as a heartbeat that comes too early. A running
/// job knows its site by the token, so then only a plain refusal makes us give it up.
fn wants_new_token(site: &Site, error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(Error::Refused { peer, code, .. })
        if peer == SERVER && (code == "unauthenticated" || site.jobs.list().is_empty()))
}

async fn ask(site: &Site, topic: &str, message: Message) -> Result<Message, Error> {
    ask_from(&site.cell, &site.kit, topic, message).await
}

async fn ask_from(cell: &Cell, kit: &Kit, topic: &str, message: Message) -> Result<Message, Error> {
    let message = message.with_header(member::PROJECT, &kit.project);
    cell.request(SERVER, member::CHANNEL, topic, message, cell.settings().idle).await
}

fn from_site(site: &Site) -> Shareable {
    let properties = Map::new().with("__identity_name__", &site.kit.name).with("__fqsn__", &site.kit.full_name);
    protocol::from_peer(&properties.with("__is_leaf__", site.kit.is_leaf))
}

/// Makes the server prove who it is, and returns what else it said.
pub(super) async fn challenge(cell: &Cell, kit: &Kit) -> Result<Map> {
    let nonce = uuid::Uuid::new_v4().to_string();
    let request = Message::default().with_header("cn", &kit.name).with_header("nonce", &nonce);
    let reply = ask_from(cell, kit, member::CHALLENGE, request).await?.body.value().await.with_context(|| {
        format!(
            "the server's answer cannot be read, as if it ran NVFlare 2.6 or older; fedferry needs {NVFLARE_RELEASE}"
        )
    })?;
    let reply = Shareable::try_from(reply)?.fields;
    let certificate = kit.roots.verify(reply.bin("cert").context("the server showed no certificate")?)?;
    let (name, expected) = (&certificate.name, &kit.server_identity);
    ensure!(name == expected, "the server is {name:?}, but the kit expects {expected:?}");
    let signature = reply.bin("signature").cloned().unwrap_or_default();
    ensure!(
        certificate.has_signed(format!("{name}{nonce}").as_bytes(), &signature),
        "the server did not prove that it is {name:?}"
    );
    Ok(reply)
}

async fn register(site: &Arc<Site>) -> Result<()> {
    let (kit, said) = (&site.kit, challenge(&site.cell, &site.kit).await?);
    let nonce = said.str("nonce").context("the server gave no nonce")?;
    let proof = from_site(site)
        .with("site_config", Map::new().with("allow_log_streaming", site.local.allow_log_streaming.unwrap_or(true)))
        .with("cn", &kit.name)
        .with("cert", Bytes::copy_from_slice(kit.identity.certificate_pem()))
        .with("signature", Bytes::from(kit.identity.sign(format!("{}{nonce}", kit.name).as_bytes())?));
    let request = Message::new(proof)
        .with_header(member::NAME, &kit.name)
        .with_header("client_type", "regular")
        .with_header("client_ip", "0.0.0.0")
        .with_header(member::PROTOCOL_VERSION, 1)
        .with_header(member::FEDFERRY_VERSION, env!("CARGO_PKG_VERSION"));
    let reply = ask(site, member::REGISTER, request).await?.body.value().await?.into_map().unwrap_or_default();
    let protocol = reply.u64(member::PROTOCOL_VERSION);
    let release = reply.str("nvflare_version").unwrap_or("an unknown version");
    ensure!(
        protocol.is_none_or(|protocol| protocol == 1),
        "the server runs NVFlare {release}, whose protocol has changed since {NVFLARE_RELEASE}; update fedferry"
    );
    let mut credentials = Map::new().with(member::NAME, &kit.name);
    for key in [member::TOKEN, member::TOKEN_SIGNATURE, member::SESSION] {
        credentials.insert(key, reply.str(key).context("the server did not accept this site's certificate")?);
    }
    set_credentials(site, credentials);
    tracing::info!("registered with the project {} as {}", kit.project, kit.name);
    if reply.get(member::FEDFERRY_VERSION).is_none() {
        if !release.starts_with(&format!("{NVFLARE_RELEASE}.")) {
            tracing::warn!("the server does not run NVFlare {NVFLARE_RELEASE} but {release}, so jobs may fail");
        }
        let site = site.clone();
        site.clone().spawn(async move {
            stock::check_python(&site.kit, &site.options.python).await.inspect_err(|error| tracing::warn!("{error}"))
        });
    }
    Ok(())
}

async fn beat(site: &Site) -> Result<()> {
    let ids: Value = site.jobs.list().iter().map(|job| &job.id).collect();
    let holds = site.resources.report().leases.into_iter().filter(|lease| lease.expires_in.is_some());
    let held: Value = holds.take(MAX_HOLDS_TOLD).map(|lease| lease.job).filter(|job| job.len() <= 64).collect();
    let beat = Message::new(from_site(site)).with_header(member::JOB_IDS, ids).with_header(member::HELD_FOR, held);
    let reply = ask(site, member::HEARTBEAT, beat).await?;
    for job in reply.headers.list(member::ABORT_JOBS).iter().filter_map(Value::as_str) {
        site.jobs.abort(job, "the server no longer runs it");
        _ = site.resources.hold_of(job).map(|token| site.resources.cancel(&token));
    }
    Ok(())
}

/// Tells the server how a job ended, and keeps trying until it has heard.
pub(super) async fn report_outcome(site: &Site, job: &str, code: i64, reason: Option<&str>) {
    let outcome = Map::new().with("job_id", job).with("code", code).with("reason", reason);
    loop {
        site.cell.connected(SERVER).await;
        match ask(site, member::OUTCOME, Message::new(outcome.clone())).await {
            Ok(_) => return,
            Err(error) if error.is_transient() => sleep(RETRY_AFTER).await,
            Err(error) => return tracing::warn!("cannot report the end of job {job}: {error}"),
        }
    }
}

pub(super) async fn quit(site: &Site) {
    // A job that is still to be reported knows its site by the token.
    if site.memory.credentials().is_some() && site.jobs.list().is_empty() {
        // The server forgets a silent site by itself, so this is only a courtesy.
        _ = timeout(Duration::from_secs(2), ask(site, member::QUIT, Message::new(from_site(site)))).await;
        set_credentials(site, Map::new());
    }
}
