//! Checks that each library is worth depending on alone.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use toml::Table;
use xtask::{cargo, output, root, run, target};

pub(crate) const LIBRARIES: [&str; 8] = [
    "fedferry-core",
    "fedferry-resource",
    "fedferry-pipe",
    "fedferry-admin",
    "fedferry-tensor",
    "fedferry-net",
    "fedferry-stats",
    "fedferry",
];

/// Each example, and what a user's project needs for it: one crate of ours with any feature, and other crates.
const EXAMPLES: [(&str, &str, &str); 12] = [
    ("fedferry-core/examples/stream.rs", "fedferry-core", ""),
    (
        "fedferry-resource/examples/seats.rs",
        "fedferry-resource",
        "",
    ),
    ("fedferry-pipe/examples/curves.rs", "fedferry-pipe", ""),
    ("fedferry-admin/examples/site.rs", "fedferry-admin", ""),
    ("fedferry-admin/examples/review.rs", "fedferry-admin", ""),
    ("fedferry-tensor/examples/mean.rs", "fedferry-tensor", ""),
    (
        "fedferry-tensor/examples/optimize.rs",
        "fedferry-tensor",
        r#"tempfile = "3""#,
    ),
    (
        "fedferry-tensor/examples/secure.rs",
        "fedferry-tensor/masks",
        "",
    ),
    ("fedferry-net/examples/upload.rs", "fedferry-net", TOKIO),
    (
        "fedferry-tensor/examples/receive.rs",
        "fedferry-tensor/net",
        TOKIO,
    ),
    (
        "fedferry-stats/examples/regression.rs",
        "fedferry-stats",
        "",
    ),
    ("fedferry/examples/together.rs", "fedferry", ""),
];
const TOKIO: &str = r#"tokio = { version = "1", features = ["macros", "rt"] }"#;

fn folder(name: &str) -> PathBuf {
    root().join("crates").join(name)
}

/// The crates of the program but its command line.
pub(crate) const PARTS: [&str; 4] = [
    "fedferry-job",
    "fedferry-launch",
    "fedferry-site",
    "fedferry-coordinator",
];

const NETWORK: &[&str] = &["tokio", "rustls", "fedferry-net"];

/// Each crate with its features, and how the names of crates begin that it must not depend on. Someone who depends on a
/// library must not get the network with it, and the two sides know neither each other nor the terminal.
const LAYERS: [(&str, &str, &[&str]); 8] = [
    ("core", "--all-features", NETWORK),
    (
        "resource",
        "--all-features",
        &["tokio", "rustls", "fedferry"],
    ),
    ("stats", "--all-features", &["tokio", "rustls", "fedferry"]),
    ("pipe", "--all-features", NETWORK),
    ("admin", "--all-features", NETWORK),
    ("tensor", "--no-default-features", NETWORK),
    (
        "site",
        "--all-features",
        &[
            "fedferry-coordinator",
            "clap",
            "indicatif",
            "tracing-subscriber",
        ],
    ),
    (
        "coordinator",
        "--all-features",
        &["fedferry-site", "clap", "indicatif", "tracing-subscriber"],
    ),
];

pub(crate) fn check_layers() -> Result<()> {
    for (name, features, forbidden) in LAYERS {
        let tree = output(&mut cargo(&format!(
            "tree --locked {features} --edges normal --prefix none -p fedferry-{name}"
        )))?;
        let is_forbidden = |used: &&str| forbidden.iter().any(|start| used.starts_with(start));
        if let Some(used) = tree.lines().skip(1).find(is_forbidden) {
            bail!("fedferry-{name} must not depend on {used}; see docs/dev/architecture.md");
        }
    }
    Ok(())
}

/// A port to another system should find all that it must replace in each crate's `linux.rs`.
pub(crate) fn check_linux() -> Result<()> {
    let mut folders: Vec<_> = folder("")
        .read_dir()?
        .flatten()
        .map(|entry| entry.path().join("src"))
        .collect();
    while let Some(folder) = folders.pop() {
        for path in folder.read_dir()?.flatten().map(|entry| entry.path()) {
            if path.is_dir() {
                folders.push(path);
            } else if path.extension() == Some("rs".as_ref()) && !path.ends_with("linux.rs") {
                let source = fs::read_to_string(&path)?;
                if let Some(word) = ["target_os", "\"/proc"]
                    .iter()
                    .find(|word| source.contains(**word))
                {
                    bail!(
                        "{} uses {word}; move that to its crate's linux.rs",
                        path.display()
                    );
                }
            }
        }
    }
    Ok(())
}

/// The checks that build the libraries many times over.
pub(crate) fn check_all() -> Result<()> {
    check_features()?;
    run_examples_alone(&folder(""), &EXAMPLES)
}

/// Runs the examples of the workspace `earlier` with today's libraries.
pub(crate) fn run_earlier_examples(earlier: &Path) -> Result<()> {
    let crates = earlier.join("crates");
    let mut examples = EXAMPLES.to_vec();
    examples.retain(|(example, ..)| crates.join(example).exists());
    ensure!(
        !examples.is_empty(),
        "{} has no examples",
        earlier.display()
    );
    run_examples_alone(&crates, &examples)
}

/// A sample of [`check_all`]: the libraries whose features hold the most code, without them.
pub(crate) fn check_without_features() -> Result<()> {
    run(&mut cargo(
        "clippy --locked --quiet -p fedferry-tensor -p fedferry-resource --no-default-features -- --deny warnings",
    ))
}

/// Runs each example as the tests' build has left it.
pub(crate) fn run_examples() -> Result<()> {
    for (example, ..) in EXAMPLES {
        let name = Path::new(example)
            .file_stem()
            .context("an example has no name")?;
        let project = tempfile::tempdir()?;
        output(Command::new(target().join("debug/examples").join(name)).current_dir(&project))?;
    }
    Ok(())
}

/// Builds each library with no feature, and with each one alone.
fn check_features() -> Result<()> {
    for name in LIBRARIES {
        let manifest: Table = fs::read_to_string(folder(name).join("Cargo.toml"))?.parse()?;
        let features = manifest
            .get("features")
            .and_then(|features| features.as_table());
        for feature in features
            .into_iter()
            .flat_map(Table::keys)
            .map(String::as_str)
            .chain([""])
        {
            let only = format!("-p {name} --no-default-features --features={feature}");
            run(&mut cargo(&format!(
                "clippy --locked --quiet {only} -- --deny warnings"
            )))?;
        }
    }
    Ok(())
}

/// Runs each example as a project of its own, outside the workspace.
fn run_examples_alone(crates: &Path, examples: &[(&str, &str, &str)]) -> Result<()> {
    let workspace = fs::read_to_string(root().join("Cargo.toml"))?;
    // With the workspace's profiles and lock file, most of what it has built serves again.
    let profiles = &workspace[workspace.find("[profile.dev]").context("no profile")?..];
    for &(example, ours, others) in examples {
        let (name, features) = ours
            .split_once('/')
            .map_or((ours, vec![]), |(name, feature)| (name, vec![feature]));
        let (project, ours) = (
            tempfile::tempdir()?,
            format!(
                "{name} = {{ path = {:?}, features = {features:?} }}\n",
                folder(name)
            ),
        );
        let package = "[package]\nname = 'alone'\nedition = '2024'\n[[bin]]\nname = 'alone'\npath = 'main.rs'";
        fs::write(
            project.path().join("Cargo.toml"),
            format!("{package}\n[dependencies]\n{ours}{others}\n{profiles}"),
        )?;
        fs::copy(root().join("Cargo.lock"), project.path().join("Cargo.lock"))?;
        fs::copy(crates.join(example), project.path().join("main.rs"))?;
        eprint!("{example}: ");
        output(
            cargo("run --quiet --offline")
                .current_dir(&project)
                .env("CARGO_TARGET_DIR", target()),
        )?;
    }
    Ok(())
}
