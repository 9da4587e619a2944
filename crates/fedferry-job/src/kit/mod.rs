//! Startup kits, in NVFlare's layout.

mod answer;
mod authority;
pub mod expiry;
mod keys;
mod known_sites;
mod launcher;
mod local;
mod metric_kinds;
mod policy;
mod provision;
mod register;
mod request;
mod resources;
mod revoked;
mod server_policy;
mod slurm_pool;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use fedferry_net::{Certificate, Identity, Roots, Security, Trust, Url};
use serde::Deserialize;

use crate::support::files;
use crate::support::names::{self, SERVER};
use resources::Component;

pub use authority::{Authority, Federation, Issued, Kind, SUBMITTER_NAME};
pub use keys::Fingerprint;
pub use known_sites::KnownSites;
pub use launcher::{ConfinementSettings, LauncherSettings, SlurmSettings};
pub use local::{Local, OWN_CONFIG, Resources, Scope, WorkerListener, read_own_config};
pub use metric_kinds::{MetricKind, MetricKinds};
pub use policy::{POLICY, SitePolicy};
pub use provision::{Approval, NewMembers, provision};
pub(crate) use register::REGISTER;
pub use register::{Register, Signing};
pub use request::{KitChange, accept, request};
pub use revoked::{KnownRevocations, Renewals, RevocationFile, SignedList};
pub use server_policy::ServerPolicy;
pub use slurm_pool::{ANY_GPU, slurm_gres};

const FORMAT_VERSION: u32 = 2;
const SITE_CONFIG: &str = "fed_client.json";
const SERVER_CONFIG: &str = "fed_server.json";
const RESEARCHER_CONFIG: &str = "fed_researcher.json";
const ROOT: &str = "rootCA.pem";
const REQUEST: &str = "request.pem";
/// How the names of the files with a kit's certificates and keys begin.
const CLIENT: &str = "client";
const SUBMITTER: &str = "submitter";

/// Where fedferry keeps its own files within a kit.
pub fn state_folder(kit: &Path) -> PathBuf {
    kit.join(".fedferry")
}

/// What a site, a researcher or a server needs to take part.
pub struct Kit {
    /// Absolute, since jobs run in other folders.
    pub folder: PathBuf,
    pub kind: Kind,
    /// The site's or the researcher's name, or `server`.
    pub name: String,
    pub project: String,
    pub federation: Federation,
    pub server_url: Url,
    /// The common name in the server's certificate.
    pub server_identity: String,
    pub identity: Identity,
    pub roots: Roots,
    pub trust: Trust,
    /// Of links between sites and the server.
    pub security: Security,
    pub require_signed_jobs: bool,
    /// The site's place in a hierarchy of sites, which is usually just its name.
    pub full_name: String,
    pub is_leaf: bool,
    /// Whether it is made for one `run`, so that nothing is to be noted in it.
    pub is_throwaway: bool,
}

/// The cell that a site dials.
pub struct Route {
    pub url: Url,
    pub security: Security,
    pub peer: String,
}

impl Route {
    /// To the server itself.
    pub fn direct(kit: &Kit) -> Self {
        Self {
            url: kit.server_url.clone(),
            security: kit.security.clone(),
            peer: SERVER.into(),
        }
    }

    /// The name of a site's own cell. Behind a relay it lies below the relay's.
    pub fn cell_of(&self, site: &str) -> String {
        if self.peer == SERVER {
            site.into()
        } else {
            format!("{}.{site}", self.peer)
        }
    }
}

#[derive(Deserialize)]
struct Config {
    format_version: u32,
    servers: Vec<ServerEntry>,
    client: Option<Credentials>,
    require_signed_jobs: Option<bool>,
    #[serde(default)]
    components: Vec<Component>,
    #[serde(default)]
    overseer_agent: serde_json::Value,
}

#[derive(Deserialize)]
struct ServerEntry {
    name: String,
    service: Service,
    identity: Option<String>,
    auth_identity: Option<String>,
    #[serde(flatten)]
    credentials: Option<Credentials>,
}

#[derive(Deserialize)]
struct Service {
    scheme: String,
    target: Option<String>,
}

#[derive(Deserialize)]
struct Credentials {
    ssl_private_key: PathBuf,
    ssl_cert: PathBuf,
    ssl_root_cert: PathBuf,
    connection_security: Option<String>,
    #[serde(default)]
    auth_identity_map: BTreeMap<String, String>,
    fqsn: Option<String>,
    is_leaf: Option<bool>,
}

impl Kit {
    /// Whether it has the name of the kit's server.
    pub fn is_of_server(&self, certificate: &Certificate) -> bool {
        Certificate::name_for_host(&certificate.name)
            == Certificate::name_for_host(&self.server_identity)
    }

    /// Opens a kit of any kind.
    pub fn open(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| format!("cannot use the kit {}", folder.display()))
    }

    pub fn open_site(folder: &Path) -> Result<Self> {
        let kit = Self::open(folder)?;
        ensure!(
            kit.kind == Kind::Site,
            "{} is a {}'s kit; a site needs the kit that has its own name",
            folder.display(),
            kit.kind.noun()
        );
        Ok(kit)
    }

    pub fn open_server(folder: &Path) -> Result<Self> {
        let kit = Self::open(folder)?;
        ensure!(
            kit.kind == Kind::Server,
            "{} is the kit of the {} {}; the coordinator needs the server's",
            folder.display(),
            kit.kind.noun(),
            kit.name
        );
        Ok(kit)
    }

    fn read(folder: &Path) -> Result<Self> {
        let (folder, path) = find_config(folder)?;
        let shown = path.display();
        let config: Config = files::read_json(&path)?;
        files::check_version(config.format_version.into(), FORMAT_VERSION)
            .with_context(|| shown.to_string())?;
        if let Some(Component { path: class, .. }) = config.components.first() {
            bail!(
                "fedferry cannot run the component {class} of {shown}; run this site with NVFlare"
            );
        }
        let server = config.servers.into_iter().next();
        let server = server.with_context(|| format!("{shown} lists no server"))?;
        let kind = kind_of(&path);
        let dials = kind != Kind::Server;
        let credentials = if dials {
            config.client
        } else {
            server.credentials
        };
        let credentials = credentials
            .with_context(|| format!("{shown} does not name its certificates and key"))?;

        // Up to NVFlare 2.7 it stands elsewhere, as HOST:PORT:ADMIN_PORT.
        let end_point = config.overseer_agent["args"]["sp_end_point"].as_str();
        let older = end_point.and_then(|text| Some(text.rsplit_once(':')?.0));
        let target = server
            .service
            .target
            .as_deref()
            .or(older)
            .with_context(|| {
                format!("{shown} names no server address; overseers are not supported")
            })?;

        let startup = folder.join("startup");
        let roots_file = startup.join(&credentials.ssl_root_cert);
        let roots = read_roots(&roots_file)?;
        check_signatures(&startup, &roots)?;
        let identity = read_identity(
            &startup.join(&credentials.ssl_cert),
            &startup.join(&credentials.ssl_private_key),
            &roots,
        )?;
        let own_name = identity.certificate().name.clone();
        let (name, server_identity) = if dials {
            names::check_members(kind.noun(), std::slice::from_ref(&own_name))?;
            let lacking = || format!("{shown} lacks the server's identity");
            (own_name, server.identity.with_context(lacking)?)
        } else {
            (SERVER.into(), own_name)
        };
        let mut trust = Trust::new(identity.clone(), roots.clone()).with_common_name(
            SERVER,
            server.auth_identity.as_ref().unwrap_or(&server_identity),
        );
        for (cell, common_name) in &credentials.auth_identity_map {
            trust = trust.with_common_name(cell, common_name);
        }
        Ok(Self {
            security: security(
                credentials.connection_security.as_deref(),
                trust.clone(),
                &folder,
            )?,
            server_url: Url::new(server.service.scheme.parse()?, target)?,
            project: server.name,
            federation: Federation::of_roots(&roots_file)?,
            is_throwaway: false,
            require_signed_jobs: config.require_signed_jobs.unwrap_or(true),
            full_name: credentials.fqsn.unwrap_or_else(|| name.clone()),
            is_leaf: credentials.is_leaf.unwrap_or(true),
            folder,
            kind,
            name,
            server_identity,
            identity,
            roots,
            trust,
        })
    }

    /// Whether the site neither works for another site nor has others work for it.
    pub fn is_top_leaf(&self) -> bool {
        self.is_leaf && !self.full_name.contains('.')
    }

    pub fn revocation_file(&self) -> RevocationFile {
        RevocationFile::of_kit(&self.folder, &self.roots)
    }

    /// The certificate with which a coordinator signs apps.
    pub fn submitter(&self) -> Result<Identity> {
        let [certificate, key] =
            ["submitter.crt", "submitter.key"].map(|name| self.folder.join("startup").join(name));
        read_identity(&certificate, &key, &self.roots)
            .context("the coordinator needs a kit from `fedferry provision`")
    }
}

/// The kit's folder and its main file. People also name its `startup` folder.
pub fn find_config(folder: &Path) -> Result<(PathBuf, PathBuf)> {
    if let Some(found) = look_for_config(folder)? {
        return Ok(found);
    }
    ensure!(folder.exists(), "there is no such folder");
    ensure!(
        !folder.join(REQUEST).exists(),
        "its request has had no answer yet; have {REQUEST} signed, and complete the kit with `fedferry kit accept`"
    );
    bail!(
        "it has neither startup/{SITE_CONFIG} nor startup/{SERVER_CONFIG}; name one of the folders that provisioning made"
    )
}

/// As [`find_config`], with `None` for a folder that is no kit.
fn look_for_config(folder: &Path) -> Result<Option<(PathBuf, PathBuf)>> {
    if !files::is_there(folder)? || !folder.is_dir() {
        return Ok(None);
    }
    let mut folder = folder.canonicalize()?;
    if folder.ends_with("startup") && !files::is_there(&folder.join("startup"))? {
        folder.pop();
    }
    for name in [SITE_CONFIG, SERVER_CONFIG, RESEARCHER_CONFIG] {
        let config = folder.join("startup").join(name);
        if files::is_there(&config)? {
            return Ok(Some((folder, config)));
        }
    }
    Ok(None)
}

/// The policy of a site's kit, even one whose certificate has expired.
pub fn site_policy(folder: &Path) -> Result<SitePolicy> {
    let (folder, path) = find_config(folder)?;
    let config: Config = files::read_json(&path)?;
    let roots = config.client.map_or(ROOT.into(), |it| it.ssl_root_cert);
    let federation = Federation::of_roots(&folder.join("startup").join(roots))?;
    SitePolicy::read(&folder, federation)
}

/// The folder of a site's kit, even one whose certificate has expired.
pub fn site_folder(folder: &Path) -> Result<PathBuf> {
    let shown = folder.display();
    let (found, config) =
        find_config(folder).with_context(|| format!("cannot use the kit {shown}"))?;
    let kind = kind_of(&config);
    ensure!(
        kind == Kind::Site,
        "{shown} is a {}'s kit; name a site's",
        kind.noun()
    );
    Ok(found)
}

/// That of the kit whose `config` [`find_config`] has found.
pub fn kind_of(config: &Path) -> Kind {
    match files::name_of(config).as_str() {
        SERVER_CONFIG => Kind::Server,
        RESEARCHER_CONFIG => Kind::Researcher,
        _ => Kind::Site,
    }
}

/// What a `connection_security` means for a cell whose kit is in `folder`.
fn security(name: Option<&str>, trust: Trust, folder: &Path) -> Result<Security> {
    let custom_root = folder.join("startup/customRootCA.pem");
    Ok(match name.unwrap_or("mtls") {
        "mtls" => Security::Mutual(trust),
        "tls" if files::is_there(&custom_root)? => {
            Security::OneWay(trust.with_roots(read_roots(&custom_root)?))
        }
        "tls" => Security::OneWay(trust),
        "clear" => Security::Clear,
        other => {
            bail!("the connection_security {other:?} is not supported; use mtls, tls or clear")
        }
    })
}

fn read_roots(path: &Path) -> Result<Roots> {
    Roots::from_pem(files::read_text(path)?.as_bytes()).with_context(|| path.display().to_string())
}

/// Some kits are signed by the federation's root. Then what the signatures name must be as it was signed.
fn check_signatures(startup: &Path, roots: &Roots) -> Result<()> {
    let path = startup.join("signature.json");
    if !files::is_there(&path)? {
        return Ok(());
    }
    let signatures: BTreeMap<String, String> = files::read_json(&path)?;
    let is_guarded = |name: &str| {
        name.starts_with("fed_")
            || [".crt", ".key", ".pem"]
                .iter()
                .any(|end| name.ends_with(end))
    };
    for file in files::list(startup)? {
        let name = files::name_of(&file);
        if is_guarded(&name) && name != "customRootCA.pem" {
            let content = std::fs::read(&file)?;
            let signature = signatures.get(&name).map_or("", String::as_str);
            let signature = BASE64_STANDARD.decode(signature).unwrap_or_default();
            ensure!(
                roots.have_signed(&content, &signature),
                "startup/{name} is not what signature.json says; restore it"
            );
        }
    }
    Ok(())
}

fn read_identity(certificate: &Path, key: &Path, roots: &Roots) -> Result<Identity> {
    let certificate_pem = files::read_text(certificate)?;
    let key_pem = files::read_text(key)?;
    let identity = Identity::from_pem(certificate_pem.as_bytes(), key_pem.as_bytes());
    let checked =
        identity.and_then(|identity| roots.verify(identity.certificate_pem()).map(|_| identity));
    checked.with_context(|| format!("{} with {}", certificate.display(), key.display()))
}
