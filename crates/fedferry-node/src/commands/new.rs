//! `new`.

use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::support::{Summary, files};
use fedferry_tensor::{Dtype, Layout, Model};
use serde_json::json;

use crate::cli::Algorithm;

/// Each file's name in the job's folder, and its text, which is in `template` under the other name.
macro_rules! texts {
    ($($name:literal: $source:literal),*) => {
        &[$(($name, include_str!(concat!("template/", $source)))),*]
    };
}

const JOB: &str = "job.toml";
const MODEL: &str = "model.safetensors";
const TABLES: [&str; 2] = ["data/site-1.csv", "data/site-2.csv"];

fn texts_of(algorithm: Option<Algorithm>) -> &'static [(&'static str, &'static str)] {
    match algorithm {
        None => texts!("job.toml": "fedavg/job.toml", "app/train.py": "fedavg/train.py"),
        Some(Algorithm::Scaffold) => texts!(
            "job.toml": "scaffold/job.toml",
            "app/flow.py": "scaffold/flow.py",
            "app/train.py": "scaffold/train.py",
            "app/regression.py": "regression.py"
        ),
        Some(Algorithm::Cyclic) => texts!(
            "job.toml": "cyclic/job.toml",
            "app/flow.py": "cyclic/flow.py",
            "app/train.py": "descent.py",
            "app/regression.py": "regression.py"
        ),
        Some(Algorithm::Krum) => texts!(
            "job.toml": "krum/job.toml",
            "app/flow.py": "krum/flow.py",
            "app/train.py": "descent.py",
            "app/regression.py": "regression.py"
        ),
        Some(Algorithm::Kmeans) => texts!(
            "job.toml": "kmeans/job.toml",
            "app/flow.py": "kmeans/flow.py",
            "app/train.py": "kmeans/train.py",
            "app/points.py": "points.py"
        ),
        Some(Algorithm::Opacus) => texts!(
            "job.toml": "opacus/job.toml",
            "app/train.py": "opacus/train.py"
        ),
        Some(Algorithm::Xgboost) => texts!(
            "job.toml": "trees/job.toml",
            "app/flow.py": "trees/flow.py",
            "app/train.py": "trees/train.py",
            "app/regression.py": "regression.py"
        ),
    }
}

pub(super) fn write(folder: &Path, algorithm: Option<Algorithm>) -> Result<Summary> {
    let texts = texts_of(algorithm);
    let has_model = !matches!(algorithm, Some(Algorithm::Kmeans | Algorithm::Xgboost));
    let mut names: Vec<_> = texts.iter().map(|(name, _)| *name).collect();
    if has_model {
        names.insert(1, MODEL);
    }
    let is_private = matches!(algorithm, Some(Algorithm::Opacus));
    let tables = if is_private { &TABLES[..] } else { &[] };
    names.extend(tables);
    for path in names.iter().map(|name| folder.join(name)) {
        ensure!(
            path.symlink_metadata().is_err(),
            "{} exists already; choose another folder",
            path.display()
        );
    }
    for (name, text) in texts {
        files::write(&folder.join(name), text)?;
    }
    if has_model {
        write_model(&folder.join(MODEL))?;
    }
    for name in tables {
        files::write(&folder.join(name), made_up_table(name))?;
    }

    let job = folder.join(JOB).to_string_lossy().into_owned();
    let last = names.pop().unwrap_or_default();
    let text = format!(
        "Wrote {} and {last} into {}. To run them:\n  fedferry run {}",
        names.join(", "),
        folder.display(),
        shlex::try_quote(&job)?
    );
    Ok(Summary::ok(text, json!({"job": job})))
}

/// 500 rows of eight measurements, and an outcome that follows from the first three and from chance.
fn made_up_table(name: &str) -> String {
    let mut table = "x1,x2,x3,x4,x5,x6,x7,x8,outcome\n".to_owned();
    for row in 0..500 {
        let dice = blake3::hash(format!("{name} {row}").as_bytes());
        let values = dice.as_bytes().map(|byte| f64::from(byte) / 64.0 - 2.0);
        for value in &values[..8] {
            table += &format!("{value:.2},");
        }
        let has_outcome = 2.0 * values[0] - values[1] + values[2] > values[8];
        table += &format!("{}\n", u8::from(has_outcome));
    }
    table
}

/// That of a linear regression.
fn write_model(path: &Path) -> Result<()> {
    let layout = Layout::new(
        [("weight", 8), ("bias", 1)].map(|(name, size)| (name.into(), Dtype::F32, vec![size])),
        None,
    )?;
    Model::zeros(layout).save(path)?;
    Ok(())
}
