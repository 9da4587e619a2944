//! `fetch`: a copy of a job's results. They arrive beside the folder's files, and replace those only once all are there.

use std::collections::{BTreeSet, VecDeque};
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_job::support::names::SERVER;
use fedferry_job::support::{Summary, blocking};
use fedferry_tensor::Model;
use fedferry_tensor::net::{Offer, Placement, TensorReceiver, Topic};
use parking_lot::Mutex;
use serde_json::json;
use tokio::task::block_in_place;
use tracing::Span;

use super::Remote;
use super::fetched::Fetched;
use crate::report::{self, Finished};
use crate::wire::{Ask, AskOfJob, JobId, Manifest};
use crate::workflow::study::checkpoint::StoredRun;

const WARNINGS_SHOWN: usize = 20;

/// The models that the server may send.
type Expected = Arc<Mutex<BTreeSet<PathBuf>>>;

impl Remote {
    /// With `tells_warnings`, it repeats the latest that the server has logged of the job.
    pub async fn fetch(&self, id: &JobId, out: &Path, tells_warnings: bool) -> Result<Summary> {
        self.job(id).await?; // so that a refusal makes no folder
        let (folder, fetched_id) = (out.to_owned(), id.clone());
        let fetched = Arc::new(blocking(move || Fetched::open(&folder, &fetched_id)).await?);
        let expected = Expected::default();
        let receiver = self.receiver(&fetched, &expected);
        let bring = || self.bring_models(id, &fetched, &expected, &receiver);
        let manifest = self.link.persist(bring).await;
        receiver.clear().await;
        let manifest = manifest?;
        for (name, len) in &manifest.files {
            self.bring_file(&manifest, name, *len, &fetched).await?;
        }
        if tells_warnings {
            self.tell_warnings(id).await?;
        }
        let out = out.to_owned();
        blocking(move || {
            fetched.install(&manifest)?;
            let report = report::write_final(&StoredRun::open(&out)?.files);
            let mut summary = Finished::read(&out, manifest.scored, report)?.summary()?;
            let job = manifest.job;
            summary.json["id"] = json!(job.id);
            summary.json["state"] = json!(job.state);
            if let Some(cause) = job.error {
                tracing::warn!("the job has failed: {cause}");
            }
            Ok(summary)
        })
        .await
    }

    fn receiver(&self, fetched: &Arc<Fetched>, expected: &Expected) -> TensorReceiver {
        let settings = self.limits.of_receiver(fetched.arriving(), false);
        let (fetched, expected, meters) = (fetched.clone(), expected.clone(), self.meters.clone());
        let place = move |offer: &Offer<'_>| {
            let name = Path::new(offer.task);
            if !expected.lock().contains(name) {
                return Err("that model was not asked for".into());
            }
            let whole = fetched.arrival_of(name);
            // Blocks that an earlier fetch has brought are not sent again.
            let basis = Model::open(&whole)
                .ok()
                .or_else(|| fetched.model_like(name));
            let mut meter = meters.begin(&format!("fetching {}", offer.task), &Span::current());
            Ok(Placement::at(&whole)
                .resume_from(whole.with_extension("partial"))
                .basis(basis)
                .on_progress(move |it| meter(it.done, it.total)))
        };
        TensorReceiver::builder(Topic::TaskResult)
            .settings(settings)
            .only_from(|peer| peer == SERVER)
            .place(place)
            .register(&self.link.cell)
    }

    /// The server keeps a manifest's models only while the link lasts, so after a cut this begins again.
    async fn bring_models(
        &self,
        id: &JobId,
        fetched: &Fetched,
        expected: &Expected,
        receiver: &TensorReceiver,
    ) -> Result<Manifest> {
        receiver.clear().await;
        let about = |ask| Ask::About(id.clone(), ask);
        let (manifest, _): (Manifest, _) = self
            .link
            .exchange(&about(AskOfJob::Results), Bytes::new())
            .await?;
        block_in_place(|| fetched.check_can_take(&manifest))?;
        *expected.lock() = manifest.models.iter().cloned().collect();
        for name in &manifest.models {
            let ask = about(AskOfJob::SendModel { name: name.clone() });
            self.link.exchange::<()>(&ask, Bytes::new()).await?;
            let arrived = receiver.take(SERVER, &name.to_string_lossy());
            arrived.with_context(|| format!("the server has not sent {}", name.display()))?;
        }
        Ok(manifest)
    }

    async fn bring_file(
        &self,
        manifest: &Manifest,
        name: &Path,
        len: u64,
        fetched: &Fetched,
    ) -> Result<()> {
        let unwritable = || format!("cannot write in {}", fetched.arriving().display());
        let mut file = File::create(fetched.arrival_of(name)).with_context(unwritable)?;
        let mut meter = self
            .meters
            .begin(&format!("fetching {}", name.display()), &Span::current());
        let mut offset = 0;
        while offset < len {
            let ask = AskOfJob::Read {
                start: manifest.start,
                name: name.into(),
                offset,
            };
            let mut piece = self
                .link
                .read(&Ask::About(manifest.job.id.clone(), ask))
                .await?;
            ensure!(
                !piece.is_empty(),
                "the server's {} is shorter than its record says",
                name.display()
            );
            piece.truncate((len - offset) as usize);
            block_in_place(|| file.write_all(&piece)).with_context(unwritable)?;
            offset += piece.len() as u64;
            meter(offset, len);
        }
        block_in_place(|| file.sync_all()).with_context(unwritable)
    }

    /// Whoever has not watched the job would otherwise never see them.
    async fn tell_warnings(&self, id: &JobId) -> Result<()> {
        let (mut latest, mut earlier, mut from) = (VecDeque::new(), 0, 0);
        loop {
            let news = self.news(id, Some(from)).await?;
            latest.extend(news.lines.into_iter().filter(|line| line.is_warning));
            earlier += latest
                .drain(..latest.len().saturating_sub(WARNINGS_SHOWN))
                .count();
            from = news.log_end;
            if !news.has_more_lines {
                break;
            }
        }
        if earlier > 0 {
            tracing::warn!(
                "the server has logged {earlier} more warnings of this job before these"
            );
        }
        for line in latest {
            tracing::warn!(logged_at = line.time, "{}", line.message);
        }
        Ok(())
    }
}
