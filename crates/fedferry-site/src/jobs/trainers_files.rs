//! The files that a trainer has saved among those of its app. They outlast the app's folder.
//!
//! The trainer has chosen their names, so no link among them is ever followed.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fedferry_job::app::CUSTOM;
use fedferry_job::support::files;

use super::folders::{DEPLOYED, MARKER, META, STAMP};
use crate::store::workspace::app_in;

/// In a job's folder: what its trainer had saved before it was restarted.
const SAVED: &str = "saved";
/// For a trainer's files with names that the site needs.
const NAMESAKES: &str = "trainer";
const PYTHON_CACHE: &str = "__pycache__";

/// By path within the app.
type Hashes = BTreeMap<PathBuf, String>;

/// Records the files of an `app` that has just been unpacked into `job_folder`.
pub(crate) fn note_deployed(job_folder: &Path, app: &Path) -> Result<()> {
    let mut hashes = Hashes::new();
    let mut unread = vec![PathBuf::new()];
    while let Some(folder) = unread.pop() {
        for name in names_in(&app.join(&folder))? {
            let path = folder.join(name);
            if is_real_folder(&app.join(&path)) {
                unread.push(path);
            } else {
                hashes.insert(path.clone(), hash_of(&app.join(path))?);
            }
        }
    }
    files::write(&job_folder.join(DEPLOYED), serde_json::to_vec(&hashes)?)
}

/// Removes the folder `app`, after moving all that is not as it was deployed to `saved` in `job_folder`.
pub(crate) fn clear_app(job_folder: &Path, app: &Path) -> Result<()> {
    // Without the list, every file is kept.
    let deployed: Hashes = files::read_json(&job_folder.join(DEPLOYED)).unwrap_or_default();
    let saved = job_folder.join(SAVED);
    let clear = || {
        if !is_real_folder(app) {
            let name = app.file_name().filter(|_| app.symlink_metadata().is_ok());
            return move_entries(
                job_folder,
                &Vec::from_iter(name.map(OsString::from)),
                &saved,
            );
        }
        remove_deployed(app, Path::new(""), &deployed);
        move_contents(&app.join(CUSTOM), &saved)?;
        move_contents(app, &saved)
    };
    clear().with_context(|| format!("cannot keep the trainer's files in {}", saved.display()))
}

/// Moves all that the trainers of a kit's jobs have saved to the folder `to`, but none to a `reserved` name.
pub fn keep_trainers_files(kit: &Path, to: &Path, reserved: &[&str]) -> Result<()> {
    let site = kit.file_name().unwrap_or_default().to_string_lossy();
    let folders = files::entries(kit).map(|entry| entry.path());
    for job_folder in folders.filter(|folder| folder.join(MARKER).exists()) {
        clear_app(&job_folder, &app_in(&job_folder, &site))?;
        let saved = job_folder.join(SAVED);
        let keep = || {
            let is_ours = |name: &OsString| {
                [MARKER, META, STAMP, DEPLOYED, SAVED]
                    .iter()
                    .any(|ours| name == ours)
            };
            let mut beside_app = names_in(&job_folder)?;
            beside_app.retain(|name| !is_ours(name));
            move_entries(&job_folder, &beside_app, &saved)?;
            let mut namesakes = names_in(&saved)?;
            namesakes.retain(|name| reserved.iter().any(|taken| name == taken));
            move_entries(&saved, &namesakes, &to.join(NAMESAKES))?;
            move_contents(&saved, to)
        };
        keep().with_context(|| {
            format!(
                "cannot move what a trainer has saved in {} to {}",
                job_folder.display(),
                to.display()
            )
        })?;
    }
    Ok(())
}

/// What cannot be read or removed stays, and so is kept.
fn remove_deployed(app: &Path, path: &Path, deployed: &Hashes) {
    let whole = app.join(path);
    if !is_real_folder(&whole) {
        let is_file = whole.symlink_metadata().is_ok_and(|about| about.is_file());
        let is_as_deployed = |hash: &String| hash_of(&whole).is_ok_and(|now| now == *hash);
        if is_file && deployed.get(path).is_some_and(is_as_deployed) {
            files::discard(&whole);
        }
    } else if path.ends_with(PYTHON_CACHE) {
        files::discard_folder(&whole);
    } else {
        for entry in files::entries(&whole) {
            remove_deployed(app, &path.join(entry.file_name()), deployed);
        }
        _ = fs::remove_dir(&whole); // it stays unless it is empty
    }
}

/// Moves what is in the folder `from`, if there is one, and removes that folder.
fn move_contents(from: &Path, to: &Path) -> io::Result<()> {
    if !is_real_folder(from) {
        return Ok(());
    }
    move_entries(from, &names_in(from)?, to)?;
    fs::remove_dir(from)
}

/// Folders are merged. Whatever else had one of the names in `to` goes into a new folder `earlier-N` there.
fn move_entries(from: &Path, names: &[OsString], to: &Path) -> io::Result<()> {
    if names.is_empty() {
        return Ok(());
    }
    if to.is_symlink() {
        fs::remove_file(to)?;
    }
    fs::create_dir_all(to)?;
    let is_free = |name: &String| {
        [from, to]
            .iter()
            .all(|it| it.join(name).symlink_metadata().is_err())
    };
    let earlier = (1..u32::MAX)
        .map(|number| format!("earlier-{number}"))
        .find(is_free);
    let earlier = to.join(earlier.unwrap_or_default());
    names
        .iter()
        .try_for_each(|name| move_one(&from.join(name), &to.join(name), &earlier.join(name)))
}

fn move_one(from: &Path, to: &Path, earlier: &Path) -> io::Result<()> {
    if is_real_folder(from) && is_real_folder(to) {
        for name in names_in(from)? {
            move_one(&from.join(&name), &to.join(&name), &earlier.join(&name))?;
        }
        return fs::remove_dir(from);
    }
    if to.symlink_metadata().is_ok() {
        earlier.parent().map_or(Ok(()), fs::create_dir_all)?;
        fs::rename(to, earlier)?;
    }
    fs::rename(from, to)
}

/// None if there is no such folder.
fn names_in(folder: &Path) -> io::Result<Vec<OsString>> {
    if !is_real_folder(folder) {
        return Ok(Vec::new());
    }
    let entries = folder.read_dir()?;
    entries.map(|entry| Ok(entry?.file_name())).collect()
}

fn is_real_folder(path: &Path) -> bool {
    path.symlink_metadata().is_ok_and(|about| about.is_dir())
}

fn hash_of(file: &Path) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    hasher.update_reader(File::open(file)?)?;
    Ok(hasher.finalize().to_string())
}
