//! Making kits.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use fedferry_net::{Certificate, Url};
use fedferry_resource::Requirement;
use serde_json::{Value as Json, json};
use tokio_util::sync::CancellationToken;

use super::authority::{Authority, Holder, Issued, LEAD, PROJECT, RESEARCHER};
use super::register::{Register, check_not_host};
use super::resources::resources_for;
use super::{
    CLIENT, FORMAT_VERSION, KnownSites, MetricKinds, POLICY, RESEARCHER_CONFIG, ROOT,
    SERVER_CONFIG, SITE_CONFIG, SUBMITTER, keys,
};
use crate::support::files;
use crate::support::names::{self, SERVER};

/// Whether the sites of new kits wait for their operators to approve each app.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Approval {
    #[default]
    Needed,
    Waived,
}

const NO_APPROVAL: &str = "approve = false\n";

/// Those whose kits and keys are made together with the server's.
#[derive(Default)]
pub struct NewMembers {
    pub sites: Vec<String>,
    pub researchers: Vec<String>,
    pub approval: Approval,
}

impl NewMembers {
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let names = self.sites.iter().chain(&self.researchers);
        names.map(String::as_str)
    }

    fn check(&self, server: &Url) -> Result<()> {
        if !self.sites.is_empty() {
            names::check_sites(&self.sites)?;
        }
        names::check_members("researcher", &self.researchers)?;
        for name in &self.researchers {
            ensure!(
                !self.sites.iter().any(|it| it.eq_ignore_ascii_case(name)),
                "{name} is the name of a site and of a researcher; give each a name of its own"
            );
        }
        self.names()
            .try_for_each(|name| check_not_host(name, server))
    }
}

/// Writes `folder/server` and a kit for each member: all of them, or none. The root key is kept only if `authority`
/// names a folder for it.
pub fn provision(
    folder: &Path,
    server: &Url,
    members: &NewMembers,
    authority: Option<&Path>,
    stop: &CancellationToken,
) -> Result<()> {
    members.check(server)?;
    ensure!(
        server.port > 0,
        "sites cannot dial port 0; name the port that the coordinator will listen on"
    );
    let names = || members.names().chain([SERVER]);
    let kits: Vec<_> = names().map(|name| folder.join(name)).collect();
    for kit in &kits {
        ensure!(
            !files::is_there(kit)?,
            "{} exists already, and may be a kit in use; choose another folder",
            kit.display()
        );
    }
    if let Some(authority) = authority {
        Register::check_place(authority, &kits)?;
    }

    files::create_folder(folder)?;
    let staging = tempfile::tempdir_in(folder)
        .with_context(|| format!("cannot write in {}", folder.display()))?;
    let root = Authority::new()?;
    let mut issued = root.write_server_kit(&staging.path().join(SERVER), server)?;
    KnownSites::new(&members.sites).save(&staging.path().join(SERVER))?;
    for site in &members.sites {
        ensure!(!stop.is_cancelled(), "interrupted");
        let kit = staging.path().join(site);
        issued.push(root.write_credentials(&kit, CLIENT, Holder::Site(site))?);
        write_site_settings(&kit, site, server, None)?;
        if members.approval == Approval::Waived {
            files::write(&kit.join(POLICY), NO_APPROVAL)?;
        }
    }
    for name in &members.researchers {
        ensure!(!stop.is_cancelled(), "interrupted");
        let kit = staging.path().join(name);
        issued.push(root.write_credentials(&kit, CLIENT, Holder::Researcher(name))?);
        write_researcher_settings(&kit, server)?;
    }
    if let Some(authority) = authority {
        Register::create(authority, root, server, issued)?;
    }
    Ok(names().try_for_each(|name| fs::rename(staging.path().join(name), folder.join(name)))?)
}

impl Authority {
    pub fn write_server_kit(&self, kit: &Path, url: &Url) -> Result<Vec<Issued>> {
        let issued = vec![
            self.write_credentials(kit, SERVER, Holder::Server { host: &url.host })?,
            self.write_credentials(kit, SUBMITTER, Holder::Submitter)?,
        ];
        let mut server = credentials(SERVER);
        server["name"] = json!(PROJECT);
        server["service"] = service(url);
        let config = json!({"format_version": FORMAT_VERSION, "servers": [server]});
        write_json(&kit.join("startup").join(SERVER_CONFIG), &config)?;
        Ok(issued)
    }

    /// The kit of a site under `run`. That is the user's own machine, so the site has what the job `needs`, asks for no
    /// approval, and withholds neither metrics nor its trainer's errors.
    pub fn write_local_kit(
        &self,
        kit: &Path,
        site: &str,
        server: &Url,
        needs: &Requirement,
    ) -> Result<()> {
        self.write_credentials(kit, CLIENT, Holder::Site(site))?;
        let policy = format!("{NO_APPROVAL}{}\n", MetricKinds::all().line());
        files::write(&kit.join(POLICY), policy)?;
        write_site_settings(kit, site, server, Some(needs))
    }

    /// Writes a new key, its certificate and the root's.
    fn write_credentials(&self, kit: &Path, stem: &str, holder: Holder<'_>) -> Result<Issued> {
        let startup = kit.join("startup");
        let key = keys::generate()?;
        let certificate = self.issue(holder, &key)?;
        files::write(&startup.join(format!("{stem}.crt")), certificate.pem)?;
        files::write_durably(
            &startup.join(format!("{stem}.key")),
            key.serialize_pem().as_bytes(),
        )?;
        files::write(&startup.join(ROOT), self.root.certificate_pem())?;
        Ok(certificate.issued)
    }
}

/// What a site's kit has beside its certificates and key. Files that are in `local` already stay as they are.
pub(super) fn write_site_settings(
    kit: &Path,
    site: &str,
    server: &Url,
    local: Option<&Requirement>,
) -> Result<()> {
    let mut resources = resources_for(&local.cloned().unwrap_or_default())?;
    resources["allow_log_streaming"] = local.is_some().into();
    for (name, content) in [
        ("resources.json", resources),
        ("authorization.json", usual_rights()),
    ] {
        let path = kit.join("local").join(name);
        if !files::is_there(&path)? {
            write_json(&path, &content)?;
        }
    }

    let mut client = credentials(CLIENT);
    client["fqsn"] = json!(site);
    client["is_leaf"] = json!(true);
    // Last, since it is what makes a folder a kit.
    write_dialer_config(&kit.join("startup").join(SITE_CONFIG), client, server)
}

/// The `authorization.json` of a new kit.
pub(super) fn usual_rights() -> Json {
    let permissions = json!({LEAD: rights_to_run_jobs(), RESEARCHER: rights_to_run_jobs()});
    json!({"format_version": "1.0", "permissions": permissions})
}

pub(super) fn rights_to_run_jobs() -> Json {
    json!({"submit_job": "any", "byoc": "any", "manage_job": "n:submitter", "view": "any"})
}

pub(super) fn write_researcher_settings(kit: &Path, server: &Url) -> Result<()> {
    let path = kit.join("startup").join(RESEARCHER_CONFIG);
    write_dialer_config(&path, credentials(CLIENT), server)
}

fn write_dialer_config(path: &Path, client: Json, server: &Url) -> Result<()> {
    let identity = Certificate::name_for_host(&server.host);
    let server = json!({"name": PROJECT, "service": service(server), "identity": identity});
    let config = json!({"format_version": FORMAT_VERSION, "servers": [server], "client": client});
    write_json(path, &config)
}

/// The settings that name a certificate, its key and the root.
fn credentials(stem: &str) -> Json {
    json!({
        "ssl_private_key": format!("{stem}.key"),
        "ssl_cert": format!("{stem}.crt"),
        "ssl_root_cert": ROOT,
        "connection_security": "mtls",
    })
}

fn service(url: &Url) -> Json {
    json!({"scheme": url.scheme.to_string(), "target": url.target()})
}

fn write_json(path: &Path, value: &Json) -> Result<()> {
    files::write(path, format!("{value:#}\n"))
}
