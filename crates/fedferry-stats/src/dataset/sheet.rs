//! The rows of one file, each with a cell for every column.

use std::path::Path;

use csv::ByteRecord;
use itertools::Itertools;

use super::Dataset;
use super::dialect::Dialect;
use super::records::Records;
use crate::error::{Error, Result};
use crate::level::column_key;

/// What the first cell of a spreadsheet's last row says if that sums up the others.
const TOTALS: [&str; 7] = [
    "total",
    "totals",
    "total:",
    "grand total",
    "sum",
    "mean",
    "average",
];
/// Further such rows and a footer may follow it.
const LAST_ROWS: u64 = 5;

pub(super) struct Sheet {
    pub(super) dialect: Dialect,
    records: Records,
    /// Files that were joined into one may have their header again.
    header: Option<ByteRecord>,
    rows: u64,
    /// The line and the number of the first row that begins like one of totals.
    first_total: Option<(u64, u64)>,
}

impl Sheet {
    pub(super) fn open(path: &Path, dataset: &Dataset) -> Result<Self> {
        let dialect = Dialect::of(path, dataset)?;
        let mut records = Records::open(path, dataset, dialect.delimiter)?;
        while records.line < dialect.header_line.unwrap_or(0) && records.advance()? {}
        let sheet = Self {
            header: dialect.header_line.map(|_| records.record.clone()),
            dialect,
            records,
            rows: 0,
            first_total: None,
        };
        for (key, name) in (dataset.missing.keys().map(|it| ("missing", it)))
            .chain(dataset.recode.keys().map(|it| ("recode", it)))
        {
            let found = sheet.place_of(name);
            found.map_err(|error| error.at(format!("{key} in its entry")))?;
        }
        Ok(sheet)
    }

    pub(super) fn names(&self) -> &[String] {
        &self.dialect.names
    }

    /// Letter case, spaces and underscores count only where two columns differ in nothing else.
    pub(super) fn place_of(&self, name: &str) -> Result<usize> {
        let key = column_key(name);
        let names = self.names();
        let mut places = names
            .iter()
            .positions(|it| column_key(it) == key)
            .collect_vec();
        if places.iter().any(|place| names[*place] == name.trim()) {
            places.retain(|place| names[*place] == name.trim());
        }
        let header = match self.dialect.header_line {
            Some(line) => format!("its header in line {line}"),
            None => "its entry's columns".into(),
        };
        let is_garbled = names
            .iter()
            .any(|it| it.contains(char::REPLACEMENT_CHARACTER));
        Err(Error::data(match places[..] {
            [place] => return Ok(place),
            [] if is_garbled => format!(
                r#"{header} has no column {name:?}, and is not UTF-8; set encoding in its entry, such as "windows-1252""#
            ),
            [] => format!(
                "{header} has no column {name:?}; `fedferry datasets` shows the columns. If that is no header, set header_line or delimiter in its entry"
            ),
            _ => format!(
                "{header} has the column {name:?} twice, as the columns {} and {}; rename one",
                places[0] + 1,
                places[1] + 1
            ),
        }))
    }

    /// The next row, with its line.
    pub(super) fn next_row(&mut self) -> Result<Option<(u64, &ByteRecord)>> {
        while self.records.advance()? {
            if self.is_header() {
                continue;
            }
            self.check_shape()?;
            self.rows += 1;
            let Records { record, line, .. } = &self.records;
            let first = record.get(0).unwrap_or_default().trim_ascii();
            if TOTALS
                .iter()
                .any(|it| first.eq_ignore_ascii_case(it.as_bytes()))
            {
                self.first_total.get_or_insert((*line, self.rows));
            }
            return Ok(Some((*line, record)));
        }
        match self.first_total {
            Some((line, row)) if row > 1 && row + LAST_ROWS > self.rows => {
                Err(Error::data(format!(
                    "line {line}, column 1: the row seems to sum up the others; remove it, and any below it"
                )))
            }
            _ => Ok(None),
        }
    }

    fn is_header(&self) -> bool {
        let record = &self.records.record;
        match &self.header {
            // That of a file which was joined on may have its byte-order mark.
            Some(header) => {
                let bytes = record.as_slice();
                bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes) == header.as_slice()
            }
            None => {
                let keys = record
                    .iter()
                    .map(|it| column_key(&String::from_utf8_lossy(it)));
                self.rows == 0 && keys.eq(self.names().iter().map(|it| column_key(it)))
            }
        }
    }

    fn check_shape(&self) -> Result<()> {
        let Records { record, line, .. } = &self.records;
        let width = self.names().len();
        if self.records.spans_lines {
            let delimiter = self.dialect.delimiter;
            let takes_in_rows = |(place, cell)| holds_rows(cell, place, width, delimiter);
            if let Some(place) = record.iter().enumerate().position(takes_in_rows) {
                return Err(Error::data(format!(
                    "line {line}, column {}: a quote begins there and takes in the rows below; close it",
                    place + 1
                )));
            }
        }
        if record.len() != width {
            return Err(Error::data(format!(
                "line {line}, column {}: the row has {} cells, and the table has {width} columns; mend or remove it, and put any cell that holds the delimiter in quotes",
                record.len().min(width) + 1,
                record.len()
            )));
        }
        Ok(())
    }
}

/// Whether the cell at `place` is the work of a stray quote. A note may have several lines, but not ones that look like
/// rows of this `width`, or like the end of one row and the start of the next.
fn holds_rows(cell: &[u8], place: usize, width: usize, delimiter: u8) -> bool {
    let count_cells = |line: &[u8]| line.split(|it| *it == delimiter).count();
    let lines = cell.split(|it| *it == b'\n').collect_vec();
    let [first, .., last] = lines[..] else {
        return false;
    };
    let is_row = |line: &&[u8]| !line.is_empty() && count_cells(line) >= width;
    let joins_two =
        width > 1 && place + count_cells(first) == width && count_cells(last) == place + 1;
    joins_two || lines[1..].iter().any(is_row)
}
