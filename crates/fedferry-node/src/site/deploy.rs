//! A job's folder. An app reaches it only after every check has passed.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::{AdminMessage, Person, header};
use fedferry_core::Map;
use serde_json::{Value as Json, json};
use tokio::runtime::Handle;

use super::{Site, prune, stock};
use crate::app::{self, Native};
use crate::files;

/// Holds the app's name, and marks a folder as a job's.
const MARKER: &str = "fl_app.txt";
const META: &str = "meta.json";
const BYOC: &str = "byoc";

/// What a start needs of a deployed job.
pub(super) struct Deployed {
    pub(super) app: PathBuf,
    pub(super) app_name: String,
}

pub(super) fn deploy(site: &Site, request: &AdminMessage) -> Result<String> {
    let job = request.required(header::JOB_ID).map_err(anyhow::Error::msg)?;
    let _installing = site.deploying.read();
    install(site, job, request).inspect_err(|_| {
        // NVFlare cancels nothing after a failed deploy, and a kit's holds last five minutes.
        _ = site.resources.hold_of(job).map(|token| site.resources.cancel(&token));
    })
}

fn install(site: &Site, job: &str, request: &AdminMessage) -> Result<String> {
    let app_name = request.required("app_name").map_err(anyhow::Error::msg)?;
    let meta = request.headers.map(header::JOB_META).context("the command lacks the job's meta")?;
    let (folder, meta) = (idle_folder(site, job)?, json!(meta));

    let staging = tempfile::tempdir_in(site.scratch())?;
    let app = staging.path().join("job").join(site.app_name());
    files::create_folder(&app)?;
    app::unpack(request.body.as_bin().context("the command holds no app")?, &app)?;
    let byoc = check(site, &app, &meta)?;

    files::write(&app.with_file_name(MARKER), app_name)?;
    files::write(&app.with_file_name(prune::STAMP), "")?;
    write_meta(&app.with_file_name(META), meta, byoc)?;
    _ = fs::rename(&folder, staging.path().join("replaced")); // there is one only if the job was deployed before
    fs::rename(staging.path().join("job"), &folder).with_context(|| format!("cannot write {}", folder.display()))?;
    tracing::info!("deployed job {job} ({app_name})");
    Ok(format!("deployed {app_name} to {}", site.kit.name))
}

pub(super) fn delete(site: &Site, request: &AdminMessage) -> Result<String> {
    let job = request.required(header::JOB_ID).map_err(anyhow::Error::msg)?;
    let folder = idle_folder(site, job)?;
    if folder.exists() {
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    Ok(format!("{} has no folder of the job {job} any more", site.kit.name))
}

/// The folder for a job that is not running. It may be replaced or removed.
pub(super) fn idle_folder(site: &Site, job: &str) -> Result<PathBuf> {
    crate::names::check_segment("a job's id", job)?;
    let folder = site.job_folder(job);
    ensure!(
        !folder.exists() || folder.join(MARKER).exists(),
        "the job's id {job} is the name of something else in the kit"
    );
    ensure!(site.jobs.find(job).is_none(), "the job {job} is running");
    Ok(folder)
}

/// `byoc` comes from what we saw, never from what the server says: it lifts the worker's list of allowed classes.
fn write_meta(path: &Path, mut meta: Json, byoc: bool) -> Result<()> {
    meta[BYOC] = byoc.into();
    files::write(path, format!("{meta:#}"))
}

/// Checks the signatures, the signers' rights and the privacy scope, and says whether the app brings its own code.
fn check(site: &Site, app: &Path, meta: &Json) -> Result<bool> {
    let text = |key| meta[key].as_str().unwrap_or_default();
    let people = match app::signers(app, &site.kit.roots)? {
        Some(signers) => signers.iter().map(|signer| Person::new(&signer.name, &signer.org, &signer.role)).collect(),
        None if site.kit.require_signed_jobs => bail!("the app is not signed, and this site takes only signed apps"),
        None => vec![Person::new(text("submitter_name"), text("submitter_org"), text("submitter_role"))],
    };
    let scope = site.local.privacy.as_ref().map(|privacy| privacy.scope(text("scope"))).transpose()?.flatten();
    let is_native = Native::read(app)?.is_some();
    // A native app runs a command of the submitter's choice, with or without files of its own.
    let byoc = is_native || app.join(app::CUSTOM).exists() || names_its_own_program(meta, &site.kit.name);
    let rights = [(BYOC, byoc), ("server-predeployed-flwr", meta["flower_predeployed"] == true)];
    for (right, _) in rights.into_iter().filter(|(_, needed)| *needed) {
        people.iter().try_for_each(|person| site.local.policy.check(right, person, person))?;
    }
    if !is_native {
        return Handle::current().block_on(stock::check_python(&site.kit, &site.options.python)).map(|()| byoc);
    }
    if let Some(scope) = scope {
        Native::refuse_filters(scope.task_data_filters.iter().chain(&scope.task_result_filters))
            .with_context(|| format!("this site's privacy scope {:?} has filters", scope.name))?;
    }
    let components = site.local.job_components.join(", ");
    ensure!(components.is_empty(), "a native app cannot run {components}, which this site adds to every job");
    ensure!(site.kit.is_top_leaf(), "a native app cannot run on a site that is part of a hierarchy of sites");
    Ok(byoc)
}

/// NVFlare counts a container image or interpreter of the submitter's choice as their own code, whatever the launcher.
fn names_its_own_program(meta: &Json, site: &str) -> bool {
    let specs = [&meta["launcher_spec"]["default"], &meta["launcher_spec"][site], &meta["resource_spec"][site]];
    let mut launchers = specs.into_iter().flat_map(|spec| ["docker", "k8s", "slurm"].map(|mode| &spec[mode]));
    launchers.any(|launcher| {
        ["image", "python_path", "entrypoint", "additional_node_command"].iter().any(|key| !launcher[key].is_null())
    })
}

/// Checks that a start is for the job as it was deployed, and stores its meta, which only now lists the job's sites.
pub(super) fn confirm(site: &Site, job: &str, meta: &Map) -> Result<Deployed> {
    let (_installed, folder) = (site.deploying.write(), idle_folder(site, job)?);
    ensure!(folder.exists(), "the job {job} is not deployed: its app has not arrived, or was refused");
    let (deployed, meta): (Json, _) = (files::read_json(&folder.join(META))?, json!(meta));
    for key in ["job_id", "resource_spec", "launcher_spec", "scope", "study"] {
        ensure!(deployed[key] == meta[key], "the job's {key} has changed since it was deployed");
    }
    write_meta(&folder.join(META), meta, deployed[BYOC] == true)?;
    Ok(Deployed { app: folder.join(site.app_name()), app_name: files::read_text(&folder.join(MARKER))? })
}
