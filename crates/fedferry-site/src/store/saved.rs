//! What a site must still know after it is killed, beside its leases: its token, and the jobs it has yet to report.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::kit::Kit;
use fedferry_job::proto::membership::Credentials;
use fedferry_job::proto::outcome::ExitReport;
use fedferry_job::support::files;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::workspace::Workspace;

const FORMAT_VERSION: u32 = 1;

pub(crate) struct SavedState {
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
struct State {
    format_version: u32,
    /// A hash of the project's name and the site's certificate. A token means nothing to another kit.
    kit: String,
    credentials: Credentials,
    /// By id.
    jobs: BTreeMap<String, SavedJob>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub(crate) struct SavedJob {
    pub(crate) name: String,
    /// `None` while it runs.
    pub(crate) ending: Option<ExitReport>,
}

impl SavedState {
    pub(crate) fn open(workspace: &Workspace, kit: &Kit) -> Result<Self> {
        let path = workspace.state().join("site.json");
        let mut state = if files::is_there(&path)? {
            read(&path)?
        } else {
            State::default()
        };
        let ours = blake3::hash(&[kit.project.as_bytes(), kit.identity.certificate_pem()].concat())
            .to_string();
        if state.kit != ours {
            state.format_version = FORMAT_VERSION;
            state.kit = ours;
            state.credentials = Credentials::default();
        }
        Ok(Self {
            path,
            state: Mutex::new(state),
        })
    }

    pub(crate) fn credentials(&self) -> Credentials {
        self.state.lock().credentials.clone()
    }

    pub(crate) fn set_credentials(&self, credentials: Credentials) {
        self.change(|state| state.credentials = credentials);
    }

    pub(crate) fn jobs(&self) -> BTreeMap<String, SavedJob> {
        self.state.lock().jobs.clone()
    }

    pub(crate) fn set_job(&self, id: &str, name: &str, ending: Option<ExitReport>) {
        let name = name.into();
        self.change(|state| {
            state.jobs.insert(id.into(), SavedJob { name, ending });
        });
    }

    pub(crate) fn forget_job(&self, id: &str) {
        self.change(|state| {
            state.jobs.remove(id);
        });
    }

    /// A full disk must not keep the site from saying that it is full, so a failure is only logged.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        let write = || files::write_durably(&self.path, &serde_json::to_vec_pretty(&*state)?);
        if let Err(error) = tokio::task::block_in_place(write) {
            tracing::warn!("{error:#}");
        }
    }
}

fn read(path: &Path) -> Result<State> {
    let remedy = "remove it to make the site register afresh";
    let json = files::read_versioned(path, FORMAT_VERSION).context(remedy)?;
    let shown = path.display();
    // The parser's own message could quote the token.
    serde_json::from_value(json)
        .ok()
        .with_context(|| format!("{shown} is damaged; {remedy}"))
}
