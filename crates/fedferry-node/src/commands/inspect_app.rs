//! `fedferry inspect JOB.toml`: which files a job would send to its sites, and which it would leave out.

use std::path::Path;

use anyhow::Result;
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Summary, counted, files, printable};
use serde_json::{Value as Json, json};

pub(super) fn is_job_file(path: &Path) -> bool {
    let name = files::name_of(path).to_lowercase();
    !path.is_dir()
        && [".toml", ".toml.txt"]
            .iter()
            .any(|ending| name.ends_with(ending))
}

pub(super) fn describe(job_file: &Path) -> Result<Summary> {
    let contents = fedferry_coordinator::contents_of(&JobSpec::read(job_file, &[])?)?;
    let sent: Vec<_> = contents.files.iter().map(|file| &file.name).collect();
    let mut lines = vec![format!(
        "Every site gets {}, beside the model and its settings.",
        counted(sent.len(), "file")
    )];
    lines.extend(sent.iter().map(|name| format!("  {}", printable(name))));
    let left_out = &contents.left_out;
    if !left_out.is_empty() {
        lines.push("These are left out. To send one all the same, put it into app_include.".into());
    }
    lines.extend(
        left_out
            .iter()
            .map(|it| format!("  {} ({})", printable(&it.name), it.why)),
    );
    let left_out: Json = left_out
        .iter()
        .map(|it| json!({"path": it.name, "why": it.why.to_string()}))
        .collect();
    Ok(Summary {
        text: lines.join("\n"),
        json: json!({"ok": true, "files": sent, "left_out": left_out}),
    })
}
