//! The greeting in which each end of a link names itself.

use fedferry_core::{Frame, FrameKind, Limits, Map, msgpack};

use crate::transport::{Connection, Failed, during};
use crate::{Settings, Stage, header, name};

const MAX_GREETING: usize = 64 << 10;
/// Ours, in READY: why the listener is about to hang up. NVFlare hangs up without a word.
const REFUSED: &str = "fedferry_refused";
/// Ours: the largest frame that the speaker takes.
const MAX_FRAME: &str = "fedferry_max_frame";
/// Ours, in READY: the cause is the dialer's certificate.
const CERTIFICATE_REFUSED: &str = "fedferry_certificate_refused";

/// What the other end has said of itself.
pub(crate) struct Greeting {
    pub(crate) name: String,
    pub(crate) max_frame: Option<u64>,
    pub(crate) refusal: Option<Refusal>,
}

/// Why a listener does not let a cell in.
pub(crate) struct Refusal {
    pub(crate) reason: String,
    pub(crate) is_of_certificate: bool,
}

impl From<String> for Refusal {
    fn from(reason: String) -> Self {
        Self {
            reason,
            is_of_certificate: false,
        }
    }
}

pub(crate) async fn introduce(
    connection: &mut Connection,
    kind: FrameKind,
    name: &str,
    settings: &Settings,
    refusal: Option<&Refusal>,
) -> Result<(), Failed> {
    let mut greeting = Map::new()
        .with("endpoint_name", name)
        .with("timestamp", header::unix_time())
        .with("fqcn", name)
        .with(MAX_FRAME, settings.max_frame as u64);
    if let Some(refusal) = refusal {
        greeting.insert(REFUSED, &refusal.reason);
        greeting.insert(CERTIFICATE_REFUSED, refusal.is_of_certificate);
    }
    let malformed = |error: fedferry_core::Error| (Stage::Greeting, error.to_string());
    let frame = Frame::new(
        kind,
        Map::new(),
        msgpack::encode(&greeting.into()).map_err(malformed)?.into(),
    );
    let head = frame.encode_head(1).map_err(malformed)?;
    connection
        .writer
        .send(head.into(), frame.payload)
        .await
        .map_err(during(Stage::Greeting))
}

pub(crate) async fn hear(connection: &mut Connection, kind: FrameKind) -> Result<Greeting, Failed> {
    let frame = connection
        .reader
        .next(MAX_GREETING)
        .await
        .map_err(during(Stage::Greeting))?;
    let greeting = msgpack::decode(frame.payload, Limits::default())
        .ok()
        .filter(|_| frame.kind == kind);
    let greeting = greeting
        .and_then(|greeting| greeting.into_map())
        .unwrap_or_default();
    let peer = greeting
        .str("endpoint_name")
        .ok_or((Stage::Greeting, "it did not name itself".into()))?;
    name::check_name(peer).map_err(|error| (Stage::Greeting, error.to_string()))?;
    Ok(Greeting {
        name: peer.into(),
        max_frame: greeting.u64(MAX_FRAME),
        refusal: greeting.str(REFUSED).map(|reason| Refusal {
            reason: reason.into(),
            is_of_certificate: greeting.is_set(CERTIFICATE_REFUSED),
        }),
    })
}
