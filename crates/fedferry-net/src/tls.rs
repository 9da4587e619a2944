//! TLS as NVFlare uses it: the chain must lead to the federation's root, and the common name must fit the cell's name.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{CryptoProvider, aws_lc_rs, verify_tls12_signature, verify_tls13_signature};
use rustls::server::NoServerSessionStorage;
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, ServerConfig,
    SignatureScheme,
};
use rustls_pki_types::{CertificateDer, ServerName, UnixTime};

use crate::{Certificate, Error, Identity, Roots, Scheme, name};

/// Who a cell is, and whom it believes.
#[derive(Debug, Clone)]
pub struct Trust {
    pub(crate) identity: Identity,
    pub(crate) roots: Roots,
    common_names: BTreeMap<String, String>,
}

impl Trust {
    /// A cell that presents `identity`, and believes certificates that chain to `roots`.
    pub fn new(identity: Identity, roots: Roots) -> Self {
        Self {
            identity,
            roots,
            common_names: BTreeMap::new(),
        }
    }

    /// This, knowing the common name of a cell that is not named after its certificate, such as `server`. It also
    /// holds for the cells below that one.
    pub fn with_common_name(mut self, cell: &str, common_name: &str) -> Self {
        self.common_names.insert(cell.into(), common_name.into());
        self
    }

    /// This, believing other roots instead.
    pub fn with_roots(self, roots: Roots) -> Self {
        Self { roots, ..self }
    }

    /// Checks, as the cell `here`, that a peer whose certificate says `found` may call itself `peer`.
    pub(crate) fn check_name(&self, here: &str, peer: &str, found: &str) -> Result<(), String> {
        let mapped = name::lineage(peer).find_map(|prefix| self.common_names.get(prefix));
        let expected = mapped.map_or_else(|| name::owner(here, peer), String::as_str);
        let is_same_host =
            |host: &String| Certificate::name_for_host(host) == Certificate::name_for_host(found);
        if expected == found || mapped.is_some_and(is_same_host) {
            return Ok(());
        }
        Err(format!(
            "the cell {peer} must have a certificate for {expected:?}, not for {found:?}"
        ))
    }
}

/// How a link is protected.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub enum Security {
    /// No encryption, and each end takes the other's name on trust.
    Clear,
    /// TLS in which only the listener shows a certificate. That may be for the host that was dialed instead of for
    /// the cell, as a load balancer's is.
    OneWay(Trust),
    /// TLS, with a certificate on both ends.
    Mutual(Trust),
}

impl Security {
    pub(crate) fn client(&self, scheme: Scheme) -> Result<Option<ClientConfig>, Error> {
        let (Self::OneWay(Trust {
            identity, roots, ..
        })
        | Self::Mutual(Trust {
            identity, roots, ..
        })) = self
        else {
            return Ok(None);
        };
        let provider = Arc::new(aws_lc_rs::default_provider());
        let verifier = Arc::new(ChainOnly {
            roots: roots.clone(),
            provider: provider.clone(),
        });
        let builder = (ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions())
        .map_err(unusable)?
        .dangerous()
        .with_custom_certificate_verifier(verifier);
        let mut config = match self {
            Self::Mutual(_) => {
                builder.with_client_auth_cert(identity.0.chain.clone(), identity.0.key.clone_key())
            }
            _ => Ok(builder.with_no_client_auth()),
        }
        .map_err(unusable)?;
        config.resumption = Resumption::disabled(); // as for a server
        config.alpn_protocols = protocols(scheme);
        Ok(Some(config))
    }

    pub(crate) fn server(&self, scheme: Scheme) -> Result<Option<ServerConfig>, Error> {
        let provider = Arc::new(aws_lc_rs::default_provider());
        let (identity, verifier) = match self {
            Self::Clear => return Ok(None),
            Self::OneWay(trust) => (&trust.identity, WebPkiClientVerifier::no_client_auth()),
            Self::Mutual(trust) => {
                let verifier = WebPkiClientVerifier::builder_with_provider(
                    trust.roots.store.clone(),
                    provider.clone(),
                );
                (&trust.identity, verifier.build().map_err(unusable)?)
            }
        };
        let mut config = (ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions())
        .map_err(unusable)?
        .with_client_cert_verifier(verifier)
        .with_single_cert(identity.0.chain.clone(), identity.0.key.clone_key())
        .map_err(unusable)?;
        // A resumed session shows no certificate, so one that has expired since would get in.
        config.send_tls13_tickets = 0;
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.alpn_protocols = protocols(scheme);
        Ok(Some(config))
    }

    /// Checks, as the cell `here`, that the holder of `shown` may call itself `peer`. A dialer names the `host`.
    pub(crate) fn check_peer(
        &self,
        here: &str,
        peer: &str,
        shown: Option<&CertificateDer<'_>>,
        host: Option<&str>,
    ) -> Result<(), String> {
        let is_for = |host: &str| {
            let (certificate, host) = (
                ParsedCertificate::try_from(shown?).ok()?,
                ServerName::try_from(host).ok()?,
            );
            rustls::client::verify_server_name(&certificate, &host).ok()
        };
        match self {
            Self::Clear => Ok(()),
            Self::OneWay(_) if host.is_none_or(|host| is_for(host).is_some()) => Ok(()),
            Self::OneWay(trust) | Self::Mutual(trust) => {
                let found = shown
                    .and_then(|shown| Certificate::parse(shown).ok())
                    .map(|certificate| certificate.name);
                trust.check_name(here, peer, &found.unwrap_or_default())
            }
        }
    }
}

fn protocols(scheme: Scheme) -> Vec<Vec<u8>> {
    if scheme == Scheme::Grpc {
        vec![b"h2".into()]
    } else {
        Vec::new()
    }
}

fn unusable(error: impl std::fmt::Display) -> Error {
    Error::Invalid(format!("the certificates cannot be used for TLS: {error}"))
}

/// An I/O error in plain words, with the remedy where TLS gives a hint of one.
pub(crate) fn explain(error: &io::Error) -> String {
    use AlertDescription as Alert;
    use CertificateError as Cert;
    use rustls::Error::{
        AlertReceived, InvalidCertificate, InvalidMessage, NoCertificatesPresented,
    };
    let same_kits = "use kits that were provisioned together";
    // The HTTP/2 library keeps only the text of an error, and these alerts come after the handshake.
    let late = [
        Alert::UnknownCA,
        Alert::BadCertificate,
        Alert::DecryptError,
        Alert::CertificateExpired,
    ];
    let late = late
        .map(AlertReceived)
        .into_iter()
        .find(|alert| alert.to_string() == error.to_string());
    match error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<rustls::Error>())
        .or(late.as_ref())
    {
        Some(InvalidCertificate(Cert::UnknownIssuer | Cert::BadSignature)) => {
            format!("its certificate was not issued by this federation's root; {same_kits}")
        }
        Some(InvalidCertificate(Cert::Expired | Cert::ExpiredContext { .. })) => {
            "its certificate has expired; it needs a new kit".into()
        }
        Some(InvalidCertificate(Cert::NotValidYet | Cert::NotValidYetContext { .. })) => {
            "its certificate is not valid yet; check this machine's clock".into()
        }
        Some(AlertReceived(Alert::UnknownCA | Alert::BadCertificate | Alert::DecryptError)) => {
            format!("it does not trust our certificate; {same_kits}")
        }
        Some(AlertReceived(Alert::CertificateExpired)) => {
            "it says that our certificate has expired or is not valid yet; if that is wrong, check its clock".into()
        }
        Some(AlertReceived(Alert::CertificateRequired)) => {
            "it wants our certificate; use mutual TLS".into()
        }
        Some(NoCertificatesPresented) => "it showed no certificate".into(),
        Some(InvalidMessage(_)) => "it does not speak TLS; both ends need the same security".into(),
        None if error.kind() == io::ErrorKind::UnexpectedEof => {
            "the other end closed the connection".into()
        }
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
        let (leaf, algorithms) = (
            ParsedCertificate::try_from(leaf)?,
            self.provider.signature_verification_algorithms,
        );
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &leaf,
            &self.roots.store,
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
        verify_tls12_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(
            message,
            certificate,
            signed,
            &self.provider.signature_verification_algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.provider
            .signature_verification_algorithms
            .supported_schemes()
    }
}
