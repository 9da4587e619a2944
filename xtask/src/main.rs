//! `cargo xtask lint | test | bench [MODEL] | ci`

mod alone;

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, bail};
use xtask::{cargo, output, peers, python, run, target};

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

fn lint() -> Result<()> {
    for (tool, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if output(&mut cargo(&format!("{tool} --version"))).is_err() {
            run(Command::new("rustup").args(["component", "add", component]))?;
        }
    }
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --locked --workspace --all-features --all-targets -- --deny warnings"))?;
    alone::check_features()?;
    run(cargo("doc --locked --workspace --all-features --no-deps").env("RUSTDOCFLAGS", "--deny warnings"))?;
    alone::check_layers()?;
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

fn test() -> Result<()> {
    python()?;
    run(&mut cargo("test --locked --workspace --all-features --no-fail-fast"))?;
    alone::run_examples()?;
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
    run(&mut cargo("bench --locked --workspace --exclude fedferry-node --bench *"))
}

fn download_gpt2() -> Result<PathBuf> {
    let script =
        "import huggingface_hub as hub; print(hub.hf_hub_download('openai-community/gpt2', 'model.safetensors'))";
    let path = output(Command::new(python()?).args(["-c", script]));
    Ok(path.context("cannot download GPT-2; name a safetensors file instead: cargo xtask bench MODEL")?.trim().into())
}
