//! A job's models, on their way to and from a fedferry coordinator.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fedferry_core::{Dxo, Shareable};
use fedferry_tensor::net::{Offer, Placement, TensorReceiver, TensorSender, Topic};
use fedferry_tensor::{Error, Model};

use super::file_for;
use super::meter::Meter;
use super::server::Server;
use crate::protocol::task;
use crate::site::jobs::Direction;
use crate::{limits, lock};

/// Time for a transfer that was under way at a cut to end by itself, well or not.
const AFTER_CUT: Duration = Duration::from_secs(1);

pub(super) struct Blocks<'a> {
    server: &'a Server,
    pub(super) receiver: TensorReceiver,
    sender: TensorSender,
    /// What has not changed since the latest model is not sent again.
    latest: Arc<Mutex<Option<Model>>>,
    /// The model that is arriving, and another name of the latest. The job's next attempt goes on from both.
    kept: [PathBuf; 2],
}

impl<'a> Blocks<'a> {
    /// Models go into `folder`. What outlives a failure is kept in `partials`, under the job's name.
    pub(super) fn new(server: &'a Server, folder: &Path, partials: &Path, job_name: &str) -> Self {
        let kept = ["arriving", "latest"].map(|what| file_for(partials, what, job_name));
        let latest = Arc::new(Mutex::new(Model::open(&kept[1]).ok()));
        let (peer, inbox, basis, partial) = (server.peer.clone(), folder.to_owned(), latest.clone(), kept[0].clone());
        let job = server.job.clone();
        let place = move |offer: &Offer<'_>| {
            let (placement, mut meter) =
                (Placement::at(file_for(&inbox, "model", offer.task)), Meter::new(&job, Direction::Receiving));
            // An earlier attempt that is still being ended may have the file.
            let is_taken = File::open(&partial).is_ok_and(|file| file.try_lock().is_err());
            let placement = if is_taken { placement } else { placement.resume_from(&partial) };
            Ok(placement.unsynced().basis(lock(&basis).clone()).on_progress(move |progress| meter.show(progress)))
        };
        let receiver = TensorReceiver::builder(Topic::TaskData).settings(limits::of_receiver(folder, true));
        let receiver = receiver.only_from(move |from| from == peer).place(place).register(&server.cell);
        let sender = TensorSender::new(&server.cell, &server.peer, Topic::TaskResult);
        Self { server, receiver, sender, latest, kept }
    }

    /// Waits until the model of the task `id` is in its file.
    pub(super) async fn receive(&self, id: &str) -> Result<(), Error> {
        let Self { server, receiver, latest, kept: [_, kept], .. } = self;
        // A model that has not set out when the link is cut never comes, until it is asked for again.
        let cut = async {
            let cause = server.cell.disconnected(&server.peer).await;
            tokio::time::sleep(AFTER_CUT).await;
            cause
        };
        let received = tokio::select! {
            biased;
            received = receiver.wait_on(&server.cell, &server.peer, id) => received,
            cause = cut => Err(cause.into()),
        };
        let received = received.inspect_err(|_| receiver.expect_retry(&server.peer, id))?;
        *lock(latest) = Some(received.model);
        // Without it, the next attempt merely sends more.
        _ = (fs::remove_file(kept), received.path.map(|path| fs::hard_link(path, kept)));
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
        if let Some(model) = model {
            let (sender, mut meter) = (
                self.sender.clone().basis(lock(&self.latest).clone()),
                Meter::new(&self.server.job, Direction::Sending),
            );
            sender.send(id, model, |progress| meter.show(progress)).await?;
        }
        self.server.ask(task::CHANNEL, task::SUBMIT, result.with_dxo(dxo)).await?;
        Ok(())
    }

    pub(super) async fn close(self, is_done: bool) {
        self.receiver.clear().await;
        self.kept.iter().filter(|_| is_done).for_each(|path| _ = fs::remove_file(path));
    }
}
