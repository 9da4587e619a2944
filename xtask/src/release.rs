//! Checks that are too slow for CI, or that need the release before.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use xtask::{cargo, output, peers, root, run, target, without_package_variables};

use crate::alone::{self, LIBRARIES};
use crate::wheel::Installed;

pub(crate) fn check(commit: &str) -> Result<()> {
    document()?;
    alone::check_all()?;
    let mut deny = tool("cargo-deny", "0.22.3")?;
    if std::env::var("CARGO_NET_OFFLINE").is_ok_and(|value| value == "true") {
        deny.arg("--offline"); // with the advisories that were fetched last
    }
    run(deny.args(["--locked", "--config", "xtask/deny.toml", "check"]))?;
    // Nothing may break, whatever the version numbers would allow.
    let mut semver = tool("cargo-semver-checks", "0.51")?;
    semver.args([
        "semver-checks",
        "--all-features",
        "--release-type",
        "minor",
        "--baseline-rev",
        commit,
    ]);
    run(semver.args(LIBRARIES.map(|name| format!("--package={name}"))))?;
    run(&mut cargo(
        "build --locked --package fedferry-node --bins --examples",
    ))?;
    let earlier = build_release(commit)?;
    let installed = Installed::new()?;
    let mut pytest = installed.pytest(&peers())?;
    run(pytest
        .args(["-m", "download or earlier_release"])
        .env("FEDFERRY_EARLIER", earlier))
}

/// Builds the program of an earlier release and its example trainer, once, and returns the folder that has them.
fn build_release(commit: &str) -> Result<PathBuf> {
    let git = |arguments: &[&str]| output(Command::new("git").args(arguments).current_dir(root()));
    let hash = git(&["rev-parse", "--verify", &format!("{commit}^{{commit}}")])?;
    let built = target().join("releases").join(hash.trim());
    if !built.join("debug/fedferry").exists() || !built.join("debug/examples/add_trainer").exists()
    {
        let source = tempfile::tempdir()?;
        let archive = source.path().join("source.tar");
        git(&[
            "archive",
            "--output",
            &archive.to_string_lossy(),
            hash.trim(),
        ])?;
        run(Command::new("tar")
            .arg("-xf")
            .arg(&archive)
            .current_dir(&source))?;
        fs::create_dir_all(&built)?;
        let mut build = cargo("build --locked --package fedferry-node --bins --examples");
        run(build.current_dir(&source).env("CARGO_TARGET_DIR", &built))?;
    }
    Ok(built.join("debug"))
}

pub(crate) fn document() -> Result<()> {
    run(cargo("doc --locked --workspace --all-features --no-deps")
        .env("RUSTDOCFLAGS", "--deny warnings"))
}

/// The first call installs it. Unoptimised, it builds in half the time and is still quick enough.
fn tool(name: &str, version: &str) -> Result<Command> {
    let folder = target().join("tools");
    run(cargo(&format!(
        "install --quiet --locked --debug {name}@~{version} --root"
    ))
    .arg(&folder)
    .env("CARGO_PROFILE_DEV_DEBUG", "false"))?;
    let mut command = Command::new(folder.join("bin").join(name));
    without_package_variables(command.current_dir(root()));
    Ok(command)
}
