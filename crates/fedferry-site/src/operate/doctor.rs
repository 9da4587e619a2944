//! `fedferry doctor`: what a site or a researcher needs. It writes nothing and does not register, and its cell has a
//! name of its own, so a running site notices nothing.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use fedferry_job::datasets::Datasets;
use fedferry_job::kit::{Federation, Kind, Kit, Local, Resources, Route, expiry};
use fedferry_job::proto::NVFLARE_RELEASE;
use fedferry_job::support::{Limits, Summary, a_few, files, printable, size};
use fedferry_net::{Cell, Error, Proxy, Security, Stage};
use rustix::fs::{Access, access, statvfs};
use serde_json::json;

use super::handover;
use crate::store::ledgers::Ledgers;
use crate::{server, stock};

/// A firewall that drops packets says nothing, and someone is waiting for the answer.
const PATIENCE: Duration = Duration::from_secs(15);
const LEAST_ROOM: u64 = 1_000_000_000;

#[derive(serde::Serialize)]
struct Finding {
    name: &'static str,
    state: &'static str,
    detail: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

/// The latest finding is a failure, so what depends on it cannot be checked.
struct Failed;

impl Findings {
    fn add(&mut self, name: &'static str, state: &'static str, detail: String) {
        self.0.push(Finding {
            name,
            state,
            detail,
        });
    }

    fn pass(&mut self, check: &'static str, detail: String) {
        self.add(check, "ok", detail);
    }

    fn skip(&mut self, check: &'static str, why: &str) {
        self.add(check, "skipped", why.into());
    }

    fn fail(&mut self, check: &'static str, error: anyhow::Error) -> Failed {
        self.add(check, "failed", format!("{error:#}"));
        Failed
    }

    fn note(&mut self, check: &'static str, outcome: Result<String>) {
        match outcome {
            Ok(detail) => self.pass(check, detail),
            Err(error) => _ = self.fail(check, error),
        }
    }
}

pub async fn examine(kit: &Path, python: Option<&Path>, limits: Limits) -> Summary {
    let mut found = Findings::default();
    match Kit::open(kit) {
        Ok(kit) if kit.kind == Kind::Site => check_site(&mut found, &kit, python, limits).await,
        Ok(kit) if kit.kind == Kind::Researcher => {
            check_researcher(&mut found, &kit, python, limits).await;
        }
        Ok(_) => {
            let shown = kit.display();
            let error = anyhow!("{shown} is a server's kit; name a site's or a researcher's");
            found.fail("files", error);
        }
        Err(error) => {
            let is_untrusted = matches!(error.downcast_ref(), Some(Error::Untrusted(_)));
            found.fail(if is_untrusted { "certificate" } else { "files" }, error);
        }
    }
    let line = |it: &Finding| {
        let lines = Vec::from_iter(it.detail.lines().map(printable));
        let detail = lines.join(&format!("\n{:22}", ""));
        format!("{:8} {:12} {detail}", it.state, it.name)
    };
    let lines: Vec<_> = found.0.iter().map(line).collect();
    let failures = found.0.iter().filter(|it| it.state == "failed");
    let causes: Vec<_> = failures.map(|it| it.detail.as_str()).collect();
    let mut json = json!({"ok": causes.is_empty(), "checks": found.0});
    if !causes.is_empty() {
        json["error"] = causes.join("\n").into();
    }
    Summary {
        text: lines.join("\n"),
        json,
    }
}

async fn check_researcher(found: &mut Findings, kit: &Kit, python: Option<&Path>, limits: Limits) {
    found.pass("files", format!("the kit of the researcher {}", kit.name));
    found.note("permissions", permissions(kit));
    found.pass("certificate", validity(kit));
    _ = reach_server(found, kit, &Route::direct(kit), limits).await; // nothing depends on it
    if python.is_some() {
        found.skip("python", "a researcher's machine runs no trainer");
    }
}

async fn check_site(found: &mut Findings, kit: &Kit, python: Option<&Path>, limits: Limits) {
    let read = Local::read(kit).map_err(|error| found.fail("files", error));
    let (local, resources) = read.ok().unzip();
    if local.is_some() {
        let in_use =
            handover::nvflare_on(&kit.folder).map_or("", |_| "; NVFlare is still running on it");
        let (site, project) = (&kit.name, &kit.project);
        let detail = format!("the kit of {site} in the project {project}{in_use}");
        found.pass("files", detail);
    }
    found.note("permissions", permissions(kit));
    found.pass("certificate", validity(kit));
    let settings = local.as_ref().map(|local| &local.first_policy.launcher);
    if let Some(settings) = settings.filter(|settings| !settings.is_plain()) {
        let python = python.unwrap_or("python3".as_ref());
        let launcher = fedferry_launch::try_launcher(settings, &kit.folder, python).await;
        let described = launcher.map(|it| format!("trainers run {}", it.describe()));
        found.note("launcher", described);
    }
    if let Some(outcome) = datasets(kit).transpose() {
        found.note("datasets", outcome);
    }
    // Only NVFlare has relays, which the site's files may name.
    let route = match local {
        Some(local) => Some(local.route),
        None => kit.federation.is_fedferry().then(|| Route::direct(kit)),
    };
    let mut is_nvflare = !kit.federation.is_fedferry();
    if let Some(route) = route
        && let Ok(answer) = reach_server(found, kit, &route, limits).await
    {
        is_nvflare = answer;
    }
    if let Some(resources) = resources {
        found.note("gpus", gpus(resources));
    }
    found.note("disk", disk(kit));
    match python.or(is_nvflare.then_some("python3".as_ref())) {
        Some(python) => found.note("python", what_python_runs(kit, python).await),
        None => found.skip(
            "python",
            "the server is fedferry's coordinator, whose jobs need no NVFlare",
        ),
    }
}

fn permissions(kit: &Kit) -> Result<String> {
    let folder = kit.folder.display();
    let startup = kit.folder.join("startup");
    if kit.kind == Kind::Site {
        access(&kit.folder, Access::WRITE_OK)
            .with_context(|| format!("a site writes in {folder}; run it as that folder's owner"))?;
    }
    let mut paths = vec![kit.folder.clone()];
    for folder in [startup, kit.folder.join("local")] {
        paths.extend(files::list(&folder)?);
        paths.push(folder);
    }
    for path in paths {
        if !files::is_there(&path)? {
            continue;
        }
        let mode = path.metadata()?.mode();
        let shown = path.display();
        let is_key = path.extension() == Some("key".as_ref());
        ensure!(
            !is_key || mode & 0o077 == 0,
            "others have access to the key {shown}; mend that with chmod 600"
        );
        ensure!(
            mode & 0o002 == 0,
            "anyone can change {shown}; mend that with chmod o-w"
        );
    }
    Ok("only the owner can read the key".into())
}

fn validity(kit: &Kit) -> String {
    let certificate = kit.identity.certificate();
    let days = expiry::days_left(certificate);
    match expiry::warn_if_near(certificate) {
        Some(warning) => format!("valid for {days} more days; {warning}"),
        None => format!("valid for {days} more days"),
    }
}

/// Dials once, and tells from the stage that fails which have passed. Says whether the server is NVFlare.
async fn reach_server(
    found: &mut Findings,
    kit: &Kit,
    route: &Route,
    limits: Limits,
) -> Result<bool, Failed> {
    let (url, security) = (&route.url, &route.security);
    let proxy = match kit.federation {
        Federation::Fedferry => Proxy::required_by_env(url),
        Federation::Nvflare => Proxy::from_env_for(url),
    };
    let proxy = proxy.map_err(|error| found.fail("proxy", error.into()))?;
    let is_direct = !proxy.as_ref().is_some_and(|proxy| proxy.serves(url));
    let mut settings = limits.of_cell();
    settings.idle = settings.idle.min(PATIENCE);
    let name = format!("{}.doctor~{}", route.cell_of(&kit.name), std::process::id());
    let cell = Cell::builder(&name).settings(settings).proxy(proxy).build();
    let cell = cell.map_err(|error| found.fail("identity", error.into()))?;
    let failure = cell.connect(url, security, Some(&route.peer)).await.err();

    let through_proxy = (!is_direct).then_some("the proxy does that");
    let is_clear = matches!(security, Security::Clear);
    let stages = [
        (
            Stage::Lookup,
            "lookup",
            through_proxy,
            format!("{} has an address", url.host),
            "; check the name, and this machine's DNS",
        ),
        (
            Stage::Tcp,
            "tcp",
            through_proxy,
            format!("{} accepts connections", url.target()),
            "; check that the server runs, and that no firewall is in the way",
        ),
        (
            Stage::Proxy,
            "proxy",
            is_direct.then_some("none is set for this host"),
            format!("it leads to {}", url.target()),
            "; check HTTPS_PROXY and NO_PROXY",
        ),
        (
            Stage::Tls,
            "tls",
            is_clear.then_some("the kit asks for none"),
            "the server's certificate is from the kit's root".into(),
            "",
        ),
    ];
    for (stage, check, needless, detail, remedy) in stages {
        match (&failure, needless) {
            (Some(error @ Error::Connect { stage: failed, .. }), _) if *failed == stage => {
                return Err(found.fail(check, anyhow!("{error}{remedy}")));
            }
            (_, Some(why)) => found.skip(check, why),
            (_, None) => found.pass(check, detail),
        }
    }
    let said = match failure {
        Some(error) => Err(error.into()),
        None => server::challenge(&cell, kit).await,
    };
    cell.shutdown(Duration::from_secs(2)).await;
    let said = said.map_err(|error| found.fail("identity", error))?;
    found.pass(
        "identity",
        format!("the server has proved that it is {}", kit.server_identity),
    );
    if let Some(protocol) = said.protocol {
        let checked = protocol.check("the coordinator", "this site");
        checked.map_err(|other| found.fail("protocol", other.into()))?;
    }
    Ok(said.protocol.is_none())
}

/// `None` if the site names none.
fn datasets(kit: &Kit) -> Result<Option<String>> {
    let datasets = Datasets::read(&kit.folder)?;
    let names = Vec::from_iter(datasets.iter().map(|(name, _)| name));
    for name in &names {
        datasets.get(name)?;
        Ledgers::of_kit(&kit.folder).check(name, &datasets)?;
    }
    let detail = format!(
        "the site has {}; `fedferry datasets` reads them",
        a_few(&names)
    );
    Ok((!names.is_empty()).then_some(detail))
}

fn gpus(resources: Resources) -> Result<String> {
    let shares = resources.inventory()?.pool.describe();
    if shares.is_empty() {
        return Ok("the site offers none".into());
    }
    let shares: Vec<_> = shares.iter().map(ToString::to_string).collect();
    Ok(format!("the site offers {}", shares.join(", ")))
}

fn disk(kit: &Kit) -> Result<String> {
    let disk = statvfs(&kit.folder)?;
    let shown = kit.folder.display();
    let free = disk.f_bavail.saturating_mul(disk.f_frsize);
    let room = format!(
        "{shown} has {} free, and a job needs three times its model",
        size(free)
    );
    // Some network file systems report no size at all.
    ensure!(
        free >= LEAST_ROOM || disk.f_blocks == 0,
        "{room}; make room, or move the kit"
    );
    Ok(room)
}

async fn what_python_runs(kit: &Kit, program: &Path) -> Result<String> {
    let python = program.display();
    let lacks = stock::probe_python(kit, program).await?;
    Ok(match (&lacks.for_worker, &lacks.for_client_api) {
        (None, _) => format!("{python} has NVFlare {NVFLARE_RELEASE}"),
        (Some(_), None) => format!(
            "{python} has the fedferry package and no NVFlare {NVFLARE_RELEASE}, so it runs only native jobs"
        ),
        (Some(_), Some(_)) => return Err(lacks.into_error(kit)),
    })
}
