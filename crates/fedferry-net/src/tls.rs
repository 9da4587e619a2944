//! TLS as NVFlare uses it: the chain must lead to the federation's root, and the common name must fit the cell's name.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use crate::{Error, Identity, Roots, name};

/// How a link is protected.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Security {
    /// No encryption, and each end takes the other's name on trust.
    Clear,
    /// TLS, with a certificate on both ends.
    Mutual {
        /// What this end presents.
        identity: Identity,
        /// What the other end's certificate must chain to.
        roots: Roots,
        /// The common names of cells that are not named after theirs, such as `server`. An entry also covers the
        /// cells below.
        common_names: BTreeMap<String, String>,
    },
}

impl Security {
    pub(crate) fn client(&self) -> Result<Option<ClientConfig>, Error> {
        let Self::Mutual { identity, roots, .. } = self else { return Ok(None) };
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Arc::new(ChainOnly { roots: roots.clone(), provider: provider.clone() });
        let config = (ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions())
            .map_err(unusable)?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_client_auth_cert(identity.0.chain.clone(), identity.0.key.clone_key());
        config.map(Some).map_err(unusable)
    }

    pub(crate) fn server(&self) -> Result<Option<ServerConfig>, Error> {
        let Self::Mutual { identity, roots, .. } = self else { return Ok(None) };
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.0.clone(), provider.clone()).build();
        let mut config = (ServerConfig::builder_with_provider(provider).with_safe_default_protocol_versions())
            .map_err(unusable)?
            .with_client_cert_verifier(verifier.map_err(unusable)?)
            .with_single_cert(identity.0.chain.clone(), identity.0.key.clone_key())
            .map_err(unusable)?;
        config.send_tls13_tickets = 0; // every link shows a certificate that is in date
        Ok(Some(config))
    }

    /// Checks, as the cell `here`, that a peer whose certificate says `common_name` may call itself `peer`.
    pub(crate) fn check_name(&self, here: &str, peer: &str, common_name: Option<&str>) -> Result<(), String> {
        let Self::Mutual { common_names, .. } = self else { return Ok(()) };
        let mapped = name::lineage(peer).find_map(|prefix| common_names.get(prefix));
        let below_here = peer.strip_prefix(here).and_then(|rest| rest.strip_prefix('.'));
        let expected = mapped.map_or_else(|| name::root(below_here.unwrap_or(peer)), String::as_str);
        match common_name.unwrap_or_default() {
            found if found == expected => Ok(()),
            found => Err(format!("the cell {peer} must have a certificate for {expected:?}, not for {found:?}")),
        }
    }
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the certificates cannot be used for TLS: {error}"))
}

/// An I/O error in plain words, with the remedy where TLS gives a hint of one.
pub(crate) fn explain(error: &io::Error) -> String {
    use AlertDescription as Alert;
    use CertificateError as Cert;
    use rustls::Error::{AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented};
    let same_kits = "use kits that were provisioned together";
    match error.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) {
        Some(InvalidCertificate(Cert::UnknownIssuer | Cert::BadSignature)) => {
            format!("its certificate was not issued by this federation's root; {same_kits}")
        }
        Some(InvalidCertificate(Cert::Expired | Cert::ExpiredContext { .. })) => {
            "its certificate has expired; it needs a new kit".into()
        }
        Some(AlertReceived(Alert::UnknownCA | Alert::BadCertificate | Alert::DecryptError)) => {
            format!("it does not trust our certificate; {same_kits}")
        }
        Some(AlertReceived(Alert::CertificateExpired)) => "it says that our certificate has expired".into(),
        Some(NoCertificatesPresented) => "it showed no certificate".into(),
        Some(InvalidMessage(_)) => "it does not speak TLS; both ends need a kit, or neither".into(),
        None if error.kind() == io::ErrorKind::UnexpectedEof => "the other end closed the connection".into(),
        _ => error.to_string(),
    }
}

/// Verifies the chain but not the host name. A kit names its server by common name, which is compared once the peer
/// has said which cell it is.
#[derive(Debug)]
struct ChainOnly {
    roots: Roots,
    provider: Arc<CryptoProvider>,
}

impl ServerCertVerifier for ChainOnly {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _host: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let (leaf, algorithms) = (ParsedCertificate::try_from(leaf)?, self.provider.signature_verification_algorithms);
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.roots.0,
            intermediates,
            now,
            algorithms.all,
        )?;
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, certificate, signed, &self.provider.signature_verification_algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, certificate, signed, &self.provider.signature_verification_algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider.signature_verification_algorithms.supported_schemes()
    }
}
