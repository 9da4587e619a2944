//! People's requests to a standing server: who asks, whether they may, and where each request goes.

use std::sync::{Arc, Weak};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use fedferry_job::kit::Kind;
use fedferry_job::support::names::is_cell_of_person;
use fedferry_job::support::{blocking, first_line};
use fedferry_net::{Fault, Message, Request};
use fedferry_tensor::net::{Offer, TensorReceiver, Topic};
use serde::Serialize;

use super::audit::{Act, Event};
use super::job_log;
use super::person::Person;
use super::queue::{self, Queue};
use super::results::{self, OpenModels};
use super::stored_job::StoredJob;
use super::uploads::Piece;
use crate::report::{Shown, history_of};
use crate::wire::{self, APP, Ask, AskOfJob, CHANNEL, News, Signed};

#[derive(Clone)]
pub(super) struct Handler {
    /// The queue has the cell that has this handler.
    queue: Weak<Queue>,
    receiver: TensorReceiver,
    open_models: OpenModels,
}

/// One request, from someone who may ask.
struct Asking {
    handler: Handler,
    queue: Arc<Queue>,
    person: Person,
    origin: String,
}

impl Handler {
    pub(super) fn serve(queue: &Arc<Queue>) {
        let cell = &queue.server.cell;
        let placing = Arc::downgrade(queue);
        let place = move |offer: &Offer<'_>| {
            let queue = placing.upgrade().context("the server is stopping")?;
            queue.place_model(offer, &person_of(&queue, offer.peer)?)
        };
        let receiver = TensorReceiver::builder(Topic::TaskData)
            .settings(queue.limits().of_receiver(&queue.drafts(), false))
            .place(move |offer| place(offer).map_err(|error| format!("{error:#}")))
            .register(cell);
        let handler = Self {
            queue: Arc::downgrade(queue),
            receiver,
            open_models: OpenModels::default(),
        };
        cell.handle(CHANNEL, CHANNEL, move |request| {
            handler.clone().answer(request)
        });
    }

    async fn answer(self, request: Request) -> Result<Message, Fault> {
        let stopping = || Fault::unavailable("the server is stopping");
        let queue = self.queue.upgrade().filter(|it| !it.closing.is_cancelled());
        let queue = queue.ok_or_else(stopping)?;
        let asking = Asking {
            person: person_of(&queue, &request.origin).map_err(Fault::unauthenticated)?,
            origin: request.origin,
            queue: queue.clone(),
            handler: self,
        };
        let decoded = wire::decode(request.message, &asking.person.name, "the server").await;
        let (ask, bytes) = decoded.map_err(fault_of)?;
        // A task of its own, so that a cut link cannot leave a change half made.
        match queue
            .tasks
            .spawn(asking.answer(ask, bytes))
            .await
            .map_err(Fault::new)?
        {
            Err(_) if queue.closing.is_cancelled() => Err(stopping()),
            answer => answer.map_err(fault_of),
        }
    }
}

fn person_of(queue: &Queue, cell: &str) -> Result<Person> {
    let name = wire::member_of(cell);
    let kind = queue.server.admission.kind_of(cell);
    ensure!(
        matches!(kind, Some(Kind::Researcher | Kind::Submitter)) && is_cell_of_person(cell),
        "{name} is a site, and only a researcher's kit or the server's can ask this"
    );
    Ok(Person { name: name.into() })
}

fn fault_of(error: anyhow::Error) -> Fault {
    if wire::is_transient(&error) {
        Fault::unavailable(format!("{error:#}"))
    } else {
        Fault::new(format!("{error:#}"))
    }
}

fn answer(content: &impl Serialize) -> Result<Message> {
    wire::encode(content, Bytes::new())
}

impl Asking {
    async fn answer(self, ask: Ask, bytes: Bytes) -> Result<Message> {
        let job = match &ask {
            Ask::About(id, _) => Some(id.clone()),
            Ask::Submit(signed) => signed.read().ok().map(|it| it.id),
            _ => None,
        };
        let outcome = self.carry_out(ask, bytes).await;
        if let Err(error) = &outcome
            && !wire::is_transient(error)
        {
            let reason = first_line(&format!("{error:#}"));
            let note = move || {
                let (by, job) = (self.person.name.as_str(), job.as_ref());
                self.queue.audit.note(&Event::Refused { by, job, reason });
                Ok(())
            };
            blocking(note).await?;
        }
        outcome
    }

    async fn carry_out(&self, ask: Ask, bytes: Bytes) -> Result<Message> {
        let Self { queue, person, .. } = self;
        match ask {
            Ask::Jobs => answer(&queue.rows(person).await),
            Ask::Sites => answer(&queue.sites().await),
            Ask::Datasets => answer(&queue.datasets().await),
            Ask::SiteNames => answer(&Vec::from_iter(queue.sites_now().sites.into_keys())),
            Ask::Submit(signed) => {
                self.claim_models(&signed)?;
                answer(&queue.submit(signed, person).await?)
            }
            Ask::Check(signed) => answer(&queue.check(signed, person).await?),
            Ask::Put {
                blob,
                offset,
                is_last,
            } => {
                let piece = Piece {
                    blob,
                    offset,
                    is_last,
                    bytes,
                };
                let (queue, person, origin) = (queue.clone(), person.clone(), self.origin.clone());
                answer(&blocking(move || queue.put(&piece, &person, &origin)).await?)
            }
            Ask::About(id, ask) => self.carry_out_for(queue.find(&id, person)?, ask).await,
        }
    }

    async fn carry_out_for(&self, job: Arc<StoredJob>, ask: AskOfJob) -> Result<Message> {
        let Self {
            queue,
            person,
            origin,
            ..
        } = self;
        let (cell, open_models) = (&queue.server.cell, &self.handler.open_models);
        match ask {
            AskOfJob::Resume(signed) => {
                signed.iter().try_for_each(|it| self.claim_models(it))?;
                answer(&queue.resume(&job, signed, person).await?)
            }
            AskOfJob::Stop => {
                queue.stop(&job, person).await?;
                answer(&queue::describe(&job, person).await.0)
            }
            AskOfJob::Remove => answer(&queue.remove(&job, person).await?),
            AskOfJob::Watch { log_from } => answer(&self.news(job, log_from).await?),
            AskOfJob::History => match job.live() {
                Some(live) => answer(&live.shown.history().await.into_string()),
                None => answer(&history_of(job.out()).await.into_string()),
            },
            AskOfJob::Submission => answer(&blocking(move || job.signed()).await?),
            AskOfJob::ReadApp { offset } => {
                let read = move || results::read_piece(&job.inputs().join(APP), offset);
                wire::encode(&(), blocking(read).await?)
            }
            AskOfJob::Results => {
                let (queue, id, by) = (queue.clone(), job.id.clone(), person.clone());
                blocking(move || {
                    // Even on a full disk, since fetching and removing is how room is made.
                    queue.audit.note(&Event::Fetch(Act::new(&by, &id)));
                    Ok(())
                })
                .await?;
                let (row, _) = queue::describe(&job, person).await;
                answer(&open_models.list(&job, row, cell, origin).await?)
            }
            AskOfJob::SendModel { name } => {
                let sending = open_models.send(&job.id, &name, cell, origin);
                let sent = queue.closing.run_until_cancelled(sending).await;
                answer(&sent.context("the server is stopping")??)
            }
            AskOfJob::Read {
                start,
                name,
                offset,
            } => {
                let read = move || results::read_result(&job, start, &name, offset);
                wire::encode(&(), blocking(read).await?)
            }
        }
    }

    /// The receiver keeps each model open until it is taken, and the submission finds it by its file.
    fn claim_models(&self, signed: &Signed) -> Result<()> {
        for blob in signed.read()?.model.files.values() {
            self.handler.receiver.take(&self.origin, blob.id.as_str());
        }
        Ok(())
    }

    async fn news(&self, job: Arc<StoredJob>, log_from: Option<u64>) -> Result<News> {
        // First, so that the row and the lines of a job that is over are its last.
        let is_over = job.record().state.has_ended() && job.live().is_none();
        let (row, snapshot) = queue::describe(&job, &self.person).await;
        blocking(move || {
            let (lines, log_end) =
                job_log::read(&job.folder, log_from.unwrap_or(job.record().log_from));
            Ok(News {
                is_over: is_over && row.state.has_ended(),
                job: row,
                snapshot: if is_over { job.ending() } else { snapshot },
                has_more_lines: !lines.is_empty() && log_end < job_log::len(&job.folder),
                lines,
                log_end,
            })
        })
        .await
    }
}
