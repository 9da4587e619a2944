//! A job's models, on their way to and from an NVFlare server.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use fedferry_core::{Dxo, Shareable};
use fedferry_pipe::Task;
use fedferry_tensor::net::{Flavor, Form, Incoming, NvflarePeer, Params, Submission, TensorReceiver};
use fedferry_tensor::{Error, Layout, Model};

use super::meter::Meter;
use super::server::Server;
use crate::job::Format;
use crate::protocol::task;
use crate::site::jobs::{Direction, Job};

pub(super) struct Nvflare {
    peer: NvflarePeer,
    job: Arc<Job>,
    /// For tensors of a job in which the server has yet to show which type it wants.
    usual: Flavor,
    /// How the latest model came. A task that brings none, such as `submit_model`, is answered in that form too.
    form: Form,
    /// The latest model of each task whose tensors are streamed, by the task's name.
    streamed: HashMap<String, Layout>,
}

impl Nvflare {
    pub(super) fn new(server: &Server, receiver: &TensorReceiver, format: Format) -> Self {
        let peer = NvflarePeer::register(&server.cell, &server.peer, receiver, server.properties.clone());
        let usual = if format == Format::Pytorch { Flavor::Torch } else { Flavor::Numpy };
        Self { peer, job: server.job.clone(), usual, form: Form::default(), streamed: HashMap::new() }
    }

    /// Asks for a task. A streamed model arrives meanwhile.
    pub(super) async fn ask(&self, request: Shareable) -> Result<Incoming, Error> {
        self.metered(Direction::Receiving, 0, self.peer.fetch(task::CHANNEL, task::GET, request)).await
    }

    /// Writes the model that `incoming` brings to the task's file.
    pub(super) async fn receive(&mut self, incoming: Incoming, task: &Task) -> Result<(), Error> {
        let gathering = self.peer.params(incoming, &task.id, self.streamed.get(&task.name));
        let Params { model, form, .. } = self.metered(Direction::Receiving, 0, gathering).await?;
        if form.is_streamed() {
            self.streamed.insert(task.name.clone(), model.layout().clone());
        } else {
            self.streamed.remove(&task.name);
        }
        if !model.layout().tensors().is_empty() {
            self.form = form;
        }
        let path = task.model.clone();
        tokio::task::spawn_blocking(move || model.save_unsynced(&path).map(drop)).await.unwrap_or(Err(Error::Cancelled))
    }

    pub(super) async fn deliver(
        &self,
        task: &Task,
        model: Option<&Model>,
        result: Shareable,
        dxo: Dxo,
    ) -> Result<(), Error> {
        let (submission, params) =
            (Submission::new(result, dxo), model.map(|it| Params::new(it.clone(), self.form.clone())));
        let submission = match (params, self.streamed.get(&task.name)) {
            (Some(params), Some(expected)) => submission.by_stream(params, &task.id, expected),
            (Some(params), None) => submission.by_download(params, self.usual),
            (None, _) => submission,
        };
        let sending = self.peer.submit(task::CHANNEL, task::SUBMIT, submission);
        self.metered(Direction::Sending, model.map_or(0, |model| model.layout().data_len()), sending).await
    }

    async fn metered<T>(&self, direction: Direction, total: u64, work: impl Future<Output = T>) -> T {
        let (mut meter, before, mut work) =
            (Meter::new(&self.job, direction), self.peer.bytes_moved(), std::pin::pin!(work));
        loop {
            if let Ok(outcome) = tokio::time::timeout(Duration::from_millis(200), &mut work).await {
                return outcome;
            }
            if let done @ 1.. = self.peer.bytes_moved() - before {
                meter.show_bytes(done, total);
            }
        }
    }
}
