//! What a release ships, and the three ways to install the program.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value as Json;
use xtask::{cargo, output, root, run, target};

use crate::alone::{LIBRARIES, PARTS};
use crate::wheel;

const PROGRAM: &str = "fedferry-node";

pub(crate) fn build_and_try() -> Result<()> {
    let (dist, elsewhere) = (target().join("shipped"), tempfile::tempdir()?);
    _ = fs::remove_dir_all(&dist); // an earlier run's
    fs::create_dir_all(&dist)?;
    let environment = wheel::install_built(&wheel::build("dist", &dist)?)?;
    fs::copy(
        environment.path().join("bin/fedferry"),
        dist.join("fedferry"),
    )?;
    let trainers = environment.path();
    try_installed(environment.path(), trainers)?;

    // It refuses uncommitted changes, so all three ways install the same code.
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
    try_installed(&elsewhere.path().join("from-git"), trainers)?;
    eprintln!(
        "the program, the packages and the wheel are in {}",
        dist.display()
    );
    Ok(())
}

/// It builds afresh, since cargo would take an earlier commit's build for that of a git URL's latest.
fn install(within: &Path, name: &str) -> Command {
    let mut command = cargo("install --quiet --root");
    command
        .arg(within.join(name))
        .arg("--target-dir")
        .arg(within.join("build"))
        .current_dir(within);
    command
}

/// `trainers` is the Python environment that has the wheel.
fn try_installed(installed: &Path, trainers: &Path) -> Result<()> {
    try_demo(installed)?;
    try_study(installed, trainers)?;
    eprintln!("the demo and a study work from {}", installed.display());
    Ok(())
}

/// A job with a Python trainer, an optimiser, evaluation and secure aggregation.
fn try_study(installed: &Path, trainers: &Path) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let fedferry = |arguments: &str| {
        output(
            Command::new(installed.join("bin/fedferry"))
                .args(["--json", "--log-level=warning"])
                .args(arguments.split(' '))
                .env("PATH", trainers.join("bin"))
                .current_dir(&folder),
        )
    };
    fedferry("new study")?;
    let printed = fedferry(
        "run study/job.toml --set=sites=['a','b','c'] --set=strategy.name=fedavgm \
         --set=strategy.momentum=0.1 --set=secure_aggregation.range=16",
    )?;
    let result: Json = serde_json::from_str(&printed)?;
    // The made-up data's noise alone gives a loss of 0.01, and the first model has one above 100.
    ensure!(
        result["best"]["value"]
            .as_f64()
            .is_some_and(|loss| loss < 0.1),
        "the study has not learnt:\n{printed}"
    );
    Ok(())
}

fn try_demo(installed: &Path) -> Result<()> {
    let printed = output(
        Command::new(installed.join("bin/fedferry"))
            .args(["demo", "--log-level=warning"])
            .current_dir(installed),
    )?;
    let expected = fs::read_to_string(root().join("docs/demo.svg"))?;
    let together = printed.lines().find(|line| line.contains("together"));
    ensure!(
        together.is_some_and(|line| expected.contains(line)),
        "the demo does not end as in the README:\n{printed}"
    );

    Ok(())
}
