//! The packages for cargo, and the two ways to install the program with that.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use xtask::{cargo, root, run, target};

use super::trials;
use crate::alone::{LIBRARIES, PARTS};

const PROGRAM: &str = "fedferry-node";

/// `trainers` has the programs of a Python environment with the wheel.
pub(super) fn package_and_try(dist: &Path, trainers: &Path) -> Result<()> {
    let elsewhere = tempfile::tempdir()?;
    _ = fs::remove_dir_all(target().join("package"));
    run(&mut cargo(
        "package --locked --no-verify --registry crates-io",
    ))?;
    for file in target().join("package").read_dir()?.flatten() {
        if file.path().extension() == Some("crate".as_ref()) {
            fs::copy(file.path(), dist.join(file.file_name()))?;
        }
    }
    let mut from_packages = install(elsewhere.path(), "from-packages");
    for name in LIBRARIES.into_iter().chain(PARTS).chain([PROGRAM]) {
        let package = format!("{name}-{}", env!("CARGO_PKG_VERSION"));
        run(Command::new("tar")
            .arg("-xzf")
            .arg(dist.join(format!("{package}.crate")))
            .current_dir(&elsewhere))?;
        let path = elsewhere.path().join(package);
        match name {
            PROGRAM => from_packages.arg("--path").arg(path),
            "fedferry" => continue, // the program does not use the facade
            // In place of the registry, which does not have this version yet.
            _ => from_packages.arg(format!("--config=patch.crates-io.{name}.path={path:?}")),
        };
    }
    run(&mut from_packages)?;
    try_installed(&elsewhere.path().join("from-packages"), trainers)?;

    let url = format!("file://{}", root().display());
    run(install(elsewhere.path(), "from-git").args(["--locked", "--git", &url, PROGRAM]))?;
    try_installed(&elsewhere.path().join("from-git"), trainers)
}

/// It builds afresh, since cargo would take an earlier commit's build for that of a git URL's latest.
fn install(within: &Path, name: &str) -> Command {
    let mut command = cargo("install --quiet --debug --root");
    command
        .arg(within.join(name))
        .arg("--target-dir")
        .arg(within.join("build"))
        .current_dir(within);
    command
}

fn try_installed(installed: &Path, trainers: &Path) -> Result<()> {
    let program = installed.join("bin/fedferry");
    trials::demo(&mut Command::new(&program))?;
    trials::study(|| trials::beside(&program, trainers))?;
    eprintln!("the demo and a study work from {}", installed.display());
    Ok(())
}
