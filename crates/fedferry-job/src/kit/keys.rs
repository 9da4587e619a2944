//! Keys, the requests in which they ask for a certificate, and the fingerprints by which people compare them.

use std::fmt;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use fedferry_net::Certificate;
use pem::Pem;
use rcgen::{
    CertificateParams, DistinguishedName, DnType, KeyPair, PKCS_RSA_SHA256, PublicKeyData,
    SignatureAlgorithm,
};
use serde::Deserialize;
use x509_parser::certification_request::X509CertificationRequest;
use x509_parser::prelude::FromDer;
use x509_parser::x509::X509Name;

use crate::support::hashes;

pub(super) const CERTIFICATE: &str = "CERTIFICATE";
const REQUEST: &str = "CERTIFICATE REQUEST";

/// NVFlare's signatures need RSA.
pub(super) fn generate() -> Result<KeyPair> {
    Ok(KeyPair::generate_for(&PKCS_RSA_SHA256)?)
}

pub(super) fn parse(pem: &str) -> Result<KeyPair> {
    KeyPair::from_pem_and_sign_algo(pem, &PKCS_RSA_SHA256)
        .context("it is not an RSA private key in PEM form")
}

/// Of a public key in DER form, or of a root's certificate.
pub(super) fn fingerprint(der: &[u8]) -> String {
    hashes::of_bytes(der)
}

/// The contents of the PEM blocks with this label. Any text around them is passed over, as that of an e-mail.
pub(super) fn blocks(text: &str, label: &str) -> Result<Vec<Vec<u8>>> {
    let all = pem::parse_many(text).context("it is damaged; copy it again")?;
    let labelled = all.into_iter().filter(|block| block.tag() == label);
    Ok(labelled.map(Pem::into_contents).collect())
}

pub(super) fn block(label: &str, contents: &[u8]) -> String {
    let settings = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    pem::encode_config(&Pem::new(label, contents), settings)
}

/// The first certificate in `text`, in DER form.
pub(super) fn first_certificate(text: &str) -> Result<Vec<u8>> {
    let first = blocks(text, CERTIFICATE)?.into_iter().next();
    first.context("it holds no certificate")
}

/// The common name in a certificate, which may have expired.
pub(super) fn name_in(certificate: &str) -> Result<String> {
    name_in_der(&first_certificate(certificate)?)
}

pub(super) fn name_in_der(certificate: &[u8]) -> Result<String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
    common_name(parsed.subject())
}

fn common_name(subject: &X509Name<'_>) -> Result<String> {
    let name = subject.iter_common_name().next();
    let name = name.and_then(|name| name.as_str().ok());
    Ok(name.context("it names nobody")?.into())
}

/// A name, and a key whose holder has asked for it. All else in a request is ignored.
pub(super) struct Request {
    pub(super) name: String,
    key: Vec<u8>,
}

impl Request {
    /// In PEM form.
    pub(super) fn write(name: &str, key: &KeyPair) -> Result<String> {
        let mut params = CertificateParams::default();
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::CommonName, name);
        Ok(params.serialize_request(key)?.pem()?)
    }

    pub(super) fn all_in(text: &str) -> Result<Vec<Self>> {
        let blocks = blocks(text, REQUEST)?;
        ensure!(
            !blocks.is_empty(),
            "it holds no request; name the request.pem that `fedferry kit request` has written"
        );
        blocks.iter().map(|der| Self::from_der(der)).collect()
    }

    fn from_der(der: &[u8]) -> Result<Self> {
        let parsed = X509CertificationRequest::from_der(der).ok();
        let (_, request) = parsed.context("it is damaged; copy it again")?;
        let info = &request.certification_request_info;
        let key = info.subject_pki.subject_public_key.data.to_vec();
        let is_genuine = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, &key)
            .verify(info.raw, &request.signature_value.data)
            .is_ok();
        ensure!(
            is_genuine,
            "it is damaged, or not signed with SHA-256 by an RSA key of 2,048 bits or more; make it with `fedferry kit request`"
        );
        Ok(Self {
            name: common_name(&info.subject)?,
            key,
        })
    }

    /// For the one request of a site, that is its key's fingerprint.
    pub(super) fn fingerprint_of(requests: &[Self]) -> String {
        let keys: Vec<_> = requests.iter().map(Self::subject_public_key_info).collect();
        fingerprint(&keys.concat())
    }
}

impl PublicKeyData for Request {
    fn der_bytes(&self) -> &[u8] {
        &self.key
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &PKCS_RSA_SHA256
    }
}

#[derive(Clone, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Fingerprint(String);

impl Fingerprint {
    /// Of its holder's public key, as `fedferry kit request` shows it.
    pub fn of(certificate: &Certificate) -> Self {
        Self(fingerprint(certificate.public_key()))
    }

    /// Of a whole certificate in DER form, as `fedferry kit sign` shows it.
    pub(super) fn of_root(der: &[u8]) -> Self {
        Self(fingerprint(der))
    }
}

impl FromStr for Fingerprint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().replace([':', ' '], "").to_lowercase();
        if digits.len() == 64 && digits.chars().all(|digit| digit.is_ascii_hexdigit()) {
            return Ok(Self(digits));
        }
        Err(format!(
            "{text:?} is no fingerprint; give all 64 digits, as `fedferry kit request` shows them for a site and `fedferry kit sign` for the root"
        ))
    }
}

impl TryFrom<String> for Fingerprint {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
