//! A trainer's charges to its datasets' privacy budgets, and what the coordinator is told of them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fedferry_job::privacy::PrivacyReport;
use fedferry_job::proto::job::Call;
use fedferry_job::support::blocking;
use fedferry_pipe::{Handler, Message, Spend};
use tokio::sync::{Mutex, mpsc};
use tokio::time::timeout;

use super::job_cell::JobCell;
use crate::egress::{Egress, Privacy};

/// How long a trainer has after a refusal to make a smaller charge, or to answer or end.
const AFTER_REFUSAL: Duration = Duration::from_secs(8);

/// Answers each of the trainer's `requests`, whether or not it has a task.
pub(super) async fn answer_all(
    mut requests: mpsc::Receiver<Message>,
    handler: Arc<Handler>,
    privacy: Arc<Privacy>,
) {
    while let Some(request) = requests.recv().await {
        let (handler, privacy) = (handler.clone(), privacy.clone());
        let answer = move || {
            let outcome = Spend::try_from(&request.data).and_then(|it| privacy.spend(&it));
            Ok(handler.send(request.reply(Spend::answer(outcome)))?)
        };
        if let Err(error) = blocking(answer).await {
            tracing::debug!("cannot answer the trainer's charge: {error}");
        }
    }
}

/// Returns once a refusal has stood for a while, as when a script catches it and tries again and again.
pub(super) async fn refused_for_good(privacy: &Privacy) {
    let mut refusals = privacy.refusals();
    loop {
        _ = refusals.wait_for(|it| !it.is_empty()).await; // `privacy` holds the sender
        let lifted = timeout(AFTER_REFUSAL, refusals.wait_for(|it| it.is_empty()));
        if lifted.await.is_err() {
            return;
        }
    }
}

/// What the coordinator has last been told.
#[derive(Default)]
pub(super) struct Reported(Mutex<PrivacyReport>);

impl Reported {
    pub(super) async fn update(&self, cell: &JobCell, egress: &Egress) -> Result<()> {
        let mut told = self.0.lock().await;
        let report = egress.privacy_report().await?;
        if *report != *told {
            let tell = || cell.ask(Call::privacy(&cell.context, &report));
            cell.persist("reporting the privacy spent", tell).await?;
            told.clone_from(&report);
        }
        Ok(())
    }
}
