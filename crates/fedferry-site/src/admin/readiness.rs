//! Whether a job could start here. It makes the checks of a deploy, goes on past each failure, and keeps nothing.

use anyhow::{Result, ensure};
use fedferry_admin::AdminMessage;
use fedferry_job::app;
use fedferry_job::proto::admin::{self, Deploy, Readiness};
use fedferry_job::support::files;
use itertools::Itertools;

use super::deploy::Deployer;
use super::{gate, software};

/// It fails if the job's submitter has no right to know more.
pub(super) fn examine(deployer: &Deployer, command: &AdminMessage) -> Result<Readiness> {
    let site = &deployer.site;
    ensure!(
        site.kit.federation.is_fedferry(),
        "only fedferry's server may ask that"
    );
    let job = admin::job_id(command)?;
    let Deploy {
        meta, details, zip, ..
    } = Deploy::decode(command)?;
    let staging = tempfile::tempdir_in(site.workspace.scratch())?;
    let folder = staging.path().join("app");
    files::create_private_folder(&folder)?;
    app::unpack(zip, &folder, site.options.limits.app)?;
    let policy = site.local.policy(&site.kit)?;
    let people = deployer.responsible_for(&folder, &meta, &details, &policy)?;
    let runs = deployer.read_runs(job, &folder, &policy)?;
    if runs.analysis().is_none() {
        deployer.check_right("byoc", &people)?;
    }

    let mut readiness = Readiness::default();
    let mut checks = vec![
        Deployer::check_policy(job, &runs, &policy),
        gate::check_metric(&policy, &details),
    ];
    checks.extend(runs.datasets().iter().map(|it| deployer.check_dataset(it)));
    checks.push(deployer.check_can_hide_datasets(&runs, &policy));
    if let Some(native) = runs.native() {
        checks.push(software::find(site, native).and_then(|found| {
            readiness.software.clone_from(&found.versions);
            software::check(&found, native)
        }));
    }
    let wanted = admin::wanted_resources(command);
    checks.push(gate::check_could_fit(&site.resources, &wanted).map_err(Into::into));
    checks.push(deployer.chooser.check_could_run_natively(&meta));
    let mut reviewed = gate::read_app(&folder, &policy, &meta, &details)?;
    reviewed.command = runs.command().to_vec();
    checks.push(deployer.gate.check_would_admit(&policy, &reviewed, &runs));

    let failures = checks.into_iter().filter_map(Result::err);
    readiness.problems = failures
        .map(|error| format!("{error:#}"))
        .unique()
        .collect();
    Ok(readiness)
}
