//! Reading `metrics.jsonl` into curves, and going on as it grows.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, BufRead, BufReader, ErrorKind, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::curve::{CurveSet, Detail};

const BUFFER: usize = 1 << 18;

pub(super) struct LoggedMetrics {
    pub(super) curves: CurveSet,
    /// Lines that are not metrics.
    pub(super) damaged: u64,
    sites: usize,
    detail: Detail,
    /// It stays open, so that no later file can have its inode.
    file: Option<File>,
    position: u64,
}

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    site: Cow<'a, str>,
    #[serde(borrow)]
    tag: Cow<'a, str>,
    value: Json,
    step: Option<u64>,
    round: Option<u64>,
}

impl LoggedMetrics {
    pub(super) fn for_sites(sites: usize, detail: Detail) -> Self {
        Self {
            curves: CurveSet::for_sites(sites, detail),
            detail,
            damaged: 0,
            sites,
            file: None,
            position: 0,
        }
    }

    /// Reads the whole lines that have been added. A file that has been replaced is read from its start.
    pub(super) fn catch_up(&mut self, path: &Path) -> io::Result<()> {
        let mut file = match File::open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            other => other?,
        };
        if let Some(earlier) = &self.file
            && earlier.metadata()?.ino() != file.metadata()?.ino()
        {
            *self = Self::for_sites(self.sites, self.detail);
        }
        let end = file.metadata()?.len();
        file.seek(SeekFrom::Start(self.position))?;
        let mut reader = BufReader::with_capacity(BUFFER, &file);
        let mut line = Vec::new();
        while self.position < end
            && reader.read_until(b'\n', &mut line)? > 0
            && line.ends_with(b"\n")
        {
            self.position += line.len() as u64;
            match serde_json::from_slice(&line) {
                Ok(line) => self.add(&line),
                Err(_) => self.damaged += 1,
            }
            line.clear();
        }
        self.file = Some(file);
        Ok(())
    }

    /// A map's entries are curves of their own, as in TensorBoard.
    fn add(&mut self, line: &Line<'_>) {
        match &line.value {
            Json::Object(entries) => {
                for (key, value) in entries {
                    self.add_value(line, &format!("{}/{key}", line.tag), value);
                }
            }
            value => self.add_value(line, &line.tag, value),
        }
    }

    fn add_value(&mut self, line: &Line<'_>, tag: &str, value: &Json) {
        // A score that came with a result has its round for a step. Amid a curve of other steps it would look like a recount.
        let is_a_score = line.step.is_some()
            && line.step == line.round
            && self.curves.is_past(tag, &line.site, line.step, line.round);
        let tag = &if is_a_score {
            Cow::from(format!("{tag} (score)"))
        } else {
            tag.into()
        };
        if value.is_null() || value.is_number() {
            let step = line.step.or(line.round).unwrap_or(0);
            self.curves
                .add(tag, &line.site, step, line.round, value.as_f64());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_with_the_tag_of_a_logged_curve_has_a_curve_of_its_own() {
        let mut logged = LoggedMetrics::for_sites(1, Detail::Report);
        for round in 0..3 {
            for step in (100 * round..100 * (round + 1)).chain([round]) {
                logged.add(&Line {
                    site: "a".into(),
                    tag: "loss".into(),
                    value: 1.into(),
                    step: Some(step),
                    round: Some(round),
                });
            }
        }
        let last_step = |tag: &str| {
            logged.curves.by_tag[tag].by_site["a"]
                .points()
                .last()
                .unwrap()
                .x
        };
        assert_eq!([last_step("loss"), last_step("loss (score)")], [299.0, 2.0]);
    }
}
