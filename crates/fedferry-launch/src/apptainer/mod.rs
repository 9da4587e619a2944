//! The launcher that runs a trainer in an image, on the site's own machine.

mod container;
mod mounts;

use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::datasets::DatasetPaths;
use fedferry_job::support::files;
use tokio::process::Command;

use crate::confinement::{self, gpus::Devices};
use crate::images::Image;
use crate::launcher::{Launched, Launcher, Queued, listen};
use crate::program::Program;

pub(super) use container::Container;

pub(super) struct Apptainer(pub(super) Container);

impl Launcher for Apptainer {
    fn describe(&self) -> String {
        self.0.describe()
    }

    fn start(&self, program: &Program, number: u64, _: &Queued) -> Result<Launched> {
        let (socket, connections) = listen(&program.scratch, number)?;
        let devices = Devices::of_lease(&program.gpus)?;
        let temporary = program.scratch.join("temporary");
        files::fresh_folder(&temporary)?;
        Ok(Launched {
            processes: self.0.spawn(program, &socket, &devices, &temporary)?,
            connections,
        })
    }

    fn python(&self, image: Option<&Image>) -> Result<Command> {
        self.0.python(image)
    }

    fn check_datasets(&self, datasets: &DatasetPaths) -> Result<()> {
        self.0.folders.check_datasets(datasets)
    }

    fn take_result(&self, program: &Program, written: &Path) -> Result<PathBuf> {
        confinement::take_result(program, written)
    }

    fn reminder(&self) -> Option<String> {
        Some(self.0.reminder())
    }
}
