//! NVFlare's tensor stream: safetensors files that travel ahead of their task or result, one request each.

use std::sync::Arc;

use fedferry_core::{Map, Shareable, Value};
use fedferry_net::{Body, Cell, Fault, Message, Request};

use super::form::{Found, Wanted};
use super::item::{self, Item};
use super::spool::Spool;
use super::{NvflarePeer, Params};
use crate::net::Received;
use crate::net::inbox::{Ticket, UNNAMED};
use crate::net::receiver::Intake;
use crate::{Error, Layout, Progress};

/// The header of a result whose tensors were not streamed.
pub(super) const SKIPPED: &str = "_tensor_stream_task_result_streaming_skipped_";

const CHANNEL: &str = "aux_communication";
const CHUNK: &str = "ObjectStreamer.Request";
/// Ends a stream, whether or not it is whole.
const END: &str = "ObjectStreamer.Abort";
const STREAM_ID: &str = "ObjectStreamer.TX_ID";
const SEQUENCE: &str = "ObjectStreamer.SEQ";
const STREAM_CHANNEL: &str = "ObjectStreamer.CHANNEL";
const STREAM_TOPIC: &str = "ObjectStreamer.TOPIC";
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

/// What has come of a stream. A peer has one at a time.
pub(in crate::net) struct OpenStream {
    id: Option<String>,
    /// `None` while a chunk arrives.
    spool: Option<Spool>,
    chunks: u64,
    found: Found,
}

pub(in crate::net) fn serve(cell: &Cell, intake: &Arc<Intake>) {
    for topic in [CHUNK, END] {
        let intake = intake.clone();
        cell.handle(CHANNEL, topic, move |request| hear(intake.clone(), request));
    }
}

fn cut(cause: &str) -> Error {
    Error::Damaged(format!("the tensor stream was cut: {cause}"))
}

/// Notes that the link failed. If a stream was under way, its sender may have given up.
pub(super) fn interrupt(intake: &Intake, peer: &str) {
    intake.inbox.under_way(peer, None).inspect(|ticket| ticket.end(Err(cut("the link was lost"))));
}

/// What was streamed for `task`. Each chunk is answered before the task is sent, so there is nothing to wait for.
pub(super) async fn take(intake: &Intake, peer: &str, task: &str) -> Result<Found, Error> {
    close(intake, peer, None).await;
    let outcome = intake.inbox.outcome(peer, task);
    intake.inbox.cancel(|from, _| from == peer).await;
    match outcome {
        None => Ok(Found::default()),
        Some(Ok(Received { model, form, .. })) => Ok(Found::after(&model, form)),
        // Asking again would not bring the stream again.
        Some(Err(error)) if error.is_transient() => Err(cut(&error.to_string())),
        Some(Err(error)) => Err(error),
    }
}

async fn hear(intake: Arc<Intake>, Request { origin, topic, message, .. }: Request) -> Result<Message, Fault> {
    intake.admit(&origin)?;
    let mut is_taken = true;
    if topic == END {
        let headers = Shareable::try_from(message.body.value().await?)?.headers;
        close(&intake, &origin, headers.str(STREAM_ID)).await;
    } else {
        let ticket =
            intake.inbox.under_way(&origin, None).map_or_else(|| intake.inbox.begin(&origin, UNNAMED, true), Ok);
        let ticket = ticket.map_err(Fault::new)?;
        is_taken = ticket.guard(add(&intake, &origin, &ticket, message.body)).await == Ok(true);
    }
    Ok(Message::new(Shareable::new().with_header(CODE, if is_taken { OK } else { "ERROR" })))
}

/// Adds a chunk to the stream of `ticket`, or starts a new stream with it. Says whether it was a chunk of tensors.
async fn add(intake: &Intake, peer: &str, ticket: &Ticket, body: Body) -> Result<bool, Error> {
    let spool = ticket.unfinished.lock().await.stream.as_mut().map(|open| open.spool.take());
    let mut spool = match spool {
        Some(spool) => spool.ok_or_else(|| cut("two chunks came at once"))?,
        None => Spool::new(&intake.inbox.store)?,
    };
    let grow = |done| ticket.reserve(done).map(|()| ticket.advance(Progress { done, total: 0 }));
    let chunk = spool.decode(body, &intake.traffic, grow).await?.value;
    let Shareable { headers, fields } = chunk.try_into().map_err(fedferry_net::Error::from)?;
    let (task, sequence) = (fields.str(TASK).unwrap_or(UNNAMED), headers.u64(SEQUENCE));
    let is_ours = headers.str(STREAM_CHANNEL) == Some(&intake.inbox.settings.channel)
        && headers.str(STREAM_TOPIC).is_none_or(|topic| topic == intake.topic.name());

    let mut unfinished = ticket.unfinished.lock().await;
    match unfinished.stream.as_mut() {
        None if !is_ours => ticket.withdraw(),
        Some(open) if !is_ours => open.spool = Some(spool),
        _ if task == UNNAMED => return Err(cut("a chunk names no task")),
        Some(open) if (sequence, task) == (Some(open.chunks), ticket.task()) => open.add(intake, spool, &fields)?,
        open if sequence != Some(0) => {
            return Err(cut(&format!("its chunk {} is missing", open.map_or(0, |open| open.chunks))));
        }
        _ => {
            unfinished.stream = None;
            drop(unfinished);
            let (len, id) = (spool.len, headers.str(STREAM_ID).map(String::from));
            let mut open = OpenStream { id, spool: None, chunks: 0, found: Found::default() };
            match ticket.task() {
                UNNAMED => ticket.withdraw(),
                older if older != task => ticket.end(Err(cut("a newer one took its place"))),
                _ => {}
            }
            // Nothing may be awaited from here on, since the older ticket's guard would stop it.
            let ticket = intake.inbox.begin(peer, task, true)?;
            let begun = ticket.reserve(len).and_then(|()| open.add(intake, spool, &fields)).and_then(|()| {
                ticket
                    .unfinished
                    .try_lock()
                    .map(|mut unfinished| unfinished.stream = Some(open))
                    .map_err(|_| Error::Cancelled)
            });
            ticket.advance(Progress { done: len, total: 0 });
            begun.inspect_err(|error| ticket.end(Err(error.clone())))?;
        }
    }
    Ok(is_ours)
}

impl OpenStream {
    fn add(&mut self, intake: &Intake, spool: Spool, chunk: &Map) -> Result<(), Error> {
        let tensors = item::read_safetensors(&spool, chunk.get(BLOB).unwrap_or(&Value::Nil))?;
        (self.spool, self.chunks) = (Some(spool), self.chunks + 1);
        self.found.add_streamed(chunk.list(PARENTS), &tensors)?;
        let limit = intake.inbox.settings.max_tensors;
        if self.found.tensors.len() > limit {
            return Err(Error::Invalid(format!("the model is past the limit of {limit} tensors")));
        }
        Ok(())
    }
}

/// Ends the peer's stream, if it has one and that has this id.
async fn close(intake: &Intake, peer: &str, id: Option<&str>) {
    let Some(ticket) = intake.inbox.under_way(peer, None) else { return };
    // Held to the end, so that a second caller finds the outcome.
    let mut unfinished = ticket.unfinished.lock().await;
    if unfinished.stream.as_ref().is_some_and(|open| id.is_some() && open.id.as_deref() != id) {
        return;
    }
    let finish = async {
        let Some(OpenStream { spool: Some(mut spool), found, .. }) = unfinished.stream.take() else {
            return Err(cut("its sender gave up within a chunk; raise its tensor_send_timeout"));
        };
        let Params { model, form } = ticket.work(move || found.finish(Wanted::default(), &mut spool)).await?;
        Ok(Received { bytes_sent: model.layout().data_len(), model, path: None, form })
    };
    ticket.end(ticket.guard(finish).await);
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

    let (id, channel) = (uuid::Uuid::new_v4().to_string(), &peer.intake.inbox.settings.channel);
    let context = Map::new().with("__channel__", channel).with("__topic__", "task_result");
    for (sequence, (chunk, item)) in chunks.into_iter().enumerate() {
        let chunk = (chunk.with_header(SEQUENCE, sequence).with_header(STREAM_CHANNEL, channel))
            .with_header(STREAM_TOPIC, "task_result")
            .with_header("ObjectStreamer.CTX", context.clone());
        tell(peer, CHUNK, chunk.with_header(STREAM_ID, &id), vec![item]).await?;
    }
    // As a request, so that the result cannot overtake it.
    tell(peer, END, Shareable::new().with_header(STREAM_ID, &id), Vec::new()).await
}

async fn tell(peer: &NvflarePeer, topic: &str, request: Shareable, items: Vec<Item>) -> Result<(), Error> {
    let request = request.with_header("__topic__", topic).with_header("__peer_props__", peer.properties.clone());
    let reply =
        peer.ask(CHANNEL, topic, item::body(&Value::from(request).into(), items, &peer.intake.traffic)?.into()).await?;
    let reply = Shareable::try_from(reply.body.value().await?).unwrap_or_default();
    match reply.headers.str(CODE).unwrap_or(OK) {
        OK => Ok(()),
        code => Err(Error::Invalid(format!("{} refused the tensor stream with {code}; see its log", peer.name))),
    }
}
