//! `send` and `receive`.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fedferry_job::kit::Kit;
use fedferry_job::proto::membership::check_not_revoked;
use fedferry_job::support::{Limits, Summary, Unfinished, open_model, unless_stopped};
use fedferry_net::{Cell, Security, Url};
use fedferry_tensor::net::{Offer, Placement, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Layout, Model, ModelWriter, Progress};
use indicatif::DecimalBytes;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use crate::ui::Meter;

const RETRY_AFTER: Duration = Duration::from_millis(500);
const SENDER: &str = "send";
const TASK: &str = "model";
const SHUTDOWN: Duration = Duration::from_secs(2);

/// A model that a sender has offered.
struct Arrival {
    peer: String,
    task: String,
    began: Instant,
}

/// A cell below the kit's own, so that it takes the place of no running site. Nobody registers here, so the
/// certificates are the only proof of who is there, whatever security the kit names.
fn cell(role: &str, url: &Url, kit: Option<&Path>, limits: Limits) -> Result<(Cell, Security)> {
    ensure!(
        kit.is_some() || url.is_loopback(),
        "{url} is not a loopback address, so it needs --kit; `fedferry provision` makes kits"
    );
    let kit = kit.map(Kit::open).transpose()?;
    let owner = kit.as_ref().map_or("local", |kit| &kit.name);
    let builder =
        Cell::builder(&format!("{owner}.{role}~{}", std::process::id())).settings(limits.of_cell());
    let Some(kit) = kit else {
        return Ok((builder.build()?, Security::Clear));
    };
    let revoked = kit.revocation_file().read()?.map(|it| it.list);
    let proxy = match role {
        SENDER => kit.federation.proxy_for(url)?,
        _ => None,
    };
    let builder = builder
        .proxy(proxy)
        .admit_certificates(move |certificate| check_not_revoked(revoked.as_ref(), certificate));
    Ok((builder.build()?, Security::Mutual(kit.trust)))
}

pub(super) async fn send(
    path: &Path,
    url: &Url,
    kit: Option<&Path>,
    limits: Limits,
    stop: &CancellationToken,
) -> Result<Summary> {
    let model = open_model(path)?;
    let (cell, security) = cell(SENDER, url, kit, limits)?;
    let began = Instant::now();
    let outcome = unless_stopped(stop, push(&cell, url, &security, &model)).await;
    let took = began.elapsed();
    let bytes = model.layout().data_len();
    cell.shutdown(SHUTDOWN).await;
    let (peer, bytes_sent) = outcome.with_context(|| format!("cannot send {}", path.display()))?;
    let saved = if bytes_sent < bytes {
        format!(" That took {} on the wire.", DecimalBytes(bytes_sent))
    } else {
        String::new()
    };
    let text = format!(
        "Sent {} to {}, which has verified it.{saved}",
        pace(bytes, took),
        owner(&peer)
    );
    let json = json!({"bytes": bytes, "bytes_sent": bytes_sent, "seconds": took.as_secs_f64()});
    Ok(Summary::ok(text, json))
}

/// Sends the model, and after a cut goes on until the idle limit passes with no progress. Returns who took it, and
/// the bytes sent.
async fn push(cell: &Cell, url: &Url, security: &Security, model: &Model) -> Result<(String, u64)> {
    let mut linked = Ok(cell.connect(url, security, None).await?);
    let mut meter = Meter::new("sending");
    let mut bytes_sent = 0;
    let mut furthest = 0;
    let mut failing_since = None;
    loop {
        let error = match linked {
            Err(error) => Error::Net(error),
            Ok(peer) => {
                let sender = TensorSender::new(cell, &peer, Topic::TaskData);
                let before = furthest;
                let advance = |progress: Progress| {
                    furthest = furthest.max(progress.done);
                    meter.show(progress);
                };
                let sent = sender.send(TASK, model, advance).await;
                bytes_sent += sender.bytes_sent();
                let Err(error) = sent else {
                    return Ok((peer, bytes_sent));
                };
                failing_since = failing_since.filter(|_| furthest == before);
                error
            }
        };
        ensure!(error.is_transient(), error);
        let since = failing_since.get_or_insert_with(|| {
            tracing::warn!("{error}; trying again for {:?}", cell.settings().idle);
            Instant::now()
        });
        ensure!(
            since.elapsed() < cell.settings().idle,
            "{error}; run it again to go on from what has arrived"
        );
        sleep(RETRY_AFTER).await;
        linked = cell.connect(url, security, None).await;
    }
}

pub(super) async fn receive(
    url: &Url,
    out: PathBuf,
    kit: Option<&Path>,
    limits: Limits,
    stop: &CancellationToken,
) -> Result<Summary> {
    super::models::prepare(&out)?;
    let (cell, security) = cell("receive", url, kit, limits)?;
    drop(ModelWriter::create(&out, Layout::new([], None)?)?); // a wrong --out should not wait for a sender
    let name = blake3::hash(out.file_name().unwrap_or_default().as_encoded_bytes()).to_hex();
    let partial = out.with_file_name(format!(".fedferry-{}.partial", &name[..16]));
    let sender = Arc::new(Mutex::new(None));
    let (offered, offers) = mpsc::channel(1);
    let current = sender.clone();
    let path = out.clone();
    let resumed = partial.clone();
    let place = move |offer: &Offer<'_>| {
        if current.lock().get_or_insert_with(|| offer.peer.to_owned()) != offer.peer {
            return Err("it is taking a model from someone else".into());
        }
        let arrival = Arrival {
            peer: offer.peer.into(),
            task: offer.task.into(),
            began: Instant::now(),
        };
        _ = offered.try_send(arrival); // if one is queued already, this offer repeats it
        let placement = Placement::at(&path).resume_from(&resumed);
        let mut meter = Meter::new("receiving");
        Ok(placement
            .basis(Model::open(&path).ok())
            .on_progress(move |progress| meter.show(progress)))
    };
    let receiver = TensorReceiver::builder(Topic::TaskData)
        .settings(limits.of_receiver(Path::new("."), false));
    let receiver = receiver.place(place).register(&cell);
    let bound = cell.listen(url, &security).await?;
    tracing::info!("listening on {bound}");

    let outcome = unless_stopped(stop, pull(&cell, &receiver, offers, &sender)).await;

    receiver.clear().await;
    cell.shutdown(SHUTDOWN).await;
    let (bytes, peer, took) = match outcome
        .with_context(|| format!("cannot receive {}", out.display()))
    {
        Err(cause) if stop.is_cancelled() && partial.exists() => {
            let advice = format!(
                "what has arrived is kept in {}; run receive and send again to go on from it, or delete it",
                partial.display()
            );
            return Err(Unfinished { cause, advice }.into());
        }
        outcome => outcome?,
    };
    let text = format!(
        "Received {} from {} into {}.",
        pace(bytes, took),
        owner(&peer),
        out.display()
    );
    let json =
        json!({"model": out.to_string_lossy(), "bytes": bytes, "seconds": took.as_secs_f64()});
    Ok(Summary::ok(text, json))
}

/// Waits for a whole model, and after a cut for some sender to go on. Returns its bytes, its sender and its time.
async fn pull(
    cell: &Cell,
    receiver: &TensorReceiver,
    mut offers: mpsc::Receiver<Arrival>,
    sender: &Mutex<Option<String>>,
) -> Result<(u64, String, Duration)> {
    let Arrival {
        mut peer,
        mut task,
        began,
    } = offers.recv().await.context("the listener has stopped")?;
    loop {
        let error = match receiver.wait_on(cell, &peer, &task).await {
            Ok(received) => return Ok((received.model.layout().data_len(), peer, began.elapsed())),
            Err(error) => error,
        };
        ensure!(error.is_transient(), error);
        if matches!(error, Error::Net(fedferry_net::Error::Idle { .. })) {
            receiver.cancel(&peer, &task).await; // it may still have the file
        }
        tracing::warn!(
            "{error}; waiting {:?} for a sender to go on",
            cell.settings().idle
        );
        *sender.lock() = None;
        let Ok(Some(next)) = timeout(cell.settings().idle, offers.recv()).await else {
            bail!("{error}; run it again to go on from what has arrived");
        };
        Arrival { peer, task, .. } = next;
    }
}

fn owner(cell: &str) -> &str {
    cell.rsplit_once('.').map_or(cell, |(owner, _)| owner)
}

fn pace(bytes: u64, took: Duration) -> String {
    format!(
        "{} in {took:.2?} ({}/s)",
        DecimalBytes(bytes),
        DecimalBytes((bytes as f64 / took.as_secs_f64()) as u64)
    )
}
