//! `fedferry inspect` on a job: which files a job file would send, or which way each app of an NVFlare job would run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::app::{self, Runs, Variables};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Summary, counted, files, printable};
use serde::Serialize;
use serde_json::{Value as Json, json};

pub(super) fn is_job_file(path: &Path) -> bool {
    let name = files::name_of(path).to_lowercase();
    !path.is_dir()
        && [".toml", ".toml.txt"]
            .iter()
            .any(|ending| name.ends_with(ending))
}

pub(super) fn describe_app(job_file: &Path) -> Result<Summary> {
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

const EITHER_WAY: &str = "natively at a site that has no NVFlare or was started with --prefer-native, and otherwise in NVFlare's worker";

#[derive(Serialize)]
struct Verdict {
    app: String,
    /// `native`, `either`, `stock` or `none`.
    way: &'static str,
    why: String,
}

/// The apps for sites in a job's folder, or the folder itself if it is one.
pub(super) fn apps_in(folder: &Path) -> Vec<PathBuf> {
    let within = files::entries(folder).map(|entry| entry.path());
    let mut apps: Vec<_> = within
        .chain([folder.to_owned()])
        .filter(|app| app::config_in(app).is_some())
        .collect();
    apps.sort();
    apps
}

pub(super) fn describe(apps: &[PathBuf]) -> Summary {
    let (lines, verdicts): (Vec<_>, Vec<_>) = apps.iter().map(|app| judge(app)).unzip();
    Summary {
        text: lines.join("\n"),
        json: json!({"ok": verdicts.iter().all(|verdict| verdict.way != "none"), "apps": verdicts}),
    }
}

/// With a line that says the same.
fn judge(app: &Path) -> (String, Verdict) {
    let variables = Variables {
        site: "site",
        job: "job",
        kit: None,
        app,
        environment: &|_| None,
    };
    let (way, how, why) = match Runs::read(&variables) {
        Ok(Runs::OnlyNatively(_)) => (
            "native",
            "runs natively".into(),
            "its executor is fedferry.Trainer".into(),
        ),
        Ok(Runs::EitherWay(_)) => (
            "either",
            format!("runs {EITHER_WAY}"),
            "a native site can honour all of its config".into(),
        ),
        Ok(Runs::OnlyInWorker(obstacle)) => {
            ("stock", "runs only in NVFlare's worker".into(), obstacle)
        }
        Err(error) => ("none", "cannot run".to_owned(), format!("{error:#}")),
    };
    let app = app
        .file_name()
        .unwrap_or(app.as_os_str())
        .to_string_lossy()
        .into_owned();
    (
        printable(&format!("{app} {how}: {why}")),
        Verdict { app, way, why },
    )
}
