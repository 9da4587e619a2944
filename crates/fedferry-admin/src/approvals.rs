//! The apps that a site has been sent, and what its operator has decided on each.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::app::{App, FOLDER};
use crate::store_error::{At, StoreError};

const FORMAT_VERSION: u32 = 1;
const MAX_WAITING: usize = 32;
const ABOUT: &str = "app.json";
const DECISION: &str = "decision.json";
const FILES: &str = "files";

/// How an app stands with a site's operator.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Decision {
    /// Nobody has decided.
    Waiting,
    /// It may run.
    Approved,
    /// It may not, for this reason, which may be empty.
    Rejected(String),
}

/// An app that has been submitted.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Submission {
    /// The app as it was first sent.
    pub app: App,
    /// Where a copy of its files can be read.
    pub folder: PathBuf,
    /// How it stands.
    pub decision: Decision,
    /// When it was last decided on, or else submitted.
    pub since: SystemTime,
}

/// A folder with a copy of each app, under its hash. One process may submit while another decides.
#[derive(Debug, Clone)]
pub struct Approvals {
    folder: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format_version: u32,
    time: String,
    #[serde(flatten)]
    content: T,
}

#[derive(Serialize, Deserialize)]
struct About {
    name: String,
    submitter: String,
    command: Vec<String>,
    settings: BTreeMap<String, String>,
    varying: BTreeMap<String, String>,
    files: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
struct Verdict {
    approved: bool,
    reason: String,
}

impl Approvals {
    /// The folder is made when the first app is submitted.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
        }
    }

    /// Whether so many apps wait that no new one is taken.
    pub fn is_full(&self) -> Result<bool, StoreError> {
        let mut waiting = 0;
        for hash in self.hashes()? {
            waiting += usize::from(self.decision(&hash)? == Some(Decision::Waiting));
        }
        Ok(waiting >= MAX_WAITING)
    }

    /// Says how `app` stands. If it is new, it is copied from `folder` and waits. At most 32 apps wait at a time.
    pub fn submit(&self, app: &App, folder: &Path) -> Result<Decision, StoreError> {
        let hash = app.hash();
        if let Some(decision) = self.decision(&hash)? {
            return Ok(decision);
        }
        if self.is_full()? {
            let cause = format!(
                "{MAX_WAITING} apps wait already, which is the limit; the site's operator must decide on some"
            );
            return Err(StoreError::new(&self.folder, cause));
        }

        fs::create_dir_all(&self.folder).at(&self.folder)?;
        let draft = tempfile::tempdir_in(&self.folder).at(&self.folder)?;
        copy_files(app, folder, &draft.path().join(FILES))?;
        let about = About {
            name: app.name.clone(),
            submitter: app.submitter.clone(),
            command: app.command.clone(),
            settings: app.settings.clone(),
            varying: app.varying.clone(),
            files: app.files.clone(),
        };
        write(draft.path(), ABOUT, about)?;
        let place = self.place(&hash)?;
        match fs::rename(draft.path(), &place) {
            // Another thread has submitted the same app meanwhile.
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {}
            renamed => renamed.at(&place)?,
        }
        Ok(Decision::Waiting)
    }

    /// `None` if no app with this hash has been submitted.
    pub fn decision(&self, hash: &str) -> Result<Option<Decision>, StoreError> {
        let place = self.place(hash)?;
        if !place.join(ABOUT).try_exists().at(&place)? {
            return Ok(None);
        }
        Ok(Some(
            decided(&place)?.map_or(Decision::Waiting, |(decision, _)| decision),
        ))
    }

    /// Lets an app that has been submitted run, even after a rejection.
    pub fn approve(&self, hash: &str) -> Result<(), StoreError> {
        let verdict = Verdict {
            approved: true,
            reason: String::new(),
        };
        write(&self.place(hash)?, DECISION, verdict)
    }

    /// Refuses an app that has been submitted, even after an approval.
    pub fn reject(&self, hash: &str, reason: &str) -> Result<(), StoreError> {
        let verdict = Verdict {
            approved: false,
            reason: reason.into(),
        };
        write(&self.place(hash)?, DECISION, verdict)
    }

    /// Every app, in the order of [`Submission::since`].
    pub fn list(&self) -> Result<Vec<Submission>, StoreError> {
        let mut submissions = Vec::new();
        for hash in self.hashes()? {
            let place = self.place(&hash)?;
            let Some((about, submitted)) = read::<About>(&place.join(ABOUT))? else {
                continue;
            };
            let app = App {
                name: about.name,
                submitter: about.submitter,
                command: about.command,
                settings: about.settings,
                varying: about.varying,
                files: about.files,
            };
            if app.hash() != hash {
                return Err(StoreError::new(
                    &place,
                    "it has been edited; remove it, and have the app sent again",
                ));
            }
            let (decision, since) = decided(&place)?.unwrap_or((Decision::Waiting, submitted));
            submissions.push(Submission {
                app,
                folder: place.join(FILES),
                decision,
                since,
            });
        }
        submissions.sort_by_key(|submission| submission.since);
        Ok(submissions)
    }

    fn hashes(&self) -> Result<Vec<String>, StoreError> {
        let entries = match fs::read_dir(&self.folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.at(&self.folder)?,
        };
        let entries = entries.collect::<Result<Vec<_>, _>>().at(&self.folder)?;
        let names = entries
            .into_iter()
            .flat_map(|entry| entry.file_name().into_string());
        Ok(names.filter(|name| self.place(name).is_ok()).collect())
    }

    fn place(&self, hash: &str) -> Result<PathBuf, StoreError> {
        let hash = blake3::Hash::from_hex(hash).map_err(|_| format!("{hash:?} is no app's hash"));
        Ok(self.folder.join(hash.at(&self.folder)?.to_string()))
    }
}

fn decided(place: &Path) -> Result<Option<(Decision, SystemTime)>, StoreError> {
    let verdict = read::<Verdict>(&place.join(DECISION))?;
    Ok(verdict.map(|(verdict, time)| match verdict.approved {
        true => (Decision::Approved, time),
        false => (Decision::Rejected(verdict.reason), time),
    }))
}

/// Synced, so that a reviewer never reads less than what the hash covers.
fn copy_files(app: &App, from: &Path, to: &Path) -> Result<(), StoreError> {
    fs::create_dir(to).at(to)?;
    // A folder's name sorts before those within it.
    for (name, content) in &app.files {
        let copy = to.join(name);
        if content == FOLDER {
            fs::create_dir(&copy).at(&copy)?;
        } else {
            fs::copy(from.join(name), &copy).at(&copy)?;
            File::open(&copy)
                .and_then(|file| file.sync_all())
                .at(&copy)?;
        }
    }
    Ok(())
}

fn write(folder: &Path, name: &str, content: impl Serialize) -> Result<(), StoreError> {
    let path = &folder.join(name);
    let stored = Stored {
        format_version: FORMAT_VERSION,
        time: humantime::format_rfc3339_millis(SystemTime::now()).to_string(),
        content,
    };
    let mut draft = tempfile::NamedTempFile::new_in(folder).at(path)?;
    draft
        .write_all(&serde_json::to_vec_pretty(&stored).at(path)?)
        .at(path)?;
    draft.as_file().sync_all().at(path)?;
    draft.persist(path).at(path)?;
    File::open(folder)
        .and_then(|folder| folder.sync_all())
        .at(path)
}

/// The content and the time of a file, if there is one.
fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<(T, SystemTime)>, StoreError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => bytes.at(path)?,
    };
    let stored: Stored<T> = serde_json::from_slice(&bytes).at(path)?;
    if stored.format_version > FORMAT_VERSION {
        return Err(StoreError::new(path, "a later fedferry has written it"));
    }
    let time = humantime::parse_rfc3339(&stored.time).at(path)?;
    Ok(Some((stored.content, time)))
}
