use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::Instrument;

/// A site's tasks, which end with it. One that outlived it would keep the lease journal locked against a restart.
#[derive(Clone, Default)]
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
