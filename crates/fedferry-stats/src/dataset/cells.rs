//! What a cell means: a number, a level, or no value.

use std::collections::BTreeMap;

use super::sheet::Sheet;
use super::{Dataset, dialect};
use crate::error::{Error, Result};
use crate::level::{Level, means_missing, number_in, unquoted};

/// Its square, summed over any number of rows, must fit an answer.
const LARGEST: f64 = 1e30;

/// Where a cell is.
#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub(super) line: u64,
    pub(super) column: &'a str,
}

impl Place<'_> {
    pub(super) fn fault(self, cause: &str) -> Error {
        Error::data(format!(
            "line {}, column {:?}: {cause}",
            self.line, self.column
        ))
    }

    fn text(self, cell: &[u8]) -> Result<&str> {
        let remedy =
            r#"the cell is not UTF-8; set encoding in the dataset's entry, such as "windows-1252""#;
        str::from_utf8(cell).map_err(|_| self.fault(remedy))
    }
}

/// The decimal mark of one file. All its numbers must have the same, and one of them must show that it is one.
pub(super) struct DecimalMark {
    mark: Option<u8>,
    /// Whether the dataset's entry has named it.
    is_set: bool,
    is_certain: bool,
    /// Whether commas divide the cells, or nothing does. A point then groups no thousands.
    is_point_usual: bool,
    /// For the first cell in which it might group thousands.
    doubt: Option<Error>,
}

impl DecimalMark {
    pub(super) fn of(sheet: &Sheet, dataset: &Dataset) -> Self {
        Self {
            mark: dataset.decimal.map(|mark| mark as u8),
            is_set: dataset.decimal.is_some(),
            is_certain: dataset.decimal.is_some(),
            is_point_usual: [b',', dialect::NO_DELIMITER].contains(&sheet.dialect.delimiter),
            doubt: None,
        }
    }

    /// The number in `text` with either mark, and the mark that it has.
    fn read(text: &str) -> Option<(f64, Option<u8>)> {
        let mark = text.bytes().find(|byte| matches!(byte, b'.' | b','));
        let number = match mark {
            Some(b',') => number_in(&text.replace(',', ".")),
            _ => number_in(text),
        };
        Some((number?, mark))
    }

    fn note(&mut self, mark: u8, text: &str, place: Place<'_>) -> Result<()> {
        if *self.mark.get_or_insert(mark) != mark {
            return Err(place.fault(if self.is_set {
                "the number has another mark than the decimal of the dataset's entry; export it without marks between thousands"
            } else {
                "some numbers have a point and some a comma; export all with one decimal mark, and none between thousands"
            }));
        }
        if self.is_certain {
            return Ok(());
        }
        self.is_certain = (mark == b'.' && self.is_point_usual) || !may_group_thousands(text);
        self.doubt.get_or_insert_with(|| {
            place.fault(&format!(
                r#"its {:?} could be a decimal mark, or stand between thousands; if it is the first, set decimal = "{}" in the dataset's entry, and otherwise export the numbers without it"#,
                char::from(mark),
                char::from(mark)
            ))
        });
        Ok(())
    }

    /// At the file's end.
    pub(super) fn finish(self) -> Result<Option<char>> {
        match self.doubt {
            Some(doubt) if !self.is_certain => Err(doubt),
            _ => Ok(self.mark.map(char::from)),
        }
    }
}

/// As `1,234` and `12.345` may.
fn may_group_thousands(text: &str) -> bool {
    let digits = text.trim_start_matches(['-', '+']);
    digits
        .split_once(['.', ','])
        .is_some_and(|(before, after)| {
            (1..=3).contains(&before.len()) && !before.starts_with('0') && after.len() == 3
        })
}

/// One column of one file, with the rules of its dataset's entry.
pub(super) struct Column {
    pub(super) index: usize,
    missing: Vec<Level>,
    /// By exact spelling, since `Aa` need not be `AA`.
    recode: BTreeMap<String, Level>,
    /// The numbers that either of those names.
    ruled: Vec<f64>,
}

impl Column {
    pub(super) fn at(index: usize, sheet: &Sheet, dataset: &Dataset) -> Self {
        let is_ours = |name: &String| sheet.place_of(name).is_ok_and(|it| it == index);
        let missing = dataset.missing.iter().filter(|(name, _)| is_ours(name));
        let missing: Vec<_> = missing
            .flat_map(|(_, it)| it)
            .map(|it| level_in(it.as_str()))
            .collect();
        let recode = dataset.recode.iter().filter(|(name, _)| is_ours(name));
        let recode = recode.flat_map(|(_, pairs)| pairs);
        let recode: BTreeMap<String, _> = recode
            .map(|(from, to)| (level_in(from).into(), to.clone()))
            .collect();
        let mut ruled: Vec<_> = missing.iter().filter_map(Level::number).collect();
        ruled.extend(recode.keys().filter_map(|it| number_in(it)));
        Self {
            index,
            missing,
            recode,
            ruled,
        }
    }

    /// `None` for a missing value.
    pub(super) fn level(&self, cell: &[u8], place: Place<'_>) -> Result<Option<Level>> {
        let written = level_in(place.text(cell)?);
        if self.missing.contains(&written) {
            return Ok(None);
        }
        let level = self
            .recode
            .get(written.as_str())
            .cloned()
            .unwrap_or(written);
        Ok((!means_missing(level.as_str())).then_some(level))
    }

    /// NaN for a missing value.
    pub(super) fn number(
        &self,
        cell: &[u8],
        decimal: &mut DecimalMark,
        place: Place<'_>,
    ) -> Result<f64> {
        let text = unquoted(place.text(cell)?);
        let written = DecimalMark::read(text);
        if let Some((_, Some(mark))) = written {
            decimal.note(mark, text, place)?;
        }
        let number = match written {
            Some((number, _)) if !self.ruled.contains(&number) => number,
            _ => match self.level(cell, place)? {
                None => return Ok(f64::NAN),
                Some(level) => level.number().ok_or_else(|| {
                    place.fault("the cell is no number; list the column under categories, mend the cell, remove a row of units, or name its value under missing or recode in the dataset's entry")
                })?,
            },
        };
        if number.abs() > LARGEST {
            return Err(place.fault("the number is past the limit of 1e30; name it under missing in the dataset's entry if it stands for that"));
        }
        Ok(number)
    }
}

fn level_in(text: &str) -> Level {
    let text = unquoted(text);
    Level::of_text(text, DecimalMark::read(text).map(|(number, _)| number))
}

/// How a cell spells its `level`, unless that is another by `recode`. `1.0` spells it as `1` does.
pub(super) fn spelling(cell: &[u8], level: &Level) -> Option<String> {
    let text = unquoted(str::from_utf8(cell).ok()?).replace(',', ".");
    let whole = text.strip_suffix(".0").or(text.strip_suffix(".00"));
    (level.number().is_some() && level_in(&text) == *level).then(|| whole.unwrap_or(&text).into())
}
