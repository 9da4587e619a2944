//! `send` and `receive`.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fedferry_net::{Cell, Proxy, Security, Url};
use fedferry_tensor::net::{Placement, ReceiverSettings, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Layout, Model, ModelWriter};
use indicatif::DecimalBytes;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::kit::Kit;
use crate::protocol::PATIENCE;
use crate::ui::{Meter, Summary};
use crate::unless_stopped;

const TASK: &str = "model";
const SHUTDOWN: Duration = Duration::from_secs(2);

/// A cell below the kit's own, so that it takes the place of no running site. Nobody registers here, so the
/// certificates are the only proof of who is there, whatever security the kit names.
fn cell(role: &str, url: &Url, kit: Option<&Path>) -> Result<(Cell, Security)> {
    ensure!(
        kit.is_some() || url.is_loopback(),
        "{url} is not a loopback address, so it needs --kit; `fedferry provision` makes kits"
    );
    let (owner, security, proxy) = match kit.map(Kit::open).transpose()? {
        Some(kit) => (kit.name, Security::Mutual(kit.trust), Proxy::from_env()?),
        None => ("local".into(), Security::Clear, None),
    };
    Ok((Cell::builder(&format!("{owner}.{role}~{}", std::process::id())).proxy(proxy).build()?, security))
}

pub(super) async fn send(path: &Path, url: &Url, kit: Option<&Path>, stop: &CancellationToken) -> Result<Summary> {
    let model = Model::open(path)?;
    let (cell, security) = cell("send", url, kit)?;
    let (began, mut meter) = (Instant::now(), Meter::new("sending"));
    let transfer = async {
        let peer = cell.connect(url, &security, None).await?;
        let sender = TensorSender::new(&cell, &peer, Topic::TaskData);
        let sent = sender.send(TASK, &model, |progress| meter.show(progress));
        Ok((sent.await.with_context(|| format!("cannot send {} to {url}", path.display()))?, peer, began.elapsed()))
    };
    let outcome = unless_stopped(stop, transfer).await;
    cell.shutdown(SHUTDOWN).await;
    let (sent, peer, took) = outcome?;
    let held = Some(sent.bytes - sent.bytes_sent).filter(|held| *held > 0);
    let held = held.map_or(String::new(), |held| format!(" It held {} of that already.", DecimalBytes(held)));
    let text = format!("Sent {} to {}, which has verified it.{held}", pace(sent.bytes, took), owner(&peer));
    let json = json!({"ok": true, "bytes": sent.bytes, "bytes_sent": sent.bytes_sent, "seconds": took.as_secs_f64()});
    Ok(Summary { text, json })
}

pub(super) async fn receive(url: &Url, out: PathBuf, kit: Option<&Path>, stop: &CancellationToken) -> Result<Summary> {
    super::models::check_name(&out)?;
    let (cell, security) = cell("receive", url, kit)?;
    drop(ModelWriter::create(&out, Layout::new([], None)?)?); // a wrong --out should not wait for a sender
    let (sender, (offered, mut offers), path) = (OnceLock::new(), mpsc::channel(1), out.clone());
    let mut settings = ReceiverSettings::on_disk(".");
    (settings.timeout, settings.nvflare) = (PATIENCE, false);
    let receiver = TensorReceiver::builder(Topic::TaskData).settings(settings).place(move |offer| {
        if sender.get_or_init(|| offer.peer.to_owned()) != offer.peer {
            return Err("it is taking a model from someone else".into());
        }
        _ = offered.try_send((offer.peer.to_owned(), offer.task.to_owned(), Instant::now()));
        let mut meter = Meter::new("receiving");
        Ok(Placement::at(&path).basis(Model::open(&path).ok()).on_progress(move |progress| meter.show(progress)))
    });
    let receiver = receiver.register(&cell);
    tracing::info!("listening on {}", cell.listen(url, &security).await?);
    let transfer = async {
        let (peer, task, began) = offers.recv().await.context("the listener has stopped")?;
        let received =
            receiver.wait(&peer, &task).await.with_context(|| format!("cannot receive {}", out.display()))?;
        Ok((received.model.layout().data_len(), peer, began.elapsed()))
    };
    let outcome = unless_stopped(stop, transfer).await;
    receiver.clear().await;
    cell.shutdown(SHUTDOWN).await;
    let (bytes, peer, took) = outcome?;
    let text = format!("Received {} from {} into {}.", pace(bytes, took), owner(&peer), out.display());
    Ok(Summary {
        text,
        json: json!({"ok": true, "model": out.to_string_lossy(), "bytes": bytes, "seconds": took.as_secs_f64()}),
    })
}

fn owner(cell: &str) -> &str {
    cell.rsplit_once('.').map_or(cell, |(owner, _)| owner)
}

fn pace(bytes: u64, took: Duration) -> String {
    format!("{} in {took:.2?} ({}/s)", DecimalBytes(bytes), DecimalBytes((bytes as f64 / took.as_secs_f64()) as u64))
}
