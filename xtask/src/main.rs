//! The workspace's tasks. CONTRIBUTING.md says what each does.

mod alone;
mod checks;
mod circles;
mod containers;
mod dist;
mod failures;
mod fuzz;
mod other_linux;
mod release;
mod wheel;

use std::process::{Command, ExitCode};

use anyhow::{Result, bail};
use xtask::{cargo, peers, python, run, target};

use checks::Install;

const USAGE: &str = "usage: cargo xtask lint | test [--install] | ci [--install] | alone | conformance [CASE...] | bench [SECTION...] | soak | pairs | chaos [RUNS [SEED]] \
    | fuzz [SECONDS [TARGET...]] | containers [--install] | dist | release-check COMMIT";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let Err(error) = run_task(&arguments) else {
        return ExitCode::SUCCESS;
    };
    // Without a backtrace, which would push the cause out of the log's last lines.
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run_task(arguments: &[String]) -> Result<()> {
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["lint"] => checks::lint(),
        ["test"] => checks::test(Install::by_environment()),
        ["test", "--install"] => checks::test(Install::Allowed),
        ["alone"] => alone::check_all(),
        ["bench", ref sections @ ..] => bench(sections),
        ["conformance", ref cases @ ..] => conformance(cases),
        ["soak"] => bench(&["soak", "huge", "tenfold"]),
        ["pairs"] => long_test("pairs", &[("FEDFERRY_PAIRS_EVERY", "1")]),
        ["chaos"] => chaos("500", "0"),
        ["chaos", runs] => chaos(runs, "0"),
        ["chaos", runs, seed] => chaos(runs, seed),
        ["fuzz"] => fuzz::run_targets("180", &[]),
        ["fuzz", seconds, ref targets @ ..] => fuzz::run_targets(seconds, targets),
        ["containers"] => containers::test(Install::by_environment()),
        ["containers", "--install"] => containers::test(Install::Allowed),
        ["dist"] => dist::build_and_try(),
        ["release-check", commit] => release::check(commit),
        ["ci"] => checks::all(Install::by_environment()),
        ["ci", "--install"] => checks::all(Install::Allowed),
        _ => bail!(USAGE),
    }
}

/// Runs the tests with NVFlare that are too long for CI: those whose names hold any of these words, or all.
fn conformance(cases: &[&str]) -> Result<()> {
    run(&mut cargo(
        "build --locked --package fedferry-node --bins --examples",
    ))?;
    let installed = wheel::Installed::new()?;
    xtask::install(
        &python()?,
        &peers().join("tests/conformance/requirements.txt"),
    )?;
    let mut pytest = installed.pytest(&peers())?;
    // One at a time, since the cases share their federations.
    pytest.args([
        "--numprocesses",
        "0",
        "--verbose",
        "-m",
        "conformance or long",
    ]);
    run(pytest.args(["-k", &cases.join(" or ")]))
}

fn chaos(runs: &str, seed: &str) -> Result<()> {
    let choices = [("FEDFERRY_CHAOS_RUNS", runs), ("FEDFERRY_CHAOS_SEED", seed)];
    long_test("chaos", &choices)
}

/// Runs one module of the program's tests in the quick build, with those that need a container.
fn long_test(module: &str, environment: &[(&str, &str)]) -> Result<()> {
    let image = containers::Image::build()?;
    run(&mut cargo(
        "build --locked --profile quick --package fedferry-node --examples",
    ))?;
    // One test at a time, since each runs several federations at once.
    let mut tests = cargo(&format!(
        "test --locked --profile quick --package fedferry-node --test program {module}:: -- --nocapture --include-ignored --test-threads 1"
    ));
    run(image.give_to(&mut tests).envs(environment.iter().copied()))
}

/// Runs the named sections of the benchmark, or its usual ones.
fn bench(sections: &[&str]) -> Result<()> {
    let installed = wheel::install("dist")?;
    run(&mut cargo("build --locked --profile dist --package probe"))?;
    let requirements = peers().join("bench/requirements.txt");
    xtask::install(&python()?, &requirements)?;
    // Flower has an environment of its own, since it and NVFlare want different versions of their libraries.
    let flower = target().join("flower");
    run(Command::new("python3").args(["-m", "venv"]).arg(&flower))?;
    run(Command::new(flower.join("bin/pip"))
        .args(["install", "--quiet", "--requirement"])
        .arg(peers().join("bench/flower_app/requirements.txt")))?;
    let mut bench = Command::new(python()?);
    bench
        .args(["-B", "-m", "bench"])
        .args(sections)
        .current_dir(peers());
    bench
        .env("FEDFERRY", installed.path().join("bin/fedferry"))
        .env("FEDFERRY_TARGET", target());
    run(xtask::keeping_bytecode(&mut bench))
}
