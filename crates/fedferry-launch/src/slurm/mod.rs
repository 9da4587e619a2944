//! The launcher that makes each trainer a Slurm job.
//!
//! The batch script starts this program again on the compute node, as a relay. That starts the trainer, and carries its
//! pipe through a folder of the shared file system.

mod commands;
mod folder;
mod job;
mod queue;
mod relay;
mod shared_pipe;

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::kit::SlurmSettings;
use futures_util::future::BoxFuture;
use tokio::process::Command;

use crate::apptainer::Container;
use crate::images::Image;
use crate::launcher::{Launched, Launcher, Queued};
use crate::printed::Printed;
use crate::processes::Processes;
use crate::program::Program;
use crate::{confinement, plain};
use folder::LaunchFolder;
use job::SlurmJob;
use queue::Queue;

pub use relay::relay;

/// How late a file may show up on another machine. NFS remembers for up to a minute that one is missing.
const LATEST: Duration = Duration::from_secs(240);

pub(super) struct Slurm {
    settings: SlurmSettings,
    queue: Arc<Queue>,
    python: PathBuf,
    /// If its jobs run in images.
    container: Option<Container>,
}

impl Slurm {
    pub(super) async fn try_out(
        settings: &SlurmSettings,
        kit: &Path,
        python: &Path,
    ) -> Result<Self> {
        commands::try_out(settings).await?;
        let container = match settings.container() {
            Some(settings) => Some(Container::try_out(settings, kit).await?),
            None => None,
        };
        Ok(Self {
            settings: settings.clone(),
            queue: Arc::new(Queue::of_kit(kit)?),
            python: python.into(),
            container,
        })
    }
}

impl Launcher for Slurm {
    fn describe(&self) -> String {
        let place = self
            .container
            .as_ref()
            .map(|it| format!(", {}", it.describe()));
        format!(
            "as Slurm jobs with the options {:?}{}",
            self.settings.options,
            place.unwrap_or_default()
        )
    }

    fn start(&self, program: &Program, number: u64, queued: &Queued) -> Result<Launched> {
        let folder = LaunchFolder::create(program, self.container.clone(), number)?;
        let printed = Printed::at(&program.log);
        queued.send_replace(Some("it is being submitted".into()));
        let connections = folder.connections(queued.clone());
        let job = SlurmJob {
            settings: self.settings.clone(),
            program: program.clone(),
            queue: self.queue.clone(),
            folder,
            queued: queued.clone(),
            printed: printed.clone(),
        };
        Ok(Launched {
            processes: Processes::under(None, printed, |terminating| job.run(terminating)),
            connections,
        })
    }

    /// On the site's own machine, since a compute node may be hours away.
    fn python(&self, image: Option<&Image>) -> Result<Command> {
        match &self.container {
            Some(container) => container.python(image),
            None => plain::python(&self.python),
        }
    }

    fn check_datasets(&self, datasets: &DatasetPaths) -> Result<()> {
        let mut container = self.container.iter();
        container.try_for_each(|it| it.folders.check_datasets(datasets))
    }

    fn take_result(&self, program: &Program, written: &Path) -> Result<PathBuf> {
        match self.container {
            Some(_) => confinement::take_result(program, written),
            None => Ok(written.into()),
        }
    }

    fn reminder(&self) -> Option<String> {
        self.container.as_ref().map(Container::reminder)
    }

    fn keep_watch(&self) -> BoxFuture<'_, Infallible> {
        Box::pin(self.queue.keep_listing())
    }

    fn slack(&self) -> Duration {
        LATEST
    }
}
