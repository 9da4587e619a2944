//! The tests that need a real Apptainer.

use std::process::Command;
use std::{env, fs};

use anyhow::Result;
use xtask::{cargo, run, target};

use crate::checks::{self, Install};
use crate::other_linux::{self, BIN};
use crate::wheel;

/// Late enough for a wheel that was built on Debian 12 or Ubuntu 24.04.
const GLIBC: &str = "2.39";

pub(crate) fn test(install: Install) -> Result<()> {
    let apptainer = target().join("apptainer");
    if !apptainer.join("bin/apptainer").exists() {
        other_linux::install_from_conda_forge(&apptainer, &["apptainer=1.4"])?;
    }
    let path = env::var_os("PATH").unwrap_or_default();
    let path = env::join_paths(env::split_paths(&path).chain([apptainer.join("bin")]))?;

    let folder = tempfile::tempdir()?;
    let root = other_linux::with_glibc(GLIBC, &wheel::build("dev", folder.path())?)?;
    let (definition, image) = (
        folder.path().join("numpy.def"),
        folder.path().join("numpy.sif"),
    );
    fs::write(
        &definition,
        format!(
            "Bootstrap: localimage\nFrom: {}\n\n%environment\n    export PATH={BIN}:$PATH\n",
            root.path().display()
        ),
    )?;
    let mut build = Command::new("apptainer");
    build.args(["--quiet", "build", "--mksquashfs-args", "-comp lz4"]);
    run(build.args([&image, &definition]).env("PATH", &path))?;

    checks::build_tests(install)?;
    let tests = format!("{} --test program -- --ignored containers::", checks::TEST);
    run(cargo(&tests).env("PATH", path).env("FEDFERRY_IMAGE", image))
}
