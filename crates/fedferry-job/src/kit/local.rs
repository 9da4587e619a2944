//! A site's own settings in its kit's `local` folder, among them `config.toml` for its trainers and `privacy.json`.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_admin::{Code, Person, Policy, Refusal};
use fedferry_net::{Scheme, Url};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value as Json;
use toml::Table;

use super::authority::RESEARCHER;
use super::launcher::SlurmSettings;
use super::policy::{POLICY, SitePolicy};
use super::provision::{rights_to_run_jobs, usual_rights};
use super::resources::{self, Component, Inventory};
use super::{Kit, Route};
use crate::datasets::Datasets;
use crate::support::files;

pub struct Local {
    /// From `authorization.json`.
    pub rights: Policy,
    /// As it was when the site started.
    pub first_policy: SitePolicy,
    pub privacy: Option<PrivacyScopes>,
    /// To the server, or to a relay.
    pub route: Route,
    /// Unless the kit says, NVFlare takes this as true, and we send nothing that a job has printed.
    pub allow_log_streaming: Option<bool>,
    /// The file of each stock job that the kit wants sent to the server.
    pub streamed_log: Option<String>,
    /// Python classes that the site adds to each job.
    pub job_components: Vec<String>,
    pub for_workers: WorkerListener,
}

/// What the site says that it has, which is yet to be checked against its machine.
pub struct Resources {
    components: Vec<Component>,
    context: String,
    slurm: Option<SlurmSettings>,
}

impl Resources {
    pub fn inventory(self) -> Result<Inventory> {
        resources::inventory(self.components, self.slurm.as_ref()).context(self.context)
    }
}

/// Where stock workers reach their site.
pub struct WorkerListener {
    pub scheme: Scheme,
    pub ports: Vec<RangeInclusive<u16>>,
}

#[derive(Default, Deserialize)]
struct ResourcesFile {
    #[serde(default)]
    components: Vec<Component>,
    relay_config: Option<Relay>,
    allow_log_streaming: Option<bool>,
    app_validator: Option<Component>,
}

#[derive(Deserialize)]
struct Relay {
    scheme: String,
    address: String,
    fqcn: String,
    identity: String,
    auth_identity: Option<String>,
    connection_security: Option<String>,
}

impl Local {
    /// Checks that `person` has a `right` over their own job.
    pub fn check_right(&self, right: &str, person: &Person) -> Result<(), Refusal> {
        let Err(denied) = self.rights.check(right, person, person) else {
            return Ok(());
        };
        let mut message = denied.to_string();
        if person.role == RESEARCHER {
            message += &format!(
                r#". To let researchers in, its operator adds "{RESEARCHER}": {} under "permissions" in local/authorization.json, and restarts the site"#,
                rights_to_run_jobs()
            );
        }
        Err(Refusal::new(Code::Policy, message))
    }

    /// The policy as it is now. An error is fit for the server.
    pub fn policy(&self, kit: &Kit) -> Result<SitePolicy> {
        let policy = SitePolicy::read_for_command(kit)?;
        ensure!(
            policy.launcher == self.first_policy.launcher,
            "[launcher] in the site's {POLICY} has changed since the site started; its operator must restart it"
        );
        Ok(policy)
    }

    pub fn read(kit: &Kit) -> Result<(Self, Resources)> {
        let context = |path: &Path| format!("cannot use {}", path.display());
        // Each job reads these three afresh, but a mistake should show now.
        Datasets::read(&kit.folder)?;
        read_own_config(&kit.folder)?;
        let site_policy = SitePolicy::read(&kit.folder, kit.federation)?;
        site_policy.warn_of_idle_keys();
        let mut paths = Vec::from_iter(find(kit, "resources.json")?);
        paths.extend(ending_in(kit, &["__resources.json", "__p_resources.json"])?);
        let file = merged(&paths)?;
        let shown = paths.iter().map(|path| path.display()).join(" and ");
        let all = || format!("cannot use {shown}");
        let rights = find(kit, "authorization.json")?.map(|path| {
            Policy::parse(&files::read_text(&path)?, &kit.identity.certificate().org)
                .with_context(|| context(&path))
        });
        // Under NVFlare a kit without one lets everyone do everything.
        ensure!(
            rights.is_some() || !kit.federation.is_fedferry(),
            "{} has no local/authorization.json, which says whose jobs the site takes; restore it, or write it anew as {}",
            kit.folder.display(),
            usual_rights()
        );
        let for_workers = match find(kit, "comm_config.json")? {
            Some(path) => {
                WorkerListener::read(&files::read_json(&path)?).with_context(|| context(&path))?
            }
            None => WorkerListener::read(&Json::Null)?,
        };
        let job_components = merged(&ending_in(kit, &["__j_resources.json"])?)?.components;
        resources::refuse_slurm_launcher(&file.components).with_context(all)?;
        let slurm = site_policy.launcher.slurm().cloned();
        let local = Self {
            rights: rights.transpose()?.unwrap_or_else(Policy::allow_all),
            first_policy: site_policy,
            privacy: find(kit, "privacy.json")?
                .map(|path| files::read_json(&path))
                .transpose()?,
            route: route(kit, file.relay_config)
                .context("in relay_config")
                .with_context(all)?,
            allow_log_streaming: file.allow_log_streaming,
            streamed_log: resources::streamed_log(&file.components).with_context(all)?,
            job_components: job_components.into_iter().map(|it| it.path).collect(),
            for_workers,
        };
        let resources = Resources {
            components: file.components,
            context: all(),
            slurm,
        };
        Ok((local, resources))
    }
}

/// `local/NAME`, or else the default that the kit came with.
fn find(kit: &Kit, name: &str) -> Result<Option<PathBuf>> {
    for name in [name.into(), format!("{name}.default")] {
        let path = kit.folder.join("local").join(name);
        if files::is_there(&path)? {
            return Ok(Some(path));
        }
    }
    Ok(None)
}

fn ending_in(kit: &Kit, endings: &[&str]) -> Result<Vec<PathBuf>> {
    let mut paths = files::list(&kit.folder.join("local"))?;
    paths.extend(files::list(&kit.folder.join("startup"))?);
    paths.retain(|path| {
        let name = files::name_of(path);
        !name.starts_with('.') && endings.iter().any(|ending| name.ends_with(ending))
    });
    Ok(paths)
}

fn merged(paths: &[PathBuf]) -> Result<ResourcesFile> {
    let mut all = ResourcesFile::default();
    for path in paths {
        let file: ResourcesFile = files::read_json(path)?;
        if let Some(Component { path: class, .. }) = file.app_validator {
            bail!(
                "fedferry cannot run the app_validator {class} of {}; remove it, or run this site with NVFlare",
                path.display()
            );
        }
        all.components.extend(file.components);
        all.relay_config = file.relay_config.or(all.relay_config);
        all.allow_log_streaming = file.allow_log_streaming.or(all.allow_log_streaming);
    }
    Ok(all)
}

fn route(kit: &Kit, relay: Option<Relay>) -> Result<Route> {
    let Some(relay) = relay else {
        return Ok(Route::direct(kit));
    };
    fedferry_net::check_name(&relay.fqcn)?;
    let identity = relay.auth_identity.unwrap_or(relay.identity);
    let trust = kit.trust.clone().with_common_name(&relay.fqcn, &identity);
    Ok(Route {
        security: super::security(relay.connection_security.as_deref(), trust, &kit.folder)?,
        url: Url::new(relay.scheme.parse()?, &relay.address)?,
        peer: relay.fqcn,
    })
}

impl WorkerListener {
    fn read(config: &Json) -> Result<Self> {
        let internal = &config["internal"];
        let settings = &config["internal"]["resources"];
        let host = settings["host"].as_str().unwrap_or("localhost");
        let is_local =
            Url::new(Scheme::Tcp, &format!("{host}:0")).is_ok_and(|url| url.is_loopback());
        let security = settings["connection_security"].as_str().unwrap_or("clear");
        ensure!(
            is_local && security == "clear",
            "fedferry serves only its own workers, on loopback and in clear; remove the host and connection_security under internal"
        );
        let listed = ["port", "ports"]
            .into_iter()
            .flat_map(|key| match &settings[key] {
                Json::Null => &[],
                Json::Array(items) => &items[..],
                item => std::slice::from_ref(item),
            });
        let range =
            |item| ports_in(item).with_context(|| format!("{item} is neither a port nor LOW-HIGH"));
        let ports = listed.map(range).collect::<Result<Vec<_>>>()?;
        let scheme = internal["scheme"].as_str().unwrap_or("tcp").parse()?;
        Ok(Self {
            scheme,
            ports: if ports.is_empty() { vec![0..=0] } else { ports },
        })
    }
}

fn ports_in(item: &Json) -> Option<RangeInclusive<u16>> {
    let text = item.as_str().map_or_else(|| item.to_string(), String::from);
    let (low, high) = text.split_once('-').unwrap_or((&text, &text));
    let (low, high) = (low.trim().parse().ok()?, high.trim().parse().ok()?);
    (low <= high).then_some(low..=high)
}

pub const OWN_CONFIG: &str = "local/config.toml";

/// An error may quote the file, so it must stay at the site too.
pub fn read_own_config(kit: &Path) -> Result<Table> {
    let path = kit.join(OWN_CONFIG);
    if !files::is_there(&path)? {
        return Ok(Table::new());
    }
    let text = files::read_toml_text(&path)?;
    let read = || {
        let config: Table = text.parse()?;
        for name in ["config", "site_config"] {
            let is_heading = config.get(name).is_some_and(toml::Value::is_table);
            ensure!(
                !is_heading,
                "the whole file is laid over the job's [config], so remove its heading [{name}]"
            );
        }
        Ok(config)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}

#[derive(Deserialize)]
pub struct PrivacyScopes {
    #[serde(default)]
    scopes: Vec<Scope>,
    pub default_scope: Option<String>,
}

#[derive(Deserialize)]
pub struct Scope {
    pub name: String,
    #[serde(default)]
    pub task_data_filters: Vec<Json>,
    #[serde(default)]
    pub task_result_filters: Vec<Json>,
}

impl PrivacyScopes {
    /// The scope that a job asks for, or the default if it names none.
    pub fn scope(&self, asked: &str) -> Result<Option<&Scope>> {
        if self.scopes.is_empty() {
            return Ok(None);
        }
        let name = if asked.is_empty() {
            self.default_scope.as_deref().unwrap_or_default()
        } else {
            asked
        };
        let found = self.scopes.iter().find(|scope| scope.name == name);
        let names = self.names();
        ensure!(
            found.is_some(),
            "the privacy scope {asked:?} is not allowed; this site has {names:?}"
        );
        Ok(found)
    }

    pub fn names(&self) -> Vec<&str> {
        self.scopes
            .iter()
            .map(|scope| scope.name.as_str())
            .collect()
    }
}
