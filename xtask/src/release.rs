//! Checks that are too slow for CI, or that need the release before.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;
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
    let release = Release::unpack(commit)?;
    check_interfaces(&release)?;
    alone::run_earlier_examples(&release.source)?;
    run(&mut cargo(
        "build --locked --package fedferry-node --bins --examples",
    ))?;
    let earlier = release.build()?;
    let installed = Installed::new()?;
    let mut pytest = installed.pytest(&peers())?;
    run(pytest
        .args(["-m", "download or earlier_release"])
        .env("FEDFERRY_EARLIER", earlier))
}

/// An earlier release, under the target folder.
struct Release {
    source: PathBuf,
    built: PathBuf,
}

impl Release {
    fn unpack(commit: &str) -> Result<Self> {
        let git =
            |arguments: &[&str]| output(Command::new("git").args(arguments).current_dir(root()));
        let hash = git(&["rev-parse", "--verify", &format!("{commit}^{{commit}}")])?;
        let built = target().join("releases").join(hash.trim());
        let source = built.join("source");
        let archive = built.join("source.tar");
        fs::create_dir_all(&source)?;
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
        Ok(Self { source, built })
    }

    /// Builds its program and its example trainer, and returns the folder that has them.
    fn build(&self) -> Result<PathBuf> {
        let mut build = cargo("build --locked --package fedferry-node --bins --examples");
        run(build
            .current_dir(&self.source)
            .env("CARGO_TARGET_DIR", &self.built))?;
        Ok(self.built.join("debug"))
    }
}

/// Nothing may break that the changelog does not name, whatever the version numbers would allow.
fn check_interfaces(release: &Release) -> Result<()> {
    let before = describe_interfaces(&release.source)?;
    let now = describe_interfaces(root())?;
    let changelog = fs::read_to_string(root().join("CHANGELOG.md"))?;
    for name in LIBRARIES {
        let file = format!("{}.json", name.replace('-', "_"));
        if !before.path().join(&file).exists() {
            eprintln!("{name} is new since that release, so it has nothing to break");
            continue;
        }
        let mut semver = tool("cargo-semver-checks", "0.51")?;
        semver.args(["semver-checks", "--release-type", "minor"]);
        semver
            .arg("--baseline-rustdoc")
            .arg(before.path().join(&file));
        let checked = semver
            .arg("--current-rustdoc")
            .arg(now.path().join(&file))
            .output()?;
        let report = String::from_utf8_lossy(&checked.stdout);
        ensure!(
            checked.status.success() || are_all_named(&report, &changelog),
            "{name} has changed in a way that CHANGELOG.md has no upgrade step for:\n{report}{}",
            String::from_utf8_lossy(&checked.stderr)
        );
    }
    Ok(())
}

/// Whether a `report` of cargo-semver-checks lists anything, and each of its items is named in the `changelog`.
fn are_all_named(report: &str, changelog: &str) -> bool {
    let is_word = |char: char| char.is_alphanumeric() || char == '_';
    let quoted = changelog.split('`').skip(1).step_by(2);
    let named: Vec<_> = quoted
        .flat_map(|text| text.split(|char| !is_word(char)))
        .collect();
    let lists = report.split("Failed in:\n").skip(1);
    let items: Vec<_> = lists
        .flat_map(|list| list.lines().take_while(|line| line.starts_with("  ")))
        .collect();
    let is_named = |item: &&str| {
        // Its name is its last word before those that say where it was.
        let ends = [",", " in ", " of "].map(|place| item.find(place).unwrap_or(item.len()));
        let text = &item[..ends.into_iter().min().unwrap_or_default()];
        text.rsplit(|char| !is_word(char))
            .find(|word| !word.is_empty())
            .is_some_and(|name| named.contains(&name))
    };
    !items.is_empty() && items.iter().all(is_named)
}

/// Rustdoc's JSON for each library, with all its features. cargo-semver-checks would make that without the lock file,
/// and so with dependencies that may no longer resolve or build.
fn describe_interfaces(workspace: &Path) -> Result<TempDir> {
    let built = target().join("interfaces");
    _ = fs::remove_dir_all(built.join("doc")); // the other workspace's
    let mut doc = cargo("doc --locked --lib --all-features --no-deps");
    let is_there = |name: &&&str| workspace.join("crates").join(name).exists();
    let names = LIBRARIES.iter().filter(is_there);
    doc.args(names.map(|name| format!("--package={name}")));
    // As cargo-semver-checks does itself, since the JSON is not stable yet.
    doc.env("RUSTC_BOOTSTRAP", "1");
    doc.env("RUSTDOCFLAGS", "-Zunstable-options --output-format=json --document-private-items --document-hidden-items --cap-lints=allow");
    run(doc.current_dir(workspace).env("CARGO_TARGET_DIR", &built))?;
    let copy = tempfile::tempdir()?;
    for file in built
        .join("doc")
        .read_dir()?
        .flatten()
        .filter(|it| it.path().is_file())
    {
        fs::copy(file.path(), copy.path().join(file.file_name()))?;
    }
    Ok(copy)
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

#[cfg(test)]
mod tests {
    use super::are_all_named;

    #[test]
    fn a_break_passes_only_if_the_changelog_quotes_its_name() {
        let report = "Failed in:
  BUSY in file crates/a/src/message.rs:38

Failed in:
  Trainer::accept_frozen, previously in file crates/b/src/trainer.rs:158
  field model of struct Task, previously in file /b/src/task.rs:25
";
        let changelog = "`header::BUSY`, `Task::model` and `Trainer::accept_frozen` are gone";
        assert!(are_all_named(report, changelog));
        for name in ["BUSY", "model", "accept_frozen"] {
            assert!(!are_all_named(report, &changelog.replace(name, "other")));
        }
        assert!(!are_all_named("the tool has crashed", changelog));
    }
}
