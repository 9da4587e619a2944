//! The next step's model, which sets out to a site while it is still being made.
//!
//! The site keeps it aside. It reaches the trainer only with a task that names it, and a task comes only once the model
//! has been committed.

use fedferry_job::proto::task::{Fingerprints, MODEL, transfer_id};
use fedferry_job::support::spawn;
use fedferry_tensor::net::{Sent, TensorSender};
use fedferry_tensor::{Growing, Progress};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::step::Input;

/// That to one site. Dropping it ends the transfer.
pub(super) struct Ahead {
    /// It stands in the place of a task's id.
    pub(super) id: String,
    model: Growing,
    /// The fingerprint of the model that the site had when this set out.
    basis: String,
    stage: watch::Receiver<Stage>,
    _cancel: DropGuard,
}

#[derive(Clone, Copy)]
enum Stage {
    Moving(Progress),
    Arrived(Sent),
    Failed,
}

impl Ahead {
    pub(super) fn send(sender: &TensorSender, model: Growing, basis: &Input) -> Self {
        let id = uuid::Uuid::new_v4().to_string();
        let sender = sender.clone().basis(Some(basis.model.clone()));
        let (transfer, growing) = (transfer_id(&id, MODEL), model.clone());
        let (tell, stage) = watch::channel(Stage::Moving(Progress::default()));
        let sending = async move {
            let on_progress = |progress| _ = tell.send_replace(Stage::Moving(progress));
            let sent = sender.send(&transfer, growing.model(), on_progress).await;
            let sent =
                sent.inspect_err(|error| tracing::debug!("sending ahead has failed: {error}"));
            tell.send_replace(sent.map_or(Stage::Failed, Stage::Arrived));
        };
        let cancel = CancellationToken::new();
        spawn(cancel.clone().run_until_cancelled_owned(sending));
        Self {
            id,
            model,
            basis: basis.fingerprint.clone(),
            stage,
            _cancel: cancel.drop_guard(),
        }
    }

    /// Whether it brings the `wanted` model to a site that has `held` these. One that no longer holds the basis has
    /// been started again, and has lost what was sent ahead.
    pub(super) fn brings(&self, wanted: &Input, held: &Fingerprints) -> bool {
        let has_failed = matches!(*self.stage.borrow(), Stage::Failed);
        let is_lacking = !held.values().any(|it| *it == wanted.fingerprint);
        // Its blocks were hashed as they were made, so this reads nothing.
        let is_wanted = self.model.is_whole()
            && self.model.model().fingerprint().as_ref() == Ok(&wanted.fingerprint);
        is_wanted && is_lacking && !has_failed && held.get(MODEL) == Some(&self.basis)
    }

    /// Waits for its end. It gives `None` if it has failed, and the site then asks for its task again.
    pub(super) async fn finish(mut self, mut on_progress: impl FnMut(Progress)) -> Option<Sent> {
        loop {
            let stage = *self.stage.borrow_and_update();
            match stage {
                Stage::Moving(progress) => on_progress(progress),
                Stage::Arrived(sent) => return Some(sent),
                Stage::Failed => return None,
            }
            self.stage.changed().await.ok()?;
        }
    }
}
