//! The folder through which a site and its relay speak. Whatever one writes may show up late for the other.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io};

use anyhow::{Context, Result};
use fedferry_job::support::files;
use fedferry_pipe::Pipe;
use futures_util::stream;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

use super::LATEST;
use super::shared_pipe::{Announced, SharedPipe, look_again};
use crate::apptainer::Container;
use crate::launcher::{Connections, Queued};
use crate::orphans::Mark;
use crate::processes::Exit;
use crate::program::Program;

const ORDER: &str = "order.json";
const STARTED: &str = "started";
const REPORT: &str = "report.json";
const LOOK_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub(super) struct LaunchFolder(PathBuf);

/// What the relay is to start. It keeps a job's own text out of the batch script.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) program: Program,
    pub(super) container: Option<Container>,
    /// What must have shown up first.
    pub(super) files: Vec<Announced>,
}

/// How the trainer has ended.
#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub(super) exit: Exit,
    /// Whether the relay was told to stop, as by Slurm at a time limit.
    pub(super) was_stopped: bool,
    pub(super) printed: String,
}

impl LaunchFolder {
    pub(super) fn create(
        program: &Program,
        container: Option<Container>,
        number: u64,
    ) -> Result<Self> {
        let mut order = Order {
            program: program.clone(),
            container,
            files: Vec::new(),
        };
        // The batch script sets PATH, and Slurm the GPUs.
        order.program.path = None;
        order.program.resources.clear();
        // Only Slurm is to end them, even where the site's own machine is a compute node.
        order.program.mark = Mark::random();
        // Later on these folders also have what the trainer has written.
        if number == 0 {
            list_files(&program.app, &mut order.files)?;
            list_files(&program.scratch, &mut order.files)?;
        }
        let folder = Self(program.scratch.join(format!("launch-{number}")));
        files::create_folder(&folder.0)?;
        files::write_durably(&folder.0.join(ORDER), &serde_json::to_vec(&order)?)?;
        Ok(folder)
    }

    pub(super) fn at(path: &Path) -> Self {
        Self(path.into())
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    pub(super) fn relay_program(&self) -> PathBuf {
        self.0.with_file_name("fedferry")
    }

    /// A compute node may not have this program where the site does, or have another release there.
    pub(super) fn copy_relay_program(&self) -> Result<()> {
        let copy = || -> io::Result<()> {
            let draft = self.0.join("draft");
            fs::copy(env::current_exe()?, &draft)?;
            File::open(&draft)?.sync_all()?;
            fs::rename(draft, self.relay_program())
        };
        if !self.relay_program().exists() {
            copy().context("cannot copy the site's program for the compute node; restart the site if that has been replaced")?;
        }
        Ok(())
    }

    /// That of the trainer's process which has connected as the `number`th.
    pub(super) fn pipe(&self, number: u32) -> PathBuf {
        self.0.join(format!("pipe-{number}"))
    }

    pub(super) fn connections(&self, queued: Queued) -> Connections {
        Box::pin(stream::unfold(
            (self.clone(), queued, 0),
            |(folder, queued, number)| async move {
                let pipe = loop {
                    look_again(&folder.0);
                    match SharedPipe::connect(&folder.pipe(number)) {
                        Some(pipe) => break Box::new(pipe) as Box<dyn Pipe>,
                        None => sleep(LOOK_EVERY).await,
                    }
                };
                queued.send_replace(None);
                Some((Ok(pipe), (folder, queued, number + 1)))
            },
        ))
    }

    pub(super) async fn await_order(&self) -> Option<Order> {
        self.await_file(ORDER).await
    }

    /// Only one relay can, even if Slurm has taken the job twice.
    pub(super) fn mark_started(&self) -> io::Result<()> {
        File::create_new(self.0.join(STARTED)).map(drop)
    }

    pub(super) fn has_started(&self) -> bool {
        self.0.join(STARTED).exists()
    }

    pub(super) fn write_report(&self, report: &Report) -> Result<()> {
        files::write_durably(&self.0.join(REPORT), &serde_json::to_vec(report)?)
    }

    pub(super) fn report(&self) -> Option<Report> {
        self.read(REPORT)
    }

    pub(super) async fn await_report(&self) -> Option<Report> {
        self.await_file(REPORT).await
    }

    fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        look_again(&self.0);
        files::read_json(&self.0.join(name)).ok()
    }

    async fn await_file<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let found = async {
            loop {
                match self.read(name) {
                    Some(content) => return content,
                    None => sleep(LOOK_EVERY).await,
                }
            }
        };
        timeout(LATEST, found).await.ok()
    }
}

fn list_files(folder: &Path, found: &mut Vec<Announced>) -> io::Result<()> {
    for entry in files::entries(folder) {
        let about = entry.metadata()?;
        if about.is_dir() {
            list_files(&entry.path(), found)?;
        } else {
            found.push(Announced {
                path: entry.path(),
                len: about.len(),
            });
        }
    }
    Ok(())
}
