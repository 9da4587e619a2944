//! `new`.

use std::path::Path;

use anyhow::{Result, ensure};
use fedferry_job::support::{Summary, files};
use fedferry_tensor::{Dtype, Layout, ModelWriter};
use serde_json::json;

const TEXTS: [(&str, &str); 2] = [
    ("job.toml", include_str!("template/job.toml")),
    ("app/train.py", include_str!("template/train.py")),
];
const MODEL: &str = "model.safetensors";

pub(super) fn write(folder: &Path) -> Result<Summary> {
    for name in TEXTS.iter().map(|(name, _)| *name).chain([MODEL]) {
        let path = folder.join(name);
        ensure!(
            path.symlink_metadata().is_err(),
            "{} exists already; choose another folder",
            path.display()
        );
    }
    TEXTS
        .iter()
        .try_for_each(|(name, text)| files::write(&folder.join(name), text))?;
    let layout = Layout::new(
        [("weight", 8), ("bias", 1)].map(|(name, size)| (name.into(), Dtype::F32, vec![size])),
        None,
    )?;
    let mut writer = ModelWriter::create(&folder.join(MODEL), layout.clone())?;
    writer.write(&vec![0; layout.data_len() as usize])?;
    writer.finish()?;

    let job = folder.join(TEXTS[0].0).to_string_lossy().into_owned();
    let text = format!(
        "Wrote job.toml, {MODEL} and app/train.py into {}. To run them:\n  fedferry run {}",
        folder.display(),
        shlex::try_quote(&job)?
    );
    let json = json!({"job": job});
    Ok(Summary::ok(text, json))
}
