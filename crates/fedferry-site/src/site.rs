//! What the parts of a running site share.

use std::sync::Arc;

use fedferry_job::kit::{Kit, Local};
use fedferry_job::software::Versions;
use fedferry_launch::{Image, Images, Launcher};
use fedferry_net::Cell;
use fedferry_resource::{Manager, Share};
use prometheus_client::metrics::counter::Counter;
use serde_json::{Value as Json, json};
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

use crate::options::Options;
use crate::server::Server;
use crate::store::audit::Audit;
use crate::store::ledgers::Ledgers;
use crate::store::saved::SavedState;
use crate::store::workspace::Workspace;

/// It keeps the lease journal locked, so a task that holds it must be one of its `background`.
pub(crate) struct Site {
    pub(crate) kit: Arc<Kit>,
    pub(crate) local: Local,
    pub(crate) options: Options,
    pub(crate) workspace: Workspace,
    pub(crate) saved: Arc<SavedState>,
    pub(crate) audit: Audit,
    pub(crate) resources: Manager,
    pub(crate) has_gpus: bool,
    pub(crate) launcher: Arc<dyn Launcher>,
    pub(crate) images: Arc<Images>,
    pub(crate) cell: Cell,
    pub(crate) server: Server,
    pub(crate) background: Background,
    pub(crate) counters: Counters,
}

impl Site {
    pub(crate) fn ledgers(&self) -> Ledgers {
        let output = self.options.run_output.as_deref();
        Ledgers::of_site(&self.kit.folder, &self.kit.name, output)
    }
}

/// What one job's trainer runs with.
#[derive(Default)]
pub(crate) struct Software {
    pub(crate) image: Option<Image>,
    /// Empty unless the job requires something.
    pub(crate) versions: Versions,
}

/// As the site shows them to its operator and to its server.
pub(crate) fn describe_shares(shares: &[Share]) -> Json {
    let describe =
        |share: &Share| json!({"kind": share.kind, "unit": share.unit, "bytes": share.bytes});
    shares.iter().map(describe).collect()
}

/// What a site has done since its process started. Its clones count together.
#[derive(Default, Clone)]
pub(crate) struct Counters {
    pub(crate) jobs_done: Counter,
    pub(crate) jobs_failed: Counter,
    pub(crate) tasks: Counter,
    pub(crate) metrics_lost: Counter,
}

/// A site's tasks, which end with it. One that outlived it would keep the lease journal locked against a restart.
#[derive(Default)]
pub(crate) struct Background {
    tasks: TaskTracker,
    stopped: CancellationToken,
}

impl Background {
    /// The task's output is `None` if the site stops first.
    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        self.tasks.spawn(
            self.stopped
                .clone()
                .run_until_cancelled_owned(work.in_current_span()),
        )
    }

    /// The site waits for this work before it stops.
    pub(crate) fn spawn_blocking(&self, work: impl FnOnce() + Send + 'static) {
        self.tasks.spawn_blocking(work);
    }

    pub(crate) async fn stop(&self) {
        self.stopped.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }
}
