//! The search paths of a job's processes.

use std::env;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};

/// A list of folders such as `PATH`, with one more before or after.
pub fn search_path(
    before: Option<&Path>,
    list: Option<OsString>,
    after: Option<&Path>,
) -> Result<OsString> {
    let present = list.filter(|list| !list.is_empty());
    let folders = before
        .map(Into::into)
        .into_iter()
        .chain(present.iter().flat_map(env::split_paths));
    Ok(env::join_paths(folders.chain(after.map(Into::into)))?)
}

/// The `PATH` of a job, on which `python3` is the site's: the one that it was given, or else that of the virtual
/// environment that this program was installed in, unless another is active.
pub fn job_path(python: &Path) -> Result<OsString> {
    let is_other_active = ["VIRTUAL_ENV", "CONDA_PREFIX"]
        .iter()
        .any(|name| env::var_os(name).is_some());
    let program = env::current_exe().unwrap_or_default();
    let own = program
        .parent()
        .filter(|bin| !is_other_active && bin.with_file_name("pyvenv.cfg").exists());
    search_path(
        python.parent().filter(|_| python.is_absolute()).or(own),
        env::var_os("PATH"),
        None,
    )
    .context("cannot set PATH")
}
