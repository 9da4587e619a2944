//! A site's table: where it is, how it is read, and what of it may leave.

mod cells;
mod dialect;
mod reading;
mod records;
mod sheet;
mod used;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::analysis::Kind;
use crate::error::{Error, Result};
use crate::level::{Level, MAX_NAME, column_key};
use sheet::Sheet;

pub use reading::{ColumnReading, FileReading, Reading};
pub(crate) use used::UsedColumns;

const MIN_COUNT: u64 = 5;
const MAX_DESCRIPTION: usize = 1000;

/// One table of a site. A key that is not set is left out when it is serialised.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Dataset {
    /// A file, or a folder whose `.csv` and `.tsv` files are read as one.
    pub path: PathBuf,
    /// For researchers.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The kinds that the site's operator need not approve.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub analyses: Vec<Kind>,
    /// No figure of fewer rows leaves.
    #[serde(default = "usual_min_count")]
    pub min_count: u64,
    /// By column: further values that stand for a missing one.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub missing: BTreeMap<String, Vec<Level>>,
    /// By column: values that are read as others.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub recode: BTreeMap<String, BTreeMap<String, Level>>,
    /// The names of the columns, for a file without a header, or in place of those in `header_line`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub columns: Option<Vec<String>>,
    /// The line of the header, from 1, if it cannot be found.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub header_line: Option<u64>,
    /// What stands between cells, likewise.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub delimiter: Option<char>,
    /// `.` or `,`, if the numbers leave that open.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub decimal: Option<char>,
    /// Such as `windows-1252`, for a file that is not UTF-8 and has no byte-order mark.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoding: Option<String>,
}

fn usual_min_count() -> u64 {
    MIN_COUNT
}

impl Dataset {
    /// The names of its keys.
    pub const KEYS: [&str; 11] = [
        "path",
        "description",
        "analyses",
        "min_count",
        "missing",
        "recode",
        "columns",
        "header_line",
        "delimiter",
        "decimal",
        "encoding",
    ];

    /// One with every other key at its default.
    pub fn at(path: impl Into<PathBuf>) -> Self {
        Self {
            path: path.into(),
            description: String::new(),
            analyses: Vec::new(),
            min_count: MIN_COUNT,
            missing: BTreeMap::new(),
            recode: BTreeMap::new(),
            columns: None,
            header_line: None,
            delimiter: None,
            decimal: None,
            encoding: None,
        }
    }

    /// Checks its keys, and reads no file. The error names the [key](Error::key).
    pub fn check(&self) -> Result<()> {
        let is_delimiter =
            |it: char| it.is_ascii() && !it.is_alphanumeric() && !"\"\r\n".contains(it);
        let has_twins =
            |names: Vec<&String>| !names.into_iter().map(|it| column_key(it)).all_unique();
        let recodes_twice = |pairs: &BTreeMap<String, Level>| {
            !pairs
                .keys()
                .map(|it| String::from(Level::new(it)))
                .all_unique()
        };
        let faults = [
            (
                "path",
                self.path.as_os_str().is_empty(),
                "must name a file or a folder",
            ),
            (
                "description",
                self.description.len() > MAX_DESCRIPTION,
                "is past the limit of 1000 bytes",
            ),
            (
                "min_count",
                !(1..=1_000_000).contains(&self.min_count),
                "must be from 1 to 1000000",
            ),
            (
                "missing",
                has_twins(self.missing.keys().collect()),
                "names one column twice",
            ),
            (
                "recode",
                has_twins(self.recode.keys().collect()),
                "names one column twice",
            ),
            (
                "recode",
                self.recode.values().any(recodes_twice),
                "has one value twice",
            ),
            (
                "columns",
                self.columns.as_ref().is_some_and(Vec::is_empty),
                "is empty; name each column of the file",
            ),
            (
                "header_line",
                self.header_line == Some(0),
                "counts from 1; for a file without a header, set columns",
            ),
            (
                "delimiter",
                !self.delimiter.is_none_or(is_delimiter),
                r#"must be one sign, such as ";" or "\t""#,
            ),
            (
                "decimal",
                !matches!(self.decimal, None | Some('.' | ',')),
                r#"must be "." or ",""#,
            ),
            (
                "encoding",
                self.encoding.is_some() && self.encoding().is_none(),
                r#"is not known; write one such as "windows-1252""#,
            ),
        ];
        match faults.into_iter().find(|(_, is_wrong, _)| *is_wrong) {
            Some((key, _, fault)) => Err(Error::in_key(key, format!("{key} {fault}"))),
            None => Ok(()),
        }
    }

    /// The names of its columns. It reads only the start of its first file.
    pub fn column_names(&self) -> Result<Vec<String>> {
        self.check()?;
        let sheet = Sheet::open(&self.files()?[0], self)?;
        let named = sheet.names().iter().filter(|name| !name.is_empty());
        Ok(named.map(|name| format!("{name:.MAX_NAME$}")).collect())
    }

    fn encoding(&self) -> Option<&'static encoding_rs::Encoding> {
        encoding_rs::Encoding::for_label(self.encoding.as_ref()?.as_bytes())
    }

    /// Shows `read` each of its files. An error tells them apart by number, since a file's name may be a patient's.
    fn read_sheets(&self, mut read: impl FnMut(Sheet) -> Result<()>) -> Result<()> {
        self.check()?;
        let files = self.files()?;
        for (index, file) in files.iter().enumerate() {
            let outcome = Sheet::open(file, self).and_then(&mut read);
            outcome.map_err(|error| match files.len() {
                1 => error,
                count => error.at(format!("file {} of {count}", index + 1)),
            })?;
        }
        Ok(())
    }

    /// At least one, in the order of their names.
    fn files(&self) -> Result<Vec<PathBuf>> {
        if !self.path.metadata().map_err(unreadable)?.is_dir() {
            return Ok(vec![self.path.clone()]);
        }
        let entries = self.path.read_dir().map_err(unreadable)?;
        let paths = entries.map_ok(|entry| entry.path());
        let mut files: Vec<_> = paths.try_collect().map_err(unreadable)?;
        let name_of = |path: &Path| {
            path.file_name()
                .unwrap_or_default()
                .to_string_lossy()
                .to_lowercase()
        };
        let is_table = |path: &PathBuf| {
            [".csv", ".tsv"]
                .iter()
                .any(|it| name_of(path).ends_with(it))
        };
        let is_note = |path: &PathBuf| {
            let name = name_of(path);
            !is_table(path) && ["readme", "licen"].iter().any(|it| name.starts_with(it))
        };
        files.retain(|path| !name_of(path).starts_with('.') && !is_note(path));
        files.sort();
        // Any other file might hold rows, which would then be left out unnoticed.
        if files.is_empty() || !files.iter().all(is_table) {
            return Err(Error::data(
                "its folder must hold .csv or .tsv files, and beside a README nothing else; set path to one file, or to such a folder",
            ));
        }
        Ok(files)
    }
}

fn unreadable(error: io::Error) -> Error {
    Error::data(format!(
        "it cannot be read: {error}; check its path, and who may read that"
    ))
}
