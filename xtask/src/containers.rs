//! A real Apptainer and an image for it, and the tests that need those.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use tempfile::TempDir;
use xtask::{cargo, run, target};

use crate::checks::{self, Install};
use crate::other_linux::{self, BIN};
use crate::wheel;

/// Late enough for a wheel that was built on Debian 12 or Ubuntu 24.04.
const GLIBC: &str = "2.39";

/// One with Python, NumPy and today's wheel.
pub(crate) struct Image {
    folder: TempDir,
    /// A `PATH` that has Apptainer.
    path: OsString,
}

impl Image {
    pub(crate) fn build() -> Result<Self> {
        let apptainer = target().join("apptainer");
        if !apptainer.join("bin/apptainer").exists() {
            other_linux::install_from_conda_forge(&apptainer, &["apptainer=1.4"])?;
        }
        let path = env::var_os("PATH").unwrap_or_default();
        let image = Self {
            folder: tempfile::tempdir()?,
            path: env::join_paths(env::split_paths(&path).chain([apptainer.join("bin")]))?,
        };
        let root = other_linux::with_glibc(GLIBC, &wheel::build("dev", image.folder.path())?)?;
        let definition = image.folder.path().join("numpy.def");
        fs::write(
            &definition,
            format!(
                "Bootstrap: localimage\nFrom: {}\n\n%environment\n    export PATH={BIN}:$PATH\n",
                root.path().display()
            ),
        )?;
        let mut build = Command::new("apptainer");
        build.args(["--quiet", "build", "--mksquashfs-args", "-comp lz4"]);
        run(image.give_to(&mut build).args([image.file(), definition]))?;
        Ok(image)
    }

    fn file(&self) -> PathBuf {
        self.folder.path().join("numpy.sif")
    }

    pub(crate) fn give_to<'a>(&self, tests: &'a mut Command) -> &'a mut Command {
        tests.env("PATH", &self.path);
        tests.env("FEDFERRY_IMAGE", self.file())
    }
}

pub(crate) fn test(install: Install) -> Result<()> {
    let image = Image::build()?;
    checks::build_tests(install)?;
    let tests = format!("{} --test program -- --ignored containers::", checks::TEST);
    run(image.give_to(&mut cargo(&tests)))
}
