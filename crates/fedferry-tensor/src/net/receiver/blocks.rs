//! Receiving a model in verified blocks from a fedferry peer.

use std::sync::Arc;

use bytes::{Buf, Bytes};
use fedferry_core::{Map, Protocol};
use fedferry_net::{Body, Cell, Fault, Message, Request};
use tokio::time::Instant;

use super::inbox::{Ticket, UNNAMED};
use super::{Intake, Received};
use crate::net::blocks::{
    DIFFERENCE, FOLLOWS, HELD, PLANES, Partial, RECORD_HEAD, Record, STEPS, blocks, step,
};
use crate::net::{Form, Offer};
use crate::{Error, Progress};

/// What an offer may hold beside its layout.
const OFFER_SLACK: u64 = 4096;

pub(super) fn serve(cell: &Cell, intake: &Arc<Intake>) {
    let (channel, offers, blocks) = (
        &intake.inbox.settings.channel,
        intake.clone(),
        intake.clone(),
    );
    cell.handle(channel, &step(intake.topic, "offer"), move |request| {
        take_offer(offers.clone(), request)
    });
    cell.handle(channel, &step(intake.topic, "blocks"), move |request| {
        take_blocks(blocks.clone(), request)
    });
    let inbox = intake.inbox.clone();
    cell.handle(
        channel,
        &step(intake.topic, "pace"),
        move |Request {
                  origin, message, ..
              }| {
            let ticket =
                inbox.under_way(&origin, Some(message.headers.u64("attempt").unwrap_or(0)));
            let is_starved = ticket.and_then(|ticket| ticket.appetite().is_starved());
            std::future::ready(Ok(Message::new(Map::new().with("starved", is_starved))))
        },
    );
}

fn fault(error: Error) -> Fault {
    if error.is_transient() {
        Fault::unavailable(error)
    } else {
        Fault::new(error)
    }
}

async fn take_offer(
    intake: Arc<Intake>,
    Request {
        origin, message, ..
    }: Request,
) -> Result<Message, Fault> {
    intake.admit(&origin)?;
    Protocol::of(&message.headers)
        .check("the sender", "the receiver")
        .map_err(Fault::new)?;
    let ticket = intake
        .inbox
        .begin(
            &origin,
            message.headers.str("task").unwrap_or(UNNAMED),
            false,
        )
        .map_err(fault)?;
    let held = ticket
        .guard(prepare(intake, origin, message.body, &ticket))
        .await
        .map_err(fault)?;
    Ok(Message::new(
        Map::new()
            .with("attempt", ticket.number())
            .with("held", held),
    ))
}

/// Returns the hashes of the blocks that need not be sent.
async fn prepare(
    intake: Arc<Intake>,
    peer: String,
    body: Body,
    ticket: &Ticket,
) -> Result<Bytes, Error> {
    let limit = intake.inbox.settings.max_header;
    if body
        .remaining()
        .is_none_or(|size| size > limit.saturating_add(OFFER_SLACK))
    {
        return Err(Error::Invalid(format!(
            "the model's header is past the limit of {limit} bytes"
        )));
    }
    let offer = body.value().await?.into_map().unwrap_or_default();
    if ticket.task() == UNNAMED {
        return Err(Error::Invalid("the offer names no task".into()));
    }
    let (mut unfinished, own) = (ticket.unfinished.clone().lock_owned().await, ticket.clone());
    let open = move || {
        let header = offer.bin("layout").cloned().unwrap_or_default();
        if offer
            .bin("layout_hash")
            .is_none_or(|hash| blake3::hash(&header) != hash[..])
        {
            return Err(Error::Damaged("the layout does not match its hash".into()));
        }
        let layout = intake.layout_of(&header)?;
        // An earlier attempt must let go of its file, or whoever places this one would find that in use.
        drop(unfinished.blocks.take_if(|earlier| earlier.is_on_disk()));
        let placement = (intake.place)(&Offer {
            peer: &peer,
            task: own.task(),
            layout: &layout,
        })
        .map_err(Error::Invalid)?;
        own.reserve(layout.data_len())?;
        let partial = Partial::resume(
            unfinished.blocks.take(),
            layout,
            placement,
            &intake.inbox.store,
        );
        if partial.is_err() {
            _ = own.reserve(0); // fails only if a newer attempt has taken over the reservation
        }
        Ok(unfinished.blocks.insert(partial?).held().into())
    };
    ticket.work(open).await
}

async fn take_blocks(
    intake: Arc<Intake>,
    Request {
        origin, message, ..
    }: Request,
) -> Result<Message, Fault> {
    let ticket = intake
        .inbox
        .under_way(&origin, Some(message.headers.u64("attempt").unwrap_or(0)));
    let ticket = ticket.ok_or_else(|| {
        Fault::unavailable("the offer is unknown or outdated; send the model again")
    })?;
    ticket.end(Ok(ticket
        .guard(store_blocks(message.body, &ticket))
        .await
        .map_err(fault)?));
    Ok(Message::default())
}

async fn store_blocks(mut body: Body, ticket: &Ticket) -> Result<Received, Error> {
    let mut unfinished = ticket.unfinished.clone().lock_owned().await;
    let (layout, mut bytes_sent) = (
        unfinished
            .blocks
            .as_ref()
            .ok_or(Error::Cancelled)?
            .layout()
            .clone(),
        0,
    );
    for (offset, len) in blocks(&layout) {
        let began = Instant::now();
        let (hash, record, size) = read_record(&mut body, offset, len).await?;
        let (came, was_coded) = (Instant::now(), !matches!(record, Record::Plain(_)));
        bytes_sent += size as u64;
        let progress = Progress {
            done: offset + len as u64,
            total: layout.data_len(),
        };
        let store = move || {
            let partial = unfinished.blocks.as_mut().ok_or(Error::Cancelled)?;
            partial.store(offset, len, hash, record)?;
            partial
                .placement
                .on_progress
                .iter_mut()
                .for_each(|on_progress| on_progress(progress));
            Ok(unfinished)
        };
        unfinished = ticket.work(store).await?;
        ticket.advance(progress);
        ticket
            .appetite()
            .note(came - began, came.elapsed(), was_coded);
    }
    while let Some(more) = body.next().await? {
        if !more.is_empty() {
            return Err(Error::Damaged("it goes on after its last block".into()));
        }
    }
    let finish = move || {
        let partial = unfinished.blocks.take().ok_or(Error::Cancelled)?;
        let path = partial.placement.path.clone();
        Ok(Received {
            model: partial.finish()?,
            path,
            bytes_sent,
            form: Form::default(),
        })
    };
    ticket.work(finish).await
}

/// The next block's hash and record, and how many bytes followed the hash.
async fn read_record(
    body: &mut Body,
    offset: u64,
    len: usize,
) -> Result<(blake3::Hash, Record, usize), Error> {
    let damaged = |how: &str| Error::Damaged(format!("the block at byte {offset} {how}"));
    let head = body.read_exact(RECORD_HEAD).await?;
    let hash = blake3::Hash::from_slice(&head[1..]).map_err(|_| damaged("has no hash"))?;
    let coded = match head[0] {
        HELD => return Ok((hash, Record::Held, 0)),
        FOLLOWS => return Ok((hash, Record::Plain(body.read_exact(len).await?), len)),
        PLANES => Record::Planes,
        DIFFERENCE => Record::Difference,
        STEPS => Record::Steps,
        other => return Err(damaged(&format!("is of the unknown kind {other}"))),
    };
    match body.read_exact(4).await?.get_u32_le() as usize {
        size if size > len => Err(damaged("is longer coded than plain")),
        size => Ok((hash, coded(body.read_exact(size).await?), 4 + size)),
    }
}
