//! Exchanging models with one NVFlare cell, by its download service or its tensor stream.

mod download;
mod offer;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use fedferry_core::fobs::{Datum, Document};
use fedferry_core::{Dxo, Map, Shareable, Value};
use fedferry_net::{Body, Cell, Message};

use super::nvflare::gather::{Found, Wanted};
use super::nvflare::stream::{SKIPPED, check_whole};
use super::nvflare::{Flavor, Outlined, Params, Spool, item, outline};
use super::receiver::{self, Intake, TensorReceiver};
use crate::{Error, Layout, Model};

/// How long NVFlare may show no sign of life. It shows none while it copies a large tensor, or waits for other sites.
const SILENCE: Duration = Duration::from_secs(600);
const FOREVER: Duration = Duration::from_secs(365 * 24 * 3600);

/// One NVFlare cell, with which a cell of ours exchanges models.
pub struct NvflarePeer {
    cell: Cell,
    name: String,
    properties: Map,
    offers: offer::Offers,
    intake: Arc<Intake>,
}

/// A reply whose tensors may still be on their way.
#[derive(Debug)]
#[non_exhaustive]
pub struct Incoming {
    /// The reply, in which each tensor is a placeholder.
    pub shareable: Shareable,
    spool: Spool,
    datums: Vec<Datum>,
}

/// A result for NVFlare.
#[derive(Debug)]
pub struct Submission<'a> {
    result: Shareable,
    dxo: Dxo,
    tensors: Option<(Params, TransferMethod<'a>)>,
    /// What the stand-ins in the DXO stand for, if it has any.
    outlined: Option<Model>,
}

#[derive(Debug)]
enum TransferMethod<'a> {
    Download(Flavor),
    Stream { task: &'a str, expected: &'a Layout },
}

impl<'a> Submission<'a> {
    /// `result` with `dxo`, and no tensors.
    pub fn new(result: Shareable, dxo: Dxo) -> Self {
        Self {
            result,
            dxo,
            tensors: None,
            outlined: None,
        }
    }

    /// With the stand-ins in its DXO, as [`Outlined`] describes them, replaced by `tensors` for NVFlare to download.
    /// Together with [`by_stream`](Self::by_stream), those of the DXO's data go by stream.
    pub fn outlining(self, tensors: Model) -> Self {
        Self {
            outlined: Some(tensors),
            ..self
        }
    }

    /// With `params` as the DXO's data, for NVFlare to download. Tensors whose type the form does not know go as `flavor`.
    pub fn by_download(self, params: Params, flavor: Flavor) -> Self {
        Self {
            tensors: Some((params, TransferMethod::Download(flavor))),
            ..self
        }
    }

    /// With `params` sent ahead by tensor stream, for the task with this id. They must fit the `expected` layout.
    pub fn by_stream(self, params: Params, task: &'a str, expected: &'a Layout) -> Self {
        Self {
            tensors: Some((params, TransferMethod::Stream { task, expected })),
            ..self
        }
    }
}

impl NvflarePeer {
    /// Speaks from `cell` to the cell `peer`, and serves its downloads. Its tensor streams come through `receiver`,
    /// whose settings also hold for downloads. `properties` say who we are, in the messages of a tensor stream.
    pub fn register(cell: &Cell, peer: &str, receiver: &TensorReceiver, properties: Map) -> Self {
        let (intake, offers) = (
            receiver.0.clone(),
            offer::Offers::register(cell, peer, &receiver.0.traffic),
        );
        Self {
            cell: cell.clone(),
            name: peer.into(),
            properties,
            offers,
            intake,
        }
    }

    /// Bytes of tensors that have moved so far, in either direction.
    pub fn bytes_moved(&self) -> u64 {
        self.intake.traffic.bytes()
    }

    /// Asks for something that may come with a model.
    pub async fn fetch(
        &self,
        channel: &str,
        topic: &str,
        request: Shareable,
    ) -> Result<Incoming, Error> {
        let reply = self
            .ask(channel, topic, Message::new(request))
            .await
            .inspect_err(|_| receiver::stream::interrupt(&self.intake, &self.name))?;
        let mut spool = Spool::new(&self.intake.inbox.store)?;
        let Document { value, datums, .. } = self.decode(&mut spool, reply.body).await?;
        self.intake
            .traffic
            .work(move || {
                let shareable = spool
                    .restore(value)?
                    .try_into()
                    .map_err(fedferry_net::Error::from)?;
                Ok(Incoming {
                    shareable,
                    spool,
                    datums,
                })
            })
            .await
    }

    /// Gathers the model of the task with the id `task`: from the reply, the tensor stream and the download service.
    ///
    /// A stream that was cut ends just as a whole one does, so the model must hold all that is `expected`.
    pub async fn params(
        &self,
        incoming: Incoming,
        task: &str,
        expected: Option<&Layout>,
    ) -> Result<Params, Error> {
        let Incoming {
            shareable,
            spool,
            datums,
        } = incoming;
        let mut found = receiver::stream::take(&self.intake, &self.name, task).await?;
        let wanted = found.describe(shareable)?;
        self.gather(found, wanted, spool, &datums, expected).await
    }

    /// As [`params`](Self::params), but keeps the DXO's order, its other values, and tensors in its lists and its meta.
    pub async fn outlined(
        &self,
        incoming: Incoming,
        task: &str,
        expected: Option<&Layout>,
    ) -> Result<Outlined, Error> {
        let Incoming {
            shareable,
            spool,
            datums,
        } = incoming;
        let mut found = receiver::stream::take(&self.intake, &self.name, task).await?;
        let (outline, wanted) = found.outline(shareable)?;
        outline.with_tensors(self.gather(found, wanted, spool, &datums, expected).await?)
    }

    async fn gather(
        &self,
        mut found: Found,
        wanted: Wanted,
        mut spool: Spool,
        datums: &[Datum],
        expected: Option<&Layout>,
    ) -> Result<Params, Error> {
        for (flavor, source) in download::sources(datums)? {
            let references = wanted.references(flavor);
            if references.is_empty() {
                download::cancel(self, &source).await; // they came by stream already
            } else {
                found
                    .tensors
                    .extend(download::pull(self, &source, flavor, references).await?);
            }
        }
        let params = self
            .intake
            .traffic
            .work(move || found.finish(wanted, &mut spool))
            .await?;
        self.intake.inbox.settings.check(params.model.layout())?;
        expected
            .map(|expected| check_whole(params.model.layout(), expected))
            .transpose()?;
        Ok(params)
    }

    /// Sends a result, and waits until NVFlare has taken it all.
    pub async fn submit(
        &self,
        channel: &str,
        topic: &str,
        submission: Submission<'_>,
    ) -> Result<(), Error> {
        let Submission {
            result,
            mut dxo,
            tensors,
            outlined,
        } = submission;
        let mut offered = self.offers.begin();
        // A difference has nothing to say of the values that are not tensors.
        let with_others = dxo.kind != Dxo::WEIGHT_DIFF;
        match &tensors {
            Some((params, TransferMethod::Stream { task, expected })) if outlined.is_some() => {
                let params =
                    Params::new(outline::without_meta(&params.model)?, params.form.clone());
                check_whole(params.model.layout(), expected)?;
                dxo.data = outline::fill(dxo.data, &params.model, &mut |_, _| Ok(None))?;
                stream::send(self, task, &params).await?;
            }
            Some((params, TransferMethod::Stream { task, expected })) => {
                check_whole(params.model.layout(), expected)?;
                stream::send(self, task, params).await?;
                dxo.data = params
                    .form
                    .nest(params.model.layout(), with_others, |_, _| Ok(None))?;
            }
            Some((Params { model, form }, TransferMethod::Download(usual))) => {
                let mut refer = |info: &_, flavor: Option<_>| {
                    offered.add(model, info, flavor.unwrap_or(*usual))
                };
                dxo.data = form.nest(model.layout(), with_others, |info, flavor| {
                    refer(info, flavor).map(Some)
                })?;
            }
            None => {}
        }
        if let Some(model) = &outlined {
            let mut refer = |info: &_, flavor| offered.add(model, info, flavor).map(Some);
            dxo.data = outline::fill(dxo.data, model, &mut refer)?;
            dxo.meta = outline::fill(dxo.meta, model, &mut refer)?;
        }
        // Without this, a server that streams would wait for a stream.
        let result = result
            .with_header(
                SKIPPED,
                !matches!(tensors, Some((_, TransferMethod::Stream { .. }))),
            )
            .with_dxo(dxo);
        let mut document = Document::from(Value::from(result));
        document.datums = offered.publish(self.cell.name());
        self.ask(
            channel,
            topic,
            item::body(&document, Vec::new(), &self.intake.traffic)?.into(),
        )
        .await
        .map(drop)
    }

    async fn decode(&self, spool: &mut Spool, body: Body) -> Result<Document, Error> {
        let limit = self.intake.inbox.settings.max_bytes;
        let past = || Error::Invalid(format!("the model is past the limit of {limit} bytes"));
        spool
            .decode(body, &self.intake.traffic, |len| {
                (len <= limit).then_some(()).ok_or_else(past)
            })
            .await
    }

    /// Waits for the reply for as long as tensors keep moving.
    async fn ask(&self, channel: &str, topic: &str, message: Message) -> Result<Message, Error> {
        let (before, mut moves) = (self.bytes_moved(), self.intake.traffic.changes());
        let silence =
            async { while tokio::time::timeout(SILENCE, moves.changed()).await.is_ok() {} };
        tokio::select! {
            reply = self.cell.request(&self.name, channel, topic, message, FOREVER) => Ok(reply?),
            () = silence => Err(fedferry_net::Error::idle(&self.name, SILENCE, self.bytes_moved() - before).into()),
        }
    }
}
