//! What a site must still know after it is killed, beside its leases: its token, and the jobs it has yet to report.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result};
use fedferry_core::Map;
use serde::{Deserialize, Serialize};

use super::jobs::Ending;
use crate::kit::Kit;
use crate::{files, lock};

const FORMAT_VERSION: u32 = 1;

pub(super) struct Memory {
    path: PathBuf,
    state: Mutex<State>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
struct State {
    format_version: u32,
    /// A hash of the project's name and the site's certificate. A token means nothing to another kit.
    kit: String,
    /// The headers that prove the registration.
    credentials: BTreeMap<String, String>,
    /// By id.
    jobs: BTreeMap<String, Remembered>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub(super) struct Remembered {
    pub(super) name: String,
    /// `None` while it runs.
    pub(super) ending: Option<Ending>,
}

impl Memory {
    pub(super) fn open(folder: &Path, kit: &Kit) -> Result<Self> {
        let path = folder.join("site.json");
        let mut state = if path.exists() { read(&path)? } else { State::default() };
        let ours = blake3::hash(&[kit.project.as_bytes(), kit.identity.certificate_pem()].concat()).to_string();
        if state.kit != ours {
            (state.format_version, state.kit, state.credentials) = (FORMAT_VERSION, ours, BTreeMap::new());
        }
        Ok(Self { path, state: Mutex::new(state) })
    }

    pub(super) fn credentials(&self) -> Option<Map> {
        Some(lock(&self.state).credentials.iter().collect::<Map>()).filter(|headers| !headers.is_empty())
    }

    pub(super) fn set_credentials(&self, headers: &Map) {
        let texts = headers.iter().map(|(key, value)| (key.to_key(), value.to_key()));
        self.change(|state| state.credentials = texts.collect());
    }

    pub(super) fn jobs(&self) -> BTreeMap<String, Remembered> {
        lock(&self.state).jobs.clone()
    }

    /// Notes what a job is now, or with `None` forgets it.
    pub(super) fn set_job(&self, id: &str, job: Option<Remembered>) {
        self.change(|state| {
            state.jobs.remove(id);
            state.jobs.extend(job.map(|job| (id.into(), job)));
        });
    }

    /// A full disk must not keep the site from saying that it is full, so a failure is only logged.
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = lock(&self.state);
        change(&mut state);
        let write = || files::write_durably(&self.path, &serde_json::to_vec_pretty(&*state)?);
        if let Err(error) = tokio::task::block_in_place(write) {
            tracing::warn!("{error:#}");
        }
    }
}

fn read(path: &Path) -> Result<State> {
    let remedy = "remove it to make the site register afresh";
    let (json, shown) = (files::read_versioned(path, FORMAT_VERSION).context(remedy)?, path.display());
    // The parser's own message could quote the token.
    serde_json::from_value(json).ok().with_context(|| format!("{shown} is damaged; {remedy}"))
}
