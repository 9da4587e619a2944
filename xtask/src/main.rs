//! `cargo xtask lint | test | bench [MODEL] | ci`

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use xtask::{peers, python, root, run, target};

const USAGE: &str = "usage: cargo xtask lint | test | bench [MODEL] | ci";

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["lint"] => lint(),
        ["test"] => test(),
        ["bench"] => bench(download_gpt2()?),
        ["bench", model] => bench(std::path::absolute(model)?),
        ["ci"] => lint().and_then(|()| test()),
        _ => bail!(USAGE),
    }
}

fn cargo(arguments: &str) -> Command {
    eprintln!("cargo {arguments}");
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(arguments.split(' ')).current_dir(root());
    // `cargo run` sets these for xtask itself, and build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command
}

fn output(command: &mut Command) -> Result<String> {
    let output =
        command.stderr(std::process::Stdio::inherit()).output().with_context(|| format!("cannot start {command:?}"))?;
    ensure!(output.status.success(), "{command:?} failed: {}", output.status);
    Ok(String::from_utf8(output.stdout)?)
}

fn lint() -> Result<()> {
    for (tool, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(&mut cargo(&format!("{tool} --version"))).is_err() {
            run(Command::new("rustup").args(["component", "add", component]))?;
        }
    }
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --locked --workspace --all-features --all-targets -- --deny warnings"))?;
    run(&mut cargo("clippy --locked --package fedferry-tensor -- --deny warnings"))?;
    run(cargo("doc --locked --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "--deny warnings"))?;
    check_layers()?;
    for tool in ["ruff format --check --no-cache .", "ruff check --no-cache .", "mypy ."] {
        eprintln!("{tool}");
        run(Command::new(python()?)
            .arg("-m")
            .args(tool.split(' '))
            .current_dir(peers())
            .env("MYPY_CACHE_DIR", target().join("mypy")))?;
    }
    Ok(())
}

/// Someone who depends on one of these crates alone must not get the network with it.
fn check_layers() -> Result<()> {
    for name in ["core", "resource", "pipe", "admin", "tensor"] {
        let tree =
            output(&mut cargo(&format!("tree --locked --edges normal --prefix none --package fedferry-{name}")))?;
        let forbidden = |used: &&str| {
            ["tokio", "rustls", "fedferry-net"].contains(used) || (name == "resource" && used.starts_with("fedferry"))
        };
        if let Some(used) = tree.lines().skip(1).filter_map(|line| line.split(' ').next()).find(forbidden) {
            bail!("fedferry-{name} must not depend on {used}; see docs/architecture.md");
        }
    }
    Ok(())
}

fn test() -> Result<()> {
    python()?;
    run(&mut cargo("test --locked --workspace --all-features --no-fail-fast"))?;
    // These use the program and the example that `cargo test` has built. They mostly wait, so three run at a time.
    eprintln!("pytest");
    run(Command::new(python()?)
        .args(["-B", "-m", "pytest", "--numprocesses", "3"])
        .current_dir(peers())
        .env("FEDFERRY", target().join("debug/fedferry")))
}

fn bench(model: PathBuf) -> Result<()> {
    run(&mut cargo("build --locked --release --package fedferry-node --example add_trainer"))?;
    run(cargo("bench --locked --package fedferry-node --bench model").env("FEDFERRY_BENCH_MODEL", model))?;
    run(&mut cargo("bench --locked --package fedferry-core --bench codec"))
}

fn download_gpt2() -> Result<PathBuf> {
    let script =
        "import huggingface_hub as hub; print(hub.hf_hub_download('openai-community/gpt2', 'model.safetensors'))";
    let path = output(Command::new(python()?).args(["-c", script]));
    Ok(path.context("cannot download GPT-2; name a safetensors file instead: cargo xtask bench MODEL")?.trim().into())
}
