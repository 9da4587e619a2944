//! The `train.deploy` command. An app reaches its job's folder only after every check has passed.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::{AdminMessage, Person, header};
use fedferry_core::Map;

use super::Site;
use super::jobs::Engine;
use crate::app::{self, Native};
use crate::{files, json, protocol};

/// Holds the app's name, and marks a folder as a job's.
const MARKER: &str = "fl_app.txt";
const META: &str = "meta.json";

pub(super) fn process(Engine(site): &Engine, request: &AdminMessage) -> AdminMessage {
    request.outcome(deploy(site, request).map_err(|error| format!("{error:#}")))
}

fn deploy(site: &Site, request: &AdminMessage) -> Result<String> {
    let required = |key| request.required(key).map_err(anyhow::Error::msg);
    let (job, app_name) = (required(header::JOB_ID)?, required("app_name")?);
    let meta = request.headers.map(header::JOB_META).context("the command lacks the job's meta")?;
    protocol::check_segment("a job's id", job)?;
    let folder = site.job_folder(job);
    ensure!(
        !folder.exists() || folder.join(MARKER).exists(),
        "the job's id {job} is the name of something else in the kit"
    );
    ensure!(!site.jobs.list().iter().any(|running| running.id == job), "the job {job} is running");

    let staging = tempfile::tempdir_in(site.scratch())?;
    let app = staging.path().join("job").join(site.app_name());
    files::create_folder(&app)?;
    app::unpack(request.body.as_bin().context("the command holds no app")?, &app)?;
    let byoc = check(site, &app, meta)?;

    let mut meta = json::from_value(&meta.clone().into());
    meta["byoc"] = byoc.into(); // from what we saw, never from what the server says
    files::write(&app.with_file_name(MARKER), app_name)?;
    files::write(&app.with_file_name(META), format!("{meta:#}"))?;
    _ = fs::rename(&folder, staging.path().join("replaced")); // there is one only if the job was deployed before
    fs::rename(staging.path().join("job"), &folder).with_context(|| format!("cannot write {}", folder.display()))?;
    tracing::info!("deployed job {job} ({app_name})");
    Ok(format!("deployed {app_name} to {}", site.kit.name))
}

/// Checks the signatures, the signers' rights and the privacy scope, and says whether the app brings its own code.
fn check(site: &Site, app: &Path, meta: &Map) -> Result<bool> {
    let text = |key| meta.str(key).unwrap_or_default();
    let people = match app::signers(app, &site.kit.roots)? {
        Some(signers) => signers.iter().map(|signer| Person::new(&signer.name, &signer.org, &signer.role)).collect(),
        None if site.kit.require_signed_jobs => bail!("the app is not signed, and this site takes only signed apps"),
        None => vec![Person::new(text("submitter_name"), text("submitter_org"), text("submitter_role"))],
    };
    let scope = site.local.privacy.as_ref().map(|privacy| privacy.scope(text("scope"))).transpose()?.flatten();
    let native = Native::read(app)?;
    ensure!(native.is_some(), "this site runs only apps whose executor is fedferry.Trainer");
    if let Some(scope) = scope.filter(|_| native.is_some()) {
        Native::refuse_filters(scope.task_data_filters.iter().chain(&scope.task_result_filters))
            .with_context(|| format!("this site's privacy scope {:?} has filters", scope.name))?;
    }
    // A native app runs a command of the submitter's choice, with or without files of its own.
    let byoc = native.is_some() || app.join(app::CUSTOM).exists();
    for person in people.iter().filter(|_| byoc) {
        site.local.policy.check("byoc", person, person).map_err(anyhow::Error::msg)?;
    }
    Ok(byoc)
}

/// The folder of a job's app, if the job was deployed.
pub(super) fn deployed_app(site: &Site, job: &str) -> Result<std::path::PathBuf> {
    protocol::check_segment("a job's id", job)?;
    ensure!(site.job_folder(job).join(MARKER).exists(), "the job {job} is not deployed");
    Ok(site.job_folder(job).join(site.app_name()))
}
