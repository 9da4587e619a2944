//! Rows of numbers in a file without a name, so that each step reads them quickly and memory does not grow with them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::error::{Error, Result};

const NUMBER: usize = size_of::<f64>();
/// Rows are read and summed this many at a time. One long sum would lose digits.
const BLOCK: usize = 1024;
/// The bytes that are sorted in memory at a time.
const RUN: usize = 16 << 20;

/// Where a site keeps its rows during an analysis, and a way to stop its work. Its clones stop together.
#[derive(Debug, Clone)]
pub struct Scratch {
    folder: PathBuf,
    is_stopped: Arc<AtomicBool>,
}

impl Scratch {
    /// The folder needs room for 8 bytes a cell of the used columns, and for survival twice that.
    pub fn in_folder(folder: impl Into<PathBuf>) -> Self {
        Self {
            folder: folder.into(),
            is_stopped: Arc::default(),
        }
    }

    /// Makes all work that uses it fail soon.
    pub fn stop(&self) {
        self.is_stopped.store(true, Ordering::Relaxed);
    }

    pub(crate) fn check_goes_on(&self) -> Result<()> {
        if self.is_stopped.load(Ordering::Relaxed) {
            return Err(Error::other("the analysis was stopped"));
        }
        Ok(())
    }
}

fn unusable(error: io::Error) -> Error {
    Error::other(format!(
        "the site cannot keep its rows on its disk: {}",
        error.kind()
    ))
}

pub(crate) struct RowWriter {
    file: BufWriter<File>,
    width: usize,
    count: u64,
    scratch: Scratch,
}

impl RowWriter {
    pub(crate) fn new(width: usize, scratch: &Scratch) -> Result<Self> {
        let file = tempfile::tempfile_in(&scratch.folder).map_err(unusable)?;
        Ok(Self {
            file: BufWriter::with_capacity(256 << 10, file),
            width,
            count: 0,
            scratch: scratch.clone(),
        })
    }

    pub(crate) fn push(&mut self, row: &[f64]) -> Result<()> {
        for number in row {
            let bytes = number.to_le_bytes();
            self.file.write_all(&bytes).map_err(unusable)?;
        }
        self.count += 1;
        Ok(())
    }

    pub(crate) fn finish(self) -> Result<Rows> {
        let file = self.file.into_inner();
        Ok(Rows {
            file: file.map_err(|error| unusable(error.into_error()))?,
            width: self.width,
            count: self.count,
            scratch: self.scratch,
        })
    }
}

/// A missing value is NaN, and a level is its place among its column's.
pub(crate) struct Rows {
    file: File,
    width: usize,
    count: u64,
    scratch: Scratch,
}

impl Rows {
    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    pub(crate) fn scan(&self, mut visit: impl FnMut(&[f64])) -> Result<()> {
        for block in self.blocks(0..self.count, BLOCK) {
            self.read(block)?.chunks(self.width).for_each(&mut visit);
        }
        Ok(())
    }

    /// The `len` sums to which `add` adds each row's part.
    pub(crate) fn sum(
        &self,
        len: usize,
        mut add: impl FnMut(&[f64], &mut [f64]),
    ) -> Result<Vec<f64>> {
        let mut total = vec![0.0; len];
        let mut of_block = vec![0.0; len];
        for block in self.blocks(0..self.count, BLOCK) {
            for row in self.read(block)?.chunks(self.width) {
                add(row, &mut of_block);
            }
            for (total, part) in total.iter_mut().zip(&mut of_block) {
                *total += std::mem::take(part);
            }
        }
        Ok(total)
    }

    fn blocks(&self, rows: Range<u64>, len: usize) -> impl Iterator<Item = Range<u64>> + use<> {
        let end = rows.end;
        let starts = rows.step_by(len.max(1));
        starts.map(move |start| start..end.min(start + len.max(1) as u64))
    }

    fn read(&self, rows: Range<u64>) -> Result<Vec<f64>> {
        self.scratch.check_goes_on()?;
        let row_bytes = self.width * NUMBER;
        let mut bytes = vec![0; (rows.end - rows.start) as usize * row_bytes];
        let offset = rows.start * row_bytes as u64;
        let read = self.file.read_exact_at(&mut bytes, offset);
        read.map_err(unusable)?;
        let numbers = bytes.as_chunks().0.iter();
        Ok(numbers.map(|bytes| f64::from_le_bytes(*bytes)).collect())
    }

    /// From the greatest value of `column` to the least, none of which is below 0. Ties keep their order.
    pub(crate) fn falling_by(self, column: usize) -> Result<Self> {
        let run = RUN / (self.width * NUMBER);
        self.sorted_in_runs(column, run)?.merged(column, run)
    }

    fn sorted_in_runs(self, column: usize, run: usize) -> Result<Self> {
        let mut sorted = RowWriter::new(self.width, &self.scratch)?;
        for block in self.blocks(0..self.count, run) {
            let numbers = self.read(block)?;
            let mut rows: Vec<_> = numbers.chunks(self.width).collect();
            rows.sort_by_key(|row| Reverse(rank(row[column])));
            rows.into_iter().try_for_each(|row| sorted.push(row))?;
        }
        sorted.finish()
    }

    fn merged(self, column: usize, run: usize) -> Result<Self> {
        let runs: Vec<_> = self.blocks(0..self.count, run).collect();
        if runs.len() <= 1 {
            return Ok(self);
        }
        let share = run / runs.len();
        let cursor_of = |rows| Cursor {
            blocks: self.blocks(rows, share),
            numbers: Vec::new(),
            position: 0,
        };
        let mut cursors: Vec<_> = runs.into_iter().map(cursor_of).collect();
        let mut heads = BinaryHeap::new();
        for (index, cursor) in cursors.iter_mut().enumerate() {
            let head = cursor.row(&self)?;
            heads.extend(head.map(|row| (rank(row[column]), Reverse(index))));
        }
        let mut merged = RowWriter::new(self.width, &self.scratch)?;
        while let Some((_, Reverse(index))) = heads.pop() {
            let cursor = &mut cursors[index];
            merged.push(cursor.row(&self)?.unwrap_or_default())?;
            cursor.position += self.width;
            let head = cursor.row(&self)?;
            heads.extend(head.map(|row| (rank(row[column]), Reverse(index))));
        }
        merged.finish()
    }
}

/// Numbers from 0 up are in the order of their bits.
fn rank(number: f64) -> u64 {
    number.abs().to_bits()
}

/// A place in one sorted run.
struct Cursor<B> {
    blocks: B,
    numbers: Vec<f64>,
    position: usize,
}

impl<B: Iterator<Item = Range<u64>>> Cursor<B> {
    fn row(&mut self, rows: &Rows) -> Result<Option<&[f64]>> {
        if self.position == self.numbers.len()
            && let Some(block) = self.blocks.next()
        {
            self.numbers = rows.read(block)?;
            self.position = 0;
        }
        Ok(self.numbers.get(self.position..self.position + rows.width))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_come_in_the_same_order_however_many_runs_they_are_sorted_in() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut rows: Vec<_> = (0..500)
            .map(|index| vec![f64::from(index), f64::from(random.u8(..30)) / 4.0])
            .collect();
        let unsorted = rows.clone();
        rows.sort_by(|a, b| b[1].total_cmp(&a[1]));
        for run in [1, 7, 64, 499, 500] {
            let mut writer = RowWriter::new(2, &Scratch::in_folder(std::env::temp_dir())).unwrap();
            unsorted.iter().for_each(|row| writer.push(row).unwrap());
            let runs = writer.finish().unwrap().sorted_in_runs(1, run).unwrap();
            let mut found = Vec::new();
            let merged = runs.merged(1, run).unwrap();
            merged.scan(|row| found.push(row.to_vec())).unwrap();
            assert_eq!(found, rows, "{run}");
        }
    }
}
