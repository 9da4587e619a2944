//! Where a site keeps its files within its kit.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::kit::state_folder;
use fedferry_job::support::files;
use tokio::sync::Notify;
use tokio::time::sleep;

const LOOK_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Workspace {
    kit: Arc<Path>,
}

impl Workspace {
    pub(crate) fn new(kit: &Path) -> Self {
        Self { kit: kit.into() }
    }

    pub(crate) fn kit(&self) -> &Path {
        &self.kit
    }

    /// The site's private folder. No job's id starts with a dot.
    pub(crate) fn state(&self) -> PathBuf {
        state_folder(&self.kit)
    }

    pub(crate) fn journal(&self) -> PathBuf {
        self.state().join("leases")
    }

    /// For files that mean nothing once this process has ended.
    pub(crate) fn scratch(&self) -> PathBuf {
        self.state().join("scratch")
    }

    /// For what a later attempt of a job goes on from.
    pub(crate) fn partials(&self) -> PathBuf {
        self.state().join("partial")
    }

    /// It has folders for each study's local tensors, rounding errors and stored update.
    pub(crate) fn study_states(&self) -> PathBuf {
        self.state().join("local")
    }

    /// It has a file with the name of each such study.
    pub(crate) fn study_labels(&self) -> PathBuf {
        self.state().join("studies")
    }

    /// It has a folder for each study that has ended with a model of the site's own.
    pub(crate) fn models(&self) -> PathBuf {
        self.kit.join("models")
    }

    /// It has a file for each model and set of sites to whose sum the site has added.
    pub(crate) fn sums(&self) -> PathBuf {
        self.state().join("sums")
    }

    /// It has a copy of each app that was sent for approval.
    pub(crate) fn apps(&self) -> PathBuf {
        self.state().join("apps")
    }

    pub(crate) fn job(&self, id: &str) -> PathBuf {
        self.kit.join(id)
    }

    pub(crate) fn has(&self, request: EndRequest) -> bool {
        self.kit.join(request.file_name()).exists()
    }

    /// Clears away what an earlier run left, and makes the folders.
    pub(crate) fn prepare(&self) -> Result<()> {
        for request in EndRequest::ALL {
            files::discard(&self.kit.join(request.file_name()));
        }
        files::fresh_folder(&self.scratch())?;
        files::create_private_folder(&self.partials())?;
        self.remove_abandoned_partials();
        Ok(())
    }

    pub(crate) fn remove_abandoned_partials(&self) {
        files::remove_abandoned(&self.partials(), |_| true);
    }
}

/// Where a site's app is in the folder of its job.
pub(crate) fn app_in(job_folder: &Path, site: &str) -> PathBuf {
    job_folder.join(format!("app_{site}"))
}

/// A task's id is the server's text, so only its hash goes into a path.
pub(crate) fn file_for(folder: &Path, what: &str, task: &str) -> PathBuf {
    folder.join(format!(
        "{what}-{}.safetensors",
        &blake3::hash(task.as_bytes()).to_hex()[..16]
    ))
}

/// A file in the kit that asks its site to end, as NVFlare's scripts make them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum EndRequest {
    Shutdown,
    Restart,
}

impl EndRequest {
    const ALL: [Self; 2] = [Self::Shutdown, Self::Restart];

    fn file_name(self) -> &'static str {
        match self {
            Self::Shutdown => "shutdown.fl",
            Self::Restart => "restart.fl",
        }
    }
}

#[derive(Clone)]
pub(crate) struct EndRequests {
    workspace: Workspace,
    made: Arc<Notify>,
}

impl EndRequests {
    pub(crate) fn new(workspace: Workspace) -> Self {
        Self {
            workspace,
            made: Arc::default(),
        }
    }

    pub(crate) fn make(&self, request: EndRequest) -> Result<()> {
        files::write(&self.workspace.kit.join(request.file_name()), "")?;
        self.made.notify_one();
        Ok(())
    }

    /// Waits for a request, whether the site itself or a script has made it.
    pub(crate) async fn next(&self) -> EndRequest {
        loop {
            tokio::select! {
                () = self.made.notified() => {}
                () = sleep(LOOK_EVERY) => {}
            }
            if let Some(request) = EndRequest::ALL
                .into_iter()
                .find(|request| self.workspace.has(*request))
            {
                tracing::info!("stopping, as {} asks", request.file_name());
                return request;
            }
        }
    }
}
