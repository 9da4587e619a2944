//! A researcher's own workflow: a script in a process of its own, which calls for steps and for arithmetic on models.
//!
//! To go on with a job, the script is run again from its first line, and the `journal` answers all that was finished.
//! Models are known by ids that follow from how they were made, so that needs no tensors. Only those that the script
//! held at its last step are on disk, in the `store`.

mod failure;
mod file;
mod journal;
mod node;
mod process;
mod question;
mod session;
mod store;

use std::sync::Arc;

use anyhow::Result;
use fedferry_job::support::{Limits, Meters, blocking, unless_stopped};
use fedferry_launch::Connections;
use fedferry_pipe::Pipe;

use super::study::recorder::Recorder;
use crate::job::machine::Need;
use crate::job::steps::{Observer, Steps, Workflow};
use process::{Ending, ScriptProcess};
use session::Session;

pub(crate) use file::ScriptFile;
pub(crate) use process::{ScriptSource, SubmittedScript};

pub(crate) struct ScriptWorkflow {
    pub(crate) source: ScriptSource,
    pub(crate) recorder: Arc<Recorder>,
    pub(crate) limits: Limits,
    pub(crate) meters: Meters,
}

impl Workflow for ScriptWorkflow {
    fn needs(&self) -> Vec<Need> {
        let job = &self.recorder.study.job;
        vec![Need {
            sites: job.sites.iter().cloned().collect(),
            least: job.min_sites(),
        }]
    }

    fn observer(&self) -> Arc<dyn Observer> {
        self.recorder.clone()
    }

    async fn run(self, steps: Steps) -> Result<()> {
        let ended = steps.ended();
        let starting =
            ScriptProcess::start(self.source, &self.recorder, self.limits, ended.clone());
        let (process, connections) = unless_stopped(&ended, starting).await?;
        let (recorder, limits, meters) = (self.recorder, self.limits, self.meters);
        let open = move || Session::open(recorder, steps, limits, meters);
        let outcome = converse(&process, connections, open).await;
        process.end().await;
        let session = outcome?;
        blocking(move || session.finish()).await
    }
}

/// Answers the script's calls until it has ended well.
async fn converse(
    process: &ScriptProcess,
    connections: Connections,
    open: impl FnOnce() -> Result<Session> + Send + 'static,
) -> Result<Session> {
    let mut session = blocking(open).await?;
    let pipe: Box<dyn Pipe> = process.connection(connections).await?;
    let serving = blocking(move || Ok((session.serve(&*pipe), session)));
    let (last_word, mut session) = process.watching(serving).await?;
    let is_out_of_budget = session.is_out_of_budget(&last_word);
    match process.verdict(last_word).await? {
        Ending::Well => Ok(session),
        Ending::TooFew(_) if is_out_of_budget => {
            blocking(move || session.save_last_model().map(|()| session)).await
        }
        Ending::TooFew(error) => Err(error),
    }
}
