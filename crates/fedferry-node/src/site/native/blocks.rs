//! A job's models, on their way to and from a fedferry coordinator.

use std::path::Path;
use std::sync::{Arc, Mutex};

use fedferry_core::{Dxo, Shareable};
use fedferry_tensor::net::{Placement, ReceiverSettings, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Model};

use super::server::Server;
use super::tasks::file_for;
use crate::lock;
use crate::protocol::{PATIENCE, task};
use crate::ui::Meter;

pub(super) struct Blocks<'a> {
    server: &'a Server,
    pub(super) receiver: TensorReceiver,
    /// What has not changed since the latest model is not sent again.
    latest: Arc<Mutex<Option<Model>>>,
}

impl<'a> Blocks<'a> {
    pub(super) fn new(server: &'a Server, folder: &Path) -> Self {
        let latest = Arc::new(Mutex::new(None));
        let (peer, inbox, basis) = (server.peer.clone(), folder.to_owned(), latest.clone());
        let mut settings = ReceiverSettings::on_disk(folder);
        settings.timeout = PATIENCE;
        let receiver = TensorReceiver::builder(Topic::TaskData).settings(settings).only_from(move |from| from == peer);
        let receiver = receiver.place(move |offer| {
            let mut meter = Meter::new("receiving the model");
            let placement = Placement::at(file_for(&inbox, "model", offer.task)).unsynced();
            Ok(placement.basis(lock(&basis).clone()).on_progress(move |progress| meter.show(progress)))
        });
        Self { server, receiver: receiver.register(&server.cell), latest }
    }

    /// Waits until the model of the task `id` is in its file.
    pub(super) async fn receive(&self, id: &str) -> Result<(), Error> {
        let Self { server, receiver, latest } = self;
        let received = receiver.wait(&server.peer, id).await;
        *lock(latest) = Some(received.inspect_err(|_| receiver.expect_retry(&server.peer, id))?.model);
        receiver.clear().await;
        Ok(())
    }

    pub(super) async fn deliver(
        &self,
        id: &str,
        model: Option<&Model>,
        result: Shareable,
        dxo: Dxo,
    ) -> Result<(), Error> {
        let Server { cell, peer, .. } = self.server;
        if let Some(model) = model {
            let mut meter = Meter::new("sending the result");
            TensorSender::new(cell, peer, Topic::TaskResult).send(id, model, |progress| meter.show(progress)).await?;
        }
        self.server.ask(task::CHANNEL, task::SUBMIT, result.with_dxo(dxo)).await?;
        Ok(())
    }

    pub(super) async fn close(self) {
        self.receiver.clear().await;
    }
}
