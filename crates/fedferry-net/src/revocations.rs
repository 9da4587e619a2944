//! Certificate revocation lists, as RFC 5280 has them.

use std::collections::BTreeSet;

use aws_lc_rs::signature::{RSA_PKCS1_2048_8192_SHA256, UnparsedPublicKey};
use rustls_pki_types::CertificateRevocationListDer;
use rustls_pki_types::pem::PemObject;
use x509_parser::revocation_list::CertificateRevocationList;

use crate::identity::{chain, without_bom};
use crate::{Certificate, Error, Roots};

/// The certificates that a root has taken back.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Revocations {
    number: u64,
    issuer: Vec<u8>,
    serials: BTreeSet<Vec<u8>>,
}

impl Revocations {
    /// Reads one revocation list, which one of `roots` must have signed with RSA and SHA-256.
    pub fn from_pem(pem: &[u8], roots: &Roots) -> Result<Self, Error> {
        let damaged = || Error::Invalid("it is not one whole revocation list in PEM form".into());
        let lists: Result<Vec<_>, _> =
            CertificateRevocationListDer::pem_slice_iter(without_bom(pem)).collect();
        let lists = lists.map_err(|_| damaged())?;
        let [der] = &lists[..] else {
            return Err(damaged());
        };
        let (_, list) = x509_parser::parse_x509_crl(der).map_err(|_| damaged())?;
        if !chain(&roots.pem)?
            .iter()
            .any(|root| has_signed(root, &list))
        {
            return Err(Error::Untrusted(
                "it is damaged, or was not signed by this federation's root".into(),
            ));
        }
        let number = list.crl_number().and_then(|number| number.try_into().ok());
        Ok(Self {
            number: number.ok_or_else(|| Error::Invalid("it has no CRL number".into()))?,
            issuer: list.issuer().as_raw().to_vec(),
            serials: list
                .iter_revoked_certificates()
                .map(|revoked| revoked.serial().to_bytes_be())
                .collect(),
        })
    }

    /// A later list of the same root has a higher number.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Whether `certificate` has been revoked.
    pub fn contains(&self, certificate: &Certificate) -> bool {
        certificate.issuer == self.issuer && self.serials.contains(&certificate.serial)
    }
}

fn has_signed(root: &[u8], list: &CertificateRevocationList<'_>) -> bool {
    let Ok((_, root)) = x509_parser::parse_x509_certificate(root) else {
        return false;
    };
    let key = &root.public_key().subject_public_key.data;
    let key = UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key);
    let is_genuine = key
        .verify(list.tbs_cert_list.as_ref(), &list.signature_value.data)
        .is_ok();
    is_genuine && root.subject().as_raw() == list.issuer().as_raw()
}
