//! The Python package, built and installed as a user would.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use xtask::{python, root, run, without_package_variables};

pub(crate) fn package() -> PathBuf {
    root().join("crates/fedferry-python")
}

/// Builds the wheel with a cargo profile, into a folder that holds no other.
pub(crate) fn build(profile: &str, folder: &Path) -> Result<PathBuf> {
    eprintln!("building the wheel");
    let mut pip = Command::new(python()?);
    pip.args(["-B", "-m", "pip", "wheel", "--quiet", "--no-deps", "--config-settings", &format!("profile={profile}")]);
    run(without_package_variables(pip.arg("--wheel-dir").arg(folder).arg(package())))?;
    let mut files = folder.read_dir()?.flatten().map(|entry| entry.path());
    files.find(|path| path.extension().is_some_and(|ending| ending == "whl")).context("pip made no wheel")
}

/// A clean environment outside the checkout, with the wheel and only what that needs.
pub(crate) fn install(profile: &str) -> Result<TempDir> {
    let (wheels, environment) = (tempfile::tempdir()?, tempfile::tempdir()?);
    let wheel = build(profile, wheels.path())?;
    run(Command::new("python3").args(["-m", "venv"]).arg(environment.path()))?;
    run(Command::new(environment.path().join("bin/pip")).args(["install", "--quiet"]).arg(wheel))?;
    Ok(environment)
}
