use std::sync::Arc;
use std::{iter, mem};

use bytes::{Buf, Bytes};
use fedferry_core::{Map, Value};
use fedferry_net::{Body, Cell, Fault, Message, Request};
use tokio::sync::{OwnedMutexGuard, mpsc};
use tokio::time::Instant;

use super::{
    BLOCKS_FEATURE, CODING_FEATURE, DIFFERENCE, FOLLOWS, HELD, PLANES, Partial, RECORD_HEAD, Record, blocks, step,
};
use crate::net::inbox::{Ticket, UNNAMED, Unfinished};
use crate::net::receiver::Intake;
use crate::net::{Offer, Received};
use crate::{Error, Layout, Progress};

/// What an offer may hold beside its layout.
const OFFER_SLACK: u64 = 4096;
/// Blocks after which a worker gives up its place, so that other streams get theirs.
const TURN: usize = 16;

type Held = OwnedMutexGuard<Unfinished>;

pub(in crate::net) fn serve(cell: &Cell, intake: &Arc<Intake>) {
    let (channel, offers, blocks) = (&intake.inbox.settings.channel, intake.clone(), intake.clone());
    cell.handle(channel, &step(intake.topic, "offer"), move |request| take_offer(offers.clone(), request));
    cell.handle(channel, &step(intake.topic, "blocks"), move |request| take_blocks(blocks.clone(), request));
    let inbox = intake.inbox.clone();
    cell.handle(channel, &step(intake.topic, "pace"), move |Request { origin, message, .. }| {
        let ticket = inbox.under_way(&origin, Some(message.headers.u64("attempt").unwrap_or(0)));
        let is_starved = ticket.and_then(|ticket| ticket.appetite().is_starved());
        std::future::ready(Ok(Message::new(Map::new().with("starved", is_starved))))
    });
}

fn fault(error: Error) -> Fault {
    if error.is_transient() { Fault::unavailable(error) } else { Fault::new(error) }
}

async fn take_offer(intake: Arc<Intake>, Request { origin, message, .. }: Request) -> Result<Message, Fault> {
    intake.admit(&origin)?;
    let ticket = intake.inbox.begin(&origin, message.headers.str("task").unwrap_or(UNNAMED), false).map_err(fault)?;
    let held = ticket.guard(prepare(intake, origin, message.body, &ticket)).await.map_err(fault)?;
    let features = Value::from_iter([BLOCKS_FEATURE, CODING_FEATURE]);
    Ok(Message::new(Map::new().with("features", features).with("attempt", ticket.number()).with("held", held)))
}

/// Returns the hashes of the blocks that need not be sent.
async fn prepare(intake: Arc<Intake>, peer: String, body: Body, ticket: &Ticket) -> Result<Bytes, Error> {
    let limit = intake.inbox.settings.max_header;
    if body.remaining().is_none_or(|size| size > limit.saturating_add(OFFER_SLACK)) {
        return Err(Error::Invalid(format!("the model's header is past the limit of {limit} bytes")));
    }
    let offer = body.value().await?.into_map().unwrap_or_default();
    if ticket.task() == UNNAMED || !offer.list("features").iter().any(|name| name.as_str() == Some(BLOCKS_FEATURE)) {
        return Err(Error::Invalid("the offer names no task, or no way of moving a model that is known here".into()));
    }
    let (mut unfinished, own) = (ticket.unfinished.clone().lock_owned().await, ticket.clone());
    let open = move || {
        let header = offer.bin("layout").cloned().unwrap_or_default();
        if offer.bin("layout_hash").is_none_or(|hash| blake3::hash(&header) != hash[..]) {
            return Err(Error::Damaged("the layout does not match its hash".into()));
        }
        let layout = Layout::parse(header.into()).map_err(Error::Damaged)?;
        intake.inbox.settings.check(&layout)?;
        let placement =
            (intake.place)(&Offer { peer: &peer, task: own.task(), layout: &layout }).map_err(Error::Invalid)?;
        own.reserve(layout.data_len())?;
        let partial = Partial::resume(unfinished.blocks.take(), layout, placement, &intake.inbox.store);
        Ok(unfinished.blocks.insert(partial.inspect_err(|_| _ = own.reserve(0))?).held().into())
    };
    ticket.work(open).await
}

async fn take_blocks(intake: Arc<Intake>, Request { origin, message, .. }: Request) -> Result<Message, Fault> {
    let ticket = intake.inbox.under_way(&origin, Some(message.headers.u64("attempt").unwrap_or(0)));
    let ticket = ticket.ok_or_else(|| Fault::unavailable("the offer is unknown or outdated; send the model again"))?;
    ticket.end(Ok(ticket.guard(take_model(message.body, &ticket)).await.map_err(fault)?));
    Ok(Message::default())
}

/// One block as it has come.
struct Arrival {
    offset: u64,
    len: usize,
    hash: blake3::Hash,
    record: Record,
}

async fn take_model(body: Body, ticket: &Ticket) -> Result<Received, Error> {
    let unfinished = ticket.unfinished.clone().lock_owned().await;
    let layout = unfinished.blocks.as_ref().ok_or(Error::Cancelled)?.layout().clone();
    let (arrivals, arrived) = mpsc::channel(1);
    // If reading fails, what has arrived is stored first.
    let read = async { Ok(read_blocks(body, &layout, arrivals).await) };
    let (read, mut unfinished) = tokio::try_join!(read, store_blocks(arrived, unfinished, ticket))?;
    let bytes_sent = read?;
    ticket.work(move || unfinished.blocks.take().ok_or(Error::Cancelled)?.finish(bytes_sent)).await
}

/// A worker goes on for as long as the next block is ready, since waking one for each would leave the disk idle.
async fn store_blocks(
    mut arrived: mpsc::Receiver<Arrival>,
    mut unfinished: Held,
    ticket: &Ticket,
) -> Result<Held, Error> {
    loop {
        let began = Instant::now();
        let Some(first) = arrived.recv().await else { return Ok(unfinished) };
        let (mut waited, mut came, own) = (began.elapsed(), Instant::now(), ticket.clone());
        let store = move || {
            let partial = unfinished.blocks.as_mut().ok_or(Error::Cancelled)?;
            let ready = iter::from_fn(|| arrived.try_recv().ok());
            for Arrival { offset, len, hash, record } in iter::once(first).chain(ready).take(TURN) {
                let was_coded = !matches!(record, Record::Plain(_));
                partial.store(offset, len, hash, record)?;
                let progress = Progress { done: offset + len as u64, total: partial.layout().data_len() };
                partial.placement.on_progress.iter_mut().for_each(|on_progress| on_progress(progress));
                own.advance(progress);
                own.appetite().note(
                    mem::take(&mut waited),
                    mem::replace(&mut came, Instant::now()).elapsed(),
                    was_coded,
                );
            }
            Ok((arrived, unfinished))
        };
        (arrived, unfinished) = ticket.work(store).await?;
    }
}

/// Stays one block ahead of whoever stores them. Returns the bytes that carried them.
async fn read_blocks(mut body: Body, layout: &Layout, arrivals: mpsc::Sender<Arrival>) -> Result<u64, Error> {
    let mut bytes_sent = 0;
    for (offset, len) in blocks(layout) {
        let room = arrivals.reserve().await.map_err(|_| Error::Cancelled)?;
        let (hash, record, size) = read_record(&mut body, offset, len).await?;
        room.send(Arrival { offset, len, hash, record });
        bytes_sent += size as u64;
    }
    while let Some(more) = body.next().await? {
        if !more.is_empty() {
            return Err(Error::Damaged("it goes on after its last block".into()));
        }
    }
    Ok(bytes_sent)
}

/// The next block's hash and record, and how many bytes followed the hash.
async fn read_record(body: &mut Body, offset: u64, len: usize) -> Result<(blake3::Hash, Record, usize), Error> {
    let damaged = |how: &str| Error::Damaged(format!("the block at byte {offset} {how}"));
    let head = body.read_exact(RECORD_HEAD).await?;
    let hash = blake3::Hash::from_slice(&head[1..]).map_err(|_| damaged("has no hash"))?;
    let coded = match head[0] {
        HELD => return Ok((hash, Record::Held, 0)),
        FOLLOWS => return Ok((hash, Record::Plain(body.read_exact(len).await?), len)),
        PLANES => Record::Planes,
        DIFFERENCE => Record::Difference,
        other => return Err(damaged(&format!("is of the unknown kind {other}"))),
    };
    match body.read_exact(4).await?.get_u32_le() as usize {
        size if size > len => Err(damaged("is longer coded than plain")),
        size => Ok((hash, coded(body.read_exact(size).await?), 4 + size)),
    }
}
