//! `inspect` and `average`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{Context, SHA256};
use fedferry_job::spec::{DEFAULT_TRIM, LEAST_TO_TRIM};
use fedferry_job::support::{Summary, counted, files, hashes, open_model, printable};
use fedferry_tensor::{Average, Reducer};
use indicatif::DecimalBytes;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::cli::{AverageArguments, StatelessStrategy};
use crate::ui::Meter;

pub(super) fn inspect(path: &Path, stop: &CancellationToken) -> Result<Summary> {
    let model = open_model(path)?;
    let layout = model.layout();
    let mut meter = Meter::new("reading");
    let mut done = 0;
    let mut tensors: Vec<_> = layout.tensors().iter().collect();
    tensors.sort_by_key(|tensor| &tensor.name);
    let width = tensors
        .iter()
        .map(|tensor| tensor.name.chars().count())
        .max()
        .unwrap_or(0)
        .min(80);
    let mut text = String::new();
    let mut listed = Vec::new();
    for tensor in tensors {
        let mut hasher = Context::new(&SHA256);
        model.scan(tensor.offset, tensor.bytes, |piece| {
            ensure!(!stop.is_cancelled(), "interrupted");
            hasher.update(piece);
            done += piece.len() as u64;
            meter.show_bytes(done, layout.data_len());
            Ok(())
        })?;
        let sha256 = hashes::in_hexadecimal(hasher);
        let name = &tensor.name;
        let dtype = tensor.dtype.name();
        let shape = &tensor.shape;
        writeln!(
            text,
            "{:width$}  {dtype:7} {:20} {:>12}  {}",
            printable(name),
            format!("{shape:?}"),
            tensor.bytes,
            &sha256[..12]
        )?;
        listed.push(json!({"name": name, "dtype": dtype, "shape": shape, "bytes": tensor.bytes, "sha256": sha256}));
    }
    for (key, value) in layout.metadata().into_iter().flatten() {
        writeln!(text, "{} = {}", printable(key), printable(value))?;
    }
    write!(
        text,
        "{}, {}",
        counted(listed.len(), "tensor"),
        DecimalBytes(layout.data_len())
    )?;
    let json = json!({"metadata": layout.metadata(), "tensors": listed});
    Ok(Summary::ok(text, json))
}

/// Checks the name of a model that is to be written, and clears away what killed runs left beside it.
pub(super) fn prepare(out: &Path) -> Result<()> {
    files::remove_abandoned(&out.with_file_name("."), files::is_draft);
    // Whoever opens the file later will go by its name.
    let ending = out.extension().and_then(|ending| ending.to_str());
    let misleads = matches!(ending, Some("npz" | "npy" | "pt" | "pth"));
    ensure!(
        !misleads,
        "models are written as safetensors; name the file {}",
        out.with_extension("safetensors").display()
    );
    Ok(())
}

pub(super) fn average(arguments: AverageArguments, stop: &CancellationToken) -> Result<Summary> {
    let (paths, out) = (&arguments.models, &arguments.out);
    let reducer = match arguments.strategy {
        StatelessStrategy::Fedavg => Reducer::Mean,
        StatelessStrategy::Median => Reducer::Median,
        StatelessStrategy::TrimmedMean => {
            Reducer::TrimmedMean(arguments.trim.unwrap_or(DEFAULT_TRIM))
        }
    };
    let trims = matches!(reducer, Reducer::TrimmedMean(trim) if trim > 0.0 && trim < 0.5);
    ensure!(
        !trims || paths.len() >= LEAST_TO_TRIM,
        "trimmed_mean drops a value at each end, and so needs at least {LEAST_TO_TRIM} models; add some, or use fedavg"
    );
    prepare(out)?;
    let mut average = Average::new();
    average.set_reducer(reducer);
    for (index, path) in paths.iter().enumerate() {
        let weight = arguments.weights.get(index).copied().unwrap_or(1.0);
        average.add(&path.to_string_lossy(), open_model(path)?, weight);
    }
    let mut meter = Meter::new("averaging");
    let mean = average.write(out, |progress| {
        meter.show(progress);
        !stop.is_cancelled()
    })?;
    let tensors = mean.layout().tensors().len();
    let bytes = mean.layout().data_len();
    let text = format!(
        "Wrote the average of {} to {}: {}, {}.",
        counted(paths.len(), "model"),
        out.display(),
        counted(tensors, "tensor"),
        DecimalBytes(bytes)
    );
    let json = json!({"model": out.to_string_lossy(), "bytes": bytes});
    Ok(Summary::ok(text, json))
}
