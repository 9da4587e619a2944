//! `fedferry inspect` on a job: which files a job file would send, or which way each app of an NVFlare job would run.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fedferry_job::app::{self, Omitted, Runs, Variables};
use fedferry_job::spec::JobSpec;
use fedferry_job::support::{Summary, counted, files, printable};
use itertools::Itertools;
use serde_json::{Value as Json, json};

pub(super) fn is_job_file(path: &Path) -> bool {
    let name = files::name_of(path).to_lowercase();
    !path.is_dir() && (name.ends_with(".toml") || name.ends_with(".toml.txt"))
}

pub(super) fn describe_app(job_file: &Path) -> Result<Summary> {
    let contents = fedferry_coordinator::contents_of(&JobSpec::read(job_file, &[])?)?;
    let sent: Vec<_> = contents.files.iter().map(|file| &file.name).collect();
    let mut lines = vec![format!(
        "Every site gets {}, beside the model and its settings.",
        counted(sent.len(), "file")
    )];
    lines.extend(sent.iter().map(|name| format!("  {}", printable(name))));
    if !contents.left_out.is_empty() {
        lines.push("These are left out. To send one all the same, put it into app_include.".into());
    }
    let mut left_out = Vec::new();
    for Omitted { name, why } in &contents.left_out {
        lines.push(format!("  {} ({why})", printable(name)));
        left_out.push(json!({"path": name, "why": why.to_string()}));
    }
    let json = json!({"files": sent, "left_out": left_out});
    Ok(Summary::ok(lines.join("\n"), json))
}

const EITHER_WAY: &str = "runs natively at a site that has no NVFlare or was started with --prefer-native, and otherwise in NVFlare's worker";

/// The apps for sites in a job's folder, or the folder itself if it is one.
pub(super) fn apps_in(folder: &Path) -> Vec<PathBuf> {
    let within = files::entries(folder).map(|entry| entry.path());
    let apps = within.chain([folder.to_owned()]).sorted();
    apps.filter(|app| app::config_in(app).is_some()).collect()
}

pub(super) fn describe(apps: &[PathBuf]) -> Summary {
    let (lines, verdicts): (Vec<_>, Vec<_>) = apps.iter().map(|app| judge(app)).unzip();
    Summary {
        text: lines.join("\n"),
        json: json!({"ok": verdicts.iter().all(|verdict| verdict["way"] != "none"), "apps": verdicts}),
    }
}

/// The verdict as a line and in JSON.
fn judge(app: &Path) -> (String, Json) {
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
            "runs natively",
            "its executor is fedferry.Trainer".into(),
        ),
        Ok(Runs::EitherWay(_)) => (
            "either",
            EITHER_WAY,
            "a native site can honour all of its config".into(),
        ),
        Ok(Runs::OnlyInWorker(obstacle)) => ("stock", "runs only in NVFlare's worker", obstacle),
        Err(error) => ("none", "cannot run", format!("{error:#}")),
    };
    let app = app.file_name().unwrap_or(app.as_os_str()).to_string_lossy();
    let line = printable(&format!("{app} {how}: {why}"));
    (line, json!({"app": app, "way": way, "why": why}))
}
