//! What sites and jobs may be called.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

/// The name of the server's cell and kit.
pub const SERVER: &str = "server";

/// Of a site's or a job's name, in bytes.
pub const MAX_NAME: usize = 64;
pub const MAX_SITES: usize = 4096;

/// Checks a name that becomes one segment of a cell's name and one folder's name.
pub fn check_segment(what: &str, name: &str) -> Result<()> {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    ensure!(
        (1..=MAX_NAME).contains(&name.len()) && name.bytes().all(allowed),
        "{name:?} cannot be {what}: use 1 to {MAX_NAME} letters (A to Z), digits, '-' and '_'"
    );
    Ok(())
}

/// Checks the sites of a job or a federation.
pub(crate) fn check_sites(sites: &[String]) -> Result<()> {
    ensure!(
        (1..=MAX_SITES).contains(&sites.len()),
        "there must be 1 to {MAX_SITES} sites, not {}",
        sites.len()
    );
    check_members("site", sites)
}

/// Checks the names of some members of a federation, each of whom is such a `noun`.
pub(crate) fn check_members(noun: &str, names: &[String]) -> Result<()> {
    let mut seen = std::collections::HashSet::new();
    for name in names {
        check_segment(&format!("a {noun}'s name"), name)?;
        // Case is folded because some file systems fold it.
        ensure!(
            !name.eq_ignore_ascii_case(SERVER),
            "no {noun} can be named {name}; choose another name"
        );
        ensure!(
            seen.insert(name.to_lowercase()),
            "the {noun} {name} is listed twice"
        );
    }
    Ok(())
}

/// The one of `known` that `name` is most likely a misspelling of.
pub(crate) fn nearest_in_spelling<'a>(
    name: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> &'a str {
    let distance =
        |it: &&str| strsim::damerau_levenshtein(&name.to_lowercase(), &it.to_lowercase());
    known.into_iter().min_by_key(distance).unwrap_or_default()
}

/// The site that a cell belongs to.
pub fn site_of(cell: &str) -> &str {
    cell.split('.').next().unwrap_or(cell)
}

/// Such as `ana.ask~1f`, or one below it. No site's own cell is named so, and no job's.
pub fn is_cell_of_person(cell: &str) -> bool {
    let second = cell.split('.').nth(1);
    second.is_some_and(|segment| segment.contains('~'))
}

/// The cell that a site or the server has for one job.
pub fn job_cell(owner: &str, job: &str) -> String {
    format!("{owner}.{job}")
}

/// The files of a job's final and best models, in an output folder and at a site.
pub const MODEL: &str = "model.safetensors";
pub const BEST_MODEL: &str = "best_model.safetensors";

/// Under `run`: the folder of the output that has one for each site.
pub const SITES: &str = "sites";

/// Under `run`: where a site's own models and files go, in the job's output folder.
pub fn site_folder_in(output: &Path, site: &str) -> PathBuf {
    output.join(SITES).join(site)
}

/// Under `run`: where a site keeps its local tensors from round to round.
pub fn local_tensors_in(output: &Path, site: &str) -> PathBuf {
    output.join("checkpoint/local").join(site)
}

/// Under `run`: where it keeps its rounding errors.
pub fn rounding_errors_in(output: &Path, site: &str) -> PathBuf {
    output.join("checkpoint/rounding").join(site)
}

/// Checks a path that the other end has given, before it is joined to a folder.
pub fn check_is_inside(name: &Path) -> Result<()> {
    let mut parts = name.components().peekable();
    ensure!(
        parts.peek().is_some() && parts.all(|part| matches!(part, std::path::Component::Normal(_))),
        "{name:?} is not a path within a folder"
    );
    Ok(())
}
