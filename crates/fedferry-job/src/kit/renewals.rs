//! The newest certificate that a coordinator has seen of each name, so that a renewal ends the one before.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use fedferry_net::Certificate;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Kit;
use crate::support::files;

const FORMAT_VERSION: u32 = 1;
const FILE: &str = "certificates.json";

/// Of two certificates of one name, the newer has the greater.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Issue {
    /// In seconds since 1970.
    valid_from: u64,
    /// In hexadecimal, padded to the longest that a serial number may be.
    serial: String,
}

impl Issue {
    fn of(certificate: &Certificate) -> Self {
        let since = certificate.begins.duration_since(UNIX_EPOCH);
        let digits = certificate
            .serial()
            .iter()
            .map(|byte| format!("{byte:02X}"));
        Self {
            valid_from: since.unwrap_or_default().as_secs(),
            serial: format!("{:0>40}", digits.collect::<String>()),
        }
    }
}

/// By name.
type Newest = BTreeMap<String, Issue>;

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    newest: Newest,
}

pub struct Renewals {
    /// `None` for a kit that does not outlast its job.
    folder: Option<PathBuf>,
    newest: Mutex<Newest>,
}

impl Renewals {
    pub fn of_kit(kit: &Kit) -> Result<Self> {
        let renewals = Self {
            folder: (!kit.is_throwaway).then(|| kit.folder.join(".fedferry")),
            newest: Mutex::default(),
        };
        *renewals.newest.lock() = renewals.read()?;
        Ok(renewals)
    }

    /// Refuses a certificate that has been replaced, and says whether this one is news that is to be saved.
    pub fn admit(&self, certificate: &Certificate) -> Result<bool, String> {
        let name = &certificate.name;
        let issue = Issue::of(certificate);
        let mut newest = self.newest.lock();
        if newest.get(name).is_some_and(|known| *known > issue) {
            return Err(format!(
                "{name} has renewed its kit, so this older certificate no longer counts; start the site again on the renewed kit"
            ));
        }
        Ok(newest.insert(name.clone(), issue.clone()) != Some(issue))
    }

    /// Puts what is news on disk, and takes what other coordinators on the kit have put there. It blocks.
    pub fn save(&self) -> Result<()> {
        let Some(folder) = &self.folder else {
            return Ok(());
        };
        let stored = self.read()?;
        if self.merged_with(&stored) == stored {
            return Ok(());
        }
        files::create_durable_folder(folder)?;
        let lock = folder.join("certificates.lock");
        let locked = File::create(&lock).and_then(|file| file.lock().map(|()| file));
        let _locked = locked.with_context(|| format!("cannot lock {}", lock.display()))?;
        let stored = Stored {
            format_version: FORMAT_VERSION,
            newest: self.merged_with(&self.read()?),
        };
        files::write_durably(&folder.join(FILE), &serde_json::to_vec_pretty(&stored)?)
    }

    fn merged_with(&self, others: &Newest) -> Newest {
        let mut newest = self.newest.lock();
        for (name, issue) in others {
            if newest.get(name).is_none_or(|known| known < issue) {
                newest.insert(name.clone(), issue.clone());
            }
        }
        newest.clone()
    }

    fn read(&self) -> Result<Newest> {
        let Some(path) = self.folder.as_ref().map(|folder| folder.join(FILE)) else {
            return Ok(Newest::new());
        };
        if !files::is_there(&path)? {
            return Ok(Newest::new());
        }
        let read = || {
            let json = files::read_versioned(&path, FORMAT_VERSION)?;
            anyhow::Ok(serde_json::from_value::<Stored>(json)?.newest)
        };
        read().with_context(|| {
            format!(
                "cannot tell which certificates have been renewed; restore {}, or remove it to start that record afresh",
                path.display()
            )
        })
    }
}
