//! A job's models, on their way to and from an NVFlare server.

use std::collections::HashMap;
use std::time::Duration;

use fedferry_core::{Dxo, Shareable};
use fedferry_pipe::Task;
use fedferry_tensor::net::{Flavor, Form, Incoming, NvflarePeer, Params, TensorReceiver};
use fedferry_tensor::{Error, Layout, Model};

use super::server::Server;
use crate::job::Format;
use crate::protocol::task;
use crate::ui::Meter;

pub(super) struct Nvflare {
    peer: NvflarePeer,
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
        Self { peer, usual, form: Form::default(), streamed: HashMap::new() }
    }

    /// Asks for a task. A streamed model arrives meanwhile.
    pub(super) async fn ask(&self, request: Shareable) -> Result<Incoming, Error> {
        self.metered("receiving the model", 0, self.peer.fetch(task::CHANNEL, task::GET, request)).await
    }

    /// Writes the model that `incoming` brings to the task's file.
    pub(super) async fn receive(&mut self, incoming: Incoming, task: &Task) -> Result<(), Error> {
        let gathering = self.peer.params(incoming, &task.id, self.streamed.get(&task.name));
        let Params { model, form } = self.metered("receiving the model", 0, gathering).await?;
        if form.is_streamed() {
            self.streamed.insert(task.name.clone(), model.layout().clone());
        } else {
            self.streamed.remove(&task.name);
        }
        if !model.layout().tensors().is_empty() {
            self.form = form;
        }
        let path = task.model.clone();
        tokio::task::spawn_blocking(move || model.save(&path, false).map(drop)).await.unwrap_or(Err(Error::Cancelled))
    }

    pub(super) async fn deliver(
        &self,
        task: &Task,
        model: Option<&Model>,
        result: Shareable,
        dxo: Dxo,
    ) -> Result<(), Error> {
        let params = model.map(|model| Params { model: model.clone(), form: self.form.clone() });
        let streamed = self.streamed.get(&task.name).map(|layout| (task.id.as_str(), layout));
        let params = params.as_ref().map(|params| (params, self.usual));
        let sending = self.peer.submit((task::CHANNEL, task::SUBMIT), result, dxo, params, streamed);
        self.metered("sending the result", model.map_or(0, |model| model.layout().data_len()), sending).await
    }

    async fn metered<T>(&self, label: &str, total: u64, work: impl Future<Output = T>) -> T {
        let (mut meter, before, mut work) = (Meter::new(label), self.peer.bytes_moved(), std::pin::pin!(work));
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
