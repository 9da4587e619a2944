//! The requests and replies between a job's cell at a site and its cell on the server.

use anyhow::{Result, ensure};
use bytes::Bytes;
use fedferry_core::{Map, Protocol, Shareable, Value};
use fedferry_net::{Fault, Message, Request};
use fedferry_pipe::{Metric, MetricBatch, Params, without_arrays};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::JobContext;
use super::task::{self, CODE, EncodedResult, Fingerprints, NextTask, TaskResult};
use crate::privacy::PrivacyReport;
use crate::software::Versions;

pub const TASK_CHANNEL: &str = "server_command";
const GET_TASK: &str = "get_task";
pub const SUBMIT: &str = "submit_update";

pub const AUX_CHANNEL: &str = "aux_communication";
const HELLO: &str = "__sync_runner__";
const HEARTBEAT: &str = "__job_heartbeat__";
const CHECK_TASK: &str = "__task_check__";
const END_RUN: &str = "__end_run__";
const EVENT: &str = "fed.event";
const METRICS: &str = "fedferry.metrics";
const PRIVACY: &str = "fedferry.privacy";
const SOFTWARE: &str = "fedferry.software";
const STREAM_PIECE: &str = "ObjectStreamer.Request";
const LOG_CHANNEL: &str = "log_streaming";
const LOG_TOPIC: &str = "live_log";

const HELD: &str = "fedferry_held";
const WEIGHT: &str = "fedferry_weight";
const IS_DIFFERENCE: &str = "fedferry_is_difference";
/// Why the trainer waits in a scheduler's queue, while it does.
const QUEUED: &str = "fedferry_queued";
const MAX_REASON_CHARS: usize = 200;
/// Of the JSON in which a site tells of its budgets or its software.
const MAX_REPORT: usize = 64 << 10;
const OK: &str = "OK";
const TASK_UNKNOWN: &str = "TASK_UNKNOWN";
const TOPIC_UNKNOWN: &str = "TOPIC_UNKNOWN";

/// The server's answer to the greeting of a job's cell.
#[derive(Clone, Copy)]
pub struct Hello {
    pub is_fedferry: bool,
}

impl Hello {
    pub fn decode(reply: Value) -> Result<Self> {
        Ok(Self {
            is_fedferry: accepted(reply)?.headers.get(Protocol::KEY).is_some(),
        })
    }
}

/// The reply, unless its return code says that the request has failed.
pub fn accepted(reply: Value) -> Result<Shareable> {
    let reply = Shareable::try_from(reply)?;
    let code = reply.headers.str(CODE).unwrap_or(OK);
    ensure!(code == OK, "it answers {code}");
    Ok(reply)
}

/// A batch keeps its number when it is sent again, so that it is taken only once.
pub struct NumberedBatch {
    pub number: u64,
    pub batch: MetricBatch,
}

pub struct LogFile {
    pub name: String,
    pub content: Bytes,
}

/// What a site says of a result before it sends its model. With that, the coordinator can use the model's blocks as
/// they arrive, and say what it loses if the result is late.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Preview {
    pub weight: Option<f64>,
    pub is_difference: bool,
}

impl Preview {
    /// `None` for a result without a model.
    pub fn of(result: &TaskResult) -> Option<Self> {
        Some(Self {
            is_difference: result.params? == Params::Difference,
            weight: result.weight().ok()?,
        })
    }

    fn decode(headers: &Map) -> Option<Self> {
        Some(Self {
            is_difference: headers.get(IS_DIFFERENCE)?.as_bool()?,
            weight: headers.f64(WEIGHT),
        })
    }
}

/// A site's request, ready to be sent.
pub struct Call {
    pub channel: &'static str,
    pub topic: &'static str,
    pub body: Shareable,
}

impl Call {
    fn aux(sender: &JobContext, topic: &'static str, body: Shareable) -> Self {
        let body = body
            .with_header("__topic__", topic)
            .with_header("__peer_props__", sender.properties());
        Self {
            channel: AUX_CHANNEL,
            topic,
            body,
        }
    }

    pub fn hello(sender: &JobContext) -> Self {
        Self::aux(sender, HELLO, Shareable::new())
    }

    pub fn heartbeat(sender: &JobContext, queued: Option<&str>) -> Self {
        Self::aux(
            sender,
            HEARTBEAT,
            Shareable::new().with_header(QUEUED, queued),
        )
    }

    /// The models that the site has `held` since earlier tasks are not sent again.
    pub fn get_task(sender: &JobContext, held: &Fingerprints) -> Self {
        Self {
            channel: TASK_CHANNEL,
            topic: GET_TASK,
            body: sender.shareable().with_header(HELD, Map::from_iter(held)),
        }
    }

    /// Asks whether the server still wants a task's result. [`is_task_wanted`] reads the reply.
    pub fn check_task(sender: &JobContext, id: &str, preview: Option<Preview>) -> Self {
        Self::aux(
            sender,
            CHECK_TASK,
            Shareable::new()
                .with_header(task::ID, id)
                .with_header(WEIGHT, preview.and_then(|it| it.weight))
                .with_header(IS_DIFFERENCE, preview.map(|it| it.is_difference)),
        )
    }

    /// A result whose tensors have been sent ahead.
    pub fn submit(sender: &JobContext, result: &TaskResult) -> Self {
        let EncodedResult { envelope, mut dxo } = result.encode(sender);
        for map in [&mut dxo.data, &mut dxo.meta] {
            *map = without_arrays(std::mem::take(map).into())
                .into_map()
                .unwrap_or_default();
        }
        Self {
            channel: TASK_CHANNEL,
            topic: SUBMIT,
            body: envelope.with_dxo(dxo),
        }
    }

    pub fn metrics(sender: &JobContext, metrics: &NumberedBatch) -> Self {
        let body = Shareable::new()
            .with("number", metrics.number)
            .with("batch", without_arrays(metrics.batch.clone().into()));
        Self::aux(sender, METRICS, body)
    }

    pub fn privacy(sender: &JobContext, report: &PrivacyReport) -> Self {
        Self::aux(sender, PRIVACY, encode_report(report))
    }

    pub fn software(sender: &JobContext, versions: &Versions) -> Self {
        Self::aux(sender, SOFTWARE, encode_report(versions))
    }

    /// A whole log file, as the only piece of one of NVFlare's log streams. It goes to the server's own cell.
    pub fn log_file(sender: &JobContext, log: &LogFile) -> Self {
        let about = Map::new()
            .with("job_id", &sender.job)
            .with("client_name", &sender.site)
            .with("Streamer.file_name", &log.name)
            .with("__channel__", LOG_CHANNEL)
            .with("__topic__", LOG_TOPIC);
        let piece = Shareable::new()
            .with_header("ObjectStreamer.CHANNEL", LOG_CHANNEL)
            .with_header("ObjectStreamer.TOPIC", LOG_TOPIC)
            .with_header("ObjectStreamer.TX_ID", uuid::Uuid::new_v4().to_string())
            .with_header("ObjectStreamer.SEQ", 0)
            .with_header("ObjectStreamer.CTX", about)
            .with("Streamer.data", log.content.clone())
            .with("Streamer.size", log.content.len() as u64)
            .with("Streamer.eof", true);
        Self::aux(sender, STREAM_PIECE, piece)
    }

    /// One metric, for NVFlare. It drops an event whose id it has seen.
    pub fn metric_event(sender: &JobContext, event_id: &str, metric: &Metric) -> Self {
        let event = Shareable::new()
            .with_dxo(metric.to_dxo())
            .with_header("_event_type", "fed.analytix_log_stats")
            .with_header("_event_id", event_id)
            .with_header("_timestamp", metric.time)
            .with_header("_origin", &sender.site);
        Self::aux(sender, EVENT, event)
    }
}

fn encode_report(report: &impl Serialize) -> Shareable {
    Shareable::new().with("report", serde_json::json!(report).to_string())
}

fn decode_report<T: DeserializeOwned>(body: &Shareable) -> Result<T, Fault> {
    let json = body.fields.str("report");
    let json = json.filter(|it| it.len() <= MAX_REPORT);
    serde_json::from_str(json.unwrap_or_default()).map_err(Fault::new)
}

pub fn is_task_wanted(reply: Value) -> Result<bool> {
    Ok(Shareable::try_from(reply)?.headers.str(CODE) != Some(TASK_UNKNOWN))
}

/// A site's request, as the coordinator reads it.
pub enum JobRequest {
    Hello,
    Heartbeat {
        queued: Option<String>,
    },
    GetTask {
        held: Fingerprints,
    },
    CheckTask {
        id: String,
        preview: Option<Preview>,
    },
    Submit(Box<TaskResult>),
    Metrics(NumberedBatch),
    Privacy(PrivacyReport),
    Software(Versions),
    Unknown,
}

impl JobRequest {
    pub async fn decode(request: Request) -> Result<Self, Fault> {
        let body = Shareable::try_from(request.message.body.value().await?)?;
        Ok(match request.topic.as_str() {
            HELLO => Self::Hello,
            HEARTBEAT => Self::Heartbeat {
                queued: body
                    .headers
                    .str(QUEUED)
                    .map(|reason| reason.chars().take(MAX_REASON_CHARS).collect()),
            },
            GET_TASK => Self::GetTask {
                held: task::fingerprints(body.headers.map(HELD)),
            },
            CHECK_TASK => Self::CheckTask {
                id: body.headers.str(task::ID).unwrap_or_default().into(),
                preview: Preview::decode(&body.headers),
            },
            SUBMIT => Self::Submit(Box::new(TaskResult::decode(&body))),
            METRICS => {
                let batch = body.fields.get("batch").unwrap_or(&Value::Nil);
                Self::Metrics(NumberedBatch {
                    number: body.fields.u64("number").unwrap_or(0),
                    batch: MetricBatch::try_from(batch).map_err(Fault::new)?,
                })
            }
            PRIVACY => Self::Privacy(decode_report(&body)?),
            SOFTWARE => Self::Software(decode_report(&body)?),
            _ => Self::Unknown,
        })
    }
}

/// The coordinator's reply to a [`JobRequest`].
pub enum JobReply {
    Ok,
    Hello,
    Task(NextTask),
    TaskUnknown,
    Submitted,
    TopicUnknown,
}

impl JobReply {
    pub fn encode(self) -> Message {
        match self {
            Self::Ok => Message::new(with_code(OK)),
            Self::Hello => {
                Message::new(with_code(OK).with_header(Protocol::KEY, Protocol::OURS.number()))
            }
            Self::Task(next) => Message::new(next.encode()),
            Self::TaskUnknown => Message::new(with_code(TASK_UNKNOWN)),
            Self::Submitted => Message::new(""),
            Self::TopicUnknown => Message::new(with_code(TOPIC_UNKNOWN)),
        }
    }
}

fn with_code(code: &str) -> Shareable {
    Shareable::new().with_header(CODE, code)
}

/// What an NVFlare server sends to a job's cell at a site unasked.
pub struct ServerNotice {
    pub is_end_of_job: bool,
    cookies: Option<Value>,
}

impl ServerNotice {
    pub async fn decode(request: Request) -> Result<Self, Fault> {
        let mut body = Shareable::try_from(request.message.body.value().await?)?;
        Ok(Self {
            is_end_of_job: request.topic == END_RUN,
            cookies: body.headers.remove(task::COOKIES),
        })
    }

    pub fn reply(self, is_obeyed: bool) -> Message {
        let code = if is_obeyed { OK } else { TOPIC_UNKNOWN };
        Message::new(with_code(code).with_header(task::COOKIES, self.cookies))
    }
}
