//! The folder of `--sweep`: a folder for each run, and their comparison.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use fedferry_job::support::{Summary, files};
use serde_json::json;

use crate::report::{Reports, write_reports};
use crate::workflow::study::checkpoint::{SWEEP_MARK, StoredRun, is_output};

#[derive(Clone)]
pub struct SweepFolder(PathBuf);

impl SweepFolder {
    pub fn open(folder: &Path) -> Result<Self> {
        ensure!(
            !is_output(folder),
            "{} is the output folder of one job, and a sweep needs one of its own; use another --out",
            folder.display()
        );
        files::create_folder(folder)?;
        // So that no app takes the comparison along, and with that differs from the earlier runs' app.
        files::write(&folder.join(SWEEP_MARK), "")?;
        Ok(Self(std::path::absolute(folder)?))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Compares those of the `runs` that have begun. Analyses have nothing to compare.
    pub fn compare(&self, mut runs: Vec<PathBuf>) -> Result<Summary> {
        runs.retain(|folder| StoredRun::open(folder).is_ok_and(|run| !run.is_of_analysis()));
        if runs.is_empty() {
            let text = format!("The runs are in {}", self.0.display());
            return Ok(Summary::ok(text, json!({"groups": []})));
        }
        let wanted = Reports {
            page: Some(self.0.join("comparison.html")),
            csv: Some(self.0.join("scores.csv")),
            figures: None,
            summary: Some(self.0.join("summary.csv")),
        };
        write_reports(&runs, wanted)
    }
}
