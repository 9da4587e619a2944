//! The lints and tests that every change must pass.

use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use xtask::{cargo, keeping_bytecode, output, peers, python, root, run, target};

use crate::wheel::{self, Installed};
use crate::{alone, circles, failures, release};

pub(crate) const TEST: &str = "test --locked --workspace --exclude fedferry-python --all-features";
/// More than a small machine has cores, since the tests often wait for other processes.
const TEST_THREADS: u32 = 6;

/// Whether system packages may be installed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Install {
    Allowed,
    Forbidden,
}

impl Install {
    pub(crate) fn by_environment() -> Self {
        match std::env::var("CI").as_deref() {
            Ok("true") => Self::Allowed,
            _ => Self::Forbidden,
        }
    }
}

/// The tests often wait for other processes, so the rest runs meanwhile. The wheel's build replaces the program, and
/// so comes between the tests in Rust and those in Python.
pub(crate) fn all(install: Install) -> Result<()> {
    build_tests(install)?;
    side_by_side(test_rust, run_lints)?;
    test_installed()
}

pub(crate) fn lint() -> Result<()> {
    side_by_side(install_python, run_lints)
}

pub(crate) fn test(install: Install) -> Result<()> {
    build_tests(install)?;
    test_rust()?;
    test_installed()
}

fn install_python() -> Result<()> {
    timed("installing the Python tools", python).map(drop)
}

/// Each program that the tests need, under any of its names, and its package in Debian.
const PROGRAMS: [(&[&str], &str); 6] = [
    (&["chromium", "chromium-browser"], "chromium"),
    (&["openssl"], "openssl"),
    (&["bwrap"], "bubblewrap"),
    (&["sbatch"], "slurm-client"),
    (&["/usr/sbin/slurmctld"], "slurmctld"),
    (&["/usr/sbin/slurmd"], "slurmd"),
];

/// The packages of those that are not in the folders of `path`. It fails if there are any that may not be installed.
fn packages_to_install(path: &OsStr, install: Install) -> Result<String> {
    let is_there =
        |name: &&str| std::env::split_paths(path).any(|folder| folder.join(name).exists());
    let missing = PROGRAMS
        .iter()
        .filter(|(names, _)| !names.iter().any(is_there));
    let packages = missing
        .map(|(_, package)| *package)
        .collect::<Vec<_>>()
        .join(" ");
    ensure!(
        packages.is_empty() || install == Install::Allowed,
        "the tests need the system packages {packages}; install those, or add --install to have that done with apt"
    );
    Ok(packages)
}

fn install_packages(packages: &str) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let as_root = if output(Command::new("id").arg("-u"))?.trim() == "0" {
        "env"
    } else {
        "sudo"
    };
    let apt = |arguments: &str| {
        output(
            Command::new(as_root)
                .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"])
                .args(arguments.split(' ')),
        )
    };
    let installed = apt("update")
        .and_then(|_| apt(&format!("install --yes --no-install-recommends {packages}")));
    installed
        .map(drop)
        .with_context(|| format!("the tests need {packages}; install that"))
}

pub(crate) fn build_tests(install: Install) -> Result<()> {
    let packages = packages_to_install(&std::env::var_os("PATH").unwrap_or_default(), install)?;
    let build = || run(&mut cargo(&format!("{TEST} --no-run")));
    let install = || {
        install_python().and_then(|()| timed("installing programs", || install_packages(&packages)))
    };
    side_by_side(install, || timed("building the tests", build))
}

fn test_rust() -> Result<()> {
    let arguments = format!("{TEST} --no-fail-fast -- --test-threads {TEST_THREADS}");
    timed("the Rust tests", || {
        failures::run_tests(&mut cargo(&arguments))
    })?;
    timed("the examples", alone::run_examples)
}

fn test_installed() -> Result<()> {
    let installed = timed("the wheel", Installed::new)?;
    let pytest = |what, folder: &Path| timed(what, || run(&mut installed.pytest(folder)?));
    side_by_side(
        || pytest("the tests with NVFlare", &peers()),
        || pytest("the package's tests", &wheel::package()),
    )
}

fn run_lints() -> Result<()> {
    for (tool, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(&mut cargo(&format!("{tool} --version"))).is_err() {
            run(Command::new("rustup").args(["component", "add", component]))?;
        }
    }
    run(&mut cargo("fmt --all --check"))?;
    circles::check()?;
    alone::check_layers()?;
    alone::check_linux()?;
    let clippy = "clippy --locked --workspace --all-features --all-targets -- --deny warnings";
    timed("clippy", || run(&mut cargo(clippy)))?;
    timed("no features", alone::check_without_features)?;
    timed("rustdoc", release::document)?;
    timed("ruff and mypy", || {
        let template = root().join("crates/fedferry-node/src/commands/template");
        lint_python(&peers(), &peers())?;
        lint_python(&wheel::package(), &wheel::package())?;
        lint_python(&template, &wheel::package())?;
        lint_python(
            &root().join("crates/fedferry-site/src/native"),
            &wheel::package(),
        )
    })
}

/// Lints `folder` by the settings of `project`.
fn lint_python(folder: &Path, project: &Path) -> Result<()> {
    for tool in [
        "ruff format --check --no-cache --config",
        "ruff check --no-cache --config",
        "mypy --config-file",
    ] {
        let mut command = Command::new(python()?);
        command
            .arg("-m")
            .args(tool.split(' '))
            .arg(project.join("pyproject.toml"))
            .arg(".")
            .current_dir(folder)
            .env("MYPY_CACHE_DIR", target().join("mypy"))
            .env("MYPYPATH", wheel::package().join("python"));
        run(keeping_bytecode(&mut command))?;
    }
    Ok(())
}

fn timed<T>(what: &str, step: impl FnOnce() -> Result<T>) -> Result<T> {
    let began = Instant::now();
    let outcome = step();
    let verdict = if outcome.is_ok() { "done" } else { "FAILED" };
    eprintln!("== {what}: {verdict} after {:.0?}", began.elapsed());
    outcome
}

/// Runs both to their end, and fails if either does.
fn side_by_side(
    first: impl FnOnce() -> Result<()> + Send,
    second: impl FnOnce() -> Result<()>,
) -> Result<()> {
    thread::scope(|scope| {
        let first = scope.spawn(first);
        let second = second();
        let first = first.join().map_err(|_| anyhow!("a step has panicked"))?;
        match (first, second) {
            (Err(first), Err(second)) => Err(anyhow!("{first:#}\n{second:#}")),
            (first, second) => first.and(second),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_package_is_named_and_installed_only_if_that_is_allowed() {
        let nowhere = OsStr::new("/nowhere");
        let error = packages_to_install(nowhere, Install::Forbidden)
            .unwrap_err()
            .to_string();
        assert!(
            error.contains("chromium") && error.contains("--install"),
            "{error}"
        );
        assert!(
            packages_to_install(nowhere, Install::Allowed)
                .unwrap()
                .starts_with("chromium")
        );
    }
}
