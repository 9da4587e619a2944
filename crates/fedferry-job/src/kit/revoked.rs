//! Certificates that no longer count: those on a kit's revocation list, and those that a renewal has ended.
//!
//! The kit keeps a copy of the latest list that it has seen, so that no list can undo another.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, ensure};
use fedferry_net::{Certificate, Revocations, Roots};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::Kit;
use super::state_folder;
use crate::support::files;

pub(super) const REVOKED: &str = "revoked.pem";

/// A revocation list, with the text that the root has signed.
#[derive(Clone)]
pub struct SignedList {
    pub list: Revocations,
    pub pem: String,
}

impl SignedList {
    fn parse(pem: String, roots: &Roots) -> Result<Self> {
        let list = Revocations::from_pem(pem.as_bytes(), roots)?;
        Ok(Self { list, pem })
    }

    /// The one that was kept at `path`, if any.
    fn kept_at(path: &Path, roots: &Roots) -> Result<Option<Self>> {
        if !files::is_there(path)? {
            return Ok(None);
        }
        let list = Self::parse(files::read_text(path)?, roots);
        let shown = path.display();
        list.map(Some).with_context(|| {
            format!("cannot use the kit's copy of a revocation list; remove {shown}")
        })
    }

    fn keep_at(&self, path: &Path) -> Result<()> {
        if let Some(folder) = path.parent() {
            files::create_durable_folder(folder)?;
        }
        files::write_durably(path, self.pem.as_bytes())
    }
}

/// The list that the kit's operator puts into `startup`.
#[derive(Clone)]
pub struct RevocationFile {
    path: PathBuf,
    seen: PathBuf,
    roots: Roots,
}

impl RevocationFile {
    pub(super) fn of_kit(kit: &Path, roots: &Roots) -> Self {
        Self {
            path: kit.join("startup").join(REVOKED),
            seen: state_folder(kit).join(REVOKED),
            roots: roots.clone(),
        }
    }

    /// `None` only if the kit has never had a list.
    pub fn read(&self) -> Result<Option<SignedList>> {
        let seen = SignedList::kept_at(&self.seen, &self.roots)?.map(|seen| seen.list);
        if seen.is_none() && !files::is_there(&self.path)? {
            return Ok(None);
        }
        let read = || {
            let signed = SignedList::parse(files::read_text(&self.path)?, &self.roots)?;
            let number = signed.list.number();
            let seen_number = seen.as_ref().map_or(0, Revocations::number);
            ensure!(
                number > seen_number || Some(&signed.list) == seen.as_ref(),
                "it is older than one that this kit has seen: its number is {number}, and that one's was {seen_number}"
            );
            Ok(signed)
        };
        let signed = read().with_context(|| {
            let shown = self.path.display();
            format!("the revocation list {shown} must be the authority's latest; copy that there")
        })?;
        if Some(&signed.list) != seen.as_ref() {
            signed.keep_at(&self.seen)?;
        }
        Ok(Some(signed))
    }
}

/// What a site knows of revoked certificates, from its server and from its operator.
pub struct KnownRevocations {
    own: RevocationFile,
    /// The newest list that a server has sent.
    from_server: PathBuf,
}

/// Jobs run side by side, and only one process runs on a site's kit.
static LEARNING: Mutex<()> = Mutex::new(());

impl KnownRevocations {
    pub fn of_kit(kit: &Kit) -> Self {
        Self {
            own: kit.revocation_file(),
            from_server: state_folder(&kit.folder).join("revoked-from-server.pem"),
        }
    }

    /// Keeps the list that the server has `sent`, unless an earlier one was newer. Returns the newest of all.
    pub fn learn(&self, sent: Option<&str>) -> Result<Option<Revocations>> {
        let _alone = LEARNING.lock();
        let roots = &self.own.roots;
        let mut newest = SignedList::kept_at(&self.from_server, roots)?;
        if let Some(pem) = sent {
            let sent = SignedList::parse(pem.into(), roots)
                .context("cannot use the server's revocation list")?;
            if newest
                .as_ref()
                .is_none_or(|kept| kept.list.number() < sent.list.number())
            {
                sent.keep_at(&self.from_server)?;
                newest = Some(sent);
            }
        }
        let lists = newest.into_iter().chain(self.own.read()?);
        Ok(lists.map(|it| it.list).max_by_key(Revocations::number))
    }
}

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
        let digits = hex::encode_upper(certificate.serial());
        Self {
            valid_from: since.unwrap_or_default().as_secs(),
            serial: format!("{digits:0>40}"),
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
            folder: (!kit.is_throwaway).then(|| state_folder(&kit.folder)),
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
                "{name} has renewed its kit, so this older certificate no longer counts; use the renewed kit, and start a site on it again"
            ));
        }
        Ok(newest.insert(name.clone(), issue.clone()) != Some(issue))
    }

    /// Whether a certificate with this name has ever been shown.
    pub fn knows(&self, name: &str) -> bool {
        let newest = self.newest.lock();
        newest.keys().any(|known| known.eq_ignore_ascii_case(name))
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
