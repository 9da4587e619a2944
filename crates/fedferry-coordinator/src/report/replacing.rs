//! Which files a page or a table may take the place of: only those that fedferry has written as such.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{document, scores_table};
use crate::workflow::study::checkpoint::is_output;

/// The endings of a job's models, scores and checkpoint.
const OF_RECORDS: [&str; 3] = ["safetensors", "json", "jsonl"];

pub(super) fn check_page_may_go(path: &Path) -> Result<()> {
    let is_page = |file: File| {
        let mut start = Vec::new();
        file.take(document::BEGINNING.len() as u64)
            .read_to_end(&mut start)?;
        Ok(start == document::BEGINNING.as_bytes())
    };
    check(path, is_page, "a page", "--out")
}

pub(super) fn check_table_may_go(path: &Path) -> Result<()> {
    check(
        path,
        |file| Ok(scores_table::is_one(file)),
        "a table",
        "--csv",
    )
}

fn check(
    path: &Path,
    is_ours: impl FnOnce(File) -> io::Result<bool>,
    what: &str,
    flag: &str,
) -> Result<()> {
    let shown = path.display();
    let real = real_path(path);
    let has_ending_of_record = real
        .extension()
        .is_some_and(|ending| OF_RECORDS.iter().any(|it| ending == *it));
    ensure!(
        !(has_ending_of_record && real.ancestors().any(is_output)),
        "{shown} is part of a job's results, which would be lost; name another file"
    );
    let may_go = match path.metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(true),
        // Such as an empty file or /dev/stdout, where nothing can be lost.
        Ok(about) if !about.is_file() || about.len() == 0 => Ok(true),
        about => about.and_then(|_| is_ours(File::open(path)?)),
    };
    ensure!(
        may_go.with_context(|| format!("cannot read {shown}"))?,
        "{shown} was not written by fedferry as {what}; move it, or name another file with `fedferry report OUT {flag} FILE`"
    );
    Ok(())
}

/// The same for each spelling of a path, as far as that exists.
pub(super) fn real_path(path: &Path) -> PathBuf {
    let within_real_folder = || Some(real_path(path.parent()?).join(path.file_name()?));
    path.canonicalize()
        .ok()
        .or_else(within_real_folder)
        .unwrap_or(path.into())
}
