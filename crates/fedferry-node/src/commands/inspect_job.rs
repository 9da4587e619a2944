//! `fedferry inspect JOB_FOLDER`: which way each of an NVFlare job's apps would run.

use std::path::{Path, PathBuf};

use fedferry_job::app::{self, Runs, Variables};
use fedferry_job::support::{Summary, files, printable};
use serde::Serialize;
use serde_json::json;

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
