//! An app as its reviewer sees it.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use crate::store_error::{At, StoreError};

/// NVFlare's signatures differ each time that the same files are signed.
const SIGNATURE_FILES: [&str; 2] = [".__nvfl_sig.json", ".__nvfl_submitter.crt"];
pub(crate) const FOLDER: &str = "folder";

/// What a site is asked to run. Its [hash](Self::hash) covers its files and `settings`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct App {
    /// The name of its job.
    pub name: String,
    /// Who has sent it.
    pub submitter: String,
    /// What it runs, as one of its files says.
    pub command: Vec<String>,
    /// The settings that an approval holds for, each as text by its key.
    pub settings: BTreeMap<String, String>,
    /// The settings that may change without a new approval.
    pub varying: BTreeMap<String, String>,
    /// By path: `folder`, or the hash of the content and whether the file is executable.
    pub(crate) files: BTreeMap<String, String>,
}

impl App {
    /// Hashes all that is in `folder`, but for NVFlare's signatures. The caller fills in the fields.
    pub fn read(folder: &Path) -> Result<Self, StoreError> {
        let mut files = BTreeMap::new();
        let mut unread = vec![String::new()];
        while let Some(prefix) = unread.pop() {
            let inner = folder.join(&prefix);
            for entry in fs::read_dir(&inner).at(&inner)? {
                let entry = entry.at(&inner)?;
                let path = entry.path();
                let name = entry.file_name().into_string();
                let name = name.map_err(|_| "its name is not UTF-8").at(&path)?;
                if entry.file_type().at(&path)?.is_dir() {
                    unread.push(format!("{prefix}{name}/"));
                    files.insert(format!("{prefix}{name}"), FOLDER.into());
                } else if !SIGNATURE_FILES.contains(&name.as_str()) {
                    files.insert(format!("{prefix}{name}"), describe_file(&path)?);
                }
            }
        }
        Ok(Self {
            files,
            ..Self::default()
        })
    }

    /// The BLAKE3 hash of its files' paths, contents and modes, and of its `settings`, in hexadecimal.
    pub fn hash(&self) -> String {
        self.hash_with(&self.settings)
    }

    /// Its [hash](Self::hash) as if it had no settings. Sites that were sent the same files have the same.
    pub fn files_hash(&self) -> String {
        self.hash_with(&BTreeMap::new())
    }

    fn hash_with(&self, settings: &BTreeMap<String, String>) -> String {
        let covered = serde_json::json!([self.files, settings]);
        blake3::hash(covered.to_string().as_bytes()).to_string()
    }

    /// How it differs from an `earlier` app: a sentence for each file and setting.
    pub fn changes_since(&self, earlier: &Self) -> Vec<String> {
        let files = differences(&earlier.files, &self.files).map(|change| match change {
            (path, None, _) => format!("{path} is new"),
            (path, _, None) => format!("{path} is gone"),
            (path, ..) => format!("{path} has changed"),
        });
        let settings = differences(&earlier.settings, &self.settings).map(|(key, old, new)| {
            let [old, new] = [old, new].map(|value| value.unwrap_or("not set"));
            format!("{key} was {old} and is {new}")
        });
        files.chain(settings).collect()
    }
}

fn describe_file(path: &Path) -> Result<String, StoreError> {
    let about = path.symlink_metadata().at(path)?;
    if !about.is_file() {
        return Err(StoreError::new(path, "it is neither a file nor a folder"));
    }
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(File::open(path).at(path)?).at(path)?;
    let is_executable = about.permissions().mode() & 0o100 != 0;
    let mode = if is_executable { " executable" } else { "" };
    Ok(format!("{}{mode}", hasher.finalize()))
}

/// Each key whose values differ, with the old value and the new.
fn differences<'a>(
    old: &'a BTreeMap<String, String>,
    new: &'a BTreeMap<String, String>,
) -> impl Iterator<Item = (&'a String, Option<&'a str>, Option<&'a str>)> {
    let keys: BTreeSet<_> = old.keys().chain(new.keys()).collect();
    keys.into_iter()
        .map(|key| {
            (
                key,
                old.get(key).map(String::as_str),
                new.get(key).map(String::as_str),
            )
        })
        .filter(|(_, old, new)| old != new)
}
