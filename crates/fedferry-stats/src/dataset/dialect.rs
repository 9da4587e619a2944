//! What stands between a file's cells, and where its header is.
//!
//! Researchers are shown a header, so a row of values must never pass for one.

use std::path::Path;

use itertools::Itertools;

use super::Dataset;
use super::records::Records;
use crate::error::{Error, Result};
use crate::level::{means_missing, number_in, unquoted};

/// A comma comes last, since it may be within the numbers of a file with any other.
const DELIMITERS: [char; 4] = ['\t', ';', '|', ','];
/// For a file of one column. It is in no text.
pub(super) const NO_DELIMITER: u8 = 0x1f;
const SAMPLE_ROWS: usize = 200;
const SAMPLE_BYTES: usize = 1 << 20;
const MAX_WIDTH: usize = 20_000;

pub(super) struct Dialect {
    pub(super) delimiter: u8,
    pub(super) header_line: Option<u64>,
    pub(super) names: Vec<String>,
}

struct Row {
    line: u64,
    cells: Vec<String>,
}

/// The first rows of a file, as one delimiter divides them.
struct Sample {
    delimiter: u8,
    rows: Vec<Row>,
    /// The most common number of cells.
    width: usize,
}

impl Dialect {
    pub(super) fn of(path: &Path, dataset: &Dataset) -> Result<Self> {
        let sample = |delimiter: char| Sample::read(path, dataset, delimiter as u8);
        let mut samples = Vec::new();
        for delimiter in dataset.delimiter.map_or(DELIMITERS.into(), |it| vec![it]) {
            let sample = sample(delimiter)?;
            samples.extend((sample.width > 1).then_some(sample));
        }
        let found = samples.iter().filter_map(|it| it.dialect(dataset).ok());
        if let Some(dialect) = found.min_by_key(|it| it.header_line) {
            return Ok(dialect);
        }

        let whole_lines = sample(NO_DELIMITER.into())?;
        let is_one_name = |it: &Dialect| !it.names.iter().any(|name| name.contains(DELIMITERS));
        match (whole_lines.dialect(dataset), samples.first()) {
            (Ok(dialect), None) => Ok(dialect),
            (Ok(dialect), Some(first)) if first.may_be_one_column() && is_one_name(&dialect) => {
                Ok(dialect)
            }
            (_, Some(first)) => first.dialect(dataset),
            (failure, None) => failure,
        }
    }
}

impl Sample {
    fn read(path: &Path, dataset: &Dataset, delimiter: u8) -> Result<Self> {
        let mut records = Records::open(path, dataset, delimiter)?;
        let mut rows = Vec::new();
        let mut bytes = 0;
        while rows.len() < SAMPLE_ROWS && bytes < SAMPLE_BYTES {
            match records.advance() {
                Ok(true) => {}
                Err(error) if rows.is_empty() => return Err(error),
                // With the right delimiter, the reading of the rows meets it again.
                Ok(false) | Err(_) => break,
            }
            let record = &records.record;
            if record.as_slice().contains(&0) {
                return Err(Error::data(
                    "it is not text; export it as CSV in UTF-8, or set encoding",
                ));
            }
            if record.len() > MAX_WIDTH {
                return Err(Error::data(format!(
                    "it is past the limit of {MAX_WIDTH} columns; export fewer"
                )));
            }
            if records.line >= dataset.header_line.unwrap_or(0) {
                bytes += record.as_slice().len() + record.len();
                let cells = record.iter().map(String::from_utf8_lossy);
                rows.push(Row {
                    line: records.line,
                    cells: cells.map(|cell| unquoted(&cell).into()).collect(),
                });
            }
        }
        let counts = rows.iter().counts_by(|row| row.cells.len());
        let most_common = counts
            .into_iter()
            .max_by_key(|(width, count)| (*count, *width));
        Ok(Self {
            delimiter,
            width: most_common.map_or(0, |(width, _)| width),
            rows,
        })
    }

    /// As one with decimal commas would look.
    fn may_be_one_column(&self) -> bool {
        self.delimiter == b',' && self.width == 2
    }

    fn dialect(&self, dataset: &Dataset) -> Result<Dialect> {
        let Some(first) = self.rows.first() else {
            return Err(Error::data(
                "it has no rows; check its path and header_line",
            ));
        };
        let header = match (dataset.header_line, &dataset.columns) {
            (Some(line), _) if first.line != line || first.cells.len() != self.width => {
                return Err(Error::data(format!(
                    "line {line}, which is its header_line, does not have the {} cells of its rows",
                    self.width
                )));
            }
            (Some(_), _) => Some(first),
            (None, Some(_)) => None,
            (None, None) => Some(self.header(first)?),
        };
        let names = dataset.columns.as_ref().or(header.map(|row| &row.cells));
        let names = names.cloned().unwrap_or_default();
        if names.len() != self.width {
            return Err(Error::data(format!(
                "line {}: its rows have {} cells, and its entry's columns has {} names; name each column",
                first.line,
                self.width,
                names.len()
            )));
        }
        Ok(Dialect {
            delimiter: self.delimiter,
            header_line: header.map(|row| row.line),
            names,
        })
    }

    /// The first row that is mostly filled. A title above it is not.
    fn header<'a>(&'a self, first: &'a Row) -> Result<&'a Row> {
        let is_full = |row: &Row| {
            let filled = row.cells.iter().filter(|cell| !cell.is_empty()).count();
            row.cells.len() == self.width && 2 * filled > self.width
        };
        let place = self.rows.iter().position(is_full);
        match place.map(|place| (&self.rows[place], &self.rows[place + 1..])) {
            Some((row, below)) if is_header(row, below) => Ok(row),
            found => Err(Error::data(format!(
                "line {} looks like values, and no line above it has a name for each of its {} columns; in the dataset's entry, set columns = [...] if the file has no header, or else header_line",
                found.map_or(first.line, |(row, _)| row.line),
                self.width
            ))),
        }
    }
}

fn is_header(row: &Row, below: &[Row]) -> bool {
    if row.cells.iter().any(|cell| has_value(cell)) {
        return false;
    }
    let has_name_above_value = |other: &Row| {
        let mut pairs = row.cells.iter().zip(&other.cells);
        pairs.any(|(above, cell)| !means_missing(above) && has_value(cell))
    };
    // Without that, only a word that comes again shows a row of values.
    let comes_again = |other: &Row| {
        let mut pairs = row.cells.iter().zip(&other.cells);
        other.cells != row.cells && pairs.any(|(a, b)| a == b && !a.is_empty())
    };
    below.iter().any(has_name_above_value) || !below.iter().any(comes_again)
}

/// Whether a number or a date is in it, even if the delimiter is the wrong one.
fn has_value(cell: &str) -> bool {
    cell.split(DELIMITERS).map(str::trim).any(|piece| {
        let has_digit = piece.contains(|it: char| it.is_ascii_digit());
        number_in(piece).is_some() || (has_digit && !piece.contains(char::is_alphabetic))
    })
}
