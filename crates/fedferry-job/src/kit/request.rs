//! A kit's side of joining or renewing: it makes its own keys, and takes the certificates for them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fedferry_net::{Identity, Roots};

use super::answer::SignedCertificates;
use super::keys::{self, CERTIFICATE, Request};
use super::provision::{write_researcher_settings, write_site_settings};
use super::{CLIENT, Fingerprint, Kind, REQUEST, ROOT, SUBMITTER, kind_of, look_for_config};
use crate::support::files;
use crate::support::names::{self, SERVER};

pub struct Requested {
    pub name: String,
    pub file: PathBuf,
    pub fingerprint: String,
    pub is_renewal: bool,
}

pub struct Accepted {
    pub name: String,
    pub server: String,
    pub root_fingerprint: String,
    pub change: KitChange,
}

pub enum KitChange {
    Completed,
    Renewed,
    /// It has accepted that answer before.
    None,
}

/// A kit, or a folder that is to become a site's or a researcher's.
struct Applicant {
    folder: PathBuf,
    is_complete: bool,
    is_server: bool,
}

/// The files of one key and its certificate.
struct Credentials {
    stem: &'static str,
    certificate: PathBuf,
    key: PathBuf,
    /// A renewal's key waits here, so that the kit works meanwhile.
    next_key: PathBuf,
}

impl Applicant {
    fn at(folder: &Path) -> Result<Self> {
        Ok(match look_for_config(folder)? {
            Some((folder, config)) => Self {
                folder,
                is_complete: true,
                is_server: kind_of(&config) == Kind::Server,
            },
            None => Self {
                folder: folder.into(),
                is_complete: false,
                is_server: false,
            },
        })
    }

    fn startup(&self, name: &str) -> PathBuf {
        self.folder.join("startup").join(name)
    }

    fn credentials(&self) -> Vec<Credentials> {
        let stems: &[_] = if self.is_server {
            &[SERVER, SUBMITTER]
        } else {
            &[CLIENT]
        };
        let files_of = |stem: &&'static str| Credentials {
            stem,
            certificate: self.startup(&format!("{stem}.crt")),
            key: self.startup(&format!("{stem}.key")),
            next_key: self.startup(&format!("{stem}.next.key")),
        };
        stems.iter().map(files_of).collect()
    }

    /// The name in a complete kit's certificate.
    fn common_name(&self) -> Result<String> {
        let file = &self.credentials()[0].certificate;
        keys::name_in(&files::read_text(file)?).with_context(|| file.display().to_string())
    }

    /// The name to ask for. A complete kit keeps its own.
    fn name_to_ask(&self, wanted: Option<&str>) -> Result<String> {
        if !self.is_complete {
            let name = wanted
                .context("a new kit needs the site's name, or the researcher's; add --name NAME")?;
            names::check_sites(&[name.into()])?;
            return Ok(name.into());
        }
        let common_name = self.common_name()?;
        let own = if self.is_server { SERVER } else { &common_name };
        ensure!(
            wanted.is_none_or(|wanted| wanted == own || wanted == common_name),
            "it is the kit of {own}; renew it with --name {own}, or choose a new folder"
        );
        Ok(own.into())
    }
}

/// Writes the kit's request. A key that still waits for its answer is used again.
pub fn request(folder: &Path, name: Option<&str>) -> Result<Requested> {
    let write = || {
        let kit = Applicant::at(folder)?;
        let name = kit.name_to_ask(name)?;
        ensure!(
            !files::is_there(&kit.startup("signature.json"))?,
            "NVFlare has made and signed it, so ask its project's admin for a new one"
        );
        files::create_folder(&kit.folder.join("startup"))?;
        let mut text = String::new();
        for credentials in kit.credentials() {
            let file = if kit.is_complete {
                &credentials.next_key
            } else {
                &credentials.key
            };
            if !files::is_there(file)? {
                files::write_durably(file, keys::generate()?.serialize_pem().as_bytes())?;
            }
            let key = keys::parse(&files::read_text(file)?);
            let key = key.with_context(|| file.display().to_string())?;
            let subject = if kit.is_server {
                credentials.stem
            } else {
                &name
            };
            text += &Request::write(subject, &key)?;
        }
        let file = kit.folder.join(REQUEST);
        files::write(&file, &text)?;
        Ok(Requested {
            name,
            file,
            fingerprint: Request::fingerprint_of(&Request::all_in(&text)?),
            is_renewal: kit.is_complete,
        })
    };
    write().with_context(|| format!("cannot make a request for {}", folder.display()))
}

/// Completes or renews the kit. After a crash, doing it again finishes it.
///
/// Anyone can answer a request with a root of their own. So the answer's must be the `expected` one, or the kit's own,
/// or else one that the operator can `confirm`.
pub fn accept(
    folder: &Path,
    answer: &Path,
    expected: Option<&Fingerprint>,
    confirm: impl FnOnce(&Fingerprint) -> Result<()>,
) -> Result<Accepted> {
    let text = files::read_text(answer)?;
    let install = || {
        let kit = Applicant::at(folder)?;
        let answer = SignedCertificates::decode(&text)?;
        let root = Fingerprint::of_root(&answer.root);
        ensure!(
            expected.is_none_or(|expected| *expected == root),
            "its root is not the one that --root names; check those digits with the authority, and have the answer sent again"
        );
        if kit.is_complete {
            let own_root = keys::first_certificate(&files::read_text(&kit.startup(ROOT))?)?;
            ensure!(
                own_root == answer.root,
                "it comes from another federation's root; to join that one, make a request in a new folder"
            );
        } else if expected.is_none() {
            confirm(&root)?;
        }
        install(&kit, &answer)
    };
    install().with_context(|| {
        format!(
            "the kit {} cannot accept {}",
            folder.display(),
            answer.display()
        )
    })
}

fn install(kit: &Applicant, answer: &SignedCertificates) -> Result<Accepted> {
    let root = keys::block(CERTIFICATE, &answer.root);
    let roots = Roots::from_pem(root.as_bytes())?;
    let credentials = kit.credentials();
    let certificates: Vec<_> = answer
        .certificates
        .iter()
        .map(|der| keys::block(CERTIFICATE, der))
        .collect();
    let is_ours = |(own, certificate): (&Credentials, &String)| {
        belong_together(certificate, &own.next_key) || belong_together(certificate, &own.key)
    };
    ensure!(
        certificates.len() == credentials.len()
            && credentials.iter().zip(&certificates).all(is_ours),
        "it answers no request of this kit; send its {REQUEST} from `fedferry kit request`"
    );
    let mut pairs = credentials.iter().zip(&certificates);
    let change = if !kit.is_complete {
        KitChange::Completed
    } else if pairs.any(|(own, certificate)| belong_together(certificate, &own.next_key)) {
        KitChange::Renewed
    } else {
        ensure!(
            credentials.iter().all(|own| !own.next_key.exists()),
            "it is the answer to an earlier request, and renews nothing; accept the answer to the kit's present {REQUEST}"
        );
        KitChange::None
    };
    let mut is_researcher = false;
    for certificate in &certificates {
        is_researcher = Kind::of(&roots.verify(certificate.as_bytes())?) == Some(Kind::Researcher);
    }
    let name = keys::name_in(&certificates[0])?;
    ensure!(
        !kit.is_complete || name == kit.common_name()?,
        "it is for the name {name:?}, which is not this kit's"
    );

    for (own, certificate) in credentials.iter().zip(&certificates) {
        files::write_public(&own.certificate, certificate.as_bytes())?;
        if belong_together(certificate, &own.next_key) {
            fs::rename(&own.next_key, &own.key)
                .with_context(|| format!("cannot write {}", own.key.display()))?;
        }
    }
    if !kit.is_complete {
        files::write_public(&kit.startup(ROOT), root.as_bytes())?;
        if is_researcher {
            write_researcher_settings(&kit.folder, &answer.server)?;
        } else {
            write_site_settings(&kit.folder, &name, &answer.server, None)?;
        }
    }
    Ok(Accepted {
        name: if kit.is_server { SERVER.into() } else { name },
        server: answer.server.to_string(),
        root_fingerprint: keys::fingerprint(&answer.root),
        change,
    })
}

fn belong_together(certificate: &str, key: &Path) -> bool {
    files::read_text(key)
        .is_ok_and(|key| Identity::from_pem(certificate.as_bytes(), key.as_bytes()).is_ok())
}
