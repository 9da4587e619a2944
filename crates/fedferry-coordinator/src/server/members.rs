//! Who may join, and the proof that each message must carry.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use fedferry_core::Protocol;
use fedferry_job::kit::{Kind, Kit, expiry};
use fedferry_job::proto::membership::{self, ChallengeReply, Proof, Registration, ShownToken};
use fedferry_job::support::names::{is_cell_of_person, site_of};
use fedferry_net::{Arrival, Builder, Identity, Message, Roots};
use parking_lot::Mutex;
use uuid::Uuid;

use super::admission::Admission;

/// Whom a server lets in.
pub(crate) enum Guests {
    /// The sites of its one job.
    Only(BTreeSet<String>),
    /// Every site and researcher of its federation.
    All,
}

pub(crate) struct Members {
    project: String,
    identity: Identity,
    roots: Roots,
    guests: Guests,
    admission: Arc<Admission>,
    sites: Mutex<BTreeMap<String, Member>>,
}

#[derive(Default)]
struct Member {
    nonce: Option<String>,
    token: Option<String>,
}

impl Members {
    pub(crate) fn new(kit: &Kit, guests: Guests, admission: Arc<Admission>) -> Self {
        Self {
            project: kit.project.clone(),
            identity: kit.identity.clone(),
            roots: kit.roots.clone(),
            guests,
            admission,
            sites: Mutex::default(),
        }
    }

    fn admit(&self, peer: &str) -> Result<(), String> {
        let site = site_of(peer);
        match (self.admission.kind_of(peer), &self.guests) {
            (Some(Kind::Site), Guests::Only(sites)) if !sites.contains(site) => {
                Err(format!("{peer} is not among this job's sites"))
            }
            (Some(Kind::Site), _) => {
                self.sites.lock().entry(site.into()).or_default();
                Ok(())
            }
            _ if !is_cell_of_person(peer) => Err(format!(
                "the certificate of {site} is not a site's; a site needs a kit of its own"
            )),
            (_, Guests::Only(_)) => Err(
                "this server runs one job and takes no others; its operator starts a standing one with `fedferry serve KIT`".into(),
            ),
            (None, Guests::All) => Err(format!("the certificate of {site} has no role here")),
            (Some(_), Guests::All) => Ok(()),
        }
    }

    pub(super) fn is_site(&self, name: &str) -> bool {
        self.sites.lock().contains_key(name)
    }

    /// Lets in only its guests, and from sites only what carries their token.
    pub(crate) fn protect(self: &Arc<Self>, builder: Builder) -> Builder {
        let members = self.clone();
        let builder = builder
            .exclusive_names()
            .admit(move |peer| members.admit(peer));
        let members = self.clone();
        builder.guard(move |arrival| {
            if members.is_authentic(arrival) {
                Ok(())
            } else {
                Err("the site's token is not valid".into())
            }
        })
    }

    fn is_authentic(&self, arrival: &Arrival<'_>) -> bool {
        if ShownToken::is_exempt(arrival) {
            return true;
        }
        let site = site_of(arrival.origin);
        let mut sites = self.sites.lock();
        let Some(member) = sites.get_mut(site) else {
            return true; // it is a person, whom each handler knows by the link's certificate
        };
        let Some(shown) = ShownToken::decode(arrival) else {
            return false;
        };
        // A token from before the coordinator's restart is as good as new, since our own key signed it.
        if member.token.is_none() && self.has_issued(site, &shown) {
            member.token = Some(shown.token.into());
        }
        member.token.as_deref() == Some(shown.token)
    }

    fn has_issued(&self, site: &str, shown: &ShownToken<'_>) -> bool {
        let Ok(signature) = BASE64_STANDARD.decode(shown.signature) else {
            return false;
        };
        is_uuid(shown.token)
            && self
                .identity
                .certificate()
                .has_signed(format!("{site}{}", shown.token).as_bytes(), &signature)
    }

    /// Proves who the server is, and gives the cell `origin` a nonce to prove itself with.
    pub(crate) fn challenge(&self, origin: &str, their_nonce: &str) -> Result<Message> {
        // Signing any text that a site likes would let it forge tokens.
        ensure!(is_uuid(their_nonce), "the nonce is not a UUID");
        let nonce = Uuid::new_v4().to_string();
        // A cell below a site's, such as its doctor, must not spoil the site's own registration.
        if let Some(member) = self.sites.lock().get_mut(origin) {
            member.nonce = Some(nonce.clone());
        }
        let name = &self.identity.certificate().name;
        let proof = Proof {
            certificate: Bytes::copy_from_slice(self.identity.certificate_pem()),
            signature: self
                .identity
                .sign(format!("{name}{their_nonce}").as_bytes())?
                .into(),
        };
        Ok(ChallengeReply {
            proof,
            nonce,
            protocol: Some(Protocol::OURS),
        }
        .encode(name))
    }

    pub(crate) fn register(&self, site: &str, registration: &Registration) -> Result<Message> {
        let Registration {
            project,
            proof,
            protocol,
            ..
        } = registration;
        let mut sites = self.sites.lock();
        let member = sites.get_mut(site).context("unknown site")?;
        let nonce = member
            .nonce
            .take()
            .context("it must ask for a challenge first")?;
        ensure!(
            *project == self.project,
            "its kit is for the project {project:?}, and this is {:?}",
            self.project
        );
        protocol
            .context("the coordinator's jobs need a site that runs `fedferry site`")?
            .check(site, "the coordinator")?;
        ensure!(!proof.certificate.is_empty(), "it showed no certificate");
        let certificate = self.roots.verify(&proof.certificate)?;
        let has_signed =
            certificate.has_signed(format!("{site}{nonce}").as_bytes(), &proof.signature);
        ensure!(
            certificate.name == site && Kind::of(&certificate) == Some(Kind::Site) && has_signed,
            "it did not prove that it is {site}"
        );

        expiry::warn_if_near(&certificate);

        let token = member.token.insert(Uuid::new_v4().to_string());
        let signature = self.identity.sign(format!("{site}{token}").as_bytes())?;
        Ok(membership::Admission::encode(
            token,
            &BASE64_STANDARD.encode(signature),
        ))
    }
}

/// A signature covers a name and a UUID run together. Only with the UUID's length fixed is it certain where the name
/// ends, so its shorter and longer spellings do not count.
fn is_uuid(text: &str) -> bool {
    text.len() == uuid::fmt::Hyphenated::LENGTH && Uuid::try_parse(text).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use fedferry_job::kit::Authority;

    #[test]
    fn a_token_counts_only_for_the_whole_name_that_it_was_signed_for() {
        let folder = tempfile::tempdir().unwrap();
        let url = "tcp://127.0.0.1:1".parse().unwrap();
        Authority::new()
            .unwrap()
            .write_server_kit(folder.path(), &url)
            .unwrap();
        let kit = Kit::open(folder.path()).unwrap();
        let members = Members::new(&kit, Guests::All, Admission::open(&kit).unwrap());
        let token = Uuid::new_v4().to_string();
        let signature = BASE64_STANDARD.encode(
            members
                .identity
                .sign(format!("site-10{token}").as_bytes())
                .unwrap(),
        );
        let counts = |site: &str, token: &str| {
            members.has_issued(
                site,
                &ShownToken {
                    token,
                    signature: &signature,
                },
            )
        };
        assert!(counts("site-10", &token));
        assert!(!counts("site-1", &format!("0{token}")));
        assert!(!counts(&format!("site-10{}", &token[..1]), &token[1..]));
        assert!(!counts("site-11", &token));
    }
}
