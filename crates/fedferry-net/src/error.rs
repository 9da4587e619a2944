use std::fmt;
use std::time::Duration;

/// Why a cell could not do what was asked.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields are")]
pub enum Error {
    /// A name, URL, key or setting makes no sense.
    #[error("{0}")]
    Invalid(String),
    /// A certificate or signature does not hold.
    #[error("{0}")]
    Untrusted(String),
    /// The address could not be listened on.
    #[error("cannot listen on {address}: {cause}")]
    #[non_exhaustive]
    Listen { address: String, cause: String },
    /// A link could not be made.
    #[error("cannot connect to {address}: {stage} failed: {cause}")]
    #[non_exhaustive]
    Connect {
        address: String,
        stage: Stage,
        cause: String,
    },
    /// No link leads to that cell.
    #[error("no link leads to {0}")]
    Unreachable(String),
    /// The link ended midway.
    #[error("the link to {peer} was lost: {cause}")]
    #[non_exhaustive]
    LinkLost { peer: String, cause: String },
    /// The other cell showed no progress for too long.
    #[error("{peer} showed no progress for {limit:?}, the idle limit, after {bytes} bytes")]
    #[non_exhaustive]
    Idle {
        peer: String,
        limit: Duration,
        bytes: u64,
    },
    /// The other cell, or one on the way, said no. `code` is one of NVFlare's return codes.
    #[error("{peer} refused: {reason}")]
    #[non_exhaustive]
    Refused {
        peer: String,
        code: String,
        reason: String,
    },
    /// Whoever was producing a body gave up.
    #[error("{0}")]
    Abandoned(String),
    /// A frame or payload is malformed or too large.
    #[error(transparent)]
    Format(#[from] fedferry_core::Error),
}

impl Error {
    /// An [`Idle`](Self::Idle), for a layer above that has its own signs of progress.
    pub fn idle(peer: &str, limit: Duration, bytes: u64) -> Self {
        Self::Idle {
            peer: peer.into(),
            limit,
            bytes,
        }
    }

    /// Whether the same call may succeed once the link is back or the peer is up.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Connect { .. }
            | Self::Unreachable(_)
            | Self::LinkLost { .. }
            | Self::Idle { .. } => true,
            Self::Refused { code, .. } => {
                ["comm_error", "target_unreachable", "service_unavailable"].contains(&&**code)
            }
            _ => false,
        }
    }
}

/// The steps of making a link.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// Finding the host's address.
    Lookup,
    /// Opening the TCP connection.
    Tcp,
    /// Reaching a proxy, and having it open a tunnel.
    Proxy,
    /// The TLS handshake.
    Tls,
    /// Exchanging cell names.
    Greeting,
    /// Matching the peer's name with its certificate.
    Identity,
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Lookup => "the name lookup",
            Self::Tcp => "the TCP connection",
            Self::Proxy => "the proxy",
            Self::Tls => "the TLS handshake",
            Self::Greeting => "the greeting",
            Self::Identity => "the identity check",
        })
    }
}

/// Why a cell that keeps dialing has no link at present.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{text}")]
pub struct DialFailure {
    pub(crate) text: String,
    pub(crate) certificate_refusal: Option<String>,
}

impl DialFailure {
    pub(crate) fn new(text: String) -> Self {
        Self {
            text,
            certificate_refusal: None,
        }
    }

    /// The listener's reason, if it [does not admit](crate::Builder::admit_certificates) this cell's certificate.
    pub fn certificate_refusal(&self) -> Option<&str> {
        self.certificate_refusal.as_deref()
    }
}
