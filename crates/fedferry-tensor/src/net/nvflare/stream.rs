//! NVFlare's tensor stream: safetensors files that travel ahead of their task or result, one request each.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Body, Cell, Fault, Message, Request};
use tokio::sync::Mutex;

use super::form::Found;
use super::item::{self, Item};
use super::spool::Spool;
use super::{NvflarePeer, Params, Traffic};
use crate::{Error, Layout};

/// The header of a result whose tensors were not streamed.
pub(super) const SKIPPED: &str = "_tensor_stream_task_result_streaming_skipped_";

const CHANNEL: &str = "aux_communication";
const CHUNK: &str = "ObjectStreamer.Request";
/// Ends a stream, whether or not it is whole.
const END: &str = "ObjectStreamer.Abort";
const STREAM_ID: &str = "ObjectStreamer.TX_ID";
const SEQUENCE: &str = "ObjectStreamer.SEQ";
const STREAM_CHANNEL: (&str, &str) = ("ObjectStreamer.CHANNEL", "tensor_stream");
const BLOB: &str = "safetensors_blob";
const PARENTS: &str = "parent_keys";
const TASK: &str = "task_id";
const CODE: &str = "__rc__";
const OK: &str = "OK";

/// Checks that a streamed model has all that is expected.
pub(super) fn check_whole(layout: &Layout, expected: &Layout) -> Result<(), Error> {
    for want in expected.tensors() {
        let cause = match layout.tensor(&want.name) {
            None => format!("lacks the tensor {:?}", want.name),
            Some(has) if has.shape != want.shape => {
                format!("has {:?} in the shape {:?}, not {:?}", want.name, has.shape, want.shape)
            }
            Some(_) => continue,
        };
        return Err(Error::Invalid(format!("the model {cause}, and a tensor stream must carry a whole model")));
    }
    Ok(())
}

/// The latest stream from the peer.
pub(super) struct Arrivals {
    peer: String,
    folder: PathBuf,
    traffic: Traffic,
    /// Locked while a chunk arrives.
    state: Mutex<Arrival>,
    is_open: AtomicBool,
    is_interrupted: AtomicBool,
}

#[derive(Default)]
struct Arrival {
    spool: Option<Spool>,
    task: String,
    chunks: u64,
    found: Found,
    failure: Option<Error>,
}

impl Arrivals {
    pub(super) fn register(cell: &Cell, peer: &str, folder: &Path, traffic: &Traffic) -> Arc<Self> {
        let (state, is_open, is_interrupted) = Default::default();
        let (peer, folder, traffic) = (peer.into(), folder.into(), traffic.clone());
        let arrivals = Arc::new(Self { peer, folder, traffic, state, is_open, is_interrupted });
        for topic in [CHUNK, END] {
            let arrivals = arrivals.clone();
            cell.handle(CHANNEL, topic, move |request| arrivals.clone().hear(request));
        }
        arrivals
    }

    /// Notes that the link failed. If a stream was under way, its sender may have given up.
    pub(super) fn interrupt(&self) {
        self.is_interrupted.fetch_or(self.is_open.load(Ordering::Relaxed), Ordering::Relaxed);
    }

    /// What was streamed for `task`. Each chunk is answered before the task is sent, so there is nothing to wait for.
    pub(super) fn take(&self, task: &str) -> Result<Found, Error> {
        let cut = |cause: &dyn std::fmt::Display| Error::Damaged(format!("the tensor stream was cut: {cause}"));
        let mut state = self.state.try_lock().map_err(|_| cut(&"raise the server's tensor_send_timeout"))?;
        let Arrival { task: streamed_for, found, failure, .. } = std::mem::take(&mut *state);
        self.is_open.store(false, Ordering::Relaxed);
        match failure {
            Some(failure) => Err(cut(&failure)),
            None if self.is_interrupted.swap(false, Ordering::Relaxed) => Err(cut(&"the link was lost")),
            None => Ok(if streamed_for == task { found } else { Found::default() }),
        }
    }

    async fn hear(self: Arc<Self>, request: Request) -> Result<Message, Fault> {
        if request.origin != self.peer {
            return Err(Fault::unauthenticated(format!("only {} may stream tensors here", self.peer)));
        }
        self.is_open.store(request.topic == CHUNK, Ordering::Relaxed);
        let mut code = OK;
        if request.topic == CHUNK {
            let mut state = self.state.lock().await;
            if let Err(error) = self.add(&mut state, request.message.body).await {
                (state.failure, code) = (Some(error), "ERROR");
            }
        }
        Ok(Message::new(Shareable::new().with_header(CODE, code)))
    }

    async fn add(&self, state: &mut Arrival, body: Body) -> Result<(), Error> {
        let mut spool = state.spool.take().map_or_else(|| Spool::new(&self.folder), Ok)?;
        let chunk = spool.decode(body, &self.traffic).await?.value;
        let Shareable { headers, fields } = chunk.try_into().map_err(fedferry_net::Error::from)?;
        if headers.str(STREAM_CHANNEL.0) != Some(STREAM_CHANNEL.1) {
            return Err(Error::Invalid("it carries something other than tensors".into()));
        }
        let task = fields.str(TASK).unwrap_or_default();
        if headers.u64(SEQUENCE) == Some(0) {
            *state = Arrival { task: task.into(), ..Arrival::default() };
            self.is_interrupted.store(false, Ordering::Relaxed);
        }
        if (headers.u64(SEQUENCE), task) != (Some(state.chunks), &state.task) {
            return Err(Error::Invalid(format!("its chunk {} is missing", state.chunks)));
        }
        let tensors = item::read_safetensors(&spool, fields.get(BLOB).unwrap_or(&Value::Nil))?;
        (state.spool, state.chunks) = (Some(spool), state.chunks + 1);
        state.found.add_streamed(fields.list(PARENTS), &tensors)
    }
}

/// Streams the result of `task`. After a failure the stream is left open, since its end would pass it off as whole.
pub(super) async fn send(peer: &NvflarePeer, task: &str, Params { model, form }: &Params) -> Result<(), Error> {
    let mut chunks = Vec::new();
    for group in form.groups_for(model.layout()) {
        let keyed = group.tensors.iter().map(|(key, name, _)| key.as_str().zip(model.layout().tensor(name)));
        let keyed: Option<Vec<_>> = keyed.collect();
        let keyed = keyed.ok_or_else(|| Error::Invalid("a tensor stream needs keys that are text".into()))?;
        let mut rest = &keyed[..];
        while !rest.is_empty() {
            let batch;
            (batch, rest) = rest.split_at(item::batch(rest.iter().map(|(_, info)| info.bytes)));
            let item = Item::safetensors(model, batch)?;
            let chunk = (Shareable::new().with(BLOB, item.placeholder(0)).with(TASK, task))
                .with("tensor_keys", batch.iter().map(|(key, _)| *key).collect::<Value>())
                .with(PARENTS, group.parents.clone());
            chunks.push((chunk, item));
        }
    }

    let id = uuid::Uuid::new_v4().to_string();
    let context = Map::new().with("__channel__", STREAM_CHANNEL.1).with("__topic__", "task_result");
    for (sequence, (chunk, item)) in chunks.into_iter().enumerate() {
        let chunk = (chunk.with_header(SEQUENCE, sequence).with_header(STREAM_CHANNEL.0, STREAM_CHANNEL.1))
            .with_header("ObjectStreamer.TOPIC", "task_result")
            .with_header("ObjectStreamer.CTX", context.clone());
        tell(peer, CHUNK, chunk.with_header(STREAM_ID, &id), vec![item]).await?;
    }
    // As a request, so that the result cannot overtake it.
    tell(peer, END, Shareable::new().with_header(STREAM_ID, &id), Vec::new()).await
}

async fn tell(peer: &NvflarePeer, topic: &str, request: Shareable, items: Vec<Item>) -> Result<(), Error> {
    let request = request.with_header("__topic__", topic).with_header("__peer_props__", peer.properties.clone());
    let reply =
        peer.ask(CHANNEL, topic, item::body(&Value::from(request).into(), items, &peer.traffic)?.into()).await?;
    let reply = Shareable::try_from(reply.body.value().await?).unwrap_or_default();
    match reply.headers.str(CODE).unwrap_or(OK) {
        OK => Ok(()),
        code => Err(Error::Invalid(format!("{} refused the tensor stream with {code}; see its log", peer.name))),
    }
}
