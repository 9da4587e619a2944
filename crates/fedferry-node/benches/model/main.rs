//! A real model through `send` and `receive` beside a bare TLS copy, and then through a job. Run `cargo xtask bench`.
//!
//! Every result is verified. Files go to `FEDFERRY_BENCH_DIR`, or else to `/dev/shm`, so that no disk sets the pace.

mod bare;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anyhow::{Context, Result, ensure};
use fedferry_tensor::{Dtype, Model};
use serde_json::{Value as Json, json};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fedferry");
const RUNS: usize = 7;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let model = PathBuf::from(env::var_os("FEDFERRY_BENCH_MODEL").context("run this with `cargo xtask bench`")?);
    let parent =
        env::var_os("FEDFERRY_BENCH_DIR").map(PathBuf::from).or_else(|| Path::new("/dev/shm").canonicalize().ok());
    let folder = tempfile::tempdir_in(parent.unwrap_or_else(env::temp_dir))?;
    transfers(&model, folder.path())?;
    job(&model, folder.path())
}

fn fedferry(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(PROGRAM);
    command.arg("--json").args(arguments.split(' ')).current_dir(folder).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Waits for a process, and returns its JSON and its peak resident memory in MiB.
fn finish(mut process: Child) -> Result<(Json, f64)> {
    // Polled, because the figure from `wait` would count what this process held when it forked.
    let (status, mut peak) = (format!("/proc/{}/status", process.id()), f64::NAN);
    while process.try_wait()?.is_none() {
        let text = fs::read_to_string(&status).unwrap_or_default();
        let kib =
            text.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse::<f64>().ok());
        peak = kib.map_or(peak, |kib| kib / 1024.0);
        thread::sleep(Duration::from_millis(5));
    }
    let output = process.wait_with_output()?;
    ensure!(output.status.success(), "fedferry failed: {}", String::from_utf8_lossy(&output.stdout));
    Ok((serde_json::from_slice(&output.stdout)?, peak))
}

/// Returns the sender's whole run time in seconds, and the peak memory of the sender and the receiver.
fn transfer(model: &Path, folder: &Path) -> Result<[f64; 3]> {
    let mut receiver = fedferry(folder, "receive tcp://127.0.0.1:0 --kit kits/server --out copy").spawn()?;
    let mut line = String::new();
    BufReader::new(receiver.stderr.as_mut().context("no log")?).read_line(&mut line)?;
    let url = line.split_once("listening on ").with_context(|| line.clone())?.1.trim();
    let (receiving, began) = (thread::spawn(|| finish(receiver)), Instant::now());
    let (_, sender_peak) = finish(fedferry(folder, "send --kit kits/site-1").arg(model).arg(url).spawn()?)?;
    let seconds = began.elapsed().as_secs_f64();
    Ok([seconds, sender_peak, receiving.join().expect("the waiter panicked")?.1])
}

fn transfers(model: &Path, folder: &Path) -> Result<()> {
    finish(fedferry(folder, "provision kits --server localhost:1 --sites site-1").spawn()?)?;
    let (data, copy) = (fs::read(model)?, folder.join("copy"));
    let (mut bare, mut ours, mut peaks) = (Vec::new(), Vec::new(), [f64::NAN; 2]);
    for _ in 0..RUNS {
        bare.push(bare::copy(&data, &copy)?);
        fs::remove_file(&copy)?;
        let [seconds, sender, receiver] = transfer(model, folder)?;
        ensure!(fs::read(&copy)? == data, "the model did not arrive identical");
        fs::remove_file(&copy)?;
        ours.push(seconds);
        peaks = [peaks[0].max(sender), peaks[1].max(receiver)];
    }
    let megabytes = data.len() as f64 / 1e6;
    println!("{megabytes:.0} MB over TLS on loopback, hashed on both ends; median of {RUNS} (slowest to fastest)");
    let [bare, ours] = [("bare copy", bare), ("send and receive", ours)].map(|(name, mut seconds)| {
        seconds.sort_by(f64::total_cmp);
        let [fastest, median, slowest] = [0, RUNS / 2, RUNS - 1].map(|index| megabytes / seconds[index]);
        println!("  {name:18} {median:5.0} MB/s ({slowest:.0} to {fastest:.0})");
        median
    });
    println!("  ratio              {:5.2}", ours / bare);
    println!("  peak resident      {:.0} MiB to send, {:.0} MiB to receive", peaks[0], peaks[1]);
    Ok(())
}

fn job(model: &Path, folder: &Path) -> Result<()> {
    let (trainer, path) = (json!(Path::new(PROGRAM).with_file_name("examples/add_trainer")), json!(model));
    let job =
        format!("name = 'add'\nmodel = {path}\nrounds = {ROUNDS}\nsites = ['site-1', 'site-2']\ntrainer = [{trainer}]");
    fs::write(folder.join("job.toml"), job)?;
    let (result, peak) = finish(fedferry(folder, "run job.toml --out out").spawn()?)?;

    let (start, end) = (Model::open(model)?, Model::open(&folder.join("out/model.safetensors"))?);
    let round = |x: f32| ((f64::from(x + 1.0) + 2.0 * f64::from(x + 2.0)) / 3.0) as f32;
    for tensor in start.layout().tensors() {
        let mut expected = start.read(&tensor.name)?;
        for value in expected.as_chunks_mut().0.iter_mut().filter(|_| tensor.dtype == Dtype::F32) {
            *value = (0..ROUNDS).fold(f32::from_le_bytes(*value), |x, _| round(x)).to_le_bytes();
        }
        ensure!(end.read(&tensor.name)? == expected, "{} is not the known answer", tensor.name);
    }
    let rounds = result["rounds"].as_array().context("no rounds")?;
    let seconds: Vec<_> =
        rounds.iter().map(|round| format!("{:.1}", round["seconds"].as_f64().unwrap_or(f64::NAN))).collect();
    println!("{ROUNDS} rounds with two sites give the known answer, bit for bit");
    println!("  rounds             {} s", seconds.join(", "));
    println!("  peak resident      {peak:.0} MiB for the coordinator");
    Ok(())
}
