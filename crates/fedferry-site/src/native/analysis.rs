//! An analysis: the site answers each question from its own table, and starts no process.

use std::sync::Arc;

use anyhow::Result;
use fedferry_job::proto::analysis::{Reply, question_in};
use fedferry_job::proto::job::Call;
use fedferry_job::proto::outcome::{ExitReport, code};
use fedferry_job::proto::task::{Fingerprints, NextTask, Task};
use fedferry_job::support::blocking;
use fedferry_stats::{Analysis, Dataset, ErrorKind, Question, Scratch};
use parking_lot::Mutex;
use tokio::time::sleep;

use super::job_cell::{JobCell, LONGEST_PAUSE};
use crate::egress::{Analysed, Cleared, Egress, OutgoingResult};
use crate::jobs::{RunningJob, Stage, Started};
use crate::site::Site;

pub(super) fn start(
    site: &Site,
    job: &Arc<RunningJob>,
    analysis: Analysis,
    dataset: Dataset,
    egress: Egress,
) -> Result<Started> {
    let analyst = Analyst {
        job: job.clone(),
        cell: JobCell::open(site, &job.id)?,
        egress,
        table: Arc::new(Table {
            site: site.kit.name.clone(),
            analysis,
            dataset,
            scratch: Scratch::in_folder(site.workspace.scratch()),
            reading: uuid::Uuid::new_v4().to_string(),
            rows: Mutex::default(),
        }),
    };
    Ok(Started {
        processes: None,
        work: Box::pin(analyst.run()),
        log_to_send: None,
    })
}

struct Analyst {
    job: Arc<RunningJob>,
    cell: JobCell,
    egress: Egress,
    table: Arc<Table>,
}

struct Table {
    site: String,
    analysis: Analysis,
    dataset: Dataset,
    scratch: Scratch,
    /// By this the coordinator knows that all steps are of the same rows.
    reading: String,
    /// They are read for the first question.
    rows: Mutex<Option<Result<fedferry_stats::Site, fedferry_stats::Error>>>,
}

impl Table {
    /// It blocks.
    fn answer(&self, question: &Question) -> Reply {
        let open =
            || fedferry_stats::Site::open(&self.site, &self.analysis, &self.dataset, &self.scratch);
        match self.rows.lock().get_or_insert_with(open) {
            Ok(rows) => rows.answer(question),
            Err(error) => Err(error.clone()),
        }
    }
}

/// A long table would otherwise be read to its end, and keep the site from stopping.
impl Drop for Analyst {
    fn drop(&mut self) {
        self.table.scratch.stop();
    }
}

impl Analyst {
    async fn run(self) -> ExitReport {
        let ending = tokio::select! {
            biased;
            ending = self.job.aborted() => ending,
            ending = self.cell.lost() => ending,
            () = self.cell.ended.cancelled() => ExitReport::DONE,
            done = self.do_tasks() => match done {
                Ok(()) => ExitReport::DONE,
                Err(error) => ExitReport::failed(code::EXCEPTION, error),
            },
        };
        self.cell.close().await;
        ending
    }

    async fn do_tasks(&self) -> Result<()> {
        self.job.note_wait("the server's side of the job to start");
        let hello = self.cell.greet().await;
        anyhow::ensure!(
            hello.is_fedferry,
            "an analysis needs fedferry's coordinator"
        );
        self.job.reach(Stage::Started);
        while let Some(task) = self.next_task().await? {
            self.job.note_wait("its own sums");
            let outgoing = self.answer(task).await?;
            self.job.note_wait("the server to take its sums");
            let submit = || {
                self.cell
                    .ask(Call::submit(&self.cell.context, &outgoing.result))
            };
            let sent = self.cell.persist("returning the sums", submit).await;
            self.egress.after_sending(&outgoing, sent.is_ok()).await?;
            sent?;
            self.job.counters.tasks.inc();
        }
        Ok(())
    }

    async fn next_task(&self) -> Result<Option<Task>> {
        self.job
            .note_wait("the next question, which comes once the other sites have answered");
        loop {
            let ask = || {
                self.cell
                    .ask(Call::get_task(&self.cell.context, &Fingerprints::new()))
            };
            let reply = self.cell.persist("asking for a task", ask).await?;
            match NextTask::decode(&reply.try_into()?)? {
                NextTask::Ready(task) => return Ok(Some(*task)),
                NextTask::Over => return Ok(None),
                NextTask::TryAgain(_) => sleep(LONGEST_PAUSE).await,
            }
        }
    }

    async fn answer(&self, task: Task) -> Result<Cleared<OutgoingResult>> {
        if self.egress.answers_itself(&task) {
            return self.egress.own_answer(task).await;
        }
        let question = match question_in(&task.for_site) {
            Ok(question) => question,
            Err(error) => return self.egress.refuse(task, error),
        };
        let table = self.table.clone();
        let analyse = move || {
            Ok(Analysed {
                dataset: table.analysis.dataset.clone(),
                reply: table.answer(&question),
                reading: table.reading.clone(),
                question,
            })
        };
        let analysed = blocking(analyse).await?;
        if let Err(error) = &analysed.reply
            && error.kind() != ErrorKind::Step
        {
            tracing::warn!("the site refuses the analysis: {error}");
        }
        self.egress.analysed(task, analysed).await
    }
}
