//! A federation's root, and the certificates that it issues. The root also tells whose server a kit belongs to, since a
//! server could claim to be of either kind.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use fedferry_net::{Certificate, Identity, Proxy, Url};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, DistinguishedName,
    DnType, IsCa, Issuer, KeyIdMethod, KeyPair, KeyUsagePurpose, PublicKeyData, RevokedCertParams,
    SerialNumber,
};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;
use uuid::Uuid;

use super::keys::{self, CERTIFICATE};
use crate::support::files;
use crate::support::names::SERVER;

pub(super) const PROJECT: &str = "fedferry";
/// How a root's name begins. The space keeps it from being any cell's name.
pub(super) const ROOT_PREFIX: &str = "fedferry root ";
const DAY: Duration = Duration::from_hours(24);
const VALID_DAYS: u32 = 730;
/// Long enough for many renewals.
const ROOT_VALID_DAYS: u32 = 7305;
/// The roles in certificates.
pub(super) const LEAD: &str = "lead";
pub(super) const RESEARCHER: &str = "researcher";
/// The name with which the server's own kit signs jobs.
pub const SUBMITTER_NAME: &str = "submitter@fedferry";
/// NVFlare keeps a person's role in this field of the subject.
const UNSTRUCTURED_NAME: [u64; 7] = [1, 2, 840, 113_549, 1, 9, 2];

/// Whom a certificate is for. Its subject and its rights follow from this alone.
#[derive(Clone, Copy)]
pub(super) enum Holder<'a> {
    Site(&'a str),
    Researcher(&'a str),
    Server { host: &'a str },
    Submitter,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Site,
    Researcher,
    Server,
    /// The server's own kit, where it signs or submits jobs.
    Submitter,
}

impl Kind {
    /// By its role, if that is one of ours. A server's certificate has none, and so passes for a site's.
    pub fn of(certificate: &Certificate) -> Option<Self> {
        match certificate.role.as_str() {
            // NVFlare's kits give a site the second.
            "" | "client" => Some(Self::Site),
            RESEARCHER => Some(Self::Researcher),
            LEAD => Some(Self::Submitter),
            _ => None,
        }
    }

    pub fn noun(self) -> &'static str {
        match self {
            Self::Site => "site",
            Self::Researcher => "researcher",
            Self::Server | Self::Submitter => "server",
        }
    }
}

/// What an authority remembers of a certificate. Times are in seconds since 1970.
#[derive(Clone, Serialize, Deserialize)]
pub struct Issued {
    pub name: String,
    pub kind: Kind,
    /// In hexadecimal.
    pub(super) serial: String,
    /// Of the holder's key.
    pub fingerprint: String,
    pub expires: i64,
    pub revoked: Option<i64>,
}

pub(super) struct NewCertificate {
    pub(super) pem: String,
    pub(super) issued: Issued,
}

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The root's certificate with the same key.
    pub(super) root: Identity,
}

impl Authority {
    pub fn new() -> Result<Self> {
        let key = keys::generate()?;
        // The random part keeps it from being another federation's root.
        let name = format!("{ROOT_PREFIX}{}", Uuid::new_v4().simple());
        let certificate = root_named(&name)?.self_signed(&key)?;
        Self::from_pem(&certificate.pem(), &key.serialize_pem())
    }

    pub(super) fn from_pem(certificate: &str, key: &str) -> Result<Self> {
        let root = Identity::from_pem(certificate.as_bytes(), key.as_bytes())?;
        Ok(Self {
            issuer: Issuer::new(root_named(&root.certificate().name)?, keys::parse(key)?),
            root,
        })
    }

    pub(super) fn key_pem(&self) -> String {
        self.issuer.key().serialize_pem()
    }

    pub(super) fn issue(
        &self,
        holder: Holder<'_>,
        key: &impl PublicKeyData,
    ) -> Result<NewCertificate> {
        let (name, kind, mut params) = match holder {
            Holder::Site(name) => (name, Kind::Site, subject(name, Some(name))?),
            Holder::Researcher(name) => (name, Kind::Researcher, person(name, RESEARCHER)?),
            Holder::Server { host } => {
                let name = Certificate::name_for_host(host);
                (SERVER, Kind::Server, subject(name, Some(host))?)
            }
            Holder::Submitter => ("submitter", Kind::Submitter, person(SUBMITTER_NAME, LEAD)?),
        };
        // It begins with the time, and so tells the newer of two certificates from the same second.
        let serial = Uuid::now_v7().as_u128();
        params.serial_number = Some(serial_number(serial));
        params.not_after = params.not_after.min(self.expires());
        Ok(NewCertificate {
            pem: params.signed_by(key, &self.issuer)?.pem(),
            issued: Issued {
                name: name.into(),
                kind,
                serial: format!("{serial:032X}"),
                fingerprint: keys::fingerprint(&key.subject_public_key_info()),
                expires: params.not_after.unix_timestamp(),
                revoked: None,
            },
        })
    }

    /// The signed list of those among `certificates` that are revoked, in PEM form.
    pub(super) fn revocation_list(&self, number: u64, certificates: &[Issued]) -> Result<String> {
        let mut revoked_certs = Vec::new();
        for issued in certificates {
            let Some(revoked) = issued.revoked else {
                continue;
            };
            let serial = u128::from_str_radix(&issued.serial, 16)
                .with_context(|| format!("the serial number of {} is damaged", issued.name))?;
            revoked_certs.push(RevokedCertParams {
                serial_number: serial_number(serial),
                revocation_time: OffsetDateTime::from_unix_timestamp(revoked)?,
                reason_code: None,
                invalidity_date: None,
            });
        }
        let list = CertificateRevocationListParams {
            this_update: yesterday(),
            // A list is replaced when a site is revoked, and by no calendar.
            next_update: self.expires(),
            crl_number: number.into(),
            issuing_distribution_point: None,
            revoked_certs,
            key_identifier_method: KeyIdMethod::Sha256,
        };
        Ok(list.signed_by(&self.issuer)?.pem()?)
    }

    fn expires(&self) -> OffsetDateTime {
        self.root.certificate().expires.into()
    }
}

fn serial_number(serial: u128) -> SerialNumber {
    SerialNumber::from_slice(&serial.to_be_bytes())
}

/// For machines whose clocks are behind.
fn yesterday() -> OffsetDateTime {
    (SystemTime::now() - DAY).into()
}

fn root_named(name: &str) -> Result<CertificateParams> {
    let mut root = subject(name, None)?;
    root.not_after = (SystemTime::now() + ROOT_VALID_DAYS * DAY).into();
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    root.key_usages = vec![
        KeyUsagePurpose::DigitalSignature,
        KeyUsagePurpose::KeyCertSign,
        KeyUsagePurpose::CrlSign,
    ];
    Ok(root)
}

fn person(name: &str, role: &str) -> Result<CertificateParams> {
    let mut params = subject(name, None)?;
    let field = DnType::from_oid(&UNSTRUCTURED_NAME);
    params.distinguished_name.push(field, role);
    Ok(params)
}

fn subject(common_name: &str, host: Option<&str>) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(Vec::from_iter(host.map(String::from)))?;
    let mut name = DistinguishedName::new();
    name.push(DnType::CommonName, common_name);
    name.push(DnType::OrganizationName, PROJECT);
    params.distinguished_name = name;
    params.use_authority_key_identifier_extension = true;
    params.not_before = yesterday();
    params.not_after = (SystemTime::now() + VALID_DAYS * DAY).into();
    Ok(params)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Federation {
    /// Its root is from `fedferry provision`.
    #[default]
    Fedferry,
    /// Its sites follow NVFlare's ways wherever their policies say nothing.
    Nvflare,
}

impl Federation {
    /// `roots` is a kit's file of root certificates.
    pub(super) fn of_roots(roots: &Path) -> Result<Self> {
        let text = files::read_text(roots)?;
        let certificates =
            keys::blocks(&text, CERTIFICATE).with_context(|| roots.display().to_string())?;
        // A root of another maker need not have a common name.
        let mut names = certificates.iter().flat_map(|der| keys::name_in_der(der));
        let is_ours = names.any(|name| name.starts_with(ROOT_PREFIX));
        Ok(if is_ours {
            Self::Fedferry
        } else {
            Self::Nvflare
        })
    }

    pub fn is_fedferry(self) -> bool {
        self == Self::Fedferry
    }

    /// The proxy that the environment names for `url`.
    pub fn proxy_for(self, url: &Url) -> Result<Option<Proxy>> {
        match self {
            Self::Fedferry => Ok(Proxy::required_by_env(url)?),
            // NVFlare dials past a proxy that it cannot use.
            Self::Nvflare => Ok(Proxy::from_env_for(url).unwrap_or_else(|error| {
                tracing::warn!("{error}; going on without a proxy, as NVFlare does");
                None
            })),
        }
    }
}
