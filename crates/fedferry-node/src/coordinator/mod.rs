//! The coordinator: one FedAvg job, for fedferry sites.

mod board;
mod launch;
mod members;
mod metrics;
mod rounds;
mod store;
mod tasks;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use fedferry_admin::Person;
use fedferry_net::{Cell, Url};
use fedferry_tensor::Model;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::app::{self, Native};
use crate::job::Job;
use crate::kit::Kit;
use crate::protocol::{SERVER, task};
use crate::ui::Summary;
use crate::{blocking, limits};
use board::Board;
use members::Members;
use metrics::MetricsLog;
pub(crate) use store::Unfinished;
use store::{RoundRecord, Store};

/// A site dials at least every 10 s.
const REDIAL_WITHIN: Duration = Duration::from_secs(15);

/// Says something about the model that a round produced, for the round's log line.
pub(crate) type Remark = dyn Fn(&Model) -> Result<String> + Send + Sync;

pub(crate) struct Coordinator {
    job: Job,
    cell: Cell,
    submitter: Person,
    app: Bytes,
    /// The model that the next round starts from.
    start: Model,
    store: Store,
    board: Arc<Board>,
    members: Arc<Members>,
}

/// What a finished job left.
pub(crate) struct Finished {
    pub(crate) folder: PathBuf,
    pub(crate) model: PathBuf,
    pub(crate) rounds: Vec<RoundRecord>,
}

impl Coordinator {
    /// Checks everything that can be checked alone, and only then touches `out`. Returns the URL that it listens on.
    pub(crate) async fn open(kit: Kit, job: Job, out: &Path, listen: &Url) -> Result<(Self, Url)> {
        let (signer, checked, folder) = (kit.submitter()?, job.clone(), out.to_owned());
        let submitter = signer.certificate();
        let submitter = Person::new(&submitter.name, &submitter.org, &submitter.role);
        let (initial, app) = blocking(move || {
            let native = Native { command: checked.trainer, format: checked.format, tasks: vec![task::TRAIN.into()] };
            let is_output = |path: &Path| {
                store::is_output(path) || path.canonicalize().is_ok_and(|path| Some(path) == folder.canonicalize().ok())
            };
            Ok((
                Model::open(&checked.model)?.aligned()?,
                app::pack(&native, checked.app.as_deref(), &signer, &is_output)?,
            ))
        })
        .await?;

        let members = Arc::new(Members::new(&kit, &job.sites));
        let cell = members
            .protect(Cell::builder(SERVER).settings(limits::of_cell()).secure_messages(kit.trust.clone()))
            .build()?;
        let url = cell.listen(listen, &kit.security).await?;
        let (opened, folder) = (job.clone(), out.to_owned());
        let (store, start) = blocking(move || Store::open(&folder, &opened, initial)).await?;
        let board = Arc::new(Board::new(store.run_id(), job.min_sites()));
        members.serve(&cell, &board);
        Ok((Self { job, cell, submitter, app, start, store, board, members }, url))
    }

    /// Whether an earlier run in the same folder did all the rounds.
    pub(crate) fn is_finished(&self) -> bool {
        self.store.rounds().len() as u64 >= self.job.rounds
    }

    /// This, knowing that no site of an earlier attempt is there any more.
    pub(crate) fn without_sites(self) -> Self {
        Self { job: Job { sites: Vec::new(), ..self.job }, ..self }
    }

    /// An attempt that was killed after its last round has not told its sites. Their first heartbeat does that.
    async fn release_sites(&self) {
        if !self.store.was_closed() {
            let mut ready = self.members.ready.subscribe();
            _ = tokio::time::timeout(REDIAL_WITHIN, ready.wait_for(|ready| ready.len() >= self.job.sites.len())).await;
        }
    }

    /// Runs the rounds that are left. However that ends, the sites are told and their leases given up.
    pub(crate) async fn run(self, remark: Option<Arc<Remark>>, stop: &CancellationToken) -> Result<Finished> {
        let outcome = if self.is_finished() {
            tracing::info!(
                "{} holds all the rounds already; to start afresh, use another --out",
                self.store.folder().display()
            );
            stop.run_until_cancelled(self.release_sites()).await;
            Ok(())
        } else {
            self.conduct(remark, stop).await
        };
        self.cell.shutdown(Duration::from_secs(2)).await;
        let Self { store, .. } = self;
        blocking(move || {
            store.clear_scratch(outcome.is_err());
            outcome.map_err(|error| store.with_advice(error))?;
            Ok(Finished { model: store.publish()?, folder: store.folder().into(), rounds: store.rounds() })
        })
        .await
    }

    async fn conduct(&self, remark: Option<Arc<Remark>>, stop: &CancellationToken) -> Result<()> {
        let metrics = Arc::new(MetricsLog::open(
            self.store.folder(),
            &self.store.kept_metrics(),
            self.store.rounds().len() as u64,
        )?);
        let job_cell = self.cell.child(&self.board.run_id)?;
        let results = tasks::serve(&job_cell, self, &metrics);
        let launcher = launch::Launcher::new(self, &metrics);
        let work = async {
            launcher.launch(stop).await?;
            tokio::select! {
                outcome = rounds::run(self, &results, &metrics, remark, stop) => outcome,
                never = launcher.readmit() => match never {},
            }
        };
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = self.members.watch_over(&self.cell, &self.board) => match never {},
        };
        if outcome.is_err() || stop.run_until_cancelled(launcher.finish()).await.is_none() {
            launcher.abort().await;
        }
        job_cell.shutdown(Duration::ZERO).await;
        results.clear().await;
        // What trainers log after their last task belongs to the finished job.
        self.store.keep_metrics(outcome.and(metrics.sync())?).context("cannot record the last metrics")
    }
}

impl Finished {
    pub(crate) fn summary(&self) -> Summary {
        let metrics = self.folder.join(metrics::LINES);
        let text = format!(
            "Finished {} rounds in {:.1} s.\n  model:   {}\n  metrics: {}\n  curves:  tensorboard --logdir {}",
            self.rounds.len(),
            self.rounds.iter().map(|round| round.seconds).sum::<f64>(),
            self.model.display(),
            metrics.display(),
            self.folder.join(metrics::EVENTS).display()
        );
        let [model, metrics] = [&self.model, &metrics].map(|path| path.to_string_lossy());
        let round = |it: &RoundRecord| json!({"round": it.round, "seconds": it.seconds, "sites": it.sites});
        let rounds: Vec<_> = self.rounds.iter().map(round).collect();
        Summary { text, json: json!({"ok": true, "model": model, "metrics": metrics, "rounds": rounds}) }
    }
}
