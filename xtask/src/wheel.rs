//! The Python package, built and installed as a user would.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use xtask::{keeping_bytecode, python, root, run, target, without_package_variables};

pub(crate) fn package() -> PathBuf {
    root().join("crates/fedferry-python")
}

/// Builds the wheel with a cargo profile, into a folder that holds no other.
pub(crate) fn build(profile: &str, folder: &Path) -> Result<PathBuf> {
    eprintln!("building the wheel");
    let mut pip = Command::new(python()?);
    pip.args([
        "-B",
        "-m",
        "pip",
        "wheel",
        "--quiet",
        "--no-deps",
        "--config-settings",
        &format!("profile={profile}"),
    ]);
    run(without_package_variables(
        pip.arg("--wheel-dir").arg(folder).arg(package()),
    ))?;
    let mut files = folder.read_dir()?.flatten().map(|entry| entry.path());
    files
        .find(|path| path.extension().is_some_and(|ending| ending == "whl"))
        .context("pip made no wheel")
}

/// A clean environment outside the checkout, with the wheel and only what that needs.
pub(crate) fn install(profile: &str) -> Result<TempDir> {
    let wheels = tempfile::tempdir()?;
    install_built(&build(profile, wheels.path())?)
}

pub(crate) fn install_built(wheel: &Path) -> Result<TempDir> {
    let environment = tempfile::tempdir()?;
    run(Command::new("python3")
        .args(["-m", "venv"])
        .arg(environment.path()))?;
    run(Command::new(environment.path().join("bin/pip"))
        .args(["install", "--quiet"])
        .arg(wheel))?;
    Ok(environment)
}

/// What the Python tests use: the installed wheel, the program and the example trainer.
pub(crate) struct Installed {
    environment: TempDir,
    programs: TempDir,
}

impl Installed {
    /// The program and its example must have been built.
    pub(crate) fn new() -> Result<Self> {
        // A copy, since later builds replace them.
        let programs = tempfile::tempdir()?;
        std::fs::create_dir(programs.path().join("examples"))?;
        for name in ["fedferry", "examples/add_trainer", "examples/study_trainer"] {
            std::fs::copy(
                target().join("debug").join(name),
                programs.path().join(name),
            )?;
        }
        Ok(Self {
            environment: install("dev")?,
            programs,
        })
    }

    /// The command that runs the tests in `folder`.
    pub(crate) fn pytest(&self, folder: &Path) -> Result<Command> {
        let mut pytest = Command::new(python()?);
        // They mostly wait, so three run at a time.
        keeping_bytecode(&mut pytest)
            .args([
                "-B",
                "-m",
                "pytest",
                "--numprocesses",
                "3",
                "--durations",
                "5",
            ])
            .current_dir(folder)
            .env("FEDFERRY", self.programs.path().join("fedferry"))
            .env("FEDFERRY_VENV", self.environment.path());
        Ok(pytest)
    }
}
