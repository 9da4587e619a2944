//! What a release ships. Each of its files is installed and tried.

mod crates;
mod trials;
mod wheels;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use xtask::{output, root, run, target, without_package_variables};

use crate::{other_linux, wheel};
use wheels::{Built, Tools};

/// Where Debian's cross packages put the C library.
const ARM_LIBRARIES: &str = "/usr/aarch64-linux-gnu";

pub(crate) fn build_and_try() -> Result<()> {
    // So that every file has the same code.
    let changes = output(
        Command::new("git")
            .args(["status", "--porcelain"])
            .current_dir(root()),
    )?;
    ensure!(changes.is_empty(), "commit these changes first:\n{changes}");
    ensure!(
        Path::new(ARM_LIBRARIES).exists(),
        "this task needs the packages qemu-user, libc6-arm64-cross and libgcc-s1-arm64-cross; install those"
    );
    let dist = target().join("shipped");
    _ = fs::remove_dir_all(&dist); // an earlier run's
    fs::create_dir_all(&dist)?;
    let tools = Tools::install()?;

    let intel = tools.build("x86_64", &dist)?;
    let environment = wheel::install_built(&intel.wheel)?;
    let trainers = environment.path().join("bin");
    let model = trials::demo(&mut Command::new(&intel.program))?;
    trials::study(|| trials::beside(&trainers.join("fedferry"), &trainers))?;
    try_with_oldest_glibc(&intel, &model)?;

    let arm = tools.build("aarch64", &dist)?;
    try_under_qemu(&arm, &model)?;

    try_source(&wheels::source_distribution(&intel.wheel, &dist)?)?;
    crates::package_and_try(&dist, &trainers)?;
    eprintln!("all that a release ships is in {}", dist.display());
    Ok(())
}

/// In a root that has nothing of this machine's. The demo must give this `model`.
fn try_with_oldest_glibc(built: &Built, model: &[u8]) -> Result<()> {
    let linux = other_linux::with_glibc(wheels::GLIBC, &built.wheel)?;
    fs::copy(&built.program, linux.path().join("bin/fedferry"))?;
    let within = |program: &str| other_linux::command_in(linux.path(), program);
    let version = output(
        within("python3").args(["-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"]),
    )?;
    ensure!(
        version.trim().ends_with(wheels::GLIBC),
        "the root has {version}"
    );
    for program in ["/bin/fedferry", &format!("{}/fedferry", other_linux::BIN)] {
        trials::study(|| within(program))?;
        ensure!(
            trials::demo(&mut within(program))? == model,
            "the demo gives other bytes with {version}"
        );
    }
    eprintln!(
        "the program and the wheel run a study with {}",
        version.trim()
    );
    Ok(())
}

/// The program starts itself for each site and trainer, so in a namespace of its own the kernel hands such files to qemu.
fn try_under_qemu(built: &Built, model: &[u8]) -> Result<()> {
    let mut emulated = other_linux::emulating_aarch64(&built.program);
    emulated.env("QEMU_LD_PREFIX", ARM_LIBRARIES);
    ensure!(
        trials::demo(&mut emulated)? == model,
        "the demo gives other bytes on aarch64"
    );
    eprintln!("the demo gives the same bytes on aarch64");
    Ok(())
}

fn try_source(archive: &Path) -> Result<()> {
    let environment = tempfile::tempdir()?;
    run(Command::new("python3")
        .args(["-m", "venv"])
        .arg(environment.path()))?;
    let bin = environment.path().join("bin");
    let mut pip = Command::new(bin.join("pip"));
    pip.args([
        "install",
        "--quiet",
        "--no-cache-dir",
        "--config-settings",
        "profile=quick",
    ]);
    run(without_package_variables(pip.arg(archive)))?;
    trials::study(|| trials::beside(&bin.join("fedferry"), &bin))?;
    eprintln!("the source distribution installs, and runs a study");
    Ok(())
}
