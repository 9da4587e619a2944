//! Certificates, keys and signatures, as NVFlare uses them.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::{self, OAEP_SHA256_MGF1SHA256};
use aws_lc_rs::signature::{self, RsaKeyPair, RsaPssSaltLength, VerificationAlgorithm};
use bytes::Bytes;
use rustls::RootCertStore;
use rustls_pki_types::pem::PemObject;
use rustls_pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use webpki::{EndEntityCert, KeyUsage};
use x509_parser::oid_registry as oid;

use crate::Error;

/// The root certificates of one federation.
#[derive(Debug, Clone)]
pub struct Roots {
    pub(crate) store: Arc<RootCertStore>,
    pub(crate) pem: Bytes,
}

impl Roots {
    /// Reads every certificate in `pem`.
    pub fn from_pem(pem: &[u8]) -> Result<Self, Error> {
        let mut store = RootCertStore::empty();
        for root in chain(pem)? {
            store.add(root).map_err(|error| {
                Error::Invalid(format!("it is not a usable root certificate: {error}"))
            })?;
        }
        Ok(Self {
            store: Arc::new(store),
            pem: Bytes::copy_from_slice(without_bom(pem)),
        })
    }

    /// Whether `signature` is the RSA-PSS signature of `content` by one of these roots.
    pub fn have_signed(&self, content: &[u8], signature: &[u8]) -> bool {
        let roots = chain(&self.pem).unwrap_or_default();
        roots
            .iter()
            .filter_map(|root| Certificate::parse(root).ok())
            .any(|root| root.has_signed(content, signature))
    }

    /// Reads the first certificate in `pem`, if it is in date, is no CA, and chains to these roots.
    pub fn verify(&self, pem: &[u8]) -> Result<Certificate, Error> {
        let chain = chain(pem)?;
        let certificate = Certificate::parse(&chain[0])?;
        let algorithms = rustls::crypto::aws_lc_rs::default_provider()
            .signature_verification_algorithms
            .all;
        let verify = |usage| {
            let leaf = EndEntityCert::try_from(&chain[0])?;
            leaf.verify_for_usage(
                algorithms,
                &self.store.roots,
                &chain[1..],
                UnixTime::now(),
                usage,
                None,
                None,
            )
            .map(drop)
        };
        verify(KeyUsage::client_auth()).or_else(|_| verify(KeyUsage::server_auth())).map_err(|error| {
            let cause = match error {
                webpki::Error::CertExpired { .. } => "has expired; ask for a new kit".into(),
                webpki::Error::CertNotValidYet { .. } => "is not valid yet; check this machine's clock".into(),
                webpki::Error::UnknownIssuer | webpki::Error::InvalidSignatureForPublicKey => {
                    "was not issued by this federation's root; use kits that were provisioned together".into()
                }
                other => format!("is not valid: {other}"),
            };
            Error::Untrusted(format!("the certificate of {:?} {cause}", certificate.name))
        })?;
        Ok(certificate)
    }
}

/// The certificates in `pem`: at least one.
pub(crate) fn chain(pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, Error> {
    let chain = CertificateDer::pem_slice_iter(without_bom(pem))
        .collect::<Result<Vec<_>, _>>()
        .unwrap_or_default();
    if chain.is_empty() {
        Err(Error::Invalid("it holds no whole PEM certificate".into()))
    } else {
        Ok(chain)
    }
}

pub(crate) fn without_bom(pem: &[u8]) -> &[u8] {
    pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
}

/// Whom a certificate names.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// The common name.
    pub name: String,
    /// The organisation, or nothing.
    pub org: String,
    /// The role of a person, such as `lead`, or nothing.
    pub role: String,
    /// The start of its validity.
    pub begins: SystemTime,
    /// The end of its validity.
    pub expires: SystemTime,
    bare_key: Vec<u8>,
    /// The same key, with the name of its algorithm.
    key_info: Vec<u8>,
    /// These two tell it from every other certificate.
    pub(crate) issuer: Vec<u8>,
    pub(crate) serial: Vec<u8>,
}

impl Certificate {
    /// The common name of a host's certificate. X.509 allows 64 characters, so a longer host has its first 64.
    pub fn name_for_host(host: &str) -> &str {
        &host[..host.floor_char_boundary(64)]
    }

    pub(crate) fn parse(der: &[u8]) -> Result<Self, Error> {
        let (_, parsed) = x509_parser::parse_x509_certificate(der)
            .map_err(|error| Error::Invalid(format!("the certificate is malformed: {error}")))?;
        let field = |oid| {
            parsed
                .subject()
                .iter_by_oid(oid)
                .find_map(|field| field.as_str().ok())
                .unwrap_or("")
                .into()
        };
        Ok(Self {
            name: field(&oid::OID_X509_COMMON_NAME),
            org: field(&oid::OID_X509_ORGANIZATION_NAME),
            role: field(&oid::OID_PKCS9_UNSTRUCTURED_NAME),
            begins: parsed.validity().not_before.to_datetime().into(),
            expires: parsed.validity().not_after.to_datetime().into(),
            bare_key: parsed.public_key().subject_public_key.data.to_vec(),
            key_info: parsed.public_key().raw.to_vec(),
            issuer: parsed.issuer().as_raw().to_vec(),
            serial: parsed.serial.to_bytes_be(),
        })
    }

    /// Its serial number, with the most significant byte first.
    pub fn serial(&self) -> &[u8] {
        &self.serial
    }

    /// The holder's public key, as a DER `SubjectPublicKeyInfo`.
    pub fn public_key(&self) -> &[u8] {
        &self.key_info
    }

    /// Encrypts a key so that only this certificate's holder can read it.
    pub(crate) fn wrap(&self, secret: &[u8]) -> Option<Vec<u8>> {
        let key = rsa::OaepPublicEncryptingKey::new(
            rsa::PublicEncryptingKey::from_der(&self.key_info).ok()?,
        )
        .ok()?;
        let mut wrapped = vec![0; key.ciphertext_size()];
        Some(
            key.encrypt(&OAEP_SHA256_MGF1SHA256, secret, &mut wrapped, None)
                .ok()?
                .to_vec(),
        )
    }

    /// Whether `signature` is this holder's RSA-PSS signature of `content`.
    pub fn has_signed(&self, content: &[u8], signature: &[u8]) -> bool {
        // NVFlare signs with the longest salt; other tools use the digest's length.
        [RsaPssSaltLength::Max, RsaPssSaltLength::Digest]
            .into_iter()
            .any(|salt| {
                let algorithm = signature::RSA_PSS_2048_8192_SHA256.copy_with_pss_salt_length(salt);
                algorithm
                    .verify_sig(&self.bare_key, content, signature)
                    .is_ok()
            })
    }
}

/// A certificate with its private key.
#[derive(Clone)]
pub struct Identity(pub(crate) Arc<Keys>);

pub(crate) struct Keys {
    pub(crate) chain: Vec<CertificateDer<'static>>,
    pub(crate) key: PrivateKeyDer<'static>,
    pem: Vec<u8>,
    certificate: Certificate,
    signer: RsaKeyPair,
}

impl Identity {
    /// Reads a certificate chain and the RSA key that belongs to it.
    pub fn from_pem(certificate_pem: &[u8], key_pem: &[u8]) -> Result<Self, Error> {
        let chain = chain(certificate_pem)?;
        let certificate = Certificate::parse(&chain[0])?;
        let not_rsa =
            || Error::Invalid("the key is not an unencrypted RSA private key in PEM form".into());
        let key = PrivateKeyDer::from_pem_slice(without_bom(key_pem)).map_err(|_| not_rsa())?;
        let der = key.secret_der();
        let signer = RsaKeyPair::from_pkcs8(der)
            .or_else(|_| RsaKeyPair::from_der(der))
            .map_err(|_| not_rsa())?;
        if signature::KeyPair::public_key(&signer).as_ref() != certificate.bare_key {
            return Err(Error::Invalid(format!(
                "the key does not belong to the certificate of {:?}",
                certificate.name
            )));
        }
        Ok(Self(Arc::new(Keys {
            chain,
            key,
            pem: without_bom(certificate_pem).into(),
            certificate,
            signer,
        })))
    }

    /// Whom it names.
    pub fn certificate(&self) -> &Certificate {
        &self.0.certificate
    }

    /// The certificate chain, as it was read.
    pub fn certificate_pem(&self) -> &[u8] {
        &self.0.pem
    }

    /// Signs as NVFlare does: RSA-PSS with SHA-256 and the longest salt.
    pub fn sign(&self, content: &[u8]) -> Result<Vec<u8>, Error> {
        let mut signed = vec![0; self.0.signer.public_modulus_len()];
        let padding = signature::RSA_PSS_SHA256.copy_with_pss_salt_length(RsaPssSaltLength::Max);
        (self
            .0
            .signer
            .sign(&padding, &SystemRandom::new(), content, &mut signed))
        .map_err(|_| Error::Invalid("the key cannot make RSA-PSS signatures".into()))?;
        Ok(signed)
    }

    /// Undoes [`Certificate::wrap`].
    pub(crate) fn unwrap_key(&self, wrapped: &[u8]) -> Option<Vec<u8>> {
        let key =
            rsa::PrivateDecryptingKey::from_pkcs8(self.0.signer.as_der().ok()?.as_ref()).ok()?;
        let key = rsa::OaepPrivateDecryptingKey::new(key).ok()?;
        let mut secret = vec![0; key.min_output_size()];
        Some(
            key.decrypt(&OAEP_SHA256_MGF1SHA256, wrapped, &mut secret, None)
                .ok()?
                .to_vec(),
        )
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Identity")
            .field(&self.0.certificate.name)
            .finish()
    }
}
