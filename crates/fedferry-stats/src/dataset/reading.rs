//! How a dataset is read, for its site's own operator. All of it may be private.

use std::collections::BTreeSet;

use serde::Serialize;

use super::cells::{Column, DecimalMark, Place};
use super::sheet::Sheet;
use super::{Dataset, dialect};
use crate::error::{Error, Result};
use crate::level::{Level, MAX_LEVELS, MAX_NAME};

/// A whole dataset.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Reading {
    /// Of all its files.
    pub rows: u64,
    /// In the order of their names.
    pub files: Vec<FileReading>,
    /// Those of its first file that have a name.
    pub columns: Vec<ColumnReading>,
}

/// One file of a dataset.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct FileReading {
    /// A file of one column has none.
    pub delimiter: Option<char>,
    /// There is none if the dataset's entry names the columns.
    pub header_line: Option<u64>,
    /// There is none if no number has a fraction.
    pub decimal: Option<char>,
}

/// One column, after `missing` and `recode`.
#[derive(Debug, Clone, Serialize)]
#[non_exhaustive]
pub struct ColumnReading {
    /// As the header has it.
    pub name: String,
    /// The cells that are numbers.
    pub numbers: u64,
    /// Those that are not.
    pub texts: u64,
    /// Those without a value.
    pub missing: u64,
    /// The least and the greatest of its numbers.
    pub range: Option<(f64, f64)>,
    /// Its values, unless they are too many for a category.
    pub levels: Option<BTreeSet<Level>>,
    /// What an analysis would first meet if it took the column for numbers.
    pub fault_as_numbers: Option<String>,
}

impl Dataset {
    /// Reads all of it as an analysis would.
    pub fn read_through(&self) -> Result<Reading> {
        let mut reading = Reading::default();
        self.read_sheets(|sheet| reading.add(sheet, self))?;
        Ok(reading)
    }
}

impl Reading {
    fn add(&mut self, mut sheet: Sheet, dataset: &Dataset) -> Result<()> {
        let mut places = Vec::new();
        if self.files.is_empty() {
            for (index, name) in sheet
                .names()
                .iter()
                .enumerate()
                .filter(|it| !it.1.is_empty())
            {
                self.columns.push(ColumnReading::named(name));
                places.push(index);
            }
        } else {
            let found = self.columns.iter().map(|it| sheet.place_of(&it.name));
            places = found.collect::<Result<_>>()?;
        }
        let column_at = |index| Column::at(index, &sheet, dataset);
        let columns: Vec<_> = places.into_iter().map(column_at).collect();
        let mut decimal = DecimalMark::of(&sheet, dataset);
        while let Some((line, record)) = sheet.next_row()? {
            self.rows += 1;
            for (reading, column) in self.columns.iter_mut().zip(&columns) {
                reading.add(&record[column.index], line, column, &mut decimal);
            }
        }
        let delimiter = Some(sheet.dialect.delimiter).filter(|it| *it != dialect::NO_DELIMITER);
        self.files.push(FileReading {
            delimiter: delimiter.map(char::from),
            header_line: sheet.dialect.header_line,
            decimal: decimal.finish()?,
        });
        Ok(())
    }
}

impl ColumnReading {
    fn named(name: &str) -> Self {
        Self {
            name: name.into(),
            numbers: 0,
            texts: 0,
            missing: 0,
            range: None,
            levels: Some(BTreeSet::new()),
            fault_as_numbers: None,
        }
    }

    fn add(&mut self, cell: &[u8], line: u64, column: &Column, decimal: &mut DecimalMark) {
        let place = Place {
            line,
            column: &self.name,
        };
        match column.number(cell, decimal, place) {
            Ok(number) if number.is_nan() => self.missing += 1,
            Ok(number) => {
                self.numbers += 1;
                let (least, greatest) = self.range.unwrap_or((number, number));
                self.range = Some((least.min(number), greatest.max(number)));
            }
            Err(fault) => {
                self.texts += 1;
                self.fault_as_numbers
                    .get_or_insert_with(|| Error::to_string(&fault));
            }
        }
        if let Some(levels) = &mut self.levels {
            match column.level(cell, place) {
                Ok(level) if level.iter().all(|it| it.as_str().len() <= MAX_NAME) => {
                    levels.extend(level)
                }
                _ => self.levels = None,
            }
        }
        self.levels.take_if(|levels| levels.len() > MAX_LEVELS);
    }
}
