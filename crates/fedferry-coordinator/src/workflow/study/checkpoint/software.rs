//! The versions of Python and of the job's packages that the sites have trained with.

use fedferry_job::software::{PYTHON, Versions};

use super::OutputFolder;
use super::state::State;

/// Of one package at one site. Past this, the earliest go.
const MAX_VERSIONS: usize = 20;
const MAX_VERSION_CHARS: usize = 64;

impl OutputFolder {
    /// It does not wait for the disk.
    pub(crate) fn note_software(&self, site: &str, mut versions: Versions) {
        let required = &self.study.job.requires;
        versions.retain(|name, _| name == PYTHON || required.iter().any(|it| it.name() == name));
        self.software.lock().insert(site.into(), versions);
    }

    /// Adds what the sites have told to a state in which a step has just been finished.
    pub(super) fn add_software_to(&self, state: &mut State) {
        for (site, versions) in self.software.lock().iter() {
            let of_site = state.software.entry(site.clone()).or_default();
            for (name, version) in versions {
                let version = format!("{version:.MAX_VERSION_CHARS$}");
                let used = of_site.entry(name.clone()).or_default();
                if used.last() != Some(&version) {
                    used.push(version);
                    used.drain(..used.len().saturating_sub(MAX_VERSIONS));
                }
            }
        }
    }
}
