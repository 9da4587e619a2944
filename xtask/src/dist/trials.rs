//! What every way of installing the program must be able to do.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value as Json;
use xtask::{output, root};

/// The `program`, with only the Python in the folder `trainers` to be found.
pub(super) fn beside(program: &Path, trainers: &Path) -> Command {
    let mut command = Command::new(program);
    command.env("PATH", trainers);
    command
}

/// A job with a Python trainer, an optimiser, evaluation and secure aggregation.
pub(super) fn study(program: impl Fn() -> Command) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let fedferry = |arguments: &str| {
        output(
            program()
                .args(["--json", "--log-level=warning"])
                .args(arguments.split(' '))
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

/// Returns the file of its model.
pub(super) fn demo(program: &mut Command) -> Result<Vec<u8>> {
    let folder = tempfile::tempdir()?;
    program.args(["demo", "--log-level=warning", "--out", "out"]);
    let printed = output(program.current_dir(&folder))?;
    let expected = fs::read_to_string(root().join("docs/demo.svg"))?;
    let together = printed.lines().find(|line| line.contains("together"));
    ensure!(
        together.is_some_and(|line| expected.contains(line)),
        "the demo does not end as in the README:\n{printed}"
    );
    Ok(fs::read(folder.path().join("out/model.safetensors"))?)
}
