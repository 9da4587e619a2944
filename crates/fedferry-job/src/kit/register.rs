//! An authority's folder: the root key, and the register of the certificates that it has issued and revoked.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fedferry_net::{Certificate, Url};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

use super::answer::SignedCertificates;
use super::authority::{Authority, Holder, Issued, Kind};
use super::keys::{self, Request};
use super::revoked::REVOKED;
use super::{ROOT, SUBMITTER, find_config};
use crate::support::files;
use crate::support::names::{self, SERVER};

const FORMAT_VERSION: u32 = 2;
pub(crate) const REGISTER: &str = "authority.json";
const ROOT_KEY: &str = "root.key";
/// With more, the register could grow past the size of file that is read, and no site could be revoked.
const MAX_CERTIFICATES: usize = 40_000;

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    /// The URL at which sites reach the coordinator.
    server: String,
    /// That of the latest revocation list.
    list_number: u64,
    /// The oldest first.
    certificates: Vec<Issued>,
}

pub struct Register {
    folder: PathBuf,
    authority: Authority,
    server: Url,
    stored: Stored,
    _lock: File,
}

/// What a request is signed as.
#[derive(Clone, Copy, PartialEq)]
pub enum Signing {
    NewSite,
    NewResearcher,
    /// As whatever its name has been before.
    Renewal,
    ResearcherRenewal,
    Server,
}

pub struct Signed {
    pub name: String,
    pub fingerprint: String,
    pub root_fingerprint: String,
}

impl Register {
    /// Checks that a new authority can go into `folder`, which must lie in none of `new_kits` and in no other kit.
    pub(super) fn check_place(folder: &Path, new_kits: &[PathBuf]) -> Result<()> {
        let shown = folder.display();
        ensure!(
            !files::is_there(&folder.join(REGISTER))?,
            "{shown} holds an authority already; add sites to it with `fedferry kit request` and `fedferry kit sign`"
        );
        ensure!(
            files::list(folder)?.is_empty(),
            "{shown} is not empty; give the authority a folder of its own"
        );
        let place = real_path(folder)?;
        let mut is_with_kit = place.ancestors().any(|above| find_config(above).is_ok());
        for kit in new_kits {
            let kit = real_path(kit)?;
            is_with_kit |= place.starts_with(&kit) || kit.starts_with(&place);
        }
        ensure!(
            !is_with_kit,
            "the root key must stay apart from every kit, so it cannot go into {shown}; choose another folder"
        );
        Ok(())
    }

    pub(super) fn create(
        folder: &Path,
        authority: Authority,
        server: &Url,
        certificates: Vec<Issued>,
    ) -> Result<()> {
        let lock = lock(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))
            .with_context(|| format!("cannot make {} private", folder.display()))?;
        files::write_durably(&folder.join(ROOT_KEY), authority.key_pem().as_bytes())?;
        files::write_durably(&folder.join(ROOT), authority.root.certificate_pem())?;
        let mut register = Self {
            folder: folder.into(),
            authority,
            server: server.clone(),
            stored: Stored {
                format_version: FORMAT_VERSION,
                server: server.to_string(),
                list_number: 0,
                certificates,
            },
            _lock: lock,
        };
        register.save_with_new_list()
    }

    pub fn open(folder: &Path) -> Result<Self> {
        let read = || {
            ensure!(
                files::is_there(&folder.join(REGISTER))?,
                "it has no {REGISTER}; name the folder that `fedferry provision --authority` has made"
            );
            let lock = lock(folder)?;
            let json = files::read_versioned(&folder.join(REGISTER), FORMAT_VERSION)?;
            let stored: Stored =
                serde_json::from_value(json).with_context(|| format!("{REGISTER} is damaged"))?;
            let certificate = files::read_text(&folder.join(ROOT))?;
            let key = files::read_text(&folder.join(ROOT_KEY))?;
            Ok(Self {
                folder: folder.into(),
                authority: Authority::from_pem(&certificate, &key)?,
                server: stored.server.parse()?,
                stored,
                _lock: lock,
            })
        };
        read().with_context(|| format!("cannot use the authority {}", folder.display()))
    }

    pub fn certificates(&self) -> &[Issued] {
        &self.stored.certificates
    }

    pub fn revocation_list(&self) -> PathBuf {
        self.folder.join(REVOKED)
    }

    pub fn root_fingerprint(&self) -> Result<String> {
        Ok(keys::fingerprint(&self.root_der()?))
    }

    fn root_der(&self) -> Result<Vec<u8>> {
        keys::first_certificate(str::from_utf8(self.authority.root.certificate_pem())?)
    }

    /// Answers the request in the file `request`, into the file `out`.
    pub fn sign(&mut self, request: &Path, signing: Signing, out: &Path) -> Result<Signed> {
        let refused = || format!("cannot sign {}", request.display());
        let requests = Request::all_in(&files::read_text(request)?).with_context(refused)?;
        let holders = self.holders(&requests, signing).with_context(refused)?;
        ensure!(
            self.stored.certificates.len() + requests.len() <= MAX_CERTIFICATES,
            "the authority has reached its limit of {MAX_CERTIFICATES} certificates; provision a new one"
        );
        let mut answer = SignedCertificates {
            certificates: Vec::new(),
            root: self.root_der()?,
            server: self.server.clone(),
        };
        let mut issued = Vec::new();
        for (holder, request) in holders.into_iter().zip(&requests) {
            let certificate = self.authority.issue(holder, request)?;
            self.check_key(&certificate.issued).with_context(refused)?;
            answer
                .certificates
                .push(keys::first_certificate(&certificate.pem)?);
            issued.push(certificate.issued);
        }
        let text = answer.encode(&self.authority.root)?;

        // In this order, so that a wrong --out takes no name, and no certificate exists that could not be revoked.
        check_is_free(out)?;
        files::write(out, "")?;
        self.stored.certificates.extend(issued);
        self.save()?;
        files::write(out, text)?;
        Ok(Signed {
            name: requests[0].name.clone(),
            fingerprint: Request::fingerprint_of(&requests),
            root_fingerprint: self.root_fingerprint()?,
        })
    }

    /// Whom each of `requests` gets a certificate as.
    fn holders<'a>(&'a self, requests: &'a [Request], signing: Signing) -> Result<Vec<Holder<'a>>> {
        let names: Vec<_> = requests.iter().map(|request| &*request.name).collect();
        match (&names[..], signing) {
            ([SERVER, SUBMITTER], Signing::Server) => {
                let host = &self.server.host;
                Ok(vec![Holder::Server { host }, Holder::Submitter])
            }
            (_, Signing::Server) => {
                bail!(
                    "--server takes only the request of the server's kit; for a site's, leave it out"
                )
            }
            ([SERVER, SUBMITTER], _) => {
                bail!(
                    "it asks for the server's certificates; if it comes from your own server, add --server"
                )
            }
            ([name], _) => Ok(vec![match self.kind_for(name, signing)? {
                Kind::Researcher => Holder::Researcher(name),
                _ => Holder::Site(name),
            }]),
            _ => bail!("it holds {} requests; sign one at a time", names.len()),
        }
    }

    fn kind_for(&self, name: &str, signing: Signing) -> Result<Kind> {
        let is_renewal = matches!(signing, Signing::Renewal | Signing::ResearcherRenewal);
        let asked = match signing {
            Signing::NewResearcher | Signing::ResearcherRenewal => Kind::Researcher,
            _ => Kind::Site,
        };
        let noun = asked.noun();
        names::check_members(noun, &[name.into()])?;
        check_not_host(name, &self.server)?;
        let mut members = self.of_members();
        let Some(known) = members.rfind(|issued| issued.name.eq_ignore_ascii_case(name)) else {
            ensure!(
                !is_renewal,
                "there is no {noun} {name} to renew; for a new {noun}, leave out --renew"
            );
            return Ok(asked);
        };
        ensure!(
            known.name == name,
            "the name {name} differs from {} only in case; ask for another",
            known.name
        );
        ensure!(
            known.kind == asked || signing == Signing::Renewal,
            "the name {name} is that of a {}; ask for another",
            known.kind.noun()
        );
        ensure!(
            is_renewal || known.revoked.is_none(),
            "the {noun} {name} has been revoked; to let it in again, add --renew"
        );
        ensure!(
            is_renewal,
            "the name {name} is in use; if this request comes from that {noun}, add --renew"
        );
        Ok(known.kind)
    }

    fn check_key(&self, new: &Issued) -> Result<()> {
        let same_key = self.certificates().iter();
        for old in same_key.filter(|old| old.fingerprint == new.fingerprint) {
            ensure!(
                old.revoked.is_none(),
                "its key has been revoked; ask for a request with a new one"
            );
            ensure!(
                (&old.name, old.kind) == (&new.name, new.kind),
                "its key is that of {}; ask for a request from a kit of its own",
                old.name
            );
        }
        Ok(())
    }

    fn of_members(&self) -> impl DoubleEndedIterator<Item = &Issued> {
        self.certificates().iter().filter(|it| is_of_member(it))
    }

    /// Revokes every certificate that a site or a researcher has been given, and writes a new list.
    pub fn revoke(&mut self, name: &str) -> Result<()> {
        ensure!(
            self.of_members().any(|issued| issued.name == name),
            "there is no site or researcher {name:?}, and only those can be revoked; `fedferry kit list` shows their names"
        );
        let now = OffsetDateTime::now_utc().unix_timestamp();
        for issued in &mut self.stored.certificates {
            if is_of_member(issued) && issued.name == name {
                issued.revoked.get_or_insert(now);
            }
        }
        self.save_with_new_list()
    }

    fn save_with_new_list(&mut self) -> Result<()> {
        let stored = &mut self.stored;
        stored.list_number = stored.list_number.saturating_add(1);
        let list = self
            .authority
            .revocation_list(stored.list_number, &stored.certificates)?;
        // The register first, so that no two lists have one number.
        self.save()?;
        files::write_public(&self.revocation_list(), list.as_bytes())
    }

    fn save(&mut self) -> Result<()> {
        self.stored.format_version = FORMAT_VERSION;
        let json = serde_json::to_vec_pretty(&self.stored)?;
        files::write_durably(&self.folder.join(REGISTER), &json)
    }
}

fn is_of_member(issued: &Issued) -> bool {
    [Kind::Site, Kind::Researcher].contains(&issued.kind)
}

fn lock(folder: &Path) -> Result<File> {
    files::lock_folder(folder, "another command is using it; try again")
}

pub(super) fn check_not_host(site: &str, server: &Url) -> Result<()> {
    ensure!(
        !site.eq_ignore_ascii_case(Certificate::name_for_host(&server.host)),
        "a member named {} could pose as the server; choose another name",
        server.host
    );
    Ok(())
}

/// An earlier answer may be replaced, and nothing else.
fn check_is_free(out: &Path) -> Result<()> {
    let is_answer = |text: String| text.is_empty() || SignedCertificates::decode(&text).is_ok();
    ensure!(
        !files::is_there(out)? || files::read_text(out).is_ok_and(is_answer),
        "{} exists already; choose another --out",
        out.display()
    );
    Ok(())
}

/// `path` with no links and no `..`, though its last parts may not exist yet.
fn real_path(path: &Path) -> Result<PathBuf> {
    let mut real = PathBuf::new();
    for part in std::path::absolute(path)?.components() {
        if part == Component::ParentDir {
            real.pop();
        } else {
            real.push(part);
            real = real.canonicalize().unwrap_or(real);
        }
    }
    Ok(real)
}
