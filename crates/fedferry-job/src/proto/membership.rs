//! Joining, staying and leaving, between a site's own cell and the server's.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_core::{Map, Protocol, Shareable, Value};
use fedferry_net::{Arrival, Certificate, Fault, Message, Request, Revocations};
use serde::{Deserialize, Serialize};

use super::outcome::JobOutcome;
use super::{NVFLARE_RELEASE, SiteContext, texts};

pub const CHANNEL: &str = "task";
const CHALLENGE: &str = "challenge";
const REGISTER: &str = "register";
const HEARTBEAT: &str = "heart_beat";
/// Despite NVFlare's name for it, this topic reports any end of a job.
const OUTCOME: &str = "report_job_failure";
const QUIT: &str = "quit";

const NAME: &str = "client_name";
const PROJECT: &str = "project_name";
const COMMON_NAME: &str = "cn";
const NONCE: &str = "nonce";
const CERTIFICATE: &str = "cert";
const SIGNATURE: &str = "signature";
const TOKEN: &str = "__token__";
const TOKEN_SIGNATURE: &str = "__token_signature__";
const SESSION: &str = "ssid";
const JOB_IDS: &str = "job_ids";
const HELD_FOR: &str = "fedferry_held_for";
const INSTANCE: &str = "fedferry_instance";
const ABORT_JOBS: &str = "abort_jobs";
const NVFLARE_PROTOCOL: &str = "federation_protocol_version";
const FEDFERRY_VERSION: &str = "fedferry_version";

const NVFLARE_PROTOCOL_VERSION: u64 = 1;
pub const OUR_VERSION: &str = env!("CARGO_PKG_VERSION");

pub const REVOKED: &str = "its certificate has been revoked";

pub fn check_not_revoked(
    list: Option<&Revocations>,
    certificate: &Certificate,
) -> Result<(), String> {
    if list.is_some_and(|list| list.contains(certificate)) {
        return Err(format!("{} is barred, since {REVOKED}", certificate.name));
    }
    Ok(())
}

/// What a site asks of the server.
pub enum MemberRequest {
    /// The server is to prove who it is, by signing this.
    Challenge {
        nonce: String,
    },
    Register(Registration),
    Heartbeat(Heartbeat),
    Outcome(JobOutcome),
    Quit,
}

/// A certificate, and its key's signature on the name in it and the other end's nonce.
pub struct Proof {
    pub certificate: Bytes,
    pub signature: Bytes,
}

pub struct Registration {
    pub project: String,
    pub proof: Proof,
    /// `None` for NVFlare's own client.
    pub protocol: Option<Protocol>,
    pub allow_log_streaming: bool,
}

pub struct Heartbeat {
    /// The jobs that run, or whose end the site has yet to report.
    pub jobs: Vec<String>,
    /// The jobs that hold resources and have not started.
    pub held_for: Vec<String>,
    /// New at each start of the site.
    pub instance: String,
    /// A site that was stopped and has kept its token does not register again, and may be of another release by now.
    pub protocol: Protocol,
    /// Of the site's program.
    pub version: String,
}

impl MemberRequest {
    pub fn topic(&self) -> &'static str {
        match self {
            Self::Challenge { .. } => CHALLENGE,
            Self::Register(_) => REGISTER,
            Self::Heartbeat(_) => HEARTBEAT,
            Self::Outcome(_) => OUTCOME,
            Self::Quit => QUIT,
        }
    }

    pub fn encode(&self, site: &SiteContext) -> Message {
        let message = match self {
            Self::Challenge { nonce } => Message::default()
                .with_header(COMMON_NAME, &site.name)
                .with_header(NONCE, nonce),
            Self::Register(registration) => registration.encode(site),
            Self::Heartbeat(heartbeat) => heartbeat.encode(site),
            Self::Outcome(outcome) => Message::new(outcome.encode()),
            Self::Quit => Message::new(site.shareable()),
        };
        message.with_header(PROJECT, &site.project)
    }

    pub async fn decode(request: Request) -> Result<Self, Fault> {
        let Message { headers, body, .. } = request.message;
        let fields = Shareable::try_from(body.value().await?)
            .unwrap_or_default()
            .fields;
        Ok(match request.topic.as_str() {
            CHALLENGE => Self::Challenge {
                nonce: headers.str(NONCE).unwrap_or_default().into(),
            },
            REGISTER => Self::Register(Registration::decode(&headers, &fields)),
            HEARTBEAT => Self::Heartbeat(Heartbeat::decode(&headers)),
            OUTCOME => Self::Outcome(JobOutcome::decode(&fields)),
            QUIT => Self::Quit,
            other => {
                return Err(Fault::new(format!(
                    "the coordinator does not know {other:?}"
                )));
            }
        })
    }
}

impl Proof {
    fn add_to(&self, body: Shareable, name: &str) -> Shareable {
        body.with(COMMON_NAME, name)
            .with(CERTIFICATE, self.certificate.clone())
            .with(SIGNATURE, self.signature.clone())
    }

    /// A missing part is empty, and so proves nothing.
    fn decode(fields: &Map) -> Self {
        let part = |key| fields.bin(key).cloned().unwrap_or_default();
        Self {
            certificate: part(CERTIFICATE),
            signature: part(SIGNATURE),
        }
    }
}

impl Registration {
    fn encode(&self, site: &SiteContext) -> Message {
        let config = Map::new().with("allow_log_streaming", self.allow_log_streaming);
        let body = site.shareable().with("site_config", config);
        Message::new(self.proof.add_to(body, &site.name))
            .with_header(NAME, &site.name)
            .with_header("client_type", "regular")
            .with_header("client_ip", "0.0.0.0")
            .with_header(NVFLARE_PROTOCOL, NVFLARE_PROTOCOL_VERSION)
            .with_header(FEDFERRY_VERSION, OUR_VERSION)
            .with_header(Protocol::KEY, self.protocol.map(Protocol::number))
    }

    fn decode(headers: &Map, fields: &Map) -> Self {
        let config = fields.map("site_config");
        Self {
            project: headers.str(PROJECT).unwrap_or_default().into(),
            proof: Proof::decode(fields),
            protocol: protocol_of(headers),
            allow_log_streaming: config.is_some_and(|config| config.is_set("allow_log_streaming")),
        }
    }
}

impl Heartbeat {
    fn encode(&self, site: &SiteContext) -> Message {
        Message::new(site.shareable())
            .with_header(JOB_IDS, Value::from_iter(&self.jobs))
            .with_header(HELD_FOR, Value::from_iter(&self.held_for))
            .with_header(INSTANCE, &self.instance)
            .with_header(FEDFERRY_VERSION, &self.version)
            .with_header(Protocol::KEY, self.protocol.number())
    }

    fn decode(headers: &Map) -> Self {
        Self {
            jobs: texts(headers.list(JOB_IDS)),
            held_for: texts(headers.list(HELD_FOR)),
            instance: headers.str(INSTANCE).unwrap_or_default().into(),
            protocol: Protocol::of(headers),
            version: format!("{:.32}", headers.str(FEDFERRY_VERSION).unwrap_or_default()),
        }
    }
}

/// That of a fedferry peer, and `None` for NVFlare.
fn protocol_of(fields: &Map) -> Option<Protocol> {
    fields.get(FEDFERRY_VERSION).map(|_| Protocol::of(fields))
}

pub struct HeartbeatReply {
    /// Jobs that the site is to abort, and whose holds it is to give up.
    pub abort_jobs: Vec<String>,
}

impl HeartbeatReply {
    pub fn encode(&self) -> Message {
        Message::default().with_header(ABORT_JOBS, Value::from_iter(&self.abort_jobs))
    }

    pub fn decode(reply: &Message) -> Self {
        Self {
            abort_jobs: texts(reply.headers.list(ABORT_JOBS)),
        }
    }
}

pub struct ChallengeReply {
    pub proof: Proof,
    /// What the site is to sign in its turn.
    pub nonce: String,
    /// `None` for NVFlare.
    pub protocol: Option<Protocol>,
}

impl ChallengeReply {
    pub fn encode(&self, server_name: &str) -> Message {
        let body = Shareable::new()
            .with(NONCE, &self.nonce)
            .with(FEDFERRY_VERSION, OUR_VERSION)
            .with(Protocol::KEY, Protocol::OURS.number());
        Message::new(self.proof.add_to(body, server_name))
    }

    pub async fn decode(reply: Message) -> Result<Self> {
        let body = reply.body.value().await.with_context(|| {
            format!("the server's answer cannot be read, as if it ran NVFlare 2.6 or older; fedferry needs {NVFLARE_RELEASE}")
        })?;
        let fields = Shareable::try_from(body)?.fields;
        ensure!(
            fields.bin(CERTIFICATE).is_some(),
            "the server showed no certificate"
        );
        Ok(Self {
            proof: Proof::decode(&fields),
            nonce: fields
                .str(NONCE)
                .context("the server gave no nonce")?
                .into(),
            protocol: protocol_of(&fields),
        })
    }
}

/// The server's answer to a registration.
pub struct Admission {
    pub credentials: Credentials,
    /// `None` for fedferry's coordinator.
    pub nvflare_version: Option<String>,
}

impl Admission {
    pub fn encode(token: &str, signature: &str) -> Message {
        let fields = Map::new()
            .with(TOKEN, token)
            .with(TOKEN_SIGNATURE, signature)
            .with(SESSION, "NA")
            .with(NVFLARE_PROTOCOL, NVFLARE_PROTOCOL_VERSION)
            .with(FEDFERRY_VERSION, OUR_VERSION)
            .with(Protocol::KEY, Protocol::OURS.number());
        Message::new(fields)
    }

    pub async fn decode(reply: Message, site: &str) -> Result<Self> {
        let fields = reply.body.value().await?.into_map().unwrap_or_default();
        let protocol = protocol_of(&fields);
        if let Some(protocol) = protocol {
            protocol.check("the coordinator", "this site")?;
        }
        let release = fields
            .str("nvflare_version")
            .unwrap_or("an unknown version");
        ensure!(
            fields
                .u64(NVFLARE_PROTOCOL)
                .is_none_or(|version| version == NVFLARE_PROTOCOL_VERSION),
            "the server runs NVFlare {release}, whose protocol has changed since {NVFLARE_RELEASE}; update fedferry"
        );
        let mut headers = BTreeMap::from([(NAME.into(), site.into())]);
        for key in [TOKEN, TOKEN_SIGNATURE, SESSION] {
            let text = fields
                .str(key)
                .context("the server did not accept this site's certificate")?;
            headers.insert(key.into(), text.into());
        }
        Ok(Self {
            credentials: Credentials(headers),
            nvflare_version: protocol.is_none().then(|| release.into()),
        })
    }
}

/// The headers with which a site proves its registration in every message. It has none until it has registered.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Credentials(BTreeMap<String, String>);

impl Credentials {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn headers(&self) -> Map {
        self.0.iter().collect()
    }

    /// The environment variables in which NVFlare's worker expects them.
    pub fn worker_variables(&self) -> [(&'static str, &str); 3] {
        let text = |key: &str| self.0.get(key).map_or("", String::as_str);
        [
            ("NVFLARE_JOB_AUTH_TOKEN", text(TOKEN)),
            ("NVFLARE_JOB_TOKEN_SIGNATURE", text(TOKEN_SIGNATURE)),
            ("NVFLARE_JOB_SSID", text(SESSION)),
        ]
    }
}

/// The token that came with a frame.
pub struct ShownToken<'a> {
    pub token: &'a str,
    pub signature: &'a str,
}

impl<'a> ShownToken<'a> {
    /// Whether the frame is one of those with which a site gets its token.
    pub fn is_exempt(arrival: &Arrival<'_>) -> bool {
        arrival.channel == CHANNEL && [CHALLENGE, REGISTER].contains(&arrival.topic)
    }

    pub fn decode(arrival: &Arrival<'a>) -> Option<Self> {
        Some(Self {
            token: arrival.headers.str(TOKEN)?,
            signature: arrival.headers.str(TOKEN_SIGNATURE).unwrap_or_default(),
        })
    }
}
