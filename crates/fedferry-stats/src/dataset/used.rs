//! The columns that an analysis uses, read from a dataset's files into rows of numbers.

use std::collections::BTreeMap;

use super::Dataset;
use super::cells::{Column, DecimalMark, Place, spelling};
use super::sheet::Sheet;
use crate::analysis::{Analysis, Kind};
use crate::error::{Error, Result};
use crate::level::{Level, MAX_LEVELS, MAX_NAME};
use crate::rows::{RowWriter, Rows, Scratch};

/// How many spellings of a column's cells are remembered.
const SPELLINGS: usize = 128;

/// In the order of [`Analysis::used_columns`].
pub(crate) struct UsedColumns {
    /// Only a description keeps those that lack a value.
    pub(crate) rows: Rows,
    pub(crate) left_out: u64,
    /// For each column: the rows that lack it.
    pub(crate) missing: Vec<u64>,
    /// For each category: its levels, in the order in which they came.
    pub(crate) levels: Vec<Vec<Level>>,
}

struct Reader<'a> {
    dataset: &'a Dataset,
    scratch: &'a Scratch,
    names: Vec<&'a str>,
    keeps_all: bool,
    rows: RowWriter,
    left_out: u64,
    missing: Vec<u64>,
    categories: Vec<Category>,
}

#[derive(Clone, Default)]
struct Category {
    levels: Vec<Level>,
    /// Cells that have been met, each with its number in a row.
    known: Vec<(Vec<u8>, f64)>,
    /// By the place of a level that is a number: how it was first written.
    spellings: BTreeMap<usize, String>,
}

impl UsedColumns {
    pub(crate) fn read(analysis: &Analysis, dataset: &Dataset, scratch: &Scratch) -> Result<Self> {
        let names: Vec<_> = analysis.used_columns().collect();
        let mut reader = Reader {
            dataset,
            scratch,
            keeps_all: analysis.kind == Kind::Describe,
            rows: RowWriter::new(names.len(), scratch)?,
            left_out: 0,
            missing: vec![0; names.len()],
            categories: vec![Category::default(); analysis.grouping().count()],
            names,
        };
        let read = dataset.read_sheets(|sheet| reader.read(sheet));
        read.map_err(|error| error.at(format!("the dataset {:?}", analysis.dataset)))?;
        Ok(Self {
            rows: reader.rows.finish()?,
            left_out: reader.left_out,
            missing: reader.missing,
            levels: reader.categories.into_iter().map(|it| it.levels).collect(),
        })
    }
}

impl Reader<'_> {
    fn read(&mut self, mut sheet: Sheet) -> Result<()> {
        let column_of = |name: &&str| Ok(Column::at(sheet.place_of(name)?, &sheet, self.dataset));
        let columns = self
            .names
            .iter()
            .map(column_of)
            .collect::<Result<Vec<_>>>()?;
        let numbers = columns.len() - self.categories.len();
        let mut decimal = DecimalMark::of(&sheet, self.dataset);
        let mut row = vec![0.0; columns.len()];
        while let Some((line, record)) = sheet.next_row()? {
            self.scratch.check_goes_on()?;
            for (index, column) in columns.iter().enumerate() {
                let cell = &record[column.index];
                let place = Place {
                    line,
                    column: self.names[index],
                };
                row[index] = match index.checked_sub(numbers) {
                    None => column.number(cell, &mut decimal, place)?,
                    Some(category) => self.categories[category].number_of(cell, column, place)?,
                };
                self.missing[index] += u64::from(row[index].is_nan());
            }
            if self.keeps_all || !row.iter().any(|value| value.is_nan()) {
                self.rows.push(&row)?;
            } else {
                self.left_out += 1;
            }
        }
        decimal.finish().map(drop)
    }
}

impl Category {
    fn number_of(&mut self, cell: &[u8], column: &Column, place: Place<'_>) -> Result<f64> {
        if let Some((_, number)) = self.known.iter().find(|(known, _)| known == cell) {
            return Ok(*number);
        }
        let number = match column.level(cell, place)? {
            Some(level) => {
                let written = spelling(cell, &level);
                let index = self.place_of(level, place)?;
                if written
                    .is_some_and(|it| *self.spellings.entry(index).or_insert(it.clone()) != it)
                {
                    return Err(place.fault("the level is the same number as an earlier one and is written otherwise, as 042 and 42 are; write them alike, or put a letter before codes that differ"));
                }
                index as f64
            }
            None => f64::NAN,
        };
        if self.known.len() < SPELLINGS && cell.len() <= MAX_NAME {
            self.known.push((cell.into(), number));
        }
        Ok(number)
    }

    fn place_of(&mut self, level: Level, place: Place<'_>) -> Result<usize> {
        match self.levels.iter().position(|known| *known == level) {
            Some(index) if self.levels[index].as_str() == level.as_str() => return Ok(index),
            Some(_) => {
                return Err(place.fault("the level differs from an earlier one only in letter case, and may or may not be the same; say which with recode in the dataset's entry"));
            }
            None => {}
        }
        if level.as_str().len() > MAX_NAME {
            return Err(place.fault(&format!(
                "a level is past the limit of {MAX_NAME} bytes; use a column of codes"
            )));
        }
        if self.levels.len() == MAX_LEVELS {
            return Err(Error::data(format!(
                "the column {:?} is past the limit of {MAX_LEVELS} levels; list it under columns if it is a number, or join levels with recode in the dataset's entry",
                place.column
            )));
        }
        self.levels.push(level);
        Ok(self.levels.len() - 1)
    }
}
