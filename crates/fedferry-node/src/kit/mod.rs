//! Startup kits, in NVFlare's layout.

mod local;
mod provision;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_net::{Identity, Roots, Security, Url};
use serde::Deserialize;

pub(crate) use local::{Local, resources_for};
pub(crate) use provision::{Authority, provision};

use crate::files;
use crate::protocol::{self, SERVER};

const FORMAT_VERSION: u32 = 2;
const SITE_CONFIG: &str = "fed_client.json";
const SERVER_CONFIG: &str = "fed_server.json";

/// What a site or a server needs to take part.
pub(crate) struct Kit {
    /// Absolute, since jobs run in other folders.
    pub(crate) folder: PathBuf,
    /// Its cell's name.
    pub(crate) name: String,
    pub(crate) project: String,
    pub(crate) server_url: Url,
    /// The common name in the server's certificate.
    pub(crate) server_identity: String,
    pub(crate) identity: Identity,
    pub(crate) roots: Roots,
    pub(crate) security: Security,
    pub(crate) require_signed_jobs: bool,
}

#[derive(Deserialize)]
struct Config {
    format_version: u32,
    servers: Vec<ServerEntry>,
    client: Option<Credentials>,
    require_signed_jobs: Option<bool>,
}

#[derive(Deserialize)]
struct ServerEntry {
    name: String,
    service: Service,
    identity: Option<String>,
    #[serde(flatten)]
    credentials: Option<Credentials>,
}

#[derive(Deserialize)]
struct Service {
    scheme: String,
    target: String,
}

#[derive(Deserialize)]
struct Credentials {
    ssl_private_key: PathBuf,
    ssl_cert: PathBuf,
    ssl_root_cert: PathBuf,
    connection_security: Option<String>,
}

impl Kit {
    /// Opens a site's kit or a server's.
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        Self::read(folder).with_context(|| format!("cannot use the kit {}", folder.display()))
    }

    pub(crate) fn open_site(folder: &Path) -> Result<Self> {
        let kit = Self::open(folder)?;
        ensure!(
            kit.name != SERVER,
            "{} is a server's kit; a site needs the kit that has its own name",
            folder.display()
        );
        Ok(kit)
    }

    pub(crate) fn open_server(folder: &Path) -> Result<Self> {
        let kit = Self::open(folder)?;
        ensure!(
            kit.name == SERVER,
            "{} is the kit of the site {}; the coordinator needs the server's",
            folder.display(),
            kit.name
        );
        Ok(kit)
    }

    fn read(folder: &Path) -> Result<Self> {
        let (folder, path) = find_config(folder)?;
        let config: Config = files::read_json(&path)?;
        let version = config.format_version;
        ensure!(version == FORMAT_VERSION, "{} has format_version {version}, not {FORMAT_VERSION}", path.display());
        let server =
            config.servers.into_iter().next().with_context(|| format!("{} lists no server", path.display()))?;
        let is_site = path.ends_with(SITE_CONFIG);
        let credentials = if is_site { config.client } else { server.credentials };
        let credentials =
            credentials.with_context(|| format!("{} does not name its certificates and key", path.display()))?;

        let startup = folder.join("startup");
        let root_path = startup.join(&credentials.ssl_root_cert);
        let roots = Roots::from_pem(files::read_text(&root_path)?.as_bytes())
            .with_context(|| root_path.display().to_string())?;
        let identity =
            read_identity(&startup.join(&credentials.ssl_cert), &startup.join(&credentials.ssl_private_key), &roots)?;
        let own_name = identity.certificate().name.clone();
        let (name, server_identity) = if is_site {
            protocol::check_sites(std::slice::from_ref(&own_name))?;
            (own_name, server.identity.with_context(|| format!("{} lacks the server's identity", path.display()))?)
        } else {
            (SERVER.into(), own_name)
        };
        let common_names = BTreeMap::from([(SERVER.into(), server_identity.clone())]);
        let security = match credentials.connection_security.as_deref().unwrap_or("mtls") {
            "mtls" => Security::Mutual { identity: identity.clone(), roots: roots.clone(), common_names },
            other => bail!("the connection_security {other:?} is not supported; use mtls"),
        };
        let server_url = Url::new(server.service.scheme.parse()?, &server.service.target)?;
        let (project, require_signed_jobs) = (server.name, config.require_signed_jobs.unwrap_or(true));
        Ok(Self { folder, name, project, server_url, server_identity, identity, roots, security, require_signed_jobs })
    }

    /// The certificate with which a coordinator signs apps.
    pub(crate) fn submitter(&self) -> Result<Identity> {
        let [certificate, key] = ["submitter.crt", "submitter.key"].map(|name| self.folder.join("startup").join(name));
        read_identity(&certificate, &key, &self.roots).context("the coordinator needs a kit from `fedferry provision`")
    }
}

/// The kit's folder and its main file. People also name its `startup` folder.
pub(crate) fn find_config(folder: &Path) -> Result<(PathBuf, PathBuf)> {
    let mut folder = folder.canonicalize().context("there is no such folder")?;
    if folder.ends_with("startup") && !folder.join("startup").exists() {
        folder.pop();
    }
    let config = [SITE_CONFIG, SERVER_CONFIG]
        .map(|name| folder.join("startup").join(name))
        .into_iter()
        .find(|path| path.exists());
    let config = config.with_context(|| {
        format!("it has neither startup/{SITE_CONFIG} nor startup/{SERVER_CONFIG}; name one of the folders that provisioning made")
    })?;
    Ok((folder, config))
}

fn read_identity(certificate: &Path, key: &Path, roots: &Roots) -> Result<Identity> {
    let (certificate_pem, key_pem) = (files::read_text(certificate)?, files::read_text(key)?);
    let identity = Identity::from_pem(certificate_pem.as_bytes(), key_pem.as_bytes());
    let checked = identity.and_then(|identity| roots.verify(identity.certificate_pem()).map(|_| identity));
    checked.with_context(|| format!("{} with {}", certificate.display(), key.display()))
}
